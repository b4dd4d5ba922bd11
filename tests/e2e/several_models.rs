//! Several models on one worker.

use std::{fs, path::PathBuf};

use futures::{StreamExt, future::join_all, stream};
use plimsoll_proto::v1::{GenerateRequest, GetStatusResponse, WorkerModel};
use plimsoll_tests::{Neighbour, Server, command, endless, model_with, tiny};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use serde_json::Value;
use tempfile::TempDir;
use tonic::Code;

use crate::{assert_failure, endless_request, request};

/// A file of models. Each is its name and its folder.
struct ModelsFile {
    folder: TempDir,
}

impl ModelsFile {
    fn new(models: &[(&str, PathBuf)]) -> Self {
        let table = |(name, path): &(&str, PathBuf)| {
            format!("[[models]]\nname = {name:?}\nmodel = {path:?}\n")
        };
        let folder = TempDir::new().unwrap();
        fs::write(
            folder.path().join("models.toml"),
            String::from_iter(models.iter().map(table)),
        )
        .unwrap();
        Self { folder }
    }

    fn flag(&self) -> String {
        format!(
            "--models {}/models.toml --dtype f32",
            self.folder.path().display()
        )
    }

    async fn serve(&self, flags: &str) -> Server {
        let mut serve = command(&format!("plimsoll serve {} {flags}", self.flag()));
        Server::start(&mut serve).await.ready().await
    }

    /// The size of a card that has room for this many of the largest model, and half of another.
    fn card_for(&self, count: u64) -> u64 {
        let output = command(&format!("plimsoll plan --vram 1GiB --json {}", self.flag())).output();
        let plan: Value = serde_json::from_slice(&output.unwrap().stdout).unwrap();
        let models = plan["models"].as_array().unwrap().iter();
        let need = models
            .map(|model| model["short_context_bytes"].as_u64().unwrap())
            .max()
            .unwrap();
        (1 << 30) - plan["room_bytes"].as_u64().unwrap() + need * count + need / 2
    }
}

fn of_model(model: &str, request: GenerateRequest) -> GenerateRequest {
    GenerateRequest {
        model: model.to_owned(),
        ..request
    }
}

fn on_worker<'a>(status: &'a GetStatusResponse, worker: usize, name: &str) -> &'a WorkerModel {
    let mut models = status.workers[worker].models.iter();
    models.find(|model| model.name == name).unwrap()
}

fn num_loaded(status: &GetStatusResponse) -> usize {
    let models = status.workers.iter().flat_map(|worker| &worker.models);
    models.filter(|model| model.state == "loaded").count()
}

#[tokio::test]
async fn of_500_requests_over_five_models_of_which_two_fit_each_gets_the_tokens_that_it_gets_alone()
{
    let names = ["tiny", "qwen3", "gemma2", "qwen3_moe", "qwen3_5"];
    let tokenizer = fs::read(tiny().join("tokenizer.json")).unwrap();
    let folders = names.map(|name| (name, model_with(name, &[("tokenizer.json", &tokenizer)])));
    let models = folders
        .each_ref()
        .map(|(name, folder)| (*name, folder.path().to_owned()));
    let mut rng = SmallRng::seed_from_u64(1);
    let requests: Vec<_> = (0..500)
        .map(|seed| GenerateRequest {
            model: names[rng.random_range(0..5)].to_owned(),
            token_ids: (0..rng.random_range(1..60))
                .map(|_| rng.random_range(3..90))
                .collect(),
            prompt: None,
            temperature: Some(1.0),
            seed: Some(seed),
            ..request("", rng.random_range(1..8))
        })
        .collect();

    let mut expected = vec![Vec::new(); requests.len()];
    for model in &models {
        let alone = ModelsFile::new(std::slice::from_ref(model))
            .serve("--device sim:1GiB")
            .await;
        for (request, tokens) in requests.iter().zip(&mut expected) {
            if request.model == model.0 {
                *tokens = alone.generate(request.clone()).await.unwrap().token_ids;
            }
        }
    }

    let file = ModelsFile::new(&models);
    let card = file.card_for(2);
    let server = file.serve(&format!("--device sim:{card}")).await;
    server
        .until("two are loaded", |status| num_loaded(status) == 2)
        .await;
    let listed: Value = serde_json::from_str(&server.http("/v1/models").1).unwrap();
    assert_eq!(listed["data"].as_array().unwrap().len(), 5);

    let answers = stream::iter(requests).map(async |request| {
        let tokens = server.generate(request).await.unwrap().token_ids;
        assert!(num_loaded(&server.status().await) <= 2);
        tokens
    });
    assert_eq!(answers.buffered(16).collect::<Vec<_>>().await, expected);
    let status = server
        .until("all have ended", |status| {
            status.workers[0].requests_running == 0
        })
        .await;
    let worker = &status.workers[0];
    assert!(worker.memory.unwrap().peak_bytes <= card);
    assert_eq!(worker.oom_recoveries, 0);
    assert_eq!(worker.kv_cache_used_tokens, 0);
    assert!(worker.models.iter().all(|model| model.loads > 1));
}

