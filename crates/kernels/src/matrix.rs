//! Weight matrices as the kernels read them. `cuda/decoders.cuh` is the other half of each layout.

use half::f16;
use plimsoll_model::config::{
    self, Bits, BlockType, CHUNK_COLUMNS, QuantScheme, Values, WHOLE_ROW,
};
use serde::{Deserialize, Serialize};

use crate::{
    NumberType, Program, Ptr,
    blocks::BlockLayout,
    sizes::{KERNEL_TILE_COLUMNS, KERNEL_TILE_ROWS},
};

/// FP8 has no number in GGML that Plimsoll reads, so it gets this one.
const FP8: u32 = u32::MAX;
/// The bytes that a lane loads at once.
const VECTOR_BYTES: usize = 16;
const LANES: usize = 32;

/// How a matrix's weights are stored. A block decoder is compiled for each encoding.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Encoding {
    Numbers,
    /// The group is a multiple of 32, or at least a whole row.
    Affine(QuantScheme),
    Blocks(BlockType),
}

impl Encoding {
    pub fn of(encoding: config::Encoding, columns: usize) -> Self {
        match encoding {
            config::Encoding::Floats => Self::Numbers,
            config::Encoding::Blocks(block_type) => Self::Blocks(block_type),
            config::Encoding::Affine(scheme) if scheme.group >= columns => {
                Self::Affine(QuantScheme {
                    group: WHOLE_ROW,
                    ..scheme
                })
            }
            config::Encoding::Affine(scheme) => Self::Affine(scheme),
        }
    }

    /// The columns of a matrix in this encoding are a multiple of this.
    pub fn column_multiple(self) -> usize {
        match self {
            Self::Numbers | Self::Affine(_) => 1,
            Self::Blocks(BlockType::Fp8 { .. }) => CHUNK_COLUMNS,
            Self::Blocks(block_type) => block_type.scheme().block,
        }
    }
}

#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct Matrix {
    data: Ptr<u8>,
    levels: Ptr<u8>,
    pub rows: u32,
    pub columns: u32,
    bits: u32,
    group_columns: u32,
    /// GGML's number for a type of blocks, or [`FP8`]. It is 0 for any other encoding.
    block_type: u32,
}

impl Matrix {
    /// Row-major numbers.
    pub fn of_numbers(data: Ptr<u16>, rows: usize, columns: usize) -> Self {
        Self {
            data: data.cast(),
            levels: Ptr::NULL,
            rows: rows as u32,
            columns: columns as u32,
            bits: 16,
            group_columns: 0,
            block_type: 0,
        }
    }

    /// Affine weights, whose codes and levels are laid out as those of [`PackedWeights`].
    pub fn of_tiles(
        codes: Ptr<u8>,
        levels: Ptr<u8>,
        scheme: QuantScheme,
        rows: usize,
        columns: usize,
    ) -> Self {
        Layout::new(scheme, rows, columns).matrix(codes, levels)
    }

    pub fn of_blocks(codes: Ptr<u8>, levels: Ptr<u8>, layout: &BlockLayout) -> Self {
        Self {
            data: codes,
            levels,
            rows: layout.rows as u32,
            columns: layout.columns as u32,
            bits: layout.scheme.code_bits as u32,
            group_columns: layout.scheme.group as u32,
            block_type: layout.block_type.ggml_number().unwrap_or(FP8),
        }
    }

    fn block_layout(&self) -> Option<BlockLayout> {
        let block_type = match self.block_type {
            FP8 => BlockType::Fp8 {
                block: self.group_columns as usize,
            },
            number => BlockType::of_ggml(number)?,
        };
        Some(BlockLayout::new(
            block_type,
            self.rows as usize,
            self.columns as usize,
        ))
    }

    /// The struct's bytes, with its padding as zeros.
    pub(crate) fn to_words(self) -> [u64; 5] {
        let pair = |low: u32, high: u32| u64::from(low) | (u64::from(high) << 32);
        [
            self.data.address(),
            self.levels.address(),
            pair(self.rows, self.columns),
            pair(self.bits, self.group_columns),
            self.block_type.into(),
        ]
    }

    pub fn is_packed(&self) -> bool {
        self.bits < 16
    }

    /// Whether the matrix's rows, and those of its input, can be loaded as vectors.
    pub(crate) fn is_aligned(&self) -> bool {
        self.columns.is_multiple_of(8)
    }

