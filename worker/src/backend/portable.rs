//! Plain libtorch operations: for cards older than Ampere, and the reference for the other backends.
//!
//! Scores exist one bounded block at a time, folded into a running softmax. libtorch's own
//! `scaled_dot_product_attention` is avoided because it may build them all without saying so.

use std::ops::Range;

use plimsoll_plan::{
    config::Heads,
    cost::{BackendKind, PORTABLE_KEY_BLOCK, PORTABLE_QUERY_BLOCK},
    device::Dtype,
};
use tch::{Device, Kind, Tensor};

use super::{
    Backend, Layout, Matrix,
    dense::{self, DenseMatrix, Operands},
    score_scale,
};
use crate::{Result, batch::Batch, scalar::scalar};

pub struct Portable(Layout);

impl Portable {
    pub fn new(device: Device, dtype: Dtype) -> Self {
        Self(Layout::uniform(device, dtype))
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

    fn matrix(&self, weight: &Tensor) -> Result<Box<dyn Matrix>> {
        DenseMatrix::upload(weight, self.0.device)
    }

    fn attend(&self, heads: Heads, qkv: &Tensor, cache: &Tensor, batch: &Batch, out: &Tensor) -> Result<()> {
        let operands = dense::store(heads, qkv, cache, batch)?;
        for (index, span) in batch.spans.iter().enumerate() {
            let sequence =
                Sequence { heads, operands: &operands, batch, pages: batch.page_table.f_get(index as i64)? };
            for rows in blocks(span.rows.clone(), PORTABLE_QUERY_BLOCK) {
                let start = span.start + rows.start - span.rows.start;
                rows_of(out, &rows)?.f_copy_(&sequence.attend(&rows, start)?)?;
            }
        }
        Ok(())
    }
}

struct Sequence<'a> {
    heads: Heads,
    operands: &'a Operands,
    batch: &'a Batch,
    pages: Tensor,
}

impl Sequence<'_> {
    /// `[rows, query heads, dim]` for these rows of the batch, the first of which is at `start`.
    fn attend(&self, rows: &Range<usize>, start: usize) -> Result<Tensor> {
        let (count, kv, dim) = (rows.len() as i64, self.heads.kv as i64, self.heads.dim as i64);
        // Heads that share their keys become more rows: [kv heads, group × rows, dim].
        let queries = rows_of(&self.operands.queries, rows)?.f_to_kind(Kind::Float)?;
        let queries = queries
            .f_mul(&scalar(score_scale(self.heads) as f32)?)?
            .f_transpose(0, 1)?
            .f_reshape([kv, -1, dim])?;

        let mut softmax = None;
        for positions in blocks(0..start + rows.len(), PORTABLE_KEY_BLOCK) {
            let scores = queries.f_bmm(&self.gather(&self.operands.keys, &positions)?.f_transpose(1, 2)?)?;
            // Only the keys of these same rows, after the first, can lie in a row's future.
            let late = positions.start.max(start + 1)..positions.end;
            if !late.is_empty() {
                let own = rows_of(&self.batch.positions, rows)?;
                let future = rows_of(&own, &(late.start - start..late.end - start))?
                    .f_gt_tensor(&own.f_unsqueeze(1)?)?;
                let by_row = scores.f_view([-1, count, positions.len() as i64])?;
                let mut exposed =
                    by_row.f_narrow(2, (late.start - positions.start) as i64, late.len() as i64)?;
                let _ = exposed.f_masked_fill_tensor_(&future, &scalar(f32::NEG_INFINITY)?)?;
            }
            softmax = Some(RunningSoftmax::fold(
                softmax,
                scores,
                &self.gather(&self.operands.values, &positions)?,
            )?);
        }
        let softmax = softmax.ok_or_else(|| crate::Error::Torch("a chunk has no tokens".to_owned()))?;
        Ok(softmax.values.f_div(&softmax.total)?.f_view([-1, count, dim])?.f_transpose(0, 1)?)
    }

    /// `[kv heads, positions, dim]` in f32. `positions` starts at a page boundary.
    fn gather(&self, cache: &Tensor, positions: &Range<usize>) -> Result<Tensor> {
        let page = self.batch.page_size.get();
        let pages = rows_of(&self.pages, &(positions.start / page..positions.end.div_ceil(page)))?;
        let tokens = cache.f_index_select(0, &pages)?.f_flatten(0, 1)?;
        Ok(rows_of(&tokens, &(0..positions.len()))?.f_to_kind(Kind::Float)?.f_transpose(0, 1)?)
    }
}

/// Sums over the keys so far, each weighted by `exp(score − max)`.
struct RunningSoftmax {
    max: Tensor,
    total: Tensor,
    values: Tensor,
}

impl RunningSoftmax {
    /// Every row sees position 0, so `max` is finite from the first block on.
    fn fold(earlier: Option<Self>, mut scores: Tensor, values: &Tensor) -> Result<Self> {
        let mut max = scores.f_amax(-1, true)?;
        if let Some(earlier) = &earlier {
            max = max.f_maximum(&earlier.max)?;
        }
        let weights = scores.f_sub_(&max)?.f_exp_()?;
        let mut total = weights.f_sum_dim_intlist(-1, true, None)?;
        let mut values = weights.f_bmm(values)?;
        if let Some(earlier) = earlier {
            let rescale = earlier.max.f_sub(&max)?.f_exp()?;
            total = total.f_addcmul_(&earlier.total, &rescale)?;
            values = values.f_addcmul_(&earlier.values, &rescale)?;
        }
        Ok(Self { max, total, values })
    }
}

fn blocks(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

fn rows_of(tensor: &Tensor, rows: &Range<usize>) -> Result<Tensor> {
    Ok(tensor.f_narrow(0, rows.start as i64, rows.len() as i64)?)
}
