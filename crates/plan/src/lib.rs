//! The memory planner, and the flags that it depends on. Nothing here links libtorch or reads a
//! weight.
//!
//! A [`Planner`] is given a resolved model, a [`Target`] and the device's memory. It makes a
//! [`MemoryPlan`] for a [`Placement`], and a [`WorkerPlan`] has one for each placement that a worker
//! may move to. No step changes its input.

pub mod buffers;
pub mod device;
pub mod models;
pub mod options;
pub mod sharing;

mod cache_groups;
mod choices;
mod host;
mod kernel;
mod kv_bytes;
mod peaks;
mod placement;
mod plan;
mod planner;
mod reads;
mod share;
mod split;
mod steps;
mod streaming;
mod target;
mod ways;
mod weights;
mod worker_plan;

use plimsoll_units::Bytes;

pub use self::{
    buffers::Buffers,
    cache_groups::{CacheGroup, CacheGroups, CacheSlot, StageSlots, StateLayout},
    choices::judge_choices,
    host::HostPlan,
    kernel::{MatrixKernel, MatrixUse, experts_kernel, matrix_kernel, needs_libtorch},
    kv_bytes::{kv_bytes_per_sequence, kv_bytes_per_token, state_bytes},
    peaks::tile_workspace,
    placement::{EXPERT_PORTIONS, Placement, Stage, StageDevice, experts_in_portions},
    plan::{Allowance, MemoryPlan},
    planner::{Measurements, Planner},
    reads::reads_per_token,
    share::DeviceShare,
    split::{OtherGpu, split_layers},
    steps::StepLimits,
    streaming::{HOST_STEP_TOKENS, LEAST_STREAMED_ROWS, may_stream, streamed_rows},
    target::{BackendKind, CUDA_CONTEXT, DeviceMemory, KernelFailures, Processor, Target},
    ways::{DoesNotFit, Way},
    weights::PIECE_WEIGHTS,
    worker_plan::WorkerPlan,
};

const F32: Bytes = Bytes(4);
