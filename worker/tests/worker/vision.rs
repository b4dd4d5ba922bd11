//! Images on their way through the engine.

use std::{collections::HashMap, fs};

use plimsoll_images::Header;
use plimsoll_model::{ResolvedModel, config::ModelSpec, headers::Headers};
use plimsoll_plan::tile_workspace;
use plimsoll_units::{Bytes, Tokens, budget::Budget};
use plimsoll_worker::{
    backend::self_check::difference,
    batch::Chunk,
    device::{shim, sim},
    engine::{job::Job, runner::Runner, sampling::Sampling},
    image::{Image, Tile},
};
use rand::{Rng, SeedableRng, rngs::SmallRng, seq::IndexedRandom};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tch::Tensor;
use tempfile::TempDir;

use crate::{
    rig::{self, Rig},
    stand_in::{self, StandIn, job},
};

#[derive(Deserialize)]
struct Reference {
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    model: String,
    config: Map<String, Value>,
    messages: Vec<Turn>,
    prompt_ids: Vec<u32>,
    logits: Vec<f32>,
}

#[derive(Deserialize)]
struct Turn {
    parts: Vec<HashMap<String, String>>,
}

/// Makes what the service would make of requests with images.
pub struct Painter {
    tiling: plimsoll_model::tiling::Tiling,
    token: u32,
    pub memory: Budget,
}

impl Painter {
    pub fn new(runner: &Runner) -> Self {
        let tiling = runner.preprocessor.unwrap().tiling;
        let token = runner.model.vision.as_ref().unwrap().token;
        Self {
            tiling,
            token,
            memory: Budget::new(Bytes(u64::MAX)),
        }
    }

    /// A picture from `tests/images`, and its number of tiles.
    fn image(&self, name: &str) -> (std::sync::Arc<Image>, usize) {
        let file = fs::read(rig::fixtures().join("images").join(name)).unwrap();
        let header = Header::read(&file).unwrap();
        let tiles = plimsoll_images::tiles(&file, &header, &self.tiling).unwrap();
        let num_tiles = tiles.len();
        let memory = self.memory.take(Bytes(1)).unwrap();
        let image = Image::new(blake3::hash(&file).into(), tiles, memory);
        (image.into(), num_tiles)
    }

    /// The tiles of these pictures, where `ids` has the image token.
    fn tiles<'a>(&self, ids: &[u32], pictures: impl Iterator<Item = &'a str>) -> Vec<Tile> {
        let positions = (0..ids.len()).filter(|&at| ids[at] == self.token);
        let mut places = positions
            .step_by(self.tiling.tile_tokens)
            .map(|at| at..at + self.tiling.tile_tokens);
        let mut tiles = Vec::new();
        for name in pictures {
            let (image, _) = self.image(name);
            tiles.extend(image.place(places.by_ref()));
        }
        tiles
    }

    /// The same job with a picture before its last token.
    pub fn show(&self, mut job: Job, picture: &str) -> Job {
        let last = job.tokens.len() - 1;
        let added = self.image(picture).1 * self.tiling.tile_tokens;
        job.tokens.splice(last..last, vec![self.token; added]);
        let tiles = self.tiles(&job.tokens, [picture].into_iter());
        Job {
            tiles,
            prompt: job.prompt + Tokens(added),
            max_length: job.max_length + Tokens(added),
            ..job
        }
    }
}

/// The last logits of a prompt, in chunks that begin and end inside tiles.
fn logits(runner: &mut Runner, ids: &[u32], tiles: &[Tile]) -> Vec<f32> {
    let block_tables = rig::allocate(runner, &[ids.len()]).remove(0);
    for tile in tiles {
        tile.encode(|pixels| runner.encode(pixels)).unwrap();
    }
    let mut last_logits = Vec::new();
    for (index, tokens) in ids.chunks(27).enumerate() {
        let chunk = Chunk {
            tokens,
            start: 27 * index,
            block_tables: &block_tables,
            logit_rows: 1,
            tiles,
            ..Chunk::default()
        };
        last_logits = runner.logits(&[chunk]).unwrap();
    }
    assert!(!last_logits.is_empty());
    last_logits
}

impl Case {
    fn folder(&self) -> TempDir {
        let folder = rig::model_with(&self.model, "unread", Value::Null);
        let path = folder.path().join("config.json");
        let mut config: Map<_, _> = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        config.extend(self.config.clone());
        fs::write(path, json!(config).to_string()).unwrap();
        folder
    }

    fn pictures(&self) -> impl Iterator<Item = &str> {
        self.messages
            .iter()
            .flat_map(|turn| &turn.parts)
            .filter_map(|part| Some(part.get("image")?.as_str()))
    }

    fn error(&self, runner: &mut Runner) -> f32 {
        let tiles = Painter::new(runner).tiles(&self.prompt_ids, self.pictures());
        difference(&logits(runner, &self.prompt_ids, &tiles), &self.logits)
    }
}

