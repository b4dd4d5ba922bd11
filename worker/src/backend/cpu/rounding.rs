//! Rounds an input to bytes, with AVX2.
//!
//! Each span of 16 to 64 columns has its own scale, so an outlier coarsens only its neighbours. With
//! `--quantize`, a rotation first spreads it over them.

use std::{arch::x86_64::*, mem::transmute};

use plimsoll_kernels::sizes::{CPU_ROUNDED_BYTES, CPU_STRETCH_COLUMNS as STRETCH, ROTATED_COLUMNS};

use super::levels::{Coding, MOST_SPANS};
use crate::weights::Columns;

/// A stretch of one token's input.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Rounded {
    /// Four signed bytes each.
    pub quads: [i32; STRETCH / 4],
    pub spans: [Span; MOST_SPANS],
}

const _: () = assert!(size_of::<Rounded>() == CPU_ROUNDED_BYTES);

/// A span of an input is about `bytes × scale`.
#[derive(Clone, Copy)]
pub struct Span {
    pub scale: f32,
    /// The sum of `bytes × scale`.
    pub sum: f32,
    /// The sum of the bytes, times the weights' zero, negated. A sum of products starts from this.
    pub start: i32,
}

type Floats = [__m256; ROTATED_COLUMNS / 8];

/// Rounds the stretch of a row that begins at column `first`.
#[target_feature(enable = "avx2,fma")]
pub fn round(coding: &Coding, row: &[f32], first: usize) -> Rounded {
    let columns = first..row.len().min(first + STRETCH);
    // SAFETY: zero bytes are valid numbers.
    let mut rounded: Rounded = unsafe { std::mem::zeroed() };
    match coding.arrangement {
        Columns::Plain => round_plain(coding, &row[columns], &mut rounded),
        Columns::Reordered(order) => {
            let mut values = [0.0; STRETCH];
            for (value, &column) in values.iter_mut().zip(&order[columns.clone()]) {
                *value = row[column as usize];
            }
            round_plain(coding, &values[..columns.len()], &mut rounded);
        }
        Columns::Mixed { factors, .. } => {
            round_mixed(&row[columns.clone()], &factors[columns], &mut rounded);
        }
    }
    rounded
}

#[inline]
#[target_feature(enable = "avx2,fma")]
fn round_plain(coding: &Coding, values: &[f32], out: &mut Rounded) {
    let zero = coding.zero.into();
    let (vectors, _) = values.as_chunks::<8>();
    if coding.span == 16 {
        for (index, span) in vectors.as_chunks::<2>().0.iter().enumerate() {
            narrow(load(span), 1.0, zero, index, out);
        }
    } else {
        for (index, span) in vectors.as_chunks::<4>().0.iter().enumerate() {
            narrow(load(span), 1.0, zero, index, out);
        }
    }
}

#[inline]
#[target_feature(enable = "avx2,fma")]
fn round_mixed(values: &[f32], factors: &[f32], out: &mut Rounded) {
    let (values, _) = values.as_chunks().0.as_chunks();
    let (factors, _) = factors.as_chunks().0.as_chunks();
    for (index, (values, factors)) in values.iter().zip(factors).enumerate() {
        let mut values: Floats = load(values);
        for (value, factor) in values.iter_mut().zip::<Floats>(load(factors)) {
            *value = _mm256_mul_ps(*value, factor);
        }
        rotate(&mut values);
        narrow(
            values,
            (ROTATED_COLUMNS as f32).sqrt().recip(),
            0,
            index,
            out,
        );
    }
}

#[inline(always)]
fn load<const VECTORS: usize>(values: &[[f32; 8]; VECTORS]) -> [__m256; VECTORS] {
    // SAFETY: both are that many floats.
    unsafe { values.as_ptr().cast::<[__m256; VECTORS]>().read_unaligned() }
}

/// [`crate::weights::rotate`], but for its last division.
#[inline]
#[target_feature(enable = "avx2,fma")]
fn rotate(values: &mut Floats) {
    let signs = [
        _mm256_setr_ps(1.0, -1.0, 1.0, -1.0, 1.0, -1.0, 1.0, -1.0),
        _mm256_setr_ps(1.0, 1.0, -1.0, -1.0, 1.0, 1.0, -1.0, -1.0),
        _mm256_setr_ps(1.0, 1.0, 1.0, 1.0, -1.0, -1.0, -1.0, -1.0),
    ];
    for value in values.iter_mut() {
        *value = _mm256_fmadd_ps(*value, signs[0], _mm256_permute_ps::<0b10_11_00_01>(*value));
        *value = _mm256_fmadd_ps(*value, signs[1], _mm256_permute_ps::<0b01_00_11_10>(*value));
        let swapped_halves = _mm256_permute2f128_ps::<1>(*value, *value);
        *value = _mm256_fmadd_ps(*value, signs[2], swapped_halves);
    }
    for apart in [1, 2, 4] {
        let before = *values;
        for (at, value) in values.iter_mut().enumerate() {
            let other = before[at ^ apart];
            *value = if at & apart == 0 {
                _mm256_add_ps(other, *value)
            } else {
                _mm256_sub_ps(other, *value)
            };
        }
    }
}

/// Writes the span with this index, which is `values × factor`.
#[inline]
#[target_feature(enable = "avx2,fma")]
fn narrow<const VECTORS: usize>(
    values: [__m256; VECTORS],
    factor: f32,
    zero: i32,
    index: usize,
    out: &mut Rounded,
) {
    // Magnitudes compare as their bits do. A NaN's bits are the largest, so it reaches the scale
    // and then the result.
    let mut sizes = _mm256_setzero_si256();
    for value in values {
        let size = _mm256_and_si256(_mm256_castps_si256(value), _mm256_set1_epi32(i32::MAX));
        sizes = _mm256_max_epi32(sizes, size);
    }
    let step = f32::from_bits(lanes(sizes).into_iter().fold(0, i32::max) as u32) / 127.0;
    let inverse = _mm256_set1_ps(step.max(f32::MIN_POSITIVE).recip());

    let mut whole = [_mm256_setzero_si256(); VECTORS];
    let mut sums = _mm256_setzero_si256();
    for (whole, value) in whole.iter_mut().zip(values) {
        *whole = _mm256_cvtps_epi32(_mm256_mul_ps(value, inverse));
        sums = _mm256_add_epi32(sums, *whole);
    }
    let (quads, _) = out.quads[2 * VECTORS * index..].as_chunks_mut::<4>();
    for (quads, &[first, second]) in quads.iter_mut().zip(whole.as_chunks().0) {
        // Packing works within each half of a vector, so the lanes must then be put in order.
        let shorts = _mm256_packs_epi32(first, second);
        let bytes = _mm256_packs_epi16(shorts, shorts);
        let order = _mm256_setr_epi32(0, 4, 1, 5, 0, 0, 0, 0);
        quads.copy_from_slice(&lanes(_mm256_permutevar8x32_epi32(bytes, order))[..4]);
    }
    let sum = lanes(sums).into_iter().fold(0, i32::wrapping_add);
    out.spans[index] = Span {
        scale: step * factor,
        sum: step * factor * sum as f32,
        start: sum.wrapping_mul(-zero),
    };
}

#[inline(always)]
fn lanes(vector: __m256i) -> [i32; 8] {
    // SAFETY: any bits are integers.
    unsafe { transmute(vector) }
}
