//! The tensors that hold keys and values.

use plimsoll_plan::{
    config::Heads,
    units::{PageSize, Pages},
};
use tch::Tensor;

use crate::{Result, backend::Layout, batch::Batch};

/// One tensor a layer: `[pages, page tokens × 2 × kv heads × dim]`. The order inside a page is the
/// backend's own business.
pub struct KvCache {
    layers: Vec<Tensor>,
}

impl KvCache {
    /// The pages are left untouched, so on the CPU they cost nothing until they are used.
    pub fn new(
        layers: usize,
        heads: Heads,
        page_size: PageSize,
        pages: Pages,
        layout: Layout,
    ) -> Result<Self> {
        let shape = [pages.0 as i64, (page_size.get() * 2 * heads.kv_width()) as i64];
        let layers = (0..layers).map(|_| Ok(Tensor::f_empty(shape, (layout.weights, layout.device))?));
        Ok(Self { layers: layers.collect::<Result<_>>()? })
    }

    pub fn layers(&self) -> &[Tensor] {
        &self.layers
    }

    /// Zeroes the pages that `batch` starts to fill. Kernels read whole pages and give the unused
    /// part a weight of 0, which would not hide a NaN left by an earlier request.
    pub fn clear_fresh_pages(&mut self, batch: &Batch) -> Result<()> {
        if let Some(pages) = &batch.fresh_pages {
            for layer in &mut self.layers {
                let _ = layer.f_index_fill_(0, pages, 0)?;
            }
        }
        Ok(())
    }
}
