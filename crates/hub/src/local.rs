//! Finds the model in a folder, which may be one of several GGUF files.

use std::{
    fs,
    path::{Path, PathBuf},
};

use plimsoll_model::{
    ModelError,
    config::ModelSpec,
    gguf::{Choice, Choices, Variant},
    weight_files::{self, names_in},
};
use plimsoll_units::Bytes;

/// The variants to choose from, if the model among these files is in GGUF. Safetensors come first,
/// unless there is a tag.
pub(crate) fn gguf_variants(files: &[String], tag: Option<&str>) -> Option<Vec<Variant>> {
    let variants = Variant::all_in(files);
    let has_only_gguf = !variants.is_empty() && weight_files::entry(files).is_err();
    (tag.is_some() || has_only_gguf).then_some(variants)
}

/// Returns the folder itself, or the GGUF file in it that `tag` stands for. Errors call it `model`.
pub(crate) fn find(model: &str, folder: &Path, tag: Option<&str>) -> Result<PathBuf, ModelError> {
    let Some(variants) = gguf_variants(&names_under(folder), tag) else {
        return Ok(folder.to_owned());
    };
    if let Some(variant) = Variant::choose(&variants, tag) {
        return Ok(folder.join(&variant.files[0]));
    }
    let size_of = |name: &String| Some(Bytes(fs::metadata(folder.join(name)).ok()?.len()));
    let sized = variants.into_iter().map(|variant| {
        let size = variant.files.iter().map(size_of).sum();
        Choice::new(variant, size)
    });
    let mut choices = Choices::new(model, tag, sized.collect());
    if let Some((variant, size)) = choices.smallest_supported() {
        let spec = ModelSpec::read(&folder.join(&variant.files[0]));
        choices.sample = spec.ok().map(|spec| (spec, size));
    }
    Err(ModelError::NoChoice(Box::new(choices)))
}

/// The files of a folder, and of the folders in it, where split sets are kept.
pub(crate) fn names_under(folder: &Path) -> Vec<String> {
    let mut names = Vec::new();
    for name in names_in(folder) {
        let inner = names_in(&folder.join(&name));
        names.extend(inner.iter().map(|inner| format!("{name}/{inner}")));
        names.push(name);
    }
    names
}
