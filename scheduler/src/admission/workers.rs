//! The workers of one model, indexed so that a choice among them compares only a few.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use plimsoll_units::{Pages, Tokens};

use super::{
    Capacity, Demand, Prefixes, Refusal, Report, WorkerId,
    affinity::{Affinity, Holder},
    ledger::Ledger,
};

/// Of each class of worker, this many with the most spare pages are compared.
const CANDIDATES: usize = 8;
/// The cost of a placement is in prompt tokens to prefill. Each sequence that the worker already
/// runs counts as this many tokens.
const SEQUENCE_COST: usize = 128;
/// A full KV cache counts as this many tokens.
const FULL_CACHE_COST: usize = 256;
/// Loading the model counts as this many tokens, which is as much as 32 running sequences.
const LOADING_COST: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct ClassId(u64);

/// Workers of equal capacity.
#[derive(Debug)]
struct WorkerClass {
    id: ClassId,
    capacity: Capacity,
    /// All the workers of the class, by their usable pages.
    all: PageIndex,
    /// The workers that can take another sequence, by their spare pages. Those that must first load
    /// the model have all their pages spare, so they are kept apart.
    open: PageIndex,
    open_unloaded: PageIndex,
}

/// A worker's keys in the indices of its class. `None` stands for not being in one.
#[derive(Clone, Copy, Default)]
struct Keys {
    all: Option<Pages>,
    open: Option<Pages>,
    open_unloaded: Option<Pages>,
}

impl Keys {
    fn of(ledger: &Ledger) -> Self {
        let open = ledger.open_pages();
        Self {
            all: Some(ledger.usable_pages()),
            open: open.filter(|_| !ledger.is_unloaded()),
            open_unloaded: open.filter(|_| ledger.is_unloaded()),
        }
    }
}

impl WorkerClass {
    fn rekey(&mut self, worker: WorkerId, old: Keys, new: Keys) {
        self.all.rekey(worker, old.all, new.all);
        self.open.rekey(worker, old.open, new.open);
        self.open_unloaded
            .rekey(worker, old.open_unloaded, new.open_unloaded);
    }

    fn has_open_worker(&self) -> bool {
        !self.open.0.is_empty() || !self.open_unloaded.0.is_empty()
    }

    /// The most pages that any worker of the class could give if it were idle.
    fn usable_pages(&self) -> Pages {
        self.all.0.last().map_or(Pages(0), |(pages, _)| *pages)
    }

    fn could_run(&self, demand: Demand) -> bool {
        self.capacity.allows(demand) && self.capacity.pages(demand.alone()) <= self.usable_pages()
    }
}

/// Workers in the order of a number of pages.
#[derive(Debug, Default)]
struct PageIndex(BTreeSet<(Pages, WorkerId)>);

impl PageIndex {
    /// Moves a worker from one key to another.
    fn rekey(&mut self, worker: WorkerId, old: Option<Pages>, new: Option<Pages>) {
        if old == new {
            return;
        }
        if let Some(pages) = old {
            self.0.remove(&(pages, worker));
        }
        if let Some(pages) = new {
            self.0.insert((pages, worker));
        }
    }
}

/// A worker that has room for a request.
struct Offer {
    cost: usize,
    worker: WorkerId,
    /// The request's demand on this worker, which is lower beside a prompt that begins alike.
    demand: Demand,
}

#[derive(Debug, Default)]
pub(super) struct Workers {
    ledgers: HashMap<WorkerId, (Ledger, ClassId)>,
    /// A class is removed with its last worker.
    classes: Vec<WorkerClass>,
    num_classes_created: u64,
    affinity: Affinity,
}

impl Workers {
    pub fn count(&self) -> usize {
        self.ledgers.len()
    }

    pub fn get(&self, worker: WorkerId) -> Option<&Ledger> {
        self.ledgers.get(&worker).map(|(ledger, _)| ledger)
    }

    pub fn get_with_class(&self, worker: WorkerId) -> Option<(&Ledger, ClassId)> {
        let (ledger, class) = self.ledgers.get(&worker)?;
        Some((ledger, *class))
    }

    /// Every worker once, starting at this offset and wrapping round.
    pub fn starting_at(&self, offset: usize) -> impl Iterator<Item = (WorkerId, &Ledger)> {
        let all = self.classes.iter().flat_map(|class| &class.all.0);
        all.cycle()
            .skip(offset % self.count().max(1))
            .take(self.count())
            .filter_map(|&(_, worker)| Some((worker, self.get(worker)?)))
    }

    pub fn add(&mut self, worker: WorkerId, capacity: Capacity, report: Report) {
        self.remove(worker);
        let class = self.class_for(&capacity);
        let ledger = Ledger::new(capacity, report);
        class.rekey(worker, Keys::default(), Keys::of(&ledger));
        let class_id = class.id;
        self.ledgers.insert(worker, (ledger, class_id));
    }

