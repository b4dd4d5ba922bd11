//! The part of a memory plan that one device holds.

use plimsoll_units::{Bytes, Pages};

use crate::{
    CacheGroups, DeviceMemory, Placement, Planner, StageDevice,
    plan::LEAST_GRAMMAR_MEMORY,
    weights::{self, WeightSizes},
};

/// libtorch reserves a GPU's memory 20 MiB at a time, and keeps small tensors in a pool of their
/// own.
pub(crate) const ALLOCATOR_ROUNDING: Bytes = Bytes::mib(40);
/// The margin is left free for fragmentation, and for kernels that the driver loads late.
pub(crate) const LEAST_MARGIN: Bytes = Bytes::mib(64);

/// The fields are those of a [`MemoryPlan`](crate::MemoryPlan), for one device.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DeviceShare {
    pub memory: DeviceMemory,
    pub weights: Bytes,
    pub rounding: Bytes,
    pub margin: Bytes,
    pub page_bytes: Bytes,
    pub loading: Bytes,
    cell_bytes: Bytes,
}

impl DeviceShare {
    /// `block_tables` is what those of a step take.
    pub(crate) fn new(
        planner: &Planner,
        placement: &Placement,
        groups: &CacheGroups,
        index: usize,
        block_tables: Bytes,
    ) -> Self {
        let Planner { model, target, .. } = *planner;
        let device = StageDevice::Own(index);
        let sizes = WeightSizes {
            model,
            target,
            device,
        };
        let weights = sizes.held(placement);
        let mut margin = LEAST_MARGIN + weights / 100;
        let mut rounding = Bytes(0);
        if target.on_gpu() {
            rounding = ALLOCATOR_ROUNDING + block_tables;
        } else if model.pooler.is_none() {
            margin = margin.saturating_sub(LEAST_GRAMMAR_MEMORY);
        }
        let cell_bytes = target.dtype.size() * groups.cell_numbers();
        Self {
            memory: planner.memories()[index],
            weights,
            rounding,
            margin,
            page_bytes: cell_bytes * groups.cells_per_page(device),
            loading: weights + weights::staging(model, target),
            cell_bytes,
        }
    }

    /// The unused part of the KV cache's last slab. Without slabs, it is one cell of each page,
    /// which exists twice during a resize.
    pub(crate) fn spare(&self, pages: Pages, slab_pages: Option<Pages>) -> Bytes {
        match slab_pages {
            Some(slab) => self.page_bytes * slab.0,
            None => self.cell_bytes * pages.0,
        }
    }

    /// The pages that fit in this much memory, with their spare.
    pub(crate) fn pages_in(&self, memory: Bytes, slab_pages: Option<Pages>) -> Pages {
        let pages = match slab_pages {
            Some(slab) => memory.saturating_sub(self.page_bytes * slab.0).0 / self.page_bytes.0,
            None => memory.0 / (self.page_bytes + self.cell_bytes).0,
        };
        Pages(pages as usize)
    }
}
