//! Chooses the files of a model to download, and falls back on the cache when that fails.

use std::{
    path::{Path, PathBuf},
    sync::OnceLock,
};

use plimsoll_model::{
    ModelError,
    config::{QUANTIZATION_FILES, sentence_transformers},
    gguf::{Choices, Variant},
    headers::Headers,
    lora, preprocessor, text, weight_files,
};
use tempfile::TempDir;

use crate::{
    Settings, Watcher,
    cache::{self, Cache},
    client::{Client, Listing},
    download::Downloader,
    local,
    retry::Retries,
    source_error,
};

const CONFIG: &str = "config.json";
const ADAPTER_FILES: [&str; 2] = [lora::CONFIG, lora::WEIGHTS];

/// Which of a model's files the caller needs.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Files {
    Config,
    All,
    Adapter,
    /// `Adapter` if the repository has one and no model, and otherwise `All`.
    Either,
}

enum Outcome {
    Found(PathBuf),
    NoChoice(Box<Choices>),
}

/// One revision of a model on the hub.
pub(crate) struct Snapshot {
    model: String,
    /// It picks one of the repository's GGUF files.
    tag: Option<String>,
    revision: String,
    settings: Settings,
    cache: Cache,
    /// What the hub said when it was last asked for the listing.
    listing: Option<Result<Listing, String>>,
    /// The headers of GGUF files are kept here, so that the cache has only whole files.
    scratch: OnceLock<TempDir>,
    pub watcher: Option<Watcher>,
}

impl Snapshot {
    pub fn new(model: &str, tag: Option<&str>, revision: &str, settings: Settings) -> Self {
        Self {
            model: model.to_owned(),
            tag: tag.map(str::to_owned),
            revision: revision.to_owned(),
            cache: Cache::new(&settings.cache, model),
            settings,
            listing: None,
            scratch: OnceLock::new(),
            watcher: None,
        }
    }

    /// Returns the folder or the GGUF file of the revision's latest commit. If that cannot be had,
    /// for whatever reason, a cached copy is used.
    pub async fn fetch(&mut self, wanted: Files) -> Result<PathBuf, ModelError> {
        let cached = self.find_in_cache(wanted);
        if self.settings.is_offline {
            let problem = format!(
                "revision {} is not in the cache, and HF_HUB_OFFLINE forbids downloads",
                self.revision
            );
            return cached.ok_or_else(|| source_error(&self.model, problem));
        }
        let problem = match self.download(wanted, cached.is_some()).await {
            Ok(Outcome::Found(path)) => return Ok(path),
            Ok(Outcome::NoChoice(choices)) => return Err(ModelError::NoChoice(choices)),
            Err(problem) => problem,
        };
        let Some(folder) = cached else {
            return Err(source_error(&self.model, problem));
        };
        if wanted != Files::Config {
            tracing::warn!("using the cached copy of {}: {problem}", self.model);
        }
        Ok(folder)
    }

    /// The weights are downloaded last, so a snapshot that has them has the other files too.
    fn find_in_cache(&self, wanted: Files) -> Option<PathBuf> {
        let folder = self.cache.snapshot(&self.cache.read_ref(&self.revision)?);
        let has_adapter = ADAPTER_FILES.iter().all(|name| folder.join(name).exists());
        match wanted {
            Files::Adapter | Files::Either if has_adapter => return Some(folder),
            Files::Adapter => return None,
            _ => {}
        }
        let found = local::find(&self.model, &folder, self.tag.as_deref()).ok()?;
        if found != folder {
            return Headers::are_in(&found).then_some(found);
        }
        let has_weights_if_wanted = wanted == Files::Config || Headers::are_in(&folder);
        (folder.join(CONFIG).exists() && has_weights_if_wanted).then_some(folder)
    }

