//! The kernel for floats: some rows of f32 by panels that are [`LANES`] columns wide.

use std::{marker::PhantomData, ptr};

use super::{
    blocking::{Ahead, PanelRange, RegisterBlocks, cover},
    simd::{Element, Kernel, LANES, Vector},
};

/// A matrix whose rows begin `stride` elements apart.
#[derive(Clone, Copy)]
pub struct Strided<E> {
    pub start: *mut E,
    pub stride: usize,
}

impl<E> Strided<E> {
    #[inline(always)]
    pub fn new(start: *mut E, stride: usize) -> Self {
        Self { start, stride }
    }
}

/// Where a matmul's results go: `columns` of each row, a panel after another.
#[derive(Clone, Copy)]
pub struct Output {
    pub rows: Strided<f32>,
    pub columns: usize,
    /// Whether results are added to what is there.
    pub is_added_to: bool,
}

impl Output {
    pub fn new(rows: Strided<f32>, columns: usize) -> Self {
        Self {
            rows,
            columns,
            is_added_to: false,
        }
    }

    /// The part of the output from this panel on.
    pub fn starting_at(self, panel: usize) -> Self {
        Self {
            rows: Strided::new(
                self.rows.start.wrapping_add(panel * LANES),
                self.rows.stride,
            ),
            columns: self.columns - panel * LANES,
            ..self
        }
    }

    /// Writes a register block's sums of elements of type `E`.
    ///
    /// # Safety
    /// As for [`write`](Self::write), for each row and each panel.
    #[inline(always)]
    pub unsafe fn write_block<E: Element, V: Vector, const ROWS: usize, const PANELS: usize>(
        self,
        first_row: usize,
        first_panel: usize,
        sums: [[V; PANELS]; ROWS],
    ) {
        for (row, sums) in sums.into_iter().enumerate() {
            for (index, sum) in sums.into_iter().enumerate() {
                // SAFETY: as the caller promises.
                unsafe { self.write(first_row + row, first_panel + index, E::lanes(sum)) };
            }
        }
    }

    /// # Safety
    /// The row and the panel must be in the output, and nothing else may touch them.
    #[inline(always)]
    pub unsafe fn write(self, row: usize, panel: usize, sums: [f32; LANES]) {
        // SAFETY: no more than `columns` of the row are written.
        unsafe {
            let out = self.rows.start.add(row * self.rows.stride + panel * LANES);
            match self.columns - panel * LANES {
                LANES.. if self.is_added_to => {
                    for (out, sum) in (*out.cast::<[f32; LANES]>()).iter_mut().zip(sums) {
                        *out += sum;
                    }
                }
                LANES.. => out.cast::<[f32; LANES]>().write(sums),
                ragged => write_ragged(out, &sums[..ragged], self.is_added_to),
            }
        }
    }
}

/// # Safety
/// `out` must have room for the sums.
#[cold]
unsafe fn write_ragged(out: *mut f32, sums: &[f32], is_added_to: bool) {
    for (lane, sum) in sums.iter().enumerate() {
        // SAFETY: as the caller promises.
        unsafe {
            *out.add(lane) = if is_added_to {
                *out.add(lane) + sum
            } else {
                *sum
            }
        };
    }
}

/// Where each panel begins, in elements from the first line.
#[derive(Clone, Copy)]
pub enum Panels<'a> {
    /// The panels of a packed matrix, which lie one after another.
    Packed,
    At(&'a [usize]),
}

/// `out[row][panel × LANES + lane] = Σ x[row][k] × lines[panel][k][lane]`
///
/// A panel comes in blocks of `depth` lines, because a sequence's values lie in scattered pages.
///
/// To run the matmul, `x` must have `rows × blocks × depth` elements, each block of each panel
/// `depth × LANES`, and `out` its columns of `rows` rows, which nothing else touches.
pub struct Matmul<'a, E> {
    pub x: Strided<f32>,
    pub rows: usize,
    pub lines: Strided<E>,
    pub panels: Panels<'a>,
    /// The panels to compute.
    pub run: PanelRange,
    /// Where each block begins, in elements from its panel's start.
    pub blocks: &'a [usize],
    pub depth: usize,
    pub out: Output,
}

