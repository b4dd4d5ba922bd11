//! Calling a ready worker.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use axum::http::HeaderMap;
use plimsoll_proto::{
    Failure,
    worker::v1::{self as proto, generate_response::Event},
};
use tokio::time::Instant;
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};
use tonic::{Extensions, Request, Status, Streaming, metadata::MetadataMap};

use super::dialer::{Client, is_connection_refused, root_cause};
use crate::admission::Capacity;

/// A dead worker's last reports can draw more calls to it. A call that begins within this time of
/// a loss, and fails, has found the worker dead and has not killed it.
const SAME_LOSS_WINDOW: Duration = Duration::from_secs(1);

/// The way to one model of a worker.
#[derive(Clone)]
pub struct Link {
    pub capacity: Capacity,
    /// The model's index among those of its worker.
    model: u32,
    client: Client,
    lost: CancellationToken,
    last_loss: LastLoss,
    streams: TaskTracker,
}

/// When a call on a link last failed in a way that may mean the worker's death.
#[derive(Clone, Default)]
struct LastLoss(Arc<Mutex<Option<Instant>>>);

impl LastLoss {
    fn is_recent(&self) -> bool {
        let last = *self.lock();
        last.is_some_and(|when| when.elapsed() < SAME_LOSS_WINDOW)
    }

    fn note(&self, failure: &Failure) {
        if let Failure::WorkerLost(_) = failure {
            *self.lock() = Some(Instant::now());
        }
    }

    fn lock(&self) -> MutexGuard<'_, Option<Instant>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Link {
    pub(super) fn new(capacity: Capacity, client: Client) -> Self {
        Self {
            capacity,
            model: 0,
            client,
            lost: CancellationToken::new(),
            last_loss: LastLoss::default(),
            streams: TaskTracker::new(),
        }
    }

    /// The link to another model of the same worker. The two are lost together.
    pub(super) fn to_model(&self, model: u32, capacity: Capacity) -> Self {
        Self {
            capacity,
            model,
            ..self.clone()
        }
    }

    /// Whether this scheduler has no stream on the worker.
    pub(super) fn is_idle(&self) -> bool {
        self.streams.is_empty()
    }

    /// Fails every call on this link, now and from now on.
    pub(super) fn disconnect(&self) {
        self.lost.cancel();
    }

    /// Asks the worker to run a sequence.
    pub async fn generate(
        mut self,
        request: proto::GenerateRequest,
        headers: HeaderMap,
    ) -> Result<StartOutcome, Failure> {
        let was_lost = self.lost.is_cancelled() || self.last_loss.is_recent();
        match self.start(request, headers).await {
            Err(Failure::WorkerLost(_)) if was_lost => {
                Ok(StartOutcome::Declined(proto::Declined::default()))
            }
            Err(failure) => {
                self.last_loss.note(&failure);
                Err(failure)
            }
            Ok(outcome) => Ok(outcome),
        }
    }

    async fn start(
        &mut self,
        request: proto::GenerateRequest,
        headers: HeaderMap,
    ) -> Result<StartOutcome, Failure> {
        let call = Request::from_parts(
            MetadataMap::from_headers(headers),
            Extensions::new(),
            proto::GenerateRequest {
                model: self.model,
                ..request
            },
        );
        // Each stream has a child token, so that streams do not contend for the lock of one.
        let lost = self.lost.child_token();
        let _counted = self.streams.token();
        let open = async {
            match self.client.generate(call).await {
                Err(status) if is_connection_refused(&status) => Ok(None),
                answer => answer.map(|response| Some(response.into_inner())),
            }
        };
        let Some(events) = unless_lost(&lost, open).await? else {
            // The worker has died since its last report. It never saw this sequence, so the
            // sequence is not to blame.
            return Ok(StartOutcome::Declined(proto::Declined::default()));
        };
        let mut stream = TokenStream {
            events,
            lost,
            last_loss: self.last_loss.clone(),
            _counted,
        };
        match stream.next_event().await? {
            Event::Accepted(_) => Ok(StartOutcome::Accepted(Box::new(stream))),
            Event::Declined(declined) => Ok(StartOutcome::Declined(declined)),
            Event::Token(_) | Event::Scored(_) | Event::Pooled(_) => Err(Failure::Internal(
                "the worker sent a result before accepting".to_owned(),
            )),
        }
    }
}

