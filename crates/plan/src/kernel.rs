//! Chooses the kernel for each matrix. The planner, the loader and the self-check all ask here.

use plimsoll_kernels::{KernelGroup, sizes::KERNEL_TILE_COLUMNS};
use plimsoll_model::{
    ResolvedModel,
    config::{Encoding, Experts, Linear},
};

use crate::{BackendKind, Target};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MatrixUse {
    Matmul,
    /// Tokens or positions are looked up in the matrix.
    Lookup,
}

/// The code that reads a matrix, which also decides the matrix's layout in memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MatrixKernel {
    /// Plimsoll's CUDA kernels.
    Cuda,
    /// The cpu backend or the portable one.
    Backend,
}

/// The kernel for a matrix of the language model on this target.
pub fn matrix_kernel(linear: &Linear, usage: MatrixUse, target: &Target) -> MatrixKernel {
    let can_read = |encoding| match encoding {
        Encoding::Floats => target.backend == BackendKind::Cuda,
        Encoding::Blocks(_) => target.runs(KernelGroup::Dequantize),
        Encoding::Affine(scheme) => {
            // The CUDA kernels take one scale for each half of a panel's columns.
            let fills_half_panels = scheme.group.is_multiple_of(KERNEL_TILE_COLUMNS / 2);
            let has_one_group = scheme.groups(linear.inputs) == 1;
            target.runs(KernelGroup::Dequantize) && (fills_half_panels || has_one_group)
        }
    };
    let can_use = match usage {
        MatrixUse::Matmul => true,
        MatrixUse::Lookup => target.runs(KernelGroup::Embed),
    };
    if can_use
        && linear
            .modules
            .iter()
            .all(|module| can_read(module.encoding))
    {
        MatrixKernel::Cuda
    } else {
        MatrixKernel::Backend
    }
}

/// The kernel for all of a layer's routed experts. The grouped CUDA kernel is compiled for one
/// encoding, and loads rows as vectors.
pub fn experts_kernel(experts: &Experts, target: &Target) -> MatrixKernel {
    let is_readable = |linear: &Linear| {
        matrix_kernel(linear, MatrixUse::Matmul, target) == MatrixKernel::Cuda
            && linear.inputs.is_multiple_of(8)
    };
    let firsts = experts.first().linears();
    let is_like_first = |(linear, first): (&Linear, &Linear)| {
        let mut modules = linear.modules.iter();
        modules.all(|module| module.encoding == first.modules[0].encoding)
    };
    let mut with_firsts = experts.routed_linears().zip(firsts.into_iter().cycle());
    if target.runs(KernelGroup::Experts)
        && firsts.into_iter().all(is_readable)
        && with_firsts.all(is_like_first)
    {
        MatrixKernel::Cuda
    } else {
        MatrixKernel::Backend
    }
}

/// Whether any part of a step, other than cuBLAS's matmuls, runs on libtorch's operations.
pub fn needs_libtorch(model: &ResolvedModel, target: &Target) -> bool {
    let groups = [
        KernelGroup::Norm,
        KernelGroup::Activation,
        KernelGroup::Attention,
    ];
    let falls_back = |linear, usage| matrix_kernel(linear, usage, target) == MatrixKernel::Backend;
    let mut linears = model.dense_linears().chain(model.tables());
    groups.into_iter().any(|group| !target.runs(group))
        || falls_back(&model.embed_tokens, MatrixUse::Lookup)
        || linears.any(|linear| falls_back(linear, MatrixUse::Matmul))
        || model
            .experts()
            .any(|experts| experts_kernel(experts, target) == MatrixKernel::Backend)
}
