//! Packed weights on any device: a bounded block of rows at a time is unpacked and multiplied.

use plimsoll_kernels::sizes::unpacked_block_rows;
use plimsoll_model::config::{Bits, QuantScheme};
use tch::{Kind, Tensor};

use crate::{
    Result,
    backend::{Layout, Matrix, matmul_output},
    scalar::scalar,
    weights::Quantized,
};

pub struct UnpackingMatrix<W>(pub W);

/// Tensors whose first axis is a matrix's rows.
pub trait PackedWeights {
    fn rows(&self) -> Result<i64>;

    /// How many rows to unpack at a time.
    fn block_rows(&self) -> usize;

    /// `[rows, columns]`, for the rows that `pick` takes from each tensor. Each weight is rounded
    /// only once.
    fn unpack(&self, pick: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Tensor>;
}

impl<W: PackedWeights> Matrix for UnpackingMatrix<W> {
    fn multiply(&self, x: &Tensor) -> Result<Tensor> {
        let rows = self.0.rows()?;
        let block_rows = self.0.block_rows();
        let out = matmul_output(x, rows)?;
        for first in (0..rows).step_by(block_rows) {
            let count = (rows - first).min(block_rows as i64);
            let block = self
                .0
                .unpack(|whole| Ok(whole.f_narrow(0, first, count)?))?;
            let _ = x.f_mm_out(&out.f_narrow(1, first, count)?, &block.f_tr()?)?;
        }
        Ok(out)
    }

    fn select(&self, ids: &Tensor) -> Result<Tensor> {
        let rows = self.0.unpack(|whole| Ok(whole.f_index_select(0, ids)?))?;
        Ok(rows.f_contiguous()?)
    }
}

pub struct AffineWeights {
    scheme: QuantScheme,
    columns: usize,
    activations: Kind,
    /// `[rows, groups, bytes of a group]`, u8.
    codes: Tensor,
    /// `[rows, groups, 1]`, f16.
    zeros: Tensor,
    /// `[rows, groups, 1]`, f16.
    scales: Tensor,
}

impl AffineWeights {
    pub fn upload(weight: &Quantized, layout: Layout) -> Result<Self> {
        let upload = |values: Tensor| {
            values
                .f_view([weight.rows as i64, weight.groups() as i64, -1])?
                .f_to_device(layout.device)
        };
        Ok(Self {
            scheme: weight.scheme,
            columns: weight.columns,
            activations: layout.activations,
            codes: upload(Tensor::f_from_slice(&weight.codes)?)?,
            zeros: upload(Tensor::f_from_slice(&weight.zeros)?)?,
            scales: upload(Tensor::f_from_slice(&weight.scales)?)?,
        })
    }
}

impl PackedWeights for AffineWeights {
    fn rows(&self) -> Result<i64> {
        Ok(self.codes.size3()?.0)
    }

    fn block_rows(&self) -> usize {
        unpacked_block_rows(self.scheme.padded_columns(self.columns))
    }

    fn unpack(&self, pick: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        let mut codes = pick(&self.codes)?;
        if self.scheme.bits == Bits::Four {
            let halves = [
                codes.f_bitwise_right_shift(&scalar(4_u8)?)?,
                codes.f_bitwise_and_tensor(&scalar(15_u8)?)?,
            ];
            codes = Tensor::f_stack(&halves, 3)?.f_flatten(2, 3)?;
        }
        let mut weights = codes
            .f_narrow(2, 0, self.scheme.group as i64)?
            .f_to_kind(Kind::Float)?;
        drop(codes);
        let weights = weights
            .f_sub_(&pick(&self.zeros)?)?
            .f_mul_(&pick(&self.scales)?)?
            .f_to_kind(self.activations)?;
        Ok(weights
            .f_flatten(1, 2)?
            .f_narrow(1, 0, self.columns as i64)?)
    }
}
