//! Matrices of [blocks](BlockType), in the one layout that the CPU and the GPU both read. It takes
//! the same room as a GGUF file does. `cuda/blocks.cuh` is the GPU's half.
//!
//! A panel is 16 rows, which lie side by side in everything that follows.
//!
//! - Codes are `[panels, chunks, lines, rows, 4 bytes]`. A chunk is 32 columns, and has one line for
//!   each bit of a code. It holds eight quads, where a quad is four neighbouring columns with one
//!   byte each. [`Planes`] says where in the lines each quad is.
//! - Levels are `[panels, blocks]`. A block has its rows' scales, then any mins, and then lines of
//!   one byte a row, in which [`Planes`] places its factors.

mod ggml;
mod random;

use half::f16;
use plimsoll_model::config::{BlockScheme, BlockType, CHUNK_COLUMNS, ScaleType, Values};

pub use self::ggml::put_ggml_row;
use crate::sizes::KERNEL_TILE_ROWS as PANEL_ROWS;

pub const CHUNK_QUADS: usize = CHUNK_COLUMNS / 4;
/// The bytes in a line of codes.
pub const LINE_BYTES: usize = 4 * PANEL_ROWS;

/// How numbers of a few bits are packed into bytes. The low bits of all the numbers come first, in
/// a plane that has a whole number of them to a byte. Any high bits follow in another.
#[derive(Debug, Clone, Copy)]
pub struct Planes {
    pub low_bits: usize,
    pub high_bits: usize,
    count: usize,
}

/// Some bits of a number are `bytes[line] >> shift & mask`.
#[derive(Debug, Clone, Copy)]
pub struct Field {
    pub line: usize,
    pub shift: usize,
    pub mask: u8,
}

impl Planes {
    #[inline(always)]
    pub const fn of_codes(code_bits: usize) -> Self {
        Self::new(code_bits, CHUNK_QUADS)
    }

    /// The scheme must have factors.
    #[inline(always)]
    pub const fn of_factors(scheme: BlockScheme) -> Self {
        Self::new(scheme.factor_bits, scheme.factors_per_block())
    }

    #[inline(always)]
    const fn new(bits: usize, count: usize) -> Self {
        let low_bits = 1 << bits.ilog2();
        Self {
            low_bits,
            high_bits: bits - low_bits,
            count,
        }
    }

    /// The lines of the low plane.
    #[inline(always)]
    pub const fn low_lines(self) -> usize {
        self.count * self.low_bits / 8
    }

    #[inline(always)]
    pub const fn low(self, number: usize) -> Field {
        Field::new(0, number, self.low_bits)
    }

    /// If there are no high bits, the mask is 0 and the line is the first.
    #[inline(always)]
    pub const fn high(self, number: usize) -> Field {
        let first_line = if self.high_bits > 0 {
            self.low_lines()
        } else {
            0
        };
        Field::new(first_line, number, self.high_bits)
    }

    /// `byte` gives the byte of a line.
    #[inline(always)]
    pub fn read(self, number: usize, byte: impl Fn(usize) -> u8) -> u8 {
        let bits =
            |field: Field| (u32::from(byte(field.line)) >> field.shift) & u32::from(field.mask);
        (bits(self.low(number)) | (bits(self.high(number)) << self.low_bits)) as u8
    }

    /// Adds a number to lines of zeros. Each byte of `word` is a number of its own.
    #[inline(always)]
    fn write(self, number: usize, word: u32, lines: &mut [u32]) {
        let parts = [
            (self.low(number), word),
            (self.high(number), word >> self.low_bits),
        ];
        for (field, bits) in parts {
            lines[field.line] |= (bits & u32::from_ne_bytes([field.mask; 4])) << field.shift;
        }
    }
}

impl Field {
    #[inline(always)]
    const fn new(first_line: usize, number: usize, bits: usize) -> Self {
        Self {
            line: first_line + number * bits / 8,
            shift: number * bits % 8,
            mask: ((1_u32 << bits) - 1) as u8,
        }
    }
}

/// The columns are a multiple of 32, and of the block of any type but FP8.
#[derive(Debug, Clone, Copy)]
pub struct BlockLayout {
    pub block_type: BlockType,
    pub scheme: BlockScheme,
    pub rows: usize,
    pub columns: usize,
}

