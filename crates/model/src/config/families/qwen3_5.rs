//! Qwen3.5: most layers are gated delta nets, and the others have attention with gates. Its norms
//! store their weights less 1. Text has one position for all three axes of its M-RoPE, which makes
//! that plain RoPE.

use serde_json::json;

use super::{llama, qwen};
use crate::{
    ModelError,
    config::{
        Activation, Attention, DeltaHeads, FeedForward, GatedDeltaNet, Linear, MAX_HEAD_DIM, Mixer,
        Mlp, ModelSpec, Module, Norm, Rows, SharedExpert, Vector, experts::ExpertCounts,
        keys::LayerType,
    },
    files::JsonFile,
};

const MAX_DELTA_HEADS: usize = 1024;
const MAX_TAPS: usize = 16;

pub(super) fn read(file: &JsonFile) -> Result<ModelSpec, ModelError> {
    let sizes = json!({"hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 32});
    read_hybrid(&file.with_absent(&sizes), 4)
}

pub(super) fn read_moe(file: &JsonFile) -> Result<ModelSpec, ModelError> {
    // Every MLP of `intermediate_size` is replaced below.
    let file = &file.with_defaults(&json!({
        "hidden_size": 2048, "intermediate_size": 1, "num_hidden_layers": 40,
        "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
        "num_experts_per_tok": 8,
    }));
    let mut spec = read_hybrid(file, 2)?;
    let counts = ExpertCounts::read(file, 256, "num_experts_per_tok")?;
    let hidden = spec.hidden_size;
    let inner = file.size("moe_intermediate_size")?;
    let shared_inner = file.size("shared_expert_intermediate_size")?;
    let mlp = |prefix: &str, inner| Mlp::gated(prefix, hidden, inner, Activation::GatedSilu);
    for (index, layer) in spec.layers.iter_mut().enumerate() {
        let prefix = llama::layer_prefix(index) + "mlp.";
        let mut experts = counts.build(&prefix, "gate", |prefix| mlp(prefix, inner));
        experts.router.linear.modules.push(Module {
            prefers_floats: true,
            ..Module::new(format!("{prefix}shared_expert_gate"), 1)
        });
        experts.shared = Some(SharedExpert {
            input_norm: None,
            mlp: mlp(&format!("{prefix}shared_expert."), shared_inner),
            output_norm: None,
            is_gated: true,
        });
        layer.feed_forward = FeedForward::Experts(Box::new(experts));
    }
    Ok(spec)
}

fn read_hybrid(file: &JsonFile, default_kv_heads: usize) -> Result<ModelSpec, ModelError> {
    let file = &file.ignoring(&["mlp_bias"]).with_absent(&json!({
        "vocab_size": 248_320, "num_attention_heads": 16, "head_dim": 256,
        "max_position_embeddings": 32_768, "partial_rotary_factor": 0.25,
        "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_num_key_heads": 16,
        "linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    }));
    let mut keys = llama::Keys::read(file, Some(default_kv_heads))?;
    keys.rope.features.rotates_partially = true;
    let mut spec = keys.build(file)?;
    spec.offset_norms(1.0);
    qwen::add_qk_norms(&mut spec);
    for (_, attention) in spec.attentions_mut() {
        add_gates(attention);
    }

    let interval = file.size("full_attention_interval")?;
    let is_linear = |index: usize| !(index + 1).is_multiple_of(interval);
    let types = file.layer_types(spec.layers.len(), LayerType::Linear, is_linear)?;
    if !types.contains(&LayerType::Full) {
        return Err(file.refuse("`layer_types` with no full attention is not supported"));
    }
    let heads = delta_heads(file)?;
    for (index, layer) in spec.layers.iter_mut().enumerate() {
        if types[index] == LayerType::Linear {
            let prefix = llama::layer_prefix(index) + "linear_attn.";
            let net = delta_net(&prefix, spec.hidden_size, heads, spec.norm.eps);
            layer.mixer = Mixer::GatedDeltaNet(Box::new(net));
        }
    }
    Ok(spec)
}

/// `q_proj` has the rows of each head's gate after those of its query.
fn add_gates(attention: &mut Attention) {
    let block = attention.heads.dim;
    let modules = &mut attention.qkv_proj.modules;
    modules[0].rows = Rows::EvenBlocks(block);
    modules.push(Module {
        rows: Rows::OddBlocks(block),
        ..modules[0].clone()
    });
    attention.heads.has_gates = true;
}

fn delta_heads(file: &JsonFile) -> Result<DeltaHeads, ModelError> {
    let heads = DeltaHeads {
        key: file.at_most("linear_num_key_heads", MAX_DELTA_HEADS)?,
        value: file.at_most("linear_num_value_heads", MAX_DELTA_HEADS)?,
        key_dim: file.at_most("linear_key_head_dim", MAX_HEAD_DIM)?,
        value_dim: file.at_most("linear_value_head_dim", MAX_HEAD_DIM)?,
        taps: file.at_most("linear_conv_kernel_dim", MAX_TAPS)?,
        is_tiled: false,
    };
    if !heads.value.is_multiple_of(heads.key) {
        return Err(file.refuse(format!(
            "`linear_num_key_heads` ({}) must divide `linear_num_value_heads` ({})",
            heads.key, heads.value
        )));
    }
    Ok(heads)
}

fn delta_net(prefix: &str, hidden: usize, heads: DeltaHeads, eps: f64) -> GatedDeltaNet {
    let projections = [
        ("in_proj_qkv", heads.conv_width()),
        ("in_proj_z", heads.value_width()),
        ("in_proj_b", heads.value),
        ("in_proj_a", heads.value),
    ];
    let mut in_proj = Linear::new(prefix, &projections, hidden, false);
    for module in &mut in_proj.modules[2..] {
        module.prefers_floats = true;
    }
    GatedDeltaNet {
        in_proj,
        conv1d: Vector {
            name: format!("{prefix}conv1d.weight"),
            shape: vec![heads.conv_width(), 1, heads.taps],
        },
        a_log: Vector::new(format!("{prefix}A_log"), heads.value),
        is_a_log_raised: false,
        dt_bias: Vector::new(format!("{prefix}dt_bias"), heads.value),
        norm: Norm::rms(&format!("{prefix}norm"), heads.value_dim, eps),
        out_proj: Linear::new(prefix, &[("out_proj", hidden)], heads.value_width(), false),
        heads,
    }
}
