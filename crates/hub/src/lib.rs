//! Finding a model: a local folder or GGUF file, or a Hugging Face snapshot in the cache that Python shares.

mod cache;
mod client;
mod download;
mod gguf;
mod inventory;
mod local;
mod progress;
mod retry;
mod settings;
mod snapshot;

use std::{env, path::PathBuf};

use plimsoll_model::{ModelError, lora::Adapter};

use crate::snapshot::{Files, Snapshot};
pub use crate::{
    inventory::{CachedModel, cached_models},
    progress::Watcher,
    settings::Settings,
};

/// Returns the model's folder or GGUF file, after downloading what is missing.
pub async fn locate(model: &str, revision: Option<&str>) -> Result<PathBuf, ModelError> {
    Source::new(model, revision)?.fetch_all().await
}

/// Reads a LoRA adapter from a folder or the hub. It is small, so it is always downloaded whole.
pub async fn adapter(name: &str, source: &str) -> Result<Adapter, ModelError> {
    Adapter::read(name, &Source::new(source, None)?.fetch_adapter().await?)
}

/// Where a model's files come from. A caller that needs the config first and the weights later
/// keeps one `Source`, so that the hub is asked for one listing and both are of one commit.
pub struct Source(Location);

enum Location {
    Local {
        name: String,
        path: PathBuf,
        tag: Option<String>,
    },
    Hub(Box<Snapshot>),
}

impl Source {
    /// `model` is a GGUF file, a folder, or the id of a model on the hub that the environment
    /// describes. A folder or an id may end in a colon and the tag of a GGUF file.
    pub fn new(model: &str, revision: Option<&str>) -> Result<Self, ModelError> {
        let (name, tag) = if local_path(model).exists() {
            (model, None)
        } else {
            split_tag(model)
        };
        let path = local_path(name);
        if path.exists() {
            if revision.is_some() {
                let problem =
                    "--revision is for Hugging Face models, and this is a folder or a file";
                return Err(source_error(model, problem));
            }
            return Ok(Self(Location::Local {
                name: name.to_owned(),
                path,
                tag: tag.map(str::to_owned),
            }));
        }
        // The name of a repository may end in ".gguf" too.
        if name.ends_with(".gguf") && name.split('/').count() != 2 {
            return Err(source_error(model, "there is no such file"));
        }
        let settings =
            Settings::from_environment().map_err(|problem| source_error(model, problem))?;
        Self::on_hub(model, revision, settings)
    }

    /// `model` is the id of a model on the hub that `settings` describe.
    pub fn on_hub(
        model: &str,
        revision: Option<&str>,
        settings: Settings,
    ) -> Result<Self, ModelError> {
        let (id, tag) = split_tag(model);
        if !is_hub_id(id) {
            let problem = "there is no such folder, and a Hugging Face id has the form owner/name";
            return Err(source_error(model, problem));
        }
        let revision = revision.unwrap_or("main");
        if !cache::is_plain_path(revision) {
            let problem = format!("--revision {revision:?} is not a branch, a tag or a commit");
            return Err(source_error(model, problem));
        }
        let snapshot = Snapshot::new(id, tag, revision, settings);
        Ok(Self(Location::Hub(Box::new(snapshot))))
    }

    pub fn is_local(&self) -> bool {
        matches!(self.0, Location::Local { .. })
    }

    /// `watcher` is told every few seconds how far a download has come.
    #[must_use]
    pub fn watched_by(mut self, watcher: Watcher) -> Self {
        if let Location::Hub(snapshot) = &mut self.0 {
            snapshot.watcher = Some(watcher);
        }
        self
    }

    /// Returns the folder of a LoRA adapter.
    pub async fn fetch_adapter(&mut self) -> Result<PathBuf, ModelError> {
        self.fetch(Files::Adapter).await
    }

    /// Fetches a model or an adapter, whichever the source is.
    pub async fn fetch_either(&mut self) -> Result<PathBuf, ModelError> {
        self.fetch(Files::Either).await
    }

    /// Returns enough to plan with, and downloads nothing else: a folder with at least `config.json`
    /// and any quantisation settings, or a file with at least a GGUF header. That file lasts only as
    /// long as the `Source` does.
    pub async fn fetch_config(&mut self) -> Result<PathBuf, ModelError> {
        self.fetch(Files::Config).await
    }

    /// Does what [`locate`] does.
    pub async fn fetch_all(&mut self) -> Result<PathBuf, ModelError> {
        self.fetch(Files::All).await
    }

    async fn fetch(&mut self, wanted: Files) -> Result<PathBuf, ModelError> {
        match &mut self.0 {
            Location::Local { name, path, tag } => local::find(name, path, tag.as_deref()),
            Location::Hub(snapshot) => snapshot.fetch(wanted).await,
        }
    }
}

fn local_path(model: &str) -> PathBuf {
    match (model.strip_prefix("~/"), env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => PathBuf::from(model),
    }
}

fn split_tag(model: &str) -> (&str, Option<&str>) {
    match model.rsplit_once(':') {
        Some((name, tag)) if !tag.is_empty() => (name, Some(tag)),
        _ => (model, None),
    }
}

/// Whether `model` has the form `name` or `owner/name`.
fn is_hub_id(model: &str) -> bool {
    let may_start_name = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let may_be_in_name = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let is_name = |part: &str| part.starts_with(may_start_name) && part.chars().all(may_be_in_name);
    model.split('/').count() <= 2 && model.split('/').all(is_name)
}

fn source_error(model: &str, problem: impl Into<String>) -> ModelError {
    ModelError::Source {
        model: model.to_owned(),
        problem: problem.into(),
    }
}
