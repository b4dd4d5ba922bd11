//! A mixture whose experts are divided between the simulated GPU and the host.

use plimsoll_worker::{
    Error,
    backend::self_check::difference,
    device::{shim, sim},
    engine::runner::Runner,
};
use serde_json::json;
use tempfile::TempDir;

use crate::rig::{self, Rig};

fn mixture() -> TempDir {
    rig::resized_model(
        "qwen3_moe",
        &json!({"num_experts": 16, "num_local_experts": 16}),
    )
}

/// Half of each layer's experts are on the host.
fn halved(rig: &Rig, folder: &TempDir, dtype: &str) -> Runner {
    let flags = format!("--dtype {dtype} --offload auto");
    let mut runner = rig.load("sim:1GiB", folder.path(), &flags);
    let half = 8 * runner.model.experts().count();
    let mut levels = runner.plans.levels().iter();
    let plan = levels.find(|plan| plan.placement.offloaded_experts() >= half);
    runner.move_to(plan.unwrap().clone()).unwrap();
    runner
}

/// Decodes one token again and again, so that each layer keeps taking the same few experts.
fn repeat(runner: &mut Runner, token: u32) -> Vec<f32> {
    let mut logits = Vec::new();
    rig::teach(runner, &[(&[token], &[token; 60])], |_, _, row| {
        logits.extend(row)
    });
    logits
}

fn trade_while_worthwhile(runner: &mut Runner) -> usize {
    (0..).find(|_| !runner.improve_experts().unwrap()).unwrap()
}

#[test]
fn the_most_used_experts_come_to_the_card_and_change_no_result_and_no_size() {
    let rig = Rig::take();
    let folder = mixture();
    for (dtype, tolerance) in [("f32", 1e-4), ("f16", 0.02)] {
        let whole = format!("--dtype {dtype}");
        let expected = repeat(&mut rig.load("sim:1GiB", folder.path(), &whole), 7);
        let mut runner = halved(&rig, &folder, dtype);
        assert!(difference(&repeat(&mut runner, 7), &expected) < tolerance);
        assert!(runner.expert_reads().hit_rate() < 0.8);

        let allocated = shim::card_memory(0).unwrap().allocated;
        assert!(trade_while_worthwhile(&mut runner) > 0);
        assert!(runner.expert_reads().hit_rate() > 0.95);
        assert_eq!(shim::card_memory(0).unwrap().allocated, allocated);
        assert!(difference(&repeat(&mut runner, 7), &expected) < tolerance);
        assert_eq!(trade_while_worthwhile(&mut runner), 0);
    }
}

#[test]
fn whichever_allocation_of_a_trade_fails_every_expert_is_still_somewhere() {
    let rig = Rig::take();
    let folder = mixture();
    for start in 0.. {
        let mut runner = halved(&rig, &folder, "f32");
        let expected = repeat(&mut runner, 7);
        let allocated = shim::card_memory(0).unwrap().allocated;
        let doomed = sim::counts().allocations + start;
        sim::fail_allocations(doomed..doomed + 1);
        let outcome = runner.improve_experts();
        sim::fail_allocations(0..0);
        if outcome.is_ok() {
            return assert!(start >= 2);
        }
        assert!(matches!(outcome, Err(Error::OutOfMemory(_))));
        assert!(difference(&repeat(&mut runner, 7), &expected) < 1e-4);
        trade_while_worthwhile(&mut runner);
        assert_eq!(shim::card_memory(0).unwrap().allocated, allocated);
    }
}

#[test]
fn whichever_allocation_of_a_return_fails_the_experts_stay_where_they_were() {
    let rig = Rig::take();
    let folder = mixture();
    let mut runner = halved(&rig, &folder, "f32");
    let expected = repeat(&mut runner, 7);
    let allocated = shim::card_memory(0).unwrap().allocated;
    for start in 0.. {
        let doomed = sim::counts().allocations + start;
        sim::fail_allocations(doomed..doomed + 1);
        if runner.move_to(runner.plans.levels()[0].clone()).is_ok() {
            assert!(start >= 32);
            break;
        }
        assert_eq!(shim::card_memory(0).unwrap().allocated, allocated);
    }
    sim::fail_allocations(0..0);
    assert!(difference(&repeat(&mut runner, 7), &expected) < 1e-4);
}

#[test]
fn routers_and_shared_experts_stay_until_every_routed_expert_has_left() {
    let rig = Rig::take();
    let runner = rig.load("sim:1GiB", &rig::model("qwen3_5_moe"), "--offload auto");
    let layers = 0..runner.model.layers.len();
    let all: usize = runner
        .model
        .experts()
        .map(|experts| experts.routed.len())
        .sum();
    for plan in runner.plans.levels() {
        let placement = &plan.placement;
        let counts = || layers.clone().map(|index| placement.experts_on_host(index));
        assert!(
            counts().max().unwrap() - counts().min().unwrap() <= 1,
            "{placement}"
        );
        let has_mlp_on_host = layers
            .clone()
            .any(|index| placement.mlp_device(index) == plimsoll_plan::StageDevice::Host);
        assert!(
            !has_mlp_on_host || placement.offloaded_experts() == all,
            "{placement}"
        );
    }
}
