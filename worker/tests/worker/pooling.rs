//! Embedders and rerankers: their vectors on every backend, their steps and their memory.

use plimsoll_testing::sample;
use plimsoll_units::{Bytes, Tokens};
use plimsoll_worker::{
    device::{shim, sim},
    engine::{
        DeclineReason,
        job::{Job, Task},
        runner::Runner,
        start,
    },
};
use rand::{Rng, SeedableRng, rngs::SmallRng, seq::IndexedRandom};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    plan::on_paper,
    rig::{self, Rig},
    stand_in::StandIn,
};

/// What sentence-transformers makes of some texts.
#[derive(Deserialize)]
struct Reference {
    token_ids: Vec<Vec<u32>>,
    embeddings: Vec<Vec<f32>>,
}

fn reference(model: &str) -> Reference {
    let mut all: Value = rig::reference("pooling.json");
    serde_json::from_value(all[model].take()).unwrap()
}

/// Drives a worker whose model pools.
struct Pooling {
    stand_in: StandIn,
    is_encoder: bool,
}

impl Pooling {
    fn new(runner: Runner) -> Self {
        Self {
            is_encoder: runner.model.is_encoder(),
            stand_in: StandIn::new(runner, ""),
        }
    }

    /// The last two thirds of the tokens are the second text of a pair, if `is_pair` is set.
    fn job(&self, tokens: &[u32], is_pair: bool) -> Job {
        Job {
            task: Task::Pool {
                is_for_encoder: self.is_encoder,
                second_text: is_pair.then_some(tokens.len() / 3),
            },
            ..rig::plain_job(tokens.to_vec(), 1)
        }
    }

    fn vectors(&mut self, inputs: &[Vec<u32>], are_pairs: bool) -> Vec<Vec<f32>> {
        let jobs = Vec::from_iter(inputs.iter().map(|tokens| self.job(tokens, are_pairs)));
        let streams = self.stand_in.run(jobs).into_iter();
        streams.map(|stream| stream.pooled.unwrap()).collect()
    }
}

fn inputs(lengths: &[usize]) -> Vec<Vec<u32>> {
    let rng = &mut SmallRng::seed_from_u64(1);
    let input = |&length| (0..length).map(|_| rng.random_range(4..40)).collect();
    lengths.iter().map(input).collect()
}

fn difference(left: &[Vec<f32>], right: &[Vec<f32>]) -> f32 {
    plimsoll_worker::backend::self_check::difference(&left.concat(), &right.concat())
}

fn normalized(vectors: &[Vec<f32>]) -> Vec<Vec<f32>> {
    let scale = |vector: &Vec<f32>| {
        let length = vector.iter().map(|x| x * x).sum::<f32>().sqrt();
        vector.iter().map(|x| x / length).collect()
    };
    vectors.iter().map(scale).collect()
}

/// A device, its flags, and how far a result may be from that of f32.
const SETUPS: [(&str, &str, f32); 8] = [
    ("cpu", "--dtype f32", 1e-5),
    ("cpu", "--dtype bf16", 0.03),
    ("sim:1GiB", "--dtype f32", 1e-5),
    ("sim:1GiB", "--dtype f16", 0.005),
    ("sim:1GiB", "--dtype f16 --backend portable", 0.005),
    ("sim:1GiB", "--dtype f16 --disable-kernels norm", 0.005),
    (
        "sim:1GiB",
        "--dtype f16 --disable-kernels embed,attention",
        0.005,
    ),
    ("sim:1GiB", "--dtype f16 --quantize int8", 0.05),
];

#[test]
fn every_backend_gives_the_embeddings_of_sentence_transformers() {
    let rig = Rig::take();
    for model in ["bert", "xlm_roberta", "qwen3_embedder"] {
        let reference = reference(model);
        let expected = normalized(&reference.embeddings);
        for (device, flags, tolerance) in SETUPS {
            let mut pooling = Pooling::new(rig.load(device, &rig::model(model), flags));
            let vectors = pooling.vectors(&reference.token_ids, false);
            let error = difference(&normalized(&vectors), &expected);
            assert!(error < tolerance, "{model} on {device} {flags}: {error}");
        }
    }
}

