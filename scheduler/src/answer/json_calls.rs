//! Calls that are JSON objects with a name and arguments: alone, between tags, or in a list. The
//! arguments are passed on as they come, once the name is known. What turns out not to be a call is
//! passed on as text.

use std::mem;

use serde::Deserialize;
use serde_json::value::RawValue;

use super::{
    CallFormat, ExpectedCalls, Pieces, call_writer::CallWriter, nesting::Nesting, scanner::Parser,
};

pub struct JsonCalls<'a> {
    writer: CallWriter<'a>,
    format: CallFormat,
    state: State,
    nesting: Nesting,
    /// White space and separators that are held back, because they are dropped next to a call.
    gap: String,
    /// The text after `gap`, which is held back because it may be the start of a call.
    held: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Start,
    Text,
    /// After an opening tag.
    Opened,
    /// In an object that may be a call. `tried` is whether an inner object has been taken for its
    /// arguments.
    Object {
        tried: bool,
    },
    Arguments,
    /// In a call, after its arguments.
    Rest,
    AfterCall,
}

#[derive(Deserialize)]
struct Call<'a> {
    name: String,
    #[serde(alias = "parameters", borrow)]
    arguments: Option<&'a RawValue>,
}

impl Parser for JsonCalls<'_> {
    fn push(&mut self, piece: &str, is_last: bool, out: &mut Pieces) {
        for letter in piece.chars() {
            self.push_char(letter, out);
        }
        if is_last && self.state != State::AfterCall {
            self.flush_as_text(out);
        }
    }
}

impl<'a> JsonCalls<'a> {
    pub fn new(expected: &'a ExpectedCalls) -> Self {
        Self {
            writer: CallWriter::new(expected),
            format: expected.format,
            state: State::Start,
            nesting: Nesting::default(),
            gap: String::new(),
            held: String::new(),
        }
    }

    fn push_char(&mut self, letter: char, out: &mut Pieces) {
        match self.state {
            State::Start | State::Text | State::AfterCall => self.outside(letter, out),
            State::Opened if letter.is_whitespace() => self.held.push(letter),
            State::Opened if letter == '[' && self.format.is_list() => self.held.push(letter),
            State::Opened if letter == '{' => self.begin_object(),
            State::Opened => {
                self.flush_as_text(out);
                self.push_char(letter, out);
            }
            State::Object { tried } => self.inside(letter, tried, out),
            // Small models forget the last braces.
            State::Arguments | State::Rest if letter == '<' && !self.nesting.in_string => {
                if self.nesting.depth == 2 && self.state == State::Arguments {
                    self.writer.json('}', out);
                }
                self.state = State::AfterCall;
                self.push_char(letter, out);
            }
            State::Arguments => {
                self.writer.json(letter, out);
                if self.nesting.push(letter) == 1 {
                    self.state = State::Rest;
                }
            }
            State::Rest => {
                if self.nesting.push(letter) == 0 {
                    self.state = State::AfterCall;
                }
            }
        }
    }

    fn outside(&mut self, letter: char, out: &mut Pieces) {
        let (open, close) = self.format.tags();
        let after_call = self.state == State::AfterCall;
        let is_in_list = after_call && self.format.is_list();
        let separates_calls = after_call && matches!(letter, ';' | ',');
        if self.held.is_empty() && (letter.is_whitespace() || separates_calls) {
            self.gap.push(letter);
            return;
        }
        if self.held.is_empty() && is_in_list && letter == ']' {
            self.discard_held();
            return;
        }
        let needs_no_tag = is_in_list || (open.is_empty() && self.state != State::Text);
        if needs_no_tag && letter == '{' {
            self.begin_object();
            return;
        }
        let longer = format!("{}{letter}", self.held);
        if open.starts_with(&longer) || (after_call && close.starts_with(&longer)) {
            self.held = longer;
            if self.held == open {
                self.state = State::Opened;
            } else if self.held == close {
                self.discard_held();
            }
        } else if self.held.is_empty() {
            self.flush_as_text(out);
            out.text.push(letter);
        } else {
            self.flush_as_text(out);
            self.push_char(letter, out);
        }
    }

