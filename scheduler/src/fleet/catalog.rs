//! The models that workers serve.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
};

use plimsoll_proto::{Failure, worker::v1 as proto};

use crate::{
    admission::ModelId,
    request::{BaseModel, ChatOptions, Model},
};

#[derive(Default)]
pub struct Catalog {
    /// Every model that has been built, by its id. A waiting request keeps its model alive, so a
    /// worker that replaces another finds the same one, and the same queue.
    built: tokio::sync::Mutex<Vec<Weak<BaseModel>>>,
    listing: Mutex<Listing>,
    chat_options: ChatOptions,
}

#[derive(Default)]
struct Listing {
    /// What each worker serves, or served when it was last ready, by the number of its entry.
    by_entry: BTreeMap<u64, Offer>,
    /// The distinct models in `by_entry` and their adapters, in the order of their names.
    models: Vec<Arc<Model>>,
    /// The name of every model that was ever served. A request for one whose last worker has gone
    /// is told that no worker is ready, and not that the model is unknown.
    ever_named: BTreeSet<String>,
}

struct Offer {
    models: Vec<Arc<BaseModel>>,
    /// Why the worker cannot serve each of its other models, by their names.
    failed: BTreeMap<String, String>,
}

impl Listing {
    /// The models that some worker has failed to open and none serves, each with one such failure.
    fn failed(&self) -> BTreeMap<&String, &String> {
        let all = self.by_entry.values().flat_map(|offer| &offer.failed);
        all.filter(|(name, _)| self.models.iter().all(|model| model.name() != *name))
            .collect()
    }
}

impl Catalog {
    pub(super) fn new(chat_options: ChatOptions) -> Self {
        Self {
            chat_options,
            ..Self::default()
        }
    }

    /// Workers that describe equal models get the same [`BaseModel`].
    pub(super) async fn build(&self, described: proto::Model) -> anyhow::Result<Arc<BaseModel>> {
        let mut built = self.built.lock().await;
        let mut alive = built.iter().filter_map(Weak::upgrade);
        if let Some(model) = alive.find(|model| model.source == described) {
            return Ok(model);
        }
        let options = self.chat_options.clone();
        let build = move || BaseModel::new(described, &options);
        let mut model = tokio::task::spawn_blocking(build).await??;
        model.id = ModelId(built.len() as u32);
        let model = Arc::new(model);
        built.push(Arc::downgrade(&model));
        Ok(model)
    }

    /// Notes what a worker serves, and why it cannot serve the rest.
    pub(super) fn offer(
        &self,
        entry: u64,
        models: Vec<Arc<BaseModel>>,
        failed: BTreeMap<String, String>,
    ) {
        self.change(|listing| {
            let variants = models.iter().flat_map(BaseModel::variants);
            listing
                .ever_named
                .extend(variants.map(|model| model.name().to_owned()));
            listing.by_entry.insert(entry, Offer { models, failed });
        });
    }

    pub(super) fn withdraw(&self, entry: u64) {
        self.change(|listing| {
            listing.by_entry.remove(&entry);
        });
    }

    /// The served models, in the order of their names.
    pub fn models(&self) -> Vec<Arc<Model>> {
        self.listing().models.clone()
    }

    /// Why each model that no worker could open cannot be served, by its name.
    pub fn failures(&self) -> BTreeMap<String, String> {
        let listing = self.listing();
        let failed = listing.failed().into_iter();
        failed
            .map(|(name, problem)| (name.clone(), problem.clone()))
            .collect()
    }

    /// The models with this name. An empty name stands for the base model, if only one is served.
    /// The list is empty while the model has no worker.
    pub(super) fn named(&self, name: &str) -> Result<Vec<Arc<Model>>, Failure> {
        let listing = self.listing();
        let mut served: Vec<_> = listing
            .models
            .iter()
            .map(|model| model.name().to_owned())
            .collect();
        served.dedup();
        if name.is_empty() {
            let bases: Vec<_> = listing
                .models
                .iter()
                .filter(|model| model.adapter.is_none())
                .cloned()
                .collect();
            if bases.iter().any(|model| model.name() != bases[0].name()) {
                let problem = format!("is missing; ask for one of {served:?}");
                return Err(Failure::invalid("model", problem));
            }
            return Ok(bases);
        }
        if let Some((model, problem)) = listing
            .failed()
            .into_iter()
            .find(|(model, _)| *model == name)
        {
            return Err(Failure::ModelUnavailable {
                model: model.clone(),
                problem: problem.clone(),
            });
        }
        if !served.is_empty() && !listing.ever_named.contains(name) {
            let asked = name.chars().take(200).collect();
            return Err(Failure::ModelNotFound { asked, served });
        }
        let named = listing.models.iter().filter(|model| model.name() == name);
        Ok(named.cloned().collect())
    }

    fn change(&self, change: impl FnOnce(&mut Listing)) {
        let listing = &mut *self.listing();
        change(listing);
        let bases = listing.by_entry.values().flat_map(|offer| &offer.models);
        let distinct: BTreeMap<_, _> = bases
            .flat_map(BaseModel::variants)
            .map(|model| ((model.name().to_owned(), model.id), model))
            .collect();
        listing.models = distinct.into_values().map(Arc::new).collect();
    }

    fn listing(&self) -> MutexGuard<'_, Listing> {
        self.listing.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
