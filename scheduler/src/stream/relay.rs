//! One request's life: wait for a place, start on the worker, and turn its tokens into events.

use std::{future, sync::Arc, time::Duration};

use futures::Stream;
use plimsoll_plan::units::Tokens;
use plimsoll_proto::{Failure, v1::FinishReason as WorkerFinish, worker::v1 as proto};
use tokio::time::{self, Instant};

use super::{
    Event, Finish, FinishReason, Start, detokenizer::Detokenizer, outbox::Outbox, stop::StopStrings,
};
use crate::{
    admission::Placement,
    fleet::{Fleet, TokenStream},
    gate::Ticket,
    measures,
    request::{CheckedSettings, Model},
};

/// How many workers may be lost under a request that has not started, before it fails.
const MAX_FALSE_STARTS: usize = 3;

pub struct Relay {
    pub fleet: Arc<Fleet>,
    pub model: Arc<Model>,
    pub prompt: Vec<u32>,
    pub settings: CheckedSettings,
    pub arrived: Instant,
    pub deadline: Option<Instant>,
}

impl Relay {
    /// Runs until the generation ends, the deadline passes or the stream is dropped. Whichever it
    /// is, the ticket and the call to the worker end with it, which frees the request's memory.
    pub fn spawn(self, ticket: Ticket) -> impl Stream<Item = Result<Event, Failure>> + Send + 'static {
        let (mut outbox, events) = Outbox::new();
        tokio::spawn(async move {
            let abandoned = outbox.abandoned();
            let ending = tokio::select! {
                ending = self.run(ticket, &mut outbox) => ending,
                () = self.expired() => Err(Failure::DeadlineExceeded),
                () = abandoned => return measures::request_cancelled(),
            };
            measures::request_ended(ending.as_ref());
            outbox.end(ending);
        });
        events
    }

    async fn expired(&self) {
        match self.deadline {
            Some(deadline) => time::sleep_until(deadline).await,
            None => future::pending().await,
        }
    }

    async fn run(&self, mut ticket: Ticket, outbox: &mut Outbox) -> Result<Finish, Failure> {
        let (entered, mut false_starts) = (Instant::now(), 0);
        loop {
            let placement = ticket.placed().await?;
            let queued = entered.elapsed();
            match self.start(placement).await {
                Ok(Some((tokens, start))) => {
                    measures::request_started(start.prompt, queued);
                    outbox.start(start);
                    return self.forward(tokens, queued, outbox).await;
                }
                Ok(None) => {}
                Err(Failure::WorkerLost(_)) if false_starts < MAX_FALSE_STARTS => false_starts += 1,
                Err(failure) => return Err(failure),
            }
            ticket.requeue();
        }
    }

    /// `None` if the worker declines.
    async fn start(&self, placement: Placement) -> Result<Option<(TokenStream, Start)>, Failure> {
        let link = self.fleet.link(placement.worker, &self.model)?;
        let (prompt, sampling) = (Tokens(self.prompt.len()), self.settings.sampling());
        let max_tokens = self.settings.max_tokens(prompt, link.capacity.max_context);
        let time_left = self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let request = proto::GenerateRequest {
            lease: placement.lease.0,
            token_ids: self.prompt.clone(),
            max_tokens: max_tokens.0 as u32,
            sampling: Some(sampling),
            stop_token_ids: self.settings.stop_tokens().to_vec(),
            timeout: time_left.and_then(|left| left.try_into().ok()),
        };
        let start = Start { model: self.model.name().to_owned(), prompt, max_tokens, sampling };
        Ok(link.generate(request).await?.map(|tokens| (tokens, start)))
    }

    async fn forward(
        &self,
        mut tokens: TokenStream,
        queued: Duration,
        outbox: &mut Outbox,
    ) -> Result<Finish, Failure> {
        let (mut detokenizer, mut stops) =
            (Detokenizer::default(), StopStrings::new(self.settings.stop_strings()));
        let (mut completion, mut first_token) = (Tokens(0), None);
        loop {
            let token = tokens.next().await?;
            completion = completion + Tokens(1);
            let first_token = *first_token.get_or_insert_with(|| self.arrived.elapsed());
            measures::token_generated((completion == Tokens(1)).then_some(first_token));

            let mut piece = || detokenizer.push(&self.model.vocabulary, token.id);
            let (piece, reason) = match token.finish() {
                WorkerFinish::Unspecified => (piece(), None),
                WorkerFinish::Length => (piece() + &detokenizer.finish(), Some(FinishReason::Length)),
                _ => (detokenizer.finish(), Some(FinishReason::StopToken)),
            };
            let (text, stop) = stops.push(&piece);
            let Some(reason) = stop.map(|stop| FinishReason::StopString(stop.to_owned())).or(reason) else {
                outbox.token(token.id, &text);
                continue;
            };
            outbox.token(token.id, &(text + &stops.finish()));
            let (prompt, total) = (Tokens(self.prompt.len()), self.arrived.elapsed());
            return Ok(Finish { reason, prompt, completion, queued, first_token, total });
        }
    }
}
