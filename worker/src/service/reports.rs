//! Joins the reports of a worker's models into the one that schedulers are sent.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use plimsoll_proto::{
    v1::{Memory, WorkerModel, WorkerStatus},
    worker::v1::WatchResponse,
};
use plimsoll_units::Bytes;

use super::Identity;
use crate::{
    device::host,
    engine::models::{Residence, WorkerReport},
};

/// All that a worker was given to serve.
pub(super) struct Served {
    /// There is at least one.
    pub models: Vec<Identity>,
    /// Why each of the other models cannot be served, by its name.
    pub failed: BTreeMap<String, String>,
    limit: Bytes,
    /// The most that any report has given as used. The device's own peak leaves grammars out.
    peak_bytes: AtomicU64,
}

impl Served {
    pub fn new(models: Vec<Identity>, failed: BTreeMap<String, String>, limit: Bytes) -> Self {
        Self {
            models,
            failed,
            limit,
            peak_bytes: AtomicU64::new(0),
        }
    }

    pub fn report(&self, report: &WorkerReport, draining: bool) -> WatchResponse {
        let mut all = self
            .models
            .iter()
            .zip(&report.models)
            .map(|(identity, model)| WatchResponse {
                serial: report.serial,
                ..identity.report(model)
            });
        let mut first = all.next().unwrap_or_default();
        let mut status = first.status.take().unwrap_or_default();
        for mut further in all {
            add_status(&mut status, further.status.take().unwrap_or_default());
            first.further_models.push(further);
        }
        status
            .models
            .extend(self.failed.iter().map(|(name, problem)| WorkerModel {
                name: name.clone(),
                state: Residence::Failed(String::new()).label().to_owned(),
                problem: problem.clone(),
                ..Default::default()
            }));
        status.draining = draining;

        let memory = status.memory.get_or_insert_default();
        memory.used_bytes += report.usage.used.0;
        let peak = memory.used_bytes.max(report.usage.peak.0);
        memory.peak_bytes = peak.max(self.peak_bytes.fetch_max(peak, Relaxed));
        memory.limit_bytes = self.limit.0;
        memory.planned_peak_bytes = memory.planned_peak_bytes.min(self.limit.0);
        memory.free_bytes = report.usage.free.0;
        memory.host_resident_bytes = host::resident_memory().unwrap_or_default().0;
        WatchResponse {
            status: Some(status),
            ..first
        }
    }
}

fn add_status(all: &mut WorkerStatus, one: WorkerStatus) {
    all.kv_cache_tokens += one.kv_cache_tokens;
    all.kv_cache_used_tokens += one.kv_cache_used_tokens;
    all.kv_cache_available_tokens += one.kv_cache_available_tokens;
    all.prefix_cache_tokens += one.prefix_cache_tokens;
    all.host_prefix_cache_tokens += one.host_prefix_cache_tokens;
    all.layers += one.layers;
    all.offloaded_layers += one.offloaded_layers;
    all.wholly_offloaded_layers += one.wholly_offloaded_layers;
    all.offloaded_experts += one.offloaded_experts;
    all.expert_hit_rate = all.expert_hit_rate.max(one.expert_hit_rate);
    all.weight_moves += one.weight_moves;
    all.requests_running += one.requests_running;
    all.requests_accepted += one.requests_accepted;
    all.steps += one.steps;
    all.tiles_encoded += one.tiles_encoded;
    all.preemptions += one.preemptions;
    all.oom_recoveries += one.oom_recoveries;
    all.models.extend(one.models);
    add_memory(
        all.memory.get_or_insert_default(),
        one.memory.unwrap_or_default(),
    );
}

fn add_memory(all: &mut Memory, one: Memory) {
    all.used_bytes += one.used_bytes;
    all.planned_peak_bytes += one.planned_peak_bytes;
    all.weights_bytes += one.weights_bytes;
    all.kv_cache_bytes += one.kv_cache_bytes;
    all.offloaded_bytes += one.offloaded_bytes;
    all.offloaded_planned_peak_bytes += one.offloaded_planned_peak_bytes;
    all.image_bytes += one.image_bytes;
    all.image_limit_bytes += one.image_limit_bytes;
    all.grammar_bytes += one.grammar_bytes;
    all.grammar_limit_bytes += one.grammar_limit_bytes;
    all.host_planned_peak_bytes += one.host_planned_peak_bytes;
    all.host_prefix_cache_bytes += one.host_prefix_cache_bytes;
}
