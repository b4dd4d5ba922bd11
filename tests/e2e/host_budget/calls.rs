//! Calls to any API as raw bytes, so that a huge request costs the test little to make and repeat.

use std::{future::poll_fn, io};

use axum::{
    body::{Body, Bytes},
    http::{Request, Response},
};
use futures::StreamExt;
use plimsoll_proto::kserve::{
    InferTensorContents, ModelInferRequest, model_infer_request::InferInputTensor,
};
use plimsoll_tests::{Server, agent};
use serde_json::Value;
use tonic::{Status, client::GrpcService};
use tonic_types::StatusExt;

pub const COMPLETIONS: &str = "/v1/completions";
pub const CHAT: &str = "/v1/chat/completions";
pub const GENERATE: &str = "/plimsoll.v1.Inference/Generate";
pub const ESTIMATE: &str = "/plimsoll.v1.Inference/Estimate";
pub const TOKENIZE: &str = "/plimsoll.v1.Inference/Tokenize";
pub const INFER: &str = "/inference.GRPCInferenceService/ModelInfer";
pub const STREAM_INFER: &str = "/inference.GRPCInferenceService/ModelStreamInfer";

#[derive(Clone)]
pub struct Call {
    pub path: &'static str,
    pub body: Bytes,
}

impl Call {
    pub fn http(path: &'static str, json: impl ToString) -> Self {
        let body = json.to_string().into();
        Self { path, body }
    }

    /// A stream gets the message three times.
    pub fn grpc(path: &'static str, message: &[u8]) -> Self {
        let length = (message.len() as u32).to_be_bytes();
        let framed = [&[0], &length[..], message].concat();
        let count = if path == STREAM_INFER { 3 } else { 1 };
        let body = framed.repeat(count).into();
        Self { path, body }
    }

    /// Reads the whole response. Returns "ok" if it begins well, and otherwise the reason for the
    /// refusal in lower case.
    pub async fn send(&self, server: &Server) -> String {
        // Only the name of a gRPC service has a dot.
        if !self.path.contains('.') {
            return self.post(server).await;
        }
        let response = open_grpc(server, self.path, self.body.clone().into()).await;
        if let Some(refusal) = Status::from_header_map(response.headers()) {
            return reason(&refusal);
        }
        let mut chunks = Body::new(response.into_body()).into_data_stream();
        while let Some(Ok(_)) = chunks.next().await {}
        "ok".to_owned()
    }

    async fn post(&self, server: &Server) -> String {
        let url = format!("http://{}{}", server.http_addr, self.path);
        let body = self.body.clone();
        let post = move || {
            let (head, body) = agent().post(url).send(&body[..]).unwrap().into_parts();
            if head.status == 200 {
                io::copy(&mut body.into_reader(), &mut io::sink()).unwrap();
                return "ok".to_owned();
            }
            let answer: Value = serde_json::from_reader(body.into_reader()).unwrap();
            let error = &answer["error"];
            // Triton's errors have only a message, so the status stands for the reason.
            if error.is_string() {
                let reason = match head.status.as_u16() {
                    400 => "invalid_field",
                    413 => "request_too_large",
                    429 => "too_many_bytes",
                    _ => "internal",
                };
                return reason.to_owned();
            }
            // Anthropic's errors have only a type.
            let reason = error.get("code").unwrap_or(&error["type"]);
            reason.as_str().unwrap().to_owned()
        };
        tokio::task::spawn_blocking(post).await.unwrap()
    }
}

pub async fn open_grpc(server: &Server, path: &str, body: Body) -> Response<tonic::body::Body> {
    let request = Request::post(path).header("content-type", "application/grpc");
    let request = request.body(tonic::body::Body::new(body)).unwrap();
    let mut channel = server.channel.clone();
    poll_fn(|context| channel.poll_ready(context))
        .await
        .unwrap();
    channel.call(request).await.unwrap()
}

pub fn reason(status: &Status) -> String {
    let info = status.get_details_error_info();
    let info = info.unwrap_or_else(|| panic!("{status:?} has no ErrorInfo"));
    info.reason.to_lowercase()
}

/// A request of Triton's with these settings, which are a JSON object.
pub fn triton(prompt: &str, settings: &str) -> ModelInferRequest {
    let tensor = |name: &str, text: &str| InferInputTensor {
        name: name.to_owned(),
        datatype: "BYTES".to_owned(),
        shape: vec![1],
        contents: Some(InferTensorContents {
            bytes_contents: vec![text.into()],
            ..Default::default()
        }),
    };
    ModelInferRequest {
        inputs: vec![
            tensor("text_input", prompt),
            tensor("sampling_parameters", settings),
        ],
        ..Default::default()
    }
}