/// A worker's answer to a new sequence.
pub enum StartOutcome {
    Accepted(Box<TokenStream>),
    /// The worker is gone or draining, or has less room than admission took it to have.
    Declined(proto::Declined),
}

/// What a worker says of a sequence that it has accepted.
pub enum StreamEvent<T> {
    Progress(T),
    /// The worker is draining or short of memory, so the sequence must resume elsewhere or later.
    HandedBack(proto::DeclineReason),
}

pub enum Progress {
    /// A token of the prompt, with its log-probabilities.
    Scored(proto::Token),
    Generated(proto::Token),
}

/// A sequence on a worker. Dropping it cancels the sequence.
pub struct TokenStream {
    events: Streaming<proto::GenerateResponse>,
    lost: CancellationToken,
    last_loss: LastLoss,
    _counted: TaskTrackerToken,
}

impl TokenStream {
    pub async fn next(&mut self) -> Result<StreamEvent<Progress>, Failure> {
        self.next_of(|event| match event {
            Event::Scored(token) => Some(Progress::Scored(token)),
            Event::Token(token) => Some(Progress::Generated(token)),
            _ => None,
        })
        .await
    }

    /// The result of a sequence that is pooled.
    pub async fn pooled(&mut self) -> Result<StreamEvent<proto::Pooled>, Failure> {
        self.next_of(|event| match event {
            Event::Pooled(pooled) => Some(pooled),
            _ => None,
        })
        .await
    }

    /// `expected` reads the kinds of event that may come, other than a hand-back.
    async fn next_of<T>(
        &mut self,
        expected: impl FnOnce(Event) -> Option<T>,
    ) -> Result<StreamEvent<T>, Failure> {
        match self.next_event().await {
            Ok(Event::Declined(declined)) => Ok(StreamEvent::HandedBack(declined.reason())),
            Ok(event) => expected(event).map(StreamEvent::Progress).ok_or_else(|| {
                Failure::Internal("the worker sent what was not asked for".to_owned())
            }),
            Err(failure) => {
                self.last_loss.note(&failure);
                Err(failure)
            }
        }
    }

    async fn next_event(&mut self) -> Result<Event, Failure> {
        loop {
            let Some(message) = unless_lost(&self.lost, self.events.message()).await? else {
                return Err(Failure::WorkerLost("it ended the stream early".to_owned()));
            };
            // An event from a newer protocol arrives empty.
            if let Some(event) = message.event {
                return Ok(event);
            }
        }
    }
}

/// Awaits a call to a worker. Any failure that the worker did not send itself means that it is
/// lost.
async fn unless_lost<T>(
    lost: &CancellationToken,
    call: impl Future<Output = Result<T, Status>>,
) -> Result<T, Failure> {
    let Some(answer) = lost.run_until_cancelled(call).await else {
        return Err(Failure::WorkerLost("it stopped answering".to_owned()));
    };
    answer.map_err(|status| {
        Failure::from_worker(&status).unwrap_or_else(|| Failure::WorkerLost(root_cause(&status)))
    })
}

#[cfg(test)]
mod tests {
    use plimsoll_net::Authorize;
    use plimsoll_proto::worker::v1::worker_client::WorkerClient;
    use plimsoll_units::{Bytes, CacheCost, PageSize, Tokens};
    use tokio::net::TcpSocket;
    use tonic::transport::Endpoint;

    use super::*;

    #[tokio::test]
    async fn a_call_that_never_reaches_its_worker_is_declined_and_so_costs_no_replay() {
        let not_listening = TcpSocket::new_v4().unwrap();
        not_listening.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let url = format!("http://{}", not_listening.local_addr().unwrap());
        let channel = Endpoint::from_shared(url).unwrap().connect_lazy();
        let client = WorkerClient::with_interceptor(channel, Authorize::new(None));
        let capacity = Capacity {
            cache_cost: CacheCost::full_attention(PageSize::DEFAULT),
            page_bytes: Bytes(1),
            max_context: Tokens(16),
            image_bytes: Bytes(0),
            tile_workspace: Bytes(0),
            weights_fingerprint: 0,
        };
        let call = Link::new(capacity, client).generate(Default::default(), HeaderMap::new());
        assert!(matches!(call.await, Ok(StartOutcome::Declined(_))));
    }
}
