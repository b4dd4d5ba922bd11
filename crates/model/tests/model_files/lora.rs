//! Adapters that PEFT has written, with their settings or their tensors changed.

use std::{
    fs,
    path::{Path, PathBuf},
};

use plimsoll_model::{
    ResolvedModel,
    config::ModelSpec,
    lora::{Adapter, CONFIG, WEIGHTS},
};
use serde_json::{Value, json};
use tempfile::TempDir;

fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../tests")
        .join(path)
}

/// The adapter `plain` with one setting replaced, and with `old` replaced in its tensors' names.
fn changed(key: &str, value: Value, (old, new): (&str, &str)) -> TempDir {
    let original = fixture("adapters/plain");
    let mut config: Value =
        serde_json::from_slice(&fs::read(original.join(CONFIG)).unwrap()).unwrap();
    config[key] = value;
    let weights = fs::read(original.join(WEIGHTS)).unwrap();
    let (length, rest) = weights.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
    let header = str::from_utf8(header).unwrap().replace(old, new);

    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join(CONFIG), config.to_string()).unwrap();
    let parts = [
        &(header.len() as u64).to_le_bytes(),
        header.as_bytes(),
        data,
    ];
    fs::write(folder.path().join(WEIGHTS), parts.concat()).unwrap();
    folder
}

fn refusal(adapter: &Path, base: &str) -> String {
    let base = ResolvedModel::from_config(ModelSpec::read(&fixture(base)).unwrap());
    let adapted = Adapter::read("a", adapter).and_then(|adapter| base.with_adapters(&[adapter]));
    adapted.unwrap_err().to_string()
}

const SAME_NAMES: (&str, &str) = ("lora_A", "lora_A");

#[test]
fn what_is_more_than_lora_is_refused_by_name() {
    for (key, value) in [
        ("peft_type", json!("IA3")),
        ("use_dora", json!(true)),
        ("bias", json!("all")),
        ("lora_bias", json!(true)),
        ("modules_to_save", json!(["lm_head"])),
        ("target_parameters", json!(["experts.down_proj"])),
        ("layer_replication", json!([[0, 2]])),
        ("alora_invocation_tokens", json!([5])),
        ("init_lora_weights", json!("pissa_niter_4")),
        ("alpha_pattern", json!({"(": 2})),
    ] {
        let problem = refusal(changed(key, value, SAME_NAMES).path(), "models/tiny");
        assert!(problem.contains(&format!("`{key}`")), "{problem}");
    }
}

#[test]
fn tensors_that_have_no_place_are_refused_by_name() {
    for (names, cause) in [
        (
            ("model.layers.0.self_attn.q_proj", "lm_head"),
            "lm_head.lora_A.weight is not for a projection",
        ),
        (
            ("layers.1", "layers.9"),
            "layers.9.self_attn.q_proj.lora_A.weight is not for",
        ),
        (
            ("lora_A.weight", "lora_embedding_A"),
            "is not one of the two matrices",
        ),
        (
            ("0.self_attn.q_proj.lora_B", "3.self_attn.q_proj.lora_B"),
            "has no lora_B",
        ),
        (
            ("q_proj", "k_proj"),
            "has shape [64, 4], but adapter_config.json and the base model imply [32, 4]",
        ),
    ] {
        let problem = refusal(changed("bias", json!("none"), names).path(), "models/tiny");
        assert!(problem.contains(cause), "{problem}");
    }
    let problem = refusal(changed("r", json!(16), SAME_NAMES).path(), "models/tiny");
    assert!(problem.contains("imply [16, 64]"), "{problem}");
}

#[test]
fn the_fingerprint_follows_the_numbers_and_not_the_spelling() {
    let fingerprint = |key, value| {
        let folder = changed(key, value, SAME_NAMES);
        Adapter::read("a", folder.path())
            .unwrap()
            .fingerprint()
            .unwrap()
    };
    let usual = fingerprint("lora_alpha", json!(8));
    assert_eq!(fingerprint("lora_alpha", json!(8.0)), usual);
    assert_eq!(fingerprint("modules_to_save", json!([])), usual);
    assert_ne!(fingerprint("lora_alpha", json!(9)), usual);
}

#[test]
fn an_adapter_that_is_given_as_a_model_is_called_what_it_is() {
    let problem = ModelSpec::read(&fixture("adapters/plain"))
        .unwrap_err()
        .to_string();
    assert!(problem.contains("this is a LoRA adapter"), "{problem}");
}
