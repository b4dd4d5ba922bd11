//! Affine weights times inputs in f32. The weights become numbers only in registers.
//!
//! A group's codes are multiplied as they are, and its zero and scale are applied to their sum:
//! `scale × (Σ code × x − zero × Σ x)`.

use std::{marker::PhantomData, ptr};

use plimsoll_model::config::Bits;

use super::{
    Buffer,
    blocking::{Ahead, PanelRange, RegisterBlocks, cover},
    for_rows,
    inputs::{arrange, sum},
    matmul::{Output, Strided, With},
    panels::{Operands, PanelMatrix, PanelTask},
    quantized_matrix::{Line, QuantizedMatrix, shift},
    simd::{Kernel, Vector},
};
use crate::weights::{Columns, rotate};

impl PanelMatrix for QuantizedMatrix {
    unsafe fn prepare(&self, operands: Operands) -> PanelTask<'_> {
        #[cfg(target_arch = "x86_64")]
        if self.is_coarse && super::bytes::takes(self) {
            // SAFETY: the kernel takes the matrix, and the caller vouches for the operands.
            return unsafe { super::bytes::prepare(self, operands) };
        }

        // SAFETY: the caller vouches for the operands.
        let inputs = unsafe { Inputs::new(self, operands) };
        // SAFETY: as above, and each panel has columns of its own.
        Box::new(move |run| unsafe {
            match self.scheme.bits {
                Bits::Four => self.isa.run(inputs.matmul::<4>(self, run)),
                Bits::Eight => self.isa.run(inputs.matmul::<8>(self, run)),
            }
        })
    }

    fn read_row(&self, row: usize, out: &mut [f32]) {
        for (place, weight) in self.row(row).enumerate() {
            match &self.arrangement {
                Columns::Reordered(order) => out[order[place] as usize] = weight,
                _ => out[place] = weight,
            }
        }
        if let Columns::Mixed { factors, rotated } = &self.arrangement {
            if *rotated {
                for block in out.as_chunks_mut().0 {
                    rotate(block);
                }
            }
            for (weight, factor) in out.iter_mut().zip(factors) {
                *weight *= factor;
            }
        }
    }
}

/// A matmul's input as the kernel reads it.
struct Inputs {
    operands: Operands,
    /// `[tokens, columns]`, unless the input is in the matrix's arrangement as it is.
    arranged: Option<Vec<f32>>,
    /// `[tokens, groups]`
    sums: Vec<f32>,
}

impl Inputs {
    /// # Safety
    /// The operands must have the matrix's shape.
    unsafe fn new(matrix: &QuantizedMatrix, operands: Operands) -> Self {
        let columns = matrix.columns;
        let is_plain = matrix.arrangement == Columns::Plain;
        let mut arranged = (!is_plain).then(|| vec![0.0; operands.tokens * columns]);
        let mut sums = vec![0.0; operands.tokens * matrix.groups];
        let all_arranged = arranged.as_mut().map(|rows| Buffer(rows.as_mut_ptr()));
        let all_sums = Buffer(sums.as_mut_ptr());
        let x = operands.x;
        // SAFETY: each token has its own row of each buffer.
        for_rows(operands.tokens, |token| unsafe {
            if let Some(arranged) = all_arranged {
                matrix.isa.vectorise(
                    #[inline(always)]
                    || {
                        arrange(
                            &matrix.arrangement,
                            x.row(token, columns),
                            arranged.row(token, columns),
                        )
                    },
                );
            }
            let row = all_arranged.unwrap_or(x).row(token, columns);
            let totals = all_sums.row(token, matrix.groups);
            for (total, group) in totals.iter_mut().zip(row.chunks(matrix.scheme.group)) {
                *total = sum(group, |value| value);
            }
        });
        Self {
            operands,
            arranged,
            sums,
        }
    }

