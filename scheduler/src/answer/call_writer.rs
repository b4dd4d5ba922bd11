//! Writes calls, their arguments as JSON, and the text around them.

use std::mem;

use plimsoll_proto::v1::ToolCallPiece;
use rand::distr::{Alphanumeric, SampleString};
use serde::de::IgnoredAny;
use serde_json::Value;

use super::{ExpectedCalls, Pieces, add_call};

pub struct CallWriter<'a> {
    pub expected: &'a ExpectedCalls,
    num_calls: u32,
    /// White space that is held back, because it is dropped if a call is next to it.
    gap: String,
    /// Whether there has been nothing but white space since the last call.
    pub is_after_call: bool,
}

impl<'a> CallWriter<'a> {
    pub fn new(expected: &'a ExpectedCalls) -> Self {
        Self {
            expected,
            num_calls: 0,
            gap: String::new(),
            is_after_call: false,
        }
    }

    pub fn text(&mut self, text: impl ToString, out: &mut Pieces) {
        for letter in text.to_string().chars() {
            if letter.is_whitespace() {
                self.gap.push(letter);
            } else {
                out.text += &mem::take(&mut self.gap);
                out.text.push(letter);
                self.is_after_call = false;
            }
        }
    }

    pub fn drop_gap(&mut self) {
        self.gap.clear();
    }

    pub fn begin(&mut self, name: String, out: &mut Pieces) {
        let (prefix, length) = if self.expected.bare_ids {
            ("", 9)
        } else {
            ("call_", 24)
        };
        out.calls.push(ToolCallPiece {
            index: self.num_calls,
            id: prefix.to_owned() + &Alphanumeric.sample_string(&mut rand::rng(), length),
            name,
            arguments: String::new(),
        });
        self.num_calls += 1;
        self.drop_gap();
        self.is_after_call = true;
    }

    /// Adds to the arguments of the last call.
    pub fn json(&self, json: impl ToString, out: &mut Pieces) {
        let piece = ToolCallPiece {
            index: self.num_calls.saturating_sub(1),
            arguments: json.to_string(),
            ..Default::default()
        };
        add_call(&mut out.calls, piece);
    }

    /// Adds a letter to a string whose quote is open.
    pub fn letter_of_string(&self, letter: char, out: &mut Pieces) {
        let quoted = Value::from(letter.to_string()).to_string();
        self.json(&quoted[1..quoted.len() - 1], out);
    }

    /// Adds a value that is written as JSON or as Python does. Anything else is taken for a string.
    pub fn literal(&self, written: &str, out: &mut Pieces) {
        match written.trim() {
            "True" => self.json(true, out),
            "False" => self.json(false, out),
            "None" => self.json(Value::Null, out),
            json if serde_json::from_str::<IgnoredAny>(json).is_ok() => self.json(json, out),
            _ => self.json(Value::from(written), out),
        }
    }

    pub fn finish(&mut self, out: &mut Pieces) {
        if !self.is_after_call {
            out.text += &mem::take(&mut self.gap);
        }
    }
}
