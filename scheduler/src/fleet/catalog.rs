//! The models that workers serve.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
};

use plimsoll_proto::{Failure, worker::v1 as proto};

use crate::{
    admission::ModelId,
    request::{ChatOptions, Model},
};

#[derive(Default)]
pub struct Catalog {
    /// Every model that has been built, by its id. A waiting request keeps its model alive, so a
    /// worker that replaces another finds the same one, and the same queue.
    built: tokio::sync::Mutex<Vec<Weak<Model>>>,
    listing: Mutex<Listing>,
    chat_options: ChatOptions,
}

#[derive(Default)]
struct Listing {
    /// What each worker serves, or served when it was last ready, by the number of its entry.
    by_entry: BTreeMap<u64, Arc<Model>>,
    /// The distinct models in `by_entry`, in the order of their names.
    models: Vec<Arc<Model>>,
    /// The name of every model that was ever served. A request for one whose last worker has gone
    /// is told that no worker is ready, and not that the model is unknown.
    ever_named: BTreeSet<String>,
}

impl Catalog {
    pub(super) fn new(chat_options: ChatOptions) -> Self {
        Self {
            chat_options,
            ..Self::default()
        }
    }

    /// Notes what a worker serves. Workers that describe equal models get the same [`Model`].
    pub(super) async fn offer(
        &self,
        entry: u64,
        offered: proto::Model,
    ) -> anyhow::Result<Arc<Model>> {
        let mut built = self.built.lock().await;
        let mut alive = built.iter().filter_map(Weak::upgrade);
        let model = match alive.find(|model| model.source == offered) {
            Some(model) => model,
            None => {
                let options = self.chat_options.clone();
                let build = move || Model::new(offered, &options);
                let mut model = tokio::task::spawn_blocking(build).await??;
                model.id = ModelId(built.len() as u32);
                let model = Arc::new(model);
                built.push(Arc::downgrade(&model));
                model
            }
        };
        self.change(|listing| {
            listing.ever_named.insert(model.name().to_owned());
            listing.by_entry.insert(entry, Arc::clone(&model));
        });
        Ok(model)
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

    /// The models with this name. The name may be empty if only one is served. The list is empty
    /// while the model has no worker.
    pub(super) fn named(&self, name: &str) -> Result<Vec<Arc<Model>>, Failure> {
        let listing = self.listing();
        let mut served: Vec<_> = listing
            .models
            .iter()
            .map(|model| model.name().to_owned())
            .collect();
        served.dedup();
        if name.is_empty() {
            if served.len() > 1 {
                let problem = format!("is missing; ask for one of {served:?}");
                return Err(Failure::invalid("model", problem));
            }
            return Ok(listing.models.clone());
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
        let distinct: BTreeMap<_, _> = listing
            .by_entry
            .values()
            .map(|model| ((model.name(), model.id), model))
            .collect();
        listing.models = distinct.into_values().cloned().collect();
    }

    fn listing(&self) -> MutexGuard<'_, Listing> {
        self.listing.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
