//! The pages of one sequence's recurrent state.
//!
//! A step reads one copy of the state and writes another, and only a commit swaps them. A step that
//! fails, or whose draft tokens are rejected, therefore leaves the state as it was.
//!
//! A state cannot be cut back to an earlier token as keys and values can. A prefix is reused only
//! as far as a snapshot, which is a copy that has been offered to the prefix cache. The cache knows
//! its pages by the hash of the last page of tokens that went into it.

use std::mem;

use plimsoll_units::Pages;

use super::{
    PageId,
    allocator::PageAllocator,
    prefix_cache::{PageHash, PageKey, PagePart, PrefixCache},
};

/// Where a step finds a sequence's recurrent state, and where it leaves the next. Both lists are
/// empty for a model that has none.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct StatePages<'a> {
    /// These pages are not read at position 0, where the state is zeros.
    pub source: &'a [PageId],
    pub target: &'a [PageId],
}

#[derive(Debug)]
pub(super) struct RecurrentState {
    /// The pages of one copy.
    num_pages: usize,
    current: Vec<PageId>,
    next: Vec<PageId>,
    /// Whether `current` is a snapshot, which must never be written again.
    is_snapshot: bool,
}

impl RecurrentState {
    pub fn new(pages: Pages) -> Self {
        Self {
            num_pages: pages.0,
            current: Vec::new(),
            next: Vec::new(),
            is_snapshot: false,
        }
    }

    pub fn pages(&self) -> StatePages<'_> {
        StatePages {
            source: &self.current,
            target: &self.next,
        }
    }

    pub fn pages_mut(&mut self) -> impl Iterator<Item = &mut PageId> {
        self.current.iter_mut().chain(&mut self.next)
    }

    pub fn is_snapshot(&self) -> bool {
        self.is_snapshot
    }

    pub fn needed(&self) -> Pages {
        Pages(2 * self.num_pages)
    }

    pub fn held(&self) -> Pages {
        Pages(self.current.len() + self.next.len())
    }

    /// The allocator must have enough free pages.
    pub fn allocate(&mut self, allocator: &mut PageAllocator) {
        for copy in [&mut self.current, &mut self.next] {
            for _ in copy.len()..self.num_pages {
                copy.extend(allocator.allocate());
            }
        }
    }

    /// Makes the copy that a step has written the current one.
    pub fn advance(&mut self, allocator: &mut PageAllocator) {
        mem::swap(&mut self.current, &mut self.next);
        if mem::take(&mut self.is_snapshot) {
            release(&mut self.next, allocator);
        }
    }

    /// Offers the current copy to the prefix cache, as the state after the page with this hash.
    pub fn take_snapshot(&mut self, hash: PageHash, allocator: &mut PageAllocator) {
        for (index, &page) in self.current.iter().enumerate() {
            allocator.publish(key(index, hash), page);
        }
        self.is_snapshot = !self.current.is_empty();
    }

    /// The pages of the snapshot after the page with this hash, if the cache has them all. A model
    /// without recurrent state always has its empty snapshot.
    pub fn find_snapshot(&self, hash: PageHash, cache: &PrefixCache) -> Option<Vec<PageId>> {
        self.snapshot_keys(hash).map(|key| cache.get(key)).collect()
    }

    pub fn snapshot_keys(&self, hash: PageHash) -> impl Iterator<Item = PageKey> + use<> {
        (0..self.num_pages).map(move |index| key(index, hash))
    }

    /// Shares a snapshot in place of the current copy.
    pub fn restore(&mut self, snapshot: Vec<PageId>, allocator: &mut PageAllocator) {
        for &page in &snapshot {
            allocator.share(page);
        }
        release(&mut self.current, allocator);
        self.is_snapshot = !snapshot.is_empty();
        self.current = snapshot;
    }

    /// Tells the prefix cache that a snapshot was wanted and missing. Its first page stands for it,
    /// because that page is evicted first.
    pub fn note_miss(hash: PageHash, cache: &mut PrefixCache) {
        cache.note_miss(key(0, hash));
    }

    pub fn free(&mut self, allocator: &mut PageAllocator) {
        release(&mut self.current, allocator);
        release(&mut self.next, allocator);
        self.is_snapshot = false;
    }
}

fn key(index: usize, hash: PageHash) -> PageKey {
    PageKey {
        part: PagePart::State(index),
        hash,
    }
}

fn release(copy: &mut Vec<PageId>, allocator: &mut PageAllocator) {
    for page in copy.drain(..) {
        allocator.release(page);
    }
}
