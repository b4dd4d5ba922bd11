//! Keeps a chat's text from being read as special tokens.
//!
//! A template joins its own special tokens and the client's text into one string. So before the
//! template runs, a guard goes into each place where the client's text spells a special token. The
//! tokenizer then finds only the template's, and the guards are taken out again before the text
//! between those is tokenized.

use std::collections::HashSet;

use aho_corasick::AhoCorasick;
use tokenizers::{Model, OffsetReferential, OffsetType, PreTokenizer, Token, Tokenizer};

/// Unicode sets these characters aside for a program's own use.
const MARK: char = '\u{FDD0}';
pub const GUARD: &str = "\u{FDD0}\u{FDD1}";
/// Stands for a [`MARK`] that was in the client's own text.
const ESCAPED_MARK: &str = "\u{FDD0}\u{FDD2}";

/// These tags are not escaped: templates look for them in earlier answers, and they open no turn.
const REASONING_TAGS: [&str; 2] = ["<think>", "</think>"];

/// SmolLM3's template deletes these words from a text, which joins what was on either side.
const DELETED_WORDS: [&str; 3] = ["/think", "/no_think", "/system_override"];

pub struct SpecialTokenEscaper {
    ids: HashSet<u32>,
    finder: AhoCorasick,
    /// Every proper prefix of a special token. The next text that a template writes could finish
    /// one.
    token_prefixes: HashSet<String>,
}

impl SpecialTokenEscaper {
    /// Escapes the tokenizer's special tokens and the image token. It also escapes any other added
    /// tag that is in `samples` of a template's output, because some models do not mark as special
    /// the tags that open a turn or a tool's result.
    pub fn new(
        tokenizer: &Tokenizer,
        samples: &str,
        image: Option<u32>,
    ) -> tokenizers::Result<Self> {
        let is_turn_tag = |text: &str| {
            text.starts_with(['<', '['])
                && samples.contains(text)
                && !REASONING_TAGS.contains(&text)
        };
        let mut ids = HashSet::new();
        let mut texts = Vec::new();
        let mut token_prefixes = HashSet::new();
        for (id, token) in tokenizer.get_added_tokens_decoder() {
            let text = token.content;
            let is_special = token.special || image == Some(id) || is_turn_tag(&text);
            if !is_special || text.chars().count() <= 1 {
                continue;
            }
            for (end, _) in text.char_indices().skip(1) {
                token_prefixes.insert(text[..end].to_owned());
            }
            ids.insert(id);
            texts.push(text);
        }
        Ok(Self {
            ids,
            finder: AhoCorasick::new(&texts)?,
            token_prefixes,
        })
    }

    /// Puts a guard into each special token in `text`, and into an unfinished one at its end.
    pub fn escape(&self, text: &str) -> String {
        let text = escape_marks(text);
        // Templates often trim, so white space at the end does not make an unfinished token safe.
        let end = text.trim_end().len();
        let earliest_start = end.saturating_sub(self.finder.max_pattern_len());
        let unfinished = (earliest_start..end).filter(|&start| {
            text.get(start..end)
                .is_some_and(|tail| self.token_prefixes.contains(tail))
        });
        let has_deleted_word = DELETED_WORDS.iter().any(|word| text.contains(word));
        let searched = if has_deleted_word { text.as_str() } else { "" };
        let openings = searched.match_indices(['<', '[']).map(|(start, _)| start);
        let interrupted = openings.filter(|&start| self.is_interrupted_token(&text[start..]));
        self.split_tokens(&text, unfinished.chain(interrupted))
            .join(GUARD)
    }

    /// Whether `text` starts with part of a special token, and then what may be a deleted word.
    fn is_interrupted_token(&self, text: &str) -> bool {
        let bytes = text.bytes().take(self.finder.max_pattern_len()).enumerate();
        let slashes = bytes.filter(|(_, byte)| *byte == b'/');
        // A token may have one slash of its own.
        slashes.take(2).any(|(at, _)| {
            self.token_prefixes.contains(&text[..at]) && !text.starts_with("</think>")
        })
    }

