//! The layout of affine weights, which both the float kernel and the byte kernel read.

use std::{array, ops::Range};

use half::f16;
use plimsoll_kernels::sizes::ROTATED_COLUMNS;
use plimsoll_model::config::{Bits, CHUNK_COLUMNS, QuantScheme, Values};

use super::{
    blocking::MOST_PANELS,
    huge::Huge,
    levels::{CodedPanels, Coding, Levels, StretchLevels},
    simd::{Isa, Kernel, LANES, Vector, prefetch},
};
use crate::{
    Result,
    backend::Streamable,
    threads,
    weights::{Columns, HostMatrix, Quantized},
};

/// A word of codes for each row of a panel.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub struct Line(pub [u32; LANES]);

/// Lane `l` of panel `p` is row `p × LANES + l`, or zeros.
pub struct QuantizedMatrix {
    pub(super) isa: Isa,
    /// Whether an input may be rounded to 8 bits.
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    pub(super) is_coarse: bool,
    pub(super) scheme: QuantScheme,
    pub(super) arrangement: Columns,
    pub(super) rows: usize,
    pub(super) columns: usize,
    /// The number of groups in a row.
    pub(super) groups: usize,
    row_words: usize,
    /// `[panels, groups, words of a group]`. A word's first four codes are the low bits of its
    /// bytes.
    lines: Huge<Line>,
    /// `[panels, groups]`: the negated zeros, and the scales.
    levels: Huge<[[f16; LANES]; 2]>,
}

/// Where in a word the code at this place is.
pub(super) const fn shift(place: usize) -> usize {
    8 * (place % 4) + 4 * (place / 4)
}

/// Regroups rows of `width` values into panels. Each item is one column of a panel, with defaults
/// in the lanes past the last row.
fn panels<T: Copy, U: Copy + Default>(
    values: &[T],
    width: usize,
    convert: impl Fn(T) -> U + Copy,
) -> impl Iterator<Item = [U; LANES]> {
    let lanes = move |panel: &[T], at| {
        array::from_fn(|lane| match panel.get(lane * width + at) {
            Some(&value) => convert(value),
            None => U::default(),
        })
    };
    values
        .chunks(LANES * width)
        .flat_map(move |panel| (0..width).map(move |at| lanes(panel, at)))
}

impl QuantizedMatrix {
    pub fn pack(isa: Isa, weight: Quantized, is_coarse: bool) -> Result<Self> {
        let Quantized {
            scheme,
            rows,
            columns,
            ..
        } = weight;
        let count = rows.div_ceil(LANES);
        let groups = weight.groups();
        let row_words = weight.row_bytes() / 4;
        // SAFETY: a line holds only numbers.
        let mut lines = unsafe { Huge::zeroed(count * row_words)? };
        // SAFETY: a level holds only numbers.
        let mut levels = unsafe { Huge::zeroed(count * groups)? };
        let word = |bytes: [u8; 4]| match scheme.bits {
            Bits::Eight => u32::from_le_bytes(bytes),
            Bits::Four => (0..8)
                .map(|place| (u32::from_be_bytes(bytes) >> (28 - 4 * place) & 15) << shift(place))
                .sum(),
        };
        let words = panels(weight.codes.as_chunks().0, row_words, word);
        for (line, words) in lines.iter_mut().zip(words) {
            *line = Line(words);
        }
        let negated_zeros = panels(&weight.zeros, groups, |zero| -zero);
        let scales = panels(&weight.scales, groups, |scale| scale);
        for (level, (negated_zeros, scales)) in levels.iter_mut().zip(negated_zeros.zip(scales)) {
            *level = [negated_zeros, scales];
        }
        Ok(Self {
            isa,
            is_coarse,
            scheme,
            arrangement: weight.arrangement,
            rows,
            columns,
            groups,
            row_words,
            lines,
            levels,
        })
    }

    /// The columns of an input that share a scale, if it is rounded.
    fn span(&self) -> usize {
        match self.arrangement {
            Columns::Mixed { .. } => ROTATED_COLUMNS,
            Columns::Plain | Columns::Reordered(_) => CHUNK_COLUMNS,
        }
    }

    /// The first of a panel's lines, and of its levels.
    #[inline(always)]
    pub(super) fn panel(&self, index: usize) -> (*const Line, *const [[f16; LANES]; 2]) {
        (
            self.lines.as_ptr().wrapping_add(index * self.row_words),
            self.levels.as_ptr().wrapping_add(index * self.groups),
        )
    }

