//! The bytes of each token.

use std::collections::HashMap;

use tokenizers::Tokenizer;

/// Tool calls are parsed from the generated text, so these tags keep their text even if the
/// tokenizer marks them as special.
const TOOL_CALL_TAGS: [&str; 2] = ["<tool_call>", "</tool_call>"];

/// The other special tokens with which models mark their thoughts and their calls. They have no text,
/// except to a grammar and to the parsers of an answer.
#[rustfmt::skip]
const MARKERS: [&str; 19] = [
    "<think>", "</think>",
    // Mistral
    "[THINK]", "[/THINK]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]",
    // Gemma 4
    "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|\"|>",
    // Granite 3 and Phi-4
    "<|tool_call|>", "<|/tool_call|>",
    // gpt-oss
    "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>",
];

/// The bytes that each token adds to a text that has already begun.
pub struct Vocabulary {
    bytes: Vec<Box<[u8]>>,
    /// The names of the special tokens, which add no bytes to a text.
    special_names: HashMap<u32, String>,
}

impl Vocabulary {
    pub fn new(tokenizer: &Tokenizer, size: u32) -> tokenizers::Result<Self> {
        let alphabet = byte_level_alphabet();
        let mut bytes = (0..size)
            .map(|id| token_bytes(tokenizer, id, &alphabet))
            .collect::<tokenizers::Result<Vec<_>>>()?;

        let mut special_names = HashMap::new();
        for (id, token) in tokenizer.get_added_tokens_decoder() {
            if !token.special {
                continue;
            }
            let Some(text) = bytes.get_mut(id as usize) else {
                continue;
            };
            if TOOL_CALL_TAGS.contains(&token.content.as_str()) {
                *text = token.content.as_bytes().into();
            } else {
                *text = Box::default();
                special_names.insert(id, token.content);
            }
        }
        Ok(Self {
            bytes,
            special_names,
        })
    }

    /// Returns a vocabulary with one token for each byte.
    pub fn of_bytes() -> Self {
        Self {
            bytes: (0..=u8::MAX).map(|byte| [byte].into()).collect(),
            special_names: HashMap::new(),
        }
    }

    /// Builds the vocabulary from the contents of a `tokenizer.json`.
    pub fn read(tokenizer_json: &[u8], size: u32) -> tokenizers::Result<Self> {
        Self::new(&Tokenizer::from_bytes(tokenizer_json)?, size)
    }

    pub fn size(&self) -> u32 {
        self.bytes.len() as u32
    }

    /// Returns the token's bytes, which are empty for a special or an unknown token.
    pub fn text(&self, token: u32) -> &[u8] {
        self.bytes.get(token as usize).map_or(&[], |bytes| bytes)
    }

    /// Returns the token's bytes, or its name if it marks a thought or a call.
    pub fn marked_text(&self, token: u32) -> &[u8] {
        match self.special_names.get(&token) {
            Some(name) if MARKERS.contains(&name.as_str()) => name.as_bytes(),
            _ => self.text(token),
        }
    }

    /// Returns the token's bytes, or its name if it is special.
    pub fn piece(&self, token: u32) -> &[u8] {
        self.special_names
            .get(&token)
            .map_or(self.text(token), String::as_bytes)
    }
}

/// Returns the bytes that token `id` adds in the middle of a text.
fn token_bytes(
    tokenizer: &Tokenizer,
    id: u32,
    alphabet: &HashMap<char, u8>,
) -> tokenizers::Result<Box<[u8]>> {
    // Decoders treat the start of a text specially, for example by dropping its leading space. A
    // token's usual text is therefore what a second copy adds to the first.
    let once = tokenizer.decode(&[id], true)?;
    let twice = tokenizer.decode(&[id, id], true)?;

    // A token that holds part of a UTF-8 character decodes to the replacement character.
    if once.contains(char::REPLACEMENT_CHARACTER) {
        let token = tokenizer.id_to_token(id);
        if let Some(bytes) = token.and_then(|token| raw_bytes(&token, alphabet)) {
            return Ok(bytes.into());
        }
    }
    let text = twice.strip_prefix(&once).unwrap_or(&once);
    Ok(text.as_bytes().into())
}

/// Reads the bytes from a token's spelling, which is either SentencePiece's byte fallback, such as
/// `<0xE4>`, or letters of GPT-2's byte-level alphabet.
fn raw_bytes(token: &str, alphabet: &HashMap<char, u8>) -> Option<Vec<u8>> {
    let hex = token
        .strip_prefix("<0x")
        .and_then(|rest| rest.strip_suffix('>'));
    match hex {
        Some(hex) => Some(vec![u8::from_str_radix(hex, 16).ok()?]),
        None => token
            .chars()
            .map(|letter| alphabet.get(&letter).copied())
            .collect(),
    }
}

/// Maps GPT-2's byte-level alphabet to bytes. Printable Latin-1 bytes stand for themselves, and the
/// others take the letters from U+0100 on.
fn byte_level_alphabet() -> HashMap<char, u8> {
    let (printable, others): (Vec<u8>, Vec<u8>) =
        (0..=255).partition(|byte| matches!(byte, 33..=126 | 161..=172 | 174..));
    printable
        .into_iter()
        .map(|byte| (char::from(byte), byte))
        .chain(('\u{100}'..).zip(others))
        .collect()
}
