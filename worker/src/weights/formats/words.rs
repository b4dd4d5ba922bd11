//! What GPTQ, AWQ and compressed-tensors share. All put codes into 32-bit words from the low bits up.

use half::f16;
use plimsoll_model::{
    config::{Bits, QuantScheme},
    headers::{PackedTensors, StoredTensor},
};
use tch::{Kind, Tensor};

use crate::{
    Result,
    weights::{Columns, Quantized, Row, floats::tensor_of},
};

/// A module's zeros and scales.
pub struct Levels {
    /// `[outputs in words, groups]`
    pub zeros: Vec<i32>,
    /// `[outputs, groups]`
    scales: Vec<f32>,
    groups: usize,
    bits: Bits,
}

impl Levels {
    /// The checkpoint has `qzeros` as `[groups, outputs in words]`, and `scales` as `[groups,
    /// outputs]`.
    pub fn read(
        tensors: &PackedTensors,
        outputs: usize,
        groups: usize,
        bits: Bits,
    ) -> Result<Self> {
        let zeros = transposed_words(tensors.zeros, groups)?;
        let (scales, dtype) = tensors.scales;
        let scales = tensor_of(&scales.read()?, &[groups, outputs], dtype)?;
        let scales = scales.f_tr()?.f_to_kind(Kind::Float)?.f_reshape(-1)?;
        Ok(Self {
            zeros,
            scales: scales.try_into()?,
            groups,
            bits,
        })
    }

    /// Fills in the zeros and scales of an output, which has this place in its words.
    pub fn fill(&self, output: usize, place: usize, row: &mut Row) {
        let word = output / self.bits.per_word();
        for group in 0..self.groups {
            let zeros = self.zeros[word * self.groups + group];
            row.zeros[group] = field(zeros, place, self.bits).into();
            row.scales[group] = f16::from_f32(self.scales[output * self.groups + group]);
        }
    }
}

/// The code at this place in a word.
pub fn field(word: i32, place: usize, bits: Bits) -> u8 {
    (word >> (place * bits as usize)) as u8 & bits.largest_code()
}

/// The transpose of a stored matrix of words that has this many rows.
pub fn transposed_words(stored: &StoredTensor, rows: usize) -> Result<Vec<i32>> {
    let bytes = stored.read()?;
    let shape = [rows as i64, (bytes.len() / 4 / rows) as i64];
    let words = Tensor::f_from_data_size(&bytes, &shape, Kind::Int)?;
    drop(bytes);
    let transposed = words.f_tr()?.f_reshape(-1)?;
    drop(words);
    Ok(transposed.try_into()?)
}

pub fn words_in(bytes: &[u8]) -> Vec<i32> {
    let (words, _) = bytes.as_chunks();
    words.iter().copied().map(i32::from_le_bytes).collect()
}

/// The matrix that a module's rows are added to: the last one if its columns are in the same order,
/// and otherwise a new one.
pub fn stack_onto<'a>(
    matrices: &'a mut Vec<Quantized>,
    scheme: QuantScheme,
    inputs: usize,
    columns: &Columns,
) -> &'a mut Quantized {
    if matrices
        .last()
        .is_none_or(|last| last.arrangement != *columns)
    {
        matrices.push(Quantized::new(scheme, inputs, columns.clone()));
    }
    let last = matrices.len() - 1;
    &mut matrices[last]
}

pub fn unpack_row(words: &[i32], bits: Bits, columns: &Columns, codes: &mut [u8]) {
    let shift = bits.per_word().trailing_zeros();
    let code_of = |column: usize| field(words[column >> shift], column & ((1 << shift) - 1), bits);
    if let Columns::Reordered(order) = columns {
        for (code, &column) in codes.iter_mut().zip(order) {
            *code = code_of(column as usize);
        }
    } else {
        for (column, code) in codes.iter_mut().enumerate() {
            *code = code_of(column);
        }
    }
}

/// Act-order scatters each group's columns. Sorted by group, they are neighbours again.
pub fn column_order(g_idx: Option<&StoredTensor>, scheme: QuantScheme) -> Result<Columns> {
    let Some(g_idx) = g_idx else {
        return Ok(Columns::Plain);
    };
    let groups = words_in(&g_idx.read()?);
    let mut order: Vec<i32> = (0..groups.len() as i32).collect();
    order.sort_by_key(|&column| groups[column as usize]);
    for (place, &column) in order.iter().enumerate() {
        if groups[column as usize] != (place / scheme.group) as i32 {
            let problem = format!(
                "does not give each group {} columns, as `group_size` says",
                scheme.group
            );
            return Err(g_idx.refuse(problem).into());
        }
    }
    if order.is_sorted() {
        Ok(Columns::Plain)
    } else {
        Ok(Columns::Reordered(order))
    }
}
