//! Which layers share a block table, and where in a page each layer's keys, values or state lie.
//!
//! A page is a row of equal cells, and a cell holds one page of tokens for one layer, or for several
//! narrower ones. Layers that cache alike form groups of the same number of cells, so all pages have
//! one size and come from one pool. A model with 24 sliding-window layers and 8 full ones has four
//! groups of 8. Recurrent state is cut up to lie in the cells of pages from the same pool.
//!
//! An encoder needs a layer's keys and values only while that layer runs, so its layers take turns
//! in a page of one cell.

use std::ops::Range;

use plimsoll_kernels::quantized_head::QuantizedHead;
use plimsoll_model::{
    Dtype,
    config::{Attention, DeltaHeads, Heads, Layer, ModelSpec, distinct},
};
use plimsoll_units::{Bytes, CacheCost, CacheSpec, PageSize, Pages};

use crate::{F32, Placement, StageDevice};

/// Where one layer's keys and values are, or its recurrent state.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct CacheSlot {
    /// The layer's cell, in its stage's part of a page.
    pub cell: usize,
    /// The group whose block table an attention layer follows.
    pub group: usize,
    /// An attention layer's place among those that share its cell.
    pub place_in_cell: usize,
    /// How many of the cell's numbers hold an attention layer's keys and values.
    pub numbers: usize,
    /// Where a recurrent layer's pages start, among those of a sequence's state.
    pub first_state_page: usize,
}

/// What the layers of one group have in common.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CacheGroup {
    pub spec: CacheSpec,
    /// The query heads that share one KV head.
    pub query_group: usize,
    pub layers_per_cell: usize,
    pub is_bidirectional: bool,
}

/// How the [rows](DeltaHeads::state_rows) of recurrent state lie in pages.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct StateLayout {
    pub rows_per_page: usize,
    pub pages_per_layer: usize,
    /// The layers that use the same cell, each in pages of its own.
    layers_per_cell: usize,
}

impl StateLayout {
    pub fn new(heads: DeltaHeads, rows_per_page: usize, layers_per_cell: usize) -> Self {
        Self {
            rows_per_page,
            pages_per_layer: heads.state_rows().div_ceil(rows_per_page),
            layers_per_cell,
        }
    }

    /// The pages of one copy of a sequence's state, in all layers. It is 0 without recurrent layers.
    pub fn pages(self) -> Pages {
        Pages(self.pages_per_layer * self.layers_per_cell)
    }
}

/// The cache slots of one stage of a placement.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StageSlots {
    pub device: StageDevice,
    /// One slot for each layer, in the order in which the layers run.
    pub slots: Vec<CacheSlot>,
}

impl StageSlots {
    pub fn cells_per_page(&self) -> usize {
        let ends = self.slots.iter().map(|slot| slot.cell + 1);
        ends.max().unwrap_or(0)
    }
}

/// Only the stages depend on the placement.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CacheGroups {
    /// There is at least one group.
    groups: Vec<CacheGroup>,
    /// The numbers in a cell.
    cell_numbers: usize,
    state: StateLayout,
    stages: Vec<StageSlots>,
}

impl CacheGroups {
    pub fn new(model: &ModelSpec, dtype: Dtype, placement: &Placement) -> Self {
        let cell_numbers = cell_numbers(model, dtype);
        let group_of = |heads: Heads| CacheGroup {
            spec: heads.cache_spec(),
            query_group: heads.group(),
            layers_per_cell: cell_numbers / layer_numbers(heads, dtype),
            is_bidirectional: heads.is_bidirectional,
        };
        let with_own_kv = model.attentions().filter(|layer| layer.heads.has_own_kv);
        let kinds: Vec<_> = with_own_kv.map(|layer| group_of(layer.heads)).collect();
        let cells_of = |kind: &CacheGroup| {
            let layers = kinds.iter().filter(|&other| other == kind).count();
            layers.div_ceil(kind.layers_per_cell)
        };
        let distinct_kinds = distinct(kinds.iter().copied());
        let cells_per_page = cells_per_page(&distinct_kinds, cells_of);
        let mut groups = Vec::new();
        for kind in &distinct_kinds {
            groups.extend(vec![*kind; cells_of(kind).div_ceil(cells_per_page)]);
        }

        let state = model.delta_heads().map(|heads| {
            let layers = model.layers.iter().filter_map(Layer::delta_net).count();
            let cell_bytes = dtype.size() * cell_numbers;
            let rows_per_page = (cell_bytes.0 / (F32 * heads.key_dim).0) as usize;
            StateLayout::new(heads, rows_per_page, layers.div_ceil(cells_per_page))
        });
        let mut cache_groups = Self {
            groups,
            cell_numbers,
            state: state.unwrap_or_default(),
            stages: Vec::new(),
        };
        for stage in placement.stages() {
            let slots = cache_groups.deal_slots(model, stage.layers.clone(), group_of);
            cache_groups.stages.push(StageSlots {
                device: stage.device,
                slots,
            });
        }
        cache_groups
    }

