//! A quantised KV cache. A task decodes a few leaves at a time into floats that stay in the
//! processor's cache, so memory is read only for codes and scales.

use std::{array, cell::RefCell, ops::Range, slice};

use half::f16;
use plimsoll_kernels::{
    quantized_head::{GROUP_CHANNELS, QuantizedHead},
    sizes::CPU_DECODED_TOKENS,
};

use super::{Cache, Operands, vector_starts};
use crate::backend::cpu::{
    Buffer,
    blocking::PanelRange,
    matmul::{Matmul, Output, Panels, Strided},
    simd::{Isa, Kernel, LANES, Vector},
};

const RUN_LEAVES: usize = CPU_DECODED_TOKENS / LANES;

thread_local! {
    static DECODED: RefCell<Vec<f32>> = RefCell::default();
}

pub struct Quantized {
    isa: Isa,
    head: QuantizedHead,
    vector_starts: Vec<usize>,
    words: Buffer<u32>,
}

#[derive(Clone, Copy)]
enum Part {
    Keys,
    Values,
}

impl Quantized {
    pub fn new(isa: Isa, head: QuantizedHead, words: Buffer<u32>) -> Self {
        Self {
            isa,
            head,
            vector_starts: vector_starts(head.dim),
            words,
        }
    }

    /// Where the keys or the values begin in a block.
    fn start_of(&self, part: Part) -> usize {
        match part {
            Part::Values => 0,
            Part::Keys => LANES * self.head.words(),
        }
    }

    /// Calls `work` for each run of a task's blocks, with their floats in the order of a cache of
    /// floats. Runs start at the same leaves whatever the batch, so sums add in the same order.
    unsafe fn for_runs(
        &self,
        part: Part,
        operands: Operands,
        mut work: impl FnMut(Range<usize>, *mut f32),
    ) {
        let leaf_floats = LANES * self.head.dim;
        DECODED.with_borrow_mut(|decoded| {
            decoded.resize(RUN_LEAVES * leaf_floats, 0.0);
            let mut start = 0;
            while start < operands.blocks.len() {
                let room = RUN_LEAVES - (operands.first_leaf + start) % RUN_LEAVES;
                let run = start..operands.blocks.len().min(start + room);
                let leaves = decoded.chunks_exact_mut(leaf_floats);
                for (block, out) in operands.blocks[run.clone()].iter().zip(leaves) {
                    let decode = Decode {
                        head: self.head,
                        part,
                        words: self.words.at(block + self.start_of(part)),
                        out: out.as_chunks_mut().0,
                    };
                    // SAFETY: the block is inside the cache.
                    unsafe { self.isa.run(decode) };
                }
                start = run.end;
                work(run, decoded.as_mut_ptr());
            }
        });
    }
}

impl Cache for Quantized {
    fn head_elements(&self) -> usize {
        self.head.words()
    }

    unsafe fn store(&self, block: usize, place: usize, key: &[f32], value: &[f32]) {
        let head = self.head;
        let mut key = key.to_vec();
        let mut key_words = vec![0; head.words()];
        // SAFETY: the token's values are inside the block, and nothing else touches them.
        let value_words = unsafe { Buffer(self.words.at(block)).row(place, head.words()) };
        self.isa.vectorise(
            #[inline(always)]
            || {
                head.rotate(&mut key);
                head.encode(&key, &mut key_words);
                head.encode(value, value_words);
            },
        );
        let keys = block + self.start_of(Part::Keys);
        for (index, word) in key_words.into_iter().enumerate() {
            // SAFETY: as for the values.
            unsafe { *self.words.at(keys + index * LANES + place) = word };
        }
    }

    unsafe fn score(&self, operands: Operands) {
        let dim = self.head.dim;
        // SAFETY: the queries are the task's own, and each run's scores are inside its rows.
        unsafe {
            let queries = slice::from_raw_parts_mut(operands.channels.start, operands.rows * dim);
            self.isa.vectorise(
                #[inline(always)]
                || self.head.rotate(queries),
            );
            let scores = Output::new(operands.scores, operands.blocks.len() * LANES);
            self.for_runs(Part::Keys, operands, |run, keys| {
                self.isa.run(Matmul {
                    x: operands.channels,
                    rows: operands.rows,
                    lines: Strided::new(keys, LANES),
                    panels: Panels::Packed,
                    run: PanelRange::all(run.len()),
                    blocks: &[0],
                    depth: dim,
                    out: scores.starting_at(run.start),
                });
            });
        }
    }

