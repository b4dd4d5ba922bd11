//! One worker's room: its latest report, less the leases that the report has not seen.

use std::collections::BTreeMap;

use plimsoll_plan::units::{PageSize, Pages, Tokens};

/// A booking of room on a worker. It is never used twice.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct LeaseId(pub u64);

/// What never changes about a worker.
#[derive(Debug, Clone, Copy)]
pub struct Capacity {
    pub page_size: PageSize,
    pub max_context: Tokens,
}

/// A worker's room at one moment, with every lease that it held then already taken off.
#[derive(Debug, Clone, Default)]
pub struct Report {
    pub serial: u64,
    pub spare_pages: Pages,
    pub spare_sequences: usize,
    pub leases: Vec<LeaseId>,
}

#[derive(Debug)]
pub struct Ledger {
    pub capacity: Capacity,
    report: Report,
    /// Leases that no report has listed yet. Once one has, every later report accounts for it.
    unseen: BTreeMap<LeaseId, Pages>,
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

    /// Whether the worker could ever run this prompt, with room for one token of output.
    pub fn could_run(&self, prompt: Tokens) -> bool {
        prompt < self.capacity.max_context
    }

    pub fn has_room_for(&self, prompt: Tokens) -> bool {
        !self.doubted
            && self.unseen.len() < self.report.spare_sequences
            && self.capacity.page_size.pages_to_run(prompt) <= self.spare_pages()
    }

    /// The sequences on the worker or on their way to it.
    pub fn load(&self) -> usize {
        self.report.leases.len() + self.unseen.len()
    }

    pub fn spare_tokens(&self) -> Tokens {
        self.capacity.page_size.tokens_in(self.spare_pages())
    }

    pub fn book(&mut self, lease: LeaseId, prompt: Tokens) {
        self.unseen.insert(lease, self.capacity.page_size.pages_to_run(prompt));
    }

    /// If a report has seen the lease, its pages come back with a later report.
    pub fn release(&mut self, lease: LeaseId) {
        self.unseen.remove(&lease);
    }

    pub fn doubt(&mut self) {
        self.doubted = true;
    }

    fn spare_pages(&self) -> Pages {
        self.report.spare_pages.saturating_sub(self.unseen.values().copied().sum())
    }
}