/// The tests of the server hold the CPU's scores to those of sentence-transformers.
#[test]
fn every_backend_gives_a_pair_the_same_score() {
    let rig = Rig::take();
    let pairs = inputs(&[3, 17, 40, 300]);
    for model in ["bert_reranker", "xlm_roberta_reranker"] {
        let load = |device, flags| Pooling::new(rig.load(device, &rig::model(model), flags));
        let expected = load("cpu", "--dtype f32").vectors(&pairs, true);
        for (device, flags, tolerance) in SETUPS {
            let error = difference(&load(device, flags).vectors(&pairs, true), &expected);
            assert!(error < tolerance, "{model} on {device} {flags}: {error}");
        }
    }
}

#[test]
fn an_encoder_packs_whole_inputs_into_steps_and_none_depends_on_its_neighbours() {
    let rig = Rig::take();
    let mut pooling = Pooling::new(rig.load("cpu", &rig::model("bert"), "--dtype f32"));
    // A step holds 300 tokens. The last two inputs begin alike.
    let mut inputs = inputs(&[200, 150, 99, 1, 150]);
    inputs.push(inputs[4][..140].to_vec());
    let together = pooling.vectors(&inputs, false);
    let report = pooling.stand_in.report();
    assert_eq!(report.counters.steps, 3);
    assert_eq!(report.cached_pages.0, 0);

    for (input, expected) in inputs.into_iter().zip(together) {
        assert_eq!(pooling.vectors(&[input], false), [expected]);
    }
}

#[test]
fn an_input_may_fill_the_context_and_the_whole_cache() {
    let rig = Rig::take();
    for model in ["bert", "qwen3_embedder"] {
        let runner = rig.load("sim:1GiB", &rig::model(model), "--kv-cache-tokens 64");
        assert_eq!(runner.plan.max_context, Tokens(64));
        let vectors = Pooling::new(runner).vectors(&inputs(&[64, 64]), false);
        assert_eq!(vectors.len(), 2);
    }
}

#[test]
fn a_decoder_takes_a_long_input_in_chunks_and_shares_its_prefix() {
    let rig = Rig::take();
    let flags = "--dtype f32 --max-num-batched-tokens 100";
    let mut pooling = Pooling::new(rig.load("cpu", &rig::model("qwen3_embedder"), flags));
    let reference = reference("qwen3_embedder");
    let longest = pooling.job(&reference.token_ids[5], false);
    assert_eq!(longest.tokens.len(), 700);

    for (steps, cached) in [(7, 0), (8, 688)] {
        let stream = pooling.stand_in.run([longest.clone()]).remove(0);
        assert_eq!(stream.cached, Some(Tokens(cached)));
        assert_eq!(pooling.stand_in.report().counters.steps, steps);
        let vectors = normalized(&[stream.pooled.unwrap()]);
        assert!(difference(&vectors, &reference.embeddings[5..]) < 1e-5);
    }
}

#[test]
fn offloaded_layers_change_no_embedding() {
    let rig = Rig::take();
    let sizes = json!({"hidden_size": 256, "intermediate_size": 2048, "num_hidden_layers": 4});
    let folder = rig::resized_model("bert", &sizes);
    let inputs = inputs(&[5, 300, 33]);
    let on_cpu = rig.load("cpu", folder.path(), "--dtype f32");
    let expected = Pooling::new(on_cpu).vectors(&inputs, true);

    let whole = on_paper(folder.path(), "8.6", "--dtype f32", |least| least);
    let device = format!("sim:{}@8.6", whole.memory.limit.0 - Bytes::mib(6).0);
    let runner = rig.load(&device, folder.path(), "--dtype f32 --offload auto");
    assert_eq!(runner.plan.offloaded_layers(), 2);
    assert!(difference(&Pooling::new(runner).vectors(&inputs, true), &expected) < 1e-4);
}

