//! Failed allocations, at every point of a run.

use plimsoll_testing::{quick_or_full, sample};
use plimsoll_units::Pages;
use plimsoll_worker::{
    Error,
    device::{shim, sim},
    engine::{
        job::Job,
        sampling::{Penalties, Sampling},
    },
};
use tch::Tensor;

use crate::{
    rig::{self, COSTLIEST, Rig},
    stand_in::{self, StandIn, job, steered},
    vision::Painter,
};

/// Four streams that arrive in turn, so that the pool grows while it holds pages. One crosses a
/// page boundary, and one has its prompt scored and its logits processed. With a painter, another
/// has an image.
fn run(
    stand_in: &mut StandIn,
    sampling: Sampling,
    long: usize,
    painter: Option<&Painter>,
) -> Vec<Vec<u32>> {
    // In a scope of its own, a run does not find an earlier one's prompts on the host.
    let scope = sim::counts().allocations.to_string();
    stand_in.add(Job {
        scope: scope.clone(),
        ..job(1, long, 4, sampling)
    });
    stand_in.turns(1);
    let seeded_job = |seed: usize| {
        let sampling = Sampling {
            seed: seed as u64,
            ..sampling
        };
        job(seed, 3 * seed, 3, sampling)
    };
    stand_in.add(seeded_job(2));
    stand_in.add(match painter {
        Some(painter) => Job {
            scope: scope.clone(),
            ..painter.show(seeded_job(3), "speck.png")
        },
        None => seeded_job(3),
    });
    let vocabulary = if painter.is_some() { 260 } else { 259 };
    let last = steered(job(4, 12, 3, sampling), vocabulary, 5);
    // A penalty too small to matter, so that a near tie is still one in the model's own logits.
    stand_in.add(Job {
        penalties: Penalties {
            repetition: 1.0 + f32::EPSILON,
            ..Penalties::NONE
        },
        biases: Vec::new(),
        ..last
    });
    stand_in::tokens(stand_in.finish())
}

/// Makes `burst` allocations in a row fail, starting at each allocation of a run in turn.
/// Calls `compare` with the tokens of each stream that then differs, and with its true ones.
fn fail_everywhere(
    rig: &Rig,
    model: &str,
    flags: &str,
    sampling: Sampling,
    bursts: &[u64],
    mut compare: impl FnMut(&[u32], &[u32]),
) {
    let load_flags = format!("{flags} --threads 1");
    let runner = rig.load("sim:1GiB", &rig::model(model), &load_flags);
    let painter = runner.preprocessor.map(|_| Painter::new(&runner));
    // The cuda backend allocates only its workspace, its slabs, and cuBLAS's scratch for a prompt
    // this long.
    let (long, least_allocations) = if runner.backend_name() == "cuda" {
        (254, 15)
    } else {
        (14, 300)
    };
    let mut stand_in = StandIn::new(runner, flags);
    let idle = shim::card_memory(0).unwrap().allocated;
    let first = sim::counts().allocations;
    let expected = run(&mut stand_in, sampling, long, painter.as_ref());
    let allocations = sim::counts().allocations - first;
    stand_in.go_idle();
    println!("{flags}: {allocations} allocations");
    assert!(allocations > least_allocations);

    let mut cases = Vec::new();
    for &burst in bursts {
        let starts = sample(0..allocations, 60, burst);
        cases.extend(starts.into_iter().map(|start| (burst, start)));
    }
    let runs_per_burst = (cases.len() / bursts.len()) as u64;
    for (burst, start) in cases {
        let first_failure = sim::counts().allocations + start;
        let failing = first_failure..first_failure + burst;
        sim::fail_allocations(failing.clone());
        let streams = run(&mut stand_in, sampling, long, painter.as_ref());
        assert!(
            sim::counts().allocations >= failing.end,
            "the faults were never reached"
        );
        for (got, expected) in streams.iter().zip(&expected) {
            if got != expected {
                compare(got, expected);
            }
        }
        let report = stand_in.go_idle();
        let memory = shim::card_memory(0).unwrap();
        assert_eq!(memory.allocated, idle, "{burst} from {start}");
        assert_eq!(report.leases.len(), 0, "{burst} from {start}");
    }
    let counters = stand_in.report().counters;
    assert!(counters.oom_recoveries > runs_per_burst);
    assert_eq!(counters.tiles > runs_per_burst, painter.is_some());
}

/// One failure is only retried, two stop a resize half-way, and twenty in a row go down the
/// whole ladder.
const BURSTS: [u64; 3] = [1, 2, 20];

#[test]
fn in_f32_with_an_image_every_stream_ends_with_the_same_tokens() {
    fail_everywhere(
        &Rig::take(),
        "llava",
        "--dtype f32 --kv-cache-tokens 128",
        COSTLIEST,
        &BURSTS,
        |got, expected| assert_eq!(got, expected),
    );
}

