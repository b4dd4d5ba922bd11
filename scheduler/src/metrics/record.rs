//! What is recorded of one prompt, or of one request to embed or to rerank: its metrics, its span
//! with the `gen_ai` attributes, and its one line in the log.

use std::{
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::http::HeaderMap;
use metrics::{Counter, Histogram, counter, histogram};
use opentelemetry::{
    Context, KeyValue, StringValue, Value,
    trace::{SpanBuilder, SpanKind, Status, TraceContextExt},
};
use plimsoll_proto::{Failure, v1::Sampling};
use plimsoll_telemetry::traces;
use plimsoll_units::Tokens;
use tokio::time::Instant;

use super::{
    count_refusal,
    names::{
        ADMISSIONS, CACHED_TOKENS, FIRST_TOKEN, GENERATED_TOKENS, PROMPT_TOKENS, QUEUE_WAIT,
        REQUEST_DURATION, REQUESTS, RESUMES, TOKEN_GAP,
    },
};
use crate::access::Caller;

/// Why a stream went back to the queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ResumeCause {
    WorkerLost,
    /// The worker is draining or short of memory.
    HandedBack,
    /// The request made room for one with a better claim.
    Displaced,
}

impl ResumeCause {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::WorkerLost => "worker_lost",
            Self::HandedBack => "handed_back",
            Self::Displaced => "displaced",
        }
    }
}

/// What a request asks of its model.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    TextCompletion,
    Chat,
    Embeddings,
    Rerank,
}

impl Operation {
    fn name(self) -> &'static str {
        match self {
            Self::TextCompletion => "text_completion",
            Self::Chat => "chat",
            Self::Embeddings => "embeddings",
            Self::Rerank => "rerank",
        }
    }
}

/// A record is counted exactly once, when it is dropped. One with no outcome counts as cancelled.
pub struct RequestRecord {
    pub caller: Caller,
    pub arrived: Instant,
    span: Context,
    /// The model's name. It is empty until the request is known to be for a model that is served.
    model: String,
    operation: Operation,
    started: OnceLock<Started>,
    generated: AtomicUsize,
    resumes: AtomicUsize,
    outcome: OnceLock<String>,
    /// The field for which the request was refused.
    field: OnceLock<String>,
    first_token: OnceLock<Duration>,
    cached: OnceLock<Tokens>,
}

const MAX_FIELD_CHARS: usize = 80;

struct Started {
    prompt: Tokens,
    queued: Duration,
    tokens: Counter,
    gaps: Histogram,
}

impl RequestRecord {
    pub fn open(caller: Caller, arrived: Instant) -> Self {
        let span = traces::span(&caller.trace, || {
            SpanBuilder::from_name("request")
                .with_kind(SpanKind::Server)
                .with_attributes([
                    KeyValue::new("gen_ai.provider.name", "plimsoll"),
                    KeyValue::new("plimsoll.request_id", caller.request_id.as_str().to_owned()),
                    KeyValue::new("plimsoll.tenant", caller.tenant.name.clone()),
                ])
        });
        if let Some(id) = &caller.response_id {
            span.span()
                .set_attribute(KeyValue::new("gen_ai.response.id", id.clone()));
        }
        Self {
            caller,
            arrived,
            span,
            model: String::new(),
            operation: Operation::TextCompletion,
            started: OnceLock::new(),
            generated: AtomicUsize::new(0),
            resumes: AtomicUsize::new(0),
            outcome: OnceLock::new(),
            field: OnceLock::new(),
            first_token: OnceLock::new(),
            cached: OnceLock::new(),
        }
    }

    /// Opens the record of another prompt of the same request.
    pub fn for_another_prompt(&self) -> Self {
        let mut record = Self::open(self.caller.clone(), self.arrived);
        record.set_model(&self.model, self.operation);
        record
    }

    pub fn set_model(&mut self, model: &str, operation: Operation) {
        self.operation = operation;
        model.clone_into(&mut self.model);
        let operation = operation.name();
        self.span.span().update_name(format!("{operation} {model}"));
        self.note("gen_ai.operation.name", operation);
        self.note("gen_ai.request.model", self.model.clone());
    }

    /// Opens a span for a time in the queue. Dropping it ends the span.
    pub fn queue_span(&self) -> Context {
        traces::span(&self.span, || SpanBuilder::from_name("queue"))
    }

    /// The headers that tie a worker's logs and spans to this request.
    pub fn headers(&self) -> HeaderMap {
        let mut headers = HeaderMap::new();
        self.caller.request_id.write(&mut headers);
        traces::write_parent(&self.span, &mut headers);
        headers
    }

    /// Records that a worker has accepted the prompt.
    pub fn started(&self, prompt: Tokens, queued: Duration) {
        let labels = self.labels();
        let model = [("model", self.model.clone())];
        counter!(ADMISSIONS, &labels).increment(1);
        counter!(PROMPT_TOKENS, &labels).increment(prompt.0 as u64);
        histogram!(QUEUE_WAIT, &model).record(queued);
        let _ = self.started.set(Started {
            prompt,
            queued,
            tokens: counter!(GENERATED_TOKENS, &labels),
            gaps: histogram!(TOKEN_GAP, &model),
        });
        self.note("gen_ai.response.model", self.model.clone());
        self.note("gen_ai.usage.input_tokens", prompt.0 as i64);
    }

