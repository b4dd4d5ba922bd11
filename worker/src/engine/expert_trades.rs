//! Keeps the most used experts on the GPU, by trading them for others between steps.

use std::time::{Duration, Instant};

use super::Engine;
use crate::{Error, Result};

/// Trades go on for this long at a time, or for as long as one takes.
const ROUND: Duration = Duration::from_millis(20);
/// Steps then get this many times as long, so that trading takes a tenth of a worker's time at most.
const PAUSE_FACTOR: u32 = 9;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);

impl Engine {
    pub(super) fn trade_experts(&mut self, now: Instant) -> Result<()> {
        if self.runner.plan.placement.offloaded_experts() == 0 || now < self.next_trade {
            return Ok(());
        }
        let started = Instant::now();
        while started.elapsed() < ROUND {
            match self.runner.improve_experts() {
                Ok(true) => self.counters.expert_trades += 1,
                Ok(false) => break,
                Err(Error::OutOfMemory(cause)) => {
                    tracing::warn!(
                        "an allocation failed, so an expert stays on the host for now: {cause}"
                    );
                    self.counters.oom_recoveries += 1;
                    self.next_trade = now + PAUSE_AFTER_FAILURE;
                    return Ok(());
                }
                Err(error) => return Err(error),
            }
        }
        self.next_trade = now + started.elapsed() * (1 + PAUSE_FACTOR);
        Ok(())
    }
}
