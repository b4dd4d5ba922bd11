//! Writes a message of the Messages API, its events, and its errors.

use axum::response::Response;
use plimsoll_proto::Failure;
use serde_json::{Map, Value, json};

use crate::{
    api::{
        chunks::{Chunks, Usage},
        rest::{
            blocks::{Answer, Block, BlockKind, BlockWriter},
            error::Error,
        },
    },
    stream::FinishReason,
};

/// Some clients send a thought back only if it has a signature. Nothing checks this one.
const SIGNATURE: &str = "unsigned";

pub struct Writer {
    id: String,
    model: String,
}

impl Writer {
    pub fn new(id: String, chunks: &Chunks) -> Self {
        let model = chunks.request().model.name().to_owned();
        Self { id, model }
    }

    fn message(&self, content: Vec<Value>, usage: Usage) -> Value {
        json!({
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": null,
            "stop_sequence": null,
            "usage": counts(usage),
        })
    }
}

fn counts(usage: Usage) -> Value {
    json!({
        "input_tokens": usage.prompt.saturating_sub(usage.cached).0,
        "cache_read_input_tokens": usage.cached.0,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion.0,
        "output_tokens_details": {"thinking_tokens": usage.reasoning.0},
    })
}

fn content(block: &Block) -> Value {
    let text = &block.text;
    match &block.kind {
        BlockKind::Thought => json!({"type": "thinking", "thinking": text, "signature": SIGNATURE}),
        BlockKind::Text => json!({"type": "text", "text": text}),
        BlockKind::Call { id, name } => {
            // The input must be an object, even if the length limit has cut it short.
            let input: Map<String, Value> = serde_json::from_str(text).unwrap_or_default();
            json!({"type": "tool_use", "id": id, "name": name, "input": input})
        }
    }
}

/// The `stop_reason` and the `stop_sequence`.
fn ending<'a>(answer: &Answer<'a>) -> (&'static str, Option<&'a str>) {
    let is_call = |block: &Block| matches!(block.kind, BlockKind::Call { .. });
    match answer.reason {
        FinishReason::Length => ("max_tokens", None),
        _ if answer.blocks.iter().any(is_call) => ("tool_use", None),
        FinishReason::StopString(stop) => ("stop_sequence", Some(stop)),
        FinishReason::StopToken | FinishReason::Complete => ("end_turn", None),
    }
}

fn delta_event(block: &Block, delta: Value) -> Value {
    json!({"type": "content_block_delta", "index": block.index, "delta": delta})
}

impl BlockWriter for Writer {
    fn whole(&self, answer: &Answer) -> Value {
        let mut message = self.message(answer.blocks.iter().map(content).collect(), answer.usage);
        let (reason, sequence) = ending(answer);
        message["stop_reason"] = reason.into();
        message["stop_sequence"] = sequence.into();
        message
    }

    fn start(&self, usage: Usage) -> Vec<Value> {
        vec![json!({"type": "message_start", "message": self.message(Vec::new(), usage)})]
    }

    fn begin(&self, block: &Block) -> Vec<Value> {
        let mut empty = content(block);
        if block.kind == BlockKind::Thought {
            empty["signature"] = "".into();
        }
        vec![json!({"type": "content_block_start", "index": block.index, "content_block": empty})]
    }

    fn more(&self, block: &Block, text: &str) -> Value {
        let delta = match block.kind {
            BlockKind::Thought => json!({"type": "thinking_delta", "thinking": text}),
            BlockKind::Text => json!({"type": "text_delta", "text": text}),
            BlockKind::Call { .. } => json!({"type": "input_json_delta", "partial_json": text}),
        };
        delta_event(block, delta)
    }

    fn end(&self, block: &Block) -> Vec<Value> {
        let mut events = Vec::new();
        if block.kind == BlockKind::Thought {
            let signature = json!({"type": "signature_delta", "signature": SIGNATURE});
            events.push(delta_event(block, signature));
        }
        events.push(json!({"type": "content_block_stop", "index": block.index}));
        events
    }

    fn finish(&self, answer: &Answer) -> Vec<Value> {
        let (reason, sequence) = ending(answer);
        let delta = json!({"stop_reason": reason, "stop_sequence": sequence});
        vec![
            json!({"type": "message_delta", "delta": delta, "usage": counts(answer.usage)}),
            json!({"type": "message_stop"}),
        ]
    }

    fn failed(&self, failure: Failure) -> Value {
        error_body(&failure.into())
    }
}

pub fn refusal(error: Error) -> Response {
    error.with_body(error_body(&error))
}

fn error_body(error: &Error) -> Value {
    let kind = match error.status.as_u16() {
        401 => "authentication_error",
        404 => "not_found_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        503 => "overloaded_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    let message = match error.too_long {
        Some((prompt, context)) => {
            let longest = context.saturating_sub(1);
            format!("prompt is too long: {prompt} tokens > {longest} maximum")
        }
        None => error.message.clone(),
    };
    json!({"type": "error", "error": {"type": kind, "message": message}})
}
