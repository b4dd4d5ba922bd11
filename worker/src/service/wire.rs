//! Conversions between the engine's types and the protocol's.

use plimsoll_plan::{cost::MemoryPlan, text::TextFiles, units::Tokens};
use plimsoll_proto::{
    Failure,
    v1::{self as public, FinishReason},
    worker::v1::{self as proto, generate_response::Event as WireEvent},
};
use prost::Message;
use tonic::Status;

use crate::engine::{
    Event, Report,
    batcher::{Job, Progress},
    runner::Runner,
    sampling::Sampling,
};

/// What stays true of a worker for its whole life.
pub struct Identity {
    /// An encoded `Description`.
    pub(super) description: Vec<u8>,
    status: public::WorkerStatus,
    plan: MemoryPlan,
    vocab_size: usize,
}

impl Identity {
    pub fn new(name: &str, text: TextFiles, runner: &Runner) -> Self {
        let (plan, vocab_size, defaults) = (runner.plan.clone(), runner.config.vocab_size, text.defaults);
        let model = proto::Model {
            name: name.to_owned(),
            tokenizer_json: text.tokenizer_json.into_bytes(),
            chat_template: text.chat_template,
            special_tokens: text.special_tokens.into_iter().collect(),
            vocab_size: vocab_size as u32,
            end_token_ids: defaults
                .end_token_ids
                .into_iter()
                .filter(|&id| (id as usize) < vocab_size)
                .collect(),
            sampling: Some(public::Sampling {
                temperature: defaults.temperature,
                top_k: defaults.top_k,
                top_p: defaults.top_p,
                seed: 0,
            }),
            max_tokens: defaults.max_tokens,
        };
        let max_context_tokens = plan.max_context.0 as u32;
        let description = proto::Description {
            model: Some(model),
            page_tokens: plan.page_size.get() as u32,
            page_bytes: plan.page_bytes.0,
            max_context_tokens,
        };
        let status = public::WorkerStatus {
            pid: std::process::id(),
            device: runner.device.name.to_string(),
            backend: runner.backend_name(),
            dtype: runner.dtype.to_string(),
            max_context_tokens,
            kv_cache_tokens: plan.page_size.tokens_in(plan.pages).0 as u64,
            ..Default::default()
        };
        Self { description: description.encode_to_vec(), status, plan, vocab_size }
    }

    /// Schedulers validate requests, but one bad token id would poison a card for every stream,
    /// so the worker trusts nobody.
    pub(super) fn job(&self, request: proto::GenerateRequest) -> Result<Job, Failure> {
        let proto::GenerateRequest { token_ids: tokens, max_tokens, stop_token_ids, sampling, .. } = request;
        if tokens.is_empty() || tokens.iter().any(|&id| id as usize >= self.vocab_size) {
            return Err(Failure::invalid(
                "token_ids",
                format!("must be one or more ids below {}", self.vocab_size),
            ));
        }
        let (max_length, context) = (Tokens(tokens.len() + max_tokens as usize), self.plan.max_context);
        if max_tokens == 0 || max_length > context {
            return Err(Failure::invalid(
                "max_tokens",
                format!("must be positive and, with the prompt, fit {context}"),
            ));
        }
        let usable = |given: &public::Sampling| {
            given.temperature.is_finite()
                && given.temperature >= 0.0
                && given.top_p > 0.0
                && given.top_p <= 1.0
        };
        let public::Sampling { temperature, top_k, top_p, seed } =
            sampling.filter(usable).ok_or_else(|| {
                Failure::invalid("sampling", "needs a temperature of 0 or more, and a top_p in (0, 1]")
            })?;
        let sampling = Sampling { temperature, top_k: top_k as usize, top_p, seed };
        Ok(Job { tokens, max_length, stop_tokens: stop_token_ids, sampling })
    }

    pub(super) fn report(&self, report: &Report) -> proto::WatchResponse {
        let tokens = |pages| self.plan.page_size.tokens_in(pages).0 as u64;
        let memory = public::Memory {
            limit_bytes: self.plan.room.limit.0,
            used_bytes: report.usage.used.0,
            peak_bytes: report.usage.peak.0,
            planned_peak_bytes: self.plan.peak().0,
            free_bytes: report.usage.free.0,
            weights_bytes: report.weights.0,
            kv_cache_bytes: report.kv_cache.0,
        };
        proto::WatchResponse {
            serial: report.counters.reports,
            spare_pages: report.spare_pages.0 as u32,
            usable_pages: report.usable_pages.0 as u32,
            spare_sequences: report.spare_sequences as u32,
            leases: report.leases.iter().map(|lease| lease.0).collect(),
            status: Some(public::WorkerStatus {
                kv_cache_used_tokens: tokens(report.held_pages),
                kv_cache_available_tokens: tokens(report.usable_pages),
                prefix_cache_tokens: tokens(report.cached_pages),
                requests_running: report.leases.len() as u32,
                requests_accepted: report.counters.accepted,
                steps: report.counters.steps,
                preemptions: report.preemptions,
                oom_recoveries: report.counters.oom_recoveries,
                memory: Some(memory),
                ..self.status.clone()
            }),
        }
    }
}

pub(super) fn event(event: Event) -> Result<proto::GenerateResponse, Status> {
    let event = match event {
        Event::Accepted => WireEvent::Accepted(proto::Accepted {}),
        Event::Declined => WireEvent::Declined(proto::Declined {}),
        Event::Progress(progress, cached) => {
            let (id, finish) = match progress {
                Progress::Token(id) => (id, FinishReason::Unspecified),
                Progress::StopToken(id) => (id, FinishReason::StopToken),
                Progress::LastToken(id) => (id, FinishReason::Length),
                Progress::NonFiniteLogits => return Err(Failure::NonFiniteLogits.into()),
            };
            WireEvent::Token(proto::Token { id, finish: finish.into(), cached_tokens: cached.0 as u32 })
        }
        Event::DeadlineExceeded => return Err(Failure::DeadlineExceeded.into()),
    };
    Ok(proto::GenerateResponse { event: Some(event) })
}
