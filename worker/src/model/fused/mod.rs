//! A forward pass on Plimsoll's CUDA kernels, which write only into the workspace. An operation
//! whose kernel is disabled goes to the portable backend instead.
//!
//! Every launch here is safe for the same reasons. Each buffer is reached through a method that
//! checks its extent. Weights have the shapes that the model's config gives them, and outlive the
//! workspace and its graphs. The packet that is uploaded before the launch has `shape`, and names
//! only pages that the KV cache has.
#![allow(unsafe_code)]

mod experts;
mod matmul;
mod mixers;

use plimsoll_kernels::{
    Arrangement, Kernel, KernelGroup, Ptr,
    ops::{self as kernels, Activate, AddNorm, Embed, Formula, TableIndex},
    step::Row,
};
use plimsoll_model::config::Activation;
use plimsoll_plan::{CacheSlot, Target};
use tch::Tensor;

use super::{
    experts::{ExpertSet, ExpertWeights, Mixture, MixtureInput, Route, Router},
    mixers::{GatedDeltaNet, SelfAttention},
    ops::{Input, Ops, Residual, Update},
    parts::{AddedTable, Linear, Norm},
    rotary::Rotary,
    stepwise::Stepwise,
};
use crate::{
    Error, Result,
    backend::{
        AdapterRows,
        cuda::{KernelMatrix, Launcher, StepShape, Workspace, address_of, address_or_null},
    },
    memory::Slabs,
};

/// Where and for what a step's kernels are launched.
#[derive(Clone, Copy)]
pub struct KernelStep<'a> {
    pub launcher: &'a Launcher<'a>,
    pub workspace: &'a Workspace,
    pub target: &'a Target,
    pub shape: StepShape,
}

pub struct Fused<'a> {
    pub step: KernelStep<'a>,
    /// libtorch adds the adapters' updates, so a graph has none.
    pub adapter_rows: &'a [AdapterRows],
    /// The RoPE tables of the model.
    pub rotaries: &'a [Rotary],
    /// There are no slabs if the attention kernels are disabled.
    pub slabs: Option<&'a Slabs>,
    /// The fallback is `None` if the plan says that every operation has its kernel.
    pub portable: Option<&'a Stepwise<'a>>,
}

