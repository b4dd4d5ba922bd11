//! gpt-oss's Harmony, in which an answer is a series of messages. The header of each says whether
//! it is a thought, a call or text.

use std::mem;

use super::{
    ExpectedCalls, Pieces, call_writer::CallWriter, is_name_letter, nesting::Nesting,
    scanner::Syntax,
};

pub const ANALYSIS: &str = "<|channel|>analysis<|message|>";
pub const FINAL: &str = "<|channel|>final<|message|>";
pub const END: &str = "<|end|>";
/// Comes between two messages, and at the end of the prompt.
pub const START: &str = "<|start|>assistant";
const MESSAGE: &str = "<|message|>";

/// The header of a call, as the model usually writes it.
pub fn call_header(name: &str) -> String {
    format!("<|channel|>commentary to=functions.{name} <|constrain|>json{MESSAGE}")
}

enum State {
    Header(String),
    Thought,
    Text,
    Arguments(Nesting),
    /// In a call, after its arguments.
    Rest,
}

pub(super) struct Harmony<'a> {
    /// Without a writer, the arguments of a call are passed on as text.
    writer: Option<CallWriter<'a>>,
    state: State,
}

impl<'a> Harmony<'a> {
    /// `is_in_text` is whether the prompt ends inside the final message.
    pub fn new(calls: Option<&'a ExpectedCalls>, is_in_text: bool) -> Self {
        Self {
            writer: calls.map(CallWriter::new),
            state: if is_in_text {
                State::Text
            } else {
                State::Header(String::new())
            },
        }
    }

    fn after_header(&mut self, header: &str, out: &mut Pieces) -> State {
        match (recipient(header), &mut self.writer) {
            (Some(name), Some(writer)) => {
                writer.begin(name.to_owned(), out);
                State::Arguments(Nesting::default())
            }
            (None, _) if header.contains("analysis") => State::Thought,
            _ => State::Text,
        }
    }
}

fn recipient(header: &str) -> Option<&str> {
    let (_, rest) = header.split_once("to=")?;
    let word = rest.split(|letter| !is_name_letter(letter)).next()?;
    let name = word.strip_prefix("functions.").unwrap_or(word);
    (!name.is_empty()).then_some(name)
}

impl Syntax for Harmony<'_> {
    fn tags(&self) -> &'static [&'static str] {
        match &self.state {
            State::Header(_) => &[MESSAGE],
            State::Arguments(nesting) if nesting.in_string => &[],
            _ => &[END],
        }
    }

    fn tag(&mut self, _: &'static str, out: &mut Pieces) {
        let ended = mem::replace(&mut self.state, State::Header(String::new()));
        if let State::Header(header) = ended {
            self.state = self.after_header(&header, out);
        }
    }

    fn letter(&mut self, letter: char, out: &mut Pieces) {
        match (&mut self.state, &self.writer) {
            (State::Header(header), _) => header.push(letter),
            (State::Thought, _) => out.reasoning.push(letter),
            (State::Text, _) => out.text.push(letter),
            (State::Arguments(nesting), Some(writer)) if nesting.depth > 0 || letter == '{' => {
                writer.json(letter, out);
                if nesting.push(letter) == 0 {
                    self.state = State::Rest;
                }
            }
            (State::Arguments(_) | State::Rest, _) => {}
        }
    }

    fn finish(&mut self, out: &mut Pieces) {
        // An answer with no sign of a header is text. A header that was cut short is nothing.
        if let State::Header(header) = &self.state
            && !header.contains("<|")
            && !header.contains("to=")
        {
            out.text += header;
        }
    }

    fn is_in_thought(&self) -> bool {
        matches!(self.state, State::Thought)
    }
}
