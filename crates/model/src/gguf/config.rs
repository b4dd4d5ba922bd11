//! Translates a GGUF file's metadata to the config that `transformers` has for the model. Where the
//! metadata are silent, the value is the one that llama.cpp takes.

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{Gguf, is_header_only};
use crate::{
    Dtype, ModelError,
    config::{MAX_LAYERS, Mixer, ModelSpec},
    files::JsonFile,
};

type Translator = fn(&Metadata) -> Result<Value, ModelError>;

/// Each architecture has its name in GGUF, and a function that gives the keys that are its own.
const ARCHITECTURES: [(&str, Translator); 16] = [
    ("llama", llama),
    ("mistral3", mistral3),
    ("qwen2", |_| Ok(json!({"model_type": "qwen2"}))),
    ("qwen3", |_| Ok(json!({"model_type": "qwen3"}))),
    ("qwen3moe", qwen3_moe),
    ("qwen35", qwen3_5),
    ("qwen35moe", qwen3_5),
    ("gemma2", gemma2),
    ("gemma3", gemma3),
    ("gemma4", gemma4),
    ("gpt-oss", gpt_oss),
    ("granite", granite),
    ("granitemoe", granite),
    ("phi3", phi3),
    ("smollm3", smollm3),
    ("gpt2", gpt2),
];

/// Returns the model with no matrix packed, and the text of its config.
pub(super) fn read(gguf: &Gguf) -> Result<(ModelSpec, String), ModelError> {
    let architecture: String = gguf.require("general.architecture")?;
    let mut known = ARCHITECTURES.into_iter();
    let Some((_, translate)) = known.find(|(name, _)| *name == architecture) else {
        return Err(gguf.refuse(format!(
            "architecture {architecture:?} is not supported; in GGUF, Plimsoll runs {}",
            ARCHITECTURES.map(|(name, _)| name).join(", ")
        )));
    };
    let metadata = Metadata::new(gguf, architecture)?;
    let config = merged(shared_keys(&metadata)?, translate(&metadata)?);
    let text = config.to_string();
    let mut spec = ModelSpec::of_config(&JsonFile::new(&gguf.path, config))?;

    // The converter has added the 1 to the norms that store their weights less 1.
    spec.offset_norms(0.0);
    for layer in &mut spec.layers {
        if let Mixer::GatedDeltaNet(net) = &mut layer.mixer {
            net.is_a_log_raised = true;
            net.heads.is_tiled = true;
        }
    }
    slow_rope(&metadata, &mut spec)?;
    Ok((spec, text))
}

/// The keys that start with the architecture's name.
struct Metadata<'a> {
    gguf: &'a Gguf,
    architecture: String,
    num_layers: usize,
}

/// A setting that may differ from layer to layer.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a number, or one for each layer")]
enum PerLayer {
    Same(usize),
    Each(Vec<usize>),
}

/// Which layers have a sliding window.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a period, or a flag for each layer")]
enum Pattern {
    /// All layers do but the last of every so many.
    Period(usize),
    Each(Vec<bool>),
}

impl<'a> Metadata<'a> {
    fn new(gguf: &'a Gguf, architecture: String) -> Result<Self, ModelError> {
        let mut metadata = Self {
            gguf,
            architecture,
            num_layers: 0,
        };
        // The last blocks may be heads for multi-token prediction, which are not run.
        let blocks: usize = metadata.require("block_count")?;
        let predicting = metadata.get("nextn_predict_layers")?.unwrap_or(0);
        metadata.num_layers = blocks.saturating_sub(predicting);
        if !(1..=MAX_LAYERS).contains(&metadata.num_layers) {
            let problem = format!("`block_count` is {blocks}, but must be from 1 to {MAX_LAYERS}");
            return Err(gguf.refuse(problem));
        }
        Ok(metadata)
    }

    fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, ModelError> {
        self.gguf.get(&format!("{}.{key}", self.architecture))
    }

    fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T, ModelError> {
        self.gguf.require(&format!("{}.{key}", self.architecture))
    }

    /// A number for which 0 means none.
    fn number(&self, key: &str) -> Result<Option<f64>, ModelError> {
        Ok(self.get(key)?.filter(|number| *number != 0.0))
    }

    fn in_layer(&self, key: &str, layer: usize) -> Result<Option<usize>, ModelError> {
        Ok(match self.get(key)? {
            Some(PerLayer::Same(value)) => Some(value),
            Some(PerLayer::Each(values)) => values.get(layer).copied(),
            None => None,
        })
    }

    fn head_dim(&self) -> Result<usize, ModelError> {
        match self.get("attention.key_length")? {
            Some(dim) => Ok(dim),
            None => self.hidden_per_head(),
        }
    }

    fn hidden_per_head(&self) -> Result<usize, ModelError> {
        let hidden: usize = self.require("embedding_length")?;
        let heads = self.in_layer("attention.head_count", 0)?;
        Ok(hidden / heads.unwrap_or(1).max(1))
    }

    fn has_experts(&self) -> Result<bool, ModelError> {
        Ok(self.number("expert_count")?.is_some())
    }

    fn sliding_layers(&self, usual_period: usize) -> Result<Vec<bool>, ModelError> {
        let pattern = self.get("attention.sliding_window_pattern")?;
        Ok(match pattern.unwrap_or(Pattern::Period(usual_period)) {
            Pattern::Each(flags) => flags.into_iter().take(self.num_layers).collect(),
            Pattern::Period(period) => {
                let counts = 1..=self.num_layers;
                counts.map(|count| !count.is_multiple_of(period)).collect()
            }
        })
    }

    /// The factors that a small tensor has for RoPE's pairs of channels. They do not bear on memory,
    /// so ones stand in for them if there is only the file's header.
    fn rope_factors(&self, name: &str) -> Result<Option<Vec<f32>>, ModelError> {
        const MAX_PAIRS: usize = 512;
        let Some(tensor) = self.gguf.tensor(name) else {
            return Ok(None);
        };
        let ([pairs @ ..=MAX_PAIRS], Some(Dtype::F32)) = (tensor.shape(), tensor.float_type())
        else {
            return Err(tensor.refuse("must have one F32 for each pair of a head's channels"));
        };
        if is_header_only(&self.gguf.path) {
            return Ok(Some(vec![1.0; *pairs]));
        }
        let bytes = tensor.read()?;
        let floats = bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes);
        Ok(Some(floats.collect()))
    }
}

fn merged(mut base: Value, more: Value) -> Value {
    if let (Value::Object(base), Value::Object(more)) = (&mut base, more) {
        base.extend(more);
    }
    base
}

fn layer_types(other: &str, is_other: &[bool]) -> Value {
    let name = |&is_other: &bool| if is_other { other } else { "full_attention" };
    is_other.iter().map(name).collect()
}

fn shared_keys(metadata: &Metadata) -> Result<Value, ModelError> {
    let gguf = metadata.gguf;
    let Some(embeddings) = gguf.tensor("token_embd.weight") else {
        return Err(gguf.refuse("it has no tensor token_embd.weight"));
    };
    let heads = metadata.in_layer("attention.head_count", 0)?;
    Ok(json!({
        "vocab_size": embeddings.shape().first(),
        "hidden_size": metadata.require::<usize>("embedding_length")?,
        "intermediate_size": metadata.in_layer("feed_forward_length", 0)?.unwrap_or(1).max(1),
        "num_hidden_layers": metadata.num_layers,
        "num_attention_heads": heads,
        "num_key_value_heads": metadata.in_layer("attention.head_count_kv", 0)?.or(heads),
        "head_dim": metadata.head_dim()?,
        "max_position_embeddings": metadata.require::<usize>("context_length")?,
        "rms_norm_eps": metadata.get::<f64>("attention.layer_norm_rms_epsilon")?,
        "is_causal": metadata.get::<bool>("attention.causal")?,
        "tie_word_embeddings": gguf.tensor("output.weight").is_none(),
        "rope_parameters": rope(metadata)?,
        "sliding_window": metadata.number("attention.sliding_window")?,
        "final_logit_softcapping": metadata.number("final_logit_softcapping")?,
        "num_experts": metadata.number("expert_count")?,
        "num_experts_per_tok": metadata.number("expert_used_count")?,
        "moe_intermediate_size": metadata.in_layer("expert_feed_forward_length", 0)?,
    }))
}

