//! AWQ's layout, in which `qweight` is `[inputs, outputs in words]`.

use plimsoll_model::config::{Module, QuantScheme};

use super::words::{Levels, field, transposed_words};
use crate::{
    Result,
    weights::{Checkpoint, Columns, Quantized},
};

/// Where in its word AWQ has each of eight outputs.
const PLACES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// Reads modules that are packed alike, and stacks them.
pub fn read(
    checkpoint: Checkpoint,
    scheme: QuantScheme,
    modules: &[Module],
    inputs: usize,
) -> Result<Quantized> {
    let Checkpoint { headers, settings } = checkpoint;
    let bits = scheme.bits;
    let mut matrix = Quantized::new(scheme, inputs, Columns::Plain);
    for module in modules {
        let tensors = headers.find_packed(settings, module, inputs, scheme)?;
        let codes = transposed_words(tensors.codes, inputs)?;
        let levels = Levels::read(&tensors, module.stored_rows(), scheme.groups(inputs), bits)?;
        matrix.add_rows(module.outputs, |index, mut row| {
            let output = module.stored_row(index);
            let place = PLACES[output % bits.per_word()];
            levels.fill(output, place, &mut row);
            let words = &codes[output / bits.per_word() * inputs..];
            for (code, &word) in row.codes.iter_mut().zip(words) {
                *code = field(word, place, bits);
            }
        });
    }
    Ok(matrix)
}
