//! The events of a generation, which every API adapts.

use std::time::Duration;

use plimsoll_proto::{
    v1::{Sampling, ToolCallPiece},
    worker::v1::Scores,
};
use plimsoll_units::{Bytes, Tokens};

use crate::answer::add_call;

/// Each prompt has a `Start`, any `Echo`s, and then for each choice its `Delta`s and one `Finish`.
/// Choices are numbered through all the prompts of a request.
#[derive(Debug)]
pub enum Event {
    Start(Start),
    /// A part of a prompt, under the index of the prompt's first choice.
    Echo(Delta),
    Delta(Delta),
    Finish(Finish),
}

#[derive(Debug)]
pub struct Start {
    pub prompt: Tokens,
    pub max_tokens: Tokens,
    pub sampling: Sampling,
}

#[derive(Debug, Clone, Default)]
pub struct Delta {
    pub choice: usize,
    pub reasoning: String,
    pub text: String,
    pub tokens: Vec<Token>,
    pub calls: Vec<ToolCallPiece>,
}

#[derive(Debug, Clone)]
pub struct Token {
    pub id: u32,
    /// The token's log-probabilities, if they were asked for. A prompt's first token has none.
    pub scores: Option<Scores>,
}

/// Times count from the request's arrival, except `queued`.
#[derive(Debug)]
pub struct Finish {
    pub choice: usize,
    pub reason: FinishReason,
    pub prompt: Tokens,
    pub completion: Tokens,
    /// The part of `completion` that is a thought.
    pub reasoning: Tokens,
    pub has_calls: bool,
    /// The prompt's tokens that came from the prefix cache.
    pub cached: Tokens,
    pub queued: Duration,
    pub first_token: Duration,
    pub total: Duration,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum FinishReason {
    StopToken,
    StopString(String),
    /// The grammar allows nothing more.
    Complete,
    Length,
}

impl FinishReason {
    /// The reason in OpenAI's word, which the metrics use too.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Length => "length",
            Self::StopToken | Self::StopString(_) | Self::Complete => "stop",
        }
    }
}

impl Token {
    pub fn logprob(&self) -> Option<f32> {
        self.scores.as_ref().map(|scores| scores.logprob)
    }

    /// The likeliest tokens at this token's position and their log-probabilities, likeliest first.
    pub fn top(&self) -> impl Iterator<Item = (u32, f32)> {
        self.scores.iter().flat_map(|scores| {
            scores
                .top_ids
                .iter()
                .copied()
                .zip(scores.top_logprobs.iter().copied())
        })
    }
}

impl Delta {
    /// The memory that the delta's contents take. That of joined deltas is the sum of theirs.
    pub fn heap_bytes(&self) -> Bytes {
        let mut bytes = self.reasoning.len() + self.text.len();
        bytes += self.tokens.len() * size_of::<Token>();
        for scores in self.tokens.iter().filter_map(|token| token.scores.as_ref()) {
            // Each of the two lists has numbers of 4 bytes, and a header of the allocator's.
            bytes += 4 * (scores.top_ids.capacity() + scores.top_logprobs.capacity()) + 32;
        }
        for call in &self.calls {
            bytes += call.id.len() + call.name.len() + call.arguments.len();
        }
        Bytes(bytes as u64)
    }

    /// Appends the delta that follows this one.
    pub fn join(&mut self, next: Self) {
        self.reasoning += &next.reasoning;
        self.text += &next.text;
        self.tokens.extend(next.tokens);
        for piece in next.calls {
            add_call(&mut self.calls, piece);
        }
    }
}
