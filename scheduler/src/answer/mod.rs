//! The formats in which models write thoughts and tool calls, and the parsers that take those out of
//! an answer as it arrives. No result depends on how the text is cut into pieces.

pub mod gemma_calls;
pub mod harmony;
pub mod mistral_calls;
pub mod xml_calls;

mod call_writer;
mod calls;
mod json_calls;
mod nesting;
mod pieces;
mod reader;
mod scanner;
#[cfg(test)]
mod tests;
mod thoughts;

pub use self::{
    calls::{CallFormat, ExpectedCalls, TextKind, is_name_letter},
    pieces::{Pieces, add_call},
    reader::{AnswerFormat, AnswerReader},
    thoughts::{ExpectedThought, ThoughtFormat, ThoughtStart},
};