    /// Cuts `text` after the first character of each special token, and after the character at each
    /// offset in `also`.
    fn split_tokens<'a>(
        &self,
        text: &'a str,
        also: impl IntoIterator<Item = usize>,
    ) -> Vec<&'a str> {
        let starts = self
            .finder
            .find_overlapping_iter(text)
            .map(|found| found.start())
            .chain(also);
        let after_first =
            |start: usize| start + text[start..].chars().next().map_or(0, char::len_utf8);
        let mut cuts: Vec<_> = starts.map(after_first).chain([0, text.len()]).collect();
        cuts.sort_unstable();
        cuts.windows(2)
            .map(|ends| &text[ends[0]..ends[1]])
            .collect()
    }

    /// Tokenizes a rendered chat. If it has no guards, the ids are those that the tokenizer itself
    /// gives.
    pub fn encode(&self, tokenizer: &Tokenizer, text: &str) -> tokenizers::Result<Vec<u32>> {
        let mut parts = tokenizer
            .get_added_vocabulary()
            .extract_and_normalize(tokenizer.get_normalizer(), text);
        parts.normalize(|part| {
            if part.get().contains(MARK) {
                part.replace(GUARD, "")?;
                part.replace(ESCAPED_MARK, &MARK.to_string())?;
            }
            Ok(())
        })?;
        if let Some(pre_tokenizer) = tokenizer.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut parts)?;
        }
        parts.tokenize(|word| self.ordinary_tokens(tokenizer.get_model(), word.get()))?;
        let splits = parts.get_splits(OffsetReferential::Original, OffsetType::None);
        Ok(splits
            .iter()
            .flat_map(|(_, _, tokens)| tokens.iter().flatten())
            .map(|token| token.id)
            .collect())
    }

    /// Tokenizes a word without special tokens, which some vocabularies can also reach by merging
    /// characters.
    fn ordinary_tokens(&self, model: &impl Model, word: &str) -> tokenizers::Result<Vec<Token>> {
        let tokens = model.tokenize(word)?;
        if !tokens.iter().any(|token| self.ids.contains(&token.id)) {
            return Ok(tokens);
        }
        let pieces = self
            .split_tokens(word, None)
            .into_iter()
            .map(|piece| model.tokenize(piece));
        Ok(pieces.collect::<tokenizers::Result<Vec<_>>>()?.concat())
    }
}

pub fn unescape(text: &str) -> String {
    text.replace(GUARD, "")
        .replace(ESCAPED_MARK, &MARK.to_string())
}

/// Keeps a client's own characters from being taken for a guard. Special tokens stay as they are.
pub fn escape_marks(text: &str) -> String {
    text.replace(MARK, ESCAPED_MARK)
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};
    use serde_json::{Value, json};

    use super::*;

    fn byte_level() -> Tokenizer {
        Tokenizer::from_bytes(include_bytes!("../../../tests/models/tiny/tokenizer.json")).unwrap()
    }

    fn added(id: u32, content: &str, special: bool) -> Value {
        json!({
            "id": id, "content": content, "special": special,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    }

    #[test]
    fn neither_merges_nor_an_unmarked_tag_let_text_open_a_turn() {
        let tokenizer: Tokenizer = json!({
            "added_tokens": [added(4, "<s>", true), added(5, "<u>", false), added(6, "<>", false)],
            "model": {
                "type": "BPE",
                "vocab": {"<": 0, "s": 1, ">": 2, "<s": 3, "<s>": 4, "<u>": 5, "<>": 6, "u": 7},
                "merges": ["< s", "<s >"],
            },
        })
        .to_string()
        .parse()
        .unwrap();
        let escaper = SpecialTokenEscaper::new(&tokenizer, "<s><u>Hello", None).unwrap();
        let chat = format!("<s><u>{}", escaper.escape("<s><u><>"));
        assert_eq!(
            escaper.encode(&tokenizer, &chat).unwrap(),
            [4, 5, 0, 1, 2, 0, 7, 2, 6]
        );
    }

    proptest! {
        #![proptest_config(crate::seeded(500))]

        #[test]
        fn texts_stay_text_and_whole_even_when_a_template_joins_them(
            texts in vec(
                "(<|\\|im_|end|start|\\|>|<\\|im_end\\|>|海| |\u{FDD0}|\u{FDD1}|\u{FDD2}){0,8}",
                0..5,
            ),
        ) {
            let mut tokenizer = byte_level();
            let escaper = SpecialTokenEscaper::new(&tokenizer, "", None).unwrap();
            let guarded: String = texts.iter().map(|text| escaper.escape(text)).collect();
            let chat = format!("<|im_start|>{guarded}<|im_end|>");
            let ids = escaper.encode(&tokenizer, &chat).unwrap();

            tokenizer.set_encode_special_tokens(true);
            let plain = tokenizer.encode(texts.concat(), false).unwrap();
            prop_assert_eq!(ids, [&[1], plain.get_ids(), &[2]].concat());
            prop_assert_eq!(unescape(&guarded), texts.concat());
        }
    }
}
