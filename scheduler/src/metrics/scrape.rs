//! The metrics that are read from state rather than counted. They are made afresh for each scrape,
//! so a worker that has left takes its series with it.

use metrics::{counter, describe_counter, describe_gauge, gauge, with_local_recorder};
use metrics_exporter_prometheus::PrometheusBuilder;
use plimsoll_proto::v1::{GetStatusResponse, ModelStatus, TenantStatus, WorkerStatus};

/// A metric's name, its help text, and how to read its value from a `T`.
type Reading<T> = (&'static str, &'static str, fn(&T) -> f64);

const OF_SCHEDULER: [Reading<GetStatusResponse>; 5] = [
    (
        "plimsoll_requests_waiting",
        "Requests in the queue.",
        |all| all.requests_waiting.into(),
    ),
    (
        "plimsoll_requests_running",
        "Requests placed on workers.",
        |all| all.requests_running.into(),
    ),
    (
        "plimsoll_bytes_in_flight",
        "What requests and their answers hold in the scheduler.",
        |all| all.bytes_in_flight as f64,
    ),
    (
        "plimsoll_scheduler_kv_cache_usage_ratio",
        "The share of all ready workers' KV cache that running requests hold.",
        kv_cache_usage,
    ),
    (
        "plimsoll_draining",
        "1 once the scheduler has been told to stop.",
        |all| all.draining.into(),
    ),
];
const OF_MODEL: [Reading<ModelStatus>; 3] = [
    (
        "plimsoll_model_requests_waiting",
        "Requests in a model's queue.",
        |model| model.requests_waiting.into(),
    ),
    (
        "plimsoll_model_requests_running",
        "A model's requests on workers.",
        |model| model.requests_running.into(),
    ),
    (
        "plimsoll_model_workers_ready",
        "The workers that take a model's requests.",
        |model| model.workers_ready.into(),
    ),
];
const OF_WORKER: [Reading<WorkerStatus>; 5] = [
    (
        "plimsoll_kv_cache_usage_ratio",
        "The share of a worker's largest KV cache that running requests hold.",
        |worker| worker.kv_cache_used_tokens as f64 / worker.kv_cache_tokens.max(1) as f64,
    ),
    (
        "plimsoll_kv_cache_available_ratio",
        "The share of that cache which other processes leave room for.",
        |worker| worker.kv_cache_available_tokens as f64 / worker.kv_cache_tokens.max(1) as f64,
    ),
    (
        "plimsoll_worker_requests_running",
        "The requests on a worker, from all schedulers.",
        |worker| worker.requests_running.into(),
    ),
    (
        "plimsoll_offloaded_layers",
        "The layers of which a worker runs any part on the CPU now.",
        |worker| worker.offloaded_layers.into(),
    ),
    (
        "plimsoll_wholly_offloaded_layers",
        "Those of them whose attention and KV cache are on the CPU too.",
        |worker| worker.wholly_offloaded_layers.into(),
    ),
];
const COUNTED_BY_WORKER: [Reading<WorkerStatus>; 4] = [
    (
        "plimsoll_weight_moves_total",
        "Times that a worker moved weights to or from the host.",
        |worker| worker.weight_moves as f64,
    ),
    (
        "plimsoll_preemptions_total",
        "Times that a sequence gave up its KV pages.",
        |worker| worker.preemptions as f64,
    ),
    (
        "plimsoll_oom_recoveries_total",
        "Failed allocations that a worker recovered from.",
        |worker| worker.oom_recoveries as f64,
    ),
    ("plimsoll_steps_total", "Forward passes.", |worker| {
        worker.steps as f64
    }),
];
const TENANT_WAITING: &str = "plimsoll_tenant_requests_waiting";
const TENANT_RUNNING: &str = "plimsoll_tenant_requests_running";
const WORKER_READY: &str = "plimsoll_worker_ready";
const MODEL_LOADED: &str = "plimsoll_model_loaded";
const MODEL_LOADS: &str = "plimsoll_model_loads_total";
const MEMORY: &str = "plimsoll_device_memory_bytes";

