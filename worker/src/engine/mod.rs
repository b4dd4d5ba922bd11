//! The step loop. One thread owns the device: it takes new sequences, runs a step, and reports. Each
//! model has an [`Engine`], and [`models`] gives them their turns.

pub mod batcher;
pub mod job;
pub mod models;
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
mod sharing;

use std::time::{Duration, Instant};

use plimsoll_plan::{StepLimits, options::EngineOptions};
use plimsoll_units::{Bytes, Pages, Tokens};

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
use crate::{Error, Result};

/// An idle engine reports this often, and any engine asks the driver about memory this often.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Preemptions come in bursts, so the log has a line for them at most this often.
const PREEMPTION_LOG_INTERVAL: Duration = Duration::from_secs(10);

pub struct Engine {
    runner: Runner,
    batcher: Batcher<Client>,
    memory: MemorySnapshot,
    /// The most that the model may claim of a device that it shares with others.
    budget: Option<Bytes>,
    /// Whether new sequences are declined, so that another model can have its turn.
    is_yielding: bool,
    host_cache: HostCache,
    hysteresis: Hysteresis,
    /// Experts trade no places before this time.
    next_trade: Instant,
    recovery: Recovery,
    prefill_budget: PrefillBudget,
    counters: Counters,
    /// The preemptions that the log has told of, and when it may next.
    logged_preemptions: u64,
    next_preemption_log: Instant,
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
            memory: MemorySnapshot::take(&mut runner, None, now)?,
            budget: None,
            is_yielding: false,
            host_cache: HostCache::new(now),
            hysteresis: Hysteresis::default(),
            next_trade: now,
            recovery: Recovery::default(),
            counters: Counters::default(),
            logged_preemptions: 0,
            next_preemption_log: now,
            idle_release: options.idle_release,
            idle_unload: options.idle_unload,
            idle_since: None,
            runner,
        })
    }

    /// Drops cancelled sequences, admits or declines the arrivals, and runs a step if there is
    /// work.
    pub fn turn(
        &mut self,
        arrivals: impl IntoIterator<Item = (Job, Client)>,
        now: Instant,
    ) -> Result<()> {
        self.prefill_budget.turn_begins(now);
        self.take_in(arrivals, now)?;
        let mut attempt = Attempt::Upkeep;
        match self.work(&mut attempt, now) {
            Err(Error::OutOfMemory(cause)) => self.recover(attempt, &cause, now)?,
            outcome => outcome?,
        }
        self.log_preemptions(now);
        Ok(())
    }

    /// The part of a turn that needs no weights.
    fn take_in(
        &mut self,
        arrivals: impl IntoIterator<Item = (Job, Client)>,
        now: Instant,
    ) -> Result<()> {
        self.batcher.retain(|client| client.still_waits(now));
        self.keep_snapshot_fresh(now)?;
        for (job, client) in arrivals {
            self.admit_or_decline(job, client);
        }
        Ok(())
    }

    fn log_preemptions(&mut self, now: Instant) {
        let count = self.batcher.preemptions() - self.logged_preemptions;
        if count > 0 && now >= self.next_preemption_log {
            tracing::info!(
                "{count} sequence(s) were preempted, because the KV cache had no room for them all; \
                 --kv-cache-dtype or --quantize would give it more"
            );
            self.logged_preemptions += count;
            self.next_preemption_log = now + PREEMPTION_LOG_INTERVAL;
        }
    }

    pub fn report(&self) -> Report {
        let plan = &self.runner.plan;
        Report {
            spare_pages: self.spare_pages(),
            spare_sequences: self.spare_sequences(),
            leases: self.batcher.clients().map(|client| client.lease).collect(),
            usable_pages: self.pages_when_idle(),
            pages_alone: self.pages_when_idle().max(self.memory.pages_alone),
            missing: self.memory.shortfall,
            max_sequences: self.memory.allowance.step.sequences,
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
            loads: self.runner.loads,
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
        if self.is_yielding {
            return 0;
        }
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
            self.runner.load_weights(&|_| Ok(()))?;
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
