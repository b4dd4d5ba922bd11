//! What a step asks of the simulated card.

use plimsoll_plan::units::{Pages, Tokens};
use plimsoll_text::Mask;
use plimsoll_worker::{
    batch::Chunk,
    device::sim,
    engine::{
        runner::Runner,
        sampling::{Draw, Edit},
    },
};

use crate::rig::{self, COSTLIEST, Rig};

/// Runs one step of sequences given as (start, new tokens).
fn step(runner: &mut Runner, sequences: &[(usize, usize)], draw: Draw) {
    let page_size = runner.plan.page_size;
    let needs: Vec<Pages> =
        sequences.iter().map(|(start, new)| page_size.pages_for(Tokens(start + new))).collect();
    let (tables, tokens) = (rig::interleaved_tables(&needs), vec![5; runner.plan.step().tokens.0]);
    let chunks = sequences.iter().zip(&tables);
    let chunks: Vec<_> = chunks
        .map(|(&(start, new), pages)| Chunk {
            tiles: &[],
            tokens: &tokens[..new],
            start,
            pages,
            logit_rows: 1,
        })
        .collect();
    let draws = vec![draw; chunks.len()];
    assert_eq!(runner.step(&chunks, &draws).unwrap().len(), chunks.len());
}

fn assert_lean(draw: Draw, uploads: u64) {
    let rig = Rig::take();
    let mut runner = rig.load("sim:1GiB", &rig::model("tiny"), "");
    runner.resize_cache(&Default::default(), Pages(24)).unwrap();
    let mut launches = |sequences: &[(usize, usize)]| {
        let before = sim::counts();
        step(&mut runner, sequences, draw);
        let after = sim::counts();
        assert_eq!((after.uploads - before.uploads, after.read_backs - before.read_backs), (uploads, 1));
        assert_eq!(after.flash_attention_calls - before.flash_attention_calls, 2, "one for each layer");
        after.launches - before.launches
    };
    assert_eq!(launches(&[(0, 7), (0, 300)]), launches(&[(7, 1), (300, 1), (0, 40), (0, 1), (0, 260)]));
    assert_eq!(launches(&[(8, 1), (301, 1)]), launches(&[(1, 1); 24]));
}

#[test]
fn a_step_is_one_upload_one_read_back_and_the_same_launches_for_any_batch() {
    assert_lean(Draw { logprobs: Some(5), ..Draw::plain(COSTLIEST, 0) }, 1);
}

#[test]
fn penalties_and_masks_add_one_upload_for_any_batch() {
    let (edits, mask) = ([Edit { token: 3, penalty: 1.5, offset: -1.0 }], Mask::all(259).with(&[9], false));
    assert_lean(Draw { edits: &edits, allowed: Some(&mask), ..Draw::plain(COSTLIEST, 0) }, 2);
}

#[test]
fn a_llama_decode_step_launches_at_most_20_kernels_a_layer() {
    let rig = Rig::take();
    for sequences in [1, 24] {
        let [two, three] = [2, 3].map(|layers| {
            let folder = rig::random_model(&serde_json::json!({"num_hidden_layers": layers}));
            let mut runner = rig.load("sim:1GiB", folder.path(), "");
            runner.resize_cache(&Default::default(), Pages(48)).unwrap();
            let before = sim::counts().launches;
            // The costliest kind, in which each sequence opens a page.
            step(&mut runner, &vec![(256, 1); sequences], Draw::plain(COSTLIEST, 0));
            sim::counts().launches - before
        });
        println!("{} launches a layer, and {} besides", three - two, two - 2 * (three - two));
        assert!(three - two <= 20);
    }
}
