//! `config.json`: a model's architecture and sizes.

pub mod sentence_transformers;

mod attention;
mod blocks;
mod compressed_tensors;
mod delta_net;
mod encoding;
mod experts;
mod families;
mod gptq_awq;
mod keys;
mod layer;
mod parts;
mod pooler;
mod quant_method;
mod small_floats;
mod vision;

use std::path::Path;

use plimsoll_units::Tokens;

use self::sentence_transformers::Pipeline;
pub(crate) use self::small_floats::fp8;
pub use self::{
    attention::{Attention, Heads},
    blocks::{BlockScheme, BlockType, CHUNK_COLUMNS, ScaleType, Values, WHOLE_ROW},
    delta_net::{DeltaHeads, GatedDeltaNet},
    encoding::{Bits, Encoding, QuantScheme},
    experts::{Experts, MAX_EXPERTS, Router, SharedExpert},
    layer::{FeedForward, Layer, Mixer, Mlp, Norms, PerLayerInput},
    parts::{Activation, Linear, Module, Norm, Rows, Stored, Vector},
    pooler::{Classifier, Pooler, PoolerHead, PoolingMode},
    quant_method::FILES as QUANTIZATION_FILES,
    vision::{Family, Tower, Vision},
};
use crate::{
    ModelError,
    files::JsonFile,
    format::Format,
    gguf::{self, Gguf},
    lora,
    rope::Rope,
};

/// No real size comes near this, and products of two such sizes cannot overflow.
const MAX_SIZE: usize = 1 << 24;
/// The start-up check runs with the model's head size, before the memory plan is made.
const MAX_HEAD_DIM: usize = 1024;
pub(crate) const MAX_LAYERS: usize = 4096;

/// A model as its config alone describes it. A [`ResolvedModel`](crate::ResolvedModel) adds what
/// the checkpoint and the flags say.
#[derive(Debug, Clone, PartialEq)]
pub struct ModelSpec {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub max_positions: Tokens,
    pub embed_tokens: Linear,
    pub embedding_multiplier: f32,
    /// Learned position embeddings, which are added to those of the tokens.
    pub embed_positions: Option<Linear>,
    /// An encoder adds the first row to the tokens of a pair's first text, and any second row to
    /// those of the other.
    pub embed_token_types: Option<Linear>,
    pub per_layer_embeddings: Option<PerLayerEmbeddings>,
    /// At least one layer has attention with a KV cache.
    pub layers: Vec<Layer>,
    pub norm: Norm,
    /// The head is not used if the embeddings are tied.
    pub lm_head: Linear,
    pub tied_embeddings: bool,
    /// A logit `x` becomes `cap × tanh(x / cap)`.
    pub logit_soft_cap: Option<f32>,
    /// A model that has this embeds or reranks, and has no logits.
    pub pooler: Option<Pooler>,
    /// Only a model that takes images has this.
    pub vision: Option<Vision>,
    /// Whether the checkpoint has towers for images or sound that Plimsoll does not run.
    pub skips_towers: bool,
    /// The prefixes of the checkpoint's tensors that are never read.
    pub(crate) skipped_tensors: Vec<String>,
    pub format: Format,
    /// What the settings of a quantised checkpoint say, before any module is left out.
    pub(crate) stated_scheme: Option<QuantScheme>,
    /// The settings say that groups are scattered, so a module cannot do without its `g_idx`.
    pub(crate) act_order: bool,
    /// The rows and columns that share a scale, if the settings say that FP8 is scaled by blocks.
    pub(crate) stated_block: Option<[usize; 2]>,
}

/// A token has a further input for each layer: `table[token] × table_multiplier` plus
/// `norm(projection(embedding))`, both cut into a piece for each layer. The table is large and is
/// only looked up, so it stays in host memory.
#[derive(Debug, Clone, PartialEq)]
pub struct PerLayerEmbeddings {
    pub table: Linear,
    pub table_multiplier: f32,
    pub projection: Linear,
    /// The norm of one layer's piece.
    pub norm: Norm,
}

