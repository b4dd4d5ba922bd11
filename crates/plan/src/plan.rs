//! The memory plan: overhead + weights + workspace + KV cache + spare + graphs + rounding + margin
//! ≤ limit, on each of a worker's devices.

use std::fmt;

use plimsoll_kernels::KernelGroup;
use plimsoll_model::config::ModelSpec;
use plimsoll_units::{Bytes, CacheCost, PageSize, Pages, Tokens};

use crate::{
    CacheGroups, DeviceMemory, DeviceShare, HostPlan, Placement, Planner, StepLimits, buffers,
    needs_libtorch,
    steps::{PlannedStep, steps, streams_prompts},
};

/// A model that has no room for this much context does not fit.
const LEAST_CONTEXT: Tokens = Tokens(256);
/// Where grammars share memory with the KV cache, they get this much of the margin, so that they
/// never keep a model from fitting.
pub(crate) const LEAST_GRAMMAR_MEMORY: Bytes = Bytes::mib(32);
/// This keeps the matchers of 512 sequences that follow large schemas.
const MOST_GRAMMAR_MEMORY: Bytes = Bytes::mib(1024);
/// This holds 32,768 tokens of Llama-3-8B.
const USUAL_HOST_CACHE: Bytes = Bytes::mib(4096);
/// llguidance keeps about a dozen tries of the vocabulary, which together take this for each token.
const TRIE_BYTES_PER_TOKEN: Bytes = Bytes(512);
/// A slab of the KV cache is at most this large, unless one page is larger, and has at most this
/// many pages.
const LARGEST_SLAB: Bytes = Bytes::mib(32);
const MOST_SLAB_PAGES: u64 = 16;

/// What a worker can afford at one moment.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Allowance {
    pub step: StepLimits,
    pub workspace: Bytes,
    pub pages: Pages,
}

/// How a worker divides its memory. If it has several GPUs, each size is their sum.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MemoryPlan {
    pub memory: DeviceMemory,
    pub placement: Placement,
    /// What each device holds, from the main one on.
    pub shares: Vec<DeviceShare>,
    pub weights: Bytes,
    /// The allocator's rounding, and the block tables of a step that libtorch runs.
    pub rounding: Bytes,
    /// What the driver takes for CUDA graphs.
    pub graphs: Bytes,
    pub margin: Bytes,
    pub page_size: PageSize,
    /// What one page takes on the device. A page holds the layers of one cache group.
    pub page_bytes: Bytes,
    pub cache_groups: CacheGroups,
    /// The pages that a sequence takes, in all cache groups together.
    pub cache_cost: CacheCost,
    /// The pages in a slab, a power of two, if the KV cache on the device is made of slabs.
    pub slab_pages: Option<Pages>,
    /// The most that the KV cache may grow to.
    pub pages: Pages,
    /// The longest sequence that is sure to fit.
    pub max_context: Tokens,
    /// The planned step and the leaner ones after it, each with its workspace. Never empty.
    steps: Vec<PlannedStep>,
    /// The most that the weights take while they are loaded.
    pub loading: Bytes,
    /// What the host of a GPU keeps of the model, if anything. No other field counts it.
    pub host: Option<HostPlan>,
    /// The host memory for images. It is one of the parts only if the host is the device.
    pub images: Bytes,
    /// The host memory for grammars. Like `images`, it is a part only if the host is the device.
    pub grammars: Bytes,
    /// The part of `grammars` that the token trie takes from the first grammar on.
    pub token_trie: Bytes,
    /// What offloaded layers, images and grammars may take of the host's memory together.
    host_budget: Bytes,
    /// Whether `--host-memory`, and not the host, sets `host_budget`.
    pub(crate) has_host_flag: bool,
    pub(crate) on_gpu: bool,
    /// Whether weights are streamed for a long prompt, and more of them could leave to make room for
    /// that.
    pub(crate) favours_long_steps: bool,
}

