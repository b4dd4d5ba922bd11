//! What a model on a GPU keeps in the host's memory: offloaded layers, and per-layer embeddings.

use plimsoll_units::{Bytes, Pages, Tokens};

use crate::{
    CacheGroups, F32, HOST_STEP_TOKENS, Placement, Planner, StageDevice, StepLimits, peaks,
    plan::LEAST_GRAMMAR_MEMORY,
    share::LEAST_MARGIN,
    steps::streams_prompts,
    weights::{self, WeightSizes},
};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HostPlan {
    /// The layers with any part on the host. There are none if it has only per-layer embeddings.
    pub layers: usize,
    pub weights: Bytes,
    /// The offloaded layers' share of a page. A page has the same number on the host and the GPU.
    pub page_bytes: Bytes,
    /// One cell of each page exists twice while the KV cache is resized.
    spare_per_page: Bytes,
    /// A step's temporaries or those of loading, and a margin.
    reserve: Bytes,
}

impl HostPlan {
    /// Returns `None` if the host keeps nothing of the model.
    pub(crate) fn new(
        planner: &Planner,
        placement: &Placement,
        step: StepLimits,
        groups: &CacheGroups,
    ) -> Option<Self> {
        let Planner { model, target, .. } = *planner;
        let layers = placement.offloaded_layers();
        let has_table = target.on_gpu() && model.per_layer_embeddings.is_some();
        if layers == 0 && !has_table {
            return None;
        }
        let host = target.host();
        let sizes = WeightSizes {
            model,
            target: &host,
            device: StageDevice::Host,
        };
        let own_step = if streams_prompts(model, placement) {
            let tokens = step.tokens.min(Tokens(HOST_STEP_TOKENS));
            StepLimits { tokens, ..step }
        } else {
            step
        };
        // The host has a whole step's inputs in two types, and their sums.
        let of_step =
            peaks::workspace(model, &host, own_step) + F32 * 3 * model.hidden_size * step.tokens.0;
        // While two experts trade places, the host has both.
        let traded = model.experts().map(|experts| sizes.of_experts(experts, 1));
        let loading = weights::staging(model, &host) + traded.max().unwrap_or_default();
        let cell_bytes = target.dtype.size() * groups.cell_numbers();
        let page_bytes = cell_bytes * groups.cells_per_page(StageDevice::Host);
        let of_layers = sizes.held(placement);
        Some(Self {
            layers,
            weights: of_layers + weights::per_layer_table(model, target),
            page_bytes,
            spare_per_page: cell_bytes.min(page_bytes),
            reserve: of_step.max(loading) + LEAST_MARGIN.saturating_sub(LEAST_GRAMMAR_MEMORY),
        })
    }

    /// All that the host keeps, with a KV cache of this size.
    pub fn total(&self, pages: Pages) -> Bytes {
        self.weights + self.reserve + (self.page_bytes + self.spare_per_page) * pages.0
    }

    pub(super) fn pages_in(&self, memory: Bytes) -> Pages {
        let for_pages = memory.saturating_sub(self.total(Pages(0)));
        let per_page = self.page_bytes + self.spare_per_page;
        let pages = for_pages.0.checked_div(per_page.0).unwrap_or(u64::MAX);
        Pages(pages as usize)
    }
}
