//! Paged attention.
//!
//! Scores exist one bounded block at a time, folded into a running softmax. libtorch's own
//! `scaled_dot_product_attention` is avoided because it may build them all without saying so.

use std::ops::Range;

use plimsoll_kernels::sizes::{PORTABLE_KEY_BLOCK, PORTABLE_QUERY_BLOCK};
use plimsoll_model::config::Heads;
use tch::{Kind, Tensor};

use super::rows_of;
use crate::{
    Result,
    backend::{AttentionInput, rowwise::soft_cap},
    batch::Batch,
    scalar::scalar,
};

pub fn attend(input: &AttentionInput, batch: &Batch, out: &Tensor) -> Result<()> {
    let operands = store(input, batch)?;
    for (index, span) in batch.spans.iter().enumerate() {
        let sequence = Sequence {
            heads: input.heads,
            sinks: input.sinks,
            operands: &operands,
            batch,
            length: span.context(),
            block_table: batch.block_table.f_get(index as i64)?,
        };
        for rows in blocks(span.rows.clone(), PORTABLE_QUERY_BLOCK) {
            let start = span.start + rows.start - span.rows.start;
            rows_of(out, &rows)?.f_copy_(&sequence.attend(&rows, start)?)?;
        }
    }
    Ok(())
}

/// Views of a step's queries and of a layer's whole cache.
struct Operands {
    /// `[tokens, query heads, dim]`
    queries: Tensor,
    /// `[pages, page tokens, kv heads, dim]`
    keys: Tensor,
    /// `[pages, page tokens, kv heads, dim]`
    values: Tensor,
}

/// Writes the batch's keys and values to their slots. A slot has a token's keys and then its
/// values, as `qkv` has, so one copy moves both.
fn store(input: &AttentionInput, batch: &Batch) -> Result<Operands> {
    let AttentionInput {
        heads, qkv, cache, ..
    } = *input;
    let query = heads.query as i64;
    let kv = heads.kv as i64;
    let dim = heads.dim as i64;
    if heads.has_own_kv {
        let mut slots = cache.f_view([-1, 2 * kv, dim])?;
        let keys_and_values = qkv.f_narrow(1, query, 2 * kv)?;
        let _ = slots.f_index_copy_(0, &batch.slot_mapping, &keys_and_values)?;
    }
    let pages = cache.f_view([-1, batch.page_size.get() as i64, 2 * kv, dim])?;
    Ok(Operands {
        queries: qkv.f_narrow(1, 0, query)?,
        keys: pages.f_narrow(2, 0, kv)?,
        values: pages.f_narrow(2, kv, kv)?,
    })
}

struct Sequence<'a> {
    heads: Heads,
    sinks: Option<&'a Tensor>,
    operands: &'a Operands,
    batch: &'a Batch,
    length: usize,
    block_table: Tensor,
}