impl MemoryPlan {
    /// The best plan for this placement, if even the leanest one fits.
    pub(crate) fn fitting(planner: &Planner, placement: &Placement) -> Option<Self> {
        let Planner { model, target, .. } = *planner;
        let mut plan = Self::leanest(planner, placement);
        if !plan.fits() {
            return None;
        }
        if model.pooler.is_none() {
            plan.grammars = plan.affordable_grammar_memory();
        }
        let wanted = target.wanted_context(model);
        // The context is a promise, so it rests only on what is free now.
        plan.grow(planner, wanted, &plan.free());
        if let Some(tokens) = target.kv_cache {
            let asked = plan.cache_cost.pages_holding(tokens);
            plan.pages = asked.min(plan.addressable_pages());
        }
        Some(plan)
    }

    /// The plan for another placement of the worker that has made the plan `promise`. It need hold
    /// only a short context, and only on a GPU that no other process uses.
    pub(crate) fn beside(promise: &Self, planner: &Planner, placement: &Placement) -> Option<Self> {
        let mut plan = Self::leanest(planner, placement);
        plan.grammars = promise.grammars;
        plan.pages = promise.least_pages(planner.model);
        let ever_free = plan.ever_free();
        if plan.most_pages(&ever_free) < plan.pages || plan.host_needed() > plan.host_available() {
            return None;
        }
        plan.grow(planner, promise.max_context, &ever_free);
        if planner.target.kv_cache.is_some() {
            plan.pages = plan.pages.min(promise.pages);
        }
        Some(plan)
    }

    /// Takes a leanest plan, which fits, to the longest context up to `wanted` that `free` holds,
    /// and to the step and the KV cache that the device could ever hold beside that.
    fn grow(&mut self, planner: &Planner, wanted: Tokens, free: &[Bytes]) {
        let least_pages = self.pages;
        let wanted_pages = self.cache_cost.pages_for(wanted);
        let affordable = |plan: &Self, free: &[Bytes]| {
            plan.comfortable_pages(free)
                .min(wanted_pages)
                .max(least_pages)
        };

        let ever_free = &self.ever_free();
        self.steps = steps(planner, &self.placement);
        let largest_step = self.choose_step(ever_free, affordable(self, ever_free));
        self.steps.drain(..largest_step);

        let usable = wanted_pages * self.step().sequences;
        let pages = self.pages_in(ever_free, self.workspace()).min(usable);
        self.pages = pages.min(self.addressable_pages());
        let longest = self.cache_cost.longest_sequence(affordable(self, free));
        self.max_context = wanted.min(longest);
    }

    /// The KV cache of the smallest working set. An encoder's is its whole context.
    pub(crate) fn least_pages(&self, model: &ModelSpec) -> Pages {
        let context = if model.is_encoder() {
            self.max_context
        } else {
            self.max_context.min(LEAST_CONTEXT)
        };
        self.cache_cost.pages_for(context)
    }

    pub fn step(&self) -> StepLimits {
        self.steps[0].limits
    }

    /// Each device has a workspace of this size.
    pub fn workspace(&self) -> Bytes {
        self.steps[0].workspace
    }

    pub fn kv_cache(&self) -> Bytes {
        self.page_bytes * self.pages.0
    }

    /// The most tokens whose keys and values the KV cache holds in every layer.
    pub fn kv_cache_tokens(&self) -> Tokens {
        self.cache_cost.tokens_in(self.pages)
    }

    /// What the KV cache may take beyond its pages.
    pub fn spare(&self) -> Bytes {
        self.sum(|share| share.spare(self.pages, self.slab_pages))
    }

    /// What tensors could take of each device when the plan was made.
    pub fn free(&self) -> Vec<Bytes> {
        self.shares
            .iter()
            .map(|share| share.memory.free())
            .collect()
    }

    fn ever_free(&self) -> Vec<Bytes> {
        let shares = self.shares.iter();
        shares.map(|share| share.memory.ever_free()).collect()
    }

    fn sum(&self, size_of: impl Fn(&DeviceShare) -> Bytes) -> Bytes {
        self.shares.iter().map(size_of).sum()
    }

    /// The leanest step that holds this many tokens, and is no larger than `allowed`.
    pub fn step_for(&self, tokens: Tokens, allowed: StepLimits) -> StepLimits {
        if tokens >= allowed.tokens {
            return allowed;
        }
        let mut steps = self.steps.iter().map(|step| step.limits);
        steps.rfind(|step| step.tokens >= tokens).unwrap_or(allowed)
    }

