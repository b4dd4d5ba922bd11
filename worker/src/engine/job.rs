//! What one sequence asks for, and what it is told. Pages are the batcher's business.

use std::collections::HashSet;

use plimsoll_units::{PageSize, Pages, Tokens};

use super::{
    Lease,
    sampling::{Penalties, SampledToken, Sampling},
};
use crate::{grammar::GrammarFollower, image::Tile, memory::Prefix};

/// What is made of a sequence's tokens.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Task {
    Generate,
    /// The tokens become one vector: an embedding, or a score.
    Pool {
        /// An encoder takes all the tokens in one step. Its keys and values depend on later
        /// tokens, so no other sequence can share them.
        is_for_encoder: bool,
        /// The position at which the second text of a pair begins.
        second_text: Option<usize>,
    },
}

/// A sequence to continue, or to pool.
#[derive(Debug, Clone)]
pub struct Job {
    pub task: Task,
    /// The prompt and the output so far. There is at least one token, and fewer than `max_length`.
    pub tokens: Vec<u32>,
    /// How many of the tokens are the prompt.
    pub prompt: Tokens,
    /// The tiles of the prompt's images, in order.
    pub tiles: Vec<Tile>,
    /// The engine takes the job even if there are no pages for it yet.
    pub force_admit: bool,
    /// The sequences with these leases are preempted before this one.
    pub outranks: HashSet<Lease>,
    /// The index of the job's LoRA adapter among those of the model.
    pub adapter: Option<usize>,
    /// The job shares cached prefixes only with jobs of the same scope and the same adapter.
    pub scope: String,
    /// How many of the last tokens still need their log-probability. The first token never does.
    pub unscored: usize,
    /// A sequence that is shorter than this takes no stop token.
    pub min_length: Tokens,
    /// The sequence ends at this length, which fits the pool.
    pub max_length: Tokens,
    pub stop_tokens: Vec<u32>,
    pub sampling: Sampling,
    pub penalties: Penalties,
    pub biases: Vec<(u32, f32)>,
    pub logprobs: Option<usize>,
    /// The state of the output's grammar, which has followed the output so far.
    pub matcher: Option<GrammarFollower>,
    /// The number of tokens in the model's vocabulary.
    pub vocabulary: usize,
    /// See [`long_rope_after`](plimsoll_model::config::ModelSpec::long_rope_after). The engine sets it.
    pub long_rope_after: Option<Tokens>,
}

impl Job {
    /// A job that only continues a prompt, greedily.
    pub fn plain(tokens: Vec<u32>, output: usize, vocabulary: usize) -> Self {
        Self {
            task: Task::Generate,
            prompt: Tokens(tokens.len()),
            max_length: Tokens(tokens.len() + output),
            tokens,
            tiles: Vec::new(),
            force_admit: false,
            outranks: HashSet::new(),
            adapter: None,
            scope: String::new(),
            unscored: 0,
            min_length: Tokens(0),
            stop_tokens: Vec::new(),
            sampling: Sampling::GREEDY,
            penalties: Penalties::NONE,
            biases: Vec::new(),
            logprobs: None,
            matcher: None,
            vocabulary,
            long_rope_after: None,
        }
    }

    pub fn is_for_encoder(&self) -> bool {
        matches!(self.task, Task::Pool { is_for_encoder, .. } if is_for_encoder)
    }

    pub fn second_text(&self) -> Option<usize> {
        match self.task {
            Task::Generate => None,
            Task::Pool { second_text, .. } => second_text,
        }
    }

    /// The pages that the tokens span, with the next one if there is to be any.
    pub fn pages_spanned(&self, page_size: PageSize) -> Pages {
        let length = Tokens(self.tokens.len());
        match self.task {
            Task::Generate => page_size.pages_to_run(length),
            Task::Pool { .. } => page_size.pages_for(length),
        }
    }

    pub fn has_long_rope(&self) -> bool {
        self.long_rope_after
            .is_some_and(|after| self.tokens.len() > after.0)
    }

    /// How many of the first tokens have logits that nobody needs.
    pub fn tokens_before_logits(&self) -> usize {
        self.tokens.len() - 1 - self.unscored
    }

    /// The tokens that may come from the prefix cache.
    pub fn cacheable_prefix(&self) -> Prefix<'_> {
        self.prefix(self.tokens_before_logits())
    }

    /// What the prefix cache may know of this many first tokens.
    pub fn prefix(&self, num_tokens: usize) -> Prefix<'_> {
        let num_tokens = if self.is_for_encoder() { 0 } else { num_tokens };
        Prefix {
            tokens: &self.tokens[..num_tokens],
            tiles: &self.tiles,
            scope: &self.scope,
            adapter: self.adapter,
            has_long_rope: self.has_long_rope(),
        }
    }
}

/// What a step did for a sequence.
#[derive(Debug, Clone, PartialEq)]
pub enum Progress {
    /// The log-probability of a token that the job came with.
    Scored(SampledToken),
    Generated(SampledToken, Option<Finish>),
    Pooled(Vec<f32>),
    NonFiniteLogits,
    GrammarTooCostly,
}

impl Progress {
    pub fn goes_on(&self) -> bool {
        matches!(self, Self::Scored(_) | Self::Generated(_, None))
    }
}

/// Why a token is a sequence's last.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Finish {
    StopToken,
    /// The grammar allows nothing more.
    Complete,
    Length,
}
