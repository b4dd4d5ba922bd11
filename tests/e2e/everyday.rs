//! What the commands say to someone who is finding their way.

use std::{
    fs,
    io::Write,
    process::{Command, Stdio},
};

use plimsoll_proto::v1::GenerateRequest;
use plimsoll_testing::hub::{Delivery, MODEL, MockHub};
use plimsoll_tests::{Neighbour, Server, command, endless, fixture, tiny, tiny_with};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{command_line::output_of, endless_request, request, scheduler, worker};

fn run(words: &str, input: &str) -> Result<String, String> {
    output_of(&mut command(&format!("plimsoll {words}")), input)
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{text}");
}

#[tokio::test]
async fn piped_text_is_sent_after_the_arguments_with_a_server_and_without() {
    let server = Server::serve(tiny(), "").await;
    let address = &server.grpc_addr;
    let expected = run(
        &format!("generate -n 9 --addr {address}"),
        "Summarise\n\nmy notes",
    )
    .unwrap();
    assert_eq!(
        run(
            &format!("generate -n 9 --addr {address} Summarise"),
            "my notes"
        )
        .unwrap(),
        expected
    );
    assert_ne!(
        run(&format!("generate -n 9 --addr {address} Summarise"), "").unwrap(),
        expected
    );

    let mut alone = command(&format!(
        "plimsoll run {} Summarise -n 9 --device cpu",
        tiny().display()
    ));
    alone
        .env("PLIMSOLL_API_KEYS", "/no/such/file")
        .stdin(Stdio::piped());
    let mut child = alone
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(b"my notes").unwrap();
    // This waits for the worker too, which shares the command's standard error.
    let output = child.wait_with_output().unwrap();
    assert_eq!(String::from_utf8(output.stdout).unwrap(), expected);
    assert_eq!(String::from_utf8(output.stderr).unwrap(), "");
}

#[tokio::test]
async fn serve_takes_vllms_spellings_and_ignores_the_port_that_kubernetes_sets() {
    let words = format!(
        "plimsoll serve {} --device cpu --served-model-name base --max-model-len 100 --host localhost \
         --lora-modules a={1} b={1}",
        tiny().display(),
        fixture("adapters/plain").display()
    );
    let mut serve = command(&words);
    serve
        .env("PLIMSOLL_PORT", "tcp://10.0.0.1:8000")
        .env("PLIMSOLL_MODEL", "overruled");
    let server = Server::start(&mut serve).await.ready().await;
    let models = server.status().await.models;
    assert_eq!(
        Vec::from_iter(models.iter().map(|model| &model.name)),
        ["base", "a", "b"]
    );
    assert_eq!(models[0].max_context_tokens, 100);

    let (_, taken_port) = server.http_addr.rsplit_once(':').unwrap();
    let refusal = run(
        &format!(
            "{} --grpc-addr 127.0.0.1:0 --port {taken_port}",
            &words[9..]
        ),
        "",
    );
    assert_has(&refusal.unwrap_err(), &format!("localhost:{taken_port}"));
}

#[test]
fn plan_leads_with_what_serve_will_do() {
    let first_line = |flags: &str| {
        let plan = run(
            &format!("plan {} --model-name tiny {flags}", tiny().display()),
            "",
        )
        .unwrap();
        plan.lines().next().unwrap().to_owned()
    };
    assert_eq!(
        first_line("--vram 1GiB"),
        "`plimsoll serve` will run tiny with a context of 4096 tokens."
    );
    assert_eq!(
        first_line("--vram 310MiB"),
        "`plimsoll serve` will refuse tiny."
    );

    let config = json!({
        "model_type": "llama", "vocab_size": 49152, "hidden_size": 2048, "intermediate_size": 8192,
        "num_hidden_layers": 24, "num_attention_heads": 32, "max_position_embeddings": 8192,
        "tie_word_embeddings": true,
    });
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    for (vram, outlook) in [
        ("4GiB", "8192 tokens, and moves weights to the CPU"),
        ("3GiB", "8192 tokens, and slowly"),
    ] {
        let plan = run(
            &format!("plan {} --vram {vram}", folder.path().display()),
            "",
        )
        .unwrap();
        assert_has(plan.lines().next().unwrap(), outlook);
    }
    let both = run(
        &format!(
            "plan {} {} --vram 8GiB",
            folder.path().display(),
            tiny().display()
        ),
        "",
    );
    assert_has(&both.unwrap(), "will keep the 2 models in 8 GiB together");
}

