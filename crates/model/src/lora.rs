//! LoRA adapters, as PEFT saves them. An adapter adds `scale × B · A · x` to a module's output.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use regex::Regex;
use serde_json::{Map, Value};

use crate::{
    Dtype, ModelError,
    config::{Layer, Module},
    files::JsonFile,
    headers::{StoredTensor, read_header},
    tensor_names::canonical,
};

pub const CONFIG: &str = "adapter_config.json";
pub const WEIGHTS: &str = "adapter_model.safetensors";
/// What to say to someone who has given an adapter as a model.
pub const NOT_A_MODEL: &str =
    "this is a LoRA adapter; give its base as --model, and the adapter as --lora NAME=DIR_OR_ID";

/// PEFT puts this before the name that a module has in its model.
const PREFIX: &str = "base_model.model.";
/// Each of these makes an adapter something other than a sum of two matrices' product.
const REFUSED_SETTINGS: [&str; 12] = [
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "modules_to_save",
    "trainable_token_indices",
    "target_parameters",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "monteclora_config",
];
/// These ways to start training also change the base model's weights.
const REFUSED_INITS: [&str; 6] = ["pissa", "olora", "corda", "astra", "loftq", "lora_ga"];

#[derive(Debug)]
pub struct Adapter {
    /// The name by which clients ask for it.
    pub name: String,
    folder: PathBuf,
    /// The updates, by the canonical names of their modules.
    updates: BTreeMap<String, Update>,
}

/// What an adapter does to one module.
#[derive(Debug)]
pub struct Update {
    /// `[rank, inputs]`
    pub a: Matrix,
    /// `[outputs, rank]`
    pub b: Matrix,
    pub rank: usize,
    pub scale: f32,
}

#[derive(Debug)]
pub struct Matrix {
    pub tensor: StoredTensor,
    pub dtype: Dtype,
}

impl Adapter {
    pub fn read(name: &str, folder: &Path) -> Result<Self, ModelError> {
        let path = folder.join(CONFIG);
        let missing = || ModelError::file(&path, "no such file; a PEFT adapter has it at its top");
        let settings = Settings::read(&JsonFile::read(&path)?.ok_or_else(missing)?)?;
        if !folder.join(WEIGHTS).exists() && folder.join("adapter_model.bin").exists() {
            let problem = "adapter_model.bin is a pickle, which is never read; save the adapter \
                           again with PEFT's save_pretrained";
            return Err(ModelError::file(folder, problem));
        }

        let stored = read_header(&folder.join(WEIGHTS))?.into_iter();
        let mut tensors: BTreeMap<_, _> = stored
            .map(|(_, tensor)| (tensor.name.clone(), tensor))
            .collect();
        let mut updates = BTreeMap::new();
        while let Some((name, a)) = tensors.pop_first() {
            let Some(module) = name.strip_suffix(".lora_A.weight") else {
                return Err(a.refuse("is not one of the two matrices of a linear module, and only those are supported"));
            };
            let b = tensors.remove(&format!("{module}.lora_B.weight"));
            let b = b.ok_or_else(|| a.refuse("has no lora_B beside it"))?;
            let module = module.strip_prefix(PREFIX).unwrap_or(module);
            updates.insert(canonical(module), settings.update(module, a, b)?);
        }
        if updates.is_empty() {
            return Err(ModelError::file(
                &folder.join(WEIGHTS),
                "there are no tensors",
            ));
        }
        Ok(Self {
            name: name.to_owned(),
            folder: folder.to_owned(),
            updates,
        })
    }

    pub fn update_of(&self, module: &Module) -> Option<&Update> {
        self.updates.get(&canonical(&module.name))
    }

    /// The file that holds the adapter's matrices.
    pub fn weight_file(&self) -> PathBuf {
        self.folder.join(WEIGHTS)
    }

    /// Tells adapters apart by all their numbers.
    pub fn fingerprint(&self) -> Result<u64, ModelError> {
        let mut hasher = blake3::Hasher::new();
        for (name, update) in &self.updates {
            hasher.update(name.as_bytes());
            hasher.update(&update.scale.to_le_bytes());
            hasher.update(&update.a.tensor.read()?);
            hasher.update(&update.b.tensor.read()?);
        }
        let mut bytes = [0; 8];
        hasher.finalize_xof().fill(&mut bytes);
        Ok(u64::from_le_bytes(bytes))
    }

