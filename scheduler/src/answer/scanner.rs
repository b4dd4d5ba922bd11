//! Cuts text that arrives in pieces into tags and single letters.

use super::Pieces;

pub trait Parser: Send {
    /// Adds what is now certain to `out`.
    fn push(&mut self, piece: &str, is_last: bool, out: &mut Pieces);

    fn is_in_thought(&self) -> bool {
        false
    }
}

/// A format, as a state machine over tags and letters.
pub trait Syntax: Send {
    /// The tags that mean something in the present state. None may be the start of another.
    fn tags(&self) -> &'static [&'static str];
    fn tag(&mut self, tag: &'static str, out: &mut Pieces);
    fn letter(&mut self, letter: char, out: &mut Pieces);
    /// The answer has ended, perhaps in the middle of something.
    fn finish(&mut self, out: &mut Pieces);

    fn is_in_thought(&self) -> bool {
        false
    }
}

pub struct Scanner<S> {
    syntax: S,
    /// The end of the text so far, while it could still become a tag.
    undecided: String,
}

impl<S> Scanner<S> {
    pub fn new(syntax: S) -> Self {
        Self {
            syntax,
            undecided: String::new(),
        }
    }
}

impl<S: Syntax> Parser for Scanner<S> {
    fn push(&mut self, piece: &str, is_last: bool, out: &mut Pieces) {
        self.undecided.push_str(piece);
        let mut rest = self.undecided.as_str();
        while let Some(letter) = rest.chars().next() {
            let tags = self.syntax.tags();
            if let Some(&tag) = tags.iter().find(|tag| rest.starts_with(**tag)) {
                self.syntax.tag(tag, out);
                rest = &rest[tag.len()..];
            } else if !is_last && tags.iter().any(|tag| tag.starts_with(rest)) {
                break;
            } else {
                self.syntax.letter(letter, out);
                rest = &rest[letter.len_utf8()..];
            }
        }
        self.undecided = rest.to_owned();
        if is_last {
            self.syntax.finish(out);
        }
    }

    fn is_in_thought(&self) -> bool {
        self.syntax.is_in_thought()
    }
}
