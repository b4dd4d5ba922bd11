//! Weights in [blocks](plimsoll_kernels::blocks), as tensors that have each row's bytes together.

use plimsoll_kernels::{
    blocks::{BlockLayout, Planes, power_of_two, value_of},
    sizes::{KERNEL_TILE_ROWS, unpacked_block_rows},
};
use plimsoll_model::config::{CHUNK_COLUMNS, ScaleType, Values};
use tch::{Kind, Tensor};

use super::unpacking::PackedWeights;
use crate::{Result, backend::Layout, scalar::scalar, weights::Blocks};

/// The tensors are all bytes, and have rows of zeros up to a whole panel.
pub struct BlockWeights {
    layout: BlockLayout,
    activations: Kind,
    /// `[rows, chunks, lines, 4]`
    codes: Tensor,
    /// `[rows, blocks, 1, bytes of a scale]`
    scales: Tensor,
    /// `[rows, blocks, 1, 2]`
    mins: Option<Tensor>,
    /// `[rows, blocks, lines, 1]`
    factors: Option<Tensor>,
}

impl BlockWeights {
    pub fn upload(weight: Blocks, on: Layout) -> Result<Self> {
        let layout = weight.layout;
        let scheme = layout.scheme;
        let rows = layout.panels() * KERNEL_TILE_ROWS;
        let empty = |count: usize, lines: usize, bytes: usize| {
            let shape = [rows, count, lines, bytes].map(|size| size as i64);
            Tensor::f_empty(shape, (Kind::Uint8, on.device))
        };
        let blocks = layout.blocks();
        let chunks = layout.columns / CHUNK_COLUMNS;
        let factor_lines = scheme.level_bytes() - scheme.float_bytes();
        let factors = (factor_lines > 0).then(|| empty(blocks, factor_lines, 1));
        let weights = Self {
            layout,
            activations: on.activations,
            codes: empty(chunks, scheme.code_bits, 4)?,
            scales: empty(blocks, 1, scheme.scale as usize)?,
            mins: scheme.has_min.then(|| empty(blocks, 1, 2)).transpose()?,
            factors: factors.transpose()?,
        };

        for piece in weight.pieces() {
            let (first_panel, piece) = piece?;
            copy_panels(&piece.codes, first_panel, &[&weights.codes])?;
            let levels = [&weights.scales].into_iter();
            let levels = Vec::from_iter(levels.chain(&weights.mins).chain(&weights.factors));
            copy_panels(&piece.levels, first_panel, &levels)?;
        }
        Ok(weights)
    }

    /// `[rows, groups, 1]` each: the scales, and any mins, with their factors applied.
    fn levels(&self, pick: impl Fn(&Tensor) -> Result<Tensor>) -> Result<(Tensor, Option<Tensor>)> {
        let scheme = self.layout.scheme;
        let widen = |bytes: Tensor, kind| bytes.f_view_dtype(kind)?.f_to_kind(Kind::Float);
        let stored = pick(&self.scales)?;
        let mut scales = match scheme.scale {
            ScaleType::PowerOfTwo => look_up(stored, power_of_two)?,
            ScaleType::F16 => widen(stored, Kind::Half)?,
            ScaleType::F32 => widen(stored, Kind::Float)?,
        };
        let mut mins = match &self.mins {
            Some(mins) => Some(widen(pick(mins)?, Kind::Half)?),
            None => None,
        };
        if let Some(factors) = &self.factors {
            let factors = join_planes(&pick(factors)?, Planes::of_factors(scheme))?
                .f_squeeze_dim(3)?
                .f_unflatten(2, [-1, scheme.factors_per_group() as i64])?
                .f_to_kind(Kind::Float)?;
            let zero = scalar(f32::from(scheme.factor_zero))?;
            scales = factors.f_narrow(3, 0, 1)?.f_sub(&zero)?.f_mul_(&scales)?;
            if let Some(of_blocks) = mins {
                mins = Some(factors.f_narrow(3, 1, 1)?.f_mul(&of_blocks)?);
            }
        }
        let by_group = |levels: Tensor| levels.f_flatten(1, 2);
        Ok((by_group(scales)?, mins.map(by_group).transpose()?))
    }
}

impl PackedWeights for BlockWeights {
    fn rows(&self) -> Result<i64> {
        Ok(self.layout.rows as i64)
    }

    fn block_rows(&self) -> usize {
        unpacked_block_rows(self.layout.columns)
    }

