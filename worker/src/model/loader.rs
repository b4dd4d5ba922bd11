//! Takes a checkpoint's tensors to a backend.

use plimsoll_model::{
    config::{Experts, Linear, Vector},
    lora::Adapter,
};
use plimsoll_plan::{MatrixKernel, MatrixUse, StageDevice, Target, experts_kernel, matrix_kernel};
use tch::Tensor;

use crate::{
    Result,
    backend::{Backend, LoraMatrices},
    heartbeat,
    weights::{Checkpoint, FileStamps, HostMatrix, LoraUpdate},
};

/// Is called between the matrices of a load, with the number of weights in the last. An error ends
/// the load.
pub type Pause<'a> = &'a dyn Fn(usize) -> Result<()>;

/// What makes a [`Loader`] for each of a worker's devices, and for its host.
#[derive(Clone, Copy)]
pub struct Loaders<'a> {
    pub checkpoint: Checkpoint<'a>,
    pub adapters: &'a [Adapter],
    pub may_stream: bool,
    pub pause: Pause<'a>,
    pub file_stamps: &'a FileStamps,
    pub target: &'a Target,
    pub backends: &'a [Box<dyn Backend>],
    /// The host's backend must be open before any part goes there.
    pub host_backend: Option<&'a dyn Backend>,
}

impl<'a> Loaders<'a> {
    pub(super) fn on(self, device: StageDevice) -> Loader<'a> {
        let (backend, target) = match device {
            StageDevice::Own(index) => (&*self.backends[index], Some(self.target)),
            StageDevice::Host => (self.host_backend.unwrap_or(&*self.backends[0]), None),
        };
        Loader {
            checkpoint: self.checkpoint,
            adapters: self.adapters,
            may_stream: self.may_stream,
            pause: self.pause,
            backend,
            target,
        }
    }

    /// Call this after reading weights, so that a write during the reads is noticed too.
    pub fn check_files(self) -> Result<()> {
        Ok(self.file_stamps.check()?)
    }
}

#[derive(Clone, Copy)]
pub struct Loader<'a> {
    pub checkpoint: Checkpoint<'a>,
    pub adapters: &'a [Adapter],
    pub may_stream: bool,
    pub pause: Pause<'a>,
    pub backend: &'a dyn Backend,
    /// With a target, the matrices that its CUDA kernels read are laid out for them.
    pub target: Option<&'a Target>,
}

impl Loader<'_> {
    /// See [`Checkpoint::matrices`].
    pub(super) fn matrices<M>(
        &self,
        linear: &Linear,
        upload: impl FnMut(HostMatrix) -> Result<M>,
    ) -> Result<Vec<M>> {
        heartbeat::beat();
        let matrices = self.checkpoint.matrices(linear, upload)?;
        (self.pause)(linear.parameters())?;
        Ok(matrices)
    }

    /// Returns `None` if no adapter changes the layer.
    pub(super) fn lora_matrices(&self, linear: &Linear) -> Result<Option<Box<dyn LoraMatrices>>> {
        if linear
            .modules
            .iter()
            .all(|module| module.lora_ranks.is_empty())
        {
            return Ok(None);
        }
        let mut matrices = self.backend.lora_matrices();
        for (index, adapter) in self.adapters.iter().enumerate() {
            let updates = LoraUpdate::read_all(adapter, linear)?;
            if !updates.is_empty() {
                matrices.insert(index, &updates)?;
            }
        }
        Ok(Some(matrices))
    }

    pub(super) fn kernel_for(&self, linear: &Linear, usage: MatrixUse) -> MatrixKernel {
        match self.target {
            Some(target) => matrix_kernel(linear, usage, target),
            None => MatrixKernel::Backend,
        }
    }

    pub(super) fn kernel_for_experts(&self, experts: &Experts) -> MatrixKernel {
        match self.target {
            Some(target) => experts_kernel(experts, target),
            None => MatrixKernel::Backend,
        }
    }

    /// Reads a vector, flat and in f32, and leaves it on the host.
    pub(super) fn read(&self, vector: &Vector) -> Result<Tensor> {
        Ok(self
            .checkpoint
            .tensor(&vector.name, &vector.shape)?
            .f_view(-1)?)
    }

    pub(super) fn upload(&self, tensor: &Tensor) -> Result<Tensor> {
        Ok(tensor.f_to_device(self.backend.layout().device)?)
    }

    pub(super) fn vector(&self, vector: &Vector) -> Result<Tensor> {
        self.upload(&self.read(vector)?)
    }

    pub(super) fn vector_if_any(&self, vector: &Option<Vector>) -> Result<Option<Tensor>> {
        vector
            .as_ref()
            .map(|vector| self.vector(vector))
            .transpose()
    }
}
