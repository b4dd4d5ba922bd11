//! One worker's room: its latest report, less the leases that the report has not seen.

use std::collections::BTreeMap;

use plimsoll_plan::units::{Bytes, PageSize, Pages, Tokens};

/// A booking of room on a worker. It is never used twice.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct LeaseId(pub u64);

/// What a request asks of a worker.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Demand {
    /// The tokens that it has now.
    pub tokens: Tokens,
    /// The context that the worker must guarantee.
    pub context: Tokens,
    /// The first tokens, whose pages it can share with another choice of its request.
    pub shared: Tokens,
    /// The host memory for its images.
    pub images: Bytes,
    /// Another choice of its request holds those already.
    pub shares_images: bool,
}

impl Demand {
    /// A new request needs room for one token of output. Its limit is set by the worker that takes it.
    pub fn of_prompt(tokens: Tokens) -> Self {
        Self {
            tokens,
            context: tokens + Tokens(1),
            shared: tokens.saturating_sub(Tokens(1)),
            images: Bytes(0),
            shares_images: true,
        }
    }

    #[must_use]
    pub fn with_images(self, images: Bytes) -> Self {
        Self { images, ..self }
    }

    fn own_images(self) -> Bytes {
        if self.shares_images { Bytes(0) } else { self.images }
    }

    /// The same, on a worker that runs no other choice of its request.
    #[must_use]
    pub fn alone(self) -> Self {
        Self { shared: Tokens(0), shares_images: false, ..self }
    }
}

/// What never changes about a worker.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Capacity {
    pub page_size: PageSize,
    pub page_bytes: Bytes,
    pub max_context: Tokens,
    /// Its host memory for images.
    pub images: Bytes,
    /// What encoding a tile takes of its planned workspace.
    pub tile_workspace: Bytes,
}

impl Capacity {
    pub fn allows(&self, demand: Demand) -> bool {
        demand.context <= self.max_context && demand.images <= self.images
    }

    pub fn token_bytes(&self) -> Bytes {
        Bytes(self.page_bytes.0 / self.page_size.get() as u64)
    }

    /// What `choices` sequences with this demand hold together.
    pub fn bytes_to_run(&self, demand: Demand, choices: usize) -> Bytes {
        self.page_bytes * (self.pages(demand.alone()) + self.pages(demand) * (choices - 1)).0
    }

    fn pages(&self, demand: Demand) -> Pages {
        self.page_size
            .pages_to_run(demand.tokens)
            .saturating_sub(Pages(demand.shared.0 / self.page_size.get()))
    }
}

/// A worker's room at one moment, with every lease that it held then already taken off.
#[derive(Debug, Clone, Default)]
pub struct Report {
    pub serial: u64,
    pub spare_pages: Pages,
    pub spare_sequences: usize,
    pub spare_images: Bytes,
    /// What `spare_pages` would be with no leases.
    pub usable_pages: Pages,
    pub leases: Vec<LeaseId>,
}

#[derive(Debug, Clone)]
pub struct Ledger {
    pub capacity: Capacity,
    report: Report,
    /// Leases that no report has listed yet. Once one has, every later report accounts for it.
    unseen: BTreeMap<LeaseId, (Pages, Bytes)>,
    /// The worker has declined a lease since `report`, which therefore promises too much.
    doubted: bool,
}

impl Ledger {
    pub fn new(capacity: Capacity, report: Report) -> Self {
        Self { capacity, report, unseen: BTreeMap::new(), doubted: false }
    }

    pub fn update(&mut self, report: Report) {
        if report.serial <= self.report.serial {
            return;
        }
        for lease in &report.leases {
            self.unseen.remove(lease);
        }
        self.report = report;
        self.doubted = false;
    }

    /// Whether the request will fit once the worker's sequences have ended.
    pub fn could_run(&self, demand: Demand) -> bool {
        self.capacity.allows(demand) && self.capacity.pages(demand.alone()) <= self.report.usable_pages
    }

    pub fn has_room_for(&self, demand: Demand) -> bool {
        !self.doubted
            && self.unseen.len() < self.report.spare_sequences
            && self.capacity.pages(demand) <= self.spare_pages()
            && demand.own_images() <= self.spare_images()
    }

    /// The sequences on the worker or on their way to it.
    pub fn load(&self) -> usize {
        self.report.leases.len() + self.unseen.len()
    }

    pub fn spare_tokens(&self) -> Tokens {
        self.capacity.page_size.tokens_in(self.spare_pages())
    }

    pub fn usable_bytes(&self) -> Bytes {
        self.capacity.page_bytes * self.report.usable_pages.0
    }

    pub fn book(&mut self, lease: LeaseId, demand: Demand) {
        self.unseen.insert(lease, (self.capacity.pages(demand), demand.own_images()));
    }

    /// If a report has seen the lease, its pages come back with a later report.
    pub fn release(&mut self, lease: LeaseId) {
        self.unseen.remove(&lease);
    }

    pub fn doubt(&mut self) {
        self.doubted = true;
    }

    fn spare_pages(&self) -> Pages {
        self.report.spare_pages.saturating_sub(self.unseen.values().map(|booked| booked.0).sum())
    }

    fn spare_images(&self) -> Bytes {
        self.report.spare_images.saturating_sub(self.unseen.values().map(|booked| booked.1).sum())
    }
}
