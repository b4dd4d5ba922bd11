//! A running scheduler on free ports, and its clients.

use std::{io::BufReader, path::Path, process::Command, time::Instant};

use plimsoll_net::Authorize;
use plimsoll_proto::v1::{
    EmbedInput, EmbedRequest, Finish, GenerateRequest, GenerateResponse, GetStatusRequest,
    GetStatusResponse, RerankRequest, Start, generate_response::Event,
    inference_client::InferenceClient,
};
use tonic::{
    IntoRequest, Status, Streaming, service::interceptor::InterceptedService, transport::Channel,
};
use ureq::{Agent, Body, http::Response};

use crate::{Process, command, eventually};

pub type Client = InferenceClient<InterceptedService<Channel, Authorize>>;

pub struct Server {
    pub process: Process,
    pub grpc_addr: String,
    pub channel: Channel,
    pub http_addr: String,
    /// What every call carries, if anything.
    pub key: Option<String>,
}

/// A stream that ended well.
#[derive(Debug, Default)]
pub struct Generation {
    pub start: Start,
    pub text: String,
    pub token_ids: Vec<i32>,
    pub finish: Finish,
    pub first_delta: Option<Instant>,
    pub ended: Option<Instant>,
}

impl Server {
    /// `plimsoll serve`, once every worker is ready.
    /// The device is the CPU unless `flags` say otherwise.
    pub async fn serve(model: impl AsRef<Path>, flags: &str) -> Self {
        let mut serve = command(&format!("plimsoll serve {flags}"));
        serve.env("PLIMSOLL_DEVICE", "cpu");
        serve.arg("--model").arg(model.as_ref());
        Self::start(&mut serve).await.ready().await
    }

    pub async fn start(command: &mut Command) -> Self {
        command.args(["--grpc-addr=127.0.0.1:0", "--http-addr=127.0.0.1:0"]);
        let process = Process::start(command);
        let addresses = process.logged("listening for gRPC on ").await;
        let (grpc, http) = addresses.split_once(" and for HTTP on ").unwrap();
        // In a JSON log, more follows.
        let http = http.split('"').next().unwrap();
        let endpoint = Channel::from_shared(format!("http://{grpc}")).unwrap();
        // Tests leave streams unread, and h2 limits unread small frames by the window's size.
        let endpoint = endpoint.initial_connection_window_size(1 << 30);
        let channel = endpoint.connect_lazy();
        Self {
            process,
            grpc_addr: grpc.to_owned(),
            channel,
            http_addr: http.to_owned(),
            key: None,
        }
    }

    pub async fn ready(self) -> Self {
        self.until("all workers are ready", |status| {
            status.ready && status.workers.iter().all(|worker| worker.ready)
        })
        .await;
        self
    }

    pub fn client(&self) -> Client {
        self.client_with(self.key.as_deref())
    }

    pub fn client_with(&self, key: Option<&str>) -> Client {
        let key = key.map(|key| key.parse().unwrap());
        InferenceClient::with_interceptor(self.channel.clone(), Authorize::new(key.as_ref()))
    }

    /// The sum of the series whose names and labels begin so.
    pub fn metric(&self, start: &str) -> f64 {
        let metrics = self.http("/metrics").1;
        let lines = metrics.lines().filter(|line| line.starts_with(start));
        lines
            .map(|line| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap())
            .sum()
    }

    pub async fn status(&self) -> GetStatusResponse {
        let response = self.client().get_status(GetStatusRequest {}).await;
        response.unwrap().into_inner()
    }

    pub async fn until(
        &self,
        what: &str,
        holds: impl Fn(&GetStatusResponse) -> bool,
    ) -> GetStatusResponse {
        eventually(what, async || Some(self.status().await).filter(&holds)).await
    }

    /// How every test ends: no request, lease, page or image is held, and a plain request succeeds.
    pub async fn assert_clean(&self) {
        let status = self.until("nothing is held", holds_nothing).await;
        let mut capabilities = status.models.iter().flat_map(|model| &model.capabilities);
        let hi = "Hi".to_owned();
        match capabilities.next().map(String::as_str) {
            Some("embeddings") => {
                let input = EmbedInput {
                    text: hi,
                    ..Default::default()
                };
                let plain = EmbedRequest {
                    inputs: vec![input],
                    ..Default::default()
                };
                let answer = self.client().embed(plain).await.unwrap();
                assert_eq!(answer.get_ref().embeddings.len(), 1);
            }
            Some("rerank") => {
                let plain = RerankRequest {
                    query: hi.clone(),
                    documents: vec![hi],
                    ..Default::default()
                };
                let answer = self.client().rerank(plain).await.unwrap();
                assert_eq!(answer.get_ref().results.len(), 1);
            }
            _ => {
                let plain = GenerateRequest {
                    prompt: Some(hi),
                    max_tokens: Some(1),
                    ..Default::default()
                };
                assert_eq!(self.generate(plain).await.unwrap().token_ids.len(), 1);
            }
        }
    }

