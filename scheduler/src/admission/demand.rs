//! What a request asks of a worker, and what a worker could ever give.

use plimsoll_units::{Bytes, CacheCost, Pages, Tokens};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Demand {
    /// The tokens that the request has now: its prompt, and its output so far.
    pub tokens: Tokens,
    /// The context that the worker must guarantee.
    pub context: Tokens,
    /// Whether the request needs a place for its next token. An input that is pooled has none.
    pub generates: bool,
    /// How many of the first tokens can share their pages with another sequence.
    pub shared: Tokens,
    /// The length of that sequence, or 0 if it is not known to go on after the shared tokens.
    pub holder_length: Tokens,
    /// Sharing is not trusted to bring the booking below this, because a worker has said otherwise.
    pub min_pages: Pages,
    /// The host memory for the request's images.
    pub image_bytes: Bytes,
    /// Another choice of the request holds the images already.
    pub shares_images: bool,
    /// The fingerprint of the weights that produced the output so far.
    pub weights_fingerprint: Option<u64>,
    /// The request may be what killed a worker, so it shares no worker with another suspect.
    pub suspect: bool,
}

impl Demand {
    /// A new request needs a context with room for one token of output. The worker that takes it
    /// sets how many it may generate.
    pub fn of_prompt(tokens: Tokens) -> Self {
        Self {
            tokens,
            context: tokens + Tokens(1),
            generates: true,
            shared: tokens.saturating_sub(Tokens(1)),
            holder_length: Tokens(0),
            min_pages: Pages(0),
            image_bytes: Bytes(0),
            shares_images: true,
            weights_fingerprint: None,
            suspect: false,
        }
    }

    /// An input to embed or to rerank is booked in full, whatever it shares on its worker.
    pub fn of_pooled_input(tokens: Tokens) -> Self {
        Self {
            context: tokens,
            generates: false,
            shared: Tokens(0),
            ..Self::of_prompt(tokens)
        }
    }

    #[must_use]
    pub fn with_images(self, image_bytes: Bytes) -> Self {
        Self {
            image_bytes,
            ..self
        }
    }

    /// A token's log-probability takes the logits of the token before it, which the prefix cache
    /// does not have. So only the tokens before those can be shared.
    #[must_use]
    pub fn with_unscored(self, num_unscored: usize) -> Self {
        Self {
            shared: self.shared.saturating_sub(Tokens(num_unscored)),
            ..self
        }
    }

    pub(super) fn unshared_image_bytes(self) -> Bytes {
        if self.shares_images {
            Bytes(0)
        } else {
            self.image_bytes
        }
    }

    /// The demand on a worker whose sequences share nothing with the request.
    #[must_use]
    pub fn alone(self) -> Self {
        Self {
            shared: Tokens(0),
            shares_images: false,
            ..self
        }
    }
}

/// What never changes about a worker, as it describes itself.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Capacity {
    /// The KV pages that a sequence of any length takes on this worker.
    pub cache_cost: CacheCost,
    /// The memory of one page, over all the layers of a cache group.
    pub page_bytes: Bytes,
    pub max_context: Tokens,
    /// The worker's host memory for images.
    pub image_bytes: Bytes,
    /// The part of the worker's planned workspace that encoding an image tile takes.
    pub tile_workspace: Bytes,
    pub weights_fingerprint: u64,
}

impl Capacity {
    /// Whether the worker has the context, the image memory and the weights that a request needs.
    pub fn allows(&self, demand: Demand) -> bool {
        let has_same_weights = demand
            .weights_fingerprint
            .is_none_or(|fingerprint| fingerprint == self.weights_fingerprint);
        demand.context <= self.max_context
            && demand.image_bytes <= self.image_bytes
            && has_same_weights
    }

    /// The KV cache of a sequence of this length, not rounded up to whole pages.
    pub fn kv_bytes(&self, length: Tokens) -> Bytes {
        let page_size = self.cache_cost.page_size();
        let tokens_in_group = |max_pages: &Option<Pages>| match max_pages {
            Some(max_pages) => length.min(page_size.tokens_in(*max_pages)),
            None => length,
        };
        let groups = self.cache_cost.max_pages();
        let tokens: Tokens = groups.iter().map(tokens_in_group).sum();
        let state = self.page_bytes * self.cache_cost.state_pages().0;
        self.page_bytes / page_size.get() * tokens.0 + state
    }

    /// The KV cache that `num_choices` sequences with this demand hold together.
    pub fn bytes_to_run(&self, demand: Demand, num_choices: usize) -> Bytes {
        let first_choice = self.pages(demand.alone());
        let other_choices = self.pages(demand) * (num_choices - 1);
        self.page_bytes * (first_choice + other_choices).0
    }

    /// The pages to book for a request.
    pub(super) fn pages(&self, demand: Demand) -> Pages {
        let cost = &self.cache_cost;
        if !demand.generates {
            return cost.pages_for(demand.tokens);
        }
        let pages = cost.pages_to_run_beside(demand.tokens, demand.shared, demand.holder_length);
        if pages >= demand.min_pages {
            return pages;
        }
        let unshared = cost.pages_to_run(demand.tokens, Tokens(0));
        demand.min_pages.min(unshared)
    }
}
