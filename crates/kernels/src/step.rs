//! The records that the host and the kernels exchange in a step. Mirrored in `cuda/step.cuh`.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use plimsoll_units::PageSize;

use crate::{
    Ptr,
    sizes::{
        EDIT_WORDS, MAX_SEQUENCE_SPLITS, REQUEST_WORDS, RESULT_WORDS, ROW_WORDS, RUN_WORDS,
        TASK_QUERIES, TASK_WORDS,
    },
};

/// Stands for "none" in any `u32` field.
pub const NONE: u32 = u32::MAX;
/// If this bit is set in a token's id, the other bits index the tokens that the previous step
/// sampled.
pub const FROM_LAST_STEP: u32 = 1 << 31;
pub const PAGE_TOKENS: usize = 16;
pub const MAX_LOGPROBS: usize = 20;
const _: () = assert!(PAGE_TOKENS == PageSize::DEFAULT.get());

/// A shorter split would spend more time on its own start and end than on its pages.
const MIN_SPLIT_PAGES: usize = 4;
/// A sequence with more new tokens than this has enough tasks to fill the GPU without splitting its
/// context.
const MAX_SPLIT_TOKENS: usize = 64;
/// A split grows by its minimum length for each run of this many new tokens, because more tokens
/// already give the sequence more tasks.
const TOKENS_PER_SPLIT_LENGTH: usize = 4;

/// Declares that a struct is this many 32-bit words, which the memory plan counts on.
macro_rules! record {
    ($name:ident, $words:expr) => {
        const _: () = assert!(size_of::<$name>() == 4 * $words);
        // SAFETY: the struct is `repr(C)`, and has only 32-bit numbers, so it has no padding and no
        // invalid values.
        unsafe impl Zeroable for $name {}
        // SAFETY: as above.
        unsafe impl Pod for $name {}
    };
}

/// One token of a step.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct Row {
    pub token: u32,
    pub position: u32,
    /// page × [`PAGE_TOKENS`] + the place in the page.
    pub slot: u32,
    pub first_split: u32,
    /// If there are no splits, the attention kernel writes the whole result.
    pub splits: u32,
    /// The index of the token's sequence in the step.
    pub sequence: u32,
    /// 1 if the sequence takes LongRoPE's long frequencies, and otherwise 0.
    pub rope_table: u32,
    /// 1 for a token of a pair's second text, and otherwise 0.
    pub token_type: u32,
}
record!(Row, ROW_WORDS);

/// One sequence's tokens in a step, and its recurrent state. `cuda/delta_net.cuh` explains the
/// fields.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct Run {
    pub first_row: u32,
    pub rows: u32,
    pub source: u32,
    pub target: u32,
}
record!(Run, RUN_WORDS);

impl Run {
    pub(crate) fn row_range(&self) -> Range<usize> {
        self.first_row as usize..(self.first_row + self.rows) as usize
    }
}

/// One warp's work in the attention kernel, for each KV head. `cuda/attention.cu` explains the
/// fields.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct Task {
    pub row: u32,
    pub position: u32,
    pub first_query: u32,
    pub queries: u32,
    pub block_table: u32,
    pub first_page: u32,
    pub end_page: u32,
    pub split: u32,
    pub splits: u32,
    pub always_seen: u32,
}
record!(Task, TASK_WORDS);

impl Task {
    /// The position after the latest that a token attends to. The sequence's first token in the
    /// step is token 0.
    pub(crate) fn end_of_seen(&self, token: usize) -> usize {
        (self.position as usize + token + 1).max(self.always_seen as usize)
    }
}

/// How to sample one row of logits. `cuda/sample.cu` explains the fields.
#[derive(Debug, Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Request {
    pub row: u32,
    pub temperature: f32,
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub uniform: f32,
    pub given: u32,
    pub logprobs: u32,
    pub edits: u32,
    pub edit_count: u32,
    pub mask: u32,
}
record!(Request, REQUEST_WORDS);

/// A change to one token's logit.
#[derive(Debug, Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Edit {
    pub token: u32,
    /// The penalty divides a positive logit, and multiplies a negative one.
    pub penalty: f32,
    pub offset: f32,
}
record!(Edit, EDIT_WORDS);

/// What was sampled. The scores are written only as far as the request asks for them.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct SampleResult {
    pub token: u32,
    pub has_overflowed: u32,
    pub logprob: f32,
    pub top_tokens: [u32; MAX_LOGPROBS],
    pub top_logprobs: [f32; MAX_LOGPROBS],
}
record!(SampleResult, RESULT_WORDS);

impl Row {
    pub const PADDING: Self = Self {
        token: 0,
        position: 0,
        slot: NONE,
        first_split: 0,
        splits: 0,
        sequence: 0,
        rope_table: 0,
        token_type: 0,
    };
}

impl Request {
    /// A request that only pads the step. Given a row, it samples greedily.
    pub const PADDING: Self = Self {
        row: NONE,
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        uniform: 0.0,
        given: NONE,
        logprobs: NONE,
        edits: 0,
        edit_count: 0,
        mask: NONE,
    };
}

impl Edit {
    pub fn apply(&self, logit: f32) -> f32 {
        let penalised = if logit > 0.0 {
            logit / self.penalty
        } else {
            logit * self.penalty
        };
        self.offset + penalised
    }
}

/// One layer's view of the KV cache.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct KvLayer {
    pub slabs: Ptr<Ptr<u16>>,
    /// The numbers in a page, which holds every layer.
    pub page_stride: u64,
    /// The numbers before this layer's part of a page.
    pub layer_offset: u64,
    /// A slab has 2 to this power of pages.
    pub slab_shift: u32,
}

