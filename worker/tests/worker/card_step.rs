//! What a step asks of the simulated GPU.

use plimsoll_plan::buffers::decode_kernels;
use plimsoll_text::TokenBitmask;
use plimsoll_units::{Pages, Tokens};
use plimsoll_worker::{
    batch::Chunk,
    device::sim::{self, KernelCounts},
    engine::{
        job::Job,
        runner::Runner,
        sampling::{Edit, SampleRequest, Sampling},
    },
};
use serde_json::json;

use crate::{
    rig::{self, COSTLIEST, Rig},
    stand_in::{self, StandIn, job},
};

/// What some work asked for.
#[derive(Debug, PartialEq)]
struct Cost {
    ours: KernelCounts,
    libtorch_launches: u64,
    allocations: u64,
}

fn cost_of(work: impl FnOnce()) -> Cost {
    let ours = sim::kernel_counts();
    let libtorch = sim::counts();
    work();
    let now = sim::kernel_counts();
    Cost {
        ours: KernelCounts {
            kernels: now.kernels - ours.kernels,
            kernel_launches: now.kernel_launches - ours.kernel_launches,
            graph_launches: now.graph_launches - ours.graph_launches,
            uploads: now.uploads - ours.uploads,
            downloads: now.downloads - ours.downloads,
            waits: now.waits - ours.waits,
        },
        libtorch_launches: sim::counts().launches - libtorch.launches,
        allocations: sim::counts().allocations - libtorch.allocations,
    }
}

/// Runs one step of sequences given as (start, new tokens).
fn step(runner: &mut Runner, sequences: &[(usize, usize)], request: SampleRequest) -> Cost {
    let page_size = runner.plan.page_size;
    let needs: Vec<Pages> = sequences
        .iter()
        .map(|(start, new)| page_size.pages_for(Tokens(start + new)))
        .collect();
    let tables = rig::interleaved_tables(runner, &needs);
    let tokens = vec![5; runner.plan.step().tokens.0];
    let chunks = sequences.iter().zip(&tables);
    let chunks: Vec<_> = chunks
        .map(|(&(start, new), block_tables)| Chunk {
            tokens: &tokens[..new],
            start,
            block_tables,
            logit_rows: 1,
            ..Chunk::default()
        })
        .collect();
    let requests = vec![request; chunks.len()];
    cost_of(|| assert_eq!(runner.step(&chunks, &requests).unwrap().len(), chunks.len()))
}

/// Gives the runner its workspace, and 600 pages in each cache group.
fn warm(mut runner: Runner) -> Runner {
    let pages = Pages(600) * runner.plan.cache_groups.num_groups();
    runner.resize_cache(&Default::default(), pages).unwrap();
    step(&mut runner, &[(0, 2)], SampleRequest::plain(COSTLIEST, 0));
    runner
}

#[test]
fn a_step_with_prompts_is_one_upload_one_wait_and_the_same_launches_for_any_batch() {
    let rig = Rig::take();
    let mut runner = warm(rig.load("sim:1GiB", &rig::model("tiny"), ""));
    let edits = [Edit {
        token: 3,
        penalty: 1.5,
        offset: -1.0,
    }];
    let mask = TokenBitmask::all(259).with(&[9], false);
    let scored = SampleRequest {
        logprobs: Some(5),
        ..SampleRequest::plain(COSTLIEST, 0)
    };
    let two_prompts = step(&mut runner, &[(0, 7), (0, 300)], scored);
    assert_eq!(two_prompts.ours.uploads, 1);
    assert_eq!(two_prompts.ours.downloads, 1);
    assert_eq!(two_prompts.ours.waits, 1);
    let processed = SampleRequest {
        edits: &edits,
        allowed: Some(&mask),
        ..scored
    };
    let mixed_batch = [(7, 1), (300, 1), (0, 40), (0, 1), (0, 260)];
    for request in [scored, processed] {
        assert_eq!(step(&mut runner, &mixed_batch, request), two_prompts);
    }
}

