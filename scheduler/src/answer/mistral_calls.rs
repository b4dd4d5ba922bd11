//! The calls of Mistral's newer models: a name, perhaps an id, and arguments in JSON.

use std::mem;

use super::{
    ExpectedCalls, Pieces, call_writer::CallWriter, is_name_letter, nesting::Nesting,
    scanner::Syntax,
};

pub const OPEN: &str = "[TOOL_CALLS]";
pub const CALL_ID: &str = "[CALL_ID]";
pub const ARGUMENTS: &str = "[ARGS]";

enum State {
    Text,
    Name,
    /// The model's own id is dropped, because it need not be unique.
    Id,
    Arguments(Nesting),
}

pub(super) struct MistralCalls<'a> {
    writer: CallWriter<'a>,
    state: State,
    name: String,
}

impl<'a> MistralCalls<'a> {
    pub fn new(expected: &'a ExpectedCalls) -> Self {
        Self {
            writer: CallWriter::new(expected),
            state: State::Text,
            name: String::new(),
        }
    }

    fn flush_as_text(&mut self, out: &mut Pieces) {
        if let State::Name = self.state {
            self.writer.text(OPEN, out);
            self.writer.text(mem::take(&mut self.name), out);
        }
        self.state = State::Text;
    }
}

impl Syntax for MistralCalls<'_> {
    fn tags(&self) -> &'static [&'static str] {
        match self.state {
            State::Name if !self.name.is_empty() => &[OPEN, CALL_ID, ARGUMENTS],
            State::Text | State::Name => &[OPEN],
            State::Id => &[ARGUMENTS],
            State::Arguments(_) => &[],
        }
    }

    fn tag(&mut self, tag: &'static str, out: &mut Pieces) {
        if tag == OPEN {
            self.flush_as_text(out);
            self.state = State::Name;
            return;
        }
        if let State::Name = self.state {
            self.writer.begin(mem::take(&mut self.name), out);
        }
        self.state = match tag {
            CALL_ID => State::Id,
            _ => State::Arguments(Nesting::default()),
        };
    }

    fn letter(&mut self, letter: char, out: &mut Pieces) {
        match &mut self.state {
            State::Name if is_name_letter(letter) => self.name.push(letter),
            State::Text | State::Name => {
                self.flush_as_text(out);
                self.writer.text(letter, out);
            }
            State::Id => {}
            State::Arguments(nesting) if nesting.depth == 0 && letter != '{' => {}
            State::Arguments(nesting) => {
                self.writer.json(letter, out);
                if nesting.push(letter) == 0 {
                    self.state = State::Text;
                }
            }
        }
    }

    fn finish(&mut self, out: &mut Pieces) {
        self.flush_as_text(out);
        self.writer.finish(out);
    }
}
