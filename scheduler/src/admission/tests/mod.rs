//! Admission against stand-in workers, over a network that delays, reorders and loses messages.

mod cache_groups;
mod fairness;
mod placement;
mod ranks;
mod sharing;

use std::collections::BTreeSet;

use plimsoll_units::{Bytes, CacheCost, PageSize, Pages, Tokens};
use proptest::{collection::vec, prelude::*, sample::Index};

use super::*;

const PAGE: PageSize = PageSize::DEFAULT;
const MODEL: ModelId = ModelId(0);
const STALL: Duration = Duration::from_secs(60);
const MAX_QUEUE: usize = 12;
const MODEL_CONTEXT: Tokens = Tokens(100_000);

fn demand(prompt: usize) -> Demand {
    Demand::of_prompt(Tokens(prompt))
}

fn arrival(demand: Demand) -> Arrival {
    Arrival {
        model: MODEL,
        tenant: TenantId(0),
        limits: TenantLimits::default(),
        priority: 0,
        demand,
        prefixes: Prefixes::default(),
        kind: ArrivalKind::First,
    }
}

fn id(worker: usize) -> WorkerId {
    WorkerId(MODEL, worker as u64)
}

/// The worker of each placement that has not been delivered yet.
fn placed_on(world: &World) -> Vec<u64> {
    world
        .sent
        .iter()
        .map(|(_, placement)| placement.worker.1)
        .collect()
}

/// The start of several prompts, which a worker holds once. A document is known by its pages.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Document(usize);

struct Worker {
    cache_cost: CacheCost,
    pages: Pages,
    sequences: usize,
    /// The pages that each sequence has to itself.
    held: BTreeMap<LeaseId, Pages>,
    /// The document of each sequence that has had one.
    documents: BTreeMap<LeaseId, Document>,
    reports: u64,
}

impl Worker {
    fn held_documents(&self) -> BTreeSet<Document> {
        let leases = self.held.keys();
        leases
            .filter_map(|lease| self.documents.get(lease).copied())
            .collect()
    }

    fn held_pages(&self) -> Pages {
        let own: Pages = self.held.values().copied().sum();
        let shared = self
            .held_documents()
            .iter()
            .map(|document| document.0)
            .sum();
        own + Pages(shared)
    }

    fn report(&mut self) -> Report {
        self.reports += 1;
        Report {
            serial: self.reports,
            spare_pages: self.pages.saturating_sub(self.held_pages()),
            usable_pages: self.pages,
            spare_image_bytes: Bytes(100),
            spare_sequences: self.sequences - self.held.len(),
            leases: self.held.keys().copied().collect(),
            ..Report::default()
        }
    }

    fn take(&mut self, lease: LeaseId, pages: Pages, force_admit: bool) -> bool {
        let has_pages = self.held_pages() + pages <= self.pages;
        let fits = self.held.len() < self.sequences && (force_admit || has_pages);
        if fits {
            self.held.insert(lease, pages);
        }
        fits
    }
}

#[derive(Debug, Clone)]
enum Action {
    Arrive(usize),
    /// A request arrives with a document and a question of this many tokens.
    Ask(Document, usize),
    /// A placed request reaches its worker.
    Deliver(Index),
    Finish(Index),
    Cancel(Index),
    SendReport(Index),
    /// Any report in flight may be the next to arrive.
    ReceiveReport(Index),
    LoseReport(Index),
    /// Another scheduler takes pages.
    Rival(Index, usize),
    Wait(u64),
}

fn actions(rival_weight: u32) -> impl Strategy<Value = Vec<Action>> {
    let pick = any::<Index>;
    let ours = prop_oneof![
        5 => (1..200_usize).prop_map(Action::Arrive),
        5 => pick().prop_map(Action::Deliver),
        3 => pick().prop_map(Action::Finish),
        1 => pick().prop_map(Action::Cancel),
        4 => pick().prop_map(Action::SendReport),
        3 => pick().prop_map(Action::ReceiveReport),
        1 => pick().prop_map(Action::LoseReport),
        2 => (0..1500_u64).prop_map(Action::Wait),
    ];
    let rival = (pick(), 1..6_usize).prop_map(|(worker, pages)| Action::Rival(worker, pages));
    vec(prop_oneof![20 => ours, rival_weight => rival], 0..300)
}

/// The pages and the most sequences of each of a few workers.
fn sizes() -> impl Strategy<Value = Vec<(usize, usize)>> {
    vec((1..16_usize, 1..6_usize), 1..4)
}

struct World {
    admission: Admission,
    workers: Vec<Worker>,
    prompts: BTreeMap<RequestId, Tokens>,
    documents: BTreeMap<RequestId, Document>,
    sent: Vec<(RequestId, Placement)>,
    /// A rival's sequence has no request.
    running: Vec<(Option<RequestId>, Placement)>,
    reports: Vec<(WorkerId, Report)>,
    started: BTreeSet<RequestId>,
    declines: usize,
    displaced: Vec<RequestId>,
    stalled: Vec<(RequestId, Refusal)>,
    now: Duration,
    rivals: u64,
}

