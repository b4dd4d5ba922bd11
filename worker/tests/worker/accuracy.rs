//! Logits against those that `transformers` recorded in `tests/references`.

use std::collections::HashMap;

use plimsoll_testing::{quick_or_full, sample};
use plimsoll_worker::{
    backend::self_check::difference,
    engine::{job::Job, sampling::Sampling},
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    rig::{self, Rig},
    stand_in::{self, StandIn},
};

#[derive(Deserialize)]
struct Tiny {
    prompt_ids: Vec<u32>,
    cases: Vec<TinyCase>,
}

#[derive(Deserialize)]
struct TinyCase {
    model: String,
    #[serde(default)]
    rope_parameters: Value,
    logits: Vec<f32>,
}

#[test]
fn tiny_llamas_match_on_every_backend_and_rope_scaling() {
    assert_matches("tiny.json");
}

#[test]
fn every_other_architecture_matches_on_every_backend() {
    assert_matches("architectures.json");
}

#[test]
fn every_newer_family_matches_on_every_backend() {
    assert_matches("families.json");
}

#[test]
fn gptq_and_awq_match_their_own_tools_on_every_backend() {
    assert_matches("quantized.json");
}

#[test]
fn gguf_files_of_every_architecture_and_type_match_transformers_on_every_backend() {
    assert_matches("gguf.json");
}

#[test]
fn fp8_and_compressed_tensors_match_their_own_tools_on_every_backend() {
    assert_matches("scaled.json");
}

fn assert_matches(reference: &str) {
    let rig = Rig::take();
    let Tiny { prompt_ids, cases } = rig::reference(reference);
    for case in cases {
        let has_own_rope = !case.rope_parameters.is_null();
        let amend =
            || rig::model_with(&case.model, "rope_parameters", case.rope_parameters.clone());
        let copy = has_own_rope.then(amend);
        let original = rig::model(&case.model);
        let path = copy.as_ref().map_or(&*original, |copy| copy.path());
        for (device, flags, backend, tolerance) in [
            ("cpu", "--dtype f32", "cpu", 1e-3),
            ("cpu", "--dtype f16", "cpu", 0.4),
            ("cpu", "--dtype f32 --backend portable", "portable", 1e-3),
            ("sim:1GiB", "--dtype f32", "portable", 1e-3),
            ("sim:1GiB", "--dtype f16", "cuda", 0.05),
            ("sim:1GiB", "--dtype bf16", "cuda", 0.4),
            ("sim:1GiB@7.5", "", "cuda", 0.05),
            ("sim:1GiB@7.5", "--backend portable", "portable", 0.05),
        ] {
            let mut runner = rig.load(device, path, flags);
            let name = runner.backend_name();
            assert!(name.starts_with(backend), "{device} {flags}: {name}");
            let mut error = f32::INFINITY;
            rig::teach(&mut runner, &[(&prompt_ids, &[0])], |_, _, logits| {
                error = difference(logits, &case.logits)
            });
            println!("{} on {device} {flags}: {error}", case.model);
            assert!(
                error < tolerance,
                "{} {} on {device} {flags}: {error}",
                case.model,
                case.rope_parameters
            );
        }
    }
}

#[test]
fn a_checkpoint_that_disagrees_with_its_config_is_refused_by_tensor() {
    let rig = Rig::take();
    for (key, value, expected) in [
        (
            "tie_word_embeddings",
            json!(false),
            "needs tensor lm_head.weight",
        ),
        (
            "num_hidden_layers",
            json!(3),
            "needs tensor model.layers.2.",
        ),
        (
            "intermediate_size",
            json!(97),
            "gate_proj.weight has shape [96, 64], but config.json implies [97, 64]",
        ),
    ] {
        let folder = rig::model_with("tiny", key, value);
        let error = rig.try_load("cpu", folder.path(), "").err().unwrap();
        assert!(error.to_string().contains(expected), "{error}");
    }
}

#[test]
fn a_tied_checkpoint_may_keep_either_name_and_a_different_head_is_used() {
    let rig = Rig::take();
    let Tiny { prompt_ids, cases } = rig::reference("tiny.json");
    let stored =
        tch::Tensor::read_safetensors(rig::model("tiny").join("model.safetensors")).unwrap();
    for (keep_embeddings, factor, tied) in
        [(true, 1.0, true), (false, 1.0, true), (true, 2.0, false)]
    {
        let mut tensors: HashMap<_, _> = stored
            .iter()
            .map(|(name, tensor)| (name.as_str(), tensor.shallow_clone()))
            .collect();
        let lm_head = &tensors["model.embed_tokens.weight"] * f64::from(factor);
        tensors.insert("lm_head.weight", lm_head);
        tensors.retain(|name, _| keep_embeddings || !name.contains("embed_tokens"));
        let folder = rig::model_with("tiny", "tie_word_embeddings", json!(true));
        let path = folder.path().join("model.safetensors");
        tch::Tensor::write_safetensors(&Vec::from_iter(tensors), path).unwrap();

        let mut runner = rig.load("cpu", folder.path(), "--dtype f32");
        assert_eq!(runner.model.tied_embeddings, tied);
        let expected: Vec<f32> = cases[0].logits.iter().map(|logit| logit * factor).collect();
        rig::teach(&mut runner, &[(&prompt_ids, &[0])], |_, _, logits| {
            assert!(difference(logits, &expected) < 2e-3)
        });
    }
}

