//! Every format through the reader, whole and letter by letter.

use proptest::{collection::vec, prelude::*, sample::select};
use serde_json::{Value, json};

use super::{CallFormat::*, *};

/// The thought, the text, and each call as `name(arguments)`.
type Answer = (String, String, Vec<String>);

fn read_pieces(format: &AnswerFormat, pieces: impl Iterator<Item = String>) -> Answer {
    let mut reader = AnswerReader::new(format);
    let mut all = Pieces::default();
    let pieces = pieces.map(|piece| (piece, false));
    for (piece, is_last) in pieces.chain([(String::new(), true)]) {
        let next = reader.push(piece, is_last);
        all.reasoning += &next.reasoning;
        all.text += &next.text;
        for call in next.calls {
            add_call(&mut all.calls, call);
        }
    }
    let calls = all.calls.iter();
    let calls = calls.map(|call| format!("{}({})", call.name, call.arguments));
    (all.reasoning, all.text, calls.collect())
}

fn read(format: &AnswerFormat, text: &str) -> Answer {
    let whole = read_pieces(format, [text.to_owned()].into_iter());
    assert_eq!(read_pieces(format, text.chars().map(String::from)), whole);
    whole
}

fn answer(thought: &str, text: &str, calls: &[&str]) -> Answer {
    let calls = calls.iter().map(|&call| call.to_owned());
    (thought.to_owned(), text.to_owned(), calls.collect())
}

/// The tool `f` has the text `s`, and `o`, which is a text or null.
fn calling(format: CallFormat) -> AnswerFormat {
    let mut calls = ExpectedCalls::new(format, vec!["f".to_owned()]);
    for (name, kind) in [("s", TextKind::Text), ("o", TextKind::TextOrNull)] {
        calls.text_parameters.insert((0, name.to_owned()), kind);
    }
    AnswerFormat {
        thought: None,
        calls: Some(calls),
    }
}

fn thinking(format: ThoughtFormat, start: ThoughtStart, calls: CallFormat) -> AnswerFormat {
    let thought = ExpectedThought {
        format,
        start,
        is_inline: false,
    };
    AnswerFormat {
        thought: Some(thought),
        ..calling(calls)
    }
}

#[test]
fn a_call_that_is_drafted_in_a_thought_is_no_call() {
    let format = thinking(ThoughtFormat::Think, ThoughtStart::Possible, Hermes);
    let draft = r#"<tool_call>{"name": "f", "arguments": {}}</tool_call>"#;
    let text = format!("\n<think>\n{draft}\n</think>\n\nNo need.");
    assert_eq!(read(&format, &text), answer(draft, "No need.", &[]));
}

#[test]
fn a_thought_is_only_at_the_start_and_may_be_opened_by_the_template() {
    use ThoughtFormat::{Gemma, Think};
    use ThoughtStart::{Open, Over, Possible};
    for (format, start, said, thought, text) in [
        (Think, Open, "Hm.\n</think>\n\nYes", "Hm.", "Yes"),
        (Think, Open, "Hm, </thi", "Hm, </thi", ""),
        (Think, Over, "<think>", "", "<think>"),
        (Think, Possible, " Use <think>", "", " Use <think>"),
        (
            Gemma,
            Possible,
            "<|channel>thought\nHm<channel|>Yes",
            "Hm",
            "Yes",
        ),
        (
            ThoughtFormat::Mistral,
            Possible,
            "[THINK]Hm[/THINK]Yes",
            "Hm",
            "Yes",
        ),
    ] {
        let format = thinking(format, start, Hermes);
        assert_eq!(read(&format, said), answer(thought, text, &[]));
    }
}

