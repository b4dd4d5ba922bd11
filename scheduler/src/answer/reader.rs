//! Reads an answer in two stages: its thought comes off first, and then the rest is searched for
//! calls. A call that the model only drafts in its thought is therefore no call.

use std::mem;

use super::{
    ExpectedCalls, ExpectedThought, Pieces, ThoughtFormat, ThoughtStart,
    harmony::Harmony,
    scanner::{Parser, Scanner},
    thoughts::Thoughts,
};

/// What to look for in an answer.
#[derive(Debug, Default)]
pub struct AnswerFormat {
    pub thought: Option<ExpectedThought>,
    pub calls: Option<ExpectedCalls>,
}

pub struct AnswerReader<'a> {
    /// Each stage reads the text that the one before it has left.
    stages: Vec<Box<dyn Parser + 'a>>,
}

impl<'a> AnswerReader<'a> {
    pub fn new(format: &'a AnswerFormat) -> Self {
        let mut calls = format.calls.as_ref();
        let mut stages: Vec<Box<dyn Parser + 'a>> = Vec::new();
        match format.thought {
            Some(thought) if thought.format == ThoughtFormat::Harmony => {
                let is_in_text = thought.start == ThoughtStart::Over;
                let harmony = Harmony::new(calls.take(), is_in_text);
                stages.push(Box::new(Scanner::new(harmony)));
            }
            Some(thought) => stages.push(Box::new(Scanner::new(Thoughts::new(thought)))),
            None => {}
        }
        stages.extend(calls.map(ExpectedCalls::parser));
        Self { stages }
    }

    /// Returns what is now certain.
    pub fn push(&mut self, piece: String, is_last: bool) -> Pieces {
        let mut out = Pieces {
            text: piece,
            ..Pieces::default()
        };
        for stage in &mut self.stages {
            let text = mem::take(&mut out.text);
            stage.push(&text, is_last, &mut out);
        }
        out
    }

    pub fn is_in_thought(&self) -> bool {
        self.stages.iter().any(|stage| stage.is_in_thought())
    }
}