impl BlockLayout {
    pub fn new(block_type: BlockType, rows: usize, columns: usize) -> Self {
        Self {
            block_type,
            scheme: block_type.scheme(),
            rows,
            columns,
        }
    }

    pub fn panels(&self) -> usize {
        self.rows.div_ceil(PANEL_ROWS)
    }

    /// The blocks in a row.
    pub fn blocks(&self) -> usize {
        self.columns.div_ceil(self.scheme.block)
    }

    #[inline(always)]
    pub fn panel_code_bytes(&self) -> usize {
        self.columns / CHUNK_COLUMNS * self.scheme.code_bits * LINE_BYTES
    }

    pub fn panel_level_bytes(&self) -> usize {
        self.blocks() * self.scheme.level_bytes() * PANEL_ROWS
    }

    /// The reference implementation of every decoder. The slices are those of the whole matrix.
    pub fn decode_row(&self, codes: &[u8], levels: &[u8], row: usize, out: &mut [f32]) {
        let scheme = self.scheme;
        let lane = row % PANEL_ROWS;
        let codes = &codes[row / PANEL_ROWS * self.panel_code_bytes()..];
        let levels = &levels[row / PANEL_ROWS * self.panel_level_bytes()..];
        let planes = Planes::of_codes(scheme.code_bits);
        for (group, weights) in out[..self.columns].chunks_mut(scheme.group).enumerate() {
            let (scale, min) = self.group_levels(levels, lane, group);
            for (column, weight) in (group * scheme.group..).zip(weights) {
                let first_line = column / CHUNK_COLUMNS * scheme.code_bits;
                let byte = |line| codes[(first_line + line) * LINE_BYTES + 4 * lane + column % 4];
                let code = planes.read(column / 4 % CHUNK_QUADS, byte);
                *weight = scale * value_of(scheme, code) - min;
            }
        }
    }

    /// The scale and the min of one of a row's groups, with their factors applied.
    fn group_levels(&self, panel_levels: &[u8], lane: usize, group: usize) -> (f32, f32) {
        let scheme = self.scheme;
        let groups_per_block = scheme.block / scheme.group;
        let block = &panel_levels[group / groups_per_block * scheme.level_bytes() * PANEL_ROWS..];
        let half = |bytes: &[u8]| f16::from_le_bytes(bytes.as_chunks().0[lane]).to_f32();
        let mut scale = match scheme.scale {
            ScaleType::PowerOfTwo => power_of_two(block[lane]),
            ScaleType::F16 => half(block),
            ScaleType::F32 => f32::from_le_bytes(block.as_chunks().0[lane]),
        };
        let mut min = 0.0;
        if scheme.has_min {
            min = half(&block[scheme.scale as usize * PANEL_ROWS..]);
        }
        if scheme.factor_bits > 0 {
            let byte = |line| block[(scheme.float_bytes() + line) * PANEL_ROWS + lane];
            let factor = |number| f32::from(Planes::of_factors(scheme).read(number, byte));
            let first = group % groups_per_block * scheme.factors_per_group();
            scale *= factor(first) - f32::from(scheme.factor_zero);
            if scheme.has_min {
                min *= factor(first + 1);
            }
        }
        (scale, min)
    }
}

/// What a code stands for, less the scheme's zero.
pub fn value_of(scheme: BlockScheme, code: u8) -> f32 {
    let value = match scheme.values {
        Values::Integers => code.into(),
        Values::Table(table) => table[usize::from(code % 16)].into(),
        Values::Fp8 => fp8_value(code.into()),
    };
    value - f32::from(scheme.zero)
}

/// The E4M3 float in the low byte of `bits`. The code for NaN, which no weight has, gives 480.
#[inline(always)]
pub fn fp8_value(bits: u32) -> f32 {
    let as_if_normal = f32::from_bits(((bits & 0x7F) << 20) + (120 << 23));
    // Only for a subnormal code is this the smaller of the two.
    let as_if_subnormal = 2.0 * as_if_normal - 1.0 / 64.0;
    let magnitude = if as_if_subnormal < as_if_normal {
        as_if_subnormal
    } else {
        as_if_normal
    };
    f32::from_bits(magnitude.to_bits() | ((bits & 0x80) << 24))
}

