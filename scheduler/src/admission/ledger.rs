//! One worker's spare resources: its latest report, less the leases that no report has seen yet.

use std::collections::BTreeMap;

use plimsoll_units::{Bytes, Pages, Tokens};

use super::{Capacity, Demand, LeaseId, Prefixes, RequestId, held_prompts::HeldPrompts};

/// A worker's spare resources at one moment, after the needs of every lease that it held then.
#[derive(Debug, Clone, Default)]
pub struct Report {
    pub serial: u64,
    pub spare_pages: Pages,
    pub spare_sequences: usize,
    pub spare_image_bytes: Bytes,
    /// What `spare_pages` would be with no leases.
    pub usable_pages: Pages,
    pub leases: Vec<LeaseId>,
    /// The worker must load the model before it can run a request.
    pub is_unloaded: bool,
    /// What other processes must free before the worker can run the model at all.
    pub missing_bytes: Bytes,
}

/// What a worker has to give, or what a request takes of that.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Resources {
    pub pages: Pages,
    pub sequences: usize,
    pub image_bytes: Bytes,
}

impl Resources {
    pub fn for_request(demand: Demand, capacity: &Capacity) -> Self {
        Self {
            pages: capacity.pages(demand),
            sequences: 1,
            image_bytes: demand.unshared_image_bytes(),
        }
    }

    pub fn covers(self, other: Self) -> bool {
        other.pages <= self.pages
            && other.sequences <= self.sequences
            && other.image_bytes <= self.image_bytes
    }

    pub fn plus(self, other: Self) -> Self {
        Self {
            pages: self.pages + other.pages,
            sequences: self.sequences + other.sequences,
            image_bytes: self.image_bytes + other.image_bytes,
        }
    }

    fn minus(self, other: Self) -> Self {
        Self {
            pages: self.pages.saturating_sub(other.pages),
            sequences: self.sequences.saturating_sub(other.sequences),
            image_bytes: self.image_bytes.saturating_sub(other.image_bytes),
        }
    }
}

#[derive(Debug)]
pub(super) struct Ledger {
    pub capacity: Capacity,
    report: Report,
    /// The worker has declined a lease since `report`, which therefore promises too much.
    is_stale: bool,
    /// This scheduler's requests on the worker.
    requests: BTreeMap<LeaseId, RequestId>,
    /// The prompts of `requests`.
    prompts: HeldPrompts,
    /// Leases that no report has listed yet. Once one has, every later report accounts for it.
    unreported: BTreeMap<LeaseId, Resources>,
    /// The sum of `unreported`.
    unreported_total: Resources,
    /// The lease of the one suspect that the worker may run.
    pub suspect: Option<LeaseId>,
    /// Leases that have been displaced, and that are still in the worker's reports.
    pub leaving: Vec<LeaseId>,
    /// The unshared tokens of all requests ever placed on the worker. Cached prefixes age by this.
    pub placed_tokens: Tokens,
}

impl Ledger {
    pub fn new(capacity: Capacity, report: Report) -> Self {
        Self {
            capacity,
            report,
            is_stale: false,
            requests: BTreeMap::new(),
            prompts: HeldPrompts::default(),
            unreported: BTreeMap::new(),
            unreported_total: Resources::default(),
            suspect: None,
            leaving: Vec::new(),
            placed_tokens: Tokens(0),
        }
    }

    /// Takes in a report, unless it is no newer than the last.
    pub fn apply_report(&mut self, report: Report) {
        if report.serial <= self.report.serial {
            return;
        }
        for lease in &report.leases {
            self.remove_unreported(*lease);
        }
        self.leaving
            .retain(|lease| report.leases.contains(lease) || self.requests.contains_key(lease));
        self.report = report;
        self.is_stale = false;
    }

    /// Keeps new requests off the worker until its next report.
    pub fn mark_stale(&mut self) {
        self.is_stale = true;
    }

