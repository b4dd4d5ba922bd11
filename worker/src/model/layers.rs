//! Layers that architectures share. Activations are `[tokens, width]`, for a whole batch end to end.
//!
//! The residual stream is f32 on every backend. It sums every layer's output, so in 16 bits it would
//! gather most of the rounding error, and be the first to overflow f16.
//!
//! `plimsoll_plan::cost` counts the tensors that are made here, so a change here may need one there.

use std::rc::Rc;

use plimsoll_plan::config::{self, Activation, Heads};
use tch::{Kind, Tensor};

use crate::{
    Error, Result,
    backend::{Angles, Matrix, Rowwise},
    pulse,
    weights::Weights,
};

/// How a layer's rows see each other.
pub struct Pass<'a> {
    pub angles: Option<&'a Angles>,
    /// Takes the queries, keys and values, and fills in the result.
    pub attend: &'a dyn Fn(Heads, &Tensor, &Tensor) -> Result<()>,
}

pub struct Linear {
    /// Their products are joined. There is one, unless a checkpoint has packed the modules differently.
    matrices: Vec<Box<dyn Matrix>>,
    bias: Option<Tensor>,
}

impl Linear {
    pub fn load(weights: &Weights, linear: &config::Linear) -> Result<Self> {
        pulse::beat();
        let biases: Vec<_> =
            linear.modules.iter().map(|module| (format!("{}.bias", module.name), module.outputs)).collect();
        Ok(Self {
            matrices: weights.matrices(linear)?,
            bias: linear.bias.then(|| weights.vector(&biases)).transpose()?,
        })
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let mut out = match &self.matrices[..] {
            [only] => only.multiply(x)?,
            several => Tensor::f_cat(
                &several.iter().map(|matrix| matrix.multiply(x)).collect::<Result<Vec<_>>>()?,
                1,
            )?,
        };
        match &self.bias {
            Some(bias) => Ok(out.f_add_(bias)?),
            None => Ok(out),
        }
    }

    /// Uses the weight as a table, and gives these rows of it in f32.
    pub fn look_up(&self, ids: &Tensor) -> Result<Tensor> {
        let [table] = &self.matrices[..] else {
            return Err(Error::Torch("a table is one matrix".to_owned()));
        };
        Ok(table.select(ids)?.f_to_kind(Kind::Float)?)
    }
}

pub struct Norm {
    weight: Tensor,
    /// Only a layer norm has one.
    bias: Option<Tensor>,
    eps: f64,
    activations: Kind,
    rowwise: Rc<dyn Rowwise>,
}

impl Norm {
    pub fn load(weights: &Weights, norm: &config::Norm) -> Result<Self> {
        let vector = |part| weights.vector(&[(format!("{}.{part}", norm.name), norm.size)]);
        Ok(Self {
            weight: vector("weight")?,
            bias: norm.centred.then(|| vector("bias")).transpose()?,
            eps: norm.eps,
            activations: weights.backend.layout().activations,
            rowwise: weights.backend.rowwise(),
        })
    }

    /// From the residual stream to the backend's activations.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let normed = self.in_f32(x)?;
        Ok(if self.activations == Kind::Float { normed } else { normed.f_to_kind(self.activations)? })
    }

    pub fn in_f32(&self, x: &Tensor) -> Result<Tensor> {
        match &self.bias {
            Some(bias) => {
                Ok(x.f_layer_norm(self.weight.size(), Some(&self.weight), Some(bias), self.eps, false)?)
            }
            None => self.rowwise.rms_norm(x, &self.weight, self.eps),
        }
    }
}

struct SelfAttention {
    qkv: Linear,
    head_norms: Vec<Norm>,
    output: Linear,
    heads: Heads,
}

impl SelfAttention {
    fn forward(&self, x: &Tensor, pass: &Pass, rowwise: &dyn Rowwise) -> Result<Tensor> {
        let (query, kv, dim) = (self.heads.query as i64, self.heads.kv as i64, self.heads.dim as i64);
        let qkv = self.qkv.forward(x)?.f_view([-1, query + 2 * kv, dim])?;
        for (norm, (first, count)) in self.head_norms.iter().zip([(0, query), (query, kv)]) {
            let mut heads = qkv.f_narrow(1, first, count)?;
            heads.f_copy_(&norm.in_f32(&heads.f_to_kind(Kind::Float)?)?)?;
        }
        if let Some(angles) = pass.angles {
            rowwise.rotate(&qkv, self.heads.query + self.heads.kv, angles)?;
        }
        let mixed = Tensor::f_empty([x.size2()?.0, query, dim], (x.f_kind()?, x.device()))?;
        (pass.attend)(self.heads, &qkv, &mixed)?;
        self.output.forward(&mixed.f_view([-1, query * dim])?)
    }
}

struct Mlp {
    up: Linear,
    activation: Activation,
    down: Linear,
}

impl Mlp {
    fn forward(&self, x: &Tensor, rowwise: &dyn Rowwise) -> Result<Tensor> {
        self.down.forward(&rowwise.activate(self.activation, &self.up.forward(x)?)?)
    }
}

pub struct Layer {
    attention_norm: Norm,
    attention: SelfAttention,
    mlp_norm: Norm,
    mlp: Mlp,
    rowwise: Rc<dyn Rowwise>,
}

impl Layer {
    pub fn load(weights: &Weights, layer: &config::Layer) -> Result<Self> {
        let (linear, norm) = (|linear| Linear::load(weights, linear), |norm| Norm::load(weights, norm));
        Ok(Self {
            attention_norm: norm(&layer.attention_norm)?,
            attention: SelfAttention {
                qkv: linear(&layer.qkv)?,
                head_norms: layer.head_norms.iter().flatten().map(norm).collect::<Result<_>>()?,
                output: linear(&layer.output)?,
                heads: layer.heads,
            },
            mlp_norm: norm(&layer.mlp_norm)?,
            mlp: Mlp { up: linear(&layer.up)?, activation: layer.activation, down: linear(&layer.down)? },
            rowwise: weights.backend.rowwise(),
        })
    }

    pub fn forward(&self, mut x: Tensor, pass: &Pass) -> Result<Tensor> {
        pulse::beat();
        let rowwise = &*self.rowwise;
        let mixed = self.attention.forward(&self.attention_norm.forward(&x)?, pass, rowwise)?;
        rowwise.add(&mut x, &mixed)?;
        drop(mixed);
        let transformed = self.mlp.forward(&self.mlp_norm.forward(&x)?, rowwise)?;
        rowwise.add(&mut x, &transformed).map(|()| x)
    }
}
