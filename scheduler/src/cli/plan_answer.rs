//! What `plimsoll plan` says of one model, as text or as JSON.

use anyhow::{Error, Result};
use plimsoll_model::{Dtype, ResolvedModel};
use plimsoll_plan::{
    DeviceMemory, DoesNotFit, MemoryPlan, Planner, Processor, Target, Way, WorkerPlan,
    kv_bytes_per_sequence, kv_bytes_per_token, options::PlanOptions, split_layers, state_bytes,
};
use plimsoll_units::{Bytes, Tokens};
use serde_json::{Map, Value, json};

use super::placements::{self, AtContext};

const BAR_WIDTH: usize = 60;

/// A model, and the cards that it is to have to itself.
pub struct Question {
    pub name: String,
    pub model: ResolvedModel,
    pub options: PlanOptions,
    pub processor: Processor,
    pub memories: Vec<DeviceMemory>,
}

pub struct Answer {
    pub name: String,
    /// The plans of a worker with these flags, if it would start.
    pub plans: Option<WorkerPlan>,
    has_fixed_cache: bool,
    dtype: Dtype,
    quantization: Option<String>,
    parameters: usize,
    skips_towers: bool,
    layers: usize,
    /// The layers that a worker with these flags would start with on the CPU, in whole or in part.
    offloaded_layers: usize,
    /// The context that such a worker would offer, and where it would have its weights.
    offered_context: Tokens,
    placements: Vec<AtContext>,
    /// Changes that would make the model fit, or give it more context.
    ways: Vec<Way>,
    kv_bytes_per_token: Bytes,
    kv_bytes_per_sequence: Bytes,
    /// One copy of a sequence's recurrent state. `kv_bytes_per_sequence` counts two.
    state_bytes: Bytes,
    model_context: Tokens,
    /// What the GPU alone would hold with no `--context`, or with it if that is more.
    max_context: Tokens,
    /// The least memory with which a worker starts.
    needed: Bytes,
    /// The plan for the whole model on the GPU, or why there is none.
    outcome: Result<MemoryPlan, Box<DoesNotFit>>,
}

impl Question {
    pub fn answer(&self) -> Result<Answer> {
        let Self {
            model, memories, ..
        } = self;
        let target =
            Target::new(model, self.processor, Dtype::F16, &self.options).map_err(Error::msg)?;
        let planner = Planner {
            other_gpus: &split_layers(model, &target, memories).map_err(Error::msg)?,
            ..Planner::new(model, &target, memories[0])
        };
        let whole = planner.whole();
        let outcome = planner.plan(&whole);

        let any_context = Target {
            context: None,
            ..target.clone()
        };
        let without_context_flag = Planner {
            target: &any_context,
            ..planner
        };
        let without_context_flag = without_context_flag.plan(&whole);
        let plans = outcome.iter().chain(&without_context_flag);
        let max_context = plans.map(|plan| plan.max_context).max().unwrap_or_default();
        let plans = WorkerPlan::new(&planner).ok();
        let at_start = plans.as_ref().map(|plans| plans.for_context(Tokens(0)));
        let at_contexts = |plans| placements::at_contexts(model, &target, plans);
        Ok(Answer {
            name: self.name.clone(),
            has_fixed_cache: self.options.kv_cache_tokens.is_some(),
            dtype: target.dtype,
            quantization: model.quantization(),
            parameters: model.parameters(),
            skips_towers: model.skips_towers,
            layers: model.layers.len(),
            offloaded_layers: at_start.map_or(0, MemoryPlan::offloaded_layers),
            offered_context: plans.as_ref().map_or(Tokens(0), WorkerPlan::max_context),
            placements: plans.iter().flat_map(at_contexts).collect(),
            ways: planner.ways(),
            kv_bytes_per_token: kv_bytes_per_token(model, target.dtype),
            kv_bytes_per_sequence: kv_bytes_per_sequence(model, target.dtype),
            state_bytes: state_bytes(model),
            model_context: model.max_positions,
            max_context,
            needed: planner.least_memory(),
            outcome,
            plans,
        })
    }
}

