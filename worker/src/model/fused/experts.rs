//! The kernels of a mixture of experts. While the GPU has all of a layer's experts, the host never
//! learns how tokens are routed, so the same seven launches serve every step.

use plimsoll_kernels::{
    Ptr,
    ops::{self as kernels, Activate, ExpertMatmul, Formula, SortRoutes, SumExperts},
    routing::{Routing, RoutingShape},
    step::NONE,
};
use tch::{Kind, Tensor};

use super::{Fused, weight_or_null, width_of};
use crate::{
    Error, Result,
    backend::cuda::{address_of, address_or_null},
    model::experts::{
        ExpertLinear, ExpertSet, ExpertWeights, Mixture, MixtureInput, Route, Router,
    },
};

/// What a grouped matmul's input is made from.
enum Source {
    /// Each routed row is a copy of its token's row.
    Tokens(Ptr<u16>),
    /// The routed rows go through an activation.
    RoutedRows(Ptr<u16>, Formula),
}

impl Fused<'_> {
    pub(super) fn fused_moe(
        &self,
        mixture: &Mixture,
        experts: &ExpertSet,
        input: MixtureInput,
    ) -> Result<Tensor> {
        let MixtureInput {
            x,
            router_logits,
            shared_output,
        } = input;
        let router = &mixture.router;
        let routing = self.routing(router)?;
        self.launch(kernels::Route {
            routing,
            rows: self.rows(0)?,
            logits: address_of(router_logits),
            expert_scales: address_or_null(router.per_expert_scale.as_ref()),
            logit_stride: width_of(router_logits)? as u32,
            normalizes: router.norm_topk_prob.into(),
        })?;
        let routed = self.routed_rows(experts, routing, x)?;

        let width = width_of(x)?;
        let out = self
            .step
            .workspace
            .output
            .matrix(self.step.shape.tokens, width)?;
        let shared = mixture.shared.as_ref();
        let routed_norm = mixture.routed_norm.as_ref();
        let shared_norm = shared.and_then(|shared| shared.output_norm.as_ref());
        self.launch(SumExperts {
            routing,
            routed,
            shared: address_or_null(shared_output),
            routed_norm: weight_or_null(routed_norm),
            shared_norm: weight_or_null(shared_norm),
            gate_logits: if shared.is_some_and(|shared| shared.is_gated) {
                address_of(router_logits).at(router.num_experts)
            } else {
                Ptr::NULL
            },
            out: address_of(&out),
            width: width as u32,
            gate_stride: width_of(router_logits)? as u32,
            eps: routed_norm
                .or(shared_norm)
                .map_or(0.0, |norm| norm.eps as f32),
        })?;
        Ok(out)
    }

    pub(super) fn fused_sum_routes(
        &self,
        router: &Router,
        experts: &ExpertSet,
        x: &Tensor,
        routes: &[Route],
    ) -> Result<Tensor> {
        let choices = choices(routes, self.step.shape.tokens, router.top_k);
        let words = Tensor::f_from_slice::<i32>(bytemuck::cast_slice(&choices))?;
        self.step.workspace.routing.fill(&words.f_view([1, -1])?)?;
        let routing = self.routing(router)?;
        let routed = self.routed_rows(experts, routing, x)?;

        // The shared expert's output may lie in the workspace's buffer.
        let out = x.f_empty_like()?;
        self.launch(SumExperts {
            routing,
            routed,
            shared: Ptr::NULL,
            routed_norm: Ptr::NULL,
            shared_norm: Ptr::NULL,
            gate_logits: Ptr::NULL,
            out: address_of(&out),
            width: width_of(x)? as u32,
            gate_stride: 0,
            eps: 0.0,
        })?;
        Ok(out.f_to_kind(Kind::Float)?)
    }

    /// The step's records in their buffer, which starts with the choices.
    fn routing(&self, router: &Router) -> Result<Routing> {
        let shape = RoutingShape {
            tokens: self.step.shape.tokens,
            top_k: router.top_k,
            experts: router.num_experts,
        };
        Ok(shape.in_buffer(self.step.workspace.routing.array(shape.words())?))
    }

    /// From the tokens' choices to the output of the expert of each.
    fn routed_rows(&self, experts: &ExpertSet, routing: Routing, x: &Tensor) -> Result<Ptr<u16>> {
        self.launch(SortRoutes(routing))?;
        let gate_up = self.project(
            &experts.gate_up_proj,
            routing,
            Source::Tokens(address_of(x)),
        )?;
        let activated = Source::RoutedRows(gate_up, experts.activation.into());
        self.project(&experts.down_proj, routing, activated)
    }

    /// Arranges each routed row for its own expert's matrix, and multiplies by that.
    fn project(&self, linear: &ExpertLinear, routing: Routing, source: Source) -> Result<Ptr<u16>> {
        let ExpertWeights::ForKernels(matrices) = &linear.weights else {
            return Err(Error::Torch(
                "the CUDA kernels cannot read these experts".to_owned(),
            ));
        };
        let workspace = self.step.workspace;
        let rows = routing.routed_rows();
        let first = matrices.first()?;
        let width = first.columns as usize;
        let input = workspace.routed_input.array(rows * width)?;
        let out = workspace.routed_output.array(rows * first.rows as usize)?;

        let producer = match source {
            Source::Tokens(x) => Activate {
                gathers: 1,
                ..Activate::new(Formula::IDENTITY, x, input, rows, width)
            },
            Source::RoutedRows(x, formula) => Activate::new(formula, x, input, rows, width),
        };
        self.launch(Activate {
            routed_rows: routing.rows,
            experts: matrices.table(),
            ..producer
        })?;
        self.launch(ExpertMatmul {
            first,
            experts: matrices.table(),
            routing,
            input,
            biases: address_or_null(linear.biases.as_ref()),
            out,
        })?;
        Ok(out)
    }
}

/// The words of each token's `top_k` [choices](plimsoll_kernels::routing::Choice). The kernels skip
/// those that no route fills.
fn choices(routes: &[Route], tokens: usize, top_k: usize) -> Vec<[u32; 3]> {
    let mut choices = vec![[NONE, 0, 0]; tokens * top_k];
    for own in routes.chunk_by(|one, next| one.token == next.token) {
        for (choice, route) in choices[own[0].token * top_k..].iter_mut().zip(own) {
            *choice = [route.expert as u32, route.weight.to_bits(), 0];
        }
    }
    choices
}
