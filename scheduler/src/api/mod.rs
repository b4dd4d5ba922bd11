//! Thin adapters from each wire protocol onto the [`Scheduler`](crate::scheduler::Scheduler).

pub mod grpc;
pub mod http;

mod intake;
mod json;
mod native;
mod openai;
mod page;
mod pieces;
mod settings;
mod triton;

pub use openai::cors_origin;
