//! The served model's text side, built from a worker's description.

use std::{ops::Deref, sync::Arc};

use anyhow::{Context, anyhow};
use plimsoll_proto::{
    Failure,
    worker::v1::{self as proto, PoolingTask},
};
use plimsoll_text::Vocabulary;
use plimsoll_units::{Bytes, Tokens};
use tokenizers::{Encoding, Token, Tokenizer};

use super::{
    Chat, Images, Input, Lane, Prompt, escaper::SpecialTokenEscaper, footprint, images::Vision,
    template::ChatTemplate,
};
use crate::{admission::ModelId, in_flight::Charge};

/// Where a text is cut, the last few tokens may differ from those of the whole.
pub(super) const TOKENS_NEAR_A_CUT: usize = 64;
/// A longer text has its tokens counted in pieces of this size, before it is tokenized whole.
pub(super) const PIECE_BYTES: usize = 16 << 10;

/// What the operator has chosen for every model's chats.
#[derive(Debug, Clone, Default)]
pub struct ChatOptions {
    /// A template to use in place of the model's own.
    pub template: Option<String>,
    /// Whether a thought is sent as part of the answer's text.
    pub inlines_thoughts: bool,
}

/// What a request asks for by name: a base model, or one of its LoRA adapters.
pub struct Model {
    base: Arc<BaseModel>,
    /// The adapter's index among those of the base.
    pub adapter: Option<u32>,
}

/// A model and its adapters have one tokenizer, one set of workers and one queue.
pub struct BaseModel {
    pub id: ModelId,
    /// The model as its worker described it.
    pub source: proto::Model,
    pub vocabulary: Vocabulary,
    pub(super) end_tokens: Vec<u32>,
    pub(super) tokenizer: Tokenizer,
    template: Option<ChatTemplate>,
    tool_template: Option<ChatTemplate>,
    escaper: SpecialTokenEscaper,
    vision: Option<Vision>,
    pub(super) inlines_thoughts: bool,
}

impl BaseModel {
    /// Building a model takes up to a second or two for a large tokenizer.
    pub fn new(source: proto::Model, options: &ChatOptions) -> anyhow::Result<Self> {
        let unusable = |error| anyhow!("the model's tokenizer.json cannot be used: {error}");
        let mut tokenizer = Tokenizer::from_bytes(&source.tokenizer_json).map_err(unusable)?;
        // Settings left over from training would cut or pad prompts.
        tokenizer
            .with_padding(None)
            .with_truncation(None)
            .map_err(unusable)?;
        // The word cache is turned off, because each thread would keep 10,000 of the clients' words
        // in it, in up to 80 MB.
        let mut uncached = tokenizer.get_model().clone();
        uncached.resize_cache(0);
        tokenizer.with_model(uncached);
        let vocabulary = Vocabulary::new(&tokenizer, source.vocab_size).map_err(unusable)?;
        let vision = match &source.vision {
            Some(vision) => Some(Vision::new(vision, &tokenizer)?),
            None => None,
        };
        let image_token = vision.as_ref().map(|vision| vision.token.as_str());
        let image_id = vision.as_ref().map(|vision| vision.token_id);
        let load = |template: &Option<String>| match template {
            Some(text) => ChatTemplate::new(text, &source.special_tokens, image_token).map(Some),
            None => Ok(None),
        };
        let (template, tool_template) = if options.template.is_some() {
            let given = load(&options.template).context("--chat-template cannot be used")?;
            (given, None)
        } else {
            let unusable = |name| format!("the model's {name} template cannot be used");
            let own = load(&source.chat_template).with_context(|| unusable("chat"))?;
            let for_tools = load(&source.tool_template).with_context(|| unusable("tool_use"))?;
            (own, for_tools)
        };
        let samples: String = template
            .iter()
            .chain(&tool_template)
            .map(|one| one.capabilities.samples.as_str())
            .collect();
        let escaper = SpecialTokenEscaper::new(&tokenizer, &samples, image_id).map_err(unusable)?;
        let named_end = source
            .special_tokens
            .get("eos_token")
            .and_then(|token| tokenizer.token_to_id(token));
        // As in vLLM, the tokenizer's end token counts beside those of the configs.
        let mut end_tokens = source.end_token_ids.clone();
        let is_new = |id: &u32| *id < source.vocab_size && !source.end_token_ids.contains(id);
        end_tokens.extend(named_end.filter(is_new));
        Ok(Self {
            id: ModelId::default(),
            source,
            vocabulary,
            end_tokens,
            tokenizer,
            template,
            tool_template,
            escaper,
            vision,
            inlines_thoughts: options.inlines_thoughts,
        })
    }

