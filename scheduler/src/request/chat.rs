//! A conversation, and the variables that a chat template gets for it.

use std::collections::HashSet;

use plimsoll_proto::{
    Failure,
    v1::{Message, Part, Tool, part::Kind},
};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{
    Reasoning, ToolChoice,
    escaper::{SpecialTokenEscaper, escape_marks},
    limits::{MAX_CHAT_JSON_BYTES, MAX_MESSAGES, MAX_PARTS, at_most},
    message::{append_text, describe, escape_json, object},
    template::ChatTemplate,
    tool_history, tools,
};

/// Marks where the last message's text ends. Escaping keeps it out of what a client wrote.
const END_OF_TEXT: &str = "\u{FDD0}\u{FDD3}";

#[derive(Debug, Clone, Default)]
pub struct Chat {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    pub one_call_at_most: bool,
    /// `chat_template_kwargs`, as a JSON object. It may be empty.
    pub template_variables: String,
    pub reasoning: Reasoning,
    pub ending: Ending,
    pub image_fields: ImageFields,
}

/// How the prompt ends.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Ending {
    /// With the start of the assistant's turn.
    #[default]
    NewTurn,
    AfterLastMessage,
    /// With the last message's text, which the model continues.
    InLastMessage,
    /// As its client wrote it. See [`Chat::verbatim`].
    Verbatim,
}

/// What the client's API calls the fields that lead to an image, for errors.
#[derive(Debug, Clone, Copy, Default)]
pub struct ImageFields {
    /// The field of a message that lists its parts.
    pub parts: &'static str,
    /// The field of a part that holds its image.
    pub image: &'static str,
}

impl Chat {
    /// A prompt with images, to which the client has applied the chat template itself. The text has
    /// the model's image token once for each image, and its special tokens are not escaped.
    pub fn verbatim(text: String, files: Vec<bytes::Bytes>) -> Self {
        let part = |file| Part {
            kind: Some(Kind::Image(file)),
        };
        let message = Message {
            content: text,
            parts: files.into_iter().map(part).collect(),
            ..Message::default()
        };
        Self {
            messages: vec![message],
            ending: Ending::Verbatim,
            ..Self::default()
        }
    }

    pub(super) fn verbatim_text(&self) -> Option<&str> {
        let message = self.messages.first()?;
        (self.ending == Ending::Verbatim).then_some(&message.content)
    }

    /// See [`Input::size`](super::Input::size).
    pub(super) fn size(&self) -> usize {
        // A template adds about 32 bytes to each message and to each part.
        let part = |part: &Part| match &part.kind {
            Some(Kind::Text(text)) => 32 + text.len(),
            // Reading a header can mean skipping, or unpacking, a lot of metadata.
            Some(Kind::Image(file)) => 4096 + file.len() / 16,
            None => 32,
        };
        let message = |message: &Message| {
            let parts: usize = message.parts.iter().map(part).sum();
            let texts = message.content.len() + message.reasoning_content.len();
            32 + message.role.len() + message.name.len() + texts + parts
        };
        self.messages.iter().map(message).sum::<usize>() + self.json_bytes()
    }

    /// The file of each image. This allocates nothing, so it suits a chat whose number of images
    /// has not been checked yet.
    pub(super) fn image_files(&self) -> impl Iterator<Item = &bytes::Bytes> {
        let parts = self.messages.iter().flat_map(|message| &message.parts);
        parts.filter_map(|part| match &part.kind {
            Some(Kind::Image(file)) => Some(file),
            _ => None,
        })
    }

    /// The name of each image's field, and its file.
    pub(super) fn images(&self) -> Vec<(String, &bytes::Bytes)> {
        let ImageFields { parts, image } = self.image_fields;
        let mut images = Vec::new();
        for (turn, message) in self.messages.iter().enumerate() {
            for (index, part) in message.parts.iter().enumerate() {
                if let Some(Kind::Image(file)) = &part.kind {
                    let field = match self.ending {
                        Ending::Verbatim => format!("image[{index}]"),
                        _ => format!("messages[{turn}].{parts}[{index}].{image}"),
                    };
                    images.push((field, file));
                }
            }
        }
        images
    }

    fn json_bytes(&self) -> usize {
        let calls = self.messages.iter().flat_map(|message| &message.tool_calls);
        let calls = calls.map(|call| 64 + call.id.len() + call.name.len() + call.arguments.len());
        let tools = self
            .tools
            .iter()
            .map(|tool| tool.description.len() + tool.parameters.len());
        calls.chain(tools).sum::<usize>() + self.template_variables.len()
    }

