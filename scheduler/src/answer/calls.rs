//! The formats of tool calls.

use std::collections::HashMap;

use plimsoll_units::Bytes;

use super::{
    gemma_calls::{self, GemmaCalls},
    harmony::Harmony,
    json_calls::JsonCalls,
    mistral_calls::{self, MistralCalls},
    scanner::{Parser, Scanner},
    xml_calls::{self, XmlCalls},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CallFormat {
    /// `<tool_call>{"name": …, "arguments": …}</tool_call>`
    Hermes,
    /// `{"name": …, "parameters": …}`, at the start of the answer.
    Llama3,
    /// `<tool_call><function=NAME><parameter=KEY>…</parameter></function></tool_call>`
    QwenXml,
    /// `[TOOL_CALLS]NAME[ARGS]{…}`
    Mistral,
    /// `[TOOL_CALLS][{"name": …, "arguments": …}]`
    MistralList,
    /// `<|tool_call|>[{"name": …, "arguments": …}]`
    Granite,
    /// Granite's format, followed by `<|/tool_call|>`.
    Phi4,
    /// `<|tool_call>call:NAME{key:<|"|>…<|"|>}<tool_call|>`
    Gemma4,
    /// `<|channel|>commentary to=functions.NAME<|message|>{…}`
    Harmony,
}

impl CallFormat {
    pub const ALL: [Self; 9] = [
        Self::Hermes,
        Self::Llama3,
        Self::QwenXml,
        Self::Mistral,
        Self::MistralList,
        Self::Granite,
        Self::Phi4,
        Self::Gemma4,
        Self::Harmony,
    ];

    /// The texts that come before and after a call, or a list of calls. Either may be empty.
    pub fn tags(self) -> (&'static str, &'static str) {
        match self {
            Self::Hermes | Self::QwenXml => (xml_calls::OPEN, xml_calls::CLOSE),
            Self::Mistral | Self::MistralList => (mistral_calls::OPEN, ""),
            Self::Granite => ("<|tool_call|>", ""),
            Self::Phi4 => ("<|tool_call|>", "<|/tool_call|>"),
            Self::Gemma4 => (gemma_calls::OPEN, gemma_calls::CLOSE),
            Self::Llama3 | Self::Harmony => ("", ""),
        }
    }

    /// Whether all of a turn's calls are in one JSON list.
    pub fn is_list(self) -> bool {
        matches!(self, Self::MistralList | Self::Granite | Self::Phi4)
    }
}

/// The tool calls to look for in an answer.
#[derive(Debug, Clone)]
pub struct ExpectedCalls {
    pub format: CallFormat,
    pub names: Vec<String>,
    /// Whether call ids are nine letters and digits with no prefix. Mistral's templates take back
    /// no others.
    pub bare_ids: bool,
    /// The parameters that take text, by the tool's place in `names` and their own name. Qwen's XML
    /// writes the text "1" and the number 1 alike.
    pub text_parameters: HashMap<(usize, String), TextKind>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TextKind {
    Text,
    TextOrNull,
}

impl ExpectedCalls {
    pub fn new(format: CallFormat, names: Vec<String>) -> Self {
        Self {
            format,
            names,
            bare_ids: matches!(format, CallFormat::Mistral | CallFormat::MistralList),
            text_parameters: HashMap::new(),
        }
    }

    pub fn heap_bytes(&self) -> Bytes {
        let parameters = self.text_parameters.keys().map(|(_, name)| name);
        let names = self.names.iter().chain(parameters);
        names.map(|name| Bytes(1) * (128 + name.len())).sum()
    }

    pub(super) fn parser(&self) -> Box<dyn Parser + '_> {
        match self.format {
            CallFormat::QwenXml => Box::new(Scanner::new(XmlCalls::new(self))),
            CallFormat::Mistral => Box::new(Scanner::new(MistralCalls::new(self))),
            CallFormat::Gemma4 => Box::new(Scanner::new(GemmaCalls::new(self))),
            CallFormat::Harmony => Box::new(Scanner::new(Harmony::new(Some(self), false))),
            _ => Box::new(JsonCalls::new(self)),
        }
    }
}

/// Whether a tool's name may have this letter.
pub fn is_name_letter(letter: char) -> bool {
    letter.is_alphanumeric() || "_-.:/".contains(letter)
}
