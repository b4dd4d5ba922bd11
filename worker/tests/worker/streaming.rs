//! Long prompts, for which the host's weights pass through the simulated GPU.

use std::path::Path;

use plimsoll_plan::LEAST_STREAMED_ROWS;
use plimsoll_units::Tokens;
use plimsoll_worker::{
    backend::self_check::difference,
    device::sim,
    engine::{runner::Runner, sampling::Sampling, start},
};
use serde_json::json;

use crate::{
    rig::{self, Rig},
    stand_in::job,
};

/// Moves every feed-forward weight to the host, and no attention.
fn offload_feed_forward(runner: &mut Runner) {
    let mut levels = runner.plans.levels().iter();
    let plan = levels.rfind(|plan| plan.placement.whole_layers_on_host() == 0);
    runner.move_to(plan.unwrap().clone()).unwrap();
}

/// The logits after a prompt, and how many tensors the step uploaded.
fn prefill(runner: &mut Runner, prompt: &[u32]) -> (Vec<f32>, u64) {
    let before = sim::counts().uploads;
    let mut logits = Vec::new();
    rig::teach(runner, &[(prompt, &[0])], |_, _, row| logits.extend(row));
    (logits, sim::counts().uploads - before)
}

/// The CPU would upload only its results, so a step that uploads more has streamed.
fn assert_streams(rig: &Rig, folder: &Path, flags: &str, prompt: &[u32], tolerance: f32) {
    let mut runner = rig.load("sim:1GiB", folder, &format!("--offload auto {flags}"));
    let (expected, _) = prefill(&mut runner, prompt);
    offload_feed_forward(&mut runner);
    let (logits, long_uploads) = prefill(&mut runner, prompt);
    let error = difference(&logits, &expected);
    assert!(error < tolerance, "{folder:?} {flags}: {error}");
    let (_, short_uploads) = prefill(&mut runner, &prompt[..LEAST_STREAMED_ROWS - 1]);
    assert!(long_uploads > short_uploads, "{folder:?} {flags}");
}

#[test]
fn streamed_weights_of_every_encoding_give_the_logits_of_those_on_the_card() {
    let rig = Rig::take();
    let prompt = job(1, 150, 1, Sampling::GREEDY).tokens;
    for (name, flags) in [
        ("tiny", ""),
        ("ragged", ""),
        ("ragged", "--quantize int8"),
        ("tiny", "--quantize int4"),
        ("gptq4_act_order", ""),
        ("gptq8", ""),
        ("awq_partial", ""),
        ("fp8_tensors", ""),
        ("gguf/mixed.gguf", ""),
        ("gemma4", ""),
    ] {
        for (dtype, tolerance) in [("f32", 1e-4), ("f16", 0.03)] {
            let flags = format!("--dtype {dtype} {flags}");
            assert_streams(&rig, &rig::model(name), &flags, &prompt, tolerance);
        }
    }
}

#[test]
fn a_matrix_of_several_pieces_is_streamed_whole() {
    let rig = Rig::take();
    let folder = rig::random_model(&json!({"num_hidden_layers": 1, "intermediate_size": 70_016}));
    let prompt = job(1, 130, 1, Sampling::GREEDY).tokens;
    for flags in ["--dtype f32", "--dtype f32 --quantize int4"] {
        assert_streams(&rig, folder.path(), flags, &prompt, 1e-4);
    }
}

#[test]
fn an_expert_that_many_tokens_take_is_streamed() {
    let rig = Rig::take();
    for name in [
        "qwen3_moe_gptq",
        "gpt_oss_mxfp4",
        "gemma4_moe",
        "qwen3_5_moe",
    ] {
        assert_streams(&rig, &rig::model(name), "--dtype f32", &[7; 200], 1e-3);
    }
}

#[test]
fn the_worst_step_of_each_size_stays_within_its_plan_at_every_level() {
    let rig = Rig::take();
    let wide = rig::random_model(&json!({"num_hidden_layers": 2, "intermediate_size": 2048}));
    for (folder, flags) in [
        (wide.path(), "--dtype f32"),
        (wide.path(), "--dtype f16 --quantize int4"),
        (&rig::model("gpt_oss_mxfp4"), "--dtype f16"),
        (&rig::model("gemma4_moe"), "--dtype f32"),
    ] {
        let flags = format!("--offload auto --max-num-batched-tokens 256 {flags}");
        let mut runner = rig.load("sim:1GiB", folder, &flags);
        for plan in runner.plans.levels().to_vec() {
            runner.move_to(plan.clone()).unwrap();
            let layers = runner.model.layers.len();
            let took = start::probe(&mut runner, plan.step(), layers).unwrap();
            assert_eq!(plan.step().tokens, Tokens(256));
            assert!(
                took <= plan.workspace(),
                "{folder:?} {flags} with {}: {took}",
                plan.placement
            );
        }
    }
}
