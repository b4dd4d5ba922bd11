//! Layers on the CPU beside layers on the simulated GPU.

use std::time::Duration;

use plimsoll_kernels::Capability;
use plimsoll_model::{Dtype, ResolvedModel, config::ModelSpec};
use plimsoll_plan::{DeviceMemory, Placement, Planner, Processor, Target};
use plimsoll_units::{Bytes, Tokens};
use plimsoll_worker::{
    backend::self_check::difference,
    device::sim,
    engine::{sampling::Sampling, start},
};
use serde_json::json;
use tempfile::TempDir;

use crate::{
    rig::{self, COSTLIEST, Rig},
    stand_in::{self, StandIn, job},
};

/// Eight layers that each take 4 MiB of a GPU in 16 bits, with a context of 2,048 tokens.
fn model(tied: bool) -> TempDir {
    rig::random_model(&json!({
        "num_hidden_layers": 8,
        "head_dim": 128,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": tied,
    }))
}

#[test]
fn offloaded_layers_give_the_same_logits() {
    let rig = Rig::take();
    let prompts = [300, 7].map(|length| job(length, length + 3, 1, Sampling::GREEDY).tokens);
    let sequences = prompts
        .each_ref()
        .map(|tokens| tokens.split_at(tokens.len() - 3));
    for (tied, flags, small_gpu, tolerance) in [
        (true, "--dtype f16", "sim:440MiB", 0.05),
        // On the CPU, the inputs of packed weights are rounded to bytes.
        (false, "--dtype f16 --quantize int4", "sim:440MiB", 0.25),
        (false, "--dtype f32", "sim:470MiB", 1e-3),
    ] {
        let folder = model(tied);
        let run = |device| {
            let mut runner = rig.load(device, folder.path(), &format!("--offload auto {flags}"));
            runner.move_to(runner.plans.promise().clone()).unwrap();
            // The sequences take turns in an order that depends on the size of a step.
            let mut logits = [Vec::new(), Vec::new()];
            rig::teach(&mut runner, &sequences, |index, _, row| {
                logits[index].extend(row)
            });
            (
                runner.plan.placement.whole_layers_on_host(),
                logits.concat(),
            )
        };
        let (none_offloaded, expected) = run("sim:1GiB");
        let (offloaded, got) = run(small_gpu);
        assert_eq!(none_offloaded, 0, "{flags}");
        assert!((1..8).contains(&offloaded), "{flags}: {offloaded}");
        let error = difference(&got, &expected);
        assert!(error < tolerance, "{flags}: {error}");
    }
}

#[test]
fn both_caches_grow_shrink_and_go_back_together_and_survive_failed_allocations() {
    let rig = Rig::take();
    let folder = model(false);
    let seeded_job = |seed: usize| {
        let sampling = Sampling {
            seed: seed as u64,
            ..COSTLIEST
        };
        job(seed, 630, 12, sampling)
    };
    let jobs = || (0..4).map(seeded_job);
    let expected = {
        let runner = rig.load("sim:1GiB", folder.path(), "--dtype f32");
        stand_in::tokens(StandIn::new(runner, "").run(jobs()))
    };

    let runner = rig.load("sim:430MiB", folder.path(), "--dtype f32 --offload auto");
    let plans = runner.plans.clone();
    let mut stand_in = StandIn::new(runner, "--idle-unload 1h");
    assert_eq!(stand_in::tokens(stand_in.run(jobs())), expected);
    let busy = stand_in.report();
    let plan = &plans.levels()[busy.placement.level()];
    assert!(busy.placement.whole_layers_on_host() > 0);
    assert!(busy.usage.peak + plan.margin <= plans.peak());
    assert_eq!(busy.counters.oom_recoveries, 0);
    assert!(busy.offloaded > plan.host.as_ref().unwrap().weights);
    assert!(busy.offloaded <= plan.host_total());
    let unloaded = stand_in.wait(Duration::from_secs(3600));
    assert_eq!(unloaded.offloaded, Bytes(0));

    for job in jobs() {
        stand_in.add(job);
    }
    for round in 0..12 {
        let first = sim::counts().allocations + 7 * round;
        sim::fail_allocations(first..first + 2);
        stand_in.turns(3);
    }
    assert_eq!(stand_in::tokens(stand_in.finish()), expected);
    assert!(stand_in.report().counters.oom_recoveries >= 12);
}

