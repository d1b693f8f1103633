//! The addresses within the node's blocks that are someone else's: the node's own, those of another plugin's pods,
//! and those that a pool allocated before the block arrived.

use std::{collections::BTreeMap, net::IpAddr};

use berth_proto::wire::Code;
use ipnet::IpNet;

use crate::{
    attachments::messages::{NotAdmitted, Wait},
    claims::messages::{Span, first_addresses},
    cluster::listed::Listed,
    state::context::{Context, Signal},
    store::messages::Note,
};

/// Of one allocation, the ledger passes over this many addresses. An ADD that gets further is refused.
const MAX_SKIPPED: usize = 4096;

#[derive(Default)]
pub struct Reserved {
    /// The cluster's IPAllocations, by name.
    allocations: BTreeMap<String, Span>,
    /// Those that reach into a podCIDR of this node.
    overlapping: BTreeMap<String, Span>,
    /// The blocks in which the host has been surveyed. None before the first survey.
    surveyed: Option<Vec<IpNet>>,
    /// What the survey found in use, with the user.
    in_use: BTreeMap<IpAddr, String>,
}

fn part_in((first, last): Span, block: IpNet) -> Option<Span> {
    Some((first.max(block.network()), last.min(block.broadcast()))).filter(|(first, last)| first <= last)
}

/// A pooled block is itself an allocation, so it holds no other.
fn parts_in_pod_cidrs(span: Span, cx: &Context) -> impl Iterator<Item = Span> {
    cx.ledger.blocks().iter().filter(|it| !it.is_pooled()).filter_map(move |block| part_in(span, block.cidr()))
}

impl Reserved {
    pub fn new(stored: BTreeMap<String, Span>) -> Self {
        Self { allocations: stored.clone(), overlapping: stored, ..Self::default() }
    }

    pub fn is_surveyed(&self) -> bool {
        self.surveyed.is_some()
    }

    /// Whether the block has been surveyed, and so has its routes too.
    pub fn covers(&self, block: &IpNet) -> bool {
        self.surveyed.iter().flatten().any(|surveyed| surveyed.contains(block))
    }

    /// Whether the kernel has lost the routes of a block that was given up, or another block here needs the same ones.
    /// Until then a router could learn of it from two nodes.
    pub fn is_withdrawn(&self, block: &IpNet, cx: &Context) -> bool {
        self.surveyed.as_ref().is_some_and(|all| !all.contains(block)) || cx.block_cidrs().contains(block)
    }

    pub fn foreign_user_in(&self, block: &IpNet) -> Option<(&IpAddr, &String)> {
        self.in_use.range(block.network()..=block.broadcast()).next()
    }

    /// Whether addresses that the ledger picked may be given out.
    pub fn check(&self, addresses: &[IpAddr]) -> Result<(), NotAdmitted> {
        if !addresses.iter().all(|address| self.covers(&IpNet::from(*address))) {
            return Err(Wait::Survey.into());
        }
        for (name, (first, last)) in &self.overlapping {
            if let Some(address) = addresses.iter().find(|address| (first..=last).contains(address)) {
                let why =
                    format!("{address} is part of the IPAllocation {name}; give this node a block outside the pools");
                return Err(Code::TAKEN.because(why).into());
            }
        }
        Ok(())
    }

    pub fn set_survey(&mut self, mut blocks: Vec<IpNet>, in_use: BTreeMap<IpAddr, String>, cx: &mut Context) {
        blocks.retain(|block| cx.ledger.blocks().iter().any(|it| it.cidr() == *block));
        // Only now is it known which entries to spare. At the start, a crash may have come between a DEL and its flush.
        blocks.iter().filter(|block| !self.covers(block)).for_each(|block| cx.signal(Signal::Stale(*block)));
        self.surveyed = Some(blocks);
        if std::mem::replace(&mut self.in_use, in_use) != self.in_use {
            self.update_ledger(cx);
        }
    }

    pub fn follow_blocks(&mut self, cx: &mut Context) {
        let blocks = cx.block_cidrs();
        self.surveyed.iter_mut().for_each(|surveyed| surveyed.retain(|block| blocks.contains(block)));
        self.update_ledger(cx);
    }

    pub fn set_allocations(&mut self, all: Listed<String, Span>, cx: &mut Context) {
        all.replace(&mut self.allocations);
        self.update_ledger(cx);
    }

    pub fn set_allocation(&mut self, name: String, span: Option<Span>, cx: &mut Context) {
        let old = match span {
            Some(span) => self.allocations.insert(name, span),
            None => self.allocations.remove(&name),
        };
        if old != span && old.into_iter().chain(span).any(|span| parts_in_pod_cidrs(span, cx).next().is_some()) {
            self.update_ledger(cx);
        }
    }

    fn update_ledger(&mut self, cx: &mut Context) {
        let (mut foreign, mut overlapping) = (self.in_use.clone(), BTreeMap::new());
        for (name, span) in &self.allocations {
            for part in parts_in_pod_cidrs(*span, cx) {
                overlapping.insert(name.clone(), *span);
                foreign.extend(first_addresses(part, MAX_SKIPPED).map(|it| (it, format!("the IPAllocation {name}"))));
            }
        }
        if overlapping != self.overlapping {
            cx.store.note(Note::Allocations(overlapping.clone()));
            self.overlapping = overlapping;
        }
        for freed in cx.ledger.set_foreign(foreign) {
            cx.signal(Signal::Stale(freed.into()));
        }
    }
}
