//! Which models get a device, in virtual time and with no tensors.

use std::time::{Duration, Instant};

use plimsoll_units::Bytes;
use plimsoll_worker::engine::models::turns::{Claim, PATIENCE, State, Turn, decide};
use proptest::prelude::*;

use crate::rig::seeded;

const ROOM: Bytes = Bytes(100);
const TICK: Duration = Duration::from_millis(500);

fn claim(need: u64, want: u64, holds: u64) -> Claim {
    Claim {
        need: Bytes(need),
        want: Bytes(want),
        holds: Bytes(holds),
    }
}

fn running(since: Instant) -> State {
    State::Running(Turn::after_load(Duration::ZERO, since))
}

fn budgets(models: &[(State, Claim)], now: Instant) -> Vec<Option<u64>> {
    let grants = decide(models, ROOM, now).into_iter();
    grants.map(|grant| Some(grant?.budget.0)).collect()
}

#[test]
fn the_least_recently_used_idle_model_leaves_and_only_if_that_helps() {
    let start = Instant::now();
    let now = start + TICK;
    let mut models = [
        (State::Idle { since: now }, claim(30, 30, 30)),
        (State::Idle { since: start }, claim(30, 30, 30)),
        (running(now), claim(30, 30, 30)),
        (State::Waiting { since: now }, claim(40, 40, 0)),
    ];
    assert_eq!(budgets(&models, now), [Some(30), None, Some(30), Some(40)]);
    models[3].1 = claim(80, 80, 0);
    assert_eq!(budgets(&models, now), [Some(40), Some(40), Some(40), None]);
}

#[test]
fn an_idle_models_cache_is_taken_only_as_far_as_a_busy_one_wants_it() {
    let now = Instant::now();
    let idle = (State::Idle { since: now }, claim(20, 20, 60));
    assert_eq!(
        budgets(&[idle, (running(now), claim(20, 30, 20))], now),
        [Some(70), Some(40)]
    );
    assert_eq!(
        budgets(&[idle, (running(now), claim(20, 500, 20))], now),
        [Some(20), Some(80)]
    );
}

#[test]
fn only_a_model_that_is_in_the_way_stops_taking_sequences() {
    let start = Instant::now();
    let now = start + PATIENCE / 2;
    let models = [
        (running(start), claim(60, 60, 60)),
        (running(start), claim(10, 10, 10)),
        (State::Waiting { since: now }, claim(50, 50, 0)),
    ];
    let grants = decide(&models, ROOM, now).into_iter();
    let yields: Vec<_> = grants.map(|grant| Some(grant?.is_yielding)).collect();
    assert_eq!(yields, [Some(true), Some(false), None]);
}

proptest! {
    #![proptest_config(seeded(200))]

    /// No stream ever ends here, which is the worst case.
    #[test]
    fn every_model_keeps_getting_turns_and_no_two_are_promised_the_same_memory(
        sizes in prop::collection::vec((1..=100_u64, 0..100_u64), 2..7),
    ) {
        let mut now = Instant::now();
        let waiting = |&(need, more)| (State::Waiting { since: now }, claim(need, need + more, 0));
        let mut models: Vec<_> = sizes.iter().map(waiting).collect();
        let longest_wait = (PATIENCE + TICK) * (models.len() as u32 + 1);
        for tick in 0..600 {
            let grants = decide(&models, ROOM, now);
            for ((state, claim), grant) in models.iter_mut().zip(&grants) {
                claim.holds = claim.holds.min(grant.map_or(Bytes(0), |grant| grant.budget));
                match (*state, grant) {
                    (State::Waiting { .. }, Some(_)) => *state = running(now),
                    (State::Waiting { since }, None) => prop_assert!(now - since <= longest_wait),
                    (_, None) => *state = State::Waiting { since: now },
                    (_, Some(grant)) => prop_assert!(grant.budget >= claim.need),
                }
            }
            // One model runs a step, and takes all that it may.
            let index = tick % models.len();
            if let Some(grant) = grants[index] {
                models[index].1.holds = grant.budget;
            }
            let held: Bytes = models.iter().map(|(_, claim)| claim.holds).sum();
            prop_assert!(held <= ROOM);
            now += TICK;
        }
    }
}
