//! What to do when an allocation fails although the plan left room for it.
//!
//! Each failure in a row takes the next rung: empty libtorch's cache; drop cached prefixes and
//! shrink the pool; halve the step; preempt; and only then hand a sequence back to its scheduler.

use std::time::{Duration, Instant};

use plimsoll_plan::units::{Pages, Tokens};

use super::{Engine, Event};
use crate::{Error, Result};

/// How long a pool that was shrunk stays so.
const RESTRAINT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Recovery {
    failures_in_a_row: usize,
    /// It grows back with each step that succeeds.
    step_tokens: Option<Tokens>,
    /// The pool's largest size, and until when.
    restraint: Option<(Pages, Instant)>,
}

impl Recovery {
    pub fn shorten(&self, planned: Tokens) -> Tokens {
        self.step_tokens.map_or(planned, |tokens| tokens.min(planned))
    }

    pub fn restrain(&self, pages: Pages) -> Pages {
        self.restraint.map_or(pages, |(most, _)| most.min(pages))
    }

    pub fn step_succeeded(&mut self, now: Instant) {
        self.failures_in_a_row = 0;
        self.step_tokens = self.step_tokens.map(|tokens| tokens + Tokens(1 + tokens.0 / 8));
        self.restraint = self.restraint.filter(|(_, until)| now < *until);
    }
}

impl Engine {
    /// `attempted` is the size of the step that failed, or 0 if it was a resize or a load.
    pub(super) fn recover(&mut self, attempted: Tokens, cause: &str, now: Instant) -> Result<()> {
        self.counters.oom_recoveries += 1;
        self.recovery.failures_in_a_row += 1;
        self.runner.device.release_cached()?;
        self.take_survey(now)?;
        let remedy = match self.recovery.failures_in_a_row {
            1 => "emptied the allocator's cache",
            2 => self.shrink_to_held(now).map(|()| "dropped cached prefixes and shrank the KV cache")?,
            _ if attempted > Tokens(1) => {
                self.recovery.step_tokens = Some(Tokens(attempted.0 / 2));
                "halved the step"
            }
            _ if self.batcher.preempt_newest() => {
                self.shrink_to_held(now).map(|()| "preempted a sequence")?
            }
            _ => {
                self.batcher.remove_oldest().inspect(|client| client.tell(Event::Declined));
                self.shrink_to_held(now).map(|()| "handed a sequence back to its scheduler")?
            }
        };
        tracing::warn!("an allocation failed, so the worker {remedy}: {cause}");
        Ok(())
    }

    fn shrink_to_held(&mut self, now: Instant) -> Result<()> {
        let held = self.batcher.pool().held();
        self.recovery.restraint = Some((held, now + RESTRAINT));
        match self.resize(held, now) {
            // The pool is valid all the same, and the next failure takes the next rung.
            Err(Error::OutOfMemory(_)) => Ok(()),
            outcome => outcome,
        }
    }
}
