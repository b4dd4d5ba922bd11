//! Reads a request of the Responses API.

use plimsoll_proto::{
    Failure,
    v1::{Tool, ToolCall, part::Kind},
};
use serde_json::{Map, Value, json};

use crate::{
    api::{
        json::{Fields, Json},
        rest::{Options, data_url, history::History},
        settings,
    },
    request::{
        Chat, Ending, ImageFields, Input, MAX_PARTS, MAX_TOOLS, Reasoning, Request, ToolChoice,
    },
};

const NOTHING_IS_STORED: &str =
    "refers to something stored, but this server stores nothing; send the whole history in `input`";
const NAMES: [(&str, &str); 3] = [
    ("messages", "input"),
    ("max_tokens", "max_output_tokens"),
    ("constraint", "text.format"),
];

pub fn read(fields: &mut Fields) -> Result<(Request, Options), Failure> {
    for name in ["previous_response_id", "conversation", "prompt"] {
        if let Some(reference) = fields.take(name) {
            return Err(reference.invalid(NOTHING_IS_STORED));
        }
    }
    fields.refuse(&[("background", "false"), ("n", "1"), ("top_logprobs", "0")])?;
    fields.allow("store", "false");
    fields.allow("truncation", r#""disabled""#);
    fields.allow("include", "[]");

    let names = Vec::from(NAMES.map(|(ours, theirs)| (ours, theirs.to_owned())));
    let chat = chat(fields).map_err(|failure| settings::renamed(failure, &names))?;
    let mut settings = settings::settings(fields)?;
    let max_tokens = fields.or_default("max_output_tokens", settings::token_limit)?;
    settings.max_tokens = max_tokens.or(settings.max_tokens);
    let constraint = fields.or_default("text", |text| {
        text.object()?
            .or_default("format", settings::response_format)
    })?;
    let options = Options {
        stream: fields.or_default("stream", Json::flag)?,
        repeated: repeated(&chat),
        names,
        ..Options::default()
    };
    let request = Request {
        model: fields.or_default("model", Json::text)?,
        inputs: vec![Input::Chat(chat)],
        settings,
        constraint,
    };
    Ok((request, options))
}

fn chat(fields: &mut Fields) -> Result<Chat, Failure> {
    let mut history = History::default();
    history.add("system", fields.or_default("instructions", content)?)?;
    fields.need("input", |input| {
        if input.is_text() {
            return history.add("user", content(input)?);
        }
        input.items()?.try_for_each(|one| item(&one, &mut history))
    })?;
    let tools = fields.or_default("tools", |list| list.short_list(MAX_TOOLS, tool))?;
    let mut reasoning = Reasoning {
        budget: fields.or_default("thinking_token_budget", settings::thought_budget)?,
        ..Reasoning::default()
    };
    if let Some(mut own) = fields.get("reasoning", Json::object)? {
        reasoning = settings::with_effort(reasoning, &mut own, "effort")?;
    }
    Ok(Chat {
        messages: history.messages,
        tools: tools.into_iter().flatten().collect(),
        tool_choice: fields.or_default("tool_choice", tool_choice)?,
        one_call_at_most: fields.get("parallel_tool_calls", Json::flag)? == Some(false),
        template_variables: fields.or_default("chat_template_kwargs", Json::document)?,
        reasoning,
        ending: Ending::NewTurn,
        image_fields: ImageFields {
            parts: "content",
            image: "image_url",
        },
    })
}

fn item(json: &Json, history: &mut History) -> Result<(), Failure> {
    let mut item = json.object()?;
    // These describe an item that came from a response.
    item.take("id");
    item.take("status");
    match item
        .get("type", Json::text)?
        .as_deref()
        .unwrap_or("message")
    {
        "message" => {
            let role = item.need("role", Json::text)?;
            history.add(&role, item.need("content", content)?)
        }
        "function_call" => history.add_call(ToolCall {
            id: item.need("call_id", Json::text)?,
            name: item.need("name", Json::text)?,
            arguments: item.or_default("arguments", Json::document)?,
        }),
        "function_call_output" => {
            let id = item.need("call_id", Json::text)?;
            history.add_result(id, item.or_default("output", content)?)
        }
        "reasoning" => {
            let mut texts = |name| {
                let text_of = |part: &Json| part.object()?.need("text", Json::text);
                item.or_default(name, |list| list.list(text_of))
            };
            let (own, summary) = (texts("content")?, texts("summary")?);
            let thought = if own.is_empty() { summary } else { own };
            history.add_thought(&thought.join("\n"))
        }
        "item_reference" => Err(json.invalid(NOTHING_IS_STORED)),
        // The rest are the calls of built-in tools, and their results.
        kind => {
            json.leave_out(kind);
            Ok(())
        }
    }
}

fn content(json: &Json) -> Result<Vec<Kind>, Failure> {
    if json.is_text() {
        return Ok(vec![Kind::Text(json.text()?)]);
    }
    json.short_list(MAX_PARTS, part)
}

fn part(json: &Json) -> Result<Kind, Failure> {
    let mut part = json.object()?;
    part.allow("annotations", "[]");
    part.allow("logprobs", "[]");
    part.allow("detail", r#""auto", "high""#);
    match part.need("type", Json::text)?.as_str() {
        "input_text" | "output_text" | "text" => part.need("text", Json::text).map(Kind::Text),
        "refusal" => part.need("refusal", Json::text).map(Kind::Text),
        "input_image" => part.need("image_url", |url| data_url::image(url, &url.text()?)),
        kind => Err(json.invalid(format!(
            "has the type {}, but only text and \"input_image\" are supported",
            Failure::quote(kind)
        ))),
    }
}

/// Any tool but a function is left out, and named among the fields that had no effect.
fn tool(json: &Json) -> Result<Option<Tool>, Failure> {
    let mut tool = json.object()?;
    let kind = tool.need("type", Json::text)?;
    if kind != "function" {
        json.leave_out(&kind);
        return Ok(None);
    }
    Ok(Some(Tool {
        name: tool.need("name", Json::text)?,
        description: tool.or_default("description", Json::text)?,
        parameters: tool.or_default("parameters", Json::document)?,
        strict: tool.or_default("strict", Json::flag)?,
    }))
}

fn tool_choice(json: &Json) -> Result<ToolChoice, Failure> {
    let refusal =
        || json.must_be(r#""auto", "none", "required" or {"type": "function", "name": …}"#);
    if json.is_text() {
        return match json.text()?.as_str() {
            "auto" => Ok(ToolChoice::Auto),
            "none" => Ok(ToolChoice::None),
            "required" => Ok(ToolChoice::Required),
            _ => Err(refusal()),
        };
    }
    let mut choice = json.object()?;
    match choice.need("type", Json::text)?.as_str() {
        "function" => choice.need("name", Json::text).map(ToolChoice::Named),
        _ => Err(refusal()),
    }
}

/// A response lists the tools in force. It leaves out their schemas, which can be large.
fn repeated(chat: &Chat) -> Map<String, Value> {
    let tool = |tool: &Tool| json!({"type": "function", "name": tool.name, "strict": tool.strict, "parameters": null});
    let choice = match &chat.tool_choice {
        ToolChoice::Auto => json!("auto"),
        ToolChoice::None => json!("none"),
        ToolChoice::Required => json!("required"),
        ToolChoice::Named(name) => json!({"type": "function", "name": name}),
    };
    let settings = [
        ("tools", chat.tools.iter().map(tool).collect()),
        ("tool_choice", choice),
        ("parallel_tool_calls", json!(!chat.one_call_at_most)),
    ];
    Map::from_iter(settings.map(|(name, value)| (name.to_owned(), value)))
}
