//! A KV cache in slabs of one size, which the attention kernels find through a table.
//!
//! Growing adds slabs and shrinking frees the last ones, so no slab is ever copied or moved.

use plimsoll_kernels::{Ptr, step::KvLayer};
use plimsoll_plan::{CacheGroups, CacheSlot, StageSlots, StateLayout};
use plimsoll_units::{Bytes, Pages};
use tch::Tensor;

use super::PageId;
use crate::{Error, Result, layout::Layout};

pub struct Slabs {
    /// Each is `[slab pages, cells × cell numbers]`.
    slabs: Vec<Tensor>,
    addresses: Vec<i64>,
    /// A power of two.
    slab_pages: usize,
    cells_per_page: usize,
    cell_numbers: usize,
    pub state_layout: StateLayout,
    layout: Layout,
}

impl Slabs {
    /// It starts with none.
    pub(super) fn new(
        slab_pages: Pages,
        groups: &CacheGroups,
        stage: &StageSlots,
        layout: Layout,
    ) -> Self {
        Self {
            slabs: Vec::new(),
            addresses: Vec::new(),
            slab_pages: slab_pages.0,
            cells_per_page: stage.cells_per_page(),
            cell_numbers: groups.cell_numbers(),
            state_layout: groups.state(),
            layout,
        }
    }

    /// What the kernels' table must hold.
    pub fn addresses(&self) -> &[i64] {
        &self.addresses
    }

    /// `table` is where those addresses are on the GPU.
    pub fn cell(&self, index: usize, table: Ptr<Ptr<u16>>) -> KvLayer {
        KvLayer {
            slabs: table,
            page_stride: self.page_width() as u64,
            layer_offset: (index * self.cell_numbers) as u64,
            slab_shift: self.slab_pages.ilog2(),
        }
    }

    /// An attention layer's part of its [cell](Self::cell).
    pub fn layer(&self, slot: CacheSlot, table: Ptr<Ptr<u16>>) -> KvLayer {
        let mut layer = self.cell(slot.cell, table);
        layer.layer_offset += (slot.place_in_cell * slot.numbers) as u64;
        layer
    }

    pub(super) fn pages(&self) -> Pages {
        Pages(self.slabs.len() * self.slab_pages)
    }

    pub(super) fn bytes(&self) -> Bytes {
        Bytes(self.layout.weights.elt_size_in_bytes() as u64) * self.page_width() * self.pages().0
    }

    /// Afterwards it has the fewest slabs that hold these pages. After an error it has those that it got.
    pub(super) fn resize(&mut self, pages: Pages) -> Result<()> {
        let count = pages.0.div_ceil(self.slab_pages);
        self.slabs.truncate(count);
        self.addresses.truncate(count);
        while self.slabs.len() < count {
            let shape = [self.slab_pages as i64, self.page_width() as i64];
            let slab = Tensor::f_empty(shape, (self.layout.weights, self.layout.device))?;
            self.addresses.push(slab.data_ptr() as i64);
            self.slabs.push(slab);
        }
        Ok(())
    }

    pub(super) fn copy_page(&self, from: PageId, to: PageId) -> Result<()> {
        Ok(self.page(to)?.f_copy_(&self.page(from)?)?)
    }

    /// All the cells of one page.
    pub fn page(&self, id: PageId) -> Result<Tensor> {
        let index = id.0 as usize;
        let slab = self.slabs.get(index / self.slab_pages);
        let slab = slab.ok_or_else(|| Error::Torch(format!("the KV cache has no page {index}")))?;
        Ok(slab.f_get((index % self.slab_pages) as i64)?)
    }

    fn page_width(&self) -> usize {
        self.cells_per_page * self.cell_numbers
    }
}
