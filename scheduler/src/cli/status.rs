//! `plimsoll status`

use anyhow::Result;
use clap::{Args, builder::BoolishValueParser};
use plimsoll_proto::v1::{GetStatusResponse, Memory, ModelStatus, WorkerModel, WorkerStatus};
use plimsoll_units::Bytes;

use super::client::{self, Connection};

#[derive(Args)]
pub struct Status {
    /// Print the JSON of GET /status
    #[arg(long, env = "PLIMSOLL_JSON", value_parser = BoolishValueParser::new())]
    json: bool,

    #[command(flatten)]
    connection: Connection,
}

impl Status {
    pub async fn run(self) -> Result<()> {
        let mut client = self.connection.open().await?;
        let status = client::status(&mut client).await?;
        let text = if self.json {
            serde_json::to_string_pretty(&status)?
        } else {
            describe(&status)
        };
        Ok(client::print(&(text + "\n"))?)
    }
}

fn describe(status: &GetStatusResponse) -> String {
    let mut summary = Vec::new();
    if !status.ready {
        let state = if status.draining {
            "The scheduler is draining"
        } else {
            "No worker is ready"
        };
        summary.push(state.to_owned());
    }
    summary.extend(status.models.iter().map(describe_model));
    summary.extend(
        status
            .bottlenecks
            .iter()
            .map(|sentence| format!("Bottleneck: {sentence}")),
    );
    let mut paragraphs = vec![summary.join("\n")];
    paragraphs.extend(status.workers.iter().map(describe_worker));
    paragraphs.join("\n\n")
}

fn describe_model(model: &ModelStatus) -> String {
    let name = &model.name;
    if !model.problem.is_empty() {
        return format!("{name}: cannot be served: {}", model.problem);
    }
    if !model.parent.is_empty() {
        return format!("{name}: an adapter of {}", model.parent);
    }
    let no_worker = if model.workers_ready == 0 {
        ", and no worker is ready"
    } else {
        ""
    };
    format!(
        "{name}: {} running, {} waiting{no_worker}",
        model.requests_running, model.requests_waiting
    )
}

fn model_line(model: &WorkerModel) -> String {
    let details = match model.state.as_str() {
        "failed" => model.problem.clone(),
        _ => format!(
            "weights {}, KV cache {}, {} running, {} load(s), context {}",
            Bytes(model.weights_bytes),
            Bytes(model.kv_cache_bytes),
            model.requests_running,
            model.loads,
            model.max_context_tokens
        ),
    };
    format!("  {:<8}  {}: {details}", model.state, model.name)
}

fn describe_worker(worker: &WorkerStatus) -> String {
    let name = &worker.name;
    let running = worker.requests_running;
    if worker.draining {
        return format!("worker {name}: draining, with {running} running");
    }
    if !worker.ready {
        return format!("worker {name}: not ready: {}", worker.problem);
    }

    let memory = worker.memory.unwrap_or_default();
    let mut lines = vec![heading(worker), memory_line(&memory), kv_cache_line(worker)];
    lines.push(format!(
        "  requests  {running} running, {} accepted, {} preemptions, {} recoveries",
        worker.requests_accepted, worker.preemptions, worker.oom_recoveries
    ));
    if worker.models.len() > 1 {
        lines.extend(worker.models.iter().map(model_line));
    }
    if worker.offloaded_layers > 0 {
        lines.push(format!(
            "  offload   {} of {} layers run on the CPU{}, in {} of host memory; planned {}",
            worker.offloaded_layers,
            worker.layers,
            offloaded_parts(worker),
            Bytes(memory.offloaded_bytes),
            Bytes(memory.offloaded_planned_peak_bytes)
        ));
    }
    if worker.offloaded_experts > 0 {
        lines.push(format!(
            "  experts   {} are on the CPU; those on the card had {:.0}% of the recent reads",
            worker.offloaded_experts,
            100.0 * worker.expert_hit_rate
        ));
    }
    if memory.image_limit_bytes > 0 {
        lines.push(format!(
            "  images    {}  {} of {} of host memory; {} tiles encoded",
            bar(memory.image_bytes, memory.image_limit_bytes),
            Bytes(memory.image_bytes),
            Bytes(memory.image_limit_bytes),
            worker.tiles_encoded
        ));
    }
    // A worker of the previous release reports neither of these.
    if memory.grammar_bytes > 0 {
        lines.push(format!(
            "  grammars  {}  {} of {} of host memory",
            bar(memory.grammar_bytes, memory.grammar_limit_bytes),
            Bytes(memory.grammar_bytes),
            Bytes(memory.grammar_limit_bytes)
        ));
    }
    if memory.host_resident_bytes > 0 {
        lines.push(format!(
            "  host      the process holds {}; planned {}",
            Bytes(memory.host_resident_bytes),
            Bytes(memory.host_planned_peak_bytes)
        ));
    }
    lines.join("\n")
}

fn offloaded_parts(worker: &WorkerStatus) -> String {
    // A worker of the previous release offloads only whole layers, and reports no host memory.
    if worker
        .memory
        .is_none_or(|memory| memory.host_resident_bytes == 0)
    {
        return String::new();
    }
    match worker.wholly_offloaded_layers {
        0 if worker.offloaded_experts > 0 => " (in part)".to_owned(),
        0 => " (their feed-forward part)".to_owned(),
        whole => format!(" ({whole} wholly, and the feed-forward part of the others)"),
    }
}

fn heading(worker: &WorkerStatus) -> String {
    if worker.models.len() > 1 {
        return format!(
            "worker {}: {} models on {}, backend {}, pid {}",
            worker.name,
            worker.models.len(),
            worker.device,
            worker.backend,
            worker.pid
        );
    }
    let precision = if worker.quantization.is_empty() {
        worker.dtype.clone()
    } else {
        format!("{} in {}", worker.quantization, worker.dtype)
    };
    format!(
        "worker {}: {} on {}, {precision}, backend {}, pid {}",
        worker.name, worker.model, worker.device, worker.backend, worker.pid
    )
}

fn memory_line(memory: &Memory) -> String {
    let mut line = format!(
        "  memory    {}  {} of {}; peak {}, planned {}",
        bar(memory.used_bytes, memory.limit_bytes),
        Bytes(memory.used_bytes),
        Bytes(memory.limit_bytes),
        Bytes(memory.peak_bytes),
        Bytes(memory.planned_peak_bytes)
    );
    if memory.weights_bytes == 0 {
        line += "; weights unloaded";
    }
    line
}

fn kv_cache_line(worker: &WorkerStatus) -> String {
    let used = worker.kv_cache_used_tokens;
    let size = worker.kv_cache_tokens;
    let available = worker.kv_cache_available_tokens;
    let mut line = format!(
        "  KV cache  {}  {used} of {size} tokens, {} more cached",
        bar(used, size),
        worker.prefix_cache_tokens
    );
    if worker.models.len() <= 1 {
        line += &format!("; context {}", worker.max_context_tokens);
    }
    if worker.host_prefix_cache_tokens > 0 {
        line += &format!("; {} cached on the host", worker.host_prefix_cache_tokens);
    }
    if available < size {
        line += &format!("; another process leaves room for {available}");
    }
    line
}

fn bar(part: u64, whole: u64) -> String {
    const WIDTH: usize = 20;
    let fraction = part as f64 / whole.max(1) as f64;
    let filled = ((fraction * WIDTH as f64).ceil() as usize).min(WIDTH);
    "█".repeat(filled) + &"░".repeat(WIDTH - filled)
}
