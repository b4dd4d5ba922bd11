//! The tensors that hold keys, values and recurrent state.

use plimsoll_plan::{CacheGroups, CacheSlot, StageDevice, StateLayout};
use plimsoll_units::{Bytes, Pages};
use tch::{Device, Kind, Tensor};

use super::{PageMoves, Slabs};
use crate::{Error, Result, layout::Layout, scalar::scalar};

/// A page is a row of [cells](CacheGroups). For our attention kernels, the cells on a GPU lie
/// together in [`Slabs`]. For any other backend, each cell has a tensor of its own.
pub struct KvCache {
    /// One entry for each stage of the placement.
    stages: Vec<StageCache>,
    groups: CacheGroups,
}

/// The part of the KV cache that one stage's layers use.
pub struct StageCache {
    /// One slot for each layer. The start-up probe's cache has fewer than the model has layers.
    pub slots: Vec<CacheSlot>,
    /// A `[pages, cell numbers]` tensor for each [cell](CacheSlot::cell), or none if the stage is in
    /// slabs. The backend chooses the order of a layer's numbers.
    pub tensors: Vec<Tensor>,
    pub slabs: Option<Slabs>,
    pub state_layout: StateLayout,
    device: StageDevice,
    format: PageFormat,
}

impl StageCache {
    fn bytes(&self) -> Bytes {
        let numbers: usize = self.tensors.iter().map(Tensor::numel).sum();
        let in_tensors = Bytes(self.format.kind.elt_size_in_bytes() as u64) * numbers;
        self.slabs.as_ref().map_or(in_tensors, Slabs::bytes)
    }

    /// An attention layer's keys and values, as `[pages, numbers]`. If `n` layers share the cell,
    /// the layer's part of the pool's page `p` is row `n × p`.
    pub fn layer(&self, slot: CacheSlot) -> Result<Tensor> {
        let cell = &self.tensors[slot.cell];
        let width = slot.numbers as i64;
        if width == self.format.width {
            return Ok(cell.shallow_clone());
        }
        let rows = cell.f_view([-1, width])?;
        Ok(rows.f_slice(0, slot.place_in_cell as i64, None, 1)?)
    }
}

impl KvCache {
    /// The tensor of a single layer, for checks of one backend.
    pub fn of_one_layer(kv_width: usize, pages: Pages, layout: Layout) -> Result<Self> {
        let mut cache = Self::new(&CacheGroups::of_one_layer(kv_width), None, layout)?;
        cache.resize(pages, || Ok(()))?;
        Ok(cache)
    }

    /// A cache with no pages yet. `layout` is that of the main device.
    pub fn new(groups: &CacheGroups, slab_pages: Option<Pages>, layout: Layout) -> Result<Self> {
        let mut stages = Vec::new();
        for stage in groups.stages() {
            let (device, slabs) = match stage.device {
                StageDevice::Own(index) => {
                    let own = layout.on_device(index);
                    let slabs = slab_pages.map(|pages| Slabs::new(pages, groups, stage, own));
                    (own.device, slabs)
                }
                StageDevice::Host => (Device::Cpu, None),
            };
            let num_tensors = if slabs.is_some() {
                0
            } else {
                stage.cells_per_page()
            };
            let format = PageFormat {
                width: groups.cell_numbers() as i64,
                kind: layout.weights,
                device,
            };
            let tensors = (0..num_tensors).map(|_| format.allocate(Pages(0)));
            stages.push(StageCache {
                slots: stage.slots.clone(),
                tensors: tensors.collect::<Result<_>>()?,
                slabs,
                state_layout: groups.state(),
                device: stage.device,
                format,
            });
        }
        Ok(Self {
            stages,
            groups: groups.clone(),
        })
    }

    /// Returns `None` if the device has no slabs.
    pub fn slabs_on(&self, device: StageDevice) -> Option<&Slabs> {
        let stage = self.stages.iter().find(|stage| stage.device == device)?;
        stage.slabs.as_ref()
    }

    pub fn stages(&self) -> &[StageCache] {
        &self.stages
    }

    pub fn groups(&self) -> &CacheGroups {
        &self.groups
    }

    /// The pages that every layer has. Layers differ only after a resize that failed half-way.
    pub fn pages(&self) -> Pages {
        let in_slabs = self.slabs().map(Slabs::pages);
        let sizes = self.tensors().map(pages_of).chain(in_slabs);
        sizes.min().unwrap_or_default()
    }

    /// What the cache takes on the worker's own devices.
    pub fn bytes(&self) -> Bytes {
        let stages = self.stages.iter();
        let own = stages.filter(|stage| stage.device != StageDevice::Host);
        own.map(StageCache::bytes).sum()
    }

