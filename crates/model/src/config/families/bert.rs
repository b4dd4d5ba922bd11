//! BERT and RoBERTa, of which XLM-RoBERTa is one: encoders, whose tokens all attend to each other.
//!
//! They normalise the residual stream itself, after each part of a layer. That is the same as a
//! norm before the next part which [replaces the stream](Norm::replaces_stream). So the norm of the
//! embeddings opens the first layer, and the last layer's is the model's final norm.

use plimsoll_units::Tokens;
use serde::Deserialize;
use serde_json::json;

use crate::{
    ModelError,
    config::{
        Activation, Attention, Classifier, Heads, Layer, Linear, MAX_HEAD_DIM, MAX_LAYERS, Mlp,
        ModelSpec, Norm, Pooler, PoolerHead, PoolingMode, Rows, at_most, epsilon, size,
    },
    files::JsonFile,
};

#[derive(Deserialize)]
struct Keys {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    max_position_embeddings: usize,
    type_vocab_size: usize,
    hidden_act: String,
    layer_norm_eps: f64,
    position_embedding_type: String,
    #[serde(default)]
    is_decoder: bool,
}

pub(super) fn read(file: &JsonFile) -> Result<ModelSpec, ModelError> {
    read_encoder(file, 0)
}

/// RoBERTa counts positions from the id after that of its padding token.
pub(super) fn read_roberta(file: &JsonFile) -> Result<ModelSpec, ModelError> {
    let pad_token_id: u32 = file.get("pad_token_id")?.unwrap_or(1);
    read_encoder(file, pad_token_id as usize + 1)
}

pub(super) fn read_reranker(file: &JsonFile) -> Result<ModelSpec, ModelError> {
    with_classifier(file, read(file)?, "pooler.dense", "classifier")
}

pub(super) fn read_roberta_reranker(file: &JsonFile) -> Result<ModelSpec, ModelError> {
    let encoder = read_roberta(file)?;
    with_classifier(file, encoder, "classifier.dense", "classifier.out_proj")
}

fn read_encoder(file: &JsonFile, first_position: usize) -> Result<ModelSpec, ModelError> {
    let with_defaults = file.with_defaults(&json!({
        "vocab_size": 30_522, "hidden_size": 768, "intermediate_size": 3072,
        "num_hidden_layers": 12, "num_attention_heads": 12, "max_position_embeddings": 512,
        "type_vocab_size": 2, "hidden_act": "gelu", "layer_norm_eps": 1e-12,
        "position_embedding_type": "absolute",
    }));
    let keys: Keys = with_defaults.parse()?;
    keys.build(first_position)
        .map_err(|problem| file.refuse(problem))
}

/// `dense` and `out_proj` are the names of the classifier's two modules.
fn with_classifier(
    file: &JsonFile,
    mut spec: ModelSpec,
    dense: &str,
    out_proj: &str,
) -> Result<ModelSpec, ModelError> {
    let labels: Option<serde_json::Map<_, _>> = file.get("id2label")?;
    let num_labels = file.get("num_labels")?.or(labels.map(|names| names.len()));
    let num_labels = num_labels.unwrap_or(2);
    if num_labels != 1 {
        return Err(file.refuse(format!(
            "the model classifies into {num_labels} labels, but only a reranker, which has 1, is \
             supported"
        )));
    }
    let hidden = spec.hidden_size;
    let classifier = Classifier {
        dense: Linear::new("", &[(dense, hidden)], hidden, true),
        out_proj: Linear::new("", &[(out_proj, 1)], hidden, true),
        has_sigmoid: true,
    };
    spec.skipped_tensors
        .retain(|prefix| !dense.starts_with(prefix));
    spec.pooler = Some(Pooler {
        mode: PoolingMode::Cls,
        head: PoolerHead::Score(classifier),
    });
    Ok(spec)
}

