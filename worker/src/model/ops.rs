//! The operations that a forward pass is written in. [`Stepwise`](super::stepwise::Stepwise) runs
//! them on a backend, and [`Fused`](super::fused::Fused) on Plimsoll's CUDA kernels.

use plimsoll_kernels::ops as kernels;
use plimsoll_model::config::Activation;
use plimsoll_plan::CacheSlot;
use tch::Tensor;

use super::{
    experts::{ExpertSet, Mixture, MixtureInput, Route, Router},
    mixers::{GatedDeltaNet, SelfAttention},
    parts::{AddedTable, Linear, Norm},
};
use crate::{Result, backend::AdapterRows};

/// The residual stream.
pub struct Residual {
    /// `[tokens, hidden]`, f32.
    pub hidden: Tensor,
    /// An update that the next norm's kernel adds on its way, and the tensor that it points into.
    pub pending: Option<(kernels::Update, Tensor)>,
}

impl Residual {
    pub fn new(hidden: Tensor) -> Self {
        Self {
            hidden,
            pending: None,
        }
    }
}

/// `x = (x + norm(values) × multiplier) × stream_multiplier`
pub struct Update<'a> {
    pub values: Tensor,
    pub norm: Option<&'a Norm>,
    pub multiplier: f32,
    pub stream_multiplier: f32,
}

impl Update<'_> {
    /// An update that only adds.
    pub fn of(values: Tensor) -> Self {
        Self {
            values,
            norm: None,
            multiplier: 1.0,
            stream_multiplier: 1.0,
        }
    }
}

/// The input of a matmul.
pub struct Input {
    /// `[tokens, columns]`
    pub rows: Tensor,
    /// Whether its columns are already in the form that the packed matrix wants.
    pub is_arranged: bool,
}

impl Input {
    pub fn plain(rows: Tensor) -> Self {
        Self {
            rows,
            is_arranged: false,
        }
    }
}

/// A result may lie in a buffer that is used again: an [`Input`] lasts until the next one is made,
/// and the result of [`linear`](Self::linear) until the next. `next` is the matmul that an input is
/// for, if there is only one.
pub trait Ops {
    /// The step's rows that have a LoRA adapter.
    fn adapter_rows(&self) -> &[AdapterRows];

    /// The step's tokens, looked up in a table and multiplied: `[tokens, hidden]`, f32.
    fn embed(&self, table: &Linear, multiplier: f32) -> Result<Tensor>;

    /// Adds the rows of a table for the tokens' positions, or for their types.
    fn add_embeddings(&self, hidden: &mut Tensor, table: &AddedTable) -> Result<()>;

    /// Starts a residual stream on its own device.
    fn receive(&self, hidden: Tensor) -> Result<Residual>;

    /// Moves per-layer inputs to the device that these operations run on.
    fn receive_per_layer_inputs(&self, inputs: Tensor) -> Result<Tensor>;

    /// The addition may be left to the next operation that reads the stream.
    fn add(&self, residual: &mut Residual, update: Update) -> Result<()>;

    /// Makes an addition that has been left for later.
    fn finish_adding(&self, _residual: &mut Residual) -> Result<()> {
        Ok(())
    }

    /// The stream as it is, without a norm.
    fn read(&self, residual: &mut Residual, next: &Linear) -> Result<Input>;

    fn norm(&self, residual: &mut Residual, norm: &Norm, next: Option<&Linear>) -> Result<Input>;

    /// The norm of only those rows whose logits are wanted.
    fn final_norm(&self, residual: &mut Residual, norm: &Norm, next: &Linear) -> Result<Input>;

    fn linear(&self, linear: &Linear, input: &Input) -> Result<Tensor>;

    /// Like [`linear`](Self::linear), but it does not write over the shared expert's output.
    fn router_logits(&self, router: &Linear, input: &Input) -> Result<Tensor> {
        self.linear(router, input)
    }

    /// From queries, keys and values to the output projection's input.
    fn attend(&self, attention: &SelfAttention, slot: CacheSlot, qkv: &Tensor) -> Result<Input>;

    /// From a gated delta net's input projection to its output projection's input.
    fn gated_delta_rule(
        &self,
        net: &GatedDeltaNet,
        slot: CacheSlot,
        projected: &Tensor,
    ) -> Result<Input>;

    /// Applies the activation to `x`, and multiplies the result element by element by any
    /// `multipliers`, which are in f32.
    fn activate(
        &self,
        activation: Activation,
        x: &Tensor,
        multipliers: Option<&Tensor>,
        next: &Linear,
    ) -> Result<Input>;

    /// Sends each token through the experts that its logits choose, and sums their outputs and the
    /// shared expert's. The set must have all the experts.
    fn moe(&self, mixture: &Mixture, experts: &ExpertSet, input: MixtureInput) -> Result<Tensor>;

    /// Each token's weighted sum, in f32, over routes that the host has chosen. They are in the
    /// order of their tokens. On a GPU, this returns before the work is done.
    fn sum_routes(
        &self,
        router: &Router,
        experts: &ExpertSet,
        x: &Tensor,
        routes: &[Route],
    ) -> Result<Tensor>;

    /// Replaces each logit `x` with `cap × tanh(x / cap)`.
    fn soft_cap(&self, logits: &Tensor, cap: f32) -> Result<()>;
}
