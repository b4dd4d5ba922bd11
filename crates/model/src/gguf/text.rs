//! A GGUF file's chat template, special tokens and sampling defaults.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use super::{Gguf, tokenizer::Tokens};
use crate::{
    ModelError,
    files::JsonFile,
    text::{Defaults, TextFiles},
};

/// The variables that templates use for special tokens, and GGUF's word for each.
const SPECIAL_TOKENS: [(&str, &str); 4] = [
    ("bos_token", "bos"),
    ("eos_token", "eos"),
    ("unk_token", "unknown"),
    ("pad_token", "padding"),
];

/// GGUF keeps only the first of a model's end tokens, so the others are known by their names.
pub(super) const END_TOKENS: [&str; 11] = [
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|return|>",
    "<|call|>",
    "<eos>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
];

impl Gguf {
    pub(crate) fn text_files(&self) -> Result<TextFiles, ModelError> {
        let tokens = Tokens::read(self)?;
        let mut special_tokens = BTreeMap::new();
        for (variable, word) in SPECIAL_TOKENS {
            if let Some((_, text)) = tokens.named(self, word)? {
                special_tokens.insert(variable.to_owned(), text.to_owned());
            }
        }
        Ok(TextFiles {
            prompts: Default::default(),
            tokenizer_json: tokens.tokenizer_json(self)?,
            chat_template: self.template("tokenizer.chat_template", &special_tokens)?,
            tool_template: self.template("tokenizer.chat_template.tool_use", &special_tokens)?,
            special_tokens,
            defaults: self.defaults(&tokens)?,
        })
    }

    /// llama.cpp starts every chat with the BOS of a file that asks for one, so some exporters take
    /// it out of the template. It is put back here.
    fn template(
        &self,
        key: &str,
        special_tokens: &BTreeMap<String, String>,
    ) -> Result<Option<String>, ModelError> {
        let adds_bos = self.get("tokenizer.ggml.add_bos_token")?.unwrap_or(false);
        let bos = special_tokens.get("bos_token").filter(|_| adds_bos);
        let with_bos = |source: String| match bos {
            Some(bos) if !source.contains("bos_token") && !source.contains(bos) => {
                format!("{{{{ bos_token }}}}{source}")
            }
            _ => source,
        };
        Ok(self.get(key)?.map(with_bos))
    }

    fn defaults(&self, tokens: &Tokens) -> Result<Defaults, ModelError> {
        let mut end_tokens = BTreeSet::new();
        for word in ["eos", "eot", "eom"] {
            end_tokens.extend(tokens.named(self, word)?.map(|(id, _)| id));
        }
        end_tokens.extend(END_TOKENS.iter().filter_map(|text| tokens.added_id(text)));
        // This token ends Phi's turn, but only a part of gpt-oss's.
        if tokens.added_id("<|return|>").is_none() {
            end_tokens.extend(tokens.added_id("<|end|>"));
        }

        let sampling = |key: &str| self.get::<f64>(&format!("general.sampling.{key}"));
        let settings = json!({
            "eos_token_id": end_tokens,
            "temperature": sampling("temp")?,
            "top_k": sampling("top_k")?,
            "top_p": sampling("top_p")?,
            "min_p": sampling("min_p")?,
            "repetition_penalty": sampling("penalty_repeat")?,
        });
        let settings = JsonFile::new(&self.path, settings);
        Defaults::of(&settings, &settings)
    }
}
