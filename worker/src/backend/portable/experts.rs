//! A grouped matmul as a loop over the experts that have rows.

use std::collections::BTreeMap;

use tch::Tensor;

use super::{Portable, rows_of};
use crate::{
    Result,
    backend::{Backend, ExpertMatrices, ExpertRows, Matrix, matmul_output, missing_expert},
    weights::HostMatrix,
};

pub struct ExpertLoop {
    backend: Portable,
    matrices: BTreeMap<usize, Box<dyn Matrix>>,
    outputs: usize,
}

impl ExpertLoop {
    pub fn new(backend: Portable) -> Self {
        Self {
            backend,
            matrices: BTreeMap::new(),
            outputs: 0,
        }
    }
}

impl ExpertMatrices for ExpertLoop {
    fn insert(&mut self, expert: usize, weight: HostMatrix) -> Result<()> {
        self.outputs = weight.rows();
        self.matrices.insert(expert, self.backend.matrix(weight)?);
        Ok(())
    }

    fn remove(&mut self, expert: usize) {
        self.matrices.remove(&expert);
    }

    fn multiply(
        &self,
        x: &Tensor,
        groups: &[ExpertRows],
        biases: Option<&Tensor>,
    ) -> Result<Tensor> {
        let out = matmul_output(x, self.outputs as i64)?;
        for ExpertRows { expert, rows } in groups {
            let mut own = rows_of(&out, rows)?;
            let matrix = self
                .matrices
                .get(expert)
                .ok_or_else(|| missing_expert(*expert))?;
            own.f_copy_(&matrix.multiply(&rows_of(x, rows)?)?)?;
            if let Some(biases) = biases {
                let _ = own.f_add_(&biases.f_get(*expert as i64)?)?;
            }
        }
        Ok(out)
    }
}
