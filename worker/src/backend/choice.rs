//! Picks the backend for a device and a model.

use plimsoll_plan::{config::Heads, device::Dtype, options::BackendChoice};

use super::{
    Backend,
    cpu::{Cpu, Isa},
    cuda::Cuda,
    portable::Portable,
    self_check,
};
use crate::{Result, device::Device};

/// The fastest backend that applies and gives right answers. Any other outcome is logged.
pub fn choose(
    device: &Device,
    dtype: Dtype,
    heads: Heads,
    choice: BackendChoice,
) -> Result<Box<dyn Backend>> {
    let portable = Portable::new(device.torch(), dtype);
    let fast: Box<dyn Backend> = match (choice, device.capability) {
        (BackendChoice::Portable, _) => return Ok(Box::new(portable)),
        (BackendChoice::Auto, None) => Box::new(Cpu::new(Isa::best(), dtype)),
        (BackendChoice::Auto, Some(capability)) => match Cuda::new(capability, dtype, heads) {
            Ok(cuda) => Box::new(cuda),
            Err(reason) => {
                tracing::info!("using the portable backend, because flash attention needs {reason}");
                return Ok(Box::new(portable));
            }
        },
    };
    self_check::verified(fast, portable, heads)
}
