//! The queues, and the choice of a worker for each request.
//!
//! [`Admission`] is a state machine with no I/O, no clock and no wire types. Its caller tells it
//! what happened, and then asks it to [`decide`](Admission::decide). Times count from any fixed
//! moment.
//!
//! Each model has a `dispatcher`, which holds the model's `queue` and a `ledger` for each of its
//! `workers`. After every event, `scan` looks for a request that can start. On every tick,
//! `displacement` makes room for those that cannot.

mod affinity;
mod decision;
mod demand;
mod dispatcher;
mod displacement;
mod entry;
mod held_prompts;
mod ids;
mod ledger;
mod prefixes;
mod queue;
mod rank;
mod scan;
mod shared;
mod tenant_load;
mod tenants;
#[cfg(test)]
mod tests;
mod workers;

use std::{collections::BTreeMap, time::Duration};

use plimsoll_units::Pages;

pub use self::{
    decision::{Decision, Placement, Refusal, WaitReason},
    demand::{Capacity, Demand},
    dispatcher::Load,
    entry::{Arrival, ArrivalKind},
    ids::{LeaseId, ModelId, RequestId, TenantId, WorkerId},
    ledger::Report,
    prefixes::{Prefixes, PromptImage},
    tenant_load::TenantLoad,
    tenants::TenantLimits,
};
use self::{
    dispatcher::Dispatcher,
    entry::{Decline, RequestState},
    shared::{LeaseCounter, SharedState},
    tenants::Tenants,
};

/// How often [`Admission::tick`] should be called.
pub const TICK: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub struct Admission {
    dispatchers: BTreeMap<ModelId, Dispatcher>,
    shared: SharedState,
    stall_timeout: Duration,
    num_arrivals: u64,
}

impl Admission {
    /// Schedulers that share a worker must start far apart in `first_lease`.
    pub fn new(max_queue: usize, stall_timeout: Duration, first_lease: u64) -> Self {
        let shared = SharedState {
            tenants: Tenants::new(max_queue),
            leases: LeaseCounter::starting_at(first_lease),
            decisions: Vec::new(),
        };
        Self {
            dispatchers: BTreeMap::new(),
            shared,
            stall_timeout,
            num_arrivals: 0,
        }
    }

    pub fn load(&self, model: ModelId) -> Load {
        let dispatcher = self.dispatchers.get(&model);
        dispatcher.map(Dispatcher::load).unwrap_or_default()
    }

    /// The load of all models together.
    pub fn total(&self) -> Load {
        let mut total = Load::default();
        for load in self.dispatchers.values().map(Dispatcher::load) {
            total.waiting += load.waiting;
            total.running += load.running;
            total.workers += load.workers;
        }
        total
    }

    /// The load of every tenant that has had a request.
    pub fn tenant_loads(&self, now: Duration) -> BTreeMap<TenantId, TenantLoad> {
        tenant_load::count(self.dispatchers.values(), &self.shared.tenants, now)
    }

    /// Why a request waits. `None` if it is running or has ended.
    pub fn wait_reason(&self, request: RequestId, now: Duration) -> Option<WaitReason> {
        let dispatcher = self.dispatchers.get(&request.model)?;
        let entry = dispatcher.entries.get(&request)?;
        match entry.state {
            RequestState::Queued => Some(self.shared.tenants.wait_reason(entry.tenant, now)),
            RequestState::Unschedulable => Some(WaitReason::Unschedulable),
            RequestState::Running => None,
        }
    }

    pub fn worker_joined(&mut self, worker: WorkerId, capacity: Capacity, report: Report) {
        let dispatcher = self.dispatchers.entry(worker.0).or_default();
        dispatcher.worker_joined(worker, capacity, report);
    }

    pub fn worker_reported(&mut self, worker: WorkerId, report: Report) {
        if let Some(dispatcher) = self.dispatchers.get_mut(&worker.0) {
            dispatcher.worker_reported(worker, report);
        }
    }

    /// Stops placing requests on a worker. Those that it runs still count as running, until they
    /// end or are requeued.
    pub fn worker_left(&mut self, worker: WorkerId) {
        if let Some(dispatcher) = self.dispatchers.get_mut(&worker.0) {
            dispatcher.workers.remove(worker);
        }
    }

    /// The capacity of the model's worker with the longest context.
    pub fn largest(&self, model: ModelId) -> Option<Capacity> {
        self.dispatchers.get(&model)?.workers.largest().cloned()
    }

    /// Checks that some worker guarantees the context that a request needs, and has the memory for
    /// its images.
    pub fn check(&self, model: ModelId, demand: Demand) -> Result<(), Refusal> {
        let dispatcher = self.dispatchers.get(&model).ok_or(Refusal::NoWorker)?;
        dispatcher.workers.check(demand)
    }

    /// The refusal for a request that finds no memory, with the numbers of the worker that comes
    /// nearest to having enough.
    pub fn shortfall(&self, request: RequestId, demand: Demand) -> Refusal {
        match self.dispatchers.get(&request.model) {
            Some(dispatcher) => dispatcher.workers.shortfall(demand),
            None => Refusal::NoWorker,
        }
    }

