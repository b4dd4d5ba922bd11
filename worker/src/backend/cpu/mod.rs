//! Vector kernels for the CPU. Weights and the KV cache keep their type, and sums are in f32.
//!
//! Matmuls of floats and both halves of attention are one kernel, in [`matmul`]. Packed weights
//! meet inputs that are rounded to bytes, in `bytes`, or else become floats, in [`quantized`] or
//! [`decoded`]. Each kernel adds in the same order whatever the batch or the number of threads.
#![allow(unsafe_code)]

mod activations;
mod attention;
mod block_matrix;
mod blocking;
#[cfg(target_arch = "x86_64")]
mod byte_products;
#[cfg(target_arch = "x86_64")]
mod bytes;
mod decoded;
mod delta_net;
mod huge;
mod inputs;
mod levels;
mod lora;
mod matmul;
mod matrix;
mod panels;
mod quantized;
mod quantized_matrix;
#[cfg(target_arch = "x86_64")]
mod rounding;
mod rowwise;
mod simd;
mod softmax;

use std::{rc::Rc, slice};

use half::{bf16, f16};
use plimsoll_model::{Dtype, config::Heads};
use plimsoll_plan::BackendKind;
use tch::{Device, Kind, Tensor};

pub use self::simd::Isa;
use self::{
    block_matrix::BlockMatrix,
    lora::CpuLora,
    matrix::PackedMatrix,
    panels::{CpuExperts, CpuMatrix, PanelMatrix},
    quantized_matrix::QuantizedMatrix,
    simd::Element,
};
use super::{
    AttentionInput, Backend, DeltaInput, ExpertMatrices, KeysAndValues, Layout, LoraMatrices,
    Matrix, Rowwise, kind_of,
};
use crate::{
    Error, Result, batch::Batch, device::shim, threads::parallel_for, weights::HostMatrix,
};

#[derive(Clone, Copy)]
pub struct Cpu {
    isa: Isa,
    dtype: Dtype,
}

impl Cpu {
    pub fn new(isa: Isa, dtype: Dtype) -> Self {
        Self { isa, dtype }
    }

    fn pack(self, weight: HostMatrix) -> Result<Box<dyn PanelMatrix>> {
        let Self { isa, dtype } = self;
        // Whoever asks for f32 gets packed weights multiplied in f32 too.
        let is_coarse = dtype != Dtype::F32;
        Ok(match weight {
            HostMatrix::Floats(floats) => match dtype {
                Dtype::F32 => Box::new(PackedMatrix::<f32>::pack(isa, floats)?),
                Dtype::F16 => Box::new(PackedMatrix::<f16>::pack(isa, floats)?),
                Dtype::Bf16 => Box::new(PackedMatrix::<bf16>::pack(isa, floats)?),
            },
            HostMatrix::Quantized(packed) => {
                Box::new(QuantizedMatrix::pack(isa, packed, is_coarse)?)
            }
            HostMatrix::Blocks(blocks) => Box::new(BlockMatrix::read(isa, blocks, is_coarse)?),
        })
    }
}

impl Backend for Cpu {
    fn kind(&self) -> BackendKind {
        BackendKind::Cpu
    }

    fn name(&self) -> String {
        format!("cpu ({})", self.isa)
    }

    fn layout(&self) -> Layout {
        Layout {
            device: Device::Cpu,
            weights: kind_of(self.dtype),
            activations: Kind::Float,
        }
    }

    fn matrix(&self, weight: HostMatrix) -> Result<Box<dyn Matrix>> {
        Ok(Box::new(CpuMatrix(self.pack(weight)?)))
    }

    fn expert_matrices(&self) -> Box<dyn ExpertMatrices> {
        Box::new(CpuExperts {
            backend: *self,
            matrices: Default::default(),
        })
    }

    fn lora_matrices(&self) -> Box<dyn LoraMatrices> {
        match self.dtype {
            Dtype::F32 => Box::new(CpuLora::<f32>::new(self.isa)),
            Dtype::F16 => Box::new(CpuLora::<f16>::new(self.isa)),
            Dtype::Bf16 => Box::new(CpuLora::<bf16>::new(self.isa)),
        }
    }

