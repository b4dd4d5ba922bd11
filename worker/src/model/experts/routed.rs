//! Which of a layer's routed experts are on its device, and which are on the host.
//!
//! A move first loads experts on the side that gains them, and then [settles](RoutedExperts::settle),
//! which frees the other copies. Settling for the old number instead undoes a move that has failed.

use std::{cell::RefCell, cmp::Reverse};

use plimsoll_model::config;

use super::{ExpertReads, ExpertSet, usage::Usage};
use crate::{Result, model::loader::Loader};

pub struct RoutedExperts {
    pub(super) on_device: Option<ExpertSet>,
    pub(super) on_host: Option<ExpertSet>,
    /// The experts on the device, in the order in which their places there were allocated. The last
    /// ones leave first, because only memory that lies side by side goes back to the driver.
    places: Vec<usize>,
    pub(super) usage: RefCell<Usage>,
}

/// An expert on the host that is read more than one on the device.
#[derive(Debug, Clone, Copy)]
pub struct Trade {
    arriving: usize,
    place: usize,
    /// How many more reads the arriving expert has had.
    pub gain: u32,
}

impl RoutedExperts {
    /// Neither side has any yet.
    pub fn new(num_experts: usize) -> Self {
        Self {
            on_device: None,
            on_host: None,
            places: Vec::new(),
            usage: RefCell::new(Usage::new(num_experts)),
        }
    }

    pub fn all_on_device(&self) -> Option<&ExpertSet> {
        self.on_device.as_ref().filter(|_| self.on_host.is_none())
    }

    pub fn num_on_device(&self) -> usize {
        self.places.len()
    }

    /// Loads the most read of the other experts on the device, until that has `count`.
    pub fn fill_device(
        &mut self,
        loader: &Loader,
        experts: &config::Experts,
        count: usize,
    ) -> Result<()> {
        let mut others: Vec<usize> = (0..experts.routed.len()).collect();
        others.retain(|&expert| !has(&self.on_device, expert));
        let usage = self.usage.get_mut();
        others.sort_by_key(|&expert| Reverse(usage.reads(expert)));
        others.truncate(count.saturating_sub(self.places.len()));
        for expert in others {
            insert(&mut self.on_device, loader, experts, expert)?;
            self.places.push(expert);
        }
        Ok(())
    }

    /// Loads on the host each expert that the device lacks if it keeps `count`.
    pub fn fill_host(
        &mut self,
        loader: &Loader,
        experts: &config::Experts,
        count: usize,
    ) -> Result<()> {
        let staying = &self.places[..count.min(self.places.len())];
        for expert in 0..experts.routed.len() {
            if !staying.contains(&expert) && !has(&self.on_host, expert) {
                insert(&mut self.on_host, loader, experts, expert)?;
            }
        }
        Ok(())
    }

    /// Leaves at most `count` experts on the device, and none on both sides.
    pub fn settle(&mut self, count: usize) {
        for expert in self.places.split_off(count.min(self.places.len())) {
            remove(&mut self.on_device, expert);
        }
        for &expert in &self.places {
            remove(&mut self.on_host, expert);
        }
        for set in [&mut self.on_device, &mut self.on_host] {
            set.take_if(|set| set.members().is_empty());
        }
    }

    /// The trade of the host's most read expert for the device's least read one, if it is worthwhile.
    pub fn best_trade(&self) -> Option<Trade> {
        let usage = self.usage.borrow();
        let on_host = self.on_host.as_ref()?.members().iter().copied();
        let arriving = on_host.max_by_key(|&expert| usage.reads(expert))?;
        let place = (0..self.places.len()).min_by_key(|&place| usage.reads(self.places[place]))?;
        Some(Trade {
            arriving,
            place,
            gain: usage.clear_lead(arriving, self.places[place])?,
        })
    }

    /// The arriving expert takes the memory that the leaving one has just freed. If that fails, both
    /// are on the host.
    pub fn trade(
        &mut self,
        trade: Trade,
        device: &Loader,
        host: &Loader,
        experts: &config::Experts,
    ) -> Result<()> {
        let leaving = self.places[trade.place];
        insert(&mut self.on_host, host, experts, leaving)?;
        remove(&mut self.on_device, leaving);
        self.places.remove(trade.place);
        insert(&mut self.on_device, device, experts, trade.arriving)?;
        self.places.insert(trade.place, trade.arriving);
        remove(&mut self.on_host, trade.arriving);
        Ok(())
    }

    /// Reads are counted only while the host routes, which it does if it has any of the experts.
    pub fn reads(&self) -> ExpertReads {
        let Some(on_host) = &self.on_host else {
            return ExpertReads::default();
        };
        let usage = self.usage.borrow();
        let reads = |&expert: &usize| u64::from(usage.reads(expert));
        ExpertReads {
            on_gpu: self.places.iter().map(reads).sum(),
            on_host: on_host.members().iter().map(reads).sum(),
        }
    }
}

pub(super) fn has(set: &Option<ExpertSet>, expert: usize) -> bool {
    set.as_ref()
        .is_some_and(|set| set.members().contains(&expert))
}

fn insert(
    set: &mut Option<ExpertSet>,
    loader: &Loader,
    experts: &config::Experts,
    expert: usize,
) -> Result<()> {
    let set = match set {
        Some(set) => set,
        None => set.insert(ExpertSet::empty(loader, experts)?),
    };
    set.insert(loader, expert, &experts.routed[expert])
}

fn remove(set: &mut Option<ExpertSet>, expert: usize) {
    if let Some(set) = set {
        set.remove(expert);
    }
}
