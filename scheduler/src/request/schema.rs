//! Reads the JSON Schemas of constraints and of tools.

use plimsoll_proto::Failure;
use serde_json::{Map, Value};

use super::limits::{MAX_CONSTRAINT_BYTES, MAX_SCHEMA_DEPTH, at_most};
use crate::answer::TextKind;

/// The search for a value's types stops after this many schemas, since references may form a circle.
const MAX_ALTERNATIVES: usize = 64;

/// Parses a schema, and checks its size and its depth. Errors name `field`.
pub(super) fn parse(field: &str, text: &str) -> Result<Map<String, Value>, Failure> {
    at_most(field, text.len(), MAX_CONSTRAINT_BYTES, "bytes")?;
    let too_deep = || {
        Failure::invalid(
            field,
            format!("nests more deeply than the limit of {MAX_SCHEMA_DEPTH} levels"),
        )
    };
    match serde_json::from_str(text) {
        Ok(schema) if depth(&schema) > MAX_SCHEMA_DEPTH => Err(too_deep()),
        Ok(Value::Object(schema)) => Ok(schema),
        Ok(Value::Bool(true)) => Ok(Map::new()),
        Ok(_) => Err(Failure::invalid(
            field,
            "must be a JSON Schema, which is an object",
        )),
        Err(error) if error.to_string().starts_with("recursion limit") => Err(too_deep()),
        Err(error) => Err(Failure::invalid(field, format!("is not JSON: {error}"))),
    }
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(entries) => 1 + entries.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

/// Says whether a schema allows only strings, or only strings and null. References lead into `root`.
pub(super) fn text_kind(schema: &Value, root: &Value) -> Option<TextKind> {
    let mut kind = None;
    let mut is_nullable = false;
    let mut alternatives = vec![schema];
    for _ in 0..MAX_ALTERNATIVES {
        let Some(schema) = alternatives.pop() else {
            return kind.map(|text| {
                if is_nullable {
                    TextKind::TextOrNull
                } else {
                    text
                }
            });
        };
        if let Some(types) = stated_types(schema) {
            for name in types {
                match name {
                    "string" => kind = Some(TextKind::Text),
                    "null" => is_nullable = true,
                    _ => return None,
                }
            }
        } else if let Some(reference) = schema["$ref"].as_str() {
            alternatives.push(root.pointer(reference.strip_prefix('#')?)?);
        } else {
            let mut lists = ["anyOf", "oneOf", "allOf"].into_iter();
            let list = lists.find_map(|key| schema[key].as_array())?;
            alternatives.extend(list.iter().take(MAX_ALTERNATIVES));
        }
    }
    None
}

/// The types that a schema names, or else those of the values that it lists.
fn stated_types(schema: &Value) -> Option<Vec<&str>> {
    let type_of = |value: &Value| match value {
        Value::String(_) => "string",
        Value::Null => "null",
        _ => "other",
    };
    match (&schema["type"], &schema["enum"]) {
        (Value::String(name), _) => Some(vec![name]),
        (Value::Array(names), _) => names.iter().map(Value::as_str).collect(),
        (_, Value::Array(values)) => Some(values.iter().map(type_of).collect()),
        _ => schema.get("const").map(|value| vec![type_of(value)]),
    }
}
