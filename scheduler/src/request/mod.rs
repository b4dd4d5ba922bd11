//! From what a client asked, through whichever API, to what a worker needs.

mod model;
mod python_json;
mod python_methods;
mod template;
mod threads;

use plimsoll_plan::units::Tokens;
use plimsoll_proto::{Failure, v1::Sampling};

pub use self::{model::Model, threads::TokenizerThreads};

/// A text up to this size is tokenized in a few hundredths of a second.
const SHORT_TEXT_BYTES: usize = 64 << 10;
const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_STRING_BYTES: usize = 1024;
const MAX_STOP_TOKENS: usize = 1024;

#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct Message {
    pub role: String,
    pub content: String,
}

#[derive(Debug, Clone)]
pub enum Input {
    Prompt(String),
    Messages(Vec<Message>),
    TokenIds(Vec<i32>),
}

impl Input {
    /// Whether tokenizing it could keep a thread busy for long.
    pub fn is_long_text(&self) -> bool {
        match self {
            Self::Prompt(text) => text.len() > SHORT_TEXT_BYTES,
            Self::Messages(messages) => {
                // A template adds some text to each.
                messages.iter().map(|message| 32 + message.role.len() + message.content.len()).sum::<usize>()
                    > SHORT_TEXT_BYTES
            }
            Self::TokenIds(_) => false,
        }
    }

    pub fn field(&self) -> &'static str {
        match self {
            Self::Prompt(_) => "prompt",
            Self::Messages(_) => "messages",
            Self::TokenIds(_) => "token_ids",
        }
    }
}

/// A request's settings as the client gave them.
#[derive(Debug, Clone, Default)]
pub struct Settings {
    pub max_tokens: Option<i32>,
    pub temperature: Option<f32>,
    pub top_k: Option<i32>,
    pub top_p: Option<f32>,
    pub seed: Option<u64>,
    pub stop: Vec<String>,
    pub stop_token_ids: Vec<i32>,
    pub ignore_eos: bool,
}

/// Settings that have been checked, with the model's defaults filled in.
#[derive(Debug)]
pub struct CheckedSettings {
    max_tokens: Tokens,
    sampling: Sampling,
    stop_strings: Vec<String>,
    stop_tokens: Vec<u32>,
}

impl Settings {
    pub fn check(self, model: &Model, random_seed: u64) -> Result<CheckedSettings, Failure> {
        let max_tokens = checked("max_tokens", self.max_tokens, "at least 1", |count| count >= 1)?;
        let temperature =
            checked("temperature", self.temperature, "0 or more", |t| t.is_finite() && t >= 0.0)?;
        let top_k = checked("top_k", self.top_k, "positive, or 0 or -1 for all tokens", |k| k >= -1)?;
        let top_p = checked("top_p", self.top_p, "above 0 and at most 1", |p| p > 0.0 && p <= 1.0)?;
        at_most("stop", self.stop.len(), MAX_STOP_STRINGS, "strings")?;
        at_most("stop_token_ids", self.stop_token_ids.len(), MAX_STOP_TOKENS, "ids")?;
        for (index, stop) in self.stop.iter().enumerate() {
            let field = format!("stop[{index}]");
            at_most(&field, stop.len(), MAX_STOP_STRING_BYTES, "bytes")?;
            if stop.is_empty() {
                return Err(Failure::invalid(field, "is empty, so it would match at once"));
            }
        }

        let defaults = model.source.sampling.unwrap_or_default();
        // A greedy default would silently override top-k and top-p.
        let asks_to_sample = defaults.temperature == 0.0 && (top_k.is_some() || top_p.is_some());
        let sampling = Sampling {
            temperature: temperature.unwrap_or(if asks_to_sample { 1.0 } else { defaults.temperature }),
            top_k: top_k.map_or(defaults.top_k, |k| k.max(0) as u32),
            top_p: top_p.unwrap_or(defaults.top_p),
            seed: self.seed.unwrap_or(random_seed),
        };
        let mut stop_tokens = model.known_ids("stop_token_ids", &self.stop_token_ids)?;
        if !self.ignore_eos {
            stop_tokens.extend(&model.end_tokens);
        }
        let max_tokens = max_tokens.map(|count| count as u32).or(model.source.max_tokens).unwrap_or(u32::MAX);
        Ok(CheckedSettings {
            max_tokens: Tokens(max_tokens as usize),
            sampling,
            stop_strings: self.stop,
            stop_tokens,
        })
    }
}

impl CheckedSettings {
    /// The request's ceiling, or less if the context has no room for that.
    pub fn max_tokens(&self, prompt: Tokens, max_context: Tokens) -> Tokens {
        self.max_tokens.min(max_context.saturating_sub(prompt))
    }

    pub fn sampling(&self) -> Sampling {
        self.sampling
    }

    pub fn stop_strings(&self) -> &[String] {
        &self.stop_strings
    }

    pub fn stop_tokens(&self) -> &[u32] {
        &self.stop_tokens
    }
}

fn checked<T: Copy + std::fmt::Display>(
    field: &str,
    value: Option<T>,
    rule: &str,
    obeys: impl Fn(T) -> bool,
) -> Result<Option<T>, Failure> {
    match value {
        Some(value) if !obeys(value) => {
            Err(Failure::invalid(field, format!("is {value}, but must be {rule}")))
        }
        _ => Ok(value),
    }
}

fn at_most(field: &str, count: usize, limit: usize, unit: &str) -> Result<(), Failure> {
    if count > limit {
        return Err(Failure::invalid(field, format!("has {count} {unit}, but the limit is {limit}")));
    }
    Ok(())
}
