//! The state of every KV page. A page is held by one or more sequences, or cached, or empty.
//!
//! A cached page keeps its keys and values until something else needs the room, so it counts as
//! free. It is then copied to the host, from where it can be restored.

use std::collections::{BTreeMap, BTreeSet};

use plimsoll_units::Pages;

use super::{
    PageId, PageMoves,
    host_index::HostIndex,
    prefix_cache::{PageKey, PrefixCache},
};

#[derive(Debug, Clone, Copy, Default)]
struct Page {
    ref_count: usize,
    /// The page's key in `PageAllocator::cached`, while it is there.
    release_serial: u64,
}

#[derive(Debug, Default)]
pub(super) struct PageAllocator {
    pages: Vec<Page>,
    /// The lowest page is handed out first, which leaves little to move when the pool shrinks.
    empty: BTreeSet<PageId>,
    /// The least recently released page comes first, and is evicted first.
    cached: BTreeMap<u64, PageId>,
    num_releases: u64,
    pub prefix_cache: PrefixCache,
    pub host: HostIndex,
}

impl PageAllocator {
    pub fn size(&self) -> Pages {
        Pages(self.pages.len())
    }

    pub fn num_cached(&self) -> Pages {
        Pages(self.cached.len())
    }

    pub fn num_free(&self) -> Pages {
        Pages(self.empty.len()) + self.num_cached()
    }

    pub fn num_held(&self) -> Pages {
        self.size().saturating_sub(self.num_free())
    }

    pub fn is_held(&self, id: PageId) -> bool {
        self.pages[id.index()].ref_count > 0
    }

    /// Takes an empty page, or else evicts a cached one.
    pub fn allocate(&mut self) -> Option<PageId> {
        if self.empty.is_empty() {
            self.evict_oldest();
        }
        let id = self.empty.pop_first()?;
        self.pages[id.index()].ref_count = 1;
        Some(id)
    }

    /// Adds a holder to a page of the prefix cache.
    pub fn share(&mut self, id: PageId) {
        let page = &mut self.pages[id.index()];
        if page.ref_count == 0 {
            self.cached.remove(&page.release_serial);
        }
        page.ref_count += 1;
    }

    /// Offers a held page to the prefix cache. If nobody holds the page that has the same contents,
    /// this one takes its place, so that the contents are kept as long as they are used.
    pub fn publish(&mut self, key: PageKey, id: PageId) {
        if let Some(other) = self.prefix_cache.get(key) {
            if self.is_held(other) {
                return;
            }
            self.cached
                .remove(&self.pages[other.index()].release_serial);
            self.empty.insert(other);
        }
        self.prefix_cache.insert(key, id);
    }

    pub fn release(&mut self, id: PageId) {
        let page = &mut self.pages[id.index()];
        page.ref_count -= 1;
        if page.ref_count > 0 {
            return;
        }
        if self.prefix_cache.contains_page(id) {
            self.num_releases += 1;
            page.release_serial = self.num_releases;
            self.cached.insert(page.release_serial, id);
        } else {
            self.empty.insert(id);
        }
    }

    pub fn has_in_pool(&self, key: PageKey) -> bool {
        self.prefix_cache.get(key).is_some()
    }

    pub fn has_anywhere(&self, key: PageKey) -> bool {
        self.has_in_pool(key) || self.host.contains(key)
    }

    /// Brings those of a prefix's pages that only the host has back into the pool, as cached pages.
    /// It does nothing if there is no room for them all.
    pub fn restore(&mut self, keys: &[PageKey]) {
        // The pages that are here already are held meanwhile, so that none makes room for another.
        let mut held = Vec::new();
        let mut missing = Vec::new();
        for &key in keys {
            match self.prefix_cache.get(key) {
                Some(page) => {
                    self.share(page);
                    held.push(page);
                }
                None => missing.push(key),
            }
        }
        if Pages(missing.len()) <= self.num_free() {
            for &key in missing.iter().rev() {
                self.host.note_use(key);
            }
            for key in missing {
                let Some(page) = self.restore_one(key) else {
                    break;
                };
                held.push(page);
            }
        }
        for page in held.into_iter().rev() {
            self.release(page);
        }
    }

    /// Returns `None` if the host has forgotten the page, to make room for one that was evicted.
    fn restore_one(&mut self, key: PageKey) -> Option<PageId> {
        let page = self.allocate()?;
        if !self.host.contains(key) {
            self.release(page);
            return None;
        }
        self.prefix_cache.note_miss(key);
        self.prefix_cache.insert(key, page);
        self.host.restore(key, page);
        Some(page)
    }

    /// Changes the size, though not to less than is held. Cached pages stay as far as they fit.
    pub fn resize(&mut self, size: Pages) -> PageMoves {
        let old_size = self.pages.len();
        let new_size = size.max(self.num_held()).0;
        self.empty.extend((old_size..new_size).map(PageId::at));
        let num_evictions = old_size.saturating_sub(new_size + self.empty.len());
        for _ in 0..num_evictions {
            self.evict_oldest();
        }

        let empty_past_the_end = self.empty.split_off(&PageId::at(new_size));
        let mut moves = PageMoves::new();
        for from in (new_size..old_size).map(PageId::at) {
            if !empty_past_the_end.contains(&from)
                && let Some(to) = self.empty.pop_first()
            {
                self.move_page(from, to);
                moves.insert(from, to);
            }
        }
        self.pages.resize(new_size, Page::default());
        self.prefix_cache.has_missed = false;
        moves
    }

    fn evict_oldest(&mut self) {
        if let Some((_, id)) = self.cached.pop_first() {
            if let Some(key) = self.prefix_cache.evict(id) {
                self.host.save(id, key);
            }
            self.empty.insert(id);
        }
    }

    fn move_page(&mut self, from: PageId, to: PageId) {
        let page = self.pages[from.index()];
        self.pages[to.index()] = page;
        self.prefix_cache.follow_move(from, to);
        if page.ref_count == 0 {
            self.cached.insert(page.release_serial, to);
        }
    }
}
