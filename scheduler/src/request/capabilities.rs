//! Finds out what a chat template does, by giving it sample chats.

use minijinja::Error;
use serde_json::{Map, Value, json};

use crate::answer::{AnswerFormat, AnswerReader, CallFormat, ExpectedCalls, ThoughtFormat};

/// Renders messages with tools and variables.
type Render<'a> = &'a dyn Fn(Vec<Value>, Value, Map<String, Value>) -> Result<String, Error>;

/// The variables by which templates turn thinking on and off.
const THINKING_SWITCHES: [&str; 2] = ["enable_thinking", "thinking"];

/// Some templates never write a call. They explain the format to the model, in these words.
const EXPLANATIONS: [(&str, CallFormat); 4] = [
    ("<tool_call>\n{", CallFormat::Hermes),
    ("<tool_call>{", CallFormat::Hermes),
    ("<|tool_call|> followed by a JSON list", CallFormat::Granite),
    ("]<|/tool|>", CallFormat::Phi4),
];

#[derive(Debug, Default)]
pub struct TemplateCapabilities {
    /// The template's output for the sample chats.
    pub samples: String,
    /// The template mentions the role `developer`, and shows it anywhere in a chat.
    pub knows_developer: bool,
    /// The template tells the model of the tools that it is given.
    pub shows_tools: bool,
    /// The template fails unless `tools` is a list.
    pub needs_tools: bool,
    /// The template leaves earlier tool calls out of the prompt.
    pub drops_calls: bool,
    /// The template shows the result of a call.
    pub shows_results: bool,
    /// `None` if the template writes calls in a way that Plimsoll does not read, or not at all.
    pub call_format: Option<CallFormat>,
    pub thought_format: Option<ThoughtFormat>,
    pub thinking_switch: Option<&'static str>,
    /// The variable `reasoning_effort` changes the prompt.
    pub takes_effort: bool,
}

impl TemplateCapabilities {
    /// `is_raised` tells an error that the template raises on purpose from a fault in it.
    pub fn detect(
        source: &str,
        render: Render,
        is_raised: fn(&Error) -> bool,
    ) -> Result<Self, Error> {
        let conversation = ["user", "assistant", "user"].map(turn).into();
        let plain = render(conversation, Value::Null, Map::new());
        let with_tools = render(vec![turn("user")], tools(), Map::new()).unwrap_or_default();
        let shows_tools = with_tools.contains("sample_tool");
        // Some faults show only when a template runs. They are reported now, so that the first
        // client is not blamed for them. A template that is only for tools may fail without any.
        let needs_tools = plain.is_err() && shows_tools;
        let plain_chat = match plain {
            Err(error) if !is_raised(&error) && !shows_tools => return Err(error),
            plain => plain.unwrap_or_default(),
        };

        let result = json!({"role": "tool", "content": "sample_result", "tool_call_id": CALL_ID});
        let with_call = render(vec![turn("user"), calling(), result], tools(), Map::new()).ok();
        let shown = |text| with_call.as_ref().map(|chat| chat.contains(text));
        let call_format = match shown("sample_call") {
            _ if !shows_tools => None,
            Some(true) => written_format(render),
            _ => explained_format(&with_tools),
        };

        let ask = |name: &str, value: Value| {
            let variables = Map::from_iter([(name.to_owned(), value)]);
            render(vec![turn("user")], Value::Null, variables).ok()
        };
        let is_switch = |name: &&str| ask(name, true.into()) != ask(name, false.into());
        let with_effort = |level: &str| ask("reasoning_effort", level.into());
        let is_mentioned = |format: &ThoughtFormat| match format {
            ThoughtFormat::Harmony => source.contains(format.tags()[0]),
            _ => source.contains(format.tags()[1]),
        };
        let names_developer = source.contains("'developer'") || source.contains("\"developer\"");
        let developer = json!({"role": "developer", "content": "sample_text"});
        let shows_developer = render(vec![turn("user"), developer], Value::Null, Map::new())
            .is_ok_and(|text| text.contains("sample_text"));
        Ok(Self {
            knows_developer: names_developer && shows_developer,
            shows_tools,
            needs_tools,
            drops_calls: shown("sample_call") == Some(false),
            shows_results: shown("sample_result") == Some(true),
            call_format,
            thought_format: ThoughtFormat::ALL.into_iter().find(is_mentioned),
            thinking_switch: THINKING_SWITCHES.into_iter().find(is_switch),
            takes_effort: with_effort("low") != with_effort("high"),
            samples: plain_chat + with_call.as_deref().unwrap_or_default(),
        })
    }
}

const CALL_ID: &str = "123456789";

fn turn(role: &str) -> Value {
    json!({"role": role, "content": "Hello"})
}

fn tools() -> Value {
    let parameters = json!({
        "type": "object",
        "properties": {"x": {"type": "string", "description": "X"}},
        "required": ["x"],
    });
    json!([{
        "type": "function",
        "function": {"name": "sample_tool", "description": "Y", "parameters": parameters},
    }])
}

fn calling() -> Value {
    let function = json!({"name": "sample_call", "arguments": {"x": "sample_value"}});
    let call = json!({"id": CALL_ID, "type": "function", "function": function});
    json!({"role": "assistant", "content": "", "tool_calls": [call]})
}

/// The format whose parser reads back the call that the template writes.
fn written_format(render: Render) -> Option<CallFormat> {
    let ending_with = |answer| {
        let variables = Map::from_iter([("add_generation_prompt".to_owned(), false.into())]);
        render(vec![turn("user"), answer], tools(), variables).ok()
    };
    let with_call = ending_with(calling())?;
    let written = after_common_start(&with_call, &ending_with(turn("assistant"))?);
    CallFormat::ALL.into_iter().find(|&format| {
        let expected = AnswerFormat {
            thought: None,
            calls: Some(ExpectedCalls::new(format, vec!["sample_call".to_owned()])),
        };
        let read = AnswerReader::new(&expected).push(written.to_owned(), true);
        let [call] = &read.calls[..] else {
            return false;
        };
        call.name == "sample_call" && call.arguments.contains("sample_value")
    })
}

fn explained_format(prompt: &str) -> Option<CallFormat> {
    let mut explanations = EXPLANATIONS.into_iter();
    explanations.find_map(|(words, format)| prompt.contains(words).then_some(format))
}

/// What `text` has from the first letter in which `other` differs.
pub(super) fn after_common_start<'a>(text: &'a str, other: &str) -> &'a str {
    let pairs = text.chars().zip(other.chars());
    let common = pairs.take_while(|(one, other)| one == other);
    &text[common.map(|(letter, _)| letter.len_utf8()).sum::<usize>()..]
}
