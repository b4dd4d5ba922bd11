//! Which models are on a device, and how much of it each may have. This is a function of their
//! claims and the time, with no tensors and no clock.
//!
//! Models are taken in the order of their [`Rank`] for as long as their needs fit. A model that
//! cannot get in first makes those in its way stop taking sequences. If they still have some after
//! [`PATIENCE`], they are unloaded and wait in their turn. So no model starves.

use std::{
    cmp::Reverse,
    time::{Duration, Instant},
};

use plimsoll_units::Bytes;

/// How long a model waits for others' streams to end. It is also the least time for which a model
/// that has just been loaded keeps the device.
pub const PATIENCE: Duration = Duration::from_secs(10);
/// A model's turn is at least this many times as long as its load.
const TURN_PER_LOAD: u32 = 4;
/// For this part of its turn, a model takes new sequences whoever waits.
const OPEN_FRACTION: u32 = 10;

#[derive(Debug, Clone, Copy, Default)]
pub struct Claim {
    /// The model cannot run its longest sequence with less.
    pub need: Bytes,
    /// More would not make it faster now. This is at least `need`.
    pub want: Bytes,
    pub holds: Bytes,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    Loading,
    /// The model is loaded, and has sequences.
    Running(Turn),
    Idle {
        since: Instant,
    },
    /// The model has sequences, and is not loaded.
    Waiting {
        since: Instant,
    },
    /// The worker has just started, and loads the model if there is room.
    Expected,
    Unloaded,
}

/// A model's time on the device, from the end of its load.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Turn {
    began: Instant,
    length: Duration,
}

impl Turn {
    pub fn after_load(load_time: Duration, now: Instant) -> Self {
        Self {
            began: now,
            length: PATIENCE.max(load_time * TURN_PER_LOAD),
        }
    }
}

/// What a model that is to be on the device gets.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Grant {
    pub budget: Bytes,
    /// Whether it must decline new sequences, because it is in the way of a model that waits.
    pub is_yielding: bool,
}

/// The strongest claim to the device comes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Loading,
    InItsTurn(Instant),
    Overdue(Instant),
    Running(Reverse<Instant>),
    Waiting(Instant),
    Idle(Reverse<Instant>),
    Expected,
}

impl State {
    fn rank(self, now: Instant) -> Option<Rank> {
        Some(match self {
            Self::Loading => Rank::Loading,
            Self::Running(turn) if now < turn.began + turn.length => Rank::InItsTurn(turn.began),
            Self::Running(turn) => Rank::Running(Reverse(turn.began)),
            Self::Waiting { since } if now >= since + PATIENCE => Rank::Overdue(since),
            Self::Waiting { since } => Rank::Waiting(since),
            Self::Idle { since } => Rank::Idle(Reverse(since)),
            Self::Expected => Rank::Expected,
            Self::Unloaded => return None,
        })
    }

    pub fn is_on_device(self) -> bool {
        matches!(self, Self::Loading | Self::Running(_) | Self::Idle { .. })
    }

    fn is_busy(self) -> bool {
        matches!(self, Self::Running(_) | Self::Waiting { .. })
    }
}

/// An entry for each model, which is `None` if the model is not to be on the device. The claims must
/// each fit `room` alone.
pub fn decide(models: &[(State, Claim)], room: Bytes, now: Instant) -> Vec<Option<Grant>> {
    let ranks: Vec<_> = models.iter().map(|(state, _)| state.rank(now)).collect();
    let chosen = choose(models, &ranks, room);
    let in_the_way = in_the_way(models, &chosen, room, now);
    let grant = |(index, budget): (usize, Option<Bytes>)| {
        Some(Grant {
            budget: budget?,
            is_yielding: in_the_way.contains(&index),
        })
    };
    budgets(models, &chosen, room)
        .into_iter()
        .enumerate()
        .map(grant)
        .collect()
}

/// The indices of the models that get the device.
fn choose(models: &[(State, Claim)], ranks: &[Option<Rank>], room: Bytes) -> Vec<usize> {
    let mut order: Vec<usize> = (0..models.len())
        .filter(|&index| ranks[index].is_some())
        .collect();
    order.sort_by_key(|&index| ranks[index]);

    let mut chosen = Vec::new();
    let mut left = room;
    let mut is_reserved = false;
    for index in order {
        let (state, claim) = models[index];
        if claim.need <= left && (state.is_on_device() || !is_reserved) {
            left = left.saturating_sub(claim.need);
            chosen.push(index);
        } else if matches!(ranks[index], Some(Rank::Overdue(_))) {
            // No other model may begin a turn that this one would have to wait for.
            is_reserved = true;
        }
    }
    chosen
}

/// The running models that would have to leave for the model that has waited longest.
fn in_the_way(
    models: &[(State, Claim)],
    chosen: &[usize],
    room: Bytes,
    now: Instant,
) -> Vec<usize> {
    let rank = |(index, (state, _)): (usize, &(State, Claim))| match *state {
        State::Loading => Some(Rank::Loading),
        State::Running(turn) => Some(Rank::Running(Reverse(turn.began))),
        State::Waiting { since } if !chosen.contains(&index) => Some(Rank::Overdue(since)),
        _ => None,
    };
    let mut ranks: Vec<_> = models.iter().enumerate().map(rank).collect();
    let is_waiter = |rank: &Rank| matches!(rank, Rank::Overdue(_));
    let first_waiter = ranks.iter().flatten().copied().filter(is_waiter).min();
    for rank in &mut ranks {
        rank.take_if(|rank| is_waiter(rank) && Some(*rank) != first_waiter);
    }

    let staying = choose(models, &ranks, room);
    let has_had_its_chance = |index: &usize| matches!(models[*index].0, State::Running(turn) if now >= turn.began + turn.length / OPEN_FRACTION);
    let leaving = chosen
        .iter()
        .copied()
        .filter(|index| !staying.contains(index));
    leaving.filter(has_had_its_chance).collect()
}

/// Each chosen model is sure of its need, and the busy ones of equal parts of the rest, as far as they
/// want it. A model may also have whatever the others neither hold nor are sure of.
fn budgets(models: &[(State, Claim)], chosen: &[usize], room: Bytes) -> Vec<Option<Bytes>> {
    let mut sure: Vec<Bytes> = models.iter().map(|(_, claim)| claim.need).collect();
    let mut spare = room.saturating_sub(chosen.iter().map(|&index| sure[index]).sum());
    let beyond_need = |index: usize| models[index].1.want.saturating_sub(models[index].1.need);
    let mut busy: Vec<usize> = chosen
        .iter()
        .copied()
        .filter(|&index| models[index].0.is_busy())
        .collect();
    busy.sort_by_key(|&index| beyond_need(index));
    for (served, &index) in busy.iter().enumerate() {
        let extra = beyond_need(index).min(spare / (busy.len() - served));
        sure[index] = sure[index] + extra;
        spare = spare.saturating_sub(extra);
    }

    let taken = |index: usize| sure[index].max(models[index].1.holds);
    let all_taken: Bytes = chosen.iter().map(|&index| taken(index)).sum();
    let budget = |index: usize| {
        let of_others = all_taken.saturating_sub(taken(index));
        chosen
            .contains(&index)
            .then(|| room.saturating_sub(of_others).max(sure[index]))
    };
    (0..models.len()).map(budget).collect()
}
