//! Which device runs which parts of which layers.

use std::{fmt, ops::Range};

use plimsoll_model::config::{Layer, ModelSpec};

/// A layer's routed experts leave its GPU in this many portions.
pub const EXPERT_PORTIONS: usize = 8;

/// How many of a layer's experts stay on its GPU while it keeps this many of their portions.
pub fn experts_in_portions(num_experts: usize, portions: usize) -> usize {
    num_experts * portions / EXPERT_PORTIONS
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StageDevice {
    /// One of the devices that the worker was given, by its index: a GPU, or the CPU.
    Own(usize),
    /// The CPU of a worker that has GPUs.
    Host,
}

impl StageDevice {
    /// A worker's only device, unless its model is split over several GPUs.
    pub const MAIN: Self = Self::Own(0);
}

/// Consecutive layers that run on one device.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Stage {
    pub device: StageDevice,
    pub layers: Range<usize>,
}

/// Where a model's weights are.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Placement {
    /// The stages in the order in which they run. The last is on the main device, which also has
    /// the final norm, the head and any vision tower.
    stages: Vec<Stage>,
    /// What each layer has on the host of its feed-forward weights, whatever its stage.
    offloaded: Vec<Offloaded>,
    level: usize,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
struct Offloaded {
    /// A worker chooses for itself which of the routed experts these are.
    experts: usize,
    /// This is the layer's [dense MLP](Layer::mlp).
    mlp: bool,
}

impl Placement {
    /// Every layer runs on the main device.
    pub fn whole(num_layers: usize) -> Self {
        Self::split(num_layers, &[])
    }

    /// The worker's other GPUs run the first layers, this many each, and the main one the rest.
    pub fn split(num_layers: usize, on_other_gpus: &[usize]) -> Self {
        let others = (1..)
            .map(StageDevice::Own)
            .zip(on_other_gpus.iter().copied());
        Self {
            stages: stages(others, num_layers),
            offloaded: vec![Offloaded::default(); num_layers],
            level: 0,
        }
    }

    /// Every level of offload, from this placement on, which must have none. Each has about one
    /// layer's part more on the host than the level before it.
    ///
    /// Routed experts go first, because a token reads only a few of them. They go from all layers
    /// alike, so that each keeps its most used ones for as long as it can. Dense MLPs follow.
    /// Attention goes last, and takes its KV cache with it. The GPUs of a split model give up their
    /// feed-forward weights in step with each other, and keep their attention.
    pub fn levels(&self, model: &ModelSpec) -> Vec<Self> {
        let num_layers = model.layers.len();
        let mut order: Vec<usize> = (0..num_layers).collect();
        order.sort_by_key(|&index| {
            let layers = &self.stage_of(index).layers;
            (index - layers.start) * num_layers / layers.len()
        });

        let mut placement = self.clone();
        let mut levels = vec![placement.clone()];
        for portions in leaving_experts(model, &order).chunks(EXPERT_PORTIONS) {
            for &(index, on_host) in portions {
                placement.offloaded[index].experts = on_host;
            }
            levels.push(placement.clone());
        }
        for index in order {
            if model.layers[index].mlp().is_some() {
                placement.offloaded[index].mlp = true;
                levels.push(placement.clone());
            }
        }
        if self.num_devices() == 1 {
            for on_host in 1..=most_layers_before_main(model) {
                placement.stages = stages([(StageDevice::Host, on_host)], num_layers);
                levels.push(placement.clone());
            }
        }
        levels.dedup();
        for (level, placement) in levels.iter_mut().enumerate() {
            placement.level = level;
        }
        levels
    }

    /// How many devices of its own the worker has.
    pub fn num_devices(&self) -> usize {
        let stages = self.stages.iter();
        stages
            .filter(|stage| stage.device != StageDevice::Host)
            .count()
    }

    pub fn devices(&self) -> impl Iterator<Item = StageDevice> + use<> {
        (0..self.num_devices()).map(StageDevice::Own)
    }

    /// How many layers each of those devices runs.
    pub fn layers_per_device(&self) -> Vec<usize> {
        let count = |device| self.layers_on(device).count();
        self.devices().map(count).collect()
    }

    fn stage_of(&self, layer: usize) -> &Stage {
        &self.stages[self
            .stages
            .partition_point(|stage| stage.layers.end <= layer)]
    }

    /// The placement's index among the [levels](Self::levels).
    pub fn level(&self) -> usize {
        self.level
    }

    pub fn stages(&self) -> &[Stage] {
        &self.stages
    }

