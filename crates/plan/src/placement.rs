//! Which device runs which parts of which layers.

use std::{fmt, ops::Range};

use plimsoll_model::config::ModelSpec;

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
    /// The device of each layer's feed-forward part, which may leave its stage for the host.
    feed_forward_devices: Vec<StageDevice>,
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
        let stages = stages(others, num_layers);
        let device_of_each = |stage: &Stage| vec![stage.device; stage.layers.len()];
        Self {
            feed_forward_devices: stages.iter().flat_map(device_of_each).collect(),
            stages,
        }
    }

    /// Every level of offload, from this placement on, which must have none. Each has one more part
    /// on the host than the level before it.
    ///
    /// Experts go first, because a token reads only a few of them. Dense feed-forward parts follow.
    /// Attention goes last, and takes its KV cache with it. The GPUs of a split model give up their
    /// feed-forward parts in step with each other, and keep their attention.
    pub fn levels(&self, model: &ModelSpec) -> Vec<Self> {
        let num_layers = model.layers.len();
        let mut placement = self.clone();
        let mut levels = vec![placement.clone()];

        let mut order: Vec<usize> = (0..num_layers).collect();
        order.sort_by_key(|&index| {
            let layers = &self.stage_of(index).layers;
            let depth_in_stage = (index - layers.start) * num_layers / layers.len();
            (model.layers[index].experts().is_none(), depth_in_stage)
        });
        for index in order {
            placement.feed_forward_devices[index] = StageDevice::Host;
            levels.push(placement.clone());
        }
        if self.num_devices() == 1 {
            for on_host in 1..=most_layers_before_main(model) {
                placement.stages = stages([(StageDevice::Host, on_host)], num_layers);
                levels.push(placement.clone());
            }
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
        self.stage_of(index).device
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
