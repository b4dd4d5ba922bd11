//! A layer of a model. Every setting that may differ between layers belongs to the layer.

use super::{Activation, Attention, Experts, GatedDeltaNet, Linear, Norm, Vector};

/// `x += mixer(norm(x))`, and then `x += feed_forward(norm(x))`.
#[derive(Debug, Clone, PartialEq)]
pub struct Layer {
    pub mixer_norms: Norms,
    pub mixer: Mixer,
    pub feed_forward_norms: Norms,
    pub feed_forward: FeedForward,
    /// The outputs of the mixer and of the feed-forward part are multiplied by this.
    pub residual_multiplier: f32,
    pub per_layer_input: Option<PerLayerInput>,
    /// The layer ends by multiplying the residual stream by this one stored number.
    pub layer_scalar: Option<Vector>,
}

/// The norms around a part of a layer.
#[derive(Debug, Clone, PartialEq)]
pub struct Norms {
    pub input: Norm,
    /// Gemma normalises a part's output before it is added to the residual stream.
    pub output: Option<Norm>,
}

/// The part of a layer that passes information between tokens.
#[derive(Debug, Clone, PartialEq)]
pub enum Mixer {
    Attention(Box<Attention>),
    GatedDeltaNet(Box<GatedDeltaNet>),
}

/// The part of a layer that transforms each token by itself.
#[derive(Debug, Clone, PartialEq)]
pub enum FeedForward {
    Dense(Mlp),
    Experts(Box<Experts>),
}

/// `down_proj(activation(gate_up_proj(x)))`
#[derive(Debug, Clone, PartialEq)]
pub struct Mlp {
    /// If the activation has no gate, this is the up projection alone.
    pub gate_up_proj: Linear,
    pub activation: Activation,
    pub down_proj: Linear,
}

/// A third part of a layer: `x += norm(projection(activation(gate(x)) × input))`, where `input` is
/// the layer's share of the token's [per-layer embedding](super::PerLayerEmbeddings).
#[derive(Debug, Clone, PartialEq)]
pub struct PerLayerInput {
    pub gate: Linear,
    pub activation: Activation,
    pub projection: Linear,
    pub norm: Norm,
}

impl Norms {
    fn vectors(&self) -> impl Iterator<Item = &Vector> {
        let norms = [&self.input].into_iter().chain(&self.output);
        norms.flat_map(Norm::vectors)
    }
}

impl FeedForward {
    /// The matrices that every token goes through, which are all but those of routed experts.
    pub fn dense_linears(&self) -> Vec<&Linear> {
        match self {
            Self::Dense(mlp) => mlp.linears().into(),
            Self::Experts(experts) => {
                let shared = experts.shared.iter();
                let of_shared = shared.flat_map(|shared| shared.mlp.linears());
                [&experts.router.linear]
                    .into_iter()
                    .chain(of_shared)
                    .collect()
            }
        }
    }
}

impl Mlp {
    /// Llama's MLP, whose modules are named after `prefix`.
    pub(super) fn gated(prefix: &str, hidden: usize, inner: usize, activation: Activation) -> Self {
        let gate_up = [("gate_proj", inner), ("up_proj", inner)];
        Self {
            gate_up_proj: Linear::new(prefix, &gate_up, hidden, false),
            activation,
            down_proj: Linear::new(prefix, &[("down_proj", hidden)], inner, false),
        }
    }

    pub fn linears(&self) -> [&Linear; 2] {
        [&self.gate_up_proj, &self.down_proj]
    }

    pub(super) fn linears_mut(&mut self) -> [&mut Linear; 2] {
        [&mut self.gate_up_proj, &mut self.down_proj]
    }
}

impl Layer {
    /// A layer with a norm before each of its two parts, and nothing else.
    pub(super) fn new(
        mixer_norm: Norm,
        attention: Attention,
        feed_forward_norm: Norm,
        mlp: Mlp,
    ) -> Self {
        let before = |input| Norms {
            input,
            output: None,
        };
        Self {
            mixer_norms: before(mixer_norm),
            mixer: Mixer::Attention(Box::new(attention)),
            feed_forward_norms: before(feed_forward_norm),
            feed_forward: FeedForward::Dense(mlp),
            residual_multiplier: 1.0,
            per_layer_input: None,
            layer_scalar: None,
        }
    }

