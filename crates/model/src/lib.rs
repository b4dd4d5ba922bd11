//! A model as its files describe it. Nothing here links libtorch, reads a weight or uses the
//! network.

pub mod config;
pub mod format;
pub mod gguf;
pub mod headers;
pub mod lora;
pub mod preprocessor;
pub mod python_json;
pub mod rope;
pub mod text;
pub mod tiling;
pub mod weight_files;

mod dtype;
mod files;
mod generation;
mod resolved;
mod tensor_names;
mod tokenizer;

pub use self::{dtype::Dtype, files::ModelError, resolved::ResolvedModel};
