//! The pages that one sequence holds: a block table in each cache group, and any recurrent state.
//!
//! A full page never changes again, and only full pages are shared between sequences.

use std::{
    cell::RefCell,
    ops::{Range, RangeInclusive},
    rc::Rc,
};

use plimsoll_units::{CacheSpec, PageSize, Pages, Tokens};

use super::{
    BlockTable, PageId, PageMoves, Prefix, StatePages,
    allocator::PageAllocator,
    prefix_cache::{PageHash, PageKey, PagePart, PrefixCache},
    state::RecurrentState,
};

/// How much of a prefix the cache has.
#[derive(Debug, Clone, Copy)]
pub struct CacheHit {
    /// The pages that a sequence need not compute.
    pub num_pages: usize,
    /// The pages whose keys and values are there. They are more if recurrent state is missing.
    pub num_pages_with_kv: usize,
}

/// The first pages of a sequence, which another sequence, its leader, has yet to compute.
#[derive(Debug, Clone, Copy)]
pub struct AwaitedPrefix {
    pub num_pages: usize,
    /// The leader's rank, where the first has 0.
    pub leader_index: usize,
    /// The leader's tokens. Its sliding windows will have moved on to the last of them.
    pub leader_length: Tokens,
}

/// All the block tables of a sequence. Dropping them returns their pages to the pool.
#[derive(Debug)]
pub struct BlockTables {
    /// One table for each cache group.
    tables: Vec<BlockTable>,
    state: RecurrentState,
    /// The hashes of the sequence's full pages, as far as they have been needed.
    hashes: Vec<PageHash>,
    /// The leading pages that came from the prefix cache, or have been offered to it.
    num_full_pages: usize,
    /// The sequence's keys and values may hold NaN, so it offers the prefix cache no more pages.
    is_poisoned: bool,
    allocator: Rc<RefCell<PageAllocator>>,
    page_size: PageSize,
}

impl BlockTables {
    pub(super) fn new(
        allocator: Rc<RefCell<PageAllocator>>,
        page_size: PageSize,
        groups: &[CacheSpec],
        state_pages: Pages,
    ) -> Self {
        Self {
            tables: groups
                .iter()
                .map(|&spec| BlockTable::new(spec, Vec::new()))
                .collect(),
            state: RecurrentState::new(state_pages),
            hashes: Vec::new(),
            num_full_pages: 0,
            is_poisoned: false,
            allocator,
            page_size,
        }
    }

    pub fn tables(&self) -> &[BlockTable] {
        &self.tables
    }