    pub fn enqueue(&mut self, arrival: Arrival, now: Duration) -> Result<RequestId, Refusal> {
        self.check_arrival(&arrival, now)?;
        self.shared
            .tenants
            .set_limits(arrival.tenant, arrival.limits, now);
        self.num_arrivals += 1;
        let request = RequestId {
            arrival: self.num_arrivals,
            choice: 0,
            model: arrival.model,
        };
        if let Some(dispatcher) = self.dispatchers.get_mut(&request.model) {
            dispatcher.enqueue(request, arrival, now, &mut self.shared);
        }
        Ok(request)
    }

    /// Says what would become of a request that came now, and changes nothing. Returns the capacity
    /// of the worker that would take it, or `None` if it would wait.
    pub fn dry_run(&self, arrival: &Arrival, now: Duration) -> Result<Option<Capacity>, Refusal> {
        self.check_arrival(arrival, now)?;
        if !self.shared.tenants.may_run(arrival.tenant) {
            return Ok(None);
        }
        let dispatcher = self.dispatchers.get(&arrival.model);
        Ok(dispatcher.and_then(|dispatcher| dispatcher.dry_run(arrival, now)))
    }

    fn check_arrival(&self, arrival: &Arrival, now: Duration) -> Result<(), Refusal> {
        self.check(arrival.model, arrival.demand)?;
        let tenants = &self.shared.tenants;
        if arrival.kind == ArrivalKind::First {
            tenants.check_rate(arrival.tenant, arrival.limits, now)?;
        }
        if arrival.kind != ArrivalKind::NextInput {
            tenants.check_queue(arrival.tenant, arrival.limits)?;
        }
        Ok(())
    }

    /// Adds another choice of a request that was let in, at that request's position in the queue.
    pub fn fork(&mut self, first: RequestId, choice: u32, demand: Demand) -> RequestId {
        let request = RequestId { choice, ..first };
        if let Some(dispatcher) = self.dispatchers.get_mut(&request.model) {
            dispatcher.fork(first, request, demand, &mut self.shared);
        }
        request
    }

    /// Charges a request's tenant for one more token. The token clears a suspect, unless
    /// `stays_suspect` is set.
    pub fn generated(&mut self, request: RequestId, stays_suspect: bool, now: Duration) {
        if let Some(dispatcher) = self.dispatchers.get_mut(&request.model) {
            dispatcher.generated(request, stays_suspect, now, &mut self.shared);
        }
    }

    /// Gives a request that is off its worker its old position in the queue.
    pub fn requeue(&mut self, request: RequestId, demand: Demand) {
        if let Some(dispatcher) = self.dispatchers.get_mut(&request.model) {
            dispatcher.requeue(request, demand, &mut self.shared);
        }
    }

    /// Requeues a request that its worker has declined. `needed` is the number of pages that the
    /// worker wanted for it, or `None` if the worker did not say.
    pub fn declined(
        &mut self,
        request: RequestId,
        demand: Demand,
        needed: Option<Pages>,
        now: Duration,
    ) {
        // A worker that does not say is taken to share nothing.
        let needed = needed.unwrap_or(Pages(usize::MAX));
        let decline = Decline { at: now, needed };
        if let Some(dispatcher) = self.dispatchers.get_mut(&request.model) {
            dispatcher.declined(request, demand, decline, &mut self.shared);
        }
    }

    /// The leases that a running request's worker should preempt before it.
    pub fn outranked_leases(&self, request: RequestId) -> Vec<LeaseId> {
        let dispatcher = self.dispatchers.get(&request.model);
        let leases = dispatcher.and_then(|dispatcher| dispatcher.outranked_leases(request));
        leases.unwrap_or_default()
    }

    /// Notes that a request has lost its worker. Returns whether the request is excused, because
    /// the worker also ran a suspect, which takes the blame.
    pub fn excuse_loss(&mut self, request: RequestId) -> bool {
        let dispatcher = self.dispatchers.get_mut(&request.model);
        dispatcher.is_some_and(|dispatcher| dispatcher.excuse_loss(request))
    }

    /// Gives a tenant back what it was charged for a prompt that will not run.
    pub fn refund(&mut self, request: RequestId) {
        if let Some(dispatcher) = self.dispatchers.get_mut(&request.model) {
            dispatcher.refund(request, &mut self.shared);
        }
    }

    /// Forgets a request, whether it was waiting or running.
    pub fn ended(&mut self, request: RequestId) {
        if let Some(dispatcher) = self.dispatchers.get_mut(&request.model) {
            dispatcher.remove(request, &mut self.shared);
        }
    }

    /// Does what depends on time alone, and what takes too long to do after every event.
    pub fn tick(&mut self, now: Duration) {
        self.dispatchers
            .retain(|_, dispatcher| dispatcher.load() != Load::default());
        for dispatcher in self.dispatchers.values_mut() {
            dispatcher.report_stalls(now, self.stall_timeout, &mut self.shared);
            dispatcher.make_room(now, &mut self.shared);
        }
    }

    /// Places each request that can start now, and returns all the decisions since the last call.
    pub fn decide(&mut self, now: Duration) -> Vec<(RequestId, Decision)> {
        for dispatcher in self.dispatchers.values_mut() {
            dispatcher.decide(now, &mut self.shared);
        }
        std::mem::take(&mut self.shared.decisions)
    }
}
