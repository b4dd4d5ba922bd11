//! From a worker's token ids to the one event stream that every API adapts.

mod attempts;
mod context;
mod detokenizer;
mod event;
mod outbox;
mod output_processor;
mod pooling;
mod relay;
#[cfg(test)]
mod resume_tests;
mod sequence;
mod stop;

pub use self::{
    context::{PromptContext, RequestContext, StreamLimits},
    event::{Delta, Event, Finish, FinishReason, Start, Token},
    outbox::prepaid_output,
    pooling::PoolingRun,
    relay::spawn_relay,
};