    fn unpack(&self, pick: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        let scheme = self.layout.scheme;
        let (scales, mins) = self.levels(&pick)?;
        let codes = join_planes(&pick(&self.codes)?, Planes::of_codes(scheme.code_bits))?;
        let values = match scheme.values {
            Values::Integers => widened(codes)?.f_sub_(&scalar(f32::from(scheme.zero))?)?,
            Values::Table(_) | Values::Fp8 => look_up(codes, |code| value_of(scheme, code))?,
        };
        let weights = values.f_flatten(1, -1)?;

        // The last group of FP8 may be short.
        let columns = self.layout.columns as i64;
        let group = (scheme.group as i64).min(columns);
        let whole_groups = columns / group;
        let mut whole = weights
            .f_narrow(1, 0, whole_groups * group)?
            .f_unflatten(1, [whole_groups, group])?
            .f_mul_(&scales.f_narrow(1, 0, whole_groups)?)?;
        if let Some(mins) = mins {
            let _ = whole.f_sub_(&mins)?;
        }
        if columns % group > 0 {
            let mut rest = weights.f_narrow(1, whole_groups * group, columns % group)?;
            let _ = rest.f_mul_(&scales.f_select(1, whole_groups)?)?;
        }
        Ok(weights.f_to_kind(self.activations)?)
    }
}

/// Deals some panels out to tensors of `[rows, count, lines, bytes]`. Each of a panel's `count` parts
/// has the lines of one tensor after those of another.
fn copy_panels(panels: &[u8], first_panel: usize, tensors: &[&Tensor]) -> Result<()> {
    const ROWS: i64 = KERNEL_TILE_ROWS as i64;
    let mut part_bytes = 0;
    for tensor in tensors {
        let (_, _, lines, bytes) = tensor.size4()?;
        part_bytes += lines * ROWS * bytes;
    }
    let count = tensors[0].size4()?.1;
    let parts = Tensor::f_from_slice(panels)?.f_view([-1, count, part_bytes])?;
    let mut start = 0;
    for tensor in tensors {
        let (_, _, lines, bytes) = tensor.size4()?;
        let rows = parts
            .f_narrow(2, start, lines * ROWS * bytes)?
            .f_unflatten(2, [lines, ROWS, bytes])?
            .f_permute([0, 3, 1, 2, 4])?
            .f_contiguous()?
            .f_flatten(0, 1)?;
        tensor
            .f_narrow(0, first_panel as i64 * ROWS, rows.size4()?.0)?
            .f_copy_(&rows)?;
        start += lines * ROWS * bytes;
    }
    Ok(())
}

/// From `[rows, count, lines, width]` to `[rows, count, numbers, width]`.
fn join_planes(lines: &Tensor, planes: Planes) -> Result<Tensor> {
    let plane = |first: usize, count: usize, bits: usize| -> Result<Tensor> {
        let shifts = Vec::from_iter((0..8_u8).step_by(bits));
        let shifts = Tensor::f_from_slice(&shifts)?.f_to_device(lines.device())?;
        Ok(lines
            .f_narrow(2, first as i64, count as i64)?
            .f_unsqueeze(3)?
            .f_bitwise_right_shift(&shifts.f_view([-1, 1])?)?
            .f_bitwise_and_tensor_(&scalar(u8::MAX >> (8 - bits))?)?
            .f_flatten(2, 3)?)
    };
    let low_lines = planes.low_lines();
    let mut numbers = plane(0, low_lines, planes.low_bits)?;
    if planes.high_bits > 0 {
        let high_lines = lines.size4()?.2 as usize - low_lines;
        let high = plane(low_lines, high_lines, planes.high_bits)?
            .f_mul_(&scalar(1_u8 << planes.low_bits)?)?;
        numbers = numbers.f_add_(&high)?;
    }
    Ok(numbers)
}

/// The bytes are freed as soon as they are converted.
fn widened(bytes: Tensor) -> Result<Tensor> {
    Ok(bytes.f_to_kind(Kind::Float)?)
}

/// Replaces each byte with its value, in f32.
fn look_up(bytes: Tensor, value: impl Fn(u8) -> f32) -> Result<Tensor> {
    let table = Vec::from_iter((0..=u8::MAX).map(value));
    let table = Tensor::f_from_slice(&table)?.f_to_device(bytes.device())?;
    let indices = bytes.f_to_kind(Kind::Int)?;
    drop(bytes);
    let values = table.f_index_select(0, &indices.f_reshape(-1)?)?;
    Ok(values.f_view(indices.size().as_slice())?)
}