#[test]
fn a_decode_step_is_one_graph_of_ten_kernels_a_layer_for_every_encoding_and_capability() {
    let rig = Rig::take();
    let floats = ["", "--quantize int8", "--quantize int4"].map(|flags| ("tiny", flags));
    let models = [
        "gptq4", "gptq4_v2", "gptq8", "awq", "mistral", "qwen2", "qwen3",
    ];
    let others = models.map(|model| (model, ""));
    let edits = [Edit {
        token: 3,
        penalty: 1.5,
        offset: -1.0,
    }];
    let mask = TokenBitmask::all(259).with(&[9], false);
    let request = SampleRequest {
        edits: &edits,
        allowed: Some(&mask),
        logprobs: Some(20),
        ..SampleRequest::plain(COSTLIEST, 0)
    };
    for device in ["sim:1GiB@7.5", "sim:1GiB@8.6", "sim:1GiB@9.0"] {
        for (model, flags) in floats.into_iter().chain(others) {
            let mut runner = warm(rig.load(device, &rig::model(model), flags));
            // The four are the embedding, the last norm, the head and the sampler.
            let kernels = 10 * runner.model.layers.len() as u64 + 4;
            let ours = KernelCounts {
                kernels,
                kernel_launches: 0,
                graph_launches: 1,
                uploads: 1,
                downloads: 1,
                waits: 1,
            };
            let expected = Cost {
                ours,
                libtorch_launches: 0,
                allocations: 0,
            };
            for sequences in [vec![(256, 1)], vec![(256, 1); 24], vec![(3, 1); 512]] {
                let cost = step(&mut runner, &sequences, request);
                assert_eq!(cost, expected, "{model} {flags} on {device}");
            }
        }
    }
}

struct Run {
    tokens: Vec<Vec<u32>>,
    graph_launches_in_two_turns: u64,
    graph_launches: u64,
    steps: u64,
}

#[test]
fn decode_steps_are_queued_ahead_with_no_step_wasted_and_no_token_changed() {
    let rig = Rig::take();
    let run = |flags| {
        let mut stand_in = StandIn::new(rig.load("sim:1GiB", &rig::model("tiny"), flags), "");
        let stream = |seed, output| {
            let sampling = Sampling {
                seed: seed as u64,
                ..COSTLIEST
            };
            job(seed, 9, output, sampling)
        };
        stand_in.add(stream(1, 40));
        stand_in.add(stream(2, 12));
        // The first turn prefills. The second queues the third's step as well as its own.
        let start = cost_of(|| stand_in.turns(2)).ours.graph_launches;
        let rest = cost_of(|| {
            stand_in.turns(3);
            stand_in.add(stream(3, 20));
            stand_in.turns(37);
        });
        let steps = stand_in.report().counters.steps;
        Run {
            tokens: stand_in::tokens(stand_in.finish()),
            graph_launches_in_two_turns: start,
            graph_launches: start + rest.ours.graph_launches,
            steps,
        }
    };
    let with_graphs = run("");
    assert_eq!(with_graphs.graph_launches_in_two_turns, 2);
    assert_eq!(
        with_graphs.graph_launches,
        with_graphs.steps - 2,
        "every step but the two with prompts is one graph launch"
    );
    assert_eq!(with_graphs.tokens, run("--disable-kernels graphs").tokens);
}

#[test]
fn a_queued_step_serves_the_sequences_that_remain_and_is_thrown_away_for_any_other() {
    let rig = Rig::take();
    let mut runner = warm(rig.load("sim:1GiB", &rig::model("tiny"), ""));
    let tables = rig::interleaved_tables(&runner, &[Pages(1); 3]);
    let mut decode = |ahead, start, sequences: &[(usize, u32)]| {
        let chunk = |(index, token): &'_ (usize, u32)| (tables[*index].clone(), [*token]);
        let owned: Vec<_> = sequences.iter().map(chunk).collect();
        let chunks: Vec<_> = owned
            .iter()
            .map(|(block_tables, tokens)| Chunk {
                tokens,
                start,
                block_tables,
                logit_rows: 1,
                ..Chunk::default()
            })
            .collect();
        let request = SampleRequest {
            logprobs: Some(3),
            ..SampleRequest::plain(COSTLIEST, start + 1)
        };
        let requests = vec![request; chunks.len()];
        let mut sampled = Vec::new();
        let cost = cost_of(|| sampled = runner.step_ahead_if(ahead, &chunks, &requests).unwrap());
        let sampled: Vec<_> = sampled.into_iter().map(Option::unwrap).collect();
        (sampled, cost.ours.graph_launches)
    };
    let mut three_steps = |ahead, change: u32| {
        let (first, _) = decode(ahead, 0, &[(0, 10), (1, 20), (2, 30)]);
        let changed = (first[2].token + change) % 259;
        let (second, launches) = decode(ahead, 1, &[(0, first[0].token), (2, changed)]);
        let (third, _) = decode(false, 2, &[(2, second[1].token)]);
        ([second, third], launches)
    };
    for (change, launches) in [(0, 1), (1, 2)] {
        let expected = three_steps(false, change).0;
        assert_eq!(three_steps(true, change), (expected, launches));
    }
}

