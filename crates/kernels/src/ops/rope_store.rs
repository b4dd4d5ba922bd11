//! Head norms and RoPE, and storing in the KV cache.

use plimsoll_model::rope::QueryScaling;

use super::WARP_SIZE;
use crate::{
    Kernel, KernelGroup, NumberType, Program, Ptr,
    numbers::rms_norm,
    step::{KvLayer, NONE, PAGE_TOKENS, Row},
};

const WARPS: u32 = 4;

#[repr(C)]
pub struct RopeStore {
    pub qkv: Ptr<u16>,
    pub rows: Ptr<Row>,
    pub cache: KvLayer,
    pub query_norm: Ptr<f32>,
    pub key_norm: Ptr<f32>,
    pub value_norm: Ptr<f32>,
    pub frequencies: Ptr<f32>,
    pub pairs: u32,
    pub amplitude: f32,
    pub eps: f32,
    pub query_beta: f32,
    pub query_period: u32,
    pub tokens: u32,
    pub query_heads: u32,
    pub kv_heads: u32,
    pub row_heads: u32,
    pub head_dim: u32,
    pub cache_bits: u32,
}

impl Kernel for RopeStore {
    fn group(&self) -> KernelGroup {
        KernelGroup::Attention
    }

    fn program(&self) -> Program {
        Program::new::<Self>("rope_store", WARPS * WARP_SIZE)
    }

    fn grid(&self) -> [u32; 3] {
        [
            self.tokens,
            (self.query_heads + 2 * self.kv_heads).div_ceil(WARPS),
            1,
        ]
    }

    unsafe fn reference(&self, numbers: NumberType) {
        let dim = self.head_dim as usize;
        let query_width = self.query_heads as usize * dim;
        let kv_width = self.kv_heads as usize * dim;
        let query_scaling = QueryScaling {
            beta: self.query_beta,
            period: self.query_period,
        };
        // SAFETY: as the caller promises.
        unsafe {
            let rows = self.rows.slice(self.tokens as usize).iter().enumerate();
            for (index, row) in rows.filter(|(_, row)| row.slot != NONE) {
                let turns = self.turns(row);
                let qkv = self.qkv.row(index, self.row_heads as usize * dim);
                let mut channels = numbers.load(&qkv[..query_width + 2 * kv_width]);
                let (queries, keys_and_values) = channels.split_at_mut(query_width);
                let (keys, values) = keys_and_values.split_at_mut(kv_width);
                for head in queries.chunks_mut(dim) {
                    rms_norm(head, self.query_norm.optional_slice(dim), self.eps);
                    self.rotate(head, &turns);
                }
                for head in keys.chunks_mut(dim) {
                    rms_norm(head, self.key_norm.optional_slice(dim), self.eps);
                    self.rotate(head, &turns);
                }
                for head in values.chunks_mut(dim) {
                    rms_norm(head, self.value_norm.optional_slice(dim), self.eps);
                }
                let query_scale = f64::from(query_scaling.at(row.position as usize));
                for query in queries.iter_mut() {
                    *query *= query_scale;
                }
                numbers.store(queries, &mut qkv[..query_width]);

                if self.cache_bits != 0 {
                    numbers.store(keys_and_values, &mut qkv[query_width..][..2 * kv_width]);
                    continue;
                }
                let page = self.cache.page(row.slot / PAGE_TOKENS as u32);
                let slot = page.row(row.slot as usize % PAGE_TOKENS, 2 * kv_width);
                numbers.store(keys_and_values, slot);
            }
        }
    }
}

impl RopeStore {
    /// A sine and a cosine for each pair of channels.
    unsafe fn turns(&self, row: &Row) -> Vec<(f64, f64)> {
        let turn = |pair| {
            let index = row.rope_table * self.pairs + pair;
            // SAFETY: as the caller of `reference` promises.
            let frequency = unsafe { self.frequencies.read(index as usize) };
            f64::from(row.position as f32 * frequency).sin_cos()
        };
        (0..self.pairs).map(turn).collect()
    }

    fn rotate(&self, head: &mut [f64], turns: &[(f64, f64)]) {
        let amplitude = f64::from(self.amplitude);
        let (firsts, seconds) = head.split_at_mut(turns.len());
        for ((first, second), (sine, cosine)) in firsts.iter_mut().zip(seconds).zip(turns) {
            let turned = (*first * cosine - *second * sine) * amplitude;
            *second = (*second * cosine + *first * sine) * amplitude;
            *first = turned;
        }
    }
}