    /// Whether the answer may have calls.
    pub(super) fn offers_tools(&self) -> bool {
        !self.tools.is_empty() && self.tool_choice != ToolChoice::None
    }

    pub(super) fn has_calls(&self) -> bool {
        self.messages
            .iter()
            .any(|message| !message.tool_calls.is_empty())
    }

    /// Runs the template, with everything that the client wrote [escaped](super::escaper). The
    /// chat must have passed [`check_size`](Self::check_size).
    pub(super) fn render(
        &self,
        template: &ChatTemplate,
        escaper: &SpecialTokenEscaper,
    ) -> Result<String, Failure> {
        if let Some(text) = self.verbatim_text() {
            return Ok(escape_marks(text));
        }
        let mut shown_roles = HashSet::from(["system", "user", "assistant"]);
        let mut messages = Vec::new();
        for (index, message) in self.messages.iter().enumerate() {
            let field = format!("messages[{index}]");
            messages.push(describe(
                &field,
                message,
                template,
                escaper,
                &mut shown_roles,
            )?);
        }
        let mut messages = tool_history::reshape(messages, template.capabilities.call_format);
        if let (Ending::InLastMessage, Some(last)) = (self.ending, messages.last_mut()) {
            append_text(last, END_OF_TEXT);
        }

        // The tools are shown even if none may be called, so that the prompt keeps its cached prefix.
        let described_tools = tools::describe(&self.tools, &self.tool_choice)?;
        let tools = if !self.tools.is_empty() {
            escape_json(described_tools, escaper)
        } else if template.capabilities.needs_tools {
            json!([])
        } else {
            Value::Null
        };

        let mut variables = self.variables()?;
        for value in variables.values_mut() {
            *value = escape_json(value.take(), escaper);
        }
        let reasoning = self.reasoning().in_terms_of(&template.capabilities);
        for (name, value) in reasoning.variables {
            variables.entry(name).or_insert(value);
        }
        if self.ending != Ending::NewTurn {
            variables.insert("add_generation_prompt".to_owned(), false.into());
        }

        let mut text = template.render(messages, tools, variables)?;
        if self.ending == Ending::InLastMessage {
            let problem = "the model's chat template leaves out the last one, so it cannot go on";
            let end = text.rfind(END_OF_TEXT);
            text.truncate(end.ok_or_else(|| Failure::invalid("messages", problem))?);
        }
        Ok(text)
    }

    /// The text that the model is to continue, if there is one.
    pub(super) fn continued_text(&self) -> Option<&str> {
        let last = self.messages.last()?;
        let text = match last.parts.last().and_then(|part| part.kind.as_ref()) {
            Some(Kind::Text(text)) if last.content.is_empty() => text,
            _ => &last.content,
        };
        matches!(self.ending, Ending::InLastMessage | Ending::Verbatim).then_some(text)
    }

    /// Clients also turn thinking on and off among the template's variables, by Qwen's name for it.
    pub(super) fn reasoning(&self) -> Reasoning {
        #[derive(Deserialize)]
        struct Variables {
            enable_thinking: bool,
        }
        let variables = serde_json::from_str::<Variables>(&self.template_variables).ok();
        let stated = variables.map(|variables| variables.enable_thinking);
        Reasoning {
            is_enabled: stated.or(self.reasoning.is_enabled),
            ..self.reasoning
        }
    }

    pub(super) fn check_size(&self) -> Result<(), Failure> {
        if self.messages.is_empty() {
            return Err(Failure::invalid(
                "messages",
                "is empty, so there is nothing to answer",
            ));
        }
        at_most("messages", self.messages.len(), MAX_MESSAGES, "messages")?;
        let parts = self
            .messages
            .iter()
            .map(|message| message.parts.len())
            .sum();
        at_most("messages", parts, MAX_PARTS, "parts")?;
        let unit = "bytes of tools, tool calls and template variables";
        at_most("messages", self.json_bytes(), MAX_CHAT_JSON_BYTES, unit)
    }

    fn variables(&self) -> Result<Map<String, Value>, Failure> {
        let refusal = |problem| Failure::invalid("chat_template_kwargs", problem);
        let variables = object(&self.template_variables)
            .map_err(|error| refusal(format!("must be a JSON object: {error}")))?;
        for name in ["messages", "tools"] {
            if variables.contains_key(name) {
                let problem = format!("cannot set `{name}`; use the request's field");
                return Err(refusal(problem));
            }
        }
        Ok(variables)
    }
}
