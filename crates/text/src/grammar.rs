//! Compiling grammars with llguidance, and following them token by token.

use std::{fmt, panic::AssertUnwindSafe, sync::Arc, thread};

use llguidance::{
    ParserFactory, TokenParser,
    api::TopLevelGrammar,
    earley::{BiasComputer, ParserRecognizer},
    panic_utils,
    toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie},
};

use crate::{TokenBitmask, Vocabulary};

/// The compiler recurses, and a stack overflow would end the process. Only the part of the stack
/// that is used becomes resident.
pub const COMPILER_STACK_BYTES: usize = 256 << 20;
/// A lexer state takes up to 2 KB. A worker also bounds a matcher by its bytes.
const MAX_LEXER_STATES: usize = 50_000;
/// The trie cannot hold longer tokens, so a grammar never allows them.
const MAX_TOKEN_BYTES: usize = 1000;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct GrammarError(String);

impl GrammarError {
    /// Keeps only the cause of an error. llguidance follows the cause with a listing of the grammar
    /// and of its own state.
    fn of(error: impl fmt::Display) -> Self {
        let text = error.to_string();
        let is_listing = |line: &&str| {
            let is_grammar_line = line.starts_with(' ') && line.contains(" | ");
            is_grammar_line || line.starts_with('<')
        };
        let cause: Vec<_> = text
            .lines()
            .take_while(|line| !is_listing(line))
            .map(str::trim)
            .collect();
        let cause = cause.join(" ");
        // A position would refer to the generated Lark source, and not to what the client sent.
        let position_and_rest = cause
            .strip_prefix("at ")
            .and_then(|rest| rest.split_once("): "));
        let cause = position_and_rest.map_or(cause.as_str(), |(_, rest)| rest);
        // Two of llguidance's messages are written for its programmers, and not for a client.
        let cause = cause.replace("NoExtensionBias", "no text can match it");
        Self(cause.replace(
            "Enable 'coerce_one_of' option to approximate oneOf with anyOf",
            "Use anyOf",
        ))
    }
}

/// Compiles grammars for one vocabulary.
pub struct GrammarFactory {
    factory: ParserFactory,
    vocab_size: u32,
}

impl GrammarFactory {
    /// Builds the token trie, which takes up to a second for a large vocabulary.
    pub fn new(vocabulary: &Vocabulary) -> Result<Self, GrammarError> {
        let vocab_size = vocabulary.size();
        let trie_text = |token| {
            let text = vocabulary.marked_text(token);
            if text.len() <= MAX_TOKEN_BYTES {
                text.to_vec()
            } else {
                Vec::new()
            }
        };
        // Each request has its own stop tokens, so an extra token past the model's vocabulary
        // stands for EOS. Most special tokens have no text, so a grammar never allows them.
        let eos_token = vocab_size;
        let texts: Vec<_> = (0..=eos_token).map(trie_text).collect();
        let trie = TokTrie::from(&TokRxInfo::new(vocab_size + 1, eos_token), &texts);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(GrammarError::of)?;
        let limits = factory.quiet().limits_mut();
        limits.max_lexer_states = MAX_LEXER_STATES;
        limits.verbose_errors = false;
        Ok(Self {
            factory,
            vocab_size,
        })
    }

    /// Compiles a Lark grammar, and returns its initial state with the tokens that may come first.
    /// The call blocks, and llguidance does not bound for how long.
    pub fn compile(&self, grammar: &str) -> Result<(GrammarMatcher, NextTokens), GrammarError> {
        with_compiler_stack(|| self.compile_on_this_thread(grammar))?
    }

    /// Like [`compile`](Self::compile), for a caller that is inside [`with_compiler_stack`].
    pub fn compile_on_this_thread(
        &self,
        grammar: &str,
    ) -> Result<(GrammarMatcher, NextTokens), GrammarError> {
        let grammar = TopLevelGrammar::from_lark(grammar.to_owned());
        let mut parser = self
            .factory
            .create_parser(grammar)
            .map_err(GrammarError::of)?;
        parser.start_without_prompt();
        let mut matcher = GrammarMatcher {
            parser,
            eos_token: self.vocab_size,
        };
        let first_tokens = matcher.next_tokens()?;
        if first_tokens.is_complete() {
            return Err(GrammarError::of("it allows only an empty output"));
        }
        Ok((matcher, first_tokens))
    }
}

