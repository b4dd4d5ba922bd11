//! A Plimsoll worker: models on one device, taking and giving token ids.

pub mod backend;
pub mod batch;
pub mod device;
pub mod doctor;
pub mod engine;
pub mod grammar;
pub mod image;
pub mod kernel_check;
pub mod load_progress;
pub mod memory;
pub mod process;
pub mod service;
pub mod start_up;
pub mod summary;
pub mod threads;
pub mod weights;

mod error;
mod heartbeat;
mod layout;
mod model;
mod scalar;

pub use error::{Error, Result};
