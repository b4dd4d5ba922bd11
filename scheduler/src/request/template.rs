//! A model's Jinja chat template, set up as `transformers` sets it up.

use std::{collections::HashMap, fmt::Write};

use minijinja::{Environment, Error, ErrorKind, Value, syntax::SyntaxConfig, value::Serde};
use plimsoll_proto::Failure;
use serde_json::{Map, Value as Json, json};

use super::{capabilities::TemplateCapabilities, escaper::unescape, python_json, python_methods};

const NAME: &str = "chat template";
/// The most template instructions for one request. That is about a second's work, and 5,000 for
/// each message of the longest chat.
const FUEL: u64 = 50_000_000;

pub struct ChatTemplate {
    environment: Environment<'static>,
    pub capabilities: TemplateCapabilities,
    content: Content,
    /// Phi-4's template takes the tools as a text in the system message.
    takes_tools_in_system: bool,
}

/// The form in which a template takes a message's content.
enum Content {
    /// One text, with a line for each part. An image's line is the model's image token.
    Text {
        image: String,
    },
    Parts,
}

impl ChatTemplate {
    /// `image` is the model's image token, if it has one.
    pub fn new(
        source: &str,
        special_tokens: &HashMap<String, String>,
        image: Option<&str>,
    ) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_syntax(
            SyntaxConfig::builder()
                .trim_blocks(true)
                .lstrip_blocks(true)
                .build()?,
        );
        environment.set_fuel(Some(FUEL));
        // Debug output would quote the conversation.
        environment.set_debug(false);
        python_methods::add_to(&mut environment);
        environment.add_filter("tojson", python_json::tojson);
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        for (name, token) in special_tokens {
            environment.add_global(name.clone(), token.clone());
        }
        // Jinja reads every kind of line ending as "\n".
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        environment.add_template_owned(NAME, without_generation_tags(&source))?;
        let mut template = Self {
            environment,
            capabilities: TemplateCapabilities::default(),
            content: Content::Parts,
            takes_tools_in_system: false,
        };
        if !image.is_some_and(|token| template.shows_parts(token)) {
            template.content = Content::Text {
                image: image.unwrap_or_default().to_owned(),
            };
        }
        template.takes_tools_in_system = template.shows_tools_of_system();
        let render = |messages, tools, variables| template.try_render(messages, tools, variables);
        template.capabilities = TemplateCapabilities::detect(&source, &render, is_raised)?;
        Ok(template)
    }

    fn shows_parts(&self, image: &str) -> bool {
        let parts = json!([{"type": "image"}, {"type": "text", "text": "Hello"}]);
        let message = json!({"role": "user", "content": parts});
        self.try_render(vec![message], Json::Null, Map::new())
            .is_ok_and(|text| text.contains(image))
    }

    fn shows_tools_of_system(&self) -> bool {
        let system = json!({"role": "system", "content": "", "tools": "sample_tool"});
        let user = json!({"role": "user", "content": "Hello"});
        self.try_render(vec![system, user], Json::Null, Map::new())
            .is_ok_and(|text| text.contains("<|tool|>sample_tool"))
    }

    /// Whether the template would silently leave out a message with this role.
    pub fn drops_role(&self, role: &str) -> bool {
        // Some templates show a tool's result only after its call.
        if role == "tool" && self.capabilities.shows_results {
            return false;
        }
        let messages = vec![
            json!({"role": "user", "content": "Hello"}),
            json!({"role": role, "content": "sample_text"}),
        ];
        self.try_render(messages, Json::Null, Map::new())
            .is_ok_and(|text| !text.contains("sample_text"))
    }

    fn try_render(
        &self,
        mut messages: Vec<Json>,
        tools: Json,
        mut variables: Map<String, Json>,
    ) -> Result<String, Error> {
        for content in messages
            .iter_mut()
            .filter_map(|message| message.get_mut("content"))
        {
            *content = match (content.take(), &self.content) {
                (Json::String(text), Content::Parts) => json!([{"type": "text", "text": text}]),
                (Json::Array(parts), Content::Text { image }) if !has_thought(&parts) => {
                    let lines: Vec<_> = parts
                        .iter()
                        .map(|part| part["text"].as_str().unwrap_or(image))
                        .collect();
                    lines.join("\n").into()
                }
                (content, _) => content,
            };
        }
        if self.takes_tools_in_system {
            put_in_system_message(&tools, &mut messages)?;
        }
        variables
            .entry("add_generation_prompt")
            .or_insert(true.into());
        variables.entry("documents").or_insert(Json::Null);
        variables.extend([
            ("messages".to_owned(), messages.into()),
            ("tools".to_owned(), tools),
        ]);
        self.environment
            .get_template(NAME)?
            .render(Value::from(Serde(variables)))
    }

    /// `tools` is null if there are none.
    pub fn render(
        &self,
        messages: Vec<Json>,
        tools: Json,
        variables: Map<String, Json>,
    ) -> Result<String, Failure> {
        self.try_render(messages, tools, variables)
            .map_err(|error| {
                let problem = match error.kind() {
                    ErrorKind::OutOfFuel => {
                        format!("they take over {FUEL} of its instructions; send fewer")
                    }
                    kind => error.detail().map_or_else(|| kind.to_string(), unescape),
                };
                Failure::invalid(
                    "messages",
                    format!("the model's chat template refused them: {problem}"),
                )
            })
    }
}

