//! Upper bounds on the host memory that each stage of a request takes, so that the stage can be
//! charged before it runs. `tests/e2e/host_budget/` compares them with the resident memory.

use plimsoll_proto::v1::part::Kind;
use plimsoll_units::{Bytes, Tokens};

use super::{Chat, CheckedSettings, Constraint, Images, Input, MAX_RUNNING_INPUTS, OutputFormat};

/// What decides the size of a JSON text once it is parsed.
pub struct JsonShape {
    bytes: usize,
    /// The strings, keys, lists and objects. Each is an allocation.
    nodes: usize,
    /// There is one comma for each further item of a list or an object.
    commas: usize,
}

impl JsonShape {
    /// This allocates nothing, and the text need not be valid.
    pub fn of(text: &[u8]) -> Self {
        let mut nodes = 0;
        let mut commas = 0;
        let mut is_in_string = false;
        let mut is_escaped = false;
        for byte in text {
            match byte {
                _ if is_escaped => is_escaped = false,
                b'\\' if is_in_string => is_escaped = true,
                b'"' if is_in_string => is_in_string = false,
                _ if is_in_string => {}
                b'"' => {
                    is_in_string = true;
                    nodes += 1;
                }
                b'[' | b'{' => nodes += 1,
                b',' => commas += 1,
                _ => {}
            }
        }
        Self {
            bytes: text.len(),
            nodes,
            commas,
        }
    }

    /// The `Request` that an API reads from the text.
    pub fn as_request(&self) -> Bytes {
        Bytes(1) * self.bytes + Bytes(96) * self.nodes + Bytes(4) * self.commas
    }

    /// The peak while an API reads the text. A string is copied as it is unescaped, and an image
    /// twice more as it is decoded. Each list and object is indexed before its items are read.
    pub fn while_reading(&self) -> Bytes {
        self.as_request() + Bytes(2) * self.bytes + Bytes(32) * (self.nodes + self.commas)
    }

    /// The text as a tree of `serde_json` values, with a template's copy of that and its output.
    fn as_tree(&self) -> Bytes {
        Bytes(8) * self.bytes + Bytes(512) * self.nodes + Bytes(256) * self.commas
    }
}

/// The peak while a chat is rendered. Its text is copied as it is described, escaped, given to the
/// template and written out, and each message, part, call and tool becomes a JSON object.
pub(super) fn rendering(chat: &Chat) -> Bytes {
    let tree = |json: &String| JsonShape::of(json.as_bytes()).as_tree();
    let mut trees = tree(&chat.template_variables);
    let mut text_bytes = 0;
    let mut objects = chat.messages.len();
    for message in &chat.messages {
        text_bytes += message.role.len() + message.content.len();
        text_bytes += message.name.len() + message.tool_call_id.len();
        text_bytes += message.reasoning_content.len();
        for part in &message.parts {
            if let Some(Kind::Text(text)) = &part.kind {
                text_bytes += text.len();
            }
            objects += 1;
        }
        for call in &message.tool_calls {
            text_bytes += call.id.len() + call.name.len();
            trees = trees + tree(&call.arguments);
            objects += 2;
        }
    }
    for tool in &chat.tools {
        text_bytes += tool.description.len();
        trees = trees + tree(&tool.parameters);
        objects += 2;
    }
    Bytes(10) * text_bytes + Bytes(1280) * objects + trees
}

/// The peak while a text of `text_bytes` becomes `tokens`. The tokenizer keeps an alignment for
/// each byte, several times over, and about ten small allocations for each word.
pub(super) fn tokenizing(text_bytes: usize, tokens: Tokens) -> Bytes {
    Bytes(128) * text_bytes + Bytes(512) * tokens.0
}

/// The peak while English, which has about four bytes for each token, becomes `tokens`.
pub fn tokenizing_english(tokens: Tokens) -> Bytes {
    tokenizing(4 * tokens.0, tokens)
}

/// The peak while a constraint and a chat's tools become a grammar.
pub fn building_grammar(inputs: &[Input], constraint: Option<&Constraint>) -> Bytes {
    let tree = |json: &String| JsonShape::of(json.as_bytes()).as_tree();
    let of_tools = match inputs {
        [Input::Chat(chat)] => chat.tools.iter().map(|tool| tree(&tool.parameters)).sum(),
        _ => Bytes(0),
    };
    let of_constraint = match constraint {
        Some(Constraint::JsonSchema(schema)) => tree(schema),
        Some(Constraint::Regex(pattern)) => Bytes(8) * pattern.len(),
        Some(Constraint::Choice(texts)) => {
            texts.iter().map(|text| Bytes(8) * (8 + text.len())).sum()
        }
        Some(Constraint::JsonObject) | None => Bytes(0),
    };
    of_tools + of_constraint
}

/// A call to a worker has its buffers, and two copies of the ids.
fn worker_call(tokens: Tokens) -> Bytes {
    Bytes(24 << 10) + Bytes(8) * tokens.0
}

/// What an input to embed or to rerank holds, with its vector, until its request ends. Only so
/// many of a request's inputs have a call to a worker at once.
pub fn pooled_input(index: usize, tokens: Tokens, dimensions: usize) -> Bytes {
    // A list that grows as it is decoded may have twice the room that it needs.
    let kept = Bytes(128) + Bytes(4) * tokens.0 + Bytes(8) * dimensions;
    if index < MAX_RUNNING_INPUTS {
        kept + worker_call(tokens)
    } else {
        kept + Bytes(8) * tokens.0
    }
}

/// What a prompt holds from its tokenizing until it ends. `echo_bytes` is the length of its text,
/// if that is to be sent back.
pub fn prompt(
    tokens: Tokens,
    echo_bytes: usize,
    images: &Images,
    settings: &CheckedSettings,
) -> Bytes {
    let of_choice = worker_call(tokens) + Bytes(1) * echo_bytes;
    // The images are copied once more while they are sent to a worker.
    let shared = Bytes(4) * tokens.0 + Bytes(1) * echo_bytes + images.file_bytes() * 2;
    // Admission keeps a hash of 8 bytes for every 16 tokens.
    let prefixes = Bytes(1) * (tokens.0 / 2);
    shared + prefixes + of_choice * settings.choices()
}

/// What a request's settings and grammar add to each of its prompts. Each choice's call to a worker
/// has two copies of them.
pub fn settings(settings: &CheckedSettings, format: &OutputFormat) -> Bytes {
    let grammar = format.grammar.as_ref();
    let sent = Bytes(1) * grammar.map_or(0, |grammar| grammar.lark.len())
        + Bytes(16) * settings.logit_bias().len()
        + Bytes(4) * settings.stop_tokens().len();
    let stop_bytes: usize = settings.stop_strings().iter().map(String::len).sum();
    let calls = format.answer.calls.iter().map(|calls| calls.heap_bytes());
    sent * (1 + 2 * settings.choices()) + Bytes(1) * stop_bytes + calls.sum::<Bytes>()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn punctuation_inside_a_string_is_not_counted() {
        let shape = JsonShape::of(br#"{"a": ["[,\"{", "\\", 1, {}]}"#);
        assert_eq!(shape.nodes, 6);
        assert_eq!(shape.commas, 3);
    }
}