impl KvLayer {
    /// # Safety
    /// The table must be in host memory, and have the page's slab.
    pub(crate) unsafe fn page(&self, id: u32) -> Ptr<u16> {
        // SAFETY: as the caller promises.
        let slab = unsafe { self.slabs.at((id >> self.slab_shift) as usize).slice(1)[0] };
        let page_in_slab = u64::from(id % (1 << self.slab_shift));
        slab.at((page_in_slab * self.page_stride + self.layer_offset) as usize)
    }
}

/// The tokens of one sequence that are scheduled in a step.
pub struct Sequence<'a> {
    pub tokens: &'a [u32],
    /// The position of the first scheduled token.
    pub start: usize,
    /// The number of the first page that the tokens attend to.
    pub first_page: usize,
    /// The sequence's block table, from that page to the page of its last token.
    pub pages: Vec<u32>,
    pub has_long_rope: bool,
    /// Whether each token attends to the later ones too.
    pub is_bidirectional: bool,
    /// The position at which the second text of a pair begins.
    pub second_text: Option<usize>,
}

/// A step, in the layout that the attention kernels read.
#[derive(Default)]
pub struct AttentionMetadata {
    pub rows: Vec<Row>,
    pub tasks: Vec<Task>,
    pub block_tables: Vec<u32>,
}

impl AttentionMetadata {
    /// `group` query heads share each KV head. The step's tokens have at most `split_capacity`
    /// splits in all.
    pub fn new(sequences: &[Sequence], group: usize, split_capacity: usize) -> Self {
        // How a context is split depends on that context alone, until the step runs out of splits.
        // By then the GPU is full.
        let mut min_pages = MIN_SPLIT_PAGES;
        let total_splits = |min_pages| -> usize {
            sequences
                .iter()
                .map(|sequence| sequence.tokens.len() * sequence.splits(min_pages))
                .sum()
        };
        while total_splits(min_pages) > split_capacity {
            min_pages *= 2;
        }
        let mut metadata = Self::default();
        let mut first_split = 0;
        for (index, sequence) in sequences.iter().enumerate() {
            let splits = sequence.splits(min_pages);
            metadata.add_tasks(sequence, group, first_split, splits);
            for (&token, position) in sequence.tokens.iter().zip(sequence.start..) {
                let page = sequence.pages[position / PAGE_TOKENS - sequence.first_page];
                let offset_in_page = (position % PAGE_TOKENS) as u32;
                let is_in_second_text = sequence.second_text.is_some_and(|at| at <= position);
                metadata.rows.push(Row {
                    token,
                    position: position as u32,
                    slot: page * PAGE_TOKENS as u32 + offset_in_page,
                    first_split: first_split as u32,
                    splits: splits as u32,
                    sequence: index as u32,
                    rope_table: sequence.has_long_rope.into(),
                    token_type: is_in_second_text.into(),
                });
                first_split += splits;
            }
            metadata.block_tables.extend(&sequence.pages);
        }
        metadata
    }

    fn add_tasks(&mut self, sequence: &Sequence, group: usize, first_split: usize, splits: usize) {
        let all_queries = sequence.tokens.len() * group;
        let always_seen = if sequence.is_bidirectional {
            sequence.start + sequence.tokens.len()
        } else {
            0
        };
        for first_query in (0..all_queries).step_by(TASK_QUERIES) {
            let queries = TASK_QUERIES.min(all_queries - first_query);
            let last_position = sequence.start + (first_query + queries - 1) / group;
            let first_page = sequence.first_page;
            let pages = always_seen.max(last_position + 1).div_ceil(PAGE_TOKENS) - first_page;
            let whole = Task {
                row: self.rows.len() as u32,
                position: sequence.start as u32,
                first_query: first_query as u32,
                queries: queries as u32,
                block_table: (self.block_tables.len() as u32).wrapping_sub(first_page as u32),
                first_page: first_page as u32,
                end_page: (first_page + pages) as u32,
                split: 0,
                splits: splits as u32,
                always_seen: always_seen as u32,
            };
            if splits == 0 {
                self.tasks.push(whole);
            }
            self.tasks.extend((0..splits).map(|split| Task {
                first_page: (first_page + pages * split / splits) as u32,
                end_page: (first_page + pages * (split + 1) / splits) as u32,
                split: (first_split + split) as u32,
                ..whole
            }));
        }
    }
}

impl Sequence<'_> {
    /// Returns how many splits the sequence's context has, or 0 if the context is not split.
    fn splits(&self, min_pages: usize) -> usize {
        let split_pages = min_pages * self.tokens.len().div_ceil(TOKENS_PER_SPLIT_LENGTH).max(1);
        let splits = self
            .pages
            .len()
            .div_ceil(split_pages)
            .min(MAX_SEQUENCE_SPLITS);
        if self.tokens.len() <= MAX_SPLIT_TOKENS && splits > 1 {
            splits
        } else {
            0
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_tokens_on_a_long_context_are_split_and_a_long_prompt_is_not() {
        for (tokens, splits) in [(1, 128), (4, 128), (32, 16), (65, 0)] {
            let sequence = Sequence {
                tokens: &vec![0; tokens],
                start: 16_384 - tokens,
                first_page: 0,
                pages: vec![0; 1024],
                has_long_rope: false,
                is_bidirectional: false,
                second_text: None,
            };
            assert_eq!(
                AttentionMetadata::new(&[sequence], 4, 512).rows[0].splits,
                splits,
                "{tokens} tokens"
            );
        }
    }
}
