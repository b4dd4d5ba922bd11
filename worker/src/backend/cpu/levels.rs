//! What the kernels need to know of a matrix whose codes lie as those of
//! [blocks](plimsoll_kernels::blocks) do. However its levels are stored, a kernel gets them as
//! floats, for a few panels and one stretch of 256 columns at a time.

use std::{cell::RefCell, ops::Range};

use plimsoll_kernels::sizes::CPU_STRETCH_COLUMNS as STRETCH;
use plimsoll_model::config::Values;

use super::{
    blocking::MOST_PANELS,
    quantized_matrix::Line,
    simd::{Isa, LANES},
};
use crate::weights::Columns;

/// The spans in a stretch, if they are the shortest.
pub const MOST_SPANS: usize = STRETCH / 16;

/// The levels of each span of a stretch, for each of a few panels.
pub type StretchLevels = [[Levels; MOST_SPANS]; MOST_PANELS];

/// Over one span of a panel's columns, a weight is `scale × (value − zero) + offset`.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub struct Levels {
    pub scales: [f32; LANES],
    /// They are written only if the matrix has mins.
    pub offsets: [f32; LANES],
}

impl Levels {
    pub const ZERO: Self = Self {
        scales: [0.0; LANES],
        offsets: [0.0; LANES],
    };
}

#[derive(Clone, Copy)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub struct Coding<'a> {
    pub isa: Isa,
    pub rows: usize,
    pub columns: usize,
    pub arrangement: &'a Columns,
    pub lines: &'a [Line],
    /// The lines of one panel.
    pub panel_lines: usize,
    pub code_bits: usize,
    pub values: Values,
    pub zero: u8,
    pub has_min: bool,
    /// A span is 16, 32 or 64 columns that have the same levels.
    pub span: usize,
}

#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub trait CodedPanels: Sync {
    /// Returns `None` if the matrix's columns cannot be cut into spans.
    fn coding(&self) -> Option<Coding<'_>>;

    /// Writes the levels of a few panels over these columns, which are a stretch.
    fn write_levels(&self, panels: Range<usize>, columns: Range<usize>, out: &mut StretchLevels);
}

thread_local! {
    /// Each thread keeps its levels, which saves clearing them for every few panels.
    pub static LEVELS: RefCell<StretchLevels> =
        const { RefCell::new([[Levels::ZERO; MOST_SPANS]; MOST_PANELS]) };
}
