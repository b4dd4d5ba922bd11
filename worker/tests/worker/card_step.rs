//! What a step asks of the simulated card: transfers, launches and memory.

use plimsoll_plan::units::{Bytes, Pages, Tokens};
use plimsoll_worker::{
    batch::Chunk,
    device::{shim, sim},
    engine::{
        Client, Engine, Event, Lease,
        batcher::{Job, Progress},
        runner::Runner,
        sampling::{Draw, Sampling},
    },
};
use tch::{Kind, Tensor};

use crate::rig::{self, Rig};

const COSTLIEST: Sampling = Sampling { temperature: 1.0, top_k: 50, top_p: 0.9, seed: 1 };

/// Runs one step of sequences given as (start, new tokens).
fn step(runner: &mut Runner, sequences: &[(usize, usize)]) {
    let page_size = runner.plan.page_size;
    let needs: Vec<Pages> =
        sequences.iter().map(|(start, new)| page_size.pages_for(Tokens(start + new))).collect();
    let (tables, tokens) = (rig::interleaved_tables(&needs), vec![5; runner.plan.step.tokens.0]);
    let chunks = sequences.iter().zip(&tables);
    let chunks: Vec<_> = chunks
        .map(|(&(start, new), pages)| Chunk { tokens: &tokens[..new], start, pages, wants_logits: true })
        .collect();
    let draws = vec![Draw { sampling: COSTLIEST, position: 0 }; chunks.len()];
    assert_eq!(runner.step(&chunks, &draws).unwrap().len(), chunks.len());
}

#[test]
fn a_step_is_one_upload_one_read_back_and_the_same_launches_for_any_batch() {
    let rig = Rig::take();
    let mut runner = rig.load("sim:1GiB", &rig::model("tiny"), "");
    let mut launches = |sequences: &[(usize, usize)]| {
        let before = sim::counts();
        step(&mut runner, sequences);
        let after = sim::counts();
        assert_eq!((after.uploads - before.uploads, after.read_backs - before.read_backs), (1, 1));
        assert_eq!(after.flash_attention_calls - before.flash_attention_calls, 2, "one for each layer");
        after.launches - before.launches
    };
    assert_eq!(launches(&[(0, 7), (0, 300)]), launches(&[(7, 1), (300, 1), (0, 40), (0, 1), (0, 260)]));
    assert_eq!(launches(&[(8, 1), (301, 1)]), launches(&[(1, 1); 24]));
}

#[test]
fn the_largest_step_stays_inside_the_plan() {
    let rig = Rig::take();
    for device in ["sim:420MiB", "sim:420MiB@7.5", "sim:1GiB", "sim:1GiB@7.5"] {
        let mut runner = rig.load(device, &rig::model("ragged"), "");
        let plan = runner.plan;
        let (tokens, others) = (plan.step.tokens.0, plan.step.sequences - 1);
        let long = (1100.min(plan.max_context.0 - tokens), tokens - others);
        step(&mut runner, &[vec![long], vec![(0, 1); others]].concat());
        let peak = runner.device.usage(Bytes(0)).unwrap().peak;
        assert!(peak <= plan.peak() && plan.peak() <= plan.limit, "{device}: {peak} against {plan}");
    }
}

#[test]
fn a_model_that_cannot_fit_is_refused_with_the_numbers() {
    let rig = Rig::take();
    let error = rig.try_load("sim:1GiB", &rig::model("tiny"), "--kv-cache-tokens 4000000").err().unwrap();
    let message = format!("{error:#}");
    assert!(message.contains("needs 1.34 GiB") && message.contains("the limit is 1 GiB"), "{message}");
    let advice = message.rsplit("; ").next().unwrap().strip_suffix(" would fit").unwrap();
    rig.load("sim:1GiB", &rig::model("tiny"), advice);
}

/// The events of one long prompt while something else holds all but `left` of the card.
fn events_beside_a_hoard(rig: &Rig, left: Option<i64>) -> (Vec<Event>, u64) {
    let mut engine =
        Engine::new(rig.load("sim:1GiB", &rig::model("tiny"), "--dtype f16 --kv-cache-tokens 4096"));
    let mut hoard = Vec::new();
    if let Some(left) = left {
        let take = |bytes: i64| Tensor::f_empty([bytes], (Kind::Uint8, tch::Device::Cuda(0))).ok();
        // cuBLAS borrows its workspace for every product.
        let spared = (take(left), take((8 << 20) + (128 << 10)));
        for size in [1 << 24, 1 << 21, 1 << 16, 1] {
            hoard.extend(std::iter::from_fn(|| take(size)));
        }
        drop(spared);
    }
    let job = Job {
        tokens: (0..2000).map(|at| at % 259).collect(),
        max_length: Tokens(2004),
        stop_tokens: vec![],
        sampling: Sampling::GREEDY,
    };
    let (client, mut events) = Client::new(&job, Lease(1), None);
    engine.offer(job, client);
    let held = shim::card_memory().unwrap().allocated;
    (0..200).for_each(|_| engine.step().unwrap());
    assert_eq!(shim::card_memory().unwrap().allocated, held);
    let report = engine.report(std::time::Instant::now()).unwrap();
    assert_eq!(report.used_pages, Pages(0));
    (std::iter::from_fn(|| events.try_recv().ok()).collect(), report.counters.oom_recoveries)
}

#[test]
fn a_step_that_runs_out_of_memory_is_retried_smaller() {
    let rig = Rig::take();
    let (expected, _) = events_beside_a_hoard(&rig, None);
    assert!(matches!(expected[..], [Event::Accepted, _, _, _, Event::Progress(Progress::LastToken(_))]));
    let (events, recoveries) = events_beside_a_hoard(&rig, Some(1 << 19));
    assert_eq!(events, expected);
    assert!(recoveries > 0);
    assert_eq!(events_beside_a_hoard(&rig, Some(0)).0, [Event::Accepted, Event::OutOfMemory]);
}
