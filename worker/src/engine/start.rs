//! Start-up: plan from the headers, load, then run the worst step and plan again by what it took.

use std::path::Path;

use anyhow::{Context, Result, bail};
use plimsoll_plan::{
    config::ModelConfig,
    cost::{Allowance, MemoryPlan, PORTABLE_KEY_BLOCK, PORTABLE_QUERY_BLOCK, StepLimits, Target},
    device::Dtype,
    headers::Headers,
    options::PlanOptions,
    preprocessor::Preprocessor,
    units::{Bytes, Pages},
};
use plimsoll_proto::MAX_LOGPROBS;

use super::{
    runner::Runner,
    sampling::{Draw, Sampling},
};
use crate::{
    Error, backend,
    batch::Chunk,
    device::Device,
    memory::{KvCache, PageId},
};

/// Each layer frees its temporaries before the next begins, so two reach the peak of them all.
const PROBED_LAYERS: usize = 2;

/// Checks that a model can fit, from its `config.json` alone.
pub fn check_fit(device: &mut Device, folder: &Path, options: &PlanOptions) -> Result<()> {
    let config = ModelConfig::read(folder)?.quantized(options.quantize).map_err(anyhow::Error::msg)?;
    // The smaller of the types that a checkpoint can have, so that nothing that fits is refused.
    let mut target =
        Target::new(&config, device.processor, Dtype::F16, options).map_err(anyhow::Error::msg)?;
    place(device, &config, &mut target).map(drop)
}

/// A model that cannot run is refused before any weight is read.
pub fn load(mut device: Device, folder: &Path, options: &PlanOptions) -> Result<Runner> {
    let mut config = ModelConfig::read(folder)?;
    let headers = Headers::read(folder, &mut config)?;
    let preprocessor = Preprocessor::read(folder, &config)?;
    let config = config.quantized(options.quantize).map_err(anyhow::Error::msg)?;
    let fingerprint = headers.fingerprint(&config)?;
    let mut target = Target::new(&config, device.processor, headers.stored_dtype(), options)
        .map_err(anyhow::Error::msg)?;
    place(&mut device, &config, &mut target)?;
    let backend = backend::choose(&target, device.torch(), &config)?;
    target.backend = backend.kind();
    device.release_cached()?;

    let plan = place(&mut device, &config, &mut target)?;
    let host_backend =
        plan.host.as_ref().map(|_| backend::choose(&target.host(), tch::Device::Cpu, &config)).transpose()?;
    let layers = [target.host_layers, config.layers.len() - target.host_layers];
    let cache = KvCache::new(layers, config.heads(), plan.page_size, Pages(0), backend.layout())?;
    let mut runner = Runner {
        device,
        config,
        target,
        plan,
        preprocessor,
        fingerprint,
        headers,
        backend,
        host_backend,
        model: None,
        cache,
    };
    runner.load_weights().context("cannot load the weights")?;
    if runner.device.is_card() {
        correct_plan(&mut runner)?;
    }
    Ok(runner)
}

/// Decides which layers to offload, and plans for that.
fn place(device: &mut Device, config: &ModelConfig, target: &mut Target) -> Result<MemoryPlan> {
    *target = target.placed(config, device.room()?);
    plan(device, config, target)
}

fn plan(device: &mut Device, config: &ModelConfig, target: &Target) -> Result<MemoryPlan> {
    MemoryPlan::new(config, target, device.room()?)
        .with_context(|| format!("too little memory on {}", device.name))
}

/// The plan only ever grows. A real sort takes less for 128 rows than for 127, so a probe that
/// measures less than the formula proves nothing.
fn correct_plan(runner: &mut Runner) -> Result<()> {
    let affordable = |plan: &MemoryPlan| plan.allowance(plan.room.free());
    loop {
        let Allowance { step, workspace: planned, .. } = affordable(&runner.plan);
        let measured = probe(runner, step, PROBED_LAYERS);
        runner.device.release_cached()?;
        let target = &mut runner.target;
        match &measured {
            Ok(measured) => target.surplus = target.surplus + measured.saturating_sub(planned),
            Err(Error::OutOfMemory(_)) => target.too_long = Some(step.tokens),
            Err(error) => bail!("the start-up probe failed: {error}"),
        }
        runner.plan = plan(&mut runner.device, &runner.config, &runner.target)?;
        match measured {
            Ok(measured) => {
                tracing::info!(
                    "a step of {} took {measured} of workspace, against {planned} planned",
                    step.tokens
                );
                return Ok(());
            }
            Err(error) if affordable(&runner.plan).step == step => {
                bail!("even the smallest step does not fit: {error}")
            }
            Err(error) => {
                tracing::warn!("a step of {} does not fit, so steps will be shorter: {error}", step.tokens)
            }
        }
    }
}

/// Runs the worst step of this size on a card, through this many of its layers, and returns its workspace: all
/// its tokens and sequences, full blocks of attention, the costliest sampling for every row, and a tile.
pub fn probe(runner: &mut Runner, step: StepLimits, layers: usize) -> crate::Result<Bytes> {
    const LONG_CONTEXT: usize = 2 * PORTABLE_KEY_BLOCK;
    let (StepLimits { tokens, sequences }, page_size) = (step, runner.plan.page_size);
    // The results are thrown away, so every position can lie in the same page.
    let (ids, pages) =
        (vec![0; tokens.0], vec![PageId(0); (LONG_CONTEXT + tokens.0).div_ceil(page_size.get())]);
    let chunk =
        |start, length| Chunk { tokens: &ids[..length], start, pages: &pages, logit_rows: 1, tiles: &[] };
    let others = sequences - 1;
    let long = PORTABLE_QUERY_BLOCK.min(tokens.0 - others);
    let shares = (0..others).map(|index| chunk(0, (tokens.0 - long + index) / others));
    let chunks: Vec<_> = shares.chain([chunk(LONG_CONTEXT, long)]).collect();
    let sampling = Sampling { temperature: 1.0, top_p: 0.5, ..Sampling::GREEDY };
    let draws = vec![Draw { logprobs: Some(MAX_LOGPROBS), ..Draw::plain(sampling, 0) }; sequences];

    let layers = [0, layers.min(runner.cache.layers().len())];
    let scratch = KvCache::new(layers, runner.config.heads(), page_size, Pages(1), runner.backend.layout())?;
    let (cache, mut device) = (std::mem::replace(&mut runner.cache, scratch), runner.device.clone());
    let tile = runner.preprocessor.map(|preprocessor| vec![0; 3 * preprocessor.tiling.tile.pow(2) as usize]);
    let workspace = device.temporaries_of(|| {
        tile.map(|pixels| runner.encode(&pixels)).transpose()?;
        runner.step(&chunks, &draws).map(drop)
    });
    (runner.cache, runner.device) = (cache, device);
    workspace
}
