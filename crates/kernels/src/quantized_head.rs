//! One head of one token's keys or values in a quantised KV cache. `cuda/kv_cache.cuh` and
//! `cuda/store_quantized.cu` do the same on a GPU.
//!
//! A head is a row of 32-bit words: the codes of all its channels, and then an f16 scale for each
//! group of channels. A channel is `(code − zero) × scale`.
//!
//! A few channels of a key are far larger than the rest, and would take all of the codes' range. So
//! keys are stored after a Hadamard rotation, which spreads each channel over the whole head.
//! Queries get the same rotation, which leaves every score as it was.

use half::f16;
use plimsoll_model::config::{Bits, Heads};

/// The channels that share a scale. A head's size must be a multiple of this.
pub const GROUP_CHANNELS: usize = 32;

/// A group's largest channel is tried at these distances from the lowest code.
const TRIED_OFFSETS: [f32; 5] = [-1.0, -0.5, 0.0, 0.5, 1.0];

#[derive(Debug, Clone, Copy)]
pub struct QuantizedHead {
    pub dim: usize,
    pub bits: Bits,
}

impl QuantizedHead {
    /// Returns `None` if the cache holds floats.
    pub fn of(heads: Heads) -> Option<Self> {
        Some(Self {
            dim: heads.dim,
            bits: heads.cache_bits?,
        })
    }

    /// The head that a kernel's arguments describe, where 0 bits stand for floats.
    pub(crate) fn of_arguments(dim: u32, bits: u32) -> Option<Self> {
        let mut widths = [Bits::Four, Bits::Eight].into_iter();
        Some(Self {
            dim: dim as usize,
            bits: widths.find(|&width| width as u32 == bits)?,
        })
    }

    pub fn words(self) -> usize {
        self.code_words() + self.groups().div_ceil(2)
    }

    pub fn code_words(self) -> usize {
        self.dim * self.bits as usize / 32
    }

    pub fn groups(self) -> usize {
        self.dim / GROUP_CHANNELS
    }

    /// The code that stands for 0.
    pub fn zero(self) -> f32 {
        (1 << (self.bits as u32 - 1)) as f32
    }

    pub fn code_mask(self) -> u32 {
        (1 << self.bits as u32) - 1
    }

    /// The first bit of a channel's code, counted from the start of the head. With 4 bits, a byte
    /// has a channel from each half of a group, so that neighbouring channels are always in
    /// neighbouring bytes.
    #[inline(always)]
    pub fn first_bit(self, channel: usize) -> usize {
        const HALF: usize = GROUP_CHANNELS / 2;
        match self.bits {
            Bits::Eight => 8 * channel,
            Bits::Four => {
                let byte = channel / GROUP_CHANNELS * HALF + channel % HALF;
                8 * byte + 4 * (channel / HALF % 2)
            }
        }
    }

    /// Rotates a query or a key, in blocks of the largest power of two that divides the head.
    #[inline(always)]
    pub fn rotate(self, channels: &mut [f32]) {
        let stages = self.dim.trailing_zeros();
        for apart in (0..stages).map(|stage| 1 << stage) {
            for pairs in channels.chunks_exact_mut(2 * apart) {
                let (lows, highs) = pairs.split_at_mut(apart);
                for (low, high) in lows.iter_mut().zip(highs) {
                    (*low, *high) = (*low + *high, *low - *high);
                }
            }
        }
        let norm = ((1 << stages) as f32).sqrt().recip();
        for channel in channels {
            *channel *= norm;
        }
    }

    #[inline(always)]
    pub fn encode(self, channels: &[f32], words: &mut [u32]) {
        words.fill(0);
        let (codes, scales) = words.split_at_mut(self.code_words());
        for (index, group) in channels.as_chunks().0.iter().enumerate() {
            let (levels, scale) = self.quantize(group);
            for (channel, level) in (index * GROUP_CHANNELS..).zip(levels) {
                let bit = self.first_bit(channel);
                codes[bit / 32] |= ((level + self.zero()) as u32) << (bit % 32);
            }
            scales[index / 2] |= u32::from(f16::from_f32(scale).to_bits()) << (index % 2 * 16);
        }
    }

    pub fn decode(self, words: &[u32]) -> Vec<f32> {
        let (codes, scales) = words.split_at(self.code_words());
        let decode_channel = |channel| {
            let bit = self.first_bit(channel);
            let code = (codes[bit / 32] >> (bit % 32)) & self.code_mask();
            let group = channel / GROUP_CHANNELS;
            let scale = f16::from_bits((scales[group / 2] >> (group % 2 * 16)) as u16);
            (code as f32 - self.zero()) * scale.to_f32()
        };
        (0..self.dim).map(decode_channel).collect()
    }

