//! The matrices that LoRA adapters have for one linear layer, and their form for libtorch.

use std::{collections::BTreeMap, ops::Range};

use tch::Tensor;

use super::{Layout, Matrix, dense::DenseMatrix};
use crate::{
    Result,
    weights::{Floats, LoraUpdate},
};

/// The rows of a step that one adapter applies to.
#[derive(Debug, Clone)]
pub struct AdapterRows {
    pub adapter: usize,
    pub rows: Range<usize>,
}

pub trait LoraMatrices {
    /// `updates` has an entry for each of the layer's modules that the adapter changes.
    fn insert(&mut self, adapter: usize, updates: &[LoraUpdate]) -> Result<()>;

    /// Adds to `out` what each adapter makes of its own rows of `x`. No two runs share a row.
    fn add_to(&self, out: &Tensor, x: &Tensor, runs: &[AdapterRows]) -> Result<()>;
}

/// Two matmuls for each module and each run of rows.
pub(super) struct LoraLoop {
    layout: Layout,
    adapters: BTreeMap<usize, Vec<LoadedUpdate>>,
}

struct LoadedUpdate {
    first_output: i64,
    a: DenseMatrix,
    b: DenseMatrix,
}

impl LoraLoop {
    pub fn new(layout: Layout) -> Self {
        Self {
            layout,
            adapters: BTreeMap::new(),
        }
    }
}

impl LoraMatrices for LoraLoop {
    fn insert(&mut self, adapter: usize, updates: &[LoraUpdate]) -> Result<()> {
        let upload =
            |matrix| Floats::of_tensor(matrix, |floats| DenseMatrix::upload(floats, self.layout));
        let mut loaded = Vec::new();
        for update in updates {
            loaded.push(LoadedUpdate {
                first_output: update.first_output as i64,
                a: upload(&update.a)?,
                b: upload(&update.b)?,
            });
        }
        self.adapters.insert(adapter, loaded);
        Ok(())
    }

    fn add_to(&self, out: &Tensor, x: &Tensor, runs: &[AdapterRows]) -> Result<()> {
        for AdapterRows { adapter, rows } in runs {
            let own = |all: &Tensor| all.f_narrow(0, rows.start as i64, rows.len() as i64);
            for update in self.adapters.get(adapter).into_iter().flatten() {
                let change = update.b.multiply(&update.a.multiply(&own(x)?)?)?;
                let mut outputs = own(out)?.f_narrow(1, update.first_output, change.size2()?.1)?;
                let _ = outputs.f_add_(&change)?;
            }
        }
        Ok(())
    }
}
