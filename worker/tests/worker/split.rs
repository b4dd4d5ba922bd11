//! One model whose layers are split over several simulated GPUs.

use std::time::Duration;

use plimsoll_testing::sample;
use plimsoll_units::Bytes;
use plimsoll_worker::{
    backend::self_check::difference,
    device::{shim, sim},
    engine::{job::Job, runner::Runner, sampling::Sampling},
};
use serde_json::json;
use tempfile::TempDir;

use crate::{
    rig::{self, Rig},
    stand_in::{self, StandIn, job},
};

const TWO_GPUS: &str = "sim:1GiB+sim:1GiB";

fn six_layers() -> TempDir {
    rig::random_model(&json!({"num_hidden_layers": 6}))
}

fn jobs() -> [Job; 2] {
    [
        job(1, 40, 60, Sampling::GREEDY),
        job(2, 5, 30, Sampling::GREEDY),
    ]
}

fn logits(runner: &mut Runner) -> Vec<f32> {
    let long = job(1, 90, 1, Sampling::GREEDY).tokens;
    let short = job(2, 9, 1, Sampling::GREEDY).tokens;
    let mut logits = Vec::new();
    let sequences = [long.split_at(85), short.split_at(2)];
    rig::teach(runner, &sequences, |_, _, row| logits.extend(row));
    logits
}

fn allocated_on_each() -> [u64; 2] {
    [0, 1].map(|gpu| shim::card_memory(gpu).unwrap().allocated)
}

#[test]
fn a_split_model_has_the_logits_of_a_whole_one() {
    let rig = Rig::take();
    // Between them, these have every kind of embedding, mixer and feed-forward part.
    for name in ["tiny", "gpt2", "gemma4", "gpt_oss", "qwen3_5_moe", "gptq4"] {
        for flags in ["--dtype f32", "--dtype f16"] {
            let expected = logits(&mut rig.load("sim:1GiB", &rig::model(name), flags));
            let mut split = rig.load(TWO_GPUS, &rig::model(name), flags);
            assert!(!allocated_on_each().contains(&0));
            let error = difference(&logits(&mut split), &expected);
            assert!(error < 1e-5, "{name} with {flags}: {error}");
        }
    }
}

#[test]
fn each_gpu_gets_layers_in_proportion_to_what_it_has_free() {
    let rig = Rig::take();
    let folder = six_layers();
    let layers_on = |devices| {
        let runner = rig.load(devices, folder.path(), "");
        runner.plan.placement.layers_per_device()
    };
    // A GPU's first 404 MiB go to its context, its margin and its allocator's rounding.
    assert_eq!(layers_on("sim:604MiB+sim:804MiB"), [2, 4]);
    assert_eq!(layers_on("sim:604MiB+sim:1004MiB+sim:804MiB"), [1, 3, 2]);
    sim::set_neighbours(&[Bytes(0), Bytes::mib(300)]);
    assert_eq!(layers_on("sim:604MiB+sim:804MiB"), [4, 2]);
}

#[test]
fn more_gpus_than_layers_are_refused() {
    let rig = Rig::take();
    let devices = ["sim:1GiB"; 7].join("+");
    let refusal = rig.try_load(&devices, six_layers().path(), "").err();
    assert!(format!("{refusal:?}").contains("at most 6 card(s), and there are 7"));
}

#[test]
fn weights_leave_for_a_neighbour_on_either_gpu_and_no_token_changes() {
    let rig = Rig::take();
    // Each GPU has more to move than the half of its margin that a neighbour may have first.
    let folder = rig::random_model(&json!({"num_hidden_layers": 4, "intermediate_size": 32_768}));
    let flags = "--dtype f32 --offload auto";
    let alone = StandIn::new(rig.load("sim:1GiB", folder.path(), flags), "").run(jobs());
    let expected = stand_in::tokens(alone);

    let runner = rig.load(TWO_GPUS, folder.path(), flags);
    let plans = runner.plans.clone();
    let mut stand_in = StandIn::new(runner, "");
    let idle = allocated_on_each();
    for gpu in [0, 1] {
        for job in jobs() {
            stand_in.add(job);
        }
        stand_in.turns(5);
        let mut neighbours = [Bytes(0); 2];
        while stand_in.report().placement.offloaded_layers() == 0 {
            neighbours[gpu] = neighbours[gpu].max(Bytes::mib(560)) + Bytes::mib(4);
            assert!(neighbours[gpu] < Bytes::mib(724), "no weight has moved");
            sim::set_neighbours(&neighbours);
            stand_in.turn_after(Duration::from_secs(1)).unwrap();
        }
        assert_eq!(stand_in::tokens(stand_in.finish()), expected);

        sim::set_neighbours(&[]);
        stand_in.turns(100);
        let report = stand_in.go_idle();
        assert_eq!(allocated_on_each(), idle);
        assert!(report.usage.peak <= plans.peak());
    }
}

#[test]
fn whichever_allocation_fails_a_split_model_gives_the_same_tokens() {
    let rig = Rig::take();
    for flags in ["--dtype f32", "--dtype f16"] {
        let mut stand_in = StandIn::new(rig.load(TWO_GPUS, &rig::model("tiny"), flags), "");
        let idle = allocated_on_each();
        let mut run = |failing: Option<u64>| {
            let first = sim::counts().allocations;
            sim::fail_allocations(failing.map_or(0..0, |at| first + at..first + at + 1));
            // The prompt fills no page, so no run finds an earlier one's in the prefix cache.
            let tokens = stand_in::tokens(stand_in.run([job(1, 3, 8, Sampling::GREEDY)]));
            sim::fail_allocations(0..0);
            stand_in.go_idle();
            assert_eq!(allocated_on_each(), idle, "{failing:?} with {flags}");
            (tokens, sim::counts().allocations - first)
        };
        let (expected, allocations) = run(None);
        for failing in sample(0..allocations, 25, 1) {
            assert_eq!(run(Some(failing)).0, expected, "{failing} with {flags}");
        }
    }
}
