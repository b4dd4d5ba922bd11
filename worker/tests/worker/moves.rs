//! Weights that move between the simulated GPU and the host while streams run.

use std::time::Duration;

use plimsoll_plan::{MemoryPlan, WorkerPlan};
use plimsoll_testing::{quick_or_full, sample};
use plimsoll_units::{Bytes, Tokens};
use plimsoll_worker::{
    device::{shim, sim},
    engine::{Report, job::Job, sampling::Sampling},
};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use serde_json::json;
use tempfile::TempDir;

use crate::{
    rig::{self, Rig},
    stand_in::{self, StandIn, job},
};

const CARD: Bytes = Bytes::mib(1024);
const MOVING: &str = "--dtype f32 --offload auto";
/// Weights wait no longer than this before they return.
const LONGEST_WAIT: Duration = Duration::from_secs(32);

/// A worker lets a neighbour have half of its margin, 32 MiB, before anything moves. So each of
/// these models has more than that to move, in parts that are no smaller than the allocator's 2 MiB.
fn dense() -> TempDir {
    rig::random_model(&json!({
        "num_hidden_layers": 3, "head_dim": 256, "intermediate_size": 16_384,
        "max_position_embeddings": 1024, "tie_word_embeddings": false,
    }))
}

fn with_experts() -> TempDir {
    let keys = json!({
        "moe_intermediate_size": 3072, "num_experts": 8, "num_local_experts": 8, "head_dim": 256,
    });
    rig::resized_model("qwen3_moe", &keys)
}

fn hybrid() -> TempDir {
    let keys = json!({"intermediate_size": 12_288, "head_dim": 256, "linear_value_head_dim": 128});
    rig::resized_model("qwen3_5", &keys)
}

fn greedy(seed: usize, prompt: usize, output: usize) -> Job {
    job(seed, prompt, output, Sampling::GREEDY)
}

/// A worker on a card that it shares.
struct Shared {
    stand_in: StandIn,
    plans: WorkerPlan,
}

impl Shared {
    fn start(rig: &Rig, folder: &TempDir, flags: &str) -> Self {
        let runner = rig.load(&format!("sim:{}", CARD.0), folder.path(), flags);
        Self {
            plans: runner.plans.clone(),
            stand_in: StandIn::new(runner, ""),
        }
    }

    fn deepest(&self) -> &MemoryPlan {
        self.plans.levels().last().unwrap()
    }

    /// What a neighbour may take and leave the least with which this plan runs. The worker may use
    /// half of its margin, so that is included.
    fn room_beside(&self, plan: &MemoryPlan) -> Bytes {
        let sizes: Vec<_> = (0..CARD.0 >> 16).map(|size| Bytes(size << 16)).collect();
        let too_small = |&free: &Bytes| plan.allowance(&[free]).pages < self.plans.least_pages;
        let least = sizes[sizes.partition_point(too_small)];
        let ours = plan.memory.overhead + least.saturating_sub(plan.margin / 2);
        CARD.saturating_sub(ours)
    }

    fn leave_room_for(&self, plan: &MemoryPlan) {
        sim::set_neighbour(self.room_beside(plan));
    }

    /// Takes the worker to this plan whatever its streams need. For that, the neighbour takes the
    /// rest of the margin for a while.
    fn force(&mut self, plan: &MemoryPlan) {
        sim::set_neighbour(self.room_beside(plan) + plan.margin / 2);
        self.turn_until_level(plan.placement.level());
        self.leave_room_for(plan);
    }

    /// Turns until the level of offload is this. The time that weights wait passes at once.
    fn turn_until_level(&mut self, level: usize) {
        for _ in 0..200 {
            if level_of(&self.stand_in.report()) == level {
                return;
            }
            self.stand_in.turn_after(LONGEST_WAIT).unwrap();
        }
        panic!(
            "level {level} was never reached: {:?}",
            self.stand_in.report()
        );
    }
}

fn level_of(report: &Report) -> usize {
    report.placement.level()
}

fn assert_unchanged_beside_a_neighbour(folder: &TempDir) {
    let rig = Rig::take();
    let jobs = || [greedy(1, 40, 150), greedy(2, 5, 30)];
    let alone = Shared::start(&rig, folder, MOVING).stand_in.run(jobs());
    let expected = stand_in::tokens(alone);

    let mut worker = Shared::start(&rig, folder, MOVING);
    let idle = worker.stand_in.report();
    let deepest = worker.deepest().clone();
    assert!(deepest.placement.whole_layers_on_host() > 0);
    let rng = &mut SmallRng::seed_from_u64(1);
    let mut squeezes = 0;
    while squeezes < quick_or_full(10, 50) {
        for job in jobs() {
            worker.stand_in.add(job);
        }
        while worker.stand_in.streams[0].job.tokens.len() < 150 {
            worker.stand_in.turns(rng.random_range(0..6));
            worker.leave_room_for(&deepest);
            worker.turn_until_level(deepest.placement.level());
            let before = worker.stand_in.streams[0].job.tokens.len();
            // A hybrid first computes its output again, from its last snapshot on.
            worker.stand_in.turns(rng.random_range(6..10));
            let stream = &worker.stand_in.streams[0];
            assert!(stream.job.tokens.len() > before, "the stream has stalled");

            sim::set_neighbour(Bytes(0));
            worker.turn_until_level(0);
            squeezes += 1;
        }
        assert_eq!(stand_in::tokens(worker.stand_in.finish()), expected);
    }

    let after = worker.stand_in.go_idle();
    assert_eq!(after.weights, idle.weights);
    assert_eq!(after.offloaded, Bytes(0));
    assert_eq!(after.usage.used, idle.usage.used);
    assert!(after.usage.peak <= worker.plans.peak());
}

