//! Paged attention. A page is one or more leaves of [`LANES`] tokens, so that a leaf's keys are one
//! panel of a matmul. Pages are longer than that when the layers above run on a GPU.
//!
//! For each kv head, a leaf has values as `[tokens, dim]` and then keys as `[dim, tokens]`. Values
//! come first so that, when `dim` does not fill its last vector, the load runs on into the keys
//! and not past the leaf. Those lanes are thrown away.

use std::{cell::RefCell, ops::Range, slice};

use plimsoll_kernels::sizes::CPU_TASK_ROWS;
use plimsoll_model::config::Heads;
use tch::Tensor;

use super::{
    Buffer,
    blocking::PanelRange,
    for_rows,
    matmul::{Matmul, Output, Panels, Strided},
    simd::{Element, Isa, LANES},
    softmax::Softmax,
};
use crate::{
    Error, Result,
    backend::{AttentionInput, KeysAndValues},
    batch::{Batch, Span},
    threads::parallel_for,
};

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

#[derive(Default)]
struct Scratch {
    /// `[rows, dim]`: first the queries, and in the end the results.
    rows: Vec<f32>,
    /// `[rows, context]`
    scores: Vec<f32>,
    /// Where the head's part of each leaf begins.
    blocks: Vec<usize>,
}

pub fn attend<E: Element>(
    isa: Isa,
    input: &AttentionInput,
    batch: &Batch,
    out: &Tensor,
) -> Result<()> {
    let AttentionInput {
        heads,
        qkv,
        sinks,
        cache,
    } = *input;
    let tokens = batch.tokens();
    let pages = cache.size2()?.0 as usize;
    let page_leaves = batch.page_size.get() / LANES;
    let layer = Layer::<E> {
        isa,
        heads,
        page_leaves,
        channels: (0..heads.dim).step_by(LANES).collect(),
        qkv: Buffer::of(qkv, &[tokens, heads.projected(), heads.dim])?,
        sinks: sinks
            .map(|sinks| Buffer::of(sinks, &[heads.query]))
            .transpose()?,
        cache: Buffer::of(cache, &[pages, page_leaves * LANES * 2 * heads.kv_width()])?,
        out: Buffer::of(out, &[tokens, heads.query, heads.dim])?,
    };
    let mut used_pages = batch.spans.iter().flat_map(|span| &span.pages);
    if used_pages.any(|page| page.0 as usize >= pages) {
        return Err(Error::Torch(
            "a page table points outside the KV cache".to_owned(),
        ));
    }

    // Rows that are scored together share each load of keys and values.
    let tokens_each = (CPU_TASK_ROWS / heads.group()).max(1);
    let mut tasks = Vec::new();
    for span in &batch.spans {
        for first in span.rows.clone().step_by(tokens_each) {
            let end = span.rows.end.min(first + tokens_each);
            tasks.push((span, first..end));
        }
    }
    let spans = &batch.spans;
    let stored_tokens = if heads.has_own_kv { tokens } else { 0 };
    for_rows(stored_tokens, |row| {
        let span = &spans[spans.partition_point(|span| span.rows.end <= row)];
        // SAFETY: shapes and pages are checked above, and each token has a slot of its own.
        unsafe { layer.store(span, row) };
    });
    parallel_for(heads.kv * tasks.len(), |index| {
        let head = index / tasks.len();
        let (span, rows) = &tasks[index % tasks.len()];
        SCRATCH.with_borrow_mut(|scratch| {
            // SAFETY: as above; tasks only read the cache, and each writes its own rows and heads
            // of `out`.
            unsafe { layer.attend(span, rows.clone(), head, scratch) }
        });
    });
    Ok(())
}

/// Views a page of one leaf.
pub fn keys_and_values(heads: Heads, page: &Tensor) -> Result<KeysAndValues> {
    let [kv, dim, tokens] = [heads.kv, heads.dim, LANES].map(|size| size as i64);
    let by_head = page.f_view([kv, 2, tokens * dim])?;
    let values = by_head.f_select(1, 0)?.f_view([kv, tokens, dim])?;
    let keys = by_head.f_select(1, 1)?.f_view([kv, dim, tokens])?;
    Ok(KeysAndValues {
        keys: keys.f_permute([2, 0, 1])?,
        values: values.f_transpose(0, 1)?,
    })
}

struct Layer<E> {
    isa: Isa,
    heads: Heads,
    page_leaves: usize,
    /// Where each vector of a token's values begins.
    channels: Vec<usize>,
    qkv: Buffer<f32>,
    sinks: Option<Buffer<f32>>,
    cache: Buffer<E>,
    out: Buffer<f32>,
}

impl<E: Element> Layer<E> {
    /// The elements of one head's values in a leaf, and of its keys.
    fn panel(&self) -> usize {
        LANES * self.heads.dim
    }

