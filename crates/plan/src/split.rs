//! Divides a model's layers among several GPUs.

use plimsoll_model::ResolvedModel;

use crate::{
    DeviceMemory, Placement, StageDevice, Target,
    placement::most_layers_before_main,
    share::{ALLOCATOR_ROUNDING, LEAST_MARGIN},
    weights::WeightSizes,
};

/// A GPU that runs some of a model's first layers, before the main one runs the rest.
#[derive(Debug, Clone, Copy)]
pub struct OtherGpu {
    pub memory: DeviceMemory,
    pub layers: usize,
}

/// Gives each GPU layers in proportion to what it has free beside the embeddings and the head.
/// `gpus` starts with the main one, and the result has the others.
pub fn split_layers(
    model: &ResolvedModel,
    target: &Target,
    gpus: &[DeviceMemory],
) -> Result<Vec<OtherGpu>, String> {
    let num_layers = model.layers.len();
    let movable = most_layers_before_main(model);
    if gpus.len() > movable + 1 {
        return Err(format!(
            "the model's layers can be split over at most {} card(s), and there are {}",
            movable + 1,
            gpus.len()
        ));
    }
    let mut counts = vec![1; gpus.len()];
    counts[0] = num_layers - movable;

    let least_split = Placement::split(num_layers, &counts[1..]);
    let room_of = |index: usize| {
        let sizes = WeightSizes {
            model,
            target,
            device: StageDevice::Own(index),
        };
        let fixed = sizes.beside_layers(&least_split) + LEAST_MARGIN + ALLOCATOR_ROUNDING;
        gpus[index].free().saturating_sub(fixed)
    };
    let rooms: Vec<_> = (0..gpus.len()).map(room_of).collect();
    for _ in counts.iter().sum()..num_layers {
        let room_per_layer = |&index: &usize| rooms[index].0 / (counts[index] + 1) as u64;
        let roomiest = (0..gpus.len()).max_by_key(room_per_layer).unwrap_or(0);
        counts[roomiest] += 1;
    }
    let others = gpus.iter().zip(counts).skip(1);
    Ok(others
        .map(|(&memory, layers)| OtherGpu { memory, layers })
        .collect())
}
