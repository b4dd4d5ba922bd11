//! Builds the backend that a target names.

use plimsoll_model::ResolvedModel;
use plimsoll_plan::{BackendKind, Target};

use super::{
    Backend,
    cpu::{Cpu, Isa},
    portable::Portable,
    self_check::{self, ModelShapes},
};
use crate::{Result, threads};

/// Returns the target's backend if it gives right answers, and otherwise the portable one. The cuda
/// backend's kernels stand in front of the portable one, and have [their own
/// check](crate::kernel_check).
pub fn choose(
    target: &Target,
    device: tch::Device,
    model: &ResolvedModel,
) -> Result<Box<dyn Backend>> {
    if let Some(reason) = &target.kernels_need {
        tracing::info!("using the portable backend, because the CUDA kernels need {reason}");
    }
    let portable = Portable::new(device, target.dtype);
    match target.backend {
        BackendKind::Portable | BackendKind::Cuda => Ok(Box::new(portable)),
        BackendKind::Cpu => {
            let fast = Box::new(Cpu::new(Isa::best(), target.dtype));
            let backend = self_check::verified(fast, portable, &ModelShapes::of(model))?;
            if backend.kind() == BackendKind::Cpu {
                threads::take_from_libtorch();
            }
            Ok(backend)
        }
    }
}
