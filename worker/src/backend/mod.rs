//! The operations that decide a model's speed and memory, behind one interface.

pub mod cpu;
pub mod cuda;
pub mod portable;
pub mod self_check;

mod bidirectional;
mod choice;
mod dense;
mod lora;
mod rowwise;

use std::{ops::Range, rc::Rc};

pub use self::{
    bidirectional::attend_to_all,
    choice::choose,
    lora::{AdapterRows, LoraMatrices},
    rowwise::{Angles, Libtorch, Rowwise, soft_cap},
};
use plimsoll_model::config::{DeltaHeads, Heads};
use plimsoll_plan::{BackendKind, StateLayout};
use plimsoll_units::PageSize;
use tch::{Kind, Tensor};

pub use crate::layout::{Layout, kind_of};
use crate::{Error, Result, batch::Batch, memory::PageId, weights::HostMatrix};

pub trait Backend {
    fn kind(&self) -> BackendKind;

    /// The name that logs and the status show.
    fn name(&self) -> String;

    fn layout(&self) -> Layout;

    /// A packed matrix stays packed.
    fn matrix(&self, weight: HostMatrix) -> Result<Box<dyn Matrix>>;

    /// Makes a grouped matrix that has no experts yet.
    fn expert_matrices(&self) -> Box<dyn ExpertMatrices>;

    /// Makes a linear layer's matrices for adapters, of which it has none yet.
    fn lora_matrices(&self) -> Box<dyn LoraMatrices> {
        Box::new(lora::LoraLoop::new(self.layout()))
    }

    fn rowwise(&self) -> Rc<dyn Rowwise> {
        Rc::new(Libtorch)
    }

    /// Stores the batch's keys and values, if the layer has any of its own, and then lets each
    /// token attend to its own sequence so far. `out` is `[tokens, query heads, dim]`.
    fn attend(&self, input: &AttentionInput, batch: &Batch, out: &Tensor) -> Result<()>;

    /// Views one layer's part of a page of the KV cache as its keys and its values.
    fn keys_and_values(&self, heads: Heads, page: &Tensor) -> Result<KeysAndValues> {
        KeysAndValues::by_token(heads, page)
    }

    /// Applies a gated delta net's convolution and its rule, and writes each sequence's next state.
    /// The result is `[tokens, value heads × value dim]`, in f32.
    fn delta_rule(&self, input: &DeltaInput, batch: &Batch) -> Result<Tensor>;
}

/// Each is `[page tokens, kv heads, elements]`, where a head's elements are its channels or, if the
/// cache is quantised, its words.
pub struct KeysAndValues {
    pub keys: Tensor,
    pub values: Tensor,
}

impl KeysAndValues {
    /// Views a page that has each token's keys and then its values, as on a GPU.
    pub fn by_token(heads: Heads, page: &Tensor) -> Result<Self> {
        let shape = [PageSize::DEFAULT.get() as i64, 2, heads.kv as i64, -1];
        let tokens = cached_elements(heads, page)?.f_view(shape)?;
        Ok(Self {
            keys: tokens.f_select(1, 0)?,
            values: tokens.f_select(1, 1)?,
        })
    }
}

/// Views a part of the KV cache as floats, or as the words of a quantised cache.
fn cached_elements(heads: Heads, cache: &Tensor) -> Result<Tensor> {
    Ok(match heads.cache_bits {
        Some(_) => cache.f_view_dtype(Kind::Int)?,
        None => cache.shallow_clone(),
    })
}

/// A `[rows, columns]` weight matrix, in whatever form its backend multiplies fastest.
pub trait Matrix {
    /// `[n, rows]`: `x · selfᵀ`, where `x` is `[n, columns]`.
    fn multiply(&self, x: &Tensor) -> Result<Tensor>;

    /// `[ids, columns]`: the rows with these indices, as activations.
    fn select(&self, ids: &Tensor) -> Result<Tensor>;

    fn streamable(&self) -> Option<&dyn Streamable> {
        None
    }
}

/// A matrix on the host that can give its weights to another backend.
pub trait Streamable {
    fn rows(&self) -> usize;

    fn columns(&self) -> usize;

    /// Gives some rows to `take`, as a matrix of their own. They must start a panel.
    fn unpack(&self, rows: Range<usize>, take: &dyn Fn(HostMatrix) -> Result<()>) -> Result<()>;
}

/// One projection of some of a layer's experts.
pub trait ExpertMatrices {
    fn insert(&mut self, expert: usize, weight: HostMatrix) -> Result<()>;

    fn remove(&mut self, expert: usize);

    fn streamable(&self, _expert: usize) -> Option<&dyn Streamable> {
        None
    }

    /// Multiplies each group of rows by its expert's matrix. `biases` is `[experts, outputs]`.
    fn multiply(
        &self,
        x: &Tensor,
        groups: &[ExpertRows],
        biases: Option<&Tensor>,
    ) -> Result<Tensor>;
}

/// The rows of a grouped matmul that belong to one expert.
#[derive(Debug, Clone)]
pub struct ExpertRows {
    pub expert: usize,
    pub rows: Range<usize>,
}

impl ExpertRows {
    /// Whether the groups follow each other from the first of this many rows to the last.
    fn cover(groups: &[Self], num_rows: usize) -> bool {
        let follow = |end, group: &Self| {
            (group.rows.start == end && !group.rows.is_empty()).then_some(group.rows.end)
        };
        groups.iter().try_fold(0, follow) == Some(num_rows)
    }
}

pub struct AttentionInput<'a> {
    pub heads: Heads,
    /// `[tokens, projected heads, dim]`
    pub qkv: &'a Tensor,
    /// `[query heads]`, f32.
    pub sinks: Option<&'a Tensor>,
    /// One layer of a [`KvCache`](crate::memory::KvCache).
    pub cache: &'a Tensor,
}

/// See [`GatedDeltaNet`](plimsoll_model::config::GatedDeltaNet). Its parameters are flat, in f32.
pub struct DeltaInput<'a> {
    pub heads: DeltaHeads,
    /// `[tokens, projected width]`
    pub projected: &'a Tensor,
    pub conv1d: &'a Tensor,
    pub a_log: &'a Tensor,
    pub dt_bias: &'a Tensor,
    /// The cell of a [`KvCache`](crate::memory::KvCache) in which the layer's states lie.
    pub cache: &'a Tensor,
    pub layout: StateLayout,
    /// Where the layer's pages start, among those of a sequence's state.
    pub first_page: usize,
}

impl DeltaInput<'_> {
    fn own_pages<'a>(&self, state: &'a [PageId]) -> Result<&'a [PageId]> {
        let own = state.get(self.first_page..self.first_page + self.layout.pages_per_layer);
        own.ok_or_else(|| Error::Torch("a sequence lacks the pages of its state".to_owned()))
    }
}

fn missing_expert(expert: usize) -> Error {
    Error::Torch(format!(
        "expert {expert} is not on the device that was to run it"
    ))
}

/// An empty tensor for the matmul of `x` and a matrix of this many rows.
fn matmul_output(x: &Tensor, rows: i64) -> Result<Tensor> {
    let shape = [x.size2()?.0, rows];
    Ok(Tensor::f_empty(shape, (x.f_kind()?, x.device()))?)
}
