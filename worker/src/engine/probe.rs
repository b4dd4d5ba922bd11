//! Measures the workspace of the worst step that a plan allows.

use std::mem;

use plimsoll_kernels::sizes::{PORTABLE_KEY_BLOCK, PORTABLE_QUERY_BLOCK};
use plimsoll_model::config::Linear;
use plimsoll_plan::{StageDevice, StepLimits};
use plimsoll_proto::MAX_LOGPROBS;
use plimsoll_units::{Bytes, CacheSpec, Pages};

use super::{
    runner::Runner,
    sampling::{SampleRequest, Sampling},
};
use crate::{
    Result,
    batch::Chunk,
    memory::{BlockTable, KvCache, PageId, StatePages},
};

/// Each layer frees its temporaries before the next begins, so the peak of them all is reached by
/// the first layer of each kind, and the one after it.
pub fn layers_to_probe(runner: &Runner) -> usize {
    let devices = runner.plan.placement.devices();
    devices
        .map(|device| layers_to_probe_on(runner, device))
        .max()
        .unwrap_or(0)
}

fn layers_to_probe_on(runner: &Runner, device: StageDevice) -> usize {
    let mut kinds = Vec::new();
    let mut num_layers = 0;
    for (place, index) in runner.plan.placement.layers_on(device).enumerate() {
        let layer = &runner.model.layers[index];
        let kind: Vec<_> = layer
            .dense_linears()
            .into_iter()
            .map(Linear::outputs)
            .collect();
        if !kinds.contains(&kind) {
            kinds.push(kind);
            num_layers = place + 2;
        }
    }
    num_layers
}

/// Runs the worst step of this size through this many of each GPU's layers, and returns the
/// most workspace that it took on one.
pub fn probe(runner: &mut Runner, step: StepLimits, layers: usize) -> Result<Bytes> {
    // A workspace's graphs are built for one cache, so none may be kept from before the probe or
    // after it.
    runner.release_workspace()?;
    runner.limit_steps(step)?;
    let groups = runner.plan.cache_groups.shortened(layers);
    let mut scratch = KvCache::new(&groups, runner.plan.slab_pages, runner.backends[0].layout())?;
    scratch.resize(Pages(1), || Ok(()))?;

    let cache = mem::replace(&mut runner.cache, scratch);
    let workspace = measure_worst_step(runner, step);
    runner.cache = cache;
    runner.release_workspace()?;
    workspace
}

/// The worst step has all its tokens and sequences, full blocks of attention, the costliest
/// sampling for every row, and a tile of an image.
fn measure_worst_step(runner: &mut Runner, step: StepLimits) -> Result<Bytes> {
    let tokens = step.tokens.0;
    // Our attention kernel takes no more memory for a longer context.
    let long_context = if runner.plan.slab_pages.is_some() {
        0
    } else {
        2 * PORTABLE_KEY_BLOCK
    };
    let token_ids = vec![0; tokens];
    // The results are thrown away, so every position can lie in the same page.
    let num_pages = (long_context + tokens).div_ceil(runner.plan.page_size.get());
    let table = BlockTable::new(CacheSpec::Full, vec![PageId(0); num_pages]);
    let block_tables = vec![table; runner.cache.groups().num_groups()];
    let state_pages = vec![PageId(0); runner.cache.groups().state().pages().0];
    let chunk = |start, length| Chunk {
        tokens: &token_ids[..length],
        start,
        block_tables: &block_tables,
        state: StatePages {
            source: &state_pages,
            target: &state_pages,
        },
        logit_rows: 1,
        ..Chunk::default()
    };

    // One sequence fills a block of queries, and the others share the remaining tokens evenly.
    let others = step.sequences - 1;
    let long_chunk = PORTABLE_QUERY_BLOCK.min(tokens - others);
    let mut chunks = Vec::new();
    for index in 0..others {
        chunks.push(chunk(0, (tokens - long_chunk + index) / others));
    }
    chunks.push(chunk(long_context, long_chunk));

    let sampling = Sampling {
        temperature: 1.0,
        top_p: 0.5,
        ..Sampling::GREEDY
    };
    let request = SampleRequest {
        logprobs: Some(MAX_LOGPROBS),
        ..SampleRequest::plain(sampling, 0)
    };
    let requests = vec![request; step.sequences];

    runner.device.restart_peak()?;
    if runner.model.pooler.is_some() {
        runner.pool(&chunks)?;
    } else {
        runner.step(&chunks, &requests)?;
    }
    if let Some(preprocessor) = runner.preprocessor {
        let pixels = vec![0; 3 * preprocessor.tiling.tile.pow(2) as usize];
        runner.encode(&pixels)?;
    }
    runner.device.peak_since_restart()
}
