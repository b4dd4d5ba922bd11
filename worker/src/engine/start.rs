//! Start-up: plan from the headers, load, then run the worst step and plan again by what it took.

use std::path::Path;

use anyhow::{Context, Result, bail};
use plimsoll_kernels::{Gpu, KernelVariant, NumberType};
use plimsoll_model::{
    Dtype, ResolvedModel, config::ModelSpec, headers::Headers, preprocessor::Preprocessor,
};
use plimsoll_plan::{
    BackendKind, Measurements, MemoryPlan, Placement, Planner, Target, WorkerPlan,
    options::PlanOptions,
};
use plimsoll_units::Tokens;

pub use super::probe::probe;
use super::{probe::layers_to_probe, runner::Runner};
use crate::{Error, backend, device::Device, kernel_check, memory::KvCache, weights::FileStamps};

/// Checks that a model can fit, from its `config.json` or its GGUF header alone.
pub fn check_fit(device: &mut Device, path: &Path, options: &PlanOptions) -> Result<()> {
    let stated = ResolvedModel::from_config(ModelSpec::read(path)?);
    let model = options.apply_to(&stated).map_err(anyhow::Error::msg)?;
    // F16 is the smaller of the types that a checkpoint can have, so nothing that fits is refused.
    let target =
        Target::new(&model, device.processor, Dtype::F16, options).map_err(anyhow::Error::msg)?;
    first_plan(device, &model, &target).map(drop)
}

/// Loads a model. One that cannot run is refused before any weight is read.
pub fn load(mut device: Device, path: &Path, options: &PlanOptions) -> Result<Runner> {
    let spec = ModelSpec::read(path)?;
    let headers = Headers::read(path, &spec)?;
    let file_stamps = FileStamps::take(path)?;
    let stored = ResolvedModel::new(&spec, &headers)?;
    let preprocessor = Preprocessor::read(path, &stored)?;
    let model = options.apply_to(&stored).map_err(anyhow::Error::msg)?;
    let fingerprint = headers.fingerprint(&model)?;

    let wanted = Target::new(&model, device.processor, headers.stored_dtype(), options)
        .map_err(anyhow::Error::msg)?;
    // A model that cannot fit is refused before the self-checks take their time.
    first_plan(&mut device, &model, &wanted)?;
    let checked = wanted.without(kernel_check::find_failures(&device, &model, &wanted)?);
    let backend = backend::choose(&checked, device.torch(), &model)?;
    let gpu = open_kernels(&device, &checked)?;
    // The cpu backend may have failed its own self-check, and given way to the portable one.
    let target = if gpu.is_some() {
        checked
    } else {
        checked.with_backend(backend.kind())
    };
    target.check_kv_cache(&model).map_err(anyhow::Error::msg)?;
    device.release_cached()?;

    let plans = first_plan(&mut device, &model, &target)?;
    let plan = plans.for_context(Tokens(0)).clone();
    let mut runner = Runner {
        host_backend: None,
        cache: KvCache::new(&plan.cache_groups, plan.slab_pages, backend.layout())?,
        step_limits: plan.step(),
        device,
        model,
        target,
        measured: Measurements::default(),
        plans,
        plan,
        preprocessor,
        fingerprint,
        headers,
        file_stamps,
        backend,
        gpu,
        gpu_steps: None,
        loaded: None,
    };
    runner.load_weights().context("cannot load the weights")?;
    if runner.device.is_card() {
        correct_plan(&mut runner)?;
    }
    Ok(runner)
}

/// Returns what launches the CUDA kernels, if the target uses them.
fn open_kernels(device: &Device, target: &Target) -> Result<Option<Box<dyn Gpu>>> {
    let (BackendKind::Cuda, Some(numbers)) = (target.backend, NumberType::of(target.dtype)) else {
        return Ok(None);
    };
    let kernels = device.serving_kernels()?;
    Ok(Some(
        kernels.gpu(KernelVariant::native(numbers, kernels.capability))?,
    ))
}

/// Plans before anything is measured.
fn first_plan(device: &mut Device, model: &ResolvedModel, target: &Target) -> Result<WorkerPlan> {
    plan_with(device, model, target, Measurements::default())
}

/// Plans for these measurements, and for the memory that the device has now.
fn plan_with(
    device: &mut Device,
    model: &ResolvedModel,
    target: &Target,
    measured: Measurements,
) -> Result<WorkerPlan> {
    let planner = Planner {
        model,
        target,
        memory: device.memory()?,
        measured,
    };
    WorkerPlan::new(&planner).with_context(|| format!("too little memory on {}", device.name))
}

/// Gives the runner new plans, and returns the one that it should start with. That has at least this
/// level of offload, so that start-up ends. Weights that could return are left to the engine.
fn replan(runner: &mut Runner, measured: Measurements, least_level: usize) -> Result<MemoryPlan> {
    runner.plans = plan_with(&mut runner.device, &runner.model, &runner.target, measured)?;
    runner.measured = measured;
    let start = runner.plans.for_context(Tokens(0));
    let level = start.placement.level().max(least_level);
    let mut levels = runner.plans.levels().iter();
    let plan = levels.find(|plan| plan.placement.level() == level);
    Ok(plan.unwrap_or(start).clone())
}

/// Plans again by what a GPU really takes for its context, the graphs and the worst step. The plan
/// only ever grows, because a probe that measures less than the formula proves nothing about other
/// shapes.
pub fn correct_plan(runner: &mut Runner) -> Result<()> {
    let affordable = |plan: &MemoryPlan| plan.allowance(plan.memory.free());
    loop {
        let allowance = affordable(&runner.plan);
        let step = allowance.step;
        let planned = allowance.workspace;
        runner.limit_steps(step)?;
        let layers = layers_to_probe(runner);
        let outcome = match runner.measure_graphs() {
            Ok(graphs) => probe(runner, step, layers).map(|workspace| (graphs, workspace)),
            Err(error) => Err(error),
        };
        runner.release_workspace()?;

        let earlier = runner.measured;
        let measured = match &outcome {
            Ok((graphs, workspace)) => Measurements {
                graphs: *graphs,
                surplus: earlier.surplus + workspace.saturating_sub(planned),
                ..earlier
            },
            Err(Error::OutOfMemory(_)) => Measurements {
                too_long: Some(step.tokens),
                ..earlier
            },
            Err(error) => bail!("the start-up probe failed: {error}"),
        };
        let plan = replan(runner, measured, runner.plan.placement.level())?;
        if plan.placement != runner.plan.placement {
            offload_more(runner, &plan.placement)?;
            continue;
        }
        runner.plan = plan;

        match outcome {
            Ok((_, workspace)) => {
                tracing::info!(
                    "a step of {} took {workspace} of workspace, against {planned} planned",
                    step.tokens
                );
                runner.limit_steps(runner.plan.step())?;
                return Ok(runner.cap_allocator()?);
            }
            Err(error) if affordable(&runner.plan).step == step => {
                bail!("even the smallest step does not fit: {error}")
            }
            Err(error) => tracing::warn!(
                "a step of {} does not fit, so steps will be shorter: {error}",
                step.tokens
            ),
        }
    }
}

fn offload_more(runner: &mut Runner, placement: &Placement) -> Result<()> {
    // A step that was found too long had less room than it will have now.
    let with_any_step = Measurements {
        too_long: None,
        ..runner.measured
    };
    let plan = replan(runner, with_any_step, placement.level())?;
    tracing::info!(
        "the card has less room than was planned, so the host gets {}",
        plan.placement
    );
    runner.move_to(plan).context("cannot move the weights")
}
