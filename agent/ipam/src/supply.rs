//! When a node needs another block, and when it can give one back.
//!
//! A block becomes releasable in four steps, so that the scheduler never counts on addresses that have gone:
//!
//! 1. It stays empty and surplus for the whole return delay.
//! 2. It drains, which lowers the node's capacity.
//! 3. The lower capacity shows in the Node's status.
//! 4. A grace period passes, in which the scheduler sees that status.

#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use berth_proto::net::Family;
use ipnet::IpNet;

use crate::{ledger::Ledger, load::Load, record::Usage};

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// How many addresses of each family a node keeps ready for pods to come. At least one.
    pub spare: u32,
    /// How long a block must have been surplus before it goes back.
    pub return_delay: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self { spare: 4, return_delay: Duration::from_secs(60) }
    }
}

pub struct Facts<'a> {
    pub load: Load,
    /// The families in which every pod gets an address.
    pub families: &'a BTreeSet<Family>,
    /// Blocks that an operator wants back as soon as they are empty.
    pub unwanted: &'a BTreeSet<IpNet>,
    /// The capacity in the Node's status, as last seen.
    pub advertised: Option<u64>,
}

#[derive(Debug, Default)]
pub struct Decision {
    pub capacity: u64,
    /// How many more addresses the node should have.
    pub lacking: BTreeMap<Family, u64>,
    /// The families that have lacked no addresses for the whole return delay.
    pub has_headroom: BTreeSet<Family>,
    /// Blocks that the node can give back: no pod has or is owed an address of theirs.
    pub releasable: Vec<IpNet>,
}

pub struct Supply {
    settings: Settings,
    /// Since when each block has been empty and surplus.
    surplus_since: BTreeMap<IpNet, Instant>,
    /// Since when the capacity in the Node's status has left out each draining, empty block.
    lowered_since: BTreeMap<IpNet, Instant>,
    /// Since when each family has lacked no addresses.
    headroom_since: BTreeMap<Family, Instant>,
}

impl Supply {
    pub fn new(settings: Settings) -> Self {
        Self {
            settings,
            surplus_since: BTreeMap::new(),
            lowered_since: BTreeMap::new(),
            headroom_since: BTreeMap::new(),
        }
    }

    /// How long the scheduler gets to see a lower capacity, and to bind the pods that it placed before.
    fn grace(&self) -> Duration {
        (self.settings.return_delay / 6).clamp(Duration::from_secs(1), Duration::from_secs(10))
    }

    /// Decides what to ask for and what to give back. Also opens and drains the ledger's blocks.
    pub fn decide(&mut self, ledger: &mut Ledger, facts: &Facts, now: Instant) -> Decision {
        let mut decision = Decision::default();
        let was_surplus = std::mem::take(&mut self.surplus_since);
        for family in Family::BOTH {
            let lacking = self.open_or_drain(ledger, family, facts, &was_surplus, now);
            if lacking > 0 {
                self.headroom_since.remove(&family);
                decision.lacking.insert(family, lacking);
            } else if now - *self.headroom_since.entry(family).or_insert(now) >= self.settings.return_delay {
                decision.has_headroom.insert(family);
            }
        }
        let scarcest = facts.families.iter().map(|family| ledger.free(*family)).min();
        decision.capacity = facts.load.capacity(scarcest.unwrap_or(0));

        let was_lowered = std::mem::take(&mut self.lowered_since);
        let is_lowered = facts.advertised.is_some_and(|advertised| advertised <= decision.capacity);
        for block in ledger.blocks().iter().filter(|it| it.usage() == Usage::Draining && ledger.is_empty(it)) {
            let Some(since) = was_lowered.get(&block.cidr()).copied().or(is_lowered.then_some(now)) else { continue };
            self.lowered_since.insert(block.cidr(), since);
            let is_covered = ledger.free(block.family()) >= facts.load.owed.into();
            if is_lowered && is_covered && now - since >= self.grace() {
                decision.releasable.push(block.cidr());
            }
        }
        decision
    }

    /// Drains the blocks that the family can do without, and opens the rest. Returns how many addresses it lacks.
    fn open_or_drain(
        &mut self,
        ledger: &mut Ledger,
        family: Family,
        facts: &Facts,
        was_surplus: &BTreeMap<IpNet, Instant>,
        now: Instant,
    ) -> u64 {
        let blocks = ledger.blocks().iter().filter(|it| it.family() == family && it.usage() != Usage::Lost);
        let (unwanted, mut wanted): (Vec<_>, Vec<_>) = blocks.partition(|it| facts.unwanted.contains(&it.cidr()));
        let needed = u128::from(facts.load.owed) + u128::from(self.settings.spare);
        let free = wanted.iter().fold(0_u128, |sum, block| sum.saturating_add(block.free()));
        let mut excess = free.saturating_sub(needed);
        let mut usages: Vec<_> = unwanted.iter().map(|block| (block.cidr(), Usage::Draining)).collect();
        // Prefer to drain blocks that are draining already, and then the newest, since the oldest fill first.
        wanted.reverse();
        wanted.sort_by_key(|block| block.usage() != Usage::Draining);
        for block in wanted {
            let mut usage = Usage::Open;
            if block.is_pooled() && block.used() == 0 && block.capacity() <= excess {
                excess -= block.capacity();
                let since = was_surplus.get(&block.cidr()).copied().unwrap_or(now);
                self.surplus_since.insert(block.cidr(), since);
                if block.usage() == Usage::Draining || now - since >= self.settings.return_delay {
                    usage = Usage::Draining;
                }
            }
            usages.extend((usage != block.usage()).then_some((block.cidr(), usage)));
        }
        usages.into_iter().for_each(|(cidr, usage)| ledger.set_usage(cidr, usage));
        needed.saturating_sub(free) as u64
    }
}
