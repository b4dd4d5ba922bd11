//! From a request's constraint, tools and reasoning to what its output must be like.

use std::collections::BTreeSet;

use plimsoll_proto::Failure;
use plimsoll_text::lark;
use plimsoll_units::Tokens;

use super::{
    Chat, Constraint, Input, Model, Prompt, ToolChoice,
    call_grammar::CallGrammar,
    capabilities::TemplateCapabilities,
    grammar::{Grammar, Rules},
    tools,
};
use crate::answer::{
    AnswerFormat, CallFormat, ExpectedThought, ThoughtFormat, ThoughtStart, harmony,
};

/// A tag that opens or closes a thought is looked for in this many of a prompt's last tokens.
const TOKENS_OF_A_TAG: usize = 32;

/// What an output must be like, and how it is read.
#[derive(Debug, Default)]
pub struct OutputFormat {
    pub grammar: Option<Grammar>,
    pub answer: AnswerFormat,
    pub thought_budget: Option<ThoughtBudget>,
    pub warnings: Vec<String>,
}

#[derive(Debug)]
pub struct ThoughtBudget {
    pub tokens: Tokens,
    /// The tokens that end a thought.
    pub closing_ids: Vec<u32>,
}

impl Model {
    /// The format of the answers to `inputs`, which have become `prompts`.
    pub fn output_format(
        &self,
        inputs: &[Input],
        prompts: &[Prompt],
        constraint: Option<&Constraint>,
    ) -> Result<OutputFormat, Failure> {
        let ([Input::Chat(chat)], [prompt]) = (inputs, prompts) else {
            return OutputFormat::without_tools(constraint, None);
        };
        let template = &self.template_for(chat)?.capabilities;
        let thought = template.thought_format.map(|format| ExpectedThought {
            format,
            start: self.thought_start(format, chat, prompt),
            // With a thought in it, the text would not have the form that was asked for.
            is_inline: self.inlines_thoughts && constraint.is_none(),
        });
        let mut output = if chat.offers_tools() {
            OutputFormat::with_tools(constraint, thought, chat, template)?
        } else {
            OutputFormat::without_tools(constraint, thought)?
        };

        let reasoning = chat.reasoning().in_terms_of(template);
        output.warnings.extend(reasoning.warning.map(str::to_owned));
        if let (Some(tokens), Some(format)) = (reasoning.budget, template.thought_format) {
            let closing_ids = self.closing_ids(format)?;
            output.thought_budget = Some(ThoughtBudget {
                tokens,
                closing_ids,
            });
        }
        Ok(output)
    }

    fn thought_start(&self, format: ThoughtFormat, chat: &Chat, prompt: &Prompt) -> ThoughtStart {
        let [open, close] = *format.tags();
        let first = prompt.ids.len().saturating_sub(TOKENS_OF_A_TAG);
        let ending = self.spell(&prompt.ids[first..]);
        // In Harmony, the tag that closes a thought closes every other message too.
        let is_closed = format != ThoughtFormat::Harmony && ending.trim_end().ends_with(close);
        let continued = chat.continued_text();
        let is_unclosed = |text: &str| text.trim_start().starts_with(open) && !text.contains(close);
        if ending.trim_end().ends_with(open) || continued.is_some_and(is_unclosed) {
            ThoughtStart::Open
        } else if is_closed || continued.is_some() {
            ThoughtStart::Over
        } else {
            ThoughtStart::Possible
        }
    }

    fn closing_ids(&self, format: ThoughtFormat) -> Result<Vec<u32>, Failure> {
        let [_, close] = *format.tags();
        let encoded = self.tokenizer.encode_fast(close, false);
        let encoded = encoded.map_err(|error| Failure::Internal(error.to_string()))?;
        Ok(encoded.get_ids().to_vec())
    }
}

