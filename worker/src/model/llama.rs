//! The Llama architecture.

use plimsoll_plan::config::ModelConfig;
use tch::Tensor;

use super::layers::{GatedMlp, Linear, Pass, RmsNorm, Rotary, SelfAttention};
use crate::{Result, backend::Backend, batch::Batch, memory::KvCache, weights::Weights};

pub struct Llama {
    embed_tokens: Linear,
    layers: Vec<Layer>,
    norm: RmsNorm,
    /// `None` when it is tied to `embed_tokens`.
    lm_head: Option<Linear>,
    rotary: Rotary,
}

impl Llama {
    pub fn load(weights: &Weights, config: &ModelConfig) -> Result<Self> {
        let table = |name: &str| {
            Linear::load(weights, &[(name.to_owned(), config.vocab_size)], config.hidden_size, false)
        };
        let layer = |index| Layer::load(weights, &format!("model.layers.{index}"), config);
        Ok(Self {
            embed_tokens: table("model.embed_tokens")?,
            lm_head: (!config.tied_embeddings).then(|| table("lm_head")).transpose()?,
            layers: (0..config.layers).map(layer).collect::<Result<_>>()?,
            norm: RmsNorm::load(weights, "model.norm", config.hidden_size, config.rms_norm_eps)?,
            rotary: Rotary::new(&config.rope, weights.backend.layout().device)?,
        })
    }

    /// Adds the batch to the cache, and returns `[batch.logit_rows, vocabulary]` if it has any such rows.
    /// It runs as many layers as the cache has.
    pub fn forward(&self, backend: &dyn Backend, batch: &Batch, cache: &KvCache) -> Result<Option<Tensor>> {
        let pass = Pass { backend, batch, angles: self.rotary.at(&batch.positions)? };
        let mut x = self.embed_tokens.embed(&batch.token_ids)?; // [tokens, hidden]
        for (layer, cache) in self.layers.iter().zip(cache.layers()) {
            x = layer.forward(x, cache, &pass)?;
        }
        if batch.logit_rows.numel() == 0 {
            return Ok(None);
        }
        let last = self.norm.forward(&x.f_index_select(0, &batch.logit_rows)?)?;
        self.lm_head.as_ref().unwrap_or(&self.embed_tokens).forward(&last).map(Some)
    }
}

struct Layer {
    input_layernorm: RmsNorm,
    self_attn: SelfAttention,
    post_attention_layernorm: RmsNorm,
    mlp: GatedMlp,
}

impl Layer {
    fn load(weights: &Weights, name: &str, config: &ModelConfig) -> Result<Self> {
        let ModelConfig {
            hidden_size: hidden,
            intermediate_size: inner,
            heads,
            attention_bias,
            mlp_bias,
            ..
        } = *config;
        let norm =
            |part: &str| RmsNorm::load(weights, &format!("{name}.{part}"), hidden, config.rms_norm_eps);
        Ok(Self {
            input_layernorm: norm("input_layernorm")?,
            self_attn: SelfAttention::load(
                weights,
                &format!("{name}.self_attn"),
                hidden,
                heads,
                attention_bias,
            )?,
            post_attention_layernorm: norm("post_attention_layernorm")?,
            mlp: GatedMlp::load(weights, &format!("{name}.mlp"), hidden, inner, mlp_bias)?,
        })
    }

    fn forward(&self, mut x: Tensor, cache: &Tensor, pass: &Pass) -> Result<Tensor> {
        x = x.f_add_(&self.self_attn.forward(&self.input_layernorm.forward(&x)?, cache, pass)?)?;
        Ok(x.f_add_(&self.mlp.forward(&self.post_attention_layernorm.forward(&x)?)?)?)
    }
}
