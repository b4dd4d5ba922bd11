//! From what a client asked, through whichever API, to what a worker needs.

pub mod footprint;

mod call_grammar;
mod capabilities;
mod chat;
mod escaper;
mod grammar;
mod grammar_validator;
mod images;
mod input;
mod limits;
mod message;
mod model;
mod output_format;
mod peak_memory;
mod pooling;
mod pooling_tokenizer;
mod python_json;
mod python_methods;
#[cfg(test)]
mod real_template_tests;
mod reasoning;
mod schema;
mod schema_relaxing;
mod settings;
mod template;
mod threads;
mod tiling;
mod tool_history;
mod tools;
mod turns;

pub use self::{
    chat::{Chat, Ending, ImageFields},
    grammar::Constraint,
    grammar_validator::{GrammarValidator, TRY_GRAMMAR_COMMAND, try_grammar},
    images::Images,
    input::{Input, Prompt},
    limits::{
        MAX_MESSAGES, MAX_PARTS, MAX_POOLED_INPUTS, MAX_PROMPTS, MAX_RUNNING_INPUTS, MAX_TOOLS,
        at_most,
    },
    model::{BaseModel, ChatOptions, Model},
    output_format::OutputFormat,
    pooling::{EmbedInput, EmbedRequest, PooledInput, RerankRequest, check_input_count},
    pooling_tokenizer::PoolingTokenizer,
    reasoning::Reasoning,
    settings::{CacheSalt, CheckedSettings, Settings, checked_priority},
    threads::{BlockingThreads, Lane},
    tools::ToolChoice,
};

/// A request to generate.
pub struct Request {
    /// The model's name. It may be empty if only one model is served.
    pub model: String,
    /// Each input is answered on its own, with the same settings. A chat is always the only input.
    pub inputs: Vec<Input>,
    pub settings: Settings,
    pub constraint: Option<Constraint>,
}
