//! Where each tensor lies in a checkpoint's files.

mod packed;
mod safetensors_file;
mod stacked_experts;
mod stored;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

pub(crate) use self::stored::{OpenFile, RowOrder, StoredType};
pub use self::{
    packed::{FormatSettings, Mxfp4Tensors, PackedTensors, ScaledTensors},
    safetensors_file::read_header,
    stored::StoredTensor,
};
use crate::{
    Dtype, ModelError,
    config::{Linear, ModelSpec},
    files::read_text,
    gguf::{self, Gguf},
    tensor_names::{canonical, is_under},
    weight_files::weight_files,
};

/// The tensors of a checkpoint, by their canonical names.
#[derive(Debug)]
pub struct Headers {
    /// The model's folder, or its GGUF file.
    path: PathBuf,
    /// The text of `config.json`, or of the one that a GGUF file's metadata stand for.
    config: String,
    tensors: BTreeMap<String, StoredTensor>,
}

impl Headers {
    /// Reads every header. [`ResolvedModel::new`](crate::ResolvedModel::new) checks the tensors.
    pub fn read(model: &Path, spec: &ModelSpec) -> Result<Self, ModelError> {
        if gguf::is_gguf(model) {
            return Ok(Gguf::open(model)?.model()?.1);
        }
        Self::read_folder(model, spec)
    }

    pub(crate) fn new(
        path: &Path,
        config: String,
        tensors: BTreeMap<String, StoredTensor>,
    ) -> Self {
        Self {
            path: path.to_owned(),
            config,
            tensors,
        }
    }

    fn read_folder(folder: &Path, spec: &ModelSpec) -> Result<Self, ModelError> {
        let is_skipped = |tensor: &StoredTensor| {
            let mut prefixes = spec.skipped_tensors.iter();
            prefixes.any(|prefix| is_under(&tensor.name, prefix))
        };
        let mut tensors = BTreeMap::new();
        for path in weight_files(folder)? {
            let stored = read_header(&path)?;
            tensors.extend(stored.into_iter().filter(|(_, tensor)| !is_skipped(tensor)));
        }
        stacked_experts::unstack(&mut tensors, spec);

        // A checkpoint with tied embeddings may have kept the table under either name.
        let embed_tokens = table_name(&spec.embed_tokens);
        if spec.tied_embeddings
            && !tensors.contains_key(&embed_tokens)
            && let Some(table) = tensors.remove(&table_name(&spec.lm_head))
        {
            tensors.insert(embed_tokens, table);
        }
        let config = read_text(&folder.join("config.json"))?.unwrap_or_default();
        Ok(Self::new(folder, config, tensors))
    }

    /// Fails unless the checkpoint has every tensor that the model needs, in the right shape.
    pub(crate) fn check(&self, model: &ModelSpec) -> Result<(), ModelError> {
        for (name, shape) in model.tensors() {
            self.find(&name, &shape)?;
        }
        let settings = FormatSettings::of(model);
        for linear in model.linears() {
            for module in &linear.modules {
                self.check_packed(settings, module, linear.inputs)?;
            }
        }
        Ok(())
    }

    /// Whether the checkpoint has both the embeddings and a head, and they differ.
    pub(crate) fn has_distinct_head(&self, spec: &ModelSpec) -> Result<bool, ModelError> {
        let embed_tokens = self.get(&table_name(&spec.embed_tokens));
        let lm_head = self.get(&table_name(&spec.lm_head));
        match embed_tokens.zip(lm_head) {
            Some((embed_tokens, lm_head)) => Ok(!embed_tokens.equals(lm_head)?),
            None => Ok(false),
        }
    }

    /// The weights and biases that the model does not use. Unlike stored masks and frequencies,
    /// they are a sign of the wrong config.
    pub fn unused_weights(&self, config: &ModelSpec) -> Vec<&str> {
        let modules = config
            .linears()
            .chain([&config.lm_head])
            .flat_map(|linear| &linear.modules);
        // AutoGPTQ stores a bias of zeros where the model has none.
        let besides = modules.flat_map(|module| {
            let parts: &[_] = if module.encoding.is_packed() {
                &["weight", "qweight", "bias"]
            } else {
                &["weight"]
            };
            parts.iter().map(|part| format!("{}.{part}", module.name))
        });
        let used: BTreeSet<_> = config
            .tensors()
            .into_iter()
            .map(|(name, _)| name)
            .chain(besides)
            .map(|name| canonical(&name))
            .collect();
        let is_weight = |name: &str| {
            name.ends_with("weight") || (name.ends_with(".bias") && !name.ends_with(".attn.bias"))
        };
        let spare = || config.vision.iter().flat_map(|vision| &vision.tower.spare);
        let is_spare = |name: &str| spare().any(|start| name.starts_with(&canonical(start)));
        self.tensors
            .iter()
            .filter(|(name, _)| is_weight(name) && !used.contains(*name) && !is_spare(name))
            .map(|(_, tensor)| tensor.name.as_str())
            .collect()
    }

