//! What both binaries must agree on about text: the bytes that each token spells, and which tokens
//! a grammar allows next. A scheduler compiles a grammar to check it, and a worker to follow it.

pub mod lark;

mod grammar;
mod mask;
mod vocabulary;

pub use grammar::{
    COMPILER_STACK_BYTES, GrammarError, GrammarFactory, GrammarMatcher, NextTokens, Outlook,
    with_compiler_stack,
};
pub use mask::TokenBitmask;
pub use vocabulary::Vocabulary;