#[test]
fn forty_encoders_cards_and_workloads_stay_inside_their_plan() {
    let rig = Rig::take();
    let families = [
        "bert",
        "bert_reranker",
        "xlm_roberta",
        "xlm_roberta_reranker",
    ];
    for seed in sample(0..40, 12, 1) {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let family = families[seed as usize % families.len()];
        let shape = json!({
            "hidden_size": 16 * rng.random_range(1..12),
            "intermediate_size": 8 * rng.random_range(1..60),
            "max_position_embeddings": rng.random_range(20..700),
        });
        let folder = rig::resized_model(family, &shape);
        let choices = ["", "--quantize int4", "--backend portable", "--dtype f32"];
        let flags = choices.choose(rng).unwrap();
        let slack = Bytes(2_f64.powf(rng.random_range(16.0..27.0)) as u64);
        let paper = on_paper(folder.path(), "8.6", flags, |least| least + slack);
        let case = format!("seed {seed}: {family} {flags} {shape}: {paper}");

        let device = format!("sim:{}@8.6", paper.memory.limit.0);
        let mut runner = rig.load(&device, folder.path(), flags);
        assert_eq!(runner.measured.surplus, Bytes(0), "{case}");
        assert_eq!(
            runner.plan.max_context, runner.model.max_positions,
            "{case}"
        );
        let measured = start::probe(&mut runner, paper.step(), usize::MAX).unwrap();
        let ratio = measured.0 as f64 / paper.workspace().0 as f64;
        assert!((0.6..=1.0).contains(&ratio), "{ratio}; {case}");

        let plan = runner.plan.clone();
        let context = plan.max_context.0;
        let mut lengths = vec![context, 1, context];
        lengths.extend((0..8).map(|_| rng.random_range(1..context)));
        let mut pooling = Pooling::new(runner);
        pooling.vectors(&inputs(&lengths), true);
        let report = pooling.stand_in.go_idle();
        assert_eq!(report.counters.oom_recoveries, 0, "{case}");
        assert!(report.usage.peak + plan.margin <= plan.peak(), "{case}");
    }
}

#[test]
fn whichever_allocations_fail_each_input_gets_its_vector_and_memory_comes_back() {
    let rig = Rig::take();
    let inputs = inputs(&[70, 3, 20]);
    for (model, flags, tolerance) in [
        ("bert", "--dtype f32", 1e-5),
        ("bert_reranker", "--dtype f16", 0.005),
        ("qwen3_embedder", "--dtype f32", 1e-5),
    ] {
        let mut pooling = Pooling::new(rig.load("sim:1GiB", &rig::model(model), flags));
        let idle = shim::card_memory(0).unwrap().allocated;
        let first = sim::counts().allocations;
        let expected = pooling.vectors(&inputs, true);
        let allocations = sim::counts().allocations - first;
        pooling.stand_in.go_idle();

        for burst in [1, 2, 20] {
            for start in sample(0..allocations, 15, burst) {
                let case = format!("{model}: {burst} from {start}");
                let first_failure = sim::counts().allocations + start;
                sim::fail_allocations(first_failure..first_failure + burst);
                let vectors = pooling.vectors(&inputs, true);
                assert!(sim::counts().allocations >= first_failure + burst, "{case}");
                assert!(difference(&vectors, &expected) < tolerance, "{case}");
                pooling.stand_in.go_idle();
                assert_eq!(shim::card_memory(0).unwrap().allocated, idle, "{case}");
            }
        }
    }
}

#[test]
fn an_input_whose_step_keeps_failing_is_handed_back_since_no_shorter_step_holds_it() {
    let rig = Rig::take();
    let mut pooling = Pooling::new(rig.load("sim:1GiB", &rig::model("bert"), "--dtype f32"));
    let job = pooling.job(&inputs(&[100])[0], false);
    // The KV cache has its pages from here on, so what fails is the step.
    pooling.stand_in.run([job.clone()]);
    let now = sim::counts().allocations;
    sim::fail_allocations(now..now + 1000);
    pooling.stand_in.add(job);
    pooling.stand_in.turns(3);
    let declined = pooling.stand_in.streams[0].declined;
    sim::fail_allocations(0..0);
    assert_eq!(declined, Some(DeclineReason::OutOfMemory));
}