    /// The base itself, and then each of its adapters.
    pub fn variants(self: &Arc<Self>) -> impl Iterator<Item = Model> {
        let adapters = (0..self.source.adapters.len() as u32).map(Some);
        [None].into_iter().chain(adapters).map(|adapter| Model {
            base: Arc::clone(self),
            adapter,
        })
    }
}

impl Deref for Model {
    type Target = BaseModel;

    fn deref(&self) -> &BaseModel {
        &self.base
    }
}

impl Model {
    pub fn name(&self) -> &str {
        match self.adapter {
            Some(index) => &self.source.adapters[index as usize].name,
            None => &self.source.name,
        }
    }

    /// What the model can do beside continuing a text, or in place of that.
    pub fn capabilities(&self) -> Vec<String> {
        match self.pooling_task() {
            Some(PoolingTask::Embed) => return vec!["embeddings".to_owned()],
            Some(PoolingTask::Rerank) => return vec!["rerank".to_owned()],
            Some(PoolingTask::Unspecified) | None => {}
        }
        let templates = || self.template.iter().chain(&self.tool_template);
        let calls = templates().any(|own| own.capabilities.call_format.is_some());
        let thinks = templates().any(|own| own.capabilities.thought_format.is_some());
        let all = [
            ("chat", self.template.is_some()),
            ("tools", calls),
            ("reasoning", thinks),
            ("images", self.vision.is_some()),
        ];
        let present = all.into_iter().filter(|(_, is_present)| *is_present);
        present.map(|(name, _)| name.to_owned()).collect()
    }

    /// Reads the headers of an input's images.
    pub fn images(&self, input: &Input) -> Result<Images, Failure> {
        let Input::Chat(chat) = input else {
            return Ok(Images::default());
        };
        Images::read(chat, self.vision.as_ref(), self.source.skips_towers)
    }

    /// Returns the ids that `transformers` gives for the same input, except that a chat's text
    /// never becomes a special token.
    ///
    /// `check_length` is given lower bounds on the number of tokens, so that it can refuse a long
    /// input before all of it has been tokenized. `work` grows to cover each step before it runs.
    pub fn tokenize(
        &self,
        input: &Input,
        images: &Images,
        work: &mut Charge,
        check_length: impl Fn(Tokens) -> Result<(), Failure>,
    ) -> Result<Vec<u32>, Failure> {
        let field = input.field();
        let chat = match input {
            Input::TokenIds(ids) => {
                work.grow_to(Bytes(4) * ids.len())?;
                return self.known_ids(field, ids);
            }
            Input::Prompt(text) => {
                let encode =
                    |text: &str| Ok(self.tokenizer.encode_fast(text, true)?.get_ids().to_vec());
                return encode_within_limits(field, text, encode, work, check_length);
            }
            Input::Chat(chat) => chat,
        };

        let template = self.template_for(chat)?;
        chat.check_size()?;
        work.grow_to(footprint::rendering(chat))?;
        let text = chat.render(template, &self.escaper)?;
        // What is left is the text, and its copy with the images' placeholders.
        work.shrink_to(Bytes(2) * text.len());
        let Some(vision) = &self.vision else {
            // The template writes the special tokens itself; adding more would double the BOS.
            let encode = |text: &str| self.escaper.encode(&self.tokenizer, text);
            return encode_within_limits(field, &text, encode, work, check_length);
        };
        if images.tokens() > Tokens(Lane::SHORT_TEXT_BYTES) {
            check_length(images.tokens())?;
        }
        let expanded = vision.expand(&text, images)?;
        let encode = |text: &str| self.encode_as_processor(text);
        encode_within_limits(field, &expanded, encode, work, check_length)
    }

