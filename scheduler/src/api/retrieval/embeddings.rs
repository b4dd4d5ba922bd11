//! Reads a request for embeddings, and writes them as floats or in base64.

use axum::response::Response;
use base64::{Engine, prelude::BASE64_STANDARD};
use plimsoll_proto::{Failure, v1::Embedding};
use plimsoll_units::Bytes;
use serde::Serialize;

use super::{Usage, reply_with, settings};
use crate::{
    access::Caller,
    api::{
        http_api::Api,
        json::{Fields, Json},
        settings::renamed,
    },
    request::{EmbedInput, EmbedRequest, MAX_POOLED_INPUTS},
    scheduler::PoolingCall,
};

#[derive(Clone, Copy, Default)]
pub enum Encoding {
    #[default]
    Float,
    /// The bytes of the f32 numbers, in little-endian order. OpenAI's own clients ask for this.
    Base64,
}

#[derive(Serialize)]
struct Body {
    object: &'static str,
    data: Vec<Item>,
    model: String,
    usage: Usage,
}

#[derive(Serialize)]
struct Item {
    object: &'static str,
    index: usize,
    embedding: Encoded,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Encoded {
    Floats(Vec<f32>),
    Base64(String),
}

impl Encoding {
    fn read(json: &Json) -> Result<Self, Failure> {
        match json.text()?.as_str() {
            "float" => Ok(Self::Float),
            "base64" => Ok(Self::Base64),
            _ => Err(json.must_be(r#""float" or "base64""#)),
        }
    }

    /// A number takes up to 17 characters, or under 6 in base64. The buffer that they are written to
    /// may grow to twice its contents.
    fn bytes_per_number(self) -> Bytes {
        match self {
            Self::Float => Bytes(2 * 17),
            Self::Base64 => Bytes(2 * 6),
        }
    }

    fn encode(self, Embedding { values }: Embedding) -> Encoded {
        match self {
            Self::Float => Encoded::Floats(values),
            Self::Base64 => {
                let bytes = values.iter().flat_map(|number| number.to_le_bytes());
                Encoded::Base64(BASE64_STANDARD.encode(Vec::from_iter(bytes)))
            }
        }
    }
}

pub fn read(fields: &mut Fields) -> Result<(EmbedRequest, Encoding), Failure> {
    fields.refuse(&[("add_special_tokens", "true")])?;
    let request = EmbedRequest {
        model: fields.or_default("model", Json::text)?,
        inputs: fields.need("input", inputs)?,
        dimensions: fields.get("dimensions", Json::int)?,
        prompt_name: fields.get("prompt_name", Json::text)?,
        settings: settings(fields)?,
    };
    Ok((
        request,
        fields.or_default("encoding_format", Encoding::read)?,
    ))
}

fn inputs(json: &Json) -> Result<Vec<EmbedInput>, Failure> {
    json.texts_or_token_ids(MAX_POOLED_INPUTS, EmbedInput::Text, EmbedInput::TokenIds)
}

pub async fn respond(
    api: &Api,
    caller: Caller,
    request: Result<(EmbedRequest, Encoding), Failure>,
) -> Result<Response, Failure> {
    let encoding = request.as_ref().map(|(_, encoding)| *encoding);
    let encoding = encoding.unwrap_or_default();
    let call = PoolingCall {
        caller,
        deadline: None,
        bytes_per_number: encoding.bytes_per_number(),
    };
    let request = request.map(|(request, _)| request);
    let embedded = api.scheduler.embed(call, request).await;
    let (response, charge) =
        embedded.map_err(|failure| renamed(failure, &[("inputs", "input".to_owned())]))?;

    let item = |(index, embedding)| Item {
        object: "embedding",
        index,
        embedding: encoding.encode(embedding),
    };
    let embeddings = response.embeddings.into_iter();
    let body = Body {
        object: "list",
        data: embeddings.enumerate().map(item).collect(),
        model: response.model,
        usage: Usage::new(response.prompt_tokens),
    };
    reply_with(api, body, charge).await
}
