//! Takes out of a tool's schema what no grammar can enforce, so that the rest still is.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

const UNENFORCEABLE: [&str; 14] = [
    "uniqueItems",
    "not",
    "if",
    "then",
    "else",
    "contains",
    "minContains",
    "maxContains",
    "propertyNames",
    "dependentRequired",
    "dependentSchemas",
    "dependencies",
    "unevaluatedProperties",
    "unevaluatedItems",
];
const ENFORCED_FORMATS: [&str; 10] = [
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
];
/// The keywords whose value is a schema or a list of schemas.
const HOLDING_SCHEMAS: [&str; 7] = [
    "items",
    "prefixItems",
    "additionalItems",
    "additionalProperties",
    "anyOf",
    "oneOf",
    "allOf",
];
/// The keywords whose value has a schema for each name.
const NAMING_SCHEMAS: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];
/// What a pattern may have in Python or JavaScript, and not in a grammar.
const LOOK_AROUND: [&str; 6] = ["(?=", "(?!", "(?<=", "(?<!", r"\b", r"\B"];

/// Drops the keywords that ask for nothing. Unless `is_strict`, it also drops those that cannot be
/// enforced, and adds their names to `lost`. In a strict schema, the compiler refuses them by name.
pub(super) fn relax(
    schema: &mut Map<String, Value>,
    is_strict: bool,
    lost: &mut BTreeSet<&'static str>,
) {
    simplify(schema);
    if !is_strict {
        drop_unenforceable(schema, lost);
    }
    for (keyword, value) in schema {
        let holds_schemas = HOLDING_SCHEMAS.contains(&keyword.as_str());
        let names_schemas = NAMING_SCHEMAS.contains(&keyword.as_str());
        let inner: Vec<&mut Value> = match value {
            Value::Object(named) if names_schemas => named.values_mut().collect(),
            Value::Array(list) if holds_schemas => list.iter_mut().collect(),
            one if holds_schemas => vec![one],
            _ => continue,
        };
        for inner in inner.into_iter().filter_map(Value::as_object_mut) {
            relax(inner, is_strict, lost);
        }
    }
}

fn simplify(schema: &mut Map<String, Value>) {
    let is_idle = |keyword: &str, value: &Value| match keyword {
        "deprecated" | "contentSchema" => true,
        "uniqueItems" => *value == false,
        "propertyNames" => *value == json!({"type": "string"}),
        _ => false,
    };
    schema.retain(|keyword, value| !is_idle(keyword, value));
    // The members of a tagged union exclude each other.
    if schema.shift_remove("discriminator").is_some() {
        one_of_to_any_of(schema);
    }
    let format = schema.get("format").and_then(Value::as_str);
    if let Some(version @ ("1" | "3" | "4" | "5")) = format.and_then(|own| own.strip_prefix("uuid"))
        && !schema.contains_key("pattern")
    {
        let hex = "[0-9a-f]";
        let end = format!("{hex}{{3}}-[89ab]{hex}{{3}}-{hex}{{12}}");
        let pattern = format!("^{hex}{{8}}-{hex}{{4}}-{version}{end}$");
        schema.shift_remove("format");
        schema.insert("pattern".to_owned(), pattern.into());
    }
}

fn drop_unenforceable(schema: &mut Map<String, Value>, lost: &mut BTreeSet<&'static str>) {
    let text = |keyword| schema.get(keyword).and_then(Value::as_str);
    let looks_around = |pattern: &str| LOOK_AROUND.iter().any(|sign| pattern.contains(sign));
    let mut keywords = UNENFORCEABLE.to_vec();
    if text("format").is_some_and(|format| !ENFORCED_FORMATS.contains(&format)) {
        keywords.push("format");
    }
    if text("pattern").is_some_and(looks_around) {
        keywords.push("pattern");
    }
    for keyword in keywords {
        if schema.shift_remove(keyword).is_some() {
            lost.insert(keyword);
        }
    }
    if one_of_to_any_of(schema) {
        lost.insert("oneOf");
    }
}

fn one_of_to_any_of(schema: &mut Map<String, Value>) -> bool {
    if !schema.contains_key("anyOf")
        && let Some(members) = schema.shift_remove("oneOf")
    {
        schema.insert("anyOf".to_owned(), members);
        return true;
    }
    false
}
