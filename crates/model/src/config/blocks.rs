//! Encodings that scale blocks of a row's weights: GGML's types, MXFP4 and FP8. One formula covers
//! them all, so a kernel is written once and reads its constants from a [`BlockScheme`].

use std::fmt;

use serde::{Deserialize, Serialize};

/// A block that is longer than any row, so that all matrices with one scale a row are alike.
pub const WHOLE_ROW: usize = 1 << 30;
/// The columns of a matrix of blocks are a multiple of this.
pub const CHUNK_COLUMNS: usize = 32;

/// The levels of IQ4_NL and IQ4_XS, plus 128.
const IQ4_VALUES: [u8; 16] = [
    1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241,
];
/// Twice the values of a 4-bit float, plus 12.
const FP4_VALUES: [u8; 16] = [12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum BlockType {
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q2K,
    Q3K,
    Q4K,
    Q5K,
    Q6K,
    Iq4Nl,
    Iq4Xs,
    Mxfp4,
    /// E4M3 floats. The columns in a `block` are a multiple of 32, or [`WHOLE_ROW`].
    Fp8 {
        block: usize,
    },
}

/// A weight is `scale × factor × (value − zero) − min × min_factor`.
///
/// Each weight has a code, which gives its value. Each block of a row has a scale, and may have a
/// min. A block is cut into groups, each of which may have small integer factors for the two.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BlockScheme {
    pub code_bits: usize,
    pub values: Values,
    pub zero: u8,
    /// The columns in a block.
    pub block: usize,
    pub scale: ScaleType,
    /// A min is an f16.
    pub has_min: bool,
    /// The columns in a group.
    pub group: usize,
    /// The bits in a factor. With none, a block is one group.
    pub factor_bits: usize,
    /// A scale's factor is its stored bits less this.
    pub factor_zero: u8,
}

/// What a code stands for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Values {
    /// The code itself.
    Integers,
    /// The code's entry in a table.
    Table(&'static [u8; 16]),
    /// An E4M3 float.
    Fp8,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ScaleType {
    /// A byte `e` that stands for `2 ^ (e − 128)`.
    PowerOfTwo = 1,
    F16 = 2,
    F32 = 4,
}

impl BlockType {
    /// The types that a GGUF file may have, with GGML's number and name for each.
    pub const GGML: [(Self, u32, &str); 13] = [
        (Self::Q8_0, 8, "Q8_0"),
        (Self::Q4_0, 2, "Q4_0"),
        (Self::Q4_1, 3, "Q4_1"),
        (Self::Q5_0, 6, "Q5_0"),
        (Self::Q5_1, 7, "Q5_1"),
        (Self::Q2K, 10, "Q2_K"),
        (Self::Q3K, 11, "Q3_K"),
        (Self::Q4K, 12, "Q4_K"),
        (Self::Q5K, 13, "Q5_K"),
        (Self::Q6K, 14, "Q6_K"),
        (Self::Iq4Nl, 20, "IQ4_NL"),
        (Self::Iq4Xs, 23, "IQ4_XS"),
        (Self::Mxfp4, 39, "MXFP4"),
    ];

    pub fn of_ggml(number: u32) -> Option<Self> {
        let entry = Self::GGML.into_iter().find(|entry| entry.1 == number);
        entry.map(|(block_type, ..)| block_type)
    }

    pub fn ggml_number(self) -> Option<u32> {
        let entry = Self::GGML.into_iter().find(|entry| entry.0 == self);
        entry.map(|(_, number, _)| number)
    }

    /// FP8 with a scale for this many of a row's columns, if the kernels can read that.
    pub fn fp8(block: usize, columns: usize) -> Option<Self> {
        let block = if block >= columns { WHOLE_ROW } else { block };
        let has_whole_chunks = |count: usize| count > 0 && count.is_multiple_of(CHUNK_COLUMNS);
        (has_whole_chunks(block) && has_whole_chunks(columns)).then_some(Self::Fp8 { block })
    }

    pub const fn scheme(self) -> BlockScheme {
        match self {
            Self::Q8_0 => BlockScheme::integers(8, 128),
            Self::Q4_0 => BlockScheme::integers(4, 8),
            Self::Q4_1 => BlockScheme::integers(4, 0).with_min(),
            Self::Q5_0 => BlockScheme::integers(5, 16),
            Self::Q5_1 => BlockScheme::integers(5, 0).with_min(),
            Self::Q2K => BlockScheme::integers(2, 0).with_min().grouped(16, 4, 0),
            Self::Q3K => BlockScheme::integers(3, 4).grouped(16, 6, 32),
            Self::Q4K => BlockScheme::integers(4, 0).with_min().grouped(32, 6, 0),
            Self::Q5K => BlockScheme::integers(5, 0).with_min().grouped(32, 6, 0),
            Self::Q6K => BlockScheme::integers(6, 32).grouped(16, 8, 128),
            Self::Iq4Nl => BlockScheme::table(&IQ4_VALUES, 128),
            Self::Iq4Xs => BlockScheme::table(&IQ4_VALUES, 128).grouped(32, 6, 32),
            Self::Mxfp4 => BlockScheme {
                scale: ScaleType::PowerOfTwo,
                ..BlockScheme::table(&FP4_VALUES, 12)
            },
            Self::Fp8 { block } => BlockScheme {
                values: Values::Fp8,
                block,
                scale: ScaleType::F32,
                group: block,
                ..BlockScheme::integers(8, 0)
            },
        }
    }
}

impl fmt::Display for BlockType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entry = Self::GGML.into_iter().find(|entry| entry.0 == *self);
        f.pad(entry.map_or("FP8", |(.., name)| name))
    }
}

impl BlockScheme {
    const fn integers(code_bits: usize, zero: u8) -> Self {
        Self {
            code_bits,
            values: Values::Integers,
            zero,
            block: 32,
            scale: ScaleType::F16,
            has_min: false,
            group: 32,
            factor_bits: 0,
            factor_zero: 0,
        }
    }

    const fn table(values: &'static [u8; 16], zero: u8) -> Self {
        Self {
            values: Values::Table(values),
            ..Self::integers(4, zero)
        }
    }

    const fn with_min(self) -> Self {
        Self {
            has_min: true,
            ..self
        }
    }

    /// GGML's super-block of 256 columns.
    const fn grouped(self, group: usize, factor_bits: usize, factor_zero: u8) -> Self {
        Self {
            block: 256,
            group,
            factor_bits,
            factor_zero,
            ..self
        }
    }

    /// The factors of one group: that of the scale, and then any of the min.
    pub const fn factors_per_group(self) -> usize {
        match (self.factor_bits, self.has_min) {
            (0, _) => 0,
            (_, false) => 1,
            (_, true) => 2,
        }
    }

    pub const fn factors_per_block(self) -> usize {
        self.block / self.group * self.factors_per_group()
    }

    /// The bytes of a block's scale and min.
    pub const fn float_bytes(self) -> usize {
        self.scale as usize + if self.has_min { 2 } else { 0 }
    }

    /// The bytes of a block's levels, which are its scale, its min and its factors.
    pub const fn level_bytes(self) -> usize {
        self.float_bytes() + self.factors_per_block() * self.factor_bits / 8
    }

    /// The bytes of one row, which are the same in memory as in a GGUF file.
    pub const fn row_bytes(self, columns: usize) -> usize {
        columns / 8 * self.code_bits + columns.div_ceil(self.block) * self.level_bytes()
    }
}