    fn get(&self, name: &str) -> Option<&StoredTensor> {
        self.tensors.get(&canonical(name))
    }

    /// Whether all the files of a checkpoint are there, sound or not.
    pub fn are_in(model: &Path) -> bool {
        !gguf::is_header_only(model)
            && weight_files(model).is_ok_and(|paths| paths.iter().all(|path| path.exists()))
    }

    /// The tensor called `name`, if it has this shape and is floats of a type that Plimsoll reads.
    pub fn find(&self, name: &str, shape: &[usize]) -> Result<(&StoredTensor, Dtype), ModelError> {
        let tensor = self.shaped(name, shape)?;
        Ok((tensor, tensor.require_floats()?))
    }

    /// The model's folder, or its GGUF file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    fn required(&self, name: &str) -> Result<&StoredTensor, ModelError> {
        let missing = || {
            let has = |module: &str, part| self.get(&format!("{module}{part}")).is_some();
            let is_packed = name
                .strip_suffix("weight")
                .is_some_and(|module| has(module, "qweight") || has(module, "weight_packed"));
            let hint = if is_packed {
                "; it is quantised, but no `quantization_config` or quantize_config.json says how"
            } else {
                ""
            };
            ModelError::file(
                &self.path,
                format_args!("config.json needs tensor {name}, which no file has{hint}"),
            )
        };
        self.get(name).ok_or_else(missing)
    }

    fn shaped(&self, name: &str, shape: &[usize]) -> Result<&StoredTensor, ModelError> {
        let tensor = self.required(name)?;
        if tensor.shape != shape {
            return Err(tensor.refuse(format!(
                "has shape {:?}, but config.json implies {shape:?}",
                tensor.shape
            )));
        }
        Ok(tensor)
    }

    /// Tells checkpoints apart by `config.json`, by the format in memory, and by the start, middle
    /// and end of each tensor. Training changes all of a tensor, so that is enough, and it takes no
    /// second reading of the weights.
    pub fn fingerprint(&self, config: &ModelSpec) -> Result<u64, ModelError> {
        const SAMPLE: usize = 1024;
        let mut hasher = blake3::Hasher::new();
        hasher.update(
            self.config
                .split_whitespace()
                .collect::<String>()
                .as_bytes(),
        );
        hasher.update(config.quantization().unwrap_or_default().as_bytes());
        for (name, tensor) in &self.tensors {
            hasher.update(name.as_bytes());
            for from in [0, tensor.length / 2, tensor.length.saturating_sub(SAMPLE)] {
                hasher.update(&tensor.read_part(from, SAMPLE)?);
            }
        }
        let mut bytes = [0; 8];
        hasher.finalize_xof().fill(&mut bytes);
        Ok(u64::from_le_bytes(bytes))
    }

    /// The type of the largest tensor of floats, which stands for the checkpoint. A quantised GGUF
    /// file has its few floats in f32 whatever the model's type was, so it counts as f16.
    pub fn stored_dtype(&self) -> Dtype {
        let is_ggml = |tensor: &StoredTensor| matches!(tensor.dtype, StoredType::Blocks(_));
        let floats = self
            .tensors
            .values()
            .filter_map(|tensor| Some((tensor.length, tensor.float_type()?)));
        let largest = floats.max_by_key(|(length, _)| *length);
        match largest.map_or(Dtype::F32, |(_, dtype)| dtype) {
            Dtype::F32 if self.tensors.values().any(is_ggml) => Dtype::F16,
            dtype => dtype,
        }
    }
}

fn table_name(table: &Linear) -> String {
    let (name, _) = table.weight(&table.modules[0]);
    canonical(&name)
}
