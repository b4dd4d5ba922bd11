//! Plimsoll's own gRPC service, `plimsoll.v1.Inference`.

mod request;
mod response;
mod retrieval;
mod whole;

use std::sync::Arc;

use futures::{StreamExt, stream::BoxStream};
use plimsoll_proto::v1::{self as proto, inference_server::Inference};
use tonic::{Request, Response, Status};

use super::{
    grpc_call::{caller, deadline},
    grpc_entry::charged_response,
};
use crate::scheduler::Scheduler;

pub struct Service(pub Arc<Scheduler>);

#[tonic::async_trait]
impl Inference for Service {
    type GenerateStream = BoxStream<'static, Result<proto::GenerateResponse, Status>>;

    async fn generate(
        &self,
        call: Request<proto::GenerateRequest>,
    ) -> Result<Response<Self::GenerateStream>, Status> {
        let caller = caller(&call)?;
        let deadline = deadline(&call);
        let request = request::generate(call.into_inner());
        let generation = self.0.generate(caller, request, deadline).await?;
        let context = generation.request;
        let responses = generation
            .events
            .map(move |event| Ok(response::event(event?, &context)));
        Ok(Response::new(responses.boxed()))
    }

    async fn generate_whole(
        &self,
        call: Request<proto::GenerateRequest>,
    ) -> Result<Response<proto::GenerateWholeResponse>, Status> {
        let caller = caller(&call)?;
        let deadline = deadline(&call);
        let request = request::generate(call.into_inner());
        let mut generation = self.0.generate(caller, request, deadline).await?;
        let whole = whole::gather(&mut generation).await?;
        Ok(charged_response(whole, generation.answer_charge))
    }

    async fn estimate(
        &self,
        call: Request<proto::GenerateRequest>,
    ) -> Result<Response<proto::EstimateResponse>, Status> {
        let caller = caller(&call)?;
        let request = request::generate(call.into_inner())?;
        let estimate = self.0.estimate(&caller, request).await?;
        Ok(Response::new(response::estimate(estimate)))
    }

    async fn tokenize(
        &self,
        call: Request<proto::TokenizeRequest>,
    ) -> Result<Response<proto::TokenizeResponse>, Status> {
        let caller = caller(&call)?;
        let (model, input) = request::tokenize(call.into_inner())?;
        let (ids, charge) = self.0.tokenize(&caller, &model, input).await?;
        let token_ids = ids.into_iter().map(|id| id as i32).collect();
        Ok(charged_response(
            proto::TokenizeResponse { token_ids },
            charge,
        ))
    }

    async fn detokenize(
        &self,
        call: Request<proto::DetokenizeRequest>,
    ) -> Result<Response<proto::DetokenizeResponse>, Status> {
        let caller = caller(&call)?;
        let proto::DetokenizeRequest { model, token_ids } = call.into_inner();
        let (text, charge) = self.0.detokenize(&caller, &model, token_ids).await?;
        Ok(charged_response(proto::DetokenizeResponse { text }, charge))
    }

    async fn embed(
        &self,
        call: Request<proto::EmbedRequest>,
    ) -> Result<Response<proto::EmbedResponse>, Status> {
        let pooling_call = retrieval::call(&call)?;
        let request = retrieval::embed(call.into_inner());
        let (response, charge) = self.0.embed(pooling_call, request).await?;
        Ok(charged_response(response, charge))
    }

    async fn rerank(
        &self,
        call: Request<proto::RerankRequest>,
    ) -> Result<Response<proto::RerankResponse>, Status> {
        let pooling_call = retrieval::call(&call)?;
        let request = retrieval::rerank(call.into_inner());
        let (response, charge) = self.0.rerank(pooling_call, Ok(request)).await?;
        Ok(charged_response(response, charge))
    }

    async fn get_status(
        &self,
        _: Request<proto::GetStatusRequest>,
    ) -> Result<Response<proto::GetStatusResponse>, Status> {
        Ok(Response::new(self.0.status()))
    }
}
