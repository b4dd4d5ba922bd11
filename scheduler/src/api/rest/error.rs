//! An HTTP error, and OpenAI's body for it.

use std::time::Duration;

use axum::{
    Json,
    http::{StatusCode, Uri, header},
    response::{IntoResponse, Response},
};
use plimsoll_proto::Failure;
use serde_json::{Value, json};

pub struct Error {
    pub status: StatusCode,
    pub code: String,
    pub message: String,
    /// The tokens of a prompt that is too long, and those of the context. Clients know this error by
    /// a phrase in its message, which differs from API to API.
    pub too_long: Option<(usize, usize)>,
    param: Option<String>,
    retry_after: Option<Duration>,
}

impl Error {
    pub fn new(status: StatusCode, code: &str, message: impl Into<String>) -> Self {
        Self {
            status,
            code: code.to_owned(),
            message: message.into(),
            too_long: None,
            param: None,
            retry_after: None,
        }
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        let message = match self.too_long {
            Some((_, context)) => {
                let phrase = format!("This model's maximum context length is {context} tokens");
                format!("{phrase}: {}", self.message)
            }
            None => self.message.clone(),
        };
        json!({"error": {
            "message": message,
            "type": kind,
            "param": self.param,
            "code": self.code,
        }})
    }

    pub fn with_body(&self, body: Value) -> Response {
        let retry_after = self
            .retry_after
            .map(|pause| [(header::RETRY_AFTER, pause.as_secs())]);
        (self.status, retry_after, Json(body)).into_response()
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let status = StatusCode::from_u16(failure.http_status())
            .unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let param = match &failure {
            Failure::InvalidField { field, .. } | Failure::InvalidImage { field, .. } => {
                Some(field.chars().take(200).collect())
            }
            Failure::ModelNotFound { .. } => Some("model".to_owned()),
            _ => None,
        };
        let too_long = match failure {
            Failure::ContextLengthExceeded {
                prompt_tokens,
                max_context_tokens,
                ..
            } => Some((prompt_tokens, max_context_tokens)),
            Failure::InputTooLong {
                tokens, max_tokens, ..
            } => Some((tokens, max_tokens)),
            _ => None,
        };
        Self {
            too_long,
            param,
            retry_after: failure.retry_after(),
            ..Self::new(status, &failure.reason().to_lowercase(), failure.message())
        }
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        self.with_body(self.body())
    }
}

pub async fn no_such_route(uri: Uri) -> Error {
    const ROUTES: [&str; 7] = [
        "chat/completions",
        "completions",
        "responses",
        "messages",
        "embeddings",
        "rerank",
        "models",
    ];
    let path = uri.path().trim_end_matches('/');
    let meant = ROUTES
        .into_iter()
        .find(|route| path.ends_with(&format!("/{route}")));
    let message = match meant {
        Some(route) => format!(
            "there is no such route; call /v1/{route}, for which a base URL ends in /v1 for \
             OpenAI's clients, and has no path for Anthropic's"
        ),
        None => format!(
            "there is no such route; the APIs have /v1/{}",
            ROUTES.join(", /v1/")
        ),
    };
    Error::new(StatusCode::NOT_FOUND, "unknown_url", message)
}

pub async fn no_such_method() -> Error {
    Error::new(
        StatusCode::METHOD_NOT_ALLOWED,
        "method_not_allowed",
        "this route takes only the methods in the Allow header",
    )
}
