//! How a step's tokens are routed to experts. `cuda/experts.cuh` explains the records.

use crate::{Arrangement, Matrix, Ptr};

/// One projection of one expert.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct Expert {
    pub matrix: Matrix,
    pub arrangement: Arrangement,
}

impl Expert {
    /// The struct's bytes, with its padding as zeros, for a table of experts on the GPU.
    pub fn to_words(&self) -> [u64; 8] {
        const { assert!(size_of::<Self>() == size_of::<[u64; 8]>()) };
        let [data, levels, shape, scheme, block_type] = self.matrix.to_words();
        let order = self.arrangement.order.address();
        let factors = self.arrangement.factors.address();
        let is_rotated = self.arrangement.is_rotated.into();
        [
            data, levels, shape, scheme, block_type, order, factors, is_rotated,
        ]
    }
}

#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct Choice {
    pub expert: u32,
    pub weight: f32,
    pub routed_row: u32,
}

#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct RoutedRow {
    pub token: u32,
    pub expert: u32,
}

#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub struct ExpertTile {
    pub expert: u32,
    pub first_row: u32,
    pub rows: u32,
}

#[derive(Debug, Clone, Copy)]
pub struct RoutingShape {
    pub tokens: usize,
    pub top_k: usize,
    pub experts: usize,
}

impl RoutingShape {
    pub fn routed_rows(self) -> usize {
        self.tokens * self.top_k
    }

    /// The 32-bit words of the records of this many tokens or fewer. No tile is empty, so there are
    /// never more tiles than rows.
    pub fn words(self) -> usize {
        let per_row = size_of::<Choice>() + size_of::<RoutedRow>() + size_of::<ExpertTile>();
        self.routed_rows() * per_row / 4
    }

    /// A tile holds about the rows that an expert gets on average.
    fn tile_rows(self) -> usize {
        let average = self.routed_rows().div_ceil(self.experts);
        average.next_power_of_two().clamp(8, 64)
    }

    /// Each expert that has rows adds at most one tile that is not full.
    fn max_tiles(self) -> usize {
        let rows = self.routed_rows();
        (rows / self.tile_rows() + self.experts).min(rows)
    }

    /// Lays the records out in a buffer of [`words`](Self::words).
    pub fn in_buffer(self, buffer: Ptr<u32>) -> Routing {
        let choices: Ptr<Choice> = buffer.cast();
        let rows: Ptr<RoutedRow> = choices.at(self.routed_rows()).cast();
        Routing {
            choices,
            rows,
            tiles: rows.at(self.routed_rows()).cast(),
            tokens: self.tokens as u32,
            top_k: self.top_k as u32,
            experts: self.experts as u32,
            tile_rows: self.tile_rows() as u32,
            max_tiles: self.max_tiles() as u32,
        }
    }
}

#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct Routing {
    pub choices: Ptr<Choice>,
    pub rows: Ptr<RoutedRow>,
    pub tiles: Ptr<ExpertTile>,
    pub tokens: u32,
    pub top_k: u32,
    pub experts: u32,
    pub tile_rows: u32,
    pub max_tiles: u32,
}

impl Routing {
    pub fn routed_rows(&self) -> usize {
        (self.tokens * self.top_k) as usize
    }
}
