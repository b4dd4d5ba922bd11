//! What the HTTP APIs share.

pub mod blocks;
pub mod body;
pub mod data_url;
pub mod error;
pub mod headers;
pub mod history;
pub mod reply;

mod options;

pub use options::Options;