impl Sequence<'_> {
    /// `[rows, query heads, dim]` for these rows of the batch, the first of which is at `start`.
    fn attend(&self, rows: &Range<usize>, start: usize) -> Result<Tensor> {
        let count = rows.len() as i64;
        let kv = self.heads.kv as i64;
        let dim = self.heads.dim as i64;
        // Heads that share their keys become more rows: [kv heads, group × rows, dim].
        let queries = rows_of(&self.operands.queries, rows)?.f_to_kind(Kind::Float)?;
        let queries = queries
            .f_mul(&scalar(self.heads.scale)?)?
            .f_transpose(0, 1)?
            .f_reshape([kv, -1, dim])?;

        let first_seen = self.heads.first_seen(start);
        let page_size = self.batch.page_size.get();
        let end_of_seen = self.heads.end_of_seen(start + rows.len() - 1, self.length);
        let context = first_seen / page_size * page_size..end_of_seen;
        let mut softmax = None;
        for block in blocks(context, PORTABLE_KEY_BLOCK) {
            let positions = block.start.max(first_seen)..block.end;
            // The gathered keys are freed before the values are gathered, as the memory plan
            // assumes.
            let scores = {
                let keys = self.gather(&self.operands.keys, &positions)?;
                queries.f_bmm(&keys.f_transpose(1, 2)?)?
            };
            if let Some(cap) = self.heads.soft_cap {
                soft_cap(&scores, cap)?;
            }
            if !self.heads.is_bidirectional {
                let by_head = [-1, count, positions.len() as i64];
                self.mask(&scores.f_view(by_head)?, rows, start, &positions)?;
            }
            let values = self.gather(&self.operands.values, &positions)?;
            softmax = Some(RunningSoftmax::fold(softmax, scores, &values)?);
        }
        let softmax =
            softmax.ok_or_else(|| crate::Error::Torch("a chunk has no tokens".to_owned()))?;
        if let Some(sinks) = self.sinks {
            let max = softmax.max.f_view([-1, count])?;
            let weights = sinks.f_unsqueeze(1)?.f_sub(&max)?.f_exp_()?;
            let _ = softmax.total.f_view([-1, count])?.f_add_(&weights)?;
        }
        Ok(softmax
            .values
            .f_div(&softmax.total)?
            .f_view([-1, count, dim])?
            .f_transpose(0, 1)?)
    }

    /// Hides from each row the keys that come after it, and those that its window has passed.
    /// `scores` is `[heads, rows, positions]`.
    fn mask(
        &self,
        scores: &Tensor,
        rows: &Range<usize>,
        start: usize,
        positions: &Range<usize>,
    ) -> Result<()> {
        let row_positions = rows_of(&self.batch.positions, rows)?;
        let hide = |keys: Range<usize>, first_row: usize, later: bool| -> Result<()> {
            let of_keys = rows_of(&row_positions, &(first_row..first_row + keys.len()))?;
            let of_queries = row_positions.f_unsqueeze(1)?;
            let hidden = if later {
                of_keys.f_gt_tensor(&of_queries)?
            } else {
                of_keys.f_lt_tensor(&of_queries)?
            };
            let mut exposed =
                scores.f_narrow(2, (keys.start - positions.start) as i64, keys.len() as i64)?;
            let _ = exposed.f_masked_fill_tensor_(&hidden, &scalar(f32::NEG_INFINITY)?)?;
            Ok(())
        };
        // Only the keys of these same rows, after the first, can lie in a row's future.
        let late = positions.start.max(start + 1)..positions.end;
        if !late.is_empty() {
            hide(late.clone(), late.start - start, true)?;
        }
        // Likewise, each early key is the oldest that one of these rows sees, and is hidden from
        // the later ones.
        let early = positions.start..self.heads.first_seen(start + rows.len() - 1);
        match self.heads.window {
            Some(window) if !early.is_empty() => {
                hide(early.clone(), early.start + window - 1 - start, false)
            }
            _ => Ok(()),
        }
    }

    /// `[kv heads, positions, dim]` in f32.
    fn gather(&self, cache: &Tensor, positions: &Range<usize>) -> Result<Tensor> {
        let page_size = self.batch.page_size.get();
        let entries = positions.start / page_size..positions.end.div_ceil(page_size);
        let pages = rows_of(&self.block_table, &entries)?;
        let skipped = positions.start % page_size;
        let tokens = cache.f_index_select(0, &pages)?.f_flatten(0, 1)?;
        Ok(rows_of(&tokens, &(skipped..skipped + positions.len()))?
            .f_to_kind(Kind::Float)?
            .f_transpose(0, 1)?)
    }
}

/// Sums over the keys so far, each weighted by `exp(score − max)`.
struct RunningSoftmax {
    max: Tensor,
    total: Tensor,
    values: Tensor,
}

impl RunningSoftmax {
    /// Every row sees a key of the first block, so `max` is finite from the first block on.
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
    range
        .clone()
        .step_by(size)
        .map(move |start| start..range.end.min(start + size))
}
