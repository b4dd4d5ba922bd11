//! Attention over the KV cache.

use plimsoll_units::{CacheSpec, Tokens};

use super::{Bits, Linear, Norm, Vector};
use crate::rope::Rope;

#[derive(Debug, Clone, PartialEq)]
pub struct Attention {
    /// Its output is the heads that [`Heads::projected`] lists.
    pub qkv_proj: Linear,
    /// The norms of each query head, key head and value head come before RoPE.
    pub q_norm: Option<Norm>,
    pub k_norm: Option<Norm>,
    pub v_norm: Option<Norm>,
    pub o_proj: Linear,
    pub heads: Heads,
    pub rope: Option<Rope>,
    /// Attention sinks: a logit for each query head, which joins the softmax and adds no value.
    pub sinks: Option<Vector>,
    /// The index of the earlier layer whose KV cache this one reads, if it has none of its own.
    pub kv_source: Option<usize>,
}

impl Attention {
    /// Attention with no norms, no sinks and no RoPE.
    pub(super) fn new(qkv_proj: Linear, o_proj: Linear, heads: Heads) -> Self {
        Self {
            qkv_proj,
            q_norm: None,
            k_norm: None,
            v_norm: None,
            o_proj,
            heads,
            rope: None,
            sinks: None,
            kv_source: None,
        }
    }

    /// Attention whose four projections have Llama's names, after `prefix`.
    pub(super) fn separate(prefix: &str, hidden: usize, heads: Heads, bias: bool) -> Self {
        let qkv = [
            ("q_proj", heads.query_width()),
            ("k_proj", heads.kv_width()),
            ("v_proj", heads.kv_width()),
        ];
        let qkv_proj = Linear::new(prefix, &qkv, hidden, bias);
        let o_proj = Linear::new(prefix, &[("o_proj", hidden)], heads.query_width(), bias);
        Self::new(qkv_proj, o_proj, heads)
    }

    /// Adds a `q_norm` and a `k_norm` of the same kind as `like`.
    pub(super) fn add_qk_norms(&mut self, prefix: &str, like: &Norm) {
        self.q_norm = Some(like.renamed(&format!("{prefix}q_norm"), self.heads.dim));
        self.k_norm = Some(like.renamed(&format!("{prefix}k_norm"), self.heads.dim));
    }

    pub(super) fn vectors(&self) -> Vec<&Vector> {
        let norms = [&self.q_norm, &self.k_norm, &self.v_norm];
        let of_norms = norms.into_iter().flatten().flat_map(Norm::vectors);
        of_norms.chain(&self.sinks).collect()
    }
}

/// The shape of attention, and how it scores keys.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Heads {
    pub query: usize,
    /// The number of key and value heads, which divides `query`.
    pub kv: usize,
    pub dim: usize,
    /// A token attends to only this many of the latest tokens, itself among them.
    pub window: Option<usize>,
    /// Scores are multiplied by this.
    pub scale: f32,
    /// A scaled score `s` becomes `cap × tanh(s / cap)`.
    pub soft_cap: Option<f32>,
    /// Whether the layer computes keys and values, or only reads those of another layer.
    pub has_own_kv: bool,
    /// Whether each head's result is multiplied by the sigmoid of a gate.
    pub has_gates: bool,
    /// Whether a token attends to the later tokens of its step too, as in an encoder.
    pub is_bidirectional: bool,
    /// The bits that the KV cache keeps of each number, if it is quantised.
    pub cache_bits: Option<Bits>,
}

impl Heads {
    /// Plain attention to every earlier token.
    pub fn new(query: usize, kv: usize, dim: usize) -> Self {
        Self {
            query,
            kv,
            dim,
            window: None,
            scale: (dim as f32).sqrt().recip(),
            soft_cap: None,
            has_own_kv: true,
            has_gates: false,
            is_bidirectional: false,
            cache_bits: None,
        }
    }

    /// Which keys and values the layer needs in order to compute the next token.
    pub fn cache_spec(self) -> CacheSpec {
        match self.window {
            Some(window) => CacheSpec::Window(Tokens(window)),
            None => CacheSpec::Full,
        }
    }

    /// The earliest position that the token at `position` attends to.
    pub fn first_seen(self, position: usize) -> usize {
        self.window
            .map_or(0, |window| (position + 1).saturating_sub(window))
    }

    /// The position after the latest that the token at `position` attends to, in a sequence of
    /// `length` tokens.
    pub fn end_of_seen(self, position: usize, length: usize) -> usize {
        if self.is_bidirectional {
            length
        } else {
            position + 1
        }
    }

    /// The query heads that share one key head.
    pub fn group(self) -> usize {
        self.query / self.kv
    }

    /// The key heads that the layer computes, and its value heads.
    pub fn own_kv(self) -> usize {
        if self.has_own_kv { self.kv } else { 0 }
    }

    /// The heads that a token is projected to: its queries, its own keys, its own values, and any
    /// gates.
    pub fn projected(self) -> usize {
        let gates = if self.has_gates { self.query } else { 0 };
        self.query + 2 * self.own_kv() + gates
    }

    /// The numbers in one token's queries.
    pub fn query_width(self) -> usize {
        self.query * self.dim
    }

    /// The numbers in one token's keys, and in its values.
    pub fn kv_width(self) -> usize {
        self.kv * self.dim
    }

    /// The numbers in one token's [projected](Self::projected) heads.
    pub fn qkv_width(self) -> usize {
        self.projected() * self.dim
    }
}
