//! The newer families: their sizes at full scale, and the settings that are refused.

use std::{fs, path::Path};

use plimsoll_model::{Dtype, config::ModelSpec};
use plimsoll_plan::{
    CacheGroups, StageDevice, kv_bytes_per_sequence, kv_bytes_per_token, state_bytes,
};
use plimsoll_units::{Bytes, Tokens};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::folder::{Folder, assert_refused, resolve, tiny};

#[derive(Deserialize)]
struct FullSize {
    cases: Vec<Case>,
}

/// What `transformers` counts for a model.
#[derive(Deserialize)]
struct Case {
    sizes_of: String,
    config: Value,
    parameters: usize,
    kv_bytes_per_token: u64,
    windowed_kv_bytes_per_token: u64,
    recurrent_state_numbers: u64,
    conv_state_numbers: u64,
}

fn full_size() -> Vec<(Case, ModelSpec)> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/references/full_size.json");
    let FullSize { cases } = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    let with_spec = |case: Case| {
        let folder = tiny();
        folder.write("config.json", &case.config);
        (case, ModelSpec::read(folder.path()).unwrap())
    };
    cases.into_iter().map(with_spec).collect()
}

#[test]
fn parameters_and_caches_are_those_that_transformers_counts() {
    for (case, spec) in full_size() {
        let name = &case.sizes_of;
        assert_eq!(spec.parameters(), case.parameters, "{name}");
        let per_token = kv_bytes_per_token(&spec, Dtype::Bf16);
        assert_eq!(per_token, Bytes(case.kv_bytes_per_token), "{name}");

        let state_numbers = case.recurrent_state_numbers + case.conv_state_numbers;
        assert_eq!(state_bytes(&spec), Bytes(4 * state_numbers), "{name}");

        let window = spec.max_over_heads(|heads| heads.window.unwrap_or(0));
        let in_windows = kv_bytes_per_sequence(&spec, Dtype::Bf16).0 - 8 * state_numbers;
        let tokens = in_windows.checked_div(case.windowed_kv_bytes_per_token);
        // A window has room for a chunk of a prompt too.
        let expected = window..=window + (window / 2).max(512) + 32;
        assert!(expected.contains(&(tokens.unwrap_or(0) as usize)), "{name}");
    }
}

#[test]
fn the_pages_of_a_long_sequence_waste_little() {
    for (case, spec) in full_size() {
        let length = spec.max_positions.min(Tokens(32_768));
        let groups = CacheGroups::of_whole(&spec, Dtype::Bf16);
        let page_bytes = 2 * groups.cell_numbers() * groups.cells_per_page(StageDevice::MAIN);
        let held = (page_bytes * groups.cost().pages_for(length).0) as f64;
        let per_sequence = kv_bytes_per_sequence(&spec, Dtype::Bf16);
        let used = (kv_bytes_per_token(&spec, Dtype::Bf16) * length.0 + per_sequence).0 as f64;
        // Two of that model's five layers of full attention share a cell, so one half stays empty.
        let name = case.sizes_of;
        let limit = if name == "gemma-4-26B-A4B" { 1.2 } else { 1.05 };
        let ratio = held / used;
        assert!((1.0..limit).contains(&ratio), "{name}: {ratio}");
    }
}

fn with_text_key(model: &str, key: &str, value: Value) -> Folder {
    let folder = Folder::copy_of(model);
    folder.edit_config(|config| match config.get_mut("text_config") {
        Some(text) => text[key] = value,
        None => config[key] = value,
    });
    folder
}

#[test]
fn a_setting_that_would_change_the_result_is_refused_by_name() {
    for (model, key, value) in [
        ("gemma2", "hidden_activation", json!("relu")),
        ("gemma3", "use_bidirectional_attention", json!(true)),
        ("gemma4", "use_bidirectional_attention", json!("all")),
        ("gemma4", "num_kv_shared_layers", json!(6)),
        (
            "gemma4",
            "per_layer_config",
            json!({"1": {"sliding_window": 9}}),
        ),
        ("granite", "logits_scaling", json!(0)),
        ("mixtral", "num_experts_per_tok", json!(99)),
        ("mixtral", "hidden_act", json!("gelu")),
        ("qwen3_moe", "decoder_sparse_step", json!(0)),
        ("qwen3_5", "linear_num_value_heads", json!(3)),
        (
            "qwen3_5_moe",
            "layer_types",
            json!(["linear_attention", "linear_attention"]),
        ),
        (
            "qwen3_5_moe",
            "layer_types",
            json!(["sliding_attention", "full_attention"]),
        ),
        ("smollm3", "no_rope_layers", json!([1])),
    ] {
        let folder = with_text_key(model, key, value);
        assert_refused(ModelSpec::read(folder.path()), key);
    }
}

#[test]
fn stacked_experts_of_another_size_are_refused_by_tensor() {
    let folder = with_text_key("qwen3_moe_stacked", "moe_intermediate_size", json!(8));
    assert_refused(resolve(&folder).map(drop), "experts.gate_up_proj");
}

#[test]
fn a_wrapper_says_that_its_towers_are_skipped() {
    for (model, is_wrapped) in [("gemma4", true), ("qwen3_5_moe", true), ("gpt_oss", false)] {
        let (_, resolved) = resolve(&Folder::copy_of(model)).unwrap();
        assert_eq!(resolved.skips_towers, is_wrapped, "{model}");
        assert!(resolved.vision.is_none());
    }
}

#[test]
fn modules_that_stay_floats_are_known_from_the_config_in_each_spelling() {
    let in_wrapper = |index| format!("model.language_model.layers.{index}.linear_attn");
    for settings in [
        json!({"quant_method": "gptq", "dynamic": {"lm_head": {}, "-:.*linear_attn.*": {}}}),
        json!({"quant_method": "awq", "modules_to_not_convert": ["linear_attn"]}),
        json!({"quant_method": "awq", "modules_to_not_convert": ([0, 1, 2].map(in_wrapper))}),
    ] {
        let folder = Folder::copy_of("qwen3_5");
        folder.edit_config(|config| config["quantization_config"] = settings.clone());
        let spec = ModelSpec::read(folder.path()).unwrap();
        for linear in spec.layers.iter().flat_map(|layer| layer.linears()) {
            let name = &linear.modules[0].name;
            assert_eq!(
                linear.is_packed(),
                !name.contains("linear_attn"),
                "{name} {settings}"
            );
        }
    }
}
