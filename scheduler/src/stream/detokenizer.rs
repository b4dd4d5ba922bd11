//! Turns tokens into text as they come, in whole characters.

/// Holds the bytes of one stream's unfinished character.
#[derive(Default)]
pub struct Detokenizer {
    partial: Vec<u8>,
}

impl Detokenizer {
    /// The text that a token's bytes complete. Bytes that can never be a character become U+FFFD.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.partial.extend(bytes);
        let tail = self
            .partial
            .utf8_chunks()
            .last()
            .map_or(&[][..], |chunk| chunk.invalid());
        let may_go_on = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let held_back = if may_go_on { tail.len() } else { 0 };
        let ready = self.partial.len() - held_back;
        String::from_utf8_lossy(self.partial.drain(..ready).as_slice()).into_owned()
    }

    pub fn is_inside_a_character(&self) -> bool {
        !self.partial.is_empty()
    }

    /// Returns U+FFFD if the stream ends inside a character.
    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.partial)).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use plimsoll_text::Vocabulary;
    use proptest::{collection::vec, prelude::*};
    use serde_json::json;
    use tokenizers::Tokenizer;

    use super::*;

    fn pieces(tokenizer: &Tokenizer, tokens: &[u32]) -> Vec<String> {
        let vocabulary = Vocabulary::new(tokenizer, 300).unwrap();
        let mut detokenizer = Detokenizer::default();
        let mut pieces: Vec<_> = tokens
            .iter()
            .map(|&token| detokenizer.push(vocabulary.text(token)))
            .collect();
        pieces.push(detokenizer.finish());
        pieces
    }

    fn byte_level() -> Tokenizer {
        Tokenizer::from_bytes(include_bytes!("../../../tests/models/tiny/tokenizer.json")).unwrap()
    }

    /// A tokenizer like Llama 2's, in which ids 0 to 255 are bytes.
    fn sentencepiece() -> Tokenizer {
        let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
        let vocab: HashMap<String, u32> = bytes
            .chain(["▁sea", "▁", "s", "é"].map(String::from))
            .zip(0..)
            .collect();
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
        assert_eq!(
            pieces(&sentencepiece(), &[256, 258, 257, 32, 259]),
            [" sea", "s", " ", " ", "é", ""]
        );
    }

    #[test]
    fn a_character_comes_out_whole_with_its_last_byte() {
        let expected = ["", "", "海", "", "", "", "🌊", ""];
        assert_eq!(
            pieces(
                &sentencepiece(),
                &"海🌊".bytes().map(u32::from).collect::<Vec<_>>()
            ),
            expected
        );
        assert_eq!(
            pieces(
                &byte_level(),
                byte_level().encode("海🌊", false).unwrap().get_ids()
            ),
            expected
        );
    }

    #[test]
    fn an_unfinished_character_is_marked_and_harms_no_other() {
        assert_eq!(
            pieces(&sentencepiece(), &[0xC3, 0xA9, 0xE6, 258, 0xE6]).concat(),
            "é\u{fffd}s\u{fffd}"
        );
    }

    proptest! {
        #![proptest_config(crate::seeded(300))]

        /// The ids include special tokens, and some that the tokenizer does not have.
        #[test]
        fn the_pieces_join_to_the_tokenizers_own_text(tokens in vec(0..300_u32, 0..60)) {
            let tokenizer = byte_level();
            let expected = tokenizer.decode(&tokens, true).unwrap();
            prop_assert_eq!(pieces(&tokenizer, &tokens).concat(), expected);
        }
    }
}
