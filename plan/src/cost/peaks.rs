//! The temporaries of a step and of loading. These formulas follow the worker's code tensor by
//! tensor, and its tests hold them to what the simulated card measures.

use super::{BackendKind, Processor, StepLimits, Target};
use crate::{config::ModelConfig, units::Bytes};

/// The portable backend scores at most this many queries at once...
pub const PORTABLE_QUERY_BLOCK: usize = 128;
/// ...against at most this many keys.
pub const PORTABLE_KEY_BLOCK: usize = 1024;
/// About how many query rows one task of the cpu backend scores against a whole context.
pub const CPU_TASK_ROWS: usize = 24;

const F32: Bytes = Bytes(4);
/// For each logit, a card's sort makes a value and an index, and takes 32.2 bytes of scratch.
/// Penalties and masks come before it, and take less even if every logit has one.
const SORT_PER_LOGIT: Bytes = Bytes(4 + 8 + 33);
/// The ids and the logits of a row's likeliest tokens.
const SCORES_PER_ROW: Bytes = Bytes(256);
/// Covers the tensors of a few numbers each, and every tensor's rounding to 512 bytes.
const SMALL_TENSORS: Bytes = Bytes(32 << 10);

/// The most that the tensors of one step take at any moment.
pub fn workspace(config: &ModelConfig, target: &Target, step: StepLimits) -> Bytes {
    let ModelConfig { hidden_size: hidden, intermediate_size: inner, vocab_size, heads, .. } = *config;
    let (tokens, rows) = (step.tokens.0, step.sequences);
    let number = if target.backend == BackendKind::Cpu { F32 } else { target.dtype.size() };
    // A conversion between f32 and the activations' type is free when they are the same.
    let converted = if number == F32 { Bytes(0) } else { number };
    let cublas = cublas_workspace(target.processor);

    let norm = (F32 + converted) * hidden * tokens + F32 * tokens;
    let rotation = (number + F32) * (heads.query_width() + heads.kv_width()) * tokens;
    let mixing = attention_scratch(config, target, tokens, converted).max(number * hidden * tokens + cublas);
    let mixing = number * heads.query_width() * tokens + mixing;
    let attention = number * (hidden + heads.qkv_width()) * tokens + rotation.max(mixing);
    let mlp = number * (2 * hidden + 3 * inner) * tokens + cublas;
    let head = ((F32 * 2 + converted) * hidden * rows).max(number * (hidden + vocab_size) * rows + cublas);
    let residual_and_angles = (F32 * hidden + Bytes(6) * heads.dim) * tokens;
    let forward = residual_and_angles + norm.max(attention).max(mlp).max(head);

    // Picks are made in an f32 copy of the logits. The CPU also copies one row to score it, and one to select in.
    let sampling = if target.on_card() {
        ((number + F32 + SORT_PER_LOGIT) * vocab_size + SCORES_PER_ROW) * rows
    } else {
        (number + F32) * vocab_size * rows + (converted * rows).max(F32) * 2 * vocab_size
    };

    let indices = Bytes(24) * tokens + Bytes(72) * rows;
    indices + SMALL_TENSORS + forward.max(sampling) + target.surplus
}

fn attention_scratch(config: &ModelConfig, target: &Target, tokens: usize, converted: Bytes) -> Bytes {
    let heads = config.heads;
    match (target.backend, target.processor) {
        (BackendKind::Cpu, Processor::Cpu { threads }) => {
            F32 * CPU_TASK_ROWS.max(heads.group()) * (target.wanted_context(config).0 + heads.dim) * threads
        }
        (BackendKind::Portable, _) => {
            let queries = PORTABLE_QUERY_BLOCK.min(tokens);
            let (results, keys) = (
                F32 * queries * (heads.query_width() + 2 * heads.query),
                heads.kv_width() * PORTABLE_KEY_BLOCK,
            );
            let scores = F32 * heads.query * queries * PORTABLE_KEY_BLOCK;
            let product = results + cublas_workspace(target.processor);
            results * 2 + scores + F32 * keys + (converted * keys).max(product)
        }
        // Flash attention keeps one log-sum for each row and head.
        _ => F32 * heads.query * tokens,
    }
}

/// What cuBLAS and cuBLASLt borrow from the allocator for each product.
fn cublas_workspace(processor: Processor) -> Bytes {
    match processor {
        Processor::Card(capability) if capability.major >= 9 => Bytes::mib(33),
        Processor::Card(_) => Bytes::mib(9) + Bytes(128 << 10),
        Processor::Cpu { .. } => Bytes(0),
    }
}

/// The most that loading takes on the device. A matrix is read, converted, stacked and packed in
/// host memory, so a card only ever sees finished weights.
pub fn loading(config: &ModelConfig, target: &Target, weights: Bytes) -> Bytes {
    if target.on_card() {
        return weights;
    }
    let (stored, kept) = (target.stored.size(), target.dtype.size());
    let staging = (stored * 2 + kept).max(kept * 3) * config.hidden_size;
    // The embeddings come first, and the head second.
    let earlier_table = kept * config.hidden_size * config.vocab_size * usize::from(!config.tied_embeddings);
    let widest = config.heads.qkv_width().max(2 * config.intermediate_size);
    (earlier_table + staging * config.vocab_size).max(weights + staging * widest)
}
