//! Reads OpenAI's requests.

use plimsoll_proto::{
    Failure,
    v1::{Message, Part, Tool, ToolCall, part::Kind},
};

use crate::{
    api::{
        json::{Fields, Json},
        rest::{Options, data_url},
        settings,
    },
    request::{
        Chat, Ending, ImageFields, Input, MAX_MESSAGES, MAX_PARTS, MAX_PROMPTS, MAX_TOOLS,
        Reasoning, Request, ToolChoice, at_most,
    },
};

/// Unsupported fields. Each is listed with the values at which it asks for nothing.
const NOT_IN_A_COMPLETION: [(&str, &str); 3] = [
    ("suffix", r#""""#),
    ("tools", "[]"),
    ("add_special_tokens", "true"),
];
const NOT_IN_A_CHAT: [(&str, &str); 9] = [
    ("functions", "[]"),
    ("function_call", r#""none", "auto""#),
    ("audio", ""),
    ("modalities", r#"["text"], []"#),
    ("web_search_options", ""),
    ("echo", "false"),
    ("chat_template", r#""""#),
    ("documents", "[]"),
    ("add_special_tokens", "false"),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Endpoint {
    Text,
    Chat,
}

pub fn read(endpoint: Endpoint, fields: &mut Fields) -> Result<(Request, Options), Failure> {
    let mut names = vec![("token_ids", "prompt".to_owned())];
    if fields.has("max_completion_tokens") {
        names.push(("max_tokens", "max_completion_tokens".to_owned()));
    }
    let mut settings = settings::settings(fields)?;
    let inputs = match endpoint {
        Endpoint::Text => {
            fields.refuse(&NOT_IN_A_COMPLETION)?;
            settings.logprobs = fields.or_default("logprobs", text_logprobs)?;
            let inputs = fields.need("prompt", prompts)?;
            settings.echo = fields.or_default("echo", Json::flag)?;
            inputs
        }
        Endpoint::Chat => {
            fields.refuse(&NOT_IN_A_CHAT)?;
            fields.allow("store", "false");
            fields.allow("verbosity", r#""medium""#);
            names.push(("logprobs", "top_logprobs".to_owned()));
            let chat = chat(fields)?;
            settings.logprobs = chat_logprobs(fields)?;
            vec![Input::Chat(chat)]
        }
    };
    let (constraint_field, constraint) = settings::constraint(fields)?.unzip();
    if let Some(field) = constraint_field {
        names.push(("constraint", field));
    }
    let options = Options {
        stream: fields.or_default("stream", Json::flag)?,
        include_usage: fields.or_default("stream_options", |json| {
            json.object()?.or_default("include_usage", Json::flag)
        })?,
        names,
        ..Options::default()
    };
    let request = Request {
        model: fields.or_default("model", Json::text)?,
        inputs,
        settings,
        constraint,
    };
    Ok((request, options))
}

fn prompts(json: &Json) -> Result<Vec<Input>, Failure> {
    json.texts_or_token_ids(MAX_PROMPTS, Input::Prompt, Input::TokenIds)
}

fn text_logprobs(json: &Json) -> Result<Option<i32>, Failure> {
    if json.is_among("true, false") {
        Ok(json.flag()?.then_some(0))
    } else {
        json.int().map(Some)
    }
}

fn chat_logprobs(fields: &mut Fields) -> Result<Option<i32>, Failure> {
    let is_wanted = fields.or_default("logprobs", Json::flag)?;
    let top = fields.or_default("top_logprobs", Json::int)?;
    match (is_wanted, top) {
        (true, top) => Ok(Some(top)),
        (false, 0) => Ok(None),
        (false, _) => Err(Failure::invalid(
            "top_logprobs",
            "needs `logprobs` to be true",
        )),
    }
}

pub fn chat(fields: &mut Fields) -> Result<Chat, Failure> {
    Ok(Chat {
        messages: fields.need("messages", messages)?,
        tools: fields.or_default("tools", |list| list.short_list(MAX_TOOLS, tool))?,
        tool_choice: fields.or_default("tool_choice", tool_choice)?,
        one_call_at_most: fields.get("parallel_tool_calls", Json::flag)? == Some(false),
        template_variables: fields.or_default("chat_template_kwargs", Json::document)?,
        reasoning: reasoning(fields)?,
        ending: ending(fields)?,
        image_fields: ImageFields {
            parts: "content",
            image: "image_url",
        },
    })
}

fn reasoning(fields: &mut Fields) -> Result<Reasoning, Failure> {
    let reasoning = Reasoning {
        is_enabled: fields.get("enable_thinking", Json::flag)?,
        effort: None,
        budget: fields.or_default("thinking_token_budget", settings::thought_budget)?,
    };
    settings::with_effort(reasoning, fields, "reasoning_effort")
}

fn ending(fields: &mut Fields) -> Result<Ending, Failure> {
    let continues = fields.or_default("continue_final_message", Json::flag)?;
    match (continues, fields.get("add_generation_prompt", Json::flag)?) {
        (true, Some(true)) => Err(Failure::invalid(
            "continue_final_message",
            "cannot go with `add_generation_prompt`; set one of them",
        )),
        (true, _) => Ok(Ending::InLastMessage),
        (false, Some(false)) => Ok(Ending::AfterLastMessage),
        (false, _) => Ok(Ending::NewTurn),
    }
}

/// Stops at the message that takes the chat past its limit on parts.
fn messages(list: &Json) -> Result<Vec<Message>, Failure> {
    let items = list.items()?;
    at_most(list.path(), items.len(), MAX_MESSAGES, "items")?;
    let mut messages = Vec::new();
    let mut num_parts = 0;
    for item in items {
        let message = message(&item)?;
        num_parts += message.parts.len();
        at_most(list.path(), num_parts, MAX_PARTS, "parts")?;
        messages.push(message);
    }
    Ok(messages)
}

fn message(json: &Json) -> Result<Message, Failure> {
    let mut fields = json.object()?;
    fields.refuse(&[("function_call", ""), ("audio", "")])?;
    let role = fields.need("role", Json::text)?;
    let (content, parts) = match role.as_str() {
        "assistant" | "tool" => fields.or_default("content", content)?,
        _ => fields.need("content", content)?,
    };
    // Responses have the thought under both of these names.
    let thought = fields.get("reasoning_content", Json::text)?;
    let thought = thought.or(fields.get("reasoning", Json::text)?);
    Ok(Message {
        reasoning_content: thought.unwrap_or_default(),
        content,
        parts,
        role,
        name: fields.or_default("name", Json::text)?,
        tool_calls: fields.or_default("tool_calls", |list| list.list(tool_call))?,
        tool_call_id: fields.or_default("tool_call_id", Json::text)?,
    })
}

/// Reads a message's content, which is either a text or a list of parts.
fn content(json: &Json) -> Result<(String, Vec<Part>), Failure> {
    if json.is_text() {
        return Ok((json.text()?, Vec::new()));
    }
    if !json.is_list() {
        return Err(json.must_be("a string or a list of parts"));
    }
    let read_part = |json: &Json| part(json).map(|kind| Part { kind: Some(kind) });
    Ok((String::new(), json.short_list(MAX_PARTS, read_part)?))
}

fn part(json: &Json) -> Result<Kind, Failure> {
    if json.is_text() {
        return json.text().map(Kind::Text);
    }
    let mut part = json.object()?;
    let usual = if part.has("image_url") {
        "image_url"
    } else {
        "text"
    };
    match part.get("type", Json::text)?.as_deref().unwrap_or(usual) {
        "text" | "input_text" | "output_text" => part.need("text", Json::text).map(Kind::Text),
        "refusal" => part.need("refusal", Json::text).map(Kind::Text),
        "image_url" | "input_image" => part.need("image_url", image),
        kind => Err(json.invalid(format!(
            "has the type {}, but only \"text\" and \"image_url\" are supported",
            Failure::quote(kind)
        ))),
    }
}

fn image(json: &Json) -> Result<Kind, Failure> {
    let url = if json.is_text() {
        json.text()?
    } else {
        let mut fields = json.object()?;
        // The model's processor decides, so "low" is listed among the fields that were ignored.
        fields.allow("detail", r#""auto", "high""#);
        fields.need("url", Json::text)?
    };
    data_url::image(json, &url)
}

/// Reads the `function` of a tool, a call or a tool choice. No other type of those is supported.
fn function<'a>(fields: &mut Fields<'a>) -> Result<Fields<'a>, Failure> {
    match fields.take("type") {
        Some(kind) if !kind.is_among(r#""function""#) => {
            Err(kind.must_be("\"function\"; no other type is supported"))
        }
        _ => fields.need("function", Json::object),
    }
}

fn tool(json: &Json) -> Result<Tool, Failure> {
    let mut function = function(&mut json.object()?)?;
    Ok(Tool {
        name: function.need("name", Json::text)?,
        description: function.or_default("description", Json::text)?,
        parameters: function.or_default("parameters", Json::document)?,
        strict: function.or_default("strict", Json::flag)?,
    })
}

fn tool_call(json: &Json) -> Result<ToolCall, Failure> {
    let mut call = json.object()?;
    let mut function = function(&mut call)?;
    Ok(ToolCall {
        id: call.or_default("id", Json::text)?,
        name: function.need("name", Json::text)?,
        arguments: function.or_default("arguments", Json::document)?,
    })
}

fn tool_choice(json: &Json) -> Result<ToolChoice, Failure> {
    if !json.is_text() {
        return function(&mut json.object()?)?
            .need("name", Json::text)
            .map(ToolChoice::Named);
    }
    match json.text()?.as_str() {
        "auto" => Ok(ToolChoice::Auto),
        "none" => Ok(ToolChoice::None),
        "required" | "any" => Ok(ToolChoice::Required),
        _ => Err(json.must_be(
            r#""auto", "none", "required" or {"type": "function", "function": {"name": …}}"#,
        )),
    }
}