/// `2 ^ (exponent − 128)`, of which the two smallest are subnormal.
#[inline(always)]
pub fn power_of_two(exponent: u8) -> f32 {
    f32::from_bits(match u32::from(exponent) {
        0 => 1 << 21,
        1 => 1 << 22,
        exponent => (exponent - 1) << 23,
    })
}

/// Some panels in host memory.
pub struct BlockPanels {
    pub codes: Vec<u8>,
    pub levels: Vec<u8>,
}

impl BlockPanels {
    pub fn zeroed(layout: &BlockLayout, panels: usize) -> Self {
        Self {
            codes: vec![0; panels * layout.panel_code_bytes()],
            levels: vec![0; panels * layout.panel_level_bytes()],
        }
    }
}

/// Fills one panel. A `lane` is a row's index in it.
pub struct PanelWriter<'a> {
    pub layout: &'a BlockLayout,
    pub codes: &'a mut [u8],
    pub levels: &'a mut [u8],
}

impl PanelWriter<'_> {
    /// Writes whole chunks of a row's codes, which come one to a byte.
    #[inline]
    pub fn put_codes(&mut self, lane: usize, first_column: usize, codes: &[u8]) {
        match self.layout.scheme.code_bits {
            2 => self.put_chunks::<2>(lane, first_column, codes),
            3 => self.put_chunks::<3>(lane, first_column, codes),
            4 => self.put_chunks::<4>(lane, first_column, codes),
            5 => self.put_chunks::<5>(lane, first_column, codes),
            6 => self.put_chunks::<6>(lane, first_column, codes),
            _ => self.put_chunks::<8>(lane, first_column, codes),
        }
    }

    #[inline]
    fn put_chunks<const BITS: usize>(&mut self, lane: usize, first_column: usize, codes: &[u8]) {
        let (lines, _) = self.codes.as_chunks_mut::<LINE_BYTES>();
        let (chunks, _) = lines[first_column / CHUNK_COLUMNS * BITS..].as_chunks_mut::<BITS>();
        for (lines, codes) in chunks.iter_mut().zip(codes.as_chunks::<CHUNK_COLUMNS>().0) {
            let mut words = [0; BITS];
            for (quad, bytes) in codes.as_chunks().0.iter().enumerate() {
                Planes::of_codes(BITS).write(quad, u32::from_le_bytes(*bytes), &mut words);
            }
            for (line, word) in lines.iter_mut().zip(words) {
                line.as_chunks_mut().0[lane % PANEL_ROWS] = word.to_le_bytes();
            }
        }
    }

    /// Writes the bytes of a block's scale.
    #[inline]
    pub fn put_scale<const BYTES: usize>(&mut self, lane: usize, block: usize, scale: [u8; BYTES]) {
        self.block_levels(block).as_chunks_mut().0[lane] = scale;
    }

    #[inline]
    pub fn put_min(&mut self, lane: usize, block: usize, min: f16) {
        let first = self.layout.scheme.scale as usize * PANEL_ROWS;
        self.block_levels(block)[first..].as_chunks_mut().0[lane] = min.to_le_bytes();
    }

    /// Writes a block's factors, group by group, with that of the scale before that of the min.
    #[inline]
    pub fn put_factors(&mut self, lane: usize, block: usize, factors: &[u8]) {
        let scheme = self.layout.scheme;
        let planes = Planes::new(scheme.factor_bits, factors.len());
        let mut bytes = [0; 16];
        for (number, &factor) in factors.iter().enumerate() {
            planes.write(number, factor.into(), &mut bytes);
        }
        let (lines, _) = self.block_levels(block).as_chunks_mut::<PANEL_ROWS>();
        for (line, byte) in lines[scheme.float_bytes()..].iter_mut().zip(bytes) {
            line[lane] = byte as u8;
        }
    }

    #[inline]
    fn block_levels(&mut self, block: usize) -> &mut [u8] {
        let length = self.layout.scheme.level_bytes() * PANEL_ROWS;
        &mut self.levels[block * length..][..length]
    }
}
