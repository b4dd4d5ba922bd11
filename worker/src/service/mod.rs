//! The worker's gRPC service: the only part of the worker that sees wire types.

mod blocking;
mod description;
mod events;
mod grammar_compiler;
mod identity;
mod image_cache;
mod jobs;
mod reports;
mod shutdown;
mod spans;
mod tiling;

use std::{
    collections::BTreeMap,
    pin::pin,
    sync::{Arc, mpsc::SyncSender},
    time::{Duration, Instant},
};

use anyhow::Result;
use futures::{StreamExt, stream, stream::BoxStream};
use plimsoll_net::{Port, Secret, bearer};
use plimsoll_proto::{
    Failure,
    worker::v1::{
        self as proto,
        worker_server::{SERVICE_NAME, Worker, WorkerServer},
    },
};
use plimsoll_units::Bytes;
use tokio::{sync::watch, time};
use tonic::{Request, Response, Status, service::interceptor::InterceptedService};
use tonic_health::ServingStatus;

use self::{
    events::SequenceEvents,
    reports::Served,
    shutdown::{Shutdown, watchdog},
    spans::Spans,
};
pub use self::{identity::Identity, image_cache::ImageCache};
use crate::engine::{
    Client, DeclineReason, Lease,
    models::{Arrival, WorkerReport},
};

/// A report goes out this often even in the middle of a long step, so that silence means a lost
/// worker.
const REPORT_INTERVAL: Duration = Duration::from_millis(250);
/// This holds the longest context that a model may declare. Images come on top.
const MAX_REQUEST_BYTES: usize = 128 << 20;
/// Keepalive finds a scheduler whose machine has gone, so that its sequences are freed.
const KEEPALIVE: Duration = Duration::from_secs(20);
/// A scheduler passes on every client's cancellation over one connection. By default a burst of
/// 20 would be taken for an attack, and end all its other streams.
const MAX_PENDING_CANCELLATIONS: usize = 100_000;

type Messages<T> = BoxStream<'static, Result<T, Status>>;
type Reply<T> = Result<Response<Messages<T>>, Status>;

pub struct Service {
    served: Arc<Served>,
    inbox: SyncSender<Arrival>,
    reports: watch::Receiver<Option<WorkerReport>>,
    shutdown: Shutdown,
}

pub struct Timeouts {
    pub step: Duration,
    pub drain: Duration,
}

impl Service {
    /// `failed` says why each model that has no identity cannot be served. `limit` is the device's.
    pub fn new(
        models: Vec<Identity>,
        failed: BTreeMap<String, String>,
        limit: Bytes,
        inbox: SyncSender<Arrival>,
        reports: watch::Receiver<Option<WorkerReport>>,
    ) -> Self {
        Self {
            served: Arc::new(Served::new(models, failed, limit)),
            inbox,
            reports,
            shutdown: Shutdown::default(),
        }
    }

    fn model(&self, index: u32) -> Result<&Identity, Failure> {
        let model = self.served.models.get(index as usize);
        model.ok_or_else(|| Failure::invalid("model", "must be one of the worker's"))
    }

    /// Serves until `stop`, and then drains. It fails if the step thread is stuck.
    pub async fn serve(
        self,
        port: Port,
        secret: Option<Secret>,
        timeouts: Timeouts,
        stop: impl Future,
    ) -> Result<()> {
        let (health, health_service) = tonic_health::server::health_reporter();
        health
            .set_service_status(SERVICE_NAME, ServingStatus::Serving)
            .await;

        let shutdown = self.shutdown.clone();
        let images = self
            .served
            .models
            .iter()
            .map(|model| model.plan().images)
            .max();
        let max_bytes = MAX_REQUEST_BYTES.saturating_add(images.unwrap_or_default().0 as usize);
        let worker = WorkerServer::new(self).max_decoding_message_size(max_bytes);
        let guarded =
            InterceptedService::new(worker, move |call| authenticate(call, secret.as_ref()));
        let server = plimsoll_net::grpc_server()
            .http2_keepalive_interval(Some(KEEPALIVE))
            .http2_max_pending_accept_reset_streams(Some(MAX_PENDING_CANCELLATIONS))
            .add_service(health_service)
            .add_service(guarded)
            .serve_with_incoming_shutdown(port.incoming(), shutdown.closing.cancelled());

        let drain = async {
            stop.await;
            for service in ["", SERVICE_NAME] {
                health
                    .set_service_status(service, ServingStatus::NotServing)
                    .await;
            }
            let time_to_close = shutdown.drain(timeouts.drain).await;
            // A health watch or a silent connection would keep the server open for ever.
            time::sleep(time_to_close).await;
        };
        tokio::select! {
            served = pin!(server) => Ok(served?),
            stuck = watchdog(timeouts.step) => stuck,
            () = drain => Ok(()),
        }
    }
}

