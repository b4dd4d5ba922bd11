//! The loaded parts of a layer that transform each token by itself: an MLP, or a mixture of experts.

use plimsoll_model::{
    ModelError,
    config::{self, Activation},
};
use plimsoll_plan::MatrixKernel;
use tch::Tensor;

use super::{
    loader::Loader,
    ops::{Ops, Residual},
    parts::{Linear, Norm},
};
use crate::{
    Error, Result,
    backend::{
        ExpertMatrices,
        cuda::{KernelExperts, KernelMatrix},
    },
    heartbeat,
    weights::HostMatrix,
};

pub struct Mlp {
    gate_up_proj: Linear,
    activation: Activation,
    down_proj: Linear,
}

impl Mlp {
    pub fn load(loader: &Loader, mlp: &config::Mlp) -> Result<Self> {
        Ok(Self {
            gate_up_proj: Linear::load(loader, &mlp.gate_up_proj)?,
            activation: mlp.activation,
            down_proj: Linear::load(loader, &mlp.down_proj)?,
        })
    }

    pub fn forward(&self, residual: &mut Residual, norm: &Norm, ops: &dyn Ops) -> Result<Tensor> {
        let normed = ops.norm(residual, norm, Some(&self.gate_up_proj))?;
        let gate_up = ops.linear(&self.gate_up_proj, &normed)?;
        let activated = ops.activate(self.activation, &gate_up, None, &self.down_proj)?;
        ops.linear(&self.down_proj, &activated)
    }
}

/// See [`config::Experts`].
pub struct Experts {
    pub router: Router,
    pub gate_up_proj: ExpertLinear,
    pub activation: Activation,
    pub down_proj: ExpertLinear,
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
    mlp: Mlp,
    pub output_norm: Option<Norm>,
    pub is_gated: bool,
}

impl Experts {
    pub fn load(loader: &Loader, experts: &config::Experts) -> Result<Self> {
        let router = &experts.router;
        let kernel = loader.kernel_for_experts(experts);
        let projection = |pick: fn(&config::Mlp) -> &config::Linear| {
            let linears: Vec<_> = experts.routed.iter().map(pick).collect();
            ExpertLinear::load(loader, kernel, &linears)
        };
        let shared = match &experts.shared {
            Some(shared) => Some(SharedExpert {
                input_norm: Norm::load_if_any(loader, &shared.input_norm)?,
                mlp: Mlp::load(loader, &shared.mlp)?,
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
            gate_up_proj: projection(|mlp| &mlp.gate_up_proj)?,
            activation: experts.first().activation,
            down_proj: projection(|mlp| &mlp.down_proj)?,
            routed_norm: Norm::load_if_any(loader, &experts.routed_norm)?,
            shared,
        })
    }

    pub fn forward(&self, residual: &mut Residual, norm: &Norm, ops: &dyn Ops) -> Result<Tensor> {
        let mut shared_output = None;
        if let Some(shared) = &self.shared {
            let own_norm = shared.input_norm.as_ref().unwrap_or(norm);
            shared_output = Some(shared.mlp.forward(residual, own_norm, ops)?);
        }

        let router_norm = self.router.norm.as_ref().unwrap_or(norm);
        let mut normed = ops.norm(residual, router_norm, None)?;
        let logits = ops.router_logits(&self.router.linear, &normed)?;
        if self.router.norm.is_some() {
            normed = ops.norm(residual, norm, None)?;
        }
        ops.moe(self, &normed.rows, &logits, shared_output.as_ref())
    }
}

/// One projection of each routed expert.
pub struct ExpertLinear {
    pub weights: ExpertWeights,
    /// `[experts, outputs]`, f32.
    pub biases: Option<Tensor>,
}

pub enum ExpertWeights {
    /// The parts' outputs are joined. There is one part, unless gates and ups are packed differently.
    ForBackend(Vec<Box<dyn ExpertMatrices>>),
    ForKernels(KernelExperts),
}

impl ExpertLinear {
    fn load(loader: &Loader, kernel: MatrixKernel, linears: &[&config::Linear]) -> Result<Self> {
        let weights = match kernel {
            MatrixKernel::Cuda => ExpertWeights::ForKernels(load_for_kernels(loader, linears)?),
            MatrixKernel::Backend => ExpertWeights::ForBackend(load_for_backend(loader, linears)?),
        };
        let mut biases = None;
        if linears[0].bias {
            let rows = linears.iter().map(|linear| loader.checkpoint.bias(linear));
            let stacked = Tensor::f_stack(&rows.collect::<Result<Vec<_>>>()?, 0)?;
            biases = Some(loader.upload(&stacked)?);
        }
        Ok(Self { weights, biases })
    }
}

fn load_for_kernels(loader: &Loader, linears: &[&config::Linear]) -> Result<KernelExperts> {
    let layout = loader.backend.layout();
    let mut matrices = Vec::new();
    for linear in linears {
        heartbeat::beat();
        let upload = |matrix: HostMatrix| KernelMatrix::upload(matrix, layout);
        let own = loader.checkpoint.matrices(linear, upload)?;
        if own.len() > 1 {
            return Err(packed_apart(loader, linear));
        }
        matrices.extend(own);
    }
    KernelExperts::new(matrices, layout.device)
}

/// Every expert must be cut into the same parts as the first.
fn load_for_backend(
    loader: &Loader,
    linears: &[&config::Linear],
) -> Result<Vec<Box<dyn ExpertMatrices>>> {
    let mut parts = Vec::new();
    let mut first_count = None;
    for linear in linears {
        heartbeat::beat();
        let mut count = 0;
        loader.checkpoint.matrices(linear, |matrix| {
            if count == parts.len() {
                parts.push(loader.backend.expert_matrices());
            }
            count += 1;
            parts[count - 1].push(matrix)
        })?;
        if count != *first_count.get_or_insert(count) || (count > 1 && linear.bias) {
            return Err(packed_apart(loader, linear));
        }
    }
    Ok(parts)
}

fn packed_apart(loader: &Loader, linear: &config::Linear) -> Error {
    let problem = format!(
        "{} is not quantised as the expert's other projection of the same input is, which is not \
         supported",
        linear.modules[0].name
    );
    ModelError::file(loader.checkpoint.headers.path(), problem).into()
}
