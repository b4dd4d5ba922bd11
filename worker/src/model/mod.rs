//! The model, built from the [parts](plimsoll_model::config) that its architecture lists. It knows
//! nothing of requests.

mod feed_forward;
mod fused;
mod layer;
mod loader;
mod mixers;
mod ops;
mod parts;
mod per_layer;
mod pooler;
mod rotary;
mod stepwise;
mod vision;

use std::ops::Range;

use plimsoll_kernels::ops::TableIndex;
use plimsoll_model::{ResolvedModel, config::distinct_ropes, preprocessor::Preprocessor};
use plimsoll_plan::{Placement, StageDevice};
use tch::Tensor;

use self::{
    fused::Fused,
    layer::Layer,
    ops::{Ops, Residual},
    parts::{AddedTable, Linear, Norm},
    per_layer::PerLayerEmbeddings,
    pooler::Pooler,
    rotary::Rotary,
    stepwise::{Sequences, Stepwise},
};
pub use self::{fused::KernelStep, loader::Loader, vision::Vision};
use crate::{
    Error, Result,
    backend::Backend,
    batch::{Batch, Chunk},
    image::overlapping,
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
    embed_tokens: Linear,
    embedding_multiplier: f32,
    added_tables: Vec<AddedTable>,
    per_layer_embeddings: Option<PerLayerEmbeddings>,
    /// The index of the stage whose device has the embeddings.
    embedding_stage: usize,
    /// One stage for each of the placement's. The last has the norm and the head.
    stages: Vec<LoadedStage>,
    norm: Norm,
    /// There is no head of its own if it is tied to `embed_tokens`.
    lm_head: Option<Linear>,
    logit_soft_cap: Option<f32>,
    /// A pooler takes the place of the head.
    pooler: Option<Pooler>,
    pub vision: Option<Vision>,
}

