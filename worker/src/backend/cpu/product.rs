//! The one multiplying kernel: some rows of f32 by a panel that is [`LANES`] columns wide.

use std::ptr;

use super::simd::{Element, Kernel, LANES, Vector, prefetch};

/// A matrix whose rows begin `stride` elements apart.
#[derive(Clone, Copy)]
pub struct Strided<E> {
    pub start: *mut E,
    pub stride: usize,
}

/// `out[row][lane] = Σ x[row][k] × panel[k][lane]`. The panel comes in blocks of `depth` rows,
/// because a sequence's values lie in scattered pages.
///
/// To run it, `x` must have `rows × blocks × depth` elements, each block `depth × LANES`, and `out`
/// `rows × columns` that nothing else touches.
pub struct Product<'a, E> {
    pub x: Strided<f32>,
    pub rows: usize,
    pub panel: Strided<E>,
    /// Where each block begins, in elements from `panel.start`.
    pub blocks: &'a [usize],
    pub depth: usize,
    pub out: Strided<f32>,
    /// The lanes to keep.
    pub columns: usize,
    /// A panel of one block that will be needed next. It is fetched from memory meanwhile.
    pub next: *const E,
}

impl<E: Element> Kernel for Product<'_, E> {
    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        // Each row of the product fetches its share of the next panel, to keep memory evenly busy.
        let share = (LANES * size_of::<E>()) as f32 / self.rows as f32;
        let mut row = 0;
        while row < self.rows {
            // SAFETY: each tile ends at or before `self.rows`.
            row += unsafe {
                match (self.rows - row).min(V::ROWS) {
                    12.. => self.tile::<V, 12>(row, share),
                    8.. => self.tile::<V, 8>(row, share),
                    6.. => self.tile::<V, 6>(row, share),
                    5 => self.tile::<V, 5>(row, share),
                    4 => self.tile::<V, 4>(row, share),
                    3 => self.tile::<V, 3>(row, share),
                    2 => self.tile::<V, 2>(row, share),
                    _ => self.tile::<V, 1>(row, share),
                }
            };
        }
    }
}

impl<E: Element> Product<'_, E> {
    /// Computes `ROWS` rows with their sums in registers, and returns `ROWS`.
    #[inline(always)]
    unsafe fn tile<V: Vector, const ROWS: usize>(&self, first: usize, share: f32) -> usize {
        let mut ahead = self.next.cast::<u8>().wrapping_add((share * (first * self.depth) as f32) as usize);
        let pace = (share * ROWS as f32 + 0.9) as usize;
        // SAFETY: every address is inside the bounds that `Product` states.
        unsafe {
            let mut sums = [V::splat(0.0); ROWS];
            let mut x = self.x.start.add(first * self.x.stride);
            for &block in self.blocks {
                for k in 0..self.depth {
                    let weights: V = E::load(self.panel.start.add(block + k * self.panel.stride));
                    for (row, sum) in sums.iter_mut().enumerate() {
                        *sum = V::splat(*x.add(row * self.x.stride)).mul_add(weights, *sum);
                    }
                    x = x.add(1);
                    prefetch(ahead);
                    ahead = ahead.wrapping_add(pace);
                }
            }
            for (row, sum) in sums.into_iter().enumerate() {
                let (sum, out) = (sum.to_array(), self.out.start.add((first + row) * self.out.stride));
                if self.columns == LANES {
                    out.cast::<[f32; LANES]>().write(sum);
                } else {
                    ptr::copy_nonoverlapping(sum.as_ptr(), out, self.columns);
                }
            }
        }
        ROWS
    }
}
