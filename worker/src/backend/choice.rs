//! Builds the backend that a target names.

use plimsoll_plan::{
    config::ModelConfig,
    cost::{BackendKind, Target},
};

use super::{
    Backend,
    cpu::{Cpu, Isa},
    cuda::Cuda,
    portable::Portable,
    self_check,
};
use crate::Result;

/// The target's backend if it gives right answers, and otherwise the portable one.
pub fn choose(target: &Target, device: tch::Device, config: &ModelConfig) -> Result<Box<dyn Backend>> {
    let (heads, packed) = (config.heads(), config.format.is_some());
    if let Some(reason) = &target.flash_attention_needs {
        tracing::info!("using the portable backend, because flash attention needs {reason}");
    }
    let portable = Portable::new(device, target.dtype);
    match target.backend {
        BackendKind::Portable => Ok(Box::new(portable)),
        BackendKind::Cpu => {
            self_check::verified(Box::new(Cpu::new(Isa::best(), target.dtype)), portable, heads, packed)
        }
        BackendKind::Cuda => self_check::verified(Box::new(Cuda::new(target.dtype)), portable, heads, packed),
    }
}
