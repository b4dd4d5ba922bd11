//! Where and how a model is to run. `plimsoll plan` and the worker both decide that here.

use plimsoll_kernels::{
    Capability, KernelGroup, KernelGroups,
    sizes::{DELTA_CHUNK, MAX_DELTA_KEY_DIM},
};
use plimsoll_model::{Dtype, ResolvedModel};
use plimsoll_units::{Bytes, Tokens};

use crate::{
    CacheGroups, Placement, needs_libtorch,
    options::{BackendChoice, Offload, PlanOptions},
};

/// The least that a CUDA context takes from a GPU, and what a simulated one takes.
pub const CUDA_CONTEXT: Bytes = Bytes::mib(300);
/// The widest head that the attention kernel is tested with.
const MAX_KERNEL_HEAD_DIM: usize = 512;
/// This is enough to decode a photograph of 100 megapixels while dozens of other images are kept.
const USUAL_IMAGE_MEMORY: Bytes = Bytes::mib(1024);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Processor {
    Card(Capability),
    Cpu { threads: usize },
}

/// The kernels that run a model.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BackendKind {
    Cuda,
    Cpu,
    Portable,
}

/// A device's memory, as a worker finds it at start-up.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DeviceMemory {
    /// The most that the worker may ever use.
    pub limit: Bytes,
    /// What it can use now, which is less while other processes hold memory.
    pub available: Bytes,
    /// The part of that which is gone before anything is loaded: the CUDA context, or the process
    /// itself.
    pub overhead: Bytes,
    /// The part of the overhead that is known to be ours. The rest may be another process's.
    pub least_overhead: Bytes,
    /// What the host of a GPU has for offloaded layers, images and grammars.
    pub host: Bytes,
}

impl DeviceMemory {
    /// A GPU that nothing else uses, in a host with memory enough.
    pub fn on_empty_card(memory: Bytes) -> Self {
        Self {
            limit: memory,
            available: memory,
            overhead: CUDA_CONTEXT,
            least_overhead: CUDA_CONTEXT,
            host: Bytes(u64::MAX),
        }
    }

    /// Two GPUs of one host, taken as one.
    pub(crate) fn with(self, other: Self) -> Self {
        Self {
            limit: self.limit + other.limit,
            available: self.available + other.available,
            overhead: self.overhead + other.overhead,
            least_overhead: self.least_overhead + other.least_overhead,
            host: self.host,
        }
    }

    /// What tensors can take now.
    pub fn free(&self) -> Bytes {
        self.available.saturating_sub(self.overhead)
    }

    /// What tensors could ever take. What other processes hold now, even what has passed for our
    /// overhead, may be ours later.
    pub(crate) fn ever_free(&self) -> Bytes {
        self.limit.saturating_sub(self.least_overhead)
    }
}

/// What the start-up self-check found wrong with the CUDA kernels.
#[derive(Debug, Clone, Copy)]
pub enum KernelFailures {
    /// These kernels gave wrong results. The set may be empty.
    Groups(KernelGroups),
    /// The kernels could not be loaded at all.
    All,
}

/// The device, the kernels and the flags that a model is to run with.
#[derive(Debug, Clone)]
pub struct Target {
    pub processor: Processor,
    pub backend: BackendKind,
    /// Why a GPU gets the portable backend without having asked for it.
    pub kernels_need: Option<String>,
    /// The cuda backend's kernels that a flag or the self-check has turned off.
    pub disabled_kernels: KernelGroups,
    pub dtype: Dtype,
    pub offload: Offload,
    pub kv_cache: Option<Tokens>,
    pub context: Option<Tokens>,
    pub max_sequences: Option<usize>,
    pub max_step_tokens: Option<Tokens>,
    /// The value of `--host-memory`.
    pub host_memory: Option<Bytes>,
    /// The value of `--image-memory`.
    pub image_memory: Option<Bytes>,
}

