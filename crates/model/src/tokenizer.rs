//! `tokenizer.json`, changed by `tokenizer_config.json` as `transformers` 5 changes it.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value, json};

/// For these types of model, `transformers` does not believe `tokenizer_class`.
const CLASS_IGNORED: [&str; 2] = ["llava", "smolvlm"];

/// The keys of `tokenizer_config.json` that affect token ids.
#[derive(Default, Deserialize)]
pub(crate) struct Amendments {
    tokenizer_class: Option<String>,
    legacy: Option<bool>,
    add_prefix_space: Option<bool>,
    #[serde(default)]
    added_tokens_decoder: BTreeMap<String, Map<String, Value>>,
}

impl Amendments {
    pub(crate) fn apply(self, tokenizer: &mut Map<String, Value>, model_type: &str) {
        let class_is = |name| {
            !CLASS_IGNORED.contains(&model_type)
                && self
                    .tokenizer_class
                    .as_ref()
                    .is_some_and(|class| class.starts_with(name))
        };
        if class_is("GPT2Tokenizer")
            && let Some(asked) = self.add_prefix_space
            && let Some(Value::Object(byte_level)) = tokenizer.get_mut("pre_tokenizer")
            && let Some(stored) = byte_level.get_mut("add_prefix_space")
        {
            *stored = asked.into();
        }

        let is_sentencepiece = tokenizer
            .get("model")
            .is_some_and(|model| model["byte_fallback"] == true);
        if class_is("LlamaTokenizer") && is_sentencepiece {
            // Older files put a space before the text that follows every special token.
            let scheme = match (self.add_prefix_space, self.legacy) {
                (Some(false), _) => "never",
                (_, Some(true)) => "always",
                _ => "first",
            };
            let metaspace = json!({
                "type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false,
            });
            tokenizer.extend([
                ("normalizer".to_owned(), Value::Null),
                ("pre_tokenizer".to_owned(), metaspace),
            ]);
        }

        let Value::Array(added) = tokenizer.entry("added_tokens").or_insert(json!([])) else {
            return;
        };
        for (id, settings) in self.added_tokens_decoder {
            let Ok(id) = id.parse::<u32>() else { continue };
            let normalized = settings.get("special") != Some(&Value::Bool(true));
            let flags = [
                ("special", false),
                ("single_word", false),
                ("lstrip", false),
                ("rstrip", false),
                ("normalized", normalized),
            ];
            let defaults = flags
                .into_iter()
                .map(|(name, value)| (name.to_owned(), value.into()));
            added.retain(|token| token["id"] != id);
            let mut token: Map<_, _> = defaults.chain(settings).collect();
            token.insert("id".to_owned(), id.into());
            added.push(token.into());
        }
        // The tokenizers library numbers new tokens in the order of this list.
        added.sort_by_key(|token| token["id"].as_u64());
    }
}

/// Makes a tokenizer put its text in lower case before all else.
pub(crate) fn lower_case(tokenizer: &mut Map<String, Value>) {
    let mut normalizers = vec![json!({"type": "Lowercase"})];
    normalizers.extend(tokenizer.remove("normalizer").filter(Value::is_object));
    let sequence = json!({"type": "Sequence", "normalizers": normalizers});
    tokenizer.insert("normalizer".to_owned(), sequence);
}
