//! A stand-in scheduler: drives an engine in virtual time, and offers again what is handed back.

use std::time::{Duration, Instant};

use plimsoll_units::{Bytes, Pages, Tokens};
use plimsoll_worker::engine::{
    Client, DeclineReason, Engine, Event, Lease, Report,
    job::{Job, Progress},
    runner::Runner,
    sampling::{Penalties, SampledToken, Sampling},
};
use tokio::sync::mpsc::Receiver;

use crate::rig;

const TURN: Duration = Duration::from_millis(100);

pub struct Stream {
    /// Its tokens grow as they are generated.
    pub job: Job,
    /// The scores of its prompt, if it asked for them, and then of its output.
    pub sampled: Vec<SampledToken>,
    pub pooled: Option<Vec<f32>>,
    pub cached: Option<Tokens>,
    pub handed_back: usize,
    /// Why it was last declined or handed back.
    pub declined: Option<DeclineReason>,
    /// Unless a test sets this, an overflow fails it.
    pub may_overflow: bool,
    pub has_overflowed: bool,
    accepted: bool,
    events: Option<Receiver<Event>>,
}

impl Stream {
    fn is_done(&self) -> bool {
        let is_full = Tokens(self.job.tokens.len()) == self.job.max_length;
        self.has_overflowed || self.pooled.is_some() || is_full
    }

    fn next_event(&mut self) -> Option<Event> {
        self.events.as_mut()?.try_recv().ok()
    }

    fn read_events(&mut self) {
        while let Some(event) = self.next_event() {
            match event {
                Event::Accepted => self.accepted = true,
                Event::Declined(reason) => {
                    self.declined = Some(reason);
                    if self.accepted {
                        self.handed_back += 1;
                    }
                    self.accepted = false;
                    self.events = None;
                }
                Event::Progress(Progress::Scored(sampled), _) => {
                    self.job.unscored -= 1;
                    self.sampled.push(sampled);
                }
                Event::Progress(Progress::Generated(sampled, _), cached) => {
                    self.job.tokens.push(sampled.token);
                    self.sampled.push(sampled);
                    self.cached.get_or_insert(cached);
                }
                Event::Progress(Progress::Pooled(vector), cached) => {
                    self.pooled = Some(vector);
                    self.cached = Some(cached);
                }
                Event::Progress(Progress::NonFiniteLogits, _) if self.may_overflow => {
                    self.has_overflowed = true;
                }
                other => panic!("{other:?}"),
            }
        }
    }
}

pub struct StandIn {
    engine: Engine,
    now: Instant,
    pub streams: Vec<Stream>,
}

/// Prompts with different seeds share no page.
pub fn job(seed: usize, prompt: usize, output: usize, sampling: Sampling) -> Job {
    let tokens = (0..prompt)
        .map(|at| ((seed + at * (1 + seed / 97) + at * at) % 97) as u32)
        .collect();
    Job {
        sampling,
        ..rig::plain_job(tokens, output)
    }
}

/// The same job with penalties, a bias, a mask and log-probabilities, and with the last `scored`
/// tokens of its prompt scored.
pub fn steered(job: Job, vocabulary: usize, scored: usize) -> Job {
    Job {
        penalties: Penalties {
            repetition: 1.3,
            presence: 0.5,
            frequency: 0.25,
        },
        biases: vec![(7, 1.5)],
        stop_tokens: vec![2],
        min_length: job.max_length,
        logprobs: Some(20),
        unscored: scored.min(job.tokens.len() - 1),
        vocabulary,
        ..job
    }
}

impl StandIn {
    pub fn new(runner: Runner, flags: &str) -> Self {
        let now = Instant::now();
        Self {
            engine: Engine::new(runner, &rig::options(flags), now).unwrap(),
            now,
            streams: Vec::new(),
        }
    }

    pub fn add(&mut self, job: Job) {
        self.streams.push(Stream {
            job,
            sampled: Vec::new(),
            pooled: None,
            cached: None,
            handed_back: 0,
            declined: None,
            may_overflow: false,
            has_overflowed: false,
            accepted: false,
            events: None,
        });
    }

    pub fn try_turn(&mut self) -> plimsoll_worker::Result<()> {
        self.turn_after(TURN)
    }

    pub fn turn_after(&mut self, time: Duration) -> plimsoll_worker::Result<()> {
        self.now += time;
        let waiting = self
            .streams
            .iter_mut()
            .filter(|stream| stream.events.is_none() && !stream.is_done());
        let offers = waiting.map(|stream| {
            let (client, events) = Client::new(&stream.job, Lease(0), None);
            stream.events = Some(events);
            (stream.job.clone(), client)
        });
        self.engine.turn(offers, self.now)?;
        for stream in &mut self.streams {
            stream.read_events();
        }
        Ok(())
    }

    pub fn turns(&mut self, count: usize) {
        for _ in 0..count {
            self.try_turn().unwrap();
        }
    }

    /// Runs every stream to its end, and takes them.
    pub fn finish(&mut self) -> Vec<Stream> {
        for _ in 0..100_000 {
            if self.streams.iter().all(Stream::is_done) {
                assert_eq!(self.report().held_pages, Pages(0));
                return std::mem::take(&mut self.streams);
            }
            self.turns(1);
        }
        panic!("the streams never finished");
    }

    pub fn run(&mut self, jobs: impl IntoIterator<Item = Job>) -> Vec<Stream> {
        for job in jobs {
            self.add(job);
        }
        self.finish()
    }

    pub fn wait(&mut self, time: Duration) -> Report {
        self.turns(1);
        self.now += time;
        self.turns(1);
        self.report()
    }

    /// Waits until the KV cache has gone back.
    pub fn go_idle(&mut self) -> Report {
        let report = self.wait(Duration::from_secs(300));
        assert_eq!(report.kv_cache, Bytes(0));
        report
    }

    pub fn report(&mut self) -> Report {
        self.engine.report()
    }
}

pub fn tokens(streams: Vec<Stream>) -> Vec<Vec<u32>> {
    streams
        .into_iter()
        .map(|stream| stream.job.tokens)
        .collect()
}
