//! Keeps a worker in the fleet for as long as its reports come.

use std::{
    convert::Infallible, iter, net::SocketAddr, sync::atomic::Ordering::Relaxed, time::Duration,
};

use anyhow::{Context, anyhow};
use plimsoll_plan::models::MAX_MODELS;
use plimsoll_proto::{WORKER_PROTOCOL_VERSION, v1::WorkerStatus, worker::v1 as proto};
use plimsoll_units::{Bytes, Pages, Tokens};
use prost::Message;
use tokio::time;
use tonic::{Code, Status, Streaming};

use super::{
    Address, Dialer, Link,
    description::WorkerDescription,
    dialer::{Client, root_cause},
    membership::{Described, Membership},
    registry::WorkerEntry,
};
use crate::{
    admission::{LeaseId, Report},
    request::footprint,
};

/// Bounds the wait for a server that accepts connections but never answers.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// Reports have a connection of their own, so a drained worker's last tokens may come after its
/// last report. They get this long to arrive.
const LAST_TOKENS_GRACE: Duration = Duration::from_millis(250);

type Reports = Streaming<proto::WatchResponse>;

/// Why a worker is no longer followed.
#[derive(Debug, thiserror::Error)]
pub enum Disconnect {
    #[error("{0}")]
    Lost(String),
    /// Trying again would give the same result.
    #[error("{0:#}")]
    Unusable(anyhow::Error),
}

impl From<Status> for Disconnect {
    fn from(status: Status) -> Self {
        match status.code() {
            Code::Unimplemented => {
                Self::Unusable(anyhow!("what answers there is not a Plimsoll worker"))
            }
            Code::Unauthenticated => Self::Unusable(anyhow!("{}", status.message())),
            _ => Self::Lost(format!("the connection failed: {}", root_cause(&status))),
        }
    }
}

/// Connects to a worker, adds it to the fleet, and passes its reports on until it is gone.
pub(super) async fn follow(
    entry: &WorkerEntry,
    dialer: &Dialer,
    address: &Address,
    socket_addr: SocketAddr,
) -> Result<Infallible, Disconnect> {
    let fleet = &*entry.fleet;
    let handshake = time::timeout(
        HANDSHAKE_TIMEOUT,
        handshake(dialer, address, socket_addr, fleet.worker_timeout),
    );
    let Ok(handshake) = handshake.await else {
        return Err(Disconnect::Lost("it does not answer".to_owned()));
    };
    let (described, client, reports) = handshake?;
    let membership = Membership::join(entry, described, client).await?;
    forward_reports(entry, &membership, reports).await
}

async fn handshake(
    dialer: &Dialer,
    address: &Address,
    socket_addr: SocketAddr,
    worker_timeout: Duration,
) -> Result<(Described, Client, Reports), Disconnect> {
    let connect = async || {
        let client = dialer.connect(address, socket_addr, worker_timeout).await;
        client.map_err(|error| Disconnect::Lost(format!("cannot connect: {}", error.root_cause())))
    };
    let mut client = connect().await?;
    // Reports get a connection of their own, so that they never wait behind tokens.
    let mut report_client = connect().await?;
    let reports = report_client.watch(proto::WatchRequest {}).await?;
    let described = describe_all(&mut client).await?;
    Ok((described, client, reports.into_inner()))
}

async fn describe_all(client: &mut Client) -> Result<Described, Disconnect> {
    let read = |wire| WorkerDescription::from_wire(wire).map_err(Disconnect::Unusable);
    let first = describe(client, 0).await?;
    let further_models = first.further_models.min(MAX_MODELS as u32);
    let failed = first.failed_models.clone().into_iter().collect();
    let mut models = vec![read(first)?];
    for index in 1..=further_models {
        models.push(read(describe(client, index).await?)?);
    }
    Ok(Described { models, failed })
}

