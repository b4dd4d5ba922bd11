//! A model's defaults for generation, from `generation_config.json` or else from `config.json`.

use std::{collections::BTreeMap, ops::RangeInclusive, path::Path};

use serde::Deserialize;
use serde_json::Value;

use crate::{ModelError, files::JsonFile};

/// Beyond these, a penalised logit could overflow.
pub const REPETITION_PENALTIES: RangeInclusive<f32> = 0.01..=100.0;

/// Keys of `generation_config.json` that do not bear on sampling. Names that begin with `_` or
/// `output_` are such keys too.
const HARMLESS: [&str; 9] = [
    "text_config",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "use_cache",
    "cache_implementation",
    "transformers_version",
    "return_dict_in_generate",
    "remove_invalid_values",
];
/// Settings that do nothing at 1. Any other does nothing at 0, or when it is false or empty.
const FACTORS: [&str; 6] = [
    "encoder_repetition_penalty",
    "length_penalty",
    "typical_p",
    "num_beams",
    "num_beam_groups",
    "num_return_sequences",
];
/// Settings for generation that Plimsoll does not apply, and that an old `config.json` may have
/// among the model's own keys.
const UNAPPLIED_IN_CONFIG: [&str; 9] = [
    "min_length",
    "num_beams",
    "typical_p",
    "no_repeat_ngram_size",
    "bad_words_ids",
    "suppress_tokens",
    "begin_suppress_tokens",
    "forced_bos_token_id",
    "forced_eos_token_id",
];

/// What a request gets for the settings that it leaves out.
#[derive(Debug, Clone, PartialEq)]
pub struct Defaults {
    pub end_token_ids: Vec<u32>,
    /// 0 is greedy.
    pub temperature: f32,
    /// 0 means all tokens.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub repetition_penalty: f32,
    pub max_tokens: Option<u32>,
}

#[derive(Deserialize)]
struct Keys {
    do_sample: Option<bool>,
    temperature: Option<f32>,
    top_k: Option<i32>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    max_new_tokens: Option<u32>,
    #[serde(flatten)]
    rest: BTreeMap<String, Value>,
}

#[derive(Deserialize)]
struct EndTokens {
    eos_token_id: Option<Ids>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token id, or a list of them")]
enum Ids {
    One(i64),
    Several(Vec<i64>),
}

impl Defaults {
    /// As in `transformers`, the sampling keys of `config.json` count only if there is no
    /// `generation_config.json`.
    pub(crate) fn read(folder: &Path) -> Result<Self, ModelError> {
        let config = JsonFile::read_or_empty(&folder.join("config.json"))?;
        let config = config.with_keys_of("text_config");
        let generation = JsonFile::read(&folder.join("generation_config.json"))?;
        Self::of(generation.as_ref().unwrap_or(&config), &config)
    }

    /// `file` has the settings, and `config` has the end tokens if `file` has none.
    pub(crate) fn of(file: &JsonFile, config: &JsonFile) -> Result<Self, ModelError> {
        let keys: Keys = file.parse()?;
        keys.warn_of_unapplied(file);
        // transformers leaves `do_sample` out when it is false, but a file that sets a temperature
        // and says nothing else means it to be used.
        let samples = keys.do_sample.unwrap_or(keys.temperature.is_some());
        let defaults = Self {
            end_token_ids: end_token_ids(&[file, config])?,
            temperature: if samples {
                keys.temperature.unwrap_or(1.0)
            } else {
                0.0
            },
            top_k: keys.top_k.unwrap_or(0).max(0) as u32,
            top_p: keys.top_p.unwrap_or(1.0),
            min_p: keys.min_p.unwrap_or(0.0),
            repetition_penalty: keys.repetition_penalty.unwrap_or(1.0),
            max_tokens: keys.max_new_tokens.filter(|count| *count > 0),
        };
        defaults.check().map_err(|problem| file.refuse(problem))?;
        Ok(defaults)
    }

    fn check(&self) -> Result<(), String> {
        let Self {
            temperature,
            top_p,
            min_p,
            repetition_penalty,
            ..
        } = *self;
        if !(temperature.is_finite() && temperature >= 0.0 && top_p > 0.0 && top_p <= 1.0) {
            return Err(format!(
                "`temperature` ({temperature}) must be 0 or more, and `top_p` ({top_p}) above 0 \
                 and at most 1"
            ));
        }
        if !((0.0..=1.0).contains(&min_p) && REPETITION_PENALTIES.contains(&repetition_penalty)) {
            return Err(format!(
                "`min_p` ({min_p}) must be from 0 to 1, and `repetition_penalty` \
                 ({repetition_penalty}) from 0.01 to 100"
            ));
        }
        Ok(())
    }
}

/// The end tokens of the first of these files that has any. The scheduler adds the tokenizer's.
fn end_token_ids(files: &[&JsonFile]) -> Result<Vec<u32>, ModelError> {
    for file in files {
        let ids = match file.parse::<EndTokens>()?.eos_token_id {
            Some(Ids::One(id)) => vec![id],
            Some(Ids::Several(ids)) => ids,
            None => continue,
        };
        // Some checkpoints write -1 for "none".
        let valid = ids.into_iter().filter_map(|id| id.try_into().ok());
        return Ok(valid.collect());
    }
    Ok(Vec::new())
}

impl Keys {
    fn warn_of_unapplied(&self, file: &JsonFile) {
        let file_name = file.name();
        for (name, value) in &self.rest {
            let is_setting = file_name != "config.json" || UNAPPLIED_IN_CONFIG.contains(&&**name);
            if is_setting && has_effect(name, value) {
                tracing::warn!(
                    "{file_name} sets {name:?} to {value}, which Plimsoll does not apply"
                );
            }
        }
    }
}

fn has_effect(name: &str, value: &Value) -> bool {
    let neutral = if FACTORS.contains(&name) { 1.0 } else { 0.0 };
    let harmless = HARMLESS.contains(&name) || name.starts_with('_') || name.starts_with("output_");
    !(harmless
        || value.as_f64() == Some(neutral)
        || *value == false
        || value.as_array().is_some_and(Vec::is_empty))
}
