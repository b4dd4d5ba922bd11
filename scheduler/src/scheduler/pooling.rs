//! Embeds texts, and reranks documents.

use std::sync::Arc;

use plimsoll_proto::{
    Failure,
    v1::{EmbedResponse, Embedding, PoolingSettings, RankedDocument, RerankResponse},
    worker::v1::PoolingTask,
};
use plimsoll_units::{Bytes, Tokens};
use tokio::time::Instant;

use super::Scheduler;
use crate::{
    access::Caller,
    admission::{Arrival, ArrivalKind, Demand, Prefixes},
    in_flight::Charge,
    metrics::{Operation, RequestRecord},
    request::{
        CacheSalt, EmbedRequest, Lane, Model, PooledInput, PoolingTokenizer, RerankRequest,
        check_input_count, checked_priority, footprint,
    },
    stream::PoolingRun,
};

/// A request to pool, as the API that took it sees it.
pub struct PoolingCall {
    pub caller: Caller,
    pub deadline: Option<Instant>,
    /// What each number of the result will take in the API's response. That is charged before the
    /// work starts, so that no work is thrown away for lack of memory.
    pub bytes_per_number: Bytes,
}

/// What embedding and reranking have in common, once a request has been checked.
struct Batch<T> {
    model: Arc<Model>,
    settings: PoolingSettings,
    /// The size of all the inputs, in bytes of text.
    size: usize,
    /// The numbers that the worker gives for each input.
    dimensions: usize,
    /// Tokenizes the inputs on a blocking thread, and gives each to its second argument.
    tokenize: T,
}

type Keep<'a> = &'a mut dyn FnMut(PooledInput) -> Result<(), Failure>;

struct Pooled {
    vectors: Vec<Vec<f32>>,
    tokens: Tokens,
    /// Covers the vectors, and the response that is made of them.
    charge: Charge,
}

impl Scheduler {
    /// Returns the response, and a charge that covers it. `request` is an error if its API could
    /// not read it, so that this is counted like any other refusal.
    pub async fn embed(
        &self,
        call: PoolingCall,
        request: Result<EmbedRequest, Failure>,
    ) -> Result<(EmbedResponse, Charge), Failure> {
        let mut record = RequestRecord::open(call.caller.clone(), Instant::now());
        let outcome = self.try_embed(&call, request, &mut record).await;
        record.ended_with(&outcome);
        outcome
    }

    /// See [`embed`](Self::embed).
    pub async fn rerank(
        &self,
        call: PoolingCall,
        request: Result<RerankRequest, Failure>,
    ) -> Result<(RerankResponse, Charge), Failure> {
        let mut record = RequestRecord::open(call.caller.clone(), Instant::now());
        let outcome = self.try_rerank(&call, request, &mut record).await;
        record.ended_with(&outcome);
        outcome
    }

    async fn try_embed(
        &self,
        call: &PoolingCall,
        request: Result<EmbedRequest, Failure>,
        record: &mut RequestRecord,
    ) -> Result<(EmbedResponse, Charge), Failure> {
        let request = request?;
        let model = self.fleet.model(&request.model)?;
        record.set_model(model.name(), Operation::Embeddings);
        let pooling = model.pooling_for(PoolingTask::Embed)?;
        check_input_count("inputs", request.inputs.len())?;
        let dimensions = request.checked_dimensions(pooling)?;
        let prompt = request.prompt(pooling)?.to_owned();

        let inputs = request.inputs;
        let batch = Batch {
            model: Arc::clone(&model),
            settings: request.settings,
            size: inputs.iter().map(|input| prompt.len() + input.size()).sum(),
            dimensions: pooling.dimensions as usize,
            tokenize: move |tokenizer: &mut PoolingTokenizer, keep: Keep| {
                for (index, input) in inputs.iter().enumerate() {
                    keep(tokenizer.single(&format!("inputs[{index}]"), &prompt, input)?)?;
                }
                Ok(())
            },
        };
        let pooled = self.pool(call, batch, record).await?;

        let mut embeddings = Vec::new();
        for mut values in pooled.vectors {
            values.truncate(dimensions);
            if pooling.normalizes {
                normalize(&mut values);
            }
            embeddings.push(Embedding { values });
        }
        let response = EmbedResponse {
            model: model.name().to_owned(),
            embeddings,
            prompt_tokens: pooled.tokens.0 as u32,
        };
        Ok((response, pooled.charge))
    }

