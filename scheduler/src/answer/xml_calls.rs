//! The calls of Qwen3-Coder and Qwen3.5, in which each argument is between tags of its own. Only the
//! tool's schema says whether such a value is a text.

use std::mem;

use serde_json::Value;

use super::{
    ExpectedCalls, Pieces, TextKind, call_writer::CallWriter, is_name_letter, nesting::Nesting,
    scanner::Syntax,
};

pub const OPEN: &str = "<tool_call>";
pub const CLOSE: &str = "</tool_call>";
pub const FUNCTION: &str = "<function=";
pub const FUNCTION_END: &str = "</function>";
pub const PARAMETER: &str = "<parameter=";
pub const PARAMETER_END: &str = "</parameter>";

enum State {
    Text,
    Opened,
    Name,
    /// In a call, between its parameters.
    Call,
    /// In arguments that a grammar has made the model write as one JSON object.
    Json(Nesting),
    Key,
    Value {
        kind: Option<TextKind>,
        has_begun: bool,
    },
}

pub(super) struct XmlCalls<'a> {
    writer: CallWriter<'a>,
    state: State,
    /// The tags before a name, which are held back until they are known to start a call.
    held: String,
    /// The name, key or value that is being read.
    word: String,
    /// The place of the called tool among those that are expected.
    tool: Option<usize>,
    has_parameters: bool,
}

impl<'a> XmlCalls<'a> {
    pub fn new(expected: &'a ExpectedCalls) -> Self {
        Self {
            writer: CallWriter::new(expected),
            state: State::Text,
            held: String::new(),
            word: String::new(),
            tool: None,
            has_parameters: false,
        }
    }

    fn flush_as_text(&mut self, out: &mut Pieces) {
        self.writer.text(mem::take(&mut self.held), out);
        self.writer.text(mem::take(&mut self.word), out);
        self.state = State::Text;
    }

    fn end_name(&mut self, out: &mut Pieces) {
        let names = &self.writer.expected.names;
        self.tool = names.iter().position(|name| *name == self.word);
        // Models often leave the outer tag out. Only a known name then tells a call from text.
        if self.word.is_empty() || (self.tool.is_none() && !self.held.starts_with(OPEN)) {
            self.word.push('>');
            self.flush_as_text(out);
            return;
        }
        self.held.clear();
        self.writer.begin(mem::take(&mut self.word), out);
        self.has_parameters = false;
        self.state = State::Call;
    }

    fn end_key(&mut self, out: &mut Pieces) {
        let key = mem::take(&mut self.word);
        let before = if self.has_parameters { ", " } else { "{" };
        let quoted = Value::from(key.as_str());
        self.writer.json(format_args!("{before}{quoted}: "), out);
        self.has_parameters = true;

        let texts = &self.writer.expected.text_parameters;
        let kind = self.tool.and_then(|tool| texts.get(&(tool, key)).copied());
        if kind == Some(TextKind::Text) {
            self.writer.json('"', out);
        }
        self.state = State::Value {
            kind,
            has_begun: false,
        };
    }

    fn end_value(&mut self, kind: Option<TextKind>, out: &mut Pieces) {
        let written = mem::take(&mut self.word);
        match kind {
            Some(TextKind::Text) => self.writer.json('"', out),
            Some(TextKind::TextOrNull) if !["null", "None"].contains(&written.as_str()) => {
                self.writer.json(Value::from(written), out);
            }
            _ => self.writer.literal(&written, out),
        }
        self.state = State::Call;
    }
}

impl Syntax for XmlCalls<'_> {
    fn tags(&self) -> &'static [&'static str] {
        match self.state {
            State::Text if self.writer.is_after_call => &[OPEN, FUNCTION, FUNCTION_END, CLOSE],
            State::Text | State::Opened | State::Name => &[OPEN, FUNCTION],
            State::Call => &[PARAMETER, FUNCTION_END, CLOSE],
            State::Json(_) | State::Key => &[],
            State::Value { .. } => &["\n</parameter>", PARAMETER_END],
        }
    }

    fn tag(&mut self, tag: &'static str, out: &mut Pieces) {
        match (&self.state, tag) {
            (&State::Value { kind, .. }, _) => self.end_value(kind, out),
            (State::Call, PARAMETER) => self.state = State::Key,
            (State::Call, _) => {
                let ending = if self.has_parameters { "}" } else { "{}" };
                self.writer.json(ending, out);
                self.state = State::Text;
            }
            (_, FUNCTION_END | CLOSE) => self.writer.drop_gap(),
            (State::Opened, FUNCTION) => {
                self.held.push_str(tag);
                self.state = State::Name;
            }
            _ => {
                self.flush_as_text(out);
                self.held.push_str(tag);
                self.state = if tag == OPEN {
                    State::Opened
                } else {
                    State::Name
                };
            }
        }
    }

    fn letter(&mut self, letter: char, out: &mut Pieces) {
        match &mut self.state {
            State::Opened if letter.is_whitespace() => self.held.push(letter),
            State::Name if letter == '>' => self.end_name(out),
            State::Name if is_name_letter(letter) => self.word.push(letter),
            State::Text | State::Opened | State::Name => {
                self.flush_as_text(out);
                self.writer.text(letter, out);
            }
            State::Call if letter == '{' && !self.has_parameters => {
                self.state = State::Json(Nesting::default());
                self.letter(letter, out);
            }
            State::Call => {}
            State::Json(nesting) => {
                self.writer.json(letter, out);
                if nesting.push(letter) == 0 {
                    self.state = State::Text;
                }
            }
            State::Key if letter == '>' => self.end_key(out),
            State::Key => self.word.push(letter),
            State::Value { kind, has_begun } => {
                let is_first = !mem::replace(has_begun, true);
                match kind {
                    _ if is_first && letter == '\n' => {}
                    Some(TextKind::Text) => self.writer.letter_of_string(letter, out),
                    _ => self.word.push(letter),
                }
            }
        }
    }

    fn finish(&mut self, out: &mut Pieces) {
        if let State::Opened | State::Name = self.state {
            self.flush_as_text(out);
        }
        self.writer.finish(out);
    }
}
