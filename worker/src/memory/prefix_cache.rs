//! The prefix cache: which full pages hold the keys and values of which tokens.
//!
//! A page is known by a hash of its own tokens and of the hash before it. A page can therefore be
//! found after the pages before it have been evicted, which a sliding window needs. The hash is
//! BLAKE3, so no client can construct a collision and read another's cache.

use std::collections::{HashMap, HashSet};

use plimsoll_units::PageSize;

use super::PageId;
use crate::image::{Tile, overlapping};

/// The cache remembers at least this many evictions.
const REMEMBERED_EVICTIONS: usize = 8192;

/// The start of a sequence, with everything that its keys and values depend on.
#[derive(Debug, Clone, Copy, Default)]
pub struct Prefix<'a> {
    pub tokens: &'a [u32],
    /// The sequence's image tiles, which may go on past `tokens`.
    pub tiles: &'a [Tile],
    /// Sequences in different scopes share nothing.
    pub scope: &'a str,
    /// The index of the sequence's LoRA adapter.
    pub adapter: Option<usize>,
    /// LongRoPE gives the same tokens other keys in a long sequence.
    pub has_long_rope: bool,
}

/// Names a full page together with every token before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct PageHash(blake3::Hash);

impl Prefix<'_> {
    pub fn num_full_pages(self, page_size: PageSize) -> usize {
        self.tokens.len() / page_size.get()
    }

    /// Extends `hashes`, which has those of the first pages, to every full page.
    pub(super) fn extend_hashes(self, hashes: &mut Vec<PageHash>, page_size: PageSize) {
        for index in hashes.len()..self.num_full_pages(page_size) {
            let parent = match hashes.last() {
                Some(PageHash(parent)) => *parent,
                None => blake3::Hasher::new()
                    .update(&[self.has_long_rope.into()])
                    .update(&self.adapter.unwrap_or(usize::MAX).to_le_bytes())
                    .update(self.scope.as_bytes())
                    .finalize(),
            };
            let positions = index * page_size.get()..(index + 1) * page_size.get();
            let mut hasher = blake3::Hasher::new_keyed(parent.as_bytes());
            hasher.update(bytemuck::cast_slice(&self.tokens[positions.clone()]));
            for word in overlapping(self.tiles, positions)
                .iter()
                .flat_map(Tile::identity)
            {
                hasher.update(&word.to_le_bytes());
            }
            hashes.push(PageHash(hasher.finalize()));
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct PageKey {
    pub part: PagePart,
    pub(super) hash: PageHash,
}

/// The same tokens have several pages.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum PagePart {
    /// Their keys and values in this cache group.
    Group(usize),
    /// This page of the recurrent state after them.
    State(usize),
}

#[derive(Debug, Default)]
pub(super) struct PrefixCache {
    pages: HashMap<PageKey, PageId>,
    keys: HashMap<PageId, PageKey>,
    /// The latest evictions and those before them. They only ever decide the pool's size.
    recent_evictions: HashSet<PageKey>,
    older_evictions: HashSet<PageKey>,
    /// Whether a sequence has asked for a page that had been evicted.
    pub has_missed: bool,
}

impl PrefixCache {
    pub fn get(&self, key: PageKey) -> Option<PageId> {
        self.pages.get(&key).copied()
    }

    pub fn contains_page(&self, page: PageId) -> bool {
        self.keys.contains_key(&page)
    }

    /// Records what `page` holds, in place of any other page that holds the same.
    pub fn insert(&mut self, key: PageKey, page: PageId) {
        if let Some(other) = self.pages.insert(key, page) {
            self.keys.remove(&other);
        }
        self.keys.insert(page, key);
    }

    /// Returns what the page held.
    pub fn evict(&mut self, page: PageId) -> Option<PageKey> {
        let key = self.keys.remove(&page)?;
        self.pages.remove(&key);
        if self.recent_evictions.len() == REMEMBERED_EVICTIONS {
            self.older_evictions = std::mem::take(&mut self.recent_evictions);
        }
        self.recent_evictions.insert(key);
        Some(key)
    }

    /// Notes that a sequence has to compute this page, which a larger pool might have kept.
    pub fn note_miss(&mut self, key: PageKey) {
        if self.get(key).is_none() {
            self.has_missed |= self.recent_evictions.remove(&key);
            self.has_missed |= self.older_evictions.remove(&key);
        }
    }

    pub fn follow_move(&mut self, from: PageId, to: PageId) {
        if let Some(key) = self.keys.remove(&from) {
            self.pages.insert(key, to);
            self.keys.insert(to, key);
        }
    }
}
