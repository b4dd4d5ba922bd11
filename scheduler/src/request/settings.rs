//! A request's sampling parameters and stop conditions, and their validation.

use std::{collections::HashMap, fmt::Display, ops::RangeInclusive};

use plimsoll_model::text::REPETITION_PENALTIES;
use plimsoll_proto::{Failure, MAX_LOGPROBS, v1::Sampling};
use plimsoll_units::Tokens;

use super::{
    Model, Prompt,
    limits::{
        MAX_BIASES, MAX_CHOICES, MAX_ECHOED_TOKENS, MAX_PROMPTS, MAX_STOP_STRING_BYTES,
        MAX_STOP_STRINGS, MAX_STOP_TOKENS, PRIORITIES, at_most,
    },
};

/// A request's settings as the client gave them.
#[derive(Debug, Clone, Default)]
pub struct Settings {
    pub max_tokens: Option<i32>,
    pub min_tokens: Option<i32>,
    pub temperature: Option<f32>,
    pub top_k: Option<i32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub logit_bias: HashMap<i32, f32>,
    pub seed: Option<u64>,
    pub stop: Vec<String>,
    pub stop_token_ids: Vec<i32>,
    pub ignore_eos: bool,
    pub n: Option<i32>,
    pub logprobs: Option<i32>,
    pub echo: bool,
    pub priority: i32,
    pub includes_stop_string: bool,
    pub shows_special_tokens: bool,
    pub cache_salt: String,
}

/// Settings that have been checked, with the model's defaults filled in.
#[derive(Debug)]
pub struct CheckedSettings {
    max_tokens: Tokens,
    min_tokens: Tokens,
    sampling: Sampling,
    seed: Option<u64>,
    logit_bias: HashMap<u32, f32>,
    stop_strings: Vec<String>,
    stop_tokens: Vec<u32>,
    choices: usize,
    logprobs: Option<u32>,
    echo: bool,
    priority: i32,
    includes_stop_string: bool,
    shows_special_tokens: bool,
    cache_salt: CacheSalt,
}

impl Settings {
    pub fn check(self, model: &Model) -> Result<CheckedSettings, Failure> {
        let least = if self.echo { 0 } else { 1 };
        let rule = "at least 1, or 0 with `echo`";
        let max_tokens = checked("max_tokens", self.max_tokens, rule, |n| n >= least)?;
        let allowed = 0..=max_tokens.unwrap_or(i32::MAX);
        let rule = "from 0 to `max_tokens`";
        let min_tokens = checked("min_tokens", self.min_tokens, rule, |n| {
            allowed.contains(&n)
        })?;
        let min_tokens = min_tokens.unwrap_or(0) as u32;
        let max_tokens = match max_tokens {
            Some(given) => given as u32,
            None => model.source.max_tokens.unwrap_or(u32::MAX).max(min_tokens),
        };

        let sampling = self.sampling(model.source.sampling.unwrap_or_default())?;
        let logit_bias = self.biases(model)?;
        let stop_tokens = self.stop_tokens(model)?;
        let choices = within("n", self.n, 1..=MAX_CHOICES as i32)?;
        let logprobs = within("logprobs", self.logprobs, 0..=MAX_LOGPROBS as i32)?;
        let priority = checked_priority(self.priority)?;
        Ok(CheckedSettings {
            max_tokens: Tokens(max_tokens as usize),
            min_tokens: Tokens(min_tokens as usize),
            sampling,
            seed: self.seed,
            logit_bias,
            stop_strings: stop_strings(self.stop)?,
            stop_tokens,
            choices: choices.unwrap_or(1) as usize,
            logprobs: logprobs.map(|top| top as u32),
            echo: self.echo,
            priority,
            includes_stop_string: self.includes_stop_string,
            shows_special_tokens: self.shows_special_tokens,
            cache_salt: CacheSalt::new(&self.cache_salt),
        })
    }

    fn sampling(&self, defaults: Sampling) -> Result<Sampling, Failure> {
        let is_temperature = |value: f32| value.is_finite() && value >= 0.0;
        let temperature = checked("temperature", self.temperature, "0 or more", is_temperature)?;
        let rule = "positive, or 0 or -1 for all tokens";
        let top_k = checked("top_k", self.top_k, rule, |k| k >= -1)?;
        let rule = "above 0 and at most 1";
        let top_p = checked("top_p", self.top_p, rule, |p| p > 0.0 && p <= 1.0)?;
        let min_p = within("min_p", self.min_p, 0.0..=1.0)?;
        let repetition = within(
            "repetition_penalty",
            self.repetition_penalty,
            REPETITION_PENALTIES,
        )?;
        let presence = within("presence_penalty", self.presence_penalty, -2.0..=2.0)?;
        let frequency = within("frequency_penalty", self.frequency_penalty, -2.0..=2.0)?;

        // If the model's default is greedy, it would silently override `top_k`, `top_p` and
        // `min_p`. So setting one of them turns sampling on, unless its value rules nothing out.
        let narrows = top_k.is_some_and(|k| k > 0)
            || top_p.is_some_and(|p| p < 1.0)
            || min_p.is_some_and(|p| p > 0.0);
        let default_temperature = if narrows && defaults.temperature == 0.0 {
            1.0
        } else {
            defaults.temperature
        };
        Ok(Sampling {
            temperature: temperature.unwrap_or(default_temperature),
            top_k: top_k.map_or(defaults.top_k, |k| k.max(0) as u32),
            top_p: top_p.unwrap_or(defaults.top_p),
            min_p: min_p.unwrap_or(defaults.min_p),
            repetition_penalty: repetition.unwrap_or(defaults.repetition_penalty),
            presence_penalty: presence.unwrap_or(0.0),
            frequency_penalty: frequency.unwrap_or(0.0),
            seed: 0,
        })
    }