impl Model {
    pub fn load<'a>(
        model: &ResolvedModel,
        placement: &Placement,
        preprocessor: Option<Preprocessor>,
        loader_for: impl Fn(StageDevice) -> Loader<'a>,
    ) -> Result<Self> {
        let main = loader_for(StageDevice::Main);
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

        let table_loader = loader_for(placement.embedding_device(model));
        let embed_tokens = Linear::load_table(&table_loader, &model.embed_tokens)?;
        let mut added_tables = Vec::new();
        for (table, index) in [
            (&model.embed_token_types, TableIndex::TokenType),
            (&model.embed_positions, TableIndex::Position),
        ] {
            if let Some(table) = table {
                added_tables.push(AddedTable::load(&table_loader, table, index)?);
            }
        }
        let pooler = match &model.pooler {
            Some(pooler) => Some(Pooler::load(&backend_loader, pooler)?),
            None => None,
        };
        let lm_head = if model.tied_embeddings {
            None
        } else {
            Some(Linear::load(&main, &model.lm_head)?)
        };

        // The GPU's weights pass through the host, so they go before the host is filled with its
        // own.
        let mut stages = Vec::new();
        for stage in placement.stages().iter().rev() {
            stages.push(LoadedStage::load(
                &loader_for(stage.device),
                model,
                stage.layers.clone(),
            )?);
        }
        stages.reverse();
        let per_layer_embeddings = match &model.per_layer_embeddings {
            Some(embeddings) => Some(PerLayerEmbeddings::load(&table_loader, embeddings)?),
            None => None,
        };
        Ok(Self {
            embed_tokens,
            embedding_multiplier: model.embedding_multiplier,
            added_tables,
            per_layer_embeddings,
            embedding_stage: placement.embedding_stage(model),
            stages,
            norm: Norm::load(&main, &model.norm)?,
            lm_head,
            logit_soft_cap: model.logit_soft_cap,
            pooler,
            vision,
        })
    }

    /// Adds the chunks to the cache, and returns `[logit rows, vocabulary]` if there are any such
    /// rows. A model that pools returns `[chunks, dimensions]`.
    ///
    /// `inputs` has an entry for each stage, which is `None` if `kernels` do all of its work. Each
    /// stage runs as many of its layers as the cache has slots for.
    pub fn forward(
        &self,
        chunks: &[Chunk],
        inputs: &[Option<StageInput>],
        kernels: Option<KernelStep>,
        cache: &KvCache,
    ) -> Result<Option<Tensor>> {
        let mut stepwise = Vec::new();
        for (index, (stage, input)) in self.stages.iter().zip(inputs).enumerate() {
            stepwise.push(match input {
                Some(input) => Some(stage.stepwise(input, &cache.stages()[index])?),
                None => None,
            });
        }
        let last = self.stages.len() - 1;
        let fused = kernels.map(|step| Fused {
            step,
            rotaries: &self.stages[last].rotaries,
            slabs: cache.slabs(),
            portable: stepwise[last].as_ref(),
        });
        let ops_of = |stage: usize| -> Result<&dyn Ops> {
            match (&fused, &stepwise[stage]) {
                (Some(fused), _) if stage == last => Ok(fused),
                (_, Some(stepwise)) => Ok(stepwise),
                (_, None) => Err(Error::Torch("a step has nothing to run on".to_owned())),
            }
        };

        let embedding_ops = ops_of(self.embedding_stage)?;
        let mut residual = Residual::new(self.embed(chunks, embedding_ops)?);
        let mut per_layer_inputs = match &self.per_layer_embeddings {
            Some(embeddings) => Some(embeddings.inputs(chunks, &mut residual, embedding_ops)?),
            None => None,
        };
        for (index, stage) in self.stages.iter().enumerate() {
            let ops = ops_of(index)?;
            residual = ops.receive(residual.hidden)?;
            if let Some(inputs) = per_layer_inputs {
                per_layer_inputs = Some(ops.receive_per_layer_inputs(inputs)?);
            }
            for (layer, &slot) in stage.layers.iter().zip(&cache.stages()[index].slots) {
                layer.forward(&mut residual, slot, per_layer_inputs.as_ref(), ops)?;
            }
        }

        let ops = ops_of(last)?;
        if let Some(pooler) = &self.pooler {
            let normed = ops.norm(&mut residual, &self.norm, None)?;
            return pooler.forward(&normed.rows, chunks).map(Some);
        }
        let has_logits = match kernels {
            Some(step) => step.shape.logit_rows > 0,
            None => chunks.iter().any(|chunk| chunk.logit_rows > 0),
        };
        if !has_logits {
            return Ok(None);
        }
        let lm_head = self.lm_head.as_ref().unwrap_or(&self.embed_tokens);
        let normed = ops.final_norm(&mut residual, &self.norm, lm_head)?;
        let logits = ops.linear(lm_head, &normed)?;
        if let Some(cap) = self.logit_soft_cap {
            ops.soft_cap(&logits, cap)?;
        }
        Ok(Some(logits))
    }

    /// What the host must look up for these chunks before a graph can run them, if anything.
    pub fn look_up_per_layer(&self, chunks: &[Chunk]) -> Result<Option<Tensor>> {
        let embeddings = self.per_layer_embeddings.as_ref();
        embeddings
            .map(|embeddings| embeddings.look_up(chunks))
            .transpose()
    }

    /// `[tokens, hidden]`, with each tile's embeddings in place of its placeholders'.
    fn embed(&self, chunks: &[Chunk], ops: &dyn Ops) -> Result<Tensor> {
        let mut hidden = ops.embed(&self.embed_tokens, self.embedding_multiplier)?;
        let mut first_row = 0;
        for chunk in chunks {
            let end = chunk.start + chunk.tokens.len();
            for tile in overlapping(chunk.tiles, chunk.start..end) {
                let own = tile.positions.start.max(chunk.start)..tile.positions.end.min(end);
                let row = first_row + own.start - chunk.start;
                hidden
                    .f_narrow(0, row as i64, own.len() as i64)?
                    .f_copy_(&tile.embeddings(&own)?)?;
            }
            first_row += chunk.tokens.len();
        }
        for table in &self.added_tables {
            ops.add_embeddings(&mut hidden, table)?;
        }
        Ok(hidden)
    }
}

/// The layers on one device.
struct LoadedStage {
    layers: Vec<Layer>,
    /// The tables of each distinct RoPE of these layers.
    rotaries: Vec<Rotary>,
}

impl LoadedStage {
    fn load(loader: &Loader, model: &ResolvedModel, indices: Range<usize>) -> Result<Self> {
        let device = loader.backend.layout().device;
        let ropes = distinct_ropes(&model.layers[indices.clone()]);
        let rotaries = ropes.iter().map(|rope| Rotary::new(rope, device));
        let layers = indices.map(|index| Layer::load(loader, &model.layers[index], index, &ropes));
        Ok(Self {
            rotaries: rotaries.collect::<Result<_>>()?,
            layers: layers.collect::<Result<_>>()?,
        })
    }

    fn stepwise<'a>(&self, input: &'a StageInput, cache: &'a StageCache) -> Result<Stepwise<'a>> {
        let backend = input.backend;
        let batches = &input.batches;
        let rotations = self.rotaries.iter().map(|rotary| rotary.at(&batches[0]));
        let sequences = Sequences {
            backend,
            batches,
            cache,
            rotations: rotations.collect::<Result<_>>()?,
        };
        Ok(Stepwise {
            rowwise: backend.rowwise(),
            sequences: Some(sequences),
        })
    }
}