#[tokio::test]
async fn a_model_gets_its_turn_beside_an_endless_stream_which_then_goes_on() {
    let folder = endless();
    let file = ModelsFile::new(&["long", "short"].map(|name| (name, folder.path().to_owned())));
    let card = file.card_for(1);
    let server = file
        .serve(&format!("--device sim:{card} --offload never"))
        .await;
    let mut stream = server
        .open_running(of_model("long", endless_request()))
        .await;
    let reader = async { while stream.message().await.unwrap().is_some() {} };
    let waiter = async {
        let short = server.generate(of_model("short", request("Hi", 3)));
        let noticed = server.until("the wait is explained", |status| {
            status
                .bottlenecks
                .iter()
                .any(|sentence| sentence.starts_with("short waits for other models"))
        });
        let (short, _) = tokio::join!(short, noticed);
        assert_eq!(short.unwrap().token_ids.len(), 3);
        server
            .until("the stream goes on", |status| {
                let long = on_worker(status, 0, "long");
                long.loads == 2 && long.kv_cache_used_tokens > 0
            })
            .await;
    };
    tokio::select! {
        () = reader => panic!("the stream has ended"),
        () = waiter => {}
    }
    server.process.logged("bottleneck: short waits").await;
}

#[tokio::test]
async fn a_model_that_cannot_load_fails_alone_and_by_name() {
    let unsupported = plimsoll_tests::tiny_with(&[("config.json", br#"{"model_type": "mamba"}"#)]);
    let overwritten = plimsoll_tests::tiny_with(&[]);
    let file = ModelsFile::new(&[
        ("unsupported", unsupported.path().to_owned()),
        ("missing", "/no/such/folder".into()),
        ("good", tiny()),
        ("overwritten", overwritten.path().to_owned()),
    ]);
    let server = file
        .serve(&format!("--device sim:{}", file_with_room_for_one()))
        .await;
    let weights = overwritten.path().join("model.safetensors");
    fs::write(&weights, fs::read(&weights).unwrap()).unwrap();

    for (name, cause) in [
        ("unsupported", "mamba"),
        ("missing", "no such folder"),
        ("overwritten", "was overwritten"),
    ] {
        let refusal = server
            .generate(of_model(name, request("Hi", 3)))
            .await
            .unwrap_err();
        assert_failure(&refusal, Code::Internal, "MODEL_UNAVAILABLE");
        assert!(
            refusal.message().contains(&format!("model {name:?}")),
            "{refusal}"
        );
        assert!(refusal.message().contains(cause), "{refusal}");
        server
            .generate(of_model("good", request("Hi", 3)))
            .await
            .unwrap();
        assert!(server.http("/v1/models").1.contains(name));
    }
    assert_eq!(server.metric("plimsoll_worker_restarts_total"), 0.0);
}

fn file_with_room_for_one() -> u64 {
    ModelsFile::new(&[("a", tiny()), ("b", tiny())]).card_for(1)
}

#[tokio::test]
async fn requests_go_to_the_worker_that_has_their_model_loaded() {
    let file = ModelsFile::new(&[("a", tiny()), ("b", tiny())]);
    let card = file.card_for(1);
    let server = file.serve(&format!("--device sim:{card},sim:{card}")).await;
    for round in 0..10 {
        for name in ["b", "a"] {
            server
                .generate(of_model(name, request(&round.to_string(), 2)))
                .await
                .unwrap();
            server
                .until("it has ended", |status| {
                    status
                        .workers
                        .iter()
                        .all(|worker| worker.requests_running == 0)
                })
                .await;
        }
    }
    assert_eq!(server.metric("plimsoll_model_loads_total"), 3.0);
}

#[tokio::test]
async fn idle_models_leave_for_a_neighbour_before_the_busy_one_loses_any_weights() {
    let file = ModelsFile::new(&[("a", tiny()), ("b", tiny()), ("c", tiny())]);
    let neighbour = Neighbour::new();
    let flags = format!("--device sim:1GiB {}", neighbour.flag());
    let server = file.serve(&flags).await;
    server
        .until("all are loaded", |status| num_loaded(status) == 3)
        .await;
    let expected = server
        .generate(of_model("b", request("Hi", 9)))
        .await
        .unwrap()
        .token_ids;

    neighbour.take(&((1 << 30) - file.card_for(1)).to_string());
    let status = server
        .until("one is left", |status| num_loaded(status) == 1)
        .await;
    assert_eq!(on_worker(&status, 0, "b").state, "loaded");
    let all = ["a", "b", "c"].map(|name| server.generate(of_model(name, request("Hi", 9))));
    for generation in join_all(all).await {
        assert_eq!(generation.unwrap().token_ids, expected);
    }
    assert_eq!(server.status().await.workers[0].weight_moves, 0);
}

#[tokio::test]
async fn a_stream_goes_on_while_another_model_loads() {
    let long = endless();
    let large = plimsoll_tests::random_gptq(8, 1024, 4096);
    let file = ModelsFile::new(&[
        ("long", long.path().to_owned()),
        ("large", large.path().to_owned()),
    ]);
    let server = file.serve("--device cpu --idle-unload 1s").await;
    server
        .until("both have been unloaded", |status| {
            on_worker(status, 0, "large").loads == 1 && num_loaded(status) == 0
        })
        .await;
    let mut stream = server
        .open_running(of_model("long", endless_request()))
        .await;
    let reader = async { while stream.message().await.unwrap().is_some() {} };
    let is_loading = |status: &GetStatusResponse| on_worker(status, 0, "large").state == "loading";
    let watcher = async {
        let steps = server.until("the load begins", is_loading).await.workers[0].steps;
        let later = server
            .until("there is a step", |status| status.workers[0].steps > steps)
            .await;
        assert!(is_loading(&later));
    };
    let load = GenerateRequest {
        prompt: None,
        token_ids: vec![5],
        ..request("", 1)
    };
    let both = async {
        tokio::join!(server.generate(of_model("large", load)), watcher)
            .0
            .unwrap()
    };
    tokio::select! {
        () = reader => panic!("the stream has ended"),
        _ = both => {}
    }
}
