//! A worker's loop over its models. Those that fit the device together take turns by step, and
//! [`turns`] decides which they are.

pub mod turns;

mod loading;
mod report;
mod slot;

use std::{
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::{Duration, Instant},
};

use plimsoll_plan::sharing;
use plimsoll_units::Bytes;
use tracing::Span;

pub use self::report::{ModelReport, Residence, WorkerReport};
use self::{
    slot::Slot,
    turns::{Grant, State},
};
use super::{Client, DeclineReason, Engine, Event, POLL_INTERVAL, job::Job};
use crate::{
    Result,
    device::{Device, Usage},
    heartbeat,
};

/// Free memory that falls by less than this, which is half the margin, moves nothing.
const ROOM_TOLERANCE: Bytes = Bytes::mib(32);

/// A new sequence for the model with this index.
pub struct Arrival {
    pub model: usize,
    pub job: Job,
    pub client: Client,
}

/// With each report, this is told whether admission needs it at once. Sending every report at once
/// would take cores from the step.
pub type Publish<'a> = &'a mut dyn FnMut(WorkerReport, bool);

pub struct Models<'a> {
    slots: Vec<Slot>,
    /// The device as a whole. Each engine has its own view of it.
    device: Device,
    usage: Usage,
    /// What the device needs beside the models' claims, and what those may come to.
    unclaimed: Bytes,
    room: Bytes,
    next_poll: Instant,
    /// The index of the model that ran the last step.
    last_served: usize,
    inbox: &'a Receiver<Arrival>,
    publish: Publish<'a>,
    last_report: Option<WorkerReport>,
    had_arrivals: bool,
}

impl<'a> Models<'a> {
    /// Each engine comes with its model's name. There must be at least one.
    pub fn new(
        engines: Vec<(String, Engine)>,
        mut device: Device,
        inbox: &'a Receiver<Arrival>,
        publish: Publish<'a>,
    ) -> Result<Self> {
        // The context has grown with the first model's steps. Measuring it lifts the allocator's cap.
        device.memories()?;
        engines[0].1.runner.cap_allocator()?;
        let now = Instant::now();
        let is_shared = engines.len() > 1;
        let unclaimed = sharing::unclaimed(engines.iter().map(|(_, engine)| &engine.runner.plan));
        let slot = |(name, engine): (String, Engine)| {
            let span = if is_shared {
                tracing::info_span!("model", name)
            } else {
                Span::none()
            };
            Slot::new(engine, span, now)
        };
        Ok(Self {
            slots: engines.into_iter().map(slot).collect(),
            device,
            usage: Usage::default(),
            unclaimed,
            room: Bytes(0),
            next_poll: now,
            last_served: 0,
            inbox,
            publish,
            last_report: None,
            had_arrivals: false,
        })
    }

    /// Runs until the inbox closes, or fails with an error after which the device cannot be trusted.
    /// A worker's only model also fails it by being unreadable.
    pub fn run(mut self) -> Result<()> {
        let mut has_work = false;
        loop {
            self.publish_report()?;
            let timeout = if has_work {
                Duration::ZERO
            } else {
                POLL_INTERVAL
            };
            let Some(arrivals) = self.receive(timeout) else {
                return Ok(());
            };
            if let [
                Slot {
                    engine: Some(only), ..
                },
            ] = &mut self.slots[..]
            {
                let arrivals = arrivals
                    .into_iter()
                    .map(|arrival| (arrival.job, arrival.client));
                only.turn(arrivals, Instant::now())?;
                has_work = !only.batcher.is_idle();
                continue;
            }
            let grants = self.arrange(arrivals)?;
            has_work = self.load_next(&grants)? || self.step_next()?;
        }
    }

    /// Returns `None` once the inbox has closed.
    fn receive(&mut self, timeout: Duration) -> Option<Vec<Arrival>> {
        let arrivals: Vec<_> = match self.inbox.recv_timeout(timeout) {
            Ok(first) => std::iter::once(first)
                .chain(self.inbox.try_iter())
                .collect(),
            Err(RecvTimeoutError::Timeout) => Vec::new(),
            Err(RecvTimeoutError::Disconnected) => return None,
        };
        self.had_arrivals = !arrivals.is_empty();
        Some(arrivals)
    }

    fn publish_report(&mut self) -> Result<()> {
        heartbeat::beat();
        let models: Vec<_> = self.slots.iter_mut().map(Slot::report).collect();
        let usage = match &models[..] {
            [only] => only.engine.usage,
            several => self.usage_of(several)?,
        };
        let last = self.last_report.take();
        let report = WorkerReport {
            serial: last.as_ref().map_or(1, |last| last.serial + 1),
            models,
            usage,
        };
        let is_idle = !self.slots.iter().any(Slot::has_sequences);
        let is_news = last.is_none_or(|last| !report.has_headroom_of(&last));
        (self.publish)(report.clone(), is_news || self.had_arrivals || is_idle);
        self.last_report = Some(report);
        Ok(())
    }

