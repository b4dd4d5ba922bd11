//! What a worker knows of the memory of one GPU, or of the CPU.

use std::iter::Sum;

use plimsoll_plan::DeviceMemory;
use plimsoll_units::Bytes;

use super::{host, shim};
use crate::Result;

/// A context grows as the driver loads kernels and cuBLAS, but not by more than this. Any further
/// growth belongs to another process.
pub(super) const CONTEXT_GROWTH: Bytes = Bytes::mib(300);

#[derive(Debug, Clone)]
pub(super) struct Ledger {
    /// libtorch's index of the GPU. The CPU has none.
    gpu: Option<usize>,
    pub limit: Bytes,
    /// What our CUDA context, or on the CPU the process, took at the start.
    context: Bytes,
    /// What the context, or the process, takes now.
    overhead: Bytes,
    /// What is never counted as free.
    kept_free: Bytes,
    /// What other processes are known to have held at the start.
    other_processes: Bytes,
    /// The most that tensors have taken, as far as the allocator's own record does not show it.
    earlier_peak: Bytes,
    /// What tensors held when the allocator's record was last restarted.
    baseline: Bytes,
}

/// A worker's use of a device, or of all its devices together.
#[derive(Debug, Clone, Copy, Default)]
pub struct Usage {
    pub used: Bytes,
    pub peak: Bytes,
    /// What the driver, or the machine, has free.
    pub free: Bytes,
    /// What tensors hold, and could still take before other processes leave nothing.
    pub obtainable: Bytes,
    /// What the limit leaves for tensors.
    pub permitted: Bytes,
}

impl Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(usages: I) -> Self {
        usages.fold(Self::default(), |all, one| Self {
            used: all.used + one.used,
            peak: all.peak + one.peak,
            free: all.free + one.free,
            obtainable: all.obtainable + one.obtainable,
            permitted: all.permitted + one.permitted,
        })
    }
}

impl Ledger {
    /// A GPU must have its context already.
    pub fn new(gpu: Option<usize>, limit: Bytes, context: Bytes, kept_free: Bytes) -> Result<Self> {
        let in_use = gpu.map(memory_outside_the_allocator).transpose()?;
        Ok(Self {
            gpu,
            limit,
            context,
            overhead: context,
            kept_free,
            other_processes: in_use.unwrap_or_default().saturating_sub(context),
            earlier_peak: Bytes(0),
            baseline: Bytes(0),
        })
    }

    /// Caps a GPU's allocator at what the limit leaves after the context, as last measured, and
    /// `reserved`.
    pub fn cap_allocator(&self, reserved: Bytes) -> Result<()> {
        if let Some(gpu) = self.gpu {
            let cap = self.limit.saturating_sub(self.overhead + reserved);
            shim::cap_allocator(gpu, cap.0)?;
        }
        Ok(())
    }

    /// What there is to plan with. The overhead is measured afresh, because the driver loads
    /// kernels and cuBLAS on their first use, outside libtorch's allocator.
    pub fn memory(&mut self, host: Bytes) -> Result<DeviceMemory> {
        if let Some(gpu) = self.gpu {
            let ours = memory_outside_the_allocator(gpu)?.saturating_sub(self.other_processes);
            self.overhead = ours.clamp(self.context, self.context + CONTEXT_GROWTH);
            self.cap_allocator(Bytes(0))?;
        }
        let usage = self.measure(Bytes(0))?;
        let obtainable = match self.gpu {
            Some(_) => usage.obtainable,
            None => host::steady(usage.obtainable),
        };
        Ok(DeviceMemory {
            limit: self.limit,
            available: self.limit.min(self.overhead + obtainable),
            overhead: self.overhead,
            least_overhead: self.context,
            host,
        })
    }

    /// Asks a GPU's allocator. The CPU has none to ask, so there `counted` stands for what tensors
    /// hold.
    pub fn measure(&mut self, counted: Bytes) -> Result<Usage> {
        let held;
        let peak;
        let free;
        if let Some(gpu) = self.gpu {
            let state = shim::card_memory(gpu)?;
            // If less is in use than we took our context to be, part of that was another process's.
            let in_use = outside_the_allocator(&state);
            self.overhead = self.overhead.min(in_use).max(self.context);
            held = Bytes(state.reserved);
            peak = Bytes(state.peak_reserved);
            free = Bytes(state.free).saturating_sub(self.kept_free);
        } else {
            held = counted;
            peak = counted;
            free = host::free_memory().unwrap_or(self.limit);
        }
        self.earlier_peak = self.earlier_peak.max(peak);
        Ok(Usage {
            used: self.overhead + held,
            peak: self.overhead + self.earlier_peak,
            free,
            obtainable: held + free,
            permitted: self.limit.saturating_sub(self.overhead),
        })
    }

    pub fn restart_peak(&mut self) -> Result<()> {
        self.measure(Bytes(0))?;
        if let Some(gpu) = self.gpu {
            shim::reset_peaks(gpu)?;
            self.baseline = Bytes(shim::card_memory(gpu)?.allocated);
        }
        Ok(())
    }

    pub fn peak_since_restart(&self) -> Result<Bytes> {
        let state = self.gpu.map(shim::card_memory).transpose()?;
        Ok(Bytes(state.unwrap_or_default().peak_allocated).saturating_sub(self.baseline))
    }
}

/// What the context and other processes hold of a GPU's memory.
pub fn memory_outside_the_allocator(gpu: usize) -> Result<Bytes> {
    Ok(outside_the_allocator(&shim::card_memory(gpu)?))
}

pub fn outside_the_allocator(state: &shim::CardMemory) -> Bytes {
    Bytes(state.total).saturating_sub(Bytes(state.free + state.reserved))
}
