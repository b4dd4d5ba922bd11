//! The memory promise, by the books of libtorch's real allocator and of the driver.

use std::{env, time::Instant};

use plimsoll_plan::Allowance;
use plimsoll_units::{Bytes, Pages};
use plimsoll_worker::{
    Error,
    device::shim,
    engine::{Client, Engine, Lease, runner::Runner},
};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use tch::{Kind, Tensor};

use crate::{
    card::{self, NullCard},
    checkpoint::{Encoding, LLAMA_3_8B, LLAMA_3_70B, Llama3},
    rig, step,
};

const RESIZES: usize = 100;

/// Loads the model on a card with `full_memory`, and resizes its KV cache between steps.
///
/// Reading all the layers takes minutes, so without `FULL_SIZE=1` it has two, on a card with
/// `cut_memory`.
fn assert_within_plan(model: Llama3, encoding: Encoding, full_memory: Bytes, cut_memory: Bytes) {
    let mut model = model;
    let mut memory = full_memory;
    if env::var_os("FULL_SIZE").is_none() {
        model.layers = 2;
        memory = cut_memory;
    }
    let null_card = NullCard {
        memory,
        ..NullCard::HOPPER
    };
    null_card.run(|| {
        let folder = model.write(encoding);
        let mut runner = card::load(&card::open("--threads 1"), folder.path(), "");
        resize_between_steps(&mut runner);

        let reported_peak = runner.measure().unwrap().peak;
        let driver_peak = card::peak_bytes();
        let plan = &runner.plan;
        println!("{model:?} in {encoding:?}: {plan}");
        let mib = |bytes: Bytes| bytes.0 >> 20;
        println!(
            "peak in MiB: {} as reported, {} by the driver, and {} planned with a margin of {}",
            mib(reported_peak),
            mib(driver_peak),
            mib(plan.peak()),
            mib(plan.margin)
        );
        // The largest KV cache that the worker announces leaves room for the context that it
        // measured.
        let memory = &plan.memory;
        let extra_overhead = memory.overhead.saturating_sub(memory.least_overhead);
        assert!(plan.total() <= memory.limit + extra_overhead);
        assert!(reported_peak + plan.margin <= plan.peak());
        assert!(driver_peak + plan.margin <= plan.peak());
    });
}

/// Every tenth size is the largest, and is followed by the largest steps.
fn resize_between_steps(runner: &mut Runner) {
    let mut rng = SmallRng::seed_from_u64(1);
    // The engine, too, lets the KV cache and the steps take what the measured context leaves.
    let Allowance {
        step: limits,
        pages: most_pages,
        ..
    } = runner.plan.allowance(&runner.plan.free());
    runner.limit_steps(limits).unwrap();
    for round in 0..RESIZES {
        let mut pages = most_pages;
        let mut sequences = limits.sequences;
        let mut prompt_tokens = limits.tokens.0;
        if round % 10 != 9 {
            pages = Pages(rng.random_range(1..=pages.0));
            sequences = rng.random_range(1..=sequences);
            prompt_tokens = rng.random_range(1..=prompt_tokens);
        }
        runner.resize_cache(&Default::default(), pages).unwrap();
        assert!(runner.cache().pages() >= pages);
        let cached_tokens = rng.random_range(0..runner.plan.max_context.0 - prompt_tokens);
        let prefill = card::count(|| step::run(runner, 1, cached_tokens, prompt_tokens));
        let decode = card::count(|| step::run(runner, sequences, cached_tokens, 1));
        assert_eq!(decode.launches, 0);
        if round == RESIZES - 1 {
            println!("prefilling {prompt_tokens} tokens: {prefill:?}");
            println!("decoding {sequences} sequences: {decode:?}");
        }
    }
}

fn gib(count: u64) -> Bytes {
    Bytes::mib(count * 1024)
}

#[test]
fn llama_3_8b_in_16_bits_stays_within_the_plan() {
    assert_within_plan(LLAMA_3_8B, Encoding::Bf16, gib(24), gib(8));
}

#[test]
fn llama_3_8b_in_4_bits_stays_within_the_plan() {
    assert_within_plan(LLAMA_3_8B, Encoding::Gptq4, gib(12), gib(6));
}

#[test]
fn llama_3_70b_in_16_bits_stays_within_the_plan() {
    assert_within_plan(LLAMA_3_70B, Encoding::Bf16, gib(180), gib(12));
}

