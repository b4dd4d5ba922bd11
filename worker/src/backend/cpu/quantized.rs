//! Products with packed weights, which become floats only in registers.

use std::{array, ptr};

use half::f16;
use plimsoll_plan::config::{Bits, Packing};
use tch::{Kind, Tensor};

use super::{
    Buffer, first_dim,
    product::Strided,
    simd::{Isa, Kernel, LANES, Vector, prefetch},
};
use crate::{
    Error, Result,
    backend::{Matrix, product_of},
    device::shim::parallel_for,
    weights::Quantized,
};

/// How far ahead of their use codes are fetched from memory.
const PREFETCH_BYTES: usize = 2048;

/// Lane `l` of panel `p` is row `p × LANES + l`, or zeros.
pub struct QuantizedMatrix {
    isa: Isa,
    packing: Packing,
    rows: usize,
    columns: usize,
    /// `[panels, groups, words of a group]`. A word's first code has its highest bits.
    words: Vec<[u32; LANES]>,
    /// `[panels, groups]`: the negated zeros, and the scales.
    levels: Vec<[[f16; LANES]; 2]>,
}

impl QuantizedMatrix {
    pub fn pack(isa: Isa, weight: &Quantized) -> Self {
        fn panels<T: Copy, U: Copy + Default>(
            values: &[T],
            width: usize,
            convert: impl Fn(T) -> U + Copy,
        ) -> impl Iterator<Item = [U; LANES]> {
            let lanes = move |panel: &[T], at| {
                array::from_fn(|lane| panel.get(lane * width + at).copied().map(convert).unwrap_or_default())
            };
            values.chunks(LANES * width).flat_map(move |panel| (0..width).map(move |at| lanes(panel, at)))
        }
        let Quantized { packing, rows, columns, .. } = *weight;
        let (count, groups, row_words) = (rows.div_ceil(LANES), weight.groups(), weight.row_bytes() / 4);
        let (mut words, mut levels) =
            (Vec::with_capacity(count * row_words), Vec::with_capacity(count * groups));
        words.extend(panels(weight.codes.as_chunks().0, row_words, u32::from_be_bytes));
        let negated_zeros = panels(&weight.zeros, groups, |zero| -zero);
        levels.extend(negated_zeros.zip(panels(&weight.scales, groups, |scale| scale)).map(<[_; 2]>::from));
        Self { isa, packing, rows, columns, words, levels }
    }

    fn panel(&self, index: usize) -> (&[[u32; LANES]], &[[[f16; LANES]; 2]]) {
        let (words, groups) = (self.packing.row_bytes(self.columns) / 4, self.packing.groups(self.columns));
        (&self.words[index * words..][..words], &self.levels[index * groups..][..groups])
    }

    fn row(&self, row: usize) -> impl Iterator<Item = f32> {
        let (Packing { bits, group }, lane) = (self.packing, row % LANES);
        let ((words, levels), padded) = (self.panel(row / LANES), self.packing.padded_group());
        (0..self.columns).map(move |column| {
            let (at, [negated_zeros, scales]) =
                (column / group * padded + column % group, &levels[column / group]);
            let code = words[at / bits.per_word()][lane] << (at % bits.per_word() * bits as usize)
                >> (32 - bits as u32);
            (code as f32 + negated_zeros[lane].to_f32()) * scales[lane].to_f32()
        })
    }
}

impl Matrix for QuantizedMatrix {
    fn multiply(&self, x: &Tensor) -> Result<Tensor> {
        let (rows, columns, tokens) = (self.rows, self.columns, first_dim(x));
        let result = product_of(x, rows as i64)?;
        let (x, out) =
            (Buffer::<f32>::of(x, &[tokens, columns])?, Buffer::<f32>::of(&result, &[tokens, rows])?);
        parallel_for(rows.div_ceil(LANES), |panel| {
            let (x, out) = (
                Strided { start: x.at(0), stride: columns },
                Strided { start: out.at(panel * LANES), stride: rows },
            );
            // SAFETY: the shapes are checked above, and each panel writes its own columns of `out`.
            unsafe {
                match self.packing.bits {
                    Bits::Four => self.isa.run(Product::<4> { matrix: self, panel, x, tokens, out }),
                    Bits::Eight => self.isa.run(Product::<8> { matrix: self, panel, x, tokens, out }),
                }
            }
        });
        Ok(result)
    }