impl ModelSpec {
    /// `model` is a folder or a GGUF file.
    pub fn read(model: &Path) -> Result<Self, ModelError> {
        if gguf::is_gguf(model) {
            return Ok(Gguf::open(model)?.model()?.0);
        }
        Self::read_folder(model)
    }

    /// The model that a config describes, with no quantisation.
    pub(crate) fn of_config(file: &JsonFile) -> Result<Self, ModelError> {
        families::read(file)
    }

    fn read_folder(folder: &Path) -> Result<Self, ModelError> {
        let path = folder.join("config.json");
        let missing = || {
            if folder.join(lora::CONFIG).exists() {
                return ModelError::file(folder, lora::NOT_A_MODEL);
            }
            ModelError::file(
                &path,
                "no such file; a model folder has config.json at its top",
            )
        };
        let file = JsonFile::read(&path)?.ok_or_else(missing)?;
        let pipeline = Pipeline::read(folder)?;
        let mut spec = if pipeline.embeds() {
            // A class names a head, which an embedder's checkpoint need not have.
            Self::of_config(&file.ignoring(&["architectures"]))?
        } else {
            Self::of_config(&file)?
        };
        pipeline.apply(&file, &mut spec)?;
        quant_method::apply(folder, &file, spec)
    }

    /// A model of floats that has only these parts, and a head of its own.
    fn new(embed_tokens: Linear, layers: Vec<Layer>, norm: Norm, max_positions: Tokens) -> Self {
        let vocab_size = embed_tokens.outputs();
        let hidden_size = embed_tokens.inputs;
        Self {
            vocab_size,
            hidden_size,
            max_positions,
            embed_tokens,
            embedding_multiplier: 1.0,
            embed_positions: None,
            embed_token_types: None,
            per_layer_embeddings: None,
            layers,
            norm,
            lm_head: Linear::table("lm_head", vocab_size, hidden_size),
            tied_embeddings: false,
            logit_soft_cap: None,
            pooler: None,
            vision: None,
            skips_towers: false,
            skipped_tensors: Vec::new(),
            format: Format::Floats,
            stated_scheme: None,
            act_order: false,
            stated_block: None,
        }
    }

    /// The model then has no head of its own to load, just as if its embeddings were tied.
    fn replace_head_with(&mut self, pooler: Pooler) {
        self.pooler = Some(pooler);
        self.tied_embeddings = true;
        self.skipped_tensors.push("lm_head.".to_owned());
    }

    /// Whether each token attends to the later ones too. An input is then computed in one step.
    pub fn is_encoder(&self) -> bool {
        self.attentions()
            .any(|attention| attention.heads.is_bidirectional)
    }

    /// The logits that the model gives for a token.
    pub fn num_logits(&self) -> usize {
        self.output_matrix().map_or(0, Linear::outputs)
    }

    /// Says how much to add to the stored weights of the final norm, of those around each part of a
    /// layer, and of those on queries and keys.
    pub(crate) fn offset_norms(&mut self, offset: f32) {
        self.norm.weight_offset = offset;
        for layer in &mut self.layers {
            for Norms { input, output } in [&mut layer.mixer_norms, &mut layer.feed_forward_norms] {
                for norm in output.iter_mut().chain([input]) {
                    norm.weight_offset = offset;
                }
            }
        }
        for (_, attention) in self.attentions_mut() {
            for norm in attention.q_norm.iter_mut().chain(&mut attention.k_norm) {
                norm.weight_offset = offset;
            }
        }
    }

    pub fn attentions(&self) -> impl Iterator<Item = &Attention> {
        self.layers.iter().filter_map(Layer::attention)
    }

