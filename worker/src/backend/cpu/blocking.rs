//! Covers a matmul with register blocks whose sums stay in registers: up to six rows of the input
//! by up to four panels.
//!
//! Each sum adds its terms in the same order whatever its register block, so no result depends on
//! the batch or the threads.

use std::{
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::simd::prefetch;
use crate::threads::{self, parallel_for};

/// The most panels in a register block, and in a range that [`share_out`] gives a thread.
pub const MOST_PANELS: usize = 4;

/// Some panels to compute.
#[derive(Clone, Copy)]
pub struct PanelRange {
    start: usize,
    end: usize,
    /// The thread that computes these panels will probably go on as far as this one, so it
    /// prefetches up to here.
    horizon: usize,
}

impl PanelRange {
    pub fn all(panels: usize) -> Self {
        Self {
            start: 0,
            end: panels,
            horizon: panels,
        }
    }

    pub fn indices(self) -> Range<usize> {
        self.start..self.end
    }

    /// If the panels are those of several matrices end to end, this gives each matrix's index and
    /// its own part of the range.
    pub fn split(self, panels_each: usize) -> impl Iterator<Item = (usize, Self)> {
        (self.start / panels_each..self.end.div_ceil(panels_each)).map(move |index| {
            let own = |panel: usize| panel.saturating_sub(index * panels_each).min(panels_each);
            let part = Self {
                start: own(self.start),
                end: own(self.end),
                horizon: own(self.horizon),
            };
            (index, part)
        })
    }
}

pub(super) trait RegisterBlocks {
    /// How many sums fit in registers.
    const SUMS: usize;

    /// Computes `ROWS` rows by `PANELS` panels, and lets `ahead` step once for each of a panel's
    /// lines.
    unsafe fn register_block<const ROWS: usize, const PANELS: usize>(
        &self,
        row: usize,
        panel: usize,
        ahead: &mut Ahead,
    );

    /// Where a panel lies in memory and the bytes of each of its lines, if the next panel follows
    /// it.
    fn stream(&self, panel: usize) -> Option<(*const u8, usize)>;
}

/// Fetches the next panels from memory, a little at each step, so that memory and arithmetic are
/// busy together.
#[derive(Clone, Copy)]
pub(super) struct Ahead {
    next: *const u8,
    pace: usize,
}

impl Ahead {
    /// `LINES` is the most cache lines that a step may have to cover.
    #[inline(always)]
    pub fn step<const LINES: usize>(&mut self) {
        for line in 0..LINES {
            prefetch(self.next.wrapping_add(line * self.pace / LINES));
        }
        self.next = self.next.wrapping_add(self.pace);
    }

    /// A register block of few rows has a larger share to fetch.
    #[inline(always)]
    pub fn step_for<const ROWS: usize, const PANELS: usize>(&mut self, line_bytes: usize) {
        match (PANELS * line_bytes).div_ceil(64) {
            3.. if ROWS < 6 => self.step::<4>(),
            2.. => self.step::<2>(),
            _ => self.step::<1>(),
        }
    }
}

/// # Safety
/// The rows and the panels must be within what `kernel` has.
#[inline(always)]
pub(super) unsafe fn cover<T: RegisterBlocks>(kernel: &T, rows: usize, panels: PanelRange) {
    let mut panel = panels.start;
    while panel < panels.end {
        let count = 1 << (panels.end - panel).min(MOST_PANELS).ilog2();
        let following = (panels.horizon - panel - count).min(MOST_PANELS);
        let (next, line) = kernel
            .stream(panel + count)
            .unwrap_or((std::ptr::from_ref(kernel).cast(), 0));
        let mut ahead = Ahead { next, pace: 0 };
        let mut row = 0;
        while row < rows {
            let height = match rows - row {
                5 => 3,
                8 => 4,
                left => left.min(6),
            };
            let share = (line * following * height).div_ceil(rows);
            // SAFETY: each register block ends at or before `rows` and `panels.end`.
            unsafe {
                match height {
                    6 => band::<T, 6>(kernel, row, panel..panel + count, share, &mut ahead),
                    4 => band::<T, 4>(kernel, row, panel..panel + count, share, &mut ahead),
                    3 => band::<T, 3>(kernel, row, panel..panel + count, share, &mut ahead),
                    2 => band::<T, 2>(kernel, row, panel..panel + count, share, &mut ahead),
                    _ => band::<T, 1>(kernel, row, panel..panel + count, share, &mut ahead),
                }
            }
            row += height;
        }
        panel += count;
    }
}

/// Some rows by one, two or four panels, in as few register blocks as the registers allow.
#[inline(always)]
unsafe fn band<T: RegisterBlocks, const ROWS: usize>(
    kernel: &T,
    row: usize,
    panels: Range<usize>,
    share: usize,
    ahead: &mut Ahead,
) {
    let width = match panels.len() {
        4 if const { 4 * ROWS <= T::SUMS } => 4,
        2.. if const { 2 * ROWS <= T::SUMS } => 2,
        _ => 1,
    };
    ahead.pace = (share * width).div_ceil(panels.len());
    let mut panel = panels.start;
    while panel < panels.end {
        // SAFETY: the width divides the number of panels.
        unsafe {
            match width {
                4 if const { 4 * ROWS <= T::SUMS } => {
                    kernel.register_block::<ROWS, 4>(row, panel, ahead)
                }
                2 if const { 2 * ROWS <= T::SUMS } => {
                    kernel.register_block::<ROWS, 2>(row, panel, ahead)
                }
                _ => kernel.register_block::<ROWS, 1>(row, panel, ahead),
            }
        }
        panel += width;
    }
}

/// Gives each thread an equal share of a matrix's panels, to read in order. A thread that is done
/// helps its neighbours, because cores that are shared with other work differ in speed.
pub(super) fn share_out(panels: usize, task: impl Fn(PanelRange) + Sync) {
    const NEIGHBOURS: usize = 3;
    #[repr(align(128))]
    struct Next(AtomicUsize);

    let threads = threads::count().min(panels);
    let start = |share| share * panels / threads;
    let next = Vec::from_iter((0..threads).map(|share| Next(start(share).into())));
    parallel_for(threads, |own| {
        for share in (own..threads).chain(0..own).take(1 + NEIGHBOURS) {
            let horizon = start(share + 1);
            loop {
                let start = next[share].0.fetch_add(MOST_PANELS, Relaxed);
                if start >= horizon {
                    break;
                }
                task(PanelRange {
                    start,
                    end: horizon.min(start + MOST_PANELS),
                    horizon,
                });
            }
        }
    });
}
