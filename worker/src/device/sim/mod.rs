//! Simulated GPUs with a hard memory cap, which show correctness and memory, never speed.
#![allow(unsafe_code)]

mod kernels;

use std::{fs, io, ops::Range, thread, time::Duration};

use plimsoll_kernels::Card;
use plimsoll_plan::device::{MAX_SPLIT, SimFault};
use plimsoll_units::Bytes;

pub(super) use self::kernels::SimExecutor;
pub use self::kernels::{KernelCounts, kernel_counts};

#[repr(C)]
struct Settings {
    memory: u64,
    context: u64,
    allocator_cap: u64,
    major: u32,
    minor: u32,
    fatal_row: i64,
    hangs: bool,
}

/// What libtorch has asked of the GPU since the process began.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct Counts {
    /// Kernels and copies.
    pub launches: u64,
    pub uploads: u64,
    pub read_backs: u64,
    pub allocations: u64,
}

unsafe extern "C" {
    safe fn plimsoll_sim_install(gpu: usize, settings: &Settings);
    safe fn plimsoll_sim_counts() -> Counts;
    safe fn plimsoll_sim_set_neighbour(gpu: usize, bytes: u64);
    safe fn plimsoll_sim_fail_allocations(first: u64, end: u64);
}

/// Makes `Device::Cuda(gpu)` this card. The first call must come before any other libtorch call, in
/// a process that never loads `libtorch_cuda.so`; a later one swaps the GPU for another.
pub(super) fn install(
    gpu: usize,
    card: Card,
    context: Bytes,
    allocator_cap: Bytes,
    fault: Option<SimFault>,
) {
    plimsoll_sim_install(
        gpu,
        &Settings {
            memory: card.memory.0,
            context: context.0,
            allocator_cap: allocator_cap.0,
            major: card.capability.major,
            minor: card.capability.minor,
            fatal_row: fault.map_or(-1, |fault| fault.token.into()),
            hangs: fault.is_some_and(|fault| fault.hangs),
        },
    );
}

pub fn counts() -> Counts {
    plimsoll_sim_counts()
}

/// Makes the allocations with these numbers, as [`Counts::allocations`] counts them, run out of
/// memory.
pub fn fail_allocations(numbers: Range<u64>) {
    plimsoll_sim_fail_allocations(numbers.start, numbers.end);
}

/// Has another process hold this much of the first GPU, or all that is free if that is less.
pub fn set_neighbour(bytes: Bytes) {
    set_neighbours(&[bytes]);
}

/// Gives each GPU its neighbour. Those after the last size have none.
pub fn set_neighbours(sizes: &[Bytes]) {
    for gpu in 0..MAX_SPLIT {
        plimsoll_sim_set_neighbour(gpu, sizes.get(gpu).map_or(0, |size| size.0));
    }
}

/// Keeps the neighbours at the sizes written in a file, joined by `+`. With no file, or 0 in it,
/// there is none.
pub(super) fn follow_neighbour(path: String) -> io::Result<()> {
    let mut last = String::new();
    let mut look = move || {
        let text = fs::read_to_string(&path).unwrap_or_else(|_| "0".to_owned());
        // A file that is being rewritten is empty for a moment.
        if text != last && !text.is_empty() {
            let parse = |size: &str| match size.trim() {
                "0" => Ok(Bytes(0)),
                _ => size.parse(),
            };
            match text.split('+').map(parse).collect::<Result<Vec<_>, _>>() {
                Ok(sizes) => set_neighbours(&sizes),
                Err(problem) => tracing::warn!("{path}: {problem}"),
            }
            last = text;
        }
    };
    look();
    let watch = move || {
        loop {
            thread::sleep(Duration::from_millis(10));
            look();
        }
    };
    thread::Builder::new().spawn(watch).map(drop)
}
