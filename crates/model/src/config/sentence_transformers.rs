//! The files with which sentence-transformers says how a model embeds or reranks.

use std::path::Path;

use plimsoll_units::Tokens;
use serde::Deserialize;
use serde_json::Value;

use super::{ModelSpec, Pooler, PoolerHead, PoolingMode};
use crate::{
    ModelError,
    files::{JsonFile, read_json},
    weight_files::is_inside,
};

const MODULES: &str = "modules.json";
/// The settings of the whole model.
pub(crate) const MODEL_SETTINGS: &str = "config_sentence_transformers.json";
/// The settings of the model's transformer.
pub(crate) const TRANSFORMER_SETTINGS: &str = "sentence_bert_config.json";
const TOKENIZER_SETTINGS: &str = "tokenizer_config.json";

/// Each mode's name, and the flag that stands for it in older files.
const MODE_FLAGS: [(&str, &str); 6] = [
    ("cls", "pooling_mode_cls_token"),
    ("max", "pooling_mode_max_tokens"),
    ("mean", "pooling_mode_mean_tokens"),
    ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    ("weightedmean", "pooling_mode_weightedmean_tokens"),
    ("lasttoken", "pooling_mode_lasttoken"),
];

/// Those of a repository's files that are read here.
pub fn files_among(files: &[String]) -> Vec<&str> {
    if !files.iter().any(|file| file == MODULES) {
        return Vec::new();
    }
    let at_the_top = [
        MODULES,
        MODEL_SETTINGS,
        TRANSFORMER_SETTINGS,
        TOKENIZER_SETTINGS,
    ];
    let is_read = |file: &&str| {
        at_the_top.contains(file) || (file.ends_with("Pooling/config.json") && is_inside(file))
    };
    files.iter().map(String::as_str).filter(is_read).collect()
}

/// An entry of `modules.json`.
#[derive(Deserialize)]
struct Module {
    #[serde(rename = "type")]
    import_path: String,
    #[serde(default, rename = "path")]
    folder: String,
}

impl Module {
    fn class(&self) -> &str {
        self.import_path.rsplit('.').next().unwrap_or_default()
    }
}

/// What a model's output goes through. A folder without `modules.json` has no modules.
pub(super) struct Pipeline<'a> {
    folder: &'a Path,
    modules: Vec<Module>,
}

impl<'a> Pipeline<'a> {
    pub fn read(folder: &'a Path) -> Result<Self, ModelError> {
        let modules = read_json(&folder.join(MODULES))?;
        Ok(Self {
            folder,
            modules: modules.unwrap_or_default(),
        })
    }

    /// Whether the pipeline makes embeddings, whatever head the checkpoint has.
    pub fn embeds(&self) -> bool {
        self.module("Pooling").is_some()
    }

    /// Gives the model the pipeline's pooler and its limit on length. `config` is `config.json`.
    pub fn apply(&self, config: &JsonFile, spec: &mut ModelSpec) -> Result<(), ModelError> {
        if let Some(pooling) = self.module("Pooling") {
            spec.replace_head_with(self.embedding_pooler(pooling, spec)?);
        }
        let Some(pooler) = &mut spec.pooler else {
            return Ok(());
        };
        self.refuse_other_modules()?;
        if let PoolerHead::Score(classifier) = &mut pooler.head {
            classifier.has_sigmoid = self.has_sigmoid(config)?;
        }
        if let Some(limit) = self.max_length()? {
            spec.max_positions = spec.max_positions.min(limit);
        }
        Ok(())
    }

    fn module(&self, class: &str) -> Option<&Module> {
        self.modules.iter().find(|module| module.class() == class)
    }

    fn file(&self, name: &str) -> Result<JsonFile, ModelError> {
        JsonFile::read_or_empty(&self.folder.join(name))
    }

    fn refuse(&self, problem: String) -> ModelError {
        ModelError::file(&self.folder.join(MODULES), problem)
    }

