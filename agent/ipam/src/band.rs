//! A run of addresses, handed out so that a released one is reused as late as possible.
//!
//! Peers may still send to a released address, so it is "resting": it waits in a queue until no other is free.

use std::collections::{BTreeMap, BTreeSet};

/// Releases remembered per band. A forgotten address has rested longer than all of these.
pub const MAX_RESTING: usize = 1024;

#[derive(Debug)]
pub struct Band {
    first: u128,
    len: u128,
    /// Where the search for an address that is neither used nor resting resumes, counted from `first`.
    pub cursor: u64,
    used: BTreeSet<u128>,
    resting: BTreeMap<u128, u64>,
    resting_by_age: BTreeSet<(u64, u128)>,
}

impl Band {
    pub fn new(first: u128, len: u128) -> Self {
        Self { first, len, cursor: 0, used: BTreeSet::new(), resting: BTreeMap::new(), resting_by_age: BTreeSet::new() }
    }

    pub fn contains(&self, address: u128) -> bool {
        address.checked_sub(self.first).is_some_and(|offset| offset < self.len)
    }

    pub fn capacity(&self) -> u128 {
        self.len
    }

    pub fn used(&self) -> u128 {
        self.used.len() as u128
    }

    pub fn resting(&self) -> impl Iterator<Item = u128> {
        self.resting.keys().copied()
    }

    /// The first and last address.
    pub fn ends(&self) -> Option<[u128; 2]> {
        Some([self.first, self.first + self.len.checked_sub(1)?])
    }

    /// The resting addresses with the order of their release, newest first.
    pub fn releases(&self) -> impl Iterator<Item = (u64, u128)> {
        self.resting_by_age.iter().rev().copied()
    }

    pub fn next(&self) -> Option<u128> {
        self.next_fresh().or_else(|| self.resting_by_age.first().map(|(_, address)| *address))
    }

    /// The next address that is neither used nor resting.
    fn next_fresh(&self) -> Option<u128> {
        let busy = self.used() + self.resting.len() as u128;
        let steps = if busy < self.len { 0..busy + 1 } else { 0..0 };
        steps
            .map(|step| self.first + (u128::from(self.cursor) + step) % self.len)
            .find(|address| !self.used.contains(address) && !self.resting.contains_key(address))
    }

    /// Returns whether the address was resting.
    pub fn take(&mut self, address: u128) -> bool {
        if self.next_fresh() == Some(address) {
            self.cursor = ((address - self.first + 1) % self.len) as u64;
        }
        self.used.insert(address);
        self.dequeue(address)
    }

    /// Returns the address that had to be forgotten to make room.
    pub fn release(&mut self, address: u128, order: u64) -> Option<u128> {
        self.used.remove(&address);
        self.dequeue(address);
        self.resting.insert(address, order);
        self.resting_by_age.insert((order, address));
        let (_, oldest) = *self.resting_by_age.first().filter(|_| self.resting.len() > MAX_RESTING)?;
        self.dequeue(oldest);
        Some(oldest)
    }

    /// Returns whether the address was resting.
    fn dequeue(&mut self, address: u128) -> bool {
        self.resting.remove(&address).is_some_and(|order| self.resting_by_age.remove(&(order, address)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_come_back_in_order_of_release_even_past_the_queues_bound() {
        let len = MAX_RESTING as u128 + 50;
        let mut band = Band::new(100, len);
        let drain = |band: &mut Band| -> Vec<u128> {
            std::iter::from_fn(|| band.next().inspect(|address| _ = band.take(*address))).collect()
        };
        let all = drain(&mut band);
        assert_eq!(all, (100..100 + len).collect::<Vec<_>>());
        let released: Vec<u128> = all.into_iter().rev().collect();
        for (order, address) in released.iter().enumerate() {
            band.release(*address, order as u64);
        }
        assert_eq!(band.resting().count(), MAX_RESTING);
        let again = drain(&mut band);
        assert_eq!(BTreeSet::from_iter(&again[..50]), BTreeSet::from_iter(&released[..50]));
        assert_eq!(again[50..], released[50..]);
    }
}
