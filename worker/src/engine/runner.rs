//! A model on a worker's devices, with its KV cache. It runs one step at a time.

use plimsoll_kernels::{Gpu, KernelGroup};
use plimsoll_model::{
    ResolvedModel,
    config::Pooler,
    headers::{FormatSettings, Headers},
    lora::Adapter,
    preprocessor::Preprocessor,
};
use plimsoll_plan::{BackendKind, Measurements, MemoryPlan, StepLimits, Target, WorkerPlan};
use plimsoll_units::{Bytes, Pages};
use tch::{Kind, Tensor};

use super::{
    forward::{Forward, Loaded},
    gpu_step::GpuSteps,
    host_cache::PagedLayers,
    sampling::{self, SampleRequest, SampledToken},
};
use crate::{
    Error, Result,
    backend::{self, Backend},
    batch::Chunk,
    device::{Device, Usage, memory_outside_the_allocator},
    memory::{KvCache, PageMoves},
    model::{ExpertReads, Loaders, Model, Pause},
    weights::{Checkpoint, FileStamps},
};

/// Made by [`start`](super::start).
pub struct Runner {
    pub device: Device,
    pub model: ResolvedModel,
    pub target: Target,
    /// What the start-up probe found, which the plans account for.
    pub measured: Measurements,
    pub plans: WorkerPlan,
    /// The one of `plans` that says where the weights are now.
    pub plan: MemoryPlan,
    /// Only a model that takes images has a preprocessor.
    pub preprocessor: Option<Preprocessor>,
    /// The fingerprint is the same on any worker with the same weights.
    pub fingerprint: u64,
    pub adapters: Vec<Adapter>,
    /// How often the weights have been loaded.
    pub(super) loads: u64,
    pub(super) headers: Headers,
    pub(super) file_stamps: FileStamps,
    /// One for each device. Under the cuda backend, these are portable ones, which do what no
    /// kernel does.
    pub(super) backends: Vec<Box<dyn Backend>>,
    /// The backend of offloaded weights, from the first time that there are any.
    pub(super) host_backend: Option<Box<dyn Backend>>,
    /// What launches the cuda backend's kernels on each GPU. Other backends have none.
    pub(super) gpus: Vec<Box<dyn Gpu>>,
    /// The cuda backend's workspace, from the first step until it is released.
    pub(super) gpu_steps: Option<GpuSteps>,
    /// The size of step that the workspace is allocated for.
    pub(super) step_limits: StepLimits,
    /// This is `None` while the weights are unloaded.
    pub(super) loaded: Option<Loaded>,
    pub(super) cache: KvCache,
}

/// What a step is run with.
struct Ready<'a> {
    forward: Forward<'a>,
    kernels: Option<&'a mut GpuSteps>,
}

impl Runner {
    pub fn backend_name(&self) -> String {
        match self.target.backend {
            BackendKind::Cuda if self.target.disabled_kernels.is_empty() => "cuda".to_owned(),
            BackendKind::Cuda => format!("cuda (without {})", self.target.disabled_kernels),
            _ => self.backends[0].name(),
        }
    }

    pub fn cache(&self) -> &KvCache {
        &self.cache
    }

    /// What the weights take now.
    pub fn weights(&self) -> Bytes {
        self.loaded.as_ref().map_or(Bytes(0), |_| self.plan.weights)
    }

    /// What offloaded layers hold of the host's memory now.
    pub fn offloaded(&self) -> Bytes {
        let weights = match &self.plan.host {
            Some(host) if self.loaded.is_some() => host.weights,
            _ => Bytes(0),
        };
        weights + self.cache.host_bytes()
    }

    /// The use of all devices together.
    pub fn measure(&mut self) -> Result<Usage> {
        Ok(self.measure_each()?.into_iter().sum())
    }

    pub fn measure_each(&mut self) -> Result<Vec<Usage>> {
        self.device.measure(self.weights() + self.cache.bytes())
    }

    pub fn is_loaded(&self) -> bool {
        self.loaded.is_some()
    }

    /// Does nothing if the weights are loaded already. After an error, none of them are.
    pub fn load_weights(&mut self, pause: Pause) -> Result<()> {
        if self.is_loaded() {
            return Ok(());
        }
        self.loaders().check_files()?;
        self.open_host_backend(self.plan.offloaded_layers())?;
        let placement = &self.plan.placement;
        let loaders = Loaders {
            pause,
            ..self.loaders()
        };
        let loaded = Model::load(&self.model, placement, self.preprocessor, loaders);
        self.loaders().check_files()?;
        self.loaded = Some(Loaded::new(loaded?, &self.model, &self.target, placement));
        self.loads += 1;
        self.device.note_peak(self.plan.loading)?;
        self.device.release_cached()
    }