    pub(crate) fn with_decoder(&self, program: Program) -> Program {
        let program = program
            .define("BITS", self.bits)
            .define("GROUP_COLUMNS", self.group_columns)
            .define("IS_ALIGNED", self.is_aligned().into());
        let Some(BlockLayout { scheme, .. }) = self.block_layout() else {
            return program.define("BLOCK_COLUMNS", 0);
        };
        let table = match scheme.values {
            Values::Table(table) => Some(*table),
            Values::Integers | Values::Fp8 => None,
        };
        let table_words: [u32; 4] = bytemuck::cast(table.unwrap_or_default());
        program
            .define("BLOCK_COLUMNS", scheme.block as u32)
            .define("SCALE_BYTES", scheme.scale as u32)
            .define("HAS_MIN", scheme.has_min.into())
            .define("FACTOR_BITS", scheme.factor_bits as u32)
            .define("FACTOR_ZERO", scheme.factor_zero.into())
            .define("ZERO", scheme.zero.into())
            .define("IS_FP8", (scheme.values == Values::Fp8).into())
            .define("HAS_TABLE", table.is_some().into())
            .define("TABLE_0", table_words[0])
            .define("TABLE_1", table_words[1])
            .define("TABLE_2", table_words[2])
            .define("TABLE_3", table_words[3])
    }

    /// The reference implementation of the block decoders.
    ///
    /// # Safety
    /// The matrix must be in host memory, and have that row.
    pub(crate) unsafe fn decode_row(&self, numbers: NumberType, row: usize) -> Vec<u16> {
        let columns = self.columns as usize;
        if !self.is_packed() {
            // SAFETY: as the caller promises.
            return unsafe { self.data.cast::<u16>().at(row * columns).slice(columns) }.to_vec();
        }
        if let Some(layout) = self.block_layout() {
            // SAFETY: a matrix of blocks has whole panels of codes.
            let codes = unsafe { self.data.slice(layout.panels() * layout.panel_code_bytes()) };
            // SAFETY: the same holds for its levels.
            let levels = unsafe {
                self.levels
                    .slice(layout.panels() * layout.panel_level_bytes())
            };
            let mut weights = vec![0.0; columns];
            layout.decode_row(codes, levels, row, &mut weights);
            return numbers.narrow(&weights);
        }
        let layout = self.layout();
        // SAFETY: this is the length that `PackedWeights::new` gave the codes.
        let codes = unsafe { self.data.slice(layout.code_bytes()) };
        // SAFETY: this is the length that `PackedWeights::new` gave the levels.
        let levels = unsafe { self.levels.cast::<[u16; 2]>().slice(layout.levels()) };
        let mut weights = vec![0.0; columns.next_multiple_of(32)];
        for (chunk, weights) in weights.as_chunks_mut::<32>().0.iter_mut().enumerate() {
            let level = levels[layout.level_index(row, 32 * chunk / layout.group)];
            let [scale, zero] = level.map(|bits| f16::from_bits(bits).to_f32());
            for (part, weights) in weights.as_chunks_mut::<8>().0.iter_mut().enumerate() {
                let piece = &codes[layout.piece_start(row, 32 * chunk + 8 * part)..][..layout.bits];
                let codes: [u8; 8] = match layout.bits {
                    4 => std::array::from_fn(|i| {
                        if i % 2 == 0 {
                            piece[i / 2] >> 4
                        } else {
                            piece[i / 2] & 15
                        }
                    }),
                    _ => std::array::from_fn(|i| piece[i]),
                };
                *weights = codes.map(|code| (f32::from(code) - zero) * scale);
            }
        }
        numbers.narrow(&weights[..columns])
    }

    fn layout(&self) -> Layout {
        Layout {
            rows: self.rows as usize,
            columns: self.columns as usize,
            bits: self.bits as usize,
            group: self.group_columns as usize,
        }
    }
}

/// Packed weights in row-major order, whose groups are multiples of 32 columns or whole rows.
pub struct PackedRows<'a> {
    pub scheme: QuantScheme,
    pub rows: usize,
    pub columns: usize,
    /// Of two codes in a byte, the first has the high bits.
    pub codes: &'a [u8],
    /// `[rows, groups]`
    pub scales: &'a [f16],
    /// `[rows, groups]`
    pub zeros: &'a [f16],
}

/// Affine weights on the host, in the order in which a warp reads them.
pub struct PackedWeights {
    pub codes: Vec<u8>,
    /// Each level is a group's scale and zero point.
    pub levels: Vec<u8>,
    layout: Layout,
}