/// Renders the metrics that come from the status, in Prometheus's text format.
pub fn render(status: &GetStatusResponse) -> String {
    let recorder = PrometheusBuilder::new().build_recorder();
    with_local_recorder(&recorder, || {
        set_gauges(&OF_SCHEDULER, status, &[]);
        for model in &status.models {
            set_gauges(&OF_MODEL, model, &[("model", model.name.clone())]);
        }
        for tenant in &status.tenants {
            observe_tenant(tenant);
        }
        for worker in &status.workers {
            observe_worker(worker);
        }
    });
    recorder.handle().render()
}

/// One number for the whole scheduler, for a router that chooses between schedulers. A scheduler
/// without a ready worker counts as full.
fn kv_cache_usage(status: &GetStatusResponse) -> f64 {
    let ready = || status.workers.iter().filter(|worker| worker.ready);
    let used: u64 = ready().map(|worker| worker.kv_cache_used_tokens).sum();
    let capacity: u64 = ready().map(|worker| worker.kv_cache_tokens).sum();
    if capacity == 0 {
        return 1.0;
    }
    used as f64 / capacity as f64
}

fn set_gauges<T>(readings: &[Reading<T>], source: &T, labels: &[(&'static str, String)]) {
    for &(name, help, read) in readings {
        describe_gauge!(name, help);
        gauge!(name, labels).set(read(source));
    }
}

fn observe_tenant(tenant: &TenantStatus) {
    describe_gauge!(TENANT_RUNNING, "A tenant's requests on workers.");
    describe_gauge!(
        TENANT_WAITING,
        "A tenant's requests in the queue, by what they wait for."
    );
    gauge!(TENANT_RUNNING, "tenant" => tenant.name.clone()).set(tenant.requests_running);
    for wait in &tenant.waiting {
        gauge!(TENANT_WAITING, "tenant" => tenant.name.clone(), "cause" => wait.cause.clone())
            .set(wait.requests);
    }
}

fn observe_worker(worker: &WorkerStatus) {
    let labels = [("worker", worker.name.clone())];
    describe_gauge!(WORKER_READY, "1 if the worker takes requests.");
    gauge!(WORKER_READY, &labels).set(u8::from(worker.ready));
    let Some(memory) = worker.memory else { return };
    set_gauges(&OF_WORKER, worker, &labels);
    for (name, help, read) in COUNTED_BY_WORKER {
        describe_counter!(name, help);
        counter!(name, &labels).absolute(read(worker) as u64);
    }
    describe_gauge!(
        MODEL_LOADED,
        "1 if a model's weights are on a worker's device."
    );
    describe_counter!(MODEL_LOADS, "Times that a worker loaded a model's weights.");
    for model in &worker.models {
        let labels = [
            ("worker", worker.name.clone()),
            ("model", model.name.clone()),
        ];
        gauge!(MODEL_LOADED, &labels).set(u8::from(model.state == "loaded"));
        counter!(MODEL_LOADS, &labels).absolute(model.loads);
    }
    describe_gauge!(MEMORY, "A worker's memory, by kind.");
    for (kind, bytes) in [
        ("limit", memory.limit_bytes),
        ("used", memory.used_bytes),
        ("peak", memory.peak_bytes),
        ("planned_peak", memory.planned_peak_bytes),
        ("free", memory.free_bytes),
        ("weights", memory.weights_bytes),
        ("kv_cache", memory.kv_cache_bytes),
        ("offloaded", memory.offloaded_bytes),
        ("host_prefix_cache", memory.host_prefix_cache_bytes),
        ("images", memory.image_bytes),
        ("grammars", memory.grammar_bytes),
        ("host_resident", memory.host_resident_bytes),
    ] {
        gauge!(MEMORY, "worker" => worker.name.clone(), "kind" => kind).set(bytes as f64);
    }
}
