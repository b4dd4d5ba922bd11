//! What `plimsoll plan` says of several models on one card.

use plimsoll_plan::{DeviceMemory, sharing};
use plimsoll_units::{Bytes, Pages};
use serde_json::{Value, json};

use super::plan_answer::Answer;

/// What each model claims of the card. One that a worker would refuse has no claims.
struct Together {
    /// What the claims may come to.
    room: Bytes,
    claims: Vec<Option<Claims>>,
}

struct Claims {
    with_short_context: Bytes,
    with_whole_context: Bytes,
    is_loaded_at_start: bool,
}

impl Together {
    fn new(answers: &[Answer], memory: DeviceMemory) -> Self {
        let plans = answers
            .iter()
            .filter_map(|answer| Some(answer.plans.as_ref()?.promise()));
        let room = memory.free().saturating_sub(sharing::unclaimed(plans));
        let mut left = room;
        let mut claims = Vec::new();
        for answer in answers {
            claims.push(answer.plans.as_ref().map(|plans| {
                let with_short_context = plans.need(Pages(0), room);
                Claims {
                    with_short_context,
                    with_whole_context: plans.need(plans.context_pages(), room),
                    is_loaded_at_start: with_short_context <= left,
                }
            }));
            if let Some(Some(own)) = claims.last()
                && own.is_loaded_at_start
            {
                left = left.saturating_sub(own.with_short_context);
            }
        }
        Self { room, claims }
    }

    fn all_fit(&self) -> bool {
        let fits =
            |claims: &Option<Claims>| claims.as_ref().is_some_and(|own| own.is_loaded_at_start);
        self.claims.iter().all(fits)
    }
}

pub fn text(answers: &[Answer], memory: DeviceMemory) -> String {
    let together = Together::new(answers, memory);
    let count = answers.len();
    let at_start = together
        .claims
        .iter()
        .flatten()
        .filter(|own| own.is_loaded_at_start)
        .count();
    let limit = memory.limit;
    let verdict = if together.all_fit() {
        format!("`plimsoll serve` will keep the {count} models in {limit} together.")
    } else {
        format!(
            "`plimsoll serve` will start with {at_start} of the {count} models in {limit}, and swap them as requests come."
        )
    };
    let mut lines = vec![
        verdict,
        format!(
            "Models run together while their needs come to no more than {}.\n",
            together.room
        ),
        "  Short context  Whole context  Model".to_owned(),
    ];
    for (answer, claims) in answers.iter().zip(&together.claims) {
        lines.push(match claims {
            Some(own) => format!(
                "  {:>13}  {:>13}  {}",
                own.with_short_context, own.with_whole_context, answer.name
            ),
            None => format!("  {:>13}  {:>13}  {}", "refused", "", answer.name),
        });
    }
    lines.push(String::new());
    lines.extend(answers.iter().map(Answer::outlook));
    lines.push("\nPlan a model by itself for the details.".to_owned());
    lines.join("\n")
}

pub fn json(answers: &[Answer], memory: DeviceMemory) -> Value {
    let together = Together::new(answers, memory);
    let of_model = |(answer, claims): (&Answer, &Option<Claims>)| {
        let claims = claims.as_ref();
        json!({
            "name": answer.name,
            "short_context_bytes": claims.map(|own| own.with_short_context.0),
            "whole_context_bytes": claims.map(|own| own.with_whole_context.0),
            "loaded_at_start": claims.is_some_and(|own| own.is_loaded_at_start),
            "alone": answer.json(),
        })
    };
    json!({
        "fit_together": together.all_fit(),
        "limit_bytes": memory.limit.0,
        "room_bytes": together.room.0,
        "models": Value::from_iter(answers.iter().zip(&together.claims).map(of_model)),
    })
}
