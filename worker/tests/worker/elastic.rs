//! The pool's size over time, and the prefix cache.

use std::time::Duration;

use plimsoll_units::{Bytes, Pages, Tokens};
use plimsoll_worker::{
    device::{shim, sim},
    engine::{job::Job, sampling::Sampling},
};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use serde_json::json;

use crate::{
    rig::{self, Rig},
    stand_in::{self, StandIn, job},
};

fn greedy(seed: usize, prompt: usize, output: usize) -> Job {
    job(seed, prompt, output, Sampling::GREEDY)
}

#[test]
fn the_pool_grows_with_demand_and_goes_back_after_five_idle_minutes() {
    let rig = Rig::take();
    for device in ["sim:1GiB", "cpu"] {
        let runner = rig.load(device, &rig::model("tiny"), "--kv-cache-tokens 8192");
        let mut stand_in = StandIn::new(runner, "");
        let idle = stand_in.report();
        stand_in.run([greedy(0, 10, 2)]);
        let light = stand_in.report().kv_cache;
        stand_in.run((1..7).map(|seed| greedy(seed, 1000, 2)));
        let heavy = stand_in.report().kv_cache;
        assert_eq!(idle.kv_cache, Bytes(0), "{light} {heavy}");
        assert!(Bytes(0) < light, "{light} {heavy}");
        assert!(light < heavy, "{light} {heavy}");
        assert_eq!(stand_in.wait(Duration::from_secs(290)).kv_cache, heavy);
        let after = stand_in.wait(Duration::from_secs(10));
        assert_eq!(after.kv_cache, Bytes(0));
        assert_eq!(after.usage.used, idle.usage.used);
        assert_eq!(after.spare_pages, idle.spare_pages);
    }
}

#[test]
fn unloaded_weights_come_back_for_the_next_request_even_if_their_file_is_gone() {
    let rig = Rig::take();
    let folder = rig::model_with("tiny", "unused", json!(0));
    let mut stand_in = StandIn::new(rig.load("sim:1GiB", folder.path(), ""), "--idle-unload 1m");
    drop(folder);
    let expected = stand_in::tokens(stand_in.run([greedy(0, 10, 9)]));
    assert!(stand_in.wait(Duration::from_secs(50)).weights > Bytes(0));
    assert_eq!(stand_in.wait(Duration::from_secs(10)).weights, Bytes(0));
    assert_eq!(shim::card_memory(0).unwrap().reserved, 0);

    // Loading can run out of memory half-way, like anything else.
    let next = sim::counts().allocations;
    sim::fail_allocations(next + 4..next + 9);
    assert_eq!(stand_in::tokens(stand_in.run([greedy(0, 10, 9)])), expected);
}

/// 16 KiB a token in f32, so that a small GPU is short of room for its cache.
fn cache_hungry() -> tempfile::TempDir {
    rig::random_model(&json!({
        "hidden_size": 32,
        "num_attention_heads": 8,
        "head_dim": 64,
        "num_hidden_layers": 4,
    }))
}

#[test]
fn a_neighbour_shrinks_the_pool_under_load_and_no_stream_notices() {
    assert_shrinks_under_load("sim:640MiB", "--dtype f32", 192);
}

#[test]
fn a_neighbour_takes_slabs_and_the_workspace_under_load_and_no_stream_notices() {
    // Steps this short never reach cuBLAS, whose sums depend on the batch.
    assert_shrinks_under_load("sim:470MiB", "--dtype f16 --max-num-batched-tokens 64", 75);
}

fn assert_shrinks_under_load(device: &str, flags: &str, neighbour_mib: u64) {
    let rig = Rig::take();
    let folder = cache_hungry();
    let jobs = || (0..12).map(|seed| greedy(seed, 700, 8));
    let start = || StandIn::new(rig.load(device, folder.path(), flags), "");
    let expected = stand_in::tokens(start().run(jobs()));

    let mut stand_in = start();
    for job in jobs() {
        stand_in.add(job);
    }
    stand_in.turns(8);
    let alone = stand_in.report();
    sim::set_neighbour(Bytes::mib(neighbour_mib));
    stand_in.turns(4);
    let squeezed = stand_in.report();
    assert!(squeezed.kv_cache < alone.kv_cache);
    assert!(squeezed.usable_pages < alone.usable_pages);
    assert!(squeezed.preemptions > 0);
    assert!(
        squeezed.usage.free > Bytes(0),
        "the neighbour has all that it wanted"
    );
    assert_eq!(stand_in::tokens(stand_in.finish()), expected);

    sim::set_neighbour(Bytes(0));
    stand_in.run((20..32).map(|seed| greedy(seed, 700, 2)));
    let after = stand_in.report();
    assert_eq!(after.usable_pages, alone.usable_pages);
    assert!(after.kv_cache > squeezed.kv_cache);
}

