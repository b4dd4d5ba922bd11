//! The temporaries of work that libtorch or the CPU does: the portable and cpu backends, and vision
//! towers. These formulas follow the worker's code tensor by tensor, and its tests hold them to
//! what the simulated GPU measures.

use plimsoll_kernels::{
    KernelGroup,
    sizes::{
        CPU_DECODED_TOKENS, CPU_TASK_ROWS, PORTABLE_KEY_BLOCK, PORTABLE_QUERY_BLOCK,
        TOWER_QUERY_BLOCK,
    },
};
use plimsoll_model::{
    ResolvedModel,
    config::{
        Activation, Attention, Experts, FeedForward, GatedDeltaNet, Heads, Layer, Linear, Mixer,
        Mlp, Module, Norm, PerLayerEmbeddings, PoolingMode, Vision, distinct_ropes,
    },
};
use plimsoll_units::Bytes;

use crate::{BackendKind, CacheGroups, F32, Processor, StepLimits, Target, weights};

/// This covers the tensors of a few numbers each, and every tensor's rounding to 512 bytes.
pub(crate) const SMALL_TENSORS: Bytes = Bytes(32 << 10);

/// The most that the tensors of one step take at any moment, once its tiles are encoded.
pub fn workspace(model: &ResolvedModel, target: &Target, step: StepLimits) -> Bytes {
    let hidden = model.hidden_size;
    let vocab_size = model.num_logits();
    let tokens = step.tokens.0;
    let rows = step.sequences;
    let number = target.activation_size();

    let lookup = weights::lookup_scratch(&model.embed_tokens, target, tokens);
    let norm = norm_peak(&model.norm, target, tokens);
    let scores = |heads| paged_attention_scratch(heads, model, target, tokens);
    let layers = model
        .layers
        .iter()
        .map(|layer| layer_peak(layer, model, target, tokens, &scores));
    let layers = layers.max().unwrap_or_default();
    let head = match model.output_matrix() {
        Some(lm_head) => {
            let final_norm = (F32 * 2 + converted(target)) * hidden * rows;
            let logits = number * (hidden + vocab_size) * rows;
            final_norm.max(logits + weights::matmul_scratch(lm_head, model, target, rows))
        }
        None => number * hidden * tokens + pooler_workspace(model, target, step),
    };
    let largest_part = lookup.max(norm).max(layers).max(head);

    // Each pair of a head's channels has one cosine and two signed sines.
    let ropes = distinct_ropes(&model.layers);
    let rotated_pairs: usize = ropes.iter().map(|rope| rope.frequencies.len()).sum();
    let angles = F32 * (3 * rotated_pairs + ropes.len()) * tokens;
    let residual = F32 * hidden * tokens;
    let forward = residual
        + angles
        + match &model.per_layer_embeddings {
            Some(embeddings) => {
                with_per_layer_inputs(embeddings, model, target, tokens, largest_part)
            }
            None => largest_part,
        };

    // Tokens are sampled on the host, from f32 copies of one row of logits at a time.
    let sampling = if target.on_gpu() {
        Bytes(0)
    } else {
        number * vocab_size * rows + F32 * 4 * vocab_size
    };

    let indices = Bytes(24) * tokens + Bytes(72) * rows + SMALL_TENSORS;
    indices * CacheGroups::of_whole(model, target.dtype).num_groups() + forward.max(sampling)
}

/// What adding LoRA adapters' updates to a matmul's output takes. It is 0 for a model without any.
pub(crate) fn adapter_workspace(model: &ResolvedModel, target: &Target, step: StepLimits) -> Bytes {
    let of_module = |module: &Module| {
        let rank = module.lora_ranks.iter().max().copied().unwrap_or_default();
        target.activation_size() * (rank + module.outputs) * step.tokens.0
            + target.cublas_workspace()
            + SMALL_TENSORS
    };
    model
        .adapted_modules()
        .map(of_module)
        .max()
        .unwrap_or_default()
}

/// What pooling takes beyond the hidden rows of a step. It is 0 for a model that generates.
pub(crate) fn pooler_workspace(model: &ResolvedModel, target: &Target, step: StepLimits) -> Bytes {
    let Some(pooler) = &model.pooler else {
        return Bytes(0);
    };
    let row = F32 * model.hidden_size;
    let rows_in_f32 = match pooler.mode {
        PoolingMode::Mean | PoolingMode::Max => row * step.tokens.0,
        PoolingMode::Cls | PoolingMode::LastToken => Bytes(0),
    };
    let matmuls = pooler
        .linears()
        .map(|linear| matmul_peak(linear, model, target, step.sequences));
    // Each input has its pooled row, which is rounded up if it is a tensor of its own, and a copy.
    let pooled = (row * 2 + Bytes(512)) * step.sequences;
    SMALL_TENSORS + rows_in_f32 + pooled + matmuls.max().unwrap_or_default()
}

