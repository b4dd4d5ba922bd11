//! What a worker logs about its model and its memory plan once it has loaded.

use plimsoll_model::format::Format;
use plimsoll_plan::options::PlanOptions;
use plimsoll_units::Bytes;

use crate::{device::host, engine::runner::Runner};

/// With less than this beside the token trie, even a small schema may not compile.
const LEAST_USEFUL_GRAMMAR_MEMORY: Bytes = Bytes::mib(4);

pub fn log(name: &str, runner: &Runner, options: &PlanOptions) {
    let Runner {
        plans,
        model,
        target,
        ..
    } = runner;
    let plan = plans.promise();
    let packed = model
        .quantization()
        .map(|how| format!(" as {how}"))
        .unwrap_or_default();
    let done = if runner.is_loaded() {
        "loaded"
    } else {
        "opened"
    };
    tracing::info!(
        "{done} {name}{packed} in {} on backend {}",
        target.dtype,
        runner.backend_name()
    );
    for adapter in &runner.adapters {
        tracing::info!(
            "its adapter {} is served as a model of that name",
            adapter.name
        );
    }
    if let Some(bits) = model.cache_bits() {
        tracing::info!("the KV cache is quantised to int{}", bits as u32);
    }
    if model.skips_towers {
        tracing::info!(
            "only the text of {name} is served: its towers for images or sound, and any heads for \
             multi-token prediction, are not loaded"
        );
    }
    tracing::info!(
        "memory plan: at most {} of {} ({})",
        plans.peak(),
        plan.memory.limit,
        runner.plan
    );
    if runner.device.count() > 1 {
        let gpus = runner
            .device
            .name
            .all()
            .iter()
            .zip(plan.placement.layers_per_device());
        let parts: Vec<_> = gpus
            .map(|(gpu, layers)| format!("{layers} on {gpu}"))
            .collect();
        tracing::info!("the model's layers are split: {}", parts.join(", "));
    }
    if runner.device.is_card() {
        let weights = match model.per_layer_embeddings {
            Some(_) => "per-layer embeddings and offload",
            None => "offload",
        };
        tracing::info!(
            "host memory plan: at most {} beside the process itself ({weights} {}, images {}, \
             grammars {}, cached prefixes {}), or {} if another process takes the card",
            plan.host_peak() + plan.host_cache(),
            plan.host_total(),
            plan.images,
            plan.grammars,
            plan.host_cache(),
            plans.host_peak()
        );
    }
    let for_any_grammar = plan.token_trie + LEAST_USEFUL_GRAMMAR_MEMORY;
    if model.pooler.is_none() && plan.grammars < for_any_grammar {
        tracing::warn!(
            "structured output and forced tool calls may be refused, because grammars have {} of \
             host memory and need {for_any_grammar} with this vocabulary; raise --host-memory, or \
             on the CPU --memory-limit",
            plan.grammars
        );
    }
    if plan.offloaded_layers() > 0 && options.host_memory.is_none() && !host::is_limited() {
        tracing::warn!(
            "no memory limit applies to this worker, so offload is planned against the {} that \
             the whole machine has free; if the machine is shared, set --host-memory",
            plan.memory.host
        );
    }
    log_offload(runner);
    if plan.max_context < model.max_positions {
        let cause = if options.context.or(options.kv_cache_tokens).is_some() {
            "as the flags ask"
        } else if runner.device.is_card() && plan.memory.available < plan.memory.limit {
            "by the memory that other processes leave now; it stays so until the worker is \
             restarted"
        } else {
            "by memory"
        };
        tracing::warn!(
            "the model allows {}, but the context is limited to {} {cause}",
            model.max_positions,
            plan.max_context
        );
    }
}

fn log_offload(runner: &Runner) {
    let now = &runner.plan;
    let promise = runner.plans.promise();
    if let Some(host) = now.host.as_ref().filter(|host| host.layers > 0) {
        let other = if runner.model.format == Format::Floats {
            "--quantize may make it fit, and "
        } else {
            ""
        };
        tracing::warn!(
            "the model does not fit the card, so {} of its {} layers are offloaded to the CPU, \
             which is much slower; the host has {}, in {}; {other}--offload never refuses instead",
            host.layers,
            runner.model.layers.len(),
            now.placement,
            host.weights
        );
    }
    if promise.placement != now.placement {
        tracing::info!(
            "a sequence of over {} moves weights to the CPU while it runs; for the whole context \
             of {}, the host has {}",
            now.cache_cost.longest_sequence(now.pages),
            promise.max_context,
            promise.placement
        );
    }
}
