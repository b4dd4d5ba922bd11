//! The chunked form of the gated delta rule, in which most of the work is matmuls.
//!
//! Let `S` be the state before a chunk, and `d(j, i)` the decay after token `j` up to and including
//! token `i`. With `d(i)` the decay from the chunk's start:
//!
//! 1. `uᵢ = βᵢ (vᵢ − d(i) S kᵢ − Σ d(j, i) (kⱼ · kᵢ) uⱼ)`, over `j < i`.
//! 2. `resultᵢ = d(i) S qᵢ + Σ d(j, i) (kⱼ · qᵢ) uⱼ`, over `j ≤ i`.
//! 3. `S = d(last) S + Σ d(j, last) uⱼ kⱼᵀ`

use std::ops::Range;

use super::{Net, Run, Token};
use crate::backend::cpu::{
    blocking::PanelRange,
    matmul::{Matmul, Output, Panels, Strided},
    simd::{Isa, LANES},
    softmax::exp,
};

/// The products of a chunk's keys with one vector fill one panel.
const CHUNK: usize = LANES;

/// A row-major matrix. Rows that a matmul writes or takes as its right side are whole vectors.
struct Grid {
    numbers: Vec<f32>,
    width: usize,
}

impl Grid {
    fn zeros(rows: usize, width: usize) -> Self {
        Self {
            numbers: vec![0.0; rows * width],
            width,
        }
    }

    #[inline(always)]
    fn row(&self, index: usize) -> &[f32] {
        &self.numbers[index * self.width..][..self.width]
    }

    #[inline(always)]
    fn row_mut(&mut self, index: usize) -> &mut [f32] {
        &mut self.numbers[index * self.width..][..self.width]
    }

    fn column_mut(&mut self, index: usize) -> impl Iterator<Item = &mut f32> {
        self.numbers[index..].iter_mut().step_by(self.width)
    }

    /// `self · right`, where `right` has a row for each of this matrix's columns.
    fn times(&self, isa: Isa, right: &Self) -> Self {
        let rows = self.numbers.len() / self.width;
        let right_numbers = &right.numbers[..self.width * right.width];
        let mut out = Self::zeros(rows, right.width);
        let panels: Vec<_> = (0..right.width / LANES)
            .map(|panel| panel * LANES)
            .collect();
        let matmul = Matmul {
            x: Strided::new(self.numbers.as_ptr().cast_mut(), self.width),
            rows,
            lines: Strided::new(right_numbers.as_ptr().cast_mut(), right.width),
            panels: Panels::At(&panels),
            run: PanelRange::all(panels.len()),
            blocks: &[0],
            depth: self.width,
            out: Output::new(
                Strided::new(out.numbers.as_mut_ptr(), right.width),
                right.width,
            ),
        };
        // SAFETY: each size is that of its own vector, and only `out` is written.
        unsafe { isa.run(matmul) };
        out
    }
}

impl Net<'_> {
    pub(super) fn advance_by_chunks(&self, run: &Run, head: usize) {
        let key_dim = self.heads.key_dim;
        let value_dim = self.heads.value_dim;
        let first_number = |channel| (head * value_dim + channel) * key_dim;

        // The matmuls want the state transposed.
        let mut state = Grid::zeros(key_dim, value_dim.next_multiple_of(LANES));
        let mut stored_row = vec![0.0; key_dim];
        for channel in 0..value_dim {
            run.read(first_number(channel), &mut stored_row);
            for (held, stored) in state.column_mut(channel).zip(&stored_row) {
                *held = *stored;
            }
        }
        for first in run.span.rows.clone().step_by(CHUNK) {
            let rows = first..run.span.rows.end.min(first + CHUNK);
            self.isa.vectorise(
                #[inline(always)]
                || self.advance_chunk(&mut state, rows, head),
            );
        }
        for channel in 0..value_dim {
            for (stored, held) in stored_row.iter_mut().zip(state.column_mut(channel)) {
                *stored = *held;
            }
            // SAFETY: this is the task of the run and the head.
            unsafe { run.write(first_number(channel), &stored_row) };
        }
    }

    #[inline(always)]
    fn advance_chunk(&self, state: &mut Grid, rows: Range<usize>, head: usize) {
        let key_dim = self.heads.key_dim;
        let tokens: Vec<Token> = rows.clone().map(|row| self.token(row, head)).collect();
        // Row `2 i` is token `i`'s key, and the next row is its query.
        let mut probes = Grid::zeros(2 * tokens.len(), key_dim);
        let mut keys = Grid::zeros(key_dim, CHUNK);
        for (i, token) in tokens.iter().enumerate() {
            probes.row_mut(2 * i).copy_from_slice(token.key);
            probes.row_mut(2 * i + 1).copy_from_slice(token.query);
            for (transposed, key) in keys.column_mut(i).zip(token.key) {
                *transposed = *key;
            }
        }
        let recalled = probes.times(self.isa, state);
        let overlaps = probes.times(self.isa, &keys);

        let mut corrections = Grid::zeros(CHUNK, state.width);
        let mut from_start = 1.0;
        // This is `d(j, i)` for each `j`, and 0 for the tokens after `i`.
        let mut decays = [0.0; CHUNK];
        for (i, (row, token)) in rows.zip(&tokens).enumerate() {
            let decay = exp(token.log_decay);
            from_start = flushed(from_start * decay);
            for earlier in &mut decays {
                *earlier = flushed(*earlier * decay);
            }
            let recall = |probe: usize, decays: &[f32], corrections: &Grid, sums: &mut [f32]| {
                sums.fill(0.0);
                add_multiple(sums, from_start, recalled.row(probe));
                for (j, (decay, overlap)) in decays.iter().zip(overlaps.row(probe)).enumerate() {
                    add_multiple(sums, decay * overlap, corrections.row(j));
                }
            };

            // SAFETY: this is the task of the run and the head.
            let result = unsafe { self.result(row, head) };
            recall(2 * i, &decays[..i], &corrections, result);
            let values = token.value.iter().zip(&*result);
            for (correction, (value, recalled)) in corrections.row_mut(i).iter_mut().zip(values) {
                *correction = token.beta * (value - recalled);
            }
            decays[i] = 1.0;
            recall(2 * i + 1, &decays[..=i], &corrections, result);
        }

        for of_one_channel in keys.numbers.as_chunks_mut::<CHUNK>().0 {
            for (key, decay) in of_one_channel.iter_mut().zip(decays) {
                *key *= decay;
            }
        }
        let mut next_state = keys.times(self.isa, &corrections);
        add_multiple(&mut next_state.numbers, from_start, &state.numbers);
        *state = next_state;
    }
}

#[inline(always)]
fn add_multiple(sums: &mut [f32], factor: f32, values: &[f32]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += factor * value;
    }
}

/// A decay this strong changes no sum, and would slow the matmuls down by becoming subnormal.
#[inline(always)]
fn flushed(decay: f32) -> f32 {
    if decay < 1e-18 { 0.0 } else { decay }
}
