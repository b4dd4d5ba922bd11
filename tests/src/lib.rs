//! Starts the real binaries, which `make test` has built, and talks to them as a client would.
#![allow(
    clippy::expect_used,
    clippy::panic,
    clippy::unwrap_used,
    reason = "this is test code"
)]

mod certificates;
mod collector;
mod neighbour;
mod pictures;
mod process;
mod proxy;
mod random_gptq;
mod server;

use std::{
    fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

pub use certificates::Authority;
pub use collector::{Collector, ReceivedSpan};
pub use neighbour::Neighbour;
pub use pictures::{as_json, blank_png, picture, showing};
pub use process::{Process, command, is_alive, peak_resident_kib, resident_kib, signal};
pub use proxy::Proxy;
pub use random_gptq::{random_gptq, random_gptq_of, random_gptq_with_tokenizer, random_llava};
pub use server::{Generation, Server, agent, finish_reading};
use tempfile::TempDir;

/// Only a test that is failing waits this long. A model of full size takes minutes to load.
fn patience() -> Duration {
    let is_full_size = std::env::var_os("FULL_SIZE").is_some();
    Duration::from_secs(if is_full_size { 2400 } else { 240 })
}

/// Polls until `check` gives a value.
pub async fn eventually<T>(what: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + patience();
    loop {
        if let Some(value) = check().await {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// A random two-layer Llama with one token for each byte.
pub fn tiny() -> PathBuf {
    fixture("models/tiny")
}

pub fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A copy of [`tiny`] with some files replaced.
pub fn tiny_with(files: &[(&str, &[u8])]) -> TempDir {
    model_with("tiny", files)
}

pub fn model_with(model: &str, files: &[(&str, &[u8])]) -> TempDir {
    let copy = TempDir::new().unwrap();
    for entry in fs::read_dir(fixture("models").join(model)).unwrap() {
        let entry = entry.unwrap();
        fs::copy(entry.path(), copy.path().join(entry.file_name())).unwrap();
    }
    for (name, contents) in files {
        fs::write(copy.path().join(name), contents).unwrap();
    }
    copy
}

/// [`tiny`] with a context so long that no test outlasts a stream that runs to its end.
pub fn endless() -> TempDir {
    let config = fs::read_to_string(tiny().join("config.json")).unwrap();
    let config = config.replace("4096", "1000000");
    tiny_with(&[("config.json", config.as_bytes())])
}
