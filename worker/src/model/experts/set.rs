//! The routed experts that one device has of a layer.

use std::{collections::BTreeSet, rc::Rc};

use plimsoll_model::{
    ModelError,
    config::{self, Activation},
};
use plimsoll_plan::MatrixKernel;
use tch::Tensor;

use super::SortedRoutes;
use crate::{
    Error, Result,
    backend::{
        ExpertMatrices, Layout, Rowwise,
        cuda::{KernelExperts, KernelMatrix},
    },
    model::{
        loader::Loader,
        streaming::{StreamedLinear, StreamedMlp},
    },
    weights::HostMatrix,
};

pub struct ExpertSet {
    pub gate_up_proj: ExpertLinear,
    pub activation: Activation,
    pub down_proj: ExpertLinear,
    pub layout: Layout,
    rowwise: Rc<dyn Rowwise>,
    members: BTreeSet<usize>,
}

/// One projection of each expert.
pub struct ExpertLinear {
    pub weights: ExpertWeights,
    /// `[experts, outputs]`, f32, for all of the layer's experts.
    pub biases: Option<Tensor>,
}

pub enum ExpertWeights {
    /// The parts' outputs are joined. There is one part, unless gates and ups are packed differently.
    ForBackend(Vec<Box<dyn ExpertMatrices>>),
    ForKernels(KernelExperts),
}

impl ExpertSet {
    pub fn empty(loader: &Loader, experts: &config::Experts) -> Result<Self> {
        let kernel = loader.kernel_for_experts(experts);
        let projection = |pick: fn(&config::Mlp) -> &config::Linear| {
            let linears: Vec<_> = experts.routed.iter().map(pick).collect();
            ExpertLinear::empty(loader, kernel, &linears)
        };
        Ok(Self {
            gate_up_proj: projection(|mlp| &mlp.gate_up_proj)?,
            activation: experts.first().activation,
            down_proj: projection(|mlp| &mlp.down_proj)?,
            layout: loader.backend.layout(),
            rowwise: loader.backend.rowwise(),
            members: BTreeSet::new(),
        })
    }

    pub fn members(&self) -> &BTreeSet<usize> {
        &self.members
    }

    /// After an error, the set has no part of the expert.
    pub fn insert(&mut self, loader: &Loader, expert: usize, mlp: &config::Mlp) -> Result<()> {
        let gate_up = self.gate_up_proj.insert(loader, expert, &mlp.gate_up_proj);
        let both = gate_up.and_then(|()| self.down_proj.insert(loader, expert, &mlp.down_proj));
        self.members.insert(expert);
        if both.is_err() {
            self.remove(expert);
        }
        both
    }

    pub fn remove(&mut self, expert: usize) {
        self.members.remove(&expert);
        self.gate_up_proj.remove(expert);
        self.down_proj.remove(expert);
    }

    /// The routed rows of these routes, on a backend.
    pub fn forward(&self, x: &Tensor, routes: &SortedRoutes) -> Result<Tensor> {
        let gathered = self.rowwise.gather(x, &routes.tokens)?;
        let gate_up = self.gate_up_proj.multiply(&gathered, routes)?;
        let activated = self.rowwise.activate(self.activation, &gate_up)?;
        self.down_proj.multiply(&activated, routes)
    }

    /// Returns `None` unless the expert can be streamed through a GPU.
    pub fn streamed(&self, expert: usize) -> Option<StreamedMlp<'_>> {
        Some(StreamedMlp {
            gate_up_proj: self.gate_up_proj.streamed(expert)?,
            activation: self.activation,
            down_proj: self.down_proj.streamed(expert)?,
        })
    }
}

impl ExpertLinear {
    fn empty(loader: &Loader, kernel: MatrixKernel, linears: &[&config::Linear]) -> Result<Self> {
        let device = loader.backend.layout().device;
        let weights = match kernel {
            MatrixKernel::Cuda => {
                ExpertWeights::ForKernels(KernelExperts::new(linears.len(), device)?)
            }
            MatrixKernel::Backend => ExpertWeights::ForBackend(Vec::new()),
        };
        let mut biases = None;
        if linears[0].bias {
            let rows = linears.iter().map(|linear| loader.checkpoint.bias(linear));
            let stacked = Tensor::f_stack(&rows.collect::<Result<Vec<_>>>()?, 0)?;
            biases = Some(loader.upload(&stacked)?);
        }
        Ok(Self { weights, biases })
    }

    fn insert(&mut self, loader: &Loader, expert: usize, linear: &config::Linear) -> Result<()> {
        let is_like_the_others = match &mut self.weights {
            ExpertWeights::ForKernels(matrices) => {
                let layout = loader.backend.layout();
                let insert = |matrix: HostMatrix| {
                    matrices.insert(expert, KernelMatrix::upload(matrix, layout)?)
                };
                loader.matrices(linear, insert)?.len() == 1
            }
            ExpertWeights::ForBackend(parts) => {
                let is_first = parts.is_empty();
                let count_before = parts.len();
                let mut count = 0;
                loader.matrices(linear, |matrix| {
                    if count == parts.len() {
                        parts.push(loader.backend.expert_matrices());
                    }
                    count += 1;
                    parts[count - 1].insert(expert, matrix)
                })?;
                (is_first || count == count_before) && (count == 1 || !linear.bias)
            }
        };
        if is_like_the_others {
            Ok(())
        } else {
            Err(packed_apart(loader, linear))
        }
    }

    fn remove(&mut self, expert: usize) {
        match &mut self.weights {
            ExpertWeights::ForKernels(matrices) => matrices.remove(expert),
            ExpertWeights::ForBackend(parts) => {
                for part in parts {
                    part.remove(expert);
                }
            }
        }
    }

    fn parts(&self) -> Result<&[Box<dyn ExpertMatrices>]> {
        match &self.weights {
            ExpertWeights::ForBackend(parts) => Ok(parts),
            ExpertWeights::ForKernels(_) => Err(Error::Torch(
                "only the CUDA kernels can read these experts".to_owned(),
            )),
        }
    }

    fn multiply(&self, x: &Tensor, routes: &SortedRoutes) -> Result<Tensor> {
        let biases = self.biases.as_ref();
        let multiply = |part: &dyn ExpertMatrices| part.multiply(x, &routes.groups, biases);
        match self.parts()? {
            [only] => multiply(&**only),
            several => {
                let outputs = several.iter().map(|part| multiply(&**part));
                Ok(Tensor::f_cat(&outputs.collect::<Result<Vec<_>>>()?, 1)?)
            }
        }
    }

    fn streamed(&self, expert: usize) -> Option<StreamedLinear<'_>> {
        let parts = self.parts().ok()?.iter();
        let bias = self.biases.as_ref().map(|all| all.f_get(expert as i64));
        Some(StreamedLinear {
            matrices: parts
                .map(|part| part.streamable(expert))
                .collect::<Option<_>>()?,
            bias: bias.transpose().ok()?,
        })
    }
}

fn packed_apart(loader: &Loader, linear: &config::Linear) -> Error {
    let problem = format!(
        "{} is not quantised as the expert's other projection of the same input is, which is not \
         supported",
        linear.modules[0].name
    );
    ModelError::file(loader.checkpoint.headers.path(), problem).into()
}