    /// Notes the adapter's ranks in the modules that it changes. Fails unless it has a place for each
    /// of its updates.
    pub(crate) fn attach(&self, layers: &mut [Layer]) -> Result<(), ModelError> {
        let mut unused: BTreeMap<_, _> = self.updates.iter().collect();
        for linear in layers.iter_mut().flat_map(Layer::adaptable_linears) {
            for module in &mut linear.modules {
                let Some(update) = self.update_of(module) else {
                    continue;
                };
                update.a.check_shape([update.rank, linear.inputs])?;
                update.b.check_shape([module.stored_rows(), update.rank])?;
                module.lora_ranks.push(update.rank);
                unused.remove(&canonical(&module.name));
            }
        }
        match unused.into_values().next() {
            Some(update) => Err(update.a.tensor.refuse(
                "is not for a projection of one of this model's mixers or dense MLPs; either the \
                 adapter has another base, or it changes embeddings, a head, a router, routed \
                 experts or a vision tower, which is not supported",
            )),
            None => Ok(()),
        }
    }
}

impl Matrix {
    fn new(tensor: StoredTensor) -> Result<Self, ModelError> {
        Ok(Self {
            dtype: tensor.require_floats()?,
            tensor,
        })
    }

    fn check_shape(&self, expected: [usize; 2]) -> Result<(), ModelError> {
        let shape = self.tensor.shape();
        if shape == expected {
            return Ok(());
        }
        Err(self.tensor.refuse(format!(
            "has shape {shape:?}, but {CONFIG} and the base model imply {expected:?}"
        )))
    }
}

/// What `adapter_config.json` says of each module's rank and scale.
struct Settings {
    rank: PerModule,
    alpha: PerModule,
    use_rslora: bool,
}

/// A number, and its exceptions. The first pattern that matches the end of a module's name counts.
struct PerModule {
    usual: f64,
    patterns: Vec<(Regex, f64)>,
}

impl Settings {
    fn read(file: &JsonFile) -> Result<Self, ModelError> {
        let unsupported = |what: String| Err(file.refuse(format!("{what} is not supported")));
        let kind: String = file.require("peft_type")?;
        if kind != "LORA" {
            return unsupported(format!("`peft_type` {kind:?}"));
        }
        for key in REFUSED_SETTINGS {
            if file.get::<Value>(key)?.is_some_and(|value| is_set(&value)) {
                return unsupported(format!("`{key}`"));
            }
        }
        if let Some(bias) = file.get::<String>("bias")?.filter(|bias| bias != "none") {
            return unsupported(format!("`bias` {bias:?}"));
        }
        if let Some(Value::String(init)) = file.get("init_lora_weights")?
            && REFUSED_INITS
                .iter()
                .any(|start| init.to_lowercase().starts_with(start))
        {
            return unsupported(format!(
                "`init_lora_weights` {init:?}, which changes the base model,"
            ));
        }
        Ok(Self {
            rank: PerModule::read(file, "r", "rank_pattern")?,
            alpha: PerModule::read(file, "lora_alpha", "alpha_pattern")?,
            use_rslora: file.get("use_rslora")?.unwrap_or(false),
        })
    }

    fn update(&self, module: &str, a: StoredTensor, b: StoredTensor) -> Result<Update, ModelError> {
        let rank = self.rank.of(module).max(1.0);
        let divisor = if self.use_rslora { rank.sqrt() } else { rank };
        Ok(Update {
            a: Matrix::new(a)?,
            b: Matrix::new(b)?,
            rank: rank as usize,
            scale: (self.alpha.of(module) / divisor) as f32,
        })
    }
}

impl PerModule {
    fn read(file: &JsonFile, key: &str, patterns_key: &str) -> Result<Self, ModelError> {
        const PEFT_DEFAULT: f64 = 8.0;
        let mut patterns = Vec::new();
        for (pattern, value) in file
            .get::<Map<String, Value>>(patterns_key)?
            .unwrap_or_default()
        {
            let refuse =
                |problem| file.refuse(format!("in `{patterns_key}`, {pattern:?} {problem}"));
            let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$"));
            patterns.push((
                regex.map_err(|_| refuse("is not a regular expression without look-around"))?,
                value.as_f64().ok_or_else(|| refuse("has no number"))?,
            ));
        }
        Ok(Self {
            usual: file.get(key)?.unwrap_or(PEFT_DEFAULT),
            patterns,
        })
    }

    fn of(&self, module: &str) -> f64 {
        let exception = self
            .patterns
            .iter()
            .find(|(pattern, _)| pattern.is_match(module));
        exception.map_or(self.usual, |(_, value)| *value)
    }
}

/// Whether Python takes the value for true.
fn is_set(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        _ => true,
    }
}
