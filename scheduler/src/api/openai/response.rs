//! Writes OpenAI's responses, whole or as server-sent events.

use std::{
    io::{self, Write},
    sync::Arc,
    time::Duration,
};

use axum::response::{Response, sse::Event};
use futures::{StreamExt, stream};
use plimsoll_proto::{Failure, v1::ToolCallPiece};
use plimsoll_units::Bytes;
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    logprobs::{Logprobs, Offsets},
    request::Endpoint,
};
use crate::{
    api::{
        chunks::{Chunk, Chunks, Usage},
        rest::{error::Error, reply},
    },
    stream::RequestContext,
};

pub async fn whole(
    endpoint: Endpoint,
    id: String,
    mut chunks: Chunks,
    read_timeout: Duration,
) -> Result<Response, Failure> {
    let choices = chunks.whole().await?;
    let mut counter = Writer::new(endpoint, id.clone(), &chunks, false);
    let mut writer = Writer::new(endpoint, id, &chunks, false);
    let tokens = chunks.usage;
    let mut charge = chunks.into_charge();

    // The answer's work is done, so it waits for room where new input would be refused. The body is
    // written twice, because its length is charged before it is allocated.
    if let Some(alternatives) = writer.request.settings.logprobs() {
        let num_tokens = choices.iter().map(|chunk| chunk.delta.tokens.len()).sum();
        let entries = Logprobs::bytes_per_token(endpoint, alternatives) * num_tokens;
        charge.add_when_free(entries).await?;
    }
    let count = move || {
        let mut length = ByteCount(0);
        counter.write_to(&mut length, &choices, Some(usage(tokens)))?;
        Ok((length.0, choices, charge))
    };
    let (length, choices, mut charge) = on_blocking_thread(count).await?;
    charge.add_when_free(Bytes(length as u64)).await?;
    let write = move || {
        let mut bytes = Vec::with_capacity(length);
        writer.write_to(&mut bytes, &choices, Some(usage(tokens)))?;
        drop(choices);
        charge.shrink_to(Bytes(length as u64));
        Ok((bytes, charge))
    };
    let (bytes, charge) = on_blocking_thread(write).await?;
    Ok(reply::json_bytes(bytes, charge, read_timeout))
}

/// With log-probabilities a body can be many megabytes, so it is written on another thread.
async fn on_blocking_thread<T: Send + 'static>(
    write: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T, Failure> {
    let written = tokio::task::spawn_blocking(write).await;
    let crashed = |_| Failure::Internal("writing the answer failed".to_owned());
    written.map_err(crashed)?.map_err(write_failure)
}

struct ByteCount(usize);

impl Write for ByteCount {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write_failure(error: io::Error) -> Failure {
    Failure::Internal(error.to_string())
}

/// Answers with server-sent events. The last event is `[DONE]`, or else an error.
pub fn streamed(endpoint: Endpoint, id: String, chunks: Chunks, include_usage: bool) -> Response {
    let writer = Writer::new(endpoint, id, &chunks, true);
    let is_queued = !chunks.has_started();
    let source = EventSource {
        chunks,
        writer,
        include_usage,
        stage: Stage::Output,
    };
    let events = stream::unfold(source, async |mut source| {
        let data = match source.next().await {
            Ok(data) => data?,
            Err(failure) => {
                source.stage = Stage::Ended;
                Error::from(failure).body().to_string()
            }
        };
        Some((data, source))
    });
    reply::events(events.map(|data| Event::default().data(data)), is_queued)
}

/// What a stream of server-sent events sends next.
enum Stage {
    Output,
    Done,
    Ended,
}

struct EventSource {
    chunks: Chunks,
    writer: Writer,
    include_usage: bool,
    stage: Stage,
}

impl EventSource {
    /// The data of the next event.
    async fn next(&mut self) -> Result<Option<String>, Failure> {
        if let Stage::Output = self.stage {
            while let Some(chunk) = self.chunks.next().await? {
                if !self.writer.has_no_news(&chunk) {
                    let usage = self.include_usage.then_some(Value::Null);
                    return self.writer.write(&[chunk], usage).map(Some);
                }
            }
            self.stage = Stage::Done;
            if self.include_usage {
                let usage = usage(self.chunks.usage);
                return self.writer.write(&[], Some(usage)).map(Some);
            }
        }
        if let Stage::Done = self.stage {
            self.stage = Stage::Ended;
            return Ok(Some("[DONE]".to_owned()));
        }
        Ok(None)
    }
}

fn usage(usage: Usage) -> Value {
    let Usage {
        prompt,
        cached,
        completion,
        reasoning,
    } = usage;
    json!({
        "prompt_tokens": prompt.0,
        "completion_tokens": completion.0,
        "total_tokens": (prompt + completion).0,
        "prompt_tokens_details": {"cached_tokens": cached.0},
        "completion_tokens_details": {"reasoning_tokens": reasoning.0},
    })
}

#[derive(Serialize)]
struct Envelope<'a> {
    id: &'a str,
    object: &'a str,
    created: i64,
    model: &'a str,
    choices: Vec<Choice<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
}

