//! A model on a device, with its KV cache. It runs one step at a time.

use plimsoll_plan::{
    config::ModelConfig,
    cost::{MemoryPlan, Target},
    headers::Headers,
    preprocessor::Preprocessor,
    units::{Bytes, Pages},
};
use tch::{Kind, Tensor};

use super::sampling::{self, Draw, Pick};
use crate::{
    Error, Result,
    backend::Backend,
    batch::{Batch, Chunk},
    device::{Device, Usage},
    memory::{KvCache, Moves},
    model::{Model, Site},
    weights::Weights,
};

/// Made by [`start`](super::start).
pub struct Runner {
    pub device: Device,
    pub config: ModelConfig,
    pub target: Target,
    pub plan: MemoryPlan,
    /// Set if the model takes images.
    pub preprocessor: Option<Preprocessor>,
    /// The same on any worker with the same weights.
    pub fingerprint: u64,
    pub(super) headers: Headers,
    pub(super) backend: Box<dyn Backend>,
    /// For offloaded layers, if there are any.
    pub(super) host_backend: Option<Box<dyn Backend>>,
    /// `None` while the weights are unloaded.
    pub(super) model: Option<Model>,
    pub(super) cache: KvCache,
}

impl Runner {
    pub fn backend_name(&self) -> String {
        self.backend.name()
    }

    pub fn cache(&self) -> &KvCache {
        &self.cache
    }

    /// What the weights take now.
    pub fn weights(&self) -> Bytes {
        self.model.as_ref().map_or(Bytes(0), |_| self.plan.weights)
    }

    /// What offloaded layers hold of the host's memory now.
    pub fn offloaded(&self) -> Bytes {
        let weights = self.model.as_ref().and(self.plan.host.as_ref()).map(|host| host.weights);
        weights.unwrap_or_default() + self.cache.host_bytes()
    }

    /// The main backend, and the host's, which is the same one if nothing is offloaded.
    fn backends(&self) -> [&dyn Backend; 2] {
        [&*self.backend, self.host_backend.as_deref().unwrap_or(&*self.backend)]
    }

    pub fn measure(&mut self) -> Result<Usage> {
        self.device.measure(self.weights() + self.cache.bytes())
    }

    /// Does nothing if they are loaded. After an error, none of them are.
    pub fn load_weights(&mut self) -> Result<()> {
        if self.model.is_none() {
            let [main, host] = self.backends().map(|backend| Weights {
                headers: &self.headers,
                format: self.config.format,
                backend,
            });
            self.model = Some(Model::load(&main, &host, &self.config, &self.target, self.preprocessor)?);
            self.device.measure(self.plan.loading)?;
            self.device.release_cached()?;
        }
        Ok(())
    }

    pub fn unload_weights(&mut self) -> Result<()> {
        self.model = None;
        self.device.release_cached()
    }

    /// See [`KvCache::resize`].
    pub fn resize_cache(&mut self, moves: &Moves, pages: Pages) -> Result<()> {
        self.cache.compact(moves)?;
        self.device.release_cached()?;
        self.cache.resize(pages, || self.device.release_cached())?;
        // On the CPU, this puts the steps to come into the counted peak.
        self.device.measure(self.weights() + self.cache.bytes() + self.plan.workspace()).map(drop)
    }

    /// A tile's embeddings.
    pub fn encode(&self, pixels: &[u8]) -> Result<Vec<f32>> {
        let vision = self.model.as_ref().and_then(|model| model.vision.as_ref());
        vision.ok_or_else(|| Error::Torch("no tower is loaded".to_owned()))?.encode(pixels)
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

    /// One forward pass, giving `[logit rows, vocabulary]` on the host.
    pub fn logits(&mut self, chunks: &[Chunk]) -> Result<Vec<f32>> {
        let (Some(logits), _) = self.forward(chunks, &[])? else { return Ok(Vec::new()) };
        Ok(logits.f_to_device(tch::Device::Cpu)?.f_to_kind(Kind::Float)?.f_view(-1)?.try_into()?)
    }

    fn forward(&mut self, chunks: &[Chunk], settings: &[f32]) -> Result<(Option<Tensor>, Batch)> {
        let model =
            self.model.as_ref().ok_or_else(|| Error::Torch("the weights are not loaded".to_owned()))?;
        let batch = Batch::upload(chunks, settings, self.plan.page_size, self.device.torch())?;
        let on_host = self
            .host_backend
            .as_ref()
            .map(|_| Batch::upload(chunks, &[], self.plan.page_size, tch::Device::Cpu))
            .transpose()?;
        on_host.iter().chain([&batch]).try_for_each(|batch| self.cache.clear_fresh_pages(batch))?;
        let [main, host] = self.backends();
        let host = Site { backend: host, batch: on_host.as_ref().unwrap_or(&batch) };
        Ok((model.forward(Site { backend: main, batch: &batch }, host, &self.cache)?, batch))
    }
}
