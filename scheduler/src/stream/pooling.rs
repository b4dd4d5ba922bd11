//! Runs the inputs of a request to embed or to rerank on the workers.
//!
//! Each input is a sequence of its own, so that workers can pack the inputs of many requests into a
//! step. But only one of a request's inputs is in the queue at a time, and the next follows once it
//! has been placed. A large request therefore takes one place there, and takes turns with others.

use std::sync::Arc;

use futures::{StreamExt, stream::FuturesUnordered};
use plimsoll_proto::{Failure, worker::v1 as proto};
use plimsoll_units::Tokens;
use tokio::time::Instant;

use super::{StreamLimits, attempts::Attempts, relay::sleep_until};
use crate::{
    admission::{Arrival, ArrivalKind, Demand, Placement},
    fleet::{Fleet, StartOutcome, StreamEvent},
    gate::{Gate, Ticket},
    metrics::{RequestRecord, ResumeCause},
    request::{MAX_RUNNING_INPUTS, PooledInput},
};

/// What all the inputs of one request share.
pub struct PoolingRun<'a> {
    pub fleet: &'a Fleet,
    pub gate: &'a Arc<Gate>,
    pub limits: &'a StreamLimits,
    pub record: &'a RequestRecord,
    /// Each input's arrival is this, with its own demand.
    pub arrival: Arrival,
    pub cache_scope: String,
    pub adapter: Option<u32>,
    pub deadline: Option<Instant>,
}

/// How one call to a worker ended, if it did not fail.
enum CallOutcome {
    Pooled(proto::Pooled),
    Declined(proto::Declined),
    HandedBack(proto::DeclineReason),
    Displaced,
}

impl PoolingRun<'_> {
    /// Returns a vector for each input. Dropping the future cancels them all.
    pub async fn run(&self, inputs: &[PooledInput]) -> Result<Vec<Vec<f32>>, Failure> {
        tokio::select! {
            vectors = self.run_all(inputs) => vectors,
            () = sleep_until(self.deadline) => Err(Failure::DeadlineExceeded),
            () = self.limits.drain_expired.cancelled() => Err(Failure::Draining),
        }
    }

    async fn run_all(&self, inputs: &[PooledInput]) -> Result<Vec<Vec<f32>>, Failure> {
        let mut vectors = vec![Vec::new(); inputs.len()];
        let mut cached = Tokens(0);
        let mut keep = |(index, pooled): (usize, proto::Pooled)| {
            cached = cached + Tokens(pooled.cached_tokens as usize);
            vectors[index] = pooled.vector;
        };

        let mut running = FuturesUnordered::new();
        for (index, input) in inputs.iter().enumerate() {
            if running.len() == MAX_RUNNING_INPUTS
                && let Some(result) = running.next().await
            {
                keep(result?);
            }
            let entered = Instant::now();
            let mut ticket = self.enter(index, input)?;
            let queue_span = (index == 0).then(|| self.record.queue_span());
            let placement = loop {
                tokio::select! {
                    biased;
                    Some(result) = running.next() => keep(result?),
                    placement = ticket.placed() => break placement?,
                }
            };
            drop(queue_span);
            if index == 0 {
                let tokens = inputs.iter().map(PooledInput::length).sum();
                self.record.started(tokens, entered.elapsed());
            }
            running.push(async move {
                let pooled = self.run_one(input, ticket, placement).await?;
                Ok::<_, Failure>((index, pooled))
            });
        }
        while let Some(result) = running.next().await {
            keep(result?);
        }
        self.record.count_cached(cached);
        Ok(vectors)
    }

    fn enter(&self, index: usize, input: &PooledInput) -> Result<Ticket, Failure> {
        let kind = match index {
            0 => ArrivalKind::First,
            _ => ArrivalKind::NextInput,
        };
        self.gate.enter(Arrival {
            kind,
            demand: input.demand(),
            ..self.arrival.clone()
        })
    }

    /// Tries one worker after another, from that of the input's first placement.
    async fn run_one(
        &self,
        input: &PooledInput,
        ticket: Ticket,
        mut placement: Placement,
    ) -> Result<proto::Pooled, Failure> {
        let mut attempts = Attempts::new(ticket, self.limits, self.record);
        let demand = |attempts: &Attempts| Demand {
            suspect: attempts.is_suspect(),
            ..input.demand()
        };
        loop {
            let resume_cause = match self.call_worker(input, &mut attempts, placement).await {
                Ok(CallOutcome::Pooled(pooled)) => return Ok(pooled),
                Ok(CallOutcome::Declined(declined)) => {
                    attempts.requeue_declined(declined, demand(&attempts));
                    None
                }
                Ok(CallOutcome::HandedBack(reason)) => {
                    attempts.handed_back(reason, input.demand()).await?;
                    Some(ResumeCause::HandedBack)
                }
                Ok(CallOutcome::Displaced) => Some(ResumeCause::Displaced),
                Err(failure) => {
                    attempts.count_loss(failure, false)?;
                    Some(ResumeCause::WorkerLost)
                }
            };
            if let Some(cause) = resume_cause {
                self.record.resumed(cause);
                attempts.ticket.requeue(demand(&attempts));
            }
            let requeued = Instant::now();
            placement = attempts.ticket.placed().await?;
            attempts.waited(requeued.elapsed());
        }
    }

    async fn call_worker(
        &self,
        input: &PooledInput,
        attempts: &mut Attempts<'_>,
        placement: Placement,
    ) -> Result<CallOutcome, Failure> {
        let Some(link) = self.fleet.link(placement.worker) else {
            return Ok(CallOutcome::Declined(proto::Declined::default()));
        };
        let request = proto::GenerateRequest {
            token_ids: input.ids.clone(),
            cache_scope: self.cache_scope.clone(),
            adapter: self.adapter,
            pool: Some(proto::Pool {
                second_text: input.second_text.map(|position| position as u32),
            }),
            ..attempts.worker_request(placement, self.deadline)
        };
        let mut stream = match link.generate(request, self.record.headers()).await? {
            StartOutcome::Accepted(stream) => stream,
            StartOutcome::Declined(declined) => return Ok(CallOutcome::Declined(declined)),
        };
        tokio::select! {
            biased;
            event = stream.pooled() => Ok(match event? {
                StreamEvent::Progress(pooled) => CallOutcome::Pooled(pooled),
                StreamEvent::HandedBack(reason) => CallOutcome::HandedBack(reason),
            }),
            () = attempts.ticket.displaced(placement.lease) => Ok(CallOutcome::Displaced),
        }
    }
}
