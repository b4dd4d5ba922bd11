//! What the engine tells schedulers about itself.

use plimsoll_plan::Placement;
use plimsoll_units::{Bytes, Pages};

use super::Lease;
use crate::device::Usage;

/// The engine's state between two steps.
#[derive(Debug, Clone)]
pub struct Report {
    /// The pages that can still be promised to new sequences.
    pub spare_pages: Pages,
    pub spare_sequences: usize,
    pub leases: Vec<Lease>,
    /// The pages that the pool has, or could grow to now if weights left the GPU.
    pub usable_pages: Pages,
    /// The same if other models left too.
    pub pages_alone: Pages,
    /// What other processes must free before any step can run.
    pub missing: Bytes,
    pub max_sequences: usize,
    pub held_pages: Pages,
    pub cached_pages: Pages,
    pub weights: Bytes,
    pub kv_cache: Bytes,
    /// What offloaded layers hold of host memory. No other field counts it.
    pub offloaded: Bytes,
    /// The most that they may hold while the weights are where they are.
    pub offloaded_planned: Bytes,
    pub placement: Placement,
    /// The GPU's share of the recent reads of experts, in the layers that have any on the host.
    pub expert_hit_rate: f32,
    /// The cached pages that have a copy in host memory, and what the copies take.
    pub host_cached_pages: Pages,
    pub host_cache: Bytes,
    pub usage: Usage,
    pub preemptions: u64,
    pub loads: u64,
    pub counters: Counters,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Counters {
    pub accepted: u64,
    pub steps: u64,
    pub tiles: u64,
    pub oom_recoveries: u64,
    pub weight_moves: u64,
    pub expert_trades: u64,
}

/// The part of a report that a scheduler admits requests by.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Headroom {
    spare_pages: Pages,
    spare_sequences: usize,
    held_pages: Pages,
}

impl Report {
    pub(super) fn headroom(&self) -> Headroom {
        Headroom {
            spare_pages: self.spare_pages,
            spare_sequences: self.spare_sequences,
            held_pages: self.held_pages,
        }
    }
}
