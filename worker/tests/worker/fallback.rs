//! A CUDA kernel that is disabled, or fails its self-check, is replaced alone.

use plimsoll_kernels::KernelGroup;
use plimsoll_worker::{
    backend::self_check::difference,
    engine::{runner::Runner, sampling::Sampling, start},
};
use serde_json::json;

use crate::{
    rig::{self, Rig},
    stand_in::{self, StandIn, job},
};

/// The logits of a prompt that cuBLAS multiplies, and of a few tokens after it.
fn logits(runner: &mut Runner) -> Vec<f32> {
    let tokens = job(1, 90, 1, Sampling::GREEDY).tokens;
    let mut all = Vec::new();
    rig::teach(runner, &[tokens.split_at(86)], |_, _, row| all.extend(row));
    all
}

#[test]
fn without_any_one_kernel_a_model_gives_the_same_results_inside_its_plan() {
    let rig = Rig::take();
    for (model, flags) in [
        ("qwen3", "--quantize int4"),
        ("gptq4_act_order", ""),
        ("gpt2", "--quantize int8"),
        ("gemma4", ""),
        ("gemma4_moe", ""),
        ("gpt_oss_mxfp4", ""),
        ("gguf/mixed.gguf", ""),
        ("fp8_blocks", ""),
        ("qwen3_5_moe", "--quantize int8"),
    ] {
        let load = |more: &str| {
            let flags = format!("--dtype f16 --max-num-batched-tokens 128 {flags} {more}");
            rig.load("sim:1GiB", &rig::model(model), &flags)
        };
        let answer = |runner| {
            stand_in::tokens(StandIn::new(runner, "").run([job(1, 20, 6, Sampling::GREEDY)]))
        };
        let expected_logits = logits(&mut load(""));
        let expected_tokens = answer(load(""));
        for group in KernelGroup::all() {
            let case = format!("{model} without {group}");
            let disabling = format!("--disable-kernels {group}");
            let mut runner = load(&disabling);
            assert_eq!(runner.backend_name(), format!("cuda (without {group})"));
            let step = runner.plan.step();
            let workspace = start::probe(&mut runner, step, usize::MAX).unwrap();
            assert!(workspace <= runner.plan.workspace(), "{case}");
            assert_eq!(runner.measured.surplus.0, 0, "{case}");
            let error = difference(&logits(&mut runner), &expected_logits);
            assert!(error < 0.05, "{case}: {error}");
            drop(runner);
            assert_eq!(answer(load(&disabling)), expected_tokens, "{case}");
        }
    }
}

#[test]
fn the_self_check_disables_just_the_kernel_that_writes_nothing() {
    let rig = Rig::take();
    let load = |flags: &str| {
        let flags = format!("--dtype f16 --quantize int8 {flags}");
        rig.load("sim:1GiB", &rig::model("mixtral"), &flags)
    };
    let expected = logits(&mut load(""));
    for group in KernelGroup::all().filter(|&group| group != KernelGroup::Graphs) {
        let mut runner = load(&format!("--sim-kernels skip:{group}"));
        // The check of graphs replays one of those kernels.
        let also = if group == KernelGroup::Dequantize {
            ",graphs"
        } else {
            ""
        };
        assert_eq!(
            runner.backend_name(),
            format!("cuda (without {group}{also})")
        );
        let error = difference(&logits(&mut runner), &expected);
        assert!(error < 0.05, "{group}");
    }
}

#[test]
fn shapes_that_no_kernel_takes_get_the_portable_backend() {
    let rig = Rig::take();
    for (head_dim, backend) in [(20, "portable"), (512, "cuda"), (520, "portable")] {
        let folder = rig::random_model(&json!({"head_dim": head_dim}));
        let runner = rig.load("sim:1GiB", folder.path(), "--max-num-batched-tokens 32");
        assert_eq!(runner.backend_name(), backend);
    }
}
