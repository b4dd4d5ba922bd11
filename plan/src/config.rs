//! `config.json`: a model's architecture and sizes.

use std::path::Path;

use serde::{Deserialize, de::IgnoredAny};

use crate::{
    ModelError,
    files::read_json,
    rope::{Rope, RopeSettings},
    units::Tokens,
};

/// No real size comes near this, and products of two such sizes cannot overflow.
const MAX_SIZE: usize = 1 << 24;
/// The start-up check runs with the model's head size, before the memory plan is made.
const MAX_HEAD_DIM: usize = 1024;
const MAX_LAYERS: usize = 4096;

pub(crate) const EMBEDDINGS: &str = "model.embed_tokens.weight";
pub(crate) const HEAD: &str = "lm_head.weight";

/// A checked Llama configuration.
#[derive(Debug, Clone, PartialEq)]
pub struct ModelConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub layers: usize,
    pub heads: Heads,
    pub max_positions: Tokens,
    pub rms_norm_eps: f64,
    pub rope: Rope,
    pub tied_embeddings: bool,
    pub attention_bias: bool,
    pub mlp_bias: bool,
}

/// The shape of attention.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Heads {
    pub query: usize,
    /// Divides `query`.
    pub kv: usize,
    pub dim: usize,
}

impl Heads {
    /// The query heads that share one key head.
    pub fn group(self) -> usize {
        self.query / self.kv
    }

    /// The numbers in one token's queries.
    pub fn query_width(self) -> usize {
        self.query * self.dim
    }

    /// The numbers in one token's keys, and in its values.
    pub fn kv_width(self) -> usize {
        self.kv * self.dim
    }

    /// The numbers in one token's queries, keys and values together.
    pub fn qkv_width(self) -> usize {
        self.query_width() + 2 * self.kv_width()
    }
}

/// Read first, so that another architecture is named rather than missing Llama's keys.
#[derive(Deserialize)]
struct Identity {
    model_type: Option<String>,
    #[serde(default)]
    architectures: Vec<String>,
    quantization_config: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct LlamaKeys {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: Option<usize>,
    hidden_act: Option<String>,
    rms_norm_eps: Option<f64>,
    rope_theta: Option<f64>,
    rope_scaling: Option<RopeSettings>,
    rope_parameters: Option<RopeSettings>,
    partial_rotary_factor: Option<f64>,
    #[serde(default)]
    tie_word_embeddings: bool,
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    mlp_bias: bool,
}

impl ModelConfig {
    pub fn read(folder: &Path) -> Result<Self, ModelError> {
        let path = folder.join("config.json");
        let refuse = |problem: String| ModelError::file(&path, problem);
        let missing = || refuse("no such file; a model folder has config.json at its top".to_owned());
        read_json::<Identity>(&path)?.ok_or_else(missing)?.check().map_err(refuse)?;
        read_json::<LlamaKeys>(&path)?.ok_or_else(missing)?.check().map_err(refuse)
    }

    /// The name and shape of every tensor that a checkpoint must have.
    pub fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let Self { hidden_size: hidden, intermediate_size: inner, heads, attention_bias, mlp_bias, .. } =
            *self;
        let mut tensors = vec![
            (EMBEDDINGS.to_owned(), vec![self.vocab_size, hidden]),
            ("model.norm.weight".to_owned(), vec![hidden]),
        ];
        tensors.extend((!self.tied_embeddings).then(|| (HEAD.to_owned(), vec![self.vocab_size, hidden])));
        for layer in 0..self.layers {
            for norm in ["input_layernorm", "post_attention_layernorm"] {
                tensors.push((format!("model.layers.{layer}.{norm}.weight"), vec![hidden]));
            }
            for (name, outputs, inputs, bias) in [
                ("self_attn.q_proj", heads.query_width(), hidden, attention_bias),
                ("self_attn.k_proj", heads.kv_width(), hidden, attention_bias),
                ("self_attn.v_proj", heads.kv_width(), hidden, attention_bias),
                ("self_attn.o_proj", hidden, heads.query_width(), attention_bias),
                ("mlp.gate_proj", inner, hidden, mlp_bias),
                ("mlp.up_proj", inner, hidden, mlp_bias),
                ("mlp.down_proj", hidden, inner, mlp_bias),
            ] {
                tensors.push((format!("model.layers.{layer}.{name}.weight"), vec![outputs, inputs]));
                tensors.extend(bias.then(|| (format!("model.layers.{layer}.{name}.bias"), vec![outputs])));
            }
        }
        tensors
    }

