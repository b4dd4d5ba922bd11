//! What holds requests back, and what would help. The sentences have no figure that changes from
//! moment to moment, so that the log can tell a new cause from an old one.

use std::{collections::HashMap, sync::Arc, time::Duration};

use plimsoll_proto::v1::{GetStatusResponse, TenantStatus, WorkerModel, WorkerStatus};
use tokio::time::{self, Instant};

use super::Scheduler;
use crate::admission::WaitReason;

const CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// The log names the same bottleneck again only after this long.
const REPEAT_AFTER: Duration = Duration::from_secs(300);

/// Logs each bottleneck that two checks in a row have found.
pub async fn keep_logging_bottlenecks(scheduler: Arc<Scheduler>) {
    let mut earlier = Vec::new();
    let mut logged_at = HashMap::new();
    loop {
        time::sleep(CHECK_INTERVAL).await;
        logged_at.retain(|_, then: &mut Instant| then.elapsed() < REPEAT_AFTER);
        let found = scheduler.status().bottlenecks;
        for lasting in found.iter().filter(|sentence| earlier.contains(*sentence)) {
            if !logged_at.contains_key(lasting) {
                tracing::info!("bottleneck: {lasting}");
                logged_at.insert(lasting.clone(), Instant::now());
            }
        }
        earlier = found;
    }
}

pub(super) fn find(status: &GetStatusResponse) -> Vec<String> {
    let mut found: Vec<_> = status.tenants.iter().flat_map(of_tenant).collect();
    let waiting_for_workers = [WaitReason::WorkersFull, WaitReason::Unschedulable];
    let any_waits_for_workers = status.tenants.iter().any(|tenant| {
        waiting_for_workers
            .iter()
            .any(|&reason| waits_for(tenant, reason))
    });
    let has_queue = |name: &str| {
        let mut models = status.models.iter();
        any_waits_for_workers
            && models.any(|model| model.name == name && model.requests_waiting > 0)
    };
    for worker in &status.workers {
        for model in &worker.models {
            let cause = of_model(worker, model, has_queue(&model.name));
            let sentence = cause.map(|cause| format!("{} {cause}", model.name));
            found.extend(sentence.filter(|sentence| !found.contains(sentence)));
        }
    }
    found
}

fn waits_for(tenant: &TenantStatus, reason: WaitReason) -> bool {
    let mut waits = tenant.waiting.iter();
    waits.any(|wait| wait.cause == reason.label() && wait.requests > 0)
}

fn of_tenant(tenant: &TenantStatus) -> impl Iterator<Item = String> {
    let limits = [WaitReason::MaxRunning, WaitReason::RateLimit].into_iter();
    limits
        .filter(|&limit| waits_for(tenant, limit))
        .map(|limit| {
            format!(
                "tenant {} is at its {}; raise that in the file of --api-keys",
                tenant.name,
                limit.label()
            )
        })
}

/// The rest of a sentence that begins with the model's name.
fn of_model(worker: &WorkerStatus, model: &WorkerModel, has_queue: bool) -> Option<String> {
    let has_neighbour = worker.kv_cache_available_tokens < worker.kv_cache_tokens;
    let cause = match model.state.as_str() {
        "waiting" => {
            "waits for other models to leave it room; --quantize, or another card in --device, would let them run together"
        }
        _ if model.offloaded_layers > 0 && model.requests_running > 0 => {
            "has weights on the CPU, and each step waits for them; --quantize or --kv-cache-dtype would keep more on the card"
        }
        "loaded" if has_queue => {
            if model.requests_running >= model.max_sequences {
                return Some(format!(
                    "runs {} sequences, which is all that a step has room for; raise --max-num-seqs \
                     if memory allows, or add a card to --device",
                    model.max_sequences
                ));
            } else if has_neighbour {
                "has a full KV cache, because another process holds memory of its device; free that, or set --kv-cache-dtype int8"
            } else if worker.models.iter().any(|other| other.state == "waiting") {
                "takes no new requests, so that another model can have its turn; --quantize, or another card in --device, would let them run together"
            } else {
                "has a full KV cache; --kv-cache-dtype int8 or --quantize would make it larger, unless --kv-cache-tokens or --memory-limit holds it down"
            }
        }
        _ => return None,
    };
    Some(cause.to_owned())
}
