//! Downloads from a mock hub.
#![cfg(test)]

mod bad_networks;
mod cache;
mod gguf;
mod mirrors;

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use plimsoll_hub::{Settings, Source};
use plimsoll_testing::hub::{MODEL, MockHub, Request};
use tempfile::TempDir;

const SHARD: &str = "model-00001-of-00002.safetensors";
const TOKEN: &str = "hf_secret";

/// A hub that has a model in two shards, and an empty cache.
struct Fixture {
    hub: MockHub,
    endpoint: String,
    cache: TempDir,
}

impl Fixture {
    fn new() -> Self {
        Self::of(&original())
    }

    /// A hub that has the files of this folder.
    fn of(folder: &Path) -> Self {
        let hub = MockHub::start(folder);
        Self {
            endpoint: hub.url.clone(),
            hub,
            cache: TempDir::new().unwrap(),
        }
    }

    /// A fixture whose cache has the model.
    async fn cached() -> Self {
        let fixture = Self::new();
        fixture.fetch().await;
        fixture.hub.take_requests();
        fixture
    }

    fn settings(&self, variables: &[(&str, &str)]) -> Settings {
        let defaults = [
            ("HF_ENDPOINT", self.endpoint.as_str()),
            ("HF_HUB_CACHE", self.cache.path().to_str().unwrap()),
            ("HF_TOKEN", TOKEN),
        ];
        let lookup = |name: &str| {
            let mut all = variables.iter().chain(&defaults);
            all.find(|(key, _)| *key == name)
                .map(|(_, value)| (*value).to_owned())
        };
        let mut settings = Settings::read(lookup).unwrap();
        settings.first_backoff = Duration::from_millis(1);
        settings
    }

    fn source(&self) -> Source {
        source(self.settings(&[]))
    }

    fn offline(&self) -> Source {
        source(self.settings(&[("HF_HUB_OFFLINE", "1")]))
    }

    async fn fetch(&self) -> PathBuf {
        self.source().fetch_all().await.unwrap()
    }

    async fn assert_refused(&self, cause: &str) {
        assert_refused(self.source(), cause).await;
    }

    /// The requests for the first shard's bytes, since the requests were last taken.
    fn shard_downloads(&self) -> Vec<Request> {
        let mut requests = self.hub.take_requests();
        requests.retain(|request| request.downloads(SHARD));
        requests
    }

    /// A path in the model's folder of the cache.
    fn path(&self, path: &str) -> PathBuf {
        self.cache.path().join("models--acme--ragged").join(path)
    }
}

fn source(settings: Settings) -> Source {
    Source::on_hub(MODEL, None, settings).unwrap()
}

fn original() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/models/ragged")
}

fn shard() -> Vec<u8> {
    fs::read(original().join(SHARD)).unwrap()
}

/// Asserts that `folder` has every file of the model, byte for byte.
#[track_caller]
fn assert_complete(folder: &Path) {
    for entry in fs::read_dir(original()).unwrap() {
        let entry = entry.unwrap();
        let copy = fs::read(folder.join(entry.file_name())).unwrap();
        assert!(copy == fs::read(entry.path()).unwrap(), "{entry:?}");
    }
}

async fn assert_refused(mut source: Source, cause: &str) {
    let error = source.fetch_all().await.unwrap_err().to_string();
    assert!(error.contains(cause), "{error}");
}
