//! The memory plan: overhead + weights + workspace + KV cache + spare + rounding + margin ≤ limit.

mod offload;
mod peaks;
mod target;
mod ways;
mod weights;

use std::fmt;

pub use self::{
    offload::HostPlan,
    peaks::{CPU_TASK_ROWS, PORTABLE_KEY_BLOCK, PORTABLE_QUERY_BLOCK, TOWER_QUERY_BLOCK, tile_workspace},
    target::{BackendKind, CUDA_CONTEXT, Processor, Room, Target},
    ways::{DoesNotFit, Way, ways},
    weights::{PIECE_WEIGHTS, ROTATED_COLUMNS, suits_int4_kernel, tile_rows},
};
use crate::{
    config::ModelConfig,
    device::Dtype,
    units::{Bytes, PageSize, Pages, Tokens},
};

/// Step sizes as (tokens, sequences), from the fastest to the leanest.
const CARD_STEPS: [(usize, usize); 6] = [(2048, 128), (1024, 64), (512, 32), (256, 16), (128, 8), (32, 2)];
/// On the CPU a longer step is no faster, and keeps running streams waiting.
const CPU_STEPS: [(usize, usize); 3] = [(256, 64), (128, 16), (32, 2)];
/// A tile takes about as long as this many tokens of a small language model.
const TOKENS_PER_TILE: usize = 512;

const F32: Bytes = Bytes(4);
/// A model that has no room for this much context does not fit.
const LEAST_CONTEXT: Tokens = Tokens(256);
/// libtorch reserves a card's memory 20 MiB at a time, and keeps small tensors in a pool of their own.
const ALLOCATOR_ROUNDING: Bytes = Bytes::mib(40);
/// Left free for fragmentation, and for kernels that the driver loads late.
const LEAST_MARGIN: Bytes = Bytes::mib(64);

/// The most that one step may hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StepLimits {
    pub tokens: Tokens,
    /// At most `tokens`, so that every decoding sequence moves in every step. Also the most rows of logits.
    pub sequences: usize,
}

impl StepLimits {
    /// The tiles of images that it may encode first. They go one by one, so this bounds only time.
    pub fn tiles(&self) -> usize {
        (self.tokens.0 / TOKENS_PER_TILE).max(1)
    }
}

/// What a worker can afford at one moment.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Allowance {
    pub step: StepLimits,
    pub workspace: Bytes,
    pub pages: Pages,
}

/// How a worker divides its memory.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MemoryPlan {
    pub room: Room,
    pub weights: Bytes,
    /// The allocator's rounding, and the page tables of a step.
    pub rounding: Bytes,
    pub margin: Bytes,
    pub page_size: PageSize,
    pub page_bytes: Bytes,
    /// The most that the KV cache may grow to.
    pub pages: Pages,
    /// The longest sequence that is sure to fit.
    pub max_context: Tokens,
    /// The planned step and the leaner ones after it, each with its workspace. Never empty.
    steps: Vec<(StepLimits, Bytes)>,
    /// The most that the weights take while they are loaded.
    pub loading: Bytes,
    /// The layers on the device.
    layers: usize,
    /// The other layers, if there are any. No other field counts them.
    pub host: Option<HostPlan>,
    /// The host memory for images. It is one of the parts only if the host is the device.
    pub images: Bytes,
    on_card: bool,
}

impl MemoryPlan {
    pub fn new(config: &ModelConfig, target: &Target, room: Room) -> Result<Self, Box<DoesNotFit>> {
        let refuse =
            || DoesNotFit { leanest: Self::leanest(config, target, room), ways: ways(config, target, room) };
        Self::fitting(config, target, room).ok_or_else(|| Box::new(refuse()))
    }

