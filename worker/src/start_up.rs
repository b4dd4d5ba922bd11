//! From the models that a worker was given to their runners. Among several, one that cannot be
//! served fails alone.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Error, Result, bail, ensure};
use plimsoll_hub::Source;
use plimsoll_model::{
    ModelError, config::ModelSpec, headers::Headers, lora::Adapter, text::TextFiles,
};
use plimsoll_plan::{
    judge_choices,
    models::ModelEntry,
    options::PlanOptions,
    sharing::{HostClaim, HostShare, host_shares},
};

use crate::{
    device::Device,
    engine::{runner::Runner, start},
    load_progress::LoadProgress,
};

/// A model whose files are all on this machine.
pub struct Fetched {
    entry: ModelEntry,
    path: PathBuf,
    adapters: Vec<Adapter>,
    options: PlanOptions,
}

pub struct Opened {
    pub name: String,
    pub text: TextFiles,
    pub runner: Runner,
    pub options: PlanOptions,
}

/// Why each model that cannot be served cannot, by its name.
pub struct Failures {
    has_several: bool,
    pub problems: BTreeMap<String, String>,
}

impl Failures {
    pub fn new(entries: &[ModelEntry]) -> Self {
        Self {
            has_several: entries.len() > 1,
            problems: BTreeMap::new(),
        }
    }

    /// Returns the error only if this is the worker's one model.
    fn allow<T>(&mut self, name: &str, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Err(error) if self.has_several => {
                tracing::error!("model {name:?} cannot be served: {error:#}");
                self.problems.insert(name.to_owned(), format!("{error:#}"));
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }
}

/// Checks that a model would fit, without its weights.
pub async fn check(entry: &ModelEntry, device: &mut Device, of_worker: &PlanOptions) -> Result<()> {
    let options = entry.options(of_worker).map_err(Error::msg)?;
    let mut source = Source::new(&entry.source, entry.revision.as_deref())?;
    let path = fetch_config(&mut source, device, &options).await?;
    start::check_fit(device, &path, &fetch_adapters(entry).await?, &options)
}

pub async fn fetch_all(
    entries: Vec<ModelEntry>,
    device: &mut Device,
    of_worker: &PlanOptions,
    failures: &mut Failures,
) -> Result<Vec<Fetched>> {
    ensure!(
        entries.len() == 1 || device.count() == 1,
        "a worker that is split over cards serves one model; give several models --device {}",
        device.name.to_string().replace('+', ",")
    );
    let mut fetched = Vec::new();
    for entry in entries {
        let name = entry.name.clone();
        fetched.extend(failures.allow(&name, fetch(entry, device, of_worker).await)?);
    }
    Ok(fetched)
}

/// Weights that cannot fit are not downloaded.
async fn fetch(entry: ModelEntry, device: &mut Device, of_worker: &PlanOptions) -> Result<Fetched> {
    if let Some(problem) = &entry.problem {
        bail!("{problem}");
    }
    let options = entry.options(of_worker).map_err(Error::msg)?;
    let mut source = Source::new(&entry.source, entry.revision.as_deref())?;
    let path = fetch_config(&mut source, device, &options).await?;
    let adapters = fetch_adapters(&entry).await?;
    if !Headers::are_in(&path) {
        start::check_fit(device, &path, &adapters, &options)?;
    }
    Ok(Fetched {
        entry,
        path: source.fetch_all().await?,
        adapters,
        options,
    })
}

/// If there are GGUF files to choose from, the error says which would fit the device.
async fn fetch_config(
    source: &mut Source,
    device: &mut Device,
    options: &PlanOptions,
) -> Result<PathBuf> {
    match source.fetch_config().await {
        Err(ModelError::NoChoice(mut choices)) => {
            judge_choices(&mut choices, device.processor, &device.memories()?, options);
            bail!("{choices}")
        }
        fetched => Ok(fetched?),
    }
}

async fn fetch_adapters(entry: &ModelEntry) -> Result<Vec<Adapter>> {
    let mut adapters = Vec::new();
    for lora in &entry.loras {
        adapters.push(plimsoll_hub::adapter(&lora.name, &lora.source).await?);
    }
    Ok(adapters)
}

/// Opens every model, and loads the first. `tell` is given the progress of a long load.
pub fn open_all(
    fetched: Vec<Fetched>,
    device: &mut Device,
    of_worker: &PlanOptions,
    failures: &mut Failures,
    tell: impl Fn(&str),
) -> Result<Vec<Opened>> {
    let views = divide_host(&fetched, device, of_worker)?;
    let mut unloaded = Vec::new();
    for (model, (device, options)) in fetched.into_iter().zip(views) {
        let name = model.entry.name.clone();
        unloaded.extend(failures.allow(&name, open(model, device, options))?);
    }

    let mut opened = Vec::new();
    for mut model in unloaded {
        let outcome = if opened.is_empty() {
            let progress = LoadProgress::new(&model.runner.model, |percent| {
                tell(&format!(
                    "loading the weights of {}: {percent}%",
                    model.name
                ));
            });
            let pause = |weights| {
                progress.add(weights);
                Ok(())
            };
            start::load_and_measure(&mut model.runner, &pause)
        } else if device.is_card() {
            start::plan_again(&mut model.runner)
        } else {
            Ok(())
        };
        if failures.allow(&model.name, outcome)?.is_some() {
            opened.push(model);
        }
    }
    let causes = failures
        .problems
        .iter()
        .map(|(name, problem)| format!("{name}: {problem}"));
    ensure!(
        !opened.is_empty(),
        "no model can be served: {}",
        Vec::from_iter(causes).join("; ")
    );
    Ok(opened)
}

/// The device and the options that each model is planned with, which hold its part of the host.
fn divide_host(
    fetched: &[Fetched],
    device: &mut Device,
    of_worker: &PlanOptions,
) -> Result<Vec<(Device, PlanOptions)>> {
    if let [only] = fetched {
        return Ok(vec![(device.clone(), only.options)]);
    }
    let claim = |model: &Fetched| HostClaim {
        parameters: ModelSpec::read(&model.path).map_or(0, |spec| spec.parameters()),
        asked: model.entry.own_host_memory(),
    };
    let claims: Vec<_> = fetched.iter().map(claim).collect();
    let shares = host_shares(&claims, device.memories()?[0], device.is_card(), of_worker);
    let view = |(model, share): (&Fetched, HostShare)| {
        let mut options = model.options;
        if options.host_memory.is_some() || !device.is_card() {
            options.host_memory = Some(share.own);
        }
        (device.for_model(share), options)
    };
    Ok(fetched.iter().zip(shares).map(view).collect())
}

fn open(model: Fetched, device: Device, options: PlanOptions) -> Result<Opened> {
    Ok(Opened {
        name: model.entry.name,
        runner: start::open(device, &model.path, model.adapters, &options)?,
        text: TextFiles::read(&model.path)?,
        options,
    })
}
