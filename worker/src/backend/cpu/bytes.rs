//! Multiplies packed weights by inputs that are [rounded to bytes](super::rounding).
//!
//! The kernel takes a few panels, a tile of tokens and a stretch of columns at a time, so that the
//! codes and the levels stay in the L1 cache for all of the tile's tokens. Within a span, products
//! are summed as integers. The scales of the weights and of the input are applied to that sum.

use std::{marker::PhantomData, mem::MaybeUninit, ops::Range, slice};

use plimsoll_kernels::{
    blocks::{CHUNK_QUADS, Field, LINE_BYTES, Planes},
    sizes::CPU_STRETCH_COLUMNS as STRETCH,
};
use plimsoll_model::config::{CHUNK_COLUMNS, Values};

use super::{
    Buffer,
    blocking::{Ahead, MOST_PANELS, PanelRange, RegisterBlocks, cover},
    byte_products::ByteProducts,
    for_rows,
    levels::{CodedPanels, Coding, LEVELS, Levels, MOST_SPANS, StretchLevels},
    matmul::Output,
    panels::{Operands, PanelTask},
    quantized_matrix::Line,
    rounding::{Rounded, round},
    simd::{
        Level,
        x86::{Avx2, Avx512},
    },
};

const TILE_TOKENS: usize = 96;

/// Computes some panels of a matmul.
type Kernel = unsafe fn(&Matmul, PanelRange, &mut StretchLevels);

pub fn takes(matrix: &dyn CodedPanels) -> bool {
    matrix.coding().as_ref().and_then(kernel_for).is_some()
}

/// # Safety
/// This kernel must [take](takes) the matrix. The operands must have its shape, and outlive the
/// task.
pub unsafe fn prepare(matrix: &dyn CodedPanels, operands: Operands) -> PanelTask<'_> {
    let found = matrix
        .coding()
        .and_then(|coding| Some((coding, kernel_for(&coding)?)));
    let Some((coding, kernel)) = found else {
        return Box::new(|_| {});
    };
    let Operands { x, tokens, .. } = operands;
    let stretches = coding.columns.div_ceil(STRETCH);
    let mut inputs = Vec::<Rounded>::with_capacity(stretches * tokens);
    let rounded = Buffer(inputs.as_mut_ptr());
    // SAFETY: each token writes its own place in each stretch, and so they fill the vector.
    unsafe {
        for_rows(tokens, |token| {
            let row = x.row(token, coding.columns);
            for stretch in 0..stretches {
                let own = round(&coding, row, stretch * STRETCH);
                rounded.at(stretch * tokens + token).write(own);
            }
        });
        inputs.set_len(stretches * tokens);
    }
    Box::new(move |panels| {
        let matmul = Matmul {
            matrix,
            coding,
            inputs: &inputs,
            tokens,
            out: operands.output(coding.rows),
        };
        // SAFETY: the processor has the kernel's instructions, and each panel has its own columns
        // of the output.
        LEVELS.with_borrow_mut(|levels| unsafe { kernel(&matmul, panels, levels) })
    })
}

fn kernel_for(coding: &Coding) -> Option<Kernel> {
    fn compiled<const BITS: usize, const SPAN: usize, const HAS_TABLE: bool>(
        level: Level,
    ) -> Option<Kernel> {
        match level {
            Level::Vnni => Some(multiply::<Avx512, BITS, SPAN, HAS_TABLE>),
            Level::Avx512 | Level::Avx2 => Some(multiply::<Avx2, BITS, SPAN, HAS_TABLE>),
            Level::Plain => None,
        }
    }
    let level = coding.isa.level();
    match (coding.values, coding.code_bits, coding.span) {
        (Values::Integers, 2, 16) => compiled::<2, 16, false>(level),
        (Values::Integers, 3, 16) => compiled::<3, 16, false>(level),
        (Values::Integers, 4, 32) => compiled::<4, 32, false>(level),
        (Values::Integers, 4, 64) => compiled::<4, 64, false>(level),
        (Values::Integers, 5, 32) => compiled::<5, 32, false>(level),
        (Values::Integers, 6, 16) => compiled::<6, 16, false>(level),
        (Values::Integers, 8, 32) => compiled::<8, 32, false>(level),
        (Values::Integers, 8, 64) => compiled::<8, 64, false>(level),
        (Values::Table(_), 4, 32) => compiled::<4, 32, true>(level),
        _ => None,
    }
}

struct Matmul<'a> {
    matrix: &'a dyn CodedPanels,
    coding: Coding<'a>,
    /// `[stretches, tokens]`
    inputs: &'a [Rounded],
    tokens: usize,
    out: Output,
}