    /// The indices of the layers that run on this device.
    pub fn layers_on(&self, device: StageDevice) -> impl Iterator<Item = usize> {
        let stages = self
            .stages
            .iter()
            .filter(move |stage| stage.device == device);
        stages.flat_map(|stage| stage.layers.clone())
    }

    /// The device of a layer's mixer and of its KV cache.
    pub fn layer_device(&self, index: usize) -> StageDevice {
        self.stage_of(index).device
    }

    /// The device of a layer's dense MLP, if it has one.
    pub fn mlp_device(&self, index: usize) -> StageDevice {
        if self.offloaded[index].mlp {
            StageDevice::Host
        } else {
            self.layer_device(index)
        }
    }

    /// How many of a layer's routed experts are on the host.
    pub fn experts_on_host(&self, index: usize) -> usize {
        self.offloaded[index].experts
    }

    /// The routed experts on the host, over all layers.
    pub fn offloaded_experts(&self) -> usize {
        self.offloaded.iter().map(|layer| layer.experts).sum()
    }

    /// The layers that have any part on the host.
    pub fn offloaded_layers(&self) -> usize {
        let layers = self.offloaded.iter();
        layers
            .filter(|layer| layer.mlp || layer.experts > 0)
            .count()
    }

    /// Whether a GPU still has feed-forward weights that it could give up.
    pub(crate) fn has_feed_forward_on_gpu(&self, model: &ModelSpec) -> bool {
        let has_any = |(layer, offloaded): (&Layer, &Offloaded)| {
            offloaded.experts < layer.num_experts() || (layer.mlp().is_some() && !offloaded.mlp)
        };
        model.layers.iter().zip(&self.offloaded).any(has_any)
    }

    /// The layers that are on the host with their mixer and their KV cache.
    pub fn whole_layers_on_host(&self) -> usize {
        self.layers_on(StageDevice::Host).count()
    }

    /// The index of the stage that has the embeddings. They go with the first layer, unless they
    /// are tied to the head.
    pub fn embedding_stage(&self, model: &ModelSpec) -> usize {
        if model.tied_embeddings {
            self.stages.len() - 1
        } else {
            0
        }
    }

    pub fn embedding_device(&self, model: &ModelSpec) -> StageDevice {
        self.stages[self.embedding_stage(model)].device
    }
}

/// Says what is on the host.
impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let num_layers = self.offloaded.len();
        let mlps = self.offloaded.iter().filter(|layer| layer.mlp).count();
        match (self.offloaded_experts(), mlps, self.whole_layers_on_host()) {
            (0, 0, 0) => write!(f, "nothing"),
            (0, _, 0) => write!(
                f,
                "the feed-forward weights of {mlps} of {num_layers} layers"
            ),
            (experts, 0, 0) => write!(f, "{experts} routed experts"),
            (_, _, 0) => write!(
                f,
                "all routed experts, and the dense MLPs of {mlps} of {num_layers} layers"
            ),
            (_, _, whole) => write!(
                f,
                "all feed-forward weights, and the rest of {whole} of {num_layers} layers"
            ),
        }
    }
}

/// Each portion of experts in the order of leaving, as its layer's index and the number of that
/// layer's experts that are on the host afterwards.
fn leaving_experts(model: &ModelSpec, order: &[usize]) -> Vec<(usize, usize)> {
    let mut leaving = Vec::new();
    for portions in (0..EXPERT_PORTIONS).rev() {
        for &index in order {
            let all = model.layers[index].num_experts();
            if all > 0 {
                leaving.push((index, all - experts_in_portions(all, portions)));
            }
        }
    }
    leaving
}

/// These devices run the first layers, this many each, and the main device the rest.
fn stages(
    earlier: impl IntoIterator<Item = (StageDevice, usize)>,
    num_layers: usize,
) -> Vec<Stage> {
    let mut stages = Vec::new();
    let mut start = 0;
    for (device, count) in earlier {
        let layers = start..start + count;
        start = layers.end;
        stages.push(Stage { device, layers });
    }
    stages.push(Stage {
        device: StageDevice::MAIN,
        layers: start..num_layers,
    });
    stages
}

/// The last layer stays on the main device, and so does any layer whose KV cache a later one reads.
pub(crate) fn most_layers_before_main(model: &ModelSpec) -> usize {
    let attentions = model.attentions();
    let sources = attentions.filter_map(|attention| attention.kv_source);
    sources.fold(model.layers.len() - 1, usize::min)
}
