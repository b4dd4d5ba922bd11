//! A case for the kernels of the gated delta net, run as a model runs them.

use bytemuck::Zeroable;
use plimsoll_model::config::DeltaHeads;

use super::{Bench, Case, Columns};
use crate::{
    NumberType, Ptr, Result,
    ops::{DeltaChunked, DeltaConv, DeltaNet, DeltaNorm, DeltaRecurrent},
    step::{NONE, Row, Run},
};

/// This divides no head, so that heads start in the middle of pages.
const ROWS_PER_PAGE: usize = 11;
/// A sequence's list of pages starts with some that belong to other layers.
const FIRST_PAGE: usize = 2;

#[derive(Debug, Clone)]
pub struct DeltaNetCase {
    pub heads: DeltaHeads,
    /// For each step, the new tokens of each sequence.
    pub steps: Vec<Vec<usize>>,
    pub columns: Columns,
}

impl Case for DeltaNetCase {
    fn run(&self, bench: &mut Bench) -> Result<Vec<f32>> {
        let heads = self.heads;
        let sequences = self.steps.iter().map(Vec::len).max().unwrap_or(0);
        let list_length = FIRST_PAGE + heads.state_rows().div_ceil(ROWS_PER_PAGE);
        let pages = bench.shuffled(2 * sequences * list_length);
        let layer = DeltaNet {
            projected: Ptr::NULL,
            convolved: Ptr::NULL,
            a_log: bench.floats(heads.value, 1.0)?,
            dt_bias: bench.floats(heads.value, 5.0)?,
            runs: Ptr::NULL,
            page_lists: bench.upload(&pages)?,
            // A float takes two numbers.
            cache: bench.unwritten_cache(pages.len(), 2 * ROWS_PER_PAGE * heads.key_dim)?,
            first_page: FIRST_PAGE as u32,
            rows_per_page: ROWS_PER_PAGE as u32,
            tokens: 0,
            run_count: 0,
            key_heads: heads.key as u32,
            value_heads: heads.value as u32,
            key_dim: heads.key_dim as u32,
            value_dim: heads.value_dim as u32,
            is_tiled: heads.is_tiled.into(),
        };

        let mut steps_taken = vec![0; sequences];
        let mut results = Vec::new();
        for step in &self.steps {
            let mut runs = Vec::new();
            let mut rows = Vec::new();
            for (sequence, (&new, taken)) in step.iter().zip(&mut steps_taken).enumerate() {
                let list = |turn: usize| ((2 * sequence + turn % 2) * list_length) as u32;
                runs.push(Run {
                    first_row: rows.len() as u32,
                    rows: new as u32,
                    source: if *taken == 0 { NONE } else { list(*taken) },
                    target: list(*taken + 1),
                });
                let row = Row {
                    slot: 0,
                    sequence: sequence as u32,
                    ..Row::PADDING
                };
                rows.resize(rows.len() + new, row);
                *taken += 1;
            }
            runs.push(Run::zeroed());
            rows.push(Row::PADDING);
            results.extend(self.step(bench, layer, &runs, &rows)?);
        }
        Ok(results)
    }

    /// The chunked kernel rounds the state for its matmuls, and the norm enlarges what that loses.
    fn tolerance(&self, numbers: NumberType) -> f32 {
        match numbers {
            NumberType::F16 => 0.008,
            NumberType::Bf16 => 0.064,
        }
    }
}

impl DeltaNetCase {
    fn step(
        &self,
        bench: &mut Bench,
        layer: DeltaNet,
        runs: &[Run],
        rows: &[Row],
    ) -> Result<Vec<f32>> {
        let heads = self.heads;
        let tokens = rows.len();
        let net = DeltaNet {
            projected: bench.numbers(tokens * heads.projected_width(), 2.0)?,
            convolved: bench.unwritten(tokens * heads.conv_width())?,
            runs: bench.upload(runs)?,
            tokens: tokens as u32,
            run_count: runs.len() as u32,
            ..layer
        };
        let conv = DeltaConv {
            net,
            rows: bench.upload(rows)?,
            weights: bench.floats(heads.conv_width() * heads.taps, 1.0)?,
            taps: heads.taps as u32,
            eps: 0.1,
        };
        let out = bench.unwritten(tokens * heads.value_width())?;
        let norm = DeltaNorm {
            net,
            rows: conv.rows,
            weight: bench.floats(heads.value_dim, 1.5)?,
            arrangement: bench.arrangement(self.columns, heads.value_width())?,
            out,
            eps: 1e-4,
        };
        bench.launch(conv)?;
        bench.launch(DeltaRecurrent(net))?;
        bench.launch(DeltaChunked(net))?;
        bench.launch(norm)?;
        bench.read_numbers(out, tokens * heads.value_width())
    }
}
