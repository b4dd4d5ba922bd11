//! Hybrid and wrapped models, behind a real scheduler.

use std::fs;

use futures::future::try_join_all;
use plimsoll_proto::{
    v1::GenerateRequest,
    worker::v1::{DescribeRequest, worker_client::WorkerClient},
};
use plimsoll_tests::{Server, blank_png, fixture, showing, tiny_with};
use tempfile::TempDir;
use tonic::Code;

use crate::{chat, choices::choices, message, offload::output, request, worker};

/// A family's test model, with the tiny model's tokenizer and template.
fn family(name: &str) -> TempDir {
    let read = |file| fs::read(fixture("models").join(name).join(file)).unwrap();
    tiny_with(&[
        ("config.json", &read("config.json")),
        ("model.safetensors", &read("model.safetensors")),
    ])
}

#[tokio::test]
async fn a_wrapped_model_says_that_it_serves_only_text_and_refuses_an_image() {
    let folder = family("gemma4");
    let model = folder.path().display();
    let plan = output(&format!("plimsoll plan --vram 4GiB --model {model}"));
    assert!(plan.contains("Only the model's text is served"), "{plan}");

    let server = Server::serve(&folder, "--device sim:1GiB").await;
    server.process.logged("are not loaded").await;
    assert!(!server.process.log().contains("WARN"));
    let with_image = showing([blank_png(8, 8)], "What is this?", 1);
    let refusal = server.open(with_image).await.unwrap_err();
    assert_eq!(refusal.code(), Code::InvalidArgument);
    assert!(refusal.message().contains("vision tower"), "{refusal:?}");
    server.assert_clean().await;
}

#[tokio::test]
async fn the_choices_of_a_hybrid_model_share_one_computation_of_the_prompt() {
    let server = Server::serve(family("qwen3_5"), "--dtype f32").await;
    let alone = request(&"Ships float. ".repeat(30), 12);
    let four = GenerateRequest {
        n: Some(4),
        ..alone.clone()
    };
    let answers = choices(&server, four).await;
    let expected = server.generate(alone).await.unwrap().token_ids;
    assert!(answers.iter().all(|choice| choice.token_ids == expected));
    let from_cache = answers.iter().filter(|choice| choice.cached_tokens == 384);
    assert_eq!(from_cache.count(), 3);
    server.assert_clean().await;
}

#[tokio::test]
async fn a_chat_with_a_hybrid_model_reuses_its_earlier_turns() {
    let server = Server::serve(family("qwen3_5_moe"), "").await;
    let question = "Why do ships float, and why do some of them sink?";
    let mut turn = chat("user", question);
    let mut last_prompt_tokens = 0;
    for _ in 0..10 {
        let answer = server.generate(turn.clone()).await.unwrap();
        let usage = answer.finish.usage.unwrap();
        let computed_again = last_prompt_tokens - usage.cached_tokens;
        assert!(computed_again < 16, "{usage:?}");
        last_prompt_tokens = usage.prompt_tokens;
        turn.messages.push(message("assistant", "It depends."));
        turn.messages.push(message("user", question));
    }
    server.assert_clean().await;
}

#[tokio::test]
async fn admission_books_recurrent_state_so_that_a_crowd_waits_and_none_fails() {
    let flags = "--dtype f32 --kv-cache-tokens 256";
    let server = Server::serve(family("qwen3_5"), flags).await;
    let requests = || (0..12).map(|index| request(&format!("Question {index}"), 40));
    let together = try_join_all(requests().map(|request| server.generate(request)));
    for (answer, request) in together.await.unwrap().into_iter().zip(requests()) {
        let alone = server.generate(request).await.unwrap();
        assert_eq!(answer.token_ids, alone.token_ids);
    }
    server.assert_clean().await;
}

#[tokio::test]
async fn a_hybrid_model_is_not_offered_to_a_scheduler_that_would_book_no_state() {
    let folder = family("qwen3_5");
    let (_worker, address) = worker(folder.path(), "").await;
    let client = WorkerClient::connect(format!("http://{address}")).await;
    let previous_release = DescribeRequest {
        protocol_version: 0,
        model: 0,
    };
    let refusal = client
        .unwrap()
        .describe(previous_release)
        .await
        .unwrap_err();
    assert!(refusal.message().contains("upgrade the scheduler"));
}

#[test]
fn plan_counts_recurrent_state_against_short_streams() {
    let folder = family("qwen3_5");
    let model = folder.path().display();
    let words = format!("plimsoll plan --vram 4GiB --kv-cache-tokens 64 --model {model}");
    let plan = output(&words);
    assert!(
        plan.contains("1 of 64 tokens, and up to 1 shorter"),
        "{plan}"
    );
}
