//! Cases for the kernels that work on each row alone.

use super::{Bench, Case, Columns};
use crate::{
    Ptr, Result,
    ops::{Activate, AddNorm, Formula, Update},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NormKind {
    Rms,
    Layer,
    /// A layer norm whose result also replaces the stream.
    PostLayer,
    /// The stream goes to the output as it is.
    Identity,
    /// There is no output.
    None,
}

#[derive(Debug, Clone, Copy)]
pub struct NormCase {
    pub rows: usize,
    pub width: usize,
    pub kind: NormKind,
    pub adds: bool,
    /// Whether what is added has a norm and multipliers of its own.
    pub scales_update: bool,
    /// Whether the norm gathers its rows from among twice as many, as a model's final norm does.
    pub gathers: bool,
    pub columns: Columns,
}

impl Case for NormCase {
    fn run(&self, bench: &mut Bench) -> Result<Vec<f32>> {
        let Self { rows, width, .. } = *self;
        let stream_rows = if self.gathers { 2 * rows } else { rows };
        let indices = bench.shuffled(stream_rows);
        let residual = bench.floats(stream_rows * width, 4.0)?;
        let out = bench.unwritten(rows * width)?;
        let has_bias = matches!(self.kind, NormKind::Layer | NormKind::PostLayer);
        let kernel = AddNorm {
            residual,
            update: self.update(bench, stream_rows)?,
            row_indices: if self.gathers {
                bench.upload(&indices[..rows])?
            } else {
                Ptr::NULL
            },
            weight: bench.floats_if(self.kind != NormKind::Identity, width, 2.0)?,
            bias: bench.floats_if(has_bias, width, 1.0)?,
            arrangement: bench.arrangement(self.columns, width)?,
            out: if self.kind == NormKind::None {
                Ptr::NULL
            } else {
                out
            },
            rows: rows as u32,
            width: width as u32,
            eps: 0.1,
            replaces_stream: (self.kind == NormKind::PostLayer).into(),
        };
        bench.launch(kernel)?;
        let mut results = bench.read_numbers(out, rows * width)?;
        results.extend(bench.read(residual, stream_rows * width)?);
        Ok(results)
    }
}

impl NormCase {
    fn update(&self, bench: &mut Bench, stream_rows: usize) -> Result<Update> {
        let mut update = Update::NONE;
        if self.adds {
            update.values = bench.numbers(stream_rows * self.width, 2.0)?;
        }
        if self.adds && self.scales_update {
            update.norm_weight = bench.floats(self.width, 2.0)?;
            update.eps = 0.2;
            update.multiplier = 0.7;
            update.stream_multiplier = 1.3;
        }
        Ok(update)
    }
}

#[derive(Debug, Clone, Copy)]
pub struct ActivateCase {
    pub rows: usize,
    pub width: usize,
    pub formula: Formula,
    pub has_multipliers: bool,
    pub columns: Columns,
}

impl Case for ActivateCase {
    fn run(&self, bench: &mut Bench) -> Result<Vec<f32>> {
        let Self { rows, width, .. } = *self;
        let input = bench.numbers(rows * self.formula.input_width(width), 5.0)?;
        let out = bench.unwritten(rows * width)?;
        let multiplier_stride = width + 7;
        let kernel = Activate {
            multipliers: bench.floats_if(self.has_multipliers, rows * multiplier_stride, 2.0)?,
            multiplier_stride: multiplier_stride as u32,
            arrangement: bench.arrangement(self.columns, width)?,
            ..Activate::new(self.formula, input, out, rows, width)
        };
        bench.launch(kernel)?;
        bench.read_numbers(out, rows * width)
    }
}
