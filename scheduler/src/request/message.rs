//! A message as a chat template gets it.

use std::{collections::HashSet, mem};

use plimsoll_proto::{
    Failure,
    v1::{Message, Part, ToolCall, part::Kind},
};
use serde_json::{Map, Value, json};

use super::{escaper::SpecialTokenEscaper, template::ChatTemplate};
use crate::answer::{CallFormat, ThoughtFormat};

/// A message as `transformers` takes it, with the client's text escaped. Templates test for keys, so those without a value are left
/// out. `shown_roles` are the roles that the template is already known not to leave out.
pub(super) fn describe<'a>(
    field: &str,
    message: &'a Message,
    template: &ChatTemplate,
    escaper: &SpecialTokenEscaper,
    shown_roles: &mut HashSet<&'a str>,
) -> Result<Value, Failure> {
    let capabilities = &template.capabilities;
    let role = match message.role.as_str() {
        "" => {
            return Err(Failure::invalid(
                format!("{field}.role"),
                "is empty; set it to a role such as \"user\"",
            ));
        }
        "developer" if !capabilities.knows_developer => "system",
        role => {
            let is_new_role = shown_roles.insert(role);
            if is_new_role && template.drops_role(role) {
                let problem = format!(
                    "is {}, and the model's chat template would leave such a message out",
                    Failure::quote(role)
                );
                return Err(Failure::invalid(format!("{field}.role"), problem));
            }
            role
        }
    };
    let mut described = json!({"role": role, "content": content(field, message)?});
    for (key, value) in [
        ("name", &message.name),
        ("tool_call_id", &message.tool_call_id),
    ] {
        if !value.is_empty() {
            described[key] = value.as_str().into();
        }
    }
    let calls = &message.tool_calls;
    let has_calls_in_content = !calls.is_empty() && capabilities.drops_calls;
    match capabilities.thought_format {
        Some(format @ ThoughtFormat::Think) if has_calls_in_content => {
            write_thought(&mut described, &message.reasoning_content, format);
        }
        format => add_thought(&mut described, message, format),
    }
    if !calls.is_empty() && !capabilities.drops_calls {
        described["tool_calls"] = calls.iter().map(describe_call).collect();
    }
    let mut described = escape_json(described, escaper);
    if has_calls_in_content {
        let Some(format) = capabilities.call_format else {
            let problem = "the model's chat template would leave them out; put them in `content`, \
                           or start the server with another --chat-template";
            return Err(Failure::invalid(format!("{field}.tool_calls"), problem));
        };
        append_text(&mut described, &written_calls(calls, format, escaper));
    }
    Ok(described)
}

fn describe_call(call: &ToolCall) -> Value {
    // A call that was cut off is still part of the conversation, with its arguments as text.
    let arguments = match object(&call.arguments) {
        Ok(arguments) => Value::Object(arguments),
        Err(_) => call.arguments.as_str().into(),
    };
    let function = json!({"name": call.name, "arguments": arguments});
    json!({"id": call.id, "type": "function", "function": function})
}

/// Calls as the model wrote them, for a template that expects to find them in the content.
fn written_calls(calls: &[ToolCall], format: CallFormat, escaper: &SpecialTokenEscaper) -> String {
    let objects = calls.iter().map(|call| {
        let name = Value::from(call.name.as_str());
        let arguments = match call.arguments.trim() {
            "" => "{}",
            given => given,
        };
        escaper.escape(&format!(r#"{{"name": {name}, "arguments": {arguments}}}"#))
    });
    let objects = Vec::from_iter(objects);
    let (open, close) = format.tags();
    if format.is_list() {
        return format!("{open}[{}]{close}", objects.join(", "));
    }
    let between = format!("\n{close}\n{open}\n");
    format!("{open}\n{}\n{close}", objects.join(&between))
}

/// Puts a thought at the start of the content, as the model wrote it. A template that expects calls
/// in the content takes the model's whole output there. Without the thought that led to its call,
/// SmolLM3 often follows a result with a turn of the user's in place of an answer.
fn write_thought(described: &mut Value, thought: &str, format: ThoughtFormat) {
    if thought.is_empty() {
        return;
    }
    let [open, close] = format.tags();
    let written = format!("{open}{thought}{close}");
    match &mut described["content"] {
        // The parts are joined by line breaks.
        Value::Array(parts) => parts.insert(0, json!({"type": "text", "text": written})),
        Value::String(text) => text.insert_str(0, &(written + "\n")),
        _ => {}
    }
}

/// Each family's template looks for an earlier thought in another place.
fn add_thought(described: &mut Value, message: &Message, format: Option<ThoughtFormat>) {
    let thought = message.reasoning_content.as_str();
    let has_text = !message.content.is_empty() || !message.parts.is_empty();
    match format {
        _ if thought.is_empty() => {}
        // This template takes the text before a call for its thought, and refuses to have both.
        Some(ThoughtFormat::Harmony) if has_text && !message.tool_calls.is_empty() => {}
        Some(ThoughtFormat::Harmony) => described["thinking"] = thought.into(),
        Some(ThoughtFormat::Mistral) => {
            let mut parts = match described["content"].take() {
                Value::Array(parts) => parts,
                text => vec![json!({"type": "text", "text": text})],
            };
            parts.insert(0, json!({"type": "thinking", "thinking": thought}));
            described["content"] = parts.into();
        }
        _ => described["reasoning_content"] = thought.into(),
    }
}

/// Adds to the last text of a described message.
pub(super) fn append_text(described: &mut Value, more: &str) {
    match &mut described["content"] {
        Value::Array(parts) => match parts.last_mut().and_then(|last| last.get_mut("text")) {
            Some(Value::String(text)) => text.push_str(more),
            _ => parts.push(json!({"type": "text", "text": more})),
        },
        Value::String(text) => text.push_str(more),
        _ => {}
    }
}

/// A message's content, as a text or a list of parts. The [template](ChatTemplate) later converts
/// it to the form that it takes.
fn content(field: &str, message: &Message) -> Result<Value, Failure> {
    let text = |text: &str| json!({"type": "text", "text": text});
    let part = |(index, part): (_, &Part)| match &part.kind {
        Some(Kind::Text(words)) => Ok(text(words)),
        Some(Kind::Image(_)) => Ok(json!({"type": "image"})),
        None => Err(Failure::invalid(
            format!("{field}.parts[{index}]"),
            "is empty; set `text` or `image`",
        )),
    };
    if message.parts.is_empty() {
        return Ok(message.content.as_str().into());
    }
    let last = (!message.content.is_empty()).then(|| Ok(text(&message.content)));
    message
        .parts
        .iter()
        .enumerate()
        .map(part)
        .chain(last)
        .collect()
}

/// Parses a JSON object. An empty text and `null` give an empty object.
pub(super) fn object(text: &str) -> serde_json::Result<Map<String, Value>> {
    if matches!(text.trim(), "" | "null") {
        Ok(Map::new())
    } else {
        serde_json::from_str(text)
    }
}

/// Escapes every string and every key in a JSON value.
pub(super) fn escape_json(mut value: Value, escaper: &SpecialTokenEscaper) -> Value {
    match &mut value {
        Value::String(text) => *text = escaper.escape(text),
        Value::Array(items) => {
            for item in items {
                *item = escape_json(item.take(), escaper);
            }
        }
        Value::Object(entries) => {
            for (key, item) in mem::take(entries) {
                entries.insert(escaper.escape(&key), escape_json(item, escaper));
            }
        }
        _ => {}
    }
    value
}
