//! The scheduler's own parsers, for the targets in `fuzz/`.

pub use crate::{
    answer::{AnswerFormat, AnswerReader, CallFormat, ExpectedCalls, Pieces},
    api::json::{Fields, Json, read as read_request},
};
