//! The page pool: every page is either free or in exactly one table.

use std::{cell::RefCell, rc::Rc};

use plimsoll_plan::units::Pages;

/// A page's index in the KV cache.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct PageId(pub u32);

#[derive(Debug)]
struct Stock {
    total: usize,
    /// Pages from this one on have never been handed out.
    untouched: usize,
    /// Reused first, so that few pages are ever touched.
    returned: Vec<PageId>,
}

impl Stock {
    fn free(&self) -> usize {
        self.total - self.untouched + self.returned.len()
    }
}

#[derive(Debug)]
pub struct PagePool(Rc<RefCell<Stock>>);

impl PagePool {
    pub fn new(total: Pages) -> Self {
        Self(Rc::new(RefCell::new(Stock { total: total.0, untouched: 0, returned: Vec::new() })))
    }

    pub fn free(&self) -> Pages {
        Pages(self.0.borrow().free())
    }

    /// The most pages that have been in use at once.
    pub fn touched(&self) -> Pages {
        Pages(self.0.borrow().untouched)
    }

    pub fn empty_table(&self) -> PageTable {
        PageTable { pages: Vec::new(), stock: Rc::clone(&self.0) }
    }
}

/// One sequence's pages, in order. Dropping it returns them.
#[derive(Debug)]
pub struct PageTable {
    pages: Vec<PageId>,
    stock: Rc<RefCell<Stock>>,
}

impl PageTable {
    pub fn pages(&self) -> &[PageId] {
        &self.pages
    }

    pub fn held(&self) -> Pages {
        Pages(self.pages.len())
    }

    /// Takes all the pages needed to hold `wanted`, or none.
    #[must_use]
    pub fn grow_to(&mut self, wanted: Pages) -> bool {
        let mut stock = self.stock.borrow_mut();
        if wanted.saturating_sub(self.held()).0 > stock.free() {
            return false;
        }
        while self.held() < wanted {
            let page = stock.returned.pop().unwrap_or_else(|| {
                stock.untouched += 1;
                PageId(stock.untouched as u32 - 1)
            });
            self.pages.push(page);
        }
        true
    }

    pub fn clear(&mut self) {
        self.stock.borrow_mut().returned.append(&mut self.pages);
    }
}

impl Drop for PageTable {
    fn drop(&mut self) {
        self.clear();
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 500, ..Default::default() })]

        #[test]
        fn every_page_is_free_or_in_one_table(total in 0..40_usize, moves in vec((0..6_usize, 0..4, 0..20_usize), 0..200)) {
            let pool = PagePool::new(Pages(total));
            let mut tables: Vec<_> = (0..6).map(|_| pool.empty_table()).collect();
            let mut most_held = 0;
            for (table, action, wanted) in moves {
                let (before, free) = (tables[table].pages().to_vec(), pool.free().0);
                match action {
                    0 => tables[table].clear(),
                    1 => tables[table] = pool.empty_table(),
                    _ => {
                        let grew = tables[table].grow_to(Pages(wanted));
                        prop_assert_eq!(grew, wanted <= before.len() + free);
                        prop_assert_eq!(tables[table].held().0, if grew { wanted.max(before.len()) } else { before.len() });
                        prop_assert!(tables[table].pages().starts_with(&before));
                    }
                }
                let held: Vec<_> = tables.iter().flat_map(PageTable::pages).collect();
                most_held = most_held.max(held.len());
                prop_assert_eq!(held.iter().collect::<BTreeSet<_>>().len(), held.len());
                prop_assert!(held.iter().all(|page| (page.0 as usize) < total));
                prop_assert_eq!(held.len() + pool.free().0, total);
                prop_assert_eq!(pool.touched(), Pages(most_held));
            }
            drop(tables);
            prop_assert_eq!(pool.free(), Pages(total));
        }
    }
}
