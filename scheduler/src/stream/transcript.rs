//! What a request has generated so far. It outlasts the request's stay on any one worker.

use std::time::Duration;

use plimsoll_plan::units::Tokens;
use plimsoll_proto::{v1::FinishReason as WorkerFinish, worker::v1::Token};

use super::{FinishReason, Vocabulary, detokenizer::Detokenizer, stop::StopStrings};

pub struct Transcript<'a> {
    pub tokens: Vec<u32>,
    /// When the first token came, and how much of the prompt was cached for it.
    pub first: Option<(Duration, Tokens)>,
    vocabulary: &'a Vocabulary,
    detokenizer: Detokenizer,
    stops: StopStrings<'a>,
}

impl<'a> Transcript<'a> {
    pub fn new(vocabulary: &'a Vocabulary, stops: &'a [String]) -> Self {
        Self {
            tokens: Vec::new(),
            first: None,
            vocabulary,
            detokenizer: Detokenizer::default(),
            stops: StopStrings::new(stops),
        }
    }

    /// Returns the text to send with the token, and why the generation ends there, if it does.
    pub fn push(&mut self, token: Token, since_arrival: Duration) -> (String, Option<FinishReason>) {
        self.tokens.push(token.id);
        self.first.get_or_insert((since_arrival, Tokens(token.cached_tokens as usize)));

        let mut piece = || self.detokenizer.push(self.vocabulary, token.id);
        let (piece, reason) = match token.finish() {
            WorkerFinish::Unspecified => (piece(), None),
            WorkerFinish::Length => (piece() + &self.detokenizer.finish(), Some(FinishReason::Length)),
            _ => (self.detokenizer.finish(), Some(FinishReason::StopToken)),
        };
        match (self.stops.push(&piece), reason) {
            ((text, Some(stop)), _) => (text, Some(FinishReason::StopString(stop.to_owned()))),
            ((text, None), Some(reason)) => (text + &self.stops.finish(), Some(reason)),
            ((text, None), None) => (text, None),
        }
    }
}
