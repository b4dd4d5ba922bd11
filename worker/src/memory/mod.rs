//! The KV cache: its tensors, who holds which page of them, and what the pages are known to hold.

mod allocator;
mod block_table;
mod block_tables;
mod cache;
mod host_index;
mod pool;
mod prefix_cache;
mod slabs;
mod state;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

pub use self::{
    block_table::{BlockTable, NeededPages},
    block_tables::{AwaitedPrefix, BlockTables, CacheHit},
    cache::{KvCache, StageCache},
    host_index::{HostLimits, Transfer},
    pool::PagePool,
    prefix_cache::{PageKey, PagePart, Prefix},
    slabs::Slabs,
    state::StatePages,
};

/// A page's index in the KV cache.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PageId(pub u32);

impl PageId {
    pub fn at(index: usize) -> Self {
        Self(index as u32)
    }

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Where pages went when the pool shrank.
pub type PageMoves = BTreeMap<PageId, PageId>;
