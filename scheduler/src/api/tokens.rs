//! `/tokenize` and `/detokenize`, as vLLM has them.

use axum::response::Response;
use plimsoll_proto::Failure;
use plimsoll_units::Bytes;
use serde::Serialize;
use serde_json::json;

use super::{
    json::{Fields, Json},
    openai,
    rest::reply,
    settings,
};
use crate::{access::Caller, request::Input, scheduler::Scheduler};

#[derive(Serialize)]
struct Tokenized {
    count: usize,
    max_model_len: u32,
    tokens: Vec<u32>,
}

/// Returns the model's name and the input.
pub fn read_tokenize(fields: &mut Fields) -> Result<(String, Input), Failure> {
    let input = if fields.has("messages") {
        fields.refuse(&[("add_special_tokens", "false")])?;
        Input::Chat(openai::chat(fields)?)
    } else {
        fields.refuse(&[("add_special_tokens", "true")])?;
        Input::Prompt(fields.need("prompt", Json::text)?)
    };
    Ok((fields.or_default("model", Json::text)?, input))
}

pub async fn tokenize(
    scheduler: &Scheduler,
    caller: &Caller,
    model: &str,
    input: Input,
) -> Result<Response, Failure> {
    let (tokens, mut charge) = scheduler.tokenize(caller, model, input).await?;
    charge.add(Bytes(12) * tokens.len())?;
    let mut models = scheduler.models().into_iter();
    let status = models.find(|status| model.is_empty() || status.name == model);
    let body = Tokenized {
        count: tokens.len(),
        max_model_len: status.map_or(0, |status| status.max_context_tokens),
        tokens,
    };
    reply::json(&body, charge, scheduler.stream_limits.read_timeout)
}

/// Returns the model's name and the ids.
pub fn read_detokenize(fields: &mut Fields) -> Result<(String, Vec<i32>), Failure> {
    let ids = fields.need("tokens", |list| list.list(Json::int))?;
    Ok((fields.or_default("model", Json::text)?, ids))
}

pub async fn detokenize(
    scheduler: &Scheduler,
    caller: &Caller,
    model: &str,
    ids: Vec<i32>,
) -> Result<Response, Failure> {
    let renamed = |failure| settings::renamed(failure, &[("token_ids", "tokens".to_owned())]);
    let detokenized = scheduler.detokenize(caller, model, ids).await;
    let (text, charge) = detokenized.map_err(renamed)?;
    let read_timeout = scheduler.stream_limits.read_timeout;
    reply::json(&json!({"prompt": text}), charge, read_timeout)
}
