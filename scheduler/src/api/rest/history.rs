//! Builds a chat from the loose items that agents send, in the shape that chat templates accept: one
//! system message at the start, and never two turns of the user or of the assistant in a row.

use plimsoll_proto::{
    Failure,
    v1::{Message, Part, ToolCall, part::Kind},
};

use crate::request::{MAX_MESSAGES, MAX_PARTS, at_most};

#[derive(Default)]
pub struct History {
    pub messages: Vec<Message>,
    num_parts: usize,
}

impl History {
    /// Instructions that come after the conversation has begun are given as the user's.
    pub fn add(&mut self, role: &str, parts: Vec<Kind>) -> Result<(), Failure> {
        if parts.is_empty() {
            return Ok(());
        }
        let has_begun = self
            .messages
            .last()
            .is_some_and(|last| last.role != "system");
        let role = match role {
            "system" | "developer" if has_begun => "user",
            "developer" => "system",
            role => role,
        };
        let parts = self.counted(parts)?;
        self.edit_turn_of(role, |turn| turn.parts.extend(parts))
    }

    pub fn add_thought(&mut self, thought: &str) -> Result<(), Failure> {
        self.edit_turn_of("assistant", |turn| turn.reasoning_content += thought)
    }

    pub fn add_call(&mut self, call: ToolCall) -> Result<(), Failure> {
        self.edit_turn_of("assistant", |turn| turn.tool_calls.push(call))
    }

    pub fn add_result(&mut self, tool_call_id: String, parts: Vec<Kind>) -> Result<(), Failure> {
        let parts = self.counted(parts)?;
        self.push(Message {
            role: "tool".to_owned(),
            tool_call_id,
            parts,
            ..Message::default()
        })
    }

    fn counted(&mut self, parts: Vec<Kind>) -> Result<Vec<Part>, Failure> {
        self.num_parts += parts.len();
        at_most("messages", self.num_parts, MAX_PARTS, "parts")?;
        let parts = parts.into_iter().map(|kind| Part { kind: Some(kind) });
        Ok(parts.collect())
    }

    fn edit_turn_of(&mut self, role: &str, edit: impl FnOnce(&mut Message)) -> Result<(), Failure> {
        let open_turn = self.messages.pop_if(|last| last.role == role);
        let mut turn = open_turn.unwrap_or_else(|| Message {
            role: role.to_owned(),
            ..Message::default()
        });
        edit(&mut turn);
        self.push(turn)
    }

    fn push(&mut self, message: Message) -> Result<(), Failure> {
        self.messages.push(message);
        at_most("messages", self.messages.len(), MAX_MESSAGES, "messages")
    }
}