    /// All the parts together, or the peak of loading if that is higher.
    pub fn total(&self) -> Bytes {
        self.sum(|share| self.total_of(share))
    }

    fn total_of(&self, share: &DeviceShare) -> Bytes {
        let cache = share.page_bytes * self.pages.0 + share.spare(self.pages, self.slab_pages);
        let running = self.fixed(share) + self.workspace() + cache;
        let whole_margin = share.margin + self.if_on_cpu(self.grammars.min(LEAST_GRAMMAR_MEMORY));
        share.memory.overhead + running.max(share.loading + whole_margin)
    }

    /// What the devices lack for this plan.
    pub(crate) fn missing(&self) -> Bytes {
        self.sum(|share| self.total_of(share).saturating_sub(share.memory.available))
    }

    pub fn offloaded_layers(&self) -> usize {
        self.placement.offloaded_layers()
    }

    /// The most that offloaded layers take of the host's memory.
    pub fn host_total(&self) -> Bytes {
        self.host
            .as_ref()
            .map_or(Bytes(0), |host| host.total(self.pages))
    }

    /// The most that the worker will use of the host's memory. With a GPU, this leaves out the idle
    /// process and the [cached prefixes](Self::host_cache).
    pub fn host_peak(&self) -> Bytes {
        if self.on_gpu {
            self.host_total() + self.images + self.grammars
        } else {
            self.peak()
        }
    }

    /// The host memory for cached prefixes that have left the GPU. They get what `--host-memory`
    /// leaves. Without that flag the host may be shared, so they take only a part of it.
    pub fn host_cache(&self) -> Bytes {
        let left = self.host_memory().saturating_sub(self.host_total());
        match (self.on_gpu, self.has_host_flag) {
            (false, _) => Bytes(0),
            (true, true) => left,
            (true, false) => (left / 4).min(USUAL_HOST_CACHE),
        }
    }

    /// What one page takes over all devices.
    pub fn whole_page_bytes(&self) -> Bytes {
        let on_host = self.host.as_ref().map_or(Bytes(0), |host| host.page_bytes);
        self.page_bytes + on_host
    }

    /// What this much of the host's memory takes of the device's.
    pub fn if_on_cpu(&self, host_bytes: Bytes) -> Bytes {
        if self.on_gpu { Bytes(0) } else { host_bytes }
    }

    /// The most that the worker will use.
    pub fn peak(&self) -> Bytes {
        self.sum(|share| self.total_of(share).min(share.memory.limit))
    }

    /// The longest context that `--context` could ask of this memory, at the price of the shortest
    /// steps.
    pub fn longest_possible(&self) -> Tokens {
        let pages = self.most_pages(&self.free());
        self.cache_cost.longest_sequence(pages)
    }

    /// The most that `--kv-cache-tokens` could ask of this memory.
    pub(crate) fn largest_possible_cache(&self) -> Tokens {
        let pages = self.most_pages(&self.free());
        self.cache_cost.tokens_in(pages)
    }

    /// How many sequences of the longest context run at once without preemption.
    pub fn streams(&self) -> usize {
        self.streams_of(self.max_context)
    }

    pub fn streams_of(&self, length: Tokens) -> usize {
        let pages_each = self.cache_cost.pages_for(length);
        (self.pages.0 / pages_each.0).min(self.step().sequences)
    }

    /// The step and the cache that fit when only `free` can be had of each device, beyond its
    /// overhead. They are the planned ones unless another process has taken memory.
    pub fn allowance(&self, free: &[Bytes]) -> Allowance {
        let promised = self.cache_cost.pages_for(self.max_context);
        let kept = if self.most_pages(free) >= promised {
            promised
        } else {
            self.comfortable_pages(free)
        };
        let PlannedStep {
            limits: step,
            workspace,
        } = self.steps[self.choose_step(free, kept)];
        Allowance {
            step,
            workspace,
            pages: self.pages_in(free, workspace).min(self.pages),
        }
    }

