//! The memory plan against what the simulated GPU measures.

use std::path::Path;

use plimsoll_kernels::Capability;
use plimsoll_model::{Dtype, ResolvedModel, config::ModelSpec};
use plimsoll_plan::{DeviceMemory, MemoryPlan, Planner, Processor, Target};
use plimsoll_testing::sample;
use plimsoll_units::{Bytes, Tokens};
use plimsoll_worker::{
    device::sim,
    engine::{job::Job, sampling::Sampling, start},
};
use rand::{Rng, SeedableRng, rngs::SmallRng, seq::IndexedRandom};
use serde_json::json;

use crate::{
    rig::{self, COSTLIEST, Rig},
    stand_in::{StandIn, job, steered},
};

const PACKED_MODELS: [&str; 11] = [
    "gptq4_act_order",
    "gptq4_v2",
    "gptq8",
    "awq_partial",
    "compressed_act_order",
    "compressed_fp8",
    "compressed_int8",
    "fp8_blocks",
    "modelopt_fp8",
    "gguf/mixed.gguf",
    "gguf/granitemoe.gguf",
];

/// What `plimsoll plan` works out: from `config.json` alone, for an empty GPU.
pub fn on_paper(
    folder: &Path,
    capability: &str,
    flags: &str,
    memory: impl FnOnce(Bytes) -> Bytes,
) -> MemoryPlan {
    let options = rig::options(flags).plan;
    let config = ResolvedModel::from_config(ModelSpec::read(folder).unwrap());
    let config = options.apply_to(&config).unwrap();
    let capability: Capability = capability.parse().unwrap();
    let target = Target::new(&config, Processor::Card(capability), Dtype::F16, &options).unwrap();
    let planner_for = |limit| Planner::new(&config, &target, DeviceMemory::on_empty_card(limit));
    let least_memory = planner_for(Bytes(0)).least_memory();
    let planner = planner_for(memory(least_memory));
    planner.plan(&planner.whole()).unwrap()
}

#[test]
fn two_hundred_models_cards_and_workloads_stay_inside_a_tight_plan() {
    let rig = Rig::take();
    let mut tightness = Vec::new();
    let mut short_of_memory = 0;
    let mut preempted = 0;
    let seeds = sample(0..200, 40, 1);
    for &seed in &seeds {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let kv_heads = rng.random_range(1..4);
        let shape = json!({
            "vocab_size": *[100, 300, 1000, 4000, 12_000].choose(rng).unwrap(),
            "hidden_size": rng.random_range(8..200),
            "intermediate_size": rng.random_range(8..700),
            "num_hidden_layers": rng.random_range(1..5),
            "num_key_value_heads": kv_heads,
            "num_attention_heads": kv_heads * rng.random_range(1..4),
            "head_dim": *[8, 20, 32, 64, 128].choose(rng).unwrap(),
            "max_position_embeddings": rng.random_range(100..1500),
            "tie_word_embeddings": rng.random_bool(0.5),
            "attention_bias": rng.random_bool(0.2),
        });
        let folder = rig::random_model(&shape);
        let (capability, flags) = *[
            ("8.6", ""),
            ("8.6", ""),
            ("9.0", "--dtype f16"),
            ("7.5", ""),
            ("8.6", "--dtype f32"),
        ]
        .choose(rng)
        .unwrap();
        // From a GPU that barely holds the model to one with 256 MiB more.
        let slack = Bytes(2_f64.powf(rng.random_range(16.0..28.0)) as u64);
        let paper = on_paper(folder.path(), capability, flags, |least| least + slack);
        let case = format!("seed {seed}: {shape} on {capability} {flags}: {paper}");

        let device = format!("sim:{}@{capability}", paper.memory.limit.0);
        let mut runner = rig.load(&device, folder.path(), flags);
        assert!(runner.plan.max_context >= paper.max_context, "{case}");
        assert_eq!(runner.plan.step(), paper.step(), "{case}");
        let measured = start::probe(&mut runner, paper.step(), usize::MAX).unwrap();
        let ratio = measured.0 as f64 / paper.workspace().0 as f64;
        assert!(
            (0.8..=1.0).contains(&ratio),
            "{ratio} of the planned workspace; {case}"
        );
        tightness.push(ratio);

        let plan = runner.plan.clone();
        let context = runner.plan.max_context.0;
        if plan.max_context < runner.model.max_positions {
            short_of_memory += 1;
        }
        let vocabulary = runner.model.vocab_size;
        let mut stand_in = StandIn::new(runner, flags);
        // Where memory is short, these two fill the pool, and then each needs another page.
        let half_the_pool = (plan.pages.0 / 2).max(1) * plan.page_size.get();
        let brink = (half_the_pool - 3).min(context - 6);
        for seed in 10..12 {
            stand_in.add(job(seed, brink, 6, COSTLIEST));
        }
        for wave in 0..2 {
            for index in 0..rng.random_range(1..5) {
                let output = rng.random_range(1..20);
                let longest = *[40, 300, context].choose(rng).unwrap();
                let prompt = rng.random_range(1..longest.min(context - output));
                stand_in.add(job(index, prompt, output, COSTLIEST));
            }
            stand_in.add(steered(job(8, 80, 3, COSTLIEST), vocabulary, 80));
            let prompt = if wave == 0 { context - 2 } else { 1 };
            stand_in.add(job(9, prompt, 2, Sampling::GREEDY));
            stand_in.turns(3);
        }
        stand_in.finish();
        let report = stand_in.go_idle();
        if report.preemptions > 0 {
            preempted += 1;
        }
        assert_eq!(report.counters.oom_recoveries, 0, "{case}");
        // The margin is for what only a real GPU does, so the simulated one must leave it alone.
        assert!(
            report.usage.peak + plan.margin <= plan.peak(),
            "{}; {case}",
            report.usage.peak
        );
        assert!(
            plan.peak() <= paper.memory.limit,
            "{}; {case}",
            report.usage.peak
        );
    }
    tightness.sort_by(f64::total_cmp);
    println!(
        "measured ÷ planned workspace: {:.3} to {:.3}, median {:.3}",
        tightness[0],
        tightness[seeds.len() - 1],
        tightness[seeds.len() / 2]
    );
    println!("{short_of_memory} contexts were cut by memory, and {preempted} runs preempted");
    // The cases must press on the limit.
    assert!(short_of_memory > seeds.len() / 10);
    assert!(preempted > seeds.len() / 40);
}

