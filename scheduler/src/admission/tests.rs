//! Admission against stand-in workers, over a network that delays, reorders and loses messages.

use std::collections::BTreeSet;

use plimsoll_plan::units::{PageSize, Pages};
use proptest::{collection::vec, prelude::*, sample::Index};

use super::*;

const PAGE: PageSize = PageSize::SMALL;
const MAX_QUEUE: usize = 12;

fn demand(prompt: usize) -> Demand {
    Demand::of_prompt(Tokens(prompt))
}

struct Worker {
    pages: Pages,
    sequences: usize,
    held: BTreeMap<LeaseId, Pages>,
    reports: u64,
}

impl Worker {
    fn report(&mut self) -> Report {
        self.reports += 1;
        Report {
            serial: self.reports,
            spare_pages: self.pages.saturating_sub(self.held.values().copied().sum()),
            usable_pages: self.pages,
            spare_images: Bytes(100),
            spare_sequences: self.sequences - self.held.len(),
            leases: self.held.keys().copied().collect(),
        }
    }

    fn take(&mut self, lease: LeaseId, pages: Pages) -> bool {
        let fits = self.held.len() < self.sequences
            && self.held.values().copied().sum::<Pages>() + pages <= self.pages;
        if fits {
            self.held.insert(lease, pages);
        }
        fits
    }
}

#[derive(Debug, Clone)]
enum Move {
    Arrive(usize),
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
}

fn moves(rival_weight: u32) -> impl Strategy<Value = Vec<Move>> {
    let pick = any::<Index>;
    let ours = prop_oneof![
        5 => (1..200_usize).prop_map(Move::Arrive),
        5 => pick().prop_map(Move::Deliver),
        3 => pick().prop_map(Move::Finish),
        1 => pick().prop_map(Move::Cancel),
        4 => pick().prop_map(Move::SendReport),
        3 => pick().prop_map(Move::ReceiveReport),
        1 => pick().prop_map(Move::LoseReport),
    ];
    vec(
        prop_oneof![20 => ours, rival_weight => (pick(), 1..6_usize).prop_map(|(worker, pages)| Move::Rival(worker, pages))],
        0..300,
    )
}

fn sizes() -> impl Strategy<Value = Vec<(usize, usize)>> {
    vec((1..16_usize, 1..6_usize), 1..4)
}

struct World {
    admission: Admission,
    workers: Vec<Worker>,
    prompts: BTreeMap<RequestId, Tokens>,
    sent: Vec<(RequestId, Placement)>,
    /// A rival's sequence has no request.
    running: Vec<(Option<RequestId>, Placement)>,
    reports: Vec<(WorkerId, Report)>,
    started: BTreeSet<RequestId>,
    declines: usize,
    rivals: u64,
}

fn take_any<T>(items: &mut Vec<T>, index: Index) -> Option<T> {
    (!items.is_empty()).then(|| items.remove(index.index(items.len())))
}

impl World {
    /// Each worker is (pages, sequences).
    fn new(sizes: &[(usize, usize)]) -> Self {
        let mut admission = Admission::new(MAX_QUEUE, u64::MAX - 20);
        let mut workers = Vec::new();
        for (id, &(pages, sequences)) in (0..).zip(sizes) {
            let mut worker = Worker { pages: Pages(pages), sequences, held: BTreeMap::new(), reports: 0 };
            let capacity = Capacity {
                page_size: PAGE,
                page_bytes: Bytes(100),
                max_context: PAGE.tokens_in(worker.pages),
                images: Bytes(100),
                tile_workspace: Bytes(0),
            };
            admission.worker_joined(WorkerId(id), capacity, worker.report());
            workers.push(worker);
        }
        let (prompts, sent, running, reports, started) = Default::default();
        Self { admission, workers, prompts, sent, running, reports, started, declines: 0, rivals: 1 << 32 }
    }

    fn arrive(&mut self, prompt: usize) -> Option<RequestId> {
        let foreseen = self.admission.rehearse(demand(prompt));
        let request = self.admission.enqueue(demand(prompt));
        assert_eq!(request.err(), foreseen.err());
        let request = request.ok()?;
        self.prompts.insert(request, Tokens(prompt));
        self.decide();
        assert_eq!(self.admission.running.contains_key(&request), foreseen.unwrap().is_some());
        Some(request)
    }

    fn decide(&mut self) {
        self.sent.extend(self.admission.decide());
    }

    fn deliver(&mut self, (request, placement): (RequestId, Placement)) {
        if self.workers[placement.worker.0 as usize]
            .take(placement.lease, PAGE.pages_to_run(self.prompts[&request]))
        {
            assert!(self.started.insert(request), "a request ran twice");
            self.running.push((Some(request), placement));
        } else {
            self.declines += 1;
            self.admission.declined(request, Demand::of_prompt(self.prompts[&request]));
        }
    }