impl Answer {
    pub fn text(&self) -> String {
        let Answer {
            dtype,
            model_context,
            max_context,
            needed,
            ..
        } = self;
        let needed = needed.rounded_up();
        let plan = self.plan();
        let verdict = if self.outcome.is_ok() {
            "fits"
        } else {
            "does not fit"
        };
        let limit = plan.memory.limit;
        let precision = self.quantization.clone().unwrap_or(dtype.to_string());
        let mut lines = vec![
            self.outlook(),
            format!(
                "With all its weights on the card, {} in {precision} {verdict} in {limit}.",
                self.name
            ),
            String::new(),
        ];
        lines.extend(chart(plan));
        lines.push(String::new());
        if plan.shares.len() > 1 {
            let cards = plan.shares.iter().zip(plan.placement.layers_per_device());
            let parts: Vec<_> = cards
                .map(|(card, layers)| format!("{layers} in {}", card.memory.limit))
                .collect();
            lines.push(format!("Layers           {}", parts.join(", ")));
        }
        match &self.outcome {
            Ok(plan) => {
                let step = plan.step();
                let on_host = match plan.host {
                    Some(_) => "per-layer embeddings and grammars",
                    None => "images and grammars",
                };
                lines.extend([
                    format!(
                        "Longest context  {max_context}; the model allows {}",
                        model_context.0
                    ),
                    format!(
                        "Streams at once  {} of {}, and up to {} shorter ones",
                        plan.streams(),
                        plan.max_context,
                        plan.streams_of(Tokens(1))
                    ),
                    format!("KV cache         {}", self.kv_cache()),
                    format!("Step             up to {}", step.tokens),
                    format!("Least memory     {needed}"),
                    format!("Host memory      up to {} for {on_host}", plan.host_peak()),
                ]);
                let longest = plan.longest_possible().min(*model_context);
                if longest > *max_context && !self.has_fixed_cache {
                    lines.push(format!(
                        "\n--context {} also fits, with shorter steps and fewer streams.",
                        longest.0
                    ));
                }
                if !self.ways.is_empty() {
                    lines.push("\nIt would have a longer context with:".to_owned());
                    lines.extend(self.ways.iter().map(|way| self.describe(way)));
                }
            }
            Err(refusal) => {
                lines.push(format!(
                    "It needs {needed} with a context of {}. It would fit with:",
                    plan.max_context
                ));
                lines.extend(self.ways.iter().map(|way| self.describe(way)));
                lines.extend(refusal.remedies().last().map(|more| format!("  {more}")));
            }
        }
        if self.skips_towers {
            let note = "\nOnly the model's text is served, so its towers for images or sound take \
                        no memory.";
            lines.push(note.to_owned());
        }
        lines.extend(placements::describe(&self.placements));
        lines.join("\n")
    }

    /// What `plimsoll serve` will do with the model.
    pub fn outlook(&self) -> String {
        let name = &self.name;
        let Some(plans) = &self.plans else {
            return format!("`plimsoll serve` will refuse {name}.");
        };
        let start = plans.for_context(Tokens(0));
        let offload = if start.offloaded_layers() > 0 {
            format!(", and slowly: the CPU has {}", start.placement)
        } else if plans.promise().placement != start.placement {
            let longest = start.cache_cost.longest_sequence(start.pages);
            format!(", and moves weights to the CPU for a sequence of over {longest}")
        } else {
            String::new()
        };
        format!(
            "`plimsoll serve` will run {name} with a context of {}{offload}.",
            self.offered_context
        )
    }

    fn plan(&self) -> &MemoryPlan {
        self.outcome
            .as_ref()
            .unwrap_or_else(|refusal| &refusal.leanest)
    }

    fn kv_cache(&self) -> String {
        let plan = self.plan();
        let tokens = plan.kv_cache_tokens();
        let per_token = self.kv_bytes_per_token;
        let per_sequence = self.kv_bytes_per_sequence;
        match (per_token, per_sequence) {
            (_, Bytes(0)) => format!("up to {tokens}, at {per_token} each"),
            (Bytes(0), _) => {
                format!("up to {tokens}, and a stream holds at most {per_sequence} of it")
            }
            _ => format!(
                "up to {} of one stream, at {per_token} each and at most {per_sequence} more for \
                 the stream",
                plan.cache_cost.longest_sequence(plan.pages)
            ),
        }
    }