#[test]
fn a_dense_models_tokens_are_unchanged_while_a_neighbour_takes_the_card_and_gives_it_back() {
    assert_unchanged_beside_a_neighbour(&dense());
}

#[test]
fn a_mixtures_tokens_are_unchanged_while_a_neighbour_takes_the_card_and_gives_it_back() {
    assert_unchanged_beside_a_neighbour(&with_experts());
}

#[test]
fn a_hybrids_tokens_are_unchanged_while_a_neighbour_takes_the_card_and_gives_it_back() {
    assert_unchanged_beside_a_neighbour(&hybrid());
}

#[test]
fn whichever_allocations_fail_during_moves_the_tokens_are_the_same_and_all_weights_return() {
    let rig = Rig::take();
    let mut worker = Shared::start(&rig, &dense(), MOVING);
    let idle = shim::card_memory(0).unwrap().allocated;
    let deepest = worker.deepest().clone();
    let mut there_and_back = |failing: std::ops::Range<u64>| {
        let first = sim::counts().allocations;
        sim::fail_allocations(first + failing.start..first + failing.end);
        // The prompt fills no page, so no run finds an earlier one's in the prefix cache.
        worker.stand_in.add(greedy(1, 3, 12));
        worker.stand_in.turns(2);
        worker.force(&deepest);
        worker.stand_in.turns(2);
        sim::set_neighbour(Bytes(0));
        worker.turn_until_level(0);
        let tokens = stand_in::tokens(worker.stand_in.finish());
        sim::fail_allocations(0..0);
        let report = worker.stand_in.go_idle();
        assert_eq!(shim::card_memory(0).unwrap().allocated, idle, "{failing:?}");
        (tokens, sim::counts().allocations - first, report.counters)
    };

    let (expected, allocations, _) = there_and_back(0..0);
    for burst in [1, 20] {
        for start in sample(0..allocations, 25, burst) {
            let (tokens, ..) = there_and_back(start..start + burst);
            assert_eq!(tokens, expected, "{burst} from {start}");
        }
    }
    assert!(there_and_back(0..0).2.oom_recoveries >= 50);
}

/// An idle worker allocates only for its moves, so each failure here strikes in the middle of one.
#[test]
fn a_return_that_fails_half_way_leaves_the_weights_where_they_were() {
    let rig = Rig::take();
    let mut worker = Shared::start(&rig, &dense(), MOVING);
    let deepest = worker.deepest().clone();
    for start in 0.. {
        worker.leave_room_for(&deepest);
        worker.turn_until_level(deepest.placement.level());
        sim::set_neighbour(Bytes(0));
        let doomed = sim::counts().allocations + start;
        sim::fail_allocations(doomed..doomed + 1);

        let mut has_failed = false;
        while level_of(&worker.stand_in.report()) > 0 {
            let before = worker.stand_in.report();
            let allocated = shim::card_memory(0).unwrap().allocated;
            worker.stand_in.turn_after(LONGEST_WAIT).unwrap();
            let after = worker.stand_in.report();
            if after.counters.oom_recoveries > before.counters.oom_recoveries {
                has_failed = true;
                assert_eq!(level_of(&after), level_of(&before));
                assert_eq!(shim::card_memory(0).unwrap().allocated, allocated);
            }
        }
        if !has_failed {
            return assert!(start > 10, "{start}");
        }
    }
}

#[test]
fn a_neighbour_that_comes_and_goes_soon_stops_moving_the_weights() {
    let rig = Rig::take();
    let mut worker = Shared::start(&rig, &dense(), MOVING);
    let deepest = worker.deepest().clone();
    // It is there for 5 seconds of every 10.
    let mut moves_in_a_minute = || {
        let before = worker.stand_in.report().counters.weight_moves;
        for _ in 0..6 {
            worker.leave_room_for(&deepest);
            worker.stand_in.turns(50);
            sim::set_neighbour(Bytes(0));
            worker.stand_in.turns(50);
        }
        worker.stand_in.report().counters.weight_moves - before
    };
    assert!(moves_in_a_minute() > 0);
    assert_eq!(moves_in_a_minute(), 0);
    worker.stand_in.turns(330);
    assert_eq!(level_of(&worker.stand_in.report()), 0);
}