    fn fitting(config: &ModelConfig, target: &Target, room: Room) -> Option<Self> {
        let mut plan = Some(Self::leanest(config, target, room)).filter(Self::fits)?;
        let wanted = target.wanted_context(config);
        let (page_size, least) = (plan.page_size, plan.pages);
        let wanted_pages = page_size.pages_for(wanted);
        let affordable = |plan: &Self, free| plan.comfortable_pages(free).min(wanted_pages).max(least);

        // What other processes hold now, even what passed for our overhead, may be ours later.
        let ever = room.limit.saturating_sub(room.overhead.min(CUDA_CONTEXT));
        plan.steps = steps(config, target);
        plan.steps.drain(..plan.choose_step(ever, affordable(&plan, ever)));
        let most = plan.pages_in(ever, plan.workspace()).min(wanted_pages * plan.step().sequences);
        // A token's place in the cache travels to the device as an i32.
        let addressable = Pages(i32::MAX as usize / page_size.get());
        plan.pages = if target.kv_cache.is_some() { least } else { most }.min(addressable);

        // The promise, though, rests only on what is free now.
        plan.max_context = wanted.min(page_size.tokens_in(affordable(&plan, room.free())));
        Some(plan)
    }

    /// The smallest limit at which [`new`](Self::new) succeeds.
    pub fn least_memory(config: &ModelConfig, target: &Target, room: Room) -> Bytes {
        Self::leanest(config, target, room).total()
    }

    pub fn step(&self) -> StepLimits {
        self.steps[0].0
    }

    pub fn workspace(&self) -> Bytes {
        self.steps[0].1
    }

    pub fn kv_cache(&self) -> Bytes {
        self.page_bytes * self.pages.0
    }

    /// One layer of the KV cache, which exists twice while the cache is resized.
    pub fn spare(&self) -> Bytes {
        Bytes(self.kv_cache().0 / self.layers as u64)
    }

    /// All the parts together, or the peak of loading if that is higher.
    pub fn total(&self) -> Bytes {
        let running = self.fixed() + self.workspace() + self.kv_cache() + self.spare();
        self.room.overhead + running.max(self.loading + self.margin)
    }

    /// The most that offloaded layers take of the host's memory.
    pub fn host_total(&self) -> Bytes {
        self.host.as_ref().map_or(Bytes(0), |host| host.total(self.pages))
    }

    /// The most that the worker will use.
    pub fn peak(&self) -> Bytes {
        self.total().min(self.room.limit)
    }

    /// The longest context that `--context` could ask of this memory, at the price of the shortest steps.
    pub fn longest_possible(&self) -> Tokens {
        self.page_size.tokens_in(self.most_pages(self.room.free()))
    }

    /// How many sequences of the longest context run at once without preemption.
    pub fn streams(&self) -> usize {
        (self.pages.0 / self.page_size.pages_for(self.max_context).0).min(self.step().sequences)
    }

    /// The step and the cache that fit when only `free` can be had beyond the overhead.
    /// They are the planned ones unless another process has taken memory.
    pub fn allowance(&self, free: Bytes) -> Allowance {
        let promised = self.page_size.pages_for(self.max_context);
        let kept = if self.most_pages(free) >= promised { promised } else { self.comfortable_pages(free) };
        let (step, workspace) = self.steps[self.choose_step(free, kept)];
        Allowance { step, workspace, pages: self.pages_in(free, workspace).min(self.pages) }
    }

    /// The parts by name, without those that are empty.
    pub fn parts(&self) -> Vec<(&'static str, Bytes)> {
        let running = [
            ("overhead", self.room.overhead),
            ("weights", self.weights),
            ("KV cache", self.kv_cache()),
            ("workspace", self.workspace()),
            ("images", self.images_on_device()),
            ("spare", self.spare()),
            ("rounding", self.rounding),
            ("margin", self.margin),
        ];
        let loading = ("loading", self.total().saturating_sub(running.iter().map(|part| part.1).sum()));
        running.into_iter().chain([loading]).filter(|part| part.1 > Bytes(0)).collect()
    }

