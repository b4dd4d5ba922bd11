//! A kernel's source, with the constants that it is compiled for.

use std::fmt;

use crate::{Capability, NumberType};

/// The headers that any kernel may include, but for `platform.cuh`, which differs between the GPU
/// and the CPU.
pub(crate) const HEADERS: [(&str, &str); 12] = [
    ("arrangement.cuh", include_str!("../cuda/arrangement.cuh")),
    ("block_scan.cuh", include_str!("../cuda/block_scan.cuh")),
    ("block_sum.cuh", include_str!("../cuda/block_sum.cuh")),
    ("blocks.cuh", include_str!("../cuda/blocks.cuh")),
    ("common.cuh", include_str!("../cuda/common.cuh")),
    ("decoders.cuh", include_str!("../cuda/decoders.cuh")),
    ("delta_net.cuh", include_str!("../cuda/delta_net.cuh")),
    ("experts.cuh", include_str!("../cuda/experts.cuh")),
    ("kv_cache.cuh", include_str!("../cuda/kv_cache.cuh")),
    ("matrix.cuh", include_str!("../cuda/matrix.cuh")),
    ("step.cuh", include_str!("../cuda/step.cuh")),
    ("types.cuh", include_str!("../cuda/types.cuh")),
];

/// What every kernel of one [`Gpu`](crate::Gpu) is compiled for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct KernelVariant {
    pub numbers: NumberType,
    /// The Turing variant uses only Turing's instructions, and so only f16. Newer GPUs can run it
    /// too.
    pub is_turing: bool,
}

impl KernelVariant {
    pub fn native(numbers: NumberType, capability: Capability) -> Self {
        Self {
            numbers,
            is_turing: capability < Capability::AMPERE,
        }
    }

    /// Every variant that a GPU can run.
    pub fn all(capability: Capability) -> Vec<Self> {
        let mut variants = vec![Self {
            numbers: NumberType::F16,
            is_turing: true,
        }];
        if capability >= Capability::AMPERE {
            variants.extend([NumberType::F16, NumberType::Bf16].map(|numbers| Self {
                numbers,
                is_turing: false,
            }));
        }
        variants
    }
}

impl fmt::Display for KernelVariant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = if self.is_turing { "Turing's " } else { "" };
        write!(f, "{prefix}{}", self.numbers.dtype())
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Program {
    /// The name of the kernel's function, and of its file in `cuda/`.
    pub name: &'static str,
    pub threads: u32,
    /// The size of the Rust struct, which the compiler checks against `Args`.
    args_bytes: usize,
    constants: Vec<(&'static str, u32)>,
}

impl Program {
    pub(crate) fn new<Args>(name: &'static str, threads: u32) -> Self {
        Self {
            name,
            threads,
            args_bytes: size_of::<Args>(),
            constants: Vec::new(),
        }
    }

    pub(crate) fn define(mut self, name: &'static str, value: u32) -> Self {
        self.constants.push((name, value));
        self
    }

    /// The text to compile.
    pub fn source(&self, variant: KernelVariant) -> String {
        let Self {
            name,
            threads,
            args_bytes,
            constants,
        } = self;
        let shared = [
            ("THREADS", *threads),
            ("IS_BF16", (variant.numbers == NumberType::Bf16).into()),
            ("IS_TURING_FORM", variant.is_turing.into()),
        ];
        let defines: String = shared
            .iter()
            .chain(constants)
            .map(|(name, value)| format!("#define {name} {value}u\n"))
            .collect();
        let check = format!(
            "static_assert(sizeof(Args) == {args_bytes}, \"Args differs from its Rust struct\");"
        );
        format!(
            "{defines}#define KERNEL_NAME {name}\n#line 1 \"{name}.cu\"\n{}\n{check}\n",
            file(name)
        )
    }
}

fn file(name: &str) -> &'static str {
    match name {
        "activate" => include_str!("../cuda/activate.cu"),
        "add_norm" => include_str!("../cuda/add_norm.cu"),
        "attention" => include_str!("../cuda/attention.cu"),
        "combine" => include_str!("../cuda/combine.cu"),
        "delta_chunked" => include_str!("../cuda/delta_chunked.cu"),
        "delta_conv" => include_str!("../cuda/delta_conv.cu"),
        "delta_norm" => include_str!("../cuda/delta_norm.cu"),
        "delta_recurrent" => include_str!("../cuda/delta_recurrent.cu"),
        "dequantize" => include_str!("../cuda/dequantize.cu"),
        "embed" => include_str!("../cuda/embed.cu"),
        "matmul" => include_str!("../cuda/matmul.cu"),
        "rope_store" => include_str!("../cuda/rope_store.cu"),
        "route" => include_str!("../cuda/route.cu"),
        "sample" => include_str!("../cuda/sample.cu"),
        "sort_routes" => include_str!("../cuda/sort_routes.cu"),
        "store_quantized" => include_str!("../cuda/store_quantized.cu"),
        "sum_experts" => include_str!("../cuda/sum_experts.cu"),
        _ => "#error This kernel has no line in program.rs.",
    }
}
