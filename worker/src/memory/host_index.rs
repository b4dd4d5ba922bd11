//! Which cached pages have a copy in host memory. This only decides, and lists the copies to make.
//!
//! A page's copy has the key that the page had in the prefix cache. That covers its scope, so
//! tenants stay apart on the host as they do on the GPU.

use std::{
    collections::{BTreeMap, HashMap},
    mem,
};

use plimsoll_units::Pages;

use super::{PageId, PageKey};

/// These must be carried out in their order, and before anything else writes to the KV cache.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Transfer {
    /// Copy a page to the host.
    Save(PageId, PageKey),
    /// Copy the host's page into the pool.
    Restore(PageKey, PageId),
    /// Free the host's page.
    Forget(PageKey),
}

#[derive(Debug, Clone, Copy, Default)]
pub struct HostLimits {
    /// The most pages on the host.
    pub capacity: Pages,
    /// How many more pages may be copied there. Any others are lost when they are evicted.
    pub saves: Pages,
}

#[derive(Debug, Default)]
pub(super) struct HostIndex {
    limits: HostLimits,
    /// When each page was last used, as a count of uses.
    last_uses: HashMap<PageKey, u64>,
    /// The least recently used page comes first, and is forgotten first.
    by_last_use: BTreeMap<u64, PageKey>,
    num_uses: u64,
    transfers: Vec<Transfer>,
}

impl HostIndex {
    pub fn size(&self) -> Pages {
        Pages(self.last_uses.len())
    }

    pub fn contains(&self, key: PageKey) -> bool {
        self.last_uses.contains_key(&key)
    }

    pub fn set_limits(&mut self, limits: HostLimits) {
        self.limits = limits;
        self.shrink_to(limits.capacity);
    }

    /// Keeps the contents of a page that is being evicted, if the limits allow.
    pub fn save(&mut self, page: PageId, key: PageKey) {
        if !self.contains(key) {
            let HostLimits { capacity, saves } = self.limits;
            if capacity == Pages(0) || saves == Pages(0) {
                return;
            }
            self.limits.saves = saves.saturating_sub(Pages(1));
            self.shrink_to(capacity.saturating_sub(Pages(1)));
            self.transfers.push(Transfer::Save(page, key));
        }
        self.note_use(key);
    }

    /// The host keeps its copy, so the page's next eviction costs nothing.
    pub fn restore(&mut self, key: PageKey, page: PageId) {
        self.transfers.push(Transfer::Restore(key, page));
    }

    /// Makes a page the last to be forgotten.
    pub fn note_use(&mut self, key: PageKey) {
        self.num_uses += 1;
        if let Some(earlier) = self.last_uses.insert(key, self.num_uses) {
            self.by_last_use.remove(&earlier);
        }
        self.by_last_use.insert(self.num_uses, key);
    }

    /// Gives up the saves that have not been carried out, because their pages are gone.
    pub fn cancel_saves(&mut self) {
        let is_save = |transfer: &mut Transfer| matches!(transfer, Transfer::Save(..));
        for transfer in self.transfers.extract_if(.., is_save) {
            if let Transfer::Save(_, key) = transfer
                && let Some(last_use) = self.last_uses.remove(&key)
            {
                self.by_last_use.remove(&last_use);
            }
        }
    }

    pub fn take_transfers(&mut self) -> Vec<Transfer> {
        let mut transfers = mem::take(&mut self.transfers);
        // A pool that is larger than the host's room would copy pages only to forget them.
        let is_restore = |transfer: &Transfer| matches!(transfer, Transfer::Restore(..));
        if !transfers.iter().any(is_restore) {
            transfers.retain(|transfer| match transfer {
                Transfer::Save(_, key) => self.contains(*key),
                _ => true,
            });
        }
        transfers
    }

    fn shrink_to(&mut self, size: Pages) {
        while self.size() > size
            && let Some((_, key)) = self.by_last_use.pop_first()
        {
            self.last_uses.remove(&key);
            self.transfers.push(Transfer::Forget(key));
        }
    }
}