    /// Asking a GPU's driver takes time, so that is done only when there has been a change of size.
    fn usage_of(&mut self, models: &[ModelReport]) -> Result<Usage> {
        let held = |models: &[ModelReport]| -> Bytes {
            models
                .iter()
                .map(|model| model.engine.weights + model.engine.kv_cache)
                .sum()
        };
        if self
            .last_report
            .as_ref()
            .is_none_or(|last| held(&last.models) != held(models))
        {
            self.measure()?;
        }
        // The start-up probe has restarted the allocator's record, so an engine may know more.
        let peaks = models.iter().map(|model| model.engine.usage.peak);
        Ok(Usage {
            peak: peaks.fold(self.usage.peak, Bytes::max),
            ..self.usage
        })
    }

    fn measure(&mut self) -> Result<()> {
        let engines = self.slots.iter().filter_map(|slot| slot.engine.as_ref());
        let counted = engines.map(|engine| engine.runner.weights() + engine.runner.cache().bytes());
        self.usage = self.device.measure(counted.sum())?.into_iter().sum();
        let permitted = self.usage.permitted.saturating_sub(self.unclaimed);
        let obtainable = self.usage.obtainable.saturating_sub(self.unclaimed);
        if obtainable > self.room || obtainable + ROOM_TOLERANCE < self.room {
            self.room = obtainable;
        }
        self.room = self.room.min(permitted);
        Ok(())
    }

    /// Hands the arrivals to their engines, and then has each model leave or shrink as far as the
    /// others need.
    fn arrange(&mut self, arrivals: Vec<Arrival>) -> Result<Vec<Option<Grant>>> {
        let now = Instant::now();
        if now >= self.next_poll {
            self.next_poll = now + POLL_INTERVAL;
            self.poll(now)?;
        }
        for Arrival { model, job, client } in arrivals {
            match &mut self.slots[model].engine {
                Some(engine) => engine.take_in([(job, client)], now)?,
                None => client.tell(Event::Declined(DeclineReason::NoSequenceSlot)),
            }
        }

        for slot in &mut self.slots {
            slot.observe(self.room, now);
        }
        let claims: Vec<_> = self
            .slots
            .iter()
            .map(|slot| (slot.state, slot.claim))
            .collect();
        let grants = turns::decide(&claims, self.room, now);
        for (slot, &grant) in self.slots.iter_mut().zip(&grants) {
            if grant.is_none() && slot.state == State::Expected {
                slot.state = State::Unloaded;
            }
            let holds = slot.claim.holds;
            slot.with_engine(now, |engine| apply(engine, grant, holds, now))?;
        }
        Ok(grants)
    }

    /// Does the upkeep of the engines that run no steps.
    fn poll(&mut self, now: Instant) -> Result<()> {
        self.measure()?;
        for slot in &mut self.slots {
            slot.with_engine(now, |engine| engine.keep_up(now))?;
        }
        Ok(())
    }

    /// Runs a step of the next model that has one to run, and returns whether there was any.
    fn step_next(&mut self) -> Result<bool> {
        let count = self.slots.len();
        let can_step = |slot: &Slot| {
            slot.has_sequences()
                && slot
                    .engine
                    .as_ref()
                    .is_some_and(|engine| engine.runner.is_loaded())
        };
        let mut in_turn = (1..=count).map(|offset| (self.last_served + offset) % count);
        let Some(index) = in_turn.find(|&index| can_step(&self.slots[index])) else {
            return Ok(false);
        };
        self.last_served = index;
        let now = Instant::now();
        self.slots[index].with_engine(now, |engine| engine.turn([], now))?;
        Ok(true)
    }
}

/// `holds` is what the engine holds now.
fn apply(engine: &mut Engine, grant: Option<Grant>, holds: Bytes, now: Instant) -> Result<()> {
    engine.is_yielding = grant.is_some_and(|grant| grant.is_yielding);
    engine.set_budget(grant.map(|grant| grant.budget), now)?;
    match grant {
        None if engine.runner.is_loaded() => {
            tracing::info!(
                "there is no room for it beside the other models, so its {} are unloaded, with {} \
                 sequence(s) left to wait",
                engine.runner.weights(),
                engine.batcher.clients().len()
            );
            engine.unload(now)
        }
        Some(grant) if holds > grant.budget => engine.shrink_to_budget(now),
        _ => Ok(()),
    }
}
