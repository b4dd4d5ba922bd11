//! Reads each checkpoint format into a [`HostMatrix`]. A packed format is a module here, and one
//! arm in [`read`].

pub(super) mod at_load;
mod awq;
mod blocks;
mod gptq;
mod scaled;
mod words;

use plimsoll_model::{
    config::{Encoding, Linear, Module},
    format::Format,
};

use super::{Checkpoint, Floats, HostMatrix, floats::read_stacked_rows};
use crate::Result;

/// Reads modules that have the same encoding, and gives each matrix that they make to `upload`.
pub(super) fn read<M>(
    checkpoint: Checkpoint,
    linear: &Linear,
    modules: &[Module],
    mut upload: impl FnMut(HostMatrix) -> Result<M>,
) -> Result<Vec<M>> {
    let Checkpoint { headers, settings } = checkpoint;
    let outputs: Vec<_> = modules.iter().map(|module| module.outputs).collect();
    let floats = Floats {
        rows: outputs.iter().sum(),
        columns: linear.inputs,
        read: &|rows| read_stacked_rows(headers, linear, modules, rows),
    };
    let inputs = linear.inputs;
    let scheme = match modules[0].encoding {
        Encoding::Floats => return Ok(vec![upload(HostMatrix::Floats(&floats))?]),
        Encoding::Blocks(block_type) => {
            let matrix = blocks::read(checkpoint, block_type, modules, inputs, upload)?;
            return Ok(vec![matrix]);
        }
        Encoding::Affine(scheme) => scheme,
    };
    let packed = match settings.format {
        Format::GptqV1 | Format::GptqV2 => gptq::read(checkpoint, scheme, modules, inputs)?,
        Format::Awq => vec![awq::read(checkpoint, scheme, modules, inputs)?],
        Format::CompressedTensors { .. } | Format::Fp8 => {
            scaled::read(checkpoint, scheme, modules, inputs)?
        }
        // In any other format, only `--quantize` makes a module affine.
        Format::AtLoad(_) | Format::Floats | Format::Mxfp4 | Format::Gguf(_) => {
            vec![at_load::quantize(&floats, &outputs, scheme)?]
        }
    };
    packed
        .into_iter()
        .map(|matrix| upload(HostMatrix::Quantized(matrix)))
        .collect()
}
