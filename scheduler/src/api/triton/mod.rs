//! KServe v2 over gRPC, with Triton's streams and the tensors of its language-model backends. The
//! routes in [`http`] translate their calls into those of this service.

mod generate;
mod http;
mod incoming;
mod logprobs;
mod request;
mod response;
mod tensors;

use std::sync::Arc;

use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use plimsoll_proto::{
    Failure,
    kserve::{
        self as proto, grpc_inference_service_server::GrpcInferenceService,
        repository_index_response::ModelIndex,
    },
};
use prost::Message;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Response, Status, Streaming};

pub(super) use self::http::{ROOT, probes, refusal, routes};
use self::{
    incoming::Received,
    request::{MAX_ID_BYTES, Options},
    response::Reply,
    tensors::{VERSION, check_version},
};
use super::{
    chunks::Chunks,
    grpc_call::{caller, deadline},
    grpc_entry::{Handoff, charged_response},
    grpc_upload::Upload,
};
use crate::{access::Caller, request::Lane, scheduler::Scheduler};

/// Later requests on a stream are not read until one of these has ended.
const MAX_REQUESTS_ON_A_STREAM: usize = 1024;

type Answer<T> = Result<Response<T>, Status>;

#[derive(Clone)]
pub struct Service(pub Arc<Scheduler>);

impl Service {
    /// The name of the served model, if that is the one asked for.
    fn model(&self, name: &str, version: &str) -> Result<String, Failure> {
        check_version(version)?;
        Ok(self.0.fleet.model(name)?.name().to_owned())
    }

    fn is_ready(&self) -> bool {
        *self.0.fleet.readiness().borrow()
    }

    fn is_model_ready(&self, name: &str) -> bool {
        let models = self.0.models();
        let has_worker = models
            .iter()
            .any(|model| model.name == name && model.workers_ready > 0);
        self.is_ready() && has_worker
    }

    fn index(&self, only_ready: bool) -> Vec<ModelIndex> {
        let mut models = Vec::new();
        for model in self.0.models() {
            let ready = self.is_ready() && model.workers_ready > 0;
            if only_ready && !ready {
                continue;
            }
            let state = if ready { "READY" } else { "UNAVAILABLE" };
            models.push(ModelIndex {
                name: model.name,
                version: VERSION.to_owned(),
                state: state.to_owned(),
            });
        }
        models
    }

    /// A call that could not be read is passed on too, so that its refusal is logged and counted.
    async fn enqueue(
        &self,
        caller: Caller,
        call: Result<proto::ModelInferRequest, Failure>,
        on_a_stream: bool,
        deadline: Option<Instant>,
    ) -> Result<Reply, Failure> {
        let scheduler = &self.0;
        let lane = Lane::for_text(call.as_ref().map_or(0, Message::encoded_len));
        let mut charge = scheduler.in_flight.for_input(&caller);
        let read = move || Ok((request::read(call?, on_a_stream, &mut charge)?, charge));
        let (request, options, charge) =
            match scheduler.threads.run(caller.tenant.id, lane, read).await {
                Ok(((request, options), charge)) => (Ok(request), options, Some(charge)),
                Err(failure) => (Err(failure), Options::default(), None),
            };
        let generation = scheduler.generate(caller, request, deadline).await;
        drop(charge);
        let generation = generation.map_err(|failure| options.renamed(failure))?;
        Reply::new(Chunks::new(generation), options)
    }

    /// Answers one request of a stream. A failure is one more response, so that the other requests
    /// on the stream go on.
    fn answer(
        self,
        received: Received,
        deadline: Option<Instant>,
    ) -> BoxStream<'static, proto::ModelStreamInferResponse> {
        let Received {
            caller,
            call,
            charge,
            window,
        } = received;
        let id: String = call.id.chars().take(MAX_ID_BYTES).collect();
        // A stream is polled only while its client reads. So the request is prepared by a task of
        // its own, or else it could sit on its turn at a thread and hold up every other request.
        let queued = AbortOnDropHandle::new(tokio::spawn(async move {
            let _charge = charge;
            self.enqueue(caller?, Ok(call), true, deadline).await
        }));
        let reply = async move {
            let panicked = |_| Failure::Internal("preparing the request failed".to_owned());
            queued.await.map_err(panicked)?
        };
        let responses = stream::once(reply)
            .map_ok(Reply::responses)
            .try_flatten()
            .map(move |response| {
                let _window = &window;
                match response {
                    Ok(response) => proto::ModelStreamInferResponse {
                        infer_response: Some(response),
                        ..Default::default()
                    },
                    Err(failure) => response::failed(&id, &failure),
                }
            });
        responses.boxed()
    }
}

