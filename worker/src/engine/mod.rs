//! The step loop. One thread owns the device: it takes new sequences, runs a step, and reports.

pub mod batcher;
pub mod runner;
pub mod sampling;

use std::{
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::{Duration, Instant},
};

use plimsoll_plan::units::{Bytes, Pages, Tokens};
use tokio::sync::mpsc;

use self::{
    batcher::{Batcher, Job, Progress, Step},
    runner::Runner,
};
use crate::{Error, Result, device::Usage};

/// How often an idle engine reports, and how often a busy one asks the driver about memory.
const HEARTBEAT: Duration = Duration::from_millis(250);

/// A scheduler's booking for one sequence.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Lease(pub u64);

/// Who waits for a sequence. Dropping the receiver of `events` cancels it.
pub struct Client {
    pub lease: Lease,
    pub deadline: Option<Instant>,
    /// Has room for every event of its job, so the step loop never waits for a reader.
    events: mpsc::Sender<Event>,
}

impl Client {
    pub fn new(job: &Job, lease: Lease, deadline: Option<Instant>) -> (Self, mpsc::Receiver<Event>) {
        let (events, receiver) = mpsc::channel(job.max_length.saturating_sub(Tokens(job.tokens.len())).0 + 2);
        (Self { lease, deadline, events }, receiver)
    }

    fn tell(&self, event: Event) {
        // It can only fail if the client has left, which the next turn of the loop notices.
        let _ = self.events.try_send(event);
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Event {
    Accepted,
    Declined,
    Progress(Progress),
    DeadlineExceeded,
    OutOfMemory,
}

/// The engine's state between two steps.
#[derive(Debug, Clone, Default)]
pub struct Report {
    pub spare_pages: Pages,
    pub spare_sequences: usize,
    pub leases: Vec<Lease>,
    pub used_pages: Pages,
    pub kv_cache: Bytes,
    pub usage: Usage,
    pub preemptions: u64,
    pub counters: Counters,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Counters {
    pub reports: u64,
    pub accepted: u64,
    pub steps: u64,
    pub oom_recoveries: u64,
}

pub struct Engine {
    runner: Runner,
    batcher: Batcher<Client>,
    /// The planned step size, or less for a while after an allocation has failed.
    budget: Tokens,
    counters: Counters,
    last_measured: Option<(Instant, Usage)>,
}

impl Engine {
    pub fn new(runner: Runner) -> Self {
        let plan = runner.plan;
        let batcher = Batcher::new(plan.pages, plan.page_size, plan.step.sequences);
        Self { runner, batcher, budget: plan.step.tokens, counters: Counters::default(), last_measured: None }
    }

    /// Runs until `inbox` closes or the device fails.
    pub fn run(mut self, inbox: &Receiver<(Job, Client)>, mut publish: impl FnMut(Report)) -> Result<()> {
        loop {
            publish(self.report(Instant::now())?);
            let patience = if self.batcher.is_idle() { HEARTBEAT } else { Duration::ZERO };
            let first = match inbox.recv_timeout(patience) {
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
                received => received.ok(),
            };
            self.drop_unwanted(Instant::now());
            for (job, client) in first.into_iter().chain(inbox.try_iter()) {
                self.offer(job, client);
            }
            self.step()?;
        }
    }

    /// A scheduler admits by a report that may be stale, so the engine checks again.
    pub fn offer(&mut self, job: Job, client: Client) {
        if !self.batcher.has_room_for(&job) {
            return client.tell(Event::Declined);
        }
        client.tell(Event::Accepted);
        self.batcher.admit(job, client);
        self.counters.accepted += 1;
    }

    /// Frees the sequences whose clients have left or run out of time.
    pub fn drop_unwanted(&mut self, now: Instant) {
        self.batcher.retain(|client| {
            let late = client.deadline.is_some_and(|deadline| deadline <= now);
            if late {
                client.tell(Event::DeadlineExceeded);
            }
            !late && !client.events.is_closed()
        });
    }

    /// Schedules, runs and commits one step, if there is anything to do.
    pub fn step(&mut self) -> Result<()> {
        if self.batcher.is_idle() {
            return Ok(());
        }
        let step = self.batcher.schedule(self.budget);
        let (chunks, draws) = self.batcher.work(&step);
        match self.runner.step(&chunks, &draws) {
            Ok(picks) => {
                self.batcher.commit(step, picks, |client, progress| client.tell(Event::Progress(progress)));
                self.counters.steps += 1;
                self.budget = self.runner.plan.step.tokens.min(self.budget + Tokens(1 + self.budget.0 / 8));
                Ok(())
            }
            Err(Error::OutOfMemory(cause)) => self.recover(&step, &cause),
            Err(error) => Err(error),
        }
    }

    /// The plan leaves room for every step, so something else has taken memory.
    fn recover(&mut self, step: &Step, cause: &str) -> Result<()> {
        tracing::warn!("a step of {} ran out of memory: {cause}", step.tokens());
        if step.tokens() > Tokens(1) {
            self.budget = Tokens(step.tokens().0 / 2);
            self.counters.oom_recoveries += 1;
        } else {
            self.batcher.abandon(step).iter().for_each(|client| client.tell(Event::OutOfMemory));
        }
        self.runner.device.release_cached()
    }

    pub fn report(&mut self, now: Instant) -> Result<Report> {
        let (plan, device, pool) = (self.runner.plan, self.runner.device, self.batcher.pool());
        // On the CPU, a page costs nothing until it is first used.
        let kv_cache = if device.is_card() { plan.kv_cache() } else { plan.page_bytes * pool.touched().0 };
        let (at, usage) = match self.last_measured {
            Some((at, usage)) if now < at + HEARTBEAT && !self.batcher.is_idle() => (at, usage),
            _ => (now, device.usage(plan.weights + kv_cache)?),
        };
        self.last_measured = Some((at, usage));
        self.counters.reports += 1;
        Ok(Report {
            spare_pages: self.batcher.spare_pages(),
            spare_sequences: self.batcher.spare_sequences(),
            leases: self.batcher.clients().map(|client| client.lease).collect(),
            used_pages: plan.pages.saturating_sub(pool.free()),
            kv_cache,
            usage,
            preemptions: self.batcher.preemptions(),
            counters: self.counters,
        })
    }
}
