//! A model whose every tensor has its final encoding. The planner and the loader start from this.

use std::ops::Deref;

use crate::{
    ModelError,
    config::{Bits, Encoding, Linear, ModelSpec, Module, QuantScheme},
    format::{Format, Quantize},
    headers::{FormatSettings, Headers},
    lora::Adapter,
};

/// A [`ModelSpec`], corrected by the checkpoint's headers, `--lora`, `--quantize` and
/// `--kv-cache-dtype`. It cannot be changed.
#[derive(Debug, Clone, PartialEq)]
pub struct ResolvedModel(ModelSpec);

impl ResolvedModel {
    /// Takes the config at its word, for planning without the weights.
    pub fn from_config(spec: ModelSpec) -> Self {
        Self(spec)
    }

    /// Fails unless the checkpoint has every tensor that the model needs. As in `transformers`,
    /// tied embeddings are untied if the checkpoint has a head that differs from them.
    pub fn new(spec: &ModelSpec, headers: &Headers) -> Result<Self, ModelError> {
        let mut model = spec.clone();
        if spec.tied_embeddings && headers.has_distinct_head(spec)? {
            tracing::warn!(
                "config.json ties the embeddings, but the checkpoint has a different head, which \
                 is used"
            );
            model.tied_embeddings = false;
        }

        let settings = FormatSettings::of(spec);
        for linear in model.packable_linears() {
            adopt_stored_encodings(linear, settings, headers)?;
        }
        if let Some(vision) = &mut model.vision {
            for linear in vision.packable_linears() {
                adopt_stored_encodings(linear, settings, headers)?;
            }
        }
        if model.quantization().is_none() {
            model.format = Format::Floats;
        }

        headers.check(&model)?;
        if let [first, rest @ ..] = &headers.unused_weights(&model)[..] {
            tracing::warn!(
                "the checkpoint has weights that config.json has no use for: {first:?} and {} more",
                rest.len()
            );
        }
        Ok(Self(model))
    }

    /// The same model with these LoRA adapters.
    pub fn with_adapters(mut self, adapters: &[Adapter]) -> Result<Self, ModelError> {
        for adapter in adapters {
            adapter.attach(&mut self.0.layers)?;
        }
        Ok(self)
    }

    /// Each module that any adapter changes.
    pub fn adapted_modules(&self) -> impl Iterator<Item = &Module> {
        let modules = self.dense_linears().flat_map(|linear| &linear.modules);
        modules.filter(|module| !module.lora_ranks.is_empty())
    }

    pub fn has_adapters(&self) -> bool {
        self.adapted_modules().next().is_some()
    }

    /// The same model as `--quantize` would have it.
    pub fn quantized(&self, choice: Option<Quantize>) -> Result<Self, String> {
        let Some(choice) = choice else {
            return Ok(self.clone());
        };
        if self.format.is_stored_packed()
            && let Some(format) = self.format.name()
        {
            return Err(format!(
                "the checkpoint is quantised already, with {format}; leave --quantize out"
            ));
        }
        let mut model = self.0.clone();
        for linear in model.packable_linears() {
            pack(linear, choice.layer_scheme());
        }
        pack(&mut model.embed_tokens, choice.table_scheme());
        pack(&mut model.lm_head, choice.table_scheme());
        if let Some(embeddings) = &mut model.per_layer_embeddings {
            pack(&mut embeddings.table, choice.table_scheme());
        }
        model.format = Format::AtLoad(choice);
        Ok(Self(model))
    }

    /// The same model with a quantised KV cache, or with one of floats.
    #[must_use]
    pub fn with_cache_bits(&self, bits: Option<Bits>) -> Self {
        let mut model = self.0.clone();
        for (_, attention) in model.attentions_mut() {
            attention.heads.cache_bits = bits;
        }
        Self(model)
    }

    pub fn cache_bits(&self) -> Option<Bits> {
        self.attentions().next()?.heads.cache_bits
    }
}

impl Deref for ResolvedModel {
    type Target = ModelSpec;

    fn deref(&self) -> &ModelSpec {
        &self.0
    }
}

/// Quantisers differ on what their lists of modules mean, and may leave a module out without saying
/// so. The tensors that the checkpoint has therefore overrule its settings.
fn adopt_stored_encodings(
    linear: &mut Linear,
    settings: FormatSettings,
    headers: &Headers,
) -> Result<(), ModelError> {
    for module in &mut linear.modules {
        if let Some(encoding) = headers.stored_encoding(settings, module, linear.inputs)? {
            module.encoding = encoding;
        }
    }
    Ok(())
}

fn pack(linear: &mut Linear, scheme: QuantScheme) {
    for module in &mut linear.modules {
        if !module.prefers_floats {
            module.encoding = Encoding::affine(scheme, linear.inputs);
        }
    }
}