    fn finish(&mut self, (request, placement): (Option<RequestId>, Placement)) {
        self.workers[placement.worker.0 as usize].held.remove(&placement.lease);
        request.into_iter().for_each(|request| self.admission.ended(request));
    }

    fn cancel(&mut self, request: RequestId) {
        self.prompts.remove(&request);
        self.started.remove(&request);
        self.sent.retain(|(other, _)| *other != request);
        match self.running.iter().position(|(other, _)| *other == Some(request)) {
            Some(index) => {
                let running = self.running.remove(index);
                self.finish(running);
            }
            None => self.admission.ended(request),
        }
    }

    fn play(&mut self, next: Move) {
        match next {
            Move::Arrive(prompt) => _ = self.arrive(prompt),
            Move::Deliver(index) => {
                take_any(&mut self.sent, index).into_iter().for_each(|sent| self.deliver(sent))
            }
            Move::Finish(index) => {
                take_any(&mut self.running, index).into_iter().for_each(|ran| self.finish(ran))
            }
            Move::Cancel(index) => {
                take_any(&mut self.prompts.keys().copied().collect(), index)
                    .into_iter()
                    .for_each(|id| self.cancel(id));
            }
            Move::SendReport(index) => {
                let worker = index.index(self.workers.len());
                self.reports.push((WorkerId(worker as u64), self.workers[worker].report()));
            }
            Move::ReceiveReport(index) => {
                if let Some((worker, report)) = take_any(&mut self.reports, index) {
                    self.admission.worker_reported(worker, report);
                }
            }
            Move::LoseReport(index) => _ = take_any(&mut self.reports, index),
            Move::Rival(index, pages) => {
                self.rivals += 1;
                let (worker, lease) = (index.index(self.workers.len()), LeaseId(self.rivals));
                if self.workers[worker].take(lease, Pages(pages)) {
                    self.running.push((None, Placement { worker: WorkerId(worker as u64), lease }));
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
        for (id, worker) in (0..).zip(&mut self.workers) {
            self.admission.worker_reported(WorkerId(id), worker.report());
        }
        self.decide();
        std::mem::take(&mut self.sent).into_iter().for_each(|sent| self.deliver(sent));
    }

    fn assert_drains_with_nothing_left(&mut self) {
        (0..100).for_each(|_| self.round());
        assert!(self.started.iter().eq(self.prompts.keys()), "a request never ran");
        assert_eq!((self.admission.waiting(), self.admission.running()), (0, 0));
        for (ledger, worker) in self.admission.workers.values().zip(&self.workers) {
            assert_eq!((ledger.load(), ledger.spare_tokens()), (0, PAGE.tokens_in(worker.pages)));
        }
    }
}

proptest! {
    #![proptest_config(crate::seeded(1000))]

    #[test]
    fn nothing_is_booked_twice_or_leaked_under_late_and_lost_reports(sizes in sizes(), moves in moves(0)) {
        let mut world = World::new(&sizes);
        for next in moves {
            world.play(next);
            prop_assert!(world.admission.waiting() <= MAX_QUEUE);
        }
        world.assert_drains_with_nothing_left();
        prop_assert_eq!(world.declines, 0);
    }

    #[test]
    fn every_request_runs_once_beside_a_rival_scheduler(sizes in sizes(), moves in moves(3)) {
        let mut world = World::new(&sizes);
        moves.into_iter().for_each(|next| world.play(next));
        world.assert_drains_with_nothing_left();
    }

    #[test]
    fn the_largest_request_is_not_starved_by_a_flow_of_small_ones(sizes in sizes(), before in 0..10_usize) {
        let mut world = World::new(&sizes);
        (0..before).for_each(|_| _ = world.arrive(1));
        let largest = PAGE.tokens_in(Pages(sizes.iter().map(|size| size.0).max().unwrap())).0 - 1;
        let large = world.arrive(largest).unwrap();
        // Each round ends the oldest sequence, so those that came first are gone after as many rounds.
        for _ in 0..=2 * before + 1 {
            (0..3).for_each(|_| _ = world.arrive(1));
            world.round();
        }
        prop_assert!(world.started.contains(&large));
    }
}

fn placed_on(world: &World) -> Vec<u64> {
    world.sent.iter().map(|(_, placement)| placement.worker.0).collect()
}

#[test]
fn a_burst_is_spread_before_any_report_has_seen_it() {
    let mut world = World::new(&[(10, 9), (10, 9)]);
    (0..4).for_each(|_| _ = world.arrive(5));
    assert_eq!(placed_on(&world), [0, 1, 0, 1]);
}

#[test]
fn a_lease_that_a_report_has_seen_is_not_counted_again() {
    let mut world = World::new(&[(2, 9)]);
    world.arrive(5);
    let sent = world.sent.remove(0);
    world.deliver(sent);
    world.admission.worker_reported(WorkerId(0), world.workers[0].report());
    world.arrive(5);
    assert_eq!(world.admission.running(), 2);
}

#[test]
fn a_waiting_request_leaves_open_the_workers_that_it_cannot_use() {
    let mut world = World::new(&[(10, 9), (2, 9)]);
    for prompt in [100, 100, 5] {
        world.arrive(prompt);
    }
    assert_eq!((placed_on(&world), world.admission.waiting()), (vec![0, 1], 1));
}

#[test]
fn a_worker_that_declined_is_left_alone_until_it_reports_again() {
    let mut world = World::new(&[(10, 9)]);
    let request = world.arrive(5).unwrap();
    world.admission.declined(request, demand(5));
    assert_eq!(world.admission.decide(), []);
    world.admission.worker_reported(WorkerId(0), world.workers[0].report());
    assert_eq!(world.admission.decide().len(), 1);
}

#[test]
fn refusals_come_at_once() {
    let mut world = World::new(&[(1, 1)]);
    let largest = world.admission.largest().unwrap();
    assert_eq!(world.admission.enqueue(demand(16)), Err(Refusal::TooLong { prompt: Tokens(16), largest }));
    (0..=MAX_QUEUE).for_each(|_| _ = world.arrive(15).unwrap());
    assert_eq!(world.admission.enqueue(demand(1)), Err(Refusal::QueueFull { max_queue: MAX_QUEUE }));
    assert_eq!(world.admission.obstacle(demand(15)), None);

    world.admission.worker_left(WorkerId(0));
    assert_eq!(world.admission.enqueue(demand(1)), Err(Refusal::NoWorker));
    assert_eq!(
        (world.admission.obstacle(demand(15)), world.admission.waiting()),
        (Some(Refusal::NoWorker), MAX_QUEUE)
    );
}

#[test]
fn a_request_that_a_neighbour_keeps_out_does_not_hold_up_smaller_ones() {
    let mut world = World::new(&[(10, 9)]);
    world.workers[0].pages = Pages(3);
    world.round();
    let [large, small] = [100, 5].map(|prompt| world.arrive(prompt).unwrap());
    assert!(world.admission.running.keys().eq([&small]));
    let shortfall = Refusal::NoMemory { needed: Bytes(700), available: Bytes(300) };
    assert_eq!(world.admission.obstacle(demand(100)), Some(shortfall));

    world.workers[0].pages = Pages(10);
    world.round();
    assert!(world.started.contains(&large));
}

#[test]
fn a_stream_that_is_handed_back_keeps_the_context_that_it_was_promised() {
    let mut world = World::new(&[(10, 9), (4, 9)]);
    let request = world.arrive(5).unwrap();
    world.admission.declined(request, Demand { tokens: Tokens(20), context: Tokens(160), ..demand(5) });
    assert_eq!(world.admission.decide(), []);
    world.admission.worker_reported(WorkerId(0), world.workers[0].report());
    assert_eq!(world.admission.decide()[0].1.worker, WorkerId(0));
}

#[test]
fn choices_are_booked_for_their_own_pages_beside_the_first_and_in_full_elsewhere() {
    let mut world = World::new(&[(10, 9), (8, 9)]);
    // Six full pages, and one that each choice has to itself.
    let first = world.arrive(100).unwrap();
    (1..8).for_each(|choice| _ = world.admission.fork(first, choice, demand(100)));
    world.decide();
    assert_eq!((placed_on(&world), world.admission.waiting()), (vec![0, 0, 0, 0, 1, 1], 2));
}

#[test]
fn choices_keep_their_requests_place_even_in_a_full_queue() {
    let mut world = World::new(&[(10, 1)]);
    let first = world.arrive(5).unwrap();
    (0..MAX_QUEUE).for_each(|_| _ = world.arrive(5).unwrap());
    let second = world.admission.fork(first, 1, demand(5));
    world.admission.ended(first);
    assert_eq!(world.admission.decide()[0].0, second);
}

#[test]
fn images_wait_for_host_memory_and_the_choices_of_a_request_share_theirs() {
    let World { mut admission, mut workers, .. } = World::new(&[(15, 5)]);
    let with = |bytes| demand(1).with_images(Bytes(bytes));
    assert_eq!(admission.enqueue(with(101)), Err(Refusal::ImagesTooLarge { available: Bytes(100) }));
    let [first, second] = [60, 50].map(|bytes| admission.enqueue(with(bytes)).unwrap());
    let choice = admission.fork(first, 1, with(60));
    let (placed, leases): (Vec<_>, Vec<_>) =
        admission.decide().into_iter().map(|(request, placement)| (request, placement.lease)).unzip();
    assert_eq!(placed, [first, choice]);

    // Once they are decoded, the images hold less than was booked.
    for (spare, expected) in [(49, vec![]), (50, vec![second])] {
        let report = Report { spare_images: Bytes(spare), leases: leases.clone(), ..workers[0].report() };
        admission.worker_reported(WorkerId(0), report);
        assert!(admission.decide().into_iter().map(|(request, _)| request).eq(expected));
    }
}