#[test]
fn llava_and_idefics3_match_transformers_on_every_backend() {
    let rig = Rig::take();
    let Reference { cases } = rig::reference("vision.json");
    for (index, case) in cases.iter().enumerate() {
        // Enlarging that picture rounds a few of its pixels the other way.
        let exact = if case.pictures().any(|name| name == "speck.png") {
            0.02
        } else {
            1e-3
        };
        for (device, flags, tolerance) in [
            ("cpu", "--dtype f32", exact),
            ("cpu", "--dtype f32 --backend portable", exact),
            ("sim:1GiB", "--dtype f32", exact),
            ("sim:1GiB", "--dtype f16", 0.05),
            ("sim:1GiB", "--dtype bf16", 0.4),
            ("sim:1GiB@7.5", "", 0.05),
            ("cpu", "--dtype f32 --quantize int8", 0.6),
        ] {
            let error = case.error(&mut rig.load(device, case.folder().path(), flags));
            println!("case {index}, {} on {device} {flags}: {error}", case.model);
            assert!(
                error < tolerance,
                "case {index} on {device} {flags}: {error}"
            );
        }
    }
}

#[test]
fn llava_loads_under_the_names_of_each_version_of_transformers() {
    let rig = Rig::take();
    let case = rig::reference::<Reference>("vision.json").cases.remove(1);
    let tower = ("vision_tower.", "vision_tower.vision_model.");
    let inside = [
        ("language_model.lm_head", "lm_head"),
        ("language_model.model.", "model.language_model."),
        ("vision_tower.", "model.vision_tower.vision_model."),
        ("multi_modal", "model.multi_modal"),
    ];
    for renamings in [&[][..], &[tower], &inside] {
        let folder = case.folder();
        let path = folder.path().join("model.safetensors");
        let mut tensors = Tensor::read_safetensors(&path).unwrap();
        for (name, _) in &mut tensors {
            for (old, new) in renamings {
                *name = name.replace(old, new);
            }
        }
        Tensor::write_safetensors(&tensors, &path).unwrap();
        assert!(case.error(&mut rig.load("cpu", folder.path(), "--dtype f32")) < 1e-3);
        let spec = ModelSpec::read(folder.path()).unwrap();
        let headers = Headers::read(folder.path(), &spec).unwrap();
        let model = ResolvedModel::new(&spec, &headers).unwrap();
        assert_eq!(headers.unused_weights(&model), [""; 0]);
    }
}

fn engine(rig: &Rig, device: &str, flags: &str) -> (StandIn, Painter) {
    let load_flags = format!("--dtype f32 {flags}");
    let runner = rig.load(device, &rig::model("idefics3"), &load_flags);
    let painter = Painter::new(&runner);
    (StandIn::new(runner, flags), painter)
}

#[test]
fn a_step_encodes_one_tile_on_the_cpu_and_a_text_stream_moves_in_each() {
    let rig = Rig::take();
    let (mut stand_in, painter) = engine(&rig, "cpu", "");
    stand_in.add(job(1, 3, 40, Sampling::GREEDY));
    for picture in ["square.png", "wide.png"] {
        stand_in.add(painter.show(job(2, 5, 1, Sampling::GREEDY), picture));
    }
    for step in 1..=10 + 7 {
        stand_in.turns(1);
        assert_eq!(stand_in.report().counters.tiles, step);
        assert_eq!(stand_in.streams[0].sampled.len(), step as usize);
    }
    stand_in.finish();
    assert_eq!(stand_in.report().counters.tiles, 17);
    assert_eq!(painter.memory.used(), Bytes(0));
}

#[test]
fn the_prefix_cache_tells_images_apart_and_saves_their_encoding() {
    let rig = Rig::take();
    let (mut stand_in, painter) = engine(&rig, "cpu", "");
    // Both have 7 tiles, and the first page has only one position of the first.
    let mut ask = |picture, cached_tokens, tiles_so_far| {
        let shown = painter.show(job(1, 16, 8, Sampling::GREEDY), picture);
        let stream = stand_in.run([shown]).remove(0);
        assert_eq!(stream.cached, Some(Tokens(cached_tokens)), "{picture}");
        assert_eq!(stand_in.report().counters.tiles, tiles_so_far, "{picture}");
        stream.job.tokens
    };
    let first = ask("wide.png", 0, 7);
    let other = ask("tall.png", 0, 14);
    let again = ask("wide.png", 112, 15);
    assert_eq!(first, again);
    assert_ne!(first, other);
}

#[test]
fn preemption_changes_no_token_and_encodes_no_tile_again() {
    let rig = Rig::take();
    let outcomes = ["--kv-cache-tokens 320", ""].map(|flags| {
        let (mut stand_in, painter) = engine(&rig, "sim:1GiB", flags);
        let jobs = [(1, "wide.png"), (2, "tall.png")]
            .map(|(seed, picture)| painter.show(job(seed, 9, 190, Sampling::GREEDY), picture));
        let tokens = stand_in::tokens(stand_in.run(jobs));
        let report = stand_in.report();
        assert_eq!(report.preemptions > 0, !flags.is_empty());
        assert_eq!(report.counters.tiles, 14);
        tokens
    });
    assert_eq!(outcomes[0], outcomes[1]);
}