fn rope(metadata: &Metadata) -> Result<Value, ModelError> {
    let scaling = |key: &str| metadata.number(&format!("rope.scaling.{key}"));
    let factor = scaling("factor")?.or(metadata.number("rope.scale_linear")?);
    let kind: Option<String> = metadata.get("rope.scaling.type")?;
    let kind = match (kind.as_deref(), factor) {
        (Some("none"), _) | (_, None) => "default",
        (kind, Some(_)) => kind.unwrap_or("linear"),
    };
    // Half a channel more keeps the product from being rounded down.
    let head_dim = metadata.head_dim()? as f64;
    let rotated = metadata.number("rope.dimension_count")?;
    let share = rotated.map(|rotated| ((rotated + 0.5) / head_dim).min(1.0));
    // Ollama's own converter writes the second key for Gemma 3.
    let theta = metadata.number("rope.freq_base")?;
    let theta = theta.or(metadata.number("rope.global.freq_base")?);
    Ok(json!({
        "rope_type": kind,
        "rope_theta": theta.unwrap_or(1e4),
        "partial_rotary_factor": share,
        "factor": factor,
        "original_max_position_embeddings": scaling("original_context_length")?,
        "beta_fast": scaling("yarn_beta_fast")?,
        "beta_slow": scaling("yarn_beta_slow")?,
        "truncate": metadata.get::<bool>("rope.scaling.yarn_truncate")?,
    }))
}

/// Llama 3's scaling and Gemma 4's are stored as a factor for each frequency of the layers with
/// full attention.
fn slow_rope(metadata: &Metadata, spec: &mut ModelSpec) -> Result<(), ModelError> {
    let Some(factors) = metadata.rope_factors("rope_freqs.weight")? else {
        return Ok(());
    };
    for (_, attention) in spec.attentions_mut() {
        let (Some(rope), None) = (&mut attention.rope, attention.heads.window) else {
            continue;
        };
        let pairs = rope.frequencies.len();
        if factors.len() != pairs || !factors.iter().all(|factor| *factor > 0.0) {
            let problem = format!("tensor rope_freqs.weight must have {pairs} positive numbers");
            return Err(metadata.gguf.refuse(problem));
        }
        for (frequency, factor) in rope.frequencies.iter_mut().zip(&factors) {
            *frequency /= factor;
        }
    }
    Ok(())
}

/// Mistral and Mixtral are converted as Llama, without their sliding windows.
fn llama(metadata: &Metadata) -> Result<Value, ModelError> {
    let has_experts = metadata.has_experts()?;
    Ok(json!({
        "model_type": if has_experts { "mixtral" } else { "llama" },
        "sliding_window": null,
    }))
}

fn mistral3(metadata: &Metadata) -> Result<Value, ModelError> {
    let own = json!({
        "mscale": 1,
        "mscale_all_dim": metadata.number("rope.scaling.yarn_log_multiplier")?,
        "llama_4_scaling_beta": metadata.number("attention.temperature_scale")?,
    });
    Ok(json!({"model_type": "ministral3", "rope_parameters": merged(rope(metadata)?, own)}))
}

fn qwen3_moe(_: &Metadata) -> Result<Value, ModelError> {
    Ok(json!({"model_type": "qwen3_moe", "norm_topk_prob": true}))
}

