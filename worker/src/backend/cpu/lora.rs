//! LoRA adapters on the CPU. All the adapters of a step are one job for the threads, because each
//! alone is only microseconds of work.

use std::{collections::BTreeMap, ops::Range};

use tch::Tensor;

use super::{
    Buffer,
    blocking::PanelRange,
    matmul::{Output, Strided},
    matrix::PackedMatrix,
    simd::{Element, Isa, LANES},
};
use crate::{
    Error, Result,
    backend::{AdapterRows, LoraMatrices, Streamable},
    threads::parallel_for,
    weights::{Floats, LoraUpdate},
};

const ROWS_PER_TASK: usize = 24;

pub(super) struct CpuLora<E> {
    isa: Isa,
    adapters: BTreeMap<usize, Adapter<E>>,
}

struct Adapter<E> {
    /// The modules share their input, so their first matrices are stacked.
    a: PackedMatrix<E>,
    /// Each module's first output, and its second matrix.
    bs: Vec<(usize, PackedMatrix<E>)>,
}

impl<E> CpuLora<E> {
    pub fn new(isa: Isa) -> Self {
        Self {
            isa,
            adapters: BTreeMap::new(),
        }
    }
}

impl<E: Element> LoraMatrices for CpuLora<E> {
    fn insert(&mut self, adapter: usize, updates: &[LoraUpdate]) -> Result<()> {
        let pack = |matrix: &Tensor| {
            Floats::of_tensor(matrix, |floats| PackedMatrix::pack(self.isa, floats))
        };
        let firsts: Vec<_> = updates.iter().map(|update| &update.a).collect();
        let mut bs = Vec::new();
        for update in updates {
            bs.push((update.first_output, pack(&update.b)?));
        }
        let a = pack(&Tensor::f_cat(&firsts, 0)?)?;
        self.adapters.insert(adapter, Adapter { a, bs });
        Ok(())
    }

    fn add_to(&self, out: &Tensor, x: &Tensor, runs: &[AdapterRows]) -> Result<()> {
        let (x, tokens, inputs) = Buffer::of_matrix(x)?;
        let (out, out_tokens, outputs) = Buffer::of_matrix(out)?;
        let mut tasks = Vec::new();
        for AdapterRows { adapter, rows } in runs {
            let Some(adapter) = self.adapters.get(adapter) else {
                continue;
            };
            if rows.end > tokens.min(out_tokens) || !adapter.has_shape(inputs, outputs) {
                return Err(Error::Torch(
                    "an adapter does not fit its matmul".to_owned(),
                ));
            }
            let piece = |first: usize| (adapter, first..rows.end.min(first + ROWS_PER_TASK));
            tasks.extend(rows.clone().step_by(ROWS_PER_TASK).map(piece));
        }
        parallel_for(tasks.len(), |index| {
            let (adapter, rows) = &tasks[index];
            // SAFETY: the shapes have just been checked, and each task has rows of its own.
            unsafe { adapter.add(x, out, outputs, rows) }
        });
        Ok(())
    }
}

impl<E: Element> Adapter<E> {
    fn has_shape(&self, inputs: usize, outputs: usize) -> bool {
        let ranks: usize = self.bs.iter().map(|(_, b)| b.columns()).sum();
        self.a.columns() == inputs
            && self.a.rows() == ranks
            && self.bs.iter().all(|(first, b)| first + b.rows() <= outputs)
    }

    /// # Safety
    /// The adapter must [have the shape](Self::has_shape) of the buffers, which must have these rows.
    /// Nothing else may touch those of `out`.
    unsafe fn add(&self, x: Buffer<f32>, out: Buffer<f32>, outputs: usize, rows: &Range<usize>) {
        let all_panels = |matrix: &PackedMatrix<E>| PanelRange::all(matrix.rows().div_ceil(LANES));
        let inputs = self.a.columns();
        let ranks = self.a.rows();
        let mut scratch = vec![0.0; rows.len() * ranks];
        let mut reduced = Strided::new(scratch.as_mut_ptr(), ranks);
        let own_x = Strided::new(x.at(rows.start * inputs), inputs);
        // SAFETY: the scratch has a number for each row and each of the matrix's outputs.
        unsafe {
            self.a.multiply(
                own_x,
                rows.len(),
                Output::new(reduced, ranks),
                all_panels(&self.a),
            )
        };

        for (first_output, b) in &self.bs {
            let own_out = Strided::new(out.at(rows.start * outputs + first_output), outputs);
            let sums = Output {
                is_added_to: true,
                ..Output::new(own_out, b.rows())
            };
            // SAFETY: the module's ranks come next in the scratch, and `out` has its outputs.
            unsafe { b.multiply(reduced, rows.len(), sums, all_panels(b)) };
            reduced.start = reduced.start.wrapping_add(b.columns());
        }
    }
}
