//! The rules that hold tool calls to their format, and their arguments to their schemas.

use std::collections::BTreeSet;

use plimsoll_proto::{Failure, v1::Tool};
use plimsoll_text::lark::{self, literal};
use serde_json::{Map, Value};

use super::{
    Chat, ToolChoice,
    grammar::{Rules, object},
    schema,
    schema_relaxing::relax,
    tools,
};
use crate::answer::{
    CallFormat, TextKind, gemma_calls, harmony, is_name_letter, mistral_calls, xml_calls,
};

/// A tool with more parameters than this has its arguments written as one JSON object.
const MAX_LISTED_PARAMETERS: usize = 64;

pub(super) struct CallGrammar<'a> {
    pub rules: &'a mut Rules,
    pub format: CallFormat,
    /// The keywords of the schemas that are not enforced.
    pub unenforced: &'a mut BTreeSet<&'static str>,
}

impl CallGrammar<'_> {
    /// The expression for a reply that may have calls. `answer` is what a reply without calls must
    /// match, if the request has a constraint.
    pub fn reply(&mut self, chat: &Chat, answer: Option<&str>) -> Result<String, Failure> {
        self.add_call_rule(chat)?;
        let is_named = matches!(chat.tool_choice, ToolChoice::Named(_));
        let (calls, text_or_calls) = match self.format {
            // The templates of these two take only one call a turn.
            CallFormat::Llama3 => {
                let text = lark::regex(r"\s*([^{\s](?s:.*))?");
                ("call".to_owned(), format!(r"/\s+/? call | {text}"))
            }
            CallFormat::Harmony => {
                let text = literal(harmony::FINAL);
                ("call".to_owned(), format!("call | {text} TEXT"))
            }
            _ => self.tagged(!chat.one_call_at_most && !is_named),
        };
        Ok(match (&chat.tool_choice, answer) {
            (ToolChoice::Auto, Some(answer)) => format!("{answer} | {calls}"),
            (ToolChoice::Auto, None) => text_or_calls,
            _ => calls,
        })
    }

    /// The expressions for calls alone and for text with any calls, where a tag starts a call.
    fn tagged(&mut self, allows_several: bool) -> (String, String) {
        let format = self.format;
        let (open, close) = format.tags();
        let has_lines = matches!(format, CallFormat::Hermes | CallFormat::QwenXml);
        let rest = if format.is_list() {
            let more = if allows_several {
                r#"(", " call)*"#
            } else {
                ""
            };
            format!(r#""[" call {more} {}"#, literal(&format!("]{close}")))
        } else if has_lines {
            format!(r#""\n" call "\n" {}"#, literal(close))
        } else {
            "call".to_owned()
        };
        self.rules.add("rest", rest);
        // The text ends at the first opening tag, so it can hold no call that escapes `rest`.
        self.rules.add_text_until("opening", open);

        let open = literal(open);
        if allows_several && !format.is_list() {
            let separator = if has_lines { r#""\n""# } else { "" };
            let calls = format!("{open} rest ({separator} {open} rest)*");
            (calls, "(opening rest)* TEXT".to_owned())
        } else {
            (format!("{open} rest"), "opening rest | TEXT".to_owned())
        }
    }

    /// Defines `call`: the name and the arguments of any tool that may be called.
    fn add_call_rule(&mut self, chat: &Chat) -> Result<(), Failure> {
        self.rules
            .add_text_until("any_xml", xml_calls::FUNCTION_END);
        self.rules
            .add_text_until("xml_text", xml_calls::PARAMETER_END);
        self.rules.add_text_until("any_gemma", gemma_calls::CLOSE);
        self.rules.add_text_until("gemma_text", gemma_calls::QUOTE);
        let mut calls = Vec::new();
        for (index, tool) in chat.tools.iter().enumerate() {
            let schema = match &chat.tool_choice {
                ToolChoice::Named(name) if *name != tool.name => continue,
                ToolChoice::Auto if !tool.strict => None,
                _ => Some(self.arguments_schema(index, tool)?),
            };
            calls.push(self.call(index, &tool.name, schema));
        }
        self.rules.add("call", calls.join(" | "));
        Ok(())
    }

    /// A function takes no argument that it does not name, unless its schema says so.
    fn arguments_schema(
        &mut self,
        index: usize,
        tool: &Tool,
    ) -> Result<Map<String, Value>, Failure> {
        let mut schema = tools::parameters(index, tool)?;
        relax(&mut schema, tool.strict, self.unenforced);
        let mut compositions = ["allOf", "anyOf", "oneOf", "$ref"].into_iter();
        let is_composed = compositions.any(|key| schema.contains_key(key));
        if schema.contains_key("properties") && !is_composed {
            schema.entry("additionalProperties").or_insert(false.into());
        }
        Ok(schema)
    }

    /// Without a schema, the arguments may be any.
    fn call(&mut self, index: usize, name: &str, schema: Option<Map<String, Value>>) -> String {
        let listed = schema
            .as_ref()
            .and_then(|schema| self.listed(index, schema));
        let is_free = schema.is_none();
        let json = format!("arguments_{index}");
        self.rules.add(&json, object(schema.unwrap_or_default()));

        let named_json = |key| {
            let head = literal(&format!(r#"{{"name": "{name}", "{key}": "#));
            format!(r#"{head} {json} "}}""#)
        };
        match self.format {
            CallFormat::Llama3 => named_json("parameters"),
            CallFormat::Harmony => format!("{} {json}", literal(&harmony::call_header(name))),
            CallFormat::Mistral => {
                let id = format!("({} /[a-zA-Z0-9]{{9}}/)?", literal(mistral_calls::CALL_ID));
                let arguments = literal(mistral_calls::ARGUMENTS);
                format!("{} {id} {arguments} {json}", literal(name))
            }
            CallFormat::QwenXml => {
                let head = literal(&format!("{}{name}>\n", xml_calls::FUNCTION));
                let end = xml_calls::FUNCTION_END;
                match listed {
                    _ if is_free => format!("{head} any_xml"),
                    Some(listed) => format!("{head} {listed} {}", literal(end)),
                    None => format!("{head} {json} {}", literal(&format!("\n{end}"))),
                }
            }
            CallFormat::Gemma4 => {
                let head = literal(name);
                let end = literal(gemma_calls::CLOSE);
                match listed {
                    _ if is_free => format!(r#"{head} "{{" any_gemma"#),
                    Some(listed) => format!(r#"{head} "{{" {listed} "}}" {end}"#),
                    None => format!("{head} {json} {end}"),
                }
            }
            _ => named_json("arguments"),
        }
    }

    /// The expression for arguments that are listed one by one, as Qwen's XML and Gemma have them.
    /// `None` if that could not enforce the whole schema, so that they must be one JSON object.
    fn listed(&mut self, tool: usize, schema: &Map<String, Value>) -> Option<String> {
        let separator = match self.format {
            CallFormat::QwenXml => "",
            CallFormat::Gemma4 => r#"",""#,
            _ => return None,
        };
        let mut parameters = flat_parameters(schema)?;
        if self.format == CallFormat::Gemma4 {
            parameters.sort_by_key(|parameter| parameter.name.to_lowercase());
        }
        let rule = |place: usize| format!("parameter_{tool}_{place}");
        for (place, parameter) in parameters.iter().enumerate() {
            let expression = match self.format {
                CallFormat::Gemma4 => parameter.in_gemma(),
                _ => parameter.in_xml(),
            };
            self.rules.add(&rule(place), expression);
        }

        // Any parameter up to the first required one may come first, with no separator before it.
        let mut lists = Vec::new();
        for (first, parameter) in parameters.iter().enumerate() {
            let mut list = rule(first);
            for (place, later) in parameters.iter().enumerate().skip(first + 1) {
                let optional = if later.is_required { "" } else { "?" };
                list += &format!(" ({separator} {}){optional}", rule(place));
            }
            lists.push(list);
            if parameter.is_required {
                return Some(format!("({})", lists.join(" | ")));
            }
        }
        if lists.is_empty() {
            return Some(String::new());
        }
        Some(format!("({})?", lists.join(" | ")))
    }
}

struct Parameter<'a> {
    name: &'a str,
    is_required: bool,
    values: Values,
}

enum Values {
    AnyText(TextKind),
    OneOf(Vec<String>),
    Json(Map<String, Value>),
}

/// The parameters of a schema that asks nothing of the arguments as a whole, and has no references.
fn flat_parameters(schema: &Map<String, Value>) -> Option<Vec<Parameter<'_>>> {
    let is_plain = |(keyword, value): (&String, &Value)| match keyword.as_str() {
        "type" | "properties" | "required" | "title" | "description" | "$schema" => true,
        "additionalProperties" => *value == false,
        _ => false,
    };
    let properties = schema.get("properties")?.as_object()?;
    let required = schema.get("required").and_then(Value::as_array);
    let required = required.map_or(&[][..], Vec::as_slice);
    let is_known = |name: &Value| {
        name.as_str()
            .is_some_and(|name| properties.contains_key(name))
    };
    let is_flat = schema.iter().all(is_plain) && required.iter().all(is_known);
    if !is_flat || properties.len() > MAX_LISTED_PARAMETERS {
        return None;
    }
    let mut parameters = Vec::new();
    for (name, own) in properties {
        let is_word = name.chars().all(|own| own != ':' && is_name_letter(own));
        parameters.push(Parameter {
            name,
            is_required: required.iter().any(|other| other == name),
            values: Values::of(own).filter(|_| is_word && !name.is_empty())?,
        });
    }
    Some(parameters)
}

impl Values {
    fn of(schema: &Value) -> Option<Self> {
        let text = schema.to_string();
        let has = |keyword: &str| text.contains(&format!("\"{keyword}\":"));
        if has("$ref") {
            return None;
        }
        let Some(kind) = schema::text_kind(schema, &Value::Null) else {
            return Some(Self::Json(schema.as_object()?.clone()));
        };
        let limits = [
            "pattern",
            "format",
            "minLength",
            "maxLength",
            "const",
            "allOf",
            "oneOf",
        ];
        if limits.into_iter().any(has) {
            return None;
        }
        if !has("enum") {
            return Some(Self::AnyText(kind));
        }
        let choices = schema["enum"].as_array()?.iter();
        let choices = choices.map(|choice| choice.as_str().map(str::to_owned));
        choices.collect::<Option<_>>().map(Self::OneOf)
    }
}

impl Parameter<'_> {
    fn in_xml(&self) -> String {
        let head = literal(&format!("{}{}>\n", xml_calls::PARAMETER, self.name));
        let end = format!("\n{}\n", xml_calls::PARAMETER_END);
        match &self.values {
            Values::AnyText(_) => format!(r#"{head} xml_text "\n""#),
            Values::OneOf(texts) => format!("{head} {}", one_of_between("", texts, &end)),
            Values::Json(schema) => {
                format!("{head} {} {}", lark::json(schema.clone()), literal(&end))
            }
        }
    }

    fn in_gemma(&self) -> String {
        let quote = gemma_calls::QUOTE;
        let text = format!("{} gemma_text", literal(quote));
        let value = match &self.values {
            Values::AnyText(TextKind::Text) => text,
            Values::AnyText(TextKind::TextOrNull) => format!(r#"({text} | "null")"#),
            Values::OneOf(texts) => one_of_between(quote, texts, quote),
            Values::Json(schema) => lark::json(schema.clone()),
        };
        format!("{} {value}", literal(&format!("{}:", self.name)))
    }
}

fn one_of_between(before: &str, texts: &[String], after: &str) -> String {
    let whole = texts.iter().map(|text| format!("{before}{text}{after}"));
    lark::one_of(&Vec::from_iter(whole))
}