    /// The attention of each layer that has it, with the layer's index.
    pub(crate) fn attentions_mut(&mut self) -> impl Iterator<Item = (usize, &mut Attention)> {
        let layers = self.layers.iter_mut().enumerate();
        layers.filter_map(|(index, layer)| Some((index, layer.attention_mut()?)))
    }

    /// Each shape of attention that some layer has, once.
    pub fn distinct_heads(&self) -> Vec<Heads> {
        distinct(self.attentions().map(|attention| attention.heads))
    }

    /// The largest value that `measure` gives for the heads of any layer.
    pub fn max_over_heads(&self, measure: impl Fn(Heads) -> usize) -> usize {
        let values = self.attentions().map(|attention| measure(attention.heads));
        values.max().unwrap_or_default()
    }

    /// The shape of the model's gated delta nets, which all have the same.
    pub fn delta_heads(&self) -> Option<DeltaHeads> {
        Some(self.layers.iter().find_map(Layer::delta_net)?.heads)
    }

    pub fn experts(&self) -> impl Iterator<Item = &Experts> {
        self.layers.iter().filter_map(Layer::experts)
    }

    /// A sequence that is longer than this takes the [long frequencies](Rope::long) throughout.
    pub fn long_rope_after(&self) -> Option<Tokens> {
        let mut ropes = self.attentions().flat_map(|attention| &attention.rope);
        ropes.find_map(|rope| Some(rope.long.as_ref()?.after))
    }

    /// The tables with a row for each token: the embeddings, and the head unless it is tied.
    pub fn tables(&self) -> impl Iterator<Item = &Linear> {
        let lm_head = (!self.tied_embeddings).then_some(&self.lm_head);
        [&self.embed_tokens].into_iter().chain(lm_head)
    }

    /// The tables whose rows are added to the tokens' embeddings.
    pub fn added_tables(&self) -> impl Iterator<Item = &Linear> {
        self.embed_positions.iter().chain(&self.embed_token_types)
    }

    /// The matrix that gives the logits, unless the model pools.
    pub fn output_matrix(&self) -> Option<&Linear> {
        self.tables().last().filter(|_| self.pooler.is_none())
    }

    /// The matrices that multiply every token of a step.
    pub fn dense_linears(&self) -> impl Iterator<Item = &Linear> {
        let per_layer = self.per_layer_embeddings.iter();
        let projection = per_layer.map(|embeddings| &embeddings.projection);
        let of_layers = self.layers.iter().flat_map(Layer::dense_linears);
        of_layers.chain(projection)
    }

