//! From a request to a job. Schedulers validate requests, but one bad token id would poison a GPU
//! for every stream, so the worker trusts nobody.

use plimsoll_model::text::REPETITION_PENALTIES;
use plimsoll_proto::{
    Failure, MAX_LOGPROBS, v1 as public,
    worker::v1::{GenerateRequest, Pool},
};
use plimsoll_units::{Bytes, Tokens};

use super::Identity;
use crate::engine::{
    Lease,
    job::{Job, Task},
    sampling::{Penalties, Sampling},
};

/// Returns `None` if there is no memory for the request's images now.
pub(super) async fn read(
    request: GenerateRequest,
    worker: &Identity,
) -> Result<Option<Job>, Failure> {
    check_tokens(&request, worker)?;
    if request.pool.is_some() != worker.pools {
        let rule = "must be set exactly if the model pools";
        return Err(Failure::invalid("pool", rule));
    }
    let adapter = request.adapter.map(|index| index as usize);
    if adapter.is_some_and(|index| index >= worker.adapters.len()) {
        return Err(Failure::invalid("adapter", "must be one of the model's"));
    }
    let job = match request.pool {
        Some(pool) => Some(pooling_job(request, pool, worker)?),
        None => generating_job(request, worker).await?,
    };
    Ok(job.map(|job| Job { adapter, ..job }))
}

fn pooling_job(request: GenerateRequest, pool: Pool, worker: &Identity) -> Result<Job, Failure> {
    let length = Tokens(request.token_ids.len());
    if length == Tokens(0) || length > worker.plan().max_context {
        let rule = "must not be empty, and must fit the context";
        return Err(Failure::invalid("token_ids", rule));
    }
    Ok(Job {
        task: Task::Pool {
            is_for_encoder: worker.is_encoder,
            second_text: pool.second_text.map(|position| position as usize),
        },
        force_admit: request.insists,
        outranks: request.outranks.into_iter().map(Lease).collect(),
        scope: request.cache_scope,
        // The vector is the job's one output.
        ..Job::plain(request.token_ids, 1, worker.vocab_size)
    })
}

async fn generating_job(
    request: GenerateRequest,
    worker: &Identity,
) -> Result<Option<Job>, Failure> {
    check_settings(&request, worker)?;
    let Some(sampling) = request.sampling.filter(is_in_range) else {
        return Err(Failure::invalid("sampling", "is out of range"));
    };
    let tokens = request.token_ids;
    let prompt = Tokens(tokens.len() - request.generated as usize);

    let matcher = match request.grammar {
        Some(grammar) => {
            let compile_bytes = Bytes(request.grammar_compile_bytes);
            let output = tokens[prompt.0..].to_vec();
            Some(
                worker
                    .grammar_compiler
                    .start(grammar, compile_bytes, output)
                    .await?,
            )
        }
        None => None,
    };
    let mut tiles = Vec::new();
    if !request.images.is_empty() {
        let Some(image_cache) = &worker.image_cache else {
            return Err(Failure::invalid("images", "are not taken by this model"));
        };
        let scope = request.cache_scope.clone();
        match image_cache.open(request.images, prompt.0, scope).await? {
            Some(opened) => tiles = opened,
            None => return Ok(None),
        }
    }

    Ok(Some(Job {
        task: Task::Generate,
        min_length: prompt + Tokens(request.min_tokens as usize),
        max_length: Tokens(tokens.len() + request.max_tokens as usize),
        tokens,
        prompt,
        tiles,
        force_admit: request.insists,
        outranks: request.outranks.into_iter().map(Lease).collect(),
        adapter: None,
        scope: request.cache_scope,
        unscored: request.unscored as usize,
        stop_tokens: request.stop_token_ids,
        sampling: Sampling {
            temperature: sampling.temperature,
            top_k: sampling.top_k as usize,
            top_p: sampling.top_p,
            min_p: sampling.min_p,
            seed: sampling.seed,
        },
        penalties: Penalties {
            repetition: sampling.repetition_penalty,
            presence: sampling.presence_penalty,
            frequency: sampling.frequency_penalty,
        },
        biases: request.logit_bias.into_iter().collect(),
        logprobs: request.logprobs.map(|count| count as usize),
        matcher,
        vocabulary: worker.vocab_size,
        long_rope_after: None,
    }))
}

fn check_tokens(request: &GenerateRequest, worker: &Identity) -> Result<(), Failure> {
    let listed = request.token_ids.iter().chain(&request.stop_token_ids);
    let mut ids = listed.chain(request.logit_bias.keys());
    if ids.any(|&id| id as usize >= worker.vocab_size) {
        let rule = "must all be in the vocabulary";
        return Err(Failure::invalid("token_ids", rule));
    }
    Ok(())
}

fn check_settings(request: &GenerateRequest, worker: &Identity) -> Result<(), Failure> {
    let refuse = |field, rule: &str| Err(Failure::invalid(field, rule));
    let tokens = &request.token_ids;
    if request.logit_bias.values().any(|bias| !bias.is_finite()) {
        return refuse("logit_bias", "must be finite");
    }
    if request.generated.max(request.unscored) as usize >= tokens.len() {
        return refuse("token_ids", "must outnumber `generated` and `unscored`");
    }
    let max_length = Tokens(tokens.len() + request.max_tokens as usize);
    if request.max_tokens == 0 || max_length > worker.plan().max_context {
        return refuse("max_tokens", "must be positive, and fit the context");
    }
    if request.logprobs.unwrap_or(0) as usize > MAX_LOGPROBS {
        return refuse("logprobs", "is too large");
    }
    Ok(())
}

fn is_in_range(sampling: &public::Sampling) -> bool {
    (0.0..=f32::MAX).contains(&sampling.temperature)
        && sampling.top_p > 0.0
        && sampling.top_p <= 1.0
        && (0.0..=1.0).contains(&sampling.min_p)
        && REPETITION_PENALTIES.contains(&sampling.repetition_penalty)
        && (sampling.presence_penalty + sampling.frequency_penalty).is_finite()
}
