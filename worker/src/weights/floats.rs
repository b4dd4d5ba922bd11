//! Weights that a checkpoint stores as floats.

use std::ops::Range;

use plimsoll_model::{
    Dtype,
    config::{Linear, Module, Stored},
    headers::Headers,
};
use plimsoll_plan::PIECE_WEIGHTS;
use tch::{Kind, Tensor};

use super::parts_of;
use crate::{Result, layout::kind_of};

/// A matrix of floats that is read in pieces.
pub struct Floats<'a> {
    pub rows: usize,
    pub columns: usize,
    /// Gives these rows as a host tensor, of any float type.
    pub read: &'a dyn Fn(Range<usize>) -> Result<Tensor>,
}

impl Floats<'_> {
    /// Gives `take` a matrix that is on the host already.
    pub fn of_tensor<T>(matrix: &Tensor, take: impl FnOnce(&Floats) -> Result<T>) -> Result<T> {
        let (rows, columns) = matrix.size2()?;
        take(&Floats {
            rows: rows as usize,
            columns: columns as usize,
            read: &|rows| Ok(matrix.f_narrow(0, rows.start as i64, rows.len() as i64)?),
        })
    }

    /// Each piece with its first row, which is a multiple of 16.
    pub fn pieces(&self, kind: Kind) -> impl Iterator<Item = Result<(usize, Tensor)>> {
        let piece_rows = (PIECE_WEIGHTS / self.columns / 16).max(1) * 16;
        (0..self.rows).step_by(piece_rows).map(move |first| {
            let end = self.rows.min(first + piece_rows);
            let piece = (self.read)(first..end)?.f_to_kind(kind)?;
            Ok((first, piece))
        })
    }
}

/// Some rows of the matrix that these modules' weights make when they are stacked.
pub(super) fn read_stacked_rows(
    headers: &Headers,
    linear: &Linear,
    modules: &[Module],
    wanted: Range<usize>,
) -> Result<Tensor> {
    let mut parts = Vec::new();
    for (index, outputs) in parts_of(modules, wanted) {
        let module = &modules[index];
        let (name, shape) = linear.weight(module);
        parts.push(match linear.stored {
            Stored::Transposed => {
                let whole = read_rows(headers, &name, &shape, 0..linear.inputs)?.f_tr()?;
                whole.f_narrow(0, outputs.start as i64, outputs.len() as i64)?
            }
            Stored::Rows | Stored::Patches(_) => {
                read_outputs(headers, &name, &shape, module, outputs)?.f_flatten(1, -1)?
            }
        });
    }
    if parts.len() == 1 {
        return Ok(parts.remove(0));
    }
    Ok(Tensor::f_cat(&parts, 0)?)
}

/// The rows of a stored weight or bias that give some of a module's outputs.
pub(super) fn read_outputs(
    headers: &Headers,
    name: &str,
    shape: &[usize],
    module: &Module,
    outputs: Range<usize>,
) -> Result<Tensor> {
    let (stored, dtype) = headers.find(name, shape)?;
    let own_shape = [&[outputs.len()], &shape[1..]].concat();
    tensor_of(&stored.read_outputs(module, outputs)?, &own_shape, dtype)
}

/// A range of a stored tensor's first dimension.
pub(super) fn read_rows(
    headers: &Headers,
    name: &str,
    shape: &[usize],
    rows: Range<usize>,
) -> Result<Tensor> {
    let (stored, dtype) = headers.find(name, shape)?;
    let own_shape = [&[rows.len()], &shape[1..]].concat();
    tensor_of(&stored.read_rows(rows)?, &own_shape, dtype)
}

pub(super) fn tensor_of(bytes: &[u8], shape: &[usize], dtype: Dtype) -> Result<Tensor> {
    let shape: Vec<i64> = shape.iter().map(|&size| size as i64).collect();
    Ok(Tensor::f_from_data_size(bytes, &shape, kind_of(dtype))?)
}
