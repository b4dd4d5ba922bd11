//! `--kv-cache-dtype`, on the cpu backend and on the CUDA kernels.

use std::path::Path;

use plimsoll_units::{Bytes, Pages, Tokens};
use plimsoll_worker::engine::{runner::Runner, sampling::Sampling};
use serde_json::json;
use tch::Tensor;
use tempfile::TempDir;

use crate::{
    rig::{self, Rig},
    stand_in::{self, StandIn, job},
};

/// Between them, these have windows, sinks, gates, layers that share a cache, heads of two sizes,
/// recurrent state, and a head whose size is no power of two.
fn models() -> [(&'static str, TempDir); 4] {
    [
        ("tiny", json!({"head_dim": 96})),
        ("gemma4", json!({"head_dim": 64, "global_head_dim": 128})),
        ("gpt_oss", json!({"head_dim": 64})),
        ("qwen3_5", json!({"head_dim": 32})),
    ]
    .map(|(name, keys)| (name, with_soft_attention(rig::resized_model(name, &keys))))
}

/// Gemma 4 does not scale its scores. With random norms they are so large that any rounding changes
/// which token is attended to, so this makes them small, as training does.
fn with_soft_attention(folder: TempDir) -> TempDir {
    let path = folder.path().join("model.safetensors");
    let mut tensors = Tensor::read_safetensors(&path).unwrap();
    for (name, tensor) in &mut tensors {
        if name.ends_with("q_norm.weight") {
            *tensor *= 0.1;
        }
    }
    Tensor::write_safetensors(&tensors, path).unwrap();
    folder
}

fn logits(runner: &mut Runner) -> Vec<f32> {
    let long = job(1, 190, 1, Sampling::GREEDY).tokens;
    let short = job(2, 20, 1, Sampling::GREEDY).tokens;
    let mut logits = Vec::new();
    let sequences = [long.split_at(170), short.split_at(5)];
    rig::teach(runner, &sequences, |_, _, row| logits.extend(row));
    logits
}

/// The length of the difference, as a part of the length of `expected`.
fn relative_error(actual: &[f32], expected: &[f32]) -> f32 {
    let pairs = actual.iter().zip(expected);
    let errors: f32 = pairs.map(|(one, other)| (one - other).powi(2)).sum();
    let squares: f32 = expected.iter().map(|logit| logit * logit).sum();
    (errors / squares).sqrt()
}

#[test]
fn logits_stay_near_those_of_floats_and_nearer_with_more_bits() {
    let rig = Rig::take();
    for (name, folder) in models() {
        let expected = logits(&mut rig.load("cpu", folder.path(), "--dtype f32"));
        for (device, dtype) in [("cpu", "f32"), ("cpu", "f16"), ("sim:1GiB", "f16")] {
            let [int8, int4] = ["int8", "int4"].map(|cache| {
                let flags = format!("--dtype {dtype} --kv-cache-dtype {cache}");
                let actual = logits(&mut rig.load(device, folder.path(), &flags));
                relative_error(&actual, &expected)
            });
            let case = format!("{name} on {device} in {dtype}: {int8} and {int4}");
            println!("{case}");
            assert!(int8 < 0.04, "{case}");
            assert!(int4 < 0.35, "{case}");
            assert!(int4 > 2.0 * int8, "{case}");
        }
    }
}

#[test]
fn the_cache_takes_half_a_bit_more_than_its_codes_for_each_number() {
    let rig = Rig::take();
    let folder = rig::random_model(&json!({"head_dim": 64}));
    for device in ["cpu", "sim:1GiB"] {
        let bytes = ["auto", "int8", "int4"].map(|cache| {
            let flags = format!("--dtype f16 --kv-cache-dtype {cache}");
            let mut runner = rig.load(device, folder.path(), &flags);
            rig::allocate(&mut runner, &[256]);
            assert_eq!(runner.cache().pages(), Pages(16));
            assert_eq!(runner.cache().bytes(), runner.plan.page_bytes * 16);
            runner.cache().bytes()
        });
        assert_eq!(bytes[1] * 32, bytes[0] * 17);
        assert_eq!(bytes[2] * 32, bytes[0] * 9);
    }
}

#[test]
fn tokens_on_the_cpu_depend_on_neither_the_batch_nor_preemption() {
    let rig = Rig::take();
    for (name, folder) in models() {
        let jobs = || [1, 2, 3].map(|seed| job(seed, 90 + seed, 60, Sampling::GREEDY));
        let start = |flags: &str| {
            let flags = format!("--dtype f32 --kv-cache-dtype int4 {flags}");
            StandIn::new(rig.load("cpu", folder.path(), &flags), "")
        };
        let together = stand_in::tokens(start("").run(jobs()));
        let mut cramped = start("--kv-cache-tokens 240 --max-num-batched-tokens 23");
        assert_eq!(stand_in::tokens(cramped.run(jobs())), together, "{name}");
    }
}

#[test]
fn a_prefix_comes_back_from_the_host_as_it_left() {
    let rig = Rig::take();
    for (name, folder) in models() {
        let runner = rig.load("sim:1GiB", folder.path(), "--kv-cache-dtype int4");
        let mut stand_in = StandIn::new(runner, "");
        let prompt = || [job(1, 150, 8, Sampling::GREEDY)];
        stand_in.run(prompt());
        let from_the_card = stand_in::tokens(stand_in.run(prompt()));
        assert!(stand_in.go_idle().host_cache > Bytes(0));
        let streams = stand_in.run(prompt());
        assert_eq!(streams[0].cached, Some(Tokens(144)), "{name}");
        assert_eq!(stand_in::tokens(streams), from_the_card, "{name}");
    }
}

#[test]
fn what_cannot_have_a_quantised_cache_is_refused_with_the_cause() {
    let rig = Rig::take();
    let refusal = |device, folder: &Path, flags: &str| {
        let flags = format!("--kv-cache-dtype Q8_0 {flags}");
        let error = rig.try_load(device, folder, &flags).err().unwrap();
        format!("{error:#}")
    };
    let narrow = rig::random_model(&json!({"head_dim": 80}));
    assert!(refusal("cpu", narrow.path(), "").contains("multiple of 32, and the model has 80"));

    let folder = rig::random_model(&json!({"head_dim": 64}));
    for (device, flags, cause) in [
        ("sim:1GiB", "--dtype f32", "which need f16 or bf16"),
        ("cpu", "--backend portable", "turned off"),
        ("sim:1GiB", "--disable-kernels attention", "turned off"),
        ("sim:1GiB", "--sim-kernels skip:attention", "turned off"),
    ] {
        let refusal = refusal(device, folder.path(), flags);
        assert!(refusal.contains(cause), "{flags}: {refusal}");
    }
}
