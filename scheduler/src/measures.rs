//! Every Prometheus metric of the scheduler. No label holds anything that a client chose.

use std::time::Duration;

use metrics::{counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram};
use plimsoll_plan::units::Tokens;
use plimsoll_proto::{
    Failure,
    v1::{GetStatusResponse, WorkerStatus},
};

use crate::stream::FinishReason;

const REQUESTS: &str = "plimsoll_requests_total";
const PROMPT_TOKENS: &str = "plimsoll_prompt_tokens_total";
const GENERATED_TOKENS: &str = "plimsoll_generated_tokens_total";
const CACHED_TOKENS: &str = "plimsoll_cached_tokens_total";
const RECOVERIES: &str = "plimsoll_oom_recoveries_total";
const PREEMPTIONS: &str = "plimsoll_preemptions_total";
const QUEUE_WAIT: &str = "plimsoll_queue_wait_seconds";
const FIRST_TOKEN: &str = "plimsoll_time_to_first_token_seconds";
const WAITING: &str = "plimsoll_requests_waiting";
const RUNNING: &str = "plimsoll_requests_running";
const WORKER_READY: &str = "plimsoll_worker_ready";
const KV_USAGE: &str = "plimsoll_kv_cache_usage_ratio";
const MEMORY: &str = "plimsoll_device_memory_bytes";
const IN_FLIGHT: &str = "plimsoll_bytes_in_flight";

pub fn describe() {
    describe_counter!(REQUESTS, "Requests to generate that have ended, by outcome.");
    describe_counter!(PROMPT_TOKENS, "Prompt tokens of the requests that workers took.");
    describe_counter!(GENERATED_TOKENS, "Tokens generated.");
    describe_counter!(CACHED_TOKENS, "Prompt tokens that came from the prefix cache.");
    describe_counter!(RECOVERIES, "Failed allocations that a worker recovered from.");
    describe_counter!(PREEMPTIONS, "Times that a sequence gave up its KV pages.");
    describe_histogram!(QUEUE_WAIT, "Time spent waiting for a worker with room.");
    describe_histogram!(FIRST_TOKEN, "Time from a request's arrival to its first token.");
    describe_gauge!(WAITING, "Requests in the queue.");
    describe_gauge!(RUNNING, "Requests placed on workers.");
    describe_gauge!(IN_FLIGHT, "What large requests that are arriving, and images, hold in the scheduler.");
    describe_gauge!(WORKER_READY, "1 if the worker takes requests.");
    describe_gauge!(KV_USAGE, "The share of a worker's largest KV cache that running requests hold.");
    describe_gauge!(MEMORY, "A worker's device memory, by kind.");
}

pub fn request_started(prompt: Tokens, queued: Duration) {
    counter!(PROMPT_TOKENS).increment(prompt.0 as u64);
    histogram!(QUEUE_WAIT).record(queued);
}

pub fn prompt_computed(cached: Tokens, since_arrival: Duration) {
    counter!(CACHED_TOKENS).increment(cached.0 as u64);
    histogram!(FIRST_TOKEN).record(since_arrival);
}

pub fn token_generated() {
    counter!(GENERATED_TOKENS).increment(1);
}

/// Counts a request exactly once: by its ending, or as cancelled if it is dropped without one.
pub struct Tally(&'static str);

impl Tally {
    pub fn open() -> Self {
        Self("cancelled")
    }

    pub fn close(mut self, ending: Result<&FinishReason, &Failure>) {
        self.0 = match ending {
            Ok(FinishReason::Length) => "length",
            Ok(_) => "stop",
            Err(failure) => failure.reason(),
        };
    }

    /// Each of the request's prompts has a tally of its own from here on.
    pub fn hand_over(self) {
        std::mem::forget(self);
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        counter!(REQUESTS, "outcome" => self.0.to_lowercase()).increment(1);
    }
}

/// Sets the metrics that are read from state rather than counted. Call it before each scrape.
pub fn observe(status: &GetStatusResponse) {
    gauge!(WAITING).set(status.requests_waiting);
    gauge!(RUNNING).set(status.requests_running);
    gauge!(IN_FLIGHT).set(status.bytes_in_flight as f64);
    for worker in &status.workers {
        let name = || worker.name.clone();
        gauge!(WORKER_READY, "worker" => name()).set(u8::from(worker.ready));
        gauge!(KV_USAGE, "worker" => name())
            .set(worker.kv_cache_used_tokens as f64 / worker.kv_cache_tokens.max(1) as f64);
        let memory = worker.memory.unwrap_or_default();
        for (kind, bytes) in [
            ("limit", memory.limit_bytes),
            ("used", memory.used_bytes),
            ("peak", memory.peak_bytes),
            ("planned_peak", memory.planned_peak_bytes),
            ("free", memory.free_bytes),
            ("weights", memory.weights_bytes),
            ("kv_cache", memory.kv_cache_bytes),
            ("offloaded", memory.offloaded_bytes),
            ("images", memory.image_bytes),
        ] {
            gauge!(MEMORY, "worker" => name(), "kind" => kind).set(bytes as f64);
        }
    }
}

/// Counts what a worker has done between two of its reports. After a lost connection, `earlier` is all zeros.
pub fn worker_reported(earlier: &WorkerStatus, now: &WorkerStatus) {
    counter!(PREEMPTIONS, "worker" => now.name.clone())
        .increment(now.preemptions.saturating_sub(earlier.preemptions));
    counter!(RECOVERIES, "worker" => now.name.clone())
        .increment(now.oom_recoveries.saturating_sub(earlier.oom_recoveries));
}