impl Target {
    /// `stored` is the checkpoint's own type. Fails if the options cannot be honoured with any
    /// amount of memory.
    pub fn new(
        model: &ResolvedModel,
        processor: Processor,
        stored: Dtype,
        options: &PlanOptions,
    ) -> Result<Self, String> {
        let kv_cache = options.kv_cache_tokens.map(|count| Tokens(count.get()));
        let context = options.context.map(|count| Tokens(count.get()));
        if context.or(kv_cache) == Some(Tokens(1)) {
            return Err(
                "a context of 1 token has no room for both a prompt and an answer".to_owned(),
            );
        }
        let max_step_tokens = options.max_num_batched_tokens;
        let max_step_tokens = max_step_tokens.map(|tokens| Tokens(tokens.into()));
        if let Some(context) = context {
            let in_cache = kv_cache.map(|tokens| longest_context_in(tokens, model));
            for (bound, owner) in [
                (Some(model.max_positions), "the model allows"),
                (in_cache, "--kv-cache-tokens holds"),
                (
                    max_step_tokens.filter(|_| model.is_encoder()),
                    "an encoder takes an input in one step, and --max-num-batched-tokens is",
                ),
            ] {
                if let Some(bound) = bound.filter(|bound| *bound < context) {
                    return Err(format!("--context is {context}, but {owner} {bound}"));
                }
            }
        }

        if let Some((images, host)) = options.image_memory.zip(options.host_memory)
            && images > host
        {
            return Err(format!(
                "--image-memory is {images}, but it is a part of --host-memory, which is {host}"
            ));
        }

        let (dtype, kernels_need, fastest) = match processor {
            Processor::Cpu { .. } => (options.dtype.or(stored), None, BackendKind::Cpu),
            Processor::Card(capability) => {
                let dtype = card_dtype(capability, options)?;
                (dtype, kernels_need(dtype, model), BackendKind::Cuda)
            }
        };
        let asked_for_portable = options.backend == BackendChoice::Portable;
        let backend = if asked_for_portable || kernels_need.is_some() {
            BackendKind::Portable
        } else {
            fastest
        };
        let kernels_need = kernels_need.filter(|_| !asked_for_portable);
        let target = Self {
            processor,
            backend,
            kernels_need,
            dtype,
            offload: options.offload,
            kv_cache,
            context,
            disabled_kernels: options.disable_kernels.unwrap_or_default(),
            max_sequences: options.max_num_seqs.map(usize::from),
            max_step_tokens,
            host_memory: options.host_memory,
            image_memory: options.image_memory,
        };
        target.check_kv_cache(model)?;
        Ok(target)
    }

    /// Fails if the model's KV cache is quantised, and attention would run on libtorch, which
    /// reads only floats.
    pub fn check_kv_cache(&self, model: &ResolvedModel) -> Result<(), String> {
        let has_own_attention =
            self.backend == BackendKind::Cpu || self.runs(KernelGroup::Attention);
        if has_own_attention || model.cache_bits().is_none() {
            return Ok(());
        }
        let cause = match &self.kernels_need {
            Some(need) => format!("which need {need}"),
            None => "which a flag or a failed self-check has turned off".to_owned(),
        };
        Err(format!(
            "--kv-cache-dtype needs Plimsoll's attention kernels, {cause}; leave the flag out"
        ))
    }

    /// The target without the CUDA kernels that failed. With none left, it has the portable
    /// backend.
    #[must_use]
    pub fn without(&self, failures: KernelFailures) -> Self {
        if self.backend != BackendKind::Cuda {
            return self.clone();
        }
        let KernelFailures::Groups(failed) = failures else {
            return self.with_backend(BackendKind::Portable);
        };
        let disabled_kernels = self.disabled_kernels.iter().chain(failed.iter()).collect();
        let target = Self {
            disabled_kernels,
            ..self.clone()
        };
        if KernelGroup::all().any(|group| target.runs(group)) {
            target
        } else {
            target.with_backend(BackendKind::Portable)
        }
    }

    #[must_use]
    pub fn with_backend(&self, backend: BackendKind) -> Self {
        Self {
            backend,
            ..self.clone()
        }
    }

    /// The context if memory were no object.
    pub fn wanted_context(&self, model: &ResolvedModel) -> Tokens {
        self.context_or(model.max_positions, model)
    }

    /// The context that the flags ask for, or else `default`, but no more than the model allows.
    /// An encoder's context decides the size of its steps, so memory never shortens it.
    pub(crate) fn context_or(&self, default: Tokens, model: &ResolvedModel) -> Tokens {
        let in_cache = || Some(longest_context_in(self.kv_cache?, model));
        let asked = self.context.or_else(in_cache);
        if model.is_encoder() {
            let bounds = asked.into_iter().chain(self.max_step_tokens);
            return bounds.fold(model.max_positions, Tokens::min);
        }
        asked.unwrap_or(default).min(model.max_positions)
    }

    /// The host memory that offloaded layers, images and grammars may take together.
    pub(super) fn host_budget(&self, memory: DeviceMemory) -> Bytes {
        let host = if self.on_gpu() {
            memory.host
        } else {
            memory.limit
        };
        self.host_memory.map_or(host, |asked| asked.min(host))
    }