fn take_any<T>(items: &mut Vec<T>, index: Index) -> Option<T> {
    if items.is_empty() {
        return None;
    }
    Some(items.remove(index.index(items.len())))
}

impl World {
    /// Workers with full attention. Each is given as its pages and its most sequences.
    fn new(sizes: &[(usize, usize)]) -> Self {
        let mut world = Self {
            admission: Admission::new(MAX_QUEUE, STALL, u64::MAX - 20),
            workers: Vec::new(),
            prompts: BTreeMap::new(),
            documents: BTreeMap::new(),
            sent: Vec::new(),
            running: Vec::new(),
            reports: Vec::new(),
            started: BTreeSet::new(),
            declines: 0,
            displaced: Vec::new(),
            stalled: Vec::new(),
            now: Duration::ZERO,
            rivals: 1 << 32,
        };
        for &(pages, sequences) in sizes {
            world.add_worker(CacheCost::full_attention(PAGE), pages, sequences);
        }
        world
    }

    /// Adds a worker whose context is all that its pages allow, up to the model's own limit.
    fn add_worker(&mut self, cache_cost: CacheCost, pages: usize, sequences: usize) {
        let capacity = Capacity {
            cache_cost: cache_cost.clone(),
            page_bytes: Bytes(100),
            max_context: cache_cost.longest_sequence(Pages(pages)).min(MODEL_CONTEXT),
            image_bytes: Bytes(100),
            tile_workspace: Bytes(0),
            weights_fingerprint: 0,
        };
        let mut worker = Worker {
            cache_cost,
            pages: Pages(pages),
            sequences,
            held: BTreeMap::new(),
            documents: BTreeMap::new(),
            reports: 0,
        };
        self.admission
            .worker_joined(id(self.workers.len()), capacity, worker.report());
        self.workers.push(worker);
    }

    /// A worker sends a report, which arrives at once.
    fn report(&mut self, worker: usize) {
        let report = self.workers[worker].report();
        self.admission.worker_reported(id(worker), report);
    }

    /// A request with a prompt of this length arrives. A dry run must have foreseen its fate.
    fn arrive(&mut self, prompt: usize) -> Option<RequestId> {
        let foreseen = self.admission.dry_run(&arrival(demand(prompt)), self.now);
        let request = self.enter(arrival(demand(prompt)));
        let runs_now = request.clone().map(|request| self.is_running(request));
        assert_eq!(runs_now, foreseen.map(|worker| worker.is_some()));
        request.ok()
    }

    /// A prompt of a document, and then a question that no other prompt has.
    fn question(&self, document: Document, length: usize) -> Arrival {
        let mut token_ids = vec![document.0 as u32; PAGE.tokens_in(Pages(document.0)).0];
        token_ids.extend(vec![1000 + self.admission.num_arrivals as u32; length]);
        Arrival {
            prefixes: Prefixes::of("", &token_ids),
            ..arrival(demand(token_ids.len()))
        }
    }

    fn ask(&mut self, document: Document, length: usize) -> Option<RequestId> {
        let request = self.enter(self.question(document, length)).ok()?;
        self.documents.insert(request, document);
        Some(request)
    }

    fn spare_pages(&self, worker: usize) -> Pages {
        let workers = &self.admission.dispatchers[&MODEL].workers;
        workers.get(id(worker)).unwrap().spare().pages
    }

    fn arrive_many(&mut self, count: usize, prompt: usize) {
        for _ in 0..count {
            self.arrive(prompt);
        }
    }

    fn enter(&mut self, arrival: Arrival) -> Result<RequestId, Refusal> {
        let tokens = arrival.demand.tokens;
        let request = self.admission.enqueue(arrival, self.now)?;
        self.prompts.insert(request, tokens);
        self.decide();
        Ok(request)
    }

    fn is_running(&self, request: RequestId) -> bool {
        self.admission.dispatchers[&MODEL]
            .running
            .contains_key(&request)
    }

    fn decide(&mut self) {
        for (request, decision) in self.admission.decide(self.now) {
            match decision {
                Decision::Placed(placement) => self.sent.push((request, placement)),
                Decision::Stalled(refusal) => self.stalled.push((request, refusal)),
                Decision::Displaced(lease) => {
                    self.sent.retain(|(_, placement)| placement.lease != lease);
                    self.running
                        .retain(|(_, placement)| placement.lease != lease);
                    for worker in &mut self.workers {
                        worker.held.remove(&lease);
                    }
                    self.started.remove(&request);
                    self.displaced.push(request);
                    self.admission
                        .requeue(request, Demand::of_prompt(self.prompts[&request]));
                    self.decide();
                }
            }
        }
    }

