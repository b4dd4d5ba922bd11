//! A simulated CUDA card with a hard memory cap. It shows correctness and memory, never speed.
#![allow(unsafe_code)]

use plimsoll_plan::{device::Card, units::Bytes};

#[repr(C)]
struct Settings {
    memory: u64,
    context: u64,
    allocator_cap: u64,
    major: u32,
    minor: u32,
}

/// What the card has been asked to do since the process began.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct Counts {
    /// Kernels and copies.
    pub launches: u64,
    pub uploads: u64,
    pub read_backs: u64,
    pub flash_attention_calls: u64,
}

unsafe extern "C" {
    safe fn plimsoll_sim_install(settings: &Settings);
    safe fn plimsoll_sim_counts() -> Counts;
}

/// Makes `Device::Cuda(0)` this card. The first call must come before any other libtorch call, in
/// a process that never loads `libtorch_cuda.so`; a later one swaps the card for another.
pub(super) fn install(card: Card, context: Bytes, allocator_cap: Bytes) {
    plimsoll_sim_install(&Settings {
        memory: card.memory.0,
        context: context.0,
        allocator_cap: allocator_cap.0,
        major: card.capability.major,
        minor: card.capability.minor,
    });
}

pub fn counts() -> Counts {
    plimsoll_sim_counts()
}