impl Ops for Fused<'_> {
    fn adapter_rows(&self) -> &[AdapterRows] {
        self.adapter_rows
    }

    fn embed(&self, table: &Linear, multiplier: f32) -> Result<Tensor> {
        let Some([table]) = table.kernel_matrices() else {
            return self.portable()?.embed(table, multiplier);
        };
        let hidden = self.residual_buffer(table.matrix.columns as usize)?;
        self.launch(Embed {
            multiplier,
            ..self.lookup(table, &hidden)?
        })?;
        Ok(hidden)
    }

    fn add_embeddings(&self, hidden: &mut Tensor, table: &AddedTable) -> Result<()> {
        let Some([matrix]) = table.rows.kernel_matrices() else {
            return self.portable()?.add_embeddings(hidden, table);
        };
        self.launch(Embed {
            index: table.index,
            ..self.lookup(matrix, hidden)?
        })
    }

    fn receive(&self, hidden: Tensor) -> Result<Residual> {
        self.step.workspace.residual.fill(&hidden)?;
        Ok(Residual::new(self.residual_buffer(width_of(&hidden)?)?))
    }

    /// A graph is recorded without tokens. Its inputs are put in the buffer before each launch.
    fn receive_per_layer_inputs(&self, inputs: Tensor) -> Result<Tensor> {
        let buffer = &self.step.workspace.per_layer_inputs;
        buffer.fill(&inputs)?;
        buffer.matrix(self.step.shape.tokens, width_of(&inputs)?)
    }

    fn add(&self, residual: &mut Residual, update: Update) -> Result<()> {
        if !self.runs(KernelGroup::Norm) {
            return self.portable()?.add(residual, update);
        }
        let record = kernels::Update {
            values: address_of(&update.values),
            norm_weight: weight_or_null(update.norm),
            eps: update.norm.map_or(0.0, |norm| norm.eps as f32),
            multiplier: update.multiplier,
            stream_multiplier: update.stream_multiplier,
        };
        residual.pending = Some((record, update.values));
        Ok(())
    }

    fn finish_adding(&self, residual: &mut Residual) -> Result<()> {
        if residual.pending.is_none() {
            return Ok(());
        }
        self.add_and(residual, |adding| adding)
    }

    fn read(&self, residual: &mut Residual, next: &Linear) -> Result<Input> {
        if !self.runs(KernelGroup::Norm) {
            return self.portable()?.read(residual, next);
        }
        self.add_and_norm(
            residual,
            None,
            Some(next),
            self.step.shape.tokens,
            Ptr::NULL,
        )
    }

    fn norm(&self, residual: &mut Residual, norm: &Norm, next: Option<&Linear>) -> Result<Input> {
        if !self.runs(KernelGroup::Norm) {
            return self.portable()?.norm(residual, norm, next);
        }
        self.add_and_norm(
            residual,
            Some(norm),
            next,
            self.step.shape.tokens,
            Ptr::NULL,
        )
    }

    fn final_norm(&self, residual: &mut Residual, norm: &Norm, next: &Linear) -> Result<Input> {
        if !self.runs(KernelGroup::Norm) {
            return self.portable()?.final_norm(residual, norm, next);
        }
        let shape = self.step.shape;
        let logit_indices = shape.logit_indices_in(self.packet()?);
        self.add_and_norm(
            residual,
            Some(norm),
            Some(next),
            shape.logit_rows,
            logit_indices,
        )
    }

    fn linear(&self, linear: &Linear, input: &Input) -> Result<Tensor> {
        self.multiply_into(&self.step.workspace.output, linear, input)
    }

    fn router_logits(&self, router: &Linear, input: &Input) -> Result<Tensor> {
        self.multiply_into(&self.step.workspace.router_logits, router, input)
    }

    fn attend(&self, attention: &SelfAttention, slot: CacheSlot, qkv: &Tensor) -> Result<Input> {
        match self.slabs {
            Some(slabs) => self.self_attention(attention, slabs, slot, qkv),
            None => self.portable()?.attend(attention, slot, qkv),
        }
    }

    fn gated_delta_rule(
        &self,
        net: &GatedDeltaNet,
        slot: CacheSlot,
        projected: &Tensor,
    ) -> Result<Input> {
        match self.slabs {
            Some(slabs) => self.delta_net(net, slabs, slot, projected),
            None => self.portable()?.gated_delta_rule(net, slot, projected),
        }
    }

    fn activate(
        &self,
        activation: Activation,
        x: &Tensor,
        multipliers: Option<&Tensor>,
        next: &Linear,
    ) -> Result<Input> {
        if !self.runs(KernelGroup::Activation) {
            return self.portable()?.activate(activation, x, multipliers, next);
        }
        let formula = Formula::from(activation);
        let tokens = self.step.shape.tokens;
        let width = width_of(x)? / formula.input_width(1);
        let (input, arrangement) = self.input_for(Some(next), tokens, width)?;
        self.launch(Activate {
            arrangement,
            multipliers: address_or_null(multipliers),
            multiplier_stride: multipliers.map_or(0, |rows| rows.stride()[0] as u32),
            ..Activate::new(
                formula,
                address_of(x),
                address_of(&input.rows),
                tokens,
                width,
            )
        })?;
        Ok(input)
    }

    fn moe(&self, mixture: &Mixture, experts: &ExpertSet, input: MixtureInput) -> Result<Tensor> {
        match experts.gate_up_proj.weights {
            ExpertWeights::ForKernels(_) => self.fused_moe(mixture, experts, input),
            ExpertWeights::ForBackend(_) => self.portable()?.moe(mixture, experts, input),
        }
    }

    fn sum_routes(
        &self,
        router: &Router,
        experts: &ExpertSet,
        x: &Tensor,
        routes: &[Route],
    ) -> Result<Tensor> {
        match experts.gate_up_proj.weights {
            ExpertWeights::ForKernels(_) => self.fused_sum_routes(router, experts, x, routes),
            ExpertWeights::ForBackend(_) => self.portable()?.sum_routes(router, experts, x, routes),
        }
    }

    fn soft_cap(&self, logits: &Tensor, cap: f32) -> Result<()> {
        if !self.runs(KernelGroup::Activation) {
            return self.portable()?.soft_cap(logits, cap);
        }
        let address = address_of(logits);
        let rows = self.step.shape.logit_rows;
        self.launch(Activate::new(
            Formula::soft_cap(cap),
            address,
            address,
            rows,
            width_of(logits)?,
        ))
    }
}

