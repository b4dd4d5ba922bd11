//! Looking tokens, positions or token types up in a table.

use super::{PAIR_THREADS, pair_grid};
use crate::{
    Arrangement, Kernel, KernelGroup, Matrix, NumberType, Program, Ptr,
    step::{FROM_LAST_STEP, Row, SampleResult},
};

/// What a table has a row for. The rows for tokens start the residual stream, and the others are
/// added to it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum TableIndex {
    Token,
    Position,
    TokenType,
}

#[repr(C)]
pub struct Embed {
    pub table: Matrix,
    /// A table's columns are never reordered.
    pub arrangement: Arrangement,
    pub rows: Ptr<Row>,
    pub results: Ptr<SampleResult>,
    pub residual: Ptr<f32>,
    pub multiplier: f32,
    pub tokens: u32,
    pub index: TableIndex,
}

impl Embed {
    /// The row of the table that each token takes.
    ///
    /// # Safety
    /// As for [`Kernel::reference`].
    pub unsafe fn indices(&self) -> Vec<u32> {
        let index = |row: &Row| match row.token {
            _ if self.index == TableIndex::Position => row.position,
            _ if self.index == TableIndex::TokenType => row.token_type,
            FROM_LAST_STEP.. => {
                let result = self.results.at((row.token - FROM_LAST_STEP) as usize);
                // SAFETY: as the caller promises.
                unsafe { result.slice(1)[0].token }
            }
            token => token,
        };
        // SAFETY: as the caller promises.
        let rows = unsafe { self.rows.slice(self.tokens as usize) };
        rows.iter()
            .map(|row| index(row).min(self.table.rows - 1))
            .collect()
    }
}

impl Kernel for Embed {
    fn group(&self) -> KernelGroup {
        KernelGroup::Embed
    }

    fn program(&self) -> Program {
        self.table
            .with_decoder(Program::new::<Self>("embed", PAIR_THREADS))
    }

    fn grid(&self) -> [u32; 3] {
        pair_grid(self.tokens, self.table.columns)
    }

    unsafe fn reference(&self, numbers: NumberType) {
        // SAFETY: as the caller promises.
        unsafe {
            for (row, index) in self.indices().into_iter().enumerate() {
                let mut values = numbers.load(&self.table.decode_row(numbers, index as usize));
                self.arrangement.rotate(&mut values);
                self.arrangement.scale(&mut values);
                for (out, value) in self.residual.row(row, values.len()).iter_mut().zip(values) {
                    let value = value * f64::from(self.multiplier);
                    *out = if self.index == TableIndex::Token {
                        value as f32
                    } else {
                        *out + value as f32
                    };
                }
            }
        }
    }
}