/// Runs `work` on a thread whose stack is deep enough for the compiler.
pub fn with_compiler_stack<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T, GrammarError> {
    thread::scope(|scope| {
        let compiler = thread::Builder::new()
            .stack_size(COMPILER_STACK_BYTES)
            .spawn_scoped(scope, work)
            .map_err(GrammarError::of)?;
        compiler
            .join()
            .map_err(|_| GrammarError::of("the compiler failed"))
    })
}

/// What a grammar allows after some text.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NextTokens {
    /// The tokens whose text may come next.
    pub allowed: TokenBitmask,
    /// Whether the text so far matches the whole grammar.
    pub may_end: bool,
}

impl NextTokens {
    /// Whether the text so far matches the whole grammar, and no token can follow it.
    pub fn is_complete(&self) -> bool {
        self.may_end && self.allowed.is_empty()
    }
}

/// Whether a grammar is [complete](NextTokens::is_complete), as far as is known without its mask.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outlook {
    GoesOn,
    Complete,
    Unknown,
}

/// A sequence's position in its grammar. An error from any method means that the grammar has
/// exceeded one of llguidance's limits, and that the matcher must be dropped.
pub struct GrammarMatcher {
    parser: TokenParser,
    /// The extra token that stands for EOS. Its id is the size of the model's vocabulary.
    eos_token: u32,
}

impl GrammarMatcher {
    pub fn vocab_size(&self) -> usize {
        self.eos_token as usize
    }

    /// Consumes tokens that the masks allowed. Each token has llguidance's whole allowance of work.
    pub fn consume(&mut self, tokens: &[u32]) -> Result<(), GrammarError> {
        self.with_parser(|parser| {
            let no_tokens = NoTokens(Arc::clone(&parser.token_env));
            for &token in tokens {
                // llguidance renews the allowance only for a mask, so it is asked for an empty one.
                // It does not cache a mask that has a prefix.
                parser.parser.compute_bias(&no_tokens, b" ");
                parser.consume_token(token)?;
            }
            parser.check_stop().map(drop)
        })
    }

    /// Walks the whole vocabulary, which is the costly part of following a grammar. The matcher
    /// keeps every lexer state that it meets on the way.
    pub fn next_tokens(&mut self) -> Result<NextTokens, GrammarError> {
        let next = if self.parser.stopped() {
            self.parser.token_env.tok_trie().eos_token_set()
        } else {
            self.with_parser(TokenParser::compute_mask)?
        };
        Ok(NextTokens {
            allowed: TokenBitmask::from_words(next.as_slice(), self.vocab_size()),
            may_end: next.is_allowed(self.eos_token),
        })
    }

    /// This takes about as long as consuming a token. Where the text may end but need not, as in
    /// free text, it tries whether `last_token` could come again.
    pub fn outlook(&mut self, last_token: u32) -> Result<Outlook, GrammarError> {
        self.with_parser(|parser| {
            if !parser.is_accepting() {
                return Ok(Outlook::GoesOn);
            }
            if parser.stopped() {
                return Ok(Outlook::Complete);
            }
            match parser.validate_tokens_raw(&[last_token])? {
                0 => Ok(Outlook::Unknown),
                _ => Ok(Outlook::GoesOn),
            }
        })
    }

    /// A panic in llguidance becomes an error.
    fn with_parser<T>(
        &mut self,
        work: impl FnOnce(&mut TokenParser) -> anyhow::Result<T>,
    ) -> Result<T, GrammarError> {
        let guarded = AssertUnwindSafe(|| work(&mut self.parser));
        panic_utils::catch_unwind(guarded).map_err(GrammarError::of)
    }
}

impl Clone for GrammarMatcher {
    /// Makes a deep copy, which shares only the grammar's rules. `TokenParser::clone` would share
    /// the lexer too, and with it a lock, the limit on lexer states and any error.
    fn clone(&self) -> Self {
        Self {
            parser: self.parser.deep_clone(),
            eos_token: self.eos_token,
        }
    }
}

/// Computes a mask without looking at any token.
struct NoTokens(TokEnv);

impl BiasComputer for NoTokens {
    fn compute_bias(&self, _: &mut ParserRecognizer<'_>, _: &[u8]) -> SimpleVob {
        self.trie().alloc_token_set()
    }

    fn trie(&self) -> &TokTrie {
        self.0.tok_trie()
    }
}
