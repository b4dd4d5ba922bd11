//! The gRPC port: Plimsoll's own service, Triton's, health checks and reflection.

use std::{sync::Arc, time::Duration};

use plimsoll_plan::units::Bytes;
use plimsoll_proto::{
    kserve::grpc_inference_service_server::GrpcInferenceServiceServer,
    v1::{
        self as proto,
        inference_server::{InferenceServer, SERVICE_NAME},
    },
};
use tokio::{net::TcpListener, sync::watch, time::Instant};
use tonic::{
    Request,
    transport::{Server, server::TcpIncoming},
};
use tonic_health::{ServingStatus, server::HealthReporter};

use super::{intake::Counted, native, triton};
use crate::scheduler::Scheduler;

/// Finds a client whose machine has gone, so that its streams are cancelled.
const KEEPALIVE: Duration = Duration::from_secs(60);
/// By default, cancelling 20 calls at once would end all the others on the same connection.
const MAX_PENDING_CANCELLATIONS: usize = 4096;

pub async fn serve(
    listener: TcpListener,
    scheduler: Arc<Scheduler>,
    max_request: Bytes,
) -> anyhow::Result<()> {
    let (health, health_service) = tonic_health::server::health_reporter();
    let mut readiness = scheduler.fleet.readiness();
    report_health(&health, &mut readiness).await;
    tokio::spawn(async move {
        while readiness.changed().await.is_ok() {
            report_health(&health, &mut readiness).await;
        }
    });
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            // With these, grpcurl can show an error's details.
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
    };
    let limit = max_request.0 as usize;
    let in_flight = scheduler.in_flight.clone();
    let server = Server::builder()
        .layer(tower::layer::layer_fn(move |service| Counted(service, in_flight.clone())))
        .http2_keepalive_interval(Some(KEEPALIVE))
        .http2_max_pending_accept_reset_streams(Some(MAX_PENDING_CANCELLATIONS))
        .add_service(
            InferenceServer::new(native::Service(Arc::clone(&scheduler))).max_decoding_message_size(limit),
        )
        .add_service(
            GrpcInferenceServiceServer::new(triton::Service(scheduler)).max_decoding_message_size(limit),
        )
        .add_service(health_service)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);
    Ok(server.serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true))).await?)
}

async fn report_health(health: &HealthReporter, readiness: &mut watch::Receiver<bool>) {
    let status =
        if *readiness.borrow_and_update() { ServingStatus::Serving } else { ServingStatus::NotServing };
    for service in ["", SERVICE_NAME] {
        health.set_service_status(service, status).await;
    }
}

/// tonic's own timeout ends once the response has begun, so a stream needs its own.
pub(super) fn deadline<T>(request: &Request<T>) -> Option<Instant> {
    Instant::now().checked_add(parse_timeout(request.metadata().get("grpc-timeout")?.to_str().ok()?)?)
}

/// The `grpc-timeout` header: up to eight digits and a unit.
fn parse_timeout(header: &str) -> Option<Duration> {
    let (digits, unit) = header.split_at_checked(header.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(digits.parse().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timeouts_are_read_in_every_unit() {
        let read =
            ["2H", "2M", "2S", "2m", "2u", "2n"].map(|header| parse_timeout(header).unwrap().as_nanos());
        assert_eq!(read, [7_200_000_000_000, 120_000_000_000, 2_000_000_000, 2_000_000, 2000, 2]);
        assert_eq!(["", "S", "2", "-2S", "2é"].map(parse_timeout), [None; 5]);
    }
}
