//! Which models to serve: `--model`, `--models` and `--lora`.

use std::{
    collections::{BTreeMap, BTreeSet},
    env, fs,
    path::{Path, PathBuf},
    str::FromStr,
};

use clap::{Args, Parser};
use serde::{Deserialize, Serialize};
use toml::Value;

use crate::options::PlanOptions;

/// A worker keeps a tokenizer and a plan for each model, and a scheduler a queue.
pub const MAX_MODELS: usize = 64;
const MAX_ADAPTERS: usize = 256;
/// The flags that a file of models may set for one of them.
const OWN_FLAGS: [&str; 10] = [
    "context",
    "dtype",
    "host-memory",
    "image-memory",
    "kv-cache-dtype",
    "kv-cache-tokens",
    "max-num-batched-tokens",
    "max-num-seqs",
    "offload",
    "quantize",
];

#[derive(Debug, Clone, Default, Args)]
#[command(next_help_heading = "Model")]
pub struct ModelOptions {
    /// A Hugging Face model id, a folder with config.json and safetensors files, or a GGUF file.
    /// ID:Q4_K_M picks one of a repository's GGUF files. Give it again for each further model
    #[arg(long, env = "PLIMSOLL_MODEL", value_name = "ID_OR_DIR")]
    pub model: Vec<String>,

    /// A TOML file that lists models, each with its name and its own settings
    #[arg(long, env = "PLIMSOLL_MODELS", value_name = "FILE")]
    pub models: Option<PathBuf>,

    /// The branch, tag or commit of a Hugging Face model [default: main]
    #[arg(long, env = "PLIMSOLL_REVISION")]
    pub revision: Option<String>,

    /// The name that clients use for the model [default: the value of --model]
    #[arg(
        long,
        visible_alias = "served-model-name",
        env = "PLIMSOLL_MODEL_NAME",
        value_name = "NAME"
    )]
    pub model_name: Option<String>,

    /// A PEFT adapter of the model, which clients ask for by its name; may be given several times
    #[arg(
        long,
        visible_alias = "lora-modules",
        env = "PLIMSOLL_LORA",
        value_name = "NAME=DIR_OR_ID",
        value_delimiter = ',',
        num_args = 1..
    )]
    pub lora: Vec<Lora>,
}

/// One model to serve.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ModelEntry {
    pub name: String,
    /// This is as `--model` takes it.
    pub source: String,
    pub revision: Option<String>,
    pub loras: Vec<Lora>,
    /// For this model, these flags overrule those of its worker.
    flags: Vec<String>,
    /// Why the model cannot be served, once that is known.
    pub problem: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Lora {
    pub name: String,
    /// A folder, or a Hugging Face id.
    pub source: String,
}

impl FromStr for Lora {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text
            .split_once('=')
            .map(|(name, source)| (name.trim(), source.trim()))
        {
            Some((name, source)) if !name.is_empty() && !source.is_empty() => Ok(Self {
                name: name.to_owned(),
                source: source.to_owned(),
            }),
            _ => Err(
                "write the adapter's name, = and its folder or id, as in sql=./sql-adapter"
                    .to_owned(),
            ),
        }
    }
}

impl ModelOptions {
    /// Adds models that were given without a flag. Like the flag, they overrule its variable.
    #[must_use]
    pub fn with_positional(mut self, models: Vec<String>) -> Self {
        if !models.is_empty() && self.model == Vec::from_iter(env::var("PLIMSOLL_MODEL")) {
            self.model.clear();
        }
        self.model.splice(0..0, models);
        self
    }

    /// The models of the flags, and then those of the file. There is at least one.
    pub fn entries(&self) -> Result<Vec<ModelEntry>, String> {
        let mut entries: Vec<_> = self
            .model
            .iter()
            .map(|source| ModelEntry::of(source))
            .collect();
        let given = |value: &Option<String>| value.clone().filter(|value| !value.is_empty());
        let name = given(&self.model_name);
        let revision = given(&self.revision);
        if let [only] = &mut entries[..] {
            only.name = name.unwrap_or_else(|| only.source.clone());
            only.revision = revision;
            only.loras.clone_from(&self.lora);
        } else if name.is_some() || revision.is_some() || !self.lora.is_empty() {
            return Err(
                "--model-name, --revision and --lora go with exactly one --model; give \
                        several models theirs in --models FILE"
                    .to_owned(),
            );
        }
        if let Some(path) = &self.models {
            let of_file =
                read_file(path).map_err(|problem| format!("{}: {problem}", path.display()));
            entries.extend(of_file?);
        }
        check(&entries)?;
        Ok(entries)
    }
}

impl ModelEntry {
    fn of(source: &str) -> Self {
        Self {
            name: source.to_owned(),
            source: source.to_owned(),
            ..Self::default()
        }
    }

    /// The worker's options with the model's own.
    pub fn options(&self, of_worker: &PlanOptions) -> Result<PlanOptions, String> {
        #[derive(Parser)]
        #[command(no_binary_name = true, args_override_self = true)]
        struct Flags {
            #[command(flatten)]
            options: PlanOptions,
        }
        let parsed = Flags::try_parse_from(of_worker.to_args().iter().chain(&self.flags));
        parsed.map(|flags| flags.options).map_err(|error| {
            let rendered = error.render().to_string();
            let cause = rendered.trim_start_matches("error: ").split("\n\n").next();
            let words: Vec<_> = cause.unwrap_or_default().split_whitespace().collect();
            format!("model {:?} has an {}", self.name, words.join(" "))
        })
    }

