//! Plimsoll's kernels and the portable backend on a GPU, each against the CPU.

use anyhow::{Result, ensure};
use plimsoll_kernels::{Capability, KernelGroup, KernelVariant, check::Suite};
use plimsoll_model::{
    Dtype,
    config::{BlockType, DeltaHeads, Heads},
};

use super::Report;
use crate::{
    backend::{
        portable::Portable,
        self_check::{ModelShapes, compare},
    },
    device::Device,
};

pub fn check(device: &Device, capability: Capability, report: &mut Report) -> Result<()> {
    let mut dtypes = vec![Dtype::F16];
    if capability >= Capability::AMPERE {
        dtypes.push(Dtype::Bf16);
    }
    for dtype in dtypes {
        report.note(&format!("portable, {dtype}"), portable(device, dtype))?;
    }
    for group in KernelGroup::all() {
        let finding = in_every_variant(device, capability, group);
        report.note(&format!("kernel: {group}"), finding)?;
    }
    Ok(())
}

fn portable(device: &Device, dtype: Dtype) -> Result<String> {
    let heads = Heads {
        window: Some(100),
        soft_cap: Some(5.0),
        ..Heads::new(4, 2, 64)
    };
    let shapes = ModelShapes {
        heads: vec![heads],
        delta_heads: Some(DeltaHeads {
            key: 2,
            value: 4,
            key_dim: 32,
            value_dim: 32,
            taps: 4,
            is_tiled: false,
        }),
        has_affine_weights: true,
        block_types: BlockType::GGML.map(|(block_type, ..)| block_type).to_vec(),
    };
    let on_gpu = Portable::new(device.torch(), dtype);
    let on_cpu = Portable::new(tch::Device::Cpu, dtype);
    let error = compare(&on_gpu, &on_cpu, &shapes)?;
    ensure!(
        error <= 1.0,
        "it differs from the CPU by {error} times what is allowed"
    );
    let percent = 100.0 * error;
    Ok(format!(
        "differs from the CPU by {percent:.0}% of what is allowed"
    ))
}

fn in_every_variant(device: &Device, capability: Capability, group: KernelGroup) -> Result<String> {
    let mut findings = Vec::new();
    for variant in KernelVariant::all(capability) {
        let gpu = device.kernels(0)?.gpu(variant)?;
        let error = Suite::general().check(&*gpu, group);
        let error = error.map_err(|error| anyhow::anyhow!("in {variant}: {error}"))?;
        findings.push(format!("{error:.4} in {variant}"));
    }
    Ok(format!("differs from the CPU by {}", findings.join(", ")))
}
