//! The formats whose modules become [`Blocks`]: GGUF, MXFP4 and FP8.

use std::ops::Range;

use plimsoll_kernels::{
    blocks::{BlockLayout, PanelWriter, put_ggml_row},
    sizes::KERNEL_TILE_ROWS,
};
use plimsoll_model::{
    config::{BlockType, Module},
    format::Format,
    headers::{Mxfp4Tensors, StoredTensor},
};

use super::scaled::Scales;
use crate::{
    Result,
    weights::{Blocks, Checkpoint, HostMatrix, parts_of},
};

/// Stacks modules of one type, and gives their matrix to `upload`.
pub fn read<M>(
    checkpoint: Checkpoint,
    block_type: BlockType,
    modules: &[Module],
    inputs: usize,
    upload: impl FnOnce(HostMatrix) -> Result<M>,
) -> Result<M> {
    let find = |module| Source::find(checkpoint, module, inputs);
    let sources = modules.iter().map(find).collect::<Result<Vec<_>>>()?;
    let read_panel = |index: usize, mut panel: PanelWriter| {
        let rows = index * KERNEL_TILE_ROWS..(index + 1) * KERNEL_TILE_ROWS;
        let mut first_lane = 0;
        for (own, outputs) in parts_of(modules, rows) {
            let lanes = first_lane..first_lane + outputs.len();
            first_lane = lanes.end;
            sources[own].put_rows(&modules[own], outputs, &mut panel, lanes)?;
        }
        Ok(())
    };
    let rows = modules.iter().map(|module| module.outputs).sum();
    upload(HostMatrix::Blocks(Blocks {
        layout: BlockLayout::new(block_type, rows, inputs),
        read: &read_panel,
    }))
}

/// The tensors of one module.
enum Source<'a> {
    Ggml(&'a StoredTensor),
    Mxfp4(Mxfp4Tensors<'a>),
    Fp8(&'a StoredTensor, Scales),
}

impl<'a> Source<'a> {
    fn find(checkpoint: Checkpoint<'a>, module: &Module, inputs: usize) -> Result<Self> {
        let Checkpoint { headers, settings } = checkpoint;
        Ok(match settings.format {
            Format::Gguf(_) => Self::Ggml(headers.find_ggml(module, inputs)?),
            Format::Mxfp4 => Self::Mxfp4(headers.find_mxfp4(module, inputs)?),
            _ => {
                let tensors = headers.find_scaled(settings, module, inputs)?;
                Self::Fp8(tensors.codes, Scales::read(&tensors)?)
            }
        })
    }

    /// Writes some of the module's outputs to as many of a panel's lanes.
    fn put_rows(
        &self,
        module: &Module,
        outputs: Range<usize>,
        panel: &mut PanelWriter,
        lanes: Range<usize>,
    ) -> Result<()> {
        let count = outputs.len();
        let read = |tensor: &StoredTensor| tensor.read_outputs(module, outputs.clone());
        match self {
            Self::Ggml(tensor) => {
                for (lane, row) in lanes.zip(rows_in(&read(tensor)?, count)) {
                    put_ggml_row(panel, lane, row);
                }
            }
            Self::Mxfp4(tensors) => {
                let codes = read(tensors.codes)?;
                let exponents = read(tensors.exponents)?;
                let rows = rows_in(&codes, count).zip(rows_in(&exponents, count));
                for (lane, (codes, exponents)) in lanes.zip(rows) {
                    put_mxfp4_row(panel, lane, codes, exponents);
                }
            }
            Self::Fp8(codes, scales) => {
                let codes = read(codes)?;
                for ((lane, output), codes) in lanes.zip(outputs).zip(rows_in(&codes, count)) {
                    panel.put_codes(lane, 0, codes);
                    let row_scales = scales.of_row(module.stored_row(output));
                    for (block, scale) in row_scales.iter().enumerate() {
                        panel.put_scale(lane, block, scale.to_le_bytes());
                    }
                }
            }
        }
        Ok(())
    }
}

fn rows_in(bytes: &[u8], count: usize) -> impl Iterator<Item = &[u8]> {
    bytes.chunks(bytes.len() / count)
}

fn put_mxfp4_row(panel: &mut PanelWriter, lane: usize, codes: &[u8], exponents: &[u8]) {
    let (blocks, _) = codes.as_chunks::<16>();
    for (block, (pairs, &exponent)) in blocks.iter().zip(exponents).enumerate() {
        let pairs = pairs.map(|pair| [pair & 15, pair >> 4]);
        let codes = pairs.as_flattened();
        panel.put_codes(lane, block * codes.len(), codes);
        panel.put_scale(lane, block, [exponent]);
    }
}