#[test]
fn in_bf16_on_the_cuda_backend_a_token_differs_only_at_a_near_tie() {
    let rig = Rig::take();
    // As good as greedy, but it goes through all of sampling.
    let sampling = Sampling {
        temperature: 1e-4,
        ..COSTLIEST
    };
    let mut differences = Vec::new();
    fail_everywhere(
        &rig,
        "tiny",
        "--kv-cache-tokens 2048",
        sampling,
        &BURSTS,
        |got, expected| {
            let at = got
                .iter()
                .zip(expected)
                .position(|(got, expected)| got != expected)
                .unwrap();
            differences.push((expected[..=at].to_vec(), got[at]));
        },
    );
    println!("{} streams differed", differences.len());

    let mut runner = rig.load("sim:1GiB", &rig::model("tiny"), "");
    for (expected, other) in differences {
        let (context, token) = expected.split_at(expected.len() - 1);
        rig::teach(&mut runner, &[(context, token)], |_, _, logits| {
            let best = logits[token[0] as usize];
            let second = logits[other as usize];
            assert!(
                (best - second).abs() <= best.abs() / 64.0,
                "{best} and {second} are more than two roundings apart"
            );
        });
    }
}

#[test]
fn in_f16_on_the_cuda_backend_with_an_image_every_stream_ends_with_the_same_tokens() {
    let flags = "--dtype f16 --kv-cache-tokens 512";
    fail_everywhere(
        &Rig::take(),
        "llava",
        flags,
        Sampling::GREEDY,
        &BURSTS,
        |got, expected| assert_eq!(got, expected),
    );
}

#[test]
fn with_experts_windows_or_recurrent_state_every_stream_ends_with_the_same_tokens() {
    let rig = Rig::take();
    let bursts = quick_or_full(&BURSTS[2..], &BURSTS[..]);
    for model in ["gpt_oss_mxfp4", "gemma4", "qwen3_5_moe"] {
        for flags in [
            "--dtype f32 --kv-cache-tokens 128",
            "--dtype f16 --kv-cache-tokens 512",
        ] {
            let same = |got: &[u32], expected: &[u32]| assert_eq!(got, expected, "{model} {flags}");
            fail_everywhere(&rig, model, flags, Sampling::GREEDY, bursts, same);
        }
    }
}

#[test]
fn with_a_gguf_file_every_stream_ends_with_the_same_tokens() {
    let rig = Rig::take();
    let bursts = quick_or_full(&BURSTS[2..], &BURSTS[..]);
    for flags in [
        "--dtype f32 --kv-cache-tokens 128",
        "--dtype f16 --kv-cache-tokens 512",
    ] {
        let same = |got: &[u32], expected: &[u32]| assert_eq!(got, expected, "{flags}");
        let model = "gguf/mixed.gguf";
        fail_everywhere(&rig, model, flags, Sampling::GREEDY, bursts, same);
    }
}

#[test]
fn the_ladder_is_taken_in_order() {
    let rig = Rig::take();
    let mut stand_in = StandIn::new(rig.load("sim:1GiB", &rig::model("tiny"), "--dtype f32"), "");
    stand_in.run([job(0, 100, 1, Sampling::GREEDY)]);
    for seed in 1..3 {
        stand_in.add(job(seed, 40, 20, Sampling::GREEDY));
    }
    stand_in.turns(2);
    let before = stand_in.report();
    assert!(before.cached_pages > Pages(0));

    // The first allocation of each turn fails.
    let fail_once = |stand_in: &mut StandIn| {
        let next = sim::counts().allocations;
        sim::fail_allocations(next..next + 1);
        stand_in.turns(1);
        stand_in.report()
    };
    let emptied = fail_once(&mut stand_in);
    assert_eq!(emptied.cached_pages, before.cached_pages);
    assert_eq!(emptied.kv_cache, before.kv_cache);
    let shrunk = fail_once(&mut stand_in);
    assert_eq!(shrunk.cached_pages, Pages(0));
    assert!(shrunk.kv_cache < before.kv_cache);
    assert_eq!(shrunk.held_pages, before.held_pages);
    let halved = fail_once(&mut stand_in);
    assert_eq!(halved.preemptions, 0);
    assert_eq!(halved.leases.len(), 2);
    let preempted = fail_once(&mut stand_in);
    assert_eq!(preempted.preemptions, 1);
    assert_eq!(preempted.leases.len(), 2);
    assert_eq!(fail_once(&mut stand_in).leases.len(), 1);
    let streams = stand_in.finish();
    let handed_back: Vec<_> = streams.iter().map(|stream| stream.handed_back).collect();
    assert_eq!(handed_back, [1, 0]);
}

#[test]
fn a_poisoned_card_stops_the_engine() {
    let rig = Rig::take();
    let mut stand_in = StandIn::new(rig.load("sim:1GiB", &rig::model("tiny"), ""), "");
    let indices = Tensor::from_slice(&[9_i64]).to_device(tch::Device::Cuda(0));
    assert!(indices.f_index_select(0, &indices).is_err());
    stand_in.add(job(0, 5, 5, Sampling::GREEDY));
    match stand_in.try_turn() {
        Err(Error::Torch(message) | Error::Kernel(message)) => {
            assert!(message.contains("device-side assert"), "{message}");
        }
        other => panic!("{other:?}"),
    }
}
