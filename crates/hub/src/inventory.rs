//! What the cache holds, whoever has downloaded it, and its removal.

use std::{
    collections::BTreeSet,
    fs, io,
    path::{Path, PathBuf},
    time::SystemTime,
};

use plimsoll_model::{gguf::Variant, headers::Headers, lora, weight_files::names_in};
use plimsoll_units::Bytes;

use crate::{Settings, cache::Cache, local};

/// All the cache has of one repository.
pub struct CachedModel {
    pub id: String,
    pub size: Bytes,
    pub modified: SystemTime,
    /// "safetensors", "adapter", or the tag of a GGUF file, for each that is whole. A repository of
    /// which there is only a config has none.
    pub contents: BTreeSet<String>,
    cache: Cache,
}

/// In the order of their ids.
pub fn cached_models(settings: &Settings) -> Vec<CachedModel> {
    let mut ids = Cache::models_in(&settings.cache);
    ids.sort_by_key(|id| id.to_lowercase());
    let read = |id: String| {
        let cache = Cache::new(&settings.cache, &id);
        let files = files_under(cache.folder());
        let times = files.iter().filter_map(|file| file.modified().ok());
        CachedModel {
            size: Bytes(files.iter().map(fs::Metadata::len).sum()),
            modified: times.max().unwrap_or(SystemTime::UNIX_EPOCH),
            contents: snapshots(&cache)
                .iter()
                .flat_map(|folder| contents_of(folder))
                .collect(),
            cache,
            id,
        }
    };
    ids.into_iter().map(read).collect()
}

impl CachedModel {
    pub fn folder(&self) -> &Path {
        self.cache.folder()
    }

    /// Removes every revision, unless another process is downloading one. A worker that serves the
    /// model has its files open, and goes on.
    pub fn remove(self) -> io::Result<()> {
        let mut locks = Vec::new();
        for name in names_in(self.cache.locks()) {
            if let Some(etag) = name.strip_suffix(".lock") {
                let busy = || io::Error::other("another process is downloading it");
                locks.push(self.cache.try_lock(etag)?.ok_or_else(busy)?);
            }
        }
        fs::remove_dir_all(self.cache.folder())
    }
}

fn snapshots(cache: &Cache) -> Vec<PathBuf> {
    let commits = names_in(&cache.folder().join("snapshots"));
    commits
        .iter()
        .map(|commit| cache.snapshot(commit))
        .collect()
}

fn contents_of(snapshot: &Path) -> Vec<String> {
    let variants = Variant::all_in(&local::names_under(snapshot)).into_iter();
    let whole = variants.filter(|variant| Headers::are_in(&snapshot.join(&variant.files[0])));
    let mut contents: Vec<_> = whole.map(|variant| variant.tag).collect();
    if Headers::are_in(snapshot) {
        contents.push("safetensors".to_owned());
    }
    if snapshot.join(lora::WEIGHTS).exists() {
        contents.push("adapter".to_owned());
    }
    contents
}

/// Links are not followed, so a blob counts once however many snapshots have it.
fn files_under(folder: &Path) -> Vec<fs::Metadata> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        match entry.metadata() {
            Ok(metadata) if metadata.is_dir() => files.extend(files_under(&entry.path())),
            Ok(metadata) if metadata.is_file() => files.push(metadata),
            _ => {}
        }
    }
    files
}
