//! The workspace of the cuda backend: named buffers that are allocated once for a step size.
//!
//! The worker allocates exactly these sizes, and its kernels write nowhere else, so the plan cannot
//! drift from the code.

use plimsoll_kernels::{KernelGroup, routing::RoutingShape, sizes::*};
use plimsoll_model::{
    ResolvedModel,
    config::{Experts, Heads, Layer, Linear},
    format::ColumnTransform,
};
use plimsoll_units::Bytes;

use crate::{CacheGroups, F32, Placement, Planner, StepLimits, Target, needs_libtorch};

/// A prompt of more tokens than this is multiplied by cuBLAS, which is faster once arithmetic is
/// the limit.
pub const MAX_MATMUL_KERNEL_TOKENS: usize = 64;
/// The length of the table through which kernels find the KV cache's slabs.
pub const MAX_SLABS: usize = 1 << 16;

/// The packet holds this many penalised tokens for every sequence. A step with more is sampled in
/// several rounds.
const USUAL_EDITS: usize = 256;
/// A prompt's packed weights are unpacked in pieces, of this many weights for each token that a
/// step may hold.
const UNPACKED_WEIGHTS_PER_TOKEN: usize = 8192;
/// An estimate of the driver's memory for one kernel of a graph. A worker measures it as it starts.
const GRAPH_NODE: Bytes = Bytes(4 << 10);
/// Embeddings, per-layer inputs, the head with its norm and its cap, and sampling.
const MOST_KERNELS_BESIDES_LAYERS: usize = 8;
/// libtorch rounds every allocation up to this.
const ALLOCATION_UNIT: u64 = 512;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Buffers {
    /// The residual stream, in f32.
    pub residual: Bytes,
    /// The input of each matmul in turn, and at the end the sampler's scratch.
    pub input: Bytes,
    /// An input that its producer could not arrange for a packed matrix.
    pub arranged: Bytes,
    /// The output of each matmul in turn, of which the last is the logits.
    pub output: Bytes,
    /// Attention's results for the tokens whose context is not split, or a gated delta net's
    /// convolved heads.
    pub attended: Bytes,
    /// Attention's results for each split.
    pub partials: Bytes,
    /// The logarithm of each split's total weight.
    pub log_sums: Bytes,
    /// A piece of a packed matrix, unpacked for cuBLAS.
    pub unpacked: Bytes,
    pub router_logits: Bytes,
    /// Each token's choice of experts, and the routed rows in their order.
    pub routing: Bytes,
    /// The input of each grouped matmul in turn, with a row for each choice.
    pub routed_input: Bytes,
    pub routed_output: Bytes,
    /// Each token's input for each layer, in f32.
    pub per_layer_inputs: Bytes,
    /// All that the host says of a step: tokens, attention's tasks, block tables and sampling
    /// settings.
    pub packet: Bytes,
    /// The sampled tokens, with their log-probabilities.
    pub results: Bytes,
    pub slab_table: Bytes,
}

impl Buffers {
    pub fn new(model: &ResolvedModel, target: &Target, step: StepLimits) -> Self {
        let tokens = step.tokens.0;
        let number = target.dtype.size();
        let query_width = model.max_over_heads(Heads::query_width);
        let query_heads = model.max_over_heads(|heads| heads.query);
        let inputs = model.dense_linears().map(|linear| linear.inputs);
        let widest_input = inputs.max().unwrap_or_default();
        let outputs = model.dense_linears().map(Linear::outputs);
        let widest_output = outputs.max().unwrap_or_default();

        let arranged_width = match model.format.column_transform() {
            ColumnTransform::None => 0,
            // Libtorch and adapters read an input as it is, so its producer cannot arrange it.
            _ if needs_libtorch(model, target) || model.has_adapters() => widest_input,
            // `--quantize` leaves a part of a gated delta net's input projection as floats.
            ColumnTransform::Mix if model.delta_heads().is_some() => model.hidden_size,
            ColumnTransform::Mix => 0,
            // Modules that share the normalised stream may each have their own order of columns.
            ColumnTransform::Reorder => model.hidden_size,
        };
        let conv_width = model.delta_heads().map_or(0, |heads| heads.conv_width());
        let over_experts = |measure: &dyn Fn(&Experts) -> usize| {
            model.experts().map(measure).max().unwrap_or_default()
        };
        let routed = |width: &dyn Fn(&Linear) -> usize| {
            let numbers = |experts: &Experts| {
                let [gate_up, down] = experts.first().linears().map(width);
                gate_up.max(down) * experts.router.top_k
            };
            number * over_experts(&numbers) * tokens
        };
        let per_layer = model.per_layer_embeddings.as_ref();
        let per_layer_width = per_layer.map_or(0, |embeddings| embeddings.table.inputs);
        let sampler_scratch = F32 * model.num_logits() * step.sequences.min(SAMPLER_BLOCKS);
        let logits = number * model.num_logits() * step.sequences;
        Self {
            residual: F32 * model.hidden_size * tokens,
            input: (number * widest_input * tokens).max(sampler_scratch),
            arranged: number * arranged_width * tokens,
            output: (number * widest_output * tokens).max(logits),
            attended: number * query_width.max(conv_width) * tokens,
            partials: F32 * query_width * split_capacity(step.sequences),
            log_sums: F32 * query_heads * split_capacity(step.sequences),
            unpacked: if uses_cublas(target, step) {
                number * unpacked_weights(model, step)
            } else {
                Bytes(0)
            },
            router_logits: number
                * over_experts(&|experts| experts.router.linear.outputs())
                * tokens,
            routing: F32 * over_experts(&|experts| routing_shape(experts, tokens).words()),
            routed_input: routed(&|linear| linear.inputs),
            routed_output: routed(&Linear::outputs),
            per_layer_inputs: F32 * per_layer_width * tokens,
            packet: F32 * packet_words(model, target, step),
            results: F32 * RESULT_WORDS * step.sequences,
            slab_table: Bytes(8) * MAX_SLABS,
        }
    }

