//! Says which of a model's GGUF files would fit.

use plimsoll_model::{Dtype, ResolvedModel, gguf::Choices};

use crate::{DeviceMemory, Planner, Processor, Target, options::PlanOptions};

/// Gives each choice its verdict. Weights take what their file does, and the rest of the plan is
/// taken to be the same for every file.
pub fn judge_choices(
    choices: &mut Choices,
    processor: Processor,
    devices: &[DeviceMemory],
    options: &PlanOptions,
) {
    let Some((spec, sample_size)) = &choices.sample else {
        return;
    };
    let Some(memory) = devices.iter().copied().reduce(DeviceMemory::with) else {
        return;
    };
    let model = ResolvedModel::from_config(spec.clone());
    let Ok(target) = Target::new(&model, processor, Dtype::F16, options) else {
        return;
    };
    let needed = Planner::new(&model, &target, memory).least_memory();
    let beside_weights = needed.saturating_sub(*sample_size);
    for choice in &mut choices.choices {
        choice.fits = choice
            .size
            .map(|size| size + beside_weights <= memory.available);
    }
}
