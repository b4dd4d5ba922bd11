//! The memory plan: overhead + weights + workspace + KV cache + margin ≤ limit.

use std::fmt;

use crate::{
    config::ModelConfig,
    device::Dtype,
    units::{Bytes, PageSize, Pages, Tokens},
};

/// The portable backend scores at most this many queries at once...
pub const PORTABLE_QUERY_BLOCK: usize = 128;
/// ...against at most this many keys.
pub const PORTABLE_KEY_BLOCK: usize = 1024;

/// Step sizes to try, as (tokens, sequences), from the fastest to the leanest.
const CARD_STEPS: [(usize, usize); 6] = [(2048, 128), (1024, 64), (512, 32), (256, 16), (128, 8), (32, 2)];
/// On the CPU a longer step is no faster, and keeps running streams waiting.
const CPU_STEPS: [(usize, usize); 3] = [(256, 64), (128, 16), (32, 2)];

/// Bytes per logit at the peak of sampling on a card, which is inside libtorch's sort.
const CARD_BYTES_PER_LOGIT: Bytes = Bytes(56);
/// cuBLAS's workspace on the cards where it is largest.
const CUBLAS_WORKSPACE: Bytes = Bytes::mib(33);
/// Covers the allocator's rounding, and kernels that the driver loads late.
const LEAST_MARGIN: Bytes = Bytes::mib(64);

/// The kernels that run a model.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BackendKind {
    Cuda,
    Cpu,
    Portable,
}

impl BackendKind {
    pub fn page_size(self) -> PageSize {
        if self == Self::Cuda { PageSize::FLASH } else { PageSize::SMALL }
    }
}

/// Where and how a model is to run.
#[derive(Debug, Clone, Copy)]
pub struct Target {
    pub on_card: bool,
    pub backend: BackendKind,
    pub dtype: Dtype,
    /// The most that the worker may use.
    pub limit: Bytes,
    /// What it uses before loading anything: the CUDA context.
    pub overhead: Bytes,
    /// A KV cache size that the operator asked for.
    pub kv_cache: Option<Tokens>,
}

/// The most that one step may hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StepLimits {
    pub tokens: Tokens,
    /// At most `tokens`, so that every decoding sequence moves in every step.
    pub sequences: usize,
}

/// How a worker divides its memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MemoryPlan {
    pub limit: Bytes,
    pub overhead: Bytes,
    pub weights: Bytes,
    pub workspace: Bytes,
    pub margin: Bytes,
    pub step: StepLimits,
    pub page_size: PageSize,
    pub page_bytes: Bytes,
    pub pages: Pages,
    /// The longest sequence that both the model and the KV cache can hold.
    pub max_context: Tokens,
}

/// The leanest plan is over the limit.
#[derive(Debug, thiserror::Error)]
#[error("the model needs {} ({leanest}), but the limit is {}; {advice}", leanest.peak(), leanest.limit)]
pub struct DoesNotFit {
    pub leanest: MemoryPlan,
    advice: String,
}

impl MemoryPlan {
    pub fn new(config: &ModelConfig, target: Target) -> Result<Self, Box<DoesNotFit>> {
        let steps: &[_] = if target.on_card { &CARD_STEPS } else { &CPU_STEPS };
        let plan = |(tokens, sequences)| {
            Self::with_step(config, target, StepLimits { tokens: Tokens(tokens), sequences })
        };
        // A long step is not worth a short context.
        let balanced = |plan: &Self| {
            let spare = plan.limit.saturating_sub(plan.overhead + plan.weights + plan.margin);
            plan.peak() <= plan.limit && (target.kv_cache.is_some() || plan.workspace * 3 <= spare)
        };
        let chosen =
            steps.iter().copied().map(plan).find(balanced).unwrap_or_else(|| plan(steps[steps.len() - 1]));
        if chosen.peak() <= chosen.limit {
            return Ok(chosen);
        }
        let advice = match chosen.page_size.tokens_in(chosen.pages_that_fit()) {
            Tokens(0) if target.dtype == Dtype::F32 => {
                "try --dtype f16, a smaller model or more memory".to_owned()
            }
            Tokens(0) => "use a smaller model or more memory".to_owned(),
            Tokens(most) => format!("--kv-cache-tokens {most} would fit"),
        };
        Err(Box::new(DoesNotFit { leanest: chosen, advice }))
    }

