//! Thin adapters from each wire protocol onto the [`Scheduler`](crate::scheduler::Scheduler).

pub mod grpc;
pub mod http;
