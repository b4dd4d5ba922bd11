//! The headers that Plimsoll adds to a response, and the origins that may read them.

use std::time::Duration;

use axum::{
    Router,
    http::{HeaderName, HeaderValue, Uri, header},
    response::Response,
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use plimsoll_proto::REQUEST_ID;
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, CorsLayer};

pub const IGNORED_FIELDS: HeaderName = HeaderName::from_static("x-plimsoll-ignored-fields");
pub const MAX_TOKENS: HeaderName = HeaderName::from_static("x-plimsoll-max-tokens");
pub const WARNING: HeaderName = HeaderName::from_static("x-plimsoll-warning");
/// Proxies allow about 4 KiB for all of a response's headers.
const MAX_HEADER_BYTES: usize = 2000;
const NOT_IN_A_NAME: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'_')
    .remove(b'-')
    .remove(b'.')
    .remove(b'[')
    .remove(b']');

pub fn with_cors(routes: Router, origins: Vec<HeaderValue>) -> Router {
    if origins.is_empty() {
        return routes;
    }
    let allowed = if origins.iter().any(|origin| origin == "*") {
        AllowOrigin::any()
    } else {
        origins.into()
    };
    let cors = CorsLayer::new()
        .allow_origin(allowed)
        .allow_methods(AllowMethods::mirror_request())
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers([
            IGNORED_FIELDS,
            MAX_TOKENS,
            WARNING,
            header::RETRY_AFTER,
            HeaderName::from_static(REQUEST_ID),
        ])
        .max_age(Duration::from_secs(600));
    routes.layer(cors)
}

/// Reads `*`, or an origin as a browser would send it.
pub fn cors_origin(text: &str) -> Result<HeaderValue, String> {
    let origin = text.trim().trim_end_matches('/').to_ascii_lowercase();
    let is_origin = origin
        .parse()
        .is_ok_and(|uri: Uri| uri.scheme().is_some() && uri.path() == "/" && !origin.contains('*'));
    let usual_port = if origin.starts_with("https:") {
        ":443"
    } else {
        ":80"
    };
    let without_port = origin.strip_suffix(usual_port).unwrap_or(&origin);
    match without_port.parse() {
        Ok(header) if is_origin || origin == "*" => Ok(header),
        _ => Err(format!(
            "{text:?} is not an origin; write one like https://app.example.com, or *"
        )),
    }
}

/// Adds headers to a response, except those with an empty value.
pub fn with_headers(
    mut response: Response,
    headers: impl IntoIterator<Item = (HeaderName, String)>,
) -> Response {
    for (name, value) in headers {
        if !value.is_empty()
            && let Ok(value) = HeaderValue::try_from(value)
        {
            response.headers_mut().append(name, value);
        }
    }
    response
}

/// Lists as many of the fields as fit a header. A client chose their names, so they are escaped.
pub fn field_list(fields: &[String]) -> String {
    const SEPARATOR: &str = ", ";
    let mut bytes_left = MAX_HEADER_BYTES;
    let mut names = Vec::new();
    for field in fields {
        let name = utf8_percent_encode(field, NOT_IN_A_NAME).to_string();
        if let Some(left) = bytes_left.checked_sub(name.len() + SEPARATOR.len()) {
            bytes_left = left;
            names.push(name);
        }
    }
    names.join(SEPARATOR)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn origins_are_read_as_people_write_them() {
        for text in [
            "https://app.example",
            " https://App.Example/ ",
            "https://app.example:443",
        ] {
            assert_eq!(cors_origin(text).unwrap(), "https://app.example");
        }
        assert_eq!(
            cors_origin("http://localhost:3000").unwrap(),
            "http://localhost:3000"
        );
        for text in [
            "app.example",
            "https://app.example/chat",
            "https://*.example",
            "",
        ] {
            assert!(cors_origin(text).is_err(), "{text}");
        }
    }
}
