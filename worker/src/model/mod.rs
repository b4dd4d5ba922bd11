//! The model, built from the [parts](plimsoll_model::config) that its architecture lists. It knows
//! nothing of requests.

mod embeddings;
mod experts;
mod fused;
mod layer;
mod loader;
mod mixers;
mod mlp;
mod moves;
mod ops;
mod parts;
mod per_layer;
mod pooler;
mod rotary;
mod stepwise;
mod streaming;
mod vision;

use plimsoll_model::{ResolvedModel, config::distinct_ropes, preprocessor::Preprocessor};
use plimsoll_plan::{Placement, StageDevice};
use tch::{Device, Tensor};

use self::{
    embeddings::Embeddings,
    fused::Fused,
    layer::{Layer, LayerCore},
    loader::Loader,
    ops::{Ops, Residual},
    parts::{Linear, Norm},
    pooler::Pooler,
    rotary::Rotary,
    stepwise::{Sequences, Stepwise},
};
pub use self::{
    experts::ExpertReads,
    fused::KernelStep,
    loader::{Loaders, Pause},
    vision::Vision,
};
use crate::{
    Error, Result,
    backend::{AdapterRows, Backend},
    batch::{Batch, Chunk, adapter_rows},
    memory::{KvCache, StageCache},
};

/// The backend that runs a stage, and a step's batches on that backend's device.
pub struct StageInput<'a> {
    pub backend: &'a dyn Backend,
    /// One batch for each cache group.
    pub batches: Vec<Batch>,
}

/// A model whose weights are loaded.
pub struct Model {
    placement: Placement,
    embeddings: Embeddings,
    /// The index of the stage whose device has the embeddings.
    embedding_stage: usize,
    layers: Vec<Layer>,
    /// The tables of each distinct RoPE, on each of the worker's devices and on the host.
    rotaries: Vec<Vec<Rotary>>,
    host_rotaries: Vec<Rotary>,
    norm: Norm,
    /// There is no head of its own if it is tied to `embed_tokens`.
    lm_head: Option<Linear>,
    logit_soft_cap: Option<f32>,
    /// A pooler takes the place of the head.
    pooler: Option<Pooler>,
    pub vision: Option<Vision>,
}

impl Model {
    pub fn load(
        model: &ResolvedModel,
        placement: &Placement,
        preprocessor: Option<Preprocessor>,
        loaders: Loaders,
    ) -> Result<Self> {
        let main = loaders.on(StageDevice::MAIN);
        // A tower and a pooler run on the backend's own operations.
        let backend_loader = Loader {
            target: None,
            ..main
        };
        let vision = match model.vision.as_ref().zip(preprocessor) {
            Some((vision, preprocessor)) => {
                Some(Vision::load(&backend_loader, vision, preprocessor)?)
            }
            None => None,
        };

        let pooler = match &model.pooler {
            Some(pooler) => Some(Pooler::load(&backend_loader, pooler)?),
            None => None,
        };
        let lm_head = if model.tied_embeddings {
            None
        } else {
            Some(Linear::load(&main, &model.lm_head)?)
        };

        let ropes = distinct_ropes(&model.layers);
        // libtorch gives memory back to the driver 20 MiB at a time. Parts that leave the GPU one
        // after another therefore lie side by side, or each would strand memory at both its ends.
        let mut cores = Vec::new();
        for (index, layer) in model.layers.iter().enumerate() {
            let loader = loaders.on(placement.layer_device(index));
            cores.push(LayerCore::load(&loader, layer, index, &ropes)?);
        }
        let mut layers = Vec::new();
        for (index, core) in cores.into_iter().enumerate() {
            let loader = loaders.on(placement.mlp_device(index));
            layers.push(Layer::around(core, &loader, &model.layers[index])?);
        }
        let rotaries_on = |device| -> Result<Vec<_>> {
            ropes.iter().map(|rope| Rotary::new(rope, device)).collect()
        };
        let torch_devices = placement
            .devices()
            .map(|device| loaders.on(device).backend.layout().device);
        let table_loader = loaders.on(placement.embedding_device(model));
        let mut loaded = Self {
            placement: placement.clone(),
            embeddings: Embeddings::load(&table_loader, model, None)?,
            embedding_stage: placement.embedding_stage(model),
            layers,
            rotaries: torch_devices.map(rotaries_on).collect::<Result<_>>()?,
            host_rotaries: rotaries_on(Device::Cpu)?,
            norm: Norm::load(&main, &model.norm)?,
            lm_head,
            logit_soft_cap: model.logit_soft_cap,
            pooler,
            vision,
        };
        loaded.load_experts(model, placement, loaders)?;
        Ok(loaded)
    }

    pub fn expert_reads(&self) -> ExpertReads {
        self.layers.iter().map(|layer| layer.routed.reads()).sum()
    }

