//! Reads a checkpoint a piece at a time, so that the host never holds the whole model, or any large
//! part twice.

mod blocks;
mod floats;
mod formats;
mod lora;
mod quantized;
mod stamps;

use std::ops::Range;

use plimsoll_model::{
    config::{Linear, Module},
    headers::{FormatSettings, Headers},
};
use tch::{Kind, Tensor};

pub use self::{
    blocks::Blocks,
    floats::Floats,
    formats::at_load::{quantize, rotate},
    lora::LoraUpdate,
    quantized::{Columns, Quantized, Row},
    stamps::FileStamps,
};
use crate::Result;

/// A matrix on the host, in one of the forms that every backend starts from.
pub enum HostMatrix<'a> {
    Floats(&'a Floats<'a>),
    Quantized(Quantized),
    Blocks(Blocks<'a>),
}

impl HostMatrix<'_> {
    pub fn rows(&self) -> usize {
        match self {
            Self::Floats(floats) => floats.rows,
            Self::Quantized(packed) => packed.rows,
            Self::Blocks(blocks) => blocks.layout.rows,
        }
    }
}

/// A model's tensors, and the format that they are to be read in.
#[derive(Clone, Copy)]
pub struct Checkpoint<'a> {
    pub headers: &'a Headers,
    pub settings: FormatSettings,
}

impl Checkpoint<'_> {
    /// Reads a linear layer's modules in order, and gives each matrix to `upload`. Neighbouring
    /// modules are stacked into one matrix where they are encoded alike.
    pub fn matrices<M>(
        &self,
        linear: &Linear,
        mut upload: impl FnMut(HostMatrix) -> Result<M>,
    ) -> Result<Vec<M>> {
        let mut matrices = Vec::new();
        let encoded_alike = |one: &Module, next: &Module| one.encoding == next.encoding;
        for modules in linear.modules.chunk_by(encoded_alike) {
            matrices.extend(formats::read(*self, linear, modules, &mut upload)?);
        }
        Ok(matrices)
    }

    /// The biases of a linear layer's modules end to end, in f32 on the host.
    pub fn bias(&self, linear: &Linear) -> Result<Tensor> {
        let mut parts = Vec::new();
        for module in &linear.modules {
            let name = format!("{}.bias", module.name);
            let shape = [module.stored_rows()];
            let part =
                floats::read_outputs(self.headers, &name, &shape, module, 0..module.outputs)?;
            parts.push(part.f_to_kind(Kind::Float)?);
        }
        Ok(Tensor::f_cat(&parts, 0)?)
    }

    /// A whole tensor of floats, in f32 on the host.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let stored = floats::read_rows(self.headers, name, shape, 0..shape[0])?;
        Ok(stored.f_to_kind(Kind::Float)?)
    }
}

/// Cuts some rows of stacked modules into a part for each module that has any. A part is the
/// module's index and its own outputs.
fn parts_of(modules: &[Module], rows: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
    let parts = modules.iter().scan(0, move |first_row, module| {
        let start = rows.start.saturating_sub(*first_row);
        let end = rows.end.saturating_sub(*first_row).min(module.outputs);
        *first_row += module.outputs;
        Some(start..end)
    });
    parts.enumerate().filter(|(_, outputs)| !outputs.is_empty())
}
