//! One choice on the workers. It waits for a placement, runs, and resumes elsewhere if it must
//! leave its worker.
//!
//! Sampling depends only on the settings and the tokens so far, so any worker with the same weights
//! can resume a sequence. The scheduler follows the text, the stop strings and the tool calls, so a
//! change of worker does not disturb them.

use std::time::Duration;

use plimsoll_proto::{
    Failure,
    v1::Sampling,
    worker::v1::{self as proto, DeclineReason},
};
use plimsoll_units::Tokens;
use tokio::time::Instant;

use super::{PromptContext, attempts::Attempts};
use crate::{
    admission::{Demand, LeaseId, Placement},
    fleet::{Link, Progress, StartOutcome, StreamEvent, TokenStream},
    gate::Ticket,
    metrics::ResumeCause,
};

/// Dropping a sequence ends its ticket and its call to the worker, which frees its KV pages.
pub struct Sequence<'a> {
    context: &'a PromptContext,
    attempts: Attempts<'a>,
    /// The sequence's index among the choices of its prompt.
    pub choice: usize,
    /// The most tokens to generate. The first worker to take the prompt sets this for all choices.
    max_tokens: Option<Tokens>,
    /// The fingerprint of the weights that produced the output so far.
    weights_fingerprint: Option<u64>,
    /// How many tokens at the end of the prompt still need their log-probabilities.
    num_unscored: usize,
    output_ids: Vec<u32>,
    /// `None` while the sequence waits for a worker.
    call: Option<WorkerCall>,
    /// How long the sequence waited for its first worker.
    pub queued: Duration,
}

/// A sequence's time on one worker.
struct WorkerCall {
    stream: Box<TokenStream>,
    lease: LeaseId,
    weights_fingerprint: u64,
    has_generated: bool,
}

/// What ends one wait on a worker.
enum CallEvent {
    Progress(Progress),
    HandedBack(DeclineReason),
    Interrupted(ResumeCause),
}

impl<'a> Sequence<'a> {
    /// The first choice of a prompt.
    pub fn new(context: &'a PromptContext, ticket: Ticket, num_unscored: usize) -> Self {
        Self {
            context,
            attempts: Attempts::new(ticket, &context.limits, &context.record),
            choice: 0,
            max_tokens: None,
            weights_fingerprint: None,
            num_unscored,
            output_ids: Vec::new(),
            call: None,
            queued: Duration::ZERO,
        }
    }

    /// Queues another choice. Call this once the sequence has a token, because the prompt's pages
    /// can be shared from then on.
    pub fn fork(&self, choice: usize) -> Self {
        let demand = Demand {
            tokens: Tokens(self.context.prompt.ids.len()),
            suspect: false,
            ..self.demand()
        };
        let ticket = self.attempts.ticket.fork(choice, demand);
        Self {
            choice,
            max_tokens: self.max_tokens,
            weights_fingerprint: self.weights_fingerprint,
            ..Self::new(self.context, ticket, 0)
        }
    }

    pub fn generated(&self) -> Tokens {
        Tokens(self.output_ids.len())
    }

    /// Waits until a worker has accepted the sequence, and returns its `max_tokens`.
    pub async fn start(&mut self) -> Result<Tokens, Failure> {
        let entered = Instant::now();
        self.find_worker().await?;
        self.queued = entered.elapsed();
        Ok(self.max_tokens.unwrap_or_default())
    }

    /// The next token, from whichever worker the sequence has to resume on.
    pub async fn next(&mut self) -> Result<Progress, Failure> {
        loop {
            let cause = match self.next_on_worker().await? {
                CallEvent::Progress(progress) => {
                    self.advance(&progress);
                    return Ok(progress);
                }
                CallEvent::HandedBack(reason) => {
                    self.attempts.handed_back(reason, self.demand()).await?;
                    ResumeCause::HandedBack
                }
                CallEvent::Interrupted(cause) => cause,
            };
            self.call = None;
            self.context.record.resumed(cause);

            let requeued = Instant::now();
            self.attempts.ticket.requeue(self.demand());
            self.find_worker().await?;
            self.attempts.waited(requeued.elapsed());
        }
    }

    /// The next token, once the prompt has been scored.
    pub async fn next_generated(&mut self) -> Result<proto::Token, Failure> {
        match self.next().await? {
            Progress::Generated(token) => Ok(token),
            Progress::Scored(_) => Err(Failure::Internal(
                "the worker scored a token unasked".to_owned(),
            )),
        }
    }

    /// Appends tokens that the model did not choose, and resumes after them. Returns false, and does
    /// nothing, if they would leave no room for another token.
    pub async fn force(&mut self, ids: &[u32]) -> Result<bool, Failure> {
        if Some(self.generated() + Tokens(ids.len())) >= self.max_tokens {
            return Ok(false);
        }
        self.call = None;
        self.output_ids.extend(ids);
        self.attempts.ticket.requeue(self.demand());
        self.find_worker().await?;
        Ok(true)
    }