    /// Every matrix of the model, including those of a vision tower.
    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        let per_layer = self.per_layer_embeddings.iter();
        let vision = self
            .vision
            .iter()
            .flat_map(|vision| vision.linears().chain([&vision.tower.positions]));
        self.tables()
            .chain(self.added_tables())
            .chain(per_layer.map(|embeddings| &embeddings.table))
            .chain(self.dense_linears())
            .chain(self.experts().flat_map(Experts::routed_linears))
            .chain(self.pooler.iter().flat_map(Pooler::linears))
            .chain(vision)
    }

    /// Every matrix of the language model.
    pub(crate) fn linears_mut(&mut self) -> Vec<&mut Linear> {
        let mut linears = vec![&mut self.embed_tokens];
        if !self.tied_embeddings {
            linears.push(&mut self.lm_head);
        }
        linears.extend(&mut self.embed_positions);
        if let Some(embeddings) = &mut self.per_layer_embeddings {
            linears.extend([&mut embeddings.table, &mut embeddings.projection]);
        }
        linears.extend(self.layers.iter_mut().flat_map(Layer::linears_mut));
        linears
    }

    /// The parameters other than matrices and their biases, and the layers' scalars.
    pub(crate) fn stored_vectors(&self) -> impl Iterator<Item = &Vector> {
        let scalars = self.layers.iter().flat_map(|layer| &layer.layer_scalar);
        self.vectors().chain(scalars)
    }

    fn vectors(&self) -> impl Iterator<Item = &Vector> {
        let per_layer = self.per_layer_embeddings.iter();
        let norms = per_layer.map(|embeddings| &embeddings.norm);
        let of_norms = norms.chain([&self.norm]).flat_map(Norm::vectors);
        let of_layers = self.layers.iter().flat_map(Layer::vectors);
        let of_vision = self.vision.iter().flat_map(Vision::vectors);
        of_layers.chain(of_norms).chain(of_vision)
    }

    /// The name and shape of every tensor that a checkpoint must have, other than packed weights.
    pub fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let mut tensors = Vec::new();
        for linear in self.linears() {
            for module in linear.stored_modules() {
                if !module.encoding.is_packed() {
                    tensors.push(linear.weight(module));
                }
                if linear.bias {
                    tensors.push((format!("{}.bias", module.name), vec![module.stored_rows()]));
                }
            }
        }
        for vector in self.stored_vectors() {
            tensors.push((vector.name.clone(), vector.shape.clone()));
        }
        if let Some(Vision { tower, .. }) = &self.vision
            && let Some(class) = &tower.class
        {
            tensors.push((class.clone(), vec![tower.width()]));
        }
        tensors
    }

    /// The model's parameters as `transformers` counts them, with tied embeddings counted once.
    pub fn parameters(&self) -> usize {
        let linears = self.linears().map(Linear::parameters);
        let vectors = self.vectors().map(Vector::length);
        linears.chain(vectors).fold(0, usize::saturating_add)
    }

    /// How the weights are packed, such as "GPTQ 4-bit" or "int8", if any are.
    pub fn quantization(&self) -> Option<String> {
        let modules = self.linears().flat_map(|linear| &linear.modules);
        let mut encodings = modules.map(|module| module.encoding);
        let encoding = encodings.find(|encoding| encoding.is_packed())?;
        let name = self.format.name()?;
        match (self.format, encoding) {
            (Format::CompressedTensors { .. }, Encoding::Blocks(block_type)) => {
                Some(format!("{name} {block_type}"))
            }
            (format, Encoding::Affine(scheme)) if format.is_stored_packed() => {
                Some(format!("{name} {}-bit", scheme.bits as u8))
            }
            _ => Some(name),
        }
    }

    /// The matrices of the language model that a checkpoint may have packed.
    pub(crate) fn packable_linears(&mut self) -> impl Iterator<Item = &mut Linear> {
        let layers = self.layers.iter_mut().flat_map(Layer::linears_mut);
        let per_layer = self.per_layer_embeddings.iter_mut();
        layers
            .chain(per_layer.map(|embeddings| &mut embeddings.projection))
            .chain([&mut self.lm_head])
    }
}

/// Each RoPE that some of these layers use, once. Layers with the same RoPE share its tables.
pub fn distinct_ropes(layers: &[Layer]) -> Vec<&Rope> {
    distinct(
        layers
            .iter()
            .filter_map(|layer| layer.attention()?.rope.as_ref()),
    )
}

/// Each of the values once, in the order in which they first come.
pub fn distinct<T: PartialEq>(values: impl Iterator<Item = T>) -> Vec<T> {
    let mut seen = Vec::new();
    for value in values {
        if !seen.contains(&value) {
            seen.push(value);
        }
    }
    seen
}

fn size(key: &str, value: usize) -> Result<usize, String> {
    at_most(key, value, MAX_SIZE)
}

fn epsilon(key: &str, value: f64) -> Result<f64, String> {
    if value >= 0.0 {
        Ok(value)
    } else {
        Err(format!("`{key}` is {value}, but must not be negative"))
    }
}

fn at_most(key: &str, value: usize, limit: usize) -> Result<usize, String> {
    if (1..=limit).contains(&value) {
        Ok(value)
    } else {
        Err(format!("`{key}` is {value}, but must be from 1 to {limit}"))
    }
}
