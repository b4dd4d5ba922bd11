//! Every way a request can fail, and the one place that maps each to gRPC and HTTP codes.

use std::{collections::HashMap, time::Duration};

use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

const DOMAIN: &str = "plimsoll";
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// Why a request was refused or ended early.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Failure {
    #[error("{field}: {problem}")]
    InvalidField { field: String, problem: String },
    #[error("{field}: {problem}")]
    InvalidImage { field: String, problem: String },
    #[error(
        "the prompt has {}{prompt_tokens} tokens{}, but the context holds {max_context_tokens}, \
         including at least one of output; shorten the prompt to {} tokens or fewer",
        if *.counted { "" } else { "at least " },
        images_note(*.image_tokens),
        .max_context_tokens.saturating_sub(1)
    )]
    ContextLengthExceeded {
        prompt_tokens: usize,
        /// False when the prompt's size in bytes was enough to refuse it.
        counted: bool,
        image_tokens: usize,
        max_context_tokens: usize,
        shortfall: Shortfall,
    },
    /// An input to embed or to rerank is longer than the model's context.
    #[error(
        "{field} has {}{tokens} tokens, but the model takes {max_tokens}; shorten it, or set \
         `truncate_prompt_tokens` to -1",
        if *.counted { "" } else { "at least " }
    )]
    InputTooLong {
        field: String,
        tokens: usize,
        /// False when the start of the input was enough to refuse it.
        counted: bool,
        max_tokens: usize,
    },
    #[error(
        "the constraint took more work or memory than a worker allows for one; simplify it, or \
         raise --host-memory (on the CPU, --memory-limit)"
    )]
    ConstraintTooComplex,
    #[error("the API key is missing or unknown; send one as `Authorization: Bearer KEY`")]
    InvalidApiKey,
    #[error("model {asked:?} is not served here; ask for one of {served:?}")]
    ModelNotFound { asked: String, served: Vec<String> },
    #[error("model {model:?} cannot be loaded: {problem}")]
    ModelUnavailable { model: String, problem: String },
    #[error("this model has no chat template; send `prompt` instead of `messages`")]
    NoChatTemplate,
    #[error("the queue is full with {max_queue} requests; retry shortly, or raise --max-queue")]
    QueueFull { max_queue: usize },
    #[error(
        "the tenant has used its {tokens_per_minute} tokens a minute; retry in {:.1} s",
        .wait.as_secs_f32()
    )]
    RateLimited {
        tokens_per_minute: u64,
        wait: Duration,
    },
    #[error(
        "other requests and their answers leave too little of the scheduler's {limit} bytes for \
         this one; retry shortly, or raise --max-bytes-in-flight"
    )]
    TooManyBytes { limit: u64 },
    /// The request is over `--max-request-size`, or would not fit even an empty budget.
    #[error("{0}")]
    RequestTooLarge(String),
    #[error(
        "no more of the request came for {} s; send it again, or raise --read-timeout",
        .0.as_secs_f32()
    )]
    UploadStalled(Duration),
    #[error(
        "another process has held the device's memory for all of --stall-timeout: the request \
         needs {} more bytes of it, and {} are left; retry later, or free the device",
        .0.needed_bytes,
        .0.available_bytes
    )]
    OutOfMemory(Shortfall),
    #[error("no worker is ready; `plimsoll status` says why")]
    NoWorker,
    #[error("no worker is ready for model {0:?}; `plimsoll status` says why")]
    NoWorkerFor(String),
    #[error("the server is stopping; send the request again, to another")]
    Draining,
    /// A client sees this only once the request's replays are used up.
    #[error(
        "the request lost its worker more often than --max-replays allows, and may be the cause; \
         the last time, {0}"
    )]
    WorkerLost(String),
    #[error("the client read nothing for {} s, so its stream was ended", .0.as_secs_f32())]
    ClientTooSlow(Duration),
    #[error("the deadline passed before the generation ended")]
    DeadlineExceeded,
    #[error(
        "the model's logits are not finite numbers; if it runs in f16, try --dtype bf16 or f32"
    )]
    NonFiniteLogits,
    #[error("internal error: {0}")]
    Internal(String),
}

/// The memory that a request needs beyond what its worker holds, and the most that any worker has for it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Shortfall {
    pub needed_bytes: u64,
    pub available_bytes: u64,
}

/// The words that follow a prompt's length, if some of its tokens stand for images.
fn images_note(image_tokens: usize) -> String {
    if image_tokens == 0 {
        return String::new();
    }
    format!(" ({image_tokens} of them for images)")
}

impl Failure {
    pub fn invalid(field: impl Into<String>, problem: impl Into<String>) -> Self {
        Self::InvalidField {
            field: field.into(),
            problem: problem.into(),
        }
    }