    async fn next_on_worker(&mut self) -> Result<CallEvent, Failure> {
        let Some(call) = &mut self.call else {
            let problem = "a choice was read before it had started";
            return Err(Failure::Internal(problem.to_owned()));
        };
        let event = tokio::select! {
            biased;
            () = self.attempts.ticket.displaced(call.lease) => {
                return Ok(CallEvent::Interrupted(ResumeCause::Displaced));
            }
            event = call.stream.next() => event,
        };
        match event {
            Ok(StreamEvent::Progress(progress)) => {
                self.weights_fingerprint = Some(call.weights_fingerprint);
                call.has_generated |= matches!(progress, Progress::Generated(_));
                Ok(CallEvent::Progress(progress))
            }
            Ok(StreamEvent::HandedBack(reason)) => Ok(CallEvent::HandedBack(reason)),
            Err(failure) => {
                self.attempts.count_loss(failure, call.has_generated)?;
                Ok(CallEvent::Interrupted(ResumeCause::WorkerLost))
            }
        }
    }

    fn advance(&mut self, progress: &Progress) {
        self.attempts.advanced();
        match progress {
            Progress::Scored(_) => self.num_unscored = self.num_unscored.saturating_sub(1),
            Progress::Generated(token) => {
                self.output_ids.push(token.id);
                self.attempts.generated();
            }
        }
    }

    /// What the sequence needs of its next worker, which must keep the promise of `max_tokens`.
    fn demand(&self) -> Demand {
        let prompt = self
            .context
            .prompt
            .demand()
            .with_unscored(self.num_unscored);
        let final_length = prompt.tokens + self.max_tokens.unwrap_or_default();
        Demand {
            tokens: prompt.tokens + self.generated(),
            context: prompt.context.max(final_length),
            weights_fingerprint: self.weights_fingerprint,
            suspect: self.attempts.is_suspect(),
            ..prompt
        }
    }

    /// Waits for one placement after another, until a worker accepts the sequence.
    async fn find_worker(&mut self) -> Result<(), Failure> {
        loop {
            let queue_span = self.context.record.queue_span();
            let placement = self.attempts.ticket.placed().await?;
            drop(queue_span);
            if let Some(link) = self.context.fleet.link(placement.worker) {
                match self.call_worker(link, placement).await {
                    Ok(Ok(call)) => {
                        self.call = Some(call);
                        return Ok(());
                    }
                    Ok(Err(declined)) => {
                        self.attempts.requeue_declined(declined, self.demand());
                        continue;
                    }
                    Err(failure) => self.attempts.count_loss(failure, false)?,
                }
            }
            self.attempts.ticket.requeue(self.demand());
        }
    }

    async fn call_worker(
        &mut self,
        link: Link,
        placement: Placement,
    ) -> Result<Result<WorkerCall, proto::Declined>, Failure> {
        let context = self.context;
        let prompt = Tokens(context.prompt.ids.len());
        let max_tokens_here = context
            .request
            .settings
            .max_tokens(prompt, link.capacity.max_context);
        let max_tokens = self.max_tokens.unwrap_or(max_tokens_here);
        let weights_fingerprint = link.capacity.weights_fingerprint;

        let request = self.worker_request(placement, max_tokens);
        let _upload_turn = if request.images.is_empty() {
            None
        } else {
            Some(context.request.image_upload.lock().await)
        };
        let stream = match link.generate(request, context.record.headers()).await? {
            StartOutcome::Accepted(stream) => stream,
            StartOutcome::Declined(declined) => return Ok(Err(declined)),
        };
        self.max_tokens = Some(max_tokens);
        Ok(Ok(WorkerCall {
            stream,
            lease: placement.lease,
            weights_fingerprint,
            has_generated: false,
        }))
    }

    fn worker_request(&self, placement: Placement, max_tokens: Tokens) -> proto::GenerateRequest {
        let context = self.context;
        let settings = &context.request.settings;
        // A worker always samples a token, even if only the prompt's scores are wanted.
        let tokens_left = max_tokens.saturating_sub(self.generated()).max(Tokens(1));
        let sampling = Sampling {
            seed: context.sampling.seed.wrapping_add(self.choice as u64),
            ..context.sampling
        };
        let grammar = context.request.format.grammar.as_ref();
        proto::GenerateRequest {
            token_ids: [&context.prompt.ids[..], &self.output_ids].concat(),
            generated: self.output_ids.len() as u32,
            max_tokens: tokens_left.0 as u32,
            min_tokens: settings.min_tokens().0 as u32,
            sampling: Some(sampling),
            logit_bias: settings.logit_bias().clone(),
            stop_token_ids: settings.stop_tokens().to_vec(),
            logprobs: settings.logprobs(),
            unscored: self.num_unscored as u32,
            grammar: grammar.map(|grammar| grammar.lark.clone()),
            grammar_compile_bytes: grammar
                .and_then(|grammar| grammar.compile_bytes.get())
                .map_or(0, |bytes| bytes.0),
            cache_scope: settings.cache_scope(&context.record.caller.tenant.cache_scope),
            adapter: context.request.model.adapter,
            images: context.prompt.images.to_wire(),
            ..self.attempts.worker_request(placement, context.deadline)
        }
    }
}
