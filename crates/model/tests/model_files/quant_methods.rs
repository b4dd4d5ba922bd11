//! A quantisation method is named by the checkpoint, and is never guessed.

use plimsoll_model::{
    config::{Linear, ModelSpec, QUANTIZATION_FILES},
    format::Format,
};
use serde_json::{Value, json};

use crate::folder::{Folder, assert_refused, bare_llama, read_bare_llama, resolve};

#[test]
fn another_quantisation_method_is_refused_by_its_name() {
    let hqq = json!({"quant_method": "hqq", "dynamic": true});
    let compressed = |keys: Value| {
        let mut settings = keys;
        settings["quant_method"] = json!("compressed-tensors");
        json!({"compression_config": settings})
    };
    let of_bits = |kind: &str, bits: u32| {
        let group = json!({"targets": ["Linear"], "weights": {"type": kind, "num_bits": bits}});
        compressed(json!({"config_groups": {"group_0": group}}))
    };
    for (keys, expected) in [
        (
            json!({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}),
            "`quant_algo` \"NVFP4\" is not supported",
        ),
        (
            json!({"quantization_config": hqq}),
            "`quant_method` \"hqq\" is not supported",
        ),
        (
            json!({"text_config": {"quantization_config": hqq}}),
            "`quant_method` \"hqq\" is not supported",
        ),
        (
            json!({"quantization_config": {"load_in_8bit": true}}),
            "bitsandbytes is not supported",
        ),
        (
            compressed(json!({"format": "nvfp4-pack-quantized"})),
            "\"nvfp4-pack-quantized\" is not supported",
        ),
        (
            compressed(json!({"sparsity_config": {"format": "sparse-24-bitmask"}})),
            "\"sparse-24-bitmask\" is not supported",
        ),
        (
            compressed(json!({"transform_config": {"config_groups": {"u": {}}}})),
            "`transform_config` is not supported",
        ),
        (of_bits("int", 3), "\"int\" in 3 bits are not supported"),
        (of_bits("float", 4), "\"float\" in 4 bits are not supported"),
        (
            json!({"quantization_config": {"quant_method": "fp8", "weight_block_size": [16, 16]}}),
            "FP8 is supported in multiples of 32 columns",
        ),
        (json!({"quantization_config": "nf4"}), "\"nf4\""),
    ] {
        assert_refused(read_bare_llama(&keys), expected);
    }
}

#[test]
fn model_optimizers_own_file_is_fetched_and_read() {
    const NAME: &str = "hf_quant_config.json";
    assert!(QUANTIZATION_FILES.contains(&NAME));
    let folder = bare_llama(&json!({}));
    let read_with = |algorithm: Value| {
        let settings = json!({"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"});
        folder.write(NAME, &json!({"quantization": settings}));
        ModelSpec::read(folder.path())
    };
    assert_refused(
        read_with(json!("W4A8_AWQ")),
        "hf_quant_config.json: in `quantization`, `quant_algo` \"W4A8_AWQ\" is not supported",
    );
    assert_eq!(read_with(json!("FP8")).unwrap().format, Format::Fp8);
    assert_eq!(read_with(Value::Null).unwrap().format, Format::Floats);
}

#[test]
fn settings_that_name_no_method_are_not_taken_for_gptq() {
    let nameless = json!({"bits": 4, "group_size": 64});
    for key in ["quantization_config", "quantization"] {
        assert_refused(
            read_bare_llama(&json!({key: nameless})),
            "no `quant_method`",
        );
    }
    let folder = bare_llama(&json!({}));
    folder.write("quant_config.json", &nameless);
    assert_refused(ModelSpec::read(folder.path()), "no `quant_method`");

    let empty = read_bare_llama(&json!({"quantization_config": {}}));
    assert_eq!(empty.unwrap().format, Format::Floats);
}

#[test]
fn autogptqs_own_keys_or_its_own_file_name_the_method() {
    let by_key = read_bare_llama(&json!({"quantization_config": {"bits": 4, "desc_act": false}}));
    assert_eq!(by_key.unwrap().format, Format::GptqV1);

    let folder = bare_llama(&json!({"quantization_config": {"bits": 4}}));
    folder.write("quantize_config.json", &json!({"bits": 4}));
    let by_file = ModelSpec::read(folder.path());
    assert_eq!(by_file.unwrap().format, Format::GptqV1);
}

#[test]
fn a_language_model_inside_another_may_have_the_quantisation_settings() {
    let folder = Folder::copy_of("llava");
    folder.edit_config(|config| {
        config["text_config"]["quantization_config"] = json!({"quant_method": "awq"});
    });
    assert_eq!(ModelSpec::read(folder.path()).unwrap().format, Format::Awq);
}

#[test]
fn the_settings_alone_give_the_encodings_that_the_tensors_have() {
    for (name, quantization) in [
        ("compressed_words", "compressed-tensors 8-bit"),
        ("compressed_act_order", "compressed-tensors 4-bit"),
        ("compressed_int8", "compressed-tensors 8-bit"),
        ("compressed_fp8", "compressed-tensors FP8"),
        ("fp8_blocks", "FP8"),
        ("fp8_tensors", "FP8"),
        ("modelopt_fp8", "FP8"),
    ] {
        let folder = Folder::copy_of(name);
        let (_, model) = resolve(&folder).unwrap();
        assert_eq!(*model, ModelSpec::read(folder.path()).unwrap(), "{name}");
        assert_eq!(model.quantization().unwrap(), quantization);
    }
}

#[test]
fn a_list_of_modules_that_stay_floats_names_whole_parts() {
    let kept = [
        "model.layers.1.mlp",
        "layers.*.self_attn.o_proj",
        "mlp.gate",
    ];
    let settings = json!({"quant_method": "fp8", "modules_to_not_convert": kept});
    let keys = json!({"num_hidden_layers": 11, "quantization_config": settings});
    let model = read_bare_llama(&keys).unwrap();
    let packed_in =
        |layer: usize| Vec::from_iter(model.layers[layer].linears().map(Linear::is_packed));
    assert_eq!(packed_in(1), [true, false, false, false]);
    assert_eq!(packed_in(10), [true, false, true, true]);
}