    fn select(&self, ids: &Tensor) -> Result<Tensor> {
        let ids: Vec<i64> = ids.f_to_kind(Kind::Int64)?.try_into()?;
        if ids.iter().any(|&id| id as usize >= self.rows) {
            return Err(Error::Torch("a token id is outside the table".to_owned()));
        }
        let values: Vec<f32> = ids.iter().flat_map(|&id| self.row(id as usize)).collect();
        Ok(Tensor::f_from_slice(&values)?.f_view([-1, self.columns as i64])?)
    }
}

/// Some tokens by one panel. `x` must have a row of the matrix's columns for each token, and `out` as many
/// columns as the panel has rows, which nothing else touches.
struct Product<'a, const BITS: usize> {
    matrix: &'a QuantizedMatrix,
    panel: usize,
    x: Strided<f32>,
    tokens: usize,
    out: Strided<f32>,
}

impl<const BITS: usize> Kernel for Product<'_, BITS> {
    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let mut token = 0;
        while token < self.tokens {
            // SAFETY: each tile ends at or before `self.tokens`.
            token += unsafe {
                match (self.tokens - token).min(V::ROWS) {
                    12.. => self.tile::<V, 12>(token),
                    8.. => self.tile::<V, 8>(token),
                    4.. => self.tile::<V, 4>(token),
                    3 => self.tile::<V, 3>(token),
                    2 => self.tile::<V, 2>(token),
                    _ => self.tile::<V, 1>(token),
                }
            };
        }
    }
}

impl<const BITS: usize> Product<'_, BITS> {
    /// Computes `TOKENS` tokens with their sums in registers, and returns `TOKENS`.
    #[inline(always)]
    unsafe fn tile<V: Vector, const TOKENS: usize>(&self, first: usize) -> usize {
        let QuantizedMatrix { packing, rows, columns, .. } = *self.matrix;
        let ((words, levels), per_word) = (self.matrix.panel(self.panel), 32 / BITS);
        // SAFETY: `x` moves on by one for each column, and `out` is written only where `Product` says.
        unsafe {
            let (mut sums, mut x, mut left) =
                ([V::splat(0.0); TOKENS], self.x.start.add(first * self.x.stride), columns);
            for (words, [negated_zeros, scales]) in
                words.chunks_exact(packing.padded_group() / per_word).zip(levels)
            {
                let scale = V::load_f16(scales.as_ptr());
                let offset = V::load_f16(negated_zeros.as_ptr()).mul_add(scale, V::splat(0.0));
                let count = packing.group.min(left);
                for word in &words[..count / per_word] {
                    prefetch(word.as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES));
                    for place in 0..per_word {
                        self.add(&mut sums, &mut x, word, place, [scale, offset]);
                    }
                }
                for place in 0..count % per_word {
                    self.add(&mut sums, &mut x, &words[count / per_word], place, [scale, offset]);
                }
                left -= count;
            }
            for (token, sum) in (first..).zip(sums) {
                let out = self.out.start.add(token * self.out.stride);
                ptr::copy_nonoverlapping(sum.to_array().as_ptr(), out, LANES.min(rows - self.panel * LANES));
            }
        }
        TOKENS
    }

    /// Adds the column at `x`, whose codes have this place in `word`, and moves `x` to the next.
    #[inline(always)]
    unsafe fn add<V: Vector>(
        &self,
        sums: &mut [V],
        x: &mut *mut f32,
        word: &[u32; LANES],
        place: usize,
        [scale, offset]: [V; 2],
    ) {
        // SAFETY: `x` is inside the rows of as many tokens as there are sums.
        unsafe {
            let weights =
                V::load_codes(word.as_ptr(), 32 - BITS * (place + 1), (1 << BITS) - 1).mul_add(scale, offset);
            for (token, sum) in sums.iter_mut().enumerate() {
                *sum = V::splat(*x.add(token * self.x.stride)).mul_add(weights, *sum);
            }
            *x = x.add(1);
        }
    }
}
