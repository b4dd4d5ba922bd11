//! Reads what a LoRA adapter has for a linear layer.

use plimsoll_model::{config::Linear, lora::Adapter};
use tch::{Kind, Tensor};

use super::floats::tensor_of;
use crate::{Result, scalar::scalar};

/// The update of one module, in f32 on the host. It adds `b · a · x` to the module's outputs.
pub struct LoraUpdate {
    /// Where the module's outputs start among those of its linear layer.
    pub first_output: usize,
    /// `[rank, inputs]`
    pub a: Tensor,
    /// `[outputs, rank]`, with the adapter's scale.
    pub b: Tensor,
}

impl LoraUpdate {
    /// One for each of the layer's modules that the adapter changes.
    pub fn read_all(adapter: &Adapter, linear: &Linear) -> Result<Vec<Self>> {
        let mut updates = Vec::new();
        let mut first_output = 0;
        for module in &linear.modules {
            if let Some(update) = adapter.update_of(module) {
                let a = tensor_of(
                    &update.a.tensor.read()?,
                    &[update.rank, linear.inputs],
                    update.a.dtype,
                )?;
                let own_rows = update.b.tensor.read_outputs(module, 0..module.outputs)?;
                let b = tensor_of(&own_rows, &[module.outputs, update.rank], update.b.dtype)?;
                updates.push(Self {
                    first_output,
                    a: a.f_to_kind(Kind::Float)?,
                    b: b.f_to_kind(Kind::Float)?.f_mul_(&scalar(update.scale)?)?,
                });
            }
            first_output += module.outputs;
        }
        Ok(updates)
    }
}