    pub fn image(field: impl Into<String>, problem: impl ToString) -> Self {
        Self::InvalidImage {
            field: field.into(),
            problem: problem.to_string(),
        }
    }

    /// Quotes a client's text in a message. A long text is cut first, because escaping it could
    /// take several times its size.
    pub fn quote(text: &str) -> String {
        format!("{:?}", clip(text))
    }

    /// Says how much of a prompt's length is for its images.
    #[must_use]
    pub fn with_image_tokens(mut self, tokens: usize) -> Self {
        if let Self::ContextLengthExceeded { image_tokens, .. } = &mut self {
            *image_tokens = tokens;
        }
        self
    }

    /// Names the model that has no worker.
    #[must_use]
    pub fn with_model(self, name: &str) -> Self {
        match self {
            Self::NoWorker => Self::NoWorkerFor(name.to_owned()),
            other => other,
        }
    }

    /// Marks a prompt's length as only a lower bound.
    #[must_use]
    pub fn uncounted(mut self) -> Self {
        if let Self::ContextLengthExceeded { counted, .. } = &mut self {
            *counted = false;
        }
        self
    }

    /// The `ErrorInfo` reason: a name that programs and metrics can rely on.
    pub fn reason(&self) -> &'static str {
        let (_, reason) = self.classify();
        reason
    }

    pub fn http_status(&self) -> u16 {
        let (code, _) = self.classify();
        match code {
            _ if matches!(self, Self::UploadStalled(_)) => 408,
            Code::InvalidArgument | Code::FailedPrecondition => 400,
            Code::Unauthenticated => 401,
            Code::NotFound => 404,
            Code::OutOfRange => 413,
            Code::ResourceExhausted => 429,
            Code::Unavailable => 503,
            Code::DeadlineExceeded => 504,
            _ => 500,
        }
    }

    /// How long a client should wait before it sends the same request again. `None` if a retry
    /// cannot help.
    pub fn retry_after(&self) -> Option<Duration> {
        if let Self::RateLimited { wait, .. } = self {
            return Some(Duration::from_secs(wait.as_secs() + 1));
        }
        let (code, _) = self.classify();
        matches!(code, Code::ResourceExhausted | Code::Unavailable).then_some(RETRY_AFTER)
    }

    /// The message for the client that sent the request.
    pub fn message(&self) -> String {
        clip(&self.to_string())
    }

    /// The message for the status page, which others can read. `None` if it may quote the request.
    pub fn public_message(&self) -> Option<String> {
        match self {
            Self::InvalidField { .. }
            | Self::InvalidImage { .. }
            | Self::ModelNotFound { .. }
            | Self::WorkerLost(_)
            | Self::Internal(_) => None,
            _ => Some(self.message()),
        }
    }

    /// Reads the status with which a worker's stream failed. Returns `None` if the status comes
    /// from the connection and not from the worker.
    pub fn from_worker(status: &Status) -> Option<Self> {
        let info = status.get_details_error_info()?;
        let violation = status
            .get_details_bad_request()
            .and_then(|mut request| request.field_violations.pop());
        let mut known = vec![
            Self::DeadlineExceeded,
            Self::NonFiniteLogits,
            Self::ConstraintTooComplex,
        ];
        if let Some(violation) = violation {
            known.push(Self::image(violation.field, violation.description));
        }
        if let Some((model, problem)) = info.metadata.get("model").zip(info.metadata.get("problem"))
        {
            known.push(Self::ModelUnavailable {
                model: model.clone(),
                problem: problem.clone(),
            });
        }
        let failure = known
            .into_iter()
            .find(|failure| failure.reason() == info.reason);
        let unknown = || Self::Internal(format!("the worker said: {}", status.message()));
        Some(failure.unwrap_or_else(unknown))
    }

    fn classify(&self) -> (Code, &'static str) {
        match self {
            Self::InvalidField { .. } => (Code::InvalidArgument, "INVALID_FIELD"),
            Self::InvalidImage { .. } => (Code::InvalidArgument, "INVALID_IMAGE"),
            Self::ContextLengthExceeded { .. } | Self::InputTooLong { .. } => {
                (Code::InvalidArgument, "CONTEXT_LENGTH_EXCEEDED")
            }
            Self::ConstraintTooComplex => (Code::InvalidArgument, "CONSTRAINT_TOO_COMPLEX"),
            Self::InvalidApiKey => (Code::Unauthenticated, "INVALID_API_KEY"),
            Self::ModelNotFound { .. } => (Code::NotFound, "MODEL_NOT_FOUND"),
            Self::ModelUnavailable { .. } => (Code::Internal, "MODEL_UNAVAILABLE"),
            Self::NoChatTemplate => (Code::FailedPrecondition, "NO_CHAT_TEMPLATE"),
            Self::QueueFull { .. } => (Code::ResourceExhausted, "QUEUE_FULL"),
            Self::RateLimited { .. } => (Code::ResourceExhausted, "RATE_LIMITED"),
            Self::TooManyBytes { .. } => (Code::ResourceExhausted, "TOO_MANY_BYTES"),
            Self::RequestTooLarge(_) => (Code::OutOfRange, "REQUEST_TOO_LARGE"),
            Self::UploadStalled(_) => (Code::DeadlineExceeded, "REQUEST_TIMEOUT"),
            Self::OutOfMemory(_) => (Code::ResourceExhausted, "OUT_OF_MEMORY"),
            Self::NoWorker | Self::NoWorkerFor(_) => (Code::Unavailable, "NO_WORKER"),
            Self::Draining => (Code::Unavailable, "DRAINING"),
            // Clients and proxies retry UNAVAILABLE by themselves, which would kill more workers.
            Self::WorkerLost(_) => (Code::Aborted, "WORKER_LOST"),
            Self::ClientTooSlow(_) => (Code::Aborted, "CLIENT_TOO_SLOW"),
            Self::DeadlineExceeded => (Code::DeadlineExceeded, "DEADLINE_EXCEEDED"),
            Self::NonFiniteLogits => (Code::Internal, "NON_FINITE_LOGITS"),
            Self::Internal(_) => (Code::Internal, "INTERNAL"),
        }
    }

    /// The numbers behind the message, for programs.
    pub fn metadata(&self) -> HashMap<String, String> {
        let bytes = |shortfall: Shortfall| {
            vec![
                ("needed_bytes", shortfall.needed_bytes.to_string()),
                ("available_bytes", shortfall.available_bytes.to_string()),
            ]
        };
        let pairs = match self {
            Self::ContextLengthExceeded {
                prompt_tokens,
                max_context_tokens,
                shortfall,
                ..
            } => {
                let tokens = vec![
                    ("prompt_tokens", prompt_tokens.to_string()),
                    ("max_context_tokens", max_context_tokens.to_string()),
                    (
                        "max_prompt_tokens",
                        max_context_tokens.saturating_sub(1).to_string(),
                    ),
                ];
                [tokens, bytes(*shortfall)].concat()
            }
            Self::InputTooLong {
                tokens, max_tokens, ..
            } => vec![
                ("prompt_tokens", tokens.to_string()),
                ("max_context_tokens", max_tokens.to_string()),
                ("max_prompt_tokens", max_tokens.to_string()),
            ],
            Self::OutOfMemory(shortfall) => bytes(*shortfall),
            Self::ModelNotFound { served, .. } => vec![("served_models", clip(&served.join(",")))],
            Self::RateLimited {
                tokens_per_minute, ..
            } => {
                vec![("tokens_per_minute", tokens_per_minute.to_string())]
            }
            Self::ModelUnavailable { model, problem } => {
                vec![("model", clip(model)), ("problem", clip(problem))]
            }
            Self::QueueFull { max_queue } => vec![("max_queue", max_queue.to_string())],
            Self::TooManyBytes { limit } => vec![("max_bytes_in_flight", limit.to_string())],
            _ => Vec::new(),
        };
        pairs
            .into_iter()
            .map(|(key, value)| (key.to_owned(), value))
            .collect()
    }
}