    /// Adds the chunks to the cache, and returns `[logit rows, vocabulary]` if there are any such
    /// rows. A model that pools returns `[chunks, dimensions]`.
    ///
    /// `inputs` has an entry for each stage, which is `None` if `kernels` do all of its work.
    /// Those have an entry for each GPU, or none. Each stage runs as many of its layers as the cache
    /// has slots for.
    pub fn forward(
        &self,
        chunks: &[Chunk],
        inputs: &[Option<StageInput>],
        kernels: &[KernelStep],
        cache: &KvCache,
    ) -> Result<Option<Tensor>> {
        let stages = self.placement.stages();
        let adapter_rows = &adapter_rows(chunks);
        let mut stepwise = Vec::new();
        for ((stage, input), cache) in stages.iter().zip(inputs).zip(cache.stages()) {
            stepwise.push(match input {
                Some(input) => Some(self.stepwise(stage.device, input, cache, adapter_rows)?),
                None => None,
            });
        }
        let last = stages.len() - 1;
        let mut fused = Vec::new();
        for ((stage, stepwise), cache) in stages.iter().zip(&stepwise).zip(cache.stages()) {
            let step = match stage.device {
                StageDevice::Own(index) => kernels.get(index),
                StageDevice::Host => None,
            };
            fused.push(step.map(|&step| Fused {
                step,
                adapter_rows,
                rotaries: self.rotaries_on(stage.device),
                slabs: cache.slabs.as_ref(),
                portable: stepwise.as_ref(),
            }));
        }
        let ops_of = |stage: usize| -> Result<&dyn Ops> {
            match (&fused[stage], &stepwise[stage]) {
                (Some(fused), _) => Ok(fused),
                (_, Some(stepwise)) => Ok(stepwise),
                (_, None) => Err(Error::Torch("a step has nothing to run on".to_owned())),
            }
        };

        let embedding_ops = ops_of(self.embedding_stage)?;
        let mut residual = Residual::new(self.embeddings.forward(chunks, embedding_ops)?);
        let mut per_layer_inputs = match &self.embeddings.per_layer {
            Some(embeddings) => Some(embeddings.inputs(chunks, &mut residual, embedding_ops)?),
            None => None,
        };
        let mut previous = self.embedding_stage;
        for (index, stage) in stages.iter().enumerate() {
            // A copy between GPUs goes through the host, because peer access fails on many boards.
            let hand_over = |tensor: Tensor| {
                if index == previous {
                    Ok(tensor)
                } else {
                    tensor.f_to_device(Device::Cpu)
                }
            };
            let ops = ops_of(index)?;
            ops_of(previous)?.finish_adding(&mut residual)?;
            residual = ops.receive(hand_over(residual.hidden)?)?;
            if let Some(inputs) = per_layer_inputs {
                per_layer_inputs = Some(ops.receive_per_layer_inputs(hand_over(inputs)?)?);
            }
            previous = index;
            let layers = &self.layers[stage.layers.clone()];
            for (layer, &slot) in layers.iter().zip(&cache.stages()[index].slots) {
                layer.forward(&mut residual, slot, per_layer_inputs.as_ref(), ops)?;
            }
        }

        let ops = ops_of(last)?;
        if let Some(pooler) = &self.pooler {
            let normed = ops.norm(&mut residual, &self.norm, None)?;
            return pooler.forward(&normed.rows, chunks).map(Some);
        }
        let has_logits = match kernels.first() {
            Some(step) => step.shape.logit_rows > 0,
            None => chunks.iter().any(|chunk| chunk.logit_rows > 0),
        };
        if !has_logits {
            return Ok(None);
        }
        let lm_head = self
            .lm_head
            .as_ref()
            .unwrap_or(&self.embeddings.embed_tokens);
        let normed = ops.final_norm(&mut residual, &self.norm, lm_head)?;
        let logits = ops.linear(lm_head, &normed)?;
        if let Some(cap) = self.logit_soft_cap {
            ops.soft_cap(&logits, cap)?;
        }
        Ok(Some(logits))
    }

    /// What the host must look up for these chunks before a graph can run them, if anything.
    pub fn look_up_per_layer(&self, chunks: &[Chunk]) -> Result<Option<Tensor>> {
        let embeddings = self.embeddings.per_layer.as_ref();
        embeddings
            .map(|embeddings| embeddings.look_up(chunks))
            .transpose()
    }

    fn rotaries_on(&self, device: StageDevice) -> &[Rotary] {
        match device {
            StageDevice::Own(index) => &self.rotaries[index],
            StageDevice::Host => &self.host_rotaries,
        }
    }

    fn stepwise<'a>(
        &self,
        device: StageDevice,
        input: &'a StageInput,
        cache: &'a StageCache,
        adapter_rows: &'a [AdapterRows],
    ) -> Result<Stepwise<'a>> {
        let backend = input.backend;
        let batches = &input.batches;
        let rotaries = self.rotaries_on(device);
        let rotations = rotaries.iter().map(|rotary| rotary.at(&batches[0]));
        let sequences = Sequences {
            backend,
            batches,
            cache,
            rotations: rotations.collect::<Result<_>>()?,
        };
        Ok(Stepwise {
            rowwise: backend.rowwise(),
            adapter_rows,
            sequences: Some(sequences),
        })
    }
}
