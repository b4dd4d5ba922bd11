//! The events of one sequence, on their way from the engine to its scheduler.

use futures::{Stream, StreamExt, stream};
use plimsoll_proto::{
    Failure,
    v1::FinishReason,
    worker::v1::{self as proto, generate_response::Event as WireEvent},
};
use plimsoll_units::Tokens;
use tokio::sync::mpsc::Receiver;
use tokio_util::{sync::CancellationToken, task::task_tracker::TaskTrackerToken};
use tonic::Status;

use super::spans::Spans;
use crate::engine::{
    DeclineReason, Event,
    job::{Finish, Progress},
    sampling::{Logprobs, SampledToken},
};

type Response = Result<proto::GenerateResponse, Status>;

/// A sequence that the engine has been offered. Dropping it cancels the sequence.
pub(super) struct SequenceEvents {
    pub model: String,
    pub events: Receiver<Event>,
    pub spans: Spans,
    /// Once this is cancelled, the sequence goes back to its scheduler.
    pub closing: CancellationToken,
    /// A drain waits for this to be dropped.
    pub _in_progress: TaskTrackerToken,
}

impl SequenceEvents {
    pub fn into_stream(self) -> impl Stream<Item = Response> {
        let model = self.model.clone();
        let events = stream::unfold(Some(self), async |state| {
            let mut sequence = state?;
            let next = sequence.closing.run_until_cancelled(sequence.events.recv());
            match next.await {
                Some(Some(event)) => {
                    sequence.spans.record(&event);
                    Some((event, Some(sequence)))
                }
                // The engine has dropped the sequence, after its last event.
                Some(None) => None,
                None => Some((Event::Declined(DeclineReason::Draining), None)),
            }
        });
        events.map(move |event| to_wire(event, &model))
    }
}

pub(super) fn declined(reason: DeclineReason) -> impl Stream<Item = Response> {
    let event = Some(WireEvent::Declined(decline(reason)));
    stream::iter([Ok(proto::GenerateResponse { event })])
}

fn to_wire(event: Event, model: &str) -> Response {
    let event = match event {
        Event::Accepted => WireEvent::Accepted(proto::Accepted {}),
        Event::Declined(reason) => WireEvent::Declined(decline(reason)),
        Event::Progress(progress, cached) => match progress {
            Progress::Scored(sampled) => WireEvent::Scored(token(sampled, None, cached)),
            Progress::Generated(sampled, finish) => {
                WireEvent::Token(token(sampled, finish, cached))
            }
            Progress::Pooled(vector) => WireEvent::Pooled(proto::Pooled {
                vector,
                cached_tokens: cached.0 as u32,
            }),
            Progress::NonFiniteLogits => return Err(Failure::NonFiniteLogits.into()),
            Progress::GrammarTooCostly => return Err(Failure::ConstraintTooComplex.into()),
        },
        Event::CannotLoad(problem) => {
            let model = model.to_owned();
            return Err(Failure::ModelUnavailable { model, problem }.into());
        }
        Event::DeadlineExceeded => return Err(Failure::DeadlineExceeded.into()),
    };
    Ok(proto::GenerateResponse { event: Some(event) })
}

fn decline(reason: DeclineReason) -> proto::Declined {
    let (reason, needed_pages) = match reason {
        DeclineReason::NoPages { needed } => (proto::DeclineReason::NoPages, needed.0 as u32),
        DeclineReason::NoSequenceSlot => (proto::DeclineReason::NoSequenceSlot, 0),
        DeclineReason::NoHostMemory => (proto::DeclineReason::NoHostMemory, 0),
        DeclineReason::OutOfMemory => (proto::DeclineReason::OutOfMemory, 0),
        DeclineReason::Draining => (proto::DeclineReason::Draining, 0),
    };
    proto::Declined {
        reason: reason.into(),
        needed_pages,
    }
}

fn token(sampled: SampledToken, finish: Option<Finish>, cached: Tokens) -> proto::Token {
    let finish = match finish {
        None => FinishReason::Unspecified,
        Some(Finish::StopToken) => FinishReason::StopToken,
        Some(Finish::Complete) => FinishReason::Complete,
        Some(Finish::Length) => FinishReason::Length,
    };
    let scores = sampled.logprobs.map(|Logprobs { logprob, top }| {
        let (top_ids, top_logprobs) = top.into_iter().unzip();
        proto::Scores {
            logprob,
            top_ids,
            top_logprobs,
        }
    });
    proto::Token {
        id: sampled.token,
        finish: finish.into(),
        cached_tokens: cached.0 as u32,
        scores,
    }
}
