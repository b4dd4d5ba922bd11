//! Who waits, and why.

use std::{collections::BTreeMap, time::Duration};

use super::{Admission, TenantId};

/// A tenant's requests. Each that waits is counted under one cause.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Standing {
    pub running: usize,
    /// The workers are full.
    pub for_room: usize,
    /// No worker could run them, even if it were idle.
    pub for_a_worker: usize,
    pub at_max_running: usize,
    pub at_rate: usize,
}

impl Admission {
    /// For every tenant that has had a request.
    pub fn standings(&self, now: Duration) -> BTreeMap<TenantId, Standing> {
        let (tenants, mut all) = (&self.books.tenants, BTreeMap::<_, Standing>::new());
        for entry in self.pools.values().flat_map(|pool| pool.parked()) {
            all.entry(entry.tenant).or_default().for_a_worker += 1;
        }
        for (tenant, account) in tenants.accounts() {
            let standing = all.entry(tenant).or_default();
            let others = account.waiting - standing.for_a_worker;
            standing.running = account.running;
            match (tenants.may_run(tenant), tenants.has_tokens(tenant, now)) {
                (false, _) => standing.at_max_running = others,
                (true, false) => standing.at_rate = others,
                (true, true) => standing.for_room = others,
            }
        }
        all
    }
}
