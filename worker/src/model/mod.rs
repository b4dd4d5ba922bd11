//! Models, built from shared layers. They know nothing of requests, and nothing of which backend runs them.

mod layers;
mod llama;

pub use llama::Llama;