    unsafe fn mix(&self, operands: Operands) {
        let dim = self.head.dim;
        let Strided { start, stride } = operands.scores;
        // SAFETY: each run's weights are inside the task's rows, and `dim` fills its last vector.
        unsafe {
            self.for_runs(Part::Values, operands, |run, values| {
                self.isa.run(Matmul {
                    x: Strided::new(start.add(run.start * LANES), stride),
                    rows: operands.rows,
                    lines: Strided::new(values, dim),
                    panels: Panels::At(&self.vector_starts),
                    run: PanelRange::all(self.vector_starts.len()),
                    blocks: &[0],
                    depth: run.len() * LANES,
                    out: Output {
                        is_added_to: run.start > 0,
                        ..Output::new(operands.channels, dim)
                    },
                });
            });
        }
    }
}

/// Decodes one head of a leaf's keys or values. `words` must point to all of them.
struct Decode<'a> {
    head: QuantizedHead,
    part: Part,
    words: *const u32,
    out: &'a mut [[f32; LANES]],
}

impl Kernel for Decode<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(mut self) {
        for group in 0..self.head.groups() {
            // SAFETY: the head has this group.
            unsafe {
                match self.part {
                    Part::Keys => self.keys::<V>(group),
                    Part::Values => self.values::<V>(group),
                }
            }
        }
    }
}

impl Decode<'_> {
    /// A vector is one channel of every token.
    #[inline(always)]
    unsafe fn keys<V: Vector>(&mut self, group: usize) {
        let head = self.head;
        // SAFETY: each word of a head is a line of the keys.
        unsafe {
            let scales: V = self.scales(group, |word, token| word * LANES + token);
            let offsets = scales.mul_add(V::splat(-head.zero()), V::splat(0.0));
            for channel in group * GROUP_CHANNELS..(group + 1) * GROUP_CHANNELS {
                let bit = head.first_bit(channel);
                let line = self.words.add(bit / 32 * LANES);
                let codes = V::load_codes(line, bit % 32, head.code_mask() as i32);
                self.out[channel] = codes.mul_add(scales, offsets).to_array();
            }
        }
    }

    /// A vector is neighbouring channels of one token.
    #[inline(always)]
    unsafe fn values<V: Vector>(&mut self, group: usize) {
        let head = self.head;
        // SAFETY: a vector's channels are in neighbouring bytes of their token's row.
        unsafe {
            let scales: V = self.scales(group, |word, token| token * head.words() + word);
            for (token, scale) in scales.to_array().into_iter().enumerate() {
                let row = self.words.add(token * head.words()).cast::<u8>();
                let offset = V::splat(-head.zero() * scale);
                for channel in [0, LANES].map(|first| group * GROUP_CHANNELS + first) {
                    let bit = head.first_bit(channel);
                    let bytes = &*row.add(bit / 8).cast();
                    let codes = V::load_bits(bytes, bit % 8, head.code_mask() as i32);
                    let channels = codes.mul_add(V::splat(scale), offset);
                    self.out[(token * head.dim + channel) / LANES] = channels.to_array();
                }
            }
        }
    }

    /// Each token's scale for a group. `index_of` finds a word of a token's head.
    #[inline(always)]
    unsafe fn scales<V: Vector>(
        &self,
        group: usize,
        index_of: impl Fn(usize, usize) -> usize,
    ) -> V {
        let word = self.head.code_words() + group / 2;
        // SAFETY: every token of the leaf has that word.
        unsafe {
            let scales: [f16; LANES] = array::from_fn(|token| {
                let pair = *self.words.add(index_of(word, token));
                f16::from_bits((pair >> (group % 2 * 16)) as u16)
            });
            V::load_f16(scales.as_ptr())
        }
    }
}
