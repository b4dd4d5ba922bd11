//! Cases for the kernels that read weights.

use bytemuck::Zeroable;
use half::f16;
use plimsoll_model::config::QuantScheme;
use rand::{Rng, RngCore};

use super::{Bench, Case, Columns};
use crate::{
    Encoding, Kernel, Matrix, PackedRows, PackedWeights, Result,
    blocks::{BlockLayout, BlockPanels},
    ops::{Activate, Dequantize, Embed, Formula, Matmul, TableIndex},
    sizes::KERNEL_TILE_ROWS,
    step::{FROM_LAST_STEP, Row, SampleResult},
};

#[derive(Debug, Clone, Copy)]
pub struct MatrixShape {
    pub encoding: Encoding,
    pub rows: usize,
    pub columns: usize,
}

impl MatrixShape {
    /// No weight is much above `bound`.
    pub(super) fn upload(&self, bench: &mut Bench, bound: f32) -> Result<Matrix> {
        let Self { rows, columns, .. } = *self;
        let packed = match self.encoding {
            Encoding::Numbers => {
                let numbers = bench.numbers(rows * columns, bound)?;
                return Ok(Matrix::of_numbers(numbers, rows, columns));
            }
            Encoding::Affine(scheme) => self.random_affine(bench, scheme, bound),
            Encoding::Blocks(block_type) => {
                let layout = BlockLayout::new(block_type, rows, columns);
                let panels = BlockPanels::random(&layout, bound, &mut bench.rng);
                let codes = bench.upload(&panels.codes)?;
                return Ok(Matrix::of_blocks(
                    codes,
                    bench.upload(&panels.levels)?,
                    &layout,
                ));
            }
        };
        Ok(packed.matrix(bench.upload(&packed.codes)?, bench.upload(&packed.levels)?))
    }

    fn random_affine(&self, bench: &mut Bench, scheme: QuantScheme, bound: f32) -> PackedWeights {
        let Self { rows, columns, .. } = *self;
        let QuantScheme { bits, group } = scheme;
        let scheme = QuantScheme {
            bits,
            group: group.min(columns),
        };
        let mut codes = vec![0; rows * scheme.row_bytes(columns)];
        bench.rng.fill_bytes(&mut codes);
        let largest = f32::from(bits.largest_code());
        let mut levels = |usual: f32| -> Vec<f16> {
            let level = |_| f16::from_f32(usual * bench.rng.random_range(0.5..1.5));
            (0..rows * scheme.groups(columns)).map(level).collect()
        };
        let scales = levels(2.0 * bound / largest);
        let zeros = levels(largest / 2.0);
        PackedWeights::new(&PackedRows {
            scheme,
            rows,
            columns,
            codes: &codes,
            scales: &scales,
            zeros: &zeros,
        })
    }
}

#[derive(Debug, Clone, Copy)]
pub struct MatmulCase {
    pub matrix: MatrixShape,
    pub tokens: usize,
    pub has_bias: bool,
}

impl Case for MatmulCase {
    fn run(&self, bench: &mut Bench) -> Result<Vec<f32>> {
        let MatrixShape { rows, columns, .. } = self.matrix;
        // The matmul writes a part of a wider output, whose other columns must stay as they are.
        let out_stride = rows + 3;
        let out = bench.unwritten(self.tokens * out_stride)?;
        let kernel = Matmul {
            matrix: self.matrix.upload(bench, 2.0 / (columns as f32).sqrt())?,
            input: bench.numbers(self.tokens * columns, 1.0)?,
            bias: bench.floats_if(self.has_bias, rows, 1.0)?,
            out: out.at(1),
            tokens: self.tokens as u32,
            out_stride: out_stride as u32,
        };
        bench.launch(kernel)?;
        bench.read_numbers(out, self.tokens * out_stride)
    }
}

/// Dequantizes all but the first tile of rows, if the matrix has more than one tile.
#[derive(Debug, Clone, Copy)]
pub struct DequantizeCase(pub MatrixShape);

impl Case for DequantizeCase {
    fn run(&self, bench: &mut Bench) -> Result<Vec<f32>> {
        let first_row = if self.0.rows > KERNEL_TILE_ROWS {
            KERNEL_TILE_ROWS
        } else {
            0
        };
        let rows = self.0.rows - first_row;
        let out = bench.unwritten(rows * self.0.columns)?;
        let matrix = self.0.upload(bench, 2.0)?;
        bench.launch(Dequantize {
            matrix,
            out,
            first_row: first_row as u32,
            rows: rows as u32,
        })?;
        bench.read_numbers(out, rows * self.0.columns)
    }
}

/// Looks up tokens, some of which an earlier step sampled, and then adds position embeddings.
#[derive(Debug, Clone, Copy)]
pub struct EmbedCase {
    pub table: MatrixShape,
    pub tokens: usize,
    pub is_mixed: bool,
}

impl Case for EmbedCase {
    fn run(&self, bench: &mut Bench) -> Result<Vec<f32>> {
        let MatrixShape {
            rows: table_rows,
            columns,
            ..
        } = self.table;
        let mut any_row = || bench.rng.random_range(0..table_rows as u32);
        let results: Vec<_> = (0..self.tokens)
            .map(|_| SampleResult {
                token: any_row(),
                ..SampleResult::zeroed()
            })
            .collect();
        let row = |index: u32| {
            let token = if index % 3 == 1 {
                FROM_LAST_STEP | (index / 2)
            } else {
                any_row()
            };
            Row {
                token,
                position: any_row() + 1,
                token_type: index % 2,
                ..Row::PADDING
            }
        };
        let rows: Vec<_> = (0..self.tokens as u32).map(row).collect();
        let table_columns = if self.is_mixed {
            Columns::Mixed
        } else {
            Columns::Plain
        };
        let tokens = Embed {
            table: self.table.upload(bench, 1.0)?,
            arrangement: bench.arrangement(table_columns, columns)?,
            rows: bench.upload(&rows)?,
            results: bench.upload(&results)?,
            residual: bench.unwritten(self.tokens * columns)?,
            tokens: self.tokens as u32,
            multiplier: 1.5,
            index: TableIndex::Token,
        };
        let residual = tokens.residual;
        for index in [
            TableIndex::Token,
            TableIndex::Position,
            TableIndex::TokenType,
        ] {
            bench.launch(Embed { index, ..tokens })?;
        }
        bench.read(residual, self.tokens * columns)
    }
}

/// A graph whose kernels each need the result of the one before, launched twice.
#[derive(Debug, Clone, Copy)]
pub struct GraphCase;

impl Case for GraphCase {
    fn run(&self, bench: &mut Bench) -> Result<Vec<f32>> {
        const WIDTH: usize = 1000;
        let buffers = [
            bench.numbers(WIDTH, 1.0)?,
            bench.unwritten(WIDTH)?,
            bench.unwritten(WIDTH)?,
        ];
        let arrangement = bench.arrangement(Columns::Reordered, WIDTH)?;
        let mut kernels: Vec<Box<dyn Kernel>> = Vec::new();
        for index in 0..3 {
            let out = buffers[(index + 1) % 3];
            kernels.push(Box::new(Activate {
                arrangement,
                ..Activate::new(Formula::IDENTITY, buffers[index], out, 1, WIDTH)
            }));
        }
        let graph = bench.gpu.graph(kernels)?;
        for _ in 0..2 {
            // SAFETY: each buffer has WIDTH numbers, and lasts until it has been read.
            unsafe { graph.launch()? };
        }
        bench.read_numbers(buffers[0], WIDTH)
    }
}
