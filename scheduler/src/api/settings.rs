//! Sampling settings and constraints in JSON, under the names that OpenAI's and vLLM's clients use.

use std::collections::HashMap;

use plimsoll_proto::Failure;
use plimsoll_units::Tokens;

use super::json::{Fields, Json};
use crate::request::{Constraint, Reasoning, Settings};

/// Settings of other servers that would change the answer, each with the values at which it would
/// not.
const UNSUPPORTED: [(&str, &str); 13] = [
    ("use_beam_search", "false"),
    ("length_penalty", "1"),
    ("typical_p", "1"),
    ("mirostat", "0"),
    ("bad_words", "[]"),
    ("allowed_token_ids", ""),
    ("logits_processors", "[]"),
    ("prompt_logprobs", ""),
    ("truncate_prompt_tokens", ""),
    ("grammar", r#""""#),
    ("guided_grammar", r#""""#),
    ("structural_tag", ""),
    ("prompt_embeds", ""),
];

const LEAST_TOP_P: f32 = 1e-9;

/// Reads all the settings but `logprobs` and `echo`, whose form differs between APIs.
pub fn settings(fields: &mut Fields) -> Result<Settings, Failure> {
    let n = fields.get("n", Json::int)?;
    fields.refuse(&UNSUPPORTED)?;
    fields.refuse(&[("best_of", &format!("1, {}", n.unwrap_or(1)))])?;
    let max_tokens = fields.or_default("max_tokens", token_limit)?;
    let top_p = fields.get("top_p", Json::number)?;
    Ok(Settings {
        max_tokens: fields
            .or_default("max_completion_tokens", token_limit)?
            .or(max_tokens),
        min_tokens: fields.get("min_tokens", Json::ceiling)?,
        temperature: fields.get("temperature", Json::number)?,
        top_k: fields.get("top_k", Json::ceiling)?,
        // OpenAI's range starts at 0, which leaves only the likeliest token.
        top_p: top_p.map(|top_p| if top_p == 0.0 { LEAST_TOP_P } else { top_p }),
        min_p: fields.get("min_p", Json::number)?,
        repetition_penalty: fields.get("repetition_penalty", Json::number)?,
        presence_penalty: fields.get("presence_penalty", Json::number)?,
        frequency_penalty: fields.get("frequency_penalty", Json::number)?,
        logit_bias: fields.or_default("logit_bias", biases)?,
        seed: fields.or_default("seed", seed)?,
        stop: fields.or_default("stop", stop)?,
        stop_token_ids: fields.or_default("stop_token_ids", |ids| ids.list(Json::int))?,
        ignore_eos: fields.or_default("ignore_eos", Json::flag)?,
        n,
        logprobs: None,
        echo: false,
        priority: fields.or_default("priority", Json::int)?,
        includes_stop_string: fields.or_default("include_stop_str_in_output", Json::flag)?,
        shows_special_tokens: fields.get("skip_special_tokens", Json::flag)? == Some(false),
        cache_salt: fields.or_default("cache_salt", Json::text)?,
    })
}

/// llama.cpp's clients use -1 for no limit.
pub fn token_limit(json: &Json) -> Result<Option<i32>, Failure> {
    Ok(Some(json.ceiling()?).filter(|&limit| limit != -1))
}

/// Reads a budget of thinking tokens.
pub fn thought_budget(json: &Json) -> Result<Option<Tokens>, Failure> {
    let budget = token_limit(json)?.map(usize::try_from).transpose();
    let budget = budget.map_err(|_| json.must_be("0 or more, or -1 for no limit"))?;
    Ok(budget.map(Tokens))
}

/// Adds the effort in the field `name` to `reasoning`.
pub fn with_effort(
    reasoning: Reasoning,
    fields: &mut Fields,
    name: &str,
) -> Result<Reasoning, Failure> {
    match fields.take(name) {
        Some(effort) => reasoning.with_effort(effort.path(), &effort.text()?),
        None => Ok(reasoning),
    }
}

fn biases(json: &Json) -> Result<HashMap<i32, f32>, Failure> {
    // PHP and Lua write an empty map as an empty list.
    if json.is_among("[]") {
        return Ok(HashMap::new());
    }
    let mut fields = json.object()?;
    let names = fields.names();
    let bias = |name: String| {
        let id = name.trim().parse().map_err(|_| {
            let key = Failure::quote(&name);
            json.invalid(format!("has the key {key}, which is not a token id"))
        })?;
        Ok((id, fields.need(&name, Json::number)?))
    };
    names.into_iter().map(bias).collect()
}

/// Clients use -1 for a random seed.
fn seed(json: &Json) -> Result<Option<u64>, Failure> {
    match json.whole()? {
        -1 => Ok(None),
        seed if (i64::MIN.into()..=u64::MAX.into()).contains(&seed) => Ok(Some(seed as u64)),
        _ => Err(json.must_be("within the range of 64 bits")),
    }
}

/// An empty string asks for nothing.
pub fn stop(json: &Json) -> Result<Vec<String>, Failure> {
    let mut stops = if json.is_list() {
        json.list(Json::text)?
    } else {
        vec![json.text()?]
    };
    stops.retain(|stop| !stop.is_empty());
    Ok(stops)
}

/// Reads a request's constraint, if it has one, and returns it after the name of its field.
pub fn constraint(fields: &mut Fields) -> Result<Option<(String, Constraint)>, Failure> {
    let mut found = by_kind(fields, "guided_")?;
    if let Some(mut nested) = fields.get("structured_outputs", Json::object)? {
        nested.refuse(&UNSUPPORTED)?;
        for (name, constraint) in by_kind(&mut nested, "")? {
            found.push((format!("structured_outputs.{name}"), constraint));
        }
    }
    if let Some(constraint) = fields.or_default("response_format", response_format)? {
        found.push(("response_format".to_owned(), constraint));
    }
    match &found[..] {
        [(first, _), (second, _), ..] => Err(Failure::invalid(
            first,
            format!("cannot go with `{second}`; set one of them"),
        )),
        _ => Ok(found.pop()),
    }
}

fn by_kind(fields: &mut Fields, prefix: &str) -> Result<Vec<(String, Constraint)>, Failure> {
    let name = |kind| format!("{prefix}{kind}");
    let mut found = Vec::new();
    if let Some(schema) = fields.get(&name("json"), Json::document)? {
        found.push((name("json"), Constraint::JsonSchema(schema)));
    }
    if let Some(pattern) = fields.get(&name("regex"), Json::text)? {
        found.push((name("regex"), Constraint::Regex(pattern)));
    }
    if let Some(texts) = fields.get(&name("choice"), |texts| texts.list(Json::text))? {
        found.push((name("choice"), Constraint::Choice(texts)));
    }
    if fields.or_default(&name("json_object"), Json::flag)? {
        found.push((name("json_object"), Constraint::JsonObject));
    }
    Ok(found)
}

pub fn response_format(json: &Json) -> Result<Option<Constraint>, Failure> {
    let mut format = json.object()?;
    let kind = format.need("type", Json::text)?;
    // The Responses API, Anthropic's and llama.cpp's have the schema beside the type.
    format.take("name");
    format.take("strict");
    let beside = format
        .get("schema", Json::document)?
        .map(Constraint::JsonSchema);
    match (kind.as_str(), beside) {
        ("text", None) => Ok(None),
        ("json_object" | "json_schema", Some(schema)) => Ok(Some(schema)),
        ("json_object", None) => Ok(Some(Constraint::JsonObject)),
        ("json_schema", None) => {
            let mut named = format.need("json_schema", Json::object)?;
            // The name is only a label, and every schema is enforced.
            named.take("name");
            named.take("strict");
            let schema = named.need("schema", Json::document)?;
            Ok(Some(Constraint::JsonSchema(schema)))
        }
        _ => Err(json.invalid(format!(
            "has the type {}, but must have json_schema, json_object, or text and no schema",
            Failure::quote(&kind)
        ))),
    }
}

/// Gives a failure's field the name that the client used, in place of the one that gRPC has.
pub fn renamed(mut failure: Failure, names: &[(&str, String)]) -> Failure {
    if let Failure::InvalidField { field, .. } | Failure::InputTooLong { field, .. } = &mut failure
        && let Some(renamed) = names
            .iter()
            .find_map(|(from, to)| Some(format!("{to}{}", field.strip_prefix(from)?)))
    {
        *field = renamed;
    }
    failure
}
