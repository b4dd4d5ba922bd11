//! Plimsoll's CUDA kernels on the simulated GPU.

use std::{
    any::Any,
    cell::Cell,
    ffi::{CStr, c_char},
    process, thread,
};

use plimsoll_kernels::{
    Capability, Error, Kernel, KernelVariant, Result,
    host::{Call, Executor, Reference, Source},
    ops::{Embed, TableIndex},
};
use plimsoll_plan::device::{SimFault, SimKernels};

use crate::heartbeat;

unsafe extern "C" {
    safe fn plimsoll_sim_sticky_error() -> *const c_char;
    safe fn plimsoll_sim_strike();
}

/// What this thread has asked of our kernels.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct KernelCounts {
    /// The kernels that ran, alone or in a graph.
    pub kernels: u64,
    pub kernel_launches: u64,
    pub graph_launches: u64,
    pub uploads: u64,
    pub downloads: u64,
    pub waits: u64,
}

thread_local! {
    static COUNTS: Cell<KernelCounts> = Cell::default();
}

pub fn kernel_counts() -> KernelCounts {
    COUNTS.get()
}

#[derive(Clone, Copy)]
pub struct SimExecutor {
    pub mode: SimKernels,
    pub capability: Capability,
    pub fault: Option<SimFault>,
}

impl Executor for SimExecutor {
    unsafe fn execute(&self, kernel: &dyn Kernel, variant: KernelVariant) -> Result<()> {
        // One launch of a graph can take long enough here to look like a hang.
        heartbeat::beat();
        let mut counts = COUNTS.get();
        counts.kernels += 1;
        COUNTS.set(counts);
        if !KernelVariant::all(self.capability).contains(&variant) {
            return Err(Error::Failed(format!(
                "kernels in {variant} do not run on compute capability {}",
                self.capability
            )));
        }
        // SAFETY: as the caller promises.
        unsafe {
            self.strike_if_fatal(kernel)?;
            match self.mode {
                SimKernels::Source => Source.execute(kernel, variant),
                SimKernels::Skip(group) if group == kernel.group() => Ok(()),
                SimKernels::Crash(group) if group == kernel.group() => process::abort(),
                _ => Reference.execute(kernel, variant),
            }
        }
    }

    fn observe(&self, call: Call) -> Result<()> {
        let mut counts = COUNTS.get();
        match call {
            Call::KernelLaunch => counts.kernel_launches += 1,
            Call::GraphLaunch => counts.graph_launches += 1,
            Call::Upload => counts.uploads += 1,
            Call::Download => counts.downloads += 1,
            Call::Wait => counts.waits += 1,
        }
        COUNTS.set(counts);
        check_not_poisoned()
    }
}

impl SimExecutor {
    /// # Safety
    /// As for [`Kernel::reference`].
    unsafe fn strike_if_fatal(&self, kernel: &dyn Kernel) -> Result<()> {
        let lookup = (kernel as &dyn Any)
            .downcast_ref::<Embed>()
            .filter(|embed| embed.index == TableIndex::Token);
        let Some((fault, lookup)) = self.fault.zip(lookup) else {
            return Ok(());
        };
        // SAFETY: as the caller promises.
        if unsafe { lookup.indices() }.contains(&fault.token) {
            if fault.hangs {
                loop {
                    thread::park();
                }
            }
            plimsoll_sim_strike();
        }
        check_not_poisoned()
    }
}

fn check_not_poisoned() -> Result<()> {
    // SAFETY: the pointer is a C string that lasts until the simulated GPU next changes.
    let error = unsafe { CStr::from_ptr(plimsoll_sim_sticky_error()) };
    if error.is_empty() {
        Ok(())
    } else {
        Err(Error::Failed(error.to_string_lossy().into_owned()))
    }
}
