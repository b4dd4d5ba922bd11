//! The part of `plimsoll plan` that shows where the weights are at each length of context.

use plimsoll_model::ResolvedModel;
use plimsoll_plan::{Placement, StageDevice, Target, WorkerPlan, reads_per_token};
use plimsoll_units::{Bytes, Tokens};
use serde_json::{Value, json};

const SHORT_CONTEXT: Tokens = Tokens(512);

/// A worker that runs one sequence of some length.
pub struct AtContext {
    context: Tokens,
    placement: Placement,
    gpu_weights: Bytes,
    host_weights: Bytes,
    gpu_reads: Bytes,
    host_reads: Bytes,
}

/// At a short, a middling and the longest context, as far as those differ.
pub fn at_contexts(model: &ResolvedModel, target: &Target, plans: &WorkerPlan) -> Vec<AtContext> {
    let longest = plans.max_context();
    let short = SHORT_CONTEXT.min(longest);
    let mut contexts = vec![short, (longest / 4).max(short), longest];
    contexts.dedup();
    let at_context = |context| {
        let plan = plans.for_context(context);
        let reads = |device| reads_per_token(model, target, &plan.placement, device, context);
        AtContext {
            context,
            placement: plan.placement.clone(),
            gpu_weights: plan.weights,
            host_weights: plan.host.as_ref().map_or(Bytes(0), |host| host.weights),
            gpu_reads: plan.placement.devices().map(reads).sum(),
            host_reads: reads(StageDevice::Host),
        }
    };
    contexts.into_iter().map(at_context).collect()
}

/// There are no lines if the weights never leave the GPU for a context.
pub fn describe(rows: &[AtContext]) -> Vec<String> {
    if rows.iter().all(|row| row.placement.offloaded_layers() == 0) {
        return Vec::new();
    }
    let mut lines = vec![
        "\nUnless it is given --offload never, `plimsoll serve` moves weights to the host while a"
            .to_owned(),
        "sequence needs their room. What a token reads there is much slower.\n".to_owned(),
        "                          Weights           A token reads".to_owned(),
        "  Context         GPU        host         GPU        host  On the host".to_owned(),
    ];
    for row in rows {
        lines.push(format!(
            "  {:>7}  {:>10}  {:>10}  {:>10}  {:>10}  {}",
            row.context.0,
            row.gpu_weights,
            row.host_weights,
            row.gpu_reads,
            row.host_reads,
            row.placement
        ));
    }
    lines
}

impl AtContext {
    pub fn json(&self) -> Value {
        json!({
            "context_tokens": self.context.0,
            "offloaded_layers": self.placement.offloaded_layers(),
            "wholly_offloaded_layers": self.placement.whole_layers_on_host(),
            "offloaded_experts": self.placement.offloaded_experts(),
            "gpu_weights_bytes": self.gpu_weights.0,
            "host_weights_bytes": self.host_weights.0,
            "gpu_read_bytes_per_token": self.gpu_reads.0,
            "host_read_bytes_per_token": self.host_reads.0,
        })
    }
}
