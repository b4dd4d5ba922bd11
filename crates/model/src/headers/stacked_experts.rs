//! A checkpoint may have one tensor for all of a layer's experts, whose first axis is the expert.
//! Each expert's part is contiguous, so it can be given the name that it has in other checkpoints.

use std::collections::BTreeMap;

use super::StoredTensor;
use crate::config::{MAX_EXPERTS, ModelSpec};

/// What follows a projection's name in a stacked tensor, and what follows it in one expert's.
const SUFFIXES: [(&str, &str); 5] = [
    ("", ".weight"),
    ("_bias", ".bias"),
    ("_blocks", ".blocks"),
    ("_scales", ".scales"),
    ("_scale_inv", ".weight_scale_inv"),
];

/// Replaces each stacked tensor with its experts' parts.
pub(super) fn unstack(tensors: &mut BTreeMap<String, StoredTensor>, spec: &ModelSpec) {
    for (index, layer) in spec.layers.iter().enumerate() {
        let Some(experts) = layer.experts() else {
            continue;
        };
        // Gates and up projections that are two modules are the two halves of an expert's part.
        let gate_up: &[_] = match experts.first().gate_up_proj.modules.len() {
            1 => &["gate_up_proj"],
            _ => &["gate_proj", "up_proj"],
        };
        for block in ["mlp.experts", "experts"] {
            let prefix = format!("layers.{index}.{block}");
            unstack_projection(tensors, &prefix, "gate_up_proj", gate_up);
            unstack_projection(tensors, &prefix, "down_proj", &["down_proj"]);
        }
    }
}

fn unstack_projection(
    tensors: &mut BTreeMap<String, StoredTensor>,
    prefix: &str,
    projection: &str,
    modules: &[&str],
) {
    for (stacked_suffix, suffix) in SUFFIXES {
        let Some(stacked) = tensors.remove(&format!("{prefix}.{projection}{stacked_suffix}"))
        else {
            continue;
        };
        // The check of the checkpoint names what is missing if the tensor has another form.
        let [num_experts @ 1..=MAX_EXPERTS, rows, ..] = stacked.shape[..] else {
            continue;
        };
        if !rows.is_multiple_of(modules.len()) {
            continue;
        }
        let rows_each = rows / modules.len();
        for expert in 0..num_experts {
            let own = stacked.expert(expert);
            for (index, module) in modules.iter().enumerate() {
                let part = own.narrowed(index * rows_each..(index + 1) * rows_each);
                tensors.insert(format!("{prefix}.{expert}.{module}{suffix}"), part);
            }
        }
    }
}
