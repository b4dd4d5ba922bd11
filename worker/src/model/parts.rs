//! The loaded matrices and norms that layers are made of. Activations are `[tokens, width]`, for a
//! whole batch end to end.
//!
//! The residual stream is f32 on every backend. It sums every layer's output, so in 16 bits it
//! would gather most of the rounding error, and be the first to overflow f16.
//!
//! `plimsoll_plan` counts the tensors that are made here and the widths of the matmuls, so a change
//! here may need one there.

use std::rc::Rc;

use plimsoll_kernels::ops::TableIndex;
use plimsoll_model::config;
use plimsoll_plan::{MatrixKernel, MatrixUse};
use tch::{Device, Kind, Tensor};

use super::{loader::Loader, streaming::StreamedLinear};
use crate::{
    Error, Result,
    backend::{AdapterRows, LoraMatrices, Matrix, Rowwise, cuda::KernelMatrix},
    scalar::scalar,
    weights::HostMatrix,
};

pub struct Linear {
    /// The matrices' outputs are joined. There is one matrix, unless a checkpoint has packed the
    /// modules differently.
    matrices: Matrices,
    /// The bias is in f32.
    pub bias: Option<Tensor>,
    lora: Option<Box<dyn LoraMatrices>>,
    rowwise: Rc<dyn Rowwise>,
}

enum Matrices {
    ForBackend(Vec<Box<dyn Matrix>>),
    ForKernels(Vec<KernelMatrix>),
}

impl Linear {
    pub fn load(loader: &Loader, linear: &config::Linear) -> Result<Self> {
        Self::load_for(MatrixUse::Matmul, loader, linear)
    }

    /// Loads a table that tokens or positions are looked up in.
    pub fn load_table(loader: &Loader, table: &config::Linear) -> Result<Self> {
        Self::load_for(MatrixUse::Lookup, loader, table)
    }

    fn load_for(usage: MatrixUse, loader: &Loader, linear: &config::Linear) -> Result<Self> {
        let Loader {
            checkpoint,
            backend,
            ..
        } = *loader;
        let for_kernels = |matrix: HostMatrix| KernelMatrix::upload(matrix, backend.layout());
        let for_backend = |matrix: HostMatrix| backend.matrix(matrix);
        let matrices = match loader.kernel_for(linear, usage) {
            MatrixKernel::Cuda => Matrices::ForKernels(loader.matrices(linear, for_kernels)?),
            MatrixKernel::Backend => Matrices::ForBackend(loader.matrices(linear, for_backend)?),
        };
        let bias = if linear.bias {
            Some(loader.upload(&checkpoint.bias(linear)?)?)
        } else {
            None
        };
        Ok(Self {
            matrices,
            bias,
            lora: loader.lora_matrices(linear)?,
            rowwise: backend.rowwise(),
        })
    }

    /// Returns `None` if the matrices are laid out for a backend.
    pub fn kernel_matrices(&self) -> Option<&[KernelMatrix]> {
        match &self.matrices {
            Matrices::ForKernels(matrices) => Some(matrices),
            Matrices::ForBackend(_) => None,
        }
    }

    fn backend_matrices(&self) -> Result<&[Box<dyn Matrix>]> {
        match &self.matrices {
            Matrices::ForBackend(matrices) => Ok(matrices),
            Matrices::ForKernels(_) => Err(Error::Torch(
                "only the CUDA kernels can read these weights".to_owned(),
            )),
        }
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let mut out = match self.backend_matrices()? {
            [only] => only.multiply(x)?,
            several => {
                let outputs = several.iter().map(|matrix| matrix.multiply(x));
                Tensor::f_cat(&outputs.collect::<Result<Vec<_>>>()?, 1)?
            }
        };
        if let Some(bias) = &self.bias {
            self.rowwise.add_bias(&mut out, bias)?;
        }
        Ok(out)
    }

    /// Like [`forward`](Self::forward), with adapters for some of the rows.
    pub fn forward_adapted(&self, x: &Tensor, runs: &[AdapterRows]) -> Result<Tensor> {
        let out = self.forward(x)?;
        self.add_adapters(&out, x, runs)?;
        Ok(out)
    }

