//! A request to embed or to rerank, and which models take it.

use std::sync::Arc;

use plimsoll_proto::{
    Failure,
    v1::PoolingSettings,
    worker::v1::{Pooling, PoolingTask},
};
use plimsoll_units::Tokens;

use super::{Model, at_most, limits::MAX_POOLED_INPUTS};
use crate::admission::Demand;

pub struct EmbedRequest {
    /// The model's name. It may be empty if only one model is served.
    pub model: String,
    pub inputs: Vec<EmbedInput>,
    pub dimensions: Option<i32>,
    pub prompt_name: Option<String>,
    pub settings: PoolingSettings,
}

pub enum EmbedInput {
    Text(String),
    TokenIds(Vec<i32>),
}

pub struct RerankRequest {
    /// The model's name. It may be empty if only one model is served.
    pub model: String,
    pub query: String,
    /// The documents are shared with an API that sends them back.
    pub documents: Arc<[String]>,
    /// With 0, all the documents are returned.
    pub top_n: i32,
    pub settings: PoolingSettings,
}

/// An input that the model can pool.
pub struct PooledInput {
    pub ids: Vec<u32>,
    /// Where the second text of a pair begins, if the tokenizer gives it a token type of its own.
    pub second_text: Option<usize>,
}

impl PooledInput {
    pub fn length(&self) -> Tokens {
        Tokens(self.ids.len())
    }

    pub fn demand(&self) -> Demand {
        Demand::of_pooled_input(self.length())
    }
}

impl EmbedInput {
    /// How much work the input is to prepare, in bytes of text that would take about as long.
    pub fn size(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::TokenIds(ids) => ids.len() / 16,
        }
    }
}

impl EmbedRequest {
    /// The numbers that each embedding is to have.
    pub fn checked_dimensions(&self, pooling: &Pooling) -> Result<usize, Failure> {
        let most = pooling.dimensions as usize;
        match self.dimensions {
            None => Ok(most),
            Some(asked) if (1..=most).contains(&(asked as usize)) => Ok(asked as usize),
            Some(asked) => {
                let problem = format!("is {asked}, but must be from 1 to the model's {most}");
                Err(Failure::invalid("dimensions", problem))
            }
        }
    }

    /// What is put before each text.
    pub fn prompt<'a>(&self, pooling: &'a Pooling) -> Result<&'a str, Failure> {
        let name = self.prompt_name.as_ref();
        let Some(name) = name.or(pooling.default_prompt_name.as_ref()) else {
            return Ok("");
        };
        let unknown = || {
            let mut names: Vec<_> = pooling.prompts.keys().collect();
            names.sort();
            let asked = Failure::quote(name);
            let problem = format!("is {asked}, but the model's prompts are {names:?}");
            Failure::invalid("prompt_name", problem)
        };
        let prompt = pooling.prompts.get(name);
        prompt.map(String::as_str).ok_or_else(unknown)
    }
}

/// Checks the length of a request's list of inputs.
pub fn check_input_count(field: &str, count: usize) -> Result<(), Failure> {
    if count == 0 {
        return Err(Failure::invalid(field, "is empty"));
    }
    at_most(field, count, MAX_POOLED_INPUTS, "items")
}

impl Model {
    /// What the model is for, unless it generates.
    pub fn pooling_task(&self) -> Option<PoolingTask> {
        self.source.pooling.as_ref().map(Pooling::task)
    }

    pub fn check_generates(&self) -> Result<(), Failure> {
        match self.pooling_task() {
            None => Ok(()),
            Some(_) => Err(self.wrong_task()),
        }
    }

    /// How the model pools, if it is for this task.
    pub fn pooling_for(&self, task: PoolingTask) -> Result<&Pooling, Failure> {
        match &self.source.pooling {
            Some(pooling) if pooling.task() == task => Ok(pooling),
            _ => Err(self.wrong_task()),
        }
    }

    fn wrong_task(&self) -> Failure {
        let advice = match self.pooling_task() {
            None => "only generates text; to embed or to rerank, serve a model that is made for it",
            Some(PoolingTask::Embed) => "only makes embeddings; use /v1/embeddings, or Embed",
            Some(PoolingTask::Rerank) => "only reranks; use /v1/rerank, or Rerank",
            Some(PoolingTask::Unspecified) => "is of a kind that this scheduler is too old for",
        };
        Failure::invalid("model", format!("{:?} {advice}", self.name()))
    }
}
