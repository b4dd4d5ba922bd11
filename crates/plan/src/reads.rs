//! What decoding one token reads from memory, which is what bounds its speed.

use plimsoll_model::{ResolvedModel, config::Mixer};
use plimsoll_units::{Bytes, Tokens};

use crate::{
    Placement, StageDevice, Target, cache_groups::cached_head_bytes, kv_bytes::state_of_layer,
    weights::WeightSizes,
};

/// The weights, keys, values and recurrent state that one token reads on one device, at the end of
/// a sequence of this length.
pub fn reads_per_token(
    model: &ResolvedModel,
    target: &Target,
    placement: &Placement,
    device: StageDevice,
    context: Tokens,
) -> Bytes {
    let own_target = match device {
        StageDevice::Own(_) => target.clone(),
        StageDevice::Host => target.host(),
    };
    let weights = WeightSizes {
        model,
        target: &own_target,
        device,
    };
    let cache_of_layer = |index: usize| match &model.layers[index].mixer {
        Mixer::Attention(attention) => {
            let heads = attention.heads;
            let seen = heads.window.unwrap_or(usize::MAX).min(context.0);
            cached_head_bytes(heads, target.dtype) * 2 * heads.kv * seen
        }
        Mixer::GatedDeltaNet(net) => state_of_layer(net),
    };
    let cache: Bytes = placement.layers_on(device).map(cache_of_layer).sum();
    weights.read_per_token(placement) + cache
}