#[derive(Serialize)]
struct Choice<'a> {
    index: usize,
    #[serde(flatten)]
    output: Output<'a>,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<&'a str>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Output<'a> {
    Text(&'a str),
    Message(Value),
    Delta(Value),
}

struct Writer {
    endpoint: Endpoint,
    streams: bool,
    id: String,
    created: i64,
    request: Arc<RequestContext>,
    choices: Vec<Written>,
}

/// What has been sent of a choice.
#[derive(Default)]
struct Written {
    begun: bool,
    has_calls: bool,
    offsets: Offsets,
}

impl Writer {
    fn new(endpoint: Endpoint, id: String, chunks: &Chunks, streams: bool) -> Self {
        Self {
            endpoint,
            streams,
            id,
            created: chrono::Utc::now().timestamp(),
            request: Arc::clone(chunks.request()),
            choices: (0..chunks.choices()).map(|_| Written::default()).collect(),
        }
    }

    fn has_no_news(&self, Chunk { delta, finish }: &Chunk) -> bool {
        let has_no_words = delta.text.is_empty() && delta.reasoning.is_empty();
        let is_empty = has_no_words && delta.calls.is_empty() && finish.is_none();
        is_empty && self.request.settings.logprobs().is_none() && self.choices[delta.choice].begun
    }

    fn write(&mut self, chunks: &[Chunk], usage: Option<Value>) -> Result<String, Failure> {
        let mut json = Vec::new();
        self.write_to(&mut json, chunks, usage)
            .map_err(write_failure)?;
        String::from_utf8(json).map_err(|error| Failure::Internal(error.to_string()))
    }

    fn write_to(
        &mut self,
        output: impl Write,
        chunks: &[Chunk],
        usage: Option<Value>,
    ) -> io::Result<()> {
        let Self {
            endpoint,
            streams,
            created,
            ref id,
            ref request,
            ..
        } = *self;
        let object = match (endpoint, streams) {
            (Endpoint::Text, _) => "text_completion",
            (Endpoint::Chat, false) => "chat.completion",
            (Endpoint::Chat, true) => "chat.completion.chunk",
        };
        let choices = chunks
            .iter()
            .map(|chunk| self.choices[chunk.delta.choice].add(chunk, endpoint, streams, request));
        let envelope = Envelope {
            id,
            object,
            created,
            model: request.model.name(),
            choices: choices.collect(),
            usage,
        };
        Ok(serde_json::to_writer(output, &envelope)?)
    }
}

impl Written {
    fn add<'a>(
        &mut self,
        chunk: &'a Chunk,
        endpoint: Endpoint,
        streams: bool,
        request: &'a RequestContext,
    ) -> Choice<'a> {
        let delta = &chunk.delta;
        let vocabulary = &request.model.vocabulary;
        let wants_logprobs = request.settings.logprobs().is_some();
        let is_tokenless_event = streams && delta.tokens.is_empty();
        let logprobs = match endpoint {
            _ if !wants_logprobs || is_tokenless_event => None,
            Endpoint::Text => Some(Logprobs::text(delta, vocabulary, &mut self.offsets)),
            Endpoint::Chat => Some(Logprobs::chat(&delta.tokens, vocabulary)),
        };
        let output = match endpoint {
            Endpoint::Text => Output::Text(&delta.text),
            Endpoint::Chat if streams => Output::Delta(self.message(chunk, true)),
            Endpoint::Chat => Output::Message(self.message(chunk, false)),
        };
        self.begun = true;
        self.has_calls |= !delta.calls.is_empty();
        let finish_reason = match chunk.reason() {
            Some("stop") if self.has_calls => Some("tool_calls"),
            reason => reason,
        };
        Choice {
            index: delta.choice,
            output,
            logprobs,
            finish_reason,
        }
    }

    fn message(&self, Chunk { delta, .. }: &Chunk, streams: bool) -> Value {
        let mut message = if self.begun {
            json!({})
        } else {
            json!({"role": "assistant", "content": null, "refusal": null})
        };
        if !delta.text.is_empty() || (!self.begun && delta.calls.is_empty()) {
            message["content"] = delta.text.as_str().into();
        }
        if !delta.reasoning.is_empty() {
            // Clients are divided over this field's name.
            message["reasoning_content"] = delta.reasoning.as_str().into();
            message["reasoning"] = delta.reasoning.as_str().into();
        }
        if !delta.calls.is_empty() {
            message["tool_calls"] = delta.calls.iter().map(|part| call(part, streams)).collect();
        }
        message
    }
}

/// Only the first part of a tool call has its id and its name.
fn call(part: &ToolCallPiece, streams: bool) -> Value {
    let ToolCallPiece {
        index,
        id,
        name,
        arguments,
    } = part;
    let mut call = if id.is_empty() {
        json!({"function": {"arguments": arguments}})
    } else {
        json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
    };
    if streams {
        call["index"] = (*index).into();
    }
    call
}