    /// Tokenizes a chat as a multimodal processor of `transformers` does. Unlike a tokenizer, a
    /// processor adds the special tokens to a chat that does not begin with the BOS.
    fn encode_as_processor(&self, text: &str) -> tokenizers::Result<Vec<u32>> {
        let ids = self.escaper.encode(&self.tokenizer, text)?;
        let bos = self.source.special_tokens.get("bos_token");
        if bos.is_some_and(|bos| text.starts_with(bos)) {
            return Ok(ids);
        }
        let tokens = ids
            .into_iter()
            .map(|id| Token::new(id, String::new(), (0, 0)))
            .collect();
        let encoding = Encoding::from_tokens(tokens, 0);
        let processed = self.tokenizer.post_process(encoding, None, true)?;
        Ok(processed.get_ids().to_vec())
    }

    pub(super) fn template_for(&self, chat: &Chat) -> Result<&ChatTemplate, Failure> {
        let involves_tools = !chat.tools.is_empty() || chat.has_calls();
        match &self.tool_template {
            Some(template) if involves_tools => Ok(template),
            _ => self.template.as_ref().ok_or(Failure::NoChatTemplate),
        }
    }

    /// The length of the text that [`prompt`](Self::prompt) gives to echo.
    pub fn echo_bytes(&self, input: &Input, ids: &[u32]) -> usize {
        match input {
            Input::Prompt(text) => text.len(),
            _ => self.spelled_bytes(ids),
        }
    }

    /// Checks that the model can run the `ids` that `input` was tokenized to.
    pub fn prompt(
        &self,
        input: &Input,
        ids: Vec<u32>,
        mut images: Images,
        echo: bool,
    ) -> Result<Prompt, Failure> {
        if ids.is_empty() {
            return Err(Failure::invalid(
                input.field(),
                "has no tokens, so there is nothing to continue",
            ));
        }
        self.check_known(input.field(), &ids)?;
        if let Some(vision) = &self.vision
            && !images.list().is_empty()
        {
            vision.locate(&ids, &mut images)?;
        }
        let text = || match input {
            Input::Prompt(text) => text.clone(),
            _ => self.spell(&ids),
        };
        Ok(Prompt {
            echo: echo.then(text),
            ids,
            images,
        })
    }

    /// Checks that the model has each of the tokens that its tokenizer has given.
    pub(super) fn check_known(&self, field: &str, ids: &[u32]) -> Result<(), Failure> {
        let Some(&id) = ids.iter().find(|&&id| id >= self.source.vocab_size) else {
            return Ok(());
        };
        let token = self.tokenizer.id_to_token(id).unwrap_or_default();
        let problem =
            format!("has the token {token:?}, which the tokenizer knows and the model does not");
        Err(Failure::invalid(field, problem))
    }

    /// The text of some tokens, with the names of special ones.
    pub fn spell(&self, ids: &[u32]) -> String {
        let pieces = ids.iter().flat_map(|&id| self.vocabulary.piece(id));
        String::from_utf8_lossy(&Vec::from_iter(pieces.copied())).into_owned()
    }

    pub fn spelled_bytes(&self, ids: &[u32]) -> usize {
        ids.iter().map(|&id| self.vocabulary.piece(id).len()).sum()
    }

