//! Turns one choice's tokens into a thought, text and tool calls, and finds its stop strings.

use std::mem;

use plimsoll_proto::{v1::FinishReason as WorkerFinish, worker::v1 as proto};
use plimsoll_units::Tokens;

use super::{
    Delta, FinishReason, RequestContext, Token, detokenizer::Detokenizer, stop::StopStrings,
};
use crate::answer::AnswerReader;

pub struct OutputProcessor<'a> {
    request: &'a RequestContext,
    detokenizer: Detokenizer,
    reader: AnswerReader<'a>,
    /// How many more tokens must come before stop strings count, by `min_tokens`.
    tokens_before_stops: Tokens,
    stops: StopStrings<'a>,
    pub reasoning_tokens: Tokens,
    pub has_calls: bool,
}

impl<'a> OutputProcessor<'a> {
    pub fn new(request: &'a RequestContext) -> Self {
        Self {
            request,
            detokenizer: Detokenizer::default(),
            reader: AnswerReader::new(&request.format.answer),
            tokens_before_stops: request.settings.min_tokens(),
            stops: StopStrings::new(request.settings.stop_strings()),
            reasoning_tokens: Tokens(0),
            has_calls: false,
        }
    }

    /// Returns what to send for the token, and why the choice ends there, if it does.
    pub fn push(&mut self, token: proto::Token) -> (Delta, Option<FinishReason>) {
        let (text, mut reason) = self.detokenize(&token);
        let was_in_thought = self.reader.is_in_thought();
        let mut pieces = self.reader.push(text, reason.is_some());
        if was_in_thought || self.reader.is_in_thought() {
            self.reasoning_tokens.0 += 1;
        }
        self.has_calls |= !pieces.calls.is_empty();

        // Stop strings see only what is left as text, so they never cut a thought or a call short.
        self.cut_at_stop(&mut pieces.text, &mut reason);
        let thought = self.request.format.answer.thought;
        if thought.is_some_and(|thought| thought.is_inline) {
            pieces.text.insert_str(0, &mem::take(&mut pieces.reasoning));
        }
        // Where the template has opened a thought, one token comes before it can be closed.
        let budget = self.request.format.thought_budget.as_ref();
        if budget.is_some_and(|budget| budget.tokens == Tokens(0)) {
            pieces.reasoning.clear();
        }
        let delta = Delta {
            choice: 0,
            reasoning: pieces.reasoning,
            text: pieces.text,
            tokens: vec![Token {
                id: token.id,
                scores: token.scores,
            }],
            calls: pieces.calls,
        };
        (delta, reason)
    }

    /// The tokens that must come next, if the model is in a thought that has used up its budget.
    pub fn forced_ending(&self) -> Option<&'a [u32]> {
        let budget = self.request.format.thought_budget.as_ref()?;
        let is_spent = self.reader.is_in_thought() && self.reasoning_tokens >= budget.tokens;
        (is_spent && !self.detokenizer.is_inside_a_character()).then_some(&budget.closing_ids[..])
    }

    fn cut_at_stop(&mut self, text: &mut String, reason: &mut Option<FinishReason>) {
        if self.tokens_before_stops > Tokens(0) {
            self.tokens_before_stops.0 -= 1;
            return;
        }
        let (safe_text, stop) = self.stops.push(text);
        *text = safe_text;
        if let Some(stop) = stop {
            if self.request.settings.includes_stop_string() {
                *text += stop;
            }
            *reason = Some(FinishReason::StopString(stop.to_owned()));
        } else if reason.is_some() {
            *text += &self.stops.finish();
        }
    }

    fn bytes_of(&self, token: u32) -> &'a [u8] {
        let vocabulary = &self.request.model.vocabulary;
        if self.request.settings.shows_special_tokens() {
            vocabulary.piece(token)
        } else if self.request.format.reads_markers() {
            vocabulary.marked_text(token)
        } else {
            vocabulary.text(token)
        }
    }

    fn detokenize(&mut self, token: &proto::Token) -> (String, Option<FinishReason>) {
        let reason = match token.finish() {
            WorkerFinish::Unspecified => None,
            WorkerFinish::Length => Some(FinishReason::Length),
            WorkerFinish::Complete => Some(FinishReason::Complete),
            _ => Some(FinishReason::StopToken),
        };
        let mut text = if reason == Some(FinishReason::StopToken) {
            String::new()
        } else {
            let bytes = self.bytes_of(token.id);
            self.detokenizer.push(bytes)
        };
        if reason.is_some() {
            text += &self.detokenizer.finish();
        }
        (text, reason)
    }
}
