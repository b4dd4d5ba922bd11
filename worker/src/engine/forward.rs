//! One forward pass, on whichever of the kernels, the devices' backends and the host's backend it needs.

use plimsoll_kernels::Gpu;
use plimsoll_model::ResolvedModel;
use plimsoll_plan::{Placement, StageDevice, Target, needs_libtorch};
use tch::Tensor;

use crate::{
    Result,
    backend::Backend,
    batch::{Batch, Chunk},
    memory::KvCache,
    model::{KernelStep, Model, StageInput},
};

/// A model's weights, and what follows from the kernels that they are laid out for.
pub(super) struct Loaded {
    pub model: Model,
    needs_libtorch: bool,
    pub uses_graphs: bool,
}

impl Loaded {
    pub fn new(model: Model, spec: &ResolvedModel, target: &Target, placement: &Placement) -> Self {
        Self {
            model,
            needs_libtorch: needs_libtorch(spec, target),
            uses_graphs: target.uses_graphs(spec, placement),
        }
    }
}

/// A loaded model, with all that a step needs beside it.
#[derive(Clone, Copy)]
pub(super) struct Forward<'a> {
    pub loaded: &'a Loaded,
    pub model: &'a ResolvedModel,
    pub placement: &'a Placement,
    pub target: &'a Target,
    pub cache: &'a KvCache,
    /// One for each of the worker's devices.
    pub backends: &'a [Box<dyn Backend>],
    /// As many, on the cuda backend, and otherwise none.
    pub gpus: &'a [Box<dyn Gpu>],
    pub host_backend: Option<&'a dyn Backend>,
}

impl<'a> Forward<'a> {
    /// Returns `[logit rows, vocabulary]` if there are any such rows.
    pub fn run(&self, chunks: &[Chunk], kernels: &[KernelStep]) -> Result<Option<Tensor>> {
        let mut inputs = Vec::new();
        for stage in self.placement.stages() {
            inputs.push(match self.backend_for(stage.device) {
                Some(backend) => Some(self.upload(chunks, backend)?),
                None => None,
            });
        }
        self.loaded
            .model
            .forward(chunks, &inputs, kernels, self.cache)
    }

    /// The GPU that samples, and that runs any graph. Only the cuda backend has one.
    pub fn main_gpu(&self) -> &'a dyn Gpu {
        &*self.gpus[0]
    }

    /// A step can be queued ahead only if the host has no need of its tokens.
    pub fn can_queue_ahead(&self) -> bool {
        self.loaded.uses_graphs && self.model.per_layer_embeddings.is_none()
    }

    /// Returns `None` if the CUDA kernels do all the work on this device.
    fn backend_for(&self, device: StageDevice) -> Option<&'a dyn Backend> {
        match device {
            StageDevice::Host => self.host_backend,
            StageDevice::Own(index) => self.loaded.needs_libtorch.then_some(&*self.backends[index]),
        }
    }

    fn upload(&self, chunks: &[Chunk], backend: &'a dyn Backend) -> Result<StageInput<'a>> {
        let mut batches = Vec::new();
        for (index, group) in self.cache.groups().groups().iter().enumerate() {
            let batch = Batch::upload(
                chunks,
                index,
                group.layers_per_cell,
                backend.layout().device,
            )?;
            if let Some(pages) = &batch.fresh_pages {
                self.cache.clear_pages(pages)?;
            }
            batches.push(batch);
        }
        Ok(StageInput { backend, batches })
    }
}