#[test]
fn harmonys_channels_are_a_thought_text_and_a_call() {
    let format = thinking(ThoughtFormat::Harmony, ThoughtStart::Possible, Harmony);
    let thought = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant";
    let said = format!("{thought}<|channel|>final<|message|>Yes");
    assert_eq!(read(&format, &said), answer("Hm", "Yes", &[]));
    let said = format!("{thought}{}{{\"a\":1}}", harmony::call_header("f"));
    assert_eq!(read(&format, &said), answer("Hm", "", &[r#"f({"a":1})"#]));
    assert_eq!(read(&format, "<|channel|>fin"), answer("", "", &[]));
}

#[test]
fn calls_are_read_as_models_write_them() {
    let list = r#"[{"name": "f", "arguments": {"a": 1}}, {"name": "f", "arguments": {}}]"#;
    let xml = "<function=f>\n<parameter=a>\n1\n</parameter>\n</function>";
    for (format, said) in [
        (Granite, format!("<|tool_call|>{list}")),
        (Phi4, format!("<|tool_call|>{list}<|/tool_call|>")),
        (MistralList, format!("[TOOL_CALLS] {list}")),
        (
            Mistral,
            r#"[TOOL_CALLS]f[CALL_ID]abc[ARGS]{"a": 1}[TOOL_CALLS]f[ARGS] {}"#.to_owned(),
        ),
        (
            QwenXml,
            format!("<tool_call>\n{xml}\n</tool_call>\n<function=f></function>\n</tool_call>"),
        ),
        (
            QwenXml,
            "<function=f>\n{\"a\": 1}\n</function><tool_call><function=f></tool_call>".to_owned(),
        ),
        (
            Gemma4,
            "<|tool_call>call:f{a:1<tool_call|><|tool_call>call:f{}<tool_call|>".to_owned(),
        ),
    ] {
        let expected = answer("", "Wait.", &[r#"f({"a": 1})"#, "f({})"]);
        let said = format!("Wait.\n{said}\n");
        assert_eq!(read(&calling(format), &said), expected, "{said}");
    }
}

#[test]
fn an_xml_value_gets_its_type_from_the_schema() {
    for (key, written, value) in [
        ("s", "12", r#""12""#),
        ("s", "", r#""""#),
        ("o", "true", r#""true""#),
        ("o", "None", "null"),
        ("x", "True", "true"),
        ("x", "[1, 2]", "[1, 2]"),
        ("x", "two words", r#""two words""#),
    ] {
        let said = format!("<function=f><parameter={key}>\n{written}\n</parameter></function>");
        let (_, _, calls) = read(&calling(QwenXml), &said);
        assert_eq!(calls, [format!(r#"f({{"{key}": {value}}})"#)]);
    }
}

const SCRAPS: [&str; 22] = [
    "<tool_call>",
    "</tool_call>",
    "<function=",
    "</function>",
    "<parameter=",
    "</parameter>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "<|tool_call>call:",
    "<tool_call|>",
    "<|tool_call|>",
    "<|\"|>",
    "f",
    ">",
    "{",
    "}",
    "[",
    "]",
    "\"",
    "\n",
    ",",
    "海",
];

proptest! {
    #![proptest_config(crate::seeded(2000))]

    #[test]
    fn any_text_comes_through_as_a_value(text in r#"[{}\[\]"\\海 <>,:\n]{0,12}"#) {
        let xml = format!("<function=f>\n<parameter=s>\n{text}\n</parameter>\n</function>");
        let gemma = format!("<|tool_call>call:f{{s:<|\"|>{text}<|\"|>}}<tool_call|>");
        let gemma_json = format!("<|tool_call>call:f{}<tool_call|>", json!({"s": text}));
        for (format, said) in [(QwenXml, xml), (Gemma4, gemma), (Gemma4, gemma_json)] {
            let (_, _, calls) = read(&calling(format), &said);
            prop_assert_eq!(calls, [format!(r#"f({{"s": {}}})"#, Value::from(&*text))]);
        }
    }

    #[test]
    fn text_without_a_call_loses_nothing(scraps in vec(select(&SCRAPS[..]), 0..12)) {
        let said = scraps.concat();
        for format in CallFormat::ALL {
            let (_, text, calls) = read(&calling(format), &said);
            if calls.is_empty() && format != Harmony {
                prop_assert_eq!(&text, &said);
            }
        }
    }
}