unsafe fn multiply<V: ByteProducts, const BITS: usize, const SPAN: usize, const HAS_TABLE: bool>(
    matmul: &Matmul,
    run: PanelRange,
    levels: &mut StretchLevels,
) {
    let Matmul { coding, .. } = matmul;
    let panels = run.indices();
    let table = match coding.values {
        Values::Table(table) => *table,
        Values::Integers | Values::Fp8 => [0; 16],
    };
    let mut totals = MaybeUninit::<[[V; MOST_PANELS]; TILE_TOKENS]>::uninit();
    let totals: *mut [V; MOST_PANELS] = totals.as_mut_ptr().cast();
    for first_token in (0..matmul.tokens).step_by(TILE_TOKENS) {
        let tokens = TILE_TOKENS.min(matmul.tokens - first_token);
        // SAFETY: the tile's totals are written before they are read, and the tokens, the panels
        // and the columns are all the matmul's own.
        unsafe {
            totals.write_bytes(0, tokens);
            for (index, first) in (0..coding.columns).step_by(STRETCH).enumerate() {
                let columns = first..coding.columns.min(first + STRETCH);
                matmul
                    .matrix
                    .write_levels(panels.clone(), columns.clone(), levels);
                let stretch = Stretch::<V, BITS, SPAN, HAS_TABLE> {
                    coding,
                    columns,
                    first_panel: panels.start,
                    table,
                    levels,
                    inputs: matmul
                        .inputs
                        .as_ptr()
                        .add(index * matmul.tokens + first_token),
                    totals,
                    is_first_tile: first_token == 0,
                    vector: PhantomData,
                };
                cover(&stretch, tokens, run);
            }
            let totals = slice::from_raw_parts(totals, tokens);
            V::outlined(
                #[inline(always)]
                || {
                    for (token, totals) in (first_token..).zip(totals) {
                        for (panel, total) in panels.clone().zip(totals) {
                            matmul.out.write(token, panel, total.to_array());
                        }
                    }
                },
            );
        }
    }
}

/// One stretch of the columns, for a tile of tokens and a few panels.
struct Stretch<'a, V, const BITS: usize, const SPAN: usize, const HAS_TABLE: bool> {
    coding: &'a Coding<'a>,
    columns: Range<usize>,
    first_panel: usize,
    table: [u8; 16],
    levels: &'a StretchLevels,
    /// One for each token of the tile.
    inputs: *const Rounded,
    totals: *mut [V; MOST_PANELS],
    /// Later tiles find the weights in the cache.
    is_first_tile: bool,
    vector: PhantomData<V>,
}

impl<V: ByteProducts, const BITS: usize, const SPAN: usize, const HAS_TABLE: bool>
    Stretch<'_, V, BITS, SPAN, HAS_TABLE>
{
    const VALUE_BITS: usize = if HAS_TABLE { 8 } else { BITS };
    const HALVES: usize = Self::VALUE_BITS.div_ceil(V::VALUE_BITS);

    #[inline(always)]
    fn burst_quads() -> usize {
        V::longest_burst(Self::VALUE_BITS / Self::HALVES).min(SPAN / 4)
    }

    /// The lines of this many columns of a panel.
    #[inline(always)]
    fn lines_of(columns: usize) -> usize {
        columns / CHUNK_COLUMNS * BITS
    }

    /// The values of one quad of a panel's stretch, one to a byte.
    #[inline(always)]
    unsafe fn values(lines: *const Line, quad: usize, table: &[u8; 16]) -> V::Words {
        let planes = Planes::of_codes(BITS);
        let low = planes.low(quad % CHUNK_QUADS);
        let high = planes.high(quad % CHUNK_QUADS);
        // SAFETY: the stretch has the quad, and the caller has the instructions.
        unsafe {
            let chunk = lines.add(quad / CHUNK_QUADS * BITS);
            let mut codes = V::field(V::load(chunk.add(low.line)), low);
            if planes.high_bits > 0 {
                let high_bits = V::field(V::load(chunk.add(high.line)), high);
                codes = V::join(codes, high_bits, planes.low_bits);
            }
            if HAS_TABLE {
                V::entries(codes, table)
            } else {
                codes
            }
        }
    }

    /// Adds the products of a burst of quads: of their whole values, or of one half of each.
    #[inline(always)]
    unsafe fn add_burst<const ROWS: usize, const PANELS: usize>(
        &self,
        sums: &mut [[V::Words; PANELS]; ROWS],
        inputs: *const Rounded,
        lines: [*const Line; PANELS],
        first_quad: usize,
        half: usize,
        ahead: &mut Ahead,
    ) {
        let half_bits = Field {
            line: 0,
            shift: 4 * half,
            mask: 15,
        };
        // SAFETY: the stretch has these quads, and the caller has the instructions.
        unsafe {
            let mut bursts = *sums;
            for burst in bursts.as_flattened_mut() {
                *burst = V::begin(*burst);
            }
            for index in 0..Self::burst_quads() {
                if half == 0 {
                    ahead.step_for::<ROWS, PANELS>(BITS * LINE_BYTES / CHUNK_QUADS);
                }
                let quad = first_quad + index;
                let mut values = [V::splat_word(0); PANELS];
                for (values, lines) in values.iter_mut().zip(&lines) {
                    *values = Self::values(*lines, quad, &self.table);
                    if Self::HALVES > 1 {
                        *values = V::field(*values, half_bits);
                    }
                }
                for (row, bursts) in bursts.iter_mut().enumerate() {
                    let bytes = *(*inputs.add(row)).quads.get_unchecked(quad);
                    for (burst, values) in bursts.iter_mut().zip(&values) {
                        *burst = V::dot(*burst, *values, bytes);
                    }
                }
            }
            for (sum, burst) in sums
                .as_flattened_mut()
                .iter_mut()
                .zip(bursts.as_flattened())
            {
                *sum = V::end(*sum, *burst, 1 << (4 * half));
            }
        }
    }

    /// Adds a register block's products over the whole stretch to its totals.
    #[inline(always)]
    unsafe fn add_spans<const ROWS: usize, const PANELS: usize>(
        &self,
        first_row: usize,
        first_panel: usize,
        ahead: &mut Ahead,
    ) {
        let coding = self.coding;
        let has_min = coding.has_min;
        let own_panel = first_panel - self.first_panel;
        let mut lines = [coding.lines.as_ptr(); PANELS];
        // SAFETY: the rows and the panels are in the matmul, and the caller has the instructions.
        unsafe {
            for (panel, lines) in (first_panel..).zip(&mut lines) {
                *lines = lines.add(panel * coding.panel_lines + Self::lines_of(self.columns.start));
            }
            let inputs = self.inputs.add(first_row);
            let totals = self.totals.add(first_row).cast::<V>().add(own_panel);
            let levels = self.levels.as_ptr().add(own_panel);
            for span in 0..self.columns.len() / SPAN {
                let mut sums = [[V::splat_word(0); PANELS]; ROWS];
                for (row, sums) in sums.iter_mut().enumerate() {
                    let input = (*inputs.add(row)).spans.get_unchecked(span);
                    *sums = [V::splat_word(input.start); PANELS];
                }
                for burst in 0..SPAN / 4 / Self::burst_quads() {
                    let quad = span * (SPAN / 4) + burst * Self::burst_quads();
                    self.add_burst(&mut sums, inputs, lines, quad, 0, ahead);
                    if Self::HALVES > 1 {
                        self.add_burst(&mut sums, inputs, lines, quad, 1, ahead);
                    }
                }
                let scaling = Scaling {
                    inputs,
                    levels,
                    span,
                    totals,
                };
                if has_min {
                    scaling.add::<ROWS, PANELS, true>(&sums);
                } else {
                    scaling.add::<ROWS, PANELS, false>(&sums);
                }
            }
        }
    }
}

