//! What the APIs call: the one path from a request to its events.
//!
//! [`Scheduler::generate`] takes a request through four stages:
//!
//! 1. **Resolve** the name of its model.
//! 2. **Prepare** it: validate its settings, check its tenant's limits, render and tokenize its
//!    prompts, and try its grammar.
//! 3. **Enqueue** each prompt. A prompt that cannot start waits for a
//!    [`WaitReason`](crate::admission::WaitReason).
//! 4. **Relay** each prompt: a task of its own sends it to a worker, and streams the output back.
//!
//! A failure in the first three stages refuses the whole request.
//!
//! [`Scheduler::embed`] and [`Scheduler::rerank`] have the same stages, and answer once.

mod bottlenecks;
mod estimate;
mod generate;
mod pooling;
mod prepare;
mod state;
mod status;
mod tokens;

pub use self::{
    bottlenecks::keep_logging_bottlenecks,
    estimate::{Estimate, Verdict},
    generate::Generation,
    pooling::PoolingCall,
    state::Scheduler,
};
