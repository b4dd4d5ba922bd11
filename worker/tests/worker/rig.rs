//! Devices and models for tests.

use std::{
    fs, mem,
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, Once},
};

use plimsoll_model::lora::Adapter;
use plimsoll_plan::{device::SimKernels, options::EngineOptions};
use plimsoll_units::{Bytes, Pages, Tokens};
use plimsoll_worker::{
    batch::Chunk,
    device::{Device, sim},
    doctor::write_random_model,
    engine::{job::Job, runner::Runner, sampling::Sampling, start},
    memory::{BlockTable, PageId, PageMoves, StatePages},
};
use proptest::test_runner::{Config, RngSeed};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tempfile::TempDir;

/// The use of libtorch. A process has one simulated GPU, so tests take turns.
pub struct Rig {
    _turn: MutexGuard<'static, ()>,
}

impl Rig {
    pub fn take() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        static SIMULATOR: Once = Once::new();
        let rig = Self {
            _turn: TURN.lock().unwrap_or_else(|poisoned| poisoned.into_inner()),
        };
        // The simulator must be there before libtorch is first used.
        SIMULATOR.call_once(|| _ = rig.device("sim:1GiB"));
        sim::set_neighbour(Bytes(0));
        plimsoll_worker::threads::set_count(2);
        rig
    }

    pub fn device(&self, name: &str) -> Device {
        Device::open(name.parse().unwrap(), &options("")).unwrap()
    }

    pub fn try_load(&self, device: &str, folder: &Path, flags: &str) -> anyhow::Result<Runner> {
        self.try_load_adapted(device, folder, Vec::new(), flags)
    }

    pub fn try_load_adapted(
        &self,
        device: &str,
        folder: &Path,
        adapters: Vec<Adapter>,
        flags: &str,
    ) -> anyhow::Result<Runner> {
        let options = options(flags);
        let mut device = Device::open(device.parse().unwrap(), &options)?;
        // Comparing the references with themselves would only take time.
        device.skips_self_check = options.sim_kernels == SimKernels::Reference;
        let mut runner = start::open(device, folder, adapters, &options.plan)?;
        start::load_and_measure(&mut runner, &|_| Ok(()))?;
        Ok(runner)
    }

    pub fn load(&self, device: &str, folder: &Path, flags: &str) -> Runner {
        self.try_load(device, folder, flags).unwrap()
    }
}

/// `flags` are those of `plimsoll-worker`. A later one overrides an earlier one. Nothing is
/// offloaded, and no step is shortened, unless they ask for it.
pub fn options(flags: &str) -> EngineOptions {
    #[derive(clap::Parser)]
    #[command(args_override_self = true)]
    struct Flags {
        #[command(flatten)]
        options: EngineOptions,
    }
    let defaults = ["worker", "--offload=never", "--max-gap=1h"];
    let arguments = defaults.into_iter().chain(flags.split_whitespace());
    <Flags as clap::Parser>::parse_from(arguments).options
}

/// The device and the flags of the cpu backend, the portable one, and the CUDA kernels.
pub const BACKENDS: [(&str, &str); 3] = [
    ("cpu", "--dtype f32"),
    ("sim:1GiB", "--dtype f32"),
    ("sim:1GiB", "--dtype f16"),
];

/// Sampling that makes every allocation that sampling can.
pub const COSTLIEST: Sampling = Sampling {
    temperature: 1.0,
    top_k: 50,
    top_p: 0.9,
    min_p: 0.01,
    seed: 1,
};

/// A greedy job for `tiny` that only continues a prompt.
pub fn plain_job(tokens: Vec<u32>, output: usize) -> Job {
    Job::plain(tokens, output, 259)
}

pub fn seeded(cases: u32) -> Config {
    Config {
        rng_seed: RngSeed::Fixed(1),
        cases,
        failure_persistence: None,
        ..Config::default()
    }
}

pub fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests")
}

pub fn model(name: &str) -> PathBuf {
    fixtures().join("models").join(name)
}

pub fn reference<T: DeserializeOwned>(name: &str) -> T {
    serde_json::from_slice(&fs::read(fixtures().join("references").join(name)).unwrap()).unwrap()
}

/// A copy of a model with one key of `config.json` replaced.
pub fn model_with(name: &str, key: &str, value: Value) -> TempDir {
    let copy = TempDir::new().unwrap();
    for entry in fs::read_dir(model(name)).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), copy.path().join(entry.file_name())).unwrap();
    }
    let path = copy.path().join("config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    config[key] = value;
    fs::write(path, config.to_string()).unwrap();
    copy
}

/// `tiny`'s config with these keys replaced, and random weights to match.
pub fn random_model(keys: &Value) -> TempDir {
    let file = fs::read(model("tiny").join("config.json")).unwrap();
    let mut config: Value = serde_json::from_slice(&file).unwrap();
    config["num_key_value_heads"] = Value::Null;
    for (key, value) in keys.as_object().unwrap() {
        config[key] = value.clone();
    }
    with_random_weights(&config)
}

