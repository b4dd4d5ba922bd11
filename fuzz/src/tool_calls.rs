//! Tool calls do not depend on how their text is cut, and agree with `serde_json`.

use plimsoll::parsers::{AnswerFormat, AnswerReader, CallFormat, ExpectedCalls};
use serde_json::Value;

use crate::within_memory;

const KNOWN_NAME: &str = "f";

#[derive(Debug, PartialEq)]
struct Answer {
    text: String,
    calls: Vec<Call>,
}

#[derive(Debug, PartialEq)]
struct Call {
    name: String,
    arguments: String,
}

pub fn check(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    for format in CallFormat::ALL {
        let answer = within_memory(16_384 + 64 * text.len(), || parse(format, &[&text]));
        assert_eq!(parse(format, &cut(&text)), answer);

        // Harmony has headers, which are neither text nor calls.
        if answer.calls.is_empty() && format != CallFormat::Harmony {
            assert_eq!(answer.text, text);
        }
        let mut unread = text.chars();
        let is_from_input = |letter| unread.any(|other| other == letter);
        assert!(answer.text.chars().all(is_from_input));
        for call in &answer.calls {
            assert!(!call.name.is_empty());
            assert!(call.arguments.is_empty() || call.arguments.starts_with('{'));
            if format == CallFormat::Llama3 {
                assert_eq!(call.name, KNOWN_NAME);
            }
        }
    }
    if let Ok(object @ Value::Object(_)) = serde_json::from_str(&text) {
        check_as_arguments(text.trim());
        check_as_call(&object);
    }
}

/// Any JSON object comes through as a call's arguments, letter for letter.
fn check_as_arguments(arguments: &str) {
    let name_first = format!(r#"{{"name": "{KNOWN_NAME}", "arguments": {arguments}}}"#);
    let name_last = format!(r#"{{"arguments": {arguments}, "name": "{KNOWN_NAME}"}}"#);
    for call in [name_first, name_last] {
        assert_is_one_call(&call, arguments);
    }
}

/// An object with a known name and arguments is that call, whatever other fields it has.
fn check_as_call(object: &Value) {
    if object["name"] != KNOWN_NAME || object.get("parameters").is_some() {
        return;
    }
    let arguments = match &object["arguments"] {
        arguments @ Value::Object(_) => arguments.to_string(),
        Value::String(arguments) if arguments.starts_with('{') => arguments.clone(),
        _ => return,
    };
    assert_is_one_call(&object.to_string(), &arguments);
}

fn assert_is_one_call(call: &str, arguments: &str) {
    let expected = Answer {
        text: String::new(),
        calls: vec![Call {
            name: KNOWN_NAME.to_owned(),
            arguments: arguments.to_owned(),
        }],
    };
    let tagged = ["<tool_call>", call, "</tool_call>"];
    assert_eq!(parse(CallFormat::Hermes, &tagged), expected);
    assert_eq!(parse(CallFormat::Llama3, &[call]), expected);
}

/// Cuts a text into pieces of 1 to 8 bytes or so. Each piece's first byte chooses its length.
fn cut(mut text: &str) -> Vec<&str> {
    let mut pieces = Vec::new();
    while let Some(first) = text.bytes().next() {
        let wanted_len = 1 + usize::from(first % 8);
        let piece_len = (wanted_len..text.len()).find(|len| text.is_char_boundary(*len));
        let (piece, rest) = text.split_at(piece_len.unwrap_or(text.len()));
        pieces.push(piece);
        text = rest;
    }
    pieces
}

/// Joins the deltas of all the pieces, as a client that streams does.
fn parse(format: CallFormat, pieces: &[&str]) -> Answer {
    let format = AnswerFormat {
        thought: None,
        calls: Some(ExpectedCalls::new(format, vec![KNOWN_NAME.to_owned()])),
    };
    let mut reader = AnswerReader::new(&format);
    let mut text = String::new();
    let mut calls = Vec::new();
    for (position, piece) in pieces.iter().enumerate() {
        let delta = reader.push((*piece).to_owned(), position + 1 == pieces.len());
        text += &delta.text;
        for part in delta.calls {
            if !part.id.is_empty() {
                calls.push(Call {
                    name: part.name,
                    arguments: String::new(),
                });
            }
            assert_eq!(part.index as usize + 1, calls.len());
            calls[part.index as usize].arguments += &part.arguments;
        }
    }
    Answer { text, calls }
}
