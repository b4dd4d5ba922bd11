//! The KV cache: its tensors, and who holds which page of them.

mod cache;
mod pool;

pub use cache::KvCache;
pub use pool::{PageId, PagePool, PageTable};
