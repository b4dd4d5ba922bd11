//! Writes a response of the Responses API, and its events.

use plimsoll_proto::Failure;
use serde_json::{Value, json};

use crate::{
    api::{
        chunks::{Chunks, Usage},
        rest::{
            Options,
            blocks::{Answer, Block, BlockKind, BlockWriter},
            error::Error,
        },
    },
    stream::FinishReason,
};

pub struct Writer {
    /// The response before it has any output.
    empty: Value,
    /// The random part of the response's id, which the ids of its items share.
    serial: String,
}

impl Writer {
    pub fn new(id: String, chunks: &Chunks, options: &Options) -> Self {
        let mut empty = json!({
            "id": id,
            "object": "response",
            "created_at": chrono::Utc::now().timestamp(),
            "model": chunks.request().model.name(),
            "status": "in_progress",
            "output": [],
            "error": null,
            "incomplete_details": null,
            "store": false,
            "usage": null,
        });
        for (name, value) in &options.repeated {
            empty[name] = value.clone();
        }
        Self {
            empty,
            serial: id.trim_start_matches("resp_").to_owned(),
        }
    }

    fn item_id(&self, block: &Block) -> String {
        let prefix = match block.kind {
            BlockKind::Thought => "rs",
            BlockKind::Text => "msg",
            BlockKind::Call { .. } => "fc",
        };
        format!("{prefix}_{}{}", self.serial, block.index)
    }

    fn item(&self, block: &Block, is_done: bool) -> Value {
        let content = Vec::from_iter(part(block).filter(|_| is_done));
        let mut item = match &block.kind {
            BlockKind::Thought => json!({"type": "reasoning", "summary": [], "content": content}),
            BlockKind::Text => json!({"type": "message", "role": "assistant", "content": content}),
            BlockKind::Call { id, name } => {
                json!({"type": "function_call", "call_id": id, "name": name, "arguments": block.text})
            }
        };
        item["id"] = self.item_id(block).into();
        item["status"] = if is_done { "completed" } else { "in_progress" }.into();
        item
    }

    fn item_event(&self, name: &str, block: &Block, is_done: bool) -> Value {
        json!({"type": name, "output_index": block.index, "item": self.item(block, is_done)})
    }

    /// An event that points into an item, and has one more field.
    fn inner_event(&self, name: &str, block: &Block, field: &str, value: Value) -> Value {
        let mut event = json!({
            "type": name, "item_id": self.item_id(block), "output_index": block.index, field: value,
        });
        match &block.kind {
            BlockKind::Call { name, .. } => event["name"] = name.as_str().into(),
            BlockKind::Thought => event["content_index"] = 0.into(),
            BlockKind::Text => {
                event["content_index"] = 0.into();
                event["logprobs"] = json!([]);
            }
        }
        event
    }
}

/// The one part of a thought or a text.
fn part(block: &Block) -> Option<Value> {
    let text = &block.text;
    match block.kind {
        BlockKind::Thought => Some(json!({"type": "reasoning_text", "text": text})),
        BlockKind::Text => Some(json!({"type": "output_text", "text": text, "annotations": []})),
        BlockKind::Call { .. } => None,
    }
}

/// The start of the names of a block's events, and the field that has its whole text.
fn event_words(block: &Block) -> (&'static str, &'static str) {
    match block.kind {
        BlockKind::Thought => ("response.reasoning_text", "text"),
        BlockKind::Text => ("response.output_text", "text"),
        BlockKind::Call { .. } => ("response.function_call_arguments", "arguments"),
    }
}

impl BlockWriter for Writer {
    fn whole(&self, answer: &Answer) -> Value {
        let mut output = Vec::from_iter(answer.blocks.iter().map(|block| self.item(block, true)));
        let mut response = self.empty.clone();
        response["status"] = "completed".into();
        if let (FinishReason::Length, Some(last)) = (answer.reason, output.last_mut()) {
            last["status"] = "incomplete".into();
            response["status"] = "incomplete".into();
            response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        }
        let usage = answer.usage;
        response["output"] = output.into();
        response["usage"] = json!({
            "input_tokens": usage.prompt.0,
            "input_tokens_details": {"cached_tokens": usage.cached.0, "cache_write_tokens": 0},
            "output_tokens": usage.completion.0,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning.0},
            "total_tokens": (usage.prompt + usage.completion).0,
        });
        response
    }

    fn start(&self, _: Usage) -> Vec<Value> {
        let names = ["response.created", "response.in_progress"];
        Vec::from(names.map(|name| json!({"type": name, "response": self.empty})))
    }

    fn begin(&self, block: &Block) -> Vec<Value> {
        let mut events = vec![self.item_event("response.output_item.added", block, false)];
        let added = |part| self.inner_event("response.content_part.added", block, "part", part);
        events.extend(part(block).map(added));
        events
    }

    fn more(&self, block: &Block, text: &str) -> Value {
        let (stem, _) = event_words(block);
        self.inner_event(&format!("{stem}.delta"), block, "delta", text.into())
    }

    fn end(&self, block: &Block) -> Vec<Value> {
        let (stem, field) = event_words(block);
        let text = block.text.as_str().into();
        let mut events = vec![self.inner_event(&format!("{stem}.done"), block, field, text)];
        let done = |part| self.inner_event("response.content_part.done", block, "part", part);
        events.extend(part(block).map(done));
        events.push(self.item_event("response.output_item.done", block, true));
        events
    }

    fn finish(&self, answer: &Answer) -> Vec<Value> {
        let name = match answer.reason {
            FinishReason::Length => "response.incomplete",
            _ => "response.completed",
        };
        vec![json!({"type": name, "response": self.whole(answer)})]
    }

    fn failed(&self, failure: Failure) -> Value {
        let error = Error::from(failure);
        let mut response = self.empty.clone();
        response["status"] = "failed".into();
        response["error"] = json!({"code": error.code, "message": error.message});
        json!({"type": "response.failed", "response": response})
    }

    fn numbered(&self, mut event: Value, number: usize) -> Value {
        event["sequence_number"] = number.into();
        event
    }
}
