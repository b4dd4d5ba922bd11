//! A model on a device, with its KV cache. It runs one step at a time.

use plimsoll_plan::{
    config::ModelConfig,
    cost::MemoryPlan,
    device::Dtype,
    headers::Headers,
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
    model::Llama,
    weights::Weights,
};

/// Made by [`start`](super::start).
pub struct Runner {
    pub device: Device,
    pub config: ModelConfig,
    pub dtype: Dtype,
    pub plan: MemoryPlan,
    pub(super) headers: Headers,
    pub(super) backend: Box<dyn Backend>,
    /// `None` while the weights are unloaded.
    pub(super) model: Option<Llama>,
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

    pub fn measure(&mut self) -> Result<Usage> {
        self.device.measure(self.weights() + self.cache.bytes())
    }

    /// Does nothing if they are loaded. After an error, none of them are.
    pub fn load_weights(&mut self) -> Result<()> {
        if self.model.is_none() {
            self.model = Some(Llama::load(
                &Weights { headers: &self.headers, backend: &*self.backend },
                &self.config,
            )?);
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
        self.cache.clear_fresh_pages(&batch)?;
        Ok((model.forward(&*self.backend, &batch, &self.cache)?, batch))
    }
}
