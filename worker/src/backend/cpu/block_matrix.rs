//! A matrix of [blocks](plimsoll_kernels::blocks), and the decoding of its levels.

use std::{ops::Range, slice};

use plimsoll_kernels::{
    blocks::{BlockLayout, LINE_BYTES, PanelWriter, Planes, power_of_two},
    sizes::CPU_STRETCH_COLUMNS as STRETCH,
};
use plimsoll_model::config::{BlockScheme, BlockType, CHUNK_COLUMNS, ScaleType};

use super::{
    blocking::MOST_PANELS,
    decoded,
    huge::Huge,
    levels::{CodedPanels, Coding, Levels, MOST_SPANS, StretchLevels},
    panels::{Operands, PanelMatrix, PanelTask},
    simd::{Isa, Kernel, LANES, Vector, prefetch},
};
use crate::{
    Result,
    backend::Streamable,
    weights::{Blocks, Columns, HostMatrix},
};

pub struct BlockMatrix {
    isa: Isa,
    /// Whether an input may be rounded to 8 bits.
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    is_coarse: bool,
    layout: BlockLayout,
    panel_level_bytes: usize,
    codes: Huge<u8>,
    levels: Huge<u8>,
}

impl BlockMatrix {
    pub fn read(isa: Isa, weight: Blocks, is_coarse: bool) -> Result<Self> {
        let layout = weight.layout;
        // SAFETY: any bytes are valid.
        let bytes = |panel_bytes| unsafe { Huge::zeroed(layout.panels() * panel_bytes) };
        let mut codes = bytes(layout.panel_code_bytes())?;
        let mut levels = bytes(layout.panel_level_bytes())?;
        weight.read_into(0, &mut codes, &mut levels)?;
        Ok(Self {
            isa,
            is_coarse,
            layout,
            panel_level_bytes: layout.panel_level_bytes(),
            codes,
            levels,
        })
    }

    fn own_coding(&self) -> Coding<'_> {
        let BlockLayout { scheme, .. } = self.layout;
        let num_lines = self.codes.len() / LINE_BYTES;
        Coding {
            isa: self.isa,
            rows: self.layout.rows,
            columns: self.layout.columns,
            arrangement: &Columns::Plain,
            // SAFETY: the codes are whole lines, and begin on a page boundary.
            lines: unsafe { slice::from_raw_parts(self.codes.as_ptr().cast(), num_lines) },
            panel_lines: self.layout.panel_code_bytes() / LINE_BYTES,
            code_bits: scheme.code_bits,
            values: scheme.values,
            zero: scheme.zero,
            has_min: scheme.has_min,
            span: scheme.group.min(CHUNK_COLUMNS),
        }
    }
}

impl Streamable for BlockMatrix {
    fn rows(&self) -> usize {
        self.layout.rows
    }

    fn columns(&self) -> usize {
        self.layout.columns
    }

    fn unpack(&self, rows: Range<usize>, take: &dyn Fn(HostMatrix) -> Result<()>) -> Result<()> {
        let first_panel = rows.start / LANES;
        let codes = &self.codes[first_panel * self.layout.panel_code_bytes()..];
        let levels = &self.levels[first_panel * self.panel_level_bytes..];
        let read = |index: usize, panel: PanelWriter| {
            for (own, whole) in [(panel.codes, codes), (panel.levels, levels)] {
                own.copy_from_slice(&whole[index * own.len()..][..own.len()]);
            }
            Ok(())
        };
        let layout = BlockLayout {
            rows: rows.len(),
            ..self.layout
        };
        take(HostMatrix::Blocks(Blocks {
            layout,
            read: &read,
        }))
    }
}

impl PanelMatrix for BlockMatrix {
    unsafe fn prepare(&self, operands: Operands) -> PanelTask<'_> {
        #[cfg(target_arch = "x86_64")]
        if self.is_coarse && super::bytes::takes(self) {
            // SAFETY: the kernel takes the matrix, and the caller vouches for the operands.
            return unsafe { super::bytes::prepare(self, operands) };
        }
        // SAFETY: the caller vouches for the operands.
        unsafe { decoded::prepare(self, self.own_coding(), operands) }
    }

    fn read_row(&self, row: usize, out: &mut [f32]) {
        self.layout.decode_row(&self.codes, &self.levels, row, out);
    }
}

impl CodedPanels for BlockMatrix {
    fn coding(&self) -> Option<Coding<'_>> {
        Some(self.own_coding())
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
    matrix: &'a BlockMatrix,
    panels: Range<usize>,
    columns: Range<usize>,
    out: &'a mut StretchLevels,
}

