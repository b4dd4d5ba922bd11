//! What a worker tells a scheduler once: its model, and what a sequence costs.

use std::sync::Arc;

use plimsoll_model::{
    ModelError,
    config::{Pooler, PoolerHead},
    text::{Prompts, TextFiles},
};
use plimsoll_plan::{MemoryPlan, tile_workspace};
use plimsoll_proto::{legacy, v1 as public, worker::v1 as proto};
use prost::Message;
use tonic::Status;

use super::tiling;
use crate::engine::runner::Runner;

/// A tokenizer outgrows gRPC's usual limit on a message.
const PIECE_BYTES: usize = 1 << 20;

/// An encoded [`proto::Description`].
pub(super) struct Description {
    pub encoded: Arc<[u8]>,
    /// The fields that differ for a scheduler of protocol version 0. They are sent after the others,
    /// because protobuf keeps the last value of a field.
    version_0_fields: Vec<u8>,
    /// What keeps a scheduler of version 0 from serving the model, if anything does.
    beyond_version_0: Option<&'static str>,
}

impl Description {
    pub fn new(name: &str, text: TextFiles, runner: &Runner) -> Result<Self, ModelError> {
        let plan = runner.plans.promise();
        let cache_groups = plan
            .cache_cost
            .max_pages()
            .iter()
            .map(|bound| proto::CacheGroup {
                max_pages: bound.map(|pages| pages.0 as u32),
            });
        let description = proto::Description {
            model: Some(model(name, text, runner)?),
            cache_groups: cache_groups.collect(),
            state_pages: plan.cache_cost.state_pages().0 as u32,
            page_tokens: plan.page_size.get() as u32,
            page_bytes: plan.whole_page_bytes().0,
            max_context_tokens: plan.max_context.0 as u32,
            weights: runner.fingerprint,
            image_bytes: plan.images.0,
            tile_workspace_bytes: tile_workspace(&runner.model, &runner.target).0,
            ..Default::default()
        };
        let beyond_version_0 = if description.state_pages > 0 {
            Some("has recurrent state, which the scheduler is too old to book")
        } else if runner.model.pooler.is_some() {
            Some("embeds or reranks, which the scheduler is too old to ask for")
        } else {
            None
        };
        Ok(Self {
            version_0_fields: version_0_fields(&description, plan).encode_to_vec(),
            beyond_version_0,
            encoded: description.encode_to_vec().into(),
        })
    }

    /// `further` has fields to send after the others.
    pub fn pieces(
        &self,
        protocol_version: u32,
        further: &proto::Description,
    ) -> Result<Vec<proto::DescribeResponse>, Status> {
        let mut pieces: Vec<&[u8]> = self.encoded.chunks(PIECE_BYTES).collect();
        if protocol_version == 0 {
            if let Some(problem) = self.beyond_version_0 {
                let message = format!("this model {problem}; upgrade the scheduler");
                return Err(Status::failed_precondition(message));
            }
            pieces.push(&self.version_0_fields);
        }
        let further = further.encode_to_vec();
        pieces.extend(further.chunks(PIECE_BYTES));
        let response = |piece: &[u8]| proto::DescribeResponse {
            piece: piece.to_vec(),
        };
        Ok(pieces.into_iter().map(response).collect())
    }
}

fn model(name: &str, text: TextFiles, runner: &Runner) -> Result<proto::Model, ModelError> {
    let mut adapters = Vec::new();
    for adapter in &runner.adapters {
        adapters.push(proto::Adapter {
            name: adapter.name.clone(),
            weights: adapter.fingerprint()?,
        });
    }
    let vocab_size = runner.model.vocab_size as u32;
    let vision = runner.model.vision.as_ref().zip(runner.preprocessor);
    let vision = vision.map(|(vision, preprocessor)| proto::Vision {
        token_id: vision.token,
        tiles: Some(tiling::to_wire(&preprocessor.tiling)),
        ..Default::default()
    });
    let pooler = runner.model.pooler.as_ref();
    let pooling = pooler.map(|pooler| pooling(pooler, text.prompts));
    let mut defaults = text.defaults;
    defaults.end_token_ids.retain(|&id| id < vocab_size);
    Ok(proto::Model {
        adapters,
        name: name.to_owned(),
        vision,
        pooling,
        skips_towers: runner.model.skips_towers,
        vocab_size,
        tokenizer_json: text.tokenizer_json.into_bytes(),
        chat_template: text.chat_template,
        tool_template: text.tool_template,
        special_tokens: text.special_tokens.into_iter().collect(),
        end_token_ids: defaults.end_token_ids,
        sampling: Some(public::Sampling {
            temperature: defaults.temperature,
            top_k: defaults.top_k,
            top_p: defaults.top_p,
            min_p: defaults.min_p,
            repetition_penalty: defaults.repetition_penalty,
            ..Default::default()
        }),
        max_tokens: defaults.max_tokens,
    })
}

fn pooling(pooler: &Pooler, prompts: Prompts) -> proto::Pooling {
    let (task, normalizes) = match pooler.head {
        PoolerHead::Embedding { normalizes, .. } => (proto::PoolingTask::Embed, normalizes),
        PoolerHead::Score(_) => (proto::PoolingTask::Rerank, false),
    };
    proto::Pooling {
        task: task.into(),
        dimensions: pooler.dimensions() as u32,
        normalizes,
        prompts: prompts.by_name.into_iter().collect(),
        default_prompt_name: prompts.default_name,
    }
}

/// A scheduler of version 0 reads the tiling as JSON, and knows no cache groups. It books a page for
/// every token of a sequence, so it would never admit one that is longer than the KV cache.
fn version_0_fields(current: &proto::Description, plan: &MemoryPlan) -> proto::Description {
    let tiles = current
        .model
        .as_ref()
        .and_then(|model| model.vision.as_ref()?.tiles);
    let vision = tiles.map(|tiles| proto::Vision {
        tiling: legacy::tiling_to_json(&tiles),
        ..Default::default()
    });
    proto::Description {
        model: Some(proto::Model {
            vision,
            ..Default::default()
        }),
        page_bytes: current.page_bytes * plan.cache_groups.num_groups() as u64,
        max_context_tokens: plan.max_context.min(plan.kv_cache_tokens()).0 as u32,
        ..Default::default()
    }
}
