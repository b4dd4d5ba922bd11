//! Both programs with GGUF files.

use std::fs::{self, File};

use plimsoll_tests::{Process, Server, command, fixture, tiny};
use tempfile::TempDir;

use crate::{chat, offload::output};

/// A folder with a file of 160 KiB, and one that is padded to 2 GiB.
fn small_and_large() -> TempDir {
    let folder = TempDir::new().unwrap();
    let large = folder.path().join("tiny-F16.gguf");
    fs::copy(fixture("models/gguf/llama.gguf"), &large).unwrap();
    let large = File::options().write(true).open(large).unwrap();
    large.set_len(2 << 30).unwrap();
    let small = folder.path().join("tiny-Q4_K_M.gguf");
    fs::copy(fixture("models/gguf/llama.gguf"), small).unwrap();
    folder
}

async fn refusal(words: &str) -> String {
    let mut process = Process::start(&mut command(words));
    assert!(!process.exit_status().await.success());
    process.log()
}

#[tokio::test]
async fn a_file_renders_and_tokenizes_a_chat_as_its_folder_does() {
    let mut prompt_lengths = Vec::new();
    for model in [tiny(), fixture("models/gguf/llama.gguf")] {
        let server = Server::serve(model, "").await;
        let answer = server.generate(chat("user", "Why do ships float?")).await;
        let usage = answer.unwrap().finish.usage.unwrap();
        assert_eq!(usage.completion_tokens, 12);
        prompt_lengths.push(usage.prompt_tokens);
        server.assert_clean().await;
    }
    assert_eq!(prompt_lengths[0], prompt_lengths[1]);
}

#[tokio::test]
async fn without_a_tag_every_command_lists_the_files_and_says_which_would_fit() {
    let folder = small_and_large();
    let model = folder.path().display();
    for words in [
        "plimsoll plan --vram 1GiB",
        "plimsoll serve --device sim:1GiB --grpc-addr 127.0.0.1:0 --http-addr 127.0.0.1:0",
        "plimsoll-worker --device sim:1GiB --listen 127.0.0.1:0",
    ] {
        let log = refusal(&format!("{words} --model {model}")).await;
        let log = Vec::from_iter(log.split_whitespace()).join(" ");
        let list = "Q4_K_M 159.5 KiB fits F16 2 GiB does not fit";
        assert!(log.contains(list), "{words}: {log}");
    }

    let tagged = format!("{model}:q4_k_m");
    let plan = output(&format!("plimsoll plan --vram 1GiB --model {tagged}"));
    assert!(plan.contains("fits in 1 GiB"), "{plan}");
    let server = Server::serve(&tagged, "--device sim:1GiB").await;
    assert_eq!(server.status().await.model, tagged);
}
