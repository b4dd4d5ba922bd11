//! A forward pass as one backend operation after another, each of which makes a new tensor.
//!
//! `plimsoll_plan` counts the tensors that are made here, so a change here may need one there.

mod mixers;

use std::rc::Rc;

use plimsoll_kernels::ops::TableIndex;
use plimsoll_model::config::Activation;
use plimsoll_plan::CacheSlot;
use tch::{Kind, Tensor};

use super::{
    experts::{ExpertSet, Mixture, MixtureInput, Route, Router, SortedRoutes, zeros_like},
    mixers::{GatedDeltaNet, SelfAttention},
    ops::{Input, Ops, Residual, Update},
    parts::{AddedTable, Linear, Norm},
    rotary::Rotation,
};
use crate::{
    Error, Result,
    backend::{AdapterRows, Backend, Rowwise, soft_cap},
    batch::Batch,
    memory::StageCache,
    scalar::scalar,
};

pub struct Stepwise<'a> {
    pub rowwise: Rc<dyn Rowwise>,
    pub adapter_rows: &'a [AdapterRows],
    /// There are no sequences in a vision tower, where every row sees every other and nothing is
    /// cached.
    pub sequences: Option<Sequences<'a>>,
}

/// A step's sequences on one device.
pub struct Sequences<'a> {
    pub backend: &'a dyn Backend,
    /// One batch for each cache group. They differ only in their pages.
    pub batches: &'a [Batch],
    pub cache: &'a StageCache,
    /// Each RoPE of the model, at the batch's positions.
    pub rotations: Vec<Rotation>,
}

impl Stepwise<'_> {
    fn sequences(&self) -> Result<&Sequences<'_>> {
        let sequences = self.sequences.as_ref();
        sequences.ok_or_else(|| Error::Torch("a vision tower has no tokens".to_owned()))
    }

    fn batch(&self) -> Result<&Batch> {
        Ok(&self.sequences()?.batches[0])
    }
}

impl Ops for Stepwise<'_> {
    fn adapter_rows(&self) -> &[AdapterRows] {
        self.adapter_rows
    }

    fn embed(&self, table: &Linear, multiplier: f32) -> Result<Tensor> {
        let mut hidden = table.look_up(&self.batch()?.token_ids)?;
        scale(&mut hidden, multiplier)?;
        Ok(hidden)
    }

    fn add_embeddings(&self, hidden: &mut Tensor, table: &AddedTable) -> Result<()> {
        let batch = self.batch()?;
        let indices = match table.index {
            TableIndex::Token => batch.token_ids.shallow_clone(),
            TableIndex::Position => batch.positions.shallow_clone(),
            TableIndex::TokenType => {
                Tensor::f_from_slice(&batch.token_types())?.f_to_device(hidden.device())?
            }
        };
        let indices = indices.f_minimum(&scalar(table.last_row as i32)?)?;
        self.rowwise.add(hidden, &table.rows.look_up(&indices)?)
    }

    fn receive(&self, hidden: Tensor) -> Result<Residual> {
        Ok(Residual::new(
            hidden.f_to_device(self.batch()?.token_ids.device())?,
        ))
    }

    fn receive_per_layer_inputs(&self, inputs: Tensor) -> Result<Tensor> {
        Ok(inputs.f_to_device(self.batch()?.token_ids.device())?)
    }

    fn add(&self, residual: &mut Residual, update: Update) -> Result<()> {
        let mut values = update.values;
        if let Some(norm) = update.norm {
            values = norm.in_f32(&values.f_to_kind(Kind::Float)?)?;
        }
        if update.multiplier != 1.0 {
            values = values.f_to_kind(Kind::Float)?;
            scale(&mut values, update.multiplier)?;
        }
        self.rowwise.add(&mut residual.hidden, &values)?;
        scale(&mut residual.hidden, update.stream_multiplier)
    }

    fn read(&self, residual: &mut Residual, _: &Linear) -> Result<Input> {
        let kind = self.sequences()?.backend.layout().activations;
        Ok(Input::plain(residual.hidden.f_to_kind(kind)?))
    }

    fn norm(&self, residual: &mut Residual, norm: &Norm, _: Option<&Linear>) -> Result<Input> {
        norm.forward_on_stream(&mut residual.hidden)
            .map(Input::plain)
    }

    fn final_norm(&self, residual: &mut Residual, norm: &Norm, _: &Linear) -> Result<Input> {
        let logit_rows = &self.batch()?.logit_rows;
        let hidden = residual.hidden.f_index_select(0, logit_rows)?;
        norm.forward(&hidden).map(Input::plain)
    }

    fn linear(&self, linear: &Linear, input: &Input) -> Result<Tensor> {
        linear.forward_adapted(&input.rows, self.adapter_rows)
    }

    fn attend(&self, attention: &SelfAttention, slot: CacheSlot, qkv: &Tensor) -> Result<Input> {
        self.self_attention(attention, slot, qkv).map(Input::plain)
    }

    fn gated_delta_rule(
        &self,
        net: &GatedDeltaNet,
        slot: CacheSlot,
        projected: &Tensor,
    ) -> Result<Input> {
        self.delta_net(net, slot, projected).map(Input::plain)
    }

    fn activate(
        &self,
        activation: Activation,
        x: &Tensor,
        multipliers: Option<&Tensor>,
        _: &Linear,
    ) -> Result<Input> {
        let mut activated = self.rowwise.activate(activation, x)?;
        if let Some(multipliers) = multipliers {
            activated = activated.f_mul_(multipliers)?;
        }
        Ok(Input::plain(activated))
    }

    fn moe(&self, mixture: &Mixture, experts: &ExpertSet, input: MixtureInput) -> Result<Tensor> {
        let routes = mixture.router.choose(input.router_logits)?;
        let sorted = SortedRoutes::new(&routes);
        let routed = experts.forward(input.x, &sorted)?;
        let weights: Vec<f32> = routes.iter().map(|route| route.weight).collect();
        let top_k = mixture.router.top_k;
        let sum = self
            .rowwise
            .weighted_sums(&routed, &sorted.routed_rows, &weights, top_k)?;
        mixture.finish(sum, input)
    }

    fn sum_routes(
        &self,
        _: &Router,
        experts: &ExpertSet,
        x: &Tensor,
        routes: &[Route],
    ) -> Result<Tensor> {
        let sum = zeros_like(x)?;
        let sorted = SortedRoutes::new(routes);
        sorted.add_to(&sum, || experts.forward(x, &sorted))?;
        Ok(sum)
    }

    fn soft_cap(&self, logits: &Tensor, cap: f32) -> Result<()> {
        soft_cap(logits, cap)
    }
}

fn scale(x: &mut Tensor, multiplier: f32) -> Result<()> {
    if multiplier != 1.0 {
        let _ = x.f_mul_(&scalar(multiplier)?)?;
    }
    Ok(())
}