    /// The smallest step, and the least context that the target accepts.
    fn leanest(config: &ModelConfig, target: &Target, room: Room) -> Self {
        let (page_size, weights) = (target.backend.page_size(), weights::split(config, target)[0]);
        let layer_page = target.dtype.size() * 2 * config.heads().kv_width() * page_size.get();
        let layers = config.layers.len() - target.host_layers;
        let context = target.context.or(target.kv_cache).unwrap_or(LEAST_CONTEXT).min(config.max_positions);
        let page_tables = Bytes(4) * page_size.pages_for(config.max_positions).0 * CARD_STEPS[0].1;
        let mut steps = steps(config, target);
        Self {
            room,
            weights,
            rounding: if target.on_card() { ALLOCATOR_ROUNDING + page_tables } else { Bytes(0) },
            margin: LEAST_MARGIN + Bytes(weights.0 / 100),
            page_size,
            page_bytes: layer_page * layers,
            host: HostPlan::new(config, target, steps[0].0, layer_page),
            pages: page_size.pages_for(target.kv_cache.unwrap_or(context)),
            max_context: context,
            steps: steps.split_off(steps.len() - 1),
            loading: weights + weights::staging(config, target),
            layers,
            images: target.images(config, room),
            on_card: target.on_card(),
        }
    }

    fn fits(&self) -> bool {
        self.total() <= self.room.available && self.host_total() <= self.host_room()
    }

    fn fixed(&self) -> Bytes {
        self.weights + self.rounding + self.margin + self.images_on_device()
    }

    fn images_on_device(&self) -> Bytes {
        if self.on_card { Bytes(0) } else { self.images }
    }

    /// What the host has for offloaded layers.
    fn host_room(&self) -> Bytes {
        self.room.host.saturating_sub(self.images)
    }

    fn pages_in(&self, free: Bytes, workspace: Bytes) -> Pages {
        let page_and_its_spare = self.page_bytes + Bytes(self.page_bytes.0 / self.layers as u64);
        let pages = Pages((free.saturating_sub(self.fixed() + workspace).0 / page_and_its_spare.0) as usize);
        self.host.as_ref().map_or(pages, |host| host.pages_in(self.host_room()).min(pages))
    }

    /// With the leanest step.
    fn most_pages(&self, free: Bytes) -> Pages {
        self.pages_in(free, self.steps[self.steps.len() - 1].1)
    }

    /// Unless a context is asked for, a tenth of it is given up for longer steps.
    fn comfortable_pages(&self, free: Bytes) -> Pages {
        Pages((self.most_pages(free) * 9).0 / 10)
    }

    /// The longest step that leaves room for `pages`, and takes at most a third of what the weights leave.
    fn choose_step(&self, free: Bytes, pages: Pages) -> usize {
        let suits = |&(_, workspace): &(StepLimits, Bytes)| {
            self.pages_in(free, workspace) >= pages && workspace * 3 <= free.saturating_sub(self.fixed())
        };
        self.steps.iter().position(suits).unwrap_or(self.steps.len() - 1)
    }
}

fn steps(config: &ModelConfig, target: &Target) -> Vec<(StepLimits, Bytes)> {
    let sizes: &[_] = if target.on_card() { &CARD_STEPS } else { &CPU_STEPS };
    let skipped = sizes.partition_point(|size| target.host_layers > 0 && size.0 > CPU_STEPS[0].0);
    let sizes = &sizes[skipped..];
    let fit = sizes.iter().position(|size| target.too_long.is_none_or(|too_long| Tokens(size.0) < too_long));
    let limits = sizes[fit.unwrap_or(sizes.len() - 1)..]
        .iter()
        .map(|&(tokens, sequences)| StepLimits { tokens: Tokens(tokens), sequences });
    let tile = tile_workspace(config, target);
    limits.map(|step| (step, peaks::workspace(config, target, step).max(tile) + target.surplus)).collect()
}

pub fn kv_bytes_per_token(config: &ModelConfig, dtype: Dtype) -> Bytes {
    dtype.size() * config.layers.len() * 2 * config.heads().kv_width()
}

impl fmt::Display for MemoryPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts: Vec<_> = self.parts().into_iter().map(|(name, bytes)| format!("{name} {bytes}")).collect();
        f.write_str(&parts.join(", "))
    }
}
