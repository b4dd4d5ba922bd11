//! The gRPC port: `plimsoll.v1.Inference`, health checks and reflection.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream::BoxStream};
use plimsoll_plan::units::Bytes;
use plimsoll_proto::{
    Failure,
    v1::{
        self as proto, generate_response,
        inference_server::{Inference, InferenceServer, SERVICE_NAME},
    },
};
use tokio::{net::TcpListener, sync::watch, time::Instant};
use tonic::{
    Request, Response, Status,
    transport::{Server, server::TcpIncoming},
};
use tonic_health::{ServingStatus, server::HealthReporter};

use crate::{
    request::{Input, Message, Settings},
    scheduler::{self, Estimate, Scheduler, Verdict},
    stream::{Event, Finish, FinishReason},
};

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
    let server = Server::builder()
        .http2_keepalive_interval(Some(KEEPALIVE))
        .http2_max_pending_accept_reset_streams(Some(MAX_PENDING_CANCELLATIONS))
        .add_service(
            InferenceServer::new(Service(scheduler)).max_decoding_message_size(max_request.0 as usize),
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

struct Service(Arc<Scheduler>);

#[tonic::async_trait]
impl Inference for Service {
    type GenerateStream = BoxStream<'static, Result<proto::GenerateResponse, Status>>;

    async fn generate(
        &self,
        request: Request<proto::GenerateRequest>,
    ) -> Result<Response<Self::GenerateStream>, Status> {
        // tonic's own timeout ends once the response has begun, so the stream needs its own.
        let timeout =
            request.metadata().get("grpc-timeout").and_then(|value| parse_timeout(value.to_str().ok()?));
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let events = self.0.generate(unchecked(request.into_inner()), deadline).await?;
        Ok(Response::new(events.map(|event| Ok(response(event?))).boxed()))
    }

    async fn estimate(
        &self,
        request: Request<proto::GenerateRequest>,
    ) -> Result<Response<proto::EstimateResponse>, Status> {
        Ok(Response::new(estimate(self.0.estimate(unchecked(request.into_inner())?).await?)))
    }

    async fn tokenize(
        &self,
        request: Request<proto::TokenizeRequest>,
    ) -> Result<Response<proto::TokenizeResponse>, Status> {
        let proto::TokenizeRequest { model, prompt, messages } = request.into_inner();
        let ids = self.0.tokenize(&model, input(prompt, messages, Vec::new())?).await?;
        Ok(Response::new(proto::TokenizeResponse { token_ids: signed(ids) }))
    }

    async fn get_status(
        &self,
        _: Request<proto::GetStatusRequest>,
    ) -> Result<Response<proto::GetStatusResponse>, Status> {
        Ok(Response::new(self.0.status()))
    }
}

fn unchecked(request: proto::GenerateRequest) -> Result<scheduler::Request, Failure> {
    let proto::GenerateRequest {
        model,
        prompt,
        messages,
        token_ids,
        max_tokens,
        temperature,
        top_k,
        top_p,
        seed,
        stop,
        stop_token_ids,
        ignore_eos,
    } = request;
    let settings = Settings { max_tokens, temperature, top_k, top_p, seed, stop, stop_token_ids, ignore_eos };
    Ok(scheduler::Request { model, input: input(prompt, messages, token_ids)?, settings })
}

fn input(
    prompt: Option<String>,
    messages: Vec<proto::Message>,
    token_ids: Vec<i32>,
) -> Result<Input, Failure> {
    let has_text = prompt.as_ref().is_some_and(|text| !text.is_empty());
    let message = |proto::Message { role, content }| Message { role, content };
    let refuse = |problem| {
        Failure::invalid("prompt", format!("{problem}; set one of `prompt`, `messages` and `token_ids`"))
    };
    match (has_text, !messages.is_empty(), !token_ids.is_empty()) {
        (_, false, false) => prompt.map(Input::Prompt).ok_or_else(|| refuse("there is no input")),
        (false, true, false) => Ok(Input::Messages(messages.into_iter().map(message).collect())),
        (false, false, true) => Ok(Input::TokenIds(token_ids)),
        _ => Err(refuse("there is more than one input")),
    }
}

fn response(event: Event) -> proto::GenerateResponse {
    let event = match event {
        Event::Start(start) => generate_response::Event::Start(proto::Start {
            model: start.model,
            prompt_tokens: start.prompt.0 as u32,
            max_tokens: start.max_tokens.0 as u32,
            sampling: Some(start.sampling),
        }),
        Event::Delta(delta) => generate_response::Event::Delta(proto::Delta {
            text: delta.text,
            token_ids: signed(delta.token_ids),
        }),
        Event::Finish(ending) => generate_response::Event::Finish(finish(ending)),
    };
    proto::GenerateResponse { event: Some(event) }
}

fn finish(
    Finish { reason, prompt, completion, cached, queued, first_token, total }: Finish,
) -> proto::Finish {
    let (reason, stop_string) = match reason {
        FinishReason::StopToken => (proto::FinishReason::StopToken, String::new()),
        FinishReason::StopString(stop) => (proto::FinishReason::StopString, stop),
        FinishReason::Length => (proto::FinishReason::Length, String::new()),
    };
    let [queued, first_token, total] = [queued, first_token, total].map(|time| time.try_into().ok());
    proto::Finish {
        reason: reason.into(),
        stop_string,
        usage: Some(proto::Usage {
            prompt_tokens: prompt.0 as u32,
            completion_tokens: completion.0 as u32,
            cached_tokens: cached.0 as u32,
        }),
        timings: Some(proto::Timings { queued, first_token, total }),
    }
}

fn estimate(estimate: Estimate) -> proto::EstimateResponse {
    let (verdict, refusal) = match estimate.verdict {
        Verdict::RunsNow => (proto::Verdict::RunsNow, None),
        Verdict::Waits => (proto::Verdict::Waits, None),
        Verdict::Refused(failure) => {
            let refusal = proto::Refusal {
                reason: failure.reason().to_owned(),
                message: failure.to_string(),
                metadata: failure.metadata(),
            };
            (proto::Verdict::Refused, Some(refusal))
        }
    };
    proto::EstimateResponse {
        verdict: verdict.into(),
        refusal,
        prompt_tokens: estimate.prompt.0 as u32,
        max_tokens: estimate.max_tokens.0 as u32,
        max_context_tokens: estimate.max_context.0 as u32,
        admission_bytes: estimate.admission_bytes.0,
        max_bytes: estimate.max_bytes.0,
        requests_waiting: estimate.waiting as u32,
    }
}

fn signed(ids: Vec<u32>) -> Vec<i32> {
    ids.into_iter().map(|id| id as i32).collect()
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