    pub fn kv_cache(&self) -> Bytes {
        self.page_bytes * self.pages.0
    }

    /// The most that the worker will use.
    pub fn peak(&self) -> Bytes {
        self.all_but_kv_cache() + self.kv_cache()
    }

    fn with_step(config: &ModelConfig, target: Target, step: StepLimits) -> Self {
        let page_size = target.backend.page_size();
        let mut plan = Self {
            limit: target.limit,
            overhead: target.overhead,
            weights: target.dtype.size() * config.parameters(),
            workspace: workspace(config, target, step),
            margin: LEAST_MARGIN.max(Bytes(target.limit.0 / 50)),
            step,
            page_size,
            page_bytes: kv_bytes_per_token(config, target.dtype) * page_size.get(),
            pages: Pages(0),
            max_context: Tokens(0),
        };
        let usable = page_size.pages_for(config.max_positions) * step.sequences;
        // A token's place in the cache travels to the device as an i32.
        let addressable = Pages(i32::MAX as usize / page_size.get());
        let automatic = plan.pages_that_fit().clamp(Pages(1), usable);
        plan.pages = target.kv_cache.map_or(automatic, |tokens| page_size.pages_for(tokens)).min(addressable);
        plan.max_context =
            config.max_positions.min(target.kv_cache.unwrap_or(page_size.tokens_in(plan.pages)));
        plan
    }

    fn all_but_kv_cache(&self) -> Bytes {
        self.overhead + self.weights + self.workspace + self.margin
    }

    fn pages_that_fit(&self) -> Pages {
        Pages((self.limit.saturating_sub(self.all_but_kv_cache()).0 / self.page_bytes.0) as usize)
    }
}

impl fmt::Display for MemoryPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tokens = self.page_size.tokens_in(self.pages);
        write!(f, "weights {}, KV cache {} for {tokens}, ", self.weights, self.kv_cache())?;
        write!(f, "workspace {}, margin {}", self.workspace, self.margin)?;
        if self.overhead > Bytes(0) { write!(f, ", CUDA context {}", self.overhead) } else { Ok(()) }
    }
}

pub fn kv_bytes_per_token(config: &ModelConfig, dtype: Dtype) -> Bytes {
    dtype.size() * config.layers * 2 * config.heads.kv_width()
}

/// An upper bound on the temporaries of one step.
fn workspace(config: &ModelConfig, target: Target, step: StepLimits) -> Bytes {
    let heads = config.heads;
    let f32_size = Dtype::F32.size();
    let activation = if target.backend == BackendKind::Cpu { f32_size } else { target.dtype.size() };
    // The projections, their swapped halves, and their rotation in f32.
    let attention = 4 * heads.qkv_width();
    let mlp = 3 * config.intermediate_size;
    let residual_and_angles = f32_size * (2 * config.hidden_size + 4 * heads.dim);
    let per_token = activation * (2 * config.hidden_size + attention.max(mlp)) + residual_and_angles;

    let per_logit = if target.on_card { CARD_BYTES_PER_LOGIT } else { f32_size * 2 };
    let blocks = match target.backend {
        BackendKind::Portable => {
            let queries = PORTABLE_QUERY_BLOCK.min(step.tokens.0);
            let scores = f32_size * heads.query * queries * (PORTABLE_KEY_BLOCK + 4 * heads.dim);
            scores + f32_size * 5 * heads.kv_width() * PORTABLE_KEY_BLOCK
        }
        BackendKind::Cuda | BackendKind::Cpu => Bytes(0),
    };
    let cublas = if target.on_card { CUBLAS_WORKSPACE } else { Bytes(0) };
    per_token * step.tokens.0 + per_logit * config.vocab_size * step.sequences + blocks + cublas
}
