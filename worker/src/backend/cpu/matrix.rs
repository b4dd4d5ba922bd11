//! Weights packed so that a matmul reads them once, in order.

use super::{
    Buffer,
    huge::Huge,
    matmul::{Matmul, Panels, Strided},
    panels::{Operands, PanelMatrix, PanelTask},
    simd::{Element, Isa, LANES},
};
use crate::{Result, threads, weights::Floats};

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
}

/// Goes a few columns at a time, so that the lines being written stay in the cache.
fn transpose<E: Copy>(rows: &[E], lines: &mut [[E; LANES]]) {
    const COLUMNS: usize = 64;
    let columns = lines.len();
    for (index, lines) in lines.chunks_mut(COLUMNS).enumerate() {
        for (lane, row) in (0..LANES).zip(rows.chunks(columns)) {
            for (line, &value) in lines.iter_mut().zip(&row[index * COLUMNS..]) {
                line[lane] = value;
            }
        }
    }
}

impl<E: Element> PanelMatrix for PackedMatrix<E> {
    fn rows(&self) -> usize {
        self.rows
    }

    fn columns(&self) -> usize {
        self.columns
    }

    unsafe fn prepare(&self, operands: Operands) -> PanelTask<'_> {
        Box::new(move |run| {
            let out = operands.output(self.rows);
            let matmul = Matmul {
                x: Strided::new(operands.x.at(0), self.columns),
                rows: operands.tokens,
                lines: Strided::new(self.elements.as_ptr().cast_mut(), LANES),
                panels: Panels::Packed,
                run,
                blocks: &[0],
                depth: self.columns,
                out,
            };
            // SAFETY: the caller vouches for the operands, and each panel has columns of its own.
            unsafe { self.isa.run(matmul) }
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
