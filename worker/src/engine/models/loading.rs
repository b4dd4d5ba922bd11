//! Loads one model's weights while the others go on. The load stops between matrices, and the other
//! models then run steps for as long as it has just taken.

use std::{
    cell::{Cell, RefCell},
    time::{Duration, Instant},
};

use super::{
    Models,
    turns::{Grant, State, Turn},
};
use crate::{Result, load_progress::LoadProgress};

/// A load goes on for this long at a time, and then to the end of its matrix.
const SLICE: Duration = Duration::from_millis(20);

impl Models<'_> {
    /// Loads the model that has waited longest for a place that it now has. Returns whether there was
    /// any.
    pub(super) fn load_next(&mut self, grants: &[Option<Grant>]) -> Result<bool> {
        let now = Instant::now();
        let waiting_since = |index: usize| match self.slots[index].state {
            State::Waiting { since } => Some((since, index)),
            State::Expected => Some((now, index)),
            _ => None,
        };
        let granted = (0..grants.len()).filter(|&index| grants[index].is_some());
        match granted.filter_map(waiting_since).min() {
            Some((_, index)) => self.load(index, now),
            None => Ok(false),
        }
    }

    fn load(&mut self, index: usize, started: Instant) -> Result<bool> {
        let slot = &mut self.slots[index];
        slot.state = State::Unloaded;
        slot.with_engine(started, |engine| engine.place_unloaded(started))?;
        let Some(mut engine) = slot.engine.take_if(|engine| engine.keep_what_can_run()) else {
            return Ok(false);
        };
        slot.state = State::Loading;
        slot.claim.need = slot.claim.need.max(engine.runner.plan.claim_at_rest());
        let span = slot.span.clone();

        let progress = LoadProgress::new(&engine.runner.model, |percent| {
            span.in_scope(|| tracing::info!("loading the weights: {percent}%"));
        });
        let models = RefCell::new(&mut *self);
        let resumed = Cell::new(started);
        let pause = |weights| {
            progress.add(weights);
            let taken = resumed.get().elapsed();
            if taken >= SLICE {
                models.borrow_mut().serve_others(taken)?;
                resumed.set(Instant::now());
            }
            Ok(())
        };
        let outcome = engine.load(&pause, started);

        let now = Instant::now();
        let slot = &mut self.slots[index];
        if engine.runner.is_loaded() {
            let millis = (now - started).as_millis();
            span.in_scope(|| {
                tracing::info!(
                    "loaded {} of weights in {millis} ms",
                    engine.runner.weights()
                )
            });
            slot.problem = None;
        }
        slot.turn = Turn::after_load(now - started, now);
        slot.engine = Some(engine);
        slot.with_engine(now, |_| outcome)?;
        Ok(true)
    }

    /// Runs the loaded models' steps for this long, or until they have none.
    fn serve_others(&mut self, time: Duration) -> Result<()> {
        let until = Instant::now() + time;
        loop {
            self.publish_report()?;
            let arrivals = self.receive(Duration::ZERO).unwrap_or_default();
            self.arrange(arrivals)?;
            if !self.step_next()? || Instant::now() >= until {
                return Ok(());
            }
        }
    }
}
