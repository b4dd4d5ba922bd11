//! The pool of KV pages that all sequences and all cache groups draw on.

use std::{cell::RefCell, rc::Rc};

use plimsoll_units::{CacheSpec, PageSize, Pages};

use super::{BlockTables, HostLimits, PageMoves, Transfer, allocator::PageAllocator};

#[derive(Debug)]
pub struct PagePool {
    allocator: Rc<RefCell<PageAllocator>>,
    page_size: PageSize,
    groups: Vec<CacheSpec>,
    /// The pages of one copy of a sequence's recurrent state.
    state_pages: Pages,
}

impl PagePool {
    /// The pool has no pages until it is resized.
    pub fn new(page_size: PageSize, groups: &[CacheSpec], state_pages: Pages) -> Self {
        Self {
            allocator: Rc::default(),
            page_size,
            groups: groups.to_vec(),
            state_pages,
        }
    }

    pub fn size(&self) -> Pages {
        self.allocator.borrow().size()
    }

    /// The pages that sequences hold. A shared page counts once.
    pub fn held(&self) -> Pages {
        self.allocator.borrow().num_held()
    }

    /// The pages that only the prefix cache keeps.
    pub fn cached(&self) -> Pages {
        self.allocator.borrow().num_cached()
    }

    /// The pages of the prefix cache that have a copy on the host.
    pub fn on_host(&self) -> Pages {
        self.allocator.borrow().host.size()
    }

    /// The host keeps nothing until this is called.
    pub fn set_host_limits(&self, limits: HostLimits) {
        self.allocator.borrow_mut().host.set_limits(limits);
    }

    /// The copies that the pool has decided on since this was last called.
    pub fn take_transfers(&self) -> Vec<Transfer> {
        self.allocator.borrow_mut().host.take_transfers()
    }

    /// Gives up the saves that have not been taken yet.
    pub fn cancel_saves(&self) {
        self.allocator.borrow_mut().host.cancel_saves();
    }

    /// Whether a sequence has asked, since the last resize, for a page that had been evicted.
    pub fn has_missed_a_prefix(&self) -> bool {
        self.allocator.borrow().prefix_cache.has_missed
    }

    /// The block tables of a sequence that holds no page yet.
    pub fn empty_tables(&self) -> BlockTables {
        BlockTables::new(
            Rc::clone(&self.allocator),
            self.page_size,
            &self.groups,
            self.state_pages,
        )
    }

    /// Changes the size, though not to less than is held. Cached pages stay as far as they fit.
    /// The caller must then make the moves in the KV cache and in every sequence's tables.
    #[must_use]
    pub fn resize(&mut self, size: Pages) -> PageMoves {
        self.allocator.borrow_mut().resize(size)
    }
}
