//! Copies of the test models, for a test to change.

use std::{fmt::Debug, fs, path::Path};

use plimsoll_model::{ModelError, ResolvedModel, config::ModelSpec, headers::Headers};
use serde_json::{Value, json};
use tempfile::TempDir;

pub struct Folder(TempDir);

impl Folder {
    pub fn copy_of(model: &str) -> Self {
        let copy = TempDir::new().unwrap();
        let source = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("../../tests/models")
            .join(model);
        copy_folder(&source, copy.path());
        Self(copy)
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path().join(name)).unwrap()
    }

    pub fn with(self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        fs::write(self.path().join(name), contents).unwrap();
        self
    }

    pub fn without(self, name: &str) -> Self {
        fs::remove_file(self.path().join(name)).unwrap();
        self
    }

    pub fn with_keys(self, name: &str, keys: &Value) -> Self {
        let mut file: Value = serde_json::from_slice(&self.read(name)).unwrap();
        for (key, value) in keys.as_object().unwrap() {
            file[key] = value.clone();
        }
        self.with(name, file.to_string())
    }

    pub fn write(&self, name: &str, contents: &Value) {
        fs::write(self.path().join(name), contents.to_string()).unwrap();
    }

    pub fn edit_config(&self, edit: impl FnOnce(&mut Value)) {
        let mut config = serde_json::from_slice(&self.read("config.json")).unwrap();
        edit(&mut config);
        self.write("config.json", &config);
    }
}

fn copy_folder(source: &Path, target: &Path) {
    fs::create_dir_all(target).unwrap();
    for entry in fs::read_dir(source).unwrap().map(Result::unwrap) {
        let own_target = target.join(entry.file_name());
        if entry.path().is_dir() {
            copy_folder(&entry.path(), &own_target);
        } else {
            fs::copy(entry.path(), own_target).unwrap();
        }
    }
}

/// A folder with only a config, which has a Llama's sizes and these keys.
pub fn bare_llama(keys: &Value) -> Folder {
    let sizes = json!({
        "model_type": "llama", "vocab_size": 256, "hidden_size": 1024, "intermediate_size": 256,
        "num_hidden_layers": 1, "num_attention_heads": 64, "max_position_embeddings": 4096,
    });
    Folder(TempDir::new().unwrap())
        .with("config.json", sizes.to_string())
        .with_keys("config.json", keys)
}

pub fn read_bare_llama(keys: &Value) -> Result<ModelSpec, ModelError> {
    ModelSpec::read(bare_llama(keys).path())
}

pub fn tiny() -> Folder {
    Folder::copy_of("tiny")
}

pub fn resolve(folder: &Folder) -> Result<(Headers, ResolvedModel), ModelError> {
    let spec = ModelSpec::read(folder.path())?;
    let headers = Headers::read(folder.path(), &spec)?;
    let model = ResolvedModel::new(&spec, &headers)?;
    Ok((headers, model))
}

pub fn config_with(keys: &Value) -> Result<ModelSpec, ModelError> {
    ModelSpec::read(tiny().with_keys("config.json", keys).path())
}

#[track_caller]
pub fn assert_refused(result: Result<impl Debug, ModelError>, expected: &str) {
    let message = result.unwrap_err().to_string();
    assert!(
        message.contains(expected),
        "{message:?} does not say {expected:?}"
    );
}