impl<E: Element> Kernel for Matmul<'_, E> {
    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        // SAFETY: the rows and the panels are the matmul's own.
        unsafe { cover(&With::<V, _>(&self, PhantomData), self.rows, self.run) }
    }
}

/// A matmul, and the vectors to compute it with.
pub struct With<'a, V, P>(pub &'a P, pub PhantomData<V>);

impl<E: Element> Matmul<'_, E> {
    #[inline(always)]
    fn panel(&self, index: usize) -> *const E {
        self.lines.start.wrapping_add(match self.panels {
            Panels::Packed => index * self.depth * LANES,
            Panels::At(starts) => starts[index],
        })
    }

    /// Computes a register block. `stride` is that of the lines.
    #[inline(always)]
    unsafe fn sums<V: Vector, const ROWS: usize, const PANELS: usize>(
        &self,
        first_row: usize,
        first_panel: usize,
        stride: usize,
        ahead: &mut Ahead,
    ) -> [[V; PANELS]; ROWS] {
        let Self { x, depth, .. } = *self;
        let mut starts = [ptr::null(); PANELS];
        for (index, start) in starts.iter_mut().enumerate() {
            *start = self.panel(first_panel + index);
        }
        // SAFETY: the caller vouches for the rows and the panels.
        unsafe {
            let mut sums = [[V::splat(0.0); PANELS]; ROWS];
            let mut inputs = x.start.add(first_row * x.stride);
            for &block in self.blocks {
                let mut k = 0;
                // Four lines at a time share their counting, which costs as much as their loads.
                while k + 4 <= depth {
                    for offset in 0..4 {
                        let column = Strided::new(inputs.add(k + offset), x.stride);
                        add_line(&mut sums, column, starts, block + (k + offset) * stride);
                        ahead.step_for::<ROWS, PANELS>(LANES * size_of::<E>());
                    }
                    k += 4;
                }
                for k in k..depth {
                    let column = Strided::new(inputs.add(k), x.stride);
                    add_line(&mut sums, column, starts, block + k * stride);
                }
                inputs = inputs.add(depth);
            }
            sums
        }
    }
}

impl<V: Vector, E: Element> RegisterBlocks for With<'_, V, Matmul<'_, E>> {
    const SUMS: usize = V::SUMS;

    #[inline(always)]
    unsafe fn register_block<const ROWS: usize, const PANELS: usize>(
        &self,
        first: usize,
        panel: usize,
        ahead: &mut Ahead,
    ) {
        let matmul = self.0;
        // SAFETY: every address is inside the bounds that `Matmul` states.
        unsafe {
            // With a constant stride, the lines' offsets are a part of the instructions. Otherwise
            // the compiler keeps a pointer for each line, and they do not all fit in registers.
            let sums: [[V; PANELS]; ROWS] = match matmul.lines.stride {
                LANES => matmul.sums(first, panel, LANES, ahead),
                stride => matmul.sums(first, panel, stride, ahead),
            };
            matmul
                .out
                .write_block::<E, V, ROWS, PANELS>(first, panel, sums);
        }
    }

    #[inline(always)]
    fn stream(&self, panel: usize) -> Option<(*const u8, usize)> {
        matches!(self.0.panels, Panels::Packed)
            .then(|| (self.0.panel(panel).cast(), LANES * size_of::<E>()))
    }
}

/// Adds the products of a column of inputs and of the line at this offset in each panel.
#[inline(always)]
unsafe fn add_line<V: Vector, E: Element, const ROWS: usize, const PANELS: usize>(
    sums: &mut [[V; PANELS]; ROWS],
    inputs: Strided<f32>,
    panels: [*const E; PANELS],
    offset: usize,
) {
    // SAFETY: the register block has these inputs and these lines.
    unsafe {
        let mut weights = [V::splat(0.0); PANELS];
        for (weight, panel) in weights.iter_mut().zip(panels) {
            *weight = E::load(panel.add(offset));
        }
        for (row, sums) in sums.iter_mut().enumerate() {
            let input = V::splat(*inputs.start.add(row * inputs.stride));
            for (sum, weight) in sums.iter_mut().zip(weights) {
                *sum = input.mul_add(weight, *sum).settled();
            }
        }
    }
}
