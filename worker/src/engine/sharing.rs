//! What an engine does when it shares its device with other models.

use std::time::Instant;

use plimsoll_units::{Bytes, Pages};

use super::{
    Engine, Event,
    models::turns::Claim,
    recovery::{Attempt, Recovery},
};
use crate::{Error, Result, model::Pause};

impl Engine {
    /// `room` is what all the models' claims may come to.
    pub(super) fn claim(&self, room: Bytes) -> Claim {
        let runner = &self.runner;
        let need = runner.plans.need(self.comfortable_need(), room);
        let mut holds = Bytes(0);
        if runner.is_loaded() {
            holds = runner.plan.claim_at_rest() + runner.cache().bytes();
        }
        if runner.has_workspace() {
            holds = holds + self.memory.allowance.workspace;
        }
        Claim {
            need,
            want: runner.plans.want(self.batcher.demand()).max(need),
            holds,
        }
    }

    /// With `None`, the engine answers schedulers as if it had the device to itself.
    pub(super) fn set_budget(&mut self, budget: Option<Bytes>, now: Instant) -> Result<()> {
        if budget != self.budget {
            self.budget = budget;
            self.take_snapshot(now)?;
        }
        Ok(())
    }

    /// Does what a turn does, short of loading weights or running a step.
    pub(super) fn keep_up(&mut self, now: Instant) -> Result<()> {
        if self.batcher.is_idle() {
            self.recovery = Recovery::default();
            if self.runner.is_loaded() {
                return self.turn([], now);
            }
        }
        self.take_in([], now)
    }

    /// Gives up at once whatever the budget no longer covers.
    pub(super) fn shrink_to_budget(&mut self, now: Instant) -> Result<()> {
        let outcome = self.fit_placement(now).and_then(|()| self.fit_pool(now));
        self.recover_from(outcome, now)
    }

    /// Hands back the sequences for which another process leaves no room. Returns whether there is
    /// room for the weights.
    pub(super) fn keep_what_can_run(&mut self) -> bool {
        self.hand_back_too_large();
        self.usable_pages() > Pages(0)
    }

    /// If an allocation fails, the weights stay unloaded for another try.
    pub(super) fn load(&mut self, pause: Pause, now: Instant) -> Result<()> {
        self.idle_since = None;
        self.runner.cap_allocator()?;
        let outcome = self.runner.load_weights(pause);
        self.recover_from(outcome, now)
    }

    /// Leaves the device. Any sequences are preempted, and go on after the next load.
    pub(super) fn unload(&mut self, now: Instant) -> Result<()> {
        self.runner.release_workspace()?;
        self.resize(Pages(0), now)?;
        // These preemptions are for another model, which has a line of its own.
        self.logged_preemptions = self.batcher.preemptions();
        self.runner.unload_weights()
    }

    /// Ends every sequence, because the model's files cannot be read.
    pub(super) fn fail(&mut self, problem: &str, now: Instant) -> Result<()> {
        self.batcher.retain(|client| {
            client.tell(Event::CannotLoad(problem.to_owned()));
            false
        });
        self.unload(now)
    }

    fn recover_from(&mut self, outcome: Result<()>, now: Instant) -> Result<()> {
        match outcome {
            Err(Error::OutOfMemory(cause)) => self.recover(Attempt::Upkeep, &cause, now),
            outcome => outcome,
        }
    }
}
