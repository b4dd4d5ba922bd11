//! One choice on the workers: wait for a place, run, and again if the worker hands it back.

use std::time::Duration;

use plimsoll_plan::units::Tokens;
use plimsoll_proto::{Failure, v1::Sampling, worker::v1 as proto};
use tokio::time::{self, Instant};

use super::Relay;
use crate::{
    admission::{Demand, Placement},
    fleet::{Progress, TokenStream},
    gate::Ticket,
};

/// How many workers may be lost just as they are called, before the request fails.
const MAX_FALSE_STARTS: usize = 3;
/// The pause after a worker hands a request back without having moved it on.
const RETRY_AFTER: Duration = Duration::from_millis(100);

/// Dropping it ends its ticket and its call to the worker, which frees its memory.
pub struct Sequence<'a> {
    relay: &'a Relay,
    ticket: Ticket,
    /// Among the choices of its prompt.
    pub choice: usize,
    /// The most that it generates. The first worker to take its prompt sets this for all choices.
    promised: Option<Tokens>,
    /// How many tokens at the end of the prompt are still to be scored.
    unscored: usize,
    generated: Vec<u32>,
    stream: Option<TokenStream>,
    /// How long it waited for its first worker.
    pub queued: Duration,
}

impl<'a> Sequence<'a> {
    pub fn first(relay: &'a Relay, ticket: Ticket, unscored: usize) -> Self {
        Self {
            relay,
            ticket,
            choice: 0,
            promised: None,
            unscored,
            generated: Vec::new(),
            stream: None,
            queued: Duration::ZERO,
        }
    }

    /// Another choice. Once this one has a token, the prompt's pages are there to be shared.
    pub fn fork(&self, choice: usize) -> Self {
        let ticket = self.ticket.fork(choice, self.demand(0));
        Self { choice, promised: self.promised, ..Self::first(self.relay, ticket, 0) }
    }

    pub fn generated(&self) -> Tokens {
        Tokens(self.generated.len())
    }

    /// Waits until a worker has taken it, and returns its `max_tokens`.
    pub async fn start(&mut self) -> Result<Tokens, Failure> {
        let entered = Instant::now();
        self.find_worker().await?;
        self.queued = entered.elapsed();
        Ok(self.promised.unwrap_or_default())
    }

    /// Sampling depends only on the settings and the tokens so far, so any worker can go on with it.
    pub async fn next(&mut self) -> Result<Progress, Failure> {
        let mut handed_back = None;
        loop {
            if let Some(stream) = &mut self.stream
                && let Some(progress) = stream.next().await?
            {
                match &progress {
                    Progress::Scored(_) => self.unscored = self.unscored.saturating_sub(1),
                    Progress::Generated(token) => self.generated.push(token.id),
                }
                return Ok(progress);
            }
            self.stream = None;
            match handed_back {
                None => handed_back = Some(Instant::now()),
                Some(since) if since.elapsed() >= self.relay.stall_timeout => {
                    return Err(self.ticket.out_of_memory());
                }
                Some(_) => time::sleep(RETRY_AFTER).await,
            }
            self.ticket.requeue(self.demand(self.generated.len()));
            self.find_worker().await?;
        }
    }

    fn demand(&self, generated: usize) -> Demand {
        let new = self.relay.prompt.demand();
        let context = new.context.max(new.tokens + self.promised.unwrap_or_default());
        Demand { tokens: new.tokens + Tokens(generated), context, ..new }
    }

    async fn find_worker(&mut self) -> Result<(), Failure> {
        let mut false_starts = 0;
        loop {
            let placement = self.ticket.placed(self.relay.stall_timeout).await?;
            match self.call(placement).await {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                Err(Failure::WorkerLost(_)) if false_starts < MAX_FALSE_STARTS => false_starts += 1,
                Err(failure) => return Err(failure),
            }
            self.ticket.requeue(self.demand(self.generated.len()));
        }
    }

    /// Whether the worker accepts.
    async fn call(&mut self, placement: Placement) -> Result<bool, Failure> {
        let Relay { fleet, task, prompt, sampling, deadline, .. } = self.relay;
        let (link, settings) = (fleet.link(placement.worker, &task.model)?, &task.settings);
        let max_tokens =
            self.promised.unwrap_or(settings.max_tokens(Tokens(prompt.ids.len()), link.capacity.max_context));
        let time_left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let request = proto::GenerateRequest {
            lease: placement.lease.0,
            token_ids: [&prompt.ids[..], &self.generated].concat(),
            generated: self.generated.len() as u32,
            // A worker always picks a token, even if only the prompt's scores are wanted.
            max_tokens: max_tokens.saturating_sub(self.generated()).0.max(1) as u32,
            min_tokens: settings.min_tokens().0 as u32,
            sampling: Some(Sampling { seed: sampling.seed.wrapping_add(self.choice as u64), ..*sampling }),
            logit_bias: settings.logit_bias().clone(),
            stop_token_ids: settings.stop_tokens().to_vec(),
            logprobs: settings.logprobs(),
            unscored: self.unscored as u32,
            grammar: task.form.grammar.as_ref().map(|grammar| grammar.lark.clone()),
            timeout: time_left.and_then(|left| left.try_into().ok()),
            images: prompt.images.for_a_worker(),
        };
        let _turn = if request.images.is_empty() { None } else { Some(task.sending.lock().await) };
        self.stream = link.generate(request).await?;
        if self.stream.is_some() {
            self.promised = Some(max_tokens);
        }
        Ok(self.stream.is_some())
    }
}
