//! The sizes that a step may have, and the workspace of each.

use plimsoll_model::ResolvedModel;
use plimsoll_units::{Bytes, Tokens};

use crate::{
    BackendKind, Buffers, Placement, Planner, Target, buffers, needs_libtorch, peaks, streaming,
    tile_workspace,
};

/// Step sizes as (tokens, sequences), from the fastest to the leanest.
const CUDA_STEPS: [(usize, usize); 8] = [
    (2048, 512),
    (2048, 256),
    (2048, 128),
    (1024, 64),
    (512, 32),
    (256, 16),
    (128, 8),
    (32, 2),
];
/// The portable backend attends to one sequence at a time, so more of them would gain nothing.
const PORTABLE_STEPS: &[(usize, usize)] = CUDA_STEPS.split_at(2).1;
/// On the CPU a longer step is no faster, and keeps running streams waiting.
const CPU_STEPS: [(usize, usize); 3] = [(256, 64), (128, 16), (32, 2)];
/// Each decode step waits for the host, so it has few sequences.
const STREAMING_STEPS: [(usize, usize); 6] = [
    (2048, 16),
    (1024, 16),
    (512, 16),
    (256, 16),
    (128, 8),
    (32, 2),
];
/// If the host computes a prompt too, a step is no longer than the CPU's.
const OFFLOAD_STEPS: &[(usize, usize)] = STREAMING_STEPS.split_at(3).1;
/// A tile takes about as long as this many tokens of a small language model.
const TOKENS_PER_TILE: usize = 512;

/// The most that one step may hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StepLimits {
    pub tokens: Tokens,
    /// This is at most `tokens`, so that every decoding sequence moves in every step. It also
    /// bounds the rows of logits.
    pub sequences: usize,
}

impl StepLimits {
    /// The tiles of images that a step may encode first. They go one by one, so this bounds only
    /// time.
    pub fn tiles(&self) -> usize {
        (self.tokens.0 / TOKENS_PER_TILE).max(1)
    }
}

/// A size of step, and the workspace that it needs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct PlannedStep {
    pub limits: StepLimits,
    pub workspace: Bytes,
}

/// Every step that the target may take, from the largest down. There is at least one.
pub(crate) fn steps(planner: &Planner, placement: &Placement) -> Vec<PlannedStep> {
    let Planner {
        model,
        target,
        measured,
        ..
    } = *planner;
    let sizes = sizes(model, target, placement);
    let may_fit = |step: &StepLimits| {
        measured
            .too_long
            .is_none_or(|too_long| step.tokens < too_long)
    };
    let largest = sizes.iter().position(may_fit).unwrap_or(sizes.len() - 1);
    let planned = |&limits| {
        let mut workspace = workspace(model, target, limits)
            + peaks::adapter_workspace(model, target, limits)
            + measured.surplus;
        if placement.offloaded_layers() > 0 {
            workspace = workspace + streaming::workspace(model, target, limits);
        }
        PlannedStep { limits, workspace }
    };
    sizes[largest..].iter().map(planned).collect()
}

/// Whether there are weights on the host, and a long prompt streams them all through the GPU.
/// An MLP that has adapters is not streamed.
pub(crate) fn streams_prompts(model: &ResolvedModel, placement: &Placement) -> bool {
    placement.offloaded_layers() > 0
        && placement.whole_layers_on_host() == 0
        && !model.has_adapters()
        && streaming::may_stream(model)
}

/// The flags replace the largest of the usual sizes, and bound the others. An encoder cannot compute
/// an input in chunks, so each of its steps holds the longest one.
fn sizes(model: &ResolvedModel, target: &Target, placement: &Placement) -> Vec<StepLimits> {
    let usual: &[_] = if !target.on_gpu() {
        &CPU_STEPS
    } else if streams_prompts(model, placement) {
        &STREAMING_STEPS
    } else if placement.offloaded_layers() > 0 {
        OFFLOAD_STEPS
    } else if target.backend == BackendKind::Cuda {
        &CUDA_STEPS
    } else {
        PORTABLE_STEPS
    };
    let (usual_tokens, usual_sequences) = usual[0];
    let sequences = target.max_sequences.unwrap_or(usual_sequences);
    let tokens = target
        .max_step_tokens
        .map_or(usual_tokens.max(sequences), |tokens| tokens.0);
    let least_tokens = if model.is_encoder() {
        target.wanted_context(model)
    } else {
        Tokens(1)
    };
    let bounded = |(own_tokens, own_sequences): (usize, usize)| StepLimits {
        tokens: Tokens(own_tokens.min(tokens)).max(least_tokens),
        sequences: own_sequences.min(sequences).min(tokens),
    };
    let mut sizes: Vec<_> = [(tokens, sequences)]
        .into_iter()
        .chain(usual.iter().copied())
        .map(bounded)
        .collect();
    sizes.dedup();
    sizes
}

fn workspace(model: &ResolvedModel, target: &Target, step: StepLimits) -> Bytes {
    let tile = tile_workspace(model, target);
    if target.backend != BackendKind::Cuda {
        return peaks::workspace(model, target, step).max(tile);
    }
    // The buffers stay allocated, so what libtorch makes for a moment comes on top of them.
    let temporaries = if needs_libtorch(model, target) {
        peaks::workspace(model, target, step)
    } else if buffers::uses_cublas(target, step) {
        target.cublas_workspace()
    } else {
        Bytes(0)
    };
    let pooler = peaks::pooler_workspace(model, target, step);
    Buffers::new(model, target, step).total() + temporaries.max(tile).max(pooler)
}