#[test]
fn a_neighbour_at_start_up_lowers_the_promise_but_not_the_pool_for_ever() {
    let rig = Rig::take();
    let folder = cache_hungry();
    let alone = rig
        .load("sim:640MiB", folder.path(), "--dtype f32")
        .plan
        .clone();
    sim::set_neighbour(Bytes::mib(192));
    let runner = rig.load("sim:640MiB", folder.path(), "--dtype f32");
    let context = runner.plan.max_context;
    assert!(context < alone.max_context);

    let mut stand_in = StandIn::new(runner, "");
    stand_in.run([greedy(0, context.0 - 2, 2)]);
    assert!(stand_in.report().usable_pages < alone.pages);
    sim::set_neighbour(Bytes(0));
    let after = stand_in.wait(Duration::ZERO);
    assert!(after.usable_pages >= alone.pages);
    assert_eq!(after.counters.oom_recoveries, 0);
}

#[test]
fn a_shared_prompt_and_an_earlier_turn_are_not_computed_again() {
    let rig = Rig::take();
    let page = 16;
    for (device, flags) in [("cpu", "--dtype f32"), ("sim:1GiB", "--dtype f16")] {
        let mut stand_in = StandIn::new(rig.load(device, &rig::model("tiny"), flags), "");
        // Returns the number of cached tokens, and the prompt with its answer.
        let mut ask = |tokens: &[u32]| {
            let job = rig::plain_job(tokens.to_vec(), 20);
            let stream = stand_in.run([job]).remove(0);
            (stream.cached.unwrap().0, stream.job.tokens)
        };
        let prompt = greedy(0, 2 * page, 1).tokens;
        let (cached, answered) = ask(&prompt);
        assert_eq!(cached, 0);
        // The last token is needed for its logits, so its page is computed again.
        assert_eq!(ask(&prompt), (page, answered.clone()));

        let next_turn = [&answered[..], &[5, 6, 7]].concat();
        assert_eq!(ask(&next_turn).0, (2 * page + 19) / page * page);
        let same_first_page = [&prompt[..page + 1], &prompt[..]].concat();
        assert_eq!(ask(&same_first_page).0, page);
        let other_first_token = [&[96 - prompt[0]], &prompt[1..]].concat();
        assert_eq!(ask(&other_first_token).0, 0);

        let report = stand_in.report();
        assert!(report.cached_pages > Pages(0));
        assert_eq!(report.spare_pages, report.usable_pages);
    }
}

#[test]
fn the_largest_request_succeeds_on_a_cold_worker_and_after_five_thousand_others() {
    let rig = Rig::take();
    let runner = rig.load("sim:1GiB", &rig::model("tiny"), "--kv-cache-tokens 2048");
    let largest = || [greedy(0, 2047, 1)];
    let mut stand_in = StandIn::new(runner, "");
    let mut rng = SmallRng::seed_from_u64(1);
    let cold = stand_in::tokens(stand_in.run(largest()));
    let held = shim::card_memory(0).unwrap().allocated;
    for _ in 0..250 {
        for _ in 0..20 {
            let longest = if rng.random_ratio(1, 20) { 700 } else { 30 };
            let seed = rng.random_range(1..200);
            let prompt = rng.random_range(1..longest);
            let output = rng.random_range(1..4);
            stand_in.add(greedy(seed, prompt, output));
        }
        stand_in.finish();
    }
    assert_eq!(stand_in::tokens(stand_in.run(largest())), cold);
    assert_eq!(shim::card_memory(0).unwrap().allocated, held);
    assert_eq!(stand_in.report().counters.oom_recoveries, 0);
}