    pub fn usable_pages(&self) -> Pages {
        self.report.usable_pages
    }

    pub fn is_unloaded(&self) -> bool {
        self.report.is_unloaded
    }

    pub fn missing_bytes(&self) -> Bytes {
        self.report.missing_bytes
    }

    pub fn spare(&self) -> Resources {
        let reported = Resources {
            pages: self.report.spare_pages,
            sequences: self.report.spare_sequences,
            image_bytes: self.report.spare_image_bytes,
        };
        reported.minus(self.unreported_total)
    }

    /// The worker's spare pages, if it can take another sequence.
    pub fn open_pages(&self) -> Option<Pages> {
        let spare = self.spare();
        let is_open = spare.sequences > 0 && !self.is_stale;
        is_open.then_some(spare.pages)
    }

    /// Whether the request will fit once the worker's sequences have ended.
    fn could_run(&self, demand: Demand) -> bool {
        self.capacity.allows(demand) && self.capacity.pages(demand.alone()) <= self.usable_pages()
    }

    pub fn has_room_for(&self, demand: Demand) -> bool {
        self.would_have_room_for(demand, Resources::default())
    }

    /// Whether the request would fit now if `freed` were spare too.
    pub fn would_have_room_for(&self, demand: Demand, freed: Resources) -> bool {
        let is_second_suspect = demand.suspect && self.suspect.is_some();
        if self.is_stale || is_second_suspect || !self.could_run(demand) {
            return false;
        }
        let needed = Resources::for_request(demand, &self.capacity);
        self.spare().plus(freed).covers(needed)
    }

    /// Whether the worker may still cache a prefix that it was sent when `placed_tokens` had this
    /// value. Only whole pages are cached, and a prefix is taken to be evicted once a KV cache's
    /// worth of other prompts has followed it.
    pub fn may_have_cached(&self, length: Tokens, placed_then: Tokens) -> bool {
        let cache_cost = &self.capacity.cache_cost;
        let fills_a_page = length.0 >= cache_cost.page_size().get();
        let placed_since = self.placed_tokens.saturating_sub(placed_then);
        fills_a_page && placed_since < cache_cost.tokens_in(self.usable_pages())
    }

    /// The sequences on the worker or on their way to it, from all schedulers.
    pub fn num_sequences(&self) -> usize {
        self.report.leases.len() + self.unreported.len()
    }

    /// The leases in the worker's latest report, from all schedulers.
    pub fn reported_leases(&self) -> &[LeaseId] {
        &self.report.leases
    }

    pub fn requests(&self) -> impl Iterator<Item = (&LeaseId, &RequestId)> {
        self.requests.iter()
    }

    pub fn prompts(&self) -> &HeldPrompts {
        &self.prompts
    }

    pub fn book(
        &mut self,
        lease: LeaseId,
        request: RequestId,
        demand: Demand,
        prefixes: &Prefixes,
    ) {
        let needed = Resources::for_request(demand, &self.capacity);
        self.requests.insert(lease, request);
        self.prompts.insert(prefixes, lease, demand.tokens);
        self.unreported.insert(lease, needed);
        self.unreported_total = self.unreported_total.plus(needed);
        self.placed_tokens = self.placed_tokens + demand.tokens.saturating_sub(demand.shared);
        if demand.suspect && self.suspect.is_none() {
            self.suspect = Some(lease);
        }
    }

    /// Ends a lease. If a report has listed it, its resources come back only with a later report.
    pub fn release(&mut self, lease: LeaseId, prefixes: &Prefixes) {
        self.requests.remove(&lease);
        self.prompts.remove(prefixes, lease);
        if self.suspect == Some(lease) {
            self.suspect = None;
        }
        self.remove_unreported(lease);
    }

    fn remove_unreported(&mut self, lease: LeaseId) {
        if let Some(booked) = self.unreported.remove(&lease) {
            self.unreported_total = self.unreported_total.minus(booked);
        }
    }
}
