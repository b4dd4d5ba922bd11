//! Tokenizes the inputs of an embedder or a reranker, and truncates them, as sentence-transformers
//! does.

use plimsoll_proto::Failure;
use plimsoll_units::Tokens;
use tokenizers::{Encoding, PostProcessor, Token};

use super::{
    EmbedInput, Model, PooledInput, footprint,
    model::{PIECE_BYTES, TOKENS_NEAR_A_CUT},
};
use crate::in_flight::Charge;

pub struct PoolingTokenizer<'a> {
    model: &'a Model,
    /// The most tokens in an input, with its special ones.
    max_tokens: usize,
    /// Whether a longer input is cut, and not refused.
    truncates: bool,
    /// Grows to cover the tokenizing of each text before it runs.
    work: Charge,
}

/// The first tokens of a text, without special ones.
pub struct TextTokens {
    ids: Vec<u32>,
    /// If this is false, the text has more tokens than `ids`, which are too many already.
    is_whole: bool,
}

impl<'a> PoolingTokenizer<'a> {
    /// `context` is the longest that a worker takes.
    pub fn new(
        model: &'a Model,
        context: Tokens,
        truncate_prompt_tokens: Option<i32>,
        work: Charge,
    ) -> Result<Self, Failure> {
        let max_tokens = match truncate_prompt_tokens {
            None | Some(-1) => context.0,
            Some(asked @ 1..) => context.0.min(asked as usize),
            Some(asked) => {
                let problem = format!("is {asked}, but must be positive, or -1 for the context");
                return Err(Failure::invalid("truncate_prompt_tokens", problem));
            }
        };
        Ok(Self {
            model,
            max_tokens,
            truncates: truncate_prompt_tokens.is_some(),
            work,
        })
    }

    /// `prompt` goes before a text. Errors call the input `field`.
    pub fn single(
        &mut self,
        field: &str,
        prompt: &str,
        input: &EmbedInput,
    ) -> Result<PooledInput, Failure> {
        let text = match input {
            EmbedInput::Text(text) => self.text(field, prompt, text)?,
            EmbedInput::TokenIds(ids) => {
                self.check_length(field, ids.len(), true)?;
                let kept = &ids[..ids.len().min(self.max_tokens)];
                return self.finish(field, self.model.known_ids(field, kept)?, None);
            }
        };
        let num_special = self.num_special_tokens(false)?;
        self.check_length(field, text.ids.len() + num_special, text.is_whole)?;
        let kept = text.ids.len().min(self.max_tokens - num_special);
        self.with_special_tokens(field, &text.ids[..kept], None)
    }

    /// Errors call the document `field`.
    pub fn pair(
        &mut self,
        field: &str,
        query: &TextTokens,
        document: &str,
    ) -> Result<PooledInput, Failure> {
        let document = self.text(field, "", document)?;
        let num_special = self.num_special_tokens(true)?;
        let length = query.ids.len() + document.ids.len() + num_special;
        let is_counted = query.is_whole && document.is_whole;
        self.check_length(&format!("{field} with the query"), length, is_counted)?;

        let room = self.max_tokens - num_special;
        let (of_query, of_document) = share_room(room, query.ids.len(), document.ids.len());
        let second = &document.ids[..of_document];
        self.with_special_tokens(field, &query.ids[..of_query], Some(second))
    }

