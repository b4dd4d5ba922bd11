//! The workers: which are ready, what they serve, and how to call them.

mod link;
mod supervisor;
mod watch;

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use anyhow::ensure;
use dashmap::DashMap;
use plimsoll_proto::{Failure, v1::WorkerStatus, worker::v1 as proto};
use tokio::sync::{Mutex, watch::Sender};

pub use self::{
    link::{Link, Progress, TokenStream, endpoint},
    supervisor::Supervisor,
    watch::follow_forever,
};
use crate::{
    admission::{Report, WorkerId},
    gate::Gate,
    measures,
    request::Model,
};

pub struct Fleet {
    gate: Arc<Gate>,
    /// Each worker's last known state, by its place in the list that the operator gave.
    statuses: DashMap<usize, WorkerStatus>,
    links: DashMap<WorkerId, Link>,
    /// The model of the ready workers, or of the last ones to be ready.
    model: Sender<Option<Arc<Model>>>,
    ready: Sender<bool>,
    /// Workers join one at a time, so that they agree on the model.
    joining: Mutex<()>,
    next_worker: AtomicU64,
}

impl Fleet {
    pub fn new(gate: Arc<Gate>) -> Self {
        let (statuses, links, model, ready, joining, next_worker) = Default::default();
        Self { gate, statuses, links, model, ready, joining, next_worker }
    }

    pub fn model(&self) -> Option<Arc<Model>> {
        self.model.borrow().clone()
    }

    /// Whether any worker is ready, now and from now on.
    pub fn readiness(&self) -> tokio::sync::watch::Receiver<bool> {
        self.ready.subscribe()
    }

    pub fn statuses(&self) -> Vec<WorkerStatus> {
        (0..self.statuses.len()).filter_map(|slot| Some(self.statuses.get(&slot)?.clone())).collect()
    }

    /// The way to a worker, if it is still there and serves the model that a request was tokenized for.
    pub fn link(&self, worker: WorkerId, model: &Arc<Model>) -> Result<Link, Failure> {
        let link = self.links.get(&worker).filter(|link| Arc::ptr_eq(&link.model, model));
        link.map(|link| link.clone())
            .ok_or_else(|| Failure::WorkerLost("it left before the request reached it".to_owned()))
    }

    /// Adds a worker to the list, as not yet ready.
    pub fn add_slot(self: &Arc<Self>, name: String, device: String) -> Slot {
        let index = self.statuses.len();
        let status =
            WorkerStatus { name: name.clone(), device, problem: "starting".to_owned(), ..Default::default() };
        self.statuses.insert(index, status);
        Slot { fleet: Arc::clone(self), index, name }
    }

    /// The model to serve with a worker that describes this one.
    async fn agree_on(&self, offered: proto::Model) -> anyhow::Result<Arc<Model>> {
        if let Some(current) = self.model() {
            if current.source == offered {
                return Ok(current);
            }
            ensure!(
                self.links.is_empty(),
                "its model {:?} differs in name, tokenizer, template or defaults from the other workers' {:?}",
                offered.name,
                current.name()
            );
        }
        let model = Arc::new(tokio::task::spawn_blocking(|| Model::new(offered)).await??);
        self.model.send_replace(Some(Arc::clone(&model)));
        Ok(model)
    }

    fn join(&self, link: Link, report: Report) -> Membership<'_> {
        let (id, capacity) = (WorkerId(self.next_worker.fetch_add(1, Ordering::Relaxed)), link.capacity);
        self.links.insert(id, link);
        self.gate.update(|admission| admission.worker_joined(id, capacity, report));
        Membership { fleet: self, id }
    }

    fn publish_readiness(&self) {
        self.ready.send_if_modified(|ready| {
            let now = self.statuses.iter().any(|status| status.ready);
            std::mem::replace(ready, now) != now
        });
    }
}

/// A worker's entry in the list. It outlasts restarts and lost connections.
pub struct Slot {
    fleet: Arc<Fleet>,
    index: usize,
    name: String,
}

impl Slot {
    fn set_ready(&self, status: WorkerStatus) {
        let status = WorkerStatus { name: self.name.clone(), ready: true, ..status };
        let earlier = self.fleet.statuses.insert(self.index, status.clone()).unwrap_or_default();
        measures::worker_reported(&earlier, &status);
        if !earlier.ready {
            self.fleet.publish_readiness();
        }
    }

    /// Logs the problem, unless it is the same as last time.
    fn set_problem(&self, problem: String) {
        self.fleet.statuses.alter(&self.index, |_, earlier| {
            if earlier.problem != problem {
                tracing::warn!("worker {} is not ready: {problem}", self.name);
            }
            WorkerStatus { name: earlier.name, device: earlier.device, problem, ..Default::default() }
        });
        self.fleet.publish_readiness();
    }
}

/// A worker's time in the fleet. Dropping it stops new placements and ends the worker's streams.
struct Membership<'a> {
    fleet: &'a Fleet,
    id: WorkerId,
}

impl Drop for Membership<'_> {
    fn drop(&mut self) {
        self.fleet.gate.update(|admission| admission.worker_left(self.id));
        if let Some((_, link)) = self.fleet.links.remove(&self.id) {
            link.lost.cancel();
        }
    }
}
