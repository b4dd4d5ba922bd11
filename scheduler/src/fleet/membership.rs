//! Adds a worker's models to the fleet, and takes them out again.

use std::{collections::BTreeMap, sync::atomic::Ordering::Relaxed};

use super::{
    Fleet, Link, description::WorkerDescription, dialer::Client, registry::WorkerEntry,
    watch::Disconnect,
};
use crate::admission::WorkerId;

/// What a worker says of its models.
pub(super) struct Described {
    /// There is at least one.
    pub models: Vec<WorkerDescription>,
    pub failed: BTreeMap<String, String>,
}

/// A worker's time in the fleet. Dropping it stops new placements, and sends the worker's streams
/// elsewhere.
pub(super) struct Membership<'a> {
    fleet: &'a Fleet,
    /// Admission takes each model of a worker for a worker of its own. They are here by their
    /// indices on the worker.
    pub models: BTreeMap<usize, (WorkerId, Link)>,
}

impl<'a> Membership<'a> {
    /// A model whose tokenizer or template cannot be used fails alone, unless it is the only one.
    pub async fn join(
        entry: &'a WorkerEntry,
        described: Described,
        client: Client,
    ) -> Result<Self, Disconnect> {
        let fleet = &*entry.fleet;
        let Described { models, mut failed } = described;
        let has_several = models.len() + failed.len() > 1;
        let first_link = Link::new(models[0].capacity.clone(), client);
        let mut membership = Self {
            fleet,
            models: BTreeMap::new(),
        };
        let mut served = Vec::new();
        for (index, description) in models.into_iter().enumerate() {
            let name = description.model.name.clone();
            match fleet.catalog.build(description.model).await {
                Ok(model) => {
                    let id = WorkerId(model.id, fleet.next_number.fetch_add(1, Relaxed));
                    let link = first_link.to_model(index as u32, description.capacity);
                    fleet.links.insert(id, link.clone());
                    membership.models.insert(index, (id, link));
                    served.push(model);
                }
                Err(error) if has_several => {
                    tracing::error!("model {name:?} cannot be served: {error:#}");
                    failed.insert(name, format!("{error:#}"));
                }
                Err(error) => return Err(Disconnect::Unusable(error)),
            }
        }
        fleet.catalog.offer(entry.number, served, failed);
        Ok(membership)
    }

    pub fn links(&self) -> impl Iterator<Item = &Link> {
        self.models.values().map(|(_, link)| link)
    }

    pub fn stop_placements(&self) {
        self.fleet.gate.update(|admission| {
            for &(id, _) in self.models.values() {
                admission.worker_left(id);
            }
        });
    }
}

impl Drop for Membership<'_> {
    fn drop(&mut self) {
        self.stop_placements();
        for (id, link) in self.models.values() {
            self.fleet.links.remove(id);
            link.disconnect();
        }
    }
}
