//! The files of embedders and rerankers, old and new.

use plimsoll_model::{
    config::{ModelSpec, PoolerHead, PoolingMode},
    text::TextFiles,
};
use plimsoll_units::Tokens;
use serde_json::{Value, json};

use crate::folder::{Folder, assert_refused, resolve};

const POOLING: &str = "1_Pooling/config.json";

fn spec(folder: &Folder) -> ModelSpec {
    ModelSpec::read(folder.path()).unwrap()
}

fn modules(classes: &[&str]) -> String {
    let module = |class| json!({"type": format!("models.{class}"), "path": format!("1_{class}")});
    Value::from_iter(classes.iter().map(module)).to_string()
}

#[test]
fn the_pooling_is_read_in_each_spelling() {
    for (file, expected) in [
        (json!({"pooling_mode": "max"}), PoolingMode::Max),
        (json!({"pooling_mode": ["cls"]}), PoolingMode::Cls),
        (
            json!({"pooling_mode_mean_tokens": false}),
            PoolingMode::Mean,
        ),
        (
            json!({"pooling_mode_lasttoken": true, "pooling_mode_mean_tokens": false}),
            PoolingMode::LastToken,
        ),
    ] {
        let folder = Folder::copy_of("bert").with(POOLING, file.to_string());
        assert_eq!(spec(&folder).pooler.unwrap().mode, expected, "{file}");
    }
}

#[test]
fn a_bare_encoder_takes_the_mean_and_does_not_normalize() {
    let folder = Folder::copy_of("xlm_roberta").without("modules.json");
    let (headers, model) = resolve(&folder).unwrap();
    let pooler = model.pooler.clone().unwrap();
    assert_eq!(pooler.mode, PoolingMode::Mean);
    let head = PoolerHead::Embedding {
        dimensions: 32,
        normalizes: false,
    };
    assert_eq!(pooler.head, head);
    assert_eq!(headers.unused_weights(&model), [""; 0]);
}

#[test]
fn a_decoder_embeds_only_if_its_modules_pool() {
    let config = json!({"architectures": ["Qwen3ForCausalLM"], "tie_word_embeddings": false});
    let folder = Folder::copy_of("qwen3_embedder").with_keys("config.json", &config);
    assert!(resolve(&folder).unwrap().1.pooler.is_some());
    let folder = folder.with("modules.json", modules(&["Transformer", "LogitScore"]));
    assert_eq!(spec(&folder).pooler, None);
}

#[test]
fn the_context_is_the_least_that_any_file_allows() {
    let context =
        |model, file, keys| spec(&Folder::copy_of(model).with_keys(file, &keys)).max_positions;
    let unlimited = json!({"model_max_length": 1e30});
    let tokenizer = "tokenizer_config.json";
    assert_eq!(context("bert", tokenizer, json!({})), Tokens(300));
    assert_eq!(context("bert", tokenizer, unlimited.clone()), Tokens(302));
    assert_eq!(context("xlm_roberta", tokenizer, unlimited), Tokens(300));
    let trained = json!({"max_seq_length": 128});
    assert_eq!(
        context("bert", "sentence_bert_config.json", trained),
        Tokens(128)
    );
}

#[test]
fn a_rerankers_activation_is_found_in_each_of_its_places() {
    let identity = "torch.nn.modules.linear.Identity";
    for (keys, has_sigmoid) in [
        (json!({}), true),
        (
            json!({"sbert_ce_default_activation_function": identity}),
            false,
        ),
        (
            json!({"sentence_transformers": {"activation_fn": identity}}),
            false,
        ),
    ] {
        let folder = Folder::copy_of("bert_reranker").with_keys("config.json", &keys);
        let pooler = spec(&folder).pooler.unwrap();
        assert_eq!(pooler.classifier().unwrap().has_sigmoid, has_sigmoid);
    }
}

#[test]
fn lower_casing_and_a_shorter_embedding_are_honoured() {
    let folder = Folder::copy_of("qwen3_embedder")
        .with_keys("sentence_bert_config.json", &json!({"do_lower_case": true}))
        .with_keys(
            "config_sentence_transformers.json",
            &json!({"truncate_dim": 8}),
        );
    assert_eq!(spec(&folder).pooler.unwrap().dimensions(), 8);
    let text = TextFiles::read(folder.path()).unwrap();
    let tokenizer: Value = serde_json::from_str(&text.tokenizer_json).unwrap();
    assert_eq!(
        tokenizer["normalizer"]["normalizers"][0]["type"],
        "Lowercase"
    );
}

#[test]
fn what_would_give_other_vectors_than_sentence_transformers_is_refused_by_name() {
    #[rustfmt::skip]
    let cases = [
        ("bert", POOLING, json!({"pooling_mode": ["cls", "max"]}), "\"cls and max\""),
        ("bert", POOLING, json!({"pooling_mode": "weightedmean"}), "\"weightedmean\""),
        ("bert", POOLING, json!({"include_prompt": false}), "`include_prompt`"),
        ("qwen3_embedder", POOLING, json!({"pooling_mode": "mean"}), "\"lasttoken\""),
        ("bert", "config.json", json!({"position_embedding_type": "alibi"}), "\"alibi\""),
        ("bert", "config.json", json!({"is_decoder": true}), "`is_decoder`"),
        ("bert", "config.json", json!({"num_attention_heads": 5}), "must divide"),
        ("xlm_roberta", "config.json", json!({"pad_token_id": 400}), "pad_token_id"),
        ("bert_reranker", "config.json", json!({"num_labels": 3}), "into 3 labels"),
    ];
    for (model, file, keys, cause) in cases {
        let folder = Folder::copy_of(model).with_keys(file, &keys);
        assert_refused(ModelSpec::read(folder.path()), cause);
    }

    let with_dense = modules(&["Transformer", "Pooling", "Dense"]);
    let outside = json!([{"type": "models.Pooling", "path": "../other"}]).to_string();
    for (contents, cause) in [(with_dense, "\"Dense\""), (outside, "lies outside")] {
        let folder = Folder::copy_of("bert").with("modules.json", contents);
        assert_refused(ModelSpec::read(folder.path()), cause);
    }
    let folder = Folder::copy_of("bert").without(POOLING);
    assert_refused(ModelSpec::read(folder.path()), "modules.json needs it");
}