    pub fn state(&self) -> StatePages<'_> {
        self.state.pages()
    }

    pub fn has_state(&self) -> bool {
        self.state.needed() > Pages(0)
    }

    /// Whether the current state is in the prefix cache, so that no later step may write over it.
    pub fn has_shared_state(&self) -> bool {
        self.state.is_snapshot()
    }

    pub fn held(&self) -> Pages {
        let in_tables = self.tables.iter().map(|table| Pages(table.pages.len()));
        in_tables.sum::<Pages>() + self.state.held()
    }

    /// The most tokens that the sequence may prefill in one step, if a window bounds them.
    pub fn max_chunk(&self) -> Option<Tokens> {
        self.tables
            .iter()
            .filter_map(|table| table.spec.max_chunk())
            .min()
    }

    /// Hashes the full pages of `prefix` that have no hash yet.
    pub fn hash_pages(&mut self, prefix: Prefix) {
        prefix.extend_hashes(&mut self.hashes, self.page_size);
    }

    /// How many [hashed](Self::hash_pages) pages two sequences begin with alike, if that number is
    /// in `range`. A larger number counts as the end of the range.
    pub fn num_common_pages(&self, other: &Self, range: RangeInclusive<usize>) -> Option<usize> {
        // A hash covers all earlier pages too, so one comparison tests a whole prefix.
        let are_common = |count: usize| self.hashes[..count].last() == other.hashes[..count].last();
        let mut common = *range.start();
        let mut at_most = self.hashes.len().min(other.hashes.len()).min(*range.end());
        if common > at_most || !are_common(common) {
            return None;
        }
        while common < at_most {
            let middle = (common + at_most).div_ceil(2);
            if are_common(middle) {
                common = middle;
            } else {
                at_most = middle - 1;
            }
        }
        Some(common)
    }

    /// The pages, in all groups, that a sequence which spans `total` pages needs to go on from
    /// `num_computed` tokens.
    pub fn needed(&self, num_computed: usize, total: Pages) -> Pages {
        let wanted = |table: &BlockTable| table.wanted(num_computed, total, self.page_size);
        let in_tables = self.tables.iter().map(|table| Pages(wanted(table).len()));
        in_tables.sum::<Pages>() + self.state.needed()
    }

    /// The pages that a sequence which spans `total` pages needs once it has its awaited prefix,
    /// less those that the leader then holds.
    pub fn needed_beside(&self, prefix: AwaitedPrefix, total: Pages) -> Pages {
        let num_computed = prefix.num_pages * self.page_size.get();
        let own_pages = |table: &BlockTable| {
            let wanted = table.wanted(num_computed, total, self.page_size);
            let leader_first_page = table
                .spec
                .first_needed_page(prefix.leader_length.0, self.page_size);
            let shared = wanted.start.max(leader_first_page)..prefix.num_pages;
            Pages(wanted.len() - shared.len())
        };
        self.tables.iter().map(own_pages).sum::<Pages>() + self.state.needed()
    }

    /// Takes all the pages that are [needed](Self::needed) and missing, or takes none.
    #[must_use]
    pub fn allocate(&mut self, num_computed: usize, total: Pages) -> bool {
        let page_size = self.page_size;
        let missing = |table: &BlockTable| {
            let wanted = table.wanted(num_computed, total, page_size);
            wanted.end.saturating_sub(table.end())
        };
        let mut allocator = self.allocator.borrow_mut();
        let for_state = self.state.needed().saturating_sub(self.state.held());
        if Pages(self.tables.iter().map(missing).sum()) + for_state > allocator.num_free() {
            return false;
        }
        for table in &mut self.tables {
            for _ in 0..missing(table) {
                table.pages.extend(allocator.allocate());
            }
        }
        self.state.allocate(&mut allocator);
        true
    }

    /// How many more pages would be held if a sequence with no pages yet, which starts with
    /// `prefix` and spans `total` pages, began to run.
    pub fn cost_of_starting(&mut self, prefix: Prefix, total: Pages) -> Pages {
        let hit = self
            .longest_hit(prefix, PageAllocator::has_in_pool)
            .num_pages;
        let allocator = self.allocator.borrow();
        let num_held_by_others = (0..self.tables.len())
            .flat_map(|group| self.pages_of_hit(group, hit, &allocator.prefix_cache))
            .filter(|&(_, page)| allocator.is_held(page))
            .count();
        let needed = self.needed(hit * self.page_size.get(), total);
        needed.saturating_sub(Pages(num_held_by_others))
    }

    /// Has the host's copies of pages brought back into the pool, if they make for a longer hit.
    pub fn restore_from_host(&mut self, prefix: Prefix) {
        if self.allocator.borrow().host.size() == Pages(0) {
            return;
        }
        let hit = self
            .longest_hit(prefix, PageAllocator::has_anywhere)
            .num_pages;
        let [.., last_hash] = self.hashes[self.num_full_pages..hit] else {
            return;
        };
        let mut keys = Vec::new();
        for number in self.num_full_pages..hit {
            let groups = 0..self.tables.len();
            let needing = groups.filter(|&group| self.numbers_of_hit(group, hit).contains(&number));
            keys.extend(needing.map(|group| self.key(group, number)));
        }
        keys.extend(self.state.snapshot_keys(last_hash));
        self.allocator.borrow_mut().restore(&keys);
    }

    /// Shares the cached pages that hold more of `prefix`, in place of any of the sequence's own.
    /// The hit counts the full pages that the sequence had already.
    pub fn reuse_cached_prefix(&mut self, prefix: Prefix) -> CacheHit {
        let num_wanted = prefix.num_full_pages(self.page_size);
        let hit = self.longest_hit(prefix, PageAllocator::has_in_pool);
        if num_wanted <= self.num_full_pages {
            return hit;
        }
        let num_tokens = hit.num_pages * self.page_size.get();
        let allocator = &mut *self.allocator.borrow_mut();
        for group in 0..self.tables.len() {
            let cached_pages = self.pages_of_hit(group, hit.num_pages, &allocator.prefix_cache);
            let table = &mut self.tables[group];
            table.release_before(
                table.spec.first_needed_page(num_tokens, self.page_size),
                allocator,
            );
            for (number, page) in cached_pages {
                table.share(number, page, allocator);
            }
            if hit.num_pages_with_kv < num_wanted {
                allocator
                    .prefix_cache
                    .note_miss(self.key(group, hit.num_pages_with_kv));
            }
        }

        if let [.., last_hash] = self.hashes[self.num_full_pages..hit.num_pages]
            && let Some(snapshot) = self.state.find_snapshot(last_hash, &allocator.prefix_cache)
        {
            self.state.restore(snapshot, allocator);
        }
        for &hash in &self.hashes[hit.num_pages..hit.num_pages_with_kv] {
            RecurrentState::note_miss(hash, &mut allocator.prefix_cache);
        }
        self.num_full_pages = hit.num_pages;
        hit
    }

    /// Keeps every page that is not full yet out of the prefix cache.
    pub fn poison(&mut self) {
        self.is_poisoned = true;
    }

    pub fn is_poisoned(&self) -> bool {
        self.is_poisoned
    }

    /// Records that a step has computed the rest of `computed`. The pages that it has filled are
    /// offered to the prefix cache, and the pages that have fallen behind a window are released.
    /// The recurrent state that the step wrote becomes the current one.
    pub fn commit(&mut self, computed: Prefix) {
        self.hash_pages(computed);
        let newly_full = self.num_full_pages..computed.num_full_pages(self.page_size);
        let allocator = &mut *self.allocator.borrow_mut();
        for (group, table) in self.tables.iter_mut().enumerate() {
            for number in newly_full.clone() {
                if !self.is_poisoned
                    && let Some(page) = table.page(number)
                {
                    let part = PagePart::Group(group);
                    let hash = self.hashes[number];
                    allocator.publish(PageKey { part, hash }, page);
                }
            }
            let first_needed = table
                .spec
                .first_needed_page(computed.tokens.len(), self.page_size);
            table.release_before(first_needed, allocator);
        }
        self.state.advance(allocator);
        self.num_full_pages = self.num_full_pages.max(newly_full.end);
    }

    /// Offers the recurrent state to the prefix cache. The last commit must have ended with a page.
    pub fn take_snapshot(&mut self) {
        if let Some(&hash) = self.hashes[..self.num_full_pages].last()
            && !self.is_poisoned
        {
            self.state
                .take_snapshot(hash, &mut self.allocator.borrow_mut());
        }
    }

    pub fn follow(&mut self, moves: &PageMoves) {
        let in_tables = self.tables.iter_mut().flat_map(|table| &mut table.pages);
        for page in in_tables.chain(self.state.pages_mut()) {
            if let Some(&moved) = moves.get(page) {
                *page = moved;
            }
        }
    }

    /// Returns every page. The last pages go first, in all groups alike, so that a prefix is
    /// evicted from its end.
    pub fn free(&mut self) {
        let mut allocator = self.allocator.borrow_mut();
        self.state.free(&mut allocator);
        let end = self.tables.iter().map(BlockTable::end).max().unwrap_or(0);
        for number in (0..end).rev() {
            for page in self.tables.iter().filter_map(|table| table.page(number)) {
                allocator.release(page);
            }
        }
        for table in &mut self.tables {
            table.pages.clear();
            table.first_page = 0;
        }
        self.num_full_pages = 0;
    }

    /// Forgets the hashes too, for a sequence whose keys and values are no longer what they were.
    pub fn reset(&mut self) {
        self.free();
        self.hashes.clear();
    }

    /// For a hit, every group must have the pages that the next token attends to, and the recurrent
    /// state must have a snapshot.
    fn longest_hit(
        &mut self,
        prefix: Prefix,
        has: fn(&PageAllocator, PageKey) -> bool,
    ) -> CacheHit {
        self.hash_pages(prefix);
        let allocator = self.allocator.borrow();
        let mut longest = CacheHit {
            num_pages: self.num_full_pages,
            num_pages_with_kv: self.num_full_pages,
        };
        let mut latest_gaps = vec![None; self.tables.len()];
        for number in self.num_full_pages..prefix.num_full_pages(self.page_size) {
            let next_position = (number + 1) * self.page_size.get();
            let mut has_kv = true;
            for (group, table) in self.tables.iter().enumerate() {
                if !has(&allocator, self.key(group, number)) {
                    if table.spec == CacheSpec::Full {
                        return longest;
                    }
                    latest_gaps[group] = Some(number);
                }
                let first_needed = table.spec.first_needed_page(next_position, self.page_size);
                has_kv &= latest_gaps[group].is_none_or(|gap| gap < first_needed);
            }
            if has_kv {
                longest.num_pages_with_kv = number + 1;
                let mut snapshot = self.state.snapshot_keys(self.hashes[number]);
                if snapshot.all(|key| has(&allocator, key)) {
                    longest.num_pages = number + 1;
                }
            }
        }
        longest
    }

    /// The cached pages, each with its number, that a group takes for a hit of this many pages.
    fn pages_of_hit(&self, group: usize, hit: usize, cache: &PrefixCache) -> Vec<(usize, PageId)> {
        self.numbers_of_hit(group, hit)
            .filter_map(|number| Some((number, cache.get(self.key(group, number))?)))
            .collect()
    }

    fn numbers_of_hit(&self, group: usize, hit: usize) -> Range<usize> {
        let spec = self.tables[group].spec;
        let first_needed = spec.first_needed_page(hit * self.page_size.get(), self.page_size);
        first_needed.max(self.num_full_pages)..hit
    }

    fn key(&self, group: usize, number: usize) -> PageKey {
        PageKey {
            part: PagePart::Group(group),
            hash: self.hashes[number],
        }
    }
}

impl Drop for BlockTables {
    fn drop(&mut self) {
        self.free();
    }
}
