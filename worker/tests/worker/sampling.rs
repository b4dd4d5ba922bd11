//! Both samplers, against the distributions that their settings define and against each other.

use plimsoll_worker::engine::sampling::{Draw, Pick, Sampling, card, host};
use proptest::{collection::vec, prelude::*};
use tch::Tensor;

use crate::rig::{Rig, seeded};

/// The picks of the host's sampler and of the card's, with the same logits for each draw.
fn picks(rig: &Rig, logits: &[f32], draws: &[Draw]) -> [Vec<Pick>; 2] {
    let upload = |values: &[f32]| Tensor::from_slice(values).to_device(rig.device("sim:1GiB").torch());
    let rows = upload(&logits.repeat(draws.len())).view([draws.len() as i64, -1]);
    [
        draws.iter().map(|draw| host::pick(&mut logits.to_vec(), draw)).collect(),
        card::pick(&rows, &upload(&card::settings(draws, logits.len())), draws).unwrap(),
    ]
}

#[test]
fn tokens_are_picked_as_often_as_the_settings_say() {
    const DRAWS: usize = 20_000;
    let rig = Rig::take();
    let logits = [0.1_f32, 0.4, 0.2, 0.3, 0.0].map(f32::ln);
    for (temperature, top_k, top_p, weights) in [
        (0.0, 0, 1.0, [0, 1, 0, 0, 0]),
        (1.0, 0, 1.0, [1, 4, 2, 3, 0]),
        (0.5, 0, 1.0, [1, 16, 4, 9, 0]),
        (1.0, 2, 1.0, [0, 4, 0, 3, 0]),
        (1.0, 99, 0.75, [0, 4, 2, 3, 0]),
        // Top-p counts within what top-k has left: 7/9 of it is enough.
        (1.0, 3, 0.75, [0, 4, 0, 3, 0]),
        (1.0, 0, 1e-30, [0, 1, 0, 0, 0]),
        (1e-30, 0, 1.0, [0, 1, 0, 0, 0]),
        (f32::MAX, 0, 1.0, [1, 1, 1, 1, 0]),
    ] {
        let draw = |n: usize| Draw {
            sampling: Sampling { temperature, top_k, top_p, seed: n as u64 / 100 },
            position: n % 100,
        };
        for picks in picks(&rig, &logits, &(0..DRAWS).map(draw).collect::<Vec<_>>()) {
            for (token, weight) in (0..).zip(weights) {
                let share = picks.iter().filter(|&&pick| pick == Some(token)).count() as f64 / DRAWS as f64;
                let expected = f64::from(weight) / f64::from(weights.iter().sum::<i32>());
                let close = if weight == 0 { share == 0.0 } else { (share - expected).abs() < 0.015 };
                assert!(close, "token {token} at ({temperature}, {top_k}, {top_p}): {share}, not {expected}");
            }
        }
    }
}

#[test]
fn overflowed_logits_give_no_token() {
    let rig = Rig::take();
    let random = Sampling { temperature: 1.0, top_k: 2, top_p: 0.5, seed: 0 };
    let draws = [Sampling::GREEDY, random].map(|sampling| Draw { sampling, position: 0 });
    for logits in [[1.0, f32::NAN, 2.0], [1.0, f32::INFINITY, 2.0], [f32::NEG_INFINITY; 3]] {
        assert_eq!(picks(&rig, &logits, &draws), [[None, None], [None, None]]);
    }
}

fn draws() -> impl Strategy<Value = Draw> {
    let temperature = prop_oneof![Just(0.0), 0.1..2.0_f32];
    let top_p = prop_oneof![Just(1.0), 0.01..1.0_f32];
    (temperature, prop_oneof![Just(0), 1..300_usize], top_p, any::<u64>(), 0..5000_usize).prop_map(
        |(temperature, top_k, top_p, seed, position)| Draw {
            sampling: Sampling { temperature, top_k, top_p, seed },
            position,
        },
    )
}

proptest! {
    #![proptest_config(seeded(200))]

    /// Logits are in steps of a quarter, so that ties are common, as they are in 16 bits.
    #[test]
    fn a_draw_picks_the_same_token_on_either_device_and_in_any_company(
        logits in vec((-40..40).prop_map(|n| n as f32 / 4.0), 1..200),
        draws in vec(draws(), 1..8),
    ) {
        let rig = Rig::take();
        let [on_host, on_card] = picks(&rig, &logits, &draws);
        prop_assert_eq!(&on_host, &on_card);
        prop_assert_eq!(&picks(&rig, &logits, &draws[..1])[1], &on_card[..1]);
    }
}