#[test]
fn the_real_cause_comes_first() {
    let config = br#"{"model_type": "mamba"}"#;
    let without_weights = TempDir::new().unwrap();
    fs::write(without_weights.path().join("config.json"), config).unwrap();
    let with_weights = tiny_with(&[("config.json", config)]);
    let neighbour = Neighbour::new();
    neighbour.take("700MiB");
    let beside_neighbour = format!(
        "{} --device sim:1GiB {}",
        tiny().display(),
        neighbour.flag()
    );
    for (model, cause) in [
        (without_weights.path().display().to_string(), "mamba"),
        (with_weights.path().display().to_string(), "mamba"),
        (
            fixture("adapters/plain").display().to_string(),
            "this is a LoRA adapter",
        ),
        (
            beside_neighbour,
            "other processes leave only 324 MiB of the card's 1 GiB",
        ),
    ] {
        let refusal = run(
            &format!("serve {model} --grpc-addr 127.0.0.1:0 --port 0"),
            "",
        )
        .unwrap_err();
        let (before, _) = refusal
            .lines()
            .last()
            .unwrap()
            .split_once(cause)
            .expect(&refusal);
        assert!(
            !before.contains("cannot") && !before.contains("could not"),
            "{refusal}"
        );
    }
}

#[tokio::test]
async fn a_wrong_turn_is_answered_with_what_to_type() {
    assert_has(
        &run("plan --model any --vram 24", "").unwrap_err(),
        "as in 24GiB",
    );
    let base = tiny_with(&[]);
    fs::remove_file(base.path().join("chat_template.jinja")).unwrap();
    let server = Server::serve(base.path(), "").await;
    let refusal = run(&format!("status --addr {}", server.http_addr), "").unwrap_err();
    assert_has(&refusal, "give --grpc-addr the gRPC port");
    let refusal = run(&format!("generate Hi --addr {}", server.grpc_addr), "").unwrap_err();
    assert_has(&refusal, "--raw");
    assert_has(
        &server.http("/chat/completions").1,
        "call /v1/chat/completions",
    );
    assert!(!server.http("/v1/audio/speech").1.contains("base URL"));
}

#[tokio::test]
async fn several_models_are_told_apart_by_name() {
    let (_first, first_address) = worker(&tiny(), "--model-name first").await;
    let (second, second_address) = worker(&tiny(), "--model-name second").await;
    let server = scheduler(&format!("{first_address},{second_address}"))
        .await
        .ready()
        .await;
    let chat = |flags: &str| {
        run(
            &format!("chat -n 2 --addr {} {flags}", server.grpc_addr),
            "Hi\n",
        )
    };
    assert_has(
        &chat("").unwrap_err(),
        "choose one with --model first, or --model second",
    );
    chat("--model second").unwrap();

    drop(second);
    server
        .until("one is down", |status| {
            !status.workers.iter().all(|worker| worker.ready)
        })
        .await;
    let refusal = run(
        &format!("generate Hi --model second --addr {}", server.grpc_addr),
        "",
    );
    assert_has(
        &refusal.unwrap_err(),
        "no worker is ready for model \"second\"",
    );
    let status = run(&format!("status --addr {}", server.grpc_addr), "").unwrap();
    assert_has(
        &status,
        "second: 0 running, 0 waiting, and no worker is ready",
    );
}