    /// With a cached copy to fall back on, start-up does not wait for a hub that is in trouble.
    async fn download(&mut self, wanted: Files, has_cached_copy: bool) -> Result<Outcome, String> {
        let client = Client::new(&self.model, &self.settings)?;
        let download_retries = Retries::new(self.settings.first_backoff);
        let metadata_retries = if has_cached_copy {
            Retries::NONE
        } else {
            download_retries
        };

        let listing = match self.listing.take() {
            Some(Ok(listing)) => Ok(listing),
            Some(Err(problem)) if has_cached_copy => Err(problem),
            _ => self.list(&client, metadata_retries).await,
        };
        self.listing = Some(listing.clone());
        let listing = listing?;

        let downloader = Downloader {
            client: &client,
            cache: &self.cache,
            commit: &listing.commit,
            metadata_retries,
            download_retries,
            watcher: self.watcher.clone(),
        };
        let has = |name: &str| listing.files.iter().any(|file| file == name);
        let wanted = match wanted {
            Files::Either if has(lora::CONFIG) && !has(CONFIG) => Files::Adapter,
            Files::Either => Files::All,
            other => other,
        };
        if wanted == Files::Adapter {
            if let Some(missing) = ADAPTER_FILES.into_iter().find(|name| !has(name)) {
                return Err(format!(
                    "it has no {missing}, so it is no PEFT adapter in safetensors"
                ));
            }
            downloader
                .download(ADAPTER_FILES.map(str::to_owned).into())
                .await?;
            self.move_ref(&listing.commit);
            return Ok(Outcome::Found(self.cache.snapshot(&listing.commit)));
        }
        match local::gguf_variants(&listing.files, self.tag.as_deref()) {
            Some(variants) => self.download_gguf(&downloader, variants, wanted).await,
            None => {
                let folder = self.download_folder(&downloader, &listing, wanted).await;
                folder.map(Outcome::Found)
            }
        }
    }

    async fn download_gguf(
        &self,
        downloader: &Downloader<'_>,
        mut variants: Vec<Variant>,
        wanted: Files,
    ) -> Result<Outcome, String> {
        variants.retain(|variant| cache::is_plain_path(&variant.files[0]));
        let tag = self.tag.as_deref();
        let Some(variant) = Variant::choose(&variants, tag) else {
            let choices = downloader.choices(&self.model, tag, variants, self.scratch()?);
            return Ok(Outcome::NoChoice(Box::new(choices.await)));
        };
        let path = self
            .cache
            .snapshot(downloader.commit)
            .join(&variant.files[0]);
        if wanted == Files::All {
            downloader.download(variant.files.clone()).await?;
            self.move_ref(downloader.commit);
        } else if !Headers::are_in(&path) {
            let header = downloader.download_headers(variant, self.scratch()?).await;
            return header.map(Outcome::Found);
        }
        Ok(Outcome::Found(path))
    }

    fn scratch(&self) -> Result<&Path, String> {
        if let Some(folder) = self.scratch.get() {
            return Ok(folder.path());
        }
        let folder = TempDir::new().map_err(|error| format!("cannot keep a header: {error}"))?;
        Ok(self.scratch.get_or_init(|| folder).path())
    }

    async fn download_folder(
        &self,
        downloader: &Downloader<'_>,
        listing: &Listing,
        wanted: Files,
    ) -> Result<PathBuf, String> {
        let folder = self.cache.snapshot(&listing.commit);
        let weights_entry = weight_files::entry(&listing.files)?;
        downloader
            .download(small_files(listing, weights_entry, wanted))
            .await?;
        if wanted == Files::All {
            let shards = weight_files::shards(&folder, weights_entry);
            let shards = shards.map_err(|error| error.to_string())?;
            downloader.download(shards.into_iter().collect()).await?;
        }

        // The ref stays with a copy that can be served until the new commit can be served too.
        if wanted == Files::All || self.find_in_cache(Files::All).is_none() {
            self.move_ref(&listing.commit);
        }
        Ok(folder)
    }

    async fn list(&self, client: &Client<'_>, mut retries: Retries) -> Result<Listing, String> {
        loop {
            match client.list(&self.revision).await {
                Ok(listing) => return Ok(listing),
                Err(failure) => retries.wait(&self.model, failure).await?,
            }
        }
    }

    /// A failure is not an error, because a read-only cache may have every file of the commit.
    fn move_ref(&self, commit: &str) {
        if let Err(error) = self.cache.write_ref(&self.revision, commit) {
            tracing::warn!("{}", self.cache.cannot_write(error));
        }
    }
}

/// The wanted files other than the weights themselves.
fn small_files(listing: &Listing, weights_entry: &str, wanted: Files) -> Vec<String> {
    let mut names = QUANTIZATION_FILES.to_vec();
    if wanted == Files::All {
        names.extend(text::FILES);
        names.extend(preprocessor::FILES);
        if weights_entry.ends_with(".json") {
            names.push(weights_entry);
        }
    }
    for name in sentence_transformers::files_among(&listing.files) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    names.retain(|name| listing.files.iter().any(|file| file == name));
    names.insert(0, CONFIG);
    names.into_iter().map(str::to_owned).collect()
}