    pub fn host_bytes(&self) -> Bytes {
        let stages = self.stages.iter();
        let on_host = stages.filter(|stage| stage.device == StageDevice::Host);
        on_host.map(StageCache::bytes).sum()
    }

    /// Zeroes the pages that a step starts to fill, in the layers on the device that `pages` is on.
    /// A backend reads whole pages and gives the unused part a weight of 0, which would not hide a
    /// NaN left by an earlier request. Slabs need none of this.
    pub fn clear_pages(&self, pages: &Tensor) -> Result<()> {
        let zero = scalar(0_f32)?;
        for tensor in self.tensors() {
            if tensor.device() == pages.device() {
                let mut tensor = tensor.shallow_clone();
                let _ = tensor.f_index_fill_int_tensor_(0, pages, &zero)?;
            }
        }
        Ok(())
    }

    /// Copies pages inside each layer, a run of neighbours at a time. It allocates nothing.
    pub fn compact(&mut self, moves: &PageMoves) -> Result<()> {
        for slabs in self.slabs() {
            for (&from, &to) in moves {
                slabs.copy_page(from, to)?;
            }
        }
        let moves: Vec<(i64, i64)> = moves
            .iter()
            .map(|(from, to)| (from.0.into(), to.0.into()))
            .collect();
        for run in moves.chunk_by(|&(from, to), &next| next == (from + 1, to + 1)) {
            let (from, to) = run[0];
            let length = run.len() as i64;
            for tensor in self.tensors() {
                let source = tensor.f_narrow(0, from, length)?;
                tensor.f_narrow(0, to, length)?.f_copy_(&source)?;
            }
        }
        Ok(())
    }

    /// Changes the size and keeps the first pages. Without slabs it goes a tensor at a time, and
    /// calls `release` after each, so that only one tensor ever exists twice.
    ///
    /// After an error the cache is still valid up to [`pages`](Self::pages). That is at least the
    /// smaller of the two sizes, or else 0, if a tensor could not be brought back from the host.
    pub fn resize(&mut self, pages: Pages, release: impl Fn() -> Result<()>) -> Result<()> {
        for stage in &mut self.stages {
            if let Some(slabs) = &mut stage.slabs {
                slabs.resize(pages)?;
                release()?;
            }
            for tensor in &mut stage.tensors {
                if pages_of(tensor) != pages {
                    stage.format.resize(tensor, pages, &release)?;
                    release()?;
                }
            }
        }
        Ok(())
    }

    fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.stages.iter().flat_map(|stage| &stage.tensors)
    }

    fn slabs(&self) -> impl Iterator<Item = &Slabs> {
        self.stages.iter().flat_map(|stage| &stage.slabs)
    }
}

/// What a tensor of pages is like, whatever its number of pages.
struct PageFormat {
    width: i64,
    kind: Kind,
    device: Device,
}

impl PageFormat {
    fn allocate(&self, pages: Pages) -> Result<Tensor> {
        let shape = [pages.0 as i64, self.width];
        let options = (self.kind, self.device);
        if self.device == Device::Cpu {
            // Until host memory is written, the machine would count it as free while we count it as
            // ours.
            return Ok(Tensor::f_zeros(shape, options)?);
        }
        Ok(Tensor::f_empty(shape, options)?)
    }

    /// A new tensor of this many pages, which starts with those of `source`.
    fn copy(&self, source: &Tensor, pages: Pages) -> Result<Tensor> {
        let copy = self.allocate(pages)?;
        let kept = pages.min(pages_of(source)).0 as i64;
        let kept_pages = source.f_narrow(0, 0, kept)?;
        copy.f_narrow(0, 0, kept)?.f_copy_(&kept_pages)?;
        Ok(copy)
    }

    fn resize(
        &self,
        tensor: &mut Tensor,
        pages: Pages,
        release: impl Fn() -> Result<()>,
    ) -> Result<()> {
        match self.copy(tensor, pages) {
            Ok(copy) => *tensor = copy,
            Err(Error::OutOfMemory(_)) => self.resize_through_host(tensor, pages, release)?,
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn resize_through_host(
        &self,
        tensor: &mut Tensor,
        pages: Pages,
        release: impl Fn() -> Result<()>,
    ) -> Result<()> {
        let kept = pages.min(pages_of(tensor));
        let parked = tensor
            .f_narrow(0, 0, kept.0 as i64)?
            .f_to_device(Device::Cpu)?;
        *tensor = self.allocate(Pages(0))?;
        release()?;
        match self.copy(&parked, pages) {
            Ok(copy) => *tensor = copy,
            Err(error) => {
                *tensor = self.copy(&parked, kept)?;
                return Err(error);
            }
        }
        Ok(())
    }
}

fn pages_of(tensor: &Tensor) -> Pages {
    Pages(tensor.size().first().map_or(0, |&pages| pages as usize))
}
