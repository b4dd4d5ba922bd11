//! The pool's size: it grows with demand, shrinks for other processes, and goes back when idle.

use std::time::Instant;

use plimsoll_plan::{Allowance, MemoryPlan};
use plimsoll_units::{Bytes, Pages, Tokens};

use super::{DeclineReason, Engine, Event, POLL_INTERVAL, host_cache::HostCache, runner::Runner};
use crate::{Result, device::Usage};

/// The pool's first size is the least of these two and a quarter of its largest size. That is the
/// room which cached prefixes have under a light load, until one of them is missed.
const INITIAL_TOKENS: Tokens = Tokens(8192);
const INITIAL_BYTES: Bytes = Bytes::mib(256);

/// What the devices had at one moment, and what the plan makes of that.
pub(super) struct MemorySnapshot {
    taken_at: Instant,
    pub usage: Usage,
    /// What tensors can have of each device, with half of its margin and with none of it.
    pub free: Vec<Bytes>,
    pub free_beside_margin: Vec<Bytes>,
    /// The pool may use half of the safety margin, so that a small late allocation by the driver
    /// does not cost it a page.
    pub allowance: Allowance,
    /// The pool's size if it used the whole margin. Only a larger pool must shrink, so that a
    /// small change in free memory does not resize it.
    pub max_tolerated: Pages,
    /// The most pages that a sequence could have, if other models and its own weights left the GPU
    /// for it.
    pub reachable_pages: Pages,
    /// The pool's size if there were no other models.
    pub pages_alone: Pages,
    /// See [`WorkerPlan::shortfall`](plimsoll_plan::WorkerPlan::shortfall).
    pub shortfall: Bytes,
}

impl MemorySnapshot {
    /// `budget` is the most that the model may claim, if it shares its device with others.
    pub fn take(runner: &mut Runner, budget: Option<Bytes>, now: Instant) -> Result<Self> {
        let usages = runner.measure_each()?;
        let plan = &runner.plan;
        let within_budget = |part_of| {
            let mut free = free_with(&usages, plan, part_of);
            if let Some(budget) = budget {
                free[0] = free[0].min(budget + plan.beyond_claim());
            }
            free
        };
        let free = within_budget(|margin| margin / 2);
        let allowance = plan.allowance(&free);
        let with_whole_margin = plan.allowance(&within_budget(|margin| margin));

        let alone = free_with(&usages, plan, |margin| margin / 2);
        let with_offload = runner.plans.roomiest(&alone).allowance(&alone).pages;
        let for_one_sequence = with_offload.min(runner.plans.context_pages());
        Ok(Self {
            taken_at: now,
            free,
            free_beside_margin: within_budget(|_| Bytes(0)),
            allowance,
            max_tolerated: with_whole_margin.pages.max(allowance.pages),
            reachable_pages: for_one_sequence.max(allowance.pages),
            pages_alone: plan.allowance(&alone).pages,
            shortfall: runner.plans.shortfall(&alone),
            usage: usages.into_iter().sum(),
        })
    }
}

/// What tensors can have of each device, if they may use this part of its margin.
fn free_with(usages: &[Usage], plan: &MemoryPlan, part_of: fn(Bytes) -> Bytes) -> Vec<Bytes> {
    let devices = usages.iter().zip(&plan.shares);
    devices
        .map(|(usage, share)| {
            usage
                .permitted
                .min(usage.obtainable + part_of(share.margin))
        })
        .collect()
}

impl Engine {
    pub(super) fn keep_snapshot_fresh(&mut self, now: Instant) -> Result<()> {
        if self.batcher.is_idle() || now >= self.memory.taken_at + POLL_INTERVAL {
            self.take_snapshot(now)?;
        }
        Ok(())
    }

    pub(super) fn take_snapshot(&mut self, now: Instant) -> Result<()> {
        let earlier_workspace = self.memory.allowance.workspace;
        self.memory = MemorySnapshot::take(&mut self.runner, self.budget, now)?;
        if self.memory.allowance.workspace < earlier_workspace {
            // The larger workspace is still held, by the runner or in the allocator's cache.
            self.runner.release_workspace()?;
        }
        Ok(())
    }

