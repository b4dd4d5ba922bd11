//! The pool and the prefix cache, over a stand-in KV cache in which a page remembers its whole
//! prefix.

use std::collections::{BTreeSet, HashMap};

use plimsoll_units::{CacheSpec, PageSize, Pages, Tokens};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use super::*;

const PAGE: usize = 2;
const PAGE_SIZE: PageSize = PageSize::new(PAGE).unwrap();

fn pool(pages: usize, spec: CacheSpec) -> PagePool {
    let mut pool = PagePool::new(PAGE_SIZE, &[spec], Pages(0));
    assert!(pool.resize(Pages(pages)).is_empty());
    pool
}

fn pages_for(tokens: &[u32]) -> Pages {
    PAGE_SIZE.pages_for(Tokens(tokens.len()))
}

fn prefix(tokens: &[u32]) -> Prefix<'_> {
    Prefix {
        tokens,
        ..Prefix::default()
    }
}

fn held_pages(tables: &BlockTables) -> &[PageId] {
    tables.tables()[0].held_pages()
}

/// Starts a new sequence. Returns the tokens that it reuses, or `None` if there is no room.
fn start(pool: &PagePool, tables: &mut BlockTables, tokens: &[u32]) -> Option<usize> {
    *tables = pool.empty_tables();
    tables.restore_from_host(prefix(tokens));
    let reused = tables.reuse_cached_prefix(prefix(tokens)).num_pages * PAGE;
    if tables.allocate(reused, pages_for(tokens)) {
        return Some(reused);
    }
    *tables = pool.empty_tables();
    None
}

/// Computes a prompt and ends its sequence. Returns the tokens that it reused.
fn run(pool: &PagePool, tokens: &[u32]) -> usize {
    let mut tables = pool.empty_tables();
    let reused = start(pool, &mut tables, tokens).unwrap();
    tables.commit(prefix(tokens));
    reused
}

#[derive(Debug, Clone)]
enum Action {
    Start(Vec<u32>),
    Append(u32),
    Drop,
    Resize(usize),
    LimitHost(HostLimits),
}

fn actions() -> impl Strategy<Value = Vec<(usize, Action)>> {
    let action = prop_oneof![
        4 => vec(0..2_u32, 0..12).prop_map(Action::Start),
        4 => (0..2_u32).prop_map(Action::Append),
        2 => Just(Action::Drop),
        1 => (0..30_usize).prop_map(Action::Resize),
        1 => (0..20_usize, 0..20_usize).prop_map(|(capacity, saves)| Action::LimitHost(HostLimits {
            capacity: Pages(capacity),
            saves: Pages(saves),
        })),
    ];
    vec((0..5_usize, action), 0..200)
}

/// The tokens up to the end of each page, in the pool and on the host.
#[derive(Default)]
struct Contents {
    pages: HashMap<PageId, Vec<u32>>,
    copies: HashMap<PageKey, Vec<u32>>,
}

impl Contents {
    fn carry_out_transfers(&mut self, pool: &PagePool) {
        for transfer in pool.take_transfers() {
            match transfer {
                Transfer::Save(page, key) => self.copies.insert(key, self.pages[&page].clone()),
                Transfer::Restore(key, page) => self.pages.insert(page, self.copies[&key].clone()),
                Transfer::Forget(key) => self.copies.remove(&key),
            };
        }
    }
}