async fn describe(client: &mut Client, model: u32) -> Result<proto::Description, Disconnect> {
    let request = proto::DescribeRequest {
        protocol_version: WORKER_PROTOCOL_VERSION,
        model,
    };
    let mut pieces = client.describe(request).await?.into_inner();
    let mut encoded = Vec::new();
    while let Some(next) = pieces.message().await? {
        encoded.extend(next.piece);
    }
    proto::Description::decode(&*encoded)
        .context("its description cannot be read")
        .map_err(Disconnect::Unusable)
}

/// Tells admission and the status of each report. A worker is open, and is sent new requests, while
/// it is not draining and its address is in DNS.
async fn forward_reports(
    entry: &WorkerEntry,
    membership: &Membership<'_>,
    mut reports: Reports,
) -> Result<Infallible, Disconnect> {
    let fleet = &*entry.fleet;
    let mut was_open = false;
    while let Some(mut latest) = next_report(&mut reports, fleet.worker_timeout).await? {
        let status = latest.status.take().unwrap_or_default();
        let is_unlisted = entry.unlisted.load(Relaxed);
        let is_open = !status.draining && !is_unlisted;
        let of_models = iter::once(&latest).chain(&latest.further_models);
        fleet.gate.update(|admission| {
            for (index, wire) in of_models.enumerate() {
                let Some(&(id, ref link)) = membership.models.get(&index) else {
                    continue;
                };
                let report = report_from_wire(wire);
                match (was_open, is_open) {
                    (true, true) => admission.worker_reported(id, report),
                    (false, true) => admission.worker_joined(id, link.capacity.clone(), report),
                    (_, false) => admission.worker_left(id),
                }
            }
        });
        entry.set_status(WorkerStatus {
            draining: !is_open,
            ..status
        });

        let name = &entry.name;
        match (was_open, is_open) {
            (false, true) => {
                let contexts = membership.links().map(|link| link.capacity.max_context);
                let context = contexts.max().unwrap_or_default();
                tracing::info!("worker {name} is ready, with a context of {context}");
                warn_if_too_long_to_tokenize(context, fleet.max_request_memory);
            }
            (true, false) => tracing::info!("worker {name} is draining"),
            (false, false) if is_unlisted && membership.links().all(Link::is_idle) => {
                return Err(Disconnect::Lost("its address has left DNS".to_owned()));
            }
            _ => {}
        }
        was_open = is_open;
    }
    membership.stop_placements();
    time::sleep(LAST_TOKENS_GRACE).await;
    Err(Disconnect::Lost("it has stopped".to_owned()))
}

/// Returns `None` when the worker has ended its reports.
async fn next_report(
    reports: &mut Reports,
    worker_timeout: Duration,
) -> Result<Option<proto::WatchResponse>, Disconnect> {
    // The wait is in two halves, so that a scheduler which was itself suspended reads what has
    // arrived before it blames the worker.
    for _ in 0..2 {
        if let Ok(report) = time::timeout(worker_timeout / 2, reports.message()).await {
            return Ok(report?);
        }
    }
    Err(Disconnect::Lost(format!(
        "it has sent no report for {worker_timeout:?} (--worker-timeout)"
    )))
}

fn report_from_wire(wire: &proto::WatchResponse) -> Report {
    Report {
        serial: wire.serial,
        spare_pages: Pages(wire.spare_pages as usize),
        spare_sequences: wire.spare_sequences as usize,
        spare_image_bytes: Bytes(wire.spare_image_bytes),
        usable_pages: Pages(wire.usable_pages as usize),
        is_unloaded: wire.is_unloaded,
        missing_bytes: Bytes(wire.missing_bytes),
        leases: wire.leases.iter().copied().map(LeaseId).collect(),
    }
}

fn warn_if_too_long_to_tokenize(context: Tokens, max_request_memory: Bytes) {
    let needed = footprint::tokenizing_english(context);
    if needed > max_request_memory {
        tracing::warn!(
            "a prompt of {context} takes about {needed} to tokenize, but one request may take \
             {max_request_memory}; to serve the whole context, raise --max-bytes-in-flight"
        );
    }
}
