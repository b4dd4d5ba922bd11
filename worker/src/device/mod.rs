//! What a worker runs on: the CPU, or one or more GPUs, and the use of their memory. Only this
//! module can tell a simulated GPU from a real one.

mod discovery;
mod driver;
pub mod heap;
pub mod host;
mod kernels;
mod ledger;
mod open;
pub mod shim;
pub mod sim;

use std::path::PathBuf;

use anyhow::Result;
use plimsoll_plan::{
    DeviceMemory, Processor,
    device::{SimFault, SimKernels, WorkerDevices},
    sharing::HostShare,
};
use plimsoll_units::Bytes;

use self::ledger::Ledger;
pub use self::{
    discovery::{describe, resolve},
    kernels::KernelDevice,
    ledger::{Usage, memory_outside_the_allocator, outside_the_allocator},
};

/// A worker sees only its own GPUs, so an index into `name` is also libtorch's and the driver's.
#[derive(Debug, Clone)]
pub struct Device {
    /// Never `Auto`.
    pub name: WorkerDevices,
    /// Among several GPUs, this has the lowest capability.
    pub processor: Processor,
    /// The program that checks the CUDA kernels in a child process. Without one, they are checked
    /// in this process.
    pub self_check_program: Option<PathBuf>,
    pub skips_self_check: bool,
    pub sim_kernels: SimKernels,
    sim_fault: Option<SimFault>,
    /// One for each device of `name`.
    ledgers: Vec<Ledger>,
    /// What may be planned for of the memory that the host had free at the start.
    host: Bytes,
}

impl Device {
    pub fn count(&self) -> usize {
        self.ledgers.len()
    }

    /// The most that the worker may use of all its devices together.
    pub fn limit(&self) -> Bytes {
        self.ledgers.iter().map(|ledger| ledger.limit).sum()
    }

    /// The device as one of several models sees it.
    pub fn for_model(&self, share: HostShare) -> Self {
        let mut device = self.clone();
        device.host = share.own;
        for ledger in &mut device.ledgers {
            ledger.limit = ledger.limit.saturating_sub(share.set_aside);
        }
        device
    }

    /// One of the GPUs, for checking kernels. No simulated fault strikes there.
    pub fn kernels(&self, gpu: usize) -> Result<KernelDevice> {
        KernelDevice::of_open_device(self.name.all()[gpu], gpu, self.sim_kernels, None)
    }

    /// One of the GPUs, for running a model's kernels.
    pub fn serving_kernels(&self, gpu: usize) -> Result<KernelDevice> {
        KernelDevice::of_open_device(self.name.all()[gpu], gpu, self.sim_kernels, self.sim_fault)
    }

    /// Caps libtorch's allocator on each GPU at what the limit leaves after the context and that
    /// GPU's entry of `reserved`.
    pub fn cap_allocators(&self, reserved: impl Iterator<Item = Bytes>) -> crate::Result<()> {
        let mut ledgers = self.ledgers.iter().zip(reserved);
        ledgers.try_for_each(|(ledger, reserved)| ledger.cap_allocator(reserved))
    }

    pub fn is_card(&self) -> bool {
        matches!(self.processor, Processor::Card(_))
    }

    /// The main device.
    pub fn torch(&self) -> tch::Device {
        if self.is_card() {
            tch::Device::Cuda(0)
        } else {
            tch::Device::Cpu
        }
    }

    /// What there is to plan with on each device.
    pub fn memories(&mut self) -> crate::Result<Vec<DeviceMemory>> {
        let ledgers = self.ledgers.iter_mut();
        ledgers.map(|ledger| ledger.memory(self.host)).collect()
    }

    /// The use of each device. On the CPU, `counted` stands for what tensors hold.
    pub fn measure(&mut self, counted: Bytes) -> crate::Result<Vec<Usage>> {
        let ledgers = self.ledgers.iter_mut();
        ledgers.map(|ledger| ledger.measure(counted)).collect()
    }

    /// The most that tensors on a GPU take, beyond what they held before, while `work` runs.
    pub fn temporaries_of(
        &mut self,
        work: impl FnOnce() -> crate::Result<()>,
    ) -> crate::Result<Bytes> {
        self.restart_peak()?;
        work()?;
        self.peak_since_restart()
    }

    /// Starts a new measurement of each GPU's peak.
    pub fn restart_peak(&mut self) -> crate::Result<()> {
        self.ledgers.iter_mut().try_for_each(Ledger::restart_peak)
    }

    /// The most that tensors have held on any one GPU, beyond what they held at
    /// [`restart_peak`](Self::restart_peak).
    pub fn peak_since_restart(&self) -> crate::Result<Bytes> {
        let mut peak = Bytes(0);
        for ledger in &self.ledgers {
            peak = peak.max(ledger.peak_since_restart()?);
        }
        Ok(peak)
    }

    /// Raises the reported peak: to the allocator's on a GPU, and to `counted` on the CPU.
    pub fn note_peak(&mut self, counted: Bytes) -> crate::Result<()> {
        self.measure(counted).map(drop)
    }

    /// Gives memory that no tensor holds back to the driver and the system.
    pub fn release_cached(&self) -> crate::Result<()> {
        shim::trim_host_heap();
        if self.is_card() {
            shim::empty_cache()?;
        }
        Ok(())
    }
}