#[test]
fn llama_3_70b_in_4_bits_stays_within_the_plan() {
    assert_within_plan(LLAMA_3_70B, Encoding::Gptq4, gib(80), gib(10));
}

#[test]
fn weights_that_leave_go_back_to_the_driver_and_steps_run_at_every_level() {
    let mut model = LLAMA_3_8B;
    model.layers = 6;
    assert_gives_memory_back(model);
}

#[test]
fn experts_that_leave_go_back_to_the_driver_and_steps_run_at_every_level() {
    assert_gives_memory_back(crate::checkpoint::SMALL_EXPERTS);
}

fn assert_gives_memory_back(model: Llama3) {
    NullCard::HOPPER.run(|| {
        let folder = model.write(Encoding::Gptq4);
        let mut runner = card::load(&card::open("--threads 1"), folder.path(), "--offload auto");
        let levels = runner.plans.levels().to_vec();
        assert!(levels.last().unwrap().placement.whole_layers_on_host() > 0);
        for plan in levels.iter().chain(levels.first()) {
            runner.move_to(plan.clone()).unwrap();
            let held = Bytes(shim::card_memory(0).unwrap().reserved);
            let planned = plan.weights + plan.rounding + plan.margin / 2;
            assert!(held <= planned, "{held} with {}", plan.placement);

            runner.resize_cache(&Default::default(), Pages(1)).unwrap();
            step::run(&mut runner, 1, 0, 4);
            if plan.placement.level() == 1 {
                // This step streams the host's weights.
                step::run(&mut runner, 1, 0, 128);
            }
            runner.resize_cache(&Default::default(), Pages(0)).unwrap();
        }
    });
}

/// Allocates tensors of one size until libtorch refuses.
fn allocate_until_refused(size: Bytes, tensors: &mut Vec<Tensor>) {
    let bytes_on_gpu = (Kind::Uint8, tch::Device::Cuda(0));
    loop {
        match Tensor::f_empty([size.0 as i64], bytes_on_gpu).map_err(Error::from) {
            Ok(tensor) => tensors.push(tensor),
            Err(Error::OutOfMemory(_)) => return,
            Err(error) => panic!("{error}"),
        }
    }
}

#[test]
fn the_memory_limit_holds_with_a_large_context_when_tensors_take_all_they_can() {
    NullCard::HOPPER.run(|| {
        let limit = gib(2);
        let flags = "--memory-limit 2GiB";
        let mut runner = card::load(&card::open(flags), &rig::model("tiny"), flags);
        assert_eq!(runner.plan.memory.least_overhead, Bytes::mib(545));
        runner.resize_cache(&Default::default(), Pages(64)).unwrap();
        // Each of these steps may build a graph, which the driver keeps outside the allocator.
        for sequences in 1..=runner.plan.step().sequences {
            step::run(&mut runner, sequences, 100, 1);
        }
        let mut tensors = Vec::new();
        allocate_until_refused(Bytes::mib(20), &mut tensors);
        allocate_until_refused(Bytes(256 << 10), &mut tensors);

        let peak = card::peak_bytes();
        println!(
            "the driver's peak is {} KiB under the limit",
            limit.saturating_sub(peak).0 >> 10
        );
        assert!(peak <= limit, "the peak is {} bytes", peak.0);
        assert!(
            peak + runner.plan.margin + runner.plan.graphs >= limit,
            "the cap wastes memory: {peak}"
        );
        // The cap was lowered after loading, to leave this much for what the driver takes later.
        assert!(
            peak + Bytes(runner.plan.margin.0 / 2) <= limit,
            "the cap leaves no margin: {peak}"
        );
    });
}

#[test]
fn the_driver_running_out_of_memory_is_reported_as_memory_and_ends_the_engine() {
    NullCard::AMPERE.run(|| {
        // The KV cache of this model soon needs more than the allocator has reserved.
        let folder =
            rig::random_model(&serde_json::json!({"head_dim": 128, "num_attention_heads": 16}));
        let runner = card::load(&card::open(""), folder.path(), "");
        let mut engine = Engine::new(runner, &rig::options(""), Instant::now()).unwrap();
        let job = rig::plain_job(vec![5; 2000], 10);
        let (client, _events) = Client::new(&job, Lease(0), None);

        card::fail_next_set_access();
        let error = engine.turn([(job, client)], Instant::now()).unwrap_err();
        assert!(matches!(error, Error::DriverOutOfMemory(_)), "{error:?}");
        assert!(error.to_string().contains("out of memory"), "{error}");
    });
}
