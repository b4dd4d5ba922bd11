//! A thought between two tags, at the start of an answer.

use std::mem;

use super::{Pieces, harmony, scanner::Syntax};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ThoughtFormat {
    /// Qwen, SmolLM3, Granite and DeepSeek's distillations.
    Think,
    Mistral,
    Gemma,
    Harmony,
}

impl ThoughtFormat {
    pub const ALL: [Self; 4] = [Self::Harmony, Self::Gemma, Self::Mistral, Self::Think];

    /// The texts that open and close a thought.
    pub fn tags(self) -> &'static [&'static str; 2] {
        match self {
            Self::Think => &["<think>", "</think>"],
            Self::Mistral => &["[THINK]", "[/THINK]"],
            Self::Gemma => &["<|channel>thought", "<channel|>"],
            Self::Harmony => &[harmony::ANALYSIS, harmony::END],
        }
    }
}

/// Where a prompt leaves the model.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ThoughtStart {
    /// The model may open a thought.
    Possible,
    /// The template has opened one.
    Open,
    /// The template has closed one, or the answer has begun.
    Over,
}

#[derive(Debug, Clone, Copy)]
pub struct ExpectedThought {
    pub format: ThoughtFormat,
    pub start: ThoughtStart,
    /// Whether the thought is sent as text, with its tags.
    pub is_inline: bool,
}

enum State {
    Before,
    Inside,
    /// In the line breaks after the thought. SmolLM3 often repeats the closing tag there.
    After,
    Answer,
}

/// Puts the thought in `reasoning`, without the white space around it, and the rest in `text`.
pub(super) struct Thoughts {
    expected: ExpectedThought,
    state: State,
    /// White space that is held back, because it is dropped if a tag is next.
    gap: String,
    has_words: bool,
}

impl Thoughts {
    pub fn new(expected: ExpectedThought) -> Self {
        let state = match expected.start {
            ThoughtStart::Possible => State::Before,
            ThoughtStart::Open => State::Inside,
            ThoughtStart::Over => State::Answer,
        };
        Self {
            expected,
            state,
            gap: String::new(),
            has_words: false,
        }
    }
}

impl Syntax for Thoughts {
    fn tags(&self) -> &'static [&'static str] {
        let tags = self.expected.format.tags();
        match self.state {
            State::Before => &tags[..1],
            State::Inside | State::After => &tags[1..],
            State::Answer => &[],
        }
    }

    fn tag(&mut self, tag: &'static str, out: &mut Pieces) {
        let gap = mem::take(&mut self.gap);
        if self.expected.is_inline {
            out.reasoning.extend([gap.as_str(), tag]);
        }
        self.state = match self.state {
            State::Before => State::Inside,
            _ => State::After,
        };
    }

    fn letter(&mut self, letter: char, out: &mut Pieces) {
        let is_inline = self.expected.is_inline;
        match self.state {
            State::Before if letter.is_whitespace() => self.gap.push(letter),
            State::Inside if is_inline => out.reasoning.push(letter),
            State::Inside if letter.is_whitespace() => {
                if self.has_words {
                    self.gap.push(letter);
                }
            }
            State::Inside => {
                out.reasoning += &mem::take(&mut self.gap);
                out.reasoning.push(letter);
                self.has_words = true;
            }
            State::After if letter == '\n' => {
                if is_inline {
                    out.reasoning.push(letter);
                }
            }
            State::Before | State::After | State::Answer => {
                out.text += &mem::take(&mut self.gap);
                out.text.push(letter);
                self.state = State::Answer;
            }
        }
    }

    fn finish(&mut self, out: &mut Pieces) {
        if let State::Before = self.state {
            out.text += &mem::take(&mut self.gap);
        }
    }

    fn is_in_thought(&self) -> bool {
        matches!(self.state, State::Inside)
    }
}
