//! The promises about memory, tried with the real engine and a small model.

use std::{
    iter,
    num::NonZeroUsize,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use plimsoll_plan::{MemoryPlan, options::EngineOptions};
use plimsoll_proto::MAX_LOGPROBS;
use plimsoll_units::Bytes;
use serde_json::json;
use tch::{Kind, Tensor};
use tokio::sync::mpsc::Receiver;

use super::{Report, write_random_model};
use crate::{
    Error,
    device::{
        Device, outside_the_allocator,
        shim::{self, CardMemory},
    },
    engine::{
        Client, Engine, Event, Lease,
        job::{Job, Progress},
        sampling::Sampling,
        start,
    },
};

const VOCABULARY: usize = 32_000;
const CONTEXT: usize = 4096;
const IDLE: Duration = Duration::from_secs(3600);
/// A few small tensors, which libtorch may make once and keep.
const KEPT: Bytes = Bytes::mib(2);

pub fn check(device: Device, mut options: EngineOptions, report: &mut Report) -> Result<()> {
    options.idle_unload = Some(IDLE);
    options.max_gap = IDLE;
    options.idle_release = IDLE / 4;
    options.plan.kv_cache_tokens = NonZeroUsize::new(4 * CONTEXT);
    let mut patient = match Patient::load(device, &options) {
        Ok(patient) => patient,
        Err(error) => return report.note("loading a model", Err(error)),
    };
    report.note("plan", patient.stays_within_its_plan())?;
    report.note("out of memory", patient.recovers())?;
    report.note("memory goes back", patient.gives_memory_back())
}

struct Patient {
    engine: Engine,
    device: Device,
    backend: String,
    plan: MemoryPlan,
    /// What the start-up probe added to the plan.
    surplus: Bytes,
    /// The GPU's memory before the model was loaded.
    empty: CardMemory,
    _folder: tempfile::TempDir,
}

fn job(seed: usize, prompt: usize, output: usize) -> Job {
    let ids = (0..prompt).map(|at| ((seed * 7919 + at * 31) % VOCABULARY) as u32);
    Job::plain(ids.collect(), output, VOCABULARY)
}

impl Patient {
    fn load(device: Device, options: &EngineOptions) -> Result<Self> {
        let folder = tempfile::tempdir().context("cannot make a temporary folder")?;
        let config = json!({
            "model_type": "llama", "vocab_size": VOCABULARY, "max_position_embeddings": CONTEXT,
            "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2,
            "num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-5,
            "tie_word_embeddings": false,
        });
        write_random_model(&config, folder.path())?;
        device.release_cached()?;
        let empty = shim::card_memory(0)?;
        let runner = start::load(device, folder.path(), &options.plan)?;
        let device = runner.device.clone();
        let backend = runner.backend_name();
        let plan = runner.plan.clone();
        let surplus = runner.measured.surplus;
        let engine = Engine::new(runner, options, Instant::now())?;
        Ok(Self {
            engine,
            device,
            backend,
            plan,
            surplus,
            empty,
            _folder: folder,
        })
    }

    fn begin(&mut self, jobs: impl IntoIterator<Item = Job>) -> Result<Vec<Receiver<Event>>> {
        let mut arrivals = Vec::new();
        let mut streams = Vec::new();
        for job in jobs {
            let (client, events) = Client::new(&job, Lease(0), None);
            arrivals.push((job, client));
            streams.push(events);
        }
        self.engine.turn(arrivals, Instant::now())?;
        Ok(streams)
    }

    /// The tokens of all the streams, one after another.
    fn finish(&mut self, streams: Vec<Receiver<Event>>) -> Result<Vec<u32>> {
        while !self.engine.report().leases.is_empty() {
            self.engine.turn([], Instant::now())?;
        }
        let mut tokens = Vec::new();
        for mut stream in streams {
            while let Ok(event) = stream.try_recv() {
                match event {
                    Event::Accepted => {}
                    Event::Progress(Progress::Generated(sampled, _), _) => {
                        tokens.push(sampled.token)
                    }
                    other => bail!("a stream ended with {other:?}"),
                }
            }
        }
        Ok(tokens)
    }

    fn run(&mut self, jobs: impl IntoIterator<Item = Job>) -> Result<Vec<u32>> {
        let streams = self.begin(jobs)?;
        self.finish(streams)
    }

    fn stays_within_its_plan(&mut self) -> Result<String> {
        let sampling = Sampling {
            temperature: 1.0,
            top_p: 0.9,
            ..Sampling::GREEDY
        };
        let costly = |job| Job {
            sampling,
            logprobs: Some(MAX_LOGPROBS),
            ..job
        };
        let prompts = iter::repeat_n(20, 15).chain([CONTEXT - 8]);
        let jobs = prompts
            .enumerate()
            .map(|(seed, prompt)| costly(job(seed, prompt, 8)));
        self.run(jobs)?;
        self.engine.turn([], Instant::now())?;
        let state = self.engine.report();
        let backend = &self.backend;
        let surplus = self.surplus;
        // The worker's own peak takes the context as fixed, but the driver loads kernels as they
        // are needed.
        let before = outside_the_allocator(&self.empty);
        let after = outside_the_allocator(&shim::card_memory(0)?);
        let peak = state.usage.peak + after.saturating_sub(before);
        let planned = self.plan.peak();
        let found = format!(
            "16 streams on backend {backend} peaked at {peak}, against {planned} planned, of \
             which the probe added {surplus}; the context and other processes went from {before} \
             to {after}"
        );
        let failures = state.counters.oom_recoveries;
        ensure!(
            peak <= planned && failures == 0,
            "{found}; {failures} allocations failed"
        );
        Ok(found)
    }

    fn recovers(&mut self) -> Result<String> {
        // The prompt fills no page, so the second run computes just what the first did.
        let expected = self.run([job(100, 10, 16)])?;
        // A running stream allocates nothing, so the workspace and the cache are given back first.
        for later in [Duration::ZERO, IDLE / 2] {
            self.engine.turn([], Instant::now() + later)?;
        }
        let before = self.engine.report().counters.oom_recoveries;
        let ballast = self.take_all_memory()?;
        let streams = self.begin([job(100, 10, 16)])?;
        drop(ballast);
        let tokens = self.finish(streams)?;
        ensure!(
            self.engine.report().counters.oom_recoveries > before,
            "a step ran with no memory left"
        );
        ensure!(
            tokens == expected,
            "the stream gave {tokens:?} in place of {expected:?}"
        );
        Ok("a step found no memory left, and its stream went on with the same tokens".to_owned())
    }

    fn take_all_memory(&self) -> Result<Vec<Tensor>> {
        let mut ballast = Vec::new();
        let mut size = 1 << 28;
        while size >= 512 {
            match Tensor::f_empty([size], (Kind::Uint8, self.device.torch())).map_err(Error::from) {
                Ok(tensor) => ballast.push(tensor),
                Err(Error::OutOfMemory(_)) => size /= 2,
                Err(error) => {
                    return Err(error)
                        .context("an allocation failed in a way that is not recognised");
                }
            }
        }
        Ok(ballast)
    }

    fn gives_memory_back(&mut self) -> Result<String> {
        self.run([job(200, 1000, 4)])?;
        self.device.release_cached()?;
        let state = self.engine.report();
        let busy = shim::card_memory(0)?;
        for later in [Duration::ZERO, 2 * IDLE] {
            self.engine.turn([], Instant::now() + later)?;
        }
        let idle = shim::card_memory(0)?;
        let returned = Bytes(idle.free.saturating_sub(busy.free));
        let held = state.weights + state.kv_cache;
        let kept = Bytes(idle.allocated.saturating_sub(self.empty.allocated));
        let found = format!(
            "the driver got {returned} back, for {held} of weights and cache; tensors keep {kept}"
        );
        ensure!(kept <= KEPT, found);
        // The driver counts in pages of up to 20 MiB.
        ensure!(
            returned * 2 >= held,
            "{found}; if another process uses the card, try without it"
        );
        Ok(found)
    }
}