    fn rowwise(&self) -> Rc<dyn Rowwise> {
        Rc::new(self.isa)
    }

    fn attend(&self, input: &AttentionInput, batch: &Batch, out: &Tensor) -> Result<()> {
        attention::attend(self.isa, self.dtype, input, batch, out)
    }

    fn keys_and_values(&self, heads: Heads, page: &Tensor) -> Result<KeysAndValues> {
        attention::keys_and_values(heads, page)
    }

    fn delta_rule(&self, input: &DeltaInput, batch: &Batch) -> Result<Tensor> {
        delta_net::apply(self.isa, input, batch)
    }
}

/// A tensor's elements, for tasks that each write their own part.
#[derive(Clone, Copy)]
struct Buffer<E>(*mut E);

// SAFETY: a buffer is only an address; each kernel that uses one says why its tasks do not overlap.
unsafe impl<E> Sync for Buffer<E> {}

impl<E: Element> Buffer<E> {
    fn of(tensor: &Tensor, shape: &[usize]) -> Result<Self> {
        Self::of_kind(tensor, E::KIND, shape)
    }
}

impl Buffer<u32> {
    fn of_words(tensor: &Tensor, shape: &[usize]) -> Result<Self> {
        Self::of_kind(tensor, Kind::Int, shape)
    }
}

impl Buffer<f32> {
    /// Returns a matrix's elements, its number of rows and its number of columns.
    fn of_matrix(tensor: &Tensor) -> Result<(Self, usize, usize)> {
        match shim::dense(tensor, Kind::Float) {
            Some((start, &[rows, columns])) => Ok((Self(start.cast()), rows, columns)),
            _ => Err(unfit(tensor, "f32 matrix".to_owned())),
        }
    }

    /// A new tensor, and its elements.
    fn result(rows: usize, columns: usize) -> Result<(Tensor, Self)> {
        let tensor = shim::host_floats(rows, columns)?;
        let elements = Self::of(&tensor, &[rows, columns])?;
        Ok((tensor, elements))
    }
}

fn unfit(tensor: &Tensor, needed: String) -> Error {
    let kind = tensor.f_kind();
    let size = tensor.size();
    Error::Torch(format!(
        "a kernel needs a contiguous {needed} on the CPU, not {kind:?} {size:?}"
    ))
}

impl<E> Buffer<E> {
    /// Checks all that the kernels assume of a tensor. `kind` must have the size of `E`.
    fn of_kind(tensor: &Tensor, kind: Kind, shape: &[usize]) -> Result<Self> {
        match shim::dense(tensor, kind) {
            Some((start, sizes)) if sizes == shape => Ok(Self(start.cast())),
            _ => Err(unfit(tensor, format!("{kind:?} {shape:?}"))),
        }
    }

    fn at(self, offset: usize) -> *mut E {
        self.0.wrapping_add(offset)
    }

    /// # Safety
    /// The buffer must have that row, and nothing else may touch it while the result lives.
    #[inline(always)]
    unsafe fn row<'a>(self, index: usize, width: usize) -> &'a mut [E] {
        // SAFETY: as the caller promises.
        unsafe { slice::from_raw_parts_mut(self.at(index * width), width) }
    }

    /// # Safety
    /// The buffer must be that long, and nothing may write to it while the result lives.
    #[inline(always)]
    unsafe fn shared<'a>(self, length: usize) -> &'a [E] {
        // SAFETY: as the caller promises.
        unsafe { slice::from_raw_parts(self.0, length) }
    }
}

/// Fewer rows than this are not worth waking another thread for.
const ROWS_PER_TASK: usize = 8;

fn for_rows(rows: usize, task: impl Fn(usize) + Sync) {
    parallel_for(rows.div_ceil(ROWS_PER_TASK), |index| {
        let first = index * ROWS_PER_TASK;
        for row in first..rows.min(first + ROWS_PER_TASK) {
            task(row);
        }
    });
}