/// The most that tensors take while one tile of an image is encoded. It is 0 for a model without a
/// tower.
pub fn tile_workspace(model: &ResolvedModel, target: &Target) -> Bytes {
    let Some(vision @ Vision { tower, .. }) = &model.vision else {
        return Bytes(0);
    };
    let rows = tower.rows();
    let width = tower.width();
    let number = target.activation_size();
    let matmul = |linear, rows| matmul_peak(linear, model, target, rows);
    let residual = F32 * rows * width;
    let attention_scratch = |heads: Heads| {
        let queries = TOWER_QUERY_BLOCK.min(rows);
        let scores = F32 * heads.query * queries * rows;
        let attended = F32 * queries * width + target.cublas_workspace();
        residual * 3 + scores + scores.max(attended)
    };
    let layers = tower
        .layers
        .iter()
        .map(|layer| layer_peak(layer, model, target, rows, &attention_scratch));
    let norms = tower.layers.iter().map(|layer| &layer.mixer_norms.input);
    let norms = norms.chain(&tower.first_norm).chain(&tower.last_norm);
    let norms = norms.map(|norm| norm_peak(norm, target, rows));
    // Besides its input, a projector has the tower's output, or the first projector's before it was
    // activated.
    let besides = (number * rows * width).max(number * vision.tile_tokens() * model.hidden_size);
    let projectors = vision
        .projectors()
        .map(|linear| matmul(linear, vision.tile_tokens()) + besides);
    let parts = layers
        .chain(norms)
        .chain(projectors)
        .chain([matmul(&tower.patches, rows)]);
    SMALL_TENSORS + residual + parts.max().unwrap_or_default()
}

/// A conversion between f32 and the activations' type, which is free when they are the same.
fn converted(target: &Target) -> Bytes {
    let number = target.activation_size();
    if number == F32 { Bytes(0) } else { number }
}

fn norm_peak(norm: &Norm, target: &Target, tokens: usize) -> Bytes {
    // A layer norm keeps each row's mean as well as its deviation.
    let statistics = if norm.bias.is_some() { F32 * 2 } else { F32 };
    ((F32 + converted(target)) * norm.size + statistics) * tokens
}

/// What a layer takes beyond the residual stream. `scores` gives the scratch of attention itself.
fn layer_peak(
    layer: &Layer,
    model: &ResolvedModel,
    target: &Target,
    tokens: usize,
    scores: &dyn Fn(Heads) -> Bytes,
) -> Bytes {
    let mixer = match &layer.mixer {
        Mixer::Attention(attention) => {
            attention_peak(attention, model, target, tokens, scores(attention.heads))
        }
        Mixer::GatedDeltaNet(net) => delta_net_peak(net, model, target, tokens),
    };
    let feed_forward = match &layer.feed_forward {
        FeedForward::Dense(mlp) => mlp_peak(mlp, model, target, tokens),
        FeedForward::Experts(experts) => experts_peak(experts, model, target, tokens),
    };
    let mut peak = mixer.max(feed_forward);
    if layer.mixer_norms.output.is_some() || layer.residual_multiplier != 1.0 {
        // An update is converted to f32, and then normalised or multiplied.
        let per_number = target.activation_size() + F32 * 2;
        peak = peak.max((per_number * model.hidden_size + F32) * tokens);
    }
    if let Some(part) = &layer.per_layer_input {
        let projection = matmul_peak(&part.projection, model, target, tokens);
        peak = peak.max(after_matmul(&part.gate, model, target, tokens, projection));
    }
    peak
}

/// A matmul's input, its output and its scratch.
fn matmul_peak(linear: &Linear, model: &ResolvedModel, target: &Target, rows: usize) -> Bytes {
    after_matmul(linear, model, target, rows, Bytes(0))
}

/// The peak of a matmul and of the `later` work, during which its input and its output are kept.
fn after_matmul(
    linear: &Linear,
    model: &ResolvedModel,
    target: &Target,
    rows: usize,
    later: Bytes,
) -> Bytes {
    target.activation_size() * (linear.inputs + linear.outputs()) * rows
        + weights::matmul_scratch(linear, model, target, rows).max(later)
}

/// Per-layer inputs last for the whole step, beside the `rest` of it.
fn with_per_layer_inputs(
    embeddings: &PerLayerEmbeddings,
    model: &ResolvedModel,
    target: &Target,
    tokens: usize,
    rest: Bytes,
) -> Bytes {
    let inputs = F32 * embeddings.table.inputs * tokens;
    // The projection is converted to f32, and normalised piece by piece.
    let projection = matmul_peak(&embeddings.projection, model, target, tokens)
        + inputs * 2
        + F32 * model.layers.len() * tokens;
    let lookup = if target.on_gpu() {
        Bytes(0)
    } else {
        inputs + weights::lookup_scratch(&embeddings.table, target, tokens)
    };
    inputs + projection.max(lookup).max(rest)
}

