//! Reads a request to rerank, and writes the documents in their new order.

use std::sync::Arc;

use axum::response::Response;
use plimsoll_proto::Failure;
use plimsoll_units::Bytes;
use serde::Serialize;

use super::{Usage, reply_with, settings};
use crate::{
    access::Caller,
    api::{
        http_api::Api,
        json::{Fields, Json},
    },
    request::{MAX_POOLED_INPUTS, RerankRequest},
    scheduler::PoolingCall,
};

/// A score comes with an index and the names of its fields.
const BYTES_PER_SCORE: Bytes = Bytes(256);

pub struct Request {
    rerank: RerankRequest,
    returns_documents: bool,
}

#[derive(Serialize)]
struct Body {
    id: String,
    model: String,
    results: Vec<Ranked>,
    usage: Usage,
}

#[derive(Serialize)]
struct Ranked {
    index: u32,
    relevance_score: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    document: Option<Document>,
}

#[derive(Serialize)]
struct Document {
    text: String,
}

pub fn read(fields: &mut Fields) -> Result<Request, Failure> {
    let documents = fields.need("documents", |list| {
        list.short_list(MAX_POOLED_INPUTS, document)
    })?;
    let rerank = RerankRequest {
        model: fields.or_default("model", Json::text)?,
        query: fields.need("query", Json::text)?,
        documents: documents.into(),
        top_n: fields.or_default("top_n", Json::ceiling)?,
        settings: settings(fields)?,
    };
    Ok(Request {
        rerank,
        returns_documents: fields.get("return_documents", Json::flag)?.unwrap_or(true),
    })
}

fn document(json: &Json) -> Result<String, Failure> {
    if json.is_text() {
        return json.text();
    }
    let fields = json.object();
    let mut fields = fields.map_err(|_| json.must_be("a string, or an object with a `text`"))?;
    fields.need("text", Json::text)
}

pub async fn respond(
    api: &Api,
    mut caller: Caller,
    request: Result<Request, Failure>,
) -> Result<Response, Failure> {
    let id = format!("rerank-{:032x}", rand::random::<u128>());
    caller.response_id = Some(id.clone());
    let call = PoolingCall {
        caller,
        deadline: None,
        bytes_per_number: BYTES_PER_SCORE,
    };
    let to_return = match &request {
        Ok(request) if request.returns_documents => Arc::clone(&request.rerank.documents),
        _ => Arc::default(),
    };
    let request = request.map(|request| request.rerank);
    let (response, mut charge) = api.scheduler.rerank(call, request).await?;

    let mut results = Vec::new();
    for ranked in response.results {
        let text = to_return.get(ranked.index as usize);
        charge.add(text.map_or(Bytes(0), |text| returned_size(text)))?;
        results.push(Ranked {
            index: ranked.index,
            relevance_score: ranked.relevance_score,
            document: text.map(|text| Document { text: text.clone() }),
        });
    }
    let body = Body {
        id,
        model: response.model,
        results,
        usage: Usage::new(response.prompt_tokens),
    };
    reply_with(api, body, charge).await
}

/// A text is copied, and then written to a buffer that may grow to twice its contents. An escaped
/// character takes up to six bytes there.
fn returned_size(text: &str) -> Bytes {
    let is_escaped = |byte: &u8| matches!(byte, ..b' ' | b'"' | b'\\');
    let escaped = text.bytes().filter(is_escaped).count();
    Bytes(3) * text.len() + Bytes(10) * escaped
}
