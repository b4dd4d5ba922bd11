//! The client commands.

use std::{
    io::Write,
    process::{Command, Stdio},
};

use plimsoll_proto::v1::GenerateRequest;
use plimsoll_tests::{Server, command, tiny};
use serde_json::Value;

use crate::message;

fn run(server: &Server, words: &str, input: &str) -> Result<String, String> {
    let address = &server.grpc_addr;
    output_of(
        &mut command(&format!("plimsoll {words} --grpc-addr {address}")),
        input,
    )
}

/// The command's output, or its errors if it failed.
pub fn output_of(command: &mut Command, input: &str) -> Result<String, String> {
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut stdin = child.stdin.take().unwrap();
    // A command that fails may leave before it has read its input.
    let _ = stdin.write_all(input.as_bytes());
    drop(stdin);
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() {
        Ok(text(output.stdout))
    } else {
        Err(text(output.stderr))
    }
}

/// The API's answer to turns that alternate between the user and the assistant.
async fn answer(server: &Server, turns: &[&str]) -> String {
    let roles = ["user", "assistant"].into_iter().cycle();
    let messages = roles
        .zip(turns)
        .map(|(role, turn)| message(role, turn))
        .collect();
    let chat = GenerateRequest {
        messages,
        max_tokens: Some(9),
        ..Default::default()
    };
    server.generate(chat).await.unwrap().text
}

#[tokio::test]
async fn generate_prints_the_answer_to_its_arguments_or_its_input() {
    let server = Server::serve(tiny(), "").await;
    let expected = answer(&server, &["Why not"]).await + "\n";
    let rendered = "<|im_start|>user\nWhy not<|im_end|>\n<|im_start|>assistant\n";
    for (words, input) in [
        ("generate -n 9 Why not", ""),
        ("generate -n 9", "Why not"),
        ("generate -n 9 --raw -", rendered),
    ] {
        assert_eq!(run(&server, words, input).unwrap(), expected);
    }
    let refusal = run(&server, "generate --top-p 2 Hi", "").unwrap_err();
    assert_eq!(
        refusal,
        "error: top_p: is 2, but must be above 0 and at most 1 (InvalidArgument)\n"
    );
}

#[tokio::test]
async fn chat_remembers_the_conversation_until_it_is_cleared() {
    let server = Server::serve(tiny(), "").await;
    let first = answer(&server, &["One"]).await;
    let second = answer(&server, &["One", &first, "Two"]).await;
    let too_long = "x".repeat(5000);
    let input = format!("One\n\n{too_long}\nTwo\n/clear\nOne\n");
    let output = run(&server, "chat -n 9", &input).unwrap();
    assert_eq!(output, format!("{first}\n{second}\n{first}\n"));
}

#[tokio::test]
async fn status_and_bench_report_on_the_server() {
    let server = Server::serve(tiny(), "--model-name tiny").await;
    let status = run(&server, "status", "").unwrap();
    let beginning = "tiny: 0 running, 0 waiting\n\nworker 0: tiny on cpu, bf16, backend cpu";
    assert!(status.starts_with(beginning), "{status}");

    let over_http = format!("--openai {0},http://{0}/v1/", server.http_addr);
    for (target, expected) in [("", vec![2, 16]), (&over_http, vec![2, 2, 16, 16])] {
        let bench = format!("bench --json --workloads single,prefix --runs 1 {target}");
        let rows = run(&server, &bench, "").unwrap();
        let rows: Vec<Value> = rows
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect();
        let finished: Vec<_> = rows
            .iter()
            .map(|row| row["finished"].as_u64().unwrap())
            .collect();
        assert_eq!(finished, expected);
    }
    // Three times a warm-up and both workloads.
    assert_eq!(
        server.metric("plimsoll_generated_tokens_total"),
        f64::from(3 * (4 + 2 * 128 + 16 * 16))
    );

    // The long prompt does not fit, so the streams had nothing to wait for.
    let output = run(&server, "bench --json --workloads latency --runs 1", "").unwrap();
    let row: Value = serde_json::from_str(&output).unwrap();
    assert_eq!(row["finished"], 4, "{row}");
    assert!(row["longest_gap_seconds"].is_null(), "{row}");
    assert!(row["first_error"].is_string(), "{row}");
}

#[tokio::test]
async fn a_client_without_a_server_says_how_to_start_one() {
    let mut server = Server::serve(tiny(), "").await;
    plimsoll_tests::signal(server.process.pid(), rustix::process::Signal::TERM);
    server.process.exit_status().await;
    let errors = run(&server, "status", "").unwrap_err();
    assert!(errors.contains("start one with `plimsoll serve`"));
}
