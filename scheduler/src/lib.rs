//! The Plimsoll scheduler, and the command line around it. It never links libtorch.

// Public only for its benchmark.
#[doc(hidden)]
pub mod admission;
pub mod cli;
#[doc(hidden)]
pub mod parsers;

mod access;
mod answer;
mod api;
mod fleet;
mod gate;
mod in_flight;
mod metrics;
mod request;
mod scheduler;
mod server;
mod stream;

/// The configuration of a property test that tries the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config {
        rng_seed: RngSeed::Fixed(1),
        cases,
        failure_persistence: None,
        ..Config::default()
    }
}