    /// Moves the weights to where another plan has them. If that has other stages, the KV cache
    /// starts again with no pages. After an error, only the workspace is lost.
    pub fn move_to(&mut self, plan: MemoryPlan) -> Result<()> {
        // Graphs hold the addresses of weights.
        self.release_workspace()?;
        self.open_host_backend(plan.offloaded_layers())?;
        let placement = &plan.placement;
        let new_cache = if placement.stages() == self.plan.placement.stages() {
            None
        } else {
            Some(KvCache::new(
                &plan.cache_groups,
                plan.slab_pages,
                self.backends[0].layout(),
            )?)
        };
        self.with_weights(|loaded, runner| {
            let moved = loaded
                .model
                .move_to(&runner.model, placement, runner.loaders());
            runner.loaders().check_files().and(moved)?;
            loaded.uses_graphs = runner.target.uses_graphs(&runner.model, placement);
            Ok(())
        })?;
        if let Some(cache) = new_cache {
            self.cache = cache;
        }
        self.step_limits = plan.step();
        self.plan = plan;
        self.device.release_cached()?;
        self.cap_allocator()
    }

    /// See [`Model::improve_experts`].
    pub fn improve_experts(&mut self) -> Result<bool> {
        self.with_weights(|loaded, runner| {
            loaded
                .model
                .improve_experts(&runner.model, runner.loaders())
        })
    }

    pub fn expert_reads(&self) -> ExpertReads {
        let loaded = self.loaded.as_ref();
        loaded
            .map(|loaded| loaded.model.expert_reads())
            .unwrap_or_default()
    }

    /// Changes the weights, if they are loaded.
    fn with_weights<T: Default>(
        &mut self,
        change: impl FnOnce(&mut Loaded, &Self) -> Result<T>,
    ) -> Result<T> {
        let Some(mut loaded) = self.loaded.take() else {
            return Ok(T::default());
        };
        let outcome = change(&mut loaded, self);
        self.loaded = Some(loaded);
        outcome
    }

    /// The driver takes the graphs' memory outside the allocator, and may take half the margin
    /// later.
    pub(super) fn cap_allocator(&self) -> Result<()> {
        let shares = self.plan.shares.iter();
        let reserved = shares.map(|share| self.plan.graphs + share.margin / 2);
        self.device.cap_allocators(reserved)
    }

    fn open_host_backend(&mut self, offloaded_layers: usize) -> Result<()> {
        if offloaded_layers > 0 && self.host_backend.is_none() {
            let backend = backend::choose(&self.target.host(), tch::Device::Cpu, &self.model)?;
            self.host_backend = Some(backend);
        }
        Ok(())
    }

