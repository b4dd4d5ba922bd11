//! The queue, and the choice of worker. A state machine with no I/O, no clock and no wire types:
//! tell it what happened, then ask it to [`decide`](Admission::decide).

mod ledger;
#[cfg(test)]
mod tests;

use std::{cmp::Reverse, collections::BTreeMap};

use plimsoll_plan::units::Tokens;

use self::ledger::Ledger;
pub use self::ledger::{Capacity, LeaseId, Report};

/// Later requests have higher ids.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(u64);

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
    TooLong { prompt: Tokens, max_context: Tokens },
    QueueFull { max_queue: usize },
}

#[derive(Debug)]
pub struct Admission {
    workers: BTreeMap<WorkerId, Ledger>,
    /// Prompt lengths, oldest request first.
    waiting: BTreeMap<RequestId, Tokens>,
    running: BTreeMap<RequestId, (Tokens, Placement)>,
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

    /// Whether any worker could run a prompt of this length, once it has room.
    pub fn check(&self, prompt: Tokens) -> Result<(), Refusal> {
        match self.workers.values().max_by_key(|ledger| ledger.capacity.max_context) {
            None => Err(Refusal::NoWorker),
            Some(largest) if largest.could_run(prompt) => Ok(()),
            Some(largest) => Err(Refusal::TooLong { prompt, max_context: largest.capacity.max_context }),
        }
    }

    pub fn enqueue(&mut self, prompt: Tokens) -> Result<RequestId, Refusal> {
        self.check(prompt)?;
        if self.waiting.len() >= self.max_queue {
            return Err(Refusal::QueueFull { max_queue: self.max_queue });
        }
        self.next_request += 1;
        self.waiting.insert(RequestId(self.next_request), prompt);
        Ok(RequestId(self.next_request))
    }

    /// The worker did not take the request, which gets its old place in the queue back.
    pub fn declined(&mut self, request: RequestId) {
        let Some((prompt, placement)) = self.running.remove(&request) else { return };
        if let Some(ledger) = self.workers.get_mut(&placement.worker) {
            ledger.release(placement.lease);
            ledger.doubt();
        }
        self.waiting.insert(request, prompt);
    }

    /// The request is over, whether it was waiting or running.
    pub fn ended(&mut self, request: RequestId) {
        self.waiting.remove(&request);
        if let Some((_, placement)) = self.running.remove(&request)
            && let Some(ledger) = self.workers.get_mut(&placement.worker)
        {
            ledger.release(placement.lease);
        }
    }

    /// Places each request that can start now on the least loaded worker with room, and refuses
    /// those whose last possible worker has left.
    ///
    /// A request that must wait closes every worker that could run it to later requests. Those
    /// workers therefore drain until it fits, and nothing starves.
    pub fn decide(&mut self) -> Vec<(RequestId, Result<Placement, Refusal>)> {
        let mut decisions = Vec::new();
        // Workers with a longer context than this are closed.
        let mut shortest_stuck = Tokens(usize::MAX);
        for (&request, &prompt) in &self.waiting {
            if let Err(refusal) = self.check(prompt) {
                decisions.push((request, Err(refusal)));
                continue;
            }
            let open = self.workers.iter_mut().filter(|(_, ledger)| !ledger.could_run(shortest_stuck));
            let roomy = open.filter(|(_, ledger)| ledger.could_run(prompt) && ledger.has_room_for(prompt));
            let Some((&worker, ledger)) =
                roomy.min_by_key(|(_, ledger)| (ledger.load(), Reverse(ledger.spare_tokens())))
            else {
                shortest_stuck = shortest_stuck.min(prompt);
                continue;
            };
            self.next_lease = self.next_lease.wrapping_add(1);
            let placement = Placement { worker, lease: LeaseId(self.next_lease) };
            ledger.book(placement.lease, prompt);
            self.running.insert(request, (prompt, placement));
            decisions.push((request, Ok(placement)));
        }
        for (request, _) in &decisions {
            self.waiting.remove(request);
        }
        decisions
    }
}
