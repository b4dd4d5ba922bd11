//! The step loop. One thread owns the device: it takes new sequences, runs a step, and reports.

pub mod batcher;
pub mod job;
pub mod runner;
pub mod sampling;
pub mod start;

mod client;
mod elastic;
mod expert_trades;
mod forward;
mod generation;
mod gpu_step;
mod host_cache;
mod offload;
mod prefill_budget;
mod probe;
mod recovery;
mod report;

use std::{
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::{Duration, Instant},
};

use plimsoll_plan::{StepLimits, options::EngineOptions};
use plimsoll_units::{Pages, Tokens};

use self::{
    batcher::{Batcher, ScheduledTile, Step},
    elastic::MemorySnapshot,
    host_cache::HostCache,
    job::Job,
    offload::Hysteresis,
    prefill_budget::PrefillBudget,
    recovery::{Attempt, Recovery},
    runner::Runner,
};
pub use self::{
    client::{Client, DeclineReason, Event, Lease},
    report::{Counters, Report},
};
use crate::{Error, Result, heartbeat};

/// An idle engine reports this often, and any engine asks the driver about memory this often.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub struct Engine {
    runner: Runner,
    batcher: Batcher<Client>,
    memory: MemorySnapshot,
    host_cache: HostCache,
    hysteresis: Hysteresis,
    /// Experts trade no places before this time.
    next_trade: Instant,
    recovery: Recovery,
    prefill_budget: PrefillBudget,
    counters: Counters,
    idle_release: Duration,
    idle_unload: Option<Duration>,
    /// This is `None` while there are sequences.
    idle_since: Option<Instant>,
}

impl Engine {
    pub fn new(mut runner: Runner, options: &EngineOptions, now: Instant) -> Result<Self> {
        let groups = &runner.plan.cache_groups;
        let batcher = Batcher::new(
            runner.plan.page_size,
            &groups.specs(),
            groups.state().pages(),
        );
        Ok(Self {
            batcher: batcher.with_draft_tokens(options.speculate.into()),
            prefill_budget: PrefillBudget::new(options.max_gap),
            memory: MemorySnapshot::take(&mut runner, now)?,
            host_cache: HostCache::new(now),
            hysteresis: Hysteresis::default(),
            next_trade: now,
            recovery: Recovery::default(),
            counters: Counters::default(),
            idle_release: options.idle_release,
            idle_unload: options.idle_unload,
            idle_since: None,
            runner,
        })
    }

    /// Runs until `inbox` closes, or fails with an error after which the device cannot be trusted.
    ///
    /// With each report, `publish` is told whether admission needs it at once. Sending every
    /// report at once would take cores from the step.
    pub fn run(
        mut self,
        inbox: &Receiver<(Job, Client)>,
        mut publish: impl FnMut(Report, bool),
    ) -> Result<()> {
        let mut last_headroom = None;
        let mut had_arrivals = false;
        loop {
            heartbeat::beat();
            let report = self.report();
            let headroom = Some(report.headroom());
            let is_urgent = headroom != last_headroom || had_arrivals || self.batcher.is_idle();
            last_headroom = headroom;
            publish(report, is_urgent);

            let timeout = if self.batcher.is_idle() {
                POLL_INTERVAL
            } else {
                Duration::ZERO
            };
            let arrivals = match inbox.recv_timeout(timeout) {
                Ok(first) => std::iter::once(first).chain(inbox.try_iter()).collect(),
                Err(RecvTimeoutError::Timeout) => Vec::new(),
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            };
            had_arrivals = !arrivals.is_empty();
            self.turn(arrivals, Instant::now())?;
        }
    }

    /// Drops cancelled sequences, admits or declines the arrivals, and runs a step if there is
    /// work.
    pub fn turn(
        &mut self,
        arrivals: impl IntoIterator<Item = (Job, Client)>,
        now: Instant,
    ) -> Result<()> {
        self.prefill_budget.turn_begins(now);
        self.batcher.retain(|client| client.still_waits(now));
        self.keep_snapshot_fresh(now)?;
        for (job, client) in arrivals {
            self.admit_or_decline(job, client);
        }

        let mut attempt = Attempt::Upkeep;
        match self.work(&mut attempt, now) {
            Err(Error::OutOfMemory(cause)) => self.recover(attempt, &cause, now),
            outcome => outcome,
        }
    }

    pub fn report(&mut self) -> Report {
        self.counters.reports += 1;
        let plan = &self.runner.plan;
        Report {
            spare_pages: self.spare_pages(),
            spare_sequences: self.spare_sequences(),
            leases: self.batcher.clients().map(|client| client.lease).collect(),
            usable_pages: self.pages_when_idle(),
            held_pages: self.batcher.pool().held(),
            cached_pages: self.batcher.pool().cached(),
            weights: self.runner.weights(),
            kv_cache: self.runner.cache().bytes(),
            offloaded: self.runner.offloaded(),
            offloaded_planned: plan.host_total(),
            placement: plan.placement.clone(),
            expert_hit_rate: self.runner.expert_reads().hit_rate(),
            host_cached_pages: self.batcher.pool().on_host(),
            host_cache: self.host_cache.bytes(plan),
            usage: self.memory.usage,
            preemptions: self.batcher.preemptions(),
            counters: self.counters,
        }
    }