    fn class_for(&mut self, capacity: &Capacity) -> &mut WorkerClass {
        if let Some(index) = self
            .classes
            .iter()
            .position(|class| class.capacity == *capacity)
        {
            return &mut self.classes[index];
        }
        let index = self.classes.len();
        self.classes.push(WorkerClass {
            id: ClassId(self.num_classes_created),
            capacity: capacity.clone(),
            all: PageIndex::default(),
            open: PageIndex::default(),
            open_unloaded: PageIndex::default(),
        });
        self.num_classes_created += 1;
        &mut self.classes[index]
    }

    pub fn remove(&mut self, worker: WorkerId) {
        let Some((ledger, class_id)) = self.ledgers.remove(&worker) else {
            return;
        };
        if let Some(class) = self.classes.iter_mut().find(|class| class.id == class_id) {
            class.rekey(worker, Keys::of(&ledger), Keys::default());
        }
        self.classes.retain(|class| !class.all.0.is_empty());
    }

    /// Changes a worker's ledger, and keeps the indices of its class up to date.
    pub fn update(&mut self, worker: WorkerId, change: impl FnOnce(&mut Ledger)) {
        let Some((ledger, class_id)) = self.ledgers.get_mut(&worker) else {
            return;
        };
        let Some(class) = self.classes.iter_mut().find(|class| class.id == *class_id) else {
            return;
        };
        let old = Keys::of(ledger);
        change(ledger);
        class.rekey(worker, old, Keys::of(ledger));
    }

    fn capacities(&self) -> impl Iterator<Item = &Capacity> {
        self.classes.iter().map(|class| &class.capacity)
    }

    pub fn largest(&self) -> Option<&Capacity> {
        self.capacities()
            .max_by_key(|capacity| capacity.max_context)
    }

    pub fn check(&self, demand: Demand) -> Result<(), Refusal> {
        let largest = self.largest().ok_or(Refusal::NoWorker)?;
        let most_image_bytes = self
            .capacities()
            .filter(|capacity| demand.context <= capacity.max_context)
            .map(|capacity| capacity.image_bytes)
            .max();
        match most_image_bytes {
            Some(available) if demand.image_bytes <= available => Ok(()),
            Some(available) => Err(Refusal::ImagesTooLarge { available }),
            None => Err(Refusal::TooLong {
                prompt: demand.tokens,
                largest: largest.clone(),
            }),
        }
    }

    /// The refusal for lack of memory, with the numbers of the class that has the most.
    pub fn shortfall(&self, demand: Demand) -> Refusal {
        let available_and_needed = |class: &WorkerClass| {
            let available = class.capacity.page_bytes * class.usable_pages().0;
            let ledgers = class
                .all
                .0
                .iter()
                .filter_map(|&(_, worker)| self.get(worker));
            let missing = ledgers.map(Ledger::missing_bytes).min().unwrap_or_default();
            (available, class.capacity.bytes_to_run(demand, 1) + missing)
        };
        let allowed = self
            .classes
            .iter()
            .filter(|class| class.capacity.allows(demand));
        match allowed.map(available_and_needed).max() {
            Some((available, needed)) => Refusal::NoMemory { needed, available },
            None => Refusal::NoWorker,
        }
    }

    /// The classes with a worker that the request will fit once the worker's sequences have ended.
    pub fn classes_that_could_run(&self, demand: Demand) -> impl Iterator<Item = ClassId> {
        self.classes
            .iter()
            .filter(move |class| class.could_run(demand))
            .map(|class| class.id)
    }

    pub fn any_could_run(&self, demand: Demand) -> bool {
        self.classes.iter().any(|class| class.could_run(demand))
    }

    /// Whether a worker of an allowed class can take another sequence.
    pub fn any_open(&self, is_allowed: impl Fn(ClassId) -> bool) -> bool {
        self.classes
            .iter()
            .any(|class| class.has_open_worker() && is_allowed(class.id))
    }

    /// The cheapest worker with room for a request, and the request's demand there. `siblings` are
    /// the workers that run its other choices. They are preferred, because they hold its prompt.
    pub fn choose(
        &self,
        demand: Demand,
        prefixes: &Prefixes,
        siblings: impl Iterator<Item = WorkerId>,
        is_allowed: impl Fn(ClassId) -> bool + Copy,
    ) -> Option<(WorkerId, Demand)> {
        if !self.any_open(is_allowed) {
            return None;
        }
        let beside_siblings =
            siblings.filter_map(|worker| self.offer(worker, demand, demand.shared, is_allowed));
        let best = cheapest(beside_siblings).or_else(|| {
            let demand = self.limit_sharing(demand, prefixes);
            let roomiest = self.roomiest_offers(demand, prefixes, is_allowed);
            let cached = self.cached_prefix_offers(demand, prefixes, is_allowed);
            cheapest(roomiest.chain(cached))
        })?;
        Some((best.worker, best.demand))
    }

