//! Drives the real admission code on a virtual clock, with 1,000 full workers and a standing queue.
//!
//! Each round is one request's whole share of the work: it ends, its worker reports twice, a new
//! one is queued, and the next is placed. Tokens are not charged one by one, as that is the relay's
//! cost.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use plimsoll::admission::{
    Admission, Arrival, ArrivalKind, Capacity, Decision, Demand, LeaseId, ModelId, Placement,
    Prefixes, Report, RequestId, TICK, TenantId, TenantLimits, WorkerId,
};
use plimsoll_units::{Bytes, CacheCost, PageSize, Pages, Tokens};
use rand::{Rng, SeedableRng, rngs::SmallRng};

const WORKERS: usize = 1000;
const SEQUENCES: usize = 32;
const PAGE_SIZE: PageSize = PageSize::new(256).unwrap();
const PAGES: Pages = Pages(160);
const TENANTS: u32 = 100;
const ROUNDS: usize = 300_000;
/// The virtual clock runs as if 50,000 requests ended each second.
const ROUND: Duration = Duration::from_micros(20);

struct World {
    admission: Admission,
    rng: SmallRng,
    now: Duration,
    /// Prompts of 50 to 2,000 tokens. Half begin with one of 20 system prompts.
    prompts: Vec<(Tokens, Prefixes)>,
    sizes: HashMap<RequestId, Tokens>,
    /// The leases on each worker, and their pages.
    held: Vec<Vec<(LeaseId, Pages)>>,
    running: VecDeque<(RequestId, Placement)>,
    reports: u64,
    placed: usize,
}

impl World {
    fn new(waiting: usize) -> Self {
        let mut rng = SmallRng::seed_from_u64(0);
        let prompt = |own: u32| {
            let length = rng.random_range(50..2000);
            let shared = if own.is_multiple_of(2) { 300 } else { 0 };
            let ids: Vec<_> = (0..length)
                .map(|at| if at < shared { own % 40 } else { own })
                .collect();
            (Tokens(length), Prefixes::of("", &ids))
        };
        let prompts = (0..50_000).map(prompt).collect();
        let mut world = Self {
            admission: Admission::new(usize::MAX, Duration::MAX, 0),
            rng,
            now: Duration::ZERO,
            prompts,
            sizes: HashMap::new(),
            held: vec![Vec::new(); WORKERS],
            running: VecDeque::new(),
            reports: 0,
            placed: 0,
        };
        for worker in 0..WORKERS {
            let capacity = Capacity {
                cache_cost: CacheCost::full_attention(PAGE_SIZE),
                page_bytes: Bytes::mib(32),
                max_context: Tokens(4096 << (worker % 3)),
                image_bytes: Bytes(0),
                tile_workspace: Bytes(0),
                weights_fingerprint: 0,
            };
            let report = world.report(worker);
            world
                .admission
                .worker_joined(WorkerId(ModelId(0), worker as u64), capacity, report);
        }
        while world.admission.total().waiting < waiting {
            world.arrive();
        }
        world
    }

    fn report(&mut self, worker: usize) -> Report {
        self.reports += 1;
        let held = &self.held[worker];
        Report {
            serial: self.reports,
            spare_pages: PAGES.saturating_sub(held.iter().map(|(_, pages)| *pages).sum()),
            spare_sequences: SEQUENCES - held.len(),
            spare_image_bytes: Bytes(0),
            usable_pages: PAGES,
            leases: held.iter().map(|(lease, _)| *lease).collect(),
            ..Report::default()
        }
    }

    fn arrive(&mut self) {
        let (tokens, prefixes) = self.prompts[self.rng.random_range(0..self.prompts.len())].clone();
        let tenant = TenantId(self.rng.random_range(0..TENANTS));
        let priority = self.rng.random_range(0..3);
        let arrival = Arrival {
            model: ModelId(0),
            tenant,
            limits: TenantLimits::default(),
            priority,
            demand: Demand::of_prompt(tokens),
            prefixes,
            kind: ArrivalKind::First,
        };
        if let Ok(request) = self.admission.enqueue(arrival, self.now) {
            self.sizes.insert(request, tokens);
        }
        self.decide();
    }

    fn send_report(&mut self, worker: WorkerId) {
        let report = self.report(worker.1 as usize);
        self.admission.worker_reported(worker, report);
        self.decide();
    }

    fn leave(&mut self, Placement { worker, lease, .. }: Placement) {
        self.held[worker.1 as usize].retain(|(other, _)| *other != lease);
        self.send_report(worker);
    }

    fn decide(&mut self) {
        let mut reporting = Vec::new();
        for (request, decision) in self.admission.decide(self.now) {
            match decision {
                Decision::Placed(placement) => {
                    let pages = PAGE_SIZE.pages_to_run(self.sizes[&request]);
                    self.held[placement.worker.1 as usize].push((placement.lease, pages));
                    self.running.push_back((request, placement));
                    reporting.push(placement.worker);
                    self.placed += 1;
                }
                Decision::Displaced(lease) => {
                    let index = self
                        .running
                        .iter()
                        .rposition(|(_, placement)| placement.lease == lease);
                    if let Some(index) = index
                        && let Some((_, placement)) = self.running.remove(index)
                    {
                        self.admission
                            .requeue(request, Demand::of_prompt(self.sizes[&request]));
                        self.leave(placement);
                    }
                }
                Decision::Stalled(_) => {}
            }
        }
        for worker in reporting {
            self.send_report(worker);
        }
    }

    /// Returns the placements per second.
    fn run(&mut self) -> f64 {
        let start = Instant::now();
        let before = self.placed;
        let mut next_tick = self.now;
        for _ in 0..ROUNDS {
            self.now += ROUND;
            if let Some((request, placement)) = self.running.pop_front() {
                self.admission.ended(request);
                self.sizes.remove(&request);
                self.decide();
                self.leave(placement);
            }
            self.arrive();
            if self.now >= next_tick {
                self.admission.tick(self.now);
                next_tick = self.now + TICK;
            }
        }
        (self.placed - before) as f64 / start.elapsed().as_secs_f64()
    }
}

fn main() {
    let mut worlds = [10_000, 100_000, 1_000_000].map(|waiting| (World::new(waiting), Vec::new()));
    for _ in 0..3 {
        for (world, rates) in &mut worlds {
            rates.push(world.run());
        }
    }
    println!("waiting  running  placements/s  µs each (median of 3, interleaved)");
    for (world, mut rates) in worlds {
        rates.sort_by(f64::total_cmp);
        let load = world.admission.total();
        println!(
            "{:>7}  {:>7}  {:>12.0}  {:>7.2}",
            load.waiting,
            load.running,
            rates[1],
            1e6 / rates[1]
        );
    }
}
