//! A model's Jinja chat template, set up as `transformers` sets it up.

use std::{collections::HashMap, fmt::Write};

use minijinja::{Environment, Error, ErrorKind, Value, context, syntax::SyntaxConfig, value::Serde};
use plimsoll_proto::Failure;

use super::{Message, python_json, python_methods};

const NAME: &str = "chat template";
/// Template instructions for one request: about a second's work, and enough for 100,000 messages.
const FUEL: u64 = 50_000_000;

pub struct ChatTemplate(Environment<'static>);

impl ChatTemplate {
    pub fn new(source: &str, special_tokens: &HashMap<String, String>) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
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
        let template = Self(environment);

        // Some faults show only when a template runs, and they are not the first client's.
        let turns = ["user", "assistant", "user"]
            .map(|role| Message { role: role.to_owned(), content: "Hello".to_owned() });
        match template.try_render(&turns) {
            Err(error) if !std::error::Error::source(&error).is_some_and(|cause| cause.is::<Raised>()) => {
                Err(error)
            }
            _ => Ok(template),
        }
    }

    fn try_render(&self, messages: &[Message]) -> Result<String, Error> {
        let variables = context! { messages => Serde(messages), add_generation_prompt => true, tools => (), documents => () };
        self.0.get_template(NAME)?.render(variables)
    }

    pub fn render(&self, messages: &[Message]) -> Result<String, Failure> {
        self.try_render(messages).map_err(|error| {
            let problem = error.detail().map_or_else(|| error.kind().to_string(), str::to_owned);
            Failure::invalid("messages", format!("the model's chat template refused them: {problem}"))
        })
    }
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
    source.split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}

/// The cause of an error that a template raises on purpose.
#[derive(Debug, thiserror::Error)]
#[error("raised by the template")]
struct Raised;

fn raise_exception(message: String) -> Result<Value, Error> {
    Err(Error::new(ErrorKind::InvalidOperation, message).with_source(Raised))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| Error::new(ErrorKind::InvalidOperation, format!("{format:?} is not a date format")))?;
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(serde::Deserialize)]
    struct Reference {
        messages: Vec<Message>,
        cases: Vec<HashMap<String, String>>,
        #[serde(flatten)]
        special_tokens: HashMap<String, String>,
    }

    fn render(source: &str) -> Result<String, Failure> {
        ChatTemplate::new(source, &HashMap::new()).unwrap().render(&[])
    }

    #[test]
    fn templates_give_the_same_bytes_as_transformers() {
        let reference: Reference =
            serde_json::from_str(include_str!("../../../tests/references/templates.json")).unwrap();
        for case in reference.cases {
            let template = ChatTemplate::new(&case["template"], &reference.special_tokens).unwrap();
            assert_eq!(template.render(&reference.messages).unwrap(), case["text"]);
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
    fn a_template_can_ask_for_the_date() {
        assert!(render("{{ strftime_now('%Y') }}").unwrap().parse::<u32>().unwrap() >= 2025);
    }

    #[test]
    fn a_template_that_cannot_run_is_refused_at_load() {
        let endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
        for (source, cause) in [
            (endless, "fuel"),
            ("{{ messages[0].content | striptags }}", "striptags"),
            ("{{ strftime_now('%!') }}", "date"),
        ] {
            assert!(ChatTemplate::new(source, &HashMap::new()).err().unwrap().to_string().contains(cause));
        }
    }
}