    pub fn set_sampling(&self, max_tokens: Tokens, sampling: &Sampling) {
        self.note("gen_ai.request.max_tokens", max_tokens.0 as i64);
        self.note(
            "gen_ai.request.temperature",
            f64::from(sampling.temperature),
        );
        self.note("gen_ai.request.top_p", f64::from(sampling.top_p));
    }

    pub fn prefilled(&self, cached: Tokens) {
        let first_token = *self.first_token.get_or_init(|| self.arrived.elapsed());
        histogram!(FIRST_TOKEN, "model" => self.model.clone()).record(first_token);
        self.count_cached(cached);
    }

    /// Records the tokens that came from the prefix cache.
    pub fn count_cached(&self, cached: Tokens) {
        let _ = self.cached.set(cached);
        counter!(CACHED_TOKENS, &self.labels()).increment(cached.0 as u64);
        self.note("gen_ai.usage.cache_read.input_tokens", cached.0 as i64);
    }

    /// `gap` is the time since the same choice's last token, if there was one.
    pub fn token_generated(&self, gap: Option<Duration>) {
        self.generated.fetch_add(1, Relaxed);
        if let Some(started) = self.started.get() {
            started.tokens.increment(1);
            if let Some(gap) = gap {
                started.gaps.record(gap);
            }
        }
    }

    pub fn resumed(&self, cause: ResumeCause) {
        self.resumes.fetch_add(1, Relaxed);
        counter!(RESUMES, "cause" => cause.name()).increment(1);
        self.span.span().add_event(
            "resume",
            vec![KeyValue::new("plimsoll.cause", cause.name())],
        );
    }

    /// `finish_reason` is "stop" or "length".
    pub fn finished(&self, finish_reason: &'static str) {
        let reasons = Value::Array(vec![StringValue::from(finish_reason)].into());
        self.note("gen_ai.response.finish_reasons", reasons);
        let _ = self.outcome.set(finish_reason.to_owned());
    }

    /// A failure's message may quote the request, so only its reason and its field are kept.
    pub fn failed(&self, failure: &Failure) {
        if let Failure::InvalidField { field, .. } | Failure::InvalidImage { field, .. } = failure {
            let _ = self
                .field
                .set(field.chars().take(MAX_FIELD_CHARS).collect());
        }
        let outcome = failure.reason().to_lowercase();
        self.note("error.type", outcome.clone());
        self.span.span().set_status(Status::error(outcome.clone()));
        if self.started.get().is_none() {
            count_refusal(failure);
        }
        let _ = self.outcome.set(outcome);
    }

    /// Records the end of a request that has one result, and so no other reason to finish.
    pub fn ended_with<T>(&self, outcome: &Result<T, Failure>) {
        match outcome {
            Ok(_) => self.finished("stop"),
            Err(failure) => self.failed(failure),
        }
    }

    fn labels(&self) -> [(&'static str, String); 2] {
        [
            ("model", self.model.clone()),
            ("tenant", self.caller.tenant.name.clone()),
        ]
    }

    fn note(&self, name: &'static str, value: impl Into<Value>) {
        self.span.span().set_attribute(KeyValue::new(name, value));
    }
}

impl Drop for RequestRecord {
    fn drop(&mut self) {
        let outcome = self
            .outcome
            .take()
            .unwrap_or_else(|| "cancelled".to_owned());
        let started = self.started.get();
        let generated = self.generated.load(Relaxed);
        let span = self.span.span();
        self.note("gen_ai.usage.output_tokens", generated as i64);
        let trace = Some(span.span_context())
            .filter(|span| span.is_valid())
            .map(|span| span.trace_id());
        tracing::info!(
            target: "plimsoll::requests",
            request_id = self.caller.request_id.as_str(),
            response_id = self.caller.response_id.as_deref(),
            trace_id = trace.map(tracing::field::display),
            tenant = self.caller.tenant.name,
            model = Some(&self.model).filter(|name| !name.is_empty()),
            outcome,
            field = self.field.get(),
            prompt_tokens = started.map(|started| started.prompt.0),
            output_tokens = started.map(|_| generated),
            queued_ms = started.map(|started| started.queued.as_millis() as u64),
            cached_tokens = self.cached.get().map(|cached| cached.0),
            first_token_ms = self.first_token.get().map(|time| time.as_millis() as u64),
            total_ms = self.arrived.elapsed().as_millis() as u64,
            resumes = Some(self.resumes.load(Relaxed)).filter(|count| *count > 0),
            "request ended"
        );
        if started.is_some() {
            histogram!(REQUEST_DURATION, "model" => self.model.clone())
                .record(self.arrived.elapsed());
        }
        counter!(REQUESTS, "outcome" => outcome).increment(1);
    }
}
