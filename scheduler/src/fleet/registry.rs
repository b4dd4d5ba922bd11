//! The list of workers, with the last known status of each and the links to those that are ready.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use dashmap::DashMap;
use plimsoll_proto::{Failure, v1::WorkerStatus};
use plimsoll_units::Bytes;
use tokio::sync::watch::{Receiver, Sender};

use super::{Link, catalog::Catalog};
use crate::{
    admission::WorkerId,
    gate::Gate,
    request::{ChatOptions, Model},
};

pub struct Fleet {
    pub(super) gate: Arc<Gate>,
    pub catalog: Catalog,
    /// A worker that sends no report for this long is taken to be lost.
    pub(super) worker_timeout: Duration,
    /// The most that one request may take of the scheduler's memory.
    pub(super) max_request_memory: Bytes,
    /// Each worker's last known state, under a number that gives their order.
    statuses: DashMap<u64, WorkerStatus>,
    pub(super) links: DashMap<WorkerId, Link>,
    ready: Sender<bool>,
    draining: AtomicBool,
    /// The next number for an entry or a connection.
    pub(super) next_number: AtomicU64,
}

impl Fleet {
    pub fn new(
        gate: Arc<Gate>,
        worker_timeout: Duration,
        max_request_memory: Bytes,
        chat_options: ChatOptions,
    ) -> Self {
        Self {
            gate,
            catalog: Catalog::new(chat_options),
            worker_timeout,
            max_request_memory,
            statuses: DashMap::new(),
            links: DashMap::new(),
            ready: Sender::new(false),
            draining: AtomicBool::new(false),
            next_number: AtomicU64::new(0),
        }
    }

    /// Whether any worker is ready and the scheduler is not draining, now and from now on.
    pub fn readiness(&self) -> Receiver<bool> {
        self.ready.subscribe()
    }

    pub fn start_draining(&self) {
        self.draining.store(true, Relaxed);
        self.publish_readiness();
    }

    pub fn is_draining(&self) -> bool {
        self.draining.load(Relaxed)
    }

    pub fn statuses(&self) -> Vec<WorkerStatus> {
        let mut numbered: Vec<_> = self
            .statuses
            .iter()
            .map(|entry| (*entry.key(), entry.clone()))
            .collect();
        numbered.sort_by_key(|(number, _)| *number);
        numbered.into_iter().map(|(_, status)| status).collect()
    }

    /// The model to tokenize a request for. During a rollout a name may stand for two models, and
    /// the less busy one is taken.
    pub fn model(&self, name: &str) -> Result<Arc<Model>, Failure> {
        let requests_per_1000_workers = |model: &Arc<Model>| {
            let load = self.gate.read(|admission| admission.load(model.id));
            let requests = load.waiting + load.running + 1;
            (requests * 1000)
                .checked_div(load.workers)
                .unwrap_or(usize::MAX)
        };
        let versions = self.catalog.named(name)?;
        let least_busy = versions.into_iter().min_by_key(requests_per_1000_workers);
        least_busy.ok_or(Failure::NoWorker)
    }

    /// The connection to a worker, if the worker is still in the fleet.
    pub fn link(&self, worker: WorkerId) -> Option<Link> {
        self.links.get(&worker).map(|link| link.clone())
    }

    /// Adds a worker to the list, as not yet ready.
    pub(super) fn add_entry(self: &Arc<Self>, name: String, device: String) -> WorkerEntry {
        let number = self.next_number.fetch_add(1, Relaxed);
        let status = WorkerStatus {
            name: name.clone(),
            device,
            problem: "starting".to_owned(),
            ..Default::default()
        };
        self.statuses.insert(number, status);
        WorkerEntry {
            fleet: Arc::clone(self),
            number,
            name,
            unlisted: AtomicBool::new(false),
        }
    }

    fn publish_readiness(&self) {
        self.ready.send_if_modified(|ready| {
            let was_ready = *ready;
            *ready = !self.is_draining() && self.statuses.iter().any(|status| status.ready);
            *ready != was_ready
        });
    }
}

/// A worker's entry in the list. It outlasts restarts and lost connections.
pub(super) struct WorkerEntry {
    pub(super) fleet: Arc<Fleet>,
    pub(super) number: u64,
    pub(super) name: String,
    /// The worker's address has left DNS.
    pub(super) unlisted: AtomicBool,
}

impl WorkerEntry {
    pub(super) fn is_ready(&self) -> bool {
        let status = self.fleet.statuses.get(&self.number);
        status.is_some_and(|status| status.ready)
    }

    pub(super) fn set_status(&self, status: WorkerStatus) {
        let ready = !status.draining;
        let problem = if ready { "" } else { "draining" }.to_owned();
        let status = WorkerStatus {
            name: self.name.clone(),
            ready,
            problem,
            ..status
        };
        let earlier = self.fleet.statuses.insert(self.number, status);
        if earlier.is_none_or(|earlier| earlier.ready != ready) {
            self.fleet.publish_readiness();
        }
    }

    /// Says how far a worker that is not ready yet has come.
    pub(super) fn set_progress(&self, progress: &str) {
        if let Some(mut status) = self.fleet.statuses.get_mut(&self.number) {
            progress.clone_into(&mut status.problem);
        }
    }

    /// Marks the worker as not ready. The problem is logged, unless it is the same as last time.
    pub(super) fn set_problem(&self, problem: String) {
        self.fleet.statuses.alter(&self.number, |_, earlier| {
            if earlier.problem != problem {
                tracing::warn!("worker {} is not ready: {problem}", earlier.name);
            }
            WorkerStatus {
                name: earlier.name,
                device: earlier.device,
                model: earlier.model,
                problem,
                ..Default::default()
            }
        });
        self.fleet.publish_readiness();
    }
}

impl Drop for WorkerEntry {
    fn drop(&mut self) {
        self.fleet.statuses.remove(&self.number);
        self.fleet.catalog.withdraw(self.number);
        self.fleet.publish_readiness();
    }
}
