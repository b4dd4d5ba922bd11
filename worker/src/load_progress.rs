//! Tells how far a long load has come.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use plimsoll_model::config::{Linear, ModelSpec};

const INTERVAL: Duration = Duration::from_secs(3);

pub struct LoadProgress<F> {
    all_weights: usize,
    loaded: Cell<usize>,
    last_told: Cell<Instant>,
    tell: F,
}

impl<F: Fn(usize)> LoadProgress<F> {
    /// `tell` is given a percentage every few seconds.
    pub fn new(model: &ModelSpec, tell: F) -> Self {
        Self {
            all_weights: model.linears().map(Linear::parameters).sum(),
            loaded: Cell::new(0),
            last_told: Cell::new(Instant::now()),
            tell,
        }
    }

    pub fn add(&self, weights: usize) {
        self.loaded.set(self.loaded.get() + weights);
        if self.last_told.get().elapsed() >= INTERVAL {
            self.last_told.set(Instant::now());
            (self.tell)((100 * self.loaded.get() / self.all_weights.max(1)).min(100));
        }
    }
}
