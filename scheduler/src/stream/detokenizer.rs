//! Turns tokens into text as they come, in whole characters.

use std::collections::HashMap;

use tokenizers::Tokenizer;

/// The bytes that each token adds to a text that has already begun.
pub struct Vocabulary {
    bytes: Vec<Box<[u8]>>,
}

impl Vocabulary {
    pub fn new(tokenizer: &Tokenizer, size: u32) -> tokenizers::Result<Self> {
        let alphabet = byte_level_alphabet();
        let bytes_of = |id| {
            // Decoders treat the start of a text specially, as by dropping its space. So a token's
            // usual text is what a second copy adds to the first.
            let (once, twice) = (tokenizer.decode(&[id], true)?, tokenizer.decode(&[id, id], true)?);
            let text = twice.strip_prefix(&once).unwrap_or(&once);
            let partial =
                once.contains(char::REPLACEMENT_CHARACTER).then(|| tokenizer.id_to_token(id)).flatten();
            Ok(partial.and_then(|token| raw_bytes(&token, &alphabet)).unwrap_or_else(|| text.into()).into())
        };
        Ok(Self { bytes: (0..size).map(bytes_of).collect::<tokenizers::Result<_>>()? })
    }
}

/// The bytes of a token that is not whole characters: SentencePiece's `<0xE4>`, or GPT-2's alphabet.
fn raw_bytes(token: &str, alphabet: &HashMap<char, u8>) -> Option<Vec<u8>> {
    match token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>')) {
        Some(hex) => Some(vec![u8::from_str_radix(hex, 16).ok()?]),
        None => token.chars().map(|letter| alphabet.get(&letter).copied()).collect(),
    }
}

/// Printable Latin-1 bytes stand for themselves, and the others take the letters from U+0100 on.
fn byte_level_alphabet() -> HashMap<char, u8> {
    let (printable, others): (Vec<u8>, Vec<u8>) =
        (0..=255).partition(|byte| matches!(byte, 33..=126 | 161..=172 | 174..));
    printable.into_iter().map(|byte| (char::from(byte), byte)).chain(('\u{100}'..).zip(others)).collect()
}

/// One stream's unfinished character.
#[derive(Default)]
pub struct Detokenizer {
    partial: Vec<u8>,
}

impl Detokenizer {
    /// The text that `token` completes. Bytes that can never be a character become U+FFFD.
    pub fn push(&mut self, vocabulary: &Vocabulary, token: u32) -> String {
        self.partial.extend(vocabulary.bytes.get(token as usize).into_iter().flatten());
        let tail = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_go_on = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let ready = self.partial.len() - if may_go_on { tail.len() } else { 0 };
        String::from_utf8_lossy(self.partial.drain(..ready).as_slice()).into_owned()
    }

    /// U+FFFD if the stream ends inside a character.
    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.partial)).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};
    use serde_json::json;

    use super::*;

    fn pieces(tokenizer: &Tokenizer, tokens: &[u32]) -> Vec<String> {
        let vocabulary = Vocabulary::new(tokenizer, 300).unwrap();
        let mut detokenizer = Detokenizer::default();
        let mut pieces: Vec<_> = tokens.iter().map(|&token| detokenizer.push(&vocabulary, token)).collect();
        pieces.push(detokenizer.finish());
        pieces
    }

    fn byte_level() -> Tokenizer {
        Tokenizer::from_bytes(include_bytes!("../../../tests/models/tiny/tokenizer.json")).unwrap()
    }

    /// As Llama 2's: ids 0 to 255 are bytes.
    fn sentencepiece() -> Tokenizer {
        let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
        let vocab: HashMap<String, u32> =
            bytes.chain(["▁sea", "▁", "s", "é"].map(String::from)).zip(0..).collect();
        let decoders = json!([
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]);
        let model = json!({"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true});
        json!({"model": model, "decoder": {"type": "Sequence", "decoders": decoders}})
            .to_string()
            .parse()
            .unwrap()
    }

    #[test]
    fn a_sentencepiece_token_keeps_its_leading_space() {
        assert_eq!(pieces(&sentencepiece(), &[256, 258, 257, 32, 259]), [" sea", "s", " ", " ", "é", ""]);
    }

    #[test]
    fn a_character_comes_out_whole_with_its_last_byte() {
        let expected = ["", "", "海", "", "", "", "🌊", ""];
        assert_eq!(pieces(&sentencepiece(), &"海🌊".bytes().map(u32::from).collect::<Vec<_>>()), expected);
        assert_eq!(pieces(&byte_level(), byte_level().encode("海🌊", false).unwrap().get_ids()), expected);
    }

    #[test]
    fn an_unfinished_character_is_marked_and_harms_no_other() {
        assert_eq!(pieces(&sentencepiece(), &[0xC3, 0xA9, 0xE6, 258, 0xE6]).concat(), "é\u{fffd}s\u{fffd}");
    }

    proptest! {
        #![proptest_config(crate::seeded(300))]

        /// The ids include special tokens, and some that the tokenizer does not have.
        #[test]
        fn the_pieces_join_to_the_tokenizers_own_text(tokens in vec(0..300_u32, 0..60)) {
            let tokenizer = byte_level();
            prop_assert_eq!(pieces(&tokenizer, &tokens).concat(), tokenizer.decode(&tokens, true).unwrap());
        }
    }
}