    /// The parts by name, without those that are empty.
    pub fn parts(&self) -> Vec<(&'static str, Bytes)> {
        let running = [
            ("overhead", self.memory.overhead),
            ("weights", self.weights),
            ("KV cache", self.kv_cache()),
            ("workspace", self.workspace() * self.shares.len()),
            ("images", self.if_on_cpu(self.images)),
            ("grammars", self.if_on_cpu(self.grammars)),
            ("spare", self.spare()),
            ("graphs", self.graphs),
            ("rounding", self.rounding),
            ("margin", self.margin),
        ];
        let running_total = running.iter().map(|(_, bytes)| *bytes).sum();
        let loading = ("loading", self.total().saturating_sub(running_total));
        let parts = running.into_iter().chain([loading]);
        parts.filter(|(_, bytes)| *bytes > Bytes(0)).collect()
    }

    /// The plan with the smallest step, and the least context that the target accepts.
    pub(crate) fn leanest(planner: &Planner, placement: &Placement) -> Self {
        let Planner {
            model,
            target,
            memory,
            ..
        } = *planner;
        let page_size = PageSize::DEFAULT;
        let context = target.context_or(LEAST_CONTEXT, model);
        let mut steps = steps(planner, placement);
        let largest_step = steps[0].limits;

        let cache_groups = CacheGroups::new(model, target.dtype, placement);
        let cache_cost = cache_groups.cost();
        let pages = match target.kv_cache {
            Some(tokens) => cache_cost.pages_holding(tokens),
            None => cache_cost.pages_for(context),
        };
        let block_tables = if needs_libtorch(model, target) {
            let longest_table = page_size.pages_for(target.wanted_context(model));
            Bytes(4) * longest_table.0 * largest_step.sequences * cache_groups.num_groups()
        } else {
            Bytes(0)
        };
        let share_of =
            |index| DeviceShare::new(planner, placement, &cache_groups, index, block_tables);
        let shares: Vec<_> = (0..placement.num_devices()).map(share_of).collect();
        let sum = |size_of: fn(&DeviceShare) -> Bytes| shares.iter().map(size_of).sum();
        let page_sizes = shares.iter().map(|share| share.page_bytes.0);
        let pages_in_largest_slab = LARGEST_SLAB.0 / page_sizes.max().unwrap_or(1);
        let slab_pages = Pages(1 << pages_in_largest_slab.clamp(1, MOST_SLAB_PAGES).ilog2());

        let grammars = match model.pooler {
            Some(_) => Bytes(0),
            None => LEAST_GRAMMAR_MEMORY,
        };
        let host_budget = target.host_budget(memory);
        Self {
            memory: planner
                .other_gpus
                .iter()
                .fold(memory, |all, gpu| all.with(gpu.memory)),
            placement: placement.clone(),
            weights: sum(|share| share.weights),
            rounding: sum(|share| share.rounding),
            margin: sum(|share| share.margin),
            loading: sum(|share| share.loading),
            page_bytes: sum(|share| share.page_bytes),
            shares,
            page_size,
            slab_pages: target.runs(KernelGroup::Attention).then_some(slab_pages),
            graphs: buffers::graph_memory(planner, placement, largest_step),
            host: HostPlan::new(planner, placement, largest_step, &cache_groups),
            pages,
            cache_groups,
            cache_cost,
            max_context: context,
            steps: steps.split_off(steps.len() - 1),
            images: target.images(model, memory),
            grammars,
            token_trie: TRIE_BYTES_PER_TOKEN * model.num_logits(),
            host_budget,
            has_host_flag: target.host_memory == Some(host_budget),
            on_gpu: target.on_gpu(),
            favours_long_steps: streams_prompts(model, placement)
                && placement.has_feed_forward_on_gpu(model),
        }
    }

    fn addressable_pages(&self) -> Pages {
        match self.slab_pages {
            Some(slab) => slab * buffers::MAX_SLABS,
            // A token's slot in the cache travels to the device as an i32.
            None => Pages(i32::MAX as usize / self.page_size.get()),
        }
    }

    fn fits(&self) -> bool {
        self.missing() == Bytes(0) && self.host_needed() <= self.host_available()
    }

    pub(crate) fn fixed(&self, share: &DeviceShare) -> Bytes {
        share.weights + self.graphs + share.rounding + share.margin + self.for_requests()
    }

