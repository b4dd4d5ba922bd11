//! What the scheduler shows of itself.

use std::sync::Arc;

use plimsoll_proto::v1::{GetStatusResponse, ModelStatus, TenantStatus, Wait};

use super::{Scheduler, bottlenecks};
use crate::{metrics, request::Model};

impl Scheduler {
    /// One status for each model name.
    pub fn models(&self) -> Vec<ModelStatus> {
        let models = self.fleet.catalog.models();
        let served = models
            .chunk_by(|one, next| one.name() == next.name())
            .map(|versions| self.model_status(versions));
        let failures = self.fleet.catalog.failures().into_iter();
        let failed = failures.map(|(name, problem)| ModelStatus {
            name,
            problem,
            ..Default::default()
        });
        // A client that takes the first model gets a base model that works.
        let mut statuses: Vec<_> = served.chain(failed).collect();
        statuses.sort_by_key(|model| (!model.problem.is_empty(), !model.parent.is_empty()));
        statuses
    }

    /// During a rollout, one name has several versions. Their loads are added up.
    fn model_status(&self, versions: &[Arc<Model>]) -> ModelStatus {
        let mut status = ModelStatus::default();
        for model in versions {
            let load = self.gate.read(|admission| admission.load(model.id));
            model.name().clone_into(&mut status.name);
            status.capabilities = model.capabilities();
            status.workers_ready += load.workers as u32;
            if model.adapter.is_some() {
                status.parent.clone_from(&model.source.name);
            } else {
                status.requests_waiting += load.waiting as u32;
                status.requests_running += load.running as u32;
            }
            if let Some(largest) = self.gate.read(|admission| admission.largest(model.id)) {
                let max_context = largest.max_context.0 as u32;
                status.max_context_tokens = status.max_context_tokens.max(max_context);
            }
        }
        status
    }

    pub fn status(&self) -> GetStatusResponse {
        let load = self.gate.read(|admission| admission.total());
        let models = self.models();
        let workers = self.fleet.statuses();
        let draining = self.fleet.is_draining();
        let bases: Vec<_> = models
            .iter()
            .filter(|model| model.parent.is_empty())
            .collect();
        let mut status = GetStatusResponse {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            model: if let [only] = bases[..] {
                only.name.clone()
            } else {
                String::new()
            },
            ready: !draining && workers.iter().any(|worker| worker.ready),
            requests_waiting: load.waiting as u32,
            requests_running: load.running as u32,
            workers,
            bytes_in_flight: self.in_flight.used().0,
            max_bytes_in_flight: self.in_flight.limit().0,
            models,
            draining,
            tenants: self.tenants(),
            refusals: metrics::refusals(),
            bottlenecks: Vec::new(),
        };
        status.bottlenecks = bottlenecks::find(&status);
        status
    }

    /// A tenant whose keys have been taken away is left out.
    fn tenants(&self) -> Vec<TenantStatus> {
        let mut names = self.access.names();
        let mut statuses = Vec::new();
        for (tenant, load) in self.gate.tenant_loads() {
            let Some(name) = names.remove(&tenant) else {
                continue;
            };
            let waiting = load.waiting().map(|(reason, count)| Wait {
                cause: reason.label().to_owned(),
                requests: count as u32,
            });
            statuses.push(TenantStatus {
                name,
                requests_running: load.running as u32,
                waiting: waiting.into(),
            });
        }
        statuses
    }
}
