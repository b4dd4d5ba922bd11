//! From a worker's token ids to the one event stream that every API adapts.

mod detokenizer;
mod outbox;
mod relay;
mod stop;
mod transcript;

use std::time::Duration;

use plimsoll_plan::units::Tokens;
use plimsoll_proto::v1::Sampling;

pub use self::{detokenizer::Vocabulary, relay::Relay};

#[derive(Debug)]
pub enum Event {
    Start(Start),
    Delta(Delta),
    Finish(Finish),
}

#[derive(Debug)]
pub struct Start {
    pub model: String,
    pub prompt: Tokens,
    pub max_tokens: Tokens,
    pub sampling: Sampling,
}

#[derive(Debug, Default)]
pub struct Delta {
    pub text: String,
    pub token_ids: Vec<u32>,
}

/// Times count from the request's arrival, except `queued`.
#[derive(Debug)]
pub struct Finish {
    pub reason: FinishReason,
    pub prompt: Tokens,
    pub completion: Tokens,
    /// The prompt's tokens that came from the prefix cache.
    pub cached: Tokens,
    pub queued: Duration,
    pub first_token: Duration,
    pub total: Duration,
}

#[derive(Debug)]
pub enum FinishReason {
    StopToken,
    StopString(String),
    Length,
}
