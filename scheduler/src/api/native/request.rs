//! Reads Plimsoll's own requests.

use plimsoll_proto::{
    Failure,
    v1::{self as proto, ToolMode, constraint, part, tool_choice},
};
use plimsoll_units::Tokens;

use crate::request::{
    Chat, Constraint, Ending, ImageFields, Input, Reasoning, Request, Settings, ToolChoice,
};

const IMAGE_FIELDS: ImageFields = ImageFields {
    parts: "parts",
    image: "image",
};

pub fn generate(request: proto::GenerateRequest) -> Result<Request, Failure> {
    let settings = Settings {
        max_tokens: request.max_tokens,
        min_tokens: request.min_tokens,
        temperature: request.temperature,
        top_k: request.top_k,
        top_p: request.top_p,
        min_p: request.min_p,
        repetition_penalty: request.repetition_penalty,
        presence_penalty: request.presence_penalty,
        frequency_penalty: request.frequency_penalty,
        logit_bias: request.logit_bias,
        seed: request.seed,
        stop: request.stop,
        stop_token_ids: request.stop_token_ids,
        ignore_eos: request.ignore_eos,
        n: request.n,
        logprobs: request.logprobs,
        echo: request.echo,
        priority: request.priority,
        cache_salt: request.cache_salt,
        ..Settings::default()
    };
    let budget = request.thinking_token_budget;
    let reasoning = Reasoning {
        budget: budget.map(|tokens| Tokens(tokens as usize)),
        ..reasoning(request.enable_thinking, &request.reasoning_effort)?
    };
    let chat = Chat {
        messages: with_own_images(request.messages),
        tools: request.tools,
        tool_choice: tool_choice(request.tool_choice)?,
        one_call_at_most: request.parallel_tool_calls == Some(false),
        template_variables: request.chat_template_kwargs,
        reasoning,
        ending: Ending::NewTurn,
        image_fields: IMAGE_FIELDS,
    };
    let constraint = request
        .constraint
        .and_then(|given| given.kind)
        .map(constraint)
        .transpose()?;
    let inputs = vec![input(request.prompt, chat, request.token_ids)?];
    Ok(Request {
        model: request.model,
        inputs,
        settings,
        constraint,
    })
}

/// Returns the model's name and the input.
pub fn tokenize(request: proto::TokenizeRequest) -> Result<(String, Input), Failure> {
    let chat = Chat {
        messages: with_own_images(request.messages),
        tools: request.tools,
        tool_choice: tool_choice(request.tool_choice)?,
        one_call_at_most: false,
        template_variables: request.chat_template_kwargs,
        reasoning: reasoning(request.enable_thinking, &request.reasoning_effort)?,
        ending: Ending::NewTurn,
        image_fields: IMAGE_FIELDS,
    };
    Ok((request.model, input(request.prompt, chat, Vec::new())?))
}

fn reasoning(is_enabled: Option<bool>, effort: &str) -> Result<Reasoning, Failure> {
    let reasoning = Reasoning {
        is_enabled,
        ..Reasoning::default()
    };
    reasoning.with_effort("reasoning_effort", effort)
}

/// Copies each image. As it is decoded, an image is a slice that keeps its whole request alive.
fn with_own_images(mut messages: Vec<proto::Message>) -> Vec<proto::Message> {
    for part in messages.iter_mut().flat_map(|message| &mut message.parts) {
        if let Some(part::Kind::Image(file)) = &mut part.kind {
            *file = bytes::Bytes::copy_from_slice(file);
        }
    }
    messages
}

fn input(prompt: Option<String>, chat: Chat, token_ids: Vec<i32>) -> Result<Input, Failure> {
    let has_text = prompt.as_ref().is_some_and(|text| !text.is_empty());
    let forces_call = !matches!(chat.tool_choice, ToolChoice::Auto | ToolChoice::None);
    for (field, is_set) in [
        ("tools", !chat.tools.is_empty()),
        ("tool_choice", forces_call),
        ("chat_template_kwargs", !chat.template_variables.is_empty()),
    ] {
        if is_set && chat.messages.is_empty() {
            let problem = "goes through the chat template, so it needs `messages`";
            return Err(Failure::invalid(field, problem));
        }
    }
    let refuse = |problem| {
        Failure::invalid(
            "prompt",
            format!("{problem}; set one of `prompt`, `messages` and `token_ids`"),
        )
    };
    match (has_text, !chat.messages.is_empty(), !token_ids.is_empty()) {
        (_, false, false) => prompt
            .map(Input::Prompt)
            .ok_or_else(|| refuse("there is no input")),
        (false, true, false) => Ok(Input::Chat(chat)),
        (false, false, true) => Ok(Input::TokenIds(token_ids)),
        _ => Err(refuse("there is more than one input")),
    }
}

fn tool_choice(choice: Option<proto::ToolChoice>) -> Result<ToolChoice, Failure> {
    match choice.and_then(|choice| choice.kind) {
        None => Ok(ToolChoice::Auto),
        Some(tool_choice::Kind::Name(name)) => Ok(ToolChoice::Named(name)),
        Some(tool_choice::Kind::Mode(mode)) => match mode.try_into() {
            Ok(ToolMode::Unspecified | ToolMode::Auto) => Ok(ToolChoice::Auto),
            Ok(ToolMode::None) => Ok(ToolChoice::None),
            Ok(ToolMode::Required) => Ok(ToolChoice::Required),
            Err(_) => Err(Failure::invalid(
                "tool_choice.mode",
                format!("is {mode}, which is not a ToolMode"),
            )),
        },
    }
}

fn constraint(kind: constraint::Kind) -> Result<Constraint, Failure> {
    match kind {
        constraint::Kind::JsonSchema(schema) => Ok(Constraint::JsonSchema(schema)),
        constraint::Kind::JsonObject(true) => Ok(Constraint::JsonObject),
        constraint::Kind::JsonObject(false) => Err(Failure::invalid(
            "constraint.json_object",
            "is false; set it to true, or leave `constraint` out",
        )),
        constraint::Kind::Regex(pattern) => Ok(Constraint::Regex(pattern)),
        constraint::Kind::Choice(choices) => Ok(Constraint::Choice(choices.texts)),
    }
}
