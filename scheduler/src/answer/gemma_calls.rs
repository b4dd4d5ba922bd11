//! The calls of Gemma 4. Their arguments are like JSON, but keys are bare, and a string is between
//! two special tokens and has no escapes. Ordinary JSON is read too.

use std::mem;

use serde_json::Value;

use super::{
    ExpectedCalls, Pieces, call_writer::CallWriter, is_name_letter, nesting::Nesting,
    scanner::Syntax,
};

pub const OPEN: &str = "<|tool_call>call:";
pub const CLOSE: &str = "<tool_call|>";
pub const QUOTE: &str = "<|\"|>";

enum State {
    Text,
    Name,
    Arguments,
    Quoted,
    JsonString(Nesting),
}

pub(super) struct GemmaCalls<'a> {
    writer: CallWriter<'a>,
    state: State,
    /// The name, key or bare value that is being read.
    word: String,
    /// What closes each of the objects and lists that are open.
    closers: Vec<char>,
    expects_key: bool,
}

impl<'a> GemmaCalls<'a> {
    pub fn new(expected: &'a ExpectedCalls) -> Self {
        Self {
            writer: CallWriter::new(expected),
            state: State::Text,
            word: String::new(),
            closers: Vec::new(),
            expects_key: false,
        }
    }

    fn flush_as_text(&mut self, out: &mut Pieces) {
        if let State::Name = self.state {
            self.writer.text(OPEN, out);
            self.writer.text(mem::take(&mut self.word), out);
        }
        self.state = State::Text;
    }

    fn in_arguments(&mut self, letter: char, out: &mut Pieces) {
        match letter {
            '{' | '[' => {
                self.end_word(out);
                self.writer.json(letter, out);
                self.expects_key = letter == '{';
                self.closers.push(if letter == '{' { '}' } else { ']' });
            }
            '}' | ']' => self.close_one(out),
            ',' => {
                self.end_word(out);
                self.writer.json(", ", out);
                self.expects_key = self.closers.last() == Some(&'}');
            }
            ':' if self.expects_key => {
                self.end_word(out);
                self.writer.json(": ", out);
                self.expects_key = false;
            }
            '"' if self.word.is_empty() => {
                self.state = State::JsonString(Nesting::default());
                self.letter(letter, out);
            }
            _ if letter.is_whitespace() && self.word.is_empty() => {}
            _ => self.word.push(letter),
        }
    }

    fn end_word(&mut self, out: &mut Pieces) {
        match mem::take(&mut self.word).trim_end() {
            "" => {}
            key if self.expects_key => self.writer.json(Value::from(key), out),
            value => self.writer.literal(value, out),
        }
    }

    fn close_one(&mut self, out: &mut Pieces) {
        self.end_word(out);
        self.expects_key = false;
        if let Some(closer) = self.closers.pop() {
            self.writer.json(closer, out);
        }
        if self.closers.is_empty() {
            self.state = State::Text;
        }
    }
}

impl Syntax for GemmaCalls<'_> {
    fn tags(&self) -> &'static [&'static str] {
        match self.state {
            State::Text if self.writer.is_after_call => &[OPEN, CLOSE],
            State::Text | State::Name => &[OPEN],
            State::Arguments => &[QUOTE, CLOSE],
            State::Quoted => &[QUOTE],
            State::JsonString(_) => &[],
        }
    }

    fn tag(&mut self, tag: &'static str, out: &mut Pieces) {
        match tag {
            OPEN => {
                self.flush_as_text(out);
                self.state = State::Name;
            }
            QUOTE => {
                self.writer.json('"', out);
                self.state = match self.state {
                    State::Quoted => State::Arguments,
                    _ => State::Quoted,
                };
            }
            _ => {
                while !self.closers.is_empty() {
                    self.close_one(out);
                }
                self.writer.drop_gap();
            }
        }
    }

    fn letter(&mut self, letter: char, out: &mut Pieces) {
        match &mut self.state {
            State::Name if is_name_letter(letter) => self.word.push(letter),
            State::Name if letter == '{' && !self.word.is_empty() => {
                self.writer.begin(mem::take(&mut self.word), out);
                self.state = State::Arguments;
                self.in_arguments(letter, out);
            }
            State::Text | State::Name => {
                self.flush_as_text(out);
                self.writer.text(letter, out);
            }
            State::Arguments => self.in_arguments(letter, out),
            State::Quoted => self.writer.letter_of_string(letter, out),
            State::JsonString(nesting) => {
                self.writer.json(letter, out);
                nesting.push(letter);
                if !nesting.in_string {
                    self.state = State::Arguments;
                }
            }
        }
    }

    fn finish(&mut self, out: &mut Pieces) {
        self.flush_as_text(out);
        self.writer.finish(out);
    }
}
