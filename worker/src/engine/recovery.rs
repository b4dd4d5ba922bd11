//! What to do when an allocation fails although the plan left room for it.
//!
//! Each failure in a row takes the next remedy:
//!
//! 1. Empty libtorch's cache.
//! 2. Drop the cached prefixes and shrink the pool.
//! 3. Halve the step.
//! 4. Preempt a sequence.
//! 5. Hand a sequence back to its scheduler.
//!
//! A shorter step does not make an image tile smaller, so a sequence whose tile still fails after
//! the second remedy is handed back at once.

use std::time::{Duration, Instant};

use plimsoll_units::{Pages, Tokens};

use super::{DeclineReason, Engine, Event};
use crate::{Error, Result};

/// A pool that was shrunk after a failure stays that small for this long.
const POOL_CAP_DURATION: Duration = Duration::from_secs(5);

/// What the engine was doing when an allocation failed.
#[derive(Clone, Copy)]
pub(super) enum Attempt {
    /// Resizing the pool, or loading the weights.
    Upkeep,
    /// Encoding an image tile.
    Tile {
        sequence_index: usize,
    },
    Step(Tokens),
    /// A step that cannot be halved, although it has several tokens.
    IndivisibleStep,
}

#[derive(Default)]
pub(super) struct Recovery {
    failures_in_a_row: usize,
    /// The most tokens in a step. This grows back with each step that succeeds.
    step_cap: Option<Tokens>,
    pool_cap: Option<PoolCap>,
}

#[derive(Clone, Copy)]
struct PoolCap {
    pages: Pages,
    until: Instant,
}

impl Recovery {
    pub fn cap_step(&self, planned: Tokens) -> Tokens {
        self.step_cap.map_or(planned, |cap| cap.min(planned))
    }

    pub fn cap_pool(&self, pages: Pages) -> Pages {
        self.pool_cap.map_or(pages, |cap| cap.pages.min(pages))
    }

    pub fn step_succeeded(&mut self, now: Instant) {
        self.failures_in_a_row = 0;
        self.step_cap = self.step_cap.map(|cap| cap + cap / 8 + Tokens(1));
        self.pool_cap = self.pool_cap.filter(|cap| now < cap.until);
    }
}

impl Engine {
    pub(super) fn recover(&mut self, attempt: Attempt, cause: &str, now: Instant) -> Result<()> {
        self.counters.oom_recoveries += 1;
        self.recovery.failures_in_a_row += 1;
        self.runner.device.release_cached()?;
        self.take_snapshot(now)?;
        let remedy = self.apply_remedy(attempt, now)?;
        tracing::warn!("an allocation failed, so the worker {remedy}: {cause}");
        Ok(())
    }

    /// Returns what it did, for the log.
    fn apply_remedy(&mut self, attempt: Attempt, now: Instant) -> Result<&'static str> {
        let remedy = match (self.recovery.failures_in_a_row, attempt) {
            (1, _) => return Ok("emptied the allocator's cache"),
            (2, _) => "dropped cached prefixes and shrank the KV cache",
            (_, Attempt::Tile { sequence_index }) => self.hand_back(sequence_index),
            (_, Attempt::Step(tokens)) if tokens > Tokens(1) => {
                self.recovery.step_cap = Some(tokens / 2);
                return Ok("halved the step");
            }
            _ => {
                if self.batcher.preempt_last() {
                    "preempted a sequence"
                } else {
                    self.hand_back(0)
                }
            }
        };
        self.shrink_to_held(now)?;
        Ok(remedy)
    }

    fn hand_back(&mut self, sequence_index: usize) -> &'static str {
        if let Some(client) = self.batcher.remove(sequence_index) {
            client.tell(Event::Declined(DeclineReason::OutOfMemory));
        }
        "handed a sequence back to its scheduler"
    }

    fn shrink_to_held(&mut self, now: Instant) -> Result<()> {
        let pages = self.batcher.pool().held();
        self.recovery.pool_cap = Some(PoolCap {
            pages,
            until: now + POOL_CAP_DURATION,
        });
        match self.resize(pages, now) {
            // The pool is valid all the same, and the next failure takes the next remedy.
            Err(Error::OutOfMemory(_)) => Ok(()),
            outcome => outcome,
        }
    }
}
