//! The copies of cached pages in host memory.
//!
//! A copy has the same form under every placement, so it outlives a move of the weights: the
//! numbers of its layers end to end, each in the order that a GPU has them.

use std::{collections::HashMap, time::Instant};

use plimsoll_model::{
    Dtype, ResolvedModel,
    config::{Heads, Layer},
};
use plimsoll_plan::{CacheSlot, MemoryPlan, StageDevice};
use plimsoll_units::{Bytes, Pages};
use tch::{Device, Tensor};

use crate::{
    Error, Result,
    backend::{Backend, KeysAndValues, kind_of},
    heartbeat,
    memory::{HostLimits, KvCache, PageId, PageKey, PagePart, Transfer},
};

/// A step waits for its copies. So that prompts which never come back cannot slow a busy GPU much,
/// steps save no more than this each second, which is about a tenth of what PCIe carries.
const SAVED_PER_SECOND: Bytes = Bytes::mib(512);
/// After a quiet time, steps may save this much at once.
const SAVED_AT_ONCE: Bytes = Bytes::mib(4096);

/// The KV cache, with all that says what its pages hold.
#[derive(Clone, Copy)]
pub(super) struct PagedLayers<'a> {
    pub model: &'a ResolvedModel,
    pub plan: &'a MemoryPlan,
    pub cache: &'a KvCache,
    pub host_backend: Option<&'a dyn Backend>,
    pub dtype: Dtype,
}

pub(super) struct HostCache {
    copies: HashMap<PageKey, Tensor>,
    /// What steps may still save, as of `credit_at`.
    credit: Bytes,
    credit_at: Instant,
}

/// A run of a page's numbers that is in one place on a device.
struct Piece {
    numbers: Tensor,
    /// This is set if the numbers are keys and values in the order of the host's backend.
    host_heads: Option<Heads>,
}

impl HostCache {
    pub fn new(now: Instant) -> Self {
        Self {
            copies: HashMap::new(),
            credit: SAVED_AT_ONCE,
            credit_at: now,
        }
    }

    /// The limits for a resize of the pool, which is rare, and so may save all that it evicts.
    pub fn limits_for_resize(plan: &MemoryPlan) -> HostLimits {
        HostLimits {
            capacity: Pages((plan.host_cache().0 / copy_bytes(plan).0) as usize),
            saves: Pages(usize::MAX),
        }
    }

    pub fn limits_for_step(&mut self, plan: &MemoryPlan, now: Instant) -> HostLimits {
        let seconds = now.duration_since(self.credit_at).as_secs_f64();
        let earned = Bytes((SAVED_PER_SECOND.0 as f64 * seconds) as u64);
        self.credit = (self.credit + earned).min(SAVED_AT_ONCE);
        self.credit_at = now;
        HostLimits {
            saves: Pages((self.credit.0 / copy_bytes(plan).0) as usize),
            ..Self::limits_for_resize(plan)
        }
    }

    pub fn bytes(&self, plan: &MemoryPlan) -> Bytes {
        copy_bytes(plan) * self.copies.len()
    }

    /// This allocates nothing on the GPU, so it cannot run out of its memory half-way.
    pub fn carry_out(&mut self, transfers: Vec<Transfer>, layers: PagedLayers) -> Result<()> {
        for transfer in transfers {
            heartbeat::beat();
            match transfer {
                Transfer::Save(page, key) => {
                    self.copies.insert(key, layers.save(page, key.part)?);
                    self.credit = self.credit.saturating_sub(copy_bytes(layers.plan));
                }
                Transfer::Restore(key, page) => {
                    let missing = || Error::Torch("the host has lost a cached page".to_owned());
                    layers.restore(self.copies.get(&key).ok_or_else(missing)?, page, key.part)?;
                }
                Transfer::Forget(key) => drop(self.copies.remove(&key)),
            }
        }
        Ok(())
    }
}

