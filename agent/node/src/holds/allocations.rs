//! Keeps the node's blocks from handing out what a pool has allocated, as when a block arrives after the pool.

use std::{collections::BTreeMap, net::IpAddr};

use berth_proto::wire::{Code, Failure};
use ipnet::IpNet;

use super::model::{Span, first_addresses};
use crate::owner::{FLUSH_DELAY, Owner, Task};

/// Of one allocation, the ledger passes over this many addresses. An ADD that gets further is refused.
const MAX_SKIPPED: usize = 4096;
const NOTE: &str = "allocations";

#[derive(Default)]
pub(super) struct Allocations {
    all: BTreeMap<String, Span>,
    /// The parts that are in this node's blocks.
    in_blocks: Vec<(String, Span)>,
}

fn part_in((first, last): Span, block: IpNet) -> Option<Span> {
    Some((first.max(block.network()), last.min(block.broadcast()))).filter(|(first, last)| first <= last)
}

impl Owner {
    /// The API server may be away when the agent starts.
    pub(super) fn recall_allocations(&mut self) {
        self.holds.allocations.all = self.store.recall(NOTE).unwrap_or_default();
    }

    pub(super) fn set_allocations(&mut self, all: BTreeMap<String, Span>) {
        self.holds.allocations.all = all;
        self.reserve();
    }

    pub(super) fn set_allocation(&mut self, name: String, span: Option<Span>) {
        let all = &mut self.holds.allocations.all;
        let old = match span {
            Some(span) => all.insert(name, span),
            None => all.remove(&name),
        };
        let matters = |span: Span| self.ledger.blocks().iter().any(|block| part_in(span, block.cidr()).is_some());
        if old != span && old.into_iter().chain(span).any(matters) {
            self.reserve();
        }
    }

    /// Tells the ledger of every address in its blocks that is someone else's.
    pub(crate) fn reserve(&mut self) {
        let Allocations { all, in_blocks } = &mut self.holds.allocations;
        // A pooled block is itself an allocation, so it holds no other.
        let blocks: Vec<_> = self.ledger.blocks().iter().filter(|block| !block.is_pooled()).collect();
        let parts = all.iter().flat_map(|(name, span)| {
            blocks.iter().filter_map(|block| Some((name.clone(), part_in(*span, block.cidr())?)))
        });
        let was_empty = std::mem::replace(in_blocks, parts.collect()).is_empty();
        let mut foreign = self.routing.survey.held.clone();
        for (name, span) in in_blocks.iter() {
            foreign.extend(first_addresses(*span, MAX_SKIPPED).map(|it| (it, format!("the IPAllocation {name}"))));
        }
        if !(was_empty && in_blocks.is_empty()) {
            let kept: BTreeMap<_, _> = in_blocks.iter().map(|(name, _)| (name.clone(), all[name])).collect();
            self.remember(NOTE, &kept);
        }
        let freed = self.ledger.set_foreign(foreign);
        self.unflushed.extend(freed.into_iter().map(IpNet::from));
        self.agenda.after(Task::Flush, FLUSH_DELAY);
    }

    pub(crate) fn check_unallocated(&self, addresses: &[IpAddr]) -> Result<(), Failure> {
        for (name, (first, last)) in &self.holds.allocations.in_blocks {
            if let Some(address) = addresses.iter().find(|address| (first..=last).contains(address)) {
                let problem =
                    format!("{address} is part of the IPAllocation {name}; give this node a block outside the pools");
                return Err(Code::TAKEN.because(problem));
            }
        }
        Ok(())
    }
}
