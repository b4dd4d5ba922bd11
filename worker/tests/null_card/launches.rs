//! Budgets on what a step asks of the card, for each capability and encoding.

use std::time::Instant;

use plimsoll_units::Pages;
use plimsoll_worker::{
    device::{Device, shim},
    engine::{Client, Engine, Lease, runner::Runner},
};
use serde_json::json;

use crate::{
    card::{self, Counts, NullCard},
    rig, step,
};

/// The most kernels that a step may take for each layer.
#[derive(Clone, Copy)]
struct LayerBudget {
    decode: u64,
    /// For cuBLAS, each of a layer's four packed matrices is unpacked first.
    prefill: u64,
}

const USUAL: LayerBudget = LayerBudget {
    decode: 11,
    prefill: 15,
};
/// Modules whose columns are in different orders cannot be stacked, and each arranges its own
/// input.
const UNSTACKED: LayerBudget = LayerBudget {
    decode: 18,
    prefill: 25,
};
/// The embedding, the last norm, the head and sampling.
const KERNELS_OUTSIDE_LAYERS: u64 = 4;

/// Llamas of two layers, each with the flags to load it.
const ENCODINGS: [(&str, &str, LayerBudget); 7] = [
    ("tiny", "", USUAL),
    ("tiny", "--quantize int8", USUAL),
    ("tiny", "--quantize int4", USUAL),
    ("gptq4", "", USUAL),
    ("gptq8", "", USUAL),
    ("awq", "", USUAL),
    ("gptq4_act_order", "", UNSTACKED),
];

/// One model, cut to one layer and whole. What its steps differ by is the cost of a layer.
struct Depths {
    name: String,
    one_layer: Runner,
    two_layers: Runner,
}

impl Depths {
    fn load(device: &Device, model: &str, flags: &str) -> Self {
        let load = |layers: usize| {
            let folder = rig::model_with(model, "num_hidden_layers", json!(layers));
            let mut runner = card::load(device, folder.path(), flags);
            runner
                .resize_cache(&Default::default(), Pages(256))
                .unwrap();
            runner
        };
        Self {
            name: format!("{model} {flags}"),
            one_layer: load(1),
            two_layers: load(2),
        }
    }

    /// `count_kernels` runs a step and returns its kernels.
    fn assert_budget(
        &mut self,
        step: &str,
        layer_budget: u64,
        count_kernels: impl Fn(&mut Runner) -> u64,
    ) {
        println!("{}, {step}:", self.name);
        let with_one = count_kernels(&mut self.one_layer);
        let with_two = count_kernels(&mut self.two_layers);
        let per_layer = with_two - with_one;
        let outside_layers = with_one - per_layer;
        println!("    {per_layer} kernels a layer, and {outside_layers} besides");
        assert!((1..=layer_budget).contains(&per_layer));
        assert!(outside_layers <= KERNELS_OUTSIDE_LAYERS);
    }
}

/// Returns the kernels in the graph of a decode step, once an earlier step has built it.
fn decode(runner: &mut Runner, sequences: usize, cached_tokens: usize) -> u64 {
    step::run(runner, sequences, cached_tokens, 1);
    shim::reset_peaks(0).unwrap();
    let counts = card::count(|| step::run(runner, sequences, cached_tokens + 1, 1));
    let expected = Counts {
        launches: 0,
        graph_launches: 1,
        graph_kernels: counts.graph_kernels,
        uploads: 1,
        read_backs: 1,
        waits: 1,
        allocations: 0,
        refusals: 0,
    };
    assert_eq!(counts, expected);
    let memory = shim::card_memory(0).unwrap();
    assert_eq!(
        memory.peak_allocated, memory.allocated,
        "libtorch allocated a tensor"
    );
    counts.graph_kernels
}

/// Returns the launches of a step of prompts, once an earlier step has filled the allocator's
/// cache.
fn prefill(runner: &mut Runner, sequences: usize, new_tokens: usize) -> u64 {
    step::run(runner, sequences, 0, new_tokens);
    let counts = card::count(|| step::run(runner, sequences, new_tokens, new_tokens));
    assert_eq!(counts.uploads, 1);
    assert_eq!(counts.waits, 1);
    assert_eq!(counts.allocations, 0);
    counts.launches + counts.graph_kernels
}

fn assert_budgets() {
    let device = card::open("");
    for (model, flags, budget) in ENCODINGS {
        let mut depths = Depths::load(&device, model, flags);
        let most_sequences = depths.two_layers.plan.step().sequences;
        // After 15 cached tokens, the step that is counted opens a page.
        for (sequences, cached_tokens) in [
            (1, 15),
            (1, 4000),
            (5, 300),
            (64, 300),
            (most_sequences, 300),
        ] {
            let step = format!("decoding {sequences} after {cached_tokens} tokens");
            let count_kernels = |runner: &mut Runner| decode(runner, sequences, cached_tokens);
            depths.assert_budget(&step, budget.decode, count_kernels);
        }
        for (sequences, new_tokens) in [(1, 40), (1, 2048), (32, 50)] {
            let step = format!("prefilling {sequences} of {new_tokens} tokens");
            let count_kernels = |runner: &mut Runner| prefill(runner, sequences, new_tokens);
            depths.assert_budget(&step, budget.prefill, count_kernels);
        }
    }
}

#[test]
fn steps_keep_to_their_budgets_on_turing() {
    NullCard::TURING.run(assert_budgets);
}

#[test]
fn steps_keep_to_their_budgets_on_ampere() {
    NullCard::AMPERE.run(assert_budgets);
}

#[test]
fn steps_keep_to_their_budgets_on_hopper() {
    NullCard::HOPPER.run(assert_budgets);
}

#[test]
fn experts_recurrent_layers_and_blocks_decode_in_one_graph_and_prefill_with_one_wait() {
    NullCard::AMPERE.run(|| {
        let device = card::open("");
        for model in [
            "mixtral_awq",
            "gpt_oss_mxfp4",
            "gemma4_moe",
            "qwen3_5_moe",
            "fp8_blocks",
        ] {
            let mut runner = card::load(&device, &rig::model(model), "");
            runner
                .resize_cache(&Default::default(), Pages(256))
                .unwrap();
            for sequences in [1, 64] {
                let kernels = decode(&mut runner, sequences, 300);
                let launches = prefill(&mut runner, sequences, 30);
                println!(
                    "{model}, {sequences}: {kernels} kernels to decode, {launches} to prefill"
                );
            }
        }
    });
}

/// The null card also refuses a pinned buffer that is written while the step before still needs it.
#[test]
fn an_engine_that_queues_steps_ahead_launches_and_waits_once_a_token() {
    const TOKENS: u64 = 100;
    NullCard::AMPERE.run(|| {
        let runner = card::load(&card::open(""), &rig::model("tiny"), "");
        let now = Instant::now();
        let mut engine = Engine::new(runner, &rig::options(""), now).unwrap();
        let job = rig::plain_job(vec![5; 20], 200);
        let (client, _events) = Client::new(&job, Lease(0), None);
        engine.turn([(job, client)], now).unwrap();
        let first_decode = card::count(|| engine.turn([], now).unwrap());
        assert_eq!(
            first_decode.graph_launches, 2,
            "the next step is queued ahead"
        );

        let counts = card::count(|| {
            for _ in 0..TOKENS {
                engine.turn([], now).unwrap();
            }
        });
        assert_eq!(counts.graph_launches, TOKENS);
        assert_eq!(counts.waits, TOKENS);
        assert_eq!(counts.launches, 0);
        assert_eq!(counts.allocations, 0);
    });
}
