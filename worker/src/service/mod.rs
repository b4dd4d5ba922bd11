//! The worker's gRPC service: the only part of the worker that sees wire types.

mod gallery;
mod guides;
mod jobs;
mod wire;

use std::{
    sync::{Arc, mpsc::SyncSender},
    time::{Duration, Instant},
};

use futures::{StreamExt, stream, stream::BoxStream};
use plimsoll_proto::worker::v1::{
    self as proto,
    worker_server::{Worker, WorkerServer},
};
use tokio::{net::TcpListener, sync::watch};
use tokio_stream::wrappers::{ReceiverStream, WatchStream};
use tonic::{
    Request, Response, Status,
    transport::{Server, server::TcpIncoming},
};

pub use self::{gallery::Gallery, wire::Identity};
use crate::engine::{Client, Event, Lease, Report, job::Job};

const DESCRIPTION_PIECE_BYTES: usize = 1 << 20;
/// Holds the longest context that a model may declare. Images come on top.
const MAX_REQUEST_BYTES: usize = 128 << 20;
/// Finds a scheduler whose machine has gone, so that its sequences are freed.
const KEEPALIVE: Duration = Duration::from_secs(20);
/// A scheduler passes on every client's cancellation over one connection. By default a burst of
/// 20 would be taken for an attack, and end all its other streams.
const MAX_PENDING_CANCELLATIONS: usize = 100_000;

type Stream<T> = Result<Response<BoxStream<'static, Result<T, Status>>>, Status>;

pub struct Service {
    pub identity: Arc<Identity>,
    pub inbox: SyncSender<(Job, Client)>,
    pub reports: watch::Receiver<Option<Report>>,
}

impl Service {
    pub async fn serve(self, listener: TcpListener) -> Result<(), tonic::transport::Error> {
        let (health, health_service) = tonic_health::server::health_reporter();
        health.set_serving::<WorkerServer<Self>>().await;
        let limit = MAX_REQUEST_BYTES.saturating_add(self.identity.plan.images.0 as usize);
        Server::builder()
            .http2_keepalive_interval(Some(KEEPALIVE))
            .http2_max_pending_accept_reset_streams(Some(MAX_PENDING_CANCELLATIONS))
            .add_service(health_service)
            .add_service(WorkerServer::new(self).max_decoding_message_size(limit))
            .serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true)))
            .await
    }
}

#[tonic::async_trait]
impl Worker for Service {
    type DescribeStream = BoxStream<'static, Result<proto::DescribeResponse, Status>>;
    type WatchStream = BoxStream<'static, Result<proto::WatchResponse, Status>>;
    type GenerateStream = BoxStream<'static, Result<proto::GenerateResponse, Status>>;

    async fn describe(&self, _: Request<proto::DescribeRequest>) -> Stream<proto::DescribeResponse> {
        let pieces = self.identity.description.chunks(DESCRIPTION_PIECE_BYTES);
        let pieces: Vec<_> =
            pieces.map(|piece| Ok(proto::DescribeResponse { piece: piece.to_vec() })).collect();
        Ok(Response::new(stream::iter(pieces).boxed()))
    }

    async fn watch(&self, _: Request<proto::WatchRequest>) -> Stream<proto::WatchResponse> {
        let identity = Arc::clone(&self.identity);
        let reports = WatchStream::new(self.reports.clone()).flat_map(stream::iter);
        Ok(Response::new(reports.map(move |report| Ok(identity.report(&report))).boxed()))
    }

    async fn generate(&self, request: Request<proto::GenerateRequest>) -> Stream<proto::GenerateResponse> {
        let request = request.into_inner();
        let timeout = request.timeout.map(|timeout| timeout.try_into().unwrap_or_default());
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let lease = Lease(request.lease);
        let offer = |job| {
            let (client, events) = Client::new(&job, lease, deadline);
            self.inbox.try_send((job, client)).ok().map(|()| ReceiverStream::new(events).boxed())
        };
        let events = jobs::read(request, &self.identity).await?.and_then(offer);
        let events = events.unwrap_or_else(|| stream::iter([Event::Declined]).boxed());
        Ok(Response::new(events.map(wire::event).boxed()))
    }
}
