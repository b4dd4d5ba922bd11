//! What stays true of one of a worker's models, and the reports that are made from it.

use std::sync::Arc;

use plimsoll_model::{ModelError, text::TextFiles};
use plimsoll_plan::{MemoryPlan, WorkerPlan};
use plimsoll_proto::{v1 as public, worker::v1 as proto};
use plimsoll_units::budget::Budget;

use super::{ImageCache, description::Description, grammar_compiler::GrammarCompiler};
use crate::engine::{
    models::{ModelReport, Residence},
    runner::Runner,
};

pub struct Identity {
    pub(super) description: Description,
    pub(super) grammar_compiler: GrammarCompiler,
    /// Only a model that takes images has this.
    pub(super) image_cache: Option<ImageCache>,
    /// The fields of the status that never change.
    pub(super) status: public::WorkerStatus,
    plans: WorkerPlan,
    pub(super) adapters: Vec<String>,
    pub(super) vocab_size: usize,
    pub(super) pools: bool,
    pub(super) is_encoder: bool,
}

impl Identity {
    pub fn new(name: &str, text: TextFiles, runner: &Runner) -> Result<Self, ModelError> {
        let plan = runner.plans.promise();
        let description = Description::new(name, text, runner)?;
        let image_cache = runner
            .preprocessor
            .map(|preprocessor| ImageCache::new(preprocessor.tiling, Budget::new(plan.images)));
        let status = public::WorkerStatus {
            model: name.to_owned(),
            pid: std::process::id(),
            device: runner.device.name.to_string(),
            backend: runner.backend_name(),
            dtype: runner.target.dtype.to_string(),
            quantization: runner.model.quantization().unwrap_or_default(),
            layers: runner.model.layers.len() as u32,
            max_context_tokens: plan.max_context.0 as u32,
            kv_cache_tokens: runner.plans.kv_cache_tokens().0 as u64,
            ..Default::default()
        };
        Ok(Self {
            grammar_compiler: GrammarCompiler::new(
                Arc::clone(&description.encoded),
                plan.grammars,
                plan.token_trie,
            ),
            description,
            image_cache,
            status,
            plans: runner.plans.clone(),
            adapters: runner
                .adapters
                .iter()
                .map(|adapter| adapter.name.clone())
                .collect(),
            vocab_size: runner.model.vocab_size,
            pools: runner.model.pooler.is_some(),
            is_encoder: runner.model.is_encoder(),
        })
    }

    /// The plan for the longest context.
    pub(super) fn plan(&self) -> &MemoryPlan {
        self.plans.promise()
    }

    /// The report as far as it is the model's own. What the device uses is left to its worker.
    pub(super) fn report(&self, model: &ModelReport) -> proto::WatchResponse {
        let report = &model.engine;
        let plan = self.plan();
        let tokens = |pages| plan.cache_cost.tokens_in(pages).0 as u64;
        let image_cache = self.image_cache.as_ref();
        let images = image_cache.map(ImageCache::held).unwrap_or_default();
        let grammars = self.grammar_compiler.held();
        let memory = public::Memory {
            used_bytes: plan.if_on_cpu(grammars).0,
            planned_peak_bytes: self.plans.peak().0,
            weights_bytes: report.weights.0,
            kv_cache_bytes: report.kv_cache.0,
            offloaded_bytes: report.offloaded.0,
            offloaded_planned_peak_bytes: plan.host_total().max(report.offloaded_planned).0,
            image_bytes: images.0,
            image_limit_bytes: plan.images.0,
            grammar_bytes: grammars.0,
            grammar_limit_bytes: plan.grammars.0,
            host_planned_peak_bytes: self.plans.host_peak().0,
            host_prefix_cache_bytes: report.host_cache.0,
            ..Default::default()
        };
        let own = public::WorkerModel {
            name: self.status.model.clone(),
            state: model.state.label().to_owned(),
            problem: match &model.state {
                Residence::Failed(problem) => problem.clone(),
                _ => String::new(),
            },
            adapters: self.adapters.clone(),
            weights_bytes: report.weights.0,
            kv_cache_bytes: report.kv_cache.0,
            kv_cache_used_tokens: tokens(report.held_pages),
            kv_cache_available_tokens: tokens(report.held_pages + report.spare_pages),
            max_context_tokens: self.status.max_context_tokens,
            requests_running: report.leases.len() as u32,
            max_sequences: report.max_sequences as u32,
            offloaded_layers: report.placement.offloaded_layers() as u32,
            loads: report.loads,
        };
        let status = public::WorkerStatus {
            kv_cache_used_tokens: tokens(report.held_pages),
            kv_cache_available_tokens: tokens(report.pages_alone),
            prefix_cache_tokens: tokens(report.cached_pages),
            host_prefix_cache_tokens: tokens(report.host_cached_pages),
            offloaded_layers: report.placement.offloaded_layers() as u32,
            wholly_offloaded_layers: report.placement.whole_layers_on_host() as u32,
            offloaded_experts: report.placement.offloaded_experts() as u32,
            expert_hit_rate: report.expert_hit_rate,
            weight_moves: report.counters.weight_moves,
            requests_running: report.leases.len() as u32,
            requests_accepted: report.counters.accepted,
            steps: report.counters.steps,
            tiles_encoded: report.counters.tiles,
            preemptions: report.preemptions,
            oom_recoveries: report.counters.oom_recoveries,
            memory: Some(memory),
            models: vec![own],
            ..self.status.clone()
        };
        proto::WatchResponse {
            spare_pages: report.spare_pages.0 as u32,
            usable_pages: report.usable_pages.0 as u32,
            spare_image_bytes: plan.images.saturating_sub(images).0,
            spare_sequences: report.spare_sequences as u32,
            leases: report.leases.iter().map(|lease| lease.0).collect(),
            status: Some(status),
            is_unloaded: !matches!(model.state, Residence::Loaded | Residence::Loading),
            missing_bytes: report.missing.0,
            ..Default::default()
        }
    }
}
