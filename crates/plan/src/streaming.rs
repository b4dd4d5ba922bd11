//! What a GPU's step takes for the feed-forward weights that are on the host.
//!
//! The host multiplies a few rows itself. For many, it is quicker to stream the weights through the
//! GPU a piece at a time.

use plimsoll_kernels::sizes::KERNEL_TILE_ROWS;
use plimsoll_model::{
    ResolvedModel,
    config::{Experts, Layer, Linear, Mlp},
};
use plimsoll_units::Bytes;

use crate::{BackendKind, F32, MatrixKernel, StepLimits, Target, peaks, weights};

/// An MLP or an expert is streamed if it has this many rows in a step. This is where copying a
/// weight is estimated to cost as much as a desktop's cores take to multiply by it.
pub const LEAST_STREAMED_ROWS: usize = 128;
/// The host multiplies the routed rows of at most this many tokens at a time.
pub const HOST_STEP_TOKENS: usize = 256;
const PIECE_WEIGHTS: usize = 4 << 20;

/// An encoder's step cannot shrink, so streaming could take more of the GPU than offload frees.
pub fn may_stream(model: &ResolvedModel) -> bool {
    !model.is_encoder()
}

/// The rows in a piece of a streamed matrix. A piece is whole panels.
pub fn streamed_rows(columns: usize) -> usize {
    (PIECE_WEIGHTS / columns)
        .next_multiple_of(KERNEL_TILE_ROWS)
        .max(KERNEL_TILE_ROWS)
}

/// What a step takes of a GPU for that, beyond the workspace of a model that is all there.
pub(crate) fn workspace(model: &ResolvedModel, target: &Target, step: StepLimits) -> Bytes {
    let tokens = step.tokens.0;
    let number = target.activation_size();
    let rows_in_f32 = F32 * model.hidden_size * tokens;
    // The sum of the experts has the GPU's part and the host's, and is normalised beside the shared
    // expert's output.
    let sums = |experts: &Experts| rows_in_f32 * 4 + Bytes(12) * experts.router.top_k * tokens;
    let results = number * model.hidden_size * tokens
        + model.experts().map(sums).max().unwrap_or_default()
        + peaks::SMALL_TENSORS;
    if tokens < LEAST_STREAMED_ROWS || !may_stream(model) {
        return results;
    }

    let portable = &target.with_backend(BackendKind::Portable);
    let streaming = |mlp: &Mlp| {
        let pieces = mlp
            .linears()
            .map(|linear| piece(linear, model, portable, tokens));
        peaks::mlp_peak(mlp, model, portable, tokens) + pieces[0].max(pieces[1])
    };
    let dense = model.layers.iter().filter_map(Layer::mlp);
    let mlps = dense.chain(model.experts().map(Experts::first));
    results + mlps.map(streaming).max().unwrap_or_default()
}

/// One piece of a matrix on the GPU, with its part of the output.
fn piece(linear: &Linear, model: &ResolvedModel, target: &Target, tokens: usize) -> Bytes {
    let rows = streamed_rows(linear.inputs).min(linear.outputs());
    let whole = weights::at_rest(linear, model.format, target, MatrixKernel::Backend);
    // A transform of columns comes whole with each piece, and modules may differ in their encoding.
    let at_most = target.dtype.size() * rows * linear.inputs + F32 * linear.inputs;
    at_most.min(whole) + target.activation_size() * rows * tokens + F32 * linear.outputs()
}