    fn describe(&self, Way { flags, plan }: &Way) -> String {
        let offloading = plan.host.as_ref().filter(|host| host.layers > 0);
        let host = offloading.map(|host| {
            let memory = host.total(plan.pages).rounded_up();
            format!(
                "; {} of {} layers on the CPU, in up to {memory} of host memory",
                host.layers, self.layers
            )
        });
        format!(
            "  {flags:<22} {} of weights, and a context of {}{}",
            plan.weights,
            plan.max_context,
            host.unwrap_or_default()
        )
    }

    pub fn json(&self) -> Value {
        let plan = self.plan();
        let fits = self.outcome.is_ok();
        let mut fields = Map::new();
        fields.insert("fits".to_owned(), fits.into());
        for (name, bytes) in plan.parts() {
            let key = format!("{}_bytes", name.to_lowercase().replace(' ', "_"));
            fields.insert(key, bytes.0.into());
        }
        let remedies = match &self.outcome {
            Ok(_) => Vec::new(),
            Err(refusal) => refusal.remedies(),
        };
        let rest = [
            ("limit_bytes", json!(plan.memory.limit.0)),
            ("needed_bytes", json!(self.needed.0)),
            ("dtype", json!(self.dtype.to_string())),
            ("kv_bytes_per_token", json!(self.kv_bytes_per_token.0)),
            ("kv_bytes_per_sequence", json!(self.kv_bytes_per_sequence.0)),
            ("state_bytes", json!(self.state_bytes.0)),
            ("parameters", json!(self.parameters)),
            ("max_context_tokens", json!(self.max_context.0)),
            ("offered_context_tokens", json!(self.offered_context.0)),
            (
                "placements",
                self.placements.iter().map(AtContext::json).collect(),
            ),
            ("context_tokens", json!(plan.max_context.0)),
            ("streams", json!(if fits { plan.streams() } else { 0 })),
            ("step_tokens", json!(plan.step().tokens.0)),
            ("remedies", json!(remedies)),
            ("quantization", json!(self.quantization)),
            ("layers", json!(self.layers)),
            ("layers_per_gpu", json!(plan.placement.layers_per_device())),
            ("offloaded_layers", json!(self.offloaded_layers)),
            ("host_planned_peak_bytes", json!(plan.host_peak().0)),
            ("ways", self.ways.iter().map(way_json).collect()),
        ];
        fields.extend(rest.map(|(name, value)| (name.to_owned(), value)));
        fields.into()
    }
}

fn way_json(Way { flags, plan }: &Way) -> Value {
    json!({
        "flags": flags,
        "weights_bytes": plan.weights.0,
        "max_context_tokens": plan.max_context.0,
        "offloaded_layers": plan.offloaded_layers(),
        "host_bytes": plan.host_total().0,
        "host_planned_peak_bytes": plan.host_peak().0,
    })
}

/// One row for each part, starting where the one before it ends, with a line at the limit.
fn chart(plan: &MemoryPlan) -> Vec<String> {
    let limit = plan.memory.limit;
    let total = plan.total();
    let column =
        |bytes: Bytes| (bytes.0 as f64 / limit.max(total).0 as f64 * BAR_WIDTH as f64) as usize;
    let mut parts = plan.parts();
    let unused = limit.saturating_sub(total);
    if unused >= Bytes::mib(1) {
        parts.push(("unused", unused));
    }

    let mut rows = Vec::new();
    let mut start = Bytes(0);
    for (name, bytes) in parts {
        let end = start + bytes;
        let first_column = column(start).min(BAR_WIDTH - 1);
        let filled = first_column..column(end).max(first_column + 1);
        let ink = if name == "unused" { '░' } else { '█' };
        let mut bar: Vec<char> = (0..BAR_WIDTH)
            .map(|at| if filled.contains(&at) { ink } else { ' ' })
            .collect();
        bar.insert(column(limit), '│');
        let bar = String::from_iter(bar);
        rows.push(format!("  {name:<9} {bytes:>10}  {}", bar.trim_end()));
        start = end;
    }
    rows
}