fn delta_net_peak(
    net: &GatedDeltaNet,
    model: &ResolvedModel,
    target: &Target,
    tokens: usize,
) -> Bytes {
    let heads = net.heads;
    let results = F32 * heads.value_width() * tokens;
    let convolved = F32 * (heads.conv_width() + 2 * heads.value) * (tokens + heads.taps);
    let rule = match (target.backend, target.processor) {
        (BackendKind::Cpu, Processor::Cpu { threads }) => {
            convolved + F32 * 3 * heads.value_dim * heads.key_dim * threads
        }
        _ => {
            // A sequence's pages are gathered, cut into rows, and multiplied by a key.
            let groups = CacheGroups::of_whole(model, target.dtype);
            let numbers = groups.cell_numbers() * groups.state().pages_per_layer;
            convolved * 4 + target.dtype.size() * numbers * 3 + target.cublas_workspace()
        }
    };
    let gated_norm = results * 2 + matmul_peak(&net.out_proj, model, target, tokens);
    let later = results + rule.max(gated_norm);
    after_matmul(&net.in_proj, model, target, tokens, later)
}

/// However tokens are routed, there are `top_k` routed rows for each.
fn experts_peak(experts: &Experts, model: &ResolvedModel, target: &Target, tokens: usize) -> Bytes {
    let number = target.activation_size();
    let hidden = model.hidden_size;
    let rows = tokens * experts.router.top_k;
    let expert = experts.first();
    let mut routed = mlp_peak(expert, model, target, rows);
    if target.backend != BackendKind::Cpu {
        // Each expert's output, of at most a row for each token, is copied into place.
        routed = routed + F32 * expert.gate_up_proj.outputs().max(hidden) * tokens;
    }
    let sum = (number * 2 + F32) * hidden * rows + F32 * 3 * hidden * tokens;
    let indices = F32 * 4 * rows;
    let later = indices + routed.max(sum);
    let from_router = after_matmul(&experts.router.linear, model, target, tokens, later);
    let norm = norm_peak(&model.norm, target, tokens);
    let shared_output = number * hidden * tokens;
    let with_routed = shared_output + norm + from_router;
    match &experts.shared {
        Some(shared) => with_routed.max(mlp_peak(&shared.mlp, model, target, tokens)),
        None => with_routed,
    }
}

fn attention_peak(
    attention: &Attention,
    model: &ResolvedModel,
    target: &Target,
    tokens: usize,
    scores: Bytes,
) -> Bytes {
    let hidden = attention.qkv_proj.inputs;
    let heads = attention.heads;
    let number = target.activation_size();
    let matmul = |linear| weights::matmul_scratch(linear, model, target, tokens);

    let qk_norm = match attention.q_norm {
        Some(_) => F32 * (2 * heads.query_width() + heads.query) * tokens,
        None => Bytes(0),
    };
    let rope = match attention.rope {
        Some(_) => (number + F32) * (heads.query_width() + heads.kv_width()) * tokens,
        None => Bytes(0),
    };
    let o_proj = number * hidden * tokens + matmul(&attention.o_proj);
    let attended = number * heads.query_width() * tokens;
    let gates = if heads.has_gates { attended } else { Bytes(0) };
    let attend = attended + scores.max(gates).max(o_proj);
    let input_and_qkv = number * (hidden + heads.qkv_width()) * tokens;
    input_and_qkv
        + matmul(&attention.qkv_proj)
            .max(qk_norm)
            .max(rope)
            .max(attend)
}

pub(crate) fn mlp_peak(mlp: &Mlp, model: &ResolvedModel, target: &Target, tokens: usize) -> Bytes {
    let hidden = mlp.gate_up_proj.inputs;
    let number = target.activation_size();
    let matmul = |linear| weights::matmul_scratch(linear, model, target, tokens);

    let input_and_gate_up = number * (hidden + mlp.gate_up_proj.outputs()) * tokens;
    let down_proj = number * (mlp.down_proj.inputs + hidden) * tokens + matmul(&mlp.down_proj);
    let activation = match mlp.activation {
        Activation::ClampedSwiglu { .. } => number * 3 * mlp.down_proj.inputs * tokens,
        _ => Bytes(0),
    };
    input_and_gate_up + matmul(&mlp.gate_up_proj).max(activation).max(down_proj)
}

/// What attention over the KV cache takes beyond its queries and its results.
fn paged_attention_scratch(
    heads: Heads,
    model: &ResolvedModel,
    target: &Target,
    tokens: usize,
) -> Bytes {
    let converted = converted(target);
    match (target.backend, target.processor) {
        (BackendKind::Cpu, Processor::Cpu { threads }) => {
            let row = target.wanted_context(model).0 + heads.dim;
            let decoded = heads
                .cache_bits
                .map_or(0, |_| CPU_DECODED_TOKENS * heads.dim);
            F32 * (CPU_TASK_ROWS.max(heads.group()) * row + decoded) * threads
        }
        _ if target.runs(KernelGroup::Attention) => Bytes(0),
        _ => {
            let queries = PORTABLE_QUERY_BLOCK.min(tokens);
            let results = F32 * queries * (heads.query_width() + 2 * heads.query);
            let keys = heads.kv_width() * PORTABLE_KEY_BLOCK;
            let scores = F32 * heads.query * queries * PORTABLE_KEY_BLOCK;
            let matmul = results + target.cublas_workspace();
            results * 2 + scores + F32 * keys + (converted * keys).max(matmul)
        }
    }
}