#[test]
fn a_vocabulary_of_152000_and_four_long_scored_prompts_stay_inside_the_plan() {
    let rig = Rig::take();
    let folder = rig::random_model(&json!({"vocab_size": 152_000}));
    let runner = rig.load("sim:1GiB", folder.path(), "");
    let planned = runner.plan.peak();
    let mut stand_in = StandIn::new(runner, "");
    let streams =
        stand_in.run((0..4).map(|seed| steered(job(seed, 2048, 2, COSTLIEST), 152_000, 2048)));
    for stream in streams {
        let tokens: Vec<_> = stream.sampled.iter().map(|sampled| sampled.token).collect();
        assert_eq!(tokens, stream.job.tokens[1..]);
        for sampled in &stream.sampled {
            assert_eq!(sampled.logprobs.as_ref().unwrap().top.len(), 20);
        }
    }
    let report = stand_in.go_idle();
    // Logits for one whole prompt would take 594 MiB, beside the context's 300.
    assert!(report.usage.peak <= planned);
    assert!(report.usage.peak < Bytes::mib(800));
    assert_eq!(report.counters.oom_recoveries, 0);
}

#[test]
fn the_worst_step_of_every_architecture_and_format_is_inside_its_plan() {
    let rig = Rig::take();
    let wide =
        json!({"hidden_size": 256, "head_dim": 128, "intermediate_size": 1024, "vocab_size": 100});
    let qwen3 =
        json!({"model_type": "qwen3", "architectures": null, "head_dim": 256, "vocab_size": 100});
    let gpt2 = json!({
        "model_type": "gpt2",
        "architectures": null,
        "n_embd": 256,
        "n_head": 4,
        "n_layer": 2,
        "n_positions": 64,
        "vocab_size": 100,
    });
    let large_head = json!({"hidden_size": 1024, "vocab_size": 9000});
    let mut folders = Vec::from([&wide, &qwen3, &gpt2, &large_head].map(rig::random_model));
    folders.push(rig::model_with("mistral", "unread", json!(0)));
    let num_float_models = folders.len();
    let mut paths = Vec::from_iter(folders.iter().map(|folder| folder.path().to_owned()));
    paths.extend(PACKED_MODELS.map(rig::model));
    for (index, path) in paths.iter().enumerate() {
        let choices: &[&str] = if index < num_float_models {
            &["", "--quantize int8", "--quantize int4"]
        } else {
            &[""]
        };
        for &quantize in choices {
            for (capability, slack) in [("8.6", 1), ("8.6", 400), ("7.5", 100)] {
                let memory = |least| least + Bytes::mib(slack);
                let paper = on_paper(path, capability, quantize, memory);
                let device = format!("sim:{}@{capability}", paper.memory.limit.0);
                let mut runner = rig.load(&device, path, quantize);
                let measured = start::probe(&mut runner, paper.step(), 2).unwrap();
                let ratio = measured.0 as f64 / paper.workspace().0 as f64;
                assert!(
                    (0.7..=1.0).contains(&ratio),
                    "{ratio} for model {index} {quantize} on {capability}: {paper}"
                );
                assert_eq!(runner.plan.weights, paper.weights);
            }
        }
    }
}