impl<V: ByteProducts, const BITS: usize, const SPAN: usize, const HAS_TABLE: bool> RegisterBlocks
    for Stretch<'_, V, BITS, SPAN, HAS_TABLE>
{
    const SUMS: usize = V::SUMS;

    #[inline(always)]
    unsafe fn register_block<const ROWS: usize, const PANELS: usize>(
        &self,
        first_row: usize,
        first_panel: usize,
        ahead: &mut Ahead,
    ) {
        // SAFETY: the rows and the panels are in the matmul, and the caller has the instructions.
        unsafe {
            V::outlined(
                #[inline(always)]
                || {
                    let mut own_ahead = *ahead;
                    self.add_spans::<ROWS, PANELS>(first_row, first_panel, &mut own_ahead);
                    *ahead = own_ahead;
                },
            );
        }
    }

    /// Each stretch fetches its share of the next panels, which lie end to end.
    #[inline(always)]
    fn stream(&self, panel: usize) -> Option<(*const u8, usize)> {
        let share = MOST_PANELS * Self::lines_of(self.columns.start);
        let first_line = panel * self.coding.panel_lines + share;
        let start = self.coding.lines.as_ptr().wrapping_add(first_line);
        let quad_bytes = BITS * LINE_BYTES / CHUNK_QUADS;
        self.is_first_tile.then_some((start.cast(), quad_bytes))
    }
}

/// Turns a register block's sums for one span into floats. The pointers are to its first row and
/// its first panel.
struct Scaling<V> {
    inputs: *const Rounded,
    levels: *const [Levels; MOST_SPANS],
    span: usize,
    totals: *mut V,
}

impl<V: ByteProducts> Scaling<V> {
    #[inline(always)]
    unsafe fn add<const ROWS: usize, const PANELS: usize, const HAS_MIN: bool>(
        &self,
        sums: &[[V::Words; PANELS]; ROWS],
    ) {
        // SAFETY: the register block has these rows and these panels.
        unsafe {
            for panel in 0..PANELS {
                let levels = (*self.levels.add(panel)).get_unchecked(self.span);
                let scales = V::load_f32(levels.scales.as_ptr());
                let offsets = V::load_f32(levels.offsets.as_ptr());
                for (row, sums) in sums.iter().enumerate() {
                    let input = (*self.inputs.add(row)).spans.get_unchecked(self.span);
                    let total = self.totals.add(row * MOST_PANELS + panel);
                    let scale = scales.mul_add(V::splat(input.scale), V::splat(-0.0));
                    let mut sum = V::floats(sums[panel]).mul_add(scale, *total);
                    if HAS_MIN {
                        sum = offsets.mul_add(V::splat(input.sum), sum);
                    }
                    *total = sum;
                }
            }
        }
    }
}
