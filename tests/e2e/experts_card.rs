//! A 4-bit mixture of experts on a GPU that holds few of them, with no flags.
//! `make experts-card` runs this in the geometry of Qwen3-30B-A3B, on 6 GiB.

use plimsoll_tests::{Server, random_gptq_of};
use serde_json::json;

use crate::request;

const MIB: u64 = 1 << 20;

#[tokio::test]
async fn experts_leave_first_and_the_whole_context_is_on_offer() {
    let mut config = json!({
        "model_type": "qwen3_moe",
        "vocab_size": 151_936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": true,
        "max_position_embeddings": 40_960,
        "tie_word_embeddings": false,
    });
    let mut card = "6GiB";
    if std::env::var_os("FULL_SIZE").is_none() {
        card = "450MiB";
        for (key, size) in [
            ("vocab_size", 1024),
            ("hidden_size", 256),
            ("moe_intermediate_size", 256),
            ("num_hidden_layers", 4),
            ("num_attention_heads", 4),
            ("num_key_value_heads", 1),
        ] {
            config[key] = size.into();
        }
    }
    let folder = random_gptq_of(config);
    let server = Server::serve(&folder, &format!("--device sim:{card} --threads 2")).await;
    let answer = server.generate(request("Hi", 8)).await.unwrap();
    assert_eq!(answer.token_ids.len(), 8);

    let worker = server.status().await.workers.remove(0);
    let memory = worker.memory.unwrap();
    let experts = worker.layers * 128;
    assert_eq!(worker.max_context_tokens, 40_960);
    assert!(
        (1..experts).contains(&worker.offloaded_experts),
        "{worker:?}"
    );
    assert_eq!(worker.wholly_offloaded_layers, 0);
    assert!(memory.peak_bytes <= memory.planned_peak_bytes, "{worker:?}");
    assert_eq!(worker.oom_recoveries, 0);
    server.assert_clean().await;
    println!(
        "{card}: {} of {experts} experts offloaded; weights {} MiB on the card and {} \
         on the host; card peak {} of {} planned",
        worker.offloaded_experts,
        memory.weights_bytes / MIB,
        memory.offloaded_bytes / MIB,
        memory.peak_bytes / MIB,
        memory.planned_peak_bytes / MIB,
    );
}