#[tokio::test]
async fn the_log_and_the_status_say_what_holds_requests_back() {
    let model = endless();
    let server = Server::serve(model.path(), "--max-num-seqs 1").await;
    let _running = server.open_running(endless_request()).await;
    let _waiting = server.open(endless_request()).await.unwrap();
    assert_has(
        &server.process.logged("bottleneck: ").await,
        "raise --max-num-seqs",
    );
    let status = run(&format!("status --addr {}", server.grpc_addr), "").unwrap();
    assert_has(&status, "raise --max-num-seqs");

    let server = Server::serve(tiny(), "--kv-cache-tokens 512").await;
    let (one, other) = tokio::join!(
        server.generate(request("a", 500)),
        server.generate(request("b", 500))
    );
    one.and(other).unwrap();
    server.process.logged("were preempted").await;
    assert_has(
        &server.process.logged("request ended").await,
        "cached_tokens=0 first_token_ms=",
    );
    let refused = GenerateRequest {
        top_p: Some(2.0),
        ..request("a", 1)
    };
    server.generate(refused).await.unwrap_err();
    server.process.logged("field=\"top_p\"").await;
}

/// Someone with an empty cache, and a hub that has one model or one adapter.
struct User {
    hub: MockHub,
    home: TempDir,
}

impl User {
    fn new(repository: &str) -> Self {
        Self {
            hub: MockHub::start(&fixture(repository)),
            home: TempDir::new().unwrap(),
        }
    }

    fn command(&self, words: &str) -> Command {
        let mut command = command(&format!("plimsoll {words}"));
        command
            .env_clear()
            .env("HF_ENDPOINT", &self.hub.url)
            .env("HF_HOME", self.home.path());
        command
    }

    fn run(&self, words: &str, input: &str) -> Result<String, String> {
        output_of(&mut self.command(words), input)
    }

    fn listed(&self) -> Value {
        serde_json::from_str(&self.run("list --json", "").unwrap()).unwrap()
    }
}

#[test]
fn a_model_is_pulled_and_listed_and_is_removed_only_after_a_yes() {
    let user = User::new("models/ragged");
    assert_eq!(user.listed(), json!([]));
    user.run(&format!("pull {MODEL}"), "").unwrap();
    assert_eq!(user.listed()[0]["contents"], json!(["safetensors"]));
    assert_has(&user.run("list", "").unwrap(), MODEL);
    let mut offline = user.command(&format!("run {MODEL} --raw -n 2 --device cpu Hi"));
    output_of(offline.env("HF_HUB_OFFLINE", "1"), "").unwrap();

    for (words, input) in [
        (MODEL, ""),
        (MODEL, "n\n"),
        (&format!("{MODEL} ../.. --yes"), ""),
    ] {
        user.run(&format!("rm {words}"), input).unwrap_err();
        assert_eq!(user.listed()[0]["id"], MODEL);
    }
    user.run(&format!("rm {MODEL}"), "y\n").unwrap();
    assert_eq!(user.listed(), json!([]));
}

#[test]
fn an_adapter_comes_from_the_hub() {
    let user = User::new("adapters/plain");
    let answer = |flags: &str| {
        user.run(
            &format!("run {} Hi -n 9 --device cpu {flags}", tiny().display()),
            "",
        )
        .unwrap()
    };
    let from_hub = answer(&format!("--lora a={MODEL}"));
    assert_eq!(
        from_hub,
        answer(&format!("--lora a={}", fixture("adapters/plain").display()))
    );
    assert_ne!(from_hub, answer(""));
    user.run(&format!("pull {MODEL}"), "").unwrap();
    assert_eq!(user.listed()[0]["contents"], json!(["adapter"]));
    assert_has(
        &user
            .run(&format!("run {MODEL} Hi --device cpu"), "")
            .unwrap_err(),
        "this is a LoRA adapter",
    );
}

#[tokio::test]
async fn a_download_shows_in_the_status_and_keeps_its_model_from_being_removed() {
    let user = User::new("models/tiny");
    user.hub.intercept(|request, response| {
        if request.downloads(".safetensors") {
            response.delivery = Delivery::StallAfter(1000);
        }
    });
    let server = Server::start(&mut user.command(&format!("serve {MODEL} --device cpu"))).await;
    let of_weights = |problem: &str| problem.starts_with("downloading: 1000 B of");
    server
        .until("it downloads", |status| {
            status
                .workers
                .iter()
                .any(|worker| of_weights(&worker.problem))
        })
        .await;
    let refusal = user.run(&format!("rm {MODEL} --yes"), "").unwrap_err();
    assert_has(&refusal, "another process is downloading it");
}