    fn begin_object(&mut self) {
        self.held.push('{');
        self.state = State::Object { tried: false };
        self.nesting = Nesting::default();
        self.nesting.push('{');
    }

    fn inside(&mut self, letter: char, tried: bool, out: &mut Pieces) {
        self.held.push(letter);
        let depth = self.nesting.push(letter);
        let object = self.held.trim_start_matches(|letter| letter != '{');
        if depth == 0 {
            match self.read(object) {
                Some((name, arguments)) => self.emit_call(name, arguments, State::AfterCall, out),
                None => self.flush_as_text(out),
            }
        } else if depth == 2 && letter == '{' && !self.nesting.in_string && !tried {
            // An inner object has begun. Closing the text here, with a marker in that object, shows
            // whether the object is the call's arguments.
            const MARKED: &str = r#"{"":0}"#;
            let closed = format!("{object}{}}}", &MARKED[1..]);
            let has_marker = |call: Call| call.arguments.map(RawValue::get) == Some(MARKED);
            let is_arguments = serde_json::from_str(&closed).is_ok_and(has_marker);
            match self.read(&closed) {
                Some((name, _)) if is_arguments => {
                    self.emit_call(name, "{".to_owned(), State::Arguments, out)
                }
                _ => self.state = State::Object { tried: true },
            }
        }
    }

    /// The name and arguments, if `object` is a call.
    fn read(&self, object: &str) -> Option<(String, String)> {
        let Call { name, arguments } = serde_json::from_str(object).ok()?;
        // Without tags, only a known name and arguments tell a call from an answer in JSON.
        let looks_like_call = arguments.is_some() && self.writer.expected.names.contains(&name);
        if self.format == CallFormat::Llama3 && !looks_like_call {
            return None;
        }
        let arguments = arguments.map_or("{}", RawValue::get);
        // Some models put the arguments in a string.
        let arguments = serde_json::from_str(arguments).unwrap_or_else(|_| arguments.to_owned());
        (!name.is_empty() && arguments.starts_with('{')).then_some((name, arguments))
    }

    fn emit_call(&mut self, name: String, arguments: String, next: State, out: &mut Pieces) {
        self.writer.begin(name, out);
        self.writer.json(arguments, out);
        self.discard_held();
        self.state = next;
    }

    fn discard_held(&mut self) {
        self.gap.clear();
        self.held.clear();
    }

    /// Sends what was held back as text, because it is not a call after all.
    fn flush_as_text(&mut self, out: &mut Pieces) {
        out.text
            .extend([mem::take(&mut self.gap), mem::take(&mut self.held)]);
        self.state = State::Text;
    }
}

#[cfg(test)]
mod tests {
    use plimsoll_proto::v1::ToolCallPiece;
    use proptest::{collection::vec, prelude::*};
    use serde_json::json;

    use super::{
        CallFormat::{Hermes, Llama3},
        *,
    };

    /// The text, and each call as `name(arguments)`.
    fn read(format: CallFormat, pieces: &[impl AsRef<str>], ends: bool) -> (String, Vec<String>) {
        let expected = ExpectedCalls::new(format, vec!["f".to_owned(), "g".to_owned()]);
        let mut parser = JsonCalls::new(&expected);
        let mut all = Pieces::default();
        for piece in pieces {
            parser.push(piece.as_ref(), false, &mut all);
        }
        parser.push("", ends, &mut all);
        let show = |call: &ToolCallPiece| format!("{}({})", call.name, call.arguments);
        (all.text, all.calls.iter().map(show).collect())
    }