/// On this card, the model's weights fit beside a short context and not beside its whole one.
fn on_a_small_card(rig: &Rig, folder: &TempDir, flags: &str) -> Shared {
    let whole = crate::plan::on_paper(folder.path(), "8.6", flags, |least| least);
    let device = format!("sim:{}", (whole.memory.limit + Bytes::mib(1)).0);
    let runner = rig.load(&device, folder.path(), flags);
    Shared {
        plans: runner.plans.clone(),
        stand_in: StandIn::new(runner, ""),
    }
}

#[test]
fn weights_leave_for_a_sequence_that_grows_and_not_for_a_batch() {
    let rig = Rig::take();
    let folder = dense();
    let growing = || [greedy(1, 250, 300)];
    let expected = stand_in::tokens(Shared::start(&rig, &folder, MOVING).stand_in.run(growing()));

    let never = on_a_small_card(&rig, &folder, "--dtype f32 --offload never");
    assert_eq!(never.plans.levels().len(), 1);
    assert!(never.plans.max_context() < Tokens(400));
    drop(never);
    let mut worker = on_a_small_card(&rig, &folder, MOVING);
    assert_eq!(worker.plans.max_context(), Tokens(1024));

    worker
        .stand_in
        .run((0..4).map(|seed| greedy(seed, 100, 10)));
    assert_eq!(worker.stand_in.report().counters.weight_moves, 0);

    let streams = worker.stand_in.run(growing());
    assert_eq!(streams[0].handed_back, 0);
    assert_eq!(stand_in::tokens(streams), expected);
    assert!(level_of(&worker.stand_in.report()) > 0);
    worker.turn_until_level(0);

    worker.stand_in.run([greedy(2, 1022, 2)]);
    let report = worker.stand_in.report();
    assert_eq!(report.counters.oom_recoveries, 0);
    assert!(report.usage.peak <= worker.plans.peak());
    assert!(report.offloaded <= worker.plans.promise().host_total());
}

#[test]
fn the_cuda_kernels_serve_at_every_level_of_offload() {
    let rig = Rig::take();
    let tokens = greedy(1, 40, 1).tokens;
    for name in [
        "gemma2",
        "gemma4_moe",
        "gpt_oss",
        "granitemoe",
        "gpt2",
        "qwen3_5_moe",
    ] {
        let mut runner = rig.load("sim:1GiB", &rig::model(name), "--dtype f16 --offload auto");
        let mut expected = Vec::new();
        let levels = runner.plans.levels().to_vec();
        for plan in levels.iter().chain(levels.iter().rev()) {
            runner.move_to(plan.clone()).unwrap();
            let mut logits = Vec::new();
            rig::teach(&mut runner, &[tokens.split_at(37)], |_, _, row| {
                logits.extend(row);
            });
            if expected.is_empty() {
                expected.clone_from(&logits);
            }
            let error = plimsoll_worker::backend::self_check::difference(&logits, &expected);
            assert!(error < 0.1, "{name} with {}: {error}", plan.placement);
        }
    }
}

#[test]
fn a_sequence_whose_layers_move_resumes_from_the_hosts_copies_of_its_pages() {
    let rig = Rig::take();
    // Between them, these have windows, cells that layers share, and recurrent state.
    for name in ["gemma2", "gemma4", "qwen3_5", "tiny"] {
        for (dtype, tolerance) in [
            ("f32", 1e-4),
            ("f16", 0.02),
            ("f16 --kv-cache-dtype int8", 0.05),
        ] {
            let keys = json!({"intermediate_size": 4096, "head_dim": 32, "global_head_dim": 64});
            let folder = rig::resized_model(name, &keys);
            let flags = format!("--dtype {dtype} --offload auto");
            let mut worker = Shared::start(&rig, &folder, &flags);
            let deepest = worker.deepest().clone();
            let ask = |worker: &mut Shared| {
                let scored = Job {
                    logprobs: Some(0),
                    ..greedy(1, 200, 1)
                };
                let stream = worker.stand_in.run([scored]).remove(0);
                let logprob = stream.sampled[0].logprobs.as_ref().unwrap().logprob;
                (stream.cached.unwrap(), logprob)
            };
            let (_, expected) = ask(&mut worker);

            for neighbour_is_there in [true, false] {
                if neighbour_is_there {
                    worker.force(&deepest);
                } else {
                    sim::set_neighbour(Bytes(0));
                    worker.turn_until_level(0);
                }
                let (cached, logprob) = ask(&mut worker);
                assert_eq!(cached, Tokens(192), "{name} in {dtype}");
                assert!((logprob - expected).abs() < tolerance, "{name} in {dtype}");
            }
        }
    }
}
