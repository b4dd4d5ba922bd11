//! What the scheduler tells Prometheus, traces and its log. None of it holds a prompt, an output or
//! a key, and no label holds anything that a client chose.

mod names;
mod record;
mod refusals;
mod scrape;

use metrics::{counter, describe_counter, describe_histogram};

use self::names::{
    ADMISSIONS, CACHED_TOKENS, FIRST_TOKEN, GENERATED_TOKENS, PROMPT_TOKENS, QUEUE_WAIT, REFUSALS,
    REQUEST_DURATION, REQUESTS, RESTARTS, RESUMES, TOKEN_GAP,
};
pub use self::{
    record::{Operation, RequestRecord, ResumeCause},
    refusals::{count_refusal, refusals},
    scrape::render,
};

/// Describes the metrics. The series that alerts watch start at 0, because Prometheus sees no
/// increase in a series' first value.
pub fn describe() {
    describe_counter!(
        REQUESTS,
        "Requests to generate that have ended, by outcome."
    );
    describe_counter!(ADMISSIONS, "Requests that a worker took.");
    describe_counter!(
        REFUSALS,
        "Requests that failed before a worker took them, by reason."
    );
    describe_counter!(
        RESUMES,
        "Times that a stream left its worker and went back to the queue, by cause."
    );
    describe_counter!(
        RESTARTS,
        "Times that plimsoll serve started a worker again."
    );
    describe_counter!(
        PROMPT_TOKENS,
        "Prompt tokens of the requests that workers took."
    );
    describe_counter!(GENERATED_TOKENS, "Tokens generated.");
    describe_counter!(
        CACHED_TOKENS,
        "Prompt tokens that came from the prefix cache."
    );
    describe_histogram!(QUEUE_WAIT, "Time spent waiting for a worker with room.");
    describe_histogram!(
        FIRST_TOKEN,
        "Time from a request's arrival to its first token."
    );
    describe_histogram!(TOKEN_GAP, "Time from one token of a stream to the next.");
    describe_histogram!(
        REQUEST_DURATION,
        "Time from arrival to the end, for requests that a worker took."
    );
    for outcome in [
        "stop",
        "length",
        "cancelled",
        "out_of_memory",
        "no_worker",
        "worker_lost",
        "non_finite_logits",
        "internal",
    ] {
        counter!(REQUESTS, "outcome" => outcome).increment(0);
    }
    for reason in [
        "queue_full",
        "rate_limited",
        "too_many_bytes",
        "request_too_large",
        "out_of_memory",
        "no_worker",
        "context_length_exceeded",
    ] {
        counter!(REFUSALS, "reason" => reason).increment(0);
    }
    for cause in [
        ResumeCause::WorkerLost,
        ResumeCause::HandedBack,
        ResumeCause::Displaced,
    ] {
        counter!(RESUMES, "cause" => cause.name()).increment(0);
    }
    counter!(RESTARTS).increment(0);
}

pub fn worker_restarted() {
    counter!(RESTARTS).increment(1);
}
