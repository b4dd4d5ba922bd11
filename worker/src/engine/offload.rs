//! Moves weights to the host when a long sequence or another process needs the GPU, and brings
//! them back when there is room.
//!
//! Only the longest sequence counts, and not the batch, because preempting a sequence costs less
//! than running weights on the CPU.

use std::time::{Duration, Instant};

use plimsoll_plan::MemoryPlan;
use plimsoll_units::Pages;

use super::{Engine, host_cache::HostCache};
use crate::{Error, Result};

/// Weights come back once there has been room for them for this long. The time doubles, up to the
/// longest, whenever they must leave again within `SOON`.
const SHORTEST_WAIT: Duration = Duration::from_secs(2);
const LONGEST_WAIT: Duration = Duration::from_secs(32);
const SOON: Duration = Duration::from_secs(60);
/// Weights leave until a sequence has room to grow by an eighth. They come back only if that leaves
/// it room to grow by a quarter, so a sequence at the edge does not move them to and fro.
const ROOM_AFTER_LEAVING: usize = 8;
const ROOM_AFTER_RETURNING: usize = 4;

pub(super) struct Hysteresis {
    wait: Duration,
    has_room_since: Option<Instant>,
    last_return: Option<Instant>,
}

impl Default for Hysteresis {
    fn default() -> Self {
        Self {
            wait: SHORTEST_WAIT,
            has_room_since: None,
            last_return: None,
        }
    }
}

impl Hysteresis {
    fn note_no_room(&mut self) {
        self.has_room_since = None;
    }

    /// Notes that there is room for weights to return, and says whether they may.
    fn may_return(&mut self, now: Instant) -> bool {
        let since = *self.has_room_since.get_or_insert(now);
        let has_waited = now.duration_since(since) >= self.wait;
        if has_waited {
            self.last_return = Some(now);
        }
        has_waited
    }

    /// Notes that weights had to leave, or could not return.
    fn note_setback(&mut self, now: Instant) {
        self.has_room_since = None;
        match self.last_return.take() {
            Some(then) if now < then + SOON => self.wait = (self.wait * 2).min(LONGEST_WAIT),
            Some(_) => self.wait = SHORTEST_WAIT,
            None => {}
        }
    }
}

impl Engine {
    /// Afterwards the KV cache can hold the longest sequence, if any placement lets it.
    pub(super) fn fit_placement(&mut self, now: Instant) -> Result<()> {
        if self.runner.plans.levels().len() == 1 {
            return Ok(());
        }
        if self.lacks_room() {
            // A move is costly, so it rests on a fresh measurement.
            self.take_snapshot(now)?;
        }
        if self.lacks_room() {
            self.make_room(now)
        } else {
            self.return_weights(now)
        }
    }

    /// The pages with which no weights need leave for the longest sequence, and those that have left
    /// may return.
    pub(super) fn comfortable_need(&self) -> Pages {
        self.need_with_room(ROOM_AFTER_RETURNING)
    }

    /// Chooses where weights that are not loaded will go. Nothing moves, so nothing need wait.
    pub(super) fn place_unloaded(&mut self, now: Instant) -> Result<()> {
        let plan = self.plan_with_room();
        if plan.placement != self.runner.plan.placement {
            self.runner.move_to(plan.clone())?;
        }
        self.take_snapshot(now)
    }

    /// The pages of the longest sequence that any placement could hold.
    fn longest_need(&self) -> Pages {
        let needs = self.batcher.needs();
        let possible = needs.filter(|&need| need <= self.memory.reachable_pages);
        possible.max().unwrap_or_default()
    }

    /// That need, and one part in `fraction` more.
    fn need_with_room(&self, fraction: usize) -> Pages {
        let need = self.longest_need();
        let longest_context = self.runner.plans.context_pages();
        (need + need / fraction).min(longest_context).max(need)
    }

    fn lacks_room(&self) -> bool {
        let tolerated = self.memory.max_tolerated;
        let kept = self.batcher.pool().size().min(tolerated);
        tolerated < self.runner.plans.least_pages
            || self.longest_need() > self.memory.allowance.pages.max(kept)
    }

    /// The least offload that gives the longest sequence room.
    fn plan_with_room(&self) -> &MemoryPlan {
        let plans = &self.runner.plans;
        let free = &self.memory.free;
        plans
            .holding(self.need_with_room(ROOM_AFTER_LEAVING), free)
            .or_else(|| plans.holding(self.longest_need(), free))
            .unwrap_or_else(|| plans.roomiest(free))
    }

    fn make_room(&mut self, now: Instant) -> Result<()> {
        let need = self.longest_need();
        let plan = self.plan_with_room().clone();
        if plan.placement == self.runner.plan.placement {
            return Ok(());
        }

        let current = &self.runner.plan;
        let cause = if need > current.pages {
            format!(
                "a sequence needs room for {}",
                current.cache_cost.longest_sequence(need)
            )
        } else {
            format!("{} needs memory", self.rival())
        };
        self.hysteresis.note_setback(now);
        self.move_to(plan, &cause, now)
    }

    fn return_weights(&mut self, now: Instant) -> Result<()> {
        let Some(plan) = self.next_return().cloned() else {
            self.hysteresis.note_no_room();
            return Ok(());
        };
        if !self.hysteresis.may_return(now) {
            return Ok(());
        }
        match self.move_to(plan, "the GPU has room again", now) {
            Err(Error::OutOfMemory(cause)) => {
                tracing::warn!(
                    "an allocation failed, so weights stay on the host for now: {cause}"
                );
                self.counters.oom_recoveries += 1;
                self.hysteresis.note_setback(now);
                self.runner.device.release_cached()?;
                self.take_snapshot(now)
            }
            outcome => outcome,
        }
    }

    /// Feed-forward parts return one at a time, so that steps can run between them. Whole layers
    /// return together, because each such move empties the KV cache.
    fn next_return(&self) -> Option<&MemoryPlan> {
        let plans = &self.runner.plans;
        let current = self.runner.plan.placement.level();
        let wanted = self.comfortable_need();
        let goal = &plans
            .holding(wanted, &self.memory.free_beside_margin)?
            .placement;
        plans.levels().iter().rfind(|plan| {
            let is_on_the_way = (goal.level()..current).contains(&plan.placement.level());
            is_on_the_way && plan.placement.stages() == goal.stages()
        })
    }

    /// After an error, the weights are where they were.
    fn move_to(&mut self, plan: MemoryPlan, cause: &str, now: Instant) -> Result<()> {
        let started = Instant::now();
        let keeps_cache = plan.placement.stages() == self.runner.plan.placement.stages();
        let size = self.batcher.pool().size();
        // Otherwise every sequence is preempted, and resumes from its pages' copies on the host.
        let kept = if keeps_cache {
            size.min(plan.allowance(&self.memory.free).pages)
        } else {
            Pages(0)
        };
        if kept < size {
            self.resize(kept, now)?;
        }
        // Weights have a better claim to the host's memory than cached prefixes have.
        let limits = HostCache::limits_for_resize(&plan);
        self.batcher.pool().set_host_limits(limits);
        self.carry_out_transfers()?;

        self.runner.move_to(plan)?;
        self.counters.weight_moves += 1;
        tracing::info!(
            "{cause}, so weights moved in {} ms, and the host now has {}",
            started.elapsed().as_millis(),
            self.runner.plan.placement
        );
        self.take_snapshot(now)
    }
}
