//! A mixture of experts. Its router stays with its layer, and any of its routed experts may be on
//! the host.

mod divided;
mod routed;
mod routes;
mod set;
mod usage;

use plimsoll_model::config;
use tch::{Kind, Tensor};

pub use self::{
    divided::zeros_like,
    routed::RoutedExperts,
    routes::{Route, SortedRoutes},
    set::{ExpertLinear, ExpertSet, ExpertWeights},
    usage::ExpertReads,
};
use super::{
    loader::Loader,
    mlp::Mlp,
    ops::{Ops, Residual},
    parts::{Linear, Norm},
};
use crate::Result;

/// All of a [`config::Experts`] but for the matrices of its experts.
pub struct Mixture {
    pub router: Router,
    pub routed_norm: Option<Norm>,
    pub shared: Option<SharedExpert>,
}

pub struct Router {
    norm: Option<Norm>,
    linear: Linear,
    pub num_experts: usize,
    pub top_k: usize,
    pub norm_topk_prob: bool,
    pub per_expert_scale: Option<Tensor>,
}

pub struct SharedExpert {
    input_norm: Option<Norm>,
    pub output_norm: Option<Norm>,
    pub is_gated: bool,
}

/// What a step has computed by the time that its tokens are routed.
#[derive(Clone, Copy)]
pub struct MixtureInput<'a> {
    /// `[tokens, hidden]`
    pub x: &'a Tensor,
    pub router_logits: &'a Tensor,
    pub shared_output: Option<&'a Tensor>,
}

impl Mixture {
    pub fn load(loader: &Loader, experts: &config::Experts) -> Result<Self> {
        let router = &experts.router;
        let shared = match &experts.shared {
            Some(shared) => Some(SharedExpert {
                input_norm: Norm::load_if_any(loader, &shared.input_norm)?,
                output_norm: Norm::load_if_any(loader, &shared.output_norm)?,
                is_gated: shared.is_gated,
            }),
            None => None,
        };
        Ok(Self {
            router: Router {
                norm: Norm::load_if_any(loader, &router.norm)?,
                linear: Linear::load(loader, &router.linear)?,
                num_experts: experts.routed.len(),
                top_k: router.top_k,
                norm_topk_prob: router.norm_topk_prob,
                per_expert_scale: loader.vector_if_any(&router.per_expert_scale)?,
            },
            routed_norm: Norm::load_if_any(loader, &experts.routed_norm)?,
            shared,
        })
    }

    pub fn forward(
        &self,
        routed: &RoutedExperts,
        shared_mlp: Option<&Mlp>,
        residual: &mut Residual,
        norm: &Norm,
        ops: &dyn Ops,
    ) -> Result<Tensor> {
        let mut shared_output = None;
        if let Some((shared, mlp)) = self.shared.as_ref().zip(shared_mlp) {
            let own_norm = shared.input_norm.as_ref().unwrap_or(norm);
            shared_output = Some(mlp.forward(residual, own_norm, ops)?);
        }

        let router_norm = self.router.norm.as_ref().unwrap_or(norm);
        let mut normed = ops.norm(residual, router_norm, None)?;
        let router_logits = ops.router_logits(&self.router.linear, &normed)?;
        if self.router.norm.is_some() {
            normed = ops.norm(residual, norm, None)?;
        }
        let input = MixtureInput {
            x: &normed.rows,
            router_logits: &router_logits,
            shared_output: shared_output.as_ref(),
        };
        match routed.all_on_device() {
            Some(experts) => ops.moe(self, experts, input),
            None => self.finish(divided::sum(&self.router, routed, input, ops)?, input),
        }
    }

    /// From the routed experts' weighted sum, which is in f32, to the mixture's output.
    pub fn finish(&self, mut sum: Tensor, input: MixtureInput) -> Result<Tensor> {
        if let Some(norm) = &self.routed_norm {
            sum = norm.in_f32(&sum)?;
        }
        if let Some((shared, output)) = self.shared.as_ref().zip(input.shared_output) {
            let mut output = output.f_to_kind(Kind::Float)?;
            if let Some(norm) = &shared.output_norm {
                output = norm.in_f32(&output)?;
            }
            if shared.is_gated {
                let gate_column = self.router.num_experts as i64;
                let logits = input.router_logits.f_narrow(1, gate_column, 1)?;
                output = output.f_mul_(&logits.f_to_kind(Kind::Float)?.f_sigmoid()?)?;
            }
            sum = sum.f_add_(&output)?;
        }
        Ok(sum.f_to_kind(input.x.f_kind()?)?)
    }
}
