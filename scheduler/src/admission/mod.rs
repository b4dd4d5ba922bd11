//! The queue, and the choice of worker. A state machine with no I/O, no clock and no wire types:
//! tell it what happened, then ask it to [`decide`](Admission::decide).

mod ledger;
#[cfg(test)]
mod tests;

use std::{cmp::Reverse, collections::BTreeMap, ops::RangeInclusive};

use plimsoll_plan::units::{Bytes, Tokens};

use self::ledger::Ledger;
pub use self::ledger::{Capacity, Demand, LeaseId, Report};

/// One choice of a request. Later requests have higher ids.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId {
    arrival: u64,
    choice: usize,
}

impl RequestId {
    fn siblings(self) -> RangeInclusive<Self> {
        Self { choice: 0, ..self }..=Self { choice: usize::MAX, ..self }
    }
}

/// One connection to a worker. A worker that comes back gets a new id.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WorkerId(pub u64);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Placement {
    pub worker: WorkerId,
    pub lease: LeaseId,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    NoWorker,
    TooLong {
        prompt: Tokens,
        largest: Capacity,
    },
    /// No worker with the context for it has more than this for images.
    ImagesTooLarge {
        available: Bytes,
    },
    NoMemory {
        needed: Bytes,
        available: Bytes,
    },
    QueueFull {
        max_queue: usize,
    },
}

#[derive(Debug, Clone)]
pub struct Admission {
    workers: BTreeMap<WorkerId, Ledger>,
    /// Oldest first.
    waiting: BTreeMap<RequestId, Demand>,
    running: BTreeMap<RequestId, Placement>,
    max_queue: usize,
    next_request: u64,
    next_lease: u64,
}

impl Admission {
    /// Schedulers that share a worker must start far apart in `first_lease`.
    pub fn new(max_queue: usize, first_lease: u64) -> Self {
        let (workers, waiting, running) = Default::default();
        Self { workers, waiting, running, max_queue, next_request: 0, next_lease: first_lease }
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    pub fn worker_joined(&mut self, worker: WorkerId, capacity: Capacity, report: Report) {
        self.workers.insert(worker, Ledger::new(capacity, report));
    }

    pub fn worker_reported(&mut self, worker: WorkerId, report: Report) {
        if let Some(ledger) = self.workers.get_mut(&worker) {
            ledger.update(report);
        }
    }

    pub fn worker_left(&mut self, worker: WorkerId) {
        self.workers.remove(&worker);
    }

    /// The worker with the longest context.
    pub fn largest(&self) -> Option<Capacity> {
        self.workers.values().map(|ledger| ledger.capacity).max_by_key(|capacity| capacity.max_context)
    }

    /// Whether any worker guarantees the context that a request needs, and has the memory for its images.
    pub fn check(&self, demand: Demand) -> Result<(), Refusal> {
        let (largest, capacities) =
            (self.largest().ok_or(Refusal::NoWorker)?, self.workers.values().map(|ledger| ledger.capacity));
        match capacities
            .filter(|capacity| demand.context <= capacity.max_context)
            .map(|capacity| capacity.images)
            .max()
        {
            Some(available) if demand.images <= available => Ok(()),
            Some(available) => Err(Refusal::ImagesTooLarge { available }),
            None => Err(Refusal::TooLong { prompt: demand.tokens, largest }),
        }
    }

    /// What keeps a waiting request from running, other than the requests before it.
    pub fn obstacle(&self, demand: Demand) -> Option<Refusal> {
        (!self.workers.values().any(|ledger| ledger.could_run(demand))).then(|| self.shortfall(demand))
    }

    /// The numbers of the worker that comes nearest to having memory for a request.
    pub fn shortfall(&self, demand: Demand) -> Refusal {
        let large_enough = self.workers.values().filter(|ledger| ledger.capacity.allows(demand));
        large_enough.max_by_key(|ledger| ledger.usable_bytes()).map_or(Refusal::NoWorker, |ledger| {
            Refusal::NoMemory {
                needed: ledger.capacity.bytes_to_run(demand, 1),
                available: ledger.usable_bytes(),
            }
        })
    }

    pub fn enqueue(&mut self, demand: Demand) -> Result<RequestId, Refusal> {
        self.check(demand)?;
        if self.waiting.len() >= self.max_queue {
            return Err(Refusal::QueueFull { max_queue: self.max_queue });
        }
        self.next_request += 1;
        let request = RequestId { arrival: self.next_request, choice: 0 };
        self.waiting.insert(request, demand);
        Ok(request)
    }

    /// Adds another choice of a request that was let in, at that request's place in the queue.
    pub fn fork(&mut self, first: RequestId, choice: usize, demand: Demand) -> RequestId {
        let request = RequestId { choice, ..first };
        self.waiting.insert(request, demand);
        request
    }

    /// What would become of a request that came now: the worker that would take it, or `None` if
    /// it would wait. It is found by admitting the request to a copy.
    pub fn rehearse(&self, demand: Demand) -> Result<Option<Capacity>, Refusal> {
        let mut copy = self.clone();
        let request = copy.enqueue(demand)?;
        let placement = copy.decide().into_iter().find(|(placed, _)| *placed == request);
        Ok(placement.and_then(|(_, placement)| Some(self.workers.get(&placement.worker)?.capacity)))
    }

    /// The worker did not take the request, or handed it back. It gets its old place in the queue.
    pub fn declined(&mut self, request: RequestId, demand: Demand) {
        if let Some(ledger) = self.release(request) {
            ledger.doubt();
        }
        self.waiting.insert(request, demand);
    }

    /// The request is over, whether it was waiting or running.
    pub fn ended(&mut self, request: RequestId) {
        self.waiting.remove(&request);
        self.release(request);
    }

    fn release(&mut self, request: RequestId) -> Option<&mut Ledger> {
        let placement = self.running.remove(&request)?;
        let ledger = self.workers.get_mut(&placement.worker)?;
        ledger.release(placement.lease);
        Some(ledger)
    }

    /// Places each request that can start now on a worker with room: one that has its prompt's pages,
    /// or else the least loaded.
    ///
    /// A request that must wait closes every worker that could run it to later requests. Those
    /// workers therefore drain until it fits, and nothing starves.
    pub fn decide(&mut self) -> Vec<(RequestId, Placement)> {
        let mut open: Vec<_> = self.workers.iter_mut().collect();
        let mut placements = Vec::new();
        for (&request, &demand) in &self.waiting {
            if open.is_empty() {
                break;
            }
            let has_sibling =
                |worker| self.running.range(request.siblings()).any(|(_, placed)| placed.worker == worker);
            let on = |worker| if has_sibling(worker) { demand } else { demand.alone() };
            let roomy = open
                .iter_mut()
                .filter(|(worker, ledger)| ledger.could_run(demand) && ledger.has_room_for(on(**worker)));
            let Some((worker, ledger)) = roomy.min_by_key(|(worker, ledger)| {
                (!has_sibling(**worker), ledger.load(), Reverse(ledger.spare_tokens()))
            }) else {
                open.retain(|(_, ledger)| !ledger.could_run(demand));
                continue;
            };
            self.next_lease = self.next_lease.wrapping_add(1);
            let placement = Placement { worker: **worker, lease: LeaseId(self.next_lease) };
            ledger.book(placement.lease, on(**worker));
            self.running.insert(request, placement);
            placements.push((request, placement));
        }
        for (request, _) in &placements {
            self.waiting.remove(request);
        }
        placements
    }
}