impl From<Failure> for Status {
    fn from(failure: Failure) -> Self {
        let (code, reason) = failure.classify();
        let mut details = ErrorDetails::with_error_info(reason, DOMAIN, failure.metadata());
        if let Failure::InvalidField { field, problem } | Failure::InvalidImage { field, problem } =
            &failure
        {
            details.add_bad_request_violation(clip(field), clip(problem));
        }
        if let Some(pause) = failure.retry_after() {
            details.set_retry_info(Some(pause));
        }
        Status::with_error_details(code, failure.message(), details)
    }
}

/// Messages may quote a request, and travel in headers that clients cap at 8 KiB.
fn clip(message: &str) -> String {
    const MAX_BYTES: usize = 600;
    match message.char_indices().find(|&(at, _)| at >= MAX_BYTES) {
        Some((at, _)) => format!("{}…", &message[..at]),
        None => message.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_workers_failure_crosses_the_wire() {
        for failure in [
            Failure::image("a", "b"),
            Failure::DeadlineExceeded,
            Failure::NonFiniteLogits,
            Failure::ConstraintTooComplex,
        ] {
            assert_eq!(Failure::from_worker(&failure.clone().into()), Some(failure));
        }
        assert_eq!(Failure::from_worker(&Status::unknown("reset")), None);
    }

    #[test]
    fn a_quoted_request_cannot_outgrow_the_headers() {
        let status = Status::from(Failure::invalid("語".repeat(100_000), "語".repeat(100_000)));
        assert!(3 * status.message().len() + 2 * status.details().len() < 8192);
    }
}