fn qwen3_5(metadata: &Metadata) -> Result<Value, ModelError> {
    let has_experts = metadata.has_experts()?;
    let value_heads: usize = metadata.require("ssm.time_step_rank")?;
    let value_width: usize = metadata.require("ssm.inner_size")?;
    let recurrent: Option<Vec<bool>> = metadata.get("attention.recurrent_layers")?;
    let types = recurrent.map(|mut flags| {
        flags.truncate(metadata.num_layers);
        layer_types("linear_attention", &flags)
    });
    Ok(json!({
        "model_type": if has_experts { "qwen3_5_moe_text" } else { "qwen3_5_text" },
        "layer_types": types,
        "full_attention_interval": metadata.get("full_attention_interval")?.unwrap_or(4),
        "partial_rotary_factor": 1,
        "linear_conv_kernel_dim": metadata.require::<usize>("ssm.conv_kernel")?,
        "linear_num_key_heads": metadata.require::<usize>("ssm.group_count")?,
        "linear_key_head_dim": metadata.require::<usize>("ssm.state_size")?,
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": value_width.checked_div(value_heads),
        "shared_expert_intermediate_size": metadata.number("expert_shared_feed_forward_length")?,
    }))
}

/// Gemma 2 and 3 scale their scores by the head size, except for the models of 27B parameters.
/// Nothing in the file says so, but those have this many layers.
fn query_pre_attn_scalar(metadata: &Metadata, layers_of_27b: usize) -> Result<usize, ModelError> {
    if metadata.num_layers == layers_of_27b {
        metadata.hidden_per_head()
    } else {
        metadata.head_dim()
    }
}

fn gemma2(metadata: &Metadata) -> Result<Value, ModelError> {
    Ok(json!({
        "model_type": "gemma2",
        "layer_types": layer_types("sliding_attention", &metadata.sliding_layers(2)?),
        "sliding_window": metadata.get("attention.sliding_window")?.unwrap_or(4096),
        "query_pre_attn_scalar": query_pre_attn_scalar(metadata, 46)?,
        "attn_logit_softcapping": metadata.number("attn_logit_softcapping")?.unwrap_or(50.0),
        "final_logit_softcapping": metadata.number("final_logit_softcapping")?.unwrap_or(30.0),
    }))
}

fn rope_of_each_type(metadata: &Metadata) -> Result<Value, ModelError> {
    let sliding_theta = metadata.number("rope.freq_base_swa")?.unwrap_or(1e4);
    Ok(json!({
        "full_attention": rope(metadata)?,
        "sliding_attention": {"rope_theta": sliding_theta},
    }))
}

fn gemma3(metadata: &Metadata) -> Result<Value, ModelError> {
    let has_windows = metadata.number("attention.sliding_window")?.is_some();
    let sliding = metadata.sliding_layers(if has_windows { 6 } else { 1 })?;
    Ok(json!({
        "model_type": "gemma3_text",
        "layer_types": layer_types("sliding_attention", &sliding),
        "query_pre_attn_scalar": query_pre_attn_scalar(metadata, 62)?,
        "rope_parameters": rope_of_each_type(metadata)?,
    }))
}