fn authenticate(call: Request<()>, secret: Option<&Secret>) -> Result<Request<()>, Status> {
    let header = call.metadata().get("authorization");
    let given = header.and_then(|header| bearer(header.as_bytes()));
    if secret.is_some() && given.as_ref() != secret {
        return Err(Status::unauthenticated(
            "the worker has another --worker-secret",
        ));
    }
    Ok(call)
}

#[tonic::async_trait]
impl Worker for Service {
    type DescribeStream = Messages<proto::DescribeResponse>;
    type WatchStream = Messages<proto::WatchResponse>;
    type GenerateStream = Messages<proto::GenerateResponse>;

    async fn describe(
        &self,
        call: Request<proto::DescribeRequest>,
    ) -> Reply<proto::DescribeResponse> {
        let request = call.get_ref();
        let mut of_worker = proto::Description::default();
        if request.model == 0 {
            of_worker.further_models = self.served.models.len() as u32 - 1;
            of_worker.failed_models = self.served.failed.clone().into_iter().collect();
        }
        let description = &self.model(request.model)?.description;
        let pieces = description.pieces(request.protocol_version, &of_worker)?;
        Ok(Response::new(stream::iter(pieces).map(Ok).boxed()))
    }

    async fn watch(&self, _: Request<proto::WatchRequest>) -> Reply<proto::WatchResponse> {
        let watcher = Watcher {
            reports: self.reports.clone(),
            served: Arc::clone(&self.served),
            shutdown: self.shutdown.clone(),
        };
        let reports = stream::unfold(watcher, async |mut watcher| {
            let report = watcher.next_report().await;
            Some((Ok(report), watcher))
        });
        let closing = self.shutdown.closing.clone().cancelled_owned();
        Ok(Response::new(reports.take_until(closing).boxed()))
    }

    async fn generate(
        &self,
        call: Request<proto::GenerateRequest>,
    ) -> Reply<proto::GenerateResponse> {
        let declined = |reason| Ok(Response::new(events::declined(reason).boxed()));
        let in_progress = self.shutdown.sequences.token();
        let identity = self.model(call.get_ref().model)?;
        let model = call.get_ref().model as usize;
        let spans = Spans::start(&call, &identity.status);
        let request = call.into_inner();
        let lease = Lease(request.lease);
        let deadline = deadline_of(&request);

        let reading = jobs::read(request, identity);
        let Some(outcome) = self.shutdown.draining.run_until_cancelled(reading).await else {
            return declined(DeclineReason::Draining);
        };
        let Some(job) = outcome? else {
            return declined(DeclineReason::NoHostMemory);
        };
        let (client, events) = Client::new(&job, lease, deadline);
        if self.inbox.try_send(Arrival { model, job, client }).is_err() {
            return declined(DeclineReason::NoSequenceSlot);
        }
        let sequence = SequenceEvents {
            model: identity.status.model.clone(),
            events,
            spans,
            closing: self.shutdown.closing.clone(),
            _in_progress: in_progress,
        };
        Ok(Response::new(sequence.into_stream().boxed()))
    }
}

fn deadline_of(request: &proto::GenerateRequest) -> Option<Instant> {
    let timeout = Duration::try_from(request.timeout?).unwrap_or_default();
    Instant::now().checked_add(timeout)
}

/// One scheduler's view of the engine's reports.
struct Watcher {
    reports: watch::Receiver<Option<WorkerReport>>,
    served: Arc<Served>,
    shutdown: Shutdown,
}

impl Watcher {
    /// Waits for news, or else repeats the latest report. There is none before the engine starts.
    async fn next_report(&mut self) -> proto::WatchResponse {
        loop {
            let changed = time::timeout(REPORT_INTERVAL, self.reports.changed()).await;
            if let Ok(Err(_engine_has_stopped)) = changed {
                time::sleep(REPORT_INTERVAL).await;
            }
            let draining = self.shutdown.draining.is_cancelled();
            if let Some(report) = &*self.reports.borrow_and_update() {
                return self.served.report(report, draining);
            }
        }
    }
}
