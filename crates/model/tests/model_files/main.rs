//! Model folders as people have them: in other spellings, incomplete or damaged.
#![cfg(test)]

mod as_transformers;
mod config;
mod families;
mod folder;
mod gguf;
mod gguf_tokenizers;
mod gguf_variants;
mod lora;
mod pooling;
mod python_json;
mod quant_methods;
mod text;
mod weights;