    pub fn total(&self) -> Bytes {
        let Self {
            residual,
            input,
            arranged,
            output,
            attended,
            partials,
            log_sums,
            unpacked,
            router_logits,
            routing,
            routed_input,
            routed_output,
            per_layer_inputs,
            packet,
            results,
            slab_table,
        } = *self;
        [
            residual,
            input,
            arranged,
            output,
            attended,
            partials,
            log_sums,
            unpacked,
            router_logits,
            routing,
            routed_input,
            routed_output,
            per_layer_inputs,
            packet,
            results,
            slab_table,
        ]
        .into_iter()
        .map(allocated_size)
        .sum()
    }
}

fn routing_shape(experts: &Experts, tokens: usize) -> RoutingShape {
    RoutingShape {
        tokens,
        top_k: experts.router.top_k,
        experts: experts.routed.len(),
    }
}

fn allocated_size(bytes: Bytes) -> Bytes {
    let rounded = bytes.0.checked_next_multiple_of(ALLOCATION_UNIT);
    Bytes(rounded.unwrap_or(u64::MAX))
}

pub(crate) fn uses_cublas(target: &Target, step: StepLimits) -> bool {
    step.tokens.0 > MAX_MATMUL_KERNEL_TOKENS || !target.runs(KernelGroup::Matmul)
}

/// The splits that a step with room for this many sequences may have, over all its tokens.
pub fn split_capacity(sequences: usize) -> usize {
    (64 * sequences).min(512)
}

/// The attention tasks of a decode step, if each of its rows has at most this many splits in all.
pub fn decode_task_capacity(query_group: usize, rows: usize, splits: usize) -> usize {
    (rows + splits).min(rows * MAX_SEQUENCE_SPLITS) * query_group.div_ceil(TASK_QUERIES)
}

/// The numbers of rows for which a decode step has a CUDA graph. A step is padded to the next of
/// them.
pub fn graph_sizes(sequences: usize) -> impl Iterator<Item = usize> {
    let sizes = [1, 2, 4, 8, 16, 32].into_iter().chain((64..).step_by(64));
    sizes
        .take_while(move |&rows| rows < sequences)
        .chain([sequences])
}

/// What the graphs of a step size take outside libtorch's allocator.
pub(crate) fn graph_memory(planner: &Planner, placement: &Placement, step: StepLimits) -> Bytes {
    let model = planner.model;
    if !planner.target.uses_graphs(model, placement) {
        return Bytes(0);
    }
    let of_layers: usize = model.layers.iter().map(decode_kernels).sum();
    let kernels = of_layers + MOST_KERNELS_BESIDES_LAYERS;
    let estimate = GRAPH_NODE * kernels * graph_sizes(step.sequences).count();
    estimate.max(planner.measured.graphs)
}

/// The kernels that a layer adds to a decode step, if each of its matmuls is one.
pub fn decode_kernels(layer: &Layer) -> usize {
    // Either mixer is a norm, two matmuls, and three kernels between those.
    const MIXER: usize = 6;
    // An MLP is a norm, two matmuls and an activation, and so is the part for per-layer inputs.
    const MLP: usize = 4;
    // Routed experts add the router's matmul, the routing, the sort, the gathering and the sum.
    const ROUTING: usize = 5;
    let mut kernels = MIXER + MLP;
    // A quantised KV cache is stored by a kernel of its own.
    let attention = layer.attention();
    if attention.is_some_and(|attention| attention.heads.cache_bits.is_some()) {
        kernels += 1;
    }
    if let Some(experts) = layer.experts() {
        kernels += ROUTING;
        kernels += experts.router.norm.iter().count();
        kernels += MLP * experts.shared.iter().count();
    }
    kernels + MLP * layer.per_layer_input.iter().count()
}

fn unpacked_weights(model: &ResolvedModel, step: StepLimits) -> usize {
    let piece = |linear: &Linear| {
        let rows =
            (UNPACKED_WEIGHTS_PER_TOKEN * step.tokens.0 / linear.inputs).clamp(1, linear.outputs());
        rows.next_multiple_of(KERNEL_TILE_ROWS) * linear.inputs
    };
    let linears = model.dense_linears().chain(model.output_matrix());
    linears
        .filter(|linear| linear.is_packed())
        .map(piece)
        .max()
        .unwrap_or_default()
}

fn packet_words(model: &ResolvedModel, target: &Target, step: StepLimits) -> usize {
    let StepLimits { tokens, sequences } = step;
    let groups = CacheGroups::of_whole(model, target.dtype);
    let query_group = model.max_over_heads(Heads::group);
    let prefill_tasks = (tokens.0 * query_group).div_ceil(TASK_QUERIES);
    let tasks =
        prefill_tasks + decode_task_capacity(query_group, sequences, split_capacity(sequences));
    // A sequence's block tables and the pages of its state are the pages that it holds.
    let page_lists = groups.cost().pages_for(target.wanted_context(model)).0;
    let mask = model.num_logits().div_ceil(32);
    // The 1 is the index of the sequence's logit row in the residual stream.
    let sampling = 1 + REQUEST_WORDS + mask + EDIT_WORDS * USUAL_EDITS;
    let per_sequence = RUN_WORDS + page_lists + sampling;
    // One sequence may edit every logit.
    let most_edits = EDIT_WORDS * model.num_logits();
    let per_group = ROW_WORDS * tokens.0 + TASK_WORDS * tasks;
    per_group * groups.num_groups() + per_sequence * sequences + most_edits
}