    /// The host memory that is set aside for images.
    pub(super) fn images(&self, model: &ResolvedModel, memory: DeviceMemory) -> Bytes {
        let usual = USUAL_IMAGE_MEMORY.min(self.host_budget(memory) / 4);
        model
            .vision
            .as_ref()
            .map_or(Bytes(0), |_| self.image_memory.unwrap_or(usual))
    }

    pub fn on_gpu(&self) -> bool {
        matches!(self.processor, Processor::Card(_))
    }

    /// Whether these kernels of ours do their own work.
    pub fn runs(&self, group: KernelGroup) -> bool {
        self.backend == BackendKind::Cuda && !self.disabled_kernels.contains(group)
    }

    /// A graph holds only our own kernels, so all of a decode step must be theirs, on one GPU.
    pub fn uses_graphs(&self, model: &ResolvedModel, placement: &Placement) -> bool {
        let groups = [
            KernelGroup::Graphs,
            KernelGroup::Matmul,
            KernelGroup::Sample,
        ];
        groups.into_iter().all(|group| self.runs(group))
            && model.pooler.is_none()
            && placement.offloaded_layers() == 0
            && placement.num_devices() == 1
            && !needs_libtorch(model, self)
    }

    /// Where and how the offloaded layers run.
    pub fn host(&self) -> Self {
        let processor = Processor::Cpu {
            threads: std::thread::available_parallelism().map_or(1, usize::from),
        };
        Self {
            processor,
            backend: BackendKind::Cpu,
            kernels_need: None,
            ..self.clone()
        }
    }

    pub(super) fn activation_size(&self) -> Bytes {
        match self.backend {
            BackendKind::Cpu => Dtype::F32.size(),
            BackendKind::Cuda | BackendKind::Portable => self.dtype.size(),
        }
    }

    /// What cuBLAS and cuBLASLt borrow from the allocator for each matmul.
    pub(super) fn cublas_workspace(&self) -> Bytes {
        match self.processor {
            Processor::Card(capability) if capability.major >= 9 => Bytes::mib(33),
            Processor::Card(_) => Bytes::mib(9) + Bytes(128 << 10),
            Processor::Cpu { .. } => Bytes(0),
        }
    }
}

/// The longest sequence that a KV cache of this many tokens holds. It is longer than the cache if
/// layers have sliding windows.
pub(crate) fn longest_context_in(kv_cache: Tokens, model: &ResolvedModel) -> Tokens {
    // The type changes only the pages of recurrent state, which come on top of the tokens'.
    let cost = CacheGroups::of_whole(model, Dtype::F16).cost();
    let in_whole_pages = kv_cache.0 - kv_cache.0 % cost.page_size().get();
    let pages = cost.pages_holding(Tokens(in_whole_pages));
    cost.longest_sequence(pages).max(kv_cache)
}

fn card_dtype(capability: Capability, options: &PlanOptions) -> Result<Dtype, String> {
    if capability < Capability::TURING {
        return Err(format!(
            "the card's compute capability is {capability}, and libtorch needs 7.5"
        ));
    }
    let has_bf16 = capability >= Capability::AMPERE;
    let best = if has_bf16 { Dtype::Bf16 } else { Dtype::F16 };
    match options.dtype.or(best) {
        Dtype::Bf16 if !has_bf16 => Err(format!(
            "bf16 needs compute capability 8.0, and the card has {capability}; use --dtype f16"
        )),
        dtype => Ok(dtype),
    }
}

/// What the CUDA kernels need and do not get from this model, if anything.
fn kernels_need(dtype: Dtype, model: &ResolvedModel) -> Option<String> {
    if dtype == Dtype::F32 {
        return Some("f16 or bf16".to_owned());
    }
    if let Some(heads) = model.delta_heads() {
        let key_dim = heads.key_dim;
        let value_dim = heads.value_dim;
        let fills_tiles = key_dim % DELTA_CHUNK == 0 && value_dim % DELTA_CHUNK == 0;
        if !fills_tiles || key_dim > MAX_DELTA_KEY_DIM {
            return Some(format!(
                "linear attention whose head sizes are multiples of {DELTA_CHUNK}, with keys of at \
                 most {MAX_DELTA_KEY_DIM}, and the model has {key_dim} and {value_dim}"
            ));
        }
    }
    let mut head_dims = model.distinct_heads().into_iter().map(|heads| heads.dim);
    let dim = head_dims.find(|dim| !dim.is_multiple_of(8) || *dim > MAX_KERNEL_HEAD_DIM)?;
    Some(format!(
        "a head size that is a multiple of 8 up to {MAX_KERNEL_HEAD_DIM}, and the model has {dim}"
    ))
}
