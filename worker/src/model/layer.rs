//! One layer of a model: a mixer and a feed-forward part, each behind its own norm.

use plimsoll_model::{config, rope::Rope};
use plimsoll_plan::CacheSlot;
use tch::{Device, Tensor};

use super::{
    feed_forward::{Experts, Mlp},
    loader::Loader,
    mixers::{GatedDeltaNet, SelfAttention},
    ops::{Ops, Residual, Update},
    parts::Norm,
    per_layer::PerLayerInput,
    stepwise::Stepwise,
};
use crate::{Result, heartbeat};

/// See [`config::Layer`]. Its two blocks may be on different devices.
pub struct Layer {
    pub mixer: MixerBlock,
    pub feed_forward: FeedForwardBlock,
    residual_multiplier: f32,
    layer_scalar: f32,
}

/// All of a layer's weights but those of its feed-forward part.
pub struct MixerBlock {
    norms: Norms,
    mixer: Mixer,
    per_layer_input: Option<PerLayerInput>,
}

pub struct FeedForwardBlock {
    norms: Norms,
    feed_forward: FeedForward,
    device: Device,
    /// These operations run the block if the rest of its layer is on another device.
    own_ops: Stepwise<'static>,
}

struct Norms {
    input: Norm,
    output: Option<Norm>,
}

enum Mixer {
    Attention(SelfAttention),
    GatedDeltaNet(GatedDeltaNet),
}

enum FeedForward {
    Dense(Mlp),
    Experts(Box<Experts>),
}

impl Layer {
    /// Loads the rest of a layer. `loader` is that of its feed-forward part's device.
    pub fn load(loader: &Loader, layer: &config::Layer, mixer: MixerBlock) -> Result<Self> {
        Ok(Self {
            mixer,
            feed_forward: FeedForwardBlock::load(loader, layer)?,
            residual_multiplier: layer.residual_multiplier,
            layer_scalar: match &layer.layer_scalar {
                Some(scalar) => loader.read(scalar)?.f_double_value(&[0])? as f32,
                None => 1.0,
            },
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
        let mixer_output = self.mixer.forward(residual, slot, ops)?;
        ops.add(residual, self.update(mixer_output, &self.mixer.norms))?;

        let Some((part, inputs)) = self.mixer.per_layer_input.as_ref().zip(per_layer_inputs) else {
            return self.add_feed_forward(residual, self.layer_scalar, ops);
        };
        self.add_feed_forward(residual, 1.0, ops)?;
        let update = Update {
            stream_multiplier: self.layer_scalar,
            ..part.forward(residual, inputs, ops)?
        };
        ops.add(residual, update)
    }

    /// If the feed-forward part is on the host, the residual stream goes there and comes back.
    fn add_feed_forward(
        &self,
        residual: &mut Residual,
        stream_multiplier: f32,
        ops: &dyn Ops,
    ) -> Result<()> {
        let block = &self.feed_forward;
        let add = |residual: &mut Residual, ops: &dyn Ops| {
            let update = Update {
                stream_multiplier,
                ..self.update(block.forward(residual, ops)?, &block.norms)
            };
            ops.add(residual, update)
        };
        if residual.hidden.device() == block.device {
            return add(residual, ops);
        }
        ops.finish_adding(residual)?;
        residual.hidden = residual.hidden.f_to_device(block.device)?;
        add(residual, &block.own_ops)?;
        *residual = ops.receive(residual.hidden.shallow_clone())?;
        Ok(())
    }

    fn update<'a>(&self, output: Tensor, norms: &'a Norms) -> Update<'a> {
        Update {
            norm: norms.output.as_ref(),
            multiplier: self.residual_multiplier,
            ..Update::of(output)
        }
    }
}

impl MixerBlock {
    /// `index` is the layer's own in the model, and `ropes` are those of the model.
    pub fn load(
        loader: &Loader,
        layer: &config::Layer,
        index: usize,
        ropes: &[&Rope],
    ) -> Result<Self> {
        Ok(Self {
            norms: Norms::load(loader, &layer.mixer_norms)?,
            mixer: match &layer.mixer {
                config::Mixer::Attention(attention) => {
                    Mixer::Attention(SelfAttention::load(loader, attention, ropes)?)
                }
                config::Mixer::GatedDeltaNet(net) => {
                    Mixer::GatedDeltaNet(GatedDeltaNet::load(loader, net)?)
                }
            },
            per_layer_input: match &layer.per_layer_input {
                Some(part) => Some(PerLayerInput::load(loader, part, index)?),
                None => None,
            },
        })
    }

    fn forward(&self, residual: &mut Residual, slot: CacheSlot, ops: &dyn Ops) -> Result<Tensor> {
        let norm = &self.norms.input;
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
}

impl FeedForwardBlock {
    pub fn load(loader: &Loader, layer: &config::Layer) -> Result<Self> {
        Ok(Self {
            norms: Norms::load(loader, &layer.feed_forward_norms)?,
            feed_forward: match &layer.feed_forward {
                config::FeedForward::Dense(mlp) => FeedForward::Dense(Mlp::load(loader, mlp)?),
                config::FeedForward::Experts(experts) => {
                    FeedForward::Experts(Box::new(Experts::load(loader, experts)?))
                }
            },
            device: loader.backend.layout().device,
            own_ops: Stepwise {
                rowwise: loader.backend.rowwise(),
                sequences: None,
            },
        })
    }

    fn forward(&self, residual: &mut Residual, ops: &dyn Ops) -> Result<Tensor> {
        let norm = &self.norms.input;
        match &self.feed_forward {
            FeedForward::Dense(mlp) => mlp.forward(residual, norm, ops),
            FeedForward::Experts(experts) => experts.forward(residual, norm, ops),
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
