//! Where each tensor lies in a checkpoint's safetensors files.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::FileExt,
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use safetensors::tensor::Metadata;
use serde::Deserialize;

use crate::{
    ModelError,
    config::{self, ModelConfig},
    device::Dtype,
    files::{read_json, refuse_lfs_pointer},
};

pub(crate) const WHOLE: &str = "model.safetensors";
pub(crate) const INDEX: &str = "model.safetensors.index.json";

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// The tensors of a checkpoint, by name.
#[derive(Debug)]
pub struct Headers {
    folder: PathBuf,
    tensors: BTreeMap<String, StoredTensor>,
}

/// One tensor's place in a file. The file is known to be long enough for it.
#[derive(Debug)]
pub struct StoredTensor {
    path: PathBuf,
    /// Kept open, so that weights can be loaded again after the file is deleted or replaced.
    file: Arc<File>,
    offset: u64,
    length: usize,
    dtype: safetensors::Dtype,
    shape: Vec<usize>,
}

impl Headers {
    /// Fails unless the checkpoint has every tensor that `config` needs. As in `transformers`,
    /// embeddings that `config` ties are untied if the checkpoint has a head that differs from them.
    pub fn read(folder: &Path, config: &mut ModelConfig) -> Result<Self, ModelError> {
        let mut tensors = BTreeMap::new();
        for name in weight_files(folder)? {
            tensors.extend(read_header(&folder.join(name))?);
        }
        if config.tied_embeddings
            && let (Some(embeddings), Some(head)) =
                (tensors.get(config::EMBEDDINGS), tensors.get(config::HEAD))
            && !embeddings.equals(head)?
        {
            tracing::warn!(
                "config.json ties the embeddings, but the checkpoint has a different head, which is used"
            );
            config.tied_embeddings = false;
        }
        // A tied checkpoint may have kept either name.
        if config.tied_embeddings
            && let Some(head) = tensors.remove(config::HEAD)
        {
            tensors.entry(config::EMBEDDINGS.to_owned()).or_insert(head);
        }
        let headers = Self { folder: folder.to_owned(), tensors };
        config.tensors().iter().try_for_each(|(name, shape)| headers.find(name, shape).map(drop))?;
        Ok(headers)
    }

    /// Whether the folder has all the files of a checkpoint, sound or not.
    pub fn are_in(folder: &Path) -> bool {
        weight_files(folder).is_ok_and(|names| names.iter().all(|name| folder.join(name).exists()))
    }

    /// The tensor called `name`, if it has this shape and a type that Plimsoll reads.
    pub fn find(&self, name: &str, shape: &[usize]) -> Result<(&StoredTensor, Dtype), ModelError> {
        let missing = || {
            ModelError::file(&self.folder, format_args!("config.json needs tensor {name}, which no file has"))
        };
        let tensor = self.tensors.get(name).ok_or_else(missing)?;
        let refuse =
            |problem: String| ModelError::file(&tensor.path, format_args!("tensor {name} {problem}"));
        if tensor.shape != shape {
            return Err(refuse(format!("has shape {:?}, but config.json implies {shape:?}", tensor.shape)));
        }
        let dtype = tensor.float_type();
        Ok((
            tensor,
            dtype.ok_or_else(|| refuse(format!("is {}; only F32, F16 and BF16 are read", tensor.dtype)))?,
        ))
    }

    /// The type of the largest tensor, which stands for the checkpoint.
    pub fn stored_dtype(&self) -> Dtype {
        let largest = self.tensors.values().max_by_key(|tensor| tensor.length);
        largest.and_then(StoredTensor::float_type).unwrap_or(Dtype::F32)
    }
}

impl StoredTensor {
    pub fn read(&self) -> Result<Vec<u8>, ModelError> {
        self.read_part(0, self.length)
    }

    fn read_part(&self, from: usize, most: usize) -> Result<Vec<u8>, ModelError> {
        let mut bytes = vec![0; most.min(self.length - from)];
        self.file
            .read_exact_at(&mut bytes, self.offset + from as u64)
            .map_err(|error| ModelError::file(&self.path, error))?;
        Ok(bytes)
    }

    fn equals(&self, other: &Self) -> Result<bool, ModelError> {
        const PART: usize = 1 << 20;
        let mut same = (self.dtype, &self.shape) == (other.dtype, &other.shape);
        for from in (0..self.length).step_by(PART) {
            same = same && self.read_part(from, PART)? == other.read_part(from, PART)?;
        }
        Ok(same)
    }

