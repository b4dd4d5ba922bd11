//! Log-probabilities in the form of Triton's vLLM backend: a JSON list with an object for each
//! token, whose keys are the ids of that token and of its alternatives.

use std::borrow::Cow;

use plimsoll_text::Vocabulary;
use plimsoll_units::Bytes;
use serde::{Serialize, Serializer};

use crate::stream::Token;

/// JSON has no infinity, so lower log-probabilities become this one.
const MIN_LOGPROB: f32 = -9999.0;
/// The most that an entry takes in the text, beside its `decoded_token`.
const ENTRY_BYTES: Bytes = Bytes(80);

#[derive(Serialize)]
struct Entry<'a> {
    logprob: f32,
    /// The likeliest token has rank 1. A worker ranks only the alternatives, so a sampled token
    /// that is not among them has none.
    rank: Option<usize>,
    decoded_token: Cow<'a, str>,
}

/// Serializes as a map from token ids to entries, with the sampled token first.
struct Position<'a>(&'a Token, &'a Vocabulary);

impl Serialize for Position<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(token, vocabulary) = *self;
        let entry = |(id, logprob): (u32, f32)| {
            let place = token.top().position(|(other, _)| other == id);
            let entry = Entry {
                logprob: logprob.max(MIN_LOGPROB),
                rank: place.map(|place| place + 1),
                decoded_token: String::from_utf8_lossy(vocabulary.piece(id)),
            };
            (id, entry)
        };
        serializer.collect_map(candidates(token).map(entry))
    }
}

/// The sampled token and then its alternatives, each with its log-probability.
fn candidates(token: &Token) -> impl Iterator<Item = (u32, f32)> {
    let sampled = token.logprob().map(|logprob| (token.id, logprob));
    let others = token.top().filter(|(id, _)| *id != token.id);
    sampled.into_iter().chain(others)
}

pub fn to_json(tokens: &[Token], vocabulary: &Vocabulary) -> String {
    let position = |token| Position(token, vocabulary);
    let positions: Vec<_> = tokens.iter().map(position).collect();
    // Numbers, strings and maps with whole numbers for keys always serialize.
    serde_json::to_string(&positions).unwrap_or_default()
}

/// An upper bound on what the tokens add to [`to_json`], where a control character takes six bytes.
pub fn max_bytes<'a>(tokens: impl Iterator<Item = &'a Token>, vocabulary: &Vocabulary) -> Bytes {
    let size = |(id, _)| ENTRY_BYTES + Bytes(6) * vocabulary.piece(id).len();
    tokens.flat_map(candidates).map(size).sum()
}

pub fn sum(tokens: &[Token]) -> f64 {
    let logprobs = tokens.iter().filter_map(Token::logprob);
    logprobs
        .map(|logprob| f64::from(logprob.max(MIN_LOGPROB)))
        .sum()
}
