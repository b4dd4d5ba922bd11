//! The batcher, driven by a stand-in model that reads its context back through the page tables.

use std::collections::HashMap;

use plimsoll_plan::units::{PageSize, Pages, Tokens};
use plimsoll_worker::{
    batch::Chunk,
    engine::{
        batcher::{Batcher, Job, Progress},
        sampling::Sampling,
    },
};
use proptest::{collection::vec, prelude::*};

use crate::rig::seeded;

const PAGE: usize = 4;

fn next_token(context: &[u32]) -> u32 {
    context.iter().fold(7_u32, |hash, token| hash.wrapping_mul(31).wrapping_add(*token)) % 1000
}

/// A cache of token ids. A page with two owners, or a chunk that skips a token, changes the output.
#[derive(Default)]
struct Model(HashMap<(u32, usize), u32>);

impl Model {
    fn run(&mut self, chunks: &[Chunk]) -> Vec<Option<u32>> {
        let slot = |chunk: &Chunk, position: usize| (chunk.pages[position / PAGE].0, position % PAGE);
        for chunk in chunks {
            self.0
                .extend(chunk.tokens.iter().zip(chunk.start..).map(|(token, at)| (slot(chunk, at), *token)));
        }
        let context = |chunk: &Chunk| {
            (0..chunk.start + chunk.tokens.len()).map(|at| self.0[&slot(chunk, at)]).collect::<Vec<_>>()
        };
        chunks
            .iter()
            .filter(|chunk| chunk.wants_logits)
            .map(|chunk| Some(next_token(&context(chunk))))
            .collect()
    }
}

fn job(id: usize, prompt: usize, output: usize) -> Job {
    let tokens = (0..prompt).map(|at| (id * 37 + at) as u32).collect();
    Job { tokens, max_length: Tokens(prompt + output), stop_tokens: Vec::new(), sampling: Sampling::GREEDY }
}

fn batcher(pages: usize, sequences: usize) -> Batcher<usize> {
    Batcher::new(Pages(pages), PageSize::new(PAGE).unwrap(), sequences)
}

#[derive(Debug, Clone)]
enum Move {
    Offer {
        prompt: usize,
        output: usize,
    },
    Cancel(usize),
    Step,
    /// The model runs, but the step is not committed.
    FailedStep,
}

fn moves() -> impl Strategy<Value = Vec<Move>> {
    let offer = (1..40_usize, 1..40_usize).prop_map(|(prompt, output)| Move::Offer { prompt, output });
    vec(
        prop_oneof![4 => offer, 1 => (0..40_usize).prop_map(Move::Cancel), 10 => Just(Move::Step), 1 => Just(Move::FailedStep)],
        0..150,
    )
}

struct World {
    batcher: Batcher<usize>,
    model: Model,
    budget: Tokens,
    /// Each job as it has grown, or `None` if it was cancelled.
    jobs: Vec<Option<Job>>,
}

impl World {
    fn step(&mut self, succeeds: bool) {
        let step = self.batcher.schedule(self.budget);
        assert!(step.tokens() <= self.budget);
        assert_eq!(step.tokens() == Tokens(0), self.batcher.is_idle(), "a step must make progress");
        let picks = self.model.run(&self.batcher.work(&step).0);
        if succeeds {
            self.batcher.commit(step, picks, |&id, progress| {
                let job = self.jobs[id].as_mut().unwrap();
                let token = next_token(&job.tokens);
                job.tokens.push(token);
                let is_last = Tokens(job.tokens.len()) == job.max_length;
                assert_eq!(
                    progress,
                    if is_last { Progress::LastToken(token) } else { Progress::Token(token) }
                );
            });
        }
    }
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn every_admitted_sequence_finishes_right_and_no_page_leaks(
        pages in 1..30_usize, sequences in 1..8_usize, budget in 1..30_usize, moves in moves(),
    ) {
        let mut world = World { batcher: batcher(pages, sequences), model: Model::default(), budget: Tokens(budget), jobs: Vec::new() };
        for next in moves {
            match next {
                Move::Offer { prompt, output } => {
                    let prompt = prompt.min(pages * PAGE - 1);
                    let job = job(world.jobs.len(), prompt, output.min(pages * PAGE - prompt));
                    prop_assert!(world.batcher.has_room_for(&job) || !world.batcher.is_idle());
                    if world.batcher.has_room_for(&job) {
                        world.batcher.admit(job.clone(), world.jobs.len());
                        world.jobs.push(Some(job));
                    }
                }
                Move::Cancel(id) => {
                    world.batcher.retain(|&client| client != id);
                    world.jobs.get_mut(id).map(Option::take);
                }
                Move::Step => world.step(true),
                Move::FailedStep => world.step(false),
            }
            prop_assert!(world.batcher.clients().len() <= sequences);
        }
        for _ in 0..10_000 {
            if !world.batcher.is_idle() {
                world.step(true);
            }
        }
        prop_assert!(world.jobs.iter().flatten().all(|job| Tokens(job.tokens.len()) == job.max_length));
        prop_assert_eq!(world.batcher.pool().free(), Pages(pages));
    }
}

fn world(pages: usize, budget: usize, jobs: &[(usize, usize)]) -> World {
    let mut world = World {
        batcher: batcher(pages, 8),
        model: Model::default(),
        budget: Tokens(budget),
        jobs: Vec::new(),
    };
    for (id, &(prompt, output)) in jobs.iter().enumerate() {
        assert!(world.batcher.has_room_for(&job(id, prompt, output)));
        world.batcher.admit(job(id, prompt, output), id);
        world.jobs.push(Some(job(id, prompt, output)));
    }
    world
}

fn length(world: &World, id: usize) -> usize {
    world.jobs[id].as_ref().unwrap().tokens.len()
}

#[test]
fn the_oldest_sequence_gets_a_token_every_step_under_pressure() {
    let mut world = world(10, 16, &[(2, 38); 5]);
    for step in 1..=38 {
        world.step(true);
        assert_eq!(length(&world, 0), 2 + step);
    }
    assert!(world.batcher.preemptions() >= 4);
}

#[test]
fn a_long_prompt_is_chunked_and_does_not_stall_a_running_stream() {
    let mut world = world(100, 10, &[(1, 50), (90, 1)]);
    for step in 1..=10 {
        assert_eq!(length(&world, 1), 90);
        world.step(true);
        assert_eq!(length(&world, 0), 1 + step);
    }
    assert_eq!(length(&world, 1), 91);
}
