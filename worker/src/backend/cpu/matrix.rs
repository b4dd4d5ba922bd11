//! Weights packed so that a matmul reads them once, in order.

use std::ops::Range;

use tch::{Device, Tensor};

use super::{
    Buffer,
    blocking::PanelRange,
    huge::Huge,
    matmul::{Matmul, Output, Panels, Strided},
    panels::{Operands, PanelMatrix, PanelTask},
    simd::{Element, Isa, LANES},
};
use crate::{
    Result,
    backend::Streamable,
    threads,
    weights::{Floats, HostMatrix},
};

pub struct PackedMatrix<E> {
    isa: Isa,
    rows: usize,
    columns: usize,
    /// `[panels, columns, LANES]`: lane `l` of panel `p` is row `p × LANES + l`, or zeros.
    elements: Huge<E>,
}

impl<E: Element> PackedMatrix<E> {
    pub fn pack(isa: Isa, weight: &Floats) -> Result<Self> {
        let Floats { rows, columns, .. } = *weight;
        // SAFETY: zero bytes are a valid number.
        let mut elements = unsafe { Huge::<E>::zeroed(rows.next_multiple_of(LANES) * columns)? };
        for piece in weight.pieces(E::KIND) {
            let (first, piece) = piece?;
            let piece = piece.f_contiguous()?;
            let shape = [piece.size2()?.0 as usize, columns];
            // SAFETY: the tensor has that shape, and outlives the slice.
            let values = unsafe { Buffer::<E>::of(&piece, &shape)?.shared(shape[0] * columns) };
            let panels = elements[first * columns..].chunks_mut(LANES * columns);
            threads::for_each(
                panels.zip(values.chunks(LANES * columns)),
                |(panel, rows)| {
                    transpose(rows, panel.as_chunks_mut().0);
                },
            );
        }
        Ok(Self {
            isa,
            rows,
            columns,
            elements,
        })
    }

    /// Computes some panels on this thread.
    ///
    /// # Safety
    /// `x` and `out` must have that many rows of the matrix's shape, and nothing else may touch these
    /// panels of `out`.
    pub unsafe fn multiply(&self, x: Strided<f32>, tokens: usize, out: Output, run: PanelRange) {
        let matmul = Matmul {
            x,
            rows: tokens,
            lines: Strided::new(self.elements.as_ptr().cast_mut(), LANES),
            panels: Panels::Packed,
            run,
            blocks: &[0],
            depth: self.columns,
            out,
        };
        // SAFETY: as the caller promises.
        unsafe { self.isa.run(matmul) }
    }
}

/// Transposing goes this many columns at a time, so that their lines stay in the cache.
const CACHED_COLUMNS: usize = 64;

fn transpose<E: Copy>(rows: &[E], lines: &mut [[E; LANES]]) {
    let columns = lines.len();
    for (index, lines) in lines.chunks_mut(CACHED_COLUMNS).enumerate() {
        for (lane, row) in (0..LANES).zip(rows.chunks(columns)) {
            for (line, &value) in lines.iter_mut().zip(&row[index * CACHED_COLUMNS..]) {
                line[lane] = value;
            }
        }
    }
}

/// The inverse of [`transpose`].
fn untranspose<E: Copy>(lines: &[[E; LANES]], rows: &mut [E]) {
    for (index, piece) in lines.chunks(CACHED_COLUMNS).enumerate() {
        for (lane, row) in (0..LANES).zip(rows.chunks_mut(lines.len())) {
            for (line, value) in piece.iter().zip(&mut row[index * CACHED_COLUMNS..]) {
                *value = line[lane];
            }
        }
    }
}

impl<E: Element> Streamable for PackedMatrix<E> {
    fn rows(&self) -> usize {
        self.rows
    }

    fn columns(&self) -> usize {
        self.columns
    }

    fn unpack(&self, rows: Range<usize>, take: &dyn Fn(HostMatrix) -> Result<()>) -> Result<()> {
        let columns = self.columns;
        let elements = &self.elements[rows.start * columns..];
        // Pieces of floats start a panel too.
        let read = |own: Range<usize>| {
            let piece =
                Tensor::f_empty([own.len() as i64, columns as i64], (E::KIND, Device::Cpu))?;
            let buffer = Buffer::<E>::of(&piece, &[own.len(), columns])?;
            // SAFETY: the tensor is new, and has that many elements.
            let values = unsafe { buffer.row(0, own.len() * columns) };
            let panels = elements[own.start * columns..].chunks(LANES * columns);
            threads::for_each(
                panels.zip(values.chunks_mut(LANES * columns)),
                |(panel, rows)| {
                    untranspose(panel.as_chunks().0, rows);
                },
            );
            Ok(piece)
        };
        take(HostMatrix::Floats(&Floats {
            rows: rows.len(),
            columns,
            read: &read,
        }))
    }
}

impl<E: Element> PanelMatrix for PackedMatrix<E> {
    unsafe fn prepare(&self, operands: Operands) -> PanelTask<'_> {
        Box::new(move |run| {
            let x = Strided::new(operands.x.at(0), self.columns);
            // SAFETY: the caller vouches for the operands, and each panel has columns of its own.
            unsafe { self.multiply(x, operands.tokens, operands.output(self.rows), run) }
        })
    }

    fn read_row(&self, row: usize, out: &mut [f32]) {
        let lines = self.elements[row / LANES * LANES * self.columns..]
            .as_chunks::<LANES>()
            .0;
        for (weight, line) in out.iter_mut().zip(lines) {
            *weight = line[row % LANES].widen();
        }
    }
}
