//! A request's constraint, and the Lark grammar that its output must follow.

use std::{fmt::Display, sync::OnceLock};

use plimsoll_proto::Failure;
use plimsoll_text::lark;
use plimsoll_units::Bytes;
use serde_json::{Map, Value};

use super::{
    limits::{MAX_CONSTRAINT_BYTES, at_most},
    schema,
};
use crate::answer::{ExpectedThought, ThoughtFormat, ThoughtStart, harmony};

const FIELD: &str = "constraint";

#[derive(Debug, Clone)]
pub enum Constraint {
    JsonSchema(String),
    JsonObject,
    Regex(String),
    Choice(Vec<String>),
}

#[derive(Debug)]
pub struct Grammar {
    pub lark: String,
    /// The request field to blame if the grammar does not compile.
    pub(super) field: &'static str,
    /// The memory that compiling the grammar takes. The validator sets this.
    pub compile_bytes: OnceLock<Bytes>,
}

impl Constraint {
    pub(super) fn expression(&self) -> Result<String, Failure> {
        let check_size = |bytes| at_most(FIELD, bytes, MAX_CONSTRAINT_BYTES, "bytes");
        match self {
            Self::JsonSchema(text) => Ok(lark::json(schema::parse(FIELD, text)?)),
            Self::JsonObject => Ok(object(Map::new())),
            Self::Regex(pattern) => check_size(pattern.len()).map(|()| lark::regex(pattern)),
            Self::Choice(texts) if texts.is_empty() => {
                Err(Failure::invalid(FIELD, "has no texts to choose from"))
            }
            Self::Choice(texts) => {
                check_size(texts.iter().map(|text| text.len() + 1).sum())?;
                Ok(lark::one_of(texts))
            }
        }
    }
}

/// The rules of a grammar that is being built. They may use the terminal `TEXT`, which is any text.
#[derive(Default)]
pub(super) struct Rules(String);

impl Rules {
    pub fn add(&mut self, name: &str, expression: impl Display) {
        self.0 += &format!("{name}: {expression}\n");
    }

    /// Adds a rule for any text up to the first `ending`, and that ending.
    pub fn add_text_until(&mut self, name: &str, ending: &str) {
        let expression = format!("TEXT {}", lark::literal(ending));
        self.add(&format!("{name}[lazy]"), expression);
    }

    /// The grammar for an output that is any thought, and then `reply`.
    pub fn into_grammar(
        mut self,
        thought: Option<ExpectedThought>,
        reply: &str,
        field: &'static str,
    ) -> Grammar {
        let thought = thought.map_or("", |thought| self.add_thought(thought));
        self.add("start", format_args!("{thought} ({reply})"));
        self.add("TEXT", lark::regex("(?s:.*)"));
        Grammar {
            lark: self.0,
            field,
            compile_bytes: OnceLock::new(),
        }
    }

    /// Returns the expression for what comes before the reply.
    fn add_thought(&mut self, thought: ExpectedThought) -> &'static str {
        let [open, close] = *thought.format.tags();
        // A lazy rule ends as soon as it matches, so a reply of free text cannot swallow the tag.
        self.add("thought_start[lazy]", lark::literal(open));
        self.add_text_until("thought", close);
        match thought.format {
            ThoughtFormat::Harmony => self.add("after_thought", lark::literal(harmony::START)),
            _ => self.add("after_thought", r"/\n{1,2}/?"),
        }
        match thought.start {
            ThoughtStart::Possible => "(thought_start thought after_thought)?",
            ThoughtStart::Open => "thought after_thought",
            ThoughtStart::Over => "",
        }
    }
}

pub(super) fn object(mut schema: Map<String, Value>) -> String {
    schema.insert("type".to_owned(), "object".into());
    lark::json(schema)
}
