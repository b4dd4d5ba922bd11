//! Reads Plimsoll's own requests to embed and to rerank.

use plimsoll_proto::{Failure, v1 as proto};
use plimsoll_units::Bytes;

use crate::{
    api::grpc_call::{caller, deadline},
    request::{EmbedInput, EmbedRequest, RerankRequest},
    scheduler::PoolingCall,
};

/// A float takes 4 bytes, in a buffer that may grow to twice its contents.
const BYTES_PER_NUMBER: Bytes = Bytes(8);

pub fn call<T>(call: &tonic::Request<T>) -> Result<PoolingCall, Failure> {
    Ok(PoolingCall {
        caller: caller(call)?,
        deadline: deadline(call),
        bytes_per_number: BYTES_PER_NUMBER,
    })
}

pub fn embed(request: proto::EmbedRequest) -> Result<EmbedRequest, Failure> {
    let mut inputs = Vec::new();
    for (index, input) in request.inputs.into_iter().enumerate() {
        if input.token_ids.is_empty() {
            inputs.push(EmbedInput::Text(input.text));
        } else if input.text.is_empty() {
            inputs.push(EmbedInput::TokenIds(input.token_ids));
        } else {
            let problem = "has both `text` and `token_ids`; set only one";
            return Err(Failure::invalid(format!("inputs[{index}]"), problem));
        }
    }
    Ok(EmbedRequest {
        model: request.model,
        inputs,
        dimensions: request.dimensions,
        prompt_name: request.prompt_name,
        settings: request.settings.unwrap_or_default(),
    })
}

pub fn rerank(request: proto::RerankRequest) -> RerankRequest {
    RerankRequest {
        model: request.model,
        query: request.query,
        documents: request.documents.into(),
        top_n: request.top_n,
        settings: request.settings.unwrap_or_default(),
    }
}
