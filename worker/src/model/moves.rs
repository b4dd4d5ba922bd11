//! Takes a loaded model from one placement to another.
//!
//! Each backend has its own layout, so a part is not copied across but read from the checkpoint
//! again. All the parts are loaded before any is freed, so a move that fails changes nothing.

use plimsoll_model::{ResolvedModel, config::distinct_ropes};
use plimsoll_plan::{EXPERT_PORTIONS, Placement, StageDevice, experts_in_portions};

use super::{Model, embeddings::Embeddings, layer::LayerCore, loader::Loaders, mlp::Mlp};
use crate::Result;

/// The parts that a placement has elsewhere than a model has them now, each with its layer's index.
struct MovedParts {
    embeddings: Option<Embeddings>,
    cores: Vec<(usize, LayerCore)>,
    mlps: Vec<(usize, Option<Mlp>)>,
}

impl Model {
    pub fn move_to(
        &mut self,
        spec: &ResolvedModel,
        placement: &Placement,
        loaders: Loaders,
    ) -> Result<()> {
        let experts_before: Vec<_> = self
            .layers
            .iter()
            .map(|layer| layer.routed.num_on_device())
            .collect();
        let parts = match self.load_moved_parts(spec, placement, loaders) {
            Ok(parts) => parts,
            Err(error) => {
                for (layer, count) in self.layers.iter_mut().zip(experts_before) {
                    layer.routed.settle(count);
                }
                return Err(error);
            }
        };

        if let Some(embeddings) = parts.embeddings {
            self.embeddings = embeddings;
        }
        for (index, core) in parts.cores {
            self.layers[index].core = core;
        }
        for (index, mlp) in parts.mlps {
            self.layers[index].mlp = mlp;
        }
        for (index, layer) in self.layers.iter_mut().enumerate() {
            layer
                .routed
                .settle(experts_on_device(spec, placement, index));
        }
        self.embedding_stage = placement.embedding_stage(spec);
        self.placement = placement.clone();
        Ok(())
    }

    /// Routed experts are loaded in their places, beside the copies that they replace.
    fn load_moved_parts(
        &mut self,
        spec: &ResolvedModel,
        placement: &Placement,
        loaders: Loaders,
    ) -> Result<MovedParts> {
        let mut parts = MovedParts {
            embeddings: None,
            cores: Vec::new(),
            mlps: Vec::new(),
        };
        let device = placement.embedding_device(spec);
        if device != self.placement.embedding_device(spec) {
            let loaded = Some(&self.embeddings);
            parts.embeddings = Some(Embeddings::load(&loaders.on(device), spec, loaded)?);
        }

        let ropes = distinct_ropes(&spec.layers);
        for (index, layer) in spec.layers.iter().enumerate() {
            let device = placement.layer_device(index);
            if device != self.placement.layer_device(index) {
                let core = LayerCore::load(&loaders.on(device), layer, index, &ropes)?;
                parts.cores.push((index, core));
            }
            let device = placement.mlp_device(index);
            if device != self.placement.mlp_device(index) {
                parts
                    .mlps
                    .push((index, Mlp::load_if_any(&loaders.on(device), layer)?));
            }
        }
        self.load_experts(spec, placement, loaders)?;
        loaders.check_files()?;
        Ok(parts)
    }

    /// Loads the routed experts that each side lacks for a placement. A GPU gets them in the reverse
    /// of the order in which they would leave, so that those which leave together lie side by side.
    pub(super) fn load_experts(
        &mut self,
        spec: &ResolvedModel,
        placement: &Placement,
        loaders: Loaders,
    ) -> Result<()> {
        let layers = spec.layers.iter().enumerate().rev();
        let mixtures: Vec<_> = layers
            .filter_map(|(index, layer)| Some((index, layer.experts()?)))
            .collect();
        for portions in 1..=EXPERT_PORTIONS {
            for &(index, experts) in &mixtures {
                let count = experts_in_portions(experts.routed.len(), portions)
                    .min(experts_on_device(spec, placement, index));
                let loader = loaders.on(placement.layer_device(index));
                self.layers[index]
                    .routed
                    .fill_device(&loader, experts, count)?;
            }
        }
        for (index, experts) in mixtures {
            let count = experts_on_device(spec, placement, index);
            self.layers[index]
                .routed
                .fill_host(&loaders.on(StageDevice::Host), experts, count)?;
        }
        Ok(())
    }

    /// Brings one expert to a GPU, if that is worthwhile, and returns whether it did. The expert
    /// either fills a place that a failed trade has left empty, or takes that of one which is read
    /// less.
    pub fn improve_experts(&mut self, spec: &ResolvedModel, loaders: Loaders) -> Result<bool> {
        let placement = self.placement.clone();
        let has_empty_place = |index: usize| {
            self.layers[index].routed.num_on_device() < experts_on_device(spec, &placement, index)
        };
        if (0..self.layers.len()).any(has_empty_place) {
            self.move_to(spec, &placement, loaders)?;
            return Ok(true);
        }

        let layers = self.layers.iter().zip(&spec.layers).enumerate();
        let trades = layers.filter_map(|(index, (layer, config))| {
            Some((index, config.experts()?, layer.routed.best_trade()?))
        });
        let Some((index, experts, trade)) = trades.max_by_key(|(_, _, trade)| trade.gain) else {
            return Ok(false);
        };
        let device = loaders.on(placement.layer_device(index));
        let host = loaders.on(StageDevice::Host);
        self.layers[index]
            .routed
            .trade(trade, &device, &host, experts)?;
        loaders.check_files()?;
        Ok(true)
    }
}

fn experts_on_device(spec: &ResolvedModel, placement: &Placement, index: usize) -> usize {
    spec.layers[index].num_experts() - placement.experts_on_host(index)
}