/// The config of a test model's text, with these keys replaced, and random weights to match.
pub fn resized_model(name: &str, keys: &Value) -> TempDir {
    let file = fs::read(model(name).join("config.json")).unwrap();
    let whole: Value = serde_json::from_slice(&file).unwrap();
    let mut config = whole.get("text_config").unwrap_or(&whole).clone();
    for (key, value) in keys.as_object().unwrap() {
        config[key] = value.clone();
    }
    with_random_weights(&config)
}

pub fn with_random_weights(config: &Value) -> TempDir {
    let folder = TempDir::new().unwrap();
    write_random_model(config, folder.path()).unwrap();
    folder
}

/// Block tables for sequences that span these numbers of pages, each with a table in every cache
/// group. Pages are dealt out in turn, so that no table's pages are neighbours.
pub fn interleaved_tables(runner: &Runner, spans: &[Pages]) -> Vec<Vec<BlockTable>> {
    let specs = runner.plan.cache_groups.specs();
    let mut pages = vec![vec![Vec::new(); specs.len()]; spans.len()];
    let mut free_pages = (0..).map(PageId);
    for number in 0..spans.iter().max().unwrap().0 {
        for (groups, span) in pages.iter_mut().zip(spans) {
            if number < span.0 {
                for table in groups {
                    table.extend(free_pages.next());
                }
            }
        }
    }
    let tables = |groups: Vec<Vec<PageId>>| {
        let groups = specs.iter().zip(groups);
        groups
            .map(|(&spec, pages)| BlockTable::new(spec, pages))
            .collect()
    };
    pages.into_iter().map(tables).collect()
}

/// Gives the KV cache room for sequences of these lengths, and returns their block tables.
pub fn allocate(runner: &mut Runner, lengths: &[usize]) -> Vec<Vec<BlockTable>> {
    let span = |&length| runner.plan.page_size.pages_for(Tokens(length));
    let spans: Vec<Pages> = lengths.iter().map(span).collect();
    let total = spans.iter().copied().sum::<Pages>() * runner.plan.cache_groups.num_groups();
    runner.resize_cache(&PageMoves::new(), total).unwrap();
    interleaved_tables(runner, &spans)
}

/// Adds two copies of recurrent state for each sequence to the KV cache, and returns their pages.
fn allocate_states(runner: &mut Runner, sequences: usize) -> Vec<(Vec<PageId>, Vec<PageId>)> {
    let first = runner.cache().pages();
    let pages_each = runner.plan.cache_groups.state().pages();
    runner
        .resize_cache(&PageMoves::new(), first + pages_each * 2 * sequences)
        .unwrap();
    let mut free_pages = (first.0..).map(PageId::at);
    let mut copy = || free_pages.by_ref().take(pages_each.0).collect();
    (0..sequences).map(|_| (copy(), copy())).collect()
}

/// Feeds each (prompt, continuation) through the model, all in the same steps: prompts in chunks
/// and continuations token by token. Calls `see(sequence, n, logits)` with the logits from which
/// the continuation's `n`th token would have been sampled.
pub fn teach(
    runner: &mut Runner,
    sequences: &[(&[u32], &[u32])],
    mut see: impl FnMut(usize, usize, &[f32]),
) {
    let mut max_chunk = 200;
    if runner.backend_name().starts_with("cuda") {
        // The cuda backend's workspace holds no more than the planned step.
        max_chunk = max_chunk.min(runner.plan.step().tokens.0 / sequences.len());
    }
    let inputs: Vec<_> = sequences
        .iter()
        .map(|(prompt, rest)| [prompt, &rest[..rest.len() - 1]].concat())
        .collect();
    let lengths: Vec<_> = inputs.iter().map(Vec::len).collect();
    let tables = allocate(runner, &lengths);
    let vocabulary = runner.model.vocab_size;
    let mut states = allocate_states(runner, inputs.len());
    let long_rope_after = runner.model.long_rope_after();

    let mut num_computed = vec![0; inputs.len()];
    while num_computed != lengths {
        let mut chunks = Vec::new();
        let mut owners = Vec::new();
        for (index, input) in inputs.iter().enumerate() {
            let start = num_computed[index];
            if start == input.len() {
                continue;
            }
            let prompt = sequences[index].0.len();
            let end = prompt.min(start + max_chunk).max(start + 1);
            chunks.push(Chunk {
                tokens: &input[start..end],
                start,
                block_tables: &tables[index],
                logit_rows: usize::from(end >= prompt),
                state: StatePages {
                    source: &states[index].0,
                    target: &states[index].1,
                },
                has_long_rope: long_rope_after.is_some_and(|after| prompt > after.0),
                ..Chunk::default()
            });
            if end >= prompt {
                owners.push((index, end - prompt));
            }
            num_computed[index] = end;
        }
        let logits = runner.logits(&chunks).unwrap();
        assert_eq!(logits.len(), owners.len() * vocabulary);
        for ((index, n), row) in owners.into_iter().zip(logits.chunks(vocabulary)) {
            see(index, n, row);
        }
        for (source, target) in &mut states {
            mem::swap(source, target);
        }
    }
}
