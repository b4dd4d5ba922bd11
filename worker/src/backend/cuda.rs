//! libtorch's paged flash attention: one call serves a whole mixed batch.

use plimsoll_plan::{
    config::Heads,
    cost::{BackendKind, suits_int4_kernel},
    device::Dtype,
};
use tch::{Device, Tensor};

use super::{
    Backend, Layout, Matrix,
    dense::{self, DenseMatrix, Operands},
    int4::Int4Matrix,
    score_scale,
    tiled::TiledMatrix,
};
use crate::{
    Result,
    batch::{Batch, Span},
    weights::{Floats, Quantized},
};

/// With more splits, the paged kernel leaves rows unwritten (pytorch/pytorch#194167).
const NUM_SPLITS: i64 = 1;
/// Being causal implies this, but libtorch drops `is_causal` when every query has one token, and
/// can then write a grouped-query result into a reshaped copy of `out`.
const WINDOW_RIGHT: i64 = 0;

pub struct Cuda(Dtype);

impl Cuda {
    pub fn new(dtype: Dtype) -> Self {
        Self(dtype)
    }
}

impl Backend for Cuda {
    fn kind(&self) -> BackendKind {
        BackendKind::Cuda
    }

    fn name(&self) -> String {
        "cuda".to_owned()
    }

    fn layout(&self) -> Layout {
        Layout::uniform(Device::Cuda(0), self.0)
    }

    fn matrix(&self, weight: &Floats) -> Result<Box<dyn Matrix>> {
        DenseMatrix::upload(weight, self.layout())
    }

    fn quantized(&self, weight: &Quantized) -> Result<Box<dyn Matrix>> {
        match suits_int4_kernel(self.0, weight.packing, weight.rows, weight.columns) {
            true => Int4Matrix::upload(weight, self.layout().device),
            false => TiledMatrix::upload(weight, self.layout()),
        }
    }

    fn attend(&self, heads: Heads, qkv: &Tensor, cache: &Tensor, batch: &Batch, out: &Tensor) -> Result<()> {
        let Operands { queries, keys, values } = dense::store(heads, qkv, cache, batch)?;
        let most = |of: fn(&Span) -> usize| batch.spans.iter().map(of).max().unwrap_or(0) as i64;
        let (dropout, is_causal, return_debug_mask, alibi_slopes) = (0.0, true, false, None);
        // The kernel's window does not count the token itself.
        let window_left = heads.window.map(|window| window as i64 - 1);
        let _logsumexp = Tensor::f_internal_flash_attention_forward_no_dropout_inplace(
            out,
            &queries,
            &keys,
            &values,
            Some(&batch.row_starts),
            Some(&batch.context_starts),
            most(|span| span.rows.len()),
            most(Span::context),
            dropout,
            is_causal,
            return_debug_mask,
            score_scale(heads),
            window_left,
            WINDOW_RIGHT,
            Some(&batch.contexts),
            alibi_slopes,
            Some(&batch.page_table),
            NUM_SPLITS,
        )?;
        Ok(())
    }
}
