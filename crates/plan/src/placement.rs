//! Which device runs which parts of which layers.

use std::{fmt, ops::Range};

use plimsoll_model::config::ModelSpec;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StageDevice {
    /// The device that the worker was given: a GPU, or the CPU.
    Main,
    /// The CPU of a worker whose main device is a GPU.
    Host,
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
    /// The device of each layer's feed-forward part, which may leave its stage for the host.
    feed_forward_devices: Vec<StageDevice>,
}

impl Placement {
    /// Every layer runs on the main device.
    pub fn whole(num_layers: usize) -> Self {
        Self {
            stages: stages(0, num_layers),
            feed_forward_devices: vec![StageDevice::Main; num_layers],
        }
    }

    /// Every level of offload, from the [whole](Self::whole) model on. Each has one more part on
    /// the host than the level before it.
    ///
    /// Experts go first, because a token reads only a few of them. Dense feed-forward parts follow.
    /// Attention goes last, and takes its KV cache with it.
    pub fn levels(model: &ModelSpec) -> Vec<Self> {
        let num_layers = model.layers.len();
        let mut placement = Self::whole(num_layers);
        let mut levels = vec![placement.clone()];

        let mut order: Vec<usize> = (0..num_layers).collect();
        order.sort_by_key(|&index| model.layers[index].experts().is_none());
        for index in order {
            placement.feed_forward_devices[index] = StageDevice::Host;
            levels.push(placement.clone());
        }
        for on_host in 1..=most_layers_on_host(model) {
            placement.stages = stages(on_host, num_layers);
            levels.push(placement.clone());
        }
        levels
    }

    /// The placement's index among the [levels](Self::levels).
    pub fn level(&self) -> usize {
        self.offloaded_layers() + self.whole_layers_on_host()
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
        if index < self.whole_layers_on_host() {
            StageDevice::Host
        } else {
            StageDevice::Main
        }
    }

    pub fn feed_forward_device(&self, index: usize) -> StageDevice {
        self.feed_forward_devices[index]
    }

    /// The layers that have any part on the host.
    pub fn offloaded_layers(&self) -> usize {
        let devices = self.feed_forward_devices.iter();
        devices
            .filter(|&&device| device == StageDevice::Host)
            .count()
    }

    /// The layers that are on the host with their mixer and their KV cache.
    pub fn whole_layers_on_host(&self) -> usize {
        self.stages[self.stages.len() - 1].layers.start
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
        let num_layers = self.feed_forward_devices.len();
        match (self.offloaded_layers(), self.whole_layers_on_host()) {
            (0, _) => write!(f, "nothing"),
            (parts, 0) => write!(
                f,
                "the feed-forward weights of {parts} of {num_layers} layers"
            ),
            (_, whole) => write!(
                f,
                "all feed-forward weights, and the rest of {whole} of {num_layers} layers"
            ),
        }
    }
}

/// The first `on_host` layers run on the host.
fn stages(on_host: usize, num_layers: usize) -> Vec<Stage> {
    let mut stages = Vec::new();
    if on_host > 0 {
        stages.push(Stage {
            device: StageDevice::Host,
            layers: 0..on_host,
        });
    }
    stages.push(Stage {
        device: StageDevice::Main,
        layers: on_host..num_layers,
    });
    stages
}

/// The last layer stays on the main device, and so does any layer whose KV cache a later one reads.
fn most_layers_on_host(model: &ModelSpec) -> usize {
    let attentions = model.attentions();
    let sources = attentions.filter_map(|attention| attention.kv_source);
    sources.fold(model.layers.len() - 1, usize::min)
}
