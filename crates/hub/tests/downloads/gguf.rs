//! Repositories of GGUF files.

use std::fs;

use plimsoll_hub::Source;
use plimsoll_model::{ModelError, config::ModelSpec, headers::Headers};
use plimsoll_testing::hub::{Delivery, MODEL};
use tempfile::TempDir;

use crate::{Fixture, assert_refused, original};

const Q4: &str = "tiny-Q4_K_M.gguf";
const FILES: [(&str, &str); 5] = [
    (Q4, "mixed.gguf"),
    ("tiny-BF16.gguf", "llama.gguf"),
    ("tiny-F16-00001-of-00002.gguf", "split-00001-of-00002.gguf"),
    ("tiny-F16-00002-of-00002.gguf", "split-00002-of-00002.gguf"),
    ("mmproj-F16.gguf", "types.gguf"),
];

fn repository(files: &[(&str, &str)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, source) in files {
        let source = original().with_file_name("gguf").join(source);
        fs::copy(source, folder.path().join(name)).unwrap();
    }
    folder
}

impl Fixture {
    fn tagged(&self, tag: &str, variables: &[(&str, &str)]) -> Source {
        Source::on_hub(&format!("{MODEL}:{tag}"), None, self.settings(variables)).unwrap()
    }

    /// The files of the latest commit that are in the cache.
    fn cached_files(&self) -> Vec<String> {
        let snapshot = self.path("snapshots").join(self.hub.latest_commit());
        let mut names = plimsoll_model::weight_files::names_in(&snapshot);
        names.sort();
        names
    }
}

#[tokio::test]
async fn only_the_chosen_files_are_downloaded_and_they_serve_offline() {
    let fixture = Fixture::of(repository(&FILES).path());
    let path = fixture.tagged("q4_k_m", &[]).fetch_all().await.unwrap();
    assert!(path.ends_with(Q4));
    assert_eq!(fixture.cached_files(), [Q4]);

    let split = fixture.tagged("F16", &[]).fetch_all().await.unwrap();
    assert!(Headers::are_in(&split));
    assert_eq!(fixture.cached_files(), [FILES[2].0, FILES[3].0, Q4]);

    let offline = |tag| fixture.tagged(tag, &[("HF_HUB_OFFLINE", "1")]);
    assert_eq!(offline("Q4_K_M").fetch_all().await.unwrap(), path);
    assert_refused(offline("BF16"), "is not in the cache").await;
}

#[tokio::test]
async fn a_plan_needs_only_the_start_of_a_file() {
    let folder = repository(&FILES);
    let path = folder.path().join(Q4);
    let whole = ModelSpec::read(&path).unwrap();
    let file = fs::File::options().write(true).open(path).unwrap();
    file.set_len(8 << 20).unwrap();

    let fixture = Fixture::of(folder.path());
    fixture.hub.intercept(|request, response| {
        if request.downloads(Q4) {
            response.delivery = Delivery::StallAfter(2 << 20);
        }
    });
    let mut source = fixture.tagged("Q4_K_M", &[]);
    let header = source.fetch_config().await.unwrap();
    assert_eq!(ModelSpec::read(&header).unwrap(), whole);
    assert!(!Headers::are_in(&header));
    assert!(fixture.cached_files().is_empty());
    drop(source);
    assert!(!header.exists());

    let mut split = fixture.tagged("F16", &[]);
    assert!(ModelSpec::read(&split.fetch_config().await.unwrap()).is_ok());
}

#[tokio::test]
async fn with_several_files_and_no_choice_they_are_listed_with_their_sizes() {
    let folder = repository(&FILES);
    let fixture = Fixture::of(folder.path());
    let local = Source::new(folder.path().to_str().unwrap(), None).unwrap();
    for mut source in [fixture.source(), fixture.tagged("Q9", &[]), local] {
        let Err(ModelError::NoChoice(choices)) = source.fetch_all().await else {
            panic!("one was chosen");
        };
        let size_of = |name: &String| folder.path().join(name).metadata().unwrap().len();
        for choice in &choices.choices {
            let size: u64 = choice.variant.files.iter().map(size_of).sum();
            assert_eq!(choice.size.unwrap().0, size);
        }
        let tags = choices.choices.iter().map(|choice| &choice.variant.tag);
        assert_eq!(Vec::from_iter(tags), ["F16", "BF16", "Q4_K_M"]);
        assert!(choices.sample.is_some());
    }
    assert!(fixture.cached_files().is_empty());
}

#[tokio::test]
async fn the_only_model_needs_no_tag_and_safetensors_have_none() {
    let fixture = Fixture::of(repository(&[FILES[0], FILES[4]]).path());
    assert!(fixture.fetch().await.ends_with(Q4));
    assert!(fixture.offline().fetch_all().await.unwrap().ends_with(Q4));

    assert_refused(Fixture::new().tagged("Q4_K_M", &[]), "has no GGUF files").await;
}
