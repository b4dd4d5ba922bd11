//! Plimsoll from the outside: real processes, real sockets.
#![cfg(test)]

mod access;
mod bad_fields;
mod chaos;
mod choices;
mod command_line;
mod connections;
mod doctor;
mod drain;
mod end_tokens;
mod endpoints;
mod everyday;
mod experts_card;
mod fairness;
mod families;
mod gguf;
mod gpt2;
mod host_budget;
mod host_memory;
mod http;
mod hub;
mod image_card;
mod image_limits;
mod images;
mod kernels;
mod load;
mod lora;
mod memory;
mod offload;
mod processes;
mod request_telemetry;
mod requests;
mod resume;
mod sampling;
mod several_models;
mod sharing;
mod small_card;
mod smollm2;
mod smolvlm;
mod soak;
mod split;
mod stuck_start;
mod telemetry;
mod text;
mod tls;
mod unread_log;

use std::path::Path;

use plimsoll_proto::v1::{
    Constraint, GenerateRequest, Memory, Message, TokenizeRequest, constraint::Kind,
};
use plimsoll_tests::{Process, Server, command};
use tempfile::NamedTempFile;
use tonic::{Code, Status};
use tonic_types::StatusExt;

/// A greedy request for exactly `tokens` tokens.
fn request(prompt: &str, tokens: i32) -> GenerateRequest {
    GenerateRequest {
        prompt: Some(prompt.to_owned()),
        max_tokens: Some(tokens),
        ignore_eos: true,
        ..Default::default()
    }
}

fn message(role: &str, content: &str) -> Message {
    Message {
        role: role.to_owned(),
        content: content.to_owned(),
        ..Default::default()
    }
}

/// A greedy chat of one message, for exactly 12 tokens.
fn chat(role: &str, content: &str) -> GenerateRequest {
    GenerateRequest {
        prompt: None,
        messages: vec![message(role, content)],
        ..request("", 12)
    }
}

async fn tokenize(server: &Server, input: TokenizeRequest) -> Vec<i32> {
    let response = server.client().tokenize(input).await.unwrap();
    response.into_inner().token_ids
}

/// A request whose whole output must match `pattern`.
fn matching(pattern: &str) -> GenerateRequest {
    let constraint = Some(Constraint {
        kind: Some(Kind::Regex(pattern.to_owned())),
    });
    GenerateRequest {
        constraint,
        ignore_eos: false,
        ..request("Hi", 2000)
    }
}

/// A request that outlasts any test on the `endless` model.
fn endless_request() -> GenerateRequest {
    request("On and on", i32::MAX)
}

/// A worker on its own, and its address. The device is the CPU unless `flags` say otherwise.
async fn worker(model: &Path, flags: &str) -> (Process, String) {
    let mut worker = command(&format!("plimsoll-worker --listen 127.0.0.1:0 {flags}"));
    worker.env("PLIMSOLL_DEVICE", "cpu");
    worker.arg("--model").arg(model);
    let process = Process::start(&mut worker);
    let port = process.logged("127.0.0.1:").await;
    (process, format!("127.0.0.1:{port}"))
}

/// A scheduler for the workers at these addresses. Flags may follow the addresses.
async fn scheduler(workers: &str) -> Server {
    let mut scheduler = command(&format!("plimsoll scheduler --workers {workers}"));
    Server::start(&mut scheduler).await
}

/// `plimsoll serve` on the CPU with this file of keys, called with the key `sk-a`.
async fn keyed(model: &Path, keys: &str, flags: &str) -> (Server, NamedTempFile) {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, keys).unwrap();
    let mut serve = command(&format!(
        "plimsoll serve --device cpu --api-keys {} {flags}",
        file.path().display()
    ));
    serve.env("PLIMSOLL_LOG", "trace").arg("--model").arg(model);
    let mut server = Server::start(&mut serve).await;
    server.key = Some("sk-a".to_owned());
    (server.ready().await, file)
}

#[track_caller]
fn assert_failure(status: &Status, code: Code, reason: &str) {
    let info = status
        .get_details_error_info()
        .unwrap_or_else(|| panic!("{status:?} has no ErrorInfo"));
    assert_eq!(status.code(), code, "{status:?}");
    assert_eq!(info.reason.as_str(), reason, "{status:?}");
    assert_eq!(info.domain.as_str(), "plimsoll", "{status:?}");
}

/// A worker's memory without its resident size, which the allocator and the kernel move at will, and
/// without the prefixes that the host keeps after their requests have ended.
fn accounted(memory: Option<Memory>) -> Memory {
    let mut memory = memory.unwrap();
    memory.host_resident_bytes = 0;
    memory.host_prefix_cache_bytes = 0;
    memory
}
