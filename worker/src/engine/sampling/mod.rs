//! Picks a token from logits. The pick is a pure function of (seed, position, logits).
//!
//! Each token weighs `exp((logit − max) / temperature)`. Top-k and then top-p set a least weight,
//! and tokens that tie with it stay in. A number in [0, 1), hashed from the seed and the position,
//! then points into the running total of the weights, in vocabulary order.

pub mod card;
pub mod host;

/// Below this, sampling could only break ties, and dividing by it could overflow.
const LEAST_TEMPERATURE: f32 = 1e-6;

/// A sequence's settings.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Sampling {
    pub temperature: f32,
    /// 0 means all tokens.
    pub top_k: usize,
    pub top_p: f32,
    pub seed: u64,
}

/// One pick to make.
#[derive(Debug, Clone, Copy)]
pub struct Draw {
    pub sampling: Sampling,
    /// The position of the token to be picked.
    pub position: usize,
}

/// The picked token, or `None` if the logits overflowed.
pub type Pick = Option<u32>;

impl Sampling {
    pub const GREEDY: Self = Self { temperature: 0.0, top_k: 0, top_p: 1.0, seed: 0 };

    fn is_greedy(&self) -> bool {
        self.temperature < LEAST_TEMPERATURE || self.top_k == 1
    }

    /// Whether top-k or top-p can rule a token out.
    fn truncates(&self, vocabulary: usize) -> bool {
        !self.is_greedy() && (self.top_p < 1.0 || self.candidates(vocabulary) < vocabulary)
    }

    fn candidates(&self, vocabulary: usize) -> usize {
        if self.top_k == 0 { vocabulary } else { self.top_k.min(vocabulary) }
    }
}

impl Draw {
    /// In [0, 1). The seed is mixed first, so that neighbouring seeds share no numbers.
    fn uniform(&self) -> f32 {
        let bits = splitmix64(splitmix64(self.sampling.seed).wrapping_add(self.position as u64));
        (bits >> 40) as f32 / (1 << 24) as f32
    }
}

/// Steele, Lea and Flood's mixer. It is spelled out so that no library update can change what a seed means.
fn splitmix64(state: u64) -> u64 {
    let mut bits = state.wrapping_add(0x9E37_79B9_7F4A_7C15);
    for (shift, factor) in [(30, 0xBF58_476D_1CE4_E5B9), (27, 0x94D0_49BB_1331_11EB), (31, 1)] {
        bits = (bits ^ (bits >> shift)).wrapping_mul(factor);
    }
    bits
}
