//! What a parser makes of a piece of an answer.

use plimsoll_proto::v1::ToolCallPiece;

#[derive(Debug, Default)]
pub struct Pieces {
    pub reasoning: String,
    pub text: String,
    pub calls: Vec<ToolCallPiece>,
}

/// Appends a piece of a call, and joins it to the last piece if that is of the same call.
pub fn add_call(calls: &mut Vec<ToolCallPiece>, piece: ToolCallPiece) {
    match calls.last_mut() {
        Some(last) if last.index == piece.index => last.arguments += &piece.arguments,
        _ => calls.push(piece),
    }
}