    /// Tokenizes longer and longer starts of a text, until one is the whole text or has more tokens
    /// than any input may keep.
    pub fn text(&mut self, field: &str, prompt: &str, text: &str) -> Result<TextTokens, Failure> {
        let mut num_bytes = PIECE_BYTES;
        loop {
            let cut = (num_bytes..text.len()).find_map(|at| text.get(..at));
            let start = cut.unwrap_or(text);
            let length = prompt.len() + start.len();
            // There is at most a token for each byte.
            self.work
                .grow_to(footprint::tokenizing(length, Tokens(length)))?;
            let encoded = self
                .model
                .tokenizer
                .encode_fast([prompt, start].concat(), false);
            let mut ids = encoded
                .map_err(|error| Failure::invalid(field, format!("cannot be tokenized: {error}")))?
                .get_ids()
                .to_vec();

            let is_whole = start.len() == text.len();
            if !is_whole {
                ids.truncate(ids.len().saturating_sub(TOKENS_NEAR_A_CUT));
            }
            if is_whole || ids.len() > self.max_tokens {
                return Ok(TextTokens { ids, is_whole });
            }
            num_bytes *= 2;
        }
    }

    fn check_length(&self, field: &str, tokens: usize, counted: bool) -> Result<(), Failure> {
        if tokens <= self.max_tokens || self.truncates {
            return Ok(());
        }
        Err(Failure::InputTooLong {
            field: field.to_owned(),
            tokens,
            counted,
            max_tokens: self.max_tokens,
        })
    }

    /// The tokens that the tokenizer adds to an input. They must leave room for some of its text.
    fn num_special_tokens(&self, is_pair: bool) -> Result<usize, Failure> {
        let processor = self.model.tokenizer.get_post_processor();
        let count = processor.map_or(0, |processor| processor.added_tokens(is_pair));
        if count >= self.max_tokens {
            let problem = format!(
                "leaves {} tokens, but the model adds {count} special ones to each input",
                self.max_tokens
            );
            return Err(Failure::invalid("truncate_prompt_tokens", problem));
        }
        Ok(count)
    }

    fn with_special_tokens(
        &self,
        field: &str,
        first: &[u32],
        second: Option<&[u32]>,
    ) -> Result<PooledInput, Failure> {
        let encoding = |ids: &[u32], token_type| {
            let tokens = ids.iter().map(|&id| Token::new(id, String::new(), (0, 0)));
            Encoding::from_tokens(tokens.collect(), token_type)
        };
        let second = second.map(|ids| encoding(ids, 1));
        let tokenizer = &self.model.tokenizer;
        let whole = tokenizer.post_process(encoding(first, 0), second, true);
        let whole = whole.map_err(|error| Failure::Internal(error.to_string()))?;
        let second_text = whole.get_type_ids().iter().position(|&kind| kind != 0);
        self.finish(field, whole.get_ids().to_vec(), second_text)
    }

    fn finish(
        &self,
        field: &str,
        ids: Vec<u32>,
        second_text: Option<usize>,
    ) -> Result<PooledInput, Failure> {
        if ids.is_empty() {
            return Err(Failure::invalid(field, "has no tokens"));
        }
        self.model.check_known(field, &ids)?;
        Ok(PooledInput { ids, second_text })
    }
}

/// How many tokens each of two texts keeps. The shorter keeps up to half of the room, and the
/// longer gets the rest. Of two equal texts, the second counts as the longer.
fn share_room(room: usize, first: usize, second: usize) -> (usize, usize) {
    let of_shorter = first.min(second).min(room / 2);
    let of_longer = first.max(second).min(room - of_shorter);
    if first <= second {
        (of_shorter, of_longer)
    } else {
        (of_longer, of_shorter)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tokenizers::{TruncationParams, truncate_encodings};

    use super::*;

    #[test]
    fn a_pair_is_truncated_as_the_tokenizers_library_does_it() {
        let of_length = |length| {
            let tokens = vec![Token::new(0, String::new(), (0, 0)); length];
            Encoding::from_tokens(tokens, 0)
        };
        proptest!(crate::seeded(2000), |(room in 1..30_usize, first in 0..40_usize, second in 0..40_usize)| {
            let settings = TruncationParams { max_length: room, ..Default::default() };
            let (one, other) =
                truncate_encodings(of_length(first), Some(of_length(second)), &settings).unwrap();
            prop_assert_eq!(share_room(room, first, second), (one.len(), other.unwrap().len()));
        });
    }
}
