//! The gated delta net, a mixer that keeps a state of fixed size in place of keys and values.

use super::{Linear, Norm, Vector};

/// Each value head has a state `S` of `[value dim, key dim]`. For each token:
///
/// 1. A short causal convolution and SiLU give `q`, `k` and `v`. `q` and `k` get a length of 1.
/// 2. `S *= exp(−exp(a_log) × softplus(a + dt_bias))`
/// 3. `S += sigmoid(b) × (v − S k) kᵀ`
/// 4. The head's result is `norm(S q / √key dim) × silu(z)`.
#[derive(Debug, Clone, PartialEq)]
pub struct GatedDeltaNet {
    /// Its output is `q`, `k`, `v`, `z`, `b` and `a`.
    pub in_proj: Linear,
    /// `[channels, 1, taps]`
    pub conv1d: Vector,
    pub a_log: Vector,
    /// Whether the checkpoint has `−exp(a_log)` in place of `a_log`.
    pub is_a_log_raised: bool,
    pub dt_bias: Vector,
    pub norm: Norm,
    pub out_proj: Linear,
    pub heads: DeltaHeads,
}

impl GatedDeltaNet {
    pub(super) fn vectors(&self) -> Vec<&Vector> {
        let own = [&self.conv1d, &self.a_log, &self.dt_bias];
        own.into_iter().chain(self.norm.vectors()).collect()
    }
}

/// The shape of a gated delta net.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct DeltaHeads {
    /// The number of query and key heads, which divides `value`.
    pub key: usize,
    pub value: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// The tokens that the convolution sees, the current one among them.
    pub taps: usize,
    /// Whether the value heads take the key heads in turn. Otherwise neighbours share one.
    pub is_tiled: bool,
}

impl DeltaHeads {
    /// This is added to the squared length of a query or a key before that is made 1.
    pub const LENGTH_EPS: f32 = 1e-6;

    /// The query and key head that a value head reads.
    pub fn key_head(self, value_head: usize) -> usize {
        if self.is_tiled {
            value_head % self.key
        } else {
            value_head / (self.value / self.key)
        }
    }

    pub fn key_width(self) -> usize {
        self.key * self.key_dim
    }

    pub fn value_width(self) -> usize {
        self.value * self.value_dim
    }

    /// The channels of the convolution, which are `q`, `k` and `v`.
    pub fn conv_width(self) -> usize {
        2 * self.key_width() + self.value_width()
    }

    /// Where `b` starts in the input projection's output. `a` follows it.
    pub fn first_beta(self) -> usize {
        self.conv_width() + self.value_width()
    }

    pub fn projected_width(self) -> usize {
        self.first_beta() + 2 * self.value
    }

    /// The convolution's earlier inputs that a sequence keeps, as `[taps − 1, channels]`.
    pub fn history_numbers(self) -> usize {
        (self.taps - 1) * self.conv_width()
    }

    /// A sequence's state is kept in f32, as rows of `key_dim` numbers: a row for each channel of
    /// each value head, and then the convolution's history.
    pub fn state_rows(self) -> usize {
        self.value_width() + self.history_numbers().div_ceil(self.key_dim)
    }
}