impl Keys {
    fn refuse_unsupported(&self) -> Result<(), String> {
        if self.is_decoder {
            return Err("`is_decoder` is true, which is not supported".to_owned());
        }
        if self.position_embedding_type != "absolute" {
            return Err(format!(
                "`position_embedding_type` {:?} is not supported; only \"absolute\" is",
                self.position_embedding_type
            ));
        }
        Ok(())
    }

    fn build(&self, first_position: usize) -> Result<ModelSpec, String> {
        self.refuse_unsupported()?;
        let hidden = size("hidden_size", self.hidden_size)?;
        let num_layers = at_most("num_hidden_layers", self.num_hidden_layers, MAX_LAYERS)?;
        let eps = epsilon("layer_norm_eps", self.layer_norm_eps)?;
        let table = |name: &str, rows| Linear::table(&format!("embeddings.{name}"), rows, hidden);

        let mut layers = Vec::new();
        let mut last_norm = Norm::layer("embeddings.LayerNorm", hidden, eps);
        for index in 0..num_layers {
            let prefix = format!("encoder.layer.{index}.");
            let norm = |part| Norm::layer(&format!("{prefix}{part}.LayerNorm"), hidden, eps);
            layers.push(Layer::new(
                last_norm.replacing_stream(),
                self.attention(&prefix)?,
                norm("attention.output").replacing_stream(),
                self.mlp(&prefix)?,
            ));
            last_norm = norm("output");
        }

        let stored_positions = size("max_position_embeddings", self.max_position_embeddings)?;
        let max_positions = size(
            "max_position_embeddings - pad_token_id - 1",
            stored_positions.saturating_sub(first_position),
        )?;
        let mut positions = table("position_embeddings", max_positions);
        positions.modules[0].rows = Rows::After(first_position);
        let token_types = size("type_vocab_size", self.type_vocab_size)?;
        let words = table("word_embeddings", size("vocab_size", self.vocab_size)?);
        let mut spec = ModelSpec {
            embed_positions: Some(positions),
            embed_token_types: Some(table("token_type_embeddings", token_types)),
            skipped_tensors: vec!["pooler.".to_owned(), "cls.".to_owned()],
            ..ModelSpec::new(words, layers, last_norm, Tokens(max_positions))
        };
        // This is what sentence-transformers makes of an encoder that has none of its files.
        spec.replace_head_with(Pooler {
            mode: PoolingMode::Mean,
            head: PoolerHead::Embedding {
                dimensions: hidden,
                normalizes: false,
            },
        });
        Ok(spec)
    }

    fn attention(&self, prefix: &str) -> Result<Attention, String> {
        let hidden = self.hidden_size;
        let count = size("num_attention_heads", self.num_attention_heads)?;
        if !hidden.is_multiple_of(count) {
            return Err(format!(
                "`num_attention_heads` ({count}) must divide `hidden_size` ({hidden})"
            ));
        }
        let key = "hidden_size ÷ num_attention_heads";
        let heads = Heads {
            is_bidirectional: true,
            ..Heads::new(count, count, at_most(key, hidden / count, MAX_HEAD_DIM)?)
        };
        let prefix = format!("{prefix}attention.");
        let qkv = ["self.query", "self.key", "self.value"].map(|name| (name, hidden));
        Ok(Attention::new(
            Linear::new(&prefix, &qkv, hidden, true),
            Linear::new(&prefix, &[("output.dense", hidden)], hidden, true),
            heads,
        ))
    }

    fn mlp(&self, prefix: &str) -> Result<Mlp, String> {
        let hidden = self.hidden_size;
        let inner = size("intermediate_size", self.intermediate_size)?;
        Ok(Mlp {
            gate_up_proj: Linear::new(prefix, &[("intermediate.dense", inner)], hidden, true),
            activation: Activation::named("hidden_act", &self.hidden_act)?,
            down_proj: Linear::new(prefix, &[("output.dense", hidden)], inner, true),
        })
    }
}
