//! Start-up: plan from the headers, load, then run the worst step and plan again by what it took.

use std::path::Path;

use anyhow::{Context, Result, bail};
use plimsoll_kernels::{Gpu, KernelVariant, NumberType};
use plimsoll_model::{
    Dtype, ResolvedModel, config::ModelSpec, headers::Headers, lora::Adapter,
    preprocessor::Preprocessor,
};
use plimsoll_plan::{
    BackendKind, Measurements, MemoryPlan, OtherGpu, Placement, Planner, Target, WorkerPlan,
    options::PlanOptions, split_layers,
};
use plimsoll_units::Tokens;

pub use super::probe::probe;
use super::{probe::layers_to_probe, runner::Runner};
use crate::{
    Error,
    backend::{self, portable::Portable},
    device::Device,
    kernel_check,
    memory::KvCache,
    model::Pause,
    weights::FileStamps,
};

/// Checks that a model can fit, from its `config.json` or its GGUF header alone.
pub fn check_fit(
    device: &mut Device,
    path: &Path,
    adapters: &[Adapter],
    options: &PlanOptions,
) -> Result<()> {
    let stated = ResolvedModel::from_config(ModelSpec::read(path)?).with_adapters(adapters)?;
    let model = options.apply_to(&stated).map_err(anyhow::Error::msg)?;
    // F16 is the smaller of the types that a checkpoint can have, so nothing that fits is refused.
    let target =
        Target::new(&model, device.processor, Dtype::F16, options).map_err(anyhow::Error::msg)?;
    first_plan(device, &model, &target).map(drop)
}

/// Opens and loads a model that has no adapters.
pub fn load(device: Device, path: &Path, options: &PlanOptions) -> Result<Runner> {
    let mut runner = open(device, path, Vec::new(), options)?;
    load_and_measure(&mut runner, &|_| Ok(()))?;
    Ok(runner)
}

/// Makes a runner whose weights are still to be loaded, or refuses a model that cannot run.
pub fn open(
    mut device: Device,
    path: &Path,
    adapters: Vec<Adapter>,
    options: &PlanOptions,
) -> Result<Runner> {
    let spec = ModelSpec::read(path)?;
    let headers = Headers::read(path, &spec)?;
    let file_stamps = FileStamps::take(path, &adapters)?;
    let stored = ResolvedModel::new(&spec, &headers)?.with_adapters(&adapters)?;
    let preprocessor = Preprocessor::read(path, &stored)?;
    let model = options.apply_to(&stored).map_err(anyhow::Error::msg)?;
    let fingerprint = headers.fingerprint(&model)?;

    let wanted = Target::new(&model, device.processor, headers.stored_dtype(), options)
        .map_err(anyhow::Error::msg)?;
    // A model that cannot fit is refused before the self-checks take their time.
    first_plan(&mut device, &model, &wanted)?;
    let checked = wanted.without(kernel_check::find_failures(&device, &model, &wanted)?);
    let mut backends = vec![backend::choose(&checked, device.torch(), &model)?];
    let layout = backends[0].layout();
    for index in 1..device.count() {
        backends.push(Box::new(Portable::with_layout(layout.on_device(index))));
    }
    let gpus = open_kernels(&device, &checked)?;
    // The cpu backend may have failed its own self-check, and given way to the portable one.
    let target = if gpus.is_empty() {
        checked.with_backend(backends[0].kind())
    } else {
        checked
    };
    target.check_kv_cache(&model).map_err(anyhow::Error::msg)?;
    device.release_cached()?;

    let plans = first_plan(&mut device, &model, &target)?;
    let plan = plans.for_context(Tokens(0)).clone();
    Ok(Runner {
        adapters,
        loads: 0,
        host_backend: None,
        cache: KvCache::new(&plan.cache_groups, plan.slab_pages, layout)?,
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
        backends,
        gpus,
        gpu_steps: None,
        loaded: None,
    })
}

/// Loads the weights, and on a GPU corrects the plan by what they really leave.
pub fn load_and_measure(runner: &mut Runner, pause: Pause) -> Result<()> {
    runner
        .load_weights(pause)
        .context("cannot load the weights")?;
    if runner.device.is_card() {
        correct_plan(runner)?;
    }
    Ok(())
}

/// Plans a model that is not loaded again, once another one has shown what the GPU's context takes.
pub fn plan_again(runner: &mut Runner) -> Result<()> {
    let plan = replan(runner, runner.measured, 0)?;
    Ok(runner.move_to(plan)?)
}

/// Returns what launches the CUDA kernels on each GPU, if the target uses them.
fn open_kernels(device: &Device, target: &Target) -> Result<Vec<Box<dyn Gpu>>> {
    let (BackendKind::Cuda, Some(numbers)) = (target.backend, NumberType::of(target.dtype)) else {
        return Ok(Vec::new());
    };
    let open = |index| {
        let kernels = device.serving_kernels(index)?;
        kernels.gpu(KernelVariant::native(numbers, kernels.capability))
    };
    (0..device.count()).map(open).collect()
}

/// Plans before anything is measured. This divides the layers among several GPUs.
fn first_plan(device: &mut Device, model: &ResolvedModel, target: &Target) -> Result<WorkerPlan> {
    let memories = device.memories()?;
    let planner = Planner {
        other_gpus: &split_layers(model, target, &memories).map_err(anyhow::Error::msg)?,
        ..Planner::new(model, target, memories[0])
    };
    plan_on(device, &planner)
}

/// Plans for these measurements, and for the memory that the devices have now. Each GPU keeps its
/// layers.
fn later_plan(runner: &mut Runner, measured: Measurements) -> Result<WorkerPlan> {
    let memories = runner.device.memories()?;
    let gpus = memories
        .iter()
        .zip(runner.plan.placement.layers_per_device());
    let other_gpus: Vec<_> = gpus
        .skip(1)
        .map(|(&memory, layers)| OtherGpu { memory, layers })
        .collect();
    let planner = Planner {
        model: &runner.model,
        target: &runner.target,
        memory: memories[0],
        other_gpus: &other_gpus,
        measured,
    };
    plan_on(&runner.device, &planner)
}

fn plan_on(device: &Device, planner: &Planner) -> Result<WorkerPlan> {
    WorkerPlan::new(planner).with_context(|| format!("too little memory on {}", device.name))
}

/// Gives the runner new plans, and returns the one that it should start with. That has at least this
/// level of offload, so that start-up ends. Weights that could return are left to the engine.
fn replan(runner: &mut Runner, measured: Measurements, least_level: usize) -> Result<MemoryPlan> {
    runner.plans = later_plan(runner, measured)?;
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
    let affordable = |plan: &MemoryPlan| plan.allowance(&plan.free());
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