impl PackedWeights {
    pub fn new(weights: &PackedRows) -> Self {
        let PackedRows {
            scheme,
            rows,
            columns,
            ..
        } = *weights;
        let groups = scheme.groups(columns);
        let layout = Layout::new(scheme, rows, columns);
        let mut codes = vec![0; layout.code_bytes()];
        let mut levels = vec![[0; 2]; layout.levels()];
        for (row, row_codes) in weights.codes.chunks(scheme.row_bytes(columns)).enumerate() {
            match scheme.bits {
                Bits::Four => layout.place_row::<4>(row, row_codes, &mut codes),
                Bits::Eight => layout.place_row::<8>(row, row_codes, &mut codes),
            }
            for group in 0..groups {
                let index = row * groups + group;
                levels[layout.level_index(row, group)] = [
                    weights.scales[index].to_bits(),
                    weights.zeros[index].to_bits(),
                ];
            }
        }
        Self {
            codes,
            levels: bytemuck::cast_slice(&levels).to_vec(),
            layout,
        }
    }

    /// The matrix, once the codes and the levels have been copied to these addresses.
    pub fn matrix(&self, codes: Ptr<u8>, levels: Ptr<u8>) -> Matrix {
        self.layout.matrix(codes, levels)
    }
}

/// Codes are `[tiles, blocks, vectors, lanes]`, so that a warp's loads are contiguous. A lane's
/// vectors hold four pieces of eight codes: rows q and q + 8 of the block's first 32 columns, and
/// then the same rows of its other 32. Levels are `[tiles, groups, q, rows q and q + 8]`.
#[derive(Clone, Copy)]
struct Layout {
    rows: usize,
    columns: usize,
    /// The bits in a code, which is also the number of bytes in a piece of eight codes.
    bits: usize,
    group: usize,
}

impl Layout {
    fn new(scheme: QuantScheme, rows: usize, columns: usize) -> Self {
        let group = if scheme.groups(columns) == 1 {
            WHOLE_ROW
        } else {
            scheme.group
        };
        Self {
            rows,
            columns,
            bits: scheme.bits as usize,
            group,
        }
    }

    fn matrix(self, codes: Ptr<u8>, levels: Ptr<u8>) -> Matrix {
        Matrix {
            data: codes,
            levels,
            rows: self.rows as u32,
            columns: self.columns as u32,
            bits: self.bits as u32,
            group_columns: self.group as u32,
            block_type: 0,
        }
    }

    fn padded_columns(self) -> usize {
        self.columns.next_multiple_of(KERNEL_TILE_COLUMNS)
    }

    fn groups(self) -> usize {
        self.padded_columns().div_ceil(self.group)
    }

    fn code_bytes(self) -> usize {
        self.rows.next_multiple_of(KERNEL_TILE_ROWS) * self.padded_columns() * self.bits / 8
    }

    fn levels(self) -> usize {
        self.rows.next_multiple_of(KERNEL_TILE_ROWS) * self.groups()
    }

    fn level_index(self, row: usize, group: usize) -> usize {
        (row / KERNEL_TILE_ROWS * self.groups() + group) * KERNEL_TILE_ROWS
            + row % 8 * 2
            + row / 8 % 2
    }

    /// Where the eight codes from this column on begin.
    #[inline(always)]
    fn piece_start(self, row: usize, column: usize) -> usize {
        let blocks = self.padded_columns() / KERNEL_TILE_COLUMNS;
        let block = row / KERNEL_TILE_ROWS * blocks + column / KERNEL_TILE_COLUMNS;
        let lane = row % 8 * 4 + column / 8 % 4;
        let byte_in_lane = (column / 32 % 2 * 2 + row / 8 % 2) * self.bits;
        let vector = block * (4 * self.bits / VECTOR_BYTES) + byte_in_lane / VECTOR_BYTES;
        (vector * LANES + lane) * VECTOR_BYTES + byte_in_lane % VECTOR_BYTES
    }

    fn place_row<const PIECE_BYTES: usize>(self, row: usize, row_codes: &[u8], codes: &mut [u8]) {
        let (pieces, rest) = row_codes.as_chunks::<PIECE_BYTES>();
        for (column, piece) in (0..self.columns).step_by(8).zip(pieces) {
            codes[self.piece_start(row, column)..][..PIECE_BYTES].copy_from_slice(piece);
        }
        if !rest.is_empty() {
            codes[self.piece_start(row, 8 * pieces.len())..][..rest.len()].copy_from_slice(rest);
        }
    }
}
