//! OpenAI's error body.

use std::time::Duration;

use axum::{
    Json,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use plimsoll_proto::Failure;
use serde_json::{Value, json};

pub struct Error {
    status: StatusCode,
    code: String,
    message: String,
    param: Option<String>,
    retry_after: Option<Duration>,
}

impl Error {
    pub fn new(status: StatusCode, code: &str, message: impl Into<String>) -> Self {
        Self {
            status,
            code: code.to_owned(),
            message: message.into(),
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
        json!({"error": {
            "message": self.message,
            "type": kind,
            "param": self.param,
            "code": self.code,
        }})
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
        Self {
            param,
            retry_after: failure.retry_after(),
            ..Self::new(status, &failure.reason().to_lowercase(), failure.message())
        }
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let retry_after = self
            .retry_after
            .map(|pause| [(header::RETRY_AFTER, pause.as_secs())]);
        (self.status, retry_after, Json(self.body())).into_response()
    }
}

pub async fn no_such_route() -> Error {
    let message = "there is no such route; the API has /v1/chat/completions, /v1/completions \
                   and /v1/models, so a base URL ends in /v1";
    Error::new(StatusCode::NOT_FOUND, "unknown_url", message)
}

pub async fn no_such_method() -> Error {
    Error::new(
        StatusCode::METHOD_NOT_ALLOWED,
        "method_not_allowed",
        "this route takes only the methods in the Allow header",
    )
}
