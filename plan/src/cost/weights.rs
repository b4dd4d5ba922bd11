//! What weights take: at rest, while they are loaded, and in a product.

use super::{BackendKind, F32, Target};
use crate::{
    config::{Bits, Format, Layer, Linear, ModelConfig, Module, Norm, Packing, Stored, Vision},
    device::Dtype,
    units::Bytes,
};

/// Packed weights that no kernel takes are unpacked this many at a time, or a row at a time.
const TILE_WEIGHTS: usize = 1 << 22;
/// Floats are read from a checkpoint about this many at a time.
pub const PIECE_WEIGHTS: usize = 1 << 20;
/// `--quantize` rotates a matrix's columns in blocks of this many, if they come out even.
pub const ROTATED_COLUMNS: usize = 64;

/// Whether libtorch's int4 kernel takes a matrix, on the cuda backend.
pub fn suits_int4_kernel(dtype: Dtype, packing: Packing, rows: usize, columns: usize) -> bool {
    (dtype, packing.bits) == (Dtype::Bf16, Bits::Four)
        && [32, 64, 128, 256].contains(&packing.group)
        && columns.is_multiple_of(packing.group)
        && rows.is_multiple_of(8)
}

/// The weights on the target's own device, and those that are offloaded to the host.
pub fn split(config: &ModelConfig, target: &Target) -> [Bytes; 2] {
    let linear = |linear: &Linear| at_rest(linear, config.format, target.dtype);
    let norm = |norm: &Norm| target.dtype.size() * norm.parameters();
    let layer = |layer: &Layer| layer.linears().into_iter().map(linear).chain(layer.norms().map(norm)).sum();
    let (offloaded, kept) = config.layers.split_at(target.host_layers);
    let all: Bytes = config.tables().chain(config.learned_positions()).map(linear).sum();
    let moved = match target.embeds_on_host(config) {
        true => [&config.embeddings].into_iter().chain(config.learned_positions()).map(linear).sum(),
        false => Bytes(0),
    };
    let vision = config.vision.iter().map(|vision @ Vision { tower, .. }| {
        let linears: Bytes = vision.linears().map(linear).sum();
        linears + vision.norms().map(norm).sum() + F32 * tower.rows() * tower.width()
    });
    [
        kept.iter().map(layer).chain(vision).sum::<Bytes>() + norm(&config.norm) + all.saturating_sub(moved),
        offloaded.iter().map(layer).sum::<Bytes>() + moved,
    ]
}

fn at_rest(linear: &Linear, format: Option<Format>, dtype: Dtype) -> Bytes {
    let module = |module: &Module| match module.packing {
        None => dtype.size() * linear.inputs * module.outputs,
        // A group's zero and scale have 16 bits each.
        Some(packing) => {
            (Bytes(packing.row_bytes(linear.inputs) as u64) + F32 * packing.groups(linear.inputs))
                * module.outputs
        }
    };
    // GPTQ may keep an order of columns for each module, and `--quantize` keeps a factor for each column.
    let vectors = match format {
        Some(Format::Awq) | None => 0,
        Some(Format::AtLoad(_)) => packed(linear).count().min(1),
        Some(Format::GptqV1 | Format::GptqV2) => packed(linear).count(),
    };
    let rotation = dtype.size() * ROTATED_COLUMNS.pow(2) * usize::from(is_rotated(linear, format));
    let bias = dtype.size() * linear.outputs() * usize::from(linear.bias);
    linear.modules.iter().map(module).sum::<Bytes>() + F32 * linear.inputs * vectors + rotation + bias
}

fn is_rotated(linear: &Linear, format: Option<Format>) -> bool {
    matches!(format, Some(Format::AtLoad(_)))
        && packed(linear).next().is_some()
        && linear.inputs.is_multiple_of(ROTATED_COLUMNS)
}

fn packed(linear: &Linear) -> impl Iterator<Item = Packing> {
    linear.modules.iter().filter_map(|module| module.packing)
}

/// What loading takes on the target's device beyond the finished weights.
pub fn staging(config: &ModelConfig, target: &Target) -> Bytes {
    let of = |linear: &Linear| {
        let codes = packed(linear).next().map_or(Bytes(0), |_| at_rest(linear, config.format, target.dtype));
        if target.on_card() {
            // The int4 kernel's layout is made on the card, from an upload of the same size.
            return if packed(linear).any(|packing| packing.bits == Bits::Four) { codes } else { Bytes(0) };
        }
        // A piece is read, made a tensor, converted and reordered. Packed weights go through the same, whole.
        let whole = linear.inputs * linear.outputs();
        let piece = if linear.stored == Stored::Transposed {
            whole
        } else {
            whole.min(PIECE_WEIGHTS.max(16 * linear.inputs))
        };
        F32 * 4 * piece + codes * if matches!(config.format, Some(Format::AtLoad(_))) { 1 } else { 3 }
    };
    config.linears().map(of).max().unwrap_or_default()
}

/// What a product takes beyond its input and its output.
pub fn product_scratch(linear: &Linear, config: &ModelConfig, target: &Target, tokens: usize) -> Bytes {
    let (number, cublas) = (target.activation_size(), target.cublas_workspace());
    let kernel = |module: &Module| match (module.packing, target.backend) {
        (None, _) => cublas,
        (Some(_), BackendKind::Cpu) => Bytes(0),
        (Some(packing), BackendKind::Cuda)
            if suits_int4_kernel(target.dtype, packing, module.outputs, linear.inputs) =>
        {
            Bytes(0)
        }
        (Some(packing), _) => {
            let rows = tile_rows(packing, linear.inputs).min(linear.outputs());
            unpacking(packing, linear.inputs, number) * rows + cublas
        }
    };
    let kernel = linear.modules.iter().map(kernel).max().unwrap_or_default();
    if packed(linear).next().is_none() {
        return kernel;
    }
    let rearranged = number * linear.inputs * tokens * usize::from(config.format != Some(Format::Awq));
    let kernel = if is_rotated(linear, config.format) { kernel.max(rearranged + cublas) } else { kernel };
    // A checkpoint's modules may be packed too differently to be stacked. Their results are then joined.
    let may_be_apart = linear.modules.len() > 1 && !matches!(config.format, Some(Format::AtLoad(_)));
    (kernel + rearranged).max(number * linear.outputs() * tokens * usize::from(may_be_apart))
}

/// What looking tokens up in a packed table takes.
pub fn lookup_scratch(table: &Linear, target: &Target, tokens: usize) -> Bytes {
    let number = target.activation_size();
    let row = |packing: Packing| {
        unpacking(packing, table.inputs, number) + Bytes(packing.row_bytes(table.inputs) as u64)
    };
    packed(table)
        .map(|packing| {
            (row(packing) * tokens).max(number * 2 * table.inputs * tokens + target.cublas_workspace())
        })
        .sum()
}

pub fn tile_rows(packing: Packing, columns: usize) -> usize {
    (TILE_WEIGHTS / (packing.groups(columns) * packing.padded_group())).max(1)
}

/// For one row: its weights in f32 and in the activations' type, and its zeros and scales in f32.
fn unpacking(packing: Packing, columns: usize, number: Bytes) -> Bytes {
    ((F32 + number) * packing.padded_group() + F32 * 2) * packing.groups(columns)
}