#[test]
fn more_layers_leave_if_the_probe_finds_less_room_than_was_planned() {
    let rig = Rig::take();
    let folder = model(false);
    let mut runner = rig.load("sim:480MiB", folder.path(), "--offload auto");
    assert_eq!(runner.plan.placement.offloaded_layers(), 0);
    // The context has grown by this much while the weights were loaded.
    sim::set_neighbour(Bytes::mib(66));
    start::correct_plan(&mut runner).unwrap();
    assert!(runner.plan.placement.offloaded_layers() > 0);
    assert_eq!(runner.plans.max_context(), Tokens(2048));
    let mut stand_in = StandIn::new(runner, "");
    stand_in.run([job(0, 2040, 8, Sampling::GREEDY)]);
    assert_eq!(stand_in.report().counters.oom_recoveries, 0);
}

#[test]
fn as_little_leaves_as_gives_the_whole_context_and_the_host_is_planned_too() {
    let _rig = Rig::take();
    let config = ResolvedModel::from_config(ModelSpec::read(model(false).path()).unwrap());
    let gpu = Processor::Card(Capability::SIMULATED);
    let options = rig::options("--offload auto").plan;
    let target = Target::new(&config, gpu, Dtype::F16, &options).unwrap();
    let placements = Placement::whole(config.layers.len()).levels(&config);
    let mut levels = Vec::new();
    for room in (425..480).map(|mib| DeviceMemory::on_empty_card(Bytes::mib(mib))) {
        let planner = Planner::new(&config, &target, room);
        let level = planner.place().level();
        let context = |level| {
            planner
                .plan(&placements[level])
                .map(|plan| plan.max_context)
                .ok()
        };
        assert_eq!(context(level), Some(Tokens(2048)), "{room:?}");
        if level > 0 {
            assert!(context(level - 1) < Some(Tokens(2048)), "{room:?}");
        }
        levels.push(level);
    }
    assert!(levels.iter().rev().is_sorted(), "{levels:?}");
    assert!(
        placements[levels[0]].whole_layers_on_host() > 4,
        "{levels:?}"
    );
    assert_eq!(levels.last(), Some(&0), "{levels:?}");

    let target = Target {
        context: Some(Tokens(2048)),
        ..target
    };
    let room = DeviceMemory {
        host: Bytes::mib(70),
        ..DeviceMemory::on_empty_card(Bytes::mib(430))
    };
    let planner = Planner::new(&config, &target, room);
    let refusal = planner.plan(&planner.place()).unwrap_err().to_string();
    let expected = "of host memory with a context of 2048 tokens, but only 70 MiB is available";
    assert!(refusal.contains(expected), "{refusal}");
}

/// Each has a part that must cross from the host's layers to the GPU's, or lie in both caches.
#[test]
fn offloaded_layers_of_the_newer_families_give_the_same_logits() {
    let rig = Rig::take();
    let tokens = job(1, 40, 1, Sampling::GREEDY).tokens;
    let hybrid_layers = ["linear_attention", "linear_attention", "full_attention"].repeat(2);
    for (name, keys) in [
        (
            "gemma4",
            json!({"intermediate_size": 16_000, "tie_word_embeddings": true}),
        ),
        (
            "gemma4",
            json!({"intermediate_size": 16_000, "tie_word_embeddings": false}),
        ),
        (
            "qwen3_5_moe",
            json!({"num_experts": 256, "num_hidden_layers": 6, "layer_types": hybrid_layers}),
        ),
    ] {
        let folder = rig::resized_model(name, &keys);
        let run = |device: &str, dtype: &str| {
            let flags = format!("--offload auto --dtype {dtype} --context 256");
            let mut runner = rig.load(device, folder.path(), &flags);
            let mut logits = Vec::new();
            rig::teach(&mut runner, &[tokens.split_at(36)], |_, _, row| {
                logits.extend(row)
            });
            let least =
                Planner::new(&runner.model, &runner.target, runner.plan.memory).least_memory();
            (runner.plan.offloaded_layers(), least, logits)
        };
        let (.., exact) = run("cpu", "f32");
        for dtype in ["f32", "f16"] {
            let (_, least, whole) = run("sim:1GiB", dtype);
            let (offloaded, _, got) = run(&format!("sim:{}", least.0 - Bytes::mib(4).0), dtype);
            assert!(offloaded > 0, "{name}");
            let error = difference(&got, &exact);
            let allowed = 2.0 * difference(&whole, &exact) + 1e-3;
            assert!(
                error < allowed,
                "{name} {keys} in {dtype}: {error} > {allowed}"
            );
        }
    }
}