    /// The value of `host-memory`, if the model has one of its own.
    pub fn own_host_memory(&self) -> Option<plimsoll_units::Bytes> {
        let mut flags = self.flags.iter();
        flags.find_map(|flag| flag.strip_prefix("--host-memory=")?.parse().ok())
    }
}

fn check(entries: &[ModelEntry]) -> Result<(), String> {
    if entries.is_empty() {
        return Err("name a model, as in --model HuggingFaceTB/SmolLM2-135M-Instruct".to_owned());
    }
    if entries.len() > MAX_MODELS {
        return Err(format!(
            "there are {} models, but the limit is {MAX_MODELS}",
            entries.len()
        ));
    }
    let mut names = BTreeSet::new();
    for entry in entries {
        if entry.loras.len() > MAX_ADAPTERS {
            return Err(format!(
                "model {:?} has {} adapters, but the limit is {MAX_ADAPTERS}",
                entry.name,
                entry.loras.len()
            ));
        }
        let of_adapters = entry.loras.iter().map(|lora| &lora.name);
        for name in [&entry.name].into_iter().chain(of_adapters) {
            if !names.insert(name) {
                return Err(format!(
                    "two models or adapters have the name {name:?}; --models FILE gives each its own"
                ));
            }
        }
    }
    Ok(())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    models: Vec<Table>,
}

#[derive(Deserialize)]
struct Table {
    model: String,
    name: Option<String>,
    revision: Option<String>,
    #[serde(default)]
    lora: BTreeMap<String, String>,
    #[serde(flatten)]
    settings: BTreeMap<String, Value>,
}

fn read_file(path: &Path) -> Result<Vec<ModelEntry>, String> {
    let text = fs::read_to_string(path).map_err(|error| error.to_string())?;
    let file: File = toml::from_str(&text).map_err(|error| error.to_string())?;
    let folder = path.parent().unwrap_or(path);
    file.models
        .into_iter()
        .map(|table| table.entry(folder))
        .collect()
}

impl Table {
    /// A path is looked for in `folder` first.
    fn entry(self, folder: &Path) -> Result<ModelEntry, String> {
        let located = |source: &str| match folder.join(source) {
            path if path.exists() => path.to_string_lossy().into_owned(),
            _ => source.to_owned(),
        };
        let loras = self.lora.iter().map(|(name, source)| Lora {
            name: name.clone(),
            source: located(source),
        });
        let flags = self.settings.iter().map(|(key, value)| as_flag(key, value));
        let entry = ModelEntry {
            source: located(&self.model),
            name: self
                .name
                .filter(|name| !name.is_empty())
                .unwrap_or(self.model),
            revision: self.revision,
            loras: loras.collect(),
            flags: flags.collect::<Result<_, _>>()?,
            problem: None,
        };
        entry.options(&PlanOptions::default())?;
        Ok(entry)
    }
}

fn as_flag(key: &str, value: &Value) -> Result<String, String> {
    let flag = key.replace('_', "-").replace("max-model-len", "context");
    if !OWN_FLAGS.contains(&flag.as_str()) {
        return Err(format!(
            "a model has no setting {key:?}; it has model, name, revision, lora, {}",
            OWN_FLAGS.join(", ")
        ));
    }
    match value {
        Value::String(text) => Ok(format!("--{flag}={text}")),
        Value::Integer(number) => Ok(format!("--{flag}={number}")),
        // Helm writes every number as a float.
        Value::Float(number) => Ok(format!("--{flag}={number}")),
        _ => Err(format!("{key} must be a number or a string")),
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroUsize;

    use plimsoll_model::format::Quantize;

    use super::*;

    fn entries_of(text: &str) -> Result<Vec<ModelEntry>, String> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("models.toml");
        fs::write(&path, text).unwrap();
        let options = ModelOptions {
            models: Some(path),
            ..ModelOptions::default()
        };
        options.entries()
    }

    #[test]
    fn a_models_own_settings_overrule_its_workers_in_any_spelling() {
        let of_worker = PlanOptions {
            quantize: Some(Quantize::Int8),
            context: NonZeroUsize::new(64),
            ..PlanOptions::default()
        };
        for setting in ["context = 512", "context = '512'", "max_model_len = 512.0"] {
            let text = format!(
                "\u{feff}[[models]]\r\nmodel = 'a/b'\r\n{setting}\r\n[[models]]\r\nmodel = 'a/b'\r\nname = 'c'"
            );
            let entries = entries_of(&text).unwrap();
            let own = entries[0].options(&of_worker).unwrap();
            assert_eq!(own.context, NonZeroUsize::new(512));
            assert_eq!(own.quantize, Some(Quantize::Int8));
            assert_eq!(entries[0].name, "a/b");
            assert_eq!(
                entries[1].options(&of_worker).unwrap().context,
                of_worker.context
            );
        }
    }

    #[test]
    fn a_bad_file_is_refused_with_its_cause() {
        for (text, cause) in [
            ("models = []", "name a model"),
            ("[[model]]\nmodel = 'a'", "expected `models`"),
            ("[[models]]\nname = 'a'", "missing field `model`"),
            (
                "[[models]]\nmodel = 'a'\ndevice = 'cpu'",
                "no setting \"device\"",
            ),
            (
                "[[models]]\nmodel = 'a'\nquantize = 'int3'",
                "\"a\" has an invalid value 'int3' for '--quantize",
            ),
            (
                "[[models]]\nmodel = 'a'\nlora.a = 'b'",
                "have the name \"a\"",
            ),
        ] {
            let problem = entries_of(text).unwrap_err();
            assert!(problem.contains(cause), "{problem}");
        }
    }
}