    /// The groups of a model that is not offloaded.
    pub fn of_whole(model: &ModelSpec, dtype: Dtype) -> Self {
        Self::new(model, dtype, &Placement::whole(model.layers.len()))
    }

    /// The cache of a single layer of floats with full attention, for checks of one backend.
    pub fn of_one_layer(kv_width: usize) -> Self {
        let group = CacheGroup {
            spec: CacheSpec::Full,
            query_group: 1,
            layers_per_cell: 1,
            is_bidirectional: false,
        };
        let stage = StageSlots {
            device: StageDevice::MAIN,
            slots: vec![CacheSlot::default()],
        };
        Self {
            groups: vec![group],
            cell_numbers: PageSize::DEFAULT.get() * 2 * kv_width,
            state: StateLayout::default(),
            stages: vec![stage],
        }
    }

    /// The model's layers are dealt out to the groups of their kind in turn, so each group has an
    /// even share of every stage, and a layer is in the same group under every placement. Returns
    /// the slots of one stage's layers.
    fn deal_slots(
        &self,
        model: &ModelSpec,
        stage: Range<usize>,
        group_of: impl Fn(Heads) -> CacheGroup,
    ) -> Vec<CacheSlot> {
        let mut slots: Vec<CacheSlot> = Vec::new();
        let mut attention_turns = Turns::new(self.groups.len());
        let mut state_turns = Turns::new(self.state.layers_per_cell);
        for (index, layer) in model.layers[..stage.end].iter().enumerate() {
            let is_in_stage = stage.contains(&index);
            let slot = match layer.attention() {
                None => {
                    let (turn, earlier) = state_turns.take(|_| true, is_in_stage);
                    CacheSlot {
                        cell: earlier,
                        first_state_page: turn * self.state.pages_per_layer,
                        ..CacheSlot::default()
                    }
                }
                Some(attention) if attention.heads.is_bidirectional => CacheSlot {
                    numbers: self.cell_numbers,
                    ..CacheSlot::default()
                },
                // No placement puts a layer on another device than the cache that it reads.
                Some(Attention {
                    kv_source: Some(source),
                    ..
                }) => slots[*source],
                Some(attention) => {
                    let kind = group_of(attention.heads);
                    let is_of_kind = |group: usize| self.groups[group] == kind;
                    let (group, earlier) = attention_turns.take(is_of_kind, is_in_stage);
                    CacheSlot {
                        cell: earlier / kind.layers_per_cell,
                        group,
                        place_in_cell: earlier % kind.layers_per_cell,
                        numbers: self.cell_numbers / kind.layers_per_cell,
                        first_state_page: 0,
                    }
                }
            };
            slots.push(slot);
        }
        slots.split_off(stage.start)
    }

    pub fn groups(&self) -> &[CacheGroup] {
        &self.groups
    }

    pub fn specs(&self) -> Vec<CacheSpec> {
        self.groups.iter().map(|group| group.spec).collect()
    }

    pub fn num_groups(&self) -> usize {
        self.groups.len()
    }

    pub fn cell_numbers(&self) -> usize {
        self.cell_numbers
    }

