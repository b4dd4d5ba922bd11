//! Reads a request of the Messages API.

use plimsoll_proto::{
    Failure,
    v1::{Tool, ToolCall, part::Kind},
};

use crate::{
    api::{
        json::{Fields, Json},
        rest::{Options, data_url, history::History},
        settings,
    },
    request::{
        Chat, Constraint, Ending, ImageFields, Input, MAX_PARTS, MAX_TOOLS, Reasoning, Request,
        ToolChoice,
    },
};

/// Claude Code starts its system prompt with such a line. It differs in every request, and so would
/// keep every prefix from being found in the cache.
const BILLING_LINE: &str = "x-anthropic-billing-header:";
const NAMES: [(&str, &str); 2] = [
    ("stop", "stop_sequences"),
    ("constraint", "output_config.format"),
];

pub fn read(fields: &mut Fields) -> Result<(Request, Options), Failure> {
    fields.refuse(&[("n", "1")])?;
    let (chat, constraint) = chat(fields)?;
    let mut settings = settings::settings(fields)?;
    let stops = fields.or_default("stop_sequences", settings::stop)?;
    settings.stop.extend(stops);
    let options = Options {
        stream: fields.or_default("stream", Json::flag)?,
        names: Vec::from(NAMES.map(|(ours, theirs)| (ours, theirs.to_owned()))),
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

/// Reads the model's name and the input whose tokens are to be counted.
pub fn read_input(fields: &mut Fields) -> Result<(String, Input), Failure> {
    let (chat, _) = chat(fields)?;
    Ok((fields.or_default("model", Json::text)?, Input::Chat(chat)))
}

fn chat(fields: &mut Fields) -> Result<(Chat, Option<Constraint>), Failure> {
    let mut history = History::default();
    let mut system = fields.or_default("system", content)?;
    system.retain(|part| !matches!(part, Kind::Text(text) if text.starts_with(BILLING_LINE)));
    history.add("system", system)?;
    fields.need("messages", |list| {
        list.items()?
            .try_for_each(|one| message(&one, &mut history))
    })?;

    let mut reasoning = fields.or_default("thinking", thinking)?;
    let mut constraint = fields.or_default("output_format", settings::response_format)?;
    if let Some(mut config) = fields.get("output_config", Json::object)? {
        reasoning = settings::with_effort(reasoning, &mut config, "effort")?;
        constraint = config
            .or_default("format", settings::response_format)?
            .or(constraint);
    }
    // In this API, a model thinks only when it is asked to.
    reasoning.is_enabled.get_or_insert(false);

    let tools = fields.or_default("tools", |list| list.short_list(MAX_TOOLS, tool))?;
    let (tool_choice, one_call_at_most) = fields.or_default("tool_choice", tool_choice)?;
    let ending = match history.messages.last() {
        Some(last) if last.role == "assistant" => Ending::InLastMessage,
        _ => Ending::NewTurn,
    };
    let chat = Chat {
        messages: history.messages,
        tools: tools.into_iter().flatten().collect(),
        tool_choice,
        one_call_at_most,
        template_variables: fields.or_default("chat_template_kwargs", Json::document)?,
        reasoning,
        ending,
        image_fields: ImageFields {
            parts: "content",
            image: "source",
        },
    };
    Ok((chat, constraint))
}

fn message(json: &Json, history: &mut History) -> Result<(), Failure> {
    let mut message = json.object()?;
    let role = message.need("role", Json::text)?;
    message.need("content", |blocks| {
        if blocks.is_text() {
            return history.add(&role, content(blocks)?);
        }
        blocks
            .items()?
            .try_for_each(|one| block(&one, &role, history))
    })
}

fn block(json: &Json, role: &str, history: &mut History) -> Result<(), Failure> {
    let mut block = json.object()?;
    match block.need("type", Json::text)?.as_str() {
        "thinking" => {
            block.take("signature");
            history.add_thought(&block.need("thinking", Json::text)?)
        }
        "tool_use" => history.add_call(ToolCall {
            id: block.need("id", Json::text)?,
            name: block.need("name", Json::text)?,
            arguments: block.or_default("input", Json::document)?,
        }),
        "tool_result" => {
            block.allow("is_error", "false");
            let id = block.need("tool_use_id", Json::text)?;
            history.add_result(id, block.or_default("content", content)?)
        }
        kind => history.add(role, Vec::from_iter(part(json, kind, &mut block)?)),
    }
}

/// Reads a string, or a list of blocks of text and images.
fn content(json: &Json) -> Result<Vec<Kind>, Failure> {
    if json.is_text() {
        return Ok(vec![Kind::Text(json.text()?)]);
    }
    let parts = json.short_list(MAX_PARTS, |json| {
        let mut block = json.object()?;
        let kind = block.need("type", Json::text)?;
        part(json, &kind, &mut block)
    })?;
    Ok(parts.into_iter().flatten().collect())
}

fn part(json: &Json, kind: &str, block: &mut Fields) -> Result<Option<Kind>, Failure> {
    // Only Anthropic's own servers can use these.
    let is_theirs = ["redacted_thinking", "server_tool_use", "tool_reference"].contains(&kind);
    match kind {
        "text" => block.need("text", Json::text).map(Kind::Text).map(Some),
        "image" => block.need("source", image).map(Some),
        "document" => block.need("source", document).map(Some),
        _ if is_theirs || kind.ends_with("_tool_result") => {
            json.leave_out(kind);
            Ok(None)
        }
        _ => Err(json.invalid(format!(
            "has the type {}, which is not supported",
            Failure::quote(kind)
        ))),
    }
}

fn image(json: &Json) -> Result<Kind, Failure> {
    let mut source = json.object()?;
    source.take("media_type");
    let url = match source.need("type", Json::text)?.as_str() {
        "base64" => format!("data:;base64,{}", source.need("data", Json::text)?),
        _ => source.need("url", Json::text)?,
    };
    data_url::image(json, &url)
}

fn document(json: &Json) -> Result<Kind, Failure> {
    let mut source = json.object()?;
    source.take("media_type");
    match source.need("type", Json::text)?.as_str() {
        "text" => source.need("data", Json::text).map(Kind::Text),
        _ => {
            Err(json.invalid("is not plain text, which is the only kind of document that is read"))
        }
    }
}

/// A built-in tool is left out, and named among the fields that had no effect.
fn tool(json: &Json) -> Result<Option<Tool>, Failure> {
    let mut tool = json.object()?;
    if let Some(kind) = tool
        .get("type", Json::text)?
        .filter(|kind| kind != "custom")
    {
        json.leave_out(&kind);
        return Ok(None);
    }
    Ok(Some(Tool {
        name: tool.need("name", Json::text)?,
        description: tool.or_default("description", Json::text)?,
        parameters: tool.or_default("input_schema", Json::document)?,
        strict: tool.or_default("strict", Json::flag)?,
    }))
}

/// Also returns whether there may be only one call.
fn tool_choice(json: &Json) -> Result<(ToolChoice, bool), Failure> {
    let mut fields = json.object()?;
    let choice = match fields.need("type", Json::text)?.as_str() {
        "auto" => ToolChoice::Auto,
        "none" => ToolChoice::None,
        "any" => ToolChoice::Required,
        "tool" => ToolChoice::Named(fields.need("name", Json::text)?),
        _ => return Err(json.must_be("of the type auto, any, tool or none")),
    };
    let is_single = fields.or_default("disable_parallel_tool_use", Json::flag)?;
    Ok((choice, is_single))
}

fn thinking(json: &Json) -> Result<Reasoning, Failure> {
    let mut fields = json.object()?;
    let is_enabled = match fields.need("type", Json::text)?.as_str() {
        "enabled" | "adaptive" => true,
        "disabled" => false,
        _ => return Err(json.must_be("of the type enabled, adaptive or disabled")),
    };
    Ok(Reasoning {
        is_enabled: Some(is_enabled),
        effort: None,
        budget: fields.or_default("budget_tokens", settings::thought_budget)?,
    })
}
