//! How fast the matmul kernel reads weights for one token, which is what bounds a single stream.
#![allow(unsafe_code)]

use std::time::Instant;

use anyhow::Result;
use plimsoll_kernels::{Capability, Gpu, KernelVariant, Matrix, NumberType, Ptr, ops::Matmul};
use plimsoll_model::config::{Bits, QuantScheme};
use plimsoll_plan::device::DeviceChoice;
use tch::{Kind, Tensor};

use super::Report;
use crate::{backend::cuda::address_of, device::Device};

const COLUMNS: usize = 4096;
/// Several times any GPU's L2 cache, so that the weights come from memory.
const BYTES: usize = 256 << 20;
const SIMULATED_BYTES: usize = 1 << 20;
const REPEATS: usize = 20;

pub fn check(device: &Device, capability: Capability, report: &mut Report) -> Result<()> {
    let is_simulated = matches!(device.name.main(), DeviceChoice::Sim(_));
    let bytes = if is_simulated { SIMULATED_BYTES } else { BYTES };
    let finding = measure(device, capability, bytes);
    device.release_cached()?;
    match finding {
        Ok(_) if is_simulated => report.line(
            "unused",
            "speed",
            "a simulated card says nothing about speed",
        ),
        finding => report.note("speed", finding),
    }
}

fn measure(device: &Device, capability: Capability, bytes: usize) -> Result<String> {
    let variant = KernelVariant::native(NumberType::F16, capability);
    let gpu = device.kernels(0)?.gpu(variant)?;
    let zeros = |bytes: usize| Tensor::f_zeros([bytes as i64], (Kind::Uint8, device.torch()));
    let weights = zeros(bytes)?;
    let input = zeros(2 * COLUMNS)?;
    let out = zeros(4 * bytes / COLUMNS)?;
    let seconds = |work: &dyn Fn() -> Result<()>| seconds_each(&*gpu, address_of(&out), work);

    let half = bytes as i64 / 2;
    let copy_seconds = seconds(&|| {
        let mut first_half = weights.f_narrow(0, 0, half)?;
        Ok(first_half.f_copy_(&weights.f_narrow(0, half, half)?)?)
    })?;
    let mut rates = Vec::new();
    for bits in [None, Some(Bits::Eight), Some(Bits::Four)] {
        let matrix = matrix_in(&weights, bits, bytes);
        let kernel = Matmul {
            matrix,
            input: address_of(&input),
            bias: Ptr::NULL,
            out: address_of(&out),
            tokens: 1,
            out_stride: matrix.rows,
        };
        // SAFETY: the matrix lies within `weights`, and `out` has room for the rows of the tallest.
        let matmul_seconds = seconds(&|| Ok(unsafe { gpu.launch(&kernel) }?))?;
        let gigabytes_per_second = bytes as f64 / matmul_seconds / 1e9;
        let bits = bits.map_or(16, |bits| bits as u8);
        rates.push(format!("{gigabytes_per_second:.0} in {bits} bits"));
    }
    Ok(format!(
        "a copy moves {:.0} GB/s; one token's product reads {}",
        bytes as f64 / copy_seconds / 1e9,
        rates.join(", ")
    ))
}

/// The tallest matrix of zeros that fits in a tensor of this many bytes.
fn matrix_in(weights: &Tensor, bits: Option<Bits>, bytes: usize) -> Matrix {
    let Some(bits) = bits else {
        return Matrix::of_numbers(address_of(weights), bytes / 2 / COLUMNS, COLUMNS);
    };
    let scheme = QuantScheme { bits, group: 64 };
    let row_codes = scheme.row_bytes(COLUMNS);
    let rows = bytes / (row_codes + 4 * scheme.groups(COLUMNS)) / 16 * 16;
    let codes = address_of::<u8>(weights);
    let levels = codes.at(rows * row_codes);
    Matrix::of_tiles(codes, levels, scheme, rows, COLUMNS)
}

/// The first run is not timed, because it compiles the kernel. `any_word` is read to wait for the
/// GPU.
fn seconds_each(gpu: &dyn Gpu, any_word: Ptr<u32>, work: &dyn Fn() -> Result<()>) -> Result<f64> {
    let mut transfer = gpu.transfer()?;
    let mut run = |times: usize| {
        let started = Instant::now();
        for _ in 0..times {
            work()?;
        }
        // SAFETY: the word is in a tensor that outlives the wait.
        unsafe { transfer.start_download(any_word, 1)? };
        transfer.wait()?;
        anyhow::Ok(started.elapsed().as_secs_f64() / times as f64)
    };
    run(1)?;
    run(REPEATS)
}