#[tonic::async_trait]
impl GrpcInferenceService for Service {
    type ModelStreamInferStream =
        BoxStream<'static, Result<proto::ModelStreamInferResponse, Status>>;

    async fn server_live(
        &self,
        _: Request<proto::ServerLiveRequest>,
    ) -> Answer<proto::ServerLiveResponse> {
        Ok(Response::new(proto::ServerLiveResponse { live: true }))
    }

    async fn server_ready(
        &self,
        _: Request<proto::ServerReadyRequest>,
    ) -> Answer<proto::ServerReadyResponse> {
        Ok(Response::new(proto::ServerReadyResponse {
            ready: self.is_ready(),
        }))
    }

    async fn server_metadata(
        &self,
        _: Request<proto::ServerMetadataRequest>,
    ) -> Answer<proto::ServerMetadataResponse> {
        Ok(Response::new(tensors::server_metadata()))
    }

    async fn repository_index(
        &self,
        call: Request<proto::RepositoryIndexRequest>,
    ) -> Answer<proto::RepositoryIndexResponse> {
        let models = self.index(call.get_ref().ready);
        Ok(Response::new(proto::RepositoryIndexResponse { models }))
    }

    async fn model_ready(
        &self,
        call: Request<proto::ModelReadyRequest>,
    ) -> Answer<proto::ModelReadyResponse> {
        let name = self.model(&call.get_ref().name, &call.get_ref().version);
        let ready = name.is_ok_and(|name| self.is_model_ready(&name));
        Ok(Response::new(proto::ModelReadyResponse { ready }))
    }

    async fn model_metadata(
        &self,
        call: Request<proto::ModelMetadataRequest>,
    ) -> Answer<proto::ModelMetadataResponse> {
        let name = self.model(&call.get_ref().name, &call.get_ref().version)?;
        Ok(Response::new(tensors::metadata(name)))
    }

    async fn model_config(
        &self,
        call: Request<proto::ModelConfigRequest>,
    ) -> Answer<proto::ModelConfigResponse> {
        let config = tensors::config(self.model(&call.get_ref().name, &call.get_ref().version)?);
        Ok(Response::new(proto::ModelConfigResponse {
            config: Some(config),
        }))
    }

    async fn model_infer(
        &self,
        call: Request<proto::ModelInferRequest>,
    ) -> Answer<proto::ModelInferResponse> {
        let caller = caller(&call)?;
        let deadline = deadline(&call);
        let request = call.into_inner();
        let reply = self.enqueue(caller, Ok(request), false, deadline).await?;
        let (response, charge) = reply.whole().await?;
        Ok(charged_response(response, charge))
    }

    async fn model_stream_infer(
        &self,
        calls: Request<Streaming<proto::ModelInferRequest>>,
    ) -> Answer<Self::ModelStreamInferStream> {
        let service = self.clone();
        let deadline = deadline(&calls);
        let headers = calls.metadata().clone().into_headers();
        // The port has taken the call's body, so that each request is charged before it is read.
        let upload = calls
            .extensions()
            .get::<Handoff<Upload>>()
            .and_then(Handoff::take);
        let upload = upload.ok_or_else(|| Failure::Internal("the call has no body".to_owned()))?;
        let requests = incoming::requests(Arc::clone(&self.0), upload, headers, caller(&calls)?);
        let answers =
            requests.map_ok(move |received| service.clone().answer(received, deadline).map(Ok));
        let responses = answers.try_flatten_unordered(MAX_REQUESTS_ON_A_STREAM);
        Ok(Response::new(responses.boxed()))
    }
}
