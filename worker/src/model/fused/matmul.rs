//! Matmuls: our kernel for few tokens, and cuBLAS for many.

use plimsoll_kernels::{
    Arrangement, KernelGroup, Ptr,
    ops::{Activate, Dequantize, Formula, Matmul},
    sizes::KERNEL_TILE_ROWS,
};
use plimsoll_plan::buffers::MAX_MATMUL_KERNEL_TOKENS;
use tch::Tensor;

use super::Fused;
use crate::{
    Result,
    backend::cuda::{Buffer, KernelMatrix, address_of},
    model::{
        ops::{Input, Ops},
        parts::Linear,
    },
};

impl Fused<'_> {
    pub(super) fn multiply_into(
        &self,
        buffer: &Buffer,
        linear: &Linear,
        input: &Input,
    ) -> Result<Tensor> {
        let Some(matrices) = linear.kernel_matrices() else {
            return self.portable()?.linear(linear, input);
        };
        let tokens = input.rows.size2()?.0 as usize;
        let outputs = matrices.iter().map(KernelMatrix::rows).sum();
        let mut out = buffer.matrix(tokens, outputs)?;
        // A graph cannot hold cuBLAS's kernels, so our kernel also takes a large decode batch.
        let uses_our_matmul = self.runs(KernelGroup::Matmul)
            && (tokens <= MAX_MATMUL_KERNEL_TOKENS || self.step.launcher.is_recording());

        let mut first = 0;
        for matrix in matrices {
            let rows = self.arranged_for(matrix, input)?;
            if uses_our_matmul {
                let bias = linear.bias.as_ref();
                self.launch(Matmul {
                    matrix: matrix.matrix,
                    input: address_of(&rows),
                    bias: bias.map_or(Ptr::NULL, |bias| address_of(bias).at(first)),
                    out: address_of(&out).at(first),
                    tokens: tokens as u32,
                    out_stride: outputs as u32,
                })?;
            } else {
                let out_columns = out.f_narrow(1, first as i64, matrix.rows() as i64)?;
                self.multiply_with_cublas(matrix, &rows, &out_columns)?;
            }
            first += matrix.rows();
        }
        if let Some(bias) = linear.bias.as_ref().filter(|_| !uses_our_matmul) {
            out = out.f_add_(bias)?;
        }
        linear.add_adapters(&out, &input.rows, self.adapter_rows)?;
        Ok(out)
    }

    fn arranged_for(&self, matrix: &KernelMatrix, input: &Input) -> Result<Tensor> {
        let rows = input.rows.f_contiguous()?;
        if input.is_arranged || matrix.arrangement == Arrangement::NONE {
            return Ok(rows);
        }
        let tokens = rows.size2()?.0 as usize;
        let width = matrix.matrix.columns as usize;
        let arranged = self.step.workspace.arranged.matrix(tokens, width)?;
        self.launch(Activate {
            arrangement: matrix.arrangement,
            ..Activate::new(
                Formula::IDENTITY,
                address_of(&rows),
                address_of(&arranged),
                tokens,
                width,
            )
        })?;
        Ok(arranged)
    }

    /// Packed weights are unpacked as many rows at a time as the buffer holds.
    fn multiply_with_cublas(&self, matrix: &KernelMatrix, x: &Tensor, out: &Tensor) -> Result<()> {
        if let Some(numbers) = &matrix.numbers {
            return Ok(x.f_mm_out(out, &numbers.f_tr()?).map(drop)?);
        }
        let buffer = &self.step.workspace.unpacked;
        let columns = matrix.matrix.columns as usize;
        let piece_tiles = (buffer.capacity::<u16>() / columns / KERNEL_TILE_ROWS).max(1);
        let piece_rows = piece_tiles * KERNEL_TILE_ROWS;
        for first in (0..matrix.rows()).step_by(piece_rows) {
            let rows = piece_rows.min(matrix.rows() - first);
            let piece = buffer.matrix(rows, columns)?;
            self.launch(Dequantize {
                matrix: matrix.matrix,
                out: address_of(&piece),
                first_row: first as u32,
                rows: rows as u32,
            })?;
            let out_columns = out.f_narrow(1, first as i64, rows as i64)?;
            let _ = x.f_mm_out(&out_columns, &piece.f_tr()?)?;
        }
        Ok(())
    }
}
