//! Thin adapters from each wire protocol onto the [`Scheduler`](crate::scheduler::Scheduler).

pub mod grpc;
pub mod http;

mod anthropic;
mod chunks;
mod delivery;
mod grpc_call;
mod grpc_entry;
mod grpc_footprint;
mod grpc_upload;
mod http_api;
pub(crate) mod json;
mod native;
mod openai;
mod page;
mod responses;
mod rest;
mod retrieval;
mod settings;
mod tokens;
mod triton;

pub use rest::headers::cors_origin;