    /// Returns the levels that point most nearly in the group's direction. Their scale gives the
    /// group its own length in that direction, where least squares would shrink every score.
    #[inline(always)]
    fn quantize(self, group: &[f32; GROUP_CHANNELS]) -> ([f32; GROUP_CHANNELS], f32) {
        let highest = group.iter().copied().fold(0.0, f32::max);
        let lowest = group.iter().copied().fold(0.0, f32::min);
        let extreme = if highest >= -lowest { highest } else { lowest };
        let squares = dot(group, group);
        let zero = self.zero();

        let mut best_levels = [0.0; GROUP_CHANNELS];
        let mut best_fit = 0.0;
        // If nothing fits, the group is all zeros or has a NaN, and so is this.
        let mut scale = squares;
        for offset in TRIED_OFFSETS {
            let factor = (offset - zero) / extreme;
            let mut levels = *group;
            for level in &mut levels {
                *level = (*level * factor).round_ties_even().clamp(-zero, zero - 1.0);
            }
            let along = dot(group, &levels);
            let fit = along * along / dot(&levels, &levels);
            if fit > best_fit {
                best_fit = fit;
                best_levels = levels;
                scale = squares / along;
            }
        }
        (best_levels, scale)
    }
}

/// Adds in halves, which the compiler turns into vector code. The GPU adds in the same order.
#[inline(always)]
fn dot(left: &[f32; GROUP_CHANNELS], right: &[f32; GROUP_CHANNELS]) -> f32 {
    let mut terms = *left;
    for (term, right) in terms.iter_mut().zip(right) {
        *term *= right;
    }
    for half in [16, 8, 4, 2, 1] {
        for index in 0..half {
            terms[index] += terms[index + half];
        }
    }
    terms[0]
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::SmallRng};

    use super::*;

    fn random(dim: usize, seed: u64) -> Vec<f32> {
        let mut rng = SmallRng::seed_from_u64(seed);
        (0..dim).map(|_| rng.random_range(-1.0..1.0)).collect()
    }

    fn product(left: &[f32], right: &[f32]) -> f32 {
        left.iter().zip(right).map(|(a, b)| a * b).sum()
    }

    fn round_trip(head: QuantizedHead, channels: &[f32]) -> Vec<f32> {
        let mut words = vec![u32::MAX; head.words()];
        head.encode(channels, &mut words);
        head.decode(&words)
    }

    #[test]
    fn a_head_takes_half_a_bit_more_than_its_codes() {
        let bits_each = |bits| QuantizedHead { dim: 128, bits }.words() as f32 * 32.0 / 128.0;
        assert_eq!(bits_each(Bits::Eight), 8.5);
        assert_eq!(bits_each(Bits::Four), 4.5);
    }

    #[test]
    fn every_channel_comes_back_within_two_steps() {
        for (seed, dim) in (0..200).zip([32, 64, 96, 512].into_iter().cycle()) {
            for bits in [Bits::Four, Bits::Eight] {
                let head = QuantizedHead { dim, bits };
                let channels = random(dim, seed);
                for (decoded, channel) in round_trip(head, &channels).iter().zip(&channels) {
                    assert!((decoded - channel).abs() < 2.0 / head.zero(), "{seed}");
                }
            }
        }
    }

    #[test]
    fn zeros_stay_zeros_and_a_nan_is_not_hidden() {
        let head = QuantizedHead {
            dim: 64,
            bits: Bits::Four,
        };
        let mut channels = [0.0; 64];
        channels[40] = f32::NAN;
        let decoded = round_trip(head, &channels);
        assert_eq!(decoded[..32], [0.0; 32]);
        assert!(decoded[40].is_nan());
    }

    #[test]
    fn the_rotation_keeps_scores_and_spreads_an_outlier() {
        for dim in [64, 96, 256] {
            let head = QuantizedHead {
                dim,
                bits: Bits::Four,
            };
            let mut query = random(dim, 1);
            let mut key = random(dim, 2);
            key[5] = 100.0;
            let score = product(&query, &key);
            head.rotate(&mut query);
            head.rotate(&mut key);
            assert!((product(&query, &key) - score).abs() < 1e-3, "{dim}");
            assert!(key.iter().all(|channel| channel.abs() < 20.0), "{dim}");
        }
    }
}