/// What a copy takes at most, with its tensor and its entries in the indices.
fn copy_bytes(plan: &MemoryPlan) -> Bytes {
    plan.whole_page_bytes() + Bytes(1024)
}

impl PagedLayers<'_> {
    fn save(self, page: PageId, part: PagePart) -> Result<Tensor> {
        let pieces = self.pieces(page, part)?;
        let length: usize = pieces.iter().map(|piece| piece.numbers.numel()).sum();
        let copy = Tensor::f_empty([length as i64], (kind_of(self.dtype), Device::Cpu))?;
        for (in_page, mut in_copy) in self.counterparts(pieces, &copy)? {
            in_copy.f_copy_(&in_page)?;
        }
        Ok(copy)
    }

    fn restore(self, copy: &Tensor, page: PageId, part: PagePart) -> Result<()> {
        for (mut in_page, in_copy) in self.counterparts(self.pieces(page, part)?, copy)? {
            in_page.f_copy_(&in_copy)?;
        }
        Ok(())
    }

    /// Pairs views of a page with the views of its copy that have the same numbers.
    fn counterparts(self, pieces: Vec<Piece>, copy: &Tensor) -> Result<Vec<(Tensor, Tensor)>> {
        let mut pairs = Vec::new();
        let mut start = 0;
        for piece in pieces {
            let length = piece.numbers.numel() as i64;
            let in_copy = copy.f_narrow(0, start, length)?;
            start += length;
            let Some((heads, backend)) = piece.host_heads.zip(self.host_backend) else {
                pairs.push((piece.numbers, in_copy));
                continue;
            };
            let in_page = backend.keys_and_values(heads, &piece.numbers)?;
            let in_copy = KeysAndValues::by_token(heads, &in_copy)?;
            pairs.push((in_page.keys, in_copy.keys));
            pairs.push((in_page.values, in_copy.values));
        }
        Ok(pairs)
    }

    /// The numbers that a page holds, in the order of their layers.
    fn pieces(self, page: PageId, part: PagePart) -> Result<Vec<Piece>> {
        let mut pieces = Vec::new();
        for (stage, cache) in self.plan.placement.stages().iter().zip(self.cache.stages()) {
            let layers = self.model.layers[stage.layers.clone()].iter();
            let in_page = layers.zip(&cache.slots).filter_map(|(layer, &slot)| {
                Some((layer, slot, self.numbers_in_page(layer, slot, part)?))
            });
            let is_on_host = stage.device == StageDevice::Host;
            if let Some(slabs) = &cache.slabs {
                // In a slab, the layers lie end to end already.
                let length: i64 = in_page.map(|(_, _, length)| length).sum();
                pieces.push(Piece {
                    numbers: slabs.page(page)?.f_narrow(0, 0, length)?,
                    host_heads: None,
                });
                continue;
            }
            for (layer, slot, length) in in_page {
                let cell = cache.tensors[slot.cell].f_get(page.index() as i64)?;
                let attention = layer.attention().filter(|_| is_on_host);
                pieces.push(Piece {
                    numbers: cell.f_narrow(0, slot.place_in_cell as i64 * length, length)?,
                    host_heads: attention.map(|attention| attention.heads),
                });
            }
        }
        Ok(pieces)
    }

    /// How many numbers a layer has in a page of this part, if it has any.
    fn numbers_in_page(self, layer: &Layer, slot: CacheSlot, part: PagePart) -> Option<i64> {
        let groups = self.cache.groups();
        let numbers = match (layer.attention(), part) {
            (Some(attention), PagePart::Group(group)) => {
                let heads = attention.heads;
                let is_here = heads.has_own_kv && slot.group == group;
                is_here.then_some(slot.numbers)
            }
            (None, PagePart::State(index)) => {
                let first = slot.first_state_page;
                let own_pages = first..first + groups.state().pages_per_layer;
                own_pages.contains(&index).then(|| groups.cell_numbers())
            }
            _ => None,
        };
        numbers.map(|numbers| numbers as i64)
    }
}
