//! What every matrix of the cpu backend has in common: its rows lie in panels of [`LANES`], which
//! the threads share out. A grouped matmul shares out the panels of all its experts at once.

use std::collections::BTreeMap;

use tch::{Kind, Tensor};

use super::{
    Buffer, Cpu,
    blocking::{PanelRange, share_out},
    for_rows,
    matmul::{Output, Strided},
    simd::LANES,
};
use crate::{
    Error, Result,
    backend::{ExpertMatrices, ExpertRows, Matrix, Streamable, missing_expert},
    weights::HostMatrix,
};

/// Computes some panels of one matmul. No two calls may have a panel in common.
pub(super) type PanelTask<'a> = Box<dyn Fn(PanelRange) + Sync + 'a>;

pub(super) trait PanelMatrix: Streamable {
    /// Does to the input whatever the kernel needs, once for all panels.
    ///
    /// # Safety
    /// The operands must have the matrix's shape, and outlive the task.
    unsafe fn prepare(&self, operands: Operands) -> PanelTask<'_>;

    /// Writes one of the matrix's rows.
    fn read_row(&self, row: usize, out: &mut [f32]);
}

/// A matmul's input, which is `[tokens, columns]`, and its output, which is `[tokens, rows]`.
#[derive(Clone, Copy)]
pub(super) struct Operands {
    pub x: Buffer<f32>,
    pub out: Buffer<f32>,
    pub tokens: usize,
}

impl Operands {
    pub fn output(self, rows: usize) -> Output {
        Output::new(Strided::new(self.out.at(0), rows), rows)
    }

    /// Checks `x`, and makes a new tensor for the output.
    fn new(matrix: &dyn PanelMatrix, x: &Tensor) -> Result<(Self, Tensor)> {
        let (_, tokens, _) = Buffer::of_matrix(x)?;
        let x = Buffer::of(x, &[tokens, matrix.columns()])?;
        let (result, out) = Buffer::result(tokens, matrix.rows())?;
        Ok((Self { x, out, tokens }, result))
    }
}

pub(super) struct CpuMatrix(pub Box<dyn PanelMatrix>);

impl Matrix for CpuMatrix {
    fn multiply(&self, x: &Tensor) -> Result<Tensor> {
        let (operands, result) = Operands::new(&*self.0, x)?;
        // SAFETY: the operands have just been checked.
        let task = unsafe { self.0.prepare(operands) };
        share_out(self.0.rows().div_ceil(LANES), task);
        Ok(result)
    }

    fn select(&self, ids: &Tensor) -> Result<Tensor> {
        let ids: Vec<i64> = ids.f_to_kind(Kind::Int64)?.try_into()?;
        if ids.iter().any(|&id| id as usize >= self.0.rows()) {
            return Err(Error::Torch("a token id is outside the table".to_owned()));
        }
        let columns = self.0.columns();
        let (result, out) = Buffer::result(ids.len(), columns)?;
        for (index, id) in ids.into_iter().enumerate() {
            // SAFETY: the result has a row for each id.
            self.0
                .read_row(id as usize, unsafe { out.row(index, columns) });
        }
        Ok(result)
    }

    fn streamable(&self) -> Option<&dyn Streamable> {
        Some(&*self.0)
    }
}

/// The matrices all have one shape.
pub(super) struct CpuExperts {
    pub backend: Cpu,
    pub matrices: BTreeMap<usize, Box<dyn PanelMatrix>>,
}

impl CpuExperts {
    fn matrix(&self, expert: usize) -> Result<&dyn PanelMatrix> {
        let matrix = self.matrices.get(&expert);
        Ok(&**matrix.ok_or_else(|| missing_expert(expert))?)
    }
}

impl ExpertMatrices for CpuExperts {
    fn insert(&mut self, expert: usize, weight: HostMatrix) -> Result<()> {
        let matrix = self.backend.pack(weight)?;
        if let Some(first) = self.matrices.values().next()
            && (first.rows() != matrix.rows() || first.columns() != matrix.columns())
        {
            return Err(Error::Torch("a layer's experts differ in shape".to_owned()));
        }
        self.matrices.insert(expert, matrix);
        Ok(())
    }

    fn remove(&mut self, expert: usize) {
        self.matrices.remove(&expert);
    }

    fn streamable(&self, expert: usize) -> Option<&dyn Streamable> {
        Some(self.matrix(expert).ok()?)
    }

    fn multiply(
        &self,
        x: &Tensor,
        groups: &[ExpertRows],
        biases: Option<&Tensor>,
    ) -> Result<Tensor> {
        let first = self.matrix(groups.first().map_or(0, |group| group.expert))?;
        let outputs = first.rows();
        let (all, result) = Operands::new(first, x)?;
        if !ExpertRows::cover(groups, all.tokens) {
            return Err(Error::Torch(
                "the experts' rows are not those of their input".to_owned(),
            ));
        }

        let mut tasks = Vec::new();
        for ExpertRows { expert, rows } in groups {
            let operands = Operands {
                x: Buffer(all.x.at(rows.start * first.columns())),
                out: Buffer(all.out.at(rows.start * outputs)),
                tokens: rows.len(),
            };
            let matrix = self.matrix(*expert)?;
            // SAFETY: each group has rows of its own, within the operands that were checked.
            tasks.push(unsafe { matrix.prepare(operands) });
        }
        let panels_each = outputs.div_ceil(LANES);
        share_out(tasks.len() * panels_each, |panels| {
            for (index, own) in panels.split(panels_each) {
                tasks[index](own);
            }
        });

        if let Some(biases) = biases {
            let num_experts = groups
                .iter()
                .map(|group| group.expert + 1)
                .max()
                .unwrap_or(0);
            let needed = biases.f_narrow(0, 0, num_experts as i64)?;
            let biases = Buffer::<f32>::of(&needed, &[num_experts, outputs])?;
            // SAFETY: each row of the output is written by one task, and the biases are only read.
            for_rows(all.tokens, |row| unsafe {
                let group = &groups[groups.partition_point(|group| group.rows.end <= row)];
                let bias = Buffer(biases.at(group.expert * outputs)).shared(outputs);
                for (sum, bias) in all.out.row(row, outputs).iter_mut().zip(bias) {
                    *sum += bias;
                }
            });
        }
        Ok(result)
    }
}
