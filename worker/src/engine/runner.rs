//! A model on a device, with its KV cache: loads it within a plan, and runs one step at a time.

use std::path::Path;

use anyhow::{Context, ensure};
use plimsoll_plan::{
    config::ModelConfig,
    cost::{MemoryPlan, Target},
    device::{Capability, Dtype},
    headers::Headers,
    options::EngineOptions,
    units::Tokens,
};
use tch::{Kind, Tensor};

use super::sampling::{self, Draw, Pick};
use crate::{
    Result,
    backend::{self, Backend},
    batch::{Batch, Chunk},
    device::Device,
    memory::KvCache,
    model::Llama,
    weights::Weights,
};

pub struct Runner {
    pub device: Device,
    pub config: ModelConfig,
    pub dtype: Dtype,
    pub plan: MemoryPlan,
    backend: Box<dyn Backend>,
    model: Llama,
    cache: KvCache,
}

impl Runner {
    /// A model that cannot fit is refused before any weight is read.
    pub fn load(mut device: Device, folder: &Path, options: &EngineOptions) -> anyhow::Result<Self> {
        let (config, headers) = (ModelConfig::read(folder)?, Headers::read(folder)?);
        let dtype = match device.capability {
            None => options.dtype.or(headers.stored_dtype()),
            Some(capability) if capability >= Capability::AMPERE => options.dtype.or(Dtype::Bf16),
            Some(capability) => {
                let dtype = options.dtype.or(Dtype::F16);
                ensure!(
                    dtype != Dtype::Bf16,
                    "bf16 needs compute capability 8.0, and the card has {capability}; use --dtype f16"
                );
                dtype
            }
        };
        let backend = backend::choose(&device, dtype, config.heads, options.backend)?;
        device.release_cached()?;
        device.remeasure_overhead()?;

        let target = Target {
            on_card: device.is_card(),
            backend: backend.kind(),
            dtype,
            limit: device.limit,
            overhead: device.overhead,
            kv_cache: options.kv_cache_tokens.map(|tokens| Tokens(tokens.get())),
        };
        let plan = MemoryPlan::new(&config, target)
            .with_context(|| format!("too little memory on {}", device.name))?;
        let model = Llama::load(&Weights { headers: &headers, backend: &*backend }, &config)?;
        device.release_cached()?;
        let cache = KvCache::new(config.layers, config.heads, plan.page_size, plan.pages, backend.layout())?;
        Ok(Self { device, config, dtype, plan, backend, model, cache })
    }

    pub fn backend_name(&self) -> String {
        self.backend.name()
    }

    /// One forward pass, and a pick for each draw. Running the same step again is harmless.
    pub fn step(&mut self, chunks: &[Chunk], draws: &[Draw]) -> Result<Vec<Pick>> {
        let vocabulary = self.config.vocab_size;
        if !self.device.is_card() {
            let mut logits = self.logits(chunks)?;
            let rows = logits.chunks_exact_mut(vocabulary).zip(draws);
            return Ok(rows.map(|(logits, draw)| sampling::host::pick(logits, draw)).collect());
        }
        match self.forward(chunks, &sampling::card::settings(draws, vocabulary))? {
            (Some(logits), batch) => sampling::card::pick(&logits, &batch.settings, draws),
            (None, _) => Ok(Vec::new()),
        }
    }

    /// One forward pass, giving `[chunks that want logits, vocabulary]` on the host.
    pub fn logits(&mut self, chunks: &[Chunk]) -> Result<Vec<f32>> {
        let (Some(logits), _) = self.forward(chunks, &[])? else { return Ok(Vec::new()) };
        Ok(logits.f_to_device(tch::Device::Cpu)?.f_to_kind(Kind::Float)?.f_view(-1)?.try_into()?)
    }

    fn forward(&mut self, chunks: &[Chunk], settings: &[f32]) -> Result<(Option<Tensor>, Batch)> {
        let batch = Batch::upload(chunks, settings, self.plan.page_size, self.device.torch())?;
        self.cache.clear_fresh_pages(&batch)?;
        Ok((self.model.forward(&*self.backend, &batch, &self.cache)?, batch))
    }
}