    /// The numbers in the model, with tied embeddings counted once.
    pub fn parameters(&self) -> usize {
        self.tensors().iter().map(|(_, shape)| shape.iter().product()).fold(0, usize::saturating_add)
    }
}

impl Identity {
    fn check(self) -> Result<(), String> {
        let is_llama = |name: &String| name.eq_ignore_ascii_case("LlamaForCausalLM");
        let supported = match (&self.model_type, self.architectures.first()) {
            (Some(kind), first) => kind == "llama" && first.is_none_or(is_llama),
            (None, first) => first.is_some_and(is_llama),
        };
        if !supported {
            let name = self.architectures.first().cloned().unwrap_or_default();
            let kind = self.model_type.unwrap_or_default();
            return Err(format!(
                "architecture {name:?} (model_type {kind:?}) is not supported; Plimsoll runs LlamaForCausalLM"
            ));
        }
        match self.quantization_config {
            Some(_) => {
                Err("`quantization_config` is not supported; use an f32, f16 or bf16 checkpoint".to_owned())
            }
            None => Ok(()),
        }
    }
}

impl LlamaKeys {
    /// Defaults are those of `transformers`.
    fn check(self) -> Result<ModelConfig, String> {
        let size = |name: &str, value: usize| match value {
            1..=MAX_SIZE => Ok(value),
            _ => Err(format!("`{name}` is {value}, but must be from 1 to {MAX_SIZE}")),
        };
        let hidden_size = size("hidden_size", self.hidden_size)?;
        let query = size("num_attention_heads", self.num_attention_heads)?;
        let kv = size("num_key_value_heads", self.num_key_value_heads.unwrap_or(query))?;
        let dim = size("head_dim", self.head_dim.unwrap_or(hidden_size / query))?;
        let max_positions = size("max_position_embeddings", self.max_position_embeddings.unwrap_or(2048))?;
        if self.num_hidden_layers > MAX_LAYERS {
            return Err(format!(
                "`num_hidden_layers` is {}, but the limit is {MAX_LAYERS}",
                self.num_hidden_layers
            ));
        }
        if !query.is_multiple_of(kv) {
            return Err(format!("`num_key_value_heads` ({kv}) must divide `num_attention_heads` ({query})"));
        }
        if !dim.is_multiple_of(2) || dim > MAX_HEAD_DIM {
            return Err(format!("`head_dim` is {dim}, but must be an even number up to {MAX_HEAD_DIM}"));
        }
        if let Some(other) = self.hidden_act.filter(|name| name != "silu" && name != "swish") {
            return Err(format!("`hidden_act` {other:?} is not supported; only \"silu\" is"));
        }

        let theta = [&self.rope_scaling, &self.rope_parameters]
            .into_iter()
            .flatten()
            .find_map(|rope| rope.rope_theta);
        let rope = self.rope_scaling.or(self.rope_parameters).unwrap_or_default();
        if let Some(part) =
            rope.partial_rotary_factor.or(self.partial_rotary_factor).filter(|part| *part != 1.0)
        {
            return Err(format!("`partial_rotary_factor` {part} is not supported; only 1 is"));
        }

        Ok(ModelConfig {
            vocab_size: size("vocab_size", self.vocab_size)?,
            hidden_size,
            intermediate_size: size("intermediate_size", self.intermediate_size)?,
            layers: size("num_hidden_layers", self.num_hidden_layers)?,
            heads: Heads { query, kv, dim },
            max_positions: Tokens(max_positions),
            rms_norm_eps: self.rms_norm_eps.unwrap_or(1e-6),
            rope: rope.resolve(theta.or(self.rope_theta).unwrap_or(10_000.0), dim, max_positions)?,
            tied_embeddings: self.tie_word_embeddings,
            attention_bias: self.attention_bias,
            mlp_bias: self.mlp_bias,
        })
    }
}