    fn biases(&self, model: &Model) -> Result<HashMap<u32, f32>, Failure> {
        at_most("logit_bias", self.logit_bias.len(), MAX_BIASES, "tokens")?;
        let bias = |(&id, &bias): (&i32, &f32)| {
            within(&format!("logit_bias[{id}]"), Some(bias), -100.0..=100.0)?;
            let refusal = |rule| Failure::invalid("logit_bias", format!("a token id {rule}"));
            let id = model.known_id(id).map_err(refusal)?;
            Ok((id, bias))
        };
        self.logit_bias.iter().map(bias).collect()
    }

    fn stop_tokens(&self, model: &Model) -> Result<Vec<u32>, Failure> {
        at_most(
            "stop_token_ids",
            self.stop_token_ids.len(),
            MAX_STOP_TOKENS,
            "ids",
        )?;
        let mut tokens = model.known_ids("stop_token_ids", &self.stop_token_ids)?;
        if !self.ignore_eos {
            tokens.extend(&model.end_tokens);
        }
        Ok(tokens)
    }
}

fn stop_strings(stops: Vec<String>) -> Result<Vec<String>, Failure> {
    at_most("stop", stops.len(), MAX_STOP_STRINGS, "strings")?;
    for (index, stop) in stops.iter().enumerate() {
        let field = format!("stop[{index}]");
        at_most(&field, stop.len(), MAX_STOP_STRING_BYTES, "bytes")?;
        if stop.is_empty() {
            return Err(Failure::invalid(
                field,
                "is empty, so it would match at once",
            ));
        }
    }
    Ok(stops)
}

impl CheckedSettings {
    pub fn check_choices(&self, num_prompts: usize) -> Result<(), Failure> {
        let all_choices = num_prompts * self.choices;
        at_most("n", all_choices, MAX_PROMPTS, "choices over all prompts")
    }

    /// Checks the limit on what the echoed prompts and these settings multiply to.
    pub fn check_echo(&self, prompts: &[Prompt]) -> Result<(), Failure> {
        let echoed_prompts = prompts.iter().filter(|prompt| prompt.echo.is_some());
        let echoed_tokens: usize = echoed_prompts.map(|prompt| prompt.ids.len()).sum();
        let per_token = 1 + self.logprobs.unwrap_or(0) as usize;
        let to_send = echoed_tokens * self.choices * per_token;
        let unit = "tokens and alternatives to send back";
        at_most("echo", to_send, MAX_ECHOED_TOKENS, unit)
    }

    /// The request's `max_tokens`, or less if the context has no room for that.
    pub fn max_tokens(&self, prompt: Tokens, max_context: Tokens) -> Tokens {
        self.max_tokens.min(max_context.saturating_sub(prompt))
    }

    pub fn min_tokens(&self) -> Tokens {
        self.min_tokens
    }

    pub fn sampling(&self, random_seed: u64) -> Sampling {
        Sampling {
            seed: self.seed.unwrap_or(random_seed),
            ..self.sampling
        }
    }

    pub fn logit_bias(&self) -> &HashMap<u32, f32> {
        &self.logit_bias
    }

    pub fn stop_strings(&self) -> &[String] {
        &self.stop_strings
    }

    pub fn stop_tokens(&self) -> &[u32] {
        &self.stop_tokens
    }

    /// The number of choices for each prompt, which clients call `n`.
    pub fn choices(&self) -> usize {
        self.choices
    }

    pub fn logprobs(&self) -> Option<u32> {
        self.logprobs
    }

    pub fn priority(&self) -> i32 {
        self.priority
    }

    pub fn echo(&self) -> bool {
        self.echo
    }

    pub fn includes_stop_string(&self) -> bool {
        self.includes_stop_string
    }

    pub fn shows_special_tokens(&self) -> bool {
        self.shows_special_tokens
    }

    pub fn cache_scope(&self, of_tenant: &str) -> String {
        self.cache_salt.scope(of_tenant)
    }
}

#[derive(Debug, Clone, Copy)]
pub struct CacheSalt(Option<blake3::Hash>);

impl CacheSalt {
    /// An empty text is no salt.
    pub fn new(text: &str) -> Self {
        Self((!text.is_empty()).then(|| blake3::hash(text.as_bytes())))
    }

    /// The requests that may share cached prefixes with this one. A salt narrows its tenant's scope.
    pub fn scope(self, of_tenant: &str) -> String {
        match self.0 {
            Some(salt) => format!("salt {salt} {of_tenant}"),
            None => of_tenant.to_owned(),
        }
    }
}

pub fn checked_priority(priority: i32) -> Result<i32, Failure> {
    within("priority", Some(priority), PRIORITIES)?;
    Ok(priority)
}

fn checked<T: Copy + Display>(
    field: &str,
    value: Option<T>,
    rule: impl Display,
    obeys: impl Fn(T) -> bool,
) -> Result<Option<T>, Failure> {
    match value {
        Some(value) if !obeys(value) => Err(Failure::invalid(
            field,
            format!("is {value}, but must be {rule}"),
        )),
        _ => Ok(value),
    }
}

fn within<T: Copy + Display + PartialOrd>(
    field: &str,
    value: Option<T>,
    range: RangeInclusive<T>,
) -> Result<Option<T>, Failure> {
    checked(
        field,
        value,
        format_args!("from {} to {}", range.start(), range.end()),
        |value| range.contains(&value),
    )
}
