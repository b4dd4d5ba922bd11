//! Checkpoints: their sizes, their quantisation settings, and damage to their files.

use plimsoll_model::{Dtype, ResolvedModel, config::ModelSpec, format::Format};
use plimsoll_plan::{DeviceMemory, Planner, Processor, Target, kv_bytes_per_token};
use plimsoll_units::Bytes;
use serde_json::{Value, json};

use crate::folder::{Folder, assert_refused, config_with, resolve, tiny};

#[test]
fn sizes_from_the_config_are_those_of_the_files() {
    let ragged = Folder::copy_of("ragged");
    let config = ModelSpec::read(ragged.path()).unwrap();
    let index: Value =
        serde_json::from_slice(&ragged.read("model.safetensors.index.json")).unwrap();
    assert_eq!(
        json!(2 * config.parameters()),
        index["metadata"]["total_size"]
    );
    // 2 layers × keys and values × 3 heads × 24 channels × 2 bytes; hidden ÷ heads would be 14.
    assert_eq!(kv_bytes_per_token(&config, Dtype::F16), Bytes(576));

    let tied = tiny().read("model.safetensors");
    let header = 8 + u64::from_le_bytes(*tied.first_chunk().unwrap()) as usize;
    assert_eq!(
        2 * config_with(&json!({})).unwrap().parameters(),
        tied.len() - header
    );
}

#[test]
fn a_quantised_folder_in_an_older_tools_spelling_means_the_same() {
    let checked = |folder: Folder| resolve(&folder).map(|(_, model)| model);
    let bare = |model| {
        Folder::copy_of(model).with_keys("config.json", &json!({"quantization_config": null}))
    };
    let old_awq = bare("awq").with(
        "quant_config.json",
        r#"{"w_bit": 4, "q_group_size": 32, "version": "GEMM"}"#,
    );
    assert_eq!(
        checked(old_awq).unwrap(),
        checked(Folder::copy_of("awq")).unwrap()
    );

    let weights = bare("gptq4").read("model.safetensors");
    let old_gptq = bare("gptq4").with("quantize_config.json", r#"{"bits": 4, "group_size": 32}"#);
    let old_gptq = old_gptq
        .without("model.safetensors")
        .with("gptq_model-4bit-32g.safetensors", weights);
    assert_eq!(
        checked(old_gptq).unwrap(),
        checked(Folder::copy_of("gptq4")).unwrap()
    );

    assert_refused(
        checked(bare("gptq4")),
        "it is quantised, but no `quantization_config`",
    );
    assert_refused(
        checked(bare("gptq4").with("quantize_config.json", r#"{"group_size": 16}"#)),
        "q_proj.qzeros has shape",
    );
}

#[test]
fn modules_that_awq_left_alone_are_costed_as_floats_from_the_config_alone() {
    for model in ["awq", "awq_partial"] {
        let folder = Folder::copy_of(model);
        let config = ResolvedModel::from_config(ModelSpec::read(folder.path()).unwrap());
        let cpu = Processor::Cpu { threads: 1 };
        let target = Target::new(&config, cpu, Dtype::F16, &Default::default()).unwrap();
        let memory = DeviceMemory::on_empty_card(Bytes(1 << 30));
        let planner = Planner::new(&config, &target, memory);
        let planned = planner.plan(&planner.whole()).unwrap().weights;
        // In memory a zero has 16 bits, and in the file it has 4.
        let file = folder.read("model.safetensors");
        let header_bytes = u64::from_le_bytes(*file.first_chunk().unwrap()) as usize;
        let (header, data) = file[8..].split_at(header_bytes);
        let header: serde_json::Map<_, _> = serde_json::from_slice(header).unwrap();
        let mut zeros = 0;
        for (name, entry) in &header {
            if name.ends_with("qzeros") {
                let range = &entry["data_offsets"];
                zeros += range[1].as_u64().unwrap() - range[0].as_u64().unwrap();
            }
        }
        assert_eq!(planned, Bytes(data.len() as u64 + 3 * zeros), "{model}");
    }
}

#[test]
fn unusable_weights_are_named_with_the_way_out() {
    const WHOLE: &str = "model.safetensors";
    const INDEX: &str = "model.safetensors.index.json";
    let whole = tiny().read(WHOLE);
    for (folder, expected) in [
        (
            tiny().with(WHOLE, &whole[..whole.len() - 1]),
            "model.safetensors: truncated",
        ),
        (tiny().with(WHOLE, &whole[..100]), "download the file again"),
        (tiny().with(WHOLE, ""), "download the file again"),
        (
            tiny().with(WHOLE, b"\x02\0\0\0\0\0\0\0[]"),
            "damaged header",
        ),
        (
            tiny().with(WHOLE, "version https://git-lfs.github.com/spec/v1\n"),
            "git lfs pull",
        ),
        (
            tiny().without(WHOLE).with("pytorch_model.bin", ""),
            "pytorch_model.bin is a pickle",
        ),
        (
            tiny().without(WHOLE).with("q4.gguf", ""),
            "give q4.gguf itself as the model",
        ),
        (
            Folder::copy_of("ragged").without("model-00002-of-00002.safetensors"),
            "model-00002-of-00002.safetensors",
        ),
        (
            tiny()
                .without(WHOLE)
                .with(INDEX, r#"{"weight_map": {"w": "../w"}}"#),
            "outside the model's folder",
        ),
    ] {
        assert_refused(resolve(&folder), expected);
    }
}

#[test]
fn a_checkpoint_that_its_settings_do_not_describe_never_passes_in_silence() {
    let num_unused_weights = |folder: &Folder| {
        let (headers, model) = resolve(folder).unwrap();
        headers.unused_weights(&model).len()
    };
    let format_of = |folder: &Folder| resolve(folder).unwrap().1.format;
    for model in [
        "tiny",
        "ragged",
        "qwen3",
        "gpt2",
        "gptq8",
        "gptq4_v2",
        "awq_partial",
    ] {
        assert_eq!(num_unused_weights(&Folder::copy_of(model)), 0, "{model}");
    }
    let one_layer = tiny().with_keys("config.json", &json!({"num_hidden_layers": 1}));
    assert_eq!(num_unused_weights(&one_layer), 9);
    let stray_settings = tiny().with("quantize_config.json", "{}");
    assert_eq!(format_of(&stray_settings), Format::Floats);

    let terse =
        json!({"quantization_config": {"quant_method": "gptq", "group_size": -1, "lm_head": true}});
    let v2 = || Folder::copy_of("gptq4_v2");
    let terse_v2 = v2().with_keys("config.json", &terse);
    assert_eq!(format_of(&terse_v2), format_of(&v2()));

    let act_order = Folder::copy_of("gptq4_act_order");
    let mut weights = act_order.read("model.safetensors");
    let at = weights
        .windows(5)
        .position(|name| name == b"g_idx")
        .unwrap();
    weights[at] = b'x';
    assert_refused(
        resolve(&act_order.with("model.safetensors", weights)),
        ".g_idx, which no file has",
    );
}
