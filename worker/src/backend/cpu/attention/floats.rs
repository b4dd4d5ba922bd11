//! A KV cache of floats, whose blocks are the panels of two matmuls as they are.
//!
//! If `dim` does not fill its last vector, a load of values runs on into the block's keys, and not
//! past the block. Those lanes are thrown away.

use super::{Cache, Operands, vector_starts};
use crate::backend::cpu::{
    Buffer,
    blocking::PanelRange,
    matmul::{Matmul, Output, Panels, Strided},
    simd::{Element, Isa, LANES},
};

pub struct Floats<E> {
    isa: Isa,
    dim: usize,
    vector_starts: Vec<usize>,
    elements: Buffer<E>,
}

impl<E: Element> Floats<E> {
    pub fn new(isa: Isa, dim: usize, elements: Buffer<E>) -> Self {
        Self {
            isa,
            dim,
            vector_starts: vector_starts(dim),
            elements,
        }
    }

    /// Where the keys begin in a block.
    fn keys_start(&self) -> usize {
        LANES * self.dim
    }
}

impl<E: Element> Cache for Floats<E> {
    fn head_elements(&self) -> usize {
        self.dim
    }

    unsafe fn store(&self, block: usize, place: usize, key: &[f32], value: &[f32]) {
        for (channel, (&key, &value)) in key.iter().zip(value).enumerate() {
            let value_at = block + place * self.dim + channel;
            let key_at = block + self.keys_start() + channel * LANES + place;
            // SAFETY: both are inside the block.
            unsafe {
                *self.elements.at(value_at) = E::narrow(value);
                *self.elements.at(key_at) = E::narrow(key);
            }
        }
    }

    unsafe fn score(&self, operands: Operands) {
        let leaves = operands.blocks.len();
        let matmul = Matmul {
            x: operands.channels,
            rows: operands.rows,
            lines: Strided::new(self.elements.at(self.keys_start()), LANES),
            panels: Panels::At(operands.blocks),
            run: PanelRange::all(leaves),
            blocks: &[0],
            depth: self.dim,
            out: Output::new(operands.scores, leaves * LANES),
        };
        // SAFETY: each block's keys are `dim × LANES`.
        unsafe { self.isa.run(matmul) };
    }

    unsafe fn mix(&self, operands: Operands) {
        let matmul = Matmul {
            x: operands.scores,
            rows: operands.rows,
            lines: Strided::new(self.elements.at(0), self.dim),
            panels: Panels::At(&self.vector_starts),
            run: PanelRange::all(self.vector_starts.len()),
            blocks: operands.blocks,
            depth: LANES,
            out: Output::new(operands.channels, self.dim),
        };
        // SAFETY: a load that passes a block's values ends inside its keys.
        unsafe { self.isa.run(matmul) };
    }
}
