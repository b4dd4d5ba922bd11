//! Requests of every shape. Each grows one part of a request to about `size` bytes on the wire.

use plimsoll_proto::{
    kserve::{InferParameter, ModelInferRequest, model_infer_request::InferInputTensor},
    v1::{GenerateRequest, Message, Part, TokenizeRequest, ToolCall},
};
use prost::Message as _;
use serde_json::json;

use super::calls::{
    CHAT, COMPLETIONS, Call, ESTIMATE, GENERATE, INFER, STREAM_INFER, TOKENIZE, triton,
};
use crate::request;

/// The model's name is empty, which stands for the only model.
const TRITON_GENERATE: &str = "/v2/models//generate";

pub type Shape = (&'static str, fn(usize) -> Call);

pub const SHAPES: [Shape; 26] = [
    ("one long word", |size| {
        completion("prompt", &text("x", size))
    }),
    ("many prompts", |size| {
        let prompt = text("x", size.min(100_000) / 1024 + 1);
        completion("prompt", &list(&prompt, prompt.len() * 1000))
    }),
    ("token ids", |size| completion("prompt", &list("7", size))),
    ("stop strings", |size| {
        completion("stop", &list(r#""a""#, size))
    }),
    ("unknown fields", |size| {
        let fields = (0..size / 12).map(|index| format!(r#","{index}":0"#));
        completion("n", &format!("1{}", fields.collect::<String>()))
    }),
    ("a key to quote", |size| {
        completion("logit_bias", &format!("{{{}:1}}", text("\u{7f}", size)))
    }),
    ("a schema of lists", |size| {
        let lists = list("[0]", size.min(250_000));
        completion(
            "guided_json",
            &format!(r#"{{"type":"null","default":{lists}}}"#),
        )
    }),
    ("an echo with alternatives", echo),
    ("special tokens in a chat", |size| {
        chat(&text("<|im_end|>", size), "")
    }),
    ("parts of one message", |size| {
        chat(&list(r#""""#, size), "")
    }),
    ("parts of many messages", parts),
    ("template variables", |size| {
        let variables = list(r#"{"a":[0]}"#, size);
        chat(
            r#""Hi""#,
            &format!(r#","chat_template_kwargs":{{"a":{variables}}}"#),
        )
    }),
    ("an image", |size| {
        let url = format!("data:image/png;base64,{}", "AAAA".repeat(size / 4));
        chat(&format!(r#"[{{"image_url":"{url}"}}]"#), "")
    }),
    ("empty messages", empty_messages),
    ("empty tool calls", empty_tool_calls),
    ("empty parts", |size| {
        let message = Message {
            parts: vec![Part::default(); 100],
            ..crate::message("user", "")
        };
        Call::grpc(ESTIMATE, &repeated(&chat_of(message), size))
    }),
    ("packed token ids", |size| {
        let ids = GenerateRequest {
            token_ids: vec![7; 1000],
            ..Default::default()
        };
        Call::grpc(GENERATE, &repeated(&ids, size))
    }),
    ("a prompt to estimate", |size| {
        Call::grpc(
            ESTIMATE,
            &request(&"海".repeat(size / 3), 1).encode_to_vec(),
        )
    }),
    ("short words to tokenize", |size| {
        tokenize(&"a1".repeat(size.min(80_000) / 2))
    }),
    ("a long word to tokenize", |size| {
        tokenize(&"海".repeat(size.min(80_000) / 3))
    }),
    ("a streamed echo", |size| {
        let echo = GenerateRequest {
            echo: true,
            logprobs: Some(20),
            n: Some(8),
            ..request(&"x".repeat(size.min(200)), 2)
        };
        Call::grpc(GENERATE, &echo.encode_to_vec())
    }),
    ("empty inputs", empty_inputs),
    ("a tensor's shape", |size| {
        let tensor = InferInputTensor {
            shape: vec![1; 1000],
            ..Default::default()
        };
        Call::grpc(STREAM_INFER, &repeated(&with_input(tensor), size))
    }),
    ("parameters", |size| {
        let mut call = triton("Hi", r#"{"max_tokens":1}"#);
        let names = (0..size / 12).map(|index| index.to_string());
        call.parameters = names
            .map(|name| (name, InferParameter::default()))
            .collect();
        Call::grpc(INFER, &call.encode_to_vec())
    }),
    ("settings in a tensor", |size| {
        let settings = format!(r#"{{"max_tokens":1,"stop":{}}}"#, list(r#""a""#, size));
        Call::grpc(INFER, &triton("Hi", &settings).encode_to_vec())
    }),
    ("a stream of prompts", |size| {
        let call = triton(&"x".repeat(size), r#"{"max_tokens":1}"#);
        Call::grpc(STREAM_INFER, &call.encode_to_vec())
    }),
];

pub const SHAPES_OF_AGENTS: [Shape; 5] = [
    ("calls of the Responses API", |size| {
        let calls = list(r#"{"type":"function_call","call_id":"","name":""}"#, size);
        Call::http("/v1/responses", format!(r#"{{"input":{calls}}}"#))
    }),
    ("blocks of the Messages API", |size| {
        let blocks = list(r#"{"type":"text","text":""}"#, size);
        let messages = format!(r#"[{{"role":"user","content":{blocks}}}]"#);
        Call::http("/v1/messages", format!(r#"{{"messages":{messages}}}"#))
    }),
    ("images of Triton's generate", |size| {
        let images = list(r#""""#, size);
        let body = format!(r#"{{"text_input":"Hi","image":{images}}}"#);
        Call::http(TRITON_GENERATE, body)
    }),
    ("settings of Triton's generate", |size| {
        let stop = list(r#""a""#, size);
        let body = format!(r#"{{"text_input":"Hi","parameters":{{"stop":{stop}}}}}"#);
        Call::http(TRITON_GENERATE, body)
    }),
    ("ids to detokenize", |size| {
        Call::http(
            "/detokenize",
            format!(r#"{{"tokens":{}}}"#, list("1", size)),
        )
    }),
];

/// The request is small, and its answer is large.
pub fn echo(size: usize) -> Call {
    let prompt = "x".repeat(size.min(400));
    let body = json!({"prompt": prompt, "echo": true, "logprobs": 20, "n": 128, "max_tokens": 0});
    Call::http(COMPLETIONS, body)
}

/// Each message is within the limit on parts.
pub fn parts(size: usize) -> Call {
    let content = list(r#""""#, size.min(290_000));
    let message = format!(r#"{{"role":"user","content":{content}}}"#);
    Call::http(
        CHAT,
        format!(r#"{{"max_tokens":1,"messages":{}}}"#, list(&message, size)),
    )
}

pub fn empty_messages(size: usize) -> Call {
    Call::grpc(GENERATE, &repeated(&chat_of(Message::default()), size))
}

/// `TokenizeRequest` has the same field number for its messages as `GenerateRequest`.
pub fn empty_tool_calls(size: usize) -> Call {
    let message = Message {
        tool_calls: vec![ToolCall::default(); 1000],
        ..Default::default()
    };
    Call::grpc(TOKENIZE, &repeated(&chat_of(message), size))
}

pub fn empty_inputs(size: usize) -> Call {
    Call::grpc(
        INFER,
        &repeated(&with_input(InferInputTensor::default()), size),
    )
}

/// Each model, and the requests for it.
pub const SHAPES_OF_RETRIEVAL: [(&str, [Shape; 2]); 2] = [
    (
        "bert",
        [
            ("many texts", |_| embeddings(&list(r#""a""#, 4 * 600))),
            ("a long text", |size| embeddings(&text("a ", size))),
        ],
    ),
    (
        "bert_reranker",
        [
            ("a long query", |size| {
                rerank(&text("a ", size), &list(r#""a""#, 4 * 20))
            }),
            ("a document to escape", |size| {
                let escapes = text(r"a\n", size);
                rerank(r#""a""#, &format!("[{escapes}]"))
            }),
        ],
    ),
];

fn embeddings(input: &str) -> Call {
    let body = format!(r#"{{"truncate":true,"input":{input}}}"#);
    Call::http("/v1/embeddings", body)
}

fn rerank(query: &str, documents: &str) -> Call {
    let body = format!(r#"{{"truncate":true,"query":{query},"documents":{documents}}}"#);
    Call::http("/v1/rerank", body)
}

pub fn tokenize(prompt: &str) -> Call {
    let request = TokenizeRequest {
        prompt: Some(prompt.to_owned()),
        ..Default::default()
    };
    Call::grpc(TOKENIZE, &request.encode_to_vec())
}

/// A later field replaces an earlier one of the same name.
fn completion(field: &str, json: &str) -> Call {
    Call::http(
        COMPLETIONS,
        format!(r#"{{"prompt":"Hi","max_tokens":1,"{field}":{json}}}"#),
    )
}

fn chat(content: &str, more_fields: &str) -> Call {
    let messages = format!(r#"[{{"role":"user","content":{content}}}]"#);
    Call::http(
        CHAT,
        format!(r#"{{"max_tokens":1,"messages":{messages}{more_fields}}}"#),
    )
}

/// A JSON string.
fn text(unit: &str, size: usize) -> String {
    format!("\"{}\"", unit.repeat(size / unit.len()))
}

/// A JSON list of at least one item.
fn list(item: &str, size: usize) -> String {
    let more = (size / (item.len() + 1)).saturating_sub(1);
    format!("[{item}{}]", format!(",{item}").repeat(more))
}

/// Protobuf joins the lists of messages that follow each other.
fn repeated(message: &impl prost::Message, size: usize) -> Vec<u8> {
    let encoded = message.encode_to_vec();
    encoded.repeat((size / encoded.len()).max(1))
}

fn chat_of(message: Message) -> GenerateRequest {
    GenerateRequest {
        messages: vec![message],
        ..Default::default()
    }
}

fn with_input(tensor: InferInputTensor) -> ModelInferRequest {
    ModelInferRequest {
        inputs: vec![tensor],
        ..Default::default()
    }
}
