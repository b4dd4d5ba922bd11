//! Activations, in loops that the compiler turns into vector code.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use plimsoll_model::config::Activation;

use super::softmax::{exp, sigmoid};

/// With a gated activation, `input` is twice as long as `out`.
#[inline(always)]
pub fn activate_row(activation: Activation, input: &[f32], out: &mut [f32]) {
    match activation {
        Activation::GatedSilu => {
            let (gates, ups) = input.split_at(out.len());
            for (out, (&gate, up)) in out.iter_mut().zip(gates.iter().zip(ups)) {
                *out = gate * up * sigmoid(gate);
            }
        }
        Activation::GatedGeluTanh => {
            let (gates, ups) = input.split_at(out.len());
            for (out, (&gate, up)) in out.iter_mut().zip(gates.iter().zip(ups)) {
                *out = gate * up * normal_cdf_by_tanh(gate);
            }
        }
        Activation::ClampedSwiglu { alpha, limit } => {
            for (out, &[gate, up]) in out.iter_mut().zip(input.as_chunks().0) {
                let gate = gate.clamp(f32::NEG_INFINITY, limit);
                *out = gate * sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1.0);
            }
        }
        Activation::Gelu => {
            for (out, &x) in out.iter_mut().zip(input) {
                *out = x * normal_cdf(x);
            }
        }
        Activation::GeluTanh => {
            for (out, &x) in out.iter_mut().zip(input) {
                *out = x * normal_cdf_by_tanh(x);
            }
        }
        Activation::QuickGelu => {
            for (out, &x) in out.iter_mut().zip(input) {
                *out = x * sigmoid(1.702 * x);
            }
        }
    }
}

/// GELU's approximation with tanh, since (1 + tanh x) / 2 is sigmoid(2 x).
#[inline(always)]
fn normal_cdf_by_tanh(x: f32) -> f32 {
    let steepness = 2.0 * FRAC_2_PI.sqrt();
    sigmoid(steepness * (x + 0.044715 * x * x * x))
}

/// This takes the error function from Abramowitz and Stegun's formula 7.1.26, which is within
/// 1.5e-7 of it.
#[inline(always)]
fn normal_cdf(x: f32) -> f32 {
    let z = x.abs() * FRAC_1_SQRT_2;
    let t = 1.0 / (1.0 + 0.327_591_1 * z);
    let mut series = 1.061_405_4;
    for coefficient in [-1.453_152, 1.421_413_7, -0.284_496_74, 0.254_829_6] {
        series = series * t + coefficient;
    }
    let tail = 0.5 * series * t * exp(-z * z);
    if x < 0.0 { tail } else { 1.0 - tail }
}

#[cfg(test)]
mod tests {
    use tch::Tensor;

    use super::*;
    use crate::backend::{Libtorch, Rowwise, self_check::difference};

    #[test]
    fn each_kind_of_gelu_is_within_a_few_roundings_of_libtorchs() {
        let input = Vec::from_iter((-12_000..12_000).map(|step| step as f32 / 1000.0));
        let row = Tensor::from_slice(&input).view([1, -1]);
        for activation in [
            Activation::Gelu,
            Activation::GeluTanh,
            Activation::QuickGelu,
        ] {
            let expected = Libtorch.activate(activation, &row).unwrap().view(-1);
            let mut out = vec![0.0; input.len()];
            activate_row(activation, &input, &mut out);
            let error = difference(&out, &Vec::try_from(expected).unwrap());
            assert!(error < 2e-6, "{activation:?}: {error}");
        }
    }
}
