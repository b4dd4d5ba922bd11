//! Builds a `tokenizer.json` from a GGUF file's vocabulary, which gives the ids that llama.cpp does.

use std::collections::HashMap;

use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::{Gguf, text::END_TOKENS};
use crate::ModelError;

const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;

/// SentencePiece's own limit is 512 characters. It bounds the search for merges.
const MAX_PIECE_BYTES: usize = 2048;
/// A few long tokens can have merges that are a thousand times their size. In real vocabularies,
/// the merges are less than four times the size of the tokens.
const MAX_MERGE_BYTES_PER_BYTE: usize = 32;

const CONTRACTIONS: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";

/// How a byte-level tokenizer cuts text into words. The file has only a name for it.
struct WordRule {
    /// Each pattern cuts the pieces that the one before has left.
    patterns: Vec<String>,
    /// Whether a word that is in the vocabulary is one token, whatever the merges would make of it.
    ignores_merges: bool,
    /// Whether a text starts with the BOS token, if the file does not say.
    adds_bos: bool,
}

impl WordRule {
    fn named(name: &str) -> Option<Self> {
        let gpt2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
        let gpt4 = |letters: &str, digits: &str| {
            let word = format!(r"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+");
            let symbols = format!(r" ?[^\s{letters}\p{{N}}]+[\r\n]*");
            vec![[CONTRACTIONS, &word, digits, &symbols, SPACES].join("|")]
        };
        // These rules also cut a word where a capital follows a small letter.
        let by_case = |ending: &str, digits: &str| {
            let start = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
            let small = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
            let words = format!("{start}*{small}+{ending}|{start}+{small}*{ending}");
            vec![[&words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", SPACES].join("|")]
        };
        let patterns = match name {
            "gpt-2" | "granite-docling" => vec![gpt2.to_owned()],
            "smollm" | "refact" | "starcoder" => vec![r"\p{N}".to_owned(), gpt2.to_owned()],
            "llama3" | "llama-v3" | "llama-bpe" | "falcon3" | "dbrx" | "smaug-bpe" => {
                gpt4(r"\p{L}", r"\p{N}{1,3}")
            }
            "deepseek-coder" => {
                let east_asian = r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+";
                let patterns = [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", east_asian, r"\p{N}"];
                patterns.map(str::to_owned).into()
            }
            "qwen2" | "deepseek-r1-qwen" => gpt4(r"\p{L}", r"\p{N}"),
            "qwen35" => gpt4(r"\p{L}\p{M}", r"\p{N}"),
            "tekken" | "pixtral" => by_case("", r"\p{N}"),
            "gpt-4o" => by_case(&format!("{CONTRACTIONS}?"), r"\p{N}{1,3}"),
            _ => return None,
        };
        let of_llama_or_mistral =
            name.starts_with("llama") || ["falcon3", "tekken", "pixtral"].contains(&name);
        Some(Self {
            patterns,
            ignores_merges: of_llama_or_mistral,
            adds_bos: of_llama_or_mistral,
        })
    }
}

/// What differs between the kinds of tokenizer.
struct Pipeline {
    normalizer: Value,
    pre_tokenizer: Value,
    decoder: Value,
    merges: Vec<(String, String)>,
    has_byte_tokens: bool,
    ignores_merges: bool,
    adds_bos: bool,
}

/// The text and the type of each token, by its id.
pub(super) struct Tokens {
    texts: Vec<String>,
    types: Vec<i32>,
}

impl Tokens {
    pub fn read(gguf: &Gguf) -> Result<Self, ModelError> {
        let mut texts: Vec<String> = gguf.require("tokenizer.ggml.tokens")?;
        let types = gguf.get("tokenizer.ggml.token_type")?;
        let mut types: Vec<i32> = types.unwrap_or_else(|| vec![NORMAL; texts.len()]);
        if types.len() != texts.len() {
            return Err(gguf.refuse("`tokenizer.ggml.token_type` must have one entry a token"));
        }
        // The converter makes up tokens for the rows that only pad the embeddings.
        while types.pop_if(|kind| *kind == UNUSED).is_some() {
            texts.pop();
        }
        // Some files do not mark their end tokens as special, which llama.cpp also corrects.
        for (text, kind) in texts.iter().zip(&mut types) {
            if *kind == NORMAL && (END_TOKENS.contains(&text.as_str()) || text == "<|end|>") {
                *kind = CONTROL;
            }
        }
        Ok(Self { texts, types })
    }

    /// The token that the metadata name with a word such as "bos".
    pub fn named(&self, gguf: &Gguf, word: &str) -> Result<Option<(u32, &str)>, ModelError> {
        let id = gguf.get::<i64>(&format!("tokenizer.ggml.{word}_token_id"))?;
        Ok(id.and_then(|id| Some((id as u32, self.texts.get(id as usize)?.as_str()))))
    }

    pub fn added_id(&self, wanted: &str) -> Option<u32> {
        let found = self.added().find(|(_, text, _)| *text == wanted);
        found.map(|(id, ..)| id)
    }

    /// The tokens that are matched whole, and whether each is special.
    fn added(&self) -> impl Iterator<Item = (u32, &str, bool)> {
        let tokens = (0..).zip(self.texts.iter().zip(&self.types));
        tokens.filter_map(|(id, (text, kind))| match *kind {
            _ if text.is_empty() => None,
            UNKNOWN | CONTROL => Some((id, text.as_str(), true)),
            USER_DEFINED => Some((id, text.as_str(), false)),
            _ => None,
        })
    }

    pub fn tokenizer_json(&self, gguf: &Gguf) -> Result<String, ModelError> {
        let ids = self.ids(gguf)?;
        let kind: String = gguf.require("tokenizer.ggml.model")?;
        let pipeline = match kind.as_str() {
            "gpt2" => byte_level(gguf)?,
            "llama" => sentencepiece(gguf, self.merges_by_score(gguf, &ids)?)?,
            "gemma4" => sentencepiece(gguf, listed_merges(gguf)?)?,
            other => {
                return Err(gguf.refuse(format!(
                    "the tokenizer {other:?} is not supported; gpt2, llama and gemma4 are"
                )));
            }
        };
        let stated = gguf.get("tokenizer.ggml.add_bos_token")?;
        // Gemma 4 needs its BOS, although some of its files say otherwise.
        let adds_bos = kind == "gemma4" || stated.unwrap_or(pipeline.adds_bos);
        let unknown = self.named(gguf, "unknown")?.map(|(_, text)| text);
        let tokenizer = Tokenizer {
            added_tokens: self.added_tokens(gguf)?,
            post_processor: self.post_processor(gguf, adds_bos)?,
            normalizer: pipeline.normalizer,
            pre_tokenizer: pipeline.pre_tokenizer,
            decoder: pipeline.decoder,
            model: Bpe {
                unk_token: unknown.filter(|_| pipeline.has_byte_tokens),
                byte_fallback: pipeline.has_byte_tokens,
                ignore_merges: pipeline.ignores_merges,
                vocab: &self.texts,
                merges: pipeline.merges,
            },
        };
        serde_json::to_string(&tokenizer).map_err(|error| gguf.refuse(error))
    }

    fn ids(&self, gguf: &Gguf) -> Result<HashMap<&str, usize>, ModelError> {
        let mut ids = HashMap::with_capacity(self.texts.len());
        for (id, text) in self.texts.iter().enumerate() {
            if let Some(earlier) = ids.insert(text.as_str(), id) {
                return Err(gguf.refuse(format!("tokens {earlier} and {id} have the same text")));
            }
        }
        Ok(ids)
    }

    fn added_tokens(&self, gguf: &Gguf) -> Result<Vec<Value>, ModelError> {
        // Phi-3's tokens take the spaces after them, which only the model's name says.
        let name: String = gguf.get("general.name")?.unwrap_or_default();
        let is_phi3 = name.to_lowercase().replace(['-', ' '], "").contains("phi3");
        let keeps_spaces = |text| ["<unk>", "<s>", "<|endoftext|>"].contains(&text);
        let entry = |(id, text, is_special)| {
            json!({
                "id": id, "content": text, "special": is_special, "normalized": false,
                "single_word": false, "lstrip": false, "rstrip": is_phi3 && !keeps_spaces(text),
            })
        };
        Ok(self.added().map(entry).collect())
    }

    /// Puts the BOS and EOS tokens around a text, if the file asks for them.
    fn post_processor(&self, gguf: &Gguf, adds_bos: bool) -> Result<Value, ModelError> {
        let mut special_tokens = json!({});
        let mut piece_for = |word: &str, is_added: bool| {
            let token = self.named(gguf, word)?;
            let Some((id, text)) = token.filter(|_| is_added) else {
                return Ok::<_, ModelError>(None);
            };
            special_tokens[word] = json!({"id": word, "ids": [id], "tokens": [text]});
            Ok(Some(json!({"SpecialToken": {"id": word, "type_id": 0}})))
        };
        let text = |id: &str| Some(json!({"Sequence": {"id": id, "type_id": 0}}));
        let adds_eos = gguf.get("tokenizer.ggml.add_eos_token")?.unwrap_or(false);
        let bos = piece_for("bos", adds_bos)?;
        let eos = piece_for("eos", adds_eos)?;
        let single = Vec::from_iter([bos, text("A"), eos].into_iter().flatten());
        let pair = Vec::from_iter(single.iter().cloned().chain(text("B")));
        Ok(json!({
            "type": "TemplateProcessing", "single": single, "pair": pair,
            "special_tokens": special_tokens,
        }))
    }

    /// SentencePiece joins the two neighbours that make the token with the best score. So every way
    /// to cut a token in two is a merge, and the merges are ranked by that token's score.
    fn merges_by_score(
        &self,
        gguf: &Gguf,
        ids: &HashMap<&str, usize>,
    ) -> Result<Vec<(String, String)>, ModelError> {
        let scores: Vec<Option<f32>> = gguf.require("tokenizer.ggml.scores")?;
        let score_of = |id: usize| scores.get(id).copied().flatten().unwrap_or(f32::MIN);
        let mut ranked: Vec<usize> = (0..self.texts.len()).collect();
        ranked.retain(|&id| self.types[id] == NORMAL && self.texts[id].len() <= MAX_PIECE_BYTES);
        ranked.sort_by(|&one, &other| score_of(other).total_cmp(&score_of(one)));

        // Of equal scores, SentencePiece takes the leftmost pair. That is the pair whose left token
        // has grown the longest, in the runs of spaces that share a score.
        let mut merges = Vec::new();
        let token_bytes: usize = self.texts.iter().map(String::len).sum();
        let mut merge_bytes = 0;
        for equals in ranked.chunk_by(|&one, &other| score_of(one) == score_of(other)) {
            let first = merges.len();
            for text in equals.iter().map(|&id| &self.texts[id]) {
                let cuts = text.char_indices().skip(1).map(|(at, _)| text.split_at(at));
                let known = cuts.filter(|cut| ids.contains_key(cut.0) && ids.contains_key(cut.1));
                for (left, right) in known {
                    merges.push((left.to_owned(), right.to_owned()));
                    merge_bytes += text.len();
                }
                if merge_bytes > MAX_MERGE_BYTES_PER_BYTE * token_bytes {
                    return Err(gguf.refuse("its tokens can be merged in too many ways"));
                }
            }
            merges[first..].sort_by_key(|(left, _)| usize::MAX - left.len());
        }
        Ok(merges)
    }
}

/// Each merge is two tokens with a space between them.
fn listed_merges(gguf: &Gguf) -> Result<Vec<(String, String)>, ModelError> {
    let lines: Vec<String> = gguf.get("tokenizer.ggml.merges")?.unwrap_or_default();
    let cut = |line: &String| match line.split_once(' ') {
        Some((left, right)) => Ok((left.to_owned(), right.to_owned())),
        None => Err(gguf.refuse(format!("the merge {line:?} is not two tokens"))),
    };
    lines.iter().map(cut).collect()
}

fn byte_level(gguf: &Gguf) -> Result<Pipeline, ModelError> {
    let name: String = gguf.require("tokenizer.ggml.pre")?;
    let Some(rule) = WordRule::named(&name) else {
        return Err(gguf.refuse(format!("the pre-tokenizer {name:?} is not supported")));
    };
    let bytes = json!({
        "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false,
    });
    let split = |pattern| {
        json!({
            "type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false,
        })
    };
    let steps = Vec::from_iter(rule.patterns.iter().map(split).chain([bytes.clone()]));
    let is_nfc = gguf.get("tokenizer.ggml.normalizer.nfc")?.unwrap_or(false);
    Ok(Pipeline {
        normalizer: is_nfc.then(|| json!({"type": "NFC"})).into(),
        pre_tokenizer: json!({"type": "Sequence", "pretokenizers": steps}),
        decoder: bytes,
        merges: listed_merges(gguf)?,
        has_byte_tokens: false,
        ignores_merges: rule.ignores_merges,
        adds_bos: rule.adds_bos,
    })
}

/// SentencePiece writes a space as "▁", and may put one before each run of text.
fn sentencepiece(gguf: &Gguf, merges: Vec<(String, String)>) -> Result<Pipeline, ModelError> {
    let replace = |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let mut normalizers = vec![replace(" ", "▁")];
    let mut decoders = vec![
        replace("▁", " "),
        json!({"type": "ByteFallback"}),
        json!({"type": "Fuse"}),
    ];
    if gguf.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true) {
        normalizers.push(json!({"type": "Prepend", "prepend": "▁"}));
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    Ok(Pipeline {
        normalizer: json!({"type": "Sequence", "normalizers": normalizers}),
        pre_tokenizer: Value::Null,
        decoder: json!({"type": "Sequence", "decoders": decoders}),
        merges,
        has_byte_tokens: true,
        ignores_merges: false,
        adds_bos: true,
    })
}

#[derive(Serialize)]
struct Tokenizer<'a> {
    added_tokens: Vec<Value>,
    normalizer: Value,
    pre_tokenizer: Value,
    post_processor: Value,
    decoder: Value,
    model: Bpe<'a>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "BPE")]
struct Bpe<'a> {
    unk_token: Option<&'a str>,
    byte_fallback: bool,
    ignore_merges: bool,
    #[serde(serialize_with = "with_ids")]
    vocab: &'a [String],
    merges: Vec<(String, String)>,
}

fn with_ids<S: Serializer>(texts: &[String], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(texts.iter().zip(0_u32..))
}