#[derive(Deserialize)]
struct SmolLm {
    model: String,
    revision: String,
    errors: HashMap<String, Errors>,
    cases: Vec<SmolLmCase>,
}

#[derive(Debug, Deserialize)]
struct Errors {
    mean: f64,
    max: f64,
}

#[derive(Deserialize)]
struct SmolLmCase {
    prompt_ids: Vec<u32>,
    output_ids: Vec<u32>,
    likeliest_ids: Vec<Vec<usize>>,
    log_probabilities: Vec<Vec<f64>>,
}

fn assert_within_twice_transformers_error(device: &str, dtype: &str, backend: &str) {
    let rig = Rig::take();
    let SmolLm {
        model,
        revision,
        errors,
        mut cases,
    } = rig::reference("smollm2.json");
    if device != "cpu" {
        // The simulated GPU takes most of a minute for the one long prompt.
        let longest = quick_or_full(100, usize::MAX);
        cases.retain(|case| case.prompt_ids.len() <= longest);
        cases = sample(cases, 4, 1);
    }
    let folder = tokio::runtime::Runtime::new()
        .unwrap()
        .block_on(plimsoll_hub::locate(&model, Some(&revision)))
        .unwrap();
    let flags = format!("--dtype {dtype} --kv-cache-tokens 8192");
    let mut runner = rig.load(device, &folder, &flags);
    assert!(runner.backend_name().starts_with(backend));

    let sequences: Vec<_> = cases
        .iter()
        .map(|case| (&case.prompt_ids[..], &case.output_ids[..]))
        .collect();
    let mut gaps = Vec::new();
    rig::teach(&mut runner, &sequences, |index, step, logits| {
        let total: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
        let ids = &cases[index].likeliest_ids[step];
        let logprobs = &cases[index].log_probabilities[step];
        for (&id, expected) in ids.iter().zip(logprobs) {
            let logprob = f64::from(logits[id]) - total.ln();
            gaps.push((logprob - expected).abs());
        }
    });
    let recorded_steps = cases.iter().flat_map(|case| &case.likeliest_ids);
    assert_eq!(gaps.len(), recorded_steps.flatten().count());

    let ours = Errors {
        mean: gaps.iter().sum::<f64>() / gaps.len() as f64,
        max: gaps.into_iter().fold(0.0, f64::max),
    };
    let theirs = &errors[dtype];
    println!("{device} {dtype}: {ours:.4?}; transformers: {theirs:.4?}");
    assert!(ours.mean <= 2.0 * theirs.mean);
    assert!(ours.max <= 2.0 * theirs.max);
}

#[test]
fn smollm2_in_bf16_on_the_cpu() {
    assert_within_twice_transformers_error("cpu", "bf16", "cpu");
}

#[test]
fn smollm2_in_f16_on_the_cpu() {
    assert_within_twice_transformers_error("cpu", "f16", "cpu");
}

#[test]
fn smollm2_in_bf16_on_a_simulated_ampere_card() {
    assert_within_twice_transformers_error("sim:2GiB@8.6", "bf16", "cuda");
}

#[test]
fn smollm2_in_f16_on_a_simulated_ampere_card() {
    assert_within_twice_transformers_error("sim:2GiB@8.6", "f16", "cuda");
}

#[test]
fn smollm2_in_f16_on_a_simulated_turing_card() {
    assert_within_twice_transformers_error("sim:2GiB@7.5", "f16", "cuda");
}

#[test]
fn a_scored_prompt_has_the_log_probabilities_of_its_logits() {
    let rig = Rig::take();
    for device in ["cpu", "sim:1GiB"] {
        let mut runner = rig.load(device, &rig::model("tiny"), "--dtype f32");
        let job = Job {
            unscored: 299,
            logprobs: Some(0),
            ..stand_in::job(1, 300, 1, Sampling::GREEDY)
        };
        let mut expected = Vec::new();
        rig::teach(&mut runner, &[job.tokens.split_at(1)], |_, n, logits| {
            let total: f32 = logits.iter().map(|logit| logit.exp()).sum();
            expected.push(logits[job.tokens[n + 1] as usize] - total.ln());
        });
        drop(runner);

        // The second job finds the first's pages in the prefix cache, and must not skip them.
        let mut stand_in = StandIn::new(rig.load(device, &rig::model("tiny"), "--dtype f32"), "");
        for _ in 0..2 {
            let sampled = stand_in.run([job.clone()]).remove(0).sampled;
            assert_eq!(sampled.len(), 300);
            for (token, expected) in sampled.into_iter().zip(&expected) {
                let logprob = token.logprobs.unwrap().logprob;
                assert!((logprob - expected).abs() < 1e-3, "on {device}");
            }
        }
    }
}