/// Only a template that takes a thought as a part is given one.
fn has_thought(parts: &[Json]) -> bool {
    parts.iter().any(|part| part["type"] == "thinking")
}

fn put_in_system_message(tools: &Json, messages: &mut Vec<Json>) -> Result<(), Error> {
    let Some(tools) = tools.as_array().filter(|tools| !tools.is_empty()) else {
        return Ok(());
    };
    if messages
        .first()
        .is_none_or(|first| first["role"] != "system")
    {
        messages.insert(0, json!({"role": "system", "content": ""}));
    }
    let functions = Vec::from_iter(tools.iter().map(|tool| &tool["function"]));
    messages[0]["tools"] = python_json::dumps(&Value::from(Serde(functions)))?.into();
    Ok(())
}

/// `{% generation %}` only marks the assistant's words for training. An `if` that always holds
/// renders the same, whitespace control included.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |piece: &str| match piece.split_once("%}") {
        Some((tag, rest)) => match tag.trim_matches(['-', '+']).trim() {
            word @ "generation" => format!("{}%}}{rest}", tag.replace(word, "if true")),
            word @ "endgeneration" => format!("{}%}}{rest}", tag.replace(word, "endif")),
            _ => piece.to_owned(),
        },
        None => piece.to_owned(),
    };
    source
        .split("{%")
        .map(rewrite)
        .collect::<Vec<_>>()
        .join("{%")
}

/// The cause of an error that a template raises on purpose.
#[derive(Debug, thiserror::Error)]
#[error("raised by the template")]
struct Raised;

fn is_raised(error: &Error) -> bool {
    std::error::Error::source(error).is_some_and(|cause| cause.is::<Raised>())
}

fn raise_exception(message: String) -> Result<Value, Error> {
    Err(Error::new(ErrorKind::InvalidOperation, message).with_source(Raised))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format)).map_err(|_| {
        Error::new(
            ErrorKind::InvalidOperation,
            format!("{format:?} is not a date format"),
        )
    })?;
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(serde::Deserialize)]
    struct Reference {
        messages: Vec<Json>,
        cases: Vec<HashMap<String, String>>,
        #[serde(flatten)]
        special_tokens: HashMap<String, String>,
    }

    fn render(source: &str) -> Result<String, Failure> {
        ChatTemplate::new(source, &HashMap::new(), None)
            .unwrap()
            .render(Vec::new(), Json::Null, Map::new())
    }

    #[test]
    fn templates_give_the_same_bytes_as_transformers() {
        let reference: Reference =
            serde_json::from_str(include_str!("../../../tests/references/templates.json")).unwrap();
        for case in reference.cases {
            let template =
                ChatTemplate::new(&case["template"], &reference.special_tokens, None).unwrap();
            let text = template.render(reference.messages.clone(), Json::Null, Map::new());
            assert_eq!(text.unwrap(), case["text"]);
        }
    }

    #[test]
    fn a_templates_own_refusal_reaches_the_client() {
        let failure = render("{{ raise_exception('Roles must alternate') }}").unwrap_err();
        assert_eq!(
            failure.to_string(),
            "messages: the model's chat template refused them: Roles must alternate"
        );
    }

    #[test]
    fn a_chat_that_takes_too_much_work_is_refused_with_the_limit() {
        let pairs = "{% for a in messages %}{% for b in messages %}{{ '' if a == b }}\
                     {% endfor %}{% endfor %}";
        let template = ChatTemplate::new(pairs, &HashMap::new(), None).unwrap();
        let failure = template
            .render(vec![Json::Null; 10_000], Json::Null, Map::new())
            .unwrap_err();
        let message = failure.to_string();
        let limit = "over 50000000 of its instructions; send fewer";
        assert!(message.ends_with(limit), "{message}");
    }

    #[test]
    fn indent_keeps_a_last_line_break_as_jinja_does() {
        assert_eq!(render(r"{{ 'a\n' | indent(2) }}b").unwrap(), "a\nb");
        let all = render(r"{{ 'a\n\nb' | indent(1, first=true, blank=true) }}");
        assert_eq!(all.unwrap(), " a\n \n b");
    }

    #[test]
    fn a_template_can_ask_for_the_date() {
        let year = render("{{ strftime_now('%Y') }}").unwrap();
        assert!(year.parse::<u32>().unwrap() >= 2025);
    }

    #[test]
    fn a_template_that_cannot_run_is_refused_at_load() {
        let endless =
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
        for (source, cause) in [
            (endless, "fuel"),
            ("{{ messages[0].content | striptags }}", "striptags"),
            ("{{ strftime_now('%!') }}", "date"),
        ] {
            let outcome = ChatTemplate::new(source, &HashMap::new(), None);
            let message = outcome.err().unwrap().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
