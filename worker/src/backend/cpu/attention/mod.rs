//! Paged attention. A page is one or more leaves of [`LANES`] tokens, so that a leaf's keys are one
//! panel of a matmul. Pages are longer than that when the layers above run on a GPU.
//!
//! For each kv head, a leaf has a block: values as `[tokens, elements]`, and then keys as
//! `[elements, tokens]`. An element is a channel, or a word of a quantised cache.

mod floats;
mod quantized;

use std::{cell::RefCell, ops::Range, slice};

use half::{bf16, f16};
use plimsoll_kernels::{quantized_head::QuantizedHead, sizes::CPU_TASK_ROWS};
use plimsoll_model::{Dtype, config::Heads};
use tch::Tensor;

use self::{floats::Floats, quantized::Quantized};
use super::{
    Buffer, for_rows,
    matmul::Strided,
    simd::{Isa, LANES},
    softmax::Softmax,
};
use crate::{
    Error, Result,
    backend::{AttentionInput, KeysAndValues, cached_elements},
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

/// One layer's keys and values, in one of the forms that they can have. Each method needs blocks
/// that are inside the cache.
trait Cache: Sync {
    /// The elements of one head of a token's keys, and of its values.
    fn head_elements(&self) -> usize;

    /// Writes the token at this place in its leaf, which nothing else may touch.
    unsafe fn store(&self, block: usize, place: usize, key: &[f32], value: &[f32]);

    /// Fills `scores` from the queries in `channels`, which it may change.
    unsafe fn score(&self, operands: Operands);

    /// Fills `channels` with the sums of the values, weighted by `scores`.
    unsafe fn mix(&self, operands: Operands);
}

/// The rows of one task, and the leaves that they attend to.
#[derive(Clone, Copy)]
struct Operands<'a> {
    rows: usize,
    /// `[rows, dim]`
    channels: Strided<f32>,
    /// `[rows, blocks × LANES]`
    scores: Strided<f32>,
    blocks: &'a [usize],
    /// The first block's leaf, counted from the start of the sequence.
    first_leaf: usize,
}

pub fn attend(
    isa: Isa,
    dtype: Dtype,
    input: &AttentionInput,
    batch: &Batch,
    out: &Tensor,
) -> Result<()> {
    let heads = input.heads;
    let cache = cached_elements(heads, input.cache)?;
    let pages = cache.size2()?.0 as usize;
    let shape = |head_elements| [pages, batch.page_size.get() * 2 * heads.kv * head_elements];
    let of_floats = shape(heads.dim);
    let cache: &dyn Cache = match (QuantizedHead::of(heads), dtype) {
        (Some(head), _) => {
            &Quantized::new(isa, head, Buffer::of_words(&cache, &shape(head.words()))?)
        }
        (None, Dtype::F32) => &Floats::<f32>::new(isa, heads.dim, Buffer::of(&cache, &of_floats)?),
        (None, Dtype::F16) => &Floats::<f16>::new(isa, heads.dim, Buffer::of(&cache, &of_floats)?),
        (None, Dtype::Bf16) => {
            &Floats::<bf16>::new(isa, heads.dim, Buffer::of(&cache, &of_floats)?)
        }
    };
    let tokens = batch.tokens();
    let sinks = input.sinks.map(|sinks| Buffer::of(sinks, &[heads.query]));
    let layer = Layer {
        isa,
        heads,
        page_leaves: batch.page_size.get() / LANES,
        block_elements: 2 * LANES * cache.head_elements(),
        qkv: Buffer::of(input.qkv, &[tokens, heads.projected(), heads.dim])?,
        sinks: sinks.transpose()?,
        cache,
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
    let [kv, tokens] = [heads.kv, LANES].map(|size| size as i64);
    let by_head = cached_elements(heads, page)?.f_view([kv, 2, -1])?;
    let values = by_head.f_select(1, 0)?.f_view([kv, tokens, -1])?;
    let keys = by_head.f_select(1, 1)?.f_view([kv, -1, tokens])?;
    Ok(KeysAndValues {
        keys: keys.f_permute([2, 0, 1])?,
        values: values.f_transpose(0, 1)?,
    })
}

/// Where each vector of a token's values begins.
fn vector_starts(dim: usize) -> Vec<usize> {
    (0..dim).step_by(LANES).collect()
}

struct Layer<'a> {
    isa: Isa,
    heads: Heads,
    page_leaves: usize,
    block_elements: usize,
    qkv: Buffer<f32>,
    sinks: Option<Buffer<f32>>,
    cache: &'a dyn Cache,
    out: Buffer<f32>,
}

impl Layer<'_> {
    fn block(&self, span: &Span, leaf: usize, head: usize) -> usize {
        let page = span.pages[leaf / self.page_leaves].0 as usize;
        let leaf_in_cache = page * self.page_leaves + leaf % self.page_leaves;
        (leaf_in_cache * self.heads.kv + head) * self.block_elements
    }

    /// `count` heads of one token's queries, keys and values, from head `first` on.
    unsafe fn input(&self, row: usize, first: usize, count: usize) -> &[f32] {
        let offset = row * self.heads.qkv_width() + first * self.heads.dim;
        let start = self.qkv.at(offset);
        // SAFETY: callers stay inside the batch's rows and heads, and nothing writes to `qkv`.
        unsafe { slice::from_raw_parts(start, count * self.heads.dim) }
    }

    unsafe fn store(&self, span: &Span, row: usize) {
        let Heads { query, kv, .. } = self.heads;
        let position = span.start + row - span.rows.start;
        for head in 0..kv {
            let block = self.block(span, position / LANES, head);
            // SAFETY: the block is inside the cache, and the heads are inside the row.
            unsafe {
                let key = self.input(row, query + head, 1);
                let value = self.input(row, query + kv + head, 1);
                self.cache.store(block, position % LANES, key, value);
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

        let mut operands = Operands {
            rows,
            channels: Strided::new(scratch.rows.as_mut_ptr(), dim),
            scores: Strided::new(scratch.scores.as_mut_ptr(), width),
            blocks: &scratch.blocks,
            first_leaf: skipped / LANES,
        };
        // SAFETY: the scratch was sized above.
        unsafe { self.cache.score(operands) };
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
        operands.scores.start = scratch.scores.as_mut_ptr();
        // SAFETY: as above.
        unsafe { self.cache.mix(operands) };
        for (token, result) in tokens.zip(scratch.rows.chunks_exact(group * dim)) {
            let offset = token * self.heads.query_width() + head * group * dim;
            let out = self.out.at(offset);
            // SAFETY: these heads of this token are this task's alone.
            unsafe { out.copy_from_nonoverlapping(result.as_ptr(), result.len()) };
        }
    }
}
