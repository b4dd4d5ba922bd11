//! Keeping a worker in the fleet for as long as its reports come.

use std::{convert::Infallible, time::Duration};

use anyhow::{Context, anyhow};
use plimsoll_plan::units::{Bytes, PageSize, Pages, Tokens};
use plimsoll_proto::worker::v1::{self as proto, worker_client::WorkerClient};
use prost::Message;
use tokio_util::sync::CancellationToken;
use tonic::{
    Code, Status, Streaming,
    transport::{Channel, Endpoint},
};

use super::{Link, Slot};
use crate::admission::{Capacity, LeaseId, Report};

const RECONNECT_AFTER: Duration = Duration::from_secs(1);
/// Something that takes connections but never answers is not waited on for ever.
const GREETING_TIMEOUT: Duration = Duration::from_secs(30);

/// Why a worker is no longer followed.
#[derive(Debug, thiserror::Error)]
pub enum Parting {
    #[error("{0}")]
    Lost(String),
    /// Trying again would give the same result.
    #[error("{0:#}")]
    Unusable(anyhow::Error),
}

impl From<Status> for Parting {
    fn from(status: Status) -> Self {
        match status.code() {
            Code::Unimplemented => Self::Unusable(anyhow!("what answers there is not a Plimsoll worker")),
            code => Self::Lost(format!("the connection failed: {} ({code:?})", status.message())),
        }
    }
}

impl From<tonic::transport::Error> for Parting {
    fn from(error: tonic::transport::Error) -> Self {
        Self::Lost(format!("cannot connect: {}", anyhow!(error).root_cause()))
    }
}

/// Follows a worker that someone else starts and stops.
pub async fn follow_forever(slot: Slot, endpoint: Endpoint) {
    loop {
        let Err(parting) = follow(&slot, &endpoint).await;
        slot.set_problem(parting.to_string());
        tokio::time::sleep(RECONNECT_AFTER).await;
    }
}

pub(super) async fn follow(slot: &Slot, endpoint: &Endpoint) -> Result<Infallible, Parting> {
    let greeting = tokio::time::timeout(GREETING_TIMEOUT, greet(endpoint)).await;
    let (client, description, mut reports) =
        greeting.map_err(|_| Parting::Lost("it does not answer".to_owned()))??;
    let page_size = PageSize::new(description.page_tokens as usize);
    let (page_size, offered) = page_size
        .zip(description.model)
        .context("its description is incomplete")
        .map_err(Parting::Unusable)?;
    let capacity = Capacity {
        page_size,
        page_bytes: Bytes(description.page_bytes),
        max_context: Tokens(description.max_context_tokens as usize),
        images: Bytes(description.image_bytes),
        tile_workspace: Bytes(description.tile_workspace_bytes),
    };

    let fleet = &slot.fleet;
    let turn = fleet.joining.lock().await;
    let model = fleet.agree_on(offered).await.map_err(Parting::Unusable)?;
    let first = next(&mut reports).await?;
    let member = fleet.join(Link { capacity, model, client, lost: CancellationToken::new() }, report(&first));
    drop(turn);
    tracing::info!("worker {} is ready, with a context of {}", slot.name, capacity.max_context);
    slot.set_ready(first.status.unwrap_or_default());

    loop {
        let latest = next(&mut reports).await?;
        fleet.gate.update(|admission| admission.worker_reported(member.id, report(&latest)));
        slot.set_ready(latest.status.unwrap_or_default());
    }
}

/// Reports get a connection of their own, so that they never wait behind tokens.
async fn greet(
    endpoint: &Endpoint,
) -> Result<(WorkerClient<Channel>, proto::Description, Streaming<proto::WatchResponse>), Parting> {
    let mut client = WorkerClient::new(endpoint.connect().await?);
    let reports =
        WorkerClient::new(endpoint.connect().await?).watch(proto::WatchRequest {}).await?.into_inner();
    let (mut pieces, mut encoded) =
        (client.describe(proto::DescribeRequest {}).await?.into_inner(), Vec::new());
    while let Some(next) = pieces.message().await? {
        encoded.extend(next.piece);
    }
    let description = proto::Description::decode(&*encoded).context("its description cannot be read");
    Ok((client, description.map_err(Parting::Unusable)?, reports))
}

async fn next(reports: &mut Streaming<proto::WatchResponse>) -> Result<proto::WatchResponse, Parting> {
    reports.message().await?.ok_or_else(|| Parting::Lost("it ended its reports".to_owned()))
}

fn report(wire: &proto::WatchResponse) -> Report {
    Report {
        serial: wire.serial,
        spare_pages: Pages(wire.spare_pages as usize),
        spare_sequences: wire.spare_sequences as usize,
        spare_images: Bytes(wire.spare_image_bytes),
        usable_pages: Pages(wire.usable_pages as usize),
        leases: wire.leases.iter().copied().map(LeaseId).collect(),
    }
}
