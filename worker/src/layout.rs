//! Where tensors live, and in which of libtorch's types.

use plimsoll_model::Dtype;
use tch::{Device, Kind, Tensor};

use crate::Result;

/// Where a backend's tensors live, and in which types.
#[derive(Debug, Clone, Copy)]
pub struct Layout {
    pub device: Device,
    /// This is also the type of the KV cache.
    pub weights: Kind,
    pub activations: Kind,
}

impl Layout {
    /// Given the main device's layout, this is that of another of the worker's devices.
    pub(crate) fn on_device(self, index: usize) -> Self {
        let device = match self.device {
            Device::Cuda(_) => Device::Cuda(index),
            only => only,
        };
        Self { device, ..self }
    }

    /// The layout whose device and types are those of these activations.
    pub(crate) fn of(activations: &Tensor) -> Result<Self> {
        let kind = activations.f_kind()?;
        Ok(Self {
            device: activations.device(),
            weights: kind,
            activations: kind,
        })
    }

    /// Brings activations here. They are converted on the host, so a GPU never has them twice.
    pub(crate) fn receive(self, activations: &Tensor) -> Result<Tensor> {
        let on_host = activations.f_to_device(Device::Cpu)?;
        Ok(on_host
            .f_to_kind(self.activations)?
            .f_to_device(self.device)?)
    }

    pub(crate) fn uniform(device: Device, dtype: Dtype) -> Self {
        Self {
            device,
            weights: kind_of(dtype),
            activations: kind_of(dtype),
        }
    }
}

pub fn kind_of(dtype: Dtype) -> Kind {
    match dtype {
        Dtype::F32 => Kind::Float,
        Dtype::F16 => Kind::Half,
        Dtype::Bf16 => Kind::BFloat16,
    }
}