impl Kernel for WriteLevels<'_> {
    /// Each type is compiled with its scheme as a constant.
    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        macro_rules! for_each_type {
            ($($name:ident),*) => {
                match self.matrix.layout.block_type {
                    $(BlockType::$name => self.write::<V>(const { BlockType::$name.scheme() }),)*
                    BlockType::Fp8 { block } => self.write::<V>(BlockType::Fp8 { block }.scheme()),
                }
            };
        }
        // SAFETY: the caller has the vector's instructions.
        unsafe {
            for_each_type!(
                Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2K, Q3K, Q4K, Q5K, Q6K, Iq4Nl, Iq4Xs, Mxfp4
            )
        }
    }
}

impl WriteLevels<'_> {
    #[inline(always)]
    unsafe fn write<V: Vector>(self, scheme: BlockScheme) {
        let panel_bytes = self.matrix.panel_level_bytes;
        let block_bytes = scheme.level_bytes() * LANES;
        let first_block = self.columns.start / scheme.block;
        let stretch_bytes = STRETCH.div_ceil(scheme.block) * block_bytes;
        for (panel, out) in self.panels.zip(self.out) {
            let blocks = &self.matrix.levels[panel * panel_bytes + first_block * block_bytes..];
            let in_next_run = blocks.as_ptr().wrapping_add(MOST_PANELS * panel_bytes);
            for offset in (0..stretch_bytes).step_by(64) {
                prefetch(in_next_run.wrapping_add(offset));
            }

            if scheme.factor_bits > 0 {
                // SAFETY: the caller has the vector's instructions.
                unsafe { apply_factors::<V>(scheme, &blocks[..block_bytes], out) };
                continue;
            }
            for (column, out) in self.columns.clone().step_by(CHUNK_COLUMNS).zip(out) {
                let block = &blocks[(column / scheme.block - first_block) * block_bytes..];
                // SAFETY: as above.
                let levels = unsafe { block_levels::<V>(scheme, &block[..block_bytes]) };
                out.scales = levels.scales;
                if scheme.has_min {
                    out.offsets = levels.offsets;
                }
            }
        }
    }
}

/// A block's own scales, and its negated mins.
#[inline(always)]
unsafe fn block_levels<V: Vector>(scheme: BlockScheme, block: &[u8]) -> Levels {
    let mut levels = Levels::ZERO;
    let (scales, rest) = block.split_at(scheme.scale as usize * LANES);
    // SAFETY: each slice has a number for every lane.
    unsafe {
        match scheme.scale {
            ScaleType::F16 => levels.scales = V::load_f16(scales.as_ptr().cast()).to_array(),
            ScaleType::F32 => levels.scales = V::load_f32(scales.as_ptr().cast()).to_array(),
            ScaleType::PowerOfTwo => {
                for (scale, &exponent) in levels.scales.iter_mut().zip(&scales[..LANES]) {
                    *scale = power_of_two(exponent);
                }
            }
        }
        if scheme.has_min {
            let mins = V::load_f16(rest[..2 * LANES].as_ptr().cast());
            levels.offsets = mins.mul_add(V::splat(-1.0), V::splat(-0.0)).to_array();
        }
    }
    levels
}

/// Writes the levels of the groups of a block, which is a whole stretch.
#[inline(always)]
unsafe fn apply_factors<V: Vector>(
    scheme: BlockScheme,
    block: &[u8],
    out: &mut [Levels; MOST_SPANS],
) {
    let planes = Planes::of_factors(scheme);
    let (lines, _) = block[scheme.float_bytes() * LANES..].as_chunks::<LANES>();
    // SAFETY: the caller has the vector's instructions.
    unsafe {
        let of_block = block_levels::<V>(scheme, block);
        let scales = V::load_f32(of_block.scales.as_ptr());
        let offsets = V::load_f32(of_block.offsets.as_ptr());
        let nothing = V::splat(-0.0);
        let at_zero = scales.mul_add(V::splat(-f32::from(scheme.factor_zero)), nothing);
        for (group, out) in out[..STRETCH / scheme.group].iter_mut().enumerate() {
            let number = group * scheme.factors_per_group();
            out.scales = factors::<V>(lines, planes, number)
                .mul_add(scales, at_zero)
                .to_array();
            if scheme.has_min {
                let min_factors = factors::<V>(lines, planes, number + 1);
                out.offsets = min_factors.mul_add(offsets, nothing).to_array();
            }
        }
    }
}

/// One factor of each row, before its zero is subtracted.
#[inline(always)]
unsafe fn factors<V: Vector>(lines: &[[u8; LANES]], planes: Planes, number: usize) -> V {
    let low = planes.low(number);
    let high = planes.high(number);
    // SAFETY: the caller has the vector's instructions.
    unsafe {
        let low_bits = V::load_bits(&lines[low.line], low.shift, low.mask.into());
        if planes.high_bits == 0 {
            return low_bits;
        }
        let high_bits = V::load_bits(&lines[high.line], high.shift, high.mask.into());
        high_bits.mul_add(V::splat((1 << planes.low_bits) as f32), low_bits)
    }
}
