//! One request's life: wait for a place, run on a worker, and again if the worker hands it back.

use std::{future, sync::Arc, time::Duration};

use futures::Stream;
use plimsoll_plan::units::Tokens;
use plimsoll_proto::{Failure, worker::v1 as proto};
use tokio::time::{self, Instant};

use super::{Event, Finish, FinishReason, Start, outbox::Outbox, transcript::Transcript};
use crate::{
    admission::{Demand, Placement},
    fleet::{Fleet, TokenStream},
    gate::Ticket,
    measures::{self, Tally},
    request::{CheckedSettings, Model},
};

/// How many workers may be lost just as they are called, before the request fails.
const MAX_FALSE_STARTS: usize = 3;
/// The pause after a worker hands a request back without having moved it on.
const RETRY_AFTER: Duration = Duration::from_millis(100);

pub struct Relay {
    pub fleet: Arc<Fleet>,
    pub model: Arc<Model>,
    pub prompt: Vec<u32>,
    pub settings: CheckedSettings,
    pub arrived: Instant,
    pub deadline: Option<Instant>,
    pub stall_timeout: Duration,
}

impl Relay {
    /// Runs until the generation ends, the deadline passes or the stream is dropped. Whichever it
    /// is, the ticket and the call to the worker end with it, which frees the request's memory.
    pub fn spawn(
        self,
        ticket: Ticket,
        tally: Tally,
    ) -> impl Stream<Item = Result<Event, Failure>> + Send + 'static {
        let (mut outbox, events) = Outbox::new();
        tokio::spawn(async move {
            let abandoned = outbox.abandoned();
            let ending = tokio::select! {
                ending = self.run(ticket, &mut outbox) => ending,
                () = self.expired() => Err(Failure::DeadlineExceeded),
                () = abandoned => return,
            };
            tally.close(ending.as_ref());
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
        let (prompt, entered) = (Tokens(self.prompt.len()), Instant::now());
        let (mut stream, max_tokens) = self.find_worker(&mut ticket, &[], None).await?;
        let queued = entered.elapsed();
        measures::request_started(prompt, queued);
        outbox.start(Start {
            model: self.model.name().to_owned(),
            prompt,
            max_tokens,
            sampling: self.settings.sampling(),
        });

        let mut transcript = Transcript::new(&self.model.vocabulary, self.settings.stop_strings());
        let mut fruitless_since = None;
        let reason = loop {
            let before = transcript.tokens.len();
            if let Some(reason) = self.forward(stream, &mut transcript, outbox).await? {
                break reason;
            }
            // Sampling depends only on the seed and the position, so any worker can go on from here.
            if transcript.tokens.len() > before {
                fruitless_since = None;
            } else if fruitless_since.get_or_insert_with(Instant::now).elapsed() >= self.stall_timeout {
                return Err(ticket.out_of_memory());
            } else {
                time::sleep(RETRY_AFTER).await;
            }
            ticket.requeue(self.demand(&transcript.tokens, Some(max_tokens)));
            (stream, _) = self.find_worker(&mut ticket, &transcript.tokens, Some(max_tokens)).await?;
        };
        let ((first_token, cached), completion) =
            (transcript.first.unwrap_or_default(), Tokens(transcript.tokens.len()));
        Ok(Finish { reason, prompt, completion, cached, queued, first_token, total: self.arrived.elapsed() })
    }

    /// `promised` is the `max_tokens` that the client has been told, once it has been.
    fn demand(&self, generated: &[u32], promised: Option<Tokens>) -> Demand {
        let prompt = Tokens(self.prompt.len());
        let resumed =
            |max_tokens| Demand { tokens: prompt + Tokens(generated.len()), context: prompt + max_tokens };
        promised.map_or(Demand::of_prompt(prompt), resumed)
    }

    /// Waits until a worker accepts the request. Returns its tokens, and the request's `max_tokens`.
    async fn find_worker(
        &self,
        ticket: &mut Ticket,
        generated: &[u32],
        promised: Option<Tokens>,
    ) -> Result<(TokenStream, Tokens), Failure> {
        let mut false_starts = 0;
        loop {
            match self.call(ticket.placed(self.stall_timeout).await?, generated, promised).await {
                Ok(Some(accepted)) => return Ok(accepted),
                Ok(None) => {}
                Err(Failure::WorkerLost(_)) if false_starts < MAX_FALSE_STARTS => false_starts += 1,
                Err(failure) => return Err(failure),
            }
            ticket.requeue(self.demand(generated, promised));
        }
    }

    /// `None` if the worker declines.
    async fn call(
        &self,
        placement: Placement,
        generated: &[u32],
        promised: Option<Tokens>,
    ) -> Result<Option<(TokenStream, Tokens)>, Failure> {
        let link = self.fleet.link(placement.worker, &self.model)?;
        let max_tokens = promised
            .unwrap_or(self.settings.max_tokens(Tokens(self.prompt.len()), link.capacity.max_context));
        let time_left = self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let request = proto::GenerateRequest {
            lease: placement.lease.0,
            token_ids: [&self.prompt, generated].concat(),
            max_tokens: max_tokens.saturating_sub(Tokens(generated.len())).0 as u32,
            sampling: Some(self.settings.sampling()),
            stop_token_ids: self.settings.stop_tokens().to_vec(),
            timeout: time_left.and_then(|left| left.try_into().ok()),
        };
        Ok(link.generate(request).await?.map(|stream| (stream, max_tokens)))
    }

    /// Passes tokens on until the generation ends, or with `None` until the worker hands it back.
    async fn forward(
        &self,
        mut stream: TokenStream,
        transcript: &mut Transcript<'_>,
        outbox: &mut Outbox,
    ) -> Result<Option<FinishReason>, Failure> {
        while let Some(token) = stream.next().await? {
            let elapsed = self.arrived.elapsed();
            measures::token_generated(transcript.first.is_none().then_some(elapsed));
            let (text, reason) = transcript.push(token, elapsed);
            outbox.token(token.id, &text);
            if reason.is_some() {
                return Ok(reason);
            }
        }
        Ok(None)
    }
}
