//! Finds each of a model's tensors in a GGUF file, and gives it the name, the shape and the order of
//! rows that it has in `transformers`.

use std::collections::{BTreeMap, BTreeSet};

use super::Gguf;
use crate::{
    ModelError,
    config::{Encoding, Linear, ModelSpec, Module, Stored},
    format::Format,
    headers::{RowOrder, StoredTensor, StoredType},
    tensor_names::{canonical, is_under},
};

/// A module's or a parameter's name in `transformers`, after any layer's prefix, and its name in
/// GGUF. Where a name has several lines, the first that the file has counts.
#[rustfmt::skip]
const NAMES: &[(&str, &str)] = &[
    ("embed_tokens", "token_embd"),
    ("norm", "output_norm"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "post_attention_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.qkv_proj", "attn_qkv"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("self_attn.sinks", "attn_sinks.weight"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.gate_up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    // Mixtures of experts
    ("mlp.gate", "ffn_gate_inp"),
    ("experts.gate_proj", "ffn_gate_exps"),
    ("experts.up_proj", "ffn_up_exps"),
    ("experts.gate_up_proj", "ffn_gate_exps"),
    ("experts.down_proj", "ffn_down_exps"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
    // Gated delta nets
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_b", "ssm_beta"),
    ("linear_attn.in_proj_a", "ssm_alpha"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.A_log", "ssm_a"),
    ("linear_attn.dt_bias", "ssm_dt.bias"),
    ("linear_attn.norm", "ssm_norm"),
    ("linear_attn.out_proj", "ssm_out"),
    // Gemma
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
    ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
    ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    ("router.proj", "ffn_gate_inp"),
    ("router.scale", "ffn_gate_inp.scale"),
    ("router.per_expert_scale", "ffn_down_exps.scale"),
    ("layer_scalar", "layer_output_scale.weight"),
    ("embed_tokens_per_layer", "per_layer_token_embd"),
    ("per_layer_model_projection", "per_layer_model_proj"),
    ("per_layer_projection_norm", "per_layer_proj_norm"),
    ("per_layer_input_gate", "inp_gate"),
    ("per_layer_projection", "proj"),
    ("post_per_layer_input_norm", "post_norm"),
    // GPT-2
    ("wte", "token_embd"),
    ("wpe", "position_embd"),
    ("ln_f", "output_norm"),
    ("ln_1", "attn_norm"),
    ("ln_2", "ffn_norm"),
    ("attn.c_attn", "attn_qkv"),
    ("attn.c_proj", "attn_output"),
    ("mlp.c_fc", "ffn_up"),
    ("mlp.c_proj", "ffn_down"),
];

/// A file may have the rows of several modules in one tensor.
const FUSED: [(&str, &[&str]); 4] = [
    ("attn_qkv", &["attn_q", "attn_k", "attn_v"]),
    ("attn_qkv_gate", &["attn_qkv", "attn_gate"]),
    ("ssm_beta_alpha", &["ssm_beta", "ssm_alpha"]),
    ("ffn_gate_up_exps", &["ffn_gate_exps", "ffn_up_exps"]),
];

/// For these architectures, llama.cpp's RoPE rotates neighbouring channels together.
const WITH_ROPE_PAIRS: [&str; 5] = ["llama", "mistral3", "granite", "granitemoe", "smollm3"];

/// llama.cpp's names for the mixtures of types that Plimsoll reads, by `general.file_type`.
#[rustfmt::skip]
const MIXTURES: [(u32, &str); 18] = [
    (2, "Q4_0"), (3, "Q4_1"), (7, "Q8_0"), (8, "Q5_0"), (9, "Q5_1"), (10, "Q2_K"), (11, "Q3_K_S"),
    (12, "Q3_K_M"), (13, "Q3_K_L"), (14, "Q4_K_S"), (15, "Q4_K_M"), (16, "Q5_K_S"), (17, "Q5_K_M"),
    (18, "Q6_K"), (21, "Q2_K_S"), (25, "IQ4_NL"), (30, "IQ4_XS"), (38, "MXFP4"),
];

/// Gives the model's matrices the encodings and the biases that the file has, and returns the
/// tensors by their canonical names.
pub(super) fn bind(
    gguf: &Gguf,
    spec: &mut ModelSpec,
) -> Result<BTreeMap<String, StoredTensor>, ModelError> {
    let architecture: String = gguf.require("general.architecture")?;
    let has_rope_pairs = WITH_ROPE_PAIRS.contains(&architecture.as_str());
    let mut binder = Binder {
        gguf,
        paired_head_dim: has_rope_pairs.then(|| spec.max_over_heads(|heads| heads.dim)),
        num_experts: spec.experts().next().map_or(0, |own| own.routed.len()),
        used: BTreeSet::new(),
        bound: BTreeMap::new(),
    };
    for linear in spec.linears_mut() {
        binder.bind_linear(linear)?;
    }
    for vector in spec.stored_vectors() {
        let place = Place::of(gguf, &vector.name);
        let tensor = binder.take(&place, place.stem)?;
        let tensor = shaped(tensor.ok_or_else(|| place.missing(gguf))?, &vector.shape)?;
        tensor.require_floats()?;
        binder.bound.insert(canonical(&vector.name), tensor);
    }
    binder.refuse_unused(spec)?;

    if spec.linears().any(Linear::is_packed) {
        let file_type = gguf.get::<u32>("general.file_type")?;
        let mixture = MIXTURES.iter().find(|entry| Some(entry.0) == file_type);
        spec.format = Format::Gguf(mixture.map_or("mixed", |entry| entry.1));
    }
    Ok(binder.bound)
}

/// Where a GGUF file has one of `transformers`' tensors.
struct Place {
    /// `blk.N.`, or nothing for a tensor outside the layers.
    block: String,
    stem: &'static str,
    /// `.weight`, `.bias` or nothing.
    suffix: &'static str,
    expert: Option<usize>,
    /// gpt-oss has one matrix in which gates and ups alternate, and the file has two.
    alternates: bool,
}

impl Place {
    fn of(gguf: &Gguf, name: &str) -> Self {
        let name = canonical(name);
        let suffixes = [".weight", ".bias"];
        let suffix = suffixes.into_iter().find(|suffix| name.ends_with(suffix));
        let suffix = suffix.unwrap_or_default();
        let parts: Vec<_> = name[..name.len() - suffix.len()].split('.').collect();
        let (block, parts) = match &parts[..] {
            ["layers" | "h", layer, rest @ ..] => (format!("blk.{layer}."), rest),
            all => (String::new(), all),
        };
        let (expert, module) = match parts {
            [.., "experts", expert, module] => (expert.parse().ok(), format!("experts.{module}")),
            _ => (None, parts.join(".")),
        };

        let stems = NAMES.iter().filter(|(own, _)| *own == module);
        let stems: Vec<_> = stems.map(|(_, stem)| *stem).collect();
        let is_in_file = |stem: &&&str| gguf.tensor(&format!("{block}{stem}{suffix}")).is_some();
        let stem = stems.iter().find(is_in_file).or(stems.last());
        Self {
            stem: stem.copied().unwrap_or_default(),
            block,
            suffix,
            expert,
            alternates: module == "experts.gate_up_proj",
        }
    }

    fn name_with(&self, stem: &str) -> String {
        format!("{}{stem}{}", self.block, self.suffix)
    }

    fn missing(&self, gguf: &Gguf) -> ModelError {
        let name = self.name_with(self.stem);
        gguf.refuse(format!("its metadata need tensor {name}, which it lacks"))
    }
}

struct Binder<'a> {
    gguf: &'a Gguf,
    /// The size of a head, if the rows of queries and keys are in RoPE's pairs.
    paired_head_dim: Option<usize>,
    num_experts: usize,
    /// GGUF's names of the tensors that have been taken.
    used: BTreeSet<&'a str>,
    bound: BTreeMap<String, StoredTensor>,
}

impl Binder<'_> {
    fn bind_linear(&mut self, linear: &mut Linear) -> Result<(), ModelError> {
        linear.stored = Stored::Rows;
        let mut biases = Vec::new();
        for index in 0..linear.modules.len() {
            let module = &linear.modules[index];
            let rows = module.stored_rows();
            let name = canonical(&format!("{}.weight", module.name));
            let Some(weight) = self.find(linear, module, "weight", &[rows, linear.inputs])? else {
                return Err(Place::of(self.gguf, &name).missing(self.gguf));
            };
            let bias = self.find(linear, module, "bias", &[rows])?;
            biases.push((canonical(&format!("{}.bias", module.name)), bias));
            if let StoredType::Blocks(block_type) = weight.dtype {
                linear.modules[index].encoding = Encoding::Blocks(block_type);
            }
            self.bound.insert(name, weight);
        }

        // The metadata do not say which matrices have biases.
        linear.bias = biases.iter().any(|(_, bias)| bias.is_some());
        for (name, bias) in biases.into_iter().filter(|_| linear.bias) {
            let bias = bias.ok_or_else(|| Place::of(self.gguf, &name).missing(self.gguf))?;
            bias.require_floats()?;
            self.bound.insert(name, bias);
        }
        Ok(())
    }

    /// A module's weight or bias, which must have this shape.
    fn find(
        &mut self,
        linear: &Linear,
        module: &Module,
        part: &str,
        shape: &[usize],
    ) -> Result<Option<StoredTensor>, ModelError> {
        let place = Place::of(self.gguf, &format!("{}.{part}", module.name));
        let found = match self.take(&place, place.stem)? {
            Some(gates) if place.alternates => Some(self.with_ups(&place, gates)?),
            Some(own) => Some(own),
            None => self.cut_from_fused(&place, linear, module)?,
        };
        let Some(mut tensor) = found.map(|tensor| shaped(tensor, shape)).transpose()? else {
            return Ok(None);
        };
        if let (Some(head_dim), "attn_q" | "attn_k") = (self.paired_head_dim, place.stem) {
            tensor.order = RowOrder::RopePairs { head_dim };
        }
        Ok(Some(tensor))
    }

    /// The tensor with this stem, or the part of it that belongs to the place's expert.
    fn take(&mut self, place: &Place, stem: &str) -> Result<Option<StoredTensor>, ModelError> {
        let Some((name, tensor)) = self.gguf.tensors.get_key_value(&place.name_with(stem)) else {
            return Ok(None);
        };
        self.used.insert(name);
        match (place.expert, tensor.shape()) {
            (None, _) => Ok(Some(tensor.clone())),
            (Some(expert), &[count, _, ..]) if count == self.num_experts => {
                Ok(Some(tensor.expert(expert)))
            }
            (Some(_), shape) => Err(tensor.refuse(format!(
                "has shape {shape:?}, but there are {} experts",
                self.num_experts
            ))),
        }
    }

    fn with_ups(
        &mut self,
        place: &Place,
        mut gates: StoredTensor,
    ) -> Result<StoredTensor, ModelError> {
        let ups = self.take(place, "ffn_up_exps")?;
        let Some(ups) = ups.filter(|ups| ups.dtype == gates.dtype && ups.shape == gates.shape)
        else {
            return Err(gates.refuse("needs a tensor ffn_up_exps of the same type and shape"));
        };
        gates.shape[0] *= 2;
        gates.order = RowOrder::Alternating(Box::new(ups));
        Ok(gates)
    }

    fn cut_from_fused(
        &mut self,
        place: &Place,
        linear: &Linear,
        module: &Module,
    ) -> Result<Option<StoredTensor>, ModelError> {
        let Some((stem, parts)) = FUSED.iter().find(|(_, parts)| parts.contains(&place.stem))
        else {
            return Ok(None);
        };
        let Some(fused) = self.take(place, stem)? else {
            return Ok(None);
        };
        let mut own_rows = 0..0;
        let mut all_rows = 0;
        for other in linear.stored_modules() {
            let other_place = Place::of(self.gguf, &format!("{}.weight", other.name));
            if other.name == module.name {
                own_rows = all_rows..all_rows + other.stored_rows();
            }
            if parts.contains(&other_place.stem) {
                all_rows += other.stored_rows();
            }
        }
        if fused.shape[0] != all_rows {
            let problem = format!("has shape {:?}, but needs {all_rows} rows", fused.shape);
            return Err(fused.refuse(problem));
        }
        Ok(Some(fused.narrowed(own_rows)))
    }

    /// A tensor that the model has no use for belongs to a feature that Plimsoll would leave out.
    fn refuse_unused(&self, spec: &ModelSpec) -> Result<(), ModelError> {
        let is_skipped = |name: &str| match Vec::from_iter(name.split('.'))[..] {
            ["blk", layer, stem, ..] => {
                let is_past_layers = layer.parse().is_ok_and(|at: usize| at >= spec.layers.len());
                let mut modules = NAMES.iter().filter(|entry| entry.1 == stem);
                is_past_layers
                    || modules.any(|(module, _)| {
                        let own = format!("layers.{layer}.{module}.");
                        let mut skipped = spec.skipped_tensors.iter();
                        skipped.any(|prefix| is_under(&own, prefix))
                    })
            }
            _ => name.starts_with("rope_"),
        };
        for (name, tensor) in &self.gguf.tensors {
            if !self.used.contains(name.as_str()) && !is_skipped(name) {
                return Err(
                    tensor.refuse("belongs to a variant of the model that is not supported")
                );
            }
        }
        Ok(())
    }
}

/// The converter drops the axes of length 1.
fn shaped(mut tensor: StoredTensor, shape: &[usize]) -> Result<StoredTensor, ModelError> {
    let long_axes = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&n| n != 1));
    let moves_blocks = tensor.float_type().is_none() && tensor.shape.last() != shape.last();
    if moves_blocks || long_axes(&tensor.shape) != long_axes(shape) {
        return Err(tensor.refuse(format!(
            "has shape {:?}, but the metadata imply {shape:?}",
            tensor.shape
        )));
    }
    tensor.shape = shape.to_vec();
    Ok(tensor)
}
