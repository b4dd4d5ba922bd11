//! A model's text side: its tokenizer, chat template and generation defaults.

use std::{collections::BTreeMap, path::Path};

use serde::Deserialize;
use serde_json::{Map, Value};

pub use crate::generation::{Defaults, REPETITION_PENALTIES};
use crate::{
    ModelError,
    config::sentence_transformers::{MODEL_SETTINGS, TRANSFORMER_SETTINGS},
    files::{JsonFile, read_json, read_text},
    gguf::{self, Gguf},
    preprocessor, python_json,
    tokenizer::{Amendments, lower_case},
};

/// The files read here, besides `config.json`.
pub const FILES: [&str; 7] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    TOOL_TEMPLATE,
    "generation_config.json",
];
const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";

#[derive(Debug, Clone, PartialEq)]
pub struct TextFiles {
    pub tokenizer_json: String,
    pub chat_template: Option<String>,
    /// Takes the chat template's place when a chat has tools.
    pub tool_template: Option<String>,
    /// `bos_token` and its like, which templates use as variables.
    pub special_tokens: BTreeMap<String, String>,
    pub defaults: Defaults,
    pub prompts: Prompts,
}

/// What sentence-transformers may put before an embedder's input, such as "query: ".
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Prompts {
    #[serde(rename = "prompts")]
    pub by_name: BTreeMap<String, String>,
    #[serde(rename = "default_prompt_name")]
    pub default_name: Option<String>,
}

#[derive(Default, Deserialize)]
struct TokenizerKeys {
    chat_template: Option<Templates>,
    #[serde(flatten)]
    rest: BTreeMap<String, Value>,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "expected a template, or a list of {name, template}"
)]
enum Templates {
    One(String),
    Named(Vec<NamedTemplate>),
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

impl TextFiles {
    /// `model` is a folder or a GGUF file.
    pub fn read(model: &Path) -> Result<Self, ModelError> {
        if gguf::is_gguf(model) {
            return Gguf::open(model)?.text_files();
        }
        Self::read_folder(model)
    }

    fn read_folder(folder: &Path) -> Result<Self, ModelError> {
        let path = folder.join("tokenizer.json");
        let advice = "no such file; write one with transformers' AutoTokenizer and save_pretrained";
        let text = read_text(&path)?.ok_or_else(|| ModelError::file(&path, advice))?;
        let mut tokenizer = python_json::parse(&text)
            .and_then(into_object)
            .map_err(|error| ModelError::file(&path, format_args!("not a JSON object: {error}")))?;
        let model: Value = read_json(&folder.join("config.json"))?.unwrap_or_default();
        let model_type = model["model_type"].as_str().unwrap_or_default();
        let amendments: Amendments =
            read_json(&folder.join("tokenizer_config.json"))?.unwrap_or_default();
        amendments.apply(&mut tokenizer, model_type);
        let transformer = JsonFile::read_or_empty(&folder.join(TRANSFORMER_SETTINGS))?;
        if transformer.get("do_lower_case")? == Some(true) {
            lower_case(&mut tokenizer);
        }
        let tokenizer_json = Value::Object(tokenizer).to_string();

        let keys = |name: &str| {
            read_json::<TokenizerKeys>(&folder.join(name)).map(Option::unwrap_or_default)
        };
        let config = keys("tokenizer_config.json")?;
        let named_tokens = keys("special_tokens_map.json")?
            .rest
            .into_iter()
            .chain(config.rest);
        let special_tokens = named_tokens
            .filter(|(name, _)| name.ends_with("_token"))
            .filter_map(|(name, token)| {
                let text = token.get("content").unwrap_or(&token).as_str()?;
                Some((name, text.to_owned()))
            })
            .collect();

        // A processor's template comes before its tokenizer's, which may know nothing of images.
        let of_processor = keys("chat_template.json")?
            .chat_template
            .or(keys("processor_config.json")?.chat_template);
        let has_processor = preprocessor::FILES
            .iter()
            .any(|name| folder.join(name).exists());
        let listed = if has_processor {
            of_processor.or(config.chat_template)
        } else {
            config.chat_template.or(of_processor)
        };
        let listed_as = |name| listed.as_ref()?.named(name);
        let (chat_template, tool_template) = match read_text(&folder.join("chat_template.jinja"))? {
            Some(template) => (Some(template), read_text(&folder.join(TOOL_TEMPLATE))?),
            None => (listed_as("default"), listed_as("tool_use")),
        };
        let defaults = Defaults::read(folder)?;
        Ok(Self {
            tokenizer_json,
            chat_template,
            tool_template,
            special_tokens,
            defaults,
            prompts: read_json(&folder.join(MODEL_SETTINGS))?.unwrap_or_default(),
        })
    }
}

fn into_object(value: Value) -> serde_json::Result<Map<String, Value>> {
    match value {
        Value::Object(fields) => Ok(fields),
        _ => Err(serde::de::Error::custom("it does not start with a brace")),
    }
}

impl Templates {
    fn named(&self, name: &str) -> Option<String> {
        match self {
            Self::One(template) => (name == "default").then(|| template.clone()),
            Self::Named(list) => list
                .iter()
                .find(|entry| entry.name == name)
                .map(|entry| entry.template.clone()),
        }
    }
}