    /// What images and grammars take of the device.
    pub(crate) fn for_requests(&self) -> Bytes {
        self.if_on_cpu(self.images + self.grammars)
    }

    pub(crate) fn leanest_workspace(&self) -> Bytes {
        self.steps[self.steps.len() - 1].workspace
    }

    /// What `free` lacks for the weights, the leanest step and this many pages.
    pub(crate) fn shortfall(&self, free: &[Bytes], pages: Pages) -> Bytes {
        let lacking = |(share, free): (&DeviceShare, &Bytes)| {
            let cache = share.page_bytes * pages.0 + share.spare(pages, self.slab_pages);
            (self.fixed(share) + self.leanest_workspace() + cache).saturating_sub(*free)
        };
        self.shares.iter().zip(free).map(lacking).sum()
    }

    /// Each device's share, and what it leaves of `free` for the workspace and the KV cache.
    fn rooms(&self, free: &[Bytes]) -> impl Iterator<Item = (&DeviceShare, Bytes)> {
        let shares = self.shares.iter().zip(free);
        shares.map(|(share, free)| (share, free.saturating_sub(self.fixed(share))))
    }

    /// What the host has for offloaded layers and grammars.
    pub(crate) fn host_available(&self) -> Bytes {
        self.host_budget.saturating_sub(self.images)
    }

    /// What offloaded layers, if there are any, need of that together with grammars.
    pub(crate) fn host_needed(&self) -> Bytes {
        match self.host {
            Some(_) => self.host_total() + self.grammars,
            None => Bytes(0),
        }
    }

    /// What the host has for offloaded layers alone.
    fn host_memory(&self) -> Bytes {
        self.host_available().saturating_sub(self.grammars)
    }

    /// What grammars get, given that this is the leanest plan. They take up to half of what it
    /// leaves. Where the KV cache wants that memory too, they take only the trie and an eighth.
    fn affordable_grammar_memory(&self) -> Bytes {
        let beside_kv_cache = |spare: Bytes| (self.token_trie + spare / 8).min(spare / 2);
        let share = match &self.host {
            Some(_) => beside_kv_cache(self.host_memory().saturating_sub(self.host_total())),
            None if self.on_gpu => self.host_memory() / 2,
            None => beside_kv_cache(self.memory.available.saturating_sub(self.total())),
        };
        let wanted = LEAST_GRAMMAR_MEMORY + share;
        wanted.min(MOST_GRAMMAR_MEMORY).min(self.host_available())
    }

    fn pages_in(&self, free: &[Bytes], workspace: Bytes) -> Pages {
        let on_each = self
            .rooms(free)
            .map(|(share, room)| share.pages_in(room.saturating_sub(workspace), self.slab_pages));
        let pages = on_each.min().unwrap_or_default();
        match &self.host {
            Some(host) => host.pages_in(self.host_memory()).min(pages),
            None => pages,
        }
    }

    /// The pages that fit beside the leanest step.
    fn most_pages(&self, free: &[Bytes]) -> Pages {
        self.pages_in(free, self.leanest_workspace())
    }

    /// Unless a context is asked for, a tenth of the pages is given up for longer steps. Streamed
    /// weights are copied once for each step, so there a step gets all that it may have.
    fn comfortable_pages(&self, free: &[Bytes]) -> Pages {
        if self.favours_long_steps {
            let longest = self.steps[self.choose_step(free, Pages(0))];
            return self.pages_in(free, longest.workspace);
        }
        Pages((self.most_pages(free) * 9).0 / 10)
    }

    /// The longest step that leaves room for `pages`, and takes at most a third of what the weights
    /// leave.
    fn choose_step(&self, free: &[Bytes], pages: Pages) -> usize {
        let suits = |&PlannedStep { workspace, .. }: &PlannedStep| {
            self.pages_in(free, workspace) >= pages
                && self.rooms(free).all(|(_, room)| workspace * 3 <= room)
        };
        self.steps
            .iter()
            .position(suits)
            .unwrap_or(self.steps.len() - 1)
    }
}

impl fmt::Display for MemoryPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts: Vec<_> = self
            .parts()
            .into_iter()
            .map(|(name, bytes)| format!("{name} {bytes}"))
            .collect();
        f.write_str(&parts.join(", "))
    }
}
