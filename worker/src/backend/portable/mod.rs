//! Plain libtorch operations. They do whatever no kernel of ours takes, and are the reference
//! implementation for the cpu backend.

mod arranged;
mod attention;
mod blocks;
mod delta_rule;
mod experts;
mod unpacking;

use std::ops::Range;

use plimsoll_model::Dtype;
use plimsoll_plan::BackendKind;
use tch::{Device, Tensor};

use self::{
    arranged::Arranged,
    blocks::BlockWeights,
    experts::ExpertLoop,
    unpacking::{AffineWeights, UnpackingMatrix},
};
use super::{
    AttentionInput, Backend, DeltaInput, ExpertMatrices, Layout, Matrix, dense::DenseMatrix,
};
use crate::{Result, batch::Batch, weights::HostMatrix};

#[derive(Clone, Copy)]
pub struct Portable(Layout);

impl Portable {
    pub fn new(device: Device, dtype: Dtype) -> Self {
        Self(Layout::uniform(device, dtype))
    }

    pub fn with_layout(layout: Layout) -> Self {
        Self(layout)
    }
}

impl Backend for Portable {
    fn kind(&self) -> BackendKind {
        BackendKind::Portable
    }

    fn name(&self) -> String {
        "portable".to_owned()
    }

    fn layout(&self) -> Layout {
        self.0
    }

    fn matrix(&self, weight: HostMatrix) -> Result<Box<dyn Matrix>> {
        let layout = self.0;
        Ok(match weight {
            HostMatrix::Floats(floats) => Box::new(DenseMatrix::upload(floats, layout)?),
            HostMatrix::Quantized(packed) => {
                let matrix = UnpackingMatrix(AffineWeights::upload(&packed, layout)?);
                Arranged::around(Box::new(matrix), packed.arrangement, layout)?
            }
            HostMatrix::Blocks(blocks) => {
                Box::new(UnpackingMatrix(BlockWeights::upload(blocks, layout)?))
            }
        })
    }

    fn expert_matrices(&self) -> Box<dyn ExpertMatrices> {
        Box::new(ExpertLoop::new(*self))
    }

    fn attend(&self, input: &AttentionInput, batch: &Batch, out: &Tensor) -> Result<()> {
        attention::attend(input, batch, out)
    }

    fn delta_rule(&self, input: &DeltaInput, batch: &Batch) -> Result<Tensor> {
        delta_rule::apply(input, batch)
    }
}

fn rows_of(tensor: &Tensor, rows: &Range<usize>) -> Result<Tensor> {
    Ok(tensor.f_narrow(0, rows.start as i64, rows.len() as i64)?)
}

fn columns_of(tensor: &Tensor, first: usize, count: usize) -> Result<Tensor> {
    Ok(tensor.f_narrow(1, first as i64, count as i64)?)
}
