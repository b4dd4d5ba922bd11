//! What people are told of a model that does not fit its GPU.

use std::fs;

use plimsoll_proto::v1::GetStatusResponse;
use plimsoll_tests::{Neighbour, Process, Server, command, random_gptq};
use serde_json::{Value, json};

pub fn output(words: &str) -> String {
    let output = command(words).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[tokio::test]
async fn plan_the_log_and_status_agree_on_what_is_offloaded() {
    let folder = random_gptq(8, 256, 768);
    let model = folder.path().display();
    let json = output(&format!(
        "plimsoll plan --json --vram 440MiB --model {model}"
    ));
    let plan: Value = serde_json::from_str(&json).unwrap();
    let layers = plan["offloaded_layers"].as_u64().unwrap();
    assert_eq!(plan["fits"], false, "{plan}");
    assert!((1..=8).contains(&layers), "{plan}");
    assert_eq!(plan["ways"][0]["flags"], "--offload auto", "{plan}");

    let server = Server::serve(&folder, "--device sim:440MiB").await;
    let notice = format!("{layers} of its 8 layers are offloaded to the CPU");
    server.process.logged(&notice).await;
    let status = output(&format!("plimsoll status --grpc-addr {}", server.grpc_addr));
    assert!(
        status.contains(&format!("{layers} of 8 layers run on the CPU")),
        "{status}"
    );
    assert!(status.contains("GPTQ 4-bit"), "{status}");
    let memory = server.status().await.workers[0].memory.unwrap();
    let way = &plan["ways"][0];
    assert_eq!(way["weights_bytes"], memory.weights_bytes);
    assert_eq!(way["host_bytes"], memory.offloaded_planned_peak_bytes);
    server.assert_clean().await;

    let mut worker = command(&format!(
        "plimsoll-worker --listen 127.0.0.1:0 --device sim:440MiB --offload never --model {model}"
    ));
    let mut refused = Process::start(&mut worker);
    assert!(!refused.exit_status().await.success());
    assert!(refused.log().contains("it would fit with --offload auto"));
}

#[tokio::test]
async fn each_move_is_logged_with_its_cause_and_shown_in_the_status_and_the_metrics() {
    let neighbour = Neighbour::new();
    let folder = random_gptq(8, 512, 4096);
    let flags = format!("--device sim:1GiB {}", neighbour.flag());
    let server = Server::serve(&folder, &flags).await;
    let offloaded = |status: &GetStatusResponse| status.workers[0].offloaded_layers;
    assert_eq!(offloaded(&server.status().await), 0);

    neighbour.take("590MiB");
    server
        .until("weights have left", |status| offloaded(status) > 0)
        .await;
    let cause = "another process needs memory, so weights moved in";
    server.process.logged(cause).await;
    assert!(server.metric("plimsoll_offloaded_layers") > 0.0);
    server.assert_clean().await;

    neighbour.take("0");
    let after = server
        .until("they are back", |status| offloaded(status) == 0)
        .await;
    server.process.logged("the host now has nothing").await;
    let moves = after.workers[0].weight_moves;
    assert!(moves >= 2);
    assert_eq!(server.metric("plimsoll_weight_moves_total"), moves as f64);
    server.assert_clean().await;
}

#[test]
fn plan_lists_the_ways_to_fit_and_each_has_the_numbers_that_it_would_give() {
    let folder = tempfile::tempdir().unwrap();
    let config = json!({
        "model_type": "llama",
        "vocab_size": 32_000,
        "hidden_size": 4096,
        "intermediate_size": 11_008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 16_384,
    });
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let plan = |flags: &str| {
        output(&format!(
            "plimsoll plan --vram 16GiB --model {} {flags}",
            folder.path().display()
        ))
    };
    let json =
        |flags: &str| serde_json::from_str::<Value>(&plan(&format!("--json {flags}"))).unwrap();

    let ways = json("--context 16384")["ways"].take();
    let flags: Vec<_> = ways
        .as_array()
        .unwrap()
        .iter()
        .map(|way| way["flags"].as_str().unwrap())
        .collect();
    assert!(flags[0].starts_with("--context "), "{flags:?}");
    assert_eq!(
        flags[1..],
        ["--quantize int8", "--quantize int4", "--offload auto"],
        "{flags:?}"
    );
    for way in &flags {
        assert!(plan("--context 16384").contains(way));
    }
    let ways_taken = [
        flags[0].to_owned(),
        format!("{} --context 16384", flags[1]),
        format!("{} --context 16384", flags[2]),
    ];
    for (index, flags) in ways_taken.iter().enumerate() {
        let taken = json(flags);
        assert_eq!(taken["fits"], true, "{flags}: {taken}");
        assert_eq!(
            taken["weights_bytes"], ways[index]["weights_bytes"],
            "{flags}: {taken}"
        );
        assert_eq!(taken["context_tokens"], ways[index]["max_context_tokens"]);
    }
}