    fn matmul<'a, const BITS: usize>(
        &self,
        matrix: &'a QuantizedMatrix,
        run: PanelRange,
    ) -> Matmul<'a, BITS> {
        let x = match &self.arranged {
            Some(arranged) => arranged.as_ptr().cast_mut(),
            None => self.operands.x.at(0),
        };
        Matmul {
            matrix,
            run,
            x: Strided::new(x, matrix.columns),
            sums: Strided::new(self.sums.as_ptr().cast_mut(), matrix.groups),
            tokens: self.operands.tokens,
            out: self.operands.output(matrix.rows),
        }
    }
}

/// The matmul of some tokens by some panels. For each token, `x` must have a row of the matrix's
/// columns and `sums` the sum of each group of those, and `out` a row that nothing else touches in
/// these panels.
struct Matmul<'a, const BITS: usize> {
    matrix: &'a QuantizedMatrix,
    run: PanelRange,
    x: Strided<f32>,
    sums: Strided<f32>,
    tokens: usize,
    out: Output,
}

impl<const BITS: usize> Kernel for Matmul<'_, BITS> {
    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        // SAFETY: the tokens and the panels are the matmul's own.
        unsafe { cover(&With::<V, _>(&self, PhantomData), self.tokens, self.run) }
    }
}

impl<V: Vector, const BITS: usize> RegisterBlocks for With<'_, V, Matmul<'_, BITS>> {
    const SUMS: usize = V::SUMS;

    #[inline(always)]
    unsafe fn register_block<const ROWS: usize, const PANELS: usize>(
        &self,
        first: usize,
        panel: usize,
        ahead: &mut Ahead,
    ) {
        let Matmul {
            matrix,
            x,
            sums: input_sums,
            out,
            ..
        } = *self.0;
        let per_word = 32 / BITS;
        let scheme = matrix.scheme;
        let mut panels = [(ptr::null(), ptr::null()); PANELS];
        for (index, own) in panels.iter_mut().enumerate() {
            *own = matrix.panel(panel + index);
        }
        // SAFETY: every address is inside the bounds that `Matmul` states.
        unsafe {
            let mut totals = [[V::splat(0.0); PANELS]; ROWS];
            for (group, start) in (0..matrix.columns).step_by(scheme.group).enumerate() {
                let mut sums = [[V::splat(0.0); PANELS]; ROWS];
                let first_line = group * (scheme.padded_group() / per_word);
                for column in 0..scheme.group.min(matrix.columns - start) {
                    if column % per_word == 0 {
                        ahead.step_for::<ROWS, PANELS>(size_of::<Line>());
                    }
                    let mut codes = [V::splat(0.0); PANELS];
                    for (codes, (lines, _)) in codes.iter_mut().zip(panels) {
                        let line = lines.add(first_line + column / per_word);
                        *codes =
                            V::load_codes(line.cast(), shift(column % per_word), (1 << BITS) - 1);
                    }
                    for (row, sums) in sums.iter_mut().enumerate() {
                        let input =
                            V::splat(*x.start.add((first + row) * x.stride + start + column));
                        for (sum, codes) in sums.iter_mut().zip(codes) {
                            *sum = input.mul_add(codes, *sum);
                        }
                    }
                }
                for (index, (_, levels)) in panels.into_iter().enumerate() {
                    let [negated_zeros, scales] = &*levels.add(group);
                    let negated_zeros = V::load_f16(negated_zeros.as_ptr());
                    let scales = V::load_f16(scales.as_ptr());
                    for row in 0..ROWS {
                        let at = (first + row) * input_sums.stride + group;
                        let input_sum = V::splat(*input_sums.start.add(at));
                        let centred = negated_zeros.mul_add(input_sum, sums[row][index]);
                        totals[row][index] = centred.mul_add(scales, totals[row][index]);
                    }
                }
            }
            out.write_block::<f32, V, ROWS, PANELS>(first, panel, totals);
        }
    }

    #[inline(always)]
    fn stream(&self, panel: usize) -> Option<(*const u8, usize)> {
        Some((self.0.matrix.panel(panel).0.cast(), size_of::<Line>()))
    }
}