    pub async fn open(
        &self,
        request: impl IntoRequest<GenerateRequest>,
    ) -> Result<Streaming<GenerateResponse>, Status> {
        Ok(self.client().generate(request).await?.into_inner())
    }

    /// Opens a stream and reads up to its first delta.
    pub async fn open_running(
        &self,
        request: impl IntoRequest<GenerateRequest>,
    ) -> Streaming<GenerateResponse> {
        let mut events = self.open(request).await.unwrap();
        loop {
            let response = events.message().await.unwrap().unwrap();
            if matches!(response.event, Some(Event::Delta(_))) {
                return events;
            }
        }
    }

    pub async fn generate(
        &self,
        request: impl IntoRequest<GenerateRequest>,
    ) -> Result<Generation, Status> {
        let mut events = self.open(request).await?;
        let Some(Event::Start(start)) = events.message().await?.unwrap().event else {
            panic!("no start event")
        };
        let generation = Generation {
            start,
            ..finish_reading(events).await?
        };
        let usage = generation.finish.usage.unwrap();
        assert_eq!(usage.completion_tokens as usize, generation.token_ids.len());
        Ok(generation)
    }

    /// The code and body of a GET.
    pub fn http(&self, path: &str) -> (u16, String) {
        let mut call = agent().get(format!("http://{}{path}", self.http_addr));
        if let Some(key) = &self.key {
            call = call.header("x-api-key", key);
        }
        let mut response = call.call().unwrap();
        let body = response.body_mut().read_to_string().unwrap();
        (response.status().as_u16(), body)
    }

    /// Posts a body with no content type. The response's own body has not been read.
    pub async fn post(&self, path: &str, body: impl ToString) -> Response<Body> {
        let url = format!("http://{}{path}", self.http_addr);
        let body = body.to_string().into_bytes();
        let mut call = agent().post(url);
        if let Some(key) = &self.key {
            call = call.header("authorization", format!("Bearer {key}"));
        }
        tokio::task::spawn_blocking(move || call.send(body).unwrap())
            .await
            .unwrap()
    }

    /// The code and JSON of the answer to a [post](Self::post).
    pub async fn ask(&self, path: &str, body: impl ToString) -> (u16, serde_json::Value) {
        let (head, body) = self.post(path, body).await.into_parts();
        let answer = serde_json::from_reader(BufReader::new(body.into_reader())).unwrap();
        (head.status.as_u16(), answer)
    }
}

fn holds_nothing(status: &GetStatusResponse) -> bool {
    let a_worker_is_busy = status.workers.iter().any(|worker| {
        let image_bytes = worker.memory.unwrap_or_default().image_bytes;
        worker.requests_running > 0 || worker.kv_cache_used_tokens > 0 || image_bytes > 0
    });
    let requests = status.requests_waiting + status.requests_running;
    requests == 0 && status.bytes_in_flight == 0 && !a_worker_is_busy
}

/// An HTTP client for which no status is an error.
pub fn agent() -> Agent {
    Agent::config_builder()
        .http_status_as_error(false)
        .proxy(None)
        .build()
        .new_agent()
}

/// Reads the rest of a stream.
pub async fn finish_reading(mut events: Streaming<GenerateResponse>) -> Result<Generation, Status> {
    let mut generation = Generation::default();
    loop {
        let response = events.message().await?;
        let response = response.expect("the stream closed without a finish");
        match response.event {
            Some(Event::Delta(delta)) => {
                generation.first_delta.get_or_insert_with(Instant::now);
                generation.text += &delta.text;
                generation.token_ids.extend(delta.token_ids);
            }
            Some(Event::Finish(finish)) => {
                assert_eq!(events.message().await?, None);
                return Ok(Generation {
                    finish,
                    ended: Some(Instant::now()),
                    ..generation
                });
            }
            Some(Event::Start(start)) => generation.start = start,
            other => panic!("{other:?} in mid-stream"),
        }
    }
}
