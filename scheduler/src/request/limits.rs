//! How large the parts of a request may be. `docs/api.md` lists the same numbers.

use std::ops::RangeInclusive;

use plimsoll_proto::Failure;

pub const MAX_STOP_STRINGS: usize = 64;
pub const MAX_STOP_STRING_BYTES: usize = 1024;
pub const MAX_STOP_TOKENS: usize = 1024;
pub const MAX_BIASES: usize = 4096;
pub const MAX_CHOICES: usize = 128;
/// The prompts of one request, each counted once for each choice.
pub const MAX_PROMPTS: usize = 1024;
/// The inputs to embed, or the documents to rerank, of one request. This is OpenAI's limit.
pub const MAX_POOLED_INPUTS: usize = 2048;
/// No more of those are on workers at once. This fills the largest step several times over.
pub const MAX_RUNNING_INPUTS: usize = 512;
pub const PRIORITIES: RangeInclusive<i32> = -1000..=1000;
pub const MAX_MESSAGES: usize = 10_000;
pub const MAX_IMAGES: usize = 64;
/// Over all the messages of a chat.
pub const MAX_PARTS: usize = 100_000;
pub const MAX_TOOLS: usize = 512;
pub const MAX_TOOL_NAME_BYTES: usize = 128;
/// A schema, a pattern, or a list of choices.
pub const MAX_CONSTRAINT_BYTES: usize = 256 << 10;
pub const MAX_SCHEMA_DEPTH: usize = 64;
/// Tools, earlier calls and template variables together. Parsed, JSON can take 40 times its size.
pub const MAX_CHAT_JSON_BYTES: usize = 4 << 20;
/// Echoed tokens and their alternatives. This lets a prompt of 131,072 tokens have 20 alternatives
/// for each.
pub const MAX_ECHOED_TOKENS: usize = 3_000_000;

pub fn at_most(field: &str, count: usize, limit: usize, unit: &str) -> Result<(), Failure> {
    if count > limit {
        return Err(Failure::invalid(
            field,
            format!("has {count} {unit}, but the limit is {limit}"),
        ));
    }
    Ok(())
}
