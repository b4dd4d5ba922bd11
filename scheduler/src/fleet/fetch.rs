//! Gets the files of a supervisor's models. One download serves every worker and every restart.

use std::{
    path::{self, Path},
    sync::Arc,
};

use anyhow::{Result, bail};
use plimsoll_hub::{Source, Watcher};
use plimsoll_model::{ModelError, config::ModelSpec, headers::Headers};
use plimsoll_plan::models::ModelEntry;

use super::{Supervisor, registry::WorkerEntry};

impl Supervisor {
    /// The models with paths for their sources. Among several, one that cannot be had keeps its
    /// problem, and the others are served.
    pub(super) async fn fetch_models(
        &self,
        workers: &[Arc<WorkerEntry>],
    ) -> Result<Vec<ModelEntry>> {
        let workers = workers.to_vec();
        let watcher: Watcher = Arc::new(move |progress| {
            for worker in &workers {
                worker.set_progress(progress);
            }
        });
        let mut fetched = Vec::new();
        for model in &self.models {
            fetched.push(match self.fetch(model, Arc::clone(&watcher)).await {
                Err(error) if self.models.len() > 1 => {
                    let mut failed = model.clone();
                    failed.problem = Some(format!("{error:#}"));
                    failed
                }
                outcome => outcome?,
            });
        }
        watcher("starting");
        Ok(fetched)
    }

    /// Weights that cannot fit are not downloaded.
    async fn fetch(&self, model: &ModelEntry, watcher: Watcher) -> Result<ModelEntry> {
        let mut source = Source::new(&model.source, model.revision.as_deref())?.watched_by(watcher);
        let config = match source.fetch_config().await {
            Err(ModelError::NoChoice(choices)) => {
                // A worker lists the files again, and says which would fit its device.
                let judged = self.refusal(&self.devices[0], model, &self.engine).await?;
                bail!("{}", judged.unwrap_or(choices.to_string()));
            }
            fetched => fetched?,
        };
        let mut local = model.clone();
        local.source = absolute(&config)?;
        local.revision = None;
        for lora in &mut local.loras {
            lora.source = absolute(&Source::new(&lora.source, None)?.fetch_adapter().await?)?;
        }

        if !Headers::are_in(&config) {
            // A model that no device could run is not this device's fault.
            ModelSpec::read(&config)?;
            for device in &self.devices {
                if let Some(cause) = self.refusal(device, &local, &self.engine).await? {
                    bail!(
                        "the model cannot run on {device}, so its weights were not fetched: {cause}"
                    );
                }
            }
        }
        local.source = absolute(&source.fetch_all().await?)?;
        Ok(local)
    }
}

fn absolute(path: &Path) -> Result<String> {
    Ok(path::absolute(path)?.to_string_lossy().into_owned())
}
