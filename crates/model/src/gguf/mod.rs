//! GGUF, llama.cpp's format, in which one file holds a model's config, tokenizer and weights.
//!
//! The metadata are translated to the `config.json` and the `tokenizer.json` that they came from,
//! and the tensors get the names that `transformers` has for them. The rest of Plimsoll then treats
//! the model as any other.

mod config;
mod header;
mod tensors;
mod text;
mod tokenizer;
mod variants;

use std::{
    collections::BTreeMap,
    fmt::Display,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::de::DeserializeOwned;

use self::header::RawValue;
pub use self::{
    header::{Header, HeaderError},
    variants::{Choice, Choices, Variant, split_paths},
};
use crate::{
    ModelError,
    config::ModelSpec,
    files::refuse_lfs_pointer,
    headers::{Headers, OpenFile, RowOrder, StoredTensor},
};

/// A file whose name ends in this has only the start of a GGUF file, which is enough to plan with.
pub const HEADER_ONLY: &str = ".header";
/// A header is tried with this many bytes, and then with twice as many each time.
pub const FIRST_READ_BYTES: usize = 1 << 20;

/// Any file is taken for GGUF, since a model in any other format is a folder. Ollama keeps its
/// files under names without an extension.
pub fn is_gguf(model: &Path) -> bool {
    model.is_file()
}

pub(crate) fn is_header_only(model: &Path) -> bool {
    is_gguf(model) && model.to_string_lossy().ends_with(HEADER_ONLY)
}

/// A file, or a split set of them.
pub struct Gguf {
    /// The first file, which has the metadata.
    path: PathBuf,
    metadata: BTreeMap<String, RawValue>,
    /// The tensors, by GGUF's names.
    tensors: BTreeMap<String, StoredTensor>,
}

impl Gguf {
    /// `path` may be any file of a split set.
    pub fn open(path: &Path) -> Result<Self, ModelError> {
        let paths = split_paths(path);
        let mut gguf = Self {
            path: paths.first().map_or(path, PathBuf::as_path).to_owned(),
            metadata: BTreeMap::new(),
            tensors: BTreeMap::new(),
        };
        for path in &paths {
            gguf.add_file(path)?;
        }

        let num_files = gguf.get("split.count")?.unwrap_or(1_usize).max(1);
        if num_files != paths.len() {
            return Err(gguf.refuse(format!(
                "this is a set of {num_files} files, whose names must end in \
                 -00001-of-{num_files:05}.gguf and so on"
            )));
        }
        Ok(gguf)
    }

    /// The tensor that the file has under this name.
    pub fn tensor(&self, name: &str) -> Option<&StoredTensor> {
        self.tensors.get(name)
    }

    /// The model, with the encoding of every matrix, and its tensors.
    pub(crate) fn model(&self) -> Result<(ModelSpec, Headers), ModelError> {
        let (mut spec, config) = config::read(self)?;
        let tensors = tensors::bind(self, &mut spec)?;
        Ok((spec, Headers::new(&self.path, config, tensors)))
    }

    fn add_file(&mut self, path: &Path) -> Result<(), ModelError> {
        let file = File::open(path).map_err(|error| ModelError::file(path, error))?;
        let header = read_header(path, &file)?;
        let status = file.metadata();
        let size = status.map_err(|error| ModelError::file(path, error))?.len();
        let expected = header.file_size();
        if size < expected && !is_header_only(path) {
            let problem =
                format!("truncated: it has {size} of {expected} bytes; download the file again");
            return Err(ModelError::file(path, problem));
        }

        if path == self.path {
            self.metadata = header.metadata;
        }
        let path = path.to_owned();
        let file = Arc::new(OpenFile { path, file });
        for info in header.tensors {
            let tensor = StoredTensor {
                name: info.name.clone(),
                file: Arc::clone(&file),
                offset: header.data_start.saturating_add(info.offset),
                length: info.length,
                dtype: info.dtype,
                shape: info.shape,
                order: RowOrder::Plain,
            };
            if let Some(earlier) = self.tensors.insert(info.name, tensor) {
                return Err(earlier.refuse("is there twice"));
            }
        }
        Ok(())
    }

    fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, ModelError> {
        let Some(raw) = self.metadata.get(key) else {
            return Ok(None);
        };
        let refuse = |error: &dyn Display| self.refuse(format_args!("`{key}`: {error}"));
        let value = raw.to_json().map_err(|error| refuse(&error))?;
        serde_json::from_value(value).map_err(|error| refuse(&error))
    }

    fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T, ModelError> {
        let missing = || self.refuse(format_args!("its metadata lack `{key}`"));
        self.get(key)?.ok_or_else(missing)
    }

    fn refuse(&self, problem: impl Display) -> ModelError {
        ModelError::file(&self.path, problem)
    }
}

fn read_header(path: &Path, file: &File) -> Result<Header, ModelError> {
    let mut bytes = Vec::new();
    loop {
        let wanted = bytes.len().max(FIRST_READ_BYTES);
        let read = file.take(wanted as u64).read_to_end(&mut bytes);
        let has_more = read.map_err(|error| ModelError::file(path, error))? == wanted;
        refuse_lfs_pointer(path, &bytes)?;
        match Header::parse(&bytes) {
            Err(HeaderError::Truncated) if has_more => {}
            parsed => return parsed.map_err(|error| ModelError::file(path, error)),
        }
    }
}
