//! An MLP that every token goes through. It may be on the host while its layer is on a GPU.

use std::rc::Rc;

use plimsoll_model::config::{self, Activation};
use plimsoll_plan::LEAST_STREAMED_ROWS;
use tch::Tensor;

use super::{
    loader::Loader,
    ops::{Ops, Residual},
    parts::{Linear, Norm},
    streaming::StreamedMlp,
};
use crate::{
    Result,
    backend::{AdapterRows, Layout, Rowwise},
};

pub struct Mlp {
    gate_up_proj: Linear,
    activation: Activation,
    down_proj: Linear,
    layout: Layout,
    rowwise: Rc<dyn Rowwise>,
    may_stream: bool,
}

impl Mlp {
    pub fn load(loader: &Loader, mlp: &config::Mlp) -> Result<Self> {
        Ok(Self {
            gate_up_proj: Linear::load(loader, &mlp.gate_up_proj)?,
            activation: mlp.activation,
            down_proj: Linear::load(loader, &mlp.down_proj)?,
            layout: loader.backend.layout(),
            rowwise: loader.backend.rowwise(),
            may_stream: loader.may_stream,
        })
    }

    pub fn load_if_any(loader: &Loader, layer: &config::Layer) -> Result<Option<Self>> {
        layer.mlp().map(|mlp| Self::load(loader, mlp)).transpose()
    }

    pub fn forward(&self, residual: &mut Residual, norm: &Norm, ops: &dyn Ops) -> Result<Tensor> {
        if residual.hidden.device() != self.layout.device {
            let normed = ops.norm(residual, norm, None)?;
            return self.forward_offloaded(&normed.rows, ops.adapter_rows());
        }
        let normed = ops.norm(residual, norm, Some(&self.gate_up_proj))?;
        let gate_up = ops.linear(&self.gate_up_proj, &normed)?;
        let activated = ops.activate(self.activation, &gate_up, None, &self.down_proj)?;
        ops.linear(&self.down_proj, &activated)
    }

    /// `x` and the result are on a GPU. Either the rows come to the weights, or the weights to them.
    fn forward_offloaded(&self, x: &Tensor, adapter_rows: &[AdapterRows]) -> Result<Tensor> {
        if self.may_stream
            && x.size2()?.0 as usize >= LEAST_STREAMED_ROWS
            && let Some(streamed) = self.streamed()
        {
            return streamed.forward(x);
        }
        let gate_up = self
            .gate_up_proj
            .forward_adapted(&self.layout.receive(x)?, adapter_rows)?;
        let activated = self.rowwise.activate(self.activation, &gate_up)?;
        Layout::of(x)?.receive(&self.down_proj.forward_adapted(&activated, adapter_rows)?)
    }

    fn streamed(&self) -> Option<StreamedMlp<'_>> {
        Some(StreamedMlp {
            gate_up_proj: self.gate_up_proj.streamed()?,
            activation: self.activation,
            down_proj: self.down_proj.streamed()?,
        })
    }
}
