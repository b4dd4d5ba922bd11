//! Runs an MLP on a GPU while its weights are on the host. They pass through the GPU a piece at a
//! time, and the portable backend multiplies by each.
//!
//! `plimsoll_plan` counts the tensors that are made here, so a change here may need one there.

use plimsoll_model::config::Activation;
use plimsoll_plan::streamed_rows;
use tch::Tensor;

use crate::{
    Result,
    backend::{Backend, Layout, Libtorch, Rowwise, Streamable, portable::Portable},
    heartbeat,
};

pub struct StreamedMlp<'a> {
    pub gate_up_proj: StreamedLinear<'a>,
    pub activation: Activation,
    pub down_proj: StreamedLinear<'a>,
}

pub struct StreamedLinear<'a> {
    /// The matrices' outputs are joined.
    pub matrices: Vec<&'a dyn Streamable>,
    /// The bias is on the host too.
    pub bias: Option<Tensor>,
}

impl StreamedMlp<'_> {
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let gate_up = self.gate_up_proj.forward(x)?;
        let activated = Libtorch.activate(self.activation, &gate_up)?;
        self.down_proj.forward(&activated)
    }
}

impl StreamedLinear<'_> {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let layout = Layout::of(x)?;
        let backend = Portable::with_layout(layout);
        let outputs: usize = self.matrices.iter().map(|matrix| matrix.rows()).sum();
        let shape = [x.size2()?.0, outputs as i64];
        let mut out = Tensor::f_empty(shape, (layout.activations, layout.device))?;

        let mut first_output = 0;
        for matrix in &self.matrices {
            let piece_rows = streamed_rows(matrix.columns());
            for first in (0..matrix.rows()).step_by(piece_rows) {
                heartbeat::beat();
                let rows = first..matrix.rows().min(first + piece_rows);
                let count = rows.len() as i64;
                matrix.unpack(rows, &|piece| {
                    let product = backend.matrix(piece)?.multiply(x)?;
                    Ok(out.f_narrow(1, first_output, count)?.f_copy_(&product)?)
                })?;
                first_output += count;
            }
        }
        if let Some(bias) = &self.bias {
            Libtorch.add_bias(&mut out, &bias.f_to_device(layout.device)?)?;
        }
        Ok(out)
    }
}
