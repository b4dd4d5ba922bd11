//! LoRA adapters, as clients ask for them.

use std::fs;

use plimsoll_proto::v1::GenerateRequest;
use plimsoll_tests::{Server, endless, finish_reading, fixture, tiny};
use serde_json::{Value, json};

use crate::{request, scheduler, worker};

fn flag(name: &str, adapter: &str) -> String {
    format!(
        "--lora {name}={}",
        fixture("adapters").join(adapter).display()
    )
}

#[tokio::test]
async fn an_adapter_is_a_model_of_its_own_name_and_gives_what_peft_gives() {
    let reference = fs::read(fixture("references/lora.json")).unwrap();
    let reference: Value = serde_json::from_slice(&reference).unwrap();
    let flags = ["plain", "patterns", "rslora"]
        .map(|name| flag(name, name))
        .join(" ");
    let server = Server::serve(tiny(), &format!("--dtype f32 --model-name tiny {flags}")).await;
    for case in &reference["cases"].as_array().unwrap()[..4] {
        let generation = server.generate(GenerateRequest {
            model: case["adapter"].as_str().unwrap_or_default().to_owned(),
            prompt: None,
            token_ids: serde_json::from_value(reference["prompt_ids"].clone()).unwrap(),
            ..request("", 8)
        });
        let generation = generation.await.unwrap();
        assert_eq!(json!(generation.token_ids), case["output_ids"]);
        assert_eq!(generation.finish.usage.unwrap().cached_tokens, 0);
    }

    let listed: Value = serde_json::from_str(&server.http("/v1/models").1).unwrap();
    let models = listed["data"].as_array().unwrap().iter();
    let parents: Vec<_> = models
        .map(|model| json!([model["id"], model["parent"]]))
        .collect();
    let expected = json!([
        ["tiny", null],
        ["patterns", "tiny"],
        ["plain", "tiny"],
        ["rslora", "tiny"]
    ]);
    assert_eq!(json!(parents), expected);
    let (_, answer) = server
        .ask(
            "/v1/completions",
            json!({"model": "plain", "prompt": "a", "max_tokens": 1}),
        )
        .await;
    assert_eq!(answer["model"], "plain");
    server.assert_clean().await;
}

#[tokio::test]
async fn a_stream_resumes_with_its_own_adapter_and_never_with_another_of_the_same_name() {
    let model = endless();
    let start = async |adapter| {
        let flags = format!("--dtype f32 --model-name base {}", flag("mine", adapter));
        worker(model.path(), &flags).await
    };
    for (spare_adapter, resumes) in [("plain", true), ("rslora", false)] {
        let (first, first_address) = start("plain").await;
        let (spare, spare_address) = start(spare_adapter).await;
        // The spare worker is stopped, so that the stream starts on the first.
        plimsoll_tests::signal(spare.pid(), rustix::process::Signal::STOP);
        let server = scheduler(&format!(
            "{first_address},{spare_address} --stall-timeout 1s"
        ))
        .await;
        server.until("one is ready", |status| status.ready).await;
        let long = GenerateRequest {
            model: "mine".to_owned(),
            ..request("Hi", 3000)
        };
        let expected = server.generate(long.clone()).await.unwrap().token_ids;

        let stream = server.open_running(long).await;
        plimsoll_tests::signal(first.pid(), rustix::process::Signal::STOP);
        plimsoll_tests::signal(spare.pid(), rustix::process::Signal::CONT);
        server
            .until("both are ready", |status| {
                status.workers.iter().all(|worker| worker.ready)
            })
            .await;
        drop(first);
        match finish_reading(stream).await {
            Ok(rest) => {
                assert!(resumes);
                assert_eq!(
                    rest.token_ids,
                    expected[expected.len() - rest.token_ids.len()..]
                );
                assert_eq!(server.metric("plimsoll_resumes_total"), 1.0);
            }
            Err(refusal) => assert!(!resumes, "{refusal}"),
        }
    }
}