#[test]
fn a_full_step_with_every_logit_edited_and_masked_stays_inside_the_plan() {
    let rig = Rig::take();
    let folder = rig::random_model(&json!({"vocab_size": 12_000}));
    let runner = rig.load("sim:1GiB", folder.path(), "");
    let plan = runner.plan.clone();
    let mut stand_in = StandIn::new(runner, "");
    let biases: Vec<_> = (0..12_000).map(|token| (token, 0.5)).collect();
    let worst = |seed| Job {
        biases: biases.clone(),
        ..steered(job(seed, 3, 3, COSTLIEST), 12_000, 0)
    };
    stand_in.run((0..plan.step().sequences).map(worst));
    let report = stand_in.go_idle();
    let pool = plan.page_bytes * plan.pages.0.saturating_sub(plan.step().sequences * 2);
    assert!(report.usage.peak + plan.margin + pool <= plan.peak());
    assert_eq!(report.counters.oom_recoveries, 0);
}

#[test]
fn two_layers_reach_the_workspace_of_them_all() {
    let rig = Rig::take();
    let folder = rig::random_model(&json!({"num_hidden_layers": 9, "vocab_size": 100}));
    for flags in ["", "--backend portable"] {
        let mut runner = rig.load("sim:600MiB", folder.path(), flags);
        let step = runner.plan.step();
        assert_eq!(
            start::probe(&mut runner, step, 2).unwrap(),
            start::probe(&mut runner, step, 9).unwrap()
        );
    }
}

#[test]
fn a_probe_that_runs_out_of_memory_shortens_the_step() {
    let rig = Rig::take();
    let counted = || sim::counts().allocations;
    let first = counted();
    let planned = rig.load("sim:1GiB", &rig::model("tiny"), "").plan.step();
    let allocations = counted() - first;

    let device = rig.device("sim:1GiB");
    let last = counted() + allocations - 1;
    sim::fail_allocations(last..last + 1);
    let runner = start::load(device, &rig::model("tiny"), &rig::options("").plan).unwrap();
    let corrected = runner.plan.step();
    assert_eq!(planned.tokens, Tokens(2048));
    assert_eq!(corrected.tokens, Tokens(1024));
}

#[test]
fn a_refusal_gives_the_numbers_and_a_remedy_that_works() {
    let rig = Rig::take();
    let folder = rig::random_model(&json!({"num_attention_heads": 8, "head_dim": 128}));
    for (device, flags) in [
        ("sim:1GiB", "--kv-cache-tokens 4000000"),
        ("sim:440MiB", "--context 4096"),
        ("sim:440MiB", "--context 4096 --kv-cache-tokens 8192"),
        ("cpu", "--memory-limit 150MiB --context 4096"),
    ] {
        let error = rig.try_load(device, folder.path(), flags).err().unwrap();
        let message = format!("{error:#}");
        assert!(message.contains("the model needs "), "{message}");
        assert!(message.contains("but the limit is "), "{message}");
        let (_, remedies) = message.split_once("it would fit with ").unwrap();
        let remedy = remedies.split(',').next().unwrap();
        rig.load(device, folder.path(), &format!("{flags} {remedy}"));
    }
}

#[test]
fn a_context_that_was_asked_for_is_never_traded_for_a_longer_step() {
    let _rig = Rig::take();
    let folder = rig::random_model(
        &json!({"num_attention_heads": 8, "head_dim": 128, "max_position_embeddings": 60_000}),
    );
    for slack in 0..200 {
        let plan = on_paper(folder.path(), "8.6", "--context 50000", |least| {
            least + Bytes::mib(slack)
        });
        let allowance = plan.allowance(&plan.free());
        assert_eq!(plan.max_context, Tokens(50_000));
        assert_eq!(allowance.step, plan.step());
        assert_eq!(allowance.pages, plan.pages);
        assert!(plan.page_size.tokens_in(plan.pages) >= plan.max_context);
        assert!(plan.total() <= plan.memory.limit);
    }
}

#[test]
fn more_memory_never_gives_a_shorter_context() {
    let _rig = Rig::take();
    let folder = rig::random_model(
        &json!({"num_attention_heads": 8, "head_dim": 128, "max_position_embeddings": 60_000}),
    );
    let context =
        |slack| on_paper(folder.path(), "8.6", "", |least| least + Bytes::mib(slack)).max_context;
    assert!((0..1000).map(context).is_sorted());
    assert_eq!(context(1000), Tokens(60_000));
}
