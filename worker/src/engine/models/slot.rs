//! One model's engine, and what is known of it while it is away being loaded.

use std::time::{Duration, Instant};

use plimsoll_units::Bytes;
use tracing::Span;

use super::{
    ModelReport, Residence,
    turns::{Claim, State, Turn},
};
use crate::{
    Error, Result,
    engine::{Engine, Report},
};

pub(super) struct Slot {
    /// This is `None` while the weights are being loaded.
    pub engine: Option<Engine>,
    /// The engine's log lines name their model by this.
    pub span: Span,
    pub state: State,
    /// While the engine is away, these are as they were when it left.
    pub claim: Claim,
    pub report: Report,
    pub turn: Turn,
    /// Why the last load failed, if it did.
    pub problem: Option<String>,
}

impl Slot {
    pub fn new(engine: Engine, span: Span, now: Instant) -> Self {
        let state = if engine.runner.is_loaded() {
            State::Idle { since: now }
        } else {
            State::Expected
        };
        Self {
            span,
            state,
            claim: Claim::default(),
            report: engine.report(),
            turn: Turn::after_load(Duration::ZERO, now),
            problem: None,
            engine: Some(engine),
        }
    }

    /// Does nothing while the engine is away. If the model's files cannot be read, only its own
    /// sequences fail.
    pub fn with_engine(
        &mut self,
        now: Instant,
        work: impl FnOnce(&mut Engine) -> Result<()>,
    ) -> Result<()> {
        let Some(engine) = &mut self.engine else {
            return Ok(());
        };
        let _span = self.span.enter();
        match work(engine) {
            Err(Error::Model(error)) => {
                let problem = error.to_string();
                tracing::error!("cannot load the weights: {problem}");
                engine.fail(self.problem.insert(problem), now)
            }
            outcome => outcome,
        }
    }

    /// Brings the state and the claim up to date.
    pub fn observe(&mut self, room: Bytes, now: Instant) {
        let Some(engine) = &self.engine else {
            self.claim.need = self.claim.need.min(room);
            return;
        };
        self.claim = engine.claim(room);
        self.state = match (
            engine.runner.is_loaded(),
            engine.batcher.is_idle(),
            self.state,
        ) {
            (true, false, _) => State::Running(self.turn),
            (true, true, State::Idle { since }) => State::Idle { since },
            (true, true, _) => State::Idle { since: now },
            (false, false, State::Waiting { since }) => State::Waiting { since },
            (false, false, _) => State::Waiting { since: now },
            (false, true, State::Expected) => State::Expected,
            (false, true, _) => State::Unloaded,
        };
    }

    pub fn has_sequences(&self) -> bool {
        self.engine
            .as_ref()
            .is_some_and(|engine| !engine.batcher.is_idle())
    }

    pub fn report(&mut self) -> ModelReport {
        let state = match &self.engine {
            Some(engine) => {
                self.report = engine.report();
                match (engine.runner.is_loaded(), &self.problem) {
                    (true, _) => Residence::Loaded,
                    (false, _) if self.has_sequences() => Residence::Waiting,
                    (false, Some(problem)) => Residence::Failed(problem.clone()),
                    (false, None) => Residence::Unloaded,
                }
            }
            None => {
                self.report.spare_sequences = 0;
                Residence::Loading
            }
        };
        ModelReport {
            engine: self.report.clone(),
            state,
        }
    }
}