    /// Lowers `demand.shared` to what any worker could have of the prompt. Most prompts are new,
    /// and this spares them the search among workers that are too full for them.
    pub fn limit_sharing(&self, demand: Demand, prefixes: &Prefixes) -> Demand {
        let Some(unknown) = self.affinity.shortest_unknown(prefixes) else {
            return demand;
        };
        Demand {
            shared: demand.shared.min(unknown.saturating_sub(Tokens(1))),
            ..demand
        }
    }

    /// Offers from the workers of each class that have the most spare pages.
    fn roomiest_offers(
        &self,
        demand: Demand,
        prefixes: &Prefixes,
        is_allowed: impl Fn(ClassId) -> bool + Copy,
    ) -> impl Iterator<Item = Offer> {
        let classes = self
            .classes
            .iter()
            .filter(move |class| class.could_run(demand) && is_allowed(class.id));
        let indices =
            classes.flat_map(|class| [(class, &class.open), (class, &class.open_unloaded)]);
        indices.flat_map(move |(class, open)| {
            let at_best = class.capacity.pages(demand);
            let at_worst = class.capacity.pages(demand.alone());
            // Only the first few are asked whether sharing would make the request fit.
            let may_fit =
                move |index, spare| spare >= at_worst || (index < CANDIDATES && spare >= at_best);
            let roomiest_first = open.0.iter().rev().enumerate();
            roomiest_first
                .take_while(move |(index, (spare, _))| may_fit(*index, *spare))
                .filter_map(move |(_, &(_, worker))| {
                    self.offer_beside_prompts(worker, demand, prefixes, Tokens(0), is_allowed)
                })
                .take(CANDIDATES)
        })
    }

    /// Offers from the workers that were lately sent a prefix of the prompt.
    fn cached_prefix_offers(
        &self,
        demand: Demand,
        prefixes: &Prefixes,
        is_allowed: impl Fn(ClassId) -> bool + Copy,
    ) -> impl Iterator<Item = Offer> {
        let mut cached_on = BTreeMap::<WorkerId, Tokens>::new();
        for (length, holder) in self.affinity.holders(prefixes) {
            let cached = cached_on.entry(holder.worker).or_default();
            let ledger = self.get(holder.worker);
            if ledger.is_some_and(|ledger| ledger.may_have_cached(length, holder.placed_tokens)) {
                *cached = length;
            }
        }
        cached_on.into_iter().filter_map(move |(worker, cached)| {
            self.offer_beside_prompts(worker, demand, prefixes, cached, is_allowed)
        })
    }

    /// An [offer](Self::offer) that books only what the request shares with no other on the worker.
    fn offer_beside_prompts(
        &self,
        worker: WorkerId,
        demand: Demand,
        prefixes: &Prefixes,
        cached: Tokens,
        is_allowed: impl Fn(ClassId) -> bool,
    ) -> Option<Offer> {
        let demand = self.get(worker)?.prompts().demand_beside(demand, prefixes);
        self.offer(worker, demand, cached.max(demand.shared), is_allowed)
    }

    /// The cost of a request on a worker that has `cached` of its tokens. `None` if the worker is
    /// not allowed, or has no room.
    fn offer(
        &self,
        worker: WorkerId,
        demand: Demand,
        cached: Tokens,
        is_allowed: impl Fn(ClassId) -> bool,
    ) -> Option<Offer> {
        let (ledger, class) = self.get_with_class(worker)?;
        if !is_allowed(class) || !ledger.has_room_for(demand) {
            return None;
        }
        let usable_pages = ledger.usable_pages().0.max(1);
        let used_pages = usable_pages.saturating_sub(ledger.spare().pages.0);
        let prefill_cost = demand.tokens.saturating_sub(cached).0;
        let batch_cost = SEQUENCE_COST * ledger.num_sequences();
        let cache_cost = FULL_CACHE_COST * used_pages / usable_pages;
        // Once a request is on its way to a worker, later ones do not cause another load there.
        let must_load = ledger.is_unloaded() && ledger.num_sequences() == 0;
        let loading_cost = if must_load { LOADING_COST } else { 0 };
        Some(Offer {
            cost: prefill_cost + batch_cost + cache_cost + loading_cost,
            worker,
            demand,
        })
    }

    /// Notes that a worker is about to prefill a prompt, and so to cache its prefixes.
    pub fn record_prefixes(&mut self, worker: WorkerId, prefixes: &Prefixes) {
        if let Some(ledger) = self.get(worker) {
            let holder = Holder {
                worker,
                placed_tokens: ledger.placed_tokens,
            };
            self.affinity.record(prefixes, holder, self.ledgers.len());
        }
    }
}

fn cheapest(offers: impl Iterator<Item = Offer>) -> Option<Offer> {
    offers.min_by_key(|offer| (offer.cost, offer.worker))
}
