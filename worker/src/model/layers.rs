//! Layers that architectures share. Activations are `[tokens, width]`, for a whole batch end to end.
//!
//! The residual stream is f32 on every backend. It sums every layer's output, so in 16 bits it would
//! gather most of the rounding error, and be the first to overflow f16.
//!
//! `plimsoll_plan::cost` counts the tensors that are made here, so a change here may need one there.

use plimsoll_plan::{config::Heads, rope::Rope};
use tch::{Device, Kind, Tensor};

use crate::{
    Result,
    backend::{Backend, Matrix},
    batch::Batch,
    scalar::scalar,
    weights::Weights,
};

/// What every layer of one step shares.
pub struct Pass<'a> {
    pub backend: &'a dyn Backend,
    pub batch: &'a Batch,
    pub angles: Angles,
}

pub struct Linear {
    weight: Box<dyn Matrix>,
    bias: Option<Tensor>,
    outputs: usize,
}

impl Linear {
    /// Loads layers that share an input, each given as (name, outputs), as one product.
    pub fn load(weights: &Weights, parts: &[(String, usize)], inputs: usize, bias: bool) -> Result<Self> {
        let tensors = |kind: &str| {
            parts.iter().map(|(name, size)| (format!("{name}.{kind}"), *size)).collect::<Vec<_>>()
        };
        Ok(Self {
            weight: weights.matrix(&tensors("weight"), inputs)?,
            bias: bias.then(|| weights.vector(&tensors("bias"))).transpose()?,
            outputs: parts.iter().map(|(_, size)| size).sum(),
        })
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let mut out = Tensor::f_empty([x.size2()?.0, self.outputs as i64], (x.f_kind()?, x.device()))?;
        self.weight.multiply(x, &out)?;
        match &self.bias {
            Some(bias) => Ok(out.f_add_(bias)?),
            None => Ok(out),
        }
    }

    /// Uses the weight as a table of embeddings, to start the residual stream.
    pub fn embed(&self, token_ids: &Tensor) -> Result<Tensor> {
        Ok(self.weight.select(token_ids)?.f_to_kind(Kind::Float)?)
    }
}

pub struct RmsNorm {
    weight: Tensor,
    eps: f64,
    activations: Kind,
}

impl RmsNorm {
    pub fn load(weights: &Weights, name: &str, size: usize, eps: f64) -> Result<Self> {
        let weight = weights.vector(&[(format!("{name}.weight"), size)])?;
        Ok(Self { weight, eps, activations: weights.backend.layout().activations })
    }

    /// From the residual stream to the backend's activations.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        Ok(x.f_rms_norm(self.weight.size(), Some(&self.weight), self.eps)?.f_to_kind(self.activations)?)
    }
}

/// Rotary position embeddings. Channel `i` of a head is paired with channel `i + dim / 2`.
pub struct Rotary {
    /// `[dim / 2]`, f32.
    frequencies: Tensor,
    /// `[2, 1]`, f32: the sine's factor for each half of a head.
    signs: Tensor,
    amplitude: Tensor,
}

/// The rotation of each token of a step, in f32.
pub struct Angles {
    /// `[tokens, 1, 1, dim / 2]`
    cos: Tensor,
    /// `[tokens, 1, 2, dim / 2]`
    signed_sin: Tensor,
}

impl Rotary {
    pub fn new(rope: &Rope, device: Device) -> Result<Self> {
        let upload = |values: &[f32]| Tensor::f_from_slice(values)?.f_to_device(device);
        Ok(Self {
            frequencies: upload(&rope.frequencies)?,
            signs: upload(&[-rope.amplitude, rope.amplitude])?.f_view([2, 1])?,
            amplitude: scalar(rope.amplitude)?,
        })
    }

    pub fn at(&self, positions: &Tensor) -> Result<Angles> {
        let radians = positions.f_to_kind(Kind::Float)?.f_view([-1, 1, 1, 1])?.f_mul(&self.frequencies)?;
        Ok(Angles {
            cos: radians.f_cos()?.f_mul(&self.amplitude)?,
            signed_sin: radians.f_sin()?.f_mul(&self.signs)?,
        })
    }
}

impl Angles {
    /// Rotates `[tokens, heads, dim]` in place. The arithmetic is in f32, so it rounds only once.
    fn rotate(&self, heads: &Tensor) -> Result<()> {
        let halves = heads.f_unflatten(2, [2, -1])?;
        let swapped = halves.f_flip(2)?;
        let _ = halves.f_mul(&self.cos)?.f_addcmul_out(&halves, &swapped, &self.signed_sin)?;
        Ok(())
    }
}

pub struct SelfAttention {
    qkv_proj: Linear,
    o_proj: Linear,
    heads: Heads,
}

impl SelfAttention {
    pub fn load(weights: &Weights, name: &str, hidden: usize, heads: Heads, bias: bool) -> Result<Self> {
        let part = |part: &str, outputs: usize| (format!("{name}.{part}"), outputs);
        let qkv = [
            part("q_proj", heads.query_width()),
            part("k_proj", heads.kv_width()),
            part("v_proj", heads.kv_width()),
        ];
        Ok(Self {
            qkv_proj: Linear::load(weights, &qkv, hidden, bias)?,
            o_proj: Linear::load(weights, &[part("o_proj", hidden)], heads.query_width(), bias)?,
            heads,
        })
    }

    pub fn forward(&self, x: &Tensor, cache: &Tensor, pass: &Pass) -> Result<Tensor> {
        let (query, kv, dim) = (self.heads.query as i64, self.heads.kv as i64, self.heads.dim as i64);
        let qkv = self.qkv_proj.forward(x)?.f_view([-1, query + 2 * kv, dim])?;
        pass.angles.rotate(&qkv.f_narrow(1, 0, query + kv)?)?;
        let mixed = Tensor::f_empty([pass.batch.tokens() as i64, query, dim], (x.f_kind()?, x.device()))?;
        pass.backend.attend(self.heads, &qkv, cache, pass.batch, &mixed)?;
        self.o_proj.forward(&mixed.f_view([-1, query * dim])?)
    }
}

/// `down(silu(gate(x)) × up(x))`
pub struct GatedMlp {
    gate_up_proj: Linear,
    down_proj: Linear,
    inner: i64,
}

impl GatedMlp {
    pub fn load(weights: &Weights, name: &str, hidden: usize, inner: usize, bias: bool) -> Result<Self> {
        let part = |part: &str, outputs: usize| (format!("{name}.{part}"), outputs);
        Ok(Self {
            gate_up_proj: Linear::load(
                weights,
                &[part("gate_proj", inner), part("up_proj", inner)],
                hidden,
                bias,
            )?,
            down_proj: Linear::load(weights, &[part("down_proj", hidden)], inner, bias)?,
            inner: inner as i64,
        })
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let both = self.gate_up_proj.forward(x)?;
        let (gate, up) = (both.f_narrow(1, 0, self.inner)?, both.f_narrow(1, self.inner, self.inner)?);
        self.down_proj.forward(&gate.f_silu()?.f_mul_(&up)?)
    }
}
