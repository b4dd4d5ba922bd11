//! Reshapes earlier calls and results that a family's template would refuse, or would lose.

use serde_json::{Value, json};

use super::{MAX_TOOLS, message::append_text};
use crate::answer::CallFormat;

/// Takes and returns messages as a template gets them.
pub(super) fn reshape(mut messages: Vec<Value>, format: Option<CallFormat>) -> Vec<Value> {
    match format {
        Some(CallFormat::Mistral | CallFormat::MistralList) => join_text_to_results(messages),
        Some(CallFormat::Harmony) => one_call_a_turn(messages),
        Some(CallFormat::QwenXml) => {
            messages.iter_mut().for_each(empty_cut_arguments);
            messages
        }
        Some(CallFormat::Gemma4) => {
            for message in &mut messages {
                empty_cut_arguments(message);
                // The template would write this text after the results, and end the model's turn.
                if message.get("tool_calls").is_some() {
                    message["content"] = "".into();
                }
            }
            messages
        }
        _ => messages,
    }
}

/// These templates list the arguments one by one, so they need an object.
fn empty_cut_arguments(message: &mut Value) {
    let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut);
    for call in calls.into_iter().flatten() {
        if !call["function"]["arguments"].is_object() {
            call["function"]["arguments"] = json!({});
        }
    }
}

/// Mistral's templates take nothing but an answer after a result.
fn join_text_to_results(messages: Vec<Value>) -> Vec<Value> {
    let mut joined: Vec<Value> = Vec::new();
    for message in messages {
        match (joined.last_mut(), texts(&message["content"])) {
            (Some(last), Some(texts)) if last["role"] == "tool" && message["role"] == "user" => {
                append_text(last, &format!("\n\n{}", texts.join("\n")));
            }
            _ => joined.push(message),
        }
    }
    joined
}

/// `None` if the content has an image.
fn texts(content: &Value) -> Option<Vec<&str>> {
    match content {
        Value::Array(parts) => parts.iter().map(|part| part["text"].as_str()).collect(),
        text => Some(vec![text.as_str()?]),
    }
}

/// gpt-oss's template shows only a turn's first call, and takes every result for that call's. Each
/// further call therefore gets a turn of its own, just before its result.
fn one_call_a_turn(messages: Vec<Value>) -> Vec<Value> {
    let mut reshaped: Vec<Value> = Vec::new();
    let mut calls = Vec::new();
    let mut is_first_result = false;
    for message in messages {
        if message["role"] == "tool" {
            let id = &message["tool_call_id"];
            let own = calls.iter().position(|call: &Value| call["id"] == *id);
            match (own.map(|at| calls.remove(at)), reshaped.last_mut()) {
                (Some(call), Some(turn)) if is_first_result => turn["tool_calls"] = json!([call]),
                (Some(call), _) => {
                    reshaped
                        .push(json!({"role": "assistant", "content": "", "tool_calls": [call]}));
                }
                (None, _) => {}
            }
            is_first_result = false;
        } else {
            let own = message["tool_calls"].as_array().into_iter().flatten();
            calls = own.take(MAX_TOOLS).cloned().collect();
            is_first_result = true;
        }
        reshaped.push(message);
    }
    reshaped
}
