//! The families of models. A family is a file here that reads its keys into
//! [parts](super::Layer), and a line in [`ARCHITECTURES`]. Defaults are those of `transformers`.

mod bert;
mod gemma;
mod gemma4;
mod gpt2;
mod gpt_oss;
mod granite;
mod idefics3;
mod llama;
mod llava;
mod mistral;
mod nested;
mod phi3;
mod qwen;
mod qwen3_5;
mod smollm3;
mod text_only;

use serde::Deserialize;

use super::ModelSpec;
use crate::{ModelError, files::JsonFile};

type Reader = fn(&JsonFile) -> Result<ModelSpec, ModelError>;

/// Each architecture has its `model_type`, its class in `transformers`, and its reader.
#[rustfmt::skip]
const ARCHITECTURES: &[(&str, &str, Reader)] = &[
    ("llama", "LlamaForCausalLM", llama::read),
    ("mistral", "MistralForCausalLM", mistral::read),
    ("ministral3", "Ministral3ForCausalLM", mistral::read_ministral3),
    ("mistral3", "Mistral3ForConditionalGeneration", text_only::read_mistral3),
    ("mixtral", "MixtralForCausalLM", mistral::read_mixtral),
    ("qwen2", "Qwen2ForCausalLM", qwen::read_2),
    ("qwen3", "Qwen3ForCausalLM", qwen::read_3),
    ("qwen3_moe", "Qwen3MoeForCausalLM", qwen::read_3_moe),
    ("qwen3_5_text", "Qwen3_5ForCausalLM", qwen3_5::read),
    ("qwen3_5", "Qwen3_5ForConditionalGeneration", text_only::read_qwen3_5),
    ("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", qwen3_5::read_moe),
    ("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", text_only::read_qwen3_5_moe),
    ("gemma2", "Gemma2ForCausalLM", gemma::read_2),
    ("gemma3_text", "Gemma3ForCausalLM", gemma::read_3),
    ("gemma3", "Gemma3ForConditionalGeneration", text_only::read_gemma3),
    ("gemma4_text", "Gemma4ForCausalLM", gemma4::read),
    ("gemma4", "Gemma4ForConditionalGeneration", text_only::read_gemma4),
    ("gpt_oss", "GptOssForCausalLM", gpt_oss::read),
    ("granite", "GraniteForCausalLM", granite::read),
    ("granitemoe", "GraniteMoeForCausalLM", granite::read_moe),
    ("phi3", "Phi3ForCausalLM", phi3::read),
    ("smollm3", "SmolLM3ForCausalLM", smollm3::read),
    ("gpt2", "GPT2LMHeadModel", gpt2::read),
    ("llava", "LlavaForConditionalGeneration", llava::read),
    ("idefics3", "Idefics3ForConditionalGeneration", idefics3::read),
    ("smolvlm", "SmolVLMForConditionalGeneration", idefics3::read),
    ("bert", "BertModel", bert::read),
    ("bert", "BertForMaskedLM", bert::read),
    ("bert", "BertForSequenceClassification", bert::read_reranker),
    ("roberta", "RobertaModel", bert::read_roberta),
    ("roberta", "RobertaForMaskedLM", bert::read_roberta),
    ("roberta", "RobertaForSequenceClassification", bert::read_roberta_reranker),
    ("xlm-roberta", "XLMRobertaModel", bert::read_roberta),
    ("xlm-roberta", "XLMRobertaForMaskedLM", bert::read_roberta),
    ("xlm-roberta", "XLMRobertaForSequenceClassification", bert::read_roberta_reranker),
];

/// These keys are read first, so that an unknown architecture is refused by its name.
#[derive(Deserialize)]
struct Identity {
    model_type: Option<String>,
    #[serde(default)]
    architectures: Vec<String>,
}

pub(super) fn read(file: &JsonFile) -> Result<ModelSpec, ModelError> {
    let identity: Identity = file.parse()?;
    for (model_type, class, read) in ARCHITECTURES {
        if identity.matches(model_type, class) {
            return read(file);
        }
    }
    let class = identity.architectures.first().map_or("", String::as_str);
    let kind = identity.model_type.unwrap_or_default();
    let known: Vec<_> = ARCHITECTURES.iter().map(|(_, class, _)| *class).collect();
    Err(file.refuse(format!(
        "architecture {class:?} (model_type {kind:?}) is not supported; Plimsoll runs {}",
        known.join(", ")
    )))
}

impl Identity {
    /// A config may leave out its model type or its class, but not both.
    fn matches(&self, model_type: &str, class: &str) -> bool {
        let own_class = self.architectures.first();
        let is_class = |name: &String| name.eq_ignore_ascii_case(class);
        match &self.model_type {
            Some(own_type) => own_type == model_type && own_class.is_none_or(is_class),
            None => own_class.is_some_and(is_class),
        }
    }
}
