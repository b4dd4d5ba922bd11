//! A model that fits no GPU alone, and is split over several.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::Command,
};

use plimsoll_tests::{Server, command, random_gptq};
use serde_json::{Value, json};

use crate::{offload::output, request};

#[tokio::test]
async fn plan_and_the_worker_split_a_model_alike_and_nothing_is_on_the_host() {
    let folder = random_gptq(8, 256, 768);
    let plan = |vram: &str| -> Value {
        let model = folder.path().display();
        let words = format!("plimsoll plan --json --vram {vram} --model {model}");
        serde_json::from_str(&output(&words)).unwrap()
    };
    assert_eq!(plan("440MiB")["fits"], false);
    let together = plan("440MiB+440MiB");
    assert_eq!(together["fits"], true, "{together}");
    assert_eq!(together["layers_per_gpu"], json!([4, 4]), "{together}");

    let whole = Server::serve(&folder, "--device sim:1GiB").await;
    let expected = whole.generate(request("Hi", 20)).await.unwrap().token_ids;
    let server = Server::serve(&folder, "--device sim:440MiB+sim:440MiB").await;
    let layers = server.process.logged("layers are split: ").await;
    assert_eq!(layers, "4 on sim:440MiB, 4 on sim:440MiB");
    let answer = server.generate(request("Hi", 20)).await.unwrap();
    assert_eq!(answer.token_ids, expected);

    let worker = server.status().await.workers.remove(0);
    let memory = worker.memory.unwrap();
    assert_eq!(worker.offloaded_layers, 0);
    assert_eq!(together["weights_bytes"], memory.weights_bytes);
    assert!(memory.peak_bytes <= memory.planned_peak_bytes);
    server.assert_clean().await;
}

/// `plimsoll serve` with `--device auto`, beside a worker program that finds four such GPUs.
async fn serve_on_four(gpu: &str, model: &Path) -> Server {
    let programs = tempfile::tempdir_in(model).unwrap().keep();
    let scheduler = programs.join("plimsoll");
    fs::copy(command("plimsoll").get_program(), &scheduler).unwrap();
    let script = format!(
        r#"#!/bin/sh
        case " $* " in
        *" devices auto "*) printf '%s\n' {gpu} {gpu} {gpu} {gpu} ;;
        *) exec {:?} "$@" ;;
        esac"#,
        command("plimsoll-worker").get_program()
    );
    let worker = programs.join("plimsoll-worker");
    fs::write(&worker, script).unwrap();
    fs::set_permissions(&worker, Permissions::from_mode(0o755)).unwrap();

    let mut serve = Command::new(scheduler);
    serve.args(["serve", "--model"]).arg(model);
    Server::start(&mut serve).await.ready().await
}

#[tokio::test]
async fn auto_joins_gpus_in_the_smallest_groups_that_hold_the_model() {
    let folder = random_gptq(8, 256, 768);
    let roomy = serve_on_four("sim:1GiB", folder.path()).await;
    assert_eq!(roomy.status().await.workers.len(), 4);
    drop(roomy);

    let server = serve_on_four("sim:440MiB", folder.path()).await;
    let devices = server.process.logged("is split, as with --device ").await;
    assert_eq!(devices, "sim:440MiB+sim:440MiB,sim:440MiB+sim:440MiB");
    let workers = server.status().await.workers;
    assert_eq!(workers.len(), 2);
    assert!(workers.iter().all(|worker| worker.offloaded_layers == 0));
    server.assert_clean().await;
}
