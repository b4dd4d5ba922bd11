//! Writes Triton's responses.

use std::{mem, sync::Arc};

use futures::{Stream, stream};
use plimsoll_proto::{
    Failure,
    kserve::{
        InferParameter, ModelInferResponse, ModelStreamInferResponse,
        infer_parameter::ParameterChoice, model_infer_response::InferOutputTensor,
    },
};
use plimsoll_units::Bytes;

use super::{
    logprobs,
    request::Options,
    tensors::{
        CUMULATIVE_LOGPROB, FINISH_REASON, INPUT_TOKENS, LOGPROBS, TEXT_OUTPUT, Tensor, VERSION,
    },
};
use crate::{
    api::chunks::{Chunk, Chunks},
    in_flight::Charge,
    stream::RequestContext,
};

/// An element is copied into its tensor, and again as the response is encoded.
const COPIES: usize = 3;
/// A streamed response may also become JSON, in which a control character takes six bytes.
const STREAMED_COPIES: usize = COPIES + 6;

/// A request that is being answered.
pub struct Reply {
    pub chunks: Chunks,
    pub options: Options,
    choices: Vec<Choice>,
    is_over: bool,
}

/// What is known of a choice so far.
#[derive(Clone, Default)]
struct Choice {
    has_begun: bool,
    cumulative_logprob: f64,
    finish_reason: Option<&'static str>,
}

/// What one response adds to a choice.
struct News {
    text: String,
    num_tokens: usize,
    logprobs: String,
}

impl Reply {
    pub fn new(mut chunks: Chunks, options: Options) -> Result<Self, Failure> {
        let copies = if options.stream {
            STREAMED_COPIES
        } else {
            COPIES * chunks.choices()
        };
        let prefix_bytes = Bytes(1) * options.prefix.len();
        chunks.charge().add(prefix_bytes * (1 + copies))?;
        Ok(Self {
            choices: vec![Choice::default(); chunks.choices()],
            chunks,
            options,
            is_over: false,
        })
    }

    /// Returns the one response, and the charge that covers it.
    pub async fn whole(mut self) -> Result<(ModelInferResponse, Charge), Failure> {
        let response = self.whole_response().await?;
        Ok((response, self.chunks.into_charge()))
    }

    /// The responses on a stream. The last one is marked as final.
    pub fn responses(self) -> impl Stream<Item = Result<ModelInferResponse, Failure>> {
        stream::try_unfold(self, async |mut reply| {
            Ok(reply.next().await?.map(|response| (response, reply)))
        })
    }

    pub async fn next(&mut self) -> Result<Option<ModelInferResponse>, Failure> {
        if self.is_over {
            return Ok(None);
        }
        let mut response = if self.all_ended() {
            self.response(Vec::new())
        } else if self.options.stream {
            self.streamed_response().await?
        } else {
            self.whole_response().await?
        };
        let is_last_with_tensors = self.all_ended() && !self.options.empty_final;
        self.is_over = response.outputs.is_empty() || is_last_with_tensors;
        mark_final(&mut response, self.is_over);
        Ok(Some(response))
    }

    fn all_ended(&self) -> bool {
        self.choices
            .iter()
            .all(|choice| choice.finish_reason.is_some())
    }

    async fn streamed_response(&mut self) -> Result<ModelInferResponse, Failure> {
        let Some(mut chunk) = self.chunks.next().await? else {
            return Ok(self.response(Vec::new()));
        };
        self.record(&mut chunk);
        let request = self.chunks.request();
        let news_of = |chunk| News::new(chunk, request, self.options.lists_logprobs);
        let mut news: Vec<_> = self
            .choices
            .iter()
            .map(|_| news_of(Chunk::default()))
            .collect();
        let index = chunk.delta.choice;
        news[index] = news_of(chunk);
        Ok(self.response(news))
    }

    async fn whole_response(&mut self) -> Result<ModelInferResponse, Failure> {
        let mut chunks = self.chunks.whole().await?;
        for chunk in &mut chunks {
            self.record(chunk);
        }
        let request = Arc::clone(self.chunks.request());
        let lists_logprobs = self.options.lists_logprobs;
        if lists_logprobs {
            let tokens = chunks.iter().flat_map(|chunk| &chunk.delta.tokens);
            let size = logprobs::max_bytes(tokens, &request.model.vocabulary);
            self.chunks.charge().add_when_free(size * COPIES).await?;
        }
        let write = move || {
            let news_of = |chunk| News::new(chunk, &request, lists_logprobs);
            chunks.into_iter().map(news_of).collect()
        };
        let news = on_blocking_thread(write).await?;
        Ok(self.response(news))
    }

