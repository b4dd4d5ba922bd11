//! Safe calls into `shim.cpp`.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};

use tch::TchError;

/// What the driver and libtorch's allocator say of the card, in bytes.
#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub struct CardMemory {
    pub total: u64,
    pub free: u64,
    /// Held by tensors.
    pub allocated: u64,
    /// Held by the allocator: `allocated` and its cache.
    pub reserved: u64,
    pub peak_allocated: u64,
    pub peak_reserved: u64,
}

unsafe extern "C" {
    safe fn plimsoll_card_memory(out: &mut CardMemory) -> *const c_char;
    safe fn plimsoll_empty_cache() -> *const c_char;
    safe fn plimsoll_reset_peaks() -> *const c_char;
    safe fn plimsoll_threads() -> usize;
    safe fn plimsoll_trim_host_heap();
    fn plimsoll_parallel_for(
        tasks: usize,
        run: unsafe extern "C" fn(*const c_void, usize),
        context: *const c_void,
    );
}

fn check(message: *const c_char) -> Result<(), TchError> {
    if message.is_null() {
        return Ok(());
    }
    // SAFETY: the shim returns a C string that lives until this thread calls it again.
    Err(TchError::Torch(unsafe { CStr::from_ptr(message) }.to_string_lossy().into_owned()))
}

pub fn card_memory() -> Result<CardMemory, TchError> {
    let mut memory = CardMemory::default();
    check(plimsoll_card_memory(&mut memory)).map(|()| memory)
}

/// Returns the allocator's cached memory to the driver.
pub fn empty_cache() -> Result<(), TchError> {
    check(plimsoll_empty_cache())
}

pub fn reset_peaks() -> Result<(), TchError> {
    check(plimsoll_reset_peaks())
}

/// Returns the host's freed memory to the system, including holes in the middle of the heap.
pub fn trim_host_heap() {
    plimsoll_trim_host_heap();
}

/// The threads that [`parallel_for`] runs on.
pub fn threads() -> usize {
    plimsoll_threads()
}

/// Runs `task(0)` to `task(tasks - 1)` on libtorch's threads, and waits for them all.
pub fn parallel_for<F: Fn(usize) + Sync>(tasks: usize, task: F) {
    unsafe extern "C" fn run<F: Fn(usize)>(context: *const c_void, index: usize) {
        // SAFETY: `context` is the `&F` passed below.
        (unsafe { &*context.cast::<F>() })(index);
    }
    if tasks == 1 {
        return task(0);
    }
    // SAFETY: `task` is `Sync`, and outlives the call.
    unsafe { plimsoll_parallel_for(tasks, run::<F>, (&raw const task).cast()) }
}