    fn wait(&mut self, time: Duration) {
        self.now += time;
        self.decide();
        self.admission.tick(self.now);
        self.decide();
    }

    fn deliver(&mut self, (request, placement): (RequestId, Placement)) {
        let worker = &mut self.workers[placement.worker.1 as usize];
        let prompt = self.prompts[&request];
        let document = self.documents.get(&request).copied();
        let shared = PAGE.tokens_in(Pages(document.map_or(0, |document| document.0)));
        let own = worker.cache_cost.pages_to_run(prompt, shared);
        let needed = match document {
            Some(document) if !worker.held_documents().contains(&document) => {
                own + Pages(document.0)
            }
            _ => own,
        };
        if worker.take(placement.lease, needed, placement.force_admit) {
            worker.held.insert(placement.lease, own);
            worker
                .documents
                .extend(document.map(|document| (placement.lease, document)));
            assert!(self.started.insert(request), "a request ran twice");
            self.running.push((Some(request), placement));
        } else {
            self.declines += 1;
            let demand = Demand::of_prompt(prompt);
            self.admission
                .declined(request, demand, Some(needed), self.now);
        }
    }

    fn finish(&mut self, (request, placement): (Option<RequestId>, Placement)) {
        self.workers[placement.worker.1 as usize]
            .held
            .remove(&placement.lease);
        if let Some(request) = request {
            self.admission.ended(request);
        }
    }

    fn cancel(&mut self, request: RequestId) {
        self.prompts.remove(&request);
        self.started.remove(&request);
        self.sent.retain(|(other, _)| *other != request);
        let is_cancelled = |(other, _): &(_, Placement)| *other == Some(request);
        match self.running.iter().position(is_cancelled) {
            Some(index) => {
                let running = self.running.remove(index);
                self.finish(running);
            }
            None => self.admission.ended(request),
        }
    }

    fn play(&mut self, next: Action) {
        match next {
            Action::Arrive(prompt) => {
                self.arrive(prompt);
            }
            Action::Ask(document, length) => {
                self.ask(document, length);
            }
            Action::Deliver(index) => {
                if let Some(sent) = take_any(&mut self.sent, index) {
                    self.deliver(sent);
                }
            }
            Action::Finish(index) => {
                if let Some(running) = take_any(&mut self.running, index) {
                    self.finish(running);
                }
            }
            Action::Cancel(index) => {
                let mut requests = self.prompts.keys().copied().collect();
                if let Some(request) = take_any(&mut requests, index) {
                    self.cancel(request);
                }
            }
            Action::SendReport(index) => {
                let worker = index.index(self.workers.len());
                self.reports
                    .push((id(worker), self.workers[worker].report()));
            }
            Action::ReceiveReport(index) => {
                if let Some((worker, report)) = take_any(&mut self.reports, index) {
                    self.admission.worker_reported(worker, report);
                }
            }
            Action::Wait(millis) => self.wait(Duration::from_millis(millis)),
            Action::LoseReport(index) => {
                take_any(&mut self.reports, index);
            }
            Action::Rival(index, pages) => {
                self.rivals += 1;
                let worker = index.index(self.workers.len());
                let lease = LeaseId(self.rivals);
                if self.workers[worker].take(lease, Pages(pages), false) {
                    let placement = Placement {
                        worker: id(worker),
                        lease,
                        force_admit: false,
                    };
                    self.running.push((None, placement));
                }
            }
        }
        self.decide();
    }

    /// The oldest running sequence finishes, and every message then arrives.
    fn round(&mut self) {
        if !self.running.is_empty() {
            let oldest = self.running.remove(0);
            self.finish(oldest);
        }
        self.report_and_deliver();
    }

    /// Every worker reports, and takes what it is then sent.
    fn report_and_deliver(&mut self) {
        for worker in 0..self.workers.len() {
            self.report(worker);
        }
        self.wait(TICK);
        for sent in std::mem::take(&mut self.sent) {
            self.deliver(sent);
        }
    }

    fn assert_drains_with_nothing_left(&mut self) {
        for _ in 0..100 {
            self.round();
        }
        assert!(
            self.started.iter().eq(self.prompts.keys()),
            "a request never ran"
        );
        assert_eq!(
            self.admission.total(),
            Load {
                workers: self.workers.len(),
                ..Load::default()
            }
        );
        for (index, worker) in self.workers.iter().enumerate() {
            let ledger = self.admission.dispatchers[&MODEL]
                .workers
                .get(id(index))
                .unwrap();
            assert_eq!(ledger.num_sequences(), 0);
            assert_eq!(ledger.spare().pages, worker.pages);
            assert_eq!(ledger.requests().count(), 0);
        }
    }
}
