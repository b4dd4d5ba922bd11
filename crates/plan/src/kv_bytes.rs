//! What a token and a sequence take of the KV cache, before any rounding to pages.

use plimsoll_model::{
    Dtype,
    config::{GatedDeltaNet, Heads, Layer, ModelSpec},
};
use plimsoll_units::{Bytes, CacheSpec, PageSize};

use crate::{F32, cache_groups::cached_head_bytes};

/// What each token adds to the KV cache, in the layers whose cache grows without limit.
pub fn kv_bytes_per_token(model: &ModelSpec, dtype: Dtype) -> Bytes {
    let heads = model.attentions().map(|attention| attention.heads);
    let growing = heads.filter(|heads| heads.cache_spec() == CacheSpec::Full);
    let of_layers = growing.map(|heads| bytes_per_token(heads, dtype));
    if model.is_encoder() {
        // The layers take turns in the same memory.
        of_layers.max().unwrap_or_default()
    } else {
        of_layers.sum()
    }
}

/// The most that one sequence holds of the KV cache in the other layers: their sliding windows, and
/// two copies of their recurrent state.
pub fn kv_bytes_per_sequence(model: &ModelSpec, dtype: Dtype) -> Bytes {
    let page_size = PageSize::DEFAULT;
    let longest = page_size.pages_for(model.max_positions);
    let in_window = |heads: Heads| {
        let pages = heads.cache_spec().max_pages(page_size)?.min(longest);
        Some(bytes_per_token(heads, dtype) * page_size.tokens_in(pages).0)
    };
    let heads = model.attentions().map(|attention| attention.heads);
    heads.filter_map(in_window).sum::<Bytes>() + state_bytes(model) * 2
}

/// One copy of a sequence's recurrent state.
pub fn state_bytes(model: &ModelSpec) -> Bytes {
    let nets = model.layers.iter().filter_map(Layer::delta_net);
    nets.map(state_of_layer).sum()
}

pub(crate) fn state_of_layer(net: &GatedDeltaNet) -> Bytes {
    F32 * net.heads.key_dim * net.heads.state_rows()
}

fn bytes_per_token(heads: Heads, dtype: Dtype) -> Bytes {
    cached_head_bytes(heads, dtype) * 2 * heads.own_kv()
}
