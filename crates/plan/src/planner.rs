//! The planner's inputs, and its choice of a placement.

use plimsoll_model::ResolvedModel;
use plimsoll_units::{Bytes, Tokens};

use crate::{DeviceMemory, DoesNotFit, MemoryPlan, OtherGpu, Placement, Target, options::Offload};

/// What the start-up probe found on a GPU. A plan on paper has the default, which is nothing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Measurements {
    /// What a step took beyond its planned workspace.
    pub surplus: Bytes,
    /// What the CUDA graphs took.
    pub graphs: Bytes,
    /// A step of this many tokens did not fit.
    pub too_long: Option<Tokens>,
}

/// Everything that a placement and a memory plan are computed from.
#[derive(Debug, Clone, Copy)]
pub struct Planner<'a> {
    pub model: &'a ResolvedModel,
    pub target: &'a Target,
    /// The main device's memory.
    pub memory: DeviceMemory,
    /// There are other GPUs only if the model is split.
    pub other_gpus: &'a [OtherGpu],
    pub measured: Measurements,
}

impl<'a> Planner<'a> {
    /// A planner for one device, on which nothing has been measured yet.
    pub fn new(model: &'a ResolvedModel, target: &'a Target, memory: DeviceMemory) -> Self {
        Self {
            model,
            target,
            memory,
            other_gpus: &[],
            measured: Measurements::default(),
        }
    }

    /// The placement that offloads nothing.
    pub fn whole(&self) -> Placement {
        let on_others: Vec<_> = self.other_gpus.iter().map(|gpu| gpu.layers).collect();
        Placement::split(self.model.layers.len(), &on_others)
    }

    /// The memory of each device, from the main one on.
    pub(crate) fn memories(&self) -> Vec<DeviceMemory> {
        let others = self.other_gpus.iter().map(|gpu| gpu.memory);
        [self.memory].into_iter().chain(others).collect()
    }

    /// The placement for the longest context. It offloads as little as that takes, if `--offload`
    /// allows any.
    pub fn place(&self) -> Placement {
        match self.target.offload {
            Offload::Auto => self.place_with_offload(),
            Offload::Never => self.whole(),
        }
    }

    pub(crate) fn place_with_offload(&self) -> Placement {
        if !self.target.on_gpu() {
            return self.whole();
        }
        let wanted = self.target.wanted_context(self.model);
        let levels = self.whole().levels(self.model);
        let mut best = None;
        let mut longest = Tokens(0);
        for placement in &levels {
            let plan = MemoryPlan::fitting(self, placement);
            let context = plan.map_or(Tokens(0), |plan| plan.max_context);
            if context > longest {
                best = Some(placement);
                longest = context;
            }
            if longest >= wanted {
                break;
            }
        }
        let placement = best.or_else(|| self.first_with_any_host(&levels));
        placement.map_or_else(|| self.whole(), Placement::clone)
    }

    /// If only the host is short of memory, the refusal is made for this placement, and so names
    /// the host's memory.
    fn first_with_any_host<'p>(&self, levels: &'p [Placement]) -> Option<&'p Placement> {
        let target = Target {
            host_memory: None,
            ..self.target.clone()
        };
        let memory = DeviceMemory {
            host: Bytes(u64::MAX),
            ..self.memory
        };
        let planner = Planner {
            target: &target,
            memory,
            ..*self
        };
        let fits = |placement: &&Placement| MemoryPlan::fitting(&planner, placement).is_some();
        levels.iter().find(fits)
    }

    pub fn plan(&self, placement: &Placement) -> Result<MemoryPlan, Box<DoesNotFit>> {
        MemoryPlan::fitting(self, placement).ok_or_else(|| {
            Box::new(DoesNotFit {
                leanest: MemoryPlan::leanest(self, placement),
                ways: self.ways(),
            })
        })
    }

    /// The smallest limit at which the whole model fits the device.
    pub fn least_memory(&self) -> Bytes {
        MemoryPlan::leanest(self, &self.whole()).total()
    }
}