    fn block(&self, span: &Span, leaf: usize, head: usize) -> usize {
        let page = span.pages[leaf / self.page_leaves].0 as usize;
        let leaf_in_cache = page * self.page_leaves + leaf % self.page_leaves;
        (leaf_in_cache * self.heads.kv + head) * 2 * self.panel()
    }

    /// `count` heads of one token's queries, keys and values, from head `first` on.
    unsafe fn input(&self, row: usize, first: usize, count: usize) -> &[f32] {
        let offset = row * self.heads.qkv_width() + first * self.heads.dim;
        let start = self.qkv.at(offset);
        // SAFETY: callers stay inside the batch's rows and heads, and nothing writes to `qkv`.
        unsafe { slice::from_raw_parts(start, count * self.heads.dim) }
    }

    unsafe fn store(&self, span: &Span, row: usize) {
        let Heads { query, kv, dim, .. } = self.heads;
        let position = span.start + row - span.rows.start;
        for head in 0..kv {
            let block = self.block(span, position / LANES, head);
            let place = position % LANES;
            // SAFETY: the block is two panels long and inside the cache.
            unsafe {
                let keys = self.input(row, query + head, 1);
                let values = self.input(row, query + kv + head, 1);
                for (channel, (&key, &value)) in keys.iter().zip(values).enumerate() {
                    let value_at = block + place * dim + channel;
                    let key_at = block + self.panel() + channel * LANES + place;
                    *self.cache.at(value_at) = E::narrow(value);
                    *self.cache.at(key_at) = E::narrow(key);
                }
            }
        }
    }

    /// Attention for some tokens of one sequence, and all the query heads of one kv head.
    unsafe fn attend(&self, span: &Span, tokens: Range<usize>, head: usize, scratch: &mut Scratch) {
        let dim = self.heads.dim;
        let group = self.heads.group();
        let scale = self.heads.scale;
        let start = span.start + tokens.start - span.rows.start;
        let end_of_seen = |position| self.heads.end_of_seen(position, span.context());
        let end_leaf = end_of_seen(start + tokens.len() - 1).div_ceil(LANES);
        let leaves = self.heads.first_seen(start) / LANES..end_leaf;
        let skipped = leaves.start * LANES;
        let width = leaves.len() * LANES;
        let rows = tokens.len() * group;

        scratch.blocks.clear();
        let blocks = leaves.map(|leaf| self.block(span, leaf, head));
        scratch.blocks.extend(blocks);
        let score_count = scratch.scores.len().max(rows * width);
        scratch.scores.resize(score_count, 0.0);
        scratch.rows.clear();
        for token in tokens.clone() {
            // SAFETY: the token is in the batch, and the heads are query heads.
            let queries = unsafe { self.input(token, head * group, group) };
            let scaled = queries.iter().map(|query| query * scale);
            scratch.rows.extend(scaled);
        }

        let inputs = Strided::new(scratch.rows.as_mut_ptr(), dim);
        let weights = Strided::new(scratch.scores.as_mut_ptr(), width);
        let scores = Matmul {
            x: inputs,
            rows,
            lines: Strided::new(self.cache.at(self.panel()), LANES),
            panels: Panels::At(&scratch.blocks),
            run: PanelRange::all(scratch.blocks.len()),
            blocks: &[0],
            depth: dim,
            out: Output::new(weights, width),
        };
        // SAFETY: the scratch was sized above, and each block's keys are `dim × LANES`.
        unsafe { self.isa.run(scores) };
        let score_rows = scratch.scores.chunks_exact_mut(width).take(rows);
        for (row, scores) in score_rows.enumerate() {
            let position = start + row / group;
            let seen = self.heads.first_seen(position) - skipped..end_of_seen(position) - skipped;
            let query_head = head * group + row % group;
            let softmax = Softmax {
                scores,
                seen,
                soft_cap: self.heads.soft_cap,
                // SAFETY: there is a sink for each query head.
                sink: self.sinks.map(|sinks| unsafe { *sinks.at(query_head) }),
            };
            // SAFETY: softmax has no preconditions.
            unsafe { self.isa.run(softmax) };
        }
        let mixed = Matmul {
            x: Strided::new(scratch.scores.as_mut_ptr(), width),
            rows,
            lines: Strided::new(self.cache.at(0), dim),
            panels: Panels::At(&self.channels),
            run: PanelRange::all(self.channels.len()),
            blocks: &scratch.blocks,
            depth: LANES,
            out: Output::new(inputs, dim),
        };
        // SAFETY: as above; a load that passes a block's values ends inside its keys.
        unsafe { self.isa.run(mixed) };
        for (token, result) in tokens.zip(scratch.rows.chunks_exact(group * dim)) {
            let offset = token * self.heads.query_width() + head * group * dim;
            let out = self.out.at(offset);
            // SAFETY: these heads of this token are this task's alone.
            unsafe { out.copy_from_nonoverlapping(result.as_ptr(), result.len()) };
        }
    }
}
