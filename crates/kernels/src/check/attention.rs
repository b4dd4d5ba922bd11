//! Cases for the kernels of attention, run as a model runs them.

use bytemuck::Zeroable;
use plimsoll_model::config::Heads;

use super::{Bench, Case, Columns};
use crate::{
    NumberType, Ptr, Result,
    ops::{Attention, Combine, RopeStore, StoreQuantized},
    quantized_head::QuantizedHead,
    step::{AttentionMetadata, KvLayer, PAGE_TOKENS, Row, Sequence, Task},
};

#[derive(Debug, Clone)]
pub struct AttentionCase {
    pub heads: Heads,
    /// For each step, the new tokens of each sequence.
    pub steps: Vec<Vec<usize>>,
    pub split_capacity: usize,
    /// The pairs of channels that RoPE rotates.
    pub pairs: usize,
    pub has_head_norms: bool,
    pub has_sinks: bool,
    pub columns: Columns,
}

impl Case for AttentionCase {
    fn run(&self, bench: &mut Bench) -> Result<Vec<f32>> {
        let sequences = self.steps.iter().map(Vec::len).max().unwrap_or(0);
        let longest: usize = self.steps.iter().filter_map(|step| step.iter().max()).sum();
        let pages_each = longest.div_ceil(PAGE_TOKENS);
        let pages = bench.shuffled(sequences * pages_each);
        let quantized = QuantizedHead::of(self.heads);
        let head_numbers = quantized.map_or(self.heads.dim, |head| 2 * head.words());
        let page_numbers = PAGE_TOKENS * 2 * self.heads.kv * head_numbers;
        let cache = bench.unwritten_cache(pages.len(), page_numbers)?;

        let tokens = vec![0; longest];
        let mut lengths = vec![0; sequences];
        let mut results = Vec::new();
        for step in &self.steps {
            let mut scheduled = Vec::new();
            for ((&new, length), table) in
                step.iter().zip(&mut lengths).zip(pages.chunks(pages_each))
            {
                let first_page = self.heads.first_seen(*length) / PAGE_TOKENS;
                let pages = table[first_page..(*length + new).div_ceil(PAGE_TOKENS)].to_vec();
                scheduled.push(Sequence {
                    tokens: &tokens[..new],
                    start: *length,
                    first_page,
                    pages,
                    has_long_rope: scheduled.len() % 2 == 1,
                    is_bidirectional: self.heads.is_bidirectional,
                    second_text: None,
                });
                *length += new;
            }
            let mut metadata =
                AttentionMetadata::new(&scheduled, self.heads.group(), self.split_capacity);
            metadata.rows.push(Row::PADDING);
            metadata.tasks.push(Task::zeroed());
            results.extend(self.step(bench, cache, &metadata)?);
        }
        Ok(results)
    }

    /// Scores spread widely, so that a wrong key shows. One rounding of a query or a key then moves
    /// a weight by more.
    fn tolerance(&self, numbers: NumberType) -> f32 {
        match numbers {
            NumberType::F16 => 0.006,
            NumberType::Bf16 => 0.048,
        }
    }
}

impl AttentionCase {
    fn step(
        &self,
        bench: &mut Bench,
        cache: KvLayer,
        metadata: &AttentionMetadata,
    ) -> Result<Vec<f32>> {
        let heads = self.heads;
        let tokens = metadata.rows.len();
        let store = RopeStore {
            qkv: bench.numbers(tokens * heads.qkv_width(), 2.0)?,
            rows: bench.upload(&metadata.rows)?,
            cache,
            query_norm: bench.floats_if(self.has_head_norms, heads.dim, 2.0)?,
            key_norm: bench.floats_if(self.has_head_norms, heads.dim, 2.0)?,
            value_norm: bench.floats_if(self.has_head_norms, heads.dim, 2.0)?,
            frequencies: bench.floats(2 * self.pairs + 1, 1.0)?,
            pairs: self.pairs as u32,
            query_beta: 0.1,
            query_period: 30,
            row_heads: heads.projected() as u32,
            amplitude: 1.1,
            eps: 0.1,
            tokens: tokens as u32,
            query_heads: heads.query as u32,
            kv_heads: heads.kv as u32,
            head_dim: heads.dim as u32,
            cache_bits: heads.cache_bits.map_or(0, |bits| bits as u32),
        };
        let mut attention = Attention {
            qkv: store.qkv,
            tasks: bench.upload(&metadata.tasks)?,
            block_tables: bench.upload(&metadata.block_tables)?,
            cache,
            sinks: bench.floats_if(self.has_sinks, heads.query, 4.0)?,
            out: bench.unwritten(tokens * heads.query_width())?,
            partials: bench.unwritten(self.split_capacity * heads.query_width())?,
            log_sums: bench.unwritten(self.split_capacity * heads.query)?,
            scale: 1.2 * heads.scale,
            soft_cap: heads.soft_cap.unwrap_or(0.0),
            window: heads.window.unwrap_or(0) as u32,
            task_count: metadata.tasks.len() as u32,
            query_heads: store.query_heads,
            kv_heads: store.kv_heads,
            row_heads: store.row_heads,
            head_dim: store.head_dim,
            cache_bits: store.cache_bits,
        };
        let out = bench.unwritten(tokens * heads.query_width())?;
        let combine = Combine {
            rows: store.rows,
            attended: attention.out,
            partials: attention.partials,
            log_sums: attention.log_sums,
            sinks: attention.sinks,
            gates: if heads.has_gates {
                store.qkv.at(heads.qkv_width() - heads.query_width())
            } else {
                Ptr::NULL
            },
            gate_stride: heads.qkv_width() as u32,
            arrangement: bench.arrangement(self.columns, heads.query_width())?,
            out,
            tokens: store.tokens,
            query_heads: store.query_heads,
            head_dim: store.head_dim,
        };
        let quantize = StoreQuantized::after(&store);
        bench.launch(store)?;
        let mut results = Vec::new();
        if let Some(quantize) = quantize {
            // One rounding of a key can change its code. So the results so far are compared by
            // themselves, and the later kernels get inputs that are the same everywhere.
            let length = tokens * heads.qkv_width();
            results = bench.read_numbers(quantize.qkv, length)?;
            attention.qkv = bench.numbers(length, 2.0)?;
            bench.launch(StoreQuantized {
                qkv: attention.qkv,
                ..quantize
            })?;
        }
        bench.launch(attention)?;
        bench.launch(combine)?;
        results.extend(bench.read_numbers(out, tokens * heads.query_width())?);
        Ok(results)
    }
}