    /// A scheduler admits by a report that may be stale, so the engine checks again.
    fn admit_or_decline(&mut self, mut job: Job, client: Client) {
        job.long_rope_after = self.runner.model.long_rope_after();
        let spare_pages = self.spare_pages();
        let is_forced = job.force_admit && spare_pages > Pages(0);
        let needed = self.batcher.cost_of(&job);
        if self.spare_sequences() == 0 {
            client.tell(Event::Declined(DeclineReason::NoSequenceSlot));
        } else if needed > spare_pages && !is_forced {
            client.tell(Event::Declined(DeclineReason::NoPages { needed }));
        } else {
            client.tell(Event::Accepted);
            let outranks = std::mem::take(&mut job.outranks);
            self.batcher
                .admit_ahead_of(job, client, |other| outranks.contains(&other.lease));
            self.counters.accepted += 1;
        }
    }

    /// Only an idle engine offers the pages that moving weights would free, because they are for
    /// one long sequence and not for a larger batch.
    fn spare_pages(&self) -> Pages {
        let pages = if self.batcher.is_idle() {
            self.pages_when_idle()
        } else {
            self.usable_pages()
        };
        self.recovery
            .cap_pool(pages)
            .saturating_sub(self.batcher.demand())
    }

    fn pages_when_idle(&self) -> Pages {
        self.usable_pages().max(self.memory.reachable_pages)
    }

    fn spare_sequences(&self) -> usize {
        self.memory
            .allowance
            .step
            .sequences
            .saturating_sub(self.batcher.clients().len())
    }

    /// `attempt` follows what is being done, for recovery after a failed allocation.
    fn work(&mut self, attempt: &mut Attempt, now: Instant) -> Result<()> {
        self.fit_placement(now)?;
        if !self.batcher.is_idle() {
            self.runner.load_weights()?;
        }
        self.trade_experts(now)?;
        self.fit_pool(now)?;
        if self.batcher.is_idle() {
            self.recovery = Recovery::default();
            return self.release_when_idle(now);
        }
        self.idle_since = None;
        self.run_step(attempt, now)
    }

    fn run_step(&mut self, attempt: &mut Attempt, now: Instant) -> Result<()> {
        let limits = self.limit_step()?;
        let host_limits = self.host_cache.limits_for_step(&self.runner.plan, now);
        self.batcher.pool().set_host_limits(host_limits);
        let step = self.batcher.schedule(limits);
        self.carry_out_transfers()?;
        if step.tokens() == Tokens(0) {
            // A resize has preempted the oldest sequence, whose window needs more pages to prefill
            // than it did to decode. The next turn finds those, or hands the sequence back.
            return Ok(());
        }
        for &ScheduledTile {
            sequence_index,
            ref tile,
        } in &step.tiles
        {
            *attempt = Attempt::Tile { sequence_index };
            tile.encode(|pixels| self.runner.encode(pixels))?;
            self.counters.tiles += 1;
        }

        *attempt = if step.is_indivisible {
            Attempt::IndivisibleStep
        } else {
            Attempt::Step(step.tokens())
        };
        if self.runner.model.pooler.is_some() {
            self.pool(step)?;
        } else {
            self.generate(step, now)?;
        }
        self.counters.steps += 1;
        self.recovery.step_succeeded(now);
        Ok(())
    }

    fn generate(&mut self, step: Step, now: Instant) -> Result<()> {
        let (chunks, requests) = self.batcher.model_inputs(&step);
        let will_repeat = self.batcher.will_repeat(&step);
        let sampled = self.runner.step_ahead_if(will_repeat, &chunks, &requests)?;

        if step.has_prefill && step.tiles.is_empty() {
            self.prefill_budget.time_step(step.tokens(), now);
        }
        self.batcher.commit(step, sampled, Client::tell_progress);
        Ok(())
    }

    fn pool(&mut self, step: Step) -> Result<()> {
        let (chunks, _) = self.batcher.model_inputs(&step);
        let vectors = self.runner.pool(&chunks)?;
        self.batcher
            .commit_pooled(step, vectors, Client::tell_progress);
        Ok(())
    }

    /// Sizes the runner's workspace for what memory allows, and returns the next step's limits.
    fn limit_step(&mut self) -> Result<StepLimits> {
        let planned = self.memory.allowance.step;
        let max_tokens = self.recovery.cap_step(planned.tokens);
        let allowed = self.runner.plan.step_for(max_tokens, planned);
        self.runner.limit_steps(allowed)?;

        let num_decoding = self.batcher.num_decoding();
        let tokens = if self.runner.has_step_ahead() && num_decoding > 0 {
            // Prompts wait one step, so that the decode step which the GPU has started is kept.
            Tokens(num_decoding).min(max_tokens)
        } else {
            self.prefill_budget.limit(max_tokens, num_decoding)
        };
        Ok(StepLimits { tokens, ..allowed })
    }
}