#[test]
fn a_tile_that_keeps_failing_costs_only_its_own_sequence() {
    let rig = Rig::take();
    let (mut stand_in, painter) = engine(&rig, "sim:1GiB", "");
    stand_in.add(job(1, 3, 20, Sampling::GREEDY));
    stand_in.add(painter.show(job(2, 5, 2, Sampling::GREEDY), "square.png"));
    stand_in.turns(1);
    for _ in 0..3 {
        let next = sim::counts().allocations;
        sim::fail_allocations(next..next + 1);
        stand_in.turns(1);
    }
    let streams = stand_in.finish();
    let handed_back: Vec<_> = streams.iter().map(|stream| stream.handed_back).collect();
    assert_eq!(handed_back, [0, 1]);
}

/// A random model with the tower of `vision`, whose tiles are `tile` pixels a side.
fn random_model(family: &str, tile: usize, mut vision: Value, text: &Value) -> TempDir {
    vision["image_size"] = tile.into();
    let config = json!({
        "model_type": family,
        "image_token_id": 99,
        "vision_config": vision,
        "text_config": text,
    });
    let folder = rig::with_random_weights(&config);
    let settings = json!({"size": tile, "crop_size": tile, "max_image_size": tile});
    let path = folder.path().join("preprocessor_config.json");
    fs::write(path, settings.to_string()).unwrap();
    folder
}

#[test]
fn a_tile_takes_what_the_plan_says() {
    let rig = Rig::take();
    for seed in 0..40 {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let heads = rng.random_range(1..5);
        let patch = rng.random_range(2..17);
        let side = 2 * rng.random_range(2..17);
        let vision = json!({
            "hidden_size": heads * rng.random_range(8..80),
            "num_attention_heads": heads,
            "patch_size": patch,
            "intermediate_size": rng.random_range(8..1500),
            "num_hidden_layers": 2,
        });
        let text = json!({
            "vocab_size": 100,
            "hidden_size": 16 * rng.random_range(1..40),
            "num_attention_heads": 2,
            "intermediate_size": 8,
            "num_hidden_layers": 1,
        });
        let tile = side * patch + rng.random_range(0..patch);
        let family = ["llava", "idefics3"][seed as usize % 2];
        let folder = random_model(family, tile, vision.clone(), &text);
        let flags = ["", "--dtype f32"].choose(rng).unwrap();
        let load_flags = format!("{flags} --kv-cache-tokens 256");
        let runner = rig.load("sim:1GiB", folder.path(), &load_flags);
        let planned = tile_workspace(&runner.model, &runner.target);
        let measured = runner
            .device
            .clone()
            .temporaries_of(|| runner.encode(&vec![0; 3 * tile * tile]).map(drop));
        let ratio = measured.unwrap().0 as f64 / planned.0 as f64;
        assert!(
            (0.8..=1.0).contains(&ratio),
            "seed {seed}: {ratio} of {planned}; {vision} {text} {tile} {flags}"
        );
        let weights = shim::card_memory(0).unwrap().allocated as f64 / runner.plan.weights.0 as f64;
        assert!(
            (0.98..1.1).contains(&weights),
            "seed {seed}: {weights} of the planned weights"
        );
    }
}

#[test]
fn workspace_grows_no_faster_than_the_prompt_from_512_to_8192_tokens() {
    let rig = Rig::take();
    let vision = json!({
        "hidden_size": 32,
        "num_attention_heads": 2,
        "patch_size": 2,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
    });
    let text = json!({
        "vocab_size": 100, "hidden_size": 128, "num_attention_heads": 4, "intermediate_size": 256,
        "num_hidden_layers": 1, "max_position_embeddings": 9000,
    });
    let folder = random_model("llava", 32, vision, &text);
    for device in ["sim:1GiB", "sim:1GiB@7.5"] {
        let runner = rig.load(device, folder.path(), "--kv-cache-tokens 9000");
        let painter = Painter::new(&runner);
        let planned = runner.plan.workspace().0;
        let mut stand_in = StandIn::new(runner, "");
        // The pool grows to its full size now, so that no later peak is its doing.
        for seed in 0..3 {
            stand_in.add(job(seed, 2000, 1, Sampling::GREEDY));
        }
        stand_in.finish();
        let peaks = [512, 1024, 2048, 4096, 8192].map(|length| {
            shim::reset_peaks(0).unwrap();
            let before = shim::card_memory(0).unwrap().allocated;
            let text_job = job(length, length - 256, 1, Sampling::GREEDY);
            stand_in.run([painter.show(text_job, "wide.png")]);
            shim::card_memory(0).unwrap().peak_allocated - before
        });
        println!("{device}: {:?}", peaks.map(|peak| Bytes(peak).to_string()));
        for pair in peaks.windows(2) {
            assert!(pair[1] <= 2 * pair[0], "{peaks:?}");
            assert!(pair[1] <= planned, "{peaks:?}");
        }
        assert!(
            peaks[4] <= peaks[2] + peaks[2] / 20,
            "past one step's tokens the workspace does not grow at all: {peaks:?}"
        );
    }
}