    pub fn add_adapters(&self, out: &Tensor, x: &Tensor, runs: &[AdapterRows]) -> Result<()> {
        match &self.lora {
            Some(lora) if !runs.is_empty() => lora.add_to(out, &x.f_contiguous()?, runs),
            _ => Ok(()),
        }
    }

    /// Returns `None` unless the weights can be streamed through a GPU.
    pub fn streamed(&self) -> Option<StreamedLinear<'_>> {
        if self.lora.is_some() {
            return None;
        }
        let matrices = self.backend_matrices().ok()?.iter();
        Some(StreamedLinear {
            matrices: matrices
                .map(|matrix| matrix.streamable())
                .collect::<Option<_>>()?,
            bias: self.bias.as_ref().map(Tensor::shallow_clone),
        })
    }

    /// Uses the weight as a table, and gives these rows of it in f32.
    pub fn look_up(&self, ids: &Tensor) -> Result<Tensor> {
        let [table] = self.backend_matrices()? else {
            return Err(Error::Torch("a table is one matrix".to_owned()));
        };
        Ok(table.select(ids)?.f_to_kind(Kind::Float)?)
    }
}

pub struct Norm {
    pub weight: Tensor,
    /// Only a layer norm has one.
    pub bias: Option<Tensor>,
    pub eps: f64,
    pub replaces_stream: bool,
    activations: Kind,
    rowwise: Rc<dyn Rowwise>,
}

impl Norm {
    pub fn load(loader: &Loader, norm: &config::Norm) -> Result<Self> {
        let mut weight = match &norm.weight {
            Some(weight) => loader.read(weight)?,
            None => Tensor::f_ones(norm.size as i64, (Kind::Float, Device::Cpu))?,
        };
        weight = weight
            .f_add_(&scalar(norm.weight_offset)?)?
            .f_mul_(&scalar(norm.multiplier)?)?;
        Ok(Self {
            weight: loader.upload(&weight)?,
            bias: loader.vector_if_any(&norm.bias)?,
            eps: norm.eps,
            replaces_stream: norm.replaces_stream,
            activations: loader.backend.layout().activations,
            rowwise: loader.backend.rowwise(),
        })
    }

    pub fn load_if_any(loader: &Loader, norm: &Option<config::Norm>) -> Result<Option<Self>> {
        norm.as_ref()
            .map(|norm| Self::load(loader, norm))
            .transpose()
    }

    /// From the residual stream to the backend's activations.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.as_activations(self.in_f32(x)?)
    }

    /// Like [`forward`](Self::forward), for a norm that may replace the stream.
    pub fn forward_on_stream(&self, stream: &mut Tensor) -> Result<Tensor> {
        let normed = self.in_f32(stream)?;
        if self.replaces_stream {
            *stream = normed.shallow_clone();
        }
        self.as_activations(normed)
    }

    pub fn in_f32(&self, x: &Tensor) -> Result<Tensor> {
        match &self.bias {
            Some(bias) => self.rowwise.layer_norm(x, &self.weight, bias, self.eps),
            None => self.rowwise.rms_norm(x, &self.weight, self.eps),
        }
    }

    fn as_activations(&self, normed: Tensor) -> Result<Tensor> {
        if self.activations == Kind::Float {
            return Ok(normed);
        }
        Ok(normed.f_to_kind(self.activations)?)
    }
}

/// A table whose rows are added to the tokens' embeddings.
pub struct AddedTable {
    pub rows: Linear,
    pub index: TableIndex,
    /// A larger index takes this row. The start-up probe may pass the last position, and RoBERTa
    /// has one token type.
    pub last_row: usize,
}

impl AddedTable {
    pub fn load(loader: &Loader, table: &config::Linear, index: TableIndex) -> Result<Self> {
        Ok(Self {
            rows: Linear::load_table(loader, table)?,
            index,
            last_row: table.outputs() - 1,
        })
    }
}
