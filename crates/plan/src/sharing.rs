//! What each of several models claims of the device that they share.
//!
//! Each model is planned as if it had the device to itself. Its claim leaves out what the device
//! needs only once, and what a model keeps whether or not it is loaded.

use plimsoll_units::{Bytes, Pages};

use crate::{
    DeviceMemory, MemoryPlan, WorkerPlan,
    options::PlanOptions,
    plan::LEAST_GRAMMAR_MEMORY,
    share::{ALLOCATOR_ROUNDING, LEAST_MARGIN},
};

/// On the CPU, images and grammars of all models together get this part of the limit, and for each
/// model no more than `MOST_FOR_REQUESTS`.
const FOR_REQUESTS_FRACTION: usize = 8;
const MOST_FOR_REQUESTS: Bytes = Bytes::mib(1024);
/// A step is chosen freely while it takes no more than this part of what the weights leave.
const STEP_FRACTION: usize = 10;

/// A model, as far as the division of the host's memory goes.
#[derive(Debug, Clone, Copy)]
pub struct HostClaim {
    pub parameters: usize,
    /// The model's own `host-memory`, if it has one.
    pub asked: Option<Bytes>,
}

/// One model's part of a worker's host memory.
#[derive(Debug, Clone, Copy)]
pub struct HostShare {
    pub own: Bytes,
    /// What the other models' parts take of the device. It is 0 unless that is the CPU.
    pub set_aside: Bytes,
}

/// Divides `--host-memory`, or its default, among the models that have not asked for their own part.
/// Beside a GPU, a larger model gets more, because it may have weights to keep there.
pub fn host_shares(
    models: &[HostClaim],
    memory: DeviceMemory,
    on_gpu: bool,
    options: &PlanOptions,
) -> Vec<HostShare> {
    let usual = if on_gpu {
        memory.host
    } else {
        (memory.limit / FOR_REQUESTS_FRACTION).min(MOST_FOR_REQUESTS * models.len())
    };
    let asked: Bytes = models.iter().filter_map(|model| model.asked).sum();
    let left = options.host_memory.unwrap_or(usual).saturating_sub(asked);

    let others = || models.iter().filter(|model| model.asked.is_none());
    let all_parameters: f64 = others().map(|model| model.parameters as f64).sum();
    let equal = 1.0 / others().count() as f64;
    let part = |model: &HostClaim| {
        let by_size = model.parameters as f64 / all_parameters.max(1.0);
        let fraction = if on_gpu {
            equal / 4.0 + by_size * 0.75
        } else {
            equal
        };
        model
            .asked
            .unwrap_or(Bytes((left.0 as f64 * fraction) as u64))
    };
    let total: Bytes = models.iter().map(part).sum();
    let share = |model| HostShare {
        own: part(model),
        set_aside: if on_gpu {
            Bytes(0)
        } else {
            total.saturating_sub(part(model))
        },
    };
    models.iter().map(share).collect()
}

/// What a device needs beside the claims of these models.
pub fn unclaimed<'a>(plans: impl IntoIterator<Item = &'a MemoryPlan>) -> Bytes {
    let mut once = Bytes(0);
    let mut for_requests = Bytes(0);
    for plan in plans {
        once = plan.once_for_device();
        for_requests = for_requests + plan.for_requests();
    }
    once + for_requests
}

impl MemoryPlan {
    fn once_for_device(&self) -> Bytes {
        if self.on_gpu {
            LEAST_MARGIN + ALLOCATOR_ROUNDING
        } else {
            LEAST_MARGIN.saturating_sub(LEAST_GRAMMAR_MEMORY)
        }
    }

    /// What the plan counts as fixed beyond the model's claim.
    pub fn beyond_claim(&self) -> Bytes {
        self.once_for_device() + self.for_requests()
    }

    /// The claim of the loaded model while it has no workspace and no KV cache.
    pub fn claim_at_rest(&self) -> Bytes {
        self.fixed(&self.shares[0])
            .saturating_sub(self.beyond_claim())
    }

    /// What a KV cache of this size takes, with its spare.
    pub fn cache_claim(&self, pages: Pages) -> Bytes {
        self.page_bytes * pages.0 + self.shares[0].spare(pages, self.slab_pages)
    }

    /// The least claim whose [allowance](Self::allowance) has this many pages, if any has.
    fn least_claim(&self, pages: Pages) -> Option<Bytes> {
        let with_tenth = pages + pages / 9 + Pages(2);
        let mut room = self.leanest_workspace() + self.cache_claim(with_tenth);
        if self.favours_long_steps {
            room = room + room / 2;
        }
        let staging = self.loading.saturating_sub(self.weights);
        (pages <= self.pages).then(|| self.claim_at_rest() + room.max(staging))
    }
}

impl WorkerPlan {
    /// What the model must have of `room` to run a sequence of this many pages.
    ///
    /// Other models leave before any of this one's weights do. If it must offload even so, it claims
    /// three quarters of the room, so that a small model need not push it off the device.
    pub fn need(&self, pages: Pages, room: Bytes) -> Bytes {
        let pages = pages.max(self.least_pages);
        let first = &self.levels()[0];
        let whole = first
            .least_claim(pages)
            .filter(|_| first.offloaded_layers() == 0);
        if let Some(whole) = whole.filter(|whole| *whole <= room) {
            return whole;
        }
        let least = self
            .levels()
            .iter()
            .filter_map(|plan| plan.least_claim(pages))
            .min();
        least.unwrap_or(room).clamp(room / 4 * 3, room)
    }

    /// With this much, the model has long steps, and room for a batch of this many pages to double.
    pub fn want(&self, demand: Pages) -> Bytes {
        let first = &self.levels()[0];
        let for_batch = first.cache_claim(demand * 2) + first.workspace() * STEP_FRACTION;
        let at_most = first.cache_claim(first.pages) + first.workspace() * 3;
        first.claim_at_rest() + for_batch.min(at_most)
    }
}