#[test]
fn edits_that_do_not_fit_one_upload_are_sampled_in_more_rounds() {
    const VOCABULARY: usize = 5000;
    let rig = Rig::take();
    let folder = rig::random_model(&json!({"vocab_size": VOCABULARY}));
    let runner = rig.load("sim:1GiB", folder.path(), "--max-num-seqs 8 --context 64");
    let mut stand_in = StandIn::new(runner, "");
    let favouring = |token: u32| Job {
        biases: (0..VOCABULARY as u32)
            .map(|other| (other, if other == token { 50.0 } else { -50.0 }))
            .collect(),
        vocabulary: VOCABULARY,
        ..job(token as usize, 3, 2, Sampling::GREEDY)
    };
    let cost = cost_of(|| {
        for (token, stream) in (100..).zip(stand_in.run((100..108).map(favouring))) {
            assert_eq!(stream.job.tokens[3..], [token; 2]);
        }
    });
    assert!(cost.ours.uploads > 2 * cost.ours.waits, "{cost:?}");
}

#[test]
fn the_flags_bound_a_step() {
    let rig = Rig::take();
    for (device, flags, tokens, sequences) in [
        ("sim:1GiB", "", 2048, 512),
        ("sim:1GiB", "--max-num-seqs 3", 2048, 3),
        ("sim:1GiB", "--max-num-batched-tokens 100", 100, 100),
        (
            "sim:1GiB",
            "--max-num-batched-tokens 4096 --max-num-seqs 1",
            4096,
            1,
        ),
        ("cpu", "--max-num-seqs 300", 300, 300),
    ] {
        let runner = rig.load(device, &rig::model("tiny"), flags);
        assert_eq!(runner.plan.step().tokens.0, tokens, "{flags}");
        assert_eq!(runner.plan.step().sequences, sequences, "{flags}");
        let mut stand_in = StandIn::new(runner, "");
        for seed in 0..sequences + 2 {
            stand_in.add(job(seed, 2, 3, Sampling::GREEDY));
        }
        stand_in.turns(1);
        assert_eq!(stand_in.report().leases.len(), sequences);
        stand_in.finish();
    }
}

#[test]
fn a_decode_step_of_every_kind_of_layer_is_one_graph_of_the_planned_kernels() {
    let rig = Rig::take();
    for model in [
        "mixtral",
        "gpt_oss_mxfp4",
        "gemma4",
        "gemma4_moe",
        "qwen3_5_moe",
        "fp8_blocks",
    ] {
        let runner = rig.load("sim:1GiB", &rig::model(model), "");
        let of_layers: usize = runner.model.layers.iter().map(decode_kernels).sum();
        let mut stand_in = StandIn::new(runner, "");
        for seed in 0..3 {
            stand_in.add(job(seed, 3, 9, Sampling::GREEDY));
        }
        stand_in.turns(3);
        let cost = cost_of(|| stand_in.turns(1));
        assert_eq!(cost.ours.graph_launches, 1, "{model}");
        assert_eq!(cost.ours.kernel_launches, 0, "{model}");
        assert_eq!(cost.ours.waits, 1, "{model}");
        assert_eq!(cost.allocations, 0, "{model}");
        let besides_layers = cost.ours.kernels as usize - of_layers;
        assert!(
            (4..=8).contains(&besides_layers),
            "{model}: {besides_layers}"
        );
    }
}
