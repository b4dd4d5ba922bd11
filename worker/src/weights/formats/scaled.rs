//! The integers of compressed-tensors, which have a row of codes for each output, and the scales
//! that they and FP8 have alike.

use half::f16;
use plimsoll_model::{
    config::{Bits, Module, QuantScheme},
    headers::ScaledTensors,
};
use tch::Kind;

use super::words::{column_order, field, stack_onto, unpack_row, words_in};
use crate::{
    Result,
    weights::{Checkpoint, Quantized, floats::tensor_of},
};

/// A module's scales, in f32.
pub struct Scales {
    values: Vec<f32>,
    rows_per_scale: usize,
    scales_per_row: usize,
}

impl Scales {
    pub fn read(tensors: &ScaledTensors) -> Result<Self> {
        let (stored, dtype) = tensors.scales;
        let count = stored.shape().iter().product();
        let values = tensor_of(&stored.read()?, &[count], dtype)?;
        Ok(Self {
            values: values.f_to_kind(Kind::Float)?.try_into()?,
            rows_per_scale: tensors.rows_per_scale,
            scales_per_row: tensors.scales_per_row,
        })
    }

    pub fn of_row(&self, row: usize) -> &[f32] {
        let first = row / self.rows_per_scale * self.scales_per_row;
        &self.values[first..first + self.scales_per_row]
    }
}

/// The zero points, as unsigned codes.
enum Zeros {
    Symmetric,
    /// `[rows in words, groups]`
    InWords(Vec<i32>),
    /// `[rows, groups]`
    Signed(Vec<u8>),
}

impl Zeros {
    fn read(tensors: &ScaledTensors) -> Result<Self> {
        Ok(match tensors.zeros {
            None => Self::Symmetric,
            Some(stored) if stored.is_in_words() => Self::InWords(words_in(&stored.read()?)),
            Some(stored) => Self::Signed(stored.read()?),
        })
    }

    /// `row` and `group` count scales, of which a row has `groups`.
    fn at(&self, row: usize, group: usize, groups: usize, bits: Bits) -> u8 {
        let middle = bits.largest_code() / 2 + 1;
        match self {
            Self::Symmetric => middle,
            Self::InWords(words) => {
                let word = words[row / bits.per_word() * groups + group];
                field(word, row % bits.per_word(), bits)
            }
            Self::Signed(bytes) => bytes[row * groups + group].wrapping_add(middle),
        }
    }
}

/// Reads modules that are packed alike, and stacks neighbours whose columns are in the same order.
pub fn read(
    checkpoint: Checkpoint,
    scheme: QuantScheme,
    modules: &[Module],
    inputs: usize,
) -> Result<Vec<Quantized>> {
    let Checkpoint { headers, settings } = checkpoint;
    let bits = scheme.bits;
    let mut matrices = Vec::new();
    for module in modules {
        let tensors = headers.find_scaled(settings, module, inputs)?;
        let columns = column_order(tensors.groups, scheme)?;
        let scales = Scales::read(&tensors)?;
        let zeros = Zeros::read(&tensors)?;
        let words = unsigned_words(&tensors, inputs)?;
        let row_words = inputs.div_ceil(bits.per_word());

        let matrix = stack_onto(&mut matrices, scheme, inputs, &columns);
        matrix.add_rows(module.outputs, |index, row| {
            let output = module.stored_row(index);
            let row_scales = scales.of_row(output);
            for (group, &scale) in row_scales.iter().enumerate() {
                let zero = zeros.at(
                    output / tensors.rows_per_scale,
                    group,
                    row_scales.len(),
                    bits,
                );
                row.zeros[group] = zero.into();
                row.scales[group] = f16::from_f32(scale);
            }
            unpack_row(&words[output * row_words..], bits, &columns, row.codes);
        });
    }
    Ok(matrices)
}

/// The codes as the packed form has them, whichever form they are stored in.
fn unsigned_words(tensors: &ScaledTensors, inputs: usize) -> Result<Vec<i32>> {
    let bytes = tensors.codes.read()?;
    if tensors.codes.is_in_words() {
        return Ok(words_in(&bytes));
    }
    let word = |signed: &[u8]| {
        let mut bytes = [0; 4];
        for (byte, signed) in bytes.iter_mut().zip(signed) {
            *byte = signed ^ 0x80;
        }
        i32::from_le_bytes(bytes)
    };
    let quads = bytes.chunks(inputs).flat_map(|row| row.chunks(4));
    Ok(quads.map(word).collect())
}
