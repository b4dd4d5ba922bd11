//! Which of a model's files hold its weights.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Component, Path, PathBuf},
};

use serde::Deserialize;

use crate::{ModelError, config::QUANTIZATION_FILES, files::read_json, gguf, lora};

const WHOLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// Among a model's files, the one that has the weights or lists their shards, as `transformers`
/// chooses it.
pub fn entry(files: &[String]) -> Result<&str, String> {
    let named = |name: &str| files.iter().find(|file| *file == name);
    // AutoGPTQ names its file after its settings, as in `gptq_model-4bit-128g.safetensors`.
    let only = |ending: &str| {
        let found: Vec<_> = files
            .iter()
            .filter(|file| file.ends_with(ending) && !file.contains('/'))
            .collect();
        let is_quantised = QUANTIZATION_FILES
            .into_iter()
            .any(|name| named(name).is_some());
        match found[..] {
            [file] if is_quantised => Some(file),
            _ => None,
        }
    };
    let found = named(WHOLE)
        .or(named(INDEX))
        .or(only(".safetensors.index.json"))
        .or(only(".safetensors"));
    found
        .map(String::as_str)
        .ok_or_else(|| no_weights(files.iter().cloned()))
}

/// The files that hold the weights of a model, which is a folder or a GGUF file.
pub fn weight_files(model: &Path) -> Result<Vec<PathBuf>, ModelError> {
    if gguf::is_gguf(model) {
        return Ok(gguf::split_paths(model));
    }
    let files = names_in(model);
    let entry = entry(&files).map_err(|problem| ModelError::file(model, problem))?;
    let names = shards(model, entry)?;
    Ok(names.into_iter().map(|name| model.join(name)).collect())
}

/// The names of a folder's entries. A folder that cannot be read has none.
pub fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let names = entries.map(|entry| entry.file_name().to_string_lossy().into_owned());
    names.collect()
}

/// The files that an [`entry`] stands for.
pub fn shards(folder: &Path, entry: &str) -> Result<BTreeSet<String>, ModelError> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    if !entry.ends_with(".json") {
        return Ok([entry.to_owned()].into());
    }
    let path = folder.join(entry);
    let Index { weight_map } =
        read_json(&path)?.ok_or_else(|| ModelError::file(&path, "no such file"))?;
    let shards: BTreeSet<String> = weight_map.into_values().collect();
    match shards.iter().find(|name| !is_inside(name)) {
        Some(name) => Err(ModelError::file(
            &path,
            format_args!("shard {name:?} lies outside the model's folder"),
        )),
        None => Ok(shards),
    }
}

/// Whether a path that one of a model's files names stays within the model's folder.
pub(crate) fn is_inside(path: &str) -> bool {
    let mut parts = Path::new(path).components();
    parts.all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

/// Explains a model that has these files but no weights that Plimsoll reads.
fn no_weights(files: impl Iterator<Item = String>) -> String {
    let files: BTreeSet<String> = files.collect();
    if files.contains(lora::CONFIG) {
        return lora::NOT_A_MODEL.to_owned();
    }
    let ending = |endings: &[&str]| {
        files
            .iter()
            .find(|name| endings.iter().any(|end| name.ends_with(end)))
    };
    let advice = if let Some(name) = ending(&[".safetensors"]) {
        format!("rename {name} if it is the whole model, or else add the index")
    } else if let Some(name) = ending(&[".gguf"]) {
        format!("give {name} itself as the model")
    } else if let Some(name) = ending(&[".bin", ".pt", ".pth"]) {
        format!(
            "{name} is a pickle, which is never read; save the model again with transformers' \
             save_pretrained"
        )
    } else {
        "download the weights too".to_owned()
    };
    format!("there is no {WHOLE} or {INDEX}; {advice}")
}