impl OutputFormat {
    fn without_tools(
        constraint: Option<&Constraint>,
        thought: Option<ExpectedThought>,
    ) -> Result<Self, Failure> {
        let mut rules = Rules::default();
        let answer = add_answer(&mut rules, constraint, thought)?;
        Ok(Self {
            grammar: answer.map(|answer| rules.into_grammar(thought, answer, "constraint")),
            answer: AnswerFormat {
                thought,
                calls: None,
            },
            ..Self::default()
        })
    }

    /// The format for a chat that offers tools. `template` describes the template that renders it.
    fn with_tools(
        constraint: Option<&Constraint>,
        thought: Option<ExpectedThought>,
        chat: &Chat,
        template: &TemplateCapabilities,
    ) -> Result<Self, Failure> {
        let may_answer = chat.tool_choice == ToolChoice::Auto;
        let mut warnings = Vec::new();
        if template.call_format.is_none() {
            warnings.push(unknown_format_warning(template, may_answer)?);
        }
        let format = template
            .call_format
            .unwrap_or(match template.thought_format {
                Some(ThoughtFormat::Harmony) => CallFormat::Harmony,
                _ => CallFormat::Llama3,
            });
        let mut calls = tools::expected_calls(&chat.tools, format)?;
        calls.bare_ids |= template.call_format.is_none();

        let mut rules = Rules::default();
        let answer = add_answer(&mut rules, constraint, thought)?;
        let has_strict_tool = chat.tools.iter().any(|tool| tool.strict);
        let mut grammar = None;
        let mut unenforced = BTreeSet::new();
        if !may_answer || answer.is_some() || chat.one_call_at_most || has_strict_tool {
            let mut call_grammar = CallGrammar {
                rules: &mut rules,
                format,
                unenforced: &mut unenforced,
            };
            let reply = call_grammar.reply(chat, answer)?;
            let field = if answer.is_some() && may_answer {
                "constraint or tools"
            } else {
                "tools"
            };
            grammar = Some(rules.into_grammar(thought, &reply, field));
        }
        if !unenforced.is_empty() {
            let keywords = Vec::from_iter(unenforced).join(", ");
            warnings.push(format!(
                "these keywords of the tools are not enforced: {keywords}"
            ));
        }
        Ok(Self {
            grammar,
            answer: AnswerFormat {
                thought,
                calls: Some(calls),
            },
            thought_budget: None,
            warnings,
        })
    }

    /// Whether the special tokens that mark thoughts and calls are read as their names.
    pub fn reads_markers(&self) -> bool {
        self.grammar.is_some() || self.answer.thought.is_some() || self.answer.calls.is_some()
    }
}

/// Adds the rule for an answer in text, if there is a constraint, and returns its name.
fn add_answer(
    rules: &mut Rules,
    constraint: Option<&Constraint>,
    thought: Option<ExpectedThought>,
) -> Result<Option<&'static str>, Failure> {
    let Some(constraint) = constraint else {
        return Ok(None);
    };
    let needs_header = thought.is_some_and(|thought| {
        thought.format == ThoughtFormat::Harmony && thought.start != ThoughtStart::Over
    });
    let header = needs_header.then(|| lark::literal(harmony::FINAL));
    let header = header.unwrap_or_default();
    rules.add(
        "answer",
        format_args!("{header} {}", constraint.expression()?),
    );
    Ok(Some("answer"))
}

/// If a template shows no format of calls that Plimsoll reads, a grammar can still force a call.
/// But a model that may also answer in text would never choose to make one, so that is refused.
fn unknown_format_warning(
    template: &TemplateCapabilities,
    may_answer: bool,
) -> Result<String, Failure> {
    let lack = if template.shows_tools {
        "writes calls in a format that Plimsoll does not read"
    } else {
        "does not show it tools"
    };
    if may_answer {
        let way_out = "start the server with another --chat-template, or set `tool_choice` to \
                       required or to one tool, and a grammar will force a call";
        return Err(Failure::invalid(
            "tools",
            format!("the model's chat template {lack}; {way_out}"),
        ));
    }
    Ok(format!(
        "the model's chat template {lack}, so only a grammar shapes the call"
    ))
}
