//! `--quantize`: from floats to codes, with no sample text.
//!
//! Columns differ in size, and a large one would coarsen every group that it is in. So each column is first
//! divided by its own size, which the product puts back into its input. Each group then gets the evenly spaced
//! levels that fit it best by least squares.

use std::array;

use half::{bf16, f16};
use plimsoll_plan::config::Packing;
use tch::Kind;

use super::{Columns, Floats, Quantized, Row};
use crate::Result;

/// Each round picks codes for the levels, and then levels for the codes.
const ROUNDS: usize = 4;
/// Beyond these, an input in f16 could overflow or lose its digits.
const FACTORS: (f32, f32) = (1.0 / 16.0, 4.0);

pub fn quantize(matrix: &Floats, packing: Packing) -> Result<Quantized> {
    let (columns, factors) = (matrix.columns, column_factors(matrix)?);
    let mut quantized = Quantized::new(packing, columns, Columns::Scaled(factors.clone()));
    quantized.codes.reserve_exact(matrix.rows * quantized.row_bytes());
    for piece in values(matrix) {
        let piece = piece?;
        quantized.add_rows(piece.len() / columns, |index, Row { codes, zeros, scales }| {
            let row: Vec<f32> = piece[index * columns..]
                .iter()
                .zip(&factors)
                .map(|(weight, factor)| weight / factor)
                .collect();
            for (group, (weights, codes)) in
                row.chunks(packing.group).zip(codes.chunks_mut(packing.group)).enumerate()
            {
                let levels = Levels::fit(weights, packing.bits.largest_code().into());
                (zeros[group], scales[group]) = (f16::from_f32(levels.zero), f16::from_f32(levels.scale));
                codes.iter_mut().zip(weights).for_each(|(code, &weight)| *code = levels.code(weight) as u8);
            }
        });
    }
    Ok(quantized)
}

fn values(matrix: &Floats) -> impl Iterator<Item = Result<Vec<f32>>> {
    matrix.pieces(Kind::Float).map(|piece| Ok(piece?.1.f_reshape(-1)?.try_into()?))
}

/// The root mean square of each column, once every row's is 1.
fn column_factors(matrix: &Floats) -> Result<Vec<f32>> {
    let mut totals = vec![0.0; matrix.columns];
    for piece in values(matrix) {
        for row in piece?.chunks(matrix.columns) {
            let mean = (sum(row, |weight| weight * weight) / row.len() as f32).max(f32::MIN_POSITIVE);
            totals.iter_mut().zip(row).for_each(|(total, weight)| *total += weight * weight / mean);
        }
    }
    let factor =
        |total: f32| bf16::from_f32((total / matrix.rows as f32).sqrt().clamp(FACTORS.0, FACTORS.1)).to_f32();
    Ok(totals.into_iter().map(factor).collect())
}

/// `(code − zero) × scale`, for codes from 0 to `largest`. f16 holds `zero` and `scale` exactly.
#[derive(Clone, Copy)]
struct Levels {
    zero: f32,
    scale: f32,
    inverse: f32,
    largest: f32,
}

impl Levels {
    fn new(lowest: f32, scale: f32, largest: f32) -> Self {
        let scale = f16::from_f32(scale).to_f32().max(f16::MIN_POSITIVE_SUBNORMAL.to_f32());
        Self { zero: f16::from_f32(-lowest / scale).to_f32(), scale, inverse: scale.recip(), largest }
    }

    fn fit(weights: &[f32], largest: f32) -> Self {
        let (low, high) =
            weights.iter().fold((0_f32, 0_f32), |(low, high), &weight| (low.min(weight), high.max(weight)));
        let (count, total) = (weights.len() as f32, sum(weights, |weight| weight));
        let mut levels = Self::new(low, (high - low) / largest, largest);
        for _ in 0..ROUNDS {
            let mean = sum(weights, |weight| levels.code(weight)) / count;
            let spread = sum(weights, |weight| (levels.code(weight) - mean).powi(2));
            let scale = sum(weights, |weight| (levels.code(weight) - mean) * weight) / spread;
            let better = Self::new(total / count - scale * mean, scale, largest);
            // Equal weights leave nothing to fit, and f16 is coarse for a zero that is far from the codes.
            if spread < 1.0 || !(-largest..=2.0 * largest).contains(&better.zero) {
                break;
            }
            levels = better;
        }
        // No code stands for a NaN, and the overflow that it would cause must not be hidden.
        Self { scale: if total.is_finite() { levels.scale } else { f32::NAN }, ..levels }
    }

    fn code(self, weight: f32) -> f32 {
        /// Adding this rounds to a whole number, without a call that would stop vector code.
        const ROUND: f32 = 12_582_912.0;
        (weight * self.inverse + self.zero).clamp(0.0, self.largest) + ROUND - ROUND
    }
}

/// A sum in lanes, which the compiler turns into vector code.
fn sum(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let (vectors, rest) = values.as_chunks::<8>();
    let lanes =
        vectors.iter().fold([0.0; 8], |sums, vector| array::from_fn(|lane| sums[lane] + term(vector[lane])));
    lanes.into_iter().chain(rest.iter().copied().map(&term)).sum()
}