    async fn try_rerank(
        &self,
        call: &PoolingCall,
        request: Result<RerankRequest, Failure>,
        record: &mut RequestRecord,
    ) -> Result<(RerankResponse, Charge), Failure> {
        let RerankRequest {
            model,
            query,
            documents,
            top_n,
            settings,
        } = request?;
        let model = self.fleet.model(&model)?;
        record.set_model(model.name(), Operation::Rerank);
        model.pooling_for(PoolingTask::Rerank)?;
        check_input_count("documents", documents.len())?;
        let top_n = match top_n {
            0 => documents.len(),
            1.. => top_n as usize,
            _ => return Err(Failure::invalid("top_n", "must not be negative")),
        };

        let batch = Batch {
            model: Arc::clone(&model),
            settings,
            size: documents.iter().map(|text| query.len() + text.len()).sum(),
            dimensions: 1,
            tokenize: move |tokenizer: &mut PoolingTokenizer, keep: Keep| {
                let query = tokenizer.text("query", "", &query)?;
                for (index, document) in documents.iter().enumerate() {
                    keep(tokenizer.pair(&format!("documents[{index}]"), &query, document)?)?;
                }
                Ok(())
            },
        };
        let pooled = self.pool(call, batch, record).await?;

        let mut results = Vec::new();
        for (index, relevance_score) in (0..).zip(pooled.vectors.concat()) {
            results.push(RankedDocument {
                index,
                relevance_score,
            });
        }
        results.sort_by(|one, other| other.relevance_score.total_cmp(&one.relevance_score));
        results.truncate(top_n);
        let response = RerankResponse {
            model: model.name().to_owned(),
            results,
            prompt_tokens: pooled.tokens.0 as u32,
        };
        Ok((response, pooled.charge))
    }

    async fn pool<T>(
        &self,
        call: &PoolingCall,
        batch: Batch<T>,
        record: &RequestRecord,
    ) -> Result<Pooled, Failure>
    where
        T: FnOnce(&mut PoolingTokenizer, Keep) -> Result<(), Failure> + Send + 'static,
    {
        if self.fleet.is_draining() {
            return Err(Failure::Draining);
        }
        let _unfinished = self.unfinished.token();
        let tenant = &call.caller.tenant;
        let cache_scope = CacheSalt::new(&batch.settings.cache_salt).scope(&tenant.cache_scope);
        let arrival = Arrival {
            model: batch.model.id,
            tenant: tenant.id,
            limits: tenant.limits,
            priority: checked_priority(batch.settings.priority)?,
            demand: Demand::of_pooled_input(Tokens(0)),
            prefixes: Prefixes::default(),
            kind: ArrivalKind::First,
        };
        // A tenant that is at a limit gets no work done for it.
        let verdict = self.gate.dry_run(&arrival);
        verdict.map_err(|failure| failure.with_model(batch.model.name()))?;
        let adapter = batch.model.adapter;

        let (inputs, charge) = self.tokenize_batch(call, batch).await?;
        let run = PoolingRun {
            fleet: &self.fleet,
            gate: &self.gate,
            limits: &self.stream_limits,
            record,
            arrival,
            cache_scope,
            adapter,
            deadline: call.deadline,
        };
        Ok(Pooled {
            vectors: run.run(&inputs).await?,
            tokens: inputs.iter().map(PooledInput::length).sum(),
            charge,
        })
    }

    /// Returns the inputs, and a charge for all that the request will hold from now on.
    async fn tokenize_batch<T>(
        &self,
        call: &PoolingCall,
        batch: Batch<T>,
    ) -> Result<(Vec<PooledInput>, Charge), Failure>
    where
        T: FnOnce(&mut PoolingTokenizer, Keep) -> Result<(), Failure> + Send + 'static,
    {
        let largest = self
            .gate
            .read(|admission| admission.largest(batch.model.id));
        let context = largest.ok_or(Failure::NoWorker)?.max_context;
        let in_response = call.bytes_per_number * batch.dimensions;
        let mut held = self.in_flight.for_input(&call.caller);
        let work = self.in_flight.for_progress(&call.caller);
        let lane = Lane::for_text(batch.size);
        let tokenize = move || {
            let truncation = batch.settings.truncate_prompt_tokens;
            let mut tokenizer = PoolingTokenizer::new(&batch.model, context, truncation, work)?;
            let mut inputs = Vec::new();
            (batch.tokenize)(&mut tokenizer, &mut |input| {
                let own = footprint::pooled_input(inputs.len(), input.length(), batch.dimensions);
                held.add(own + in_response)?;
                inputs.push(input);
                Ok(())
            })?;
            Ok((inputs, held))
        };
        self.threads
            .run(call.caller.tenant.id, lane, tokenize)
            .await
    }
}

/// Scales a vector to length 1. As in PyTorch, a vector of zeros stays as it is.
fn normalize(vector: &mut [f32]) {
    let squares: f64 = vector.iter().map(|&number| f64::from(number).powi(2)).sum();
    let length = squares.sqrt().max(1e-12) as f32;
    for number in vector {
        *number /= length;
    }
}
