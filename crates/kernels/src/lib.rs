//! Plimsoll's CUDA kernels. Their source is in `cuda/`, and nothing here links libtorch.
//!
//! Each kernel has a struct in [`ops`] that holds its arguments. A [`Gpu`] launches it: [`driver`]
//! on a physical GPU, through NVRTC, and [`host`] on the CPU, either from the same source or as a
//! plain reference implementation that computes in f64. [`check`] compares any of these with the
//! reference implementations.
#![allow(unsafe_code)]

pub mod blocks;
pub mod check;
pub mod driver;
pub mod host;
pub mod ops;
pub mod quantized_head;
pub mod routing;
pub mod sizes;
pub mod step;

mod arrangement;
mod cache;
mod card;
mod gpu;
mod groups;
mod matrix;
mod numbers;
mod program;
mod ptr;

pub use self::{
    arrangement::Arrangement,
    card::{Capability, Card},
    gpu::{Error, Gpu, Graph, Kernel, Memory, Result, Transfer},
    groups::{KernelGroup, KernelGroups},
    matrix::{Encoding, Matrix, PackedRows, PackedWeights},
    numbers::NumberType,
    program::{KernelVariant, Program},
    ptr::Ptr,
};