    #[test]
    fn arguments_in_a_string_are_never_taken_for_a_later_object() {
        let call = r#"{"name":"f","arguments":"{\"\":0}","x":{"y":1}}"#;
        assert_eq!(read(Llama3, &[call], true).1, [r#"f({"":0})"#]);
    }

    #[test]
    fn calls_are_read_as_models_write_them() {
        for (format, answer, text, calls) in [
            (
                Hermes,
                concat!(
                    "Let me look.\n<tool_call>\n",
                    "{\"name\": \"f\", \"arguments\": {\"a\": [1]}}\n</tool_call>\n"
                ),
                "Let me look.",
                &[r#"f({"a": [1]})"#][..],
            ),
            (
                Hermes,
                concat!(
                    r#"<tool_call>{"arguments": {"a": {}}, "name": "g"}</tool_call> "#,
                    r#"<tool_call>{"name": "h"}"#
                ),
                "",
                &[r#"g({"a": {}})"#, "h({})"],
            ),
            (
                Hermes,
                r#"<tool_call>{"name": "f", "arguments": "{\"a\": 1}"}</tool_call> Done"#,
                " Done",
                &[r#"f({"a": 1})"#],
            ),
            (
                Hermes,
                r#"<<tool_call>{"name": "f", "arguments": {}</tool_call>"#,
                "<",
                &["f({})"],
            ),
            (
                Hermes,
                r#"<tool_call>{"name": "f", "meta": {}, "arguments": {"a": 1}}"#,
                "",
                &[r#"f({"a": 1})"#],
            ),
            (
                Llama3,
                concat!(
                    r#" {"name": "f", "parameters": {"a": "}"}}; "#,
                    r#"{"type": "function", "name": "g", "parameters": {}}"#
                ),
                "",
                &[r#"f({"a": "}"})"#, "g({})"],
            ),
        ] {
            let (got_text, got_calls) = read(format, &[answer], true);
            assert_eq!(got_text, text, "{answer}");
            assert_eq!(got_calls, calls, "{answer}");
        }
    }

    #[test]
    fn the_closing_tag_is_never_part_of_arguments_that_lack_their_brace() {
        let call = r#"<tool_call>{"name": "f", "arguments": {"a": 1</tool_call>"#;
        assert_eq!(read(Hermes, &[call], true).1, [r#"f({"a": 1})"#]);
    }

    #[test]
    fn what_is_not_a_call_stays_text() {
        for (format, answer) in [
            (Hermes, "Use the <tool_call> tag, then </tool_call>. \n"),
            (Hermes, "<tool_call>{not json}</tool_call>"),
            (Hermes, r#"<tool_call>{"name": "f", "argu"#),
            (Hermes, r#"{"name": "f", "arguments": {}}"#),
            (Llama3, r#"{"name": "Ada", "parameters": {"born": 1815}}"#),
            (Llama3, r#"{"name": "f"}"#),
            (Llama3, r#"Such as {"name": "f", "parameters": {}}"#),
        ] {
            assert_eq!(
                read(format, &[answer], true),
                (answer.to_owned(), Vec::new())
            );
        }
    }

    #[test]
    fn arguments_are_passed_on_before_the_call_ends() {
        let begun = r#"<tool_call>{"name": "f", "arguments": {"city": "Par"#;
        assert_eq!(read(Hermes, &[begun], false).1, [r#"f({"city": "Par)"#]);
    }

    proptest! {
        #![proptest_config(crate::seeded(1000))]

        #[test]
        fn any_arguments_come_through_whole(
            values in vec(r#"([{}\[\]"\\海 <]|</?tool_call>){0,8}"#, 1..4),
            cut in 1..9_usize,
        ) {
            let as_object = |value: &String| json!({value: [value]}).to_string();
            let arguments: Vec<_> = values.iter().map(as_object).collect();
            for format in [Hermes, Llama3] {
                let (open, close) = format.tags();
                let call = |arguments| {
                    format!("{open}\n{{\"name\": \"f\", \"arguments\": {arguments}}}\n{close}")
                };
                let answer: String = arguments.iter().map(call).collect();
                let letters: Vec<char> = answer.chars().collect();
                let pieces: Vec<String> = letters.chunks(cut).map(String::from_iter).collect();
                let expected = arguments.iter().map(|one| format!("f({one})")).collect();
                prop_assert_eq!(read(format, &pieces, true), (String::new(), expected));
            }
        }

        #[test]
        fn text_without_a_name_loses_nothing(
            pieces in vec(r#"[{}\[\]"\\海 <;:]|</?tool_call>|<tool|"arguments""#, 0..20),
        ) {
            for format in [Hermes, Llama3] {
                prop_assert_eq!(read(format, &pieces, true), (pieces.concat(), Vec::new()));
            }
        }
    }
}
