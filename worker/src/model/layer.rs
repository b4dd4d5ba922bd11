//! One layer of a model: a mixer and a feed-forward part, each behind its own norm.

use plimsoll_model::{config, rope::Rope};
use plimsoll_plan::CacheSlot;
use tch::Tensor;

use super::{
    experts::{Mixture, RoutedExperts},
    loader::Loader,
    mixers::{GatedDeltaNet, SelfAttention},
    mlp::Mlp,
    ops::{Ops, Residual, Update},
    parts::Norm,
    per_layer::PerLayerInput,
};
use crate::{Error, Result, heartbeat};

/// See [`config::Layer`]. Its three parts move between a GPU and the host one by one.
pub struct Layer {
    pub core: LayerCore,
    /// This is a dense layer's MLP, or the shared expert.
    pub mlp: Option<Mlp>,
    pub routed: RoutedExperts,
}

/// All of a layer's weights that are always on its stage's device.
pub struct LayerCore {
    mixer_norms: Norms,
    mixer: Mixer,
    feed_forward_norms: Norms,
    mixture: Option<Mixture>,
    per_layer_input: Option<PerLayerInput>,
    residual_multiplier: f32,
    layer_scalar: f32,
}

struct Norms {
    input: Norm,
    output: Option<Norm>,
}

enum Mixer {
    Attention(SelfAttention),
    GatedDeltaNet(GatedDeltaNet),
}

impl Layer {
    /// Loads a layer's MLP with `loader`. Its routed experts are still to be loaded.
    pub fn around(core: LayerCore, loader: &Loader, layer: &config::Layer) -> Result<Self> {
        Ok(Self {
            core,
            mlp: Mlp::load_if_any(loader, layer)?,
            routed: RoutedExperts::new(layer.num_experts()),
        })
    }

    pub fn forward(
        &self,
        residual: &mut Residual,
        slot: CacheSlot,
        per_layer_inputs: Option<&Tensor>,
        ops: &dyn Ops,
    ) -> Result<()> {
        heartbeat::beat();
        let core = &self.core;
        let mixer_output = core.mix(residual, slot, ops)?;
        ops.add(residual, core.update(mixer_output, &core.mixer_norms))?;

        let feed_forward_output = self.feed_forward(residual, ops)?;
        let mut last = core.update(feed_forward_output, &core.feed_forward_norms);
        if let Some((part, inputs)) = core.per_layer_input.as_ref().zip(per_layer_inputs) {
            ops.add(residual, last)?;
            last = part.forward(residual, inputs, ops)?;
        }
        last.stream_multiplier = core.layer_scalar;
        ops.add(residual, last)
    }

    fn feed_forward(&self, residual: &mut Residual, ops: &dyn Ops) -> Result<Tensor> {
        let norm = &self.core.feed_forward_norms.input;
        match (&self.core.mixture, &self.mlp) {
            (Some(mixture), shared) => {
                mixture.forward(&self.routed, shared.as_ref(), residual, norm, ops)
            }
            (None, Some(mlp)) => mlp.forward(residual, norm, ops),
            (None, None) => Err(Error::Torch("a layer has no feed-forward part".to_owned())),
        }
    }
}

impl LayerCore {
    /// `index` is the layer's own in the model, and `ropes` are those of the model.
    pub fn load(
        loader: &Loader,
        layer: &config::Layer,
        index: usize,
        ropes: &[&Rope],
    ) -> Result<Self> {
        Ok(Self {
            mixer_norms: Norms::load(loader, &layer.mixer_norms)?,
            mixer: match &layer.mixer {
                config::Mixer::Attention(attention) => {
                    Mixer::Attention(SelfAttention::load(loader, attention, ropes)?)
                }
                config::Mixer::GatedDeltaNet(net) => {
                    Mixer::GatedDeltaNet(GatedDeltaNet::load(loader, net)?)
                }
            },
            feed_forward_norms: Norms::load(loader, &layer.feed_forward_norms)?,
            mixture: match layer.experts() {
                Some(experts) => Some(Mixture::load(loader, experts)?),
                None => None,
            },
            per_layer_input: match &layer.per_layer_input {
                Some(part) => Some(PerLayerInput::load(loader, part, index)?),
                None => None,
            },
            residual_multiplier: layer.residual_multiplier,
            layer_scalar: match &layer.layer_scalar {
                Some(scalar) => loader.read(scalar)?.f_double_value(&[0])? as f32,
                None => 1.0,
            },
        })
    }

    fn mix(&self, residual: &mut Residual, slot: CacheSlot, ops: &dyn Ops) -> Result<Tensor> {
        let norm = &self.mixer_norms.input;
        match &self.mixer {
            Mixer::Attention(attention) => {
                let normed = ops.norm(residual, norm, Some(&attention.qkv_proj))?;
                let qkv = ops.linear(&attention.qkv_proj, &normed)?;
                let attended = ops.attend(attention, slot, &qkv)?;
                ops.linear(&attention.o_proj, &attended)
            }
            Mixer::GatedDeltaNet(net) => {
                let normed = ops.norm(residual, norm, Some(&net.in_proj))?;
                let projected = ops.linear(&net.in_proj, &normed)?;
                let core_attn_out = ops.gated_delta_rule(net, slot, &projected)?;
                ops.linear(&net.out_proj, &core_attn_out)
            }
        }
    }

    fn update<'a>(&self, output: Tensor, norms: &'a Norms) -> Update<'a> {
        Update {
            norm: norms.output.as_ref(),
            multiplier: self.residual_multiplier,
            ..Update::of(output)
        }
    }
}

impl Norms {
    fn load(loader: &Loader, norms: &config::Norms) -> Result<Self> {
        Ok(Self {
            input: Norm::load(loader, &norms.input)?,
            output: Norm::load_if_any(loader, &norms.output)?,
        })
    }
}
