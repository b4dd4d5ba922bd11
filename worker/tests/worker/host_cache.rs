//! Cached prefixes that leave the simulated GPU for the host, and come back.

use plimsoll_units::{Bytes, Pages, Tokens};
use plimsoll_worker::engine::{job::Job, sampling::Sampling};

use crate::{
    rig::{self, Rig},
    stand_in::{StandIn, job},
};

fn greedy(seed: usize, prompt: usize) -> Job {
    job(seed, prompt, 4, Sampling::GREEDY)
}

/// Returns the tokens that came from the cache, and the prompt with its answer.
fn ask(stand_in: &mut StandIn, job: Job) -> (Tokens, Vec<u32>) {
    let stream = stand_in.run([job]).remove(0);
    (stream.cached.unwrap(), stream.job.tokens)
}

fn start(rig: &Rig, model: &str, flags: &str) -> StandIn {
    StandIn::new(rig.load("sim:1GiB", &rig::model(model), flags), "")
}

#[test]
fn a_prompt_of_4000_tokens_that_was_pushed_off_the_card_is_not_computed_again() {
    let rig = Rig::take();
    let mut stand_in = start(&rig, "tiny", "--dtype f32 --kv-cache-tokens 4096");
    let (_, answer) = ask(&mut stand_in, greedy(1, 4000));
    ask(&mut stand_in, greedy(2, 4090));
    assert_eq!(ask(&mut stand_in, greedy(1, 4000)), (Tokens(3984), answer));
}

#[test]
fn prefixes_and_snapshots_survive_the_idle_release_on_every_backend() {
    let rig = Rig::take();
    for model in ["tiny", "gemma4", "gpt_oss", "qwen3_5"] {
        for dtype in ["f32", "f16"] {
            let mut stand_in = start(&rig, model, &format!("--dtype {dtype}"));
            ask(&mut stand_in, greedy(1, 150));
            let from_the_card = ask(&mut stand_in, greedy(1, 150));
            assert_eq!(from_the_card.0, Tokens(144));

            let idle = stand_in.go_idle();
            assert_eq!(idle.cached_pages, Pages(0));
            assert!(idle.host_cache > Bytes(0));
            let from_the_host = ask(&mut stand_in, greedy(1, 150));
            assert_eq!(from_the_host, from_the_card, "{model} in {dtype}");
        }
    }
}

#[test]
fn a_tenant_finds_only_its_own_prefixes_on_the_host() {
    let rig = Rig::take();
    let mut stand_in = start(&rig, "tiny", "");
    let of = |scope: &str| Job {
        scope: scope.to_owned(),
        ..greedy(1, 100)
    };
    ask(&mut stand_in, of("one"));
    stand_in.go_idle();
    assert_eq!(ask(&mut stand_in, of("another")).0, Tokens(0));
    assert_eq!(ask(&mut stand_in, of("one")).0, Tokens(96));
}

#[test]
fn the_host_keeps_to_its_budget_and_forgets_the_oldest_prefixes_first() {
    let rig = Rig::take();
    // Grammars take 32 MiB, and half of the rest.
    let flags = "--dtype f32 --kv-cache-tokens 256 --host-memory 33MiB";
    let runner = rig.load("sim:1GiB", &rig::model("tiny"), flags);
    let budget = runner.plan.host_cache();
    assert_eq!(runner.plans.host_peak(), Bytes::mib(33));
    let mut stand_in = StandIn::new(runner, "");
    for seed in 0..30 {
        ask(&mut stand_in, greedy(seed, 250));
        assert!(stand_in.report().host_cache <= budget);
    }
    assert!(stand_in.report().host_cache > budget / 10 * 9);
    assert_eq!(ask(&mut stand_in, greedy(28, 250)).0, Tokens(240));
    assert_eq!(ask(&mut stand_in, greedy(0, 250)).0, Tokens(0));
}

#[test]
fn a_preempted_sequence_takes_its_pages_back_and_computes_only_its_last() {
    let rig = Rig::take();
    let steps_with = |host_memory: &str| {
        let flags = format!(
            "--dtype f32 --kv-cache-tokens 512 --max-num-batched-tokens 16 --host-memory \
             {host_memory}"
        );
        let mut stand_in = start(&rig, "tiny", &flags);
        let streams = stand_in.run([1, 2].map(|seed| job(seed, 200, 300, Sampling::GREEDY)));
        let report = stand_in.report();
        assert!(report.preemptions > 0);
        (report.counters.steps, crate::stand_in::tokens(streams))
    };
    let (recomputing, expected) = steps_with("32MiB");
    let (restoring, tokens) = steps_with("64MiB");
    assert_eq!(tokens, expected);
    // The second sequence loses about 240 tokens, and a step computes 16.
    assert!(
        recomputing - restoring >= 13,
        "{recomputing} and {restoring}"
    );
}