    pub(super) fn paged_layers(&self) -> PagedLayers<'_> {
        PagedLayers {
            model: &self.model,
            plan: &self.plan,
            cache: &self.cache,
            host_backend: self.host_backend.as_deref(),
            dtype: self.target.dtype,
        }
    }

    fn loaders(&self) -> Loaders<'_> {
        Loaders {
            checkpoint: Checkpoint {
                headers: &self.headers,
                settings: FormatSettings::of(&self.model),
            },
            adapters: &self.adapters,
            may_stream: plimsoll_plan::may_stream(&self.model),
            pause: &|_| Ok(()),
            file_stamps: &self.file_stamps,
            target: &self.target,
            backends: &self.backends,
            host_backend: self.host_backend.as_deref(),
        }
    }

    pub fn unload_weights(&mut self) -> Result<()> {
        self.gpu_steps = None;
        self.loaded = None;
        self.device.release_cached()
    }

    /// No later step may be larger. A workspace of another size is given back, and the next step
    /// allocates the new one.
    pub fn limit_steps(&mut self, limits: StepLimits) -> Result<()> {
        self.step_limits = limits;
        if self
            .gpu_steps
            .as_ref()
            .is_some_and(|steps| steps.limits != limits)
        {
            self.release_workspace()?;
        }
        Ok(())
    }

    pub fn has_workspace(&self) -> bool {
        self.gpu_steps.is_some()
    }

    pub fn release_workspace(&mut self) -> Result<()> {
        self.gpu_steps = None;
        self.device.release_cached()
    }

    /// See [`KvCache::resize`].
    pub fn resize_cache(&mut self, moves: &PageMoves, pages: Pages) -> Result<()> {
        if let Some(steps) = self.gpu_steps.as_mut().filter(|_| !moves.is_empty()) {
            steps.discard_step_ahead();
        }
        self.cache.compact(moves)?;
        self.device.release_cached()?;
        self.cache.resize(pages, || self.device.release_cached())?;
        // On the CPU, this puts the steps to come into the counted peak.
        let with_step = self.weights() + self.cache.bytes() + self.plan.workspace();
        self.device.note_peak(with_step)
    }

    /// A tile's embeddings.
    pub fn encode(&self, pixels: &[u8]) -> Result<Vec<f32>> {
        let vision = self
            .loaded
            .as_ref()
            .and_then(|loaded| loaded.model.vision.as_ref());
        vision
            .ok_or_else(|| Error::Torch("no tower is loaded".to_owned()))?
            .encode(pixels)
    }

    /// Runs one forward pass, and samples a token for each request. Running the same step again is
    /// harmless.
    pub fn step(
        &mut self,
        chunks: &[Chunk],
        requests: &[SampleRequest],
    ) -> Result<Vec<Option<SampledToken>>> {
        self.step_ahead_if(false, chunks, requests)
    }

    /// Like [`step`](Self::step). If `will_repeat`, each sequence is expected to decode its new
    /// token next, and the GPU may start on that.
    pub fn step_ahead_if(
        &mut self,
        will_repeat: bool,
        chunks: &[Chunk],
        requests: &[SampleRequest],
    ) -> Result<Vec<Option<SampledToken>>> {
        if self.target.runs(KernelGroup::Sample)
            && let Ready {
                forward,
                kernels: Some(steps),
            } = self.ready()?
        {
            return steps.step(forward, chunks, requests, will_repeat);
        }
        let Some(logits) = self.forward(chunks)? else {
            return Ok(Vec::new());
        };
        // The host holds one row at a time.
        let mut sampled = Vec::new();
        for (row, request) in (0..).zip(requests) {
            let mut row_logits = on_host(&logits.f_get(row)?)?;
            sampled.push(sampling::cpu::sample(&mut row_logits, request));
        }
        Ok(sampled)
    }

    /// Whether the GPU has started on a decode step that has not been asked for yet.
    pub fn has_step_ahead(&self) -> bool {
        self.gpu_steps
            .as_ref()
            .is_some_and(GpuSteps::has_step_ahead)
    }

    /// One forward pass, giving `[logit rows, vocabulary]` on the host.
    pub fn logits(&mut self, chunks: &[Chunk]) -> Result<Vec<f32>> {
        self.forward(chunks)?
            .map_or(Ok(Vec::new()), |logits| on_host(&logits))
    }

    /// One forward pass of a model that pools, giving a vector for each chunk.
    pub fn pool(&mut self, chunks: &[Chunk]) -> Result<Vec<Vec<f32>>> {
        let numbers = self.logits(chunks)?;
        let dimensions = self.model.pooler.as_ref().map_or(1, Pooler::dimensions);
        Ok(numbers.chunks(dimensions).map(<[f32]>::to_vec).collect())
    }

    /// Builds every graph, which also loads every kernel of a decode step. Returns the driver's
    /// memory that they took.
    pub(super) fn measure_graphs(&mut self) -> Result<Bytes> {
        let Ready {
            forward,
            kernels: Some(steps),
        } = self.ready()?
        else {
            return Ok(Bytes(0));
        };
        if !forward.loaded.uses_graphs {
            return Ok(Bytes(0));
        }
        steps.build_graphs(forward)?;
        let with_graphs = memory_outside_the_allocator(0)?;
        steps.drop_graphs();
        Ok(with_graphs.saturating_sub(memory_outside_the_allocator(0)?))
    }

    fn forward(&mut self, chunks: &[Chunk]) -> Result<Option<Tensor>> {
        match self.ready()? {
            Ready {
                forward,
                kernels: Some(steps),
            } => steps.logits(forward, chunks),
            Ready {
                forward,
                kernels: None,
            } => forward.run(chunks, &[]),
        }
    }

    /// Allocates the cuda backend's workspace if there is none.
    fn ready(&mut self) -> Result<Ready<'_>> {
        let forward = Forward {
            loaded: self
                .loaded
                .as_ref()
                .ok_or_else(|| Error::Torch("the weights are not loaded".to_owned()))?,
            model: &self.model,
            placement: &self.plan.placement,
            target: &self.target,
            cache: &self.cache,
            backends: &self.backends,
            gpus: &self.gpus,
            host_backend: self.host_backend.as_deref(),
        };
        if !self.gpus.is_empty() && self.gpu_steps.is_none() {
            self.gpu_steps = Some(GpuSteps::new(forward, self.step_limits)?);
        }
        Ok(Ready {
            forward,
            kernels: self.gpu_steps.as_mut(),
        })
    }
}

fn on_host(logits: &Tensor) -> Result<Vec<f32>> {
    Ok(logits
        .f_to_device(tch::Device::Cpu)?
        .f_to_kind(Kind::Float)?
        .f_view(-1)?
        .try_into()?)
}
