//! GPTQ's layout, in which `qweight` is `[inputs in words, outputs]`.

use plimsoll_model::{
    config::{Module, QuantScheme},
    format::Format,
};

use super::words::{Levels, column_order, stack_onto, transposed_words, unpack_row};
use crate::{
    Result,
    weights::{Checkpoint, Quantized},
};

/// Reads modules that are packed alike, and stacks neighbours whose columns are in the same order.
pub fn read(
    checkpoint: Checkpoint,
    scheme: QuantScheme,
    modules: &[Module],
    inputs: usize,
) -> Result<Vec<Quantized>> {
    let Checkpoint { headers, settings } = checkpoint;
    let bits = scheme.bits;
    let row_words = inputs.div_ceil(bits.per_word());
    let mut matrices = Vec::new();
    for module in modules {
        let tensors = headers.find_packed(settings, module, inputs, scheme)?;
        let columns = column_order(tensors.groups, scheme)?;
        let codes = transposed_words(tensors.codes, row_words)?;
        let mut levels = Levels::read(&tensors, module.stored_rows(), scheme.groups(inputs), bits)?;
        if settings.format == Format::GptqV1 {
            // GPTQModel takes the ones off whole words, so a zero of 0 has borrowed from its
            // neighbour.
            let ones = (u32::MAX / u32::from(bits.largest_code())) as i32;
            for word in &mut levels.zeros {
                *word = word.wrapping_add(ones);
            }
        }

        let matrix = stack_onto(&mut matrices, scheme, inputs, &columns);
        matrix.add_rows(module.outputs, |index, mut row| {
            let output = module.stored_row(index);
            levels.fill(output, output % bits.per_word(), &mut row);
            unpack_row(&codes[output * row_words..], bits, &columns, row.codes);
        });
    }
    Ok(matrices)
}