fn gemma4(metadata: &Metadata) -> Result<Value, ModelError> {
    let gguf = metadata.gguf;
    let sliding = metadata.sliding_layers(6)?;
    let first_of = |slides: bool| sliding.iter().position(|&own| own == slides).unwrap_or(0);
    let kv_heads = |slides| metadata.in_layer("attention.head_count_kv", first_of(slides));
    let inner = |layer| metadata.in_layer("feed_forward_length", layer);
    let has_in_full_layer = |name: &str| {
        let name = format!("blk.{}.{name}.weight", first_of(false));
        gguf.tensor(&name).is_some()
    };
    let full_layer = json!({
        "head_dim": metadata.head_dim()?,
        "num_key_value_heads": kv_heads(false)?,
    });
    let full_layers = (0..sliding.len()).filter(|&index| !sliding[index]);
    let per_layer = full_layers.map(|index| (index.to_string(), full_layer.clone()));
    let per_layer_table = gguf.tensor("per_layer_token_embd.weight");
    Ok(json!({
        "model_type": "gemma4_text",
        "layer_types": layer_types("sliding_attention", &sliding),
        "rope_parameters": rope_of_each_type(metadata)?,
        "head_dim": metadata.require::<usize>("attention.key_length_swa")?,
        "num_key_value_heads": kv_heads(true)?,
        "per_layer_config": Value::from_iter(per_layer),
        "attention_k_eq_v": has_in_full_layer("attn_k") && !has_in_full_layer("attn_v"),
        "num_kv_shared_layers": metadata.number("attention.shared_kv_layers")?,
        "use_double_wide_mlp": inner(metadata.num_layers - 1)? != inner(0)?,
        "hidden_size_per_layer_input": metadata.number("embedding_length_per_layer_input")?,
        "vocab_size_per_layer_input": per_layer_table.and_then(|table| table.shape().first()),
        "enable_moe_block": metadata.has_experts()?,
        "top_k_experts": metadata.number("expert_used_count")?,
    }))
}

fn gpt_oss(metadata: &Metadata) -> Result<Value, ModelError> {
    // The first files do not say that this model's YaRN is not truncated.
    let truncate = metadata.get("rope.scaling.yarn_truncate")?.unwrap_or(false);
    Ok(json!({
        "model_type": "gpt_oss",
        "layer_types": layer_types("sliding_attention", &metadata.sliding_layers(2)?),
        "intermediate_size": metadata.in_layer("expert_feed_forward_length", 0)?,
        "rope_parameters": merged(rope(metadata)?, json!({"truncate": truncate})),
    }))
}

fn granite(metadata: &Metadata) -> Result<Value, ModelError> {
    if metadata.get("rope.scaling.finetuned")? == Some(false) {
        return Err(metadata
            .gguf
            .refuse("Granite without RoPE is not supported"));
    }
    let has_experts = metadata.has_experts()?;
    let usual_scale = (metadata.head_dim()? as f64).sqrt().recip();
    Ok(json!({
        "model_type": if has_experts { "granitemoe" } else { "granite" },
        "attention_multiplier": metadata.number("attention.scale")?.unwrap_or(usual_scale),
        "embedding_multiplier": metadata.number("embedding_scale")?,
        "residual_multiplier": metadata.number("residual_scale")?,
        "logits_scaling": metadata.number("logit_scale")?,
    }))
}

fn phi3(metadata: &Metadata) -> Result<Value, ModelError> {
    let mut parameters = rope(metadata)?;
    if let Some(long_factor) = metadata.rope_factors("rope_factors_long.weight")? {
        let long_rope = json!({
            "rope_type": "longrope",
            "long_factor": long_factor,
            "short_factor": metadata.rope_factors("rope_factors_short.weight")?,
            "attention_factor": metadata.number("rope.scaling.attn_factor")?.unwrap_or(1.0),
        });
        parameters = merged(parameters, long_rope);
    }
    Ok(json!({
        "model_type": "phi3",
        "original_max_position_embeddings": parameters["original_max_position_embeddings"],
        "rope_parameters": parameters,
    }))
}

fn smollm3(metadata: &Metadata) -> Result<Value, ModelError> {
    let has_rope: Option<Vec<bool>> = metadata.get("attention.rope_pattern")?;
    let entries = has_rope.map(|flags| Vec::from_iter(flags.into_iter().map(u8::from)));
    Ok(json!({"model_type": "smollm3", "no_rope_layers": entries}))
}

fn gpt2(metadata: &Metadata) -> Result<Value, ModelError> {
    Ok(json!({
        "model_type": "gpt2",
        "n_inner": metadata.in_layer("feed_forward_length", 0)?,
        "layer_norm_epsilon": metadata.get::<f64>("attention.layer_norm_epsilon")?,
    }))
}