    pub fn state(&self) -> StateLayout {
        self.state
    }

    /// One entry for each stage of the placement.
    pub fn stages(&self) -> &[StageSlots] {
        &self.stages
    }

    /// A sequence holds two copies of its state: one that a step reads, and one that it writes.
    pub fn cost(&self) -> CacheCost {
        CacheCost::of_groups(PageSize::DEFAULT, &self.specs())
            .with_state_pages(self.state.pages() * 2)
    }

    /// How many cells one page has on this device.
    pub fn cells_per_page(&self, device: StageDevice) -> usize {
        let stages = self.stages.iter().filter(|stage| stage.device == device);
        stages.map(StageSlots::cells_per_page).sum()
    }

    /// The same groups with fewer layers: none on the host, and at most `depth` on any other device.
    #[must_use]
    pub fn shortened(&self, depth: usize) -> Self {
        let mut shortened = self.clone();
        for stage in &mut shortened.stages {
            match stage.device {
                StageDevice::Own(_) => stage.slots.truncate(depth),
                StageDevice::Host => stage.slots.clear(),
            }
        }
        shortened
    }
}

/// Counts the layers that each group has been dealt, in the whole model and in one stage.
struct Turns {
    in_model: Vec<usize>,
    in_stage: Vec<usize>,
}

impl Turns {
    fn new(num_groups: usize) -> Self {
        Self {
            in_model: vec![0; num_groups],
            in_stage: vec![0; num_groups],
        }
    }

    /// Deals a layer to the emptiest of the groups that may take it. Returns that group, and how
    /// many of the stage's layers it had before.
    fn take(&mut self, may_take: impl Fn(usize) -> bool, is_in_stage: bool) -> (usize, usize) {
        let candidates = (0..self.in_model.len()).filter(|&group| may_take(group));
        let group = candidates
            .min_by_key(|&group| self.in_model[group])
            .unwrap_or(0);
        let earlier = self.in_stage[group];
        self.in_model[group] += 1;
        if is_in_stage {
            self.in_stage[group] += 1;
        }
        (group, earlier)
    }
}

/// What one head of a token's keys takes in the KV cache, and so one head of its values.
pub(crate) fn cached_head_bytes(heads: Heads, dtype: Dtype) -> Bytes {
    match QuantizedHead::of(heads) {
        Some(head) => Bytes(4) * head.words(),
        None => dtype.size() * heads.dim,
    }
}

/// The room for one layer's keys and values of a page of tokens. A cell counts in numbers of the
/// model's type, even if it holds codes.
fn layer_numbers(heads: Heads, dtype: Dtype) -> usize {
    let head_numbers = cached_head_bytes(heads, dtype).0 / dtype.size().0;
    PageSize::DEFAULT.get() * 2 * heads.kv * head_numbers as usize
}

/// The numbers in a cell: the least common multiple of the layers' sizes, raised if need be to hold
/// one row of recurrent state.
fn cell_numbers(model: &ModelSpec, dtype: Dtype) -> usize {
    let heads = model.distinct_heads();
    let widths = heads.iter().map(|&heads| layer_numbers(heads, dtype));
    let common = widths.fold(1, |multiple: usize, width| {
        (multiple / gcd(multiple, width)).saturating_mul(width)
    });
    // A number of the state takes two numbers of 16 bits.
    let state_row = model.delta_heads().map_or(1, |heads| 2 * heads.key_dim);
    state_row.next_multiple_of(common)
}

/// A page is no larger than the smallest kind of layer needs. Among such sizes, it is the largest
/// that layers of full attention fill exactly, so that only the bounded groups have empty cells.
fn cells_per_page(kinds: &[CacheGroup], cells_of: impl Fn(&CacheGroup) -> usize) -> usize {
    let smallest = kinds.iter().map(&cells_of).min().unwrap_or(1);
    let full = kinds.iter().find(|kind| kind.spec == CacheSpec::Full);
    let to_fill = full.map_or(smallest, cells_of);
    let sizes = 1..=smallest;
    sizes.rev().find(|size| to_fill % size == 0).unwrap_or(1)
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
