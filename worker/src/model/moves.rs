//! Takes a loaded model from one placement to another.
//!
//! Each backend has its own layout, so a part is not copied across but read from the checkpoint
//! again. All the parts are loaded before any is replaced, so a move that fails changes nothing.

use plimsoll_model::{ResolvedModel, config::distinct_ropes};
use plimsoll_plan::{Placement, StageDevice};

use super::{
    Model,
    embeddings::Embeddings,
    layer::{FeedForwardBlock, MixerBlock},
    loader::Loader,
};
use crate::Result;

/// The parts that a placement has elsewhere than a model has them now, each with its layer's index.
pub struct MovedParts {
    placement: Placement,
    embeddings: Option<Embeddings>,
    mixers: Vec<(usize, MixerBlock)>,
    feed_forwards: Vec<(usize, FeedForwardBlock)>,
}

impl Model {
    pub fn load_moved_parts<'a>(
        &self,
        model: &ResolvedModel,
        placement: &Placement,
        loader_for: impl Fn(StageDevice) -> Loader<'a>,
    ) -> Result<MovedParts> {
        let mut parts = MovedParts {
            placement: placement.clone(),
            embeddings: None,
            mixers: Vec::new(),
            feed_forwards: Vec::new(),
        };
        let device = placement.embedding_device(model);
        if device != self.placement.embedding_device(model) {
            let loaded = Some(&self.embeddings);
            parts.embeddings = Some(Embeddings::load(&loader_for(device), model, loaded)?);
        }

        let ropes = distinct_ropes(&model.layers);
        for (index, layer) in model.layers.iter().enumerate() {
            let device = placement.layer_device(index);
            if device != self.placement.layer_device(index) {
                let block = MixerBlock::load(&loader_for(device), layer, index, &ropes)?;
                parts.mixers.push((index, block));
            }
            let device = placement.feed_forward_device(index);
            if device != self.placement.feed_forward_device(index) {
                let block = FeedForwardBlock::load(&loader_for(device), layer)?;
                parts.feed_forwards.push((index, block));
            }
        }
        Ok(parts)
    }

    /// Frees the parts that these replace.
    pub fn replace_parts(&mut self, model: &ResolvedModel, parts: MovedParts) {
        if let Some(embeddings) = parts.embeddings {
            self.embeddings = embeddings;
        }
        for (index, block) in parts.mixers {
            self.layers[index].mixer = block;
        }
        for (index, block) in parts.feed_forwards {
            self.layers[index].feed_forward = block;
        }
        self.embedding_stage = parts.placement.embedding_stage(model);
        self.placement = parts.placement;
    }
}