impl Fused<'_> {
    fn runs(&self, group: KernelGroup) -> bool {
        self.step.target.runs(group)
    }

    fn portable(&self) -> Result<&Stepwise<'_>> {
        self.portable.ok_or_else(|| {
            Error::Torch(
                "an operation has no kernel, and the plan has no room for libtorch's".to_owned(),
            )
        })
    }

    fn launch(&self, kernel: impl Kernel) -> Result<()> {
        // SAFETY: see the top of this file.
        unsafe { self.step.launcher.launch(kernel) }
    }

    fn packet(&self) -> Result<Ptr<u32>> {
        let words = self.step.shape.fixed_words();
        self.step.workspace.packet.array(words)
    }

    /// Views the residual buffer as `[tokens, width]`.
    fn residual_buffer(&self, width: usize) -> Result<Tensor> {
        let tokens = self.step.shape.tokens;
        self.step.workspace.residual.matrix(tokens, width)
    }

    fn rows(&self, cache_group: usize) -> Result<Ptr<Row>> {
        Ok(self.step.shape.rows_in(self.packet()?, cache_group))
    }

    /// The buffer for a matmul's input, and what its producer must do to the columns. The producer
    /// can serve only one matrix, and no adapter.
    fn input_for(
        &self,
        next: Option<&Linear>,
        rows: usize,
        width: usize,
    ) -> Result<(Input, Arrangement)> {
        let rows = self.step.workspace.input.matrix(rows, width)?;
        let next = next.filter(|_| self.adapter_rows.is_empty());
        let Some([only]) = next.and_then(Linear::kernel_matrices) else {
            return Ok((Input::plain(rows), Arrangement::NONE));
        };
        let input = Input {
            rows,
            is_arranged: true,
        };
        Ok((input, only.arrangement))
    }

    /// The kernel that writes the tokens' rows of a table to `hidden`.
    fn lookup(&self, table: &KernelMatrix, hidden: &Tensor) -> Result<Embed> {
        let shape = self.step.shape;
        Ok(Embed {
            table: table.matrix,
            arrangement: table.arrangement,
            rows: self.rows(0)?,
            results: self.step.workspace.results.array(shape.logit_rows)?,
            residual: address_of(hidden),
            multiplier: 1.0,
            tokens: shape.tokens as u32,
            index: TableIndex::Token,
        })
    }

    /// Launches the kernel that adds the pending update, with whatever else `extend` asks of it.
    fn add_and(
        &self,
        residual: &mut Residual,
        extend: impl FnOnce(AddNorm) -> AddNorm,
    ) -> Result<()> {
        let (rows, width) = residual.hidden.size2()?;
        let pending = residual.pending.take();
        let update = pending
            .as_ref()
            .map_or(kernels::Update::NONE, |(update, _)| *update);
        let hidden = address_of(&residual.hidden);
        self.launch(extend(AddNorm::new(
            hidden,
            update,
            rows as usize,
            width as usize,
        )))
    }

    fn add_and_norm(
        &self,
        residual: &mut Residual,
        norm: Option<&Norm>,
        next: Option<&Linear>,
        rows: usize,
        row_indices: Ptr<u32>,
    ) -> Result<Input> {
        let (input, arrangement) = self.input_for(next, rows, width_of(&residual.hidden)?)?;
        self.add_and(residual, |adding| AddNorm {
            row_indices,
            weight: weight_or_null(norm),
            bias: address_or_null(norm.and_then(|norm| norm.bias.as_ref())),
            arrangement,
            out: address_of(&input.rows),
            rows: rows as u32,
            eps: norm.map_or(0.0, |norm| norm.eps as f32),
            replaces_stream: norm.is_some_and(|norm| norm.replaces_stream).into(),
            ..adding
        })?;
        Ok(input)
    }
}

fn width_of(rows: &Tensor) -> Result<usize> {
    Ok(rows.size2()?.1 as usize)
}

fn weight_or_null(norm: Option<&Norm>) -> Ptr<f32> {
    address_or_null(norm.map(|norm| &norm.weight))
}
