//! The published templates of our families, of which llama.cpp keeps copies. `make test` fetches
//! llama.cpp, and says where it is in `LLAMA_CPP`.

use std::{collections::HashMap, env, fs, path::Path};

use plimsoll_proto::v1::Tool;
use serde_json::{Map, Value, json};

use super::{capabilities::after_common_start, template::ChatTemplate, tools};
use crate::answer::{AnswerFormat, AnswerReader, CallFormat, ThoughtFormat, add_call};

fn load(name: &str) -> ChatTemplate {
    let source = env::var("LLAMA_CPP").expect("`make test` sets LLAMA_CPP");
    let path = Path::new(&source).join(format!("models/templates/{name}.jinja"));
    let tokens = [("bos_token", "<s>"), ("eos_token", "</s>")];
    let tokens = HashMap::from(tokens.map(|(name, text)| (name.to_owned(), text.to_owned())));
    ChatTemplate::new(&fs::read_to_string(path).unwrap(), &tokens, None).unwrap()
}

const WRITING_CALLS: [(&str, CallFormat); 12] = [
    ("Qwen-Qwen2.5-7B-Instruct", CallFormat::Hermes),
    ("Qwen-Qwen3-0.6B", CallFormat::Hermes),
    ("Qwen-QwQ-32B", CallFormat::Hermes),
    (
        "NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
        CallFormat::Hermes,
    ),
    ("meta-llama-Llama-3.1-8B-Instruct", CallFormat::Llama3),
    ("Qwen3-Coder", CallFormat::QwenXml),
    ("Qwen3.5-4B", CallFormat::QwenXml),
    ("Mistral-Small-3.2-24B-Instruct-2506", CallFormat::Mistral),
    (
        "mistralai-Ministral-3-14B-Reasoning-2512",
        CallFormat::Mistral,
    ),
    (
        "mistralai-Mistral-Nemo-Instruct-2407",
        CallFormat::MistralList,
    ),
    ("google-gemma-4-31B-it", CallFormat::Gemma4),
    ("openai-gpt-oss-120b", CallFormat::Harmony),
];

#[test]
fn a_call_that_a_template_writes_is_read_back_whole_wherever_it_is_cut() {
    let arguments = json!({
        "code": "if a < \"b\":\n\t{海}\n", "digits": "12", "count": 3, "is_on": true,
        "more": {"list": [1.5, "x", false], "empty": {}},
    });
    let text = json!({"type": "string", "description": "A text"});
    let parameters = json!({"type": "object", "properties": {"code": text, "digits": text}});
    let tool = [Tool {
        name: "run".to_owned(),
        parameters: parameters.to_string(),
        ..Tool::default()
    }];
    let function = json!({"name": "run", "arguments": arguments});
    let call = json!({"id": "123456789", "type": "function", "function": function});

    for (name, format) in WRITING_CALLS {
        let template = load(name);
        assert_eq!(template.capabilities.call_format, Some(format), "{name}");
        assert!(!template.drops_role("tool"), "{name}");
        let ending_with = |answer| {
            let messages = vec![json!({"role": "user", "content": "Hi"}), answer];
            let described = tools::describe(&tool, &Default::default()).unwrap();
            let variables = Map::from_iter([("add_generation_prompt".to_owned(), false.into())]);
            template.render(messages, described, variables).unwrap()
        };
        let chat = ending_with(json!({"role": "assistant", "content": "", "tool_calls": [call]}));
        let plain = ending_with(json!({"role": "assistant", "content": "Yes"}));
        let written = after_common_start(&chat, &plain);

        let expected = AnswerFormat {
            thought: None,
            calls: Some(tools::expected_calls(&tool, format).unwrap()),
        };
        for (at, _) in written.char_indices() {
            let mut reader = AnswerReader::new(&expected);
            let mut calls = reader.push(written[..at].to_owned(), false).calls;
            for piece in reader.push(written[at..].to_owned(), true).calls {
                add_call(&mut calls, piece);
            }
            assert_eq!(calls.len(), 1, "{name}");
            assert_eq!(calls[0].name, "run", "{name}");
            let read: Value = serde_json::from_str(&calls[0].arguments).unwrap();
            assert_eq!(read, arguments, "{name}");
        }
    }
}

#[test]
fn a_format_that_is_only_explained_is_known_and_one_that_is_not_read_is_not_guessed() {
    let granite = load("ibm-granite-granite-3.3-2B-Instruct").capabilities;
    assert_eq!(granite.call_format, Some(CallFormat::Granite));
    assert!(granite.drops_calls);
    assert_eq!(load("GLM-4.6").capabilities.call_format, None);
}

#[test]
fn each_template_has_its_own_terms_for_thinking() {
    use ThoughtFormat::*;
    let usual = Some("enable_thinking");
    for (name, format, switch, takes_effort) in [
        ("Qwen-Qwen2.5-7B-Instruct", None, None, false),
        ("Qwen3.5-4B", Some(Think), usual, false),
        ("HuggingFaceTB-SmolLM3-3B", Some(Think), usual, false),
        (
            "ibm-granite-granite-3.3-2B-Instruct",
            Some(Think),
            Some("thinking"),
            false,
        ),
        ("google-gemma-4-31B-it", Some(Gemma), usual, false),
        (
            "mistralai-Ministral-3-14B-Reasoning-2512",
            Some(Mistral),
            None,
            false,
        ),
        ("openai-gpt-oss-120b", Some(Harmony), None, true),
    ] {
        let own = load(name).capabilities;
        let terms = (own.thought_format, own.thinking_switch, own.takes_effort);
        assert_eq!(terms, (format, switch, takes_effort), "{name}");
    }
}
