//! Paged attention.

use super::WARP_SIZE;
use crate::{
    Kernel, KernelGroup, NumberType, Program, Ptr,
    numbers::{dots, weighted_sum},
    quantized_head::QuantizedHead,
    step::{KvLayer, PAGE_TOKENS, Task},
};

const WARPS: u32 = 4;
/// The channels of a head's values that one warp sums.
const WARP_CHANNELS: u32 = 128;

#[repr(C)]
pub struct Attention {
    pub qkv: Ptr<u16>,
    pub tasks: Ptr<Task>,
    pub block_tables: Ptr<u32>,
    pub cache: KvLayer,
    pub sinks: Ptr<f32>,
    pub out: Ptr<u16>,
    pub partials: Ptr<f32>,
    pub log_sums: Ptr<f32>,
    pub scale: f32,
    pub soft_cap: f32,
    pub window: u32,
    pub task_count: u32,
    pub query_heads: u32,
    pub kv_heads: u32,
    pub row_heads: u32,
    /// The head size must be a multiple of 8.
    pub head_dim: u32,
    /// This is 0 for a cache of floats.
    pub cache_bits: u32,
}

/// The keys and the values of one KV head at some positions, each `[positions, head_dim]`.
struct Context {
    first_position: usize,
    keys: Vec<f64>,
    values: Vec<f64>,
}

impl Kernel for Attention {
    fn group(&self) -> KernelGroup {
        KernelGroup::Attention
    }

    fn program(&self) -> Program {
        Program::new::<Self>("attention", WARPS * WARP_SIZE)
            .define("HEAD_DIM", self.head_dim)
            .define("KV_BITS", self.cache_bits)
    }

    fn grid(&self) -> [u32; 3] {
        [
            self.task_count.div_ceil(WARPS),
            self.kv_heads,
            self.head_dim.div_ceil(WARP_CHANNELS),
        ]
    }

    unsafe fn reference(&self, numbers: NumberType) {
        // SAFETY: as the caller promises.
        unsafe {
            let tasks = self.tasks.slice(self.task_count as usize);
            let tasks: Vec<_> = tasks.iter().filter(|task| task.queries > 0).collect();
            // The tasks of one prompt all start at its first page, so its context is widened only
            // once.
            let share_context = |one: &&Task, next: &&Task| {
                one.row == next.row && one.first_page == next.first_page
            };
            for tasks in tasks.chunk_by(share_context) {
                for kv_head in 0..self.kv_heads as usize {
                    let context = self.context(numbers, tasks[tasks.len() - 1], kv_head);
                    for task in tasks {
                        for query in task.first_query..task.first_query + task.queries {
                            self.attend(numbers, task, query as usize, kv_head, &context);
                        }
                    }
                }
            }
        }
    }
}

impl Attention {
    fn group_size(&self) -> usize {
        (self.query_heads / self.kv_heads) as usize
    }

    unsafe fn context(&self, numbers: NumberType, task: &Task, kv_head: usize) -> Context {
        let kv_heads = self.kv_heads as usize;
        let first_position = task.first_page as usize * PAGE_TOKENS;
        let last_token = (task.first_query + task.queries - 1) as usize / self.group_size();
        let mut keys = Vec::new();
        let mut values = Vec::new();
        let end_position = (task.end_page as usize * PAGE_TOKENS).min(task.end_of_seen(last_token));
        for position in first_position..end_position {
            let head = position % PAGE_TOKENS * 2 * kv_heads + kv_head;
            // SAFETY: as the caller of `reference` promises.
            unsafe {
                let entry = task
                    .block_table
                    .wrapping_add((position / PAGE_TOKENS) as u32);
                let page = self.cache.page(self.block_tables.read(entry as usize));
                self.read_head(numbers, page, head, &mut keys);
                self.read_head(numbers, page, head + kv_heads, &mut values);
            }
        }
        Context {
            first_position,
            keys: numbers.load(&keys),
            values: numbers.load(&values),
        }
    }

    /// Appends the channels of a page's head to `out`.
    unsafe fn read_head(
        &self,
        numbers: NumberType,
        page: Ptr<u16>,
        head: usize,
        out: &mut Vec<u16>,
    ) {
        // SAFETY: as the caller of `reference` promises.
        unsafe {
            match QuantizedHead::of_arguments(self.head_dim, self.cache_bits) {
                Some(format) => {
                    let words = page.cast::<u32>().row(head, format.words());
                    out.extend(numbers.narrow(&format.decode(words)));
                }
                None => out.extend_from_slice(page.row(head, self.head_dim as usize)),
            }
        }
    }

    unsafe fn attend(
        &self,
        numbers: NumberType,
        task: &Task,
        query: usize,
        kv_head: usize,
        context: &Context,
    ) {
        let dim = self.head_dim as usize;
        let query_heads = self.query_heads as usize;
        let token = query / self.group_size();
        let row = task.row as usize + token;
        let head = kv_head * self.group_size() + query % self.group_size();
        let row_heads = self.row_heads as usize;
        // SAFETY: as the caller of `reference` promises.
        let channels = numbers.load(unsafe { self.qkv.row(row * row_heads + head, dim) });

        let end = task.end_of_seen(token);
        let start = if self.window == 0 {
            0
        } else {
            end.saturating_sub(self.window as usize)
        };
        let place = |position: usize| {
            (position.saturating_sub(context.first_position) * dim).min(context.keys.len())
        };
        let seen = place(start)..place(end);
        let mut scores = dots(&context.keys[seen.clone()], &channels);
        for score in &mut scores {
            *score = self.scaled_and_capped(*score);
        }

        // SAFETY: as the caller of `reference` promises.
        let sinks = unsafe { self.sinks.optional_slice(query_heads) };
        let sink = sinks
            .filter(|_| task.splits == 0)
            .map(|sinks| f64::from(sinks[head]));
        let max = scores.iter().copied().chain(sink).fold(f64::MIN, f64::max);
        let weights: Vec<f64> = scores.iter().map(|score| (score - max).exp()).collect();
        let sink_weight = sink.map_or(0.0, |sink| (sink - max).exp());
        let total = sink_weight + weights.iter().sum::<f64>();
        let mut sums = weighted_sum(&context.values[seen], dim, &weights);
        if total != 0.0 {
            for sum in &mut sums {
                *sum /= total;
            }
        }

        // SAFETY: as the caller of `reference` promises.
        unsafe {
            if task.splits == 0 {
                return numbers.store(&sums, self.out.row(row * query_heads + head, dim));
            }
            let place = (task.split as usize + token * task.splits as usize) * query_heads + head;
            self.log_sums.row(place, 1)[0] = (max + total.ln()) as f32;
            for (partial, sum) in self.partials.row(place, dim).iter_mut().zip(sums) {
                *partial = sum as f32;
            }
        }
    }

    fn scaled_and_capped(&self, dot_product: f64) -> f64 {
        let score = dot_product * f64::from(self.scale);
        let cap = f64::from(self.soft_cap);
        if cap == 0.0 {
            score
        } else {
            cap * (score / cap).tanh()
        }
    }
}