    /// Brings the chunk's choice up to date, and puts the prefix before a choice's first text.
    fn record(&mut self, chunk: &mut Chunk) {
        let choice = &mut self.choices[chunk.delta.choice];
        choice.finish_reason = chunk.reason();
        let delta = &mut chunk.delta;
        // Only a request for no tokens is echoed, and the prefix stands for that echo.
        if self.chunks.request().settings.echo() {
            delta.text.clear();
            delta.tokens.clear();
        }
        // Triton has no output for a thought, so one that the prompt opened stays in the text.
        delta.text.insert_str(0, &delta.reasoning);
        if !choice.has_begun {
            delta.text.insert_str(0, &self.options.prefix);
            choice.has_begun = true;
        }
        choice.cumulative_logprob += logprobs::sum(&delta.tokens);
    }

    /// `news` has an item for each choice. If it has none, the response has no tensors.
    fn response(&mut self, news: Vec<News>) -> ModelInferResponse {
        let mut response = ModelInferResponse {
            model_name: self.chunks.request().model.name().to_owned(),
            model_version: VERSION.to_owned(),
            id: self.options.id.clone(),
            ..Default::default()
        };
        let outputs = if news.is_empty() {
            &[]
        } else {
            &self.options.outputs[..]
        };
        for &tensor in outputs {
            let elements = self.elements(tensor, &news);
            response.outputs.push(InferOutputTensor {
                name: tensor.name.to_owned(),
                datatype: tensor.datatype().to_owned(),
                shape: vec![elements.len() as i64],
            });
            response.raw_output_contents.push(elements.concat());
        }
        let ignored = mem::take(&mut self.options.ignored);
        if !ignored.is_empty() {
            set(
                &mut response,
                "plimsoll_ignored_fields",
                ParameterChoice::StringParam(ignored.join(", ")),
            );
        }
        response
    }

    fn elements(&self, tensor: Tensor, news: &[News]) -> Vec<Vec<u8>> {
        if tensor == INPUT_TOKENS {
            return vec![number(self.chunks.usage.prompt.0)];
        }
        let element = |(choice, news): (&Choice, &News)| match tensor {
            TEXT_OUTPUT => text(&news.text),
            FINISH_REASON => text(choice.finish_reason.unwrap_or_default()),
            CUMULATIVE_LOGPROB => (choice.cumulative_logprob as f32).to_le_bytes().into(),
            LOGPROBS => text(&news.logprobs),
            _ => number(news.num_tokens),
        };
        self.choices.iter().zip(news).map(element).collect()
    }
}

impl News {
    fn new(chunk: Chunk, request: &RequestContext, lists_logprobs: bool) -> Self {
        let tokens = chunk.delta.tokens;
        let logprobs = if lists_logprobs {
            logprobs::to_json(&tokens, &request.model.vocabulary)
        } else {
            "null".to_owned()
        };
        Self {
            text: chunk.delta.text,
            num_tokens: tokens.len(),
            logprobs,
        }
    }
}

/// With log-probabilities a whole answer can be many megabytes, so it is written on another thread.
pub async fn on_blocking_thread<T: Send + 'static>(
    write: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Failure> {
    let written = tokio::task::spawn_blocking(write).await;
    written.map_err(|_| Failure::Internal("writing the answer failed".to_owned()))
}

pub fn failed(id: &str, failure: &Failure) -> ModelStreamInferResponse {
    let mut response = ModelInferResponse {
        id: id.to_owned(),
        ..Default::default()
    };
    mark_final(&mut response, true);
    set(
        &mut response,
        "plimsoll_error_reason",
        ParameterChoice::StringParam(failure.reason().to_owned()),
    );
    ModelStreamInferResponse {
        error_message: failure.message(),
        infer_response: Some(response),
    }
}

fn mark_final(response: &mut ModelInferResponse, is_final: bool) {
    set(
        response,
        "triton_final_response",
        ParameterChoice::BoolParam(is_final),
    );
}

fn set(response: &mut ModelInferResponse, name: &str, value: ParameterChoice) {
    response.parameters.insert(
        name.to_owned(),
        InferParameter {
            parameter_choice: Some(value),
        },
    );
}

/// Encodes an element of a UINT32 tensor.
fn number(number: usize) -> Vec<u8> {
    (number as u32).to_le_bytes().into()
}

/// Encodes an element of a BYTES tensor, which starts with its length.
fn text(text: &str) -> Vec<u8> {
    [&number(text.len()), text.as_bytes()].concat()
}
