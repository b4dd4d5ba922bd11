//! Gemma 2 and Gemma 3: a norm on each side of each part, GELU gates, scaled embeddings, and
//! sliding windows in most layers. Gemma 2 caps its scores. Gemma 3 has norms on its heads instead,
//! and a RoPE for each type of layer.

use serde_json::{Value, json};

use super::{llama, qwen};
use crate::{
    ModelError,
    config::{Activation, FeedForward, ModelSpec, keys::LayerType},
    files::JsonFile,
    rope::RopeSettings,
};

const ROPE_KEYS: [&str; 3] = ["rope_parameters", "rope_scaling", "rope_theta"];

pub(super) fn read_2(file: &JsonFile) -> Result<ModelSpec, ModelError> {
    let file = &file.with_absent(&json!({
        "vocab_size": 256_000, "num_hidden_layers": 26, "max_position_embeddings": 8192,
        "sliding_window": 4096, "attn_logit_softcapping": 50, "final_logit_softcapping": 30,
    }));
    let mut spec = read_2_or_3(file)?;
    llama::add_windows(file, &mut spec, |index| index % 2 == 0)?;
    for (_, attention) in spec.attentions_mut() {
        attention.heads.soft_cap = file.optional_positive("attn_logit_softcapping")?;
    }
    Ok(spec)
}

pub(super) fn read_3(file: &JsonFile) -> Result<ModelSpec, ModelError> {
    let file = &file.with_absent(&json!({
        "vocab_size": 262_208, "num_hidden_layers": 26, "max_position_embeddings": 131_072,
        "sliding_window": 4096, "sliding_window_pattern": 6, "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    }));
    let mut spec = read_2_or_3(&file.ignoring(&ROPE_KEYS))?;
    qwen::add_qk_norms(&mut spec);
    let pattern = file.size("sliding_window_pattern")?;
    let slides = |index: usize| !(index + 1).is_multiple_of(pattern);
    llama::add_windows(file, &mut spec, slides)?;

    // Configs from before `rope_parameters` have these settings at the top.
    let full_defaults = json!({"rope_theta": file.positive("rope_theta")?});
    let sliding_defaults = json!({"rope_theta": file.positive("rope_local_base_freq")?});
    let parameters = file.section("rope_parameters");
    let full = file
        .section("rope_scaling")
        .with_defaults(&parameters.get("full_attention")?.unwrap_or(Value::Null))
        .with_defaults(&full_defaults);
    let sliding = parameters
        .section("sliding_attention")
        .with_defaults(&sliding_defaults);
    let types = file.layer_types(spec.layers.len(), LayerType::Sliding, slides)?;
    add_ropes(&mut spec, &types, &full, &sliding)?;
    Ok(spec)
}

fn read_2_or_3(file: &JsonFile) -> Result<ModelSpec, ModelError> {
    if file.flag("use_bidirectional_attention")? {
        return Err(file.refuse("`use_bidirectional_attention` is true, which is not supported"));
    }
    let file = &file.with_absent(&json!({"query_pre_attn_scalar": 256}));
    let mut spec = read_any(file)?;
    spec.offset_norms(1.0);
    for (_, attention) in spec.attentions_mut() {
        attention.heads.scale = file.positive("query_pre_attn_scalar")?.sqrt().recip();
    }
    Ok(spec)
}

/// Reads what every Gemma has.
pub(super) fn read_any(file: &JsonFile) -> Result<ModelSpec, ModelError> {
    let file = &file
        .ignoring(&["hidden_act", "mlp_bias"])
        .with_absent(&json!({
            "hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 8,
            "head_dim": 256, "tie_word_embeddings": true,
        }));
    let mut spec = llama::read_relative(file, Some(4))?;
    spec.embedding_multiplier = (spec.hidden_size as f32).sqrt();
    spec.logit_soft_cap = file.optional_positive("final_logit_softcapping")?;

    let activation: Option<String> = file.get("hidden_activation")?;
    if let Some(name) = activation
        && Activation::named("", &name) != Ok(Activation::GeluTanh)
    {
        return Err(file.refuse(format!(
            "`hidden_activation` {name:?} is not supported; only \"gelu_pytorch_tanh\" is"
        )));
    }
    for (index, layer) in spec.layers.iter_mut().enumerate() {
        let prefix = llama::layer_prefix(index);
        let norm = |name| {
            spec.norm
                .renamed(&format!("{prefix}{name}"), spec.hidden_size)
        };
        layer.mixer_norms.output = Some(norm("post_attention_layernorm"));
        layer.feed_forward_norms.input = norm("pre_feedforward_layernorm");
        layer.feed_forward_norms.output = Some(norm("post_feedforward_layernorm"));
        if let FeedForward::Dense(mlp) = &mut layer.feed_forward {
            mlp.activation = Activation::GatedGeluTanh;
        }
    }
    Ok(spec)
}

/// Gives each layer the RoPE of its type, for its own head size.
pub(super) fn add_ropes(
    spec: &mut ModelSpec,
    types: &[LayerType],
    full: &JsonFile,
    sliding: &JsonFile,
) -> Result<(), ModelError> {
    let max_positions = spec.max_positions.0;
    for (index, attention) in spec.attentions_mut() {
        let section = if types[index] == LayerType::Full {
            full
        } else {
            sliding
        };
        let settings: RopeSettings = section.parse()?;
        let rope = settings.resolve(attention.heads.dim, max_positions);
        attention.rope = Some(rope.map_err(|problem| section.refuse(problem))?);
    }
    Ok(())
}