    fn float_type(&self) -> Option<Dtype> {
        match self.dtype {
            safetensors::Dtype::F32 => Some(Dtype::F32),
            safetensors::Dtype::F16 => Some(Dtype::F16),
            safetensors::Dtype::BF16 => Some(Dtype::Bf16),
            _ => None,
        }
    }
}

/// The files that hold the weights, chosen as `transformers` chooses them.
fn weight_files(folder: &Path) -> Result<BTreeSet<String>, ModelError> {
    if folder.join(WHOLE).exists() {
        return Ok([WHOLE.to_owned()].into());
    }
    shards(folder)?.ok_or_else(|| {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        ModelError::file(
            folder,
            no_weights(entries.map(|entry| entry.file_name().to_string_lossy().into_owned())),
        )
    })
}

/// The files that the index lists, if there is an index.
pub(crate) fn shards(folder: &Path) -> Result<Option<BTreeSet<String>>, ModelError> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let path = folder.join(INDEX);
    let Some(Index { weight_map }) = read_json(&path)? else { return Ok(None) };
    let shards: BTreeSet<String> = weight_map.into_values().collect();
    let inside = |name: &str| {
        Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
    };
    match shards.iter().find(|name| !inside(name)) {
        Some(name) => {
            Err(ModelError::file(&path, format_args!("shard {name:?} lies outside the model's folder")))
        }
        None => Ok(Some(shards)),
    }
}

/// Explains a model that has these files but no weights that Plimsoll reads.
pub(crate) fn no_weights(files: impl Iterator<Item = String>) -> String {
    let files: BTreeSet<String> = files.collect();
    let ending = |endings: &[&str]| files.iter().find(|name| endings.iter().any(|end| name.ends_with(end)));
    let advice = if let Some(name) = ending(&[".safetensors"]) {
        format!("rename {name} if it is the whole model, or else add the index")
    } else if let Some(name) = ending(&[".gguf"]) {
        format!("{name} is GGUF, which is not read; use the model's safetensors release")
    } else if let Some(name) = ending(&[".bin", ".pt", ".pth"]) {
        format!(
            "{name} is a pickle, which is never read; save the model again with transformers' save_pretrained"
        )
    } else {
        "download the weights too".to_owned()
    };
    format!("there is no {WHOLE} or {INDEX}; {advice}")
}

fn read_header(path: &Path) -> Result<Vec<(String, StoredTensor)>, ModelError> {
    let unreadable = |error: io::Error| ModelError::file(path, error);
    let damaged =
        |problem: String| ModelError::file(path, format_args!("{problem}; download the file again"));
    let file = Arc::new(File::open(path).map_err(unreadable)?);
    let size = file.metadata().map_err(unreadable)?.len();

    let mut start = Vec::new();
    (&*file).take(64).read_to_end(&mut start).map_err(unreadable)?;
    refuse_lfs_pointer(path, &start)?;
    let header_bytes = start.first_chunk().map(|bytes| u64::from_le_bytes(*bytes));
    let header_bytes = header_bytes
        .filter(|bytes| *bytes <= MAX_HEADER_BYTES && 8 + bytes <= size)
        .ok_or_else(|| damaged("truncated, or not a safetensors file".to_owned()))?;

    let mut header = vec![0; header_bytes as usize];
    file.read_exact_at(&mut header, 8).map_err(unreadable)?;
    // Deserializing also checks that offsets agree with shapes and types.
    let header: Metadata =
        serde_json::from_slice(&header).map_err(|error| damaged(format!("damaged header ({error})")))?;
    let data_start = 8 + header_bytes;
    let expected = data_start.saturating_add(header.data_len() as u64);
    if size < expected {
        return Err(damaged(format!("truncated: it has {size} of {expected} bytes")));
    }

    let tensors = header.tensors().into_iter().map(|(name, info)| {
        let (from, to) = info.data_offsets;
        let offset = data_start + from as u64;
        (
            name,
            StoredTensor {
                path: path.to_owned(),
                file: Arc::clone(&file),
                offset,
                length: to - from,
                dtype: info.dtype,
                shape: info.shape.clone(),
            },
        )
    });
    Ok(tensors.collect())
}
