//! Gemma 4's per-layer embeddings. See [`config::PerLayerEmbeddings`].

use std::rc::Rc;

use plimsoll_model::{
    Dtype,
    config::{self, Activation},
};
use tch::{Device, Kind, Tensor};

use super::{
    loader::Loader,
    ops::{Ops, Residual, Update},
    parts::{Linear, Norm},
};
use crate::{
    Result,
    backend::{Layout, portable::Portable},
    batch::Chunk,
    scalar::scalar,
};

pub struct PerLayerEmbeddings {
    /// The table is in host memory.
    table: Rc<Linear>,
    table_multiplier: f32,
    projection: Linear,
    norm: Norm,
    /// The numbers of one token's input for one layer, and for all layers.
    layer_width: i64,
    width: i64,
}

impl PerLayerEmbeddings {
    pub fn load(loader: &Loader, embeddings: &config::PerLayerEmbeddings) -> Result<Self> {
        let host = if embeddings.table.is_packed() {
            Portable::new(Device::Cpu, Dtype::F32)
        } else {
            Portable::with_layout(Layout {
                device: Device::Cpu,
                ..loader.backend.layout()
            })
        };
        let host_loader = Loader {
            backend: &host,
            target: None,
            ..*loader
        };
        let table = Linear::load_table(&host_loader, &embeddings.table)?;
        Self::with_table(Rc::new(table), loader, embeddings)
    }

    /// Loads all but the table again, on another device.
    pub fn moved(&self, loader: &Loader, embeddings: &config::PerLayerEmbeddings) -> Result<Self> {
        Self::with_table(Rc::clone(&self.table), loader, embeddings)
    }

    fn with_table(
        table: Rc<Linear>,
        loader: &Loader,
        embeddings: &config::PerLayerEmbeddings,
    ) -> Result<Self> {
        Ok(Self {
            table,
            table_multiplier: embeddings.table_multiplier,
            projection: Linear::load(loader, &embeddings.projection)?,
            norm: Norm::load(loader, &embeddings.norm)?,
            layer_width: embeddings.norm.size as i64,
            width: embeddings.table.inputs as i64,
        })
    }

    /// The table's part of the inputs: `[tokens, layers × layer width]`, in f32 on the host.
    pub fn look_up(&self, chunks: &[Chunk]) -> Result<Tensor> {
        let tokens = chunks.iter().flat_map(|chunk| chunk.tokens);
        let ids: Vec<i64> = tokens.map(|&token| token.into()).collect();
        if ids.is_empty() {
            return Ok(Tensor::f_empty(
                [0, self.width],
                (Kind::Float, Device::Cpu),
            )?);
        }
        let mut rows = self.table.look_up(&Tensor::f_from_slice(&ids)?)?;
        Ok(rows.f_mul_(&scalar(self.table_multiplier)?)?)
    }

    /// `[tokens, layers × layer width]`, in f32. `embedded` holds the tokens' embeddings.
    pub fn inputs(
        &self,
        chunks: &[Chunk],
        embedded: &mut Residual,
        ops: &dyn Ops,
    ) -> Result<Tensor> {
        let inputs = ops.receive_per_layer_inputs(self.look_up(chunks)?)?;
        let projected = ops.linear(&self.projection, &ops.read(embedded, &self.projection)?)?;

        let mut pieces = Residual::new(inputs.f_view([-1, self.layer_width])?);
        let update = Update {
            norm: Some(&self.norm),
            ..Update::of(projected.f_view([-1, self.layer_width])?)
        };
        ops.add(&mut pieces, update)?;
        ops.finish_adding(&mut pieces)?;
        Ok(inputs)
    }
}

/// See [`config::PerLayerInput`].
pub struct PerLayerInput {
    gate: Linear,
    activation: Activation,
    projection: Linear,
    norm: Norm,
    /// Where the layer's piece starts in a token's inputs, and its length.
    first: i64,
    width: i64,
}

impl PerLayerInput {
    pub fn load(loader: &Loader, part: &config::PerLayerInput, layer_index: usize) -> Result<Self> {
        let width = part.projection.inputs;
        Ok(Self {
            gate: Linear::load(loader, &part.gate)?,
            activation: part.activation,
            projection: Linear::load(loader, &part.projection)?,
            norm: Norm::load(loader, &part.norm)?,
            first: (layer_index * width) as i64,
            width: width as i64,
        })
    }

    pub fn forward(
        &self,
        residual: &mut Residual,
        inputs: &Tensor,
        ops: &dyn Ops,
    ) -> Result<Update<'_>> {
        let own_inputs = inputs.f_narrow(1, self.first, self.width)?;
        let gates = ops.linear(&self.gate, &ops.read(residual, &self.gate)?)?;
        let gated = ops.activate(self.activation, &gates, Some(&own_inputs), &self.projection)?;
        Ok(Update {
            norm: Some(&self.norm),
            ..Update::of(ops.linear(&self.projection, &gated)?)
        })
    }
}
