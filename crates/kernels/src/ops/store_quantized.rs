//! Storing in a quantised KV cache.

use super::{RopeStore, WARP_SIZE};
use crate::{
    Kernel, KernelGroup, NumberType, Program, Ptr,
    quantized_head::QuantizedHead,
    step::{KvLayer, NONE, PAGE_TOKENS, Row},
};

const WARPS: u32 = 4;

#[repr(C)]
pub struct StoreQuantized {
    pub qkv: Ptr<u16>,
    pub rows: Ptr<Row>,
    pub cache: KvLayer,
    pub tokens: u32,
    pub query_heads: u32,
    pub kv_heads: u32,
    pub row_heads: u32,
    pub head_dim: u32,
    pub cache_bits: u32,
}

impl StoreQuantized {
    /// The launch that must follow this one, if its cache is quantised.
    pub fn after(rope: &RopeStore) -> Option<Self> {
        (rope.cache_bits != 0).then_some(Self {
            qkv: rope.qkv,
            rows: rope.rows,
            cache: rope.cache,
            tokens: rope.tokens,
            query_heads: rope.query_heads,
            kv_heads: rope.kv_heads,
            row_heads: rope.row_heads,
            head_dim: rope.head_dim,
            cache_bits: rope.cache_bits,
        })
    }
}

impl Kernel for StoreQuantized {
    fn group(&self) -> KernelGroup {
        KernelGroup::Attention
    }

    fn program(&self) -> Program {
        Program::new::<Self>("store_quantized", WARPS * WARP_SIZE)
            .define("HEAD_DIM", self.head_dim)
            .define("KV_BITS", self.cache_bits)
    }

    fn grid(&self) -> [u32; 3] {
        let heads = self.query_heads + 2 * self.kv_heads;
        [self.tokens, heads.div_ceil(WARPS), 1]
    }

    unsafe fn reference(&self, numbers: NumberType) {
        let Some(format) = QuantizedHead::of_arguments(self.head_dim, self.cache_bits) else {
            return;
        };
        let dim = format.dim;
        let kv_heads = self.kv_heads as usize;
        // SAFETY: as the caller promises.
        unsafe {
            let rows = self.rows.slice(self.tokens as usize).iter().enumerate();
            for (index, row) in rows.filter(|(_, row)| row.slot != NONE) {
                let qkv = self.qkv.row(index, self.row_heads as usize * dim);
                let (queries, rest) = qkv.split_at_mut(self.query_heads as usize * dim);
                for query in queries.chunks_mut(dim) {
                    let mut channels = numbers.widen(query);
                    format.rotate(&mut channels);
                    query.copy_from_slice(&numbers.narrow(&channels));
                }

                let page: Ptr<u32> = self.cache.page(row.slot / PAGE_TOKENS as u32).cast();
                let first_head = row.slot as usize % PAGE_TOKENS * 2 * kv_heads;
                for (head, key_or_value) in rest.chunks(dim).take(2 * kv_heads).enumerate() {
                    let mut channels = numbers.widen(key_or_value);
                    if head < kv_heads {
                        format.rotate(&mut channels);
                    }
                    format.encode(&channels, page.row(first_head + head, format.words()));
                }
            }
        }
    }
}
