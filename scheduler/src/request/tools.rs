//! The functions that a model may call.

use std::collections::HashSet;

use plimsoll_proto::{Failure, v1::Tool};
use serde_json::{Map, Value, json};

use super::{
    limits::{MAX_TOOL_NAME_BYTES, MAX_TOOLS, at_most},
    schema,
};
use crate::answer::{CallFormat, ExpectedCalls, is_name_letter};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}

/// Checks a chat's tools, and lists them as `transformers` takes them.
pub(super) fn describe(tools: &[Tool], choice: &ToolChoice) -> Result<Value, Failure> {
    at_most("tools", tools.len(), MAX_TOOLS, "tools")?;
    let mut names = HashSet::new();
    let mut described = Vec::new();
    for (index, tool) in tools.iter().enumerate() {
        let name = &tool.name;
        let refuse = |problem: &str| Err(Failure::invalid(format!("tools[{index}].name"), problem));
        let is_plain = name.chars().all(is_name_letter);
        if !is_plain || !(1..=MAX_TOOL_NAME_BYTES).contains(&name.len()) {
            return refuse(&format!(
                "must be 1 to {MAX_TOOL_NAME_BYTES} letters, digits and any of _-.:/"
            ));
        }
        if !names.insert(name) {
            return refuse(&format!("is {name:?}, as is an earlier tool's"));
        }
        let function = json!({
            "name": name,
            "description": tool.description,
            "parameters": parameters(index, tool)?,
        });
        described.push(json!({"type": "function", "function": function}));
    }
    match choice {
        ToolChoice::Named(name) if !names.contains(name) => Err(Failure::invalid(
            "tool_choice",
            format!("names {}, which is not among `tools`", Failure::quote(name)),
        )),
        ToolChoice::Required if names.is_empty() => Err(Failure::invalid(
            "tool_choice",
            "requires a call, but `tools` is empty",
        )),
        _ => Ok(described.into()),
    }
}

/// The schema of the arguments of the tool at `index`.
pub(super) fn parameters(index: usize, tool: &Tool) -> Result<Map<String, Value>, Failure> {
    let field = format!("tools[{index}].parameters");
    let text = match tool.parameters.trim() {
        "" => r#"{"type": "object", "properties": {}}"#,
        given => given,
    };
    let schema = schema::parse(&field, text)?;
    match schema.get("type") {
        Some(kind) if kind != "object" => Err(Failure::invalid(
            field,
            format!("has the type {kind}, but arguments are an object"),
        )),
        _ => Ok(schema),
    }
}

/// What the parser of an answer needs to know of a chat's tools.
pub(super) fn expected_calls(tools: &[Tool], format: CallFormat) -> Result<ExpectedCalls, Failure> {
    let names = tools.iter().map(|tool| tool.name.clone());
    let mut calls = ExpectedCalls::new(format, names.collect());
    if format != CallFormat::QwenXml {
        return Ok(calls);
    }
    for (index, tool) in tools.iter().enumerate() {
        let root = Value::Object(parameters(index, tool)?);
        for (name, own) in root["properties"].as_object().into_iter().flatten() {
            if let Some(kind) = schema::text_kind(own, &root) {
                calls.text_parameters.insert((index, name.clone()), kind);
            }
        }
    }
    Ok(calls)
}
