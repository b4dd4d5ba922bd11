//! Blocks times inputs in f32. A few panels are decoded to floats, a few columns at a time so that
//! they stay in the L1 cache, and the kernel for floats multiplies them.

use std::{array, ops::Range};

use plimsoll_kernels::{
    blocks::{CHUNK_QUADS, Planes, fp8_value},
    sizes::CPU_STRETCH_COLUMNS as STRETCH,
};
use plimsoll_model::config::{CHUNK_COLUMNS, Values};

use super::{
    blocking::{MOST_PANELS, PanelRange},
    levels::{CodedPanels, Coding, Levels, MOST_SPANS},
    matmul::{Matmul, Output, Panels, Strided},
    panels::{Operands, PanelTask},
    quantized_matrix::Line,
    simd::{Kernel, LANES, Vector, prefetch},
};

/// The columns that are decoded at a time.
const PIECE: usize = 64;

/// One panel's weights, for each column of a piece.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Piece([[f32; LANES]; PIECE]);

/// # Safety
/// The operands must have the matrix's shape, and outlive the task.
pub unsafe fn prepare<'a>(
    matrix: &'a dyn CodedPanels,
    coding: Coding<'a>,
    operands: Operands,
) -> PanelTask<'a> {
    let table = match coding.values {
        Values::Table(table) => table.map(f32::from),
        Values::Integers | Values::Fp8 => [0.0; 16],
    };
    Box::new(move |run| {
        let panels = run.indices();
        let mut pieces = [Piece([[0.0; LANES]; PIECE]); MOST_PANELS];
        let starts: [usize; MOST_PANELS] = array::from_fn(|index| index * PIECE * LANES);
        let mut levels = [[Levels::ZERO; MOST_SPANS]; MOST_PANELS];
        for first in (0..coding.columns).step_by(PIECE) {
            let columns = first..coding.columns.min(first + PIECE);
            if first.is_multiple_of(STRETCH) {
                let stretch = first..coding.columns.min(first + STRETCH);
                matrix.write_levels(panels.clone(), stretch, &mut levels);
            }
            for ((panel, out), levels) in panels.clone().zip(&mut pieces).zip(&levels) {
                let decode = Decode {
                    coding: &coding,
                    table: &table,
                    panel,
                    columns: columns.clone(),
                    levels,
                    out,
                };
                // SAFETY: the kernel has no conditions.
                unsafe { coding.isa.run(decode) };
            }

            let matmul = Matmul::<f32> {
                x: Strided::new(operands.x.at(first), coding.columns),
                rows: operands.tokens,
                lines: Strided::new(pieces.as_mut_ptr().cast(), LANES),
                panels: Panels::At(&starts),
                run: PanelRange::all(panels.len()),
                blocks: &[0],
                depth: columns.len(),
                out: Output {
                    is_added_to: first > 0,
                    ..operands.output(coding.rows).starting_at(panels.start)
                },
            };
            // SAFETY: the caller vouches for the operands, and each panel has columns of its own.
            unsafe { coding.isa.run(matmul) };
        }
    })
}

struct Decode<'a> {
    coding: &'a Coding<'a>,
    table: &'a [f32; 16],
    panel: usize,
    columns: Range<usize>,
    /// Those of the piece's stretch.
    levels: &'a [Levels; MOST_SPANS],
    out: &'a mut Piece,
}

impl Kernel for Decode<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        // FP8 always takes this kernel, so it is compiled with its own constants.
        // SAFETY: the caller has the vector's instructions.
        unsafe {
            match *self.coding {
                Coding {
                    values: Values::Fp8,
                    ..
                } => self.decode::<V>(Values::Fp8, 8, CHUNK_COLUMNS),
                coding => self.decode::<V>(coding.values, coding.code_bits, coding.span),
            }
        }
    }
}

impl Decode<'_> {
    #[inline(always)]
    unsafe fn decode<V: Vector>(self, values: Values, code_bits: usize, span: usize) {
        let coding = self.coding;
        let planes = Planes::of_codes(code_bits);
        let first_chunk = self.columns.start / CHUNK_COLUMNS;
        let lines = &coding.lines[self.panel * coding.panel_lines + first_chunk * code_bits..];
        let levels = &self.levels[self.columns.start % STRETCH / span..];
        let spans = self.out.0[..self.columns.len()].chunks_exact_mut(span);
        for (index, (out, levels)) in spans.zip(levels).enumerate() {
            // SAFETY: the caller has the vector's instructions, and each array has its lanes.
            unsafe {
                let scales = V::load_f32(levels.scales.as_ptr());
                let offsets = V::load_f32(levels.offsets.as_ptr());
                let offsets = scales.mul_add(V::splat(-f32::from(coding.zero)), offsets);
                for (quad, out) in (index * span / 4..).zip(out.as_chunks_mut::<4>().0) {
                    let chunk = &lines[quad / CHUNK_QUADS * code_bits..];
                    let in_next_run = MOST_PANELS * coding.panel_lines + quad % CHUNK_QUADS;
                    prefetch(chunk.as_ptr().wrapping_add(in_next_run).cast());
                    let codes = quad_codes(chunk, planes, quad % CHUNK_QUADS);
                    for (byte, out) in out.iter_mut().enumerate() {
                        let value: V = match values {
                            Values::Integers => V::load_codes(codes.as_ptr(), 8 * byte, 0xFF),
                            Values::Table(_) => V::look_up(codes.as_ptr(), 8 * byte, self.table),
                            Values::Fp8 => V::load_f32(fp8_values(&codes, 8 * byte).as_ptr()),
                        };
                        *out = value.mul_add(scales, offsets).to_array();
                    }
                }
            }
        }
    }
}

/// Each row's codes for four columns, one to a byte.
#[inline(always)]
fn quad_codes(chunk: &[Line], planes: Planes, quad: usize) -> [u32; LANES] {
    let low = planes.low(quad);
    let high = planes.high(quad);
    let Line(low_words) = chunk[low.line];
    let Line(high_words) = chunk[high.line];
    let mut codes = [0; LANES];
    for lane in 0..LANES {
        let low_bits = (low_words[lane] >> low.shift) & u32::from_ne_bytes([low.mask; 4]);
        let high_bits = (high_words[lane] >> high.shift) & u32::from_ne_bytes([high.mask; 4]);
        codes[lane] = low_bits | (high_bits << planes.low_bits);
    }
    codes
}

#[inline(always)]
fn fp8_values(codes: &[u32; LANES], shift: usize) -> [f32; LANES] {
    let mut values = [0.0; LANES];
    for (value, word) in values.iter_mut().zip(codes) {
        *value = fp8_value(word >> shift);
    }
    values
}