    fn refuse_other_modules(&self) -> Result<(), ModelError> {
        let mut classes = self.modules.iter().map(Module::class);
        match classes.find(|class| !["Transformer", "Pooling", "Normalize"].contains(class)) {
            Some(other) => Err(self.refuse(format!(
                "the module {other:?} is not supported; only Transformer, Pooling and Normalize are"
            ))),
            None => Ok(()),
        }
    }

    fn embedding_pooler(&self, pooling: &Module, spec: &ModelSpec) -> Result<Pooler, ModelError> {
        if !is_inside(&pooling.folder) {
            let folder = &pooling.folder;
            return Err(self.refuse(format!("{folder:?} lies outside the model's folder")));
        }
        let path = self.folder.join(&pooling.folder).join("config.json");
        let missing = || ModelError::file(&path, "no such file, but modules.json needs it");
        let file = JsonFile::read(&path)?.ok_or_else(missing)?;
        let mode = pooling_mode(&file)?;
        if mode != PoolingMode::LastToken && !spec.is_encoder() {
            return Err(file.refuse("a decoder is supported only with the pooling \"lasttoken\""));
        }
        if file.get("include_prompt")? == Some(false) {
            return Err(file.refuse("`include_prompt` is false, which is not supported"));
        }

        let truncate_dim = self.file(MODEL_SETTINGS)?.optional_size("truncate_dim")?;
        let head = PoolerHead::Embedding {
            dimensions: truncate_dim.unwrap_or(usize::MAX).min(spec.hidden_size),
            normalizes: self.module("Normalize").is_some(),
        };
        Ok(Pooler { mode, head })
    }

    /// The setting has had three places. Without it, a score goes through a sigmoid.
    fn has_sigmoid(&self, config: &JsonFile) -> Result<bool, ModelError> {
        let model_settings = self.file(MODEL_SETTINGS)?;
        let section = config.section("sentence_transformers");
        for (file, key) in [
            (&model_settings, "activation_fn"),
            (&section, "activation_fn"),
            (config, "sbert_ce_default_activation_function"),
        ] {
            match file.get::<String>(key)? {
                Some(class) if class.ends_with(".Sigmoid") => return Ok(true),
                Some(class) if class.ends_with(".Identity") => return Ok(false),
                Some(class) => {
                    return Err(file.refuse(format!(
                        "`{key}` {class:?} is not supported; only Sigmoid and Identity are"
                    )));
                }
                None => {}
            }
        }
        Ok(true)
    }

    /// The longest input that the model was trained for, if a file says.
    fn max_length(&self) -> Result<Option<Tokens>, ModelError> {
        let transformer = self.file(TRANSFORMER_SETTINGS)?;
        if let Some(length) = transformer.optional_size("max_seq_length")? {
            return Ok(Some(Tokens(length)));
        }
        // A tokenizer with no limit has 1e30.
        let length: Option<f64> = self.file(TOKENIZER_SETTINGS)?.get("model_max_length")?;
        let length = length.filter(|length| *length >= 1.0);
        Ok(length.map(|length| Tokens(length as usize)))
    }
}

fn pooling_mode(file: &JsonFile) -> Result<PoolingMode, ModelError> {
    let mut names = Vec::new();
    match file.get("pooling_mode")? {
        Some(Value::String(name)) => names.push(name),
        Some(_) => names = file.require("pooling_mode")?,
        None => {
            for (name, flag) in MODE_FLAGS {
                if file.flag(flag)? {
                    names.push(name.to_owned());
                }
            }
        }
    }
    match names.join(" and ").as_str() {
        "cls" => Ok(PoolingMode::Cls),
        "mean" | "" => Ok(PoolingMode::Mean),
        "max" => Ok(PoolingMode::Max),
        "lasttoken" => Ok(PoolingMode::LastToken),
        other => Err(file.refuse(format!(
            "the pooling {other:?} is not supported; only one of cls, mean, max and lasttoken is"
        ))),
    }
}
