//! Writes Plimsoll's own responses.

use plimsoll_proto::v1::{self as proto, generate_response};

use crate::{
    scheduler::{Estimate, Verdict},
    stream::{Event, Finish, FinishReason, RequestContext, Token},
};

pub fn event(event: Event, request: &RequestContext) -> proto::GenerateResponse {
    let ids = |tokens: &[Token]| tokens.iter().map(|token| token.id as i32).collect();
    let event = match event {
        Event::Start(start) => generate_response::Event::Start(proto::Start {
            model: request.model.name().to_owned(),
            prompt_tokens: start.prompt.0 as u32,
            max_tokens: start.max_tokens.0 as u32,
            sampling: Some(start.sampling),
            n: request.settings.choices() as u32,
            warnings: request.format.warnings.clone(),
        }),
        Event::Echo(piece) => generate_response::Event::Echo(proto::Echo {
            text: piece.text,
            token_ids: ids(&piece.tokens),
            logprobs: logprobs(&piece.tokens, request),
        }),
        Event::Delta(delta) => generate_response::Event::Delta(proto::Delta {
            choice: delta.choice as u32,
            text: delta.text,
            reasoning_content: delta.reasoning,
            token_ids: ids(&delta.tokens),
            logprobs: logprobs(&delta.tokens, request),
            tool_calls: delta.calls,
        }),
        Event::Finish(ending) => generate_response::Event::Finish(finish(ending)),
    };
    proto::GenerateResponse { event: Some(event) }
}

fn logprobs(tokens: &[Token], request: &RequestContext) -> Vec<proto::TokenLogprobs> {
    let candidate = |id, logprob| proto::Candidate {
        token_id: id as i32,
        piece: request.model.vocabulary.piece(id).to_vec(),
        logprob,
    };
    let scored = |token: &Token| proto::TokenLogprobs {
        token: Some(candidate(token.id, token.logprob())),
        top: token
            .top()
            .map(|(id, logprob)| candidate(id, Some(logprob)))
            .collect(),
    };
    if request.settings.logprobs().is_none() {
        return Vec::new();
    }
    tokens.iter().map(scored).collect()
}

fn finish(finish: Finish) -> proto::Finish {
    let (reason, stop_string) = match finish.reason {
        FinishReason::StopToken => (proto::FinishReason::StopToken, String::new()),
        FinishReason::StopString(stop) => (proto::FinishReason::StopString, stop),
        FinishReason::Complete => (proto::FinishReason::Complete, String::new()),
        FinishReason::Length => (proto::FinishReason::Length, String::new()),
    };
    proto::Finish {
        choice: finish.choice as u32,
        reason: reason.into(),
        stop_string,
        awaits_tool_results: finish.has_calls && reason != proto::FinishReason::Length,
        usage: Some(proto::Usage {
            prompt_tokens: finish.prompt.0 as u32,
            completion_tokens: finish.completion.0 as u32,
            cached_tokens: finish.cached.0 as u32,
            reasoning_tokens: finish.reasoning.0 as u32,
        }),
        timings: Some(proto::Timings {
            queued: finish.queued.try_into().ok(),
            first_token: finish.first_token.try_into().ok(),
            total: finish.total.try_into().ok(),
        }),
    }
}

pub fn estimate(estimate: Estimate) -> proto::EstimateResponse {
    let (verdict, refusal) = match estimate.verdict {
        Verdict::RunsNow => (proto::Verdict::RunsNow, None),
        Verdict::Waits => (proto::Verdict::Waits, None),
        Verdict::Refused(failure) => {
            let refusal = proto::Refusal {
                reason: failure.reason().to_owned(),
                message: failure.to_string(),
                metadata: failure.metadata(),
            };
            (proto::Verdict::Refused, Some(refusal))
        }
    };
    let images = estimate.images.list().iter().map(|image| proto::ImageCost {
        width: image.size.width,
        height: image.size.height,
        tiles: image.cost.layout.tiles() as u32,
        tokens: image.cost.tokens.0 as u32,
        kept_bytes: image.cost.kept.0,
        decoding_bytes: (image.cost.file + image.cost.decoding).0,
    });
    proto::EstimateResponse {
        images: images.collect(),
        image_host_bytes: estimate.images.host_bytes().0,
        image_workspace_bytes: estimate.image_workspace.0,
        verdict: verdict.into(),
        refusal,
        prompt_tokens: estimate.prompt.0 as u32,
        max_tokens: estimate.max_tokens.0 as u32,
        max_context_tokens: estimate.max_context.0 as u32,
        admission_bytes: estimate.admission_bytes.0,
        max_bytes: estimate.max_bytes.0,
        requests_waiting: estimate.waiting as u32,
    }
}