#[test]
fn the_pool_grows_for_prompts_that_come_back_and_not_for_those_that_do_not() {
    let rig = Rig::take();
    let runner = rig.load("cpu", &rig::model("tiny"), "--kv-cache-tokens 4096");
    let mut stand_in = StandIn::new(runner, "");
    stand_in.run([greedy(0, 300, 1)]);
    let first = stand_in.report().kv_cache;
    for seed in 1..20 {
        stand_in.run([greedy(seed, 300, 1)]);
    }
    assert_eq!(stand_in.report().kv_cache, first);

    for expected in [0, 0, 288] {
        let mut least_cached = Tokens(usize::MAX);
        for seed in 30..37 {
            let streams = stand_in.run([greedy(seed, 300, 1)]);
            least_cached = least_cached.min(streams[0].cached.unwrap());
        }
        assert_eq!(least_cached, Tokens(expected));
    }
}

#[test]
fn prompts_that_arrive_together_share_what_the_first_computes() {
    let rig = Rig::take();
    let mut stand_in = StandIn::new(rig.load("cpu", &rig::model("tiny"), "--dtype f32"), "");
    let streams = stand_in.run((0..4).map(|_| greedy(0, 1025, 3)));
    let cached: Vec<_> = streams
        .iter()
        .map(|stream| stream.cached.unwrap().0)
        .collect();
    assert_eq!(cached, [0, 1024, 1024, 1024]);
    for stream in &streams {
        assert_eq!(stream.job.tokens, streams[0].job.tokens);
    }
}

#[test]
fn a_sequence_that_no_longer_fits_is_handed_back_and_holds_up_no_other() {
    let rig = Rig::take();
    let folder = cache_hungry();
    let mut stand_in = StandIn::new(rig.load("sim:640MiB", folder.path(), "--dtype f32"), "");
    stand_in.add(greedy(0, 10, 100));
    stand_in.add(greedy(1, 3900, 50));
    stand_in.add(greedy(2, 10, 100));
    stand_in.turns(2);
    sim::set_neighbour(Bytes::mib(215));
    stand_in.turns(10);
    let before = stand_in.streams[2].job.tokens.len();
    stand_in.turns(10);
    assert_eq!(stand_in.streams[1].handed_back, 1);
    assert_eq!(stand_in.streams[2].job.tokens.len(), before + 10);
}

#[test]
fn another_process_is_not_charged_to_our_limit() {
    let rig = Rig::take();
    let folder = cache_hungry();
    let flags = "--dtype f32 --memory-limit 460MiB";
    let context = || rig.load("sim:12GiB", folder.path(), flags).plan.max_context;
    let alone = context();
    sim::set_neighbour(Bytes::mib(1024));
    assert_eq!(context(), alone);
}

#[test]
fn growing_a_large_pool_to_its_limit_stays_inside_the_plan() {
    let rig = Rig::take();
    // With two layers and no slabs, the one that exists twice is a third of the peak.
    let folder =
        rig::random_model(&json!({"hidden_size": 8, "num_attention_heads": 16, "head_dim": 256}));
    for flags in ["", "--backend portable"] {
        let mut runner = rig.load("sim:1GiB", folder.path(), flags);
        let plan = runner.plan.clone();
        for pages in [plan.pages.0 - 1, plan.pages.0, plan.pages.0 - 1] {
            let before = sim::counts().read_backs;
            runner
                .resize_cache(&Default::default(), Pages(pages))
                .unwrap();
            assert_eq!(
                sim::counts().read_backs,
                before,
                "the resize had to go through the host"
            );
        }
        let peak = runner.measure().unwrap().peak;
        assert!(peak + plan.margin <= plan.peak(), "{peak} against {plan}");
        assert!(
            peak > plan.memory.overhead + plan.kv_cache(),
            "{peak} against {plan}"
        );
    }
}

#[test]
fn slabs_stay_where_they_are_and_a_resize_copies_nothing() {
    let rig = Rig::take();
    let mut runner = rig.load("sim:1GiB", &rig::model("tiny"), "");
    let launches = sim::counts().launches;
    let mut earlier = Vec::new();
    for pages in [1, 40, 41, 300, 17, 200] {
        runner
            .resize_cache(&Default::default(), Pages(pages))
            .unwrap();
        let addresses = runner
            .cache()
            .slabs_on(plimsoll_plan::StageDevice::MAIN)
            .unwrap()
            .addresses()
            .to_vec();
        assert_eq!(addresses.len(), pages.div_ceil(16));
        for (address, earlier_address) in addresses.iter().zip(&earlier) {
            assert_eq!(address, earlier_address);
        }
        earlier = addresses;
    }
    assert_eq!(sim::counts().launches, launches);
}
