//! All the plans of a worker whose weights move between its GPU and the host.

use plimsoll_units::{Bytes, Pages, Tokens};

use crate::{DoesNotFit, MemoryPlan, Planner, options::Offload};

/// A plan for each level of offload that the GPU and the host can hold, from the least offload on.
/// There is only one on the CPU, or with `--offload never`.
#[derive(Debug, Clone)]
pub struct WorkerPlan {
    levels: Vec<MemoryPlan>,
    /// The index of the plan that holds the longest context.
    promise: usize,
    /// The KV cache of the smallest working set.
    pub least_pages: Pages,
}

impl WorkerPlan {
    pub fn new(planner: &Planner) -> Result<Self, Box<DoesNotFit>> {
        let promise = planner.plan(&planner.place())?;
        let may_move = planner.target.on_gpu() && planner.target.offload == Offload::Auto;
        let mut placements = planner.whole().levels(planner.model);
        placements.retain(|placement| may_move && *placement != promise.placement);
        if planner.target.kv_cache.is_some() {
            // A KV cache of the size that was asked for always has its room.
            placements.retain(|placement| placement.level() > promise.placement.level());
        }
        let others = placements.iter();
        let mut levels: Vec<_> = others
            .filter_map(|placement| MemoryPlan::beside(&promise, planner, placement))
            .collect();

        // Weights leave for a context or for another process, and never for a larger batch.
        let promise_index =
            levels.partition_point(|own| own.placement.level() < promise.placement.level());
        let least_pages = promise.least_pages(planner.model);
        let context_pages = promise.cache_cost.pages_for(promise.max_context);
        levels.insert(promise_index, promise);
        let max_pages = levels[0].pages.max(context_pages);
        for plan in &mut levels {
            plan.pages = plan.pages.min(max_pages);
        }
        Ok(Self {
            levels,
            promise: promise_index,
            least_pages,
        })
    }

    pub fn levels(&self) -> &[MemoryPlan] {
        &self.levels
    }

    /// The plan for the longest context. Its budgets for images and grammars are those of them all.
    pub fn promise(&self) -> &MemoryPlan {
        &self.levels[self.promise]
    }

    /// The longest sequence that is sure to fit.
    pub fn max_context(&self) -> Tokens {
        self.promise().max_context
    }

    /// The pages of a sequence of that length.
    pub fn context_pages(&self) -> Pages {
        self.promise().cache_cost.pages_for(self.max_context())
    }

    /// The most that the KV cache may grow to.
    pub fn kv_cache_tokens(&self) -> Tokens {
        let sizes = self.levels.iter().map(MemoryPlan::kv_cache_tokens);
        sizes.max().unwrap_or_default()
    }

    /// The most that the worker will use of its device.
    pub fn peak(&self) -> Bytes {
        let peaks = self.levels.iter().map(MemoryPlan::peak);
        peaks.max().unwrap_or_default()
    }

    /// The most that the worker will use of the host's memory, even if another process takes its
    /// GPU.
    pub fn host_peak(&self) -> Bytes {
        let peak = |plan: &MemoryPlan| plan.host_peak() + plan.host_cache();
        self.levels.iter().map(peak).max().unwrap_or_default()
    }

    /// The plan with the least offload whose KV cache can have this many pages, when only `free`
    /// can be had of each device.
    pub fn holding(&self, pages: Pages, free: &[Bytes]) -> Option<&MemoryPlan> {
        let needed = pages.max(self.least_pages);
        let holds = |plan: &&MemoryPlan| plan.allowance(free).pages >= needed;
        self.levels.iter().find(holds)
    }

    /// The plan for a worker that runs one sequence of this length, with the memory that it found
    /// at its start.
    pub fn for_context(&self, context: Tokens) -> &MemoryPlan {
        let promise = self.promise();
        let pages = promise.cache_cost.pages_for(context);
        let holding = self.holding(pages, &promise.free());
        holding.unwrap_or(promise)
    }

    /// What `free` lacks for the weights that cannot leave and the leanest step, before any page.
    pub fn shortfall(&self, free: &[Bytes]) -> Bytes {
        let of_levels = self
            .levels
            .iter()
            .map(|plan| plan.shortfall(free, Pages(0)));
        of_levels.min().unwrap_or_default()
    }

    /// The plan whose KV cache can be the largest. Among equals, it has the most offload.
    pub fn roomiest(&self, free: &[Bytes]) -> &MemoryPlan {
        let levels = self.levels.iter();
        let roomiest = levels.max_by_key(|plan| plan.allowance(free).pages);
        roomiest.unwrap_or(self.promise())
    }
}