    /// A row's weights, in the order and scale of the packed columns.
    pub(super) fn row(&self, row: usize) -> impl Iterator<Item = f32> {
        let QuantScheme { bits, group } = self.scheme;
        let padded_group = self.scheme.padded_group();
        let panel = row / LANES;
        let lane = row % LANES;
        (0..self.columns).map(move |column| {
            let group_index = panel * self.groups + column / group;
            let [negated_zeros, scales] = &self.levels[group_index];
            let at = group_index * padded_group + column % group;
            let word = self.lines[at / bits.per_word()].0[lane];
            let code = (word >> shift(at % bits.per_word())) & u32::from(bits.largest_code());
            (code as f32 + negated_zeros[lane].to_f32()) * scales[lane].to_f32()
        })
    }
}

impl Streamable for QuantizedMatrix {
    fn rows(&self) -> usize {
        self.rows
    }

    fn columns(&self) -> usize {
        self.columns
    }

    fn unpack(&self, rows: Range<usize>, take: &dyn Fn(HostMatrix) -> Result<()>) -> Result<()> {
        let mut weight = Quantized::new(self.scheme, self.columns, self.arrangement.clone());
        weight.rows = rows.len();
        weight.codes = vec![0; rows.len() * self.row_words * 4];
        let bits = self.scheme.bits;
        let lines = &self.lines[rows.start / LANES * self.row_words..];
        let panels = lines.chunks(self.row_words);
        let codes = weight.codes.chunks_mut(LANES * self.row_words * 4);
        threads::for_each(panels.zip(codes), |(lines, codes)| {
            for (lane, row) in codes.chunks_mut(lines.len() * 4).enumerate() {
                for (bytes, line) in row.as_chunks_mut().0.iter_mut().zip(lines) {
                    *bytes = codes_in_order(bits, line.0[lane]);
                }
            }
        });
        for row in rows {
            for [negated_zeros, scales] in &self.levels[row / LANES * self.groups..][..self.groups]
            {
                weight.zeros.push(-negated_zeros[row % LANES]);
                weight.scales.push(scales[row % LANES]);
            }
        }
        take(HostMatrix::Quantized(weight))
    }
}

/// A line's word, as [`Quantized`] has its codes.
fn codes_in_order(bits: Bits, word: u32) -> [u8; 4] {
    let in_place = |place| (word >> shift(place) & 15) << (28 - 4 * place);
    match bits {
        Bits::Eight => word.to_le_bytes(),
        Bits::Four => (0..8).map(in_place).sum::<u32>().to_be_bytes(),
    }
}

impl CodedPanels for QuantizedMatrix {
    /// Groups that fill whole chunks have their codes where a matrix of blocks would.
    fn coding(&self) -> Option<Coding<'_>> {
        if let Columns::Mixed { rotated: false, .. } = self.arrangement {
            return None;
        }
        let span = self.span();
        let coding = Coding {
            isa: self.isa,
            rows: self.rows,
            columns: self.columns,
            arrangement: &self.arrangement,
            lines: &self.lines,
            panel_lines: self.row_words,
            code_bits: self.scheme.bits as usize,
            values: Values::Integers,
            zero: 0,
            has_min: true,
            span,
        };
        let has_whole_spans = |columns: usize| columns.is_multiple_of(span);
        (has_whole_spans(self.scheme.group) && has_whole_spans(self.columns)).then_some(coding)
    }

    fn write_levels(&self, panels: Range<usize>, columns: Range<usize>, out: &mut StretchLevels) {
        let kernel = WriteLevels {
            matrix: self,
            panels,
            columns,
            out,
        };
        // SAFETY: the kernel has no conditions.
        unsafe { self.isa.run(kernel) }
    }
}

struct WriteLevels<'a> {
    matrix: &'a QuantizedMatrix,
    panels: Range<usize>,
    columns: Range<usize>,
    out: &'a mut StretchLevels,
}

impl Kernel for WriteLevels<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let matrix = self.matrix;
        let span = matrix.span();
        let group_columns = matrix.scheme.group;
        let mut group = self.columns.start / group_columns;
        for (index, column) in self.columns.step_by(span).enumerate() {
            if column == (group + 1) * group_columns {
                group += 1;
            }
            for (panel, out) in self.panels.clone().zip(&mut *self.out) {
                let at = panel * matrix.groups + group;
                let in_next_run = at + MOST_PANELS * matrix.groups;
                prefetch(matrix.levels.as_ptr().wrapping_add(in_next_run).cast());
                let [negated_zeros, scales] = &matrix.levels[at];
                // SAFETY: each array has a vector's lanes.
                unsafe {
                    let scales = V::load_f16(scales.as_ptr());
                    let negated_zeros = V::load_f16(negated_zeros.as_ptr());
                    out[index] = Levels {
                        scales: scales.to_array(),
                        offsets: scales.mul_add(negated_zeros, V::splat(-0.0)).to_array(),
                    };
                }
            }
        }
    }
}
