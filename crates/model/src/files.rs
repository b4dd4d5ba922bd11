//! Reading a model's small files, with errors that name the file.

use std::{
    ffi::OsStr,
    fmt::Display,
    fs, io,
    path::{Path, PathBuf},
};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{gguf::Choices, python_json};

/// Why a model cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum ModelError {
    #[error("{}: {problem}", path.display())]
    File { path: PathBuf, problem: String },
    #[error("cannot get model {model:?}: {problem}")]
    Source { model: String, problem: String },
    /// A repository or a folder has several GGUF files, and the user has not said which to take.
    #[error("{0}")]
    NoChoice(Box<Choices>),
}

impl ModelError {
    pub fn file(path: &Path, problem: impl Display) -> Self {
        Self::File {
            path: path.to_owned(),
            problem: problem.to_string(),
        }
    }
}

/// Names a Git LFS pointer, which a clone without `git lfs` leaves in place of each large file.
pub(crate) fn refuse_lfs_pointer(path: &Path, start: &[u8]) -> Result<(), ModelError> {
    if start.starts_with(b"version https://git-lfs") {
        return Err(ModelError::file(
            path,
            "this is a Git LFS pointer; run `git lfs pull` to get the file",
        ));
    }
    Ok(())
}

/// Reads UTF-8 text without its byte-order mark. A file that does not exist is `None`.
pub(crate) fn read_text(path: &Path) -> Result<Option<String>, ModelError> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        read => read.map_err(|error| ModelError::file(path, error))?,
    };
    refuse_lfs_pointer(path, &bytes)?;
    let text = str::from_utf8(&bytes)
        .map_err(|_| ModelError::file(path, "not UTF-8 text; save it as UTF-8"))?;
    Ok(Some(text.trim_start_matches('\u{feff}').to_owned()))
}

/// A JSON object, in which `null` means the same as a missing key.
#[derive(Clone)]
pub(crate) struct JsonFile {
    path: PathBuf,
    /// The key of this object, if it is not the whole file.
    section: Option<&'static str>,
    value: Value,
}

impl JsonFile {
    pub fn read(path: &Path) -> Result<Option<Self>, ModelError> {
        let Some(text) = read_text(path)? else {
            return Ok(None);
        };
        let value = python_json::parse(&text)
            .map_err(|error| ModelError::file(path, format_args!("not valid JSON: {error}")))?;
        Ok(Some(Self::new(path, value)))
    }

    /// Errors about `value` will name `path`.
    pub fn new(path: &Path, value: Value) -> Self {
        Self {
            path: path.to_owned(),
            section: None,
            value,
        }
    }

    /// A file that does not exist is read as an empty object.
    pub fn read_or_empty(path: &Path) -> Result<Self, ModelError> {
        let empty = || Self::new(path, Value::Object(Map::new()));
        Ok(Self::read(path)?.unwrap_or_else(empty))
    }

    /// The object under `key`, which is empty if there is none.
    pub fn section(&self, key: &'static str) -> Self {
        let value = self
            .value
            .get(key)
            .filter(|value| !value.is_null())
            .cloned();
        Self {
            path: self.path.clone(),
            section: Some(key),
            value: value.unwrap_or(Value::Object(Map::new())),
        }
    }

    pub fn has(&self, key: &str) -> bool {
        self.value.get(key).is_some_and(|value| !value.is_null())
    }

    pub fn is_empty(&self) -> bool {
        self.value.as_object().is_some_and(Map::is_empty)
    }

    /// The name of the file, without its folder.
    pub fn name(&self) -> &str {
        let name = self.path.file_name().and_then(OsStr::to_str);
        name.unwrap_or_default()
    }

    /// Fills in the keys that are missing from those of the object under `key`.
    pub fn with_keys_of(&self, key: &str) -> Self {
        self.with_defaults(&self.value[key])
    }

    /// Fills in the keys of `defaults` that are missing or null.
    pub fn with_defaults(&self, defaults: &Value) -> Self {
        self.filled_in(defaults, |key| !self.has(key))
    }

    /// Fills in the keys of `defaults` that are absent. A key that is null stays so.
    pub fn with_absent(&self, defaults: &Value) -> Self {
        self.filled_in(defaults, |key| self.value.get(key).is_none())
    }

    fn filled_in(&self, defaults: &Value, is_wanted: impl Fn(&str) -> bool) -> Self {
        let mut file = self.clone();
        if let Some((fields, defaults)) = file.value.as_object_mut().zip(defaults.as_object()) {
            for (key, default) in defaults.iter().filter(|(key, _)| is_wanted(key)) {
                fields.insert(key.clone(), default.clone());
            }
        }
        file
    }

    /// Leaves out keys that mean nothing to a family, or that its reader takes care of itself.
    pub fn ignoring(&self, keys: &[&str]) -> Self {
        let mut file = self.clone();
        if let Some(fields) = file.value.as_object_mut() {
            fields.retain(|key, _| !keys.contains(&key.as_str()));
        }
        file
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, ModelError> {
        let mut value = self.value[key].clone();
        normalise(&mut value);
        serde_json::from_value(value).map_err(|error| self.refuse(format_args!("{key}: {error}")))
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T, ModelError> {
        let missing = || self.refuse(format_args!("missing field `{key}`"));
        self.get(key)?.ok_or_else(missing)
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, ModelError> {
        let mut value = self.value.clone();
        normalise(&mut value);
        serde_path_to_error::deserialize(value).map_err(|error| self.refuse(error))
    }

    /// For the few keys whose null does not mean their default.
    pub fn is_null(&self, key: &str) -> bool {
        self.value.get(key).is_some_and(Value::is_null)
    }

    pub fn refuse(&self, problem: impl Display) -> ModelError {
        match self.section {
            Some(key) => ModelError::file(&self.path, format_args!("in `{key}`, {problem}")),
            None => ModelError::file(&self.path, problem),
        }
    }
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, ModelError> {
    JsonFile::read(path)?.map(|file| file.parse()).transpose()
}

/// Drops null keys, and makes `4096.0` the integer that Python takes it for.
fn normalise(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(normalise);
        }
        Value::Array(items) => items.iter_mut().for_each(normalise),
        Value::Number(number) => {
            if let Some(whole) = number
                .as_f64()
                .filter(|x| x.fract() == 0.0 && x.abs() < 1e15)
            {
                *number = (whole as i64).into();
            }
        }
        _ => {}
    }
}