fn up_to_end_of_page(tokens: &[u32], page: usize) -> Vec<u32> {
    tokens[..tokens.len().min((page + 1) * PAGE)].to_vec()
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases: 1000,
        ..Default::default()
    })]

    #[test]
    fn every_table_reads_its_own_tokens_and_no_page_leaks(
        size in 0..30_usize,
        actions in actions(),
    ) {
        let mut pool = pool(size, CacheSpec::Full);
        let mut sequences: Vec<_> = (0..5).map(|_| (pool.empty_tables(), Vec::new())).collect();
        let mut contents = Contents::default();
        let mut host_capacity = Pages(0);

        for (index, action) in actions {
            let (tables, tokens) = &mut sequences[index];
            let free = pool.size().saturating_sub(pool.held());
            let mut num_computed = tokens.len();
            match action {
                Action::Start(prompt) => {
                    let reused = start(&pool, tables, &prompt);
                    prop_assert!(reused.is_some() || pages_for(&prompt) > free);
                    num_computed = reused.unwrap_or(0);
                    *tokens = if reused.is_some() { prompt } else { Vec::new() };
                }
                Action::Append(token) => {
                    tokens.push(token);
                    if !tables.allocate(num_computed, pages_for(tokens)) {
                        prop_assert_eq!(free, Pages(0));
                        tokens.pop();
                    }
                }
                Action::Drop => {
                    *tables = pool.empty_tables();
                    tokens.clear();
                }
                Action::Resize(size) => {
                    let held = pool.held();
                    let cached = pool.cached();
                    let moves = pool.resize(Pages(size));
                    prop_assert_eq!(pool.size(), held.max(Pages(size)));
                    prop_assert_eq!(pool.cached(), cached.min(Pages(size).saturating_sub(held)));
                    contents.carry_out_transfers(&pool);
                    for (from, &to) in &moves {
                        contents.pages.insert(to, contents.pages[from].clone());
                    }
                    contents.pages.retain(|page, _| Pages(page.index()) < pool.size());
                    for (tables, _) in &mut sequences {
                        tables.follow(&moves);
                    }
                }
                Action::LimitHost(limits) => {
                    pool.set_host_limits(limits);
                    host_capacity = limits.capacity;
                }
            }
            contents.carry_out_transfers(&pool);
            prop_assert_eq!(Pages(contents.copies.len()), pool.on_host());
            prop_assert!(pool.on_host() <= host_capacity);

            let (tables, tokens) = &mut sequences[index];
            for position in num_computed..tokens.len() {
                let page = held_pages(tables)[position / PAGE];
                contents.pages.insert(page, up_to_end_of_page(tokens, position / PAGE));
            }
            tables.commit(prefix(tokens));

            for (tables, tokens) in &sequences {
                prop_assert_eq!(tables.held(), pages_for(tokens));
                for (number, page) in held_pages(tables).iter().enumerate() {
                    let expected = up_to_end_of_page(tokens, number);
                    prop_assert_eq!(contents.pages.get(page), Some(&expected));
                }
            }
            let held: BTreeSet<_> =
                sequences.iter().flat_map(|(tables, _)| held_pages(tables)).collect();
            prop_assert_eq!(Pages(held.len()), pool.held());
        }
        drop(sequences);
        prop_assert_eq!(pool.held(), Pages(0));
        prop_assert!(pool.empty_tables().allocate(0, pool.size()));
    }
}

#[test]
fn a_prefix_is_evicted_from_its_end_and_after_older_ones() {
    let pool = pool(6, CacheSpec::Full);
    let run = |tokens: &[u32]| run(&pool, tokens);
    let first = [1; 6];
    let second = [2; 6];
    assert_eq!([run(&first), run(&second), run(&first)], [0, 0, 6]);
    assert_eq!([run(&[3; 2]), run(&first), run(&second)], [0, 6, 4]);
}

#[test]
fn the_host_brings_back_an_evicted_prefix_if_it_had_room_for_it() {
    for (capacity, reused) in [(0, 0), (2, 0), (9, 6)] {
        let pool = pool(3, CacheSpec::Full);
        pool.set_host_limits(HostLimits {
            capacity: Pages(capacity),
            saves: Pages(usize::MAX),
        });
        let runs = [[1; 6], [2; 6], [3; 6], [1; 6]];
        let hits = runs.map(|tokens| run(&pool, &tokens));
        assert_eq!(hits, [0, 0, 0, reused], "room for {capacity}");
    }
}

#[test]
fn a_window_finds_its_pages_after_those_before_them_were_evicted() {
    let pool = pool(10, CacheSpec::Window(Tokens(5)));
    let document: Vec<u32> = (0..20).collect();
    assert_eq!(run(&pool, &document), 0);
    // These 8 pages evict all of the document but the last 2, which its window reaches.
    assert_eq!(run(&pool, &[99; 16]), 0);
    assert_eq!(run(&pool, &document), 20);
    assert_eq!(run(&pool, &document[..18]), 0);
}

#[test]
fn equal_pages_after_different_tokens_or_in_different_scopes_are_not_shared() {
    let pool = pool(20, CacheSpec::Window(Tokens(2)));
    assert_eq!(run(&pool, &[1, 1, 5, 5]), 0);
    assert_eq!(run(&pool, &[2, 2, 5, 5]), 0);
    let in_other_scope = Prefix {
        scope: "other",
        ..prefix(&[1, 1, 5, 5])
    };
    assert_eq!(
        pool.empty_tables()
            .reuse_cached_prefix(in_other_scope)
            .num_pages,
        0
    );
    assert_eq!(run(&pool, &[1, 1, 5, 5]), 4);
}