    /// Checks that a token id is in the vocabulary. The error says what is wrong with it.
    pub(super) fn known_id(&self, id: i32) -> Result<u32, String> {
        let size = self.source.vocab_size;
        let known = u32::try_from(id).ok().filter(|&id| id < size);
        known.ok_or_else(|| format!("is {id}, but must be at least 0 and below {size}"))
    }

    pub fn known_ids(&self, field: &str, ids: &[i32]) -> Result<Vec<u32>, Failure> {
        let known = |(index, &id)| {
            self.known_id(id)
                .map_err(|rule| Failure::invalid(format!("{field}[{index}]"), rule))
        };
        ids.iter().enumerate().map(known).collect()
    }
}

/// Tokenizing takes hundreds of bytes for each token, and only a whole text gives the exact ids. So
/// the tokens of a long text are first counted piece by piece. The count stops as soon as
/// `check_length` refuses it, and it says how much memory the whole text will take.
fn encode_within_limits(
    field: &str,
    text: &str,
    encode: impl Fn(&str) -> tokenizers::Result<Vec<u32>>,
    work: &mut Charge,
    check_length: impl Fn(Tokens) -> Result<(), Failure>,
) -> Result<Vec<u32>, Failure> {
    let held = work.bytes();
    let mut encode_charged = |text: &str, tokens| {
        work.grow_to(held + footprint::tokenizing(text.len(), tokens))?;
        encode(text)
            .map_err(|error| Failure::invalid(field, format!("cannot be tokenized: {error}")))
    };

    let mut counted = Tokens(0);
    let mut at_least = Tokens(0);
    let mut rest = text;
    while let Some((piece, after)) =
        (PIECE_BYTES..rest.len()).find_map(|at| rest.split_at_checked(at))
    {
        let tokens = encode_charged(piece, Tokens(piece.len()))?.len();
        counted = counted + Tokens(tokens);
        at_least = at_least + Tokens(tokens.saturating_sub(TOKENS_NEAR_A_CUT));
        // A short text is tokenized in any case, so that its refusal has the exact length.
        if text.len() > Lane::SHORT_TEXT_BYTES {
            check_length(at_least)?;
        }
        rest = after;
    }
    // What has not been counted has at most a token for each byte.
    encode_charged(text, counted + Tokens(rest.len()))
}

#[cfg(test)]
mod tests {
    use plimsoll_proto::v1::Message;
    use serde_json::json;

    use super::*;

    /// A model whose tokenizer adds a BOS, was saved while truncating, and has a token that the
    /// model lacks.
    fn model() -> Model {
        let sequence = json!({"Sequence": {"id": "A", "type_id": 0}});
        let tokenizer = json!({
            "truncation": {
                "direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0,
            },
            "added_tokens": [{
                "id": 0, "content": "<s>", "special": true,
                "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
            }],
            "post_processor": {
                "type": "TemplateProcessing",
                "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, sequence],
                "pair": [sequence],
                "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
            },
            "model": {"type": "BPE", "vocab": {"<s>": 0, "a": 1, "b": 2, "c": 3}, "merges": []},
        });
        let source = proto::Model {
            tokenizer_json: tokenizer.to_string().into_bytes(),
            chat_template: Some("{{ bos_token }}{{ messages[0].content }}".to_owned()),
            special_tokens: [("bos_token".to_owned(), "<s>".to_owned())].into(),
            vocab_size: 3,
            ..Default::default()
        };
        base_of(source)
    }

    fn base_of(source: proto::Model) -> Model {
        Model {
            base: Arc::new(BaseModel::new(source, &ChatOptions::default()).unwrap()),
            adapter: None,
        }
    }