    /// Who keeps the engine from having all that it planned for.
    pub(super) fn rival(&self) -> &'static str {
        if self.memory.allowance.pages < self.memory.pages_alone {
            "another model"
        } else {
            "another process"
        }
    }

    /// The pages that the pool has, or could grow to with the weights where they are.
    pub(super) fn usable_pages(&self) -> Pages {
        self.memory.allowance.pages.max(self.batcher.pool().size())
    }

    /// Afterwards the first sequence in rank, if there still is one, fits the pool.
    pub(super) fn fit_pool(&mut self, now: Instant) -> Result<()> {
        if self.wanted_size() > self.batcher.pool().size() {
            self.take_snapshot(now)?;
        }
        self.hand_back_too_large();
        let size = self.batcher.pool().size();
        let wanted = self.wanted_size();
        if wanted == size {
            return Ok(());
        }
        if wanted < size {
            let tokens = self.runner.plan.cache_cost.tokens_in(wanted);
            tracing::info!(
                "{} needs memory, so the KV cache shrinks to {tokens}",
                self.rival()
            );
        }
        self.resize(wanted, now)
    }

    pub(super) fn hand_back_too_large(&mut self) {
        for client in self.batcher.remove_larger_than(self.usable_pages()) {
            client.tell(Event::Declined(DeclineReason::OutOfMemory));
        }
    }

    fn wanted_size(&self) -> Pages {
        let size = self.batcher.pool().size();
        // A sequence with recurrent state leaves two snapshots, each half of what it holds for that.
        let snapshots = self.runner.plan.cache_cost.state_pages() * self.batcher.clients().len();
        let demand = self.batcher.demand() + snapshots;
        // The first sequence always gets its pages, because its end is what ends the pressure.
        let allowed = self.recovery.cap_pool(self.memory.allowance.pages);
        let allowed = allowed.max(self.batcher.first_need());
        if size > self.memory.max_tolerated {
            return allowed;
        }
        // Prompts that never come again must not fill the GPU, but one that does is worth room.
        if demand <= size && !self.batcher.pool().has_missed_a_prefix() {
            return size;
        }
        let wanted = (demand * 2).max(size + size / 2).max(self.initial_size());
        wanted.min(allowed).max(size) // Growing never shrinks the pool.
    }

    fn initial_size(&self) -> Pages {
        let plan = &self.runner.plan;
        let by_tokens = plan.cache_cost.pages_holding(INITIAL_TOKENS);
        let by_bytes = Pages((INITIAL_BYTES.0 / plan.page_bytes.0) as usize);
        by_tokens.min(by_bytes).min(plan.pages / 4)
    }

    /// Whatever happens, the pool and the KV cache agree afterwards.
    pub(super) fn resize(&mut self, pages: Pages, now: Instant) -> Result<()> {
        let limits = HostCache::limits_for_resize(&self.runner.plan);
        self.batcher.pool().set_host_limits(limits);
        let moves = self.batcher.resize(pages.min(self.batcher.pool().size()));
        self.carry_out_transfers()?;
        let outcome = self.runner.resize_cache(&moves, pages);
        // This only grows the pool, so no page moves. But if a layer was lost, the KV cache has no
        // pages, and this preempts every sequence.
        let _no_moves = self.batcher.resize(pages.min(self.runner.cache().pages()));
        self.batcher.pool().cancel_saves();
        self.take_snapshot(now)?;
        outcome
    }

    /// Copies the pages that the pool has evicted to the host, and those that it has restored back.
    pub(super) fn carry_out_transfers(&mut self) -> Result<()> {
        let transfers = self.batcher.pool().take_transfers();
        self.host_cache
            .carry_out(transfers, self.runner.paged_layers())
    }

    /// Gives memory back once the engine has been idle for as long as the flags say.
    pub(super) fn release_when_idle(&mut self, now: Instant) -> Result<()> {
        let idle_for = now.duration_since(*self.idle_since.get_or_insert(now));
        let has_weights = self.runner.weights() > Bytes(0);
        let unloads = has_weights && self.idle_unload.is_some_and(|after| idle_for >= after);
        let cache_bytes = self.runner.cache().bytes();
        let holds_memory = cache_bytes > Bytes(0) || self.runner.has_workspace();
        if holds_memory && (unloads || idle_for >= self.idle_release) {
            tracing::info!("idle: giving back the KV cache's {cache_bytes}");
            self.runner.release_workspace()?;
            self.resize(Pages(0), now)?;
        }
        if unloads {
            tracing::info!("idle: unloading {} of weights", self.runner.weights());
            self.runner.unload_weights()?;
            self.take_snapshot(now)?;
        }
        Ok(())
    }
}
