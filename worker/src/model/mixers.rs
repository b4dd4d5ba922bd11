//! The loaded parts of a layer that pass information between tokens.

use plimsoll_model::{
    config::{self, DeltaHeads, Heads},
    rope::Rope,
};
use tch::Tensor;

use super::{
    loader::Loader,
    parts::{Linear, Norm},
};
use crate::Result;

pub struct SelfAttention {
    pub qkv_proj: Linear,
    /// The norms of the heads all have the same epsilon.
    pub q_norm: Option<Norm>,
    pub k_norm: Option<Norm>,
    pub v_norm: Option<Norm>,
    pub sinks: Option<Tensor>,
    pub o_proj: Linear,
    pub heads: Heads,
    /// The index of the layer's RoPE among those of the model.
    pub rope: Option<usize>,
}

impl SelfAttention {
    /// `ropes` are those of the model.
    pub fn load(loader: &Loader, attention: &config::Attention, ropes: &[&Rope]) -> Result<Self> {
        let own_rope = attention.rope.as_ref();
        Ok(Self {
            qkv_proj: Linear::load(loader, &attention.qkv_proj)?,
            q_norm: Norm::load_if_any(loader, &attention.q_norm)?,
            k_norm: Norm::load_if_any(loader, &attention.k_norm)?,
            v_norm: Norm::load_if_any(loader, &attention.v_norm)?,
            sinks: loader.vector_if_any(&attention.sinks)?,
            o_proj: Linear::load(loader, &attention.o_proj)?,
            heads: attention.heads,
            rope: ropes.iter().position(|&rope| Some(rope) == own_rope),
        })
    }
}

pub struct GatedDeltaNet {
    pub in_proj: Linear,
    pub conv1d: Tensor,
    pub a_log: Tensor,
    pub dt_bias: Tensor,
    pub norm: Norm,
    pub out_proj: Linear,
    pub heads: DeltaHeads,
}

impl GatedDeltaNet {
    pub fn load(loader: &Loader, net: &config::GatedDeltaNet) -> Result<Self> {
        let mut a_log = loader.read(&net.a_log)?;
        if net.is_a_log_raised {
            a_log = a_log.f_neg()?.f_log()?;
        }
        Ok(Self {
            in_proj: Linear::load(loader, &net.in_proj)?,
            conv1d: loader.vector(&net.conv1d)?,
            a_log: loader.upload(&a_log)?,
            dt_bias: loader.vector(&net.dt_bias)?,
            norm: Norm::load(loader, &net.norm)?,
            out_proj: Linear::load(loader, &net.out_proj)?,
            heads: net.heads,
        })
    }
}
