//! `plimsoll pull`, `list` and `rm`

use std::io::{self, Write};

use anyhow::{Context, Error, Result, bail, ensure};
use chrono::{DateTime, Local};
use clap::{Args, builder::BoolishValueParser};
use plimsoll_hub::{CachedModel, Settings, Source, cached_models};
use serde_json::{Value, json};

use super::client::print;

#[derive(Args)]
pub struct Pull {
    /// Hugging Face ids. ID:Q4_K_M picks one of a repository's GGUF files
    #[arg(required = true, value_name = "MODEL")]
    ids: Vec<String>,

    /// The branch, tag or commit [default: main]
    #[arg(long, env = "PLIMSOLL_REVISION")]
    revision: Option<String>,
}

impl Pull {
    pub async fn run(self) -> Result<()> {
        let revision = self
            .revision
            .as_deref()
            .filter(|revision| !revision.is_empty());
        for id in &self.ids {
            let mut source = Source::new(id, revision)?;
            ensure!(
                !source.is_local(),
                "{id} is a folder or a file here, so there is nothing to download"
            );
            let path = source.fetch_either().await?;
            print(&format!("{}\n", path.display()))?;
        }
        Ok(())
    }
}

#[derive(Args)]
pub struct List {
    /// Print JSON
    #[arg(long, env = "PLIMSOLL_JSON", value_parser = BoolishValueParser::new())]
    json: bool,
}

impl List {
    pub fn run(self) -> Result<()> {
        let settings = Settings::from_environment().map_err(Error::msg)?;
        let models = cached_models(&settings);
        if self.json {
            let list: Value = models.iter().map(as_json).collect();
            return Ok(print(&format!("{list:#}\n"))?);
        }
        if models.is_empty() {
            let cache = settings.cache().display();
            eprintln!("{cache} has no models; `plimsoll pull OWNER/NAME` downloads one");
            return Ok(());
        }
        let width = models.iter().map(|model| model.id.len()).max().unwrap_or(0);
        print(&format!(
            "{:width$}  {:>10}  {:10}  Contents\n",
            "Model", "Size", "Changed"
        ))?;
        for model in &models {
            let day = DateTime::<Local>::from(model.modified).format("%Y-%m-%d");
            let mut contents = Vec::from_iter(model.contents.iter().cloned()).join(", ");
            if contents.is_empty() {
                contents = "no whole weights".to_owned();
            }
            print(&format!(
                "{:width$}  {:>10}  {day}  {contents}\n",
                model.id, model.size
            ))?;
        }
        Ok(())
    }
}

fn as_json(model: &CachedModel) -> Value {
    json!({
        "id": model.id,
        "size_bytes": model.size.0,
        "contents": model.contents,
        "path": model.folder().to_string_lossy(),
    })
}

#[derive(Args)]
pub struct Remove {
    /// Ids as `plimsoll list` shows them. All of a repository's revisions and files are removed
    #[arg(required = true, value_name = "MODEL")]
    ids: Vec<String>,

    /// Do not ask
    #[arg(long, short = 'y', env = "PLIMSOLL_YES", value_parser = BoolishValueParser::new())]
    yes: bool,
}

impl Remove {
    /// Nothing is removed unless every id is in the cache.
    pub fn run(self) -> Result<()> {
        let mut models = cached_models(&Settings::from_environment().map_err(Error::msg)?);
        for id in &self.ids {
            if let Some((repository, _)) = id.split_once(':') {
                bail!("only a whole repository can be removed; type `plimsoll rm {repository}`");
            }
            ensure!(
                models.iter().any(|model| model.id == *id),
                "{id} is not in the cache; `plimsoll list` shows what is"
            );
        }
        models.retain(|model| self.ids.contains(&model.id));
        for model in &models {
            eprintln!(
                "{}: {} in {}",
                model.id,
                model.size,
                model.folder().display()
            );
        }
        ensure!(
            self.yes || is_confirmed()?,
            "nothing was removed; answer y, or give --yes"
        );
        for model in models {
            let id = model.id.clone();
            model
                .remove()
                .with_context(|| format!("cannot remove {id}"))?;
            print(&format!("removed {id}\n"))?;
        }
        Ok(())
    }
}

fn is_confirmed() -> io::Result<bool> {
    eprint!("Other programs share this cache. Remove? [y/N] ");
    io::stderr().flush()?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
}
