//! What a layer does between its matmuls, to each row alone. These are libtorch's operations, and a
//! backend may have faster ones.

use plimsoll_model::config::Activation;
use tch::Tensor;

use crate::{Result, scalar::scalar};

/// The rotation of each token of a step, in f32. Channel `i` of a head is paired with channel
/// `i + pairs`, and any channels after the pairs stay as they are.
pub struct Angles {
    /// `[tokens, 1, 1, pairs]`
    pub cos: Tensor,
    /// `[tokens, 1, 2, pairs]`: the sine's factor for each channel of a pair.
    pub signed_sin: Tensor,
}

impl Angles {
    pub fn pairs(&self) -> Result<i64> {
        Ok(self.cos.size4()?.3)
    }
}

pub trait Rowwise {
    /// The input and the result are in f32.
    fn rms_norm(&self, x: &Tensor, weight: &Tensor, eps: f64) -> Result<Tensor> {
        Ok(x.f_rms_norm(weight.size(), Some(weight), eps)?)
    }

    /// The input and the result are in f32.
    fn layer_norm(&self, x: &Tensor, weight: &Tensor, bias: &Tensor, eps: f64) -> Result<Tensor> {
        Ok(x.f_layer_norm(weight.size(), Some(weight), Some(bias), eps, false)?)
    }

    /// Rotates the first `count` heads of `[tokens, heads, dim]` in place. The arithmetic is in
    /// f32, so it rounds once.
    fn rotate(&self, heads: &Tensor, count: usize, angles: &Angles) -> Result<()> {
        let halves = heads
            .f_narrow(1, 0, count as i64)?
            .f_narrow(2, 0, 2 * angles.pairs()?)?
            .f_unflatten(2, [2, -1])?;
        let swapped = halves.f_flip(2)?;
        let _ = halves
            .f_mul(&angles.cos)?
            .f_addcmul_out(&halves, &swapped, &angles.signed_sin)?;
        Ok(())
    }

    fn activate(&self, activation: Activation, x: &Tensor) -> Result<Tensor> {
        let half = x.size2()?.1 / 2;
        Ok(match activation {
            Activation::GatedSilu => x
                .f_narrow(1, 0, half)?
                .f_silu()?
                .f_mul_(&x.f_narrow(1, half, half)?)?,
            Activation::GatedGeluTanh => x
                .f_narrow(1, 0, half)?
                .f_gelu("tanh")?
                .f_mul_(&x.f_narrow(1, half, half)?)?,
            Activation::ClampedSwiglu { alpha, limit } => clamped_swiglu(x, alpha, limit)?,
            Activation::Gelu => x.f_gelu("none")?,
            Activation::GeluTanh => x.f_gelu("tanh")?,
            Activation::QuickGelu => x.f_mul(&scalar(1.702_f32)?)?.f_sigmoid_()?.f_mul_(x)?,
        })
    }

    /// Adds `[tokens, width]` to the residual stream.
    fn add(&self, x: &mut Tensor, more: &Tensor) -> Result<()> {
        Ok(x.f_add_(more).map(drop)?)
    }

    /// Adds a vector in f32 to each row.
    fn add_bias(&self, x: &mut Tensor, bias: &Tensor) -> Result<()> {
        Ok(x.f_add_(bias).map(drop)?)
    }

    /// The rows of `x` with these indices.
    fn gather(&self, x: &Tensor, rows: &[i64]) -> Result<Tensor> {
        let rows = Tensor::f_from_slice(rows)?.f_to_device(x.device())?;
        Ok(x.f_index_select(0, &rows)?)
    }

    /// Multiplies these `rows` of `x` by their `weights`, and sums each run of `terms` of them in
    /// f32.
    fn weighted_sums(
        &self,
        x: &Tensor,
        rows: &[i64],
        weights: &[f32],
        terms: usize,
    ) -> Result<Tensor> {
        let weights = Tensor::f_from_slice(weights)?.f_to_device(x.device())?;
        Ok(self
            .gather(x, rows)?
            .f_view([-1, terms as i64, x.size2()?.1])?
            .f_mul(&weights.f_view([-1, terms as i64, 1])?)?
            .f_sum_dim_intlist(1, false, None)?)
    }
}

pub struct Libtorch;

impl Rowwise for Libtorch {}

fn clamped_swiglu(x: &Tensor, alpha: f32, limit: f32) -> Result<Tensor> {
    let pairs = x.f_unflatten(1, [-1, 2])?;
    let mut gated = pairs.f_select(2, 0)?.f_minimum(&scalar(limit)?)?;
    let sigmoids = gated.f_mul(&scalar(alpha)?)?.f_sigmoid_()?;
    gated = gated.f_mul_(&sigmoids)?;
    drop(sigmoids);
    let ups = pairs.f_select(2, 1)?.f_minimum(&scalar(limit)?)?;
    let ups = ups.f_maximum(&scalar(-limit)?)?.f_add_(&scalar(1_f32)?)?;
    Ok(gated.f_mul_(&ups)?)
}

/// Replaces each `x` with `cap × tanh(x / cap)`.
pub fn soft_cap(x: &Tensor, cap: f32) -> Result<()> {
    let cap = scalar(cap)?;
    let _ = x.shallow_clone().f_div_(&cap)?.f_tanh_()?.f_mul_(&cap)?;
    Ok(())
}
