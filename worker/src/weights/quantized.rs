//! Packed weights in host memory: the one form that every format becomes, and every backend starts
//! from.

use half::f16;
use plimsoll_model::config::{Bits, QuantScheme};

use crate::threads;

/// A `[rows, columns]` matrix whose weights are `(code − zero) × scale`.
#[derive(Clone)]
pub struct Quantized {
    pub scheme: QuantScheme,
    pub rows: usize,
    pub columns: usize,
    /// `[rows, groups, padded group]`. Of two codes in a byte, the first has the high bits.
    pub codes: Vec<u8>,
    /// `[rows, groups]`
    pub zeros: Vec<f16>,
    /// `[rows, groups]`
    pub scales: Vec<f16>,
    pub arrangement: Columns,
}

/// How the packed columns stand to the true ones.
#[derive(Debug, Clone, PartialEq)]
pub enum Columns {
    Plain,
    /// Packed column `i` is true column `order[i]`.
    Reordered(Vec<i32>),
    /// The true columns were divided by their factors, which every float type holds exactly, and
    /// may then have been [rotated](super::rotate) in blocks.
    Mixed {
        factors: Vec<f32>,
        rotated: bool,
    },
}

/// One row to fill.
pub struct Row<'a> {
    /// One code for each column.
    pub codes: &'a mut [u8],
    pub zeros: &'a mut [f16],
    pub scales: &'a mut [f16],
}

impl Quantized {
    /// A matrix that has no rows yet.
    pub fn new(scheme: QuantScheme, columns: usize, arrangement: Columns) -> Self {
        Self {
            scheme,
            rows: 0,
            columns,
            codes: Vec::new(),
            zeros: Vec::new(),
            scales: Vec::new(),
            arrangement,
        }
    }

    pub fn groups(&self) -> usize {
        self.scheme.groups(self.columns)
    }

    pub fn row_bytes(&self) -> usize {
        self.scheme.row_bytes(self.columns)
    }

    /// Adds `count` rows, on several threads. `fill` gets each row with its index among the new
    /// ones.
    pub fn add_rows(&mut self, count: usize, fill: impl Fn(usize, Row) + Sync) {
        let first = self.rows;
        let groups = self.groups();
        let width = self.row_bytes();
        let scheme = self.scheme;
        let columns = self.columns;
        self.rows += count;
        self.codes.resize(self.rows * width, 0);
        self.zeros.resize(self.rows * groups, f16::ZERO);
        self.scales.resize(self.rows * groups, f16::ZERO);

        let zeros = self.zeros.chunks_mut(groups);
        let scales = self.scales.chunks_mut(groups);
        let rows = self.codes.chunks_mut(width).zip(zeros.zip(scales));
        let new_rows = rows.skip(first).enumerate();
        threads::for_each(new_rows, |(index, (packed, (zeros, scales)))| {
            let mut codes = vec![0; columns];
            let row = Row {
                codes: &mut codes,
                zeros,
                scales,
            };
            fill(index, row);
            pack(scheme, &codes, packed);
        });
    }
}

fn pack(scheme: QuantScheme, codes: &[u8], packed: &mut [u8]) {
    let group_bytes = scheme.row_bytes(scheme.group);
    let groups = codes.chunks(scheme.group);
    for (codes, packed) in groups.zip(packed.chunks_mut(group_bytes)) {
        if scheme.bits == Bits::Eight {
            packed[..codes.len()].copy_from_slice(codes);
            continue;
        }
        let (pairs, odd) = codes.as_chunks();
        for (byte, [first, second]) in packed.iter_mut().zip(pairs) {
            *byte = (first << 4) | second;
        }
        if let [last] = odd {
            packed[pairs.len()] = last << 4;
        }
    }
}
