//! The two operations that decide a model's speed and memory, behind one interface.

pub mod cpu;
pub mod cuda;
pub mod portable;
pub mod self_check;

mod choice;
mod dense;

pub use choice::choose;
use plimsoll_plan::{config::Heads, cost::BackendKind, device::Dtype};
use tch::{Device, Kind, Tensor};

use crate::{Result, batch::Batch};

pub trait Backend {
    fn kind(&self) -> BackendKind;

    /// What logs and status call it.
    fn name(&self) -> String;

    fn layout(&self) -> Layout;

    /// Takes a `[rows, columns]` host tensor of the weights' type.
    fn matrix(&self, weight: &Tensor) -> Result<Box<dyn Matrix>>;

    /// Stores the batch's keys and values in `cache`, one layer of a [`KvCache`](crate::memory::KvCache),
    /// and then lets each token attend to its own sequence so far.
    ///
    /// `qkv` is `[tokens, query heads + 2 × kv heads, dim]`; `out` is `[tokens, query heads, dim]`.
    fn attend(&self, heads: Heads, qkv: &Tensor, cache: &Tensor, batch: &Batch, out: &Tensor) -> Result<()>;
}

/// A `[rows, columns]` weight matrix, in whatever form its backend multiplies fastest.
pub trait Matrix {
    /// `out = x · selfᵀ`, where `x` is `[n, columns]` and `out` is `[n, rows]`.
    fn multiply(&self, x: &Tensor, out: &Tensor) -> Result<()>;

    /// `[ids, columns]`: the rows with these indices, as activations.
    fn select(&self, ids: &Tensor) -> Result<Tensor>;
}

/// Where a backend's tensors live, and in which types.
#[derive(Debug, Clone, Copy)]
pub struct Layout {
    pub device: Device,
    /// Also the type of the KV cache.
    pub weights: Kind,
    pub activations: Kind,
}

impl Layout {
    fn uniform(device: Device, dtype: Dtype) -> Self {
        Self { device, weights: kind_of(dtype), activations: kind_of(dtype) }
    }
}

pub fn kind_of(dtype: Dtype) -> Kind {
    match dtype {
        Dtype::F32 => Kind::Float,
        Dtype::F16 => Kind::Half,
        Dtype::Bf16 => Kind::BFloat16,
    }
}

/// What attention scores are multiplied by.
fn score_scale(heads: Heads) -> f64 {
    (heads.dim as f64).sqrt().recip()
}