    pub fn attention(&self) -> Option<&Attention> {
        match &self.mixer {
            Mixer::Attention(attention) => Some(attention),
            Mixer::GatedDeltaNet(_) => None,
        }
    }

    pub(super) fn attention_mut(&mut self) -> Option<&mut Attention> {
        match &mut self.mixer {
            Mixer::Attention(attention) => Some(attention),
            Mixer::GatedDeltaNet(_) => None,
        }
    }

    pub fn delta_net(&self) -> Option<&GatedDeltaNet> {
        match &self.mixer {
            Mixer::Attention(_) => None,
            Mixer::GatedDeltaNet(delta_net) => Some(delta_net),
        }
    }

    pub fn experts(&self) -> Option<&Experts> {
        match &self.feed_forward {
            FeedForward::Dense(_) => None,
            FeedForward::Experts(experts) => Some(experts),
        }
    }

    /// The number of routed experts, which is 0 in a dense layer.
    pub fn num_experts(&self) -> usize {
        self.experts().map_or(0, |experts| experts.routed.len())
    }

    /// The MLP that every token goes through: a dense layer's own, or the shared expert.
    pub fn mlp(&self) -> Option<&Mlp> {
        match &self.feed_forward {
            FeedForward::Dense(mlp) => Some(mlp),
            FeedForward::Experts(experts) => Some(&experts.shared.as_ref()?.mlp),
        }
    }

    /// The matrices that every token goes through, which are all but those of routed experts.
    pub fn dense_linears(&self) -> Vec<&Linear> {
        let mut linears = match &self.mixer {
            Mixer::Attention(attention) => vec![&attention.qkv_proj, &attention.o_proj],
            Mixer::GatedDeltaNet(delta_net) => vec![&delta_net.in_proj, &delta_net.out_proj],
        };
        linears.extend(self.feed_forward.dense_linears());
        if let Some(part) = &self.per_layer_input {
            linears.extend([&part.gate, &part.projection]);
        }
        linears
    }

    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        let routed = self.experts().into_iter().flat_map(Experts::routed_linears);
        self.dense_linears().into_iter().chain(routed)
    }

    /// The matrices that a LoRA adapter may change.
    pub(crate) fn adaptable_linears(&mut self) -> Vec<&mut Linear> {
        let mut linears = match &mut self.mixer {
            Mixer::Attention(attention) => vec![&mut attention.qkv_proj, &mut attention.o_proj],
            // A GGUF file has these heads in another order than the model that an adapter was made for.
            Mixer::GatedDeltaNet(net) if net.heads.is_tiled => Vec::new(),
            Mixer::GatedDeltaNet(net) => vec![&mut net.in_proj, &mut net.out_proj],
        };
        let mlp = match &mut self.feed_forward {
            FeedForward::Dense(mlp) => Some(mlp),
            FeedForward::Experts(experts) => experts.shared.as_mut().map(|shared| &mut shared.mlp),
        };
        linears.extend(mlp.into_iter().flat_map(Mlp::linears_mut));
        if let Some(part) = &mut self.per_layer_input {
            linears.extend([&mut part.gate, &mut part.projection]);
        }
        linears
    }

    pub(crate) fn linears_mut(&mut self) -> Vec<&mut Linear> {
        let mut linears = match &mut self.mixer {
            Mixer::Attention(attention) => vec![&mut attention.qkv_proj, &mut attention.o_proj],
            Mixer::GatedDeltaNet(net) => vec![&mut net.in_proj, &mut net.out_proj],
        };
        match &mut self.feed_forward {
            FeedForward::Dense(mlp) => linears.extend(mlp.linears_mut()),
            FeedForward::Experts(experts) => linears.extend(experts.linears_mut()),
        }
        if let Some(part) = &mut self.per_layer_input {
            linears.extend([&mut part.gate, &mut part.projection]);
        }
        linears
    }

    /// The layer's parameters other than its matrices and their biases.
    pub fn vectors(&self) -> Vec<&Vector> {
        let mut vectors = match &self.mixer {
            Mixer::Attention(attention) => attention.vectors(),
            Mixer::GatedDeltaNet(delta_net) => delta_net.vectors(),
        };
        vectors.extend(self.mixer_norms.vectors());
        vectors.extend(self.feed_forward_norms.vectors());
        vectors.extend(self.experts().into_iter().flat_map(Experts::vectors));
        if let Some(part) = &self.per_layer_input {
            vectors.extend(part.norm.vectors());
        }
        vectors
    }
}
