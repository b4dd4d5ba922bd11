//! Where Plimsoll's CUDA kernels run: on a physical GPU, or on the simulated one.

use anyhow::{Result, bail};
use plimsoll_kernels::{
    Capability, Gpu, KernelVariant,
    driver::{CudaGpu, Driver},
    host::HostGpu,
};
use plimsoll_plan::device::{DeviceChoice, SimFault, SimKernels};

use super::{driver, shim, sim::SimExecutor};

pub struct KernelDevice {
    pub capability: Capability,
    kind: Kind,
}

enum Kind {
    Physical(Driver),
    Simulated(SimExecutor),
}

impl KernelDevice {
    /// Opens a device for a process that only checks kernels, and never loads libtorch's CUDA
    /// libraries. No other thread may be running.
    pub fn open(choice: DeviceChoice, sim_kernels: SimKernels) -> Result<Self> {
        if let DeviceChoice::Cuda(_) = choice {
            driver::open_only(&[choice])?;
        }
        Self::of_open_device(choice, 0, sim_kernels, None)
    }

    /// `ordinal` is the device's place among those that this process has opened.
    pub(super) fn of_open_device(
        name: DeviceChoice,
        ordinal: usize,
        sim_kernels: SimKernels,
        fault: Option<SimFault>,
    ) -> Result<Self> {
        match name {
            DeviceChoice::Cuda(_) => {
                let driver = Driver::open()?.for_gpu(ordinal);
                Ok(Self {
                    capability: driver.card()?.capability,
                    kind: Kind::Physical(driver),
                })
            }
            DeviceChoice::Sim(card) => {
                let executor = SimExecutor {
                    mode: sim_kernels,
                    capability: card.capability,
                    fault,
                };
                Ok(Self {
                    capability: card.capability,
                    kind: Kind::Simulated(executor),
                })
            }
            DeviceChoice::Auto | DeviceChoice::Cpu => bail!("{name} is not a card"),
        }
    }

    pub fn gpu(&self, variant: KernelVariant) -> Result<Box<dyn Gpu>> {
        Ok(match self.kind {
            Kind::Physical(driver) => {
                Box::new(CudaGpu::new(driver, variant, &shim::libtorch_folder())?)
            }
            Kind::Simulated(executor) => Box::new(HostGpu::new(variant, executor)),
        })
    }
}
