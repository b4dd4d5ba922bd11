//! LoRA adapters through the engine, against what PEFT generated.

use std::path::Path;

use plimsoll_model::lora::Adapter;
use plimsoll_units::{Bytes, Tokens};
use plimsoll_worker::{
    backend::self_check::difference,
    batch::Chunk,
    device::shim,
    engine::{job::Job, runner::Runner},
};
use serde::Deserialize;

use crate::{
    rig::{self, BACKENDS, Rig},
    stand_in::{StandIn, Stream},
};

const OF_TINY: [&str; 3] = ["plain", "patterns", "rslora"];

#[derive(Deserialize)]
struct Reference {
    prompt_ids: Vec<u32>,
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    adapter: Option<String>,
    base: String,
    output_ids: Vec<u32>,
    log_probabilities: Vec<f32>,
}

fn load(rig: &Rig, device: &str, base: &Path, adapters: &[&str], flags: &str) -> Runner {
    let read =
        |name: &&str| Adapter::read(name, &rig::fixtures().join("adapters").join(name)).unwrap();
    let adapters = adapters.iter().map(read).collect();
    rig.try_load_adapted(device, base, adapters, flags).unwrap()
}

fn logprobs(stream: &Stream) -> Vec<f32> {
    let sampled = stream.sampled.iter();
    sampled
        .map(|sampled| sampled.logprobs.as_ref().unwrap().logprob)
        .collect()
}

impl Reference {
    fn read() -> Self {
        rig::reference("lora.json")
    }

    fn job(&self, adapter: Option<usize>) -> Job {
        Job {
            adapter,
            logprobs: Some(0),
            ..rig::plain_job(self.prompt_ids.clone(), 8)
        }
    }

    /// The base and the three adapters of `tiny`, which all have the same prompt.
    fn batch(&self) -> [Job; 4] {
        [None, Some(0), Some(1), Some(2)].map(|adapter| self.job(adapter))
    }
}

impl Case {
    fn assert_generated_by(&self, stream: &Stream, tolerance: f32, context: &str) {
        let tokens: Vec<_> = stream.sampled.iter().map(|sampled| sampled.token).collect();
        assert_eq!(tokens, self.output_ids, "{:?} {context}", self.adapter);
        let error = difference(&logprobs(stream), &self.log_probabilities);
        assert!(error < tolerance, "{:?} {context}: {error}", self.adapter);
    }
}

#[test]
fn three_adapters_and_the_base_in_one_batch_match_peft_and_share_no_prefix() {
    let rig = Rig::take();
    let reference = Reference::read();
    for ((device, flags), tolerance) in BACKENDS.into_iter().zip([1e-4, 1e-4, 0.03]) {
        let mut stand_in =
            StandIn::new(load(&rig, device, &rig::model("tiny"), &OF_TINY, flags), "");
        for cached in [Tokens(0), Tokens(32)] {
            let steps_before = stand_in.report().counters.steps;
            let streams = stand_in.run(reference.batch());
            assert_eq!(stand_in.report().counters.steps - steps_before, 8);
            for (case, stream) in reference.cases.iter().zip(&streams) {
                case.assert_generated_by(stream, tolerance, flags);
                assert_eq!(stream.cached, Some(cached));
            }
        }
    }
}

#[test]
fn adapters_of_fused_transposed_and_recurrent_modules_match_peft() {
    let rig = Rig::take();
    let reference = Reference::read();
    for case in &reference.cases[4..] {
        let name = case.adapter.as_deref().unwrap();
        for ((device, flags), tolerance) in BACKENDS.into_iter().zip([2e-4, 2e-4, 0.05]) {
            let runner = load(&rig, device, &rig::model(&case.base), &[name], flags);
            let stream = StandIn::new(runner, "")
                .run([reference.job(Some(0))])
                .remove(0);
            case.assert_generated_by(&stream, tolerance, flags);
        }
    }
}

/// The log-probabilities of the prompt's own tokens, which no choice of a token can send astray.
fn scores(runner: Runner, reference: &Reference, adapter: Option<usize>) -> Vec<f32> {
    let job = Job {
        unscored: reference.prompt_ids.len() - 1,
        max_length: Tokens(reference.prompt_ids.len() + 1),
        ..reference.job(adapter)
    };
    let mut scores = logprobs(&StandIn::new(runner, "").run([job])[0]);
    scores.pop();
    scores
}

#[test]
fn an_adapter_changes_a_packed_base_as_it_changes_one_of_floats() {
    let rig = Rig::take();
    let reference = Reference::read();
    for (adapter, floats, packed, packing) in [
        ("patterns", "tiny", "tiny", "--quantize int8"),
        ("granite", "granite", "gguf/granite.gguf", ""),
    ] {
        let of_floats = |index| {
            let runner = load(&rig, "cpu", &rig::model(floats), &[adapter], "--dtype f32");
            scores(runner, &reference, index)
        };
        let expected = of_floats(Some(0));
        let effect = difference(&of_floats(None), &expected);
        for (device, flags) in BACKENDS {
            let flags = format!("{flags} {packing}");
            let runner = load(&rig, device, &rig::model(packed), &[adapter], &flags);
            let error = difference(&scores(runner, &reference, Some(0)), &expected);
            assert!(
                error < effect / 10.0,
                "{packed} {flags}: {error} against {effect}"
            );
        }
    }
}

#[test]
fn adapters_move_with_their_weights_and_are_in_the_plan_at_every_level() {
    let rig = Rig::take();
    let reference = Reference::read();
    let allocated = || Bytes(shim::card_memory(0).unwrap().allocated);
    let flags = "--dtype f32 --offload auto --max-num-batched-tokens 256";
    let base = rig.load("sim:1GiB", &rig::model("tiny"), flags);
    let base_planned = base.plan.weights;
    let base_allocated = allocated();
    drop(base);

    let mut runner = load(&rig, "sim:1GiB", &rig::model("tiny"), &OF_TINY, flags);
    let planned = runner.plan.weights.saturating_sub(base_planned);
    assert_eq!(allocated().saturating_sub(base_allocated), planned);

    let tokens: Vec<u32> = reference
        .prompt_ids
        .iter()
        .copied()
        .cycle()
        .take(256)
        .collect();
    let mut expected = Vec::new();
    for plan in runner.plans.levels().to_vec() {
        runner.move_to(plan.clone()).unwrap();
        let tables = rig::allocate(&mut runner, &[tokens.len()]);
        let chunk = Chunk {
            tokens: &tokens,
            block_tables: &tables[0],
            adapter: Some(1),
            logit_rows: 1,
            ..Chunk::default()
        };
        runner.device.restart_peak().unwrap();
        let logits = runner.logits(&[chunk]).unwrap();
        assert!(runner.device.peak_since_restart().unwrap() <= plan.workspace());
        if expected.is_empty() {
            expected.clone_from(&logits);
        }
        assert!(difference(&logits, &expected) < 1e-4, "{}", plan.placement);
    }
}
