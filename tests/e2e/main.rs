//! Plimsoll from the outside: real processes, real sockets.
#![cfg(test)]

mod command_line;
mod endpoints;
mod hub;
mod load;
mod processes;
mod requests;
mod smollm2;

use plimsoll_proto::v1::GenerateRequest;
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

/// For the `endless` model.
fn endless_request() -> GenerateRequest {
    request("On and on", i32::MAX)
}

#[track_caller]
fn assert_failure(status: &Status, code: Code, reason: &str) {
    let info = status.get_details_error_info().unwrap_or_else(|| panic!("{status:?} has no ErrorInfo"));
    assert_eq!(
        (status.code(), info.reason.as_str(), info.domain.as_str()),
        (code, reason, "plimsoll"),
        "{status:?}"
    );
}