    #[test]
    fn a_prompt_and_a_chat_each_get_one_bos_and_are_never_cut() {
        let messages = vec![Message {
            role: "user".to_owned(),
            content: "abab".to_owned(),
            ..Default::default()
        }];
        let chat = Input::Chat(Chat {
            messages,
            ..Default::default()
        });
        for input in [Input::Prompt("abab".to_owned()), chat] {
            let ids =
                model().tokenize(&input, &Images::default(), &mut Charge::unlimited(), |_| {
                    Ok(())
                });
            assert_eq!(ids.unwrap(), [0, 1, 2, 1, 2]);
        }
    }

    #[test]
    fn tokenizing_stops_at_the_limit_however_sparse_the_start_of_the_text_is() {
        // As in a real vocabulary, a long word is one token and each digit is another.
        let text = "          ".repeat(100_000) + &"1".repeat(1_000_000);
        let longest = std::cell::Cell::new(0);
        let digits_seen = std::cell::Cell::new(0);
        let encode = |text: &str| {
            let digits = text.matches('1').count();
            longest.set(longest.get().max(text.len()));
            digits_seen.set(digits_seen.get() + digits);
            Ok(vec![0; digits + (text.len() - digits) / 10])
        };
        let check_length = |length| match length {
            Tokens(..=120_000) => Ok(()),
            _ => Err(Failure::invalid("prompt", "is too long")),
        };
        let mut work = Charge::unlimited();
        let outcome = encode_within_limits("prompt", &text, encode, &mut work, check_length);
        assert_eq!(outcome, Err(Failure::invalid("prompt", "is too long")));
        assert_eq!(longest.get(), PIECE_BYTES);
        assert!(digits_seen.get() < 50_000);
    }

    #[derive(serde::Deserialize)]
    struct Reference {
        tokenizer: serde_json::Value,
        texts: Vec<String>,
        cases: Vec<Case>,
    }

    #[derive(serde::Deserialize)]
    struct Case {
        config: serde_json::Value,
        ids: Vec<Vec<u32>>,
    }

    #[test]
    fn a_sentencepiece_folder_gives_the_ids_of_transformers() {
        let file = include_str!("../../../tests/references/sentencepiece.json");
        let Reference {
            tokenizer,
            texts,
            cases,
        } = serde_json::from_str(file).unwrap();
        for Case { config, ids } in cases {
            let folder = tempfile::tempdir().unwrap();
            std::fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
            std::fs::write(
                folder.path().join("tokenizer_config.json"),
                config.to_string(),
            )
            .unwrap();
            let text = plimsoll_model::text::TextFiles::read(folder.path()).unwrap();
            let source = proto::Model {
                tokenizer_json: text.tokenizer_json.into_bytes(),
                special_tokens: text.special_tokens.into_iter().collect(),
                vocab_size: 300,
                ..Default::default()
            };
            let model = base_of(source);
            let tokenize = |text: &String| {
                model
                    .tokenize(
                        &Input::Prompt(text.clone()),
                        &Images::default(),
                        &mut Charge::unlimited(),
                        |_| Ok(()),
                    )
                    .unwrap()
            };
            assert_eq!(
                texts.iter().map(tokenize).collect::<Vec<_>>(),
                ids,
                "{config}"
            );
            for text in &texts {
                let own = model.tokenizer.encode(text.as_str(), false).unwrap();
                assert_eq!(
                    model.escaper.encode(&model.tokenizer, text).unwrap(),
                    own.get_ids(),
                    "as a chat's text"
                );
            }
            assert_eq!(
                model.end_tokens,
                [2],
                "the tokenizer's own, when no config names one"
            );
        }
    }

    #[test]
    fn a_token_that_the_model_lacks_is_refused_by_name() {
        let input = Input::Prompt("abc".to_owned());
        let prompt = model()
            .tokenize(&input, &Images::default(), &mut Charge::unlimited(), |_| {
                Ok(())
            })
            .unwrap();
        let outcome = model().prompt(&input, prompt, Images::default(), false);
        let message = outcome.err().unwrap().to_string();
        assert!(message.contains("token \"c\""), "{message}");
    }
}
