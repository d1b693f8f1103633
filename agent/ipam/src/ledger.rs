//! The node's blocks and attachments. No address has two holders here.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use berth_proto::{
    attachment::{Attachment, Key},
    list,
    net::{Family, check_block, overlap},
    wire::{Code, Failure},
};
use ipnet::IpNet;

use crate::{
    block::Block,
    record::{Journal, Record, RecordId, Usage},
};

#[derive(Debug, Default)]
pub struct Ledger {
    /// Oldest first.
    blocks: Vec<Block>,
    attachments: BTreeMap<Key, Attachment>,
    holders: BTreeMap<IpAddr, Key>,
    /// Addresses that something else on the node uses, with a description of it.
    foreign: BTreeMap<IpAddr, String>,
    releases: u64,
    /// Free addresses that cannot be used just yet. They are picked last.
    pub cooling: BTreeSet<IpAddr>,
    /// Changes that are not in the store yet. The caller clears it after a commit.
    pub journal: Journal,
}

impl Ledger {
    pub fn restore(records: &[Record]) -> Self {
        let mut ledger = Self::default();
        for record in records {
            if let Record::Block { cidr, order, pooled, usage, .. } = record {
                ledger.add_block(*cidr, *order, *pooled);
                ledger.set_usage(*cidr, *usage);
            }
        }
        ledger.blocks.sort_by_key(Block::order);
        let mut scratch = Journal::default();
        for record in records {
            if let Record::Released { address, order } = record
                && let Some(block) = block_of(&mut ledger.blocks, *address)
            {
                block.release(*address, *order, &mut scratch);
                ledger.releases = ledger.releases.max(*order);
            }
        }
        let mut duplicates = Journal::default();
        for record in records {
            if let Record::Attachment(attachment) = record
                && ledger.attach(Attachment::clone(attachment)).is_err()
            {
                duplicates.delete(record.id());
            }
        }
        for record in records {
            if let Record::Block { cidr, cursors, .. } = record
                && let Some(block) = ledger.blocks.iter_mut().find(|block| block.cidr() == *cidr)
            {
                block.set_cursors(*cursors);
            }
        }
        ledger.journal = duplicates;
        ledger
    }

    pub fn blocks(&self) -> &[Block] {
        &self.blocks
    }

    pub fn attachments(&self) -> impl Iterator<Item = &Attachment> {
        self.attachments.values()
    }

    pub fn get(&self, key: &Key) -> Option<&Attachment> {
        self.attachments.get(key)
    }

    pub fn holder(&self, address: IpAddr) -> Option<&Key> {
        self.holders.get(&address)
    }

    /// Every address that an attachment or something foreign uses.
    pub fn taken(&self) -> impl Iterator<Item = IpAddr> {
        self.holders.keys().chain(self.foreign.keys()).copied()
    }

    pub fn is_foreign(&self, address: IpAddr) -> bool {
        self.foreign.contains_key(&address)
    }

    /// An address of `attachment` whose block the node no longer has.
    pub fn stranded(&self, attachment: &Attachment) -> Option<IpAddr> {
        let from_blocks = attachment.addresses.iter().filter(|_| attachment.claimed.is_empty());
        from_blocks.copied().find(|address| !self.blocks.iter().any(|block| block.can_give(*address)))
    }

    /// How many addresses are free in the open blocks.
    pub fn free(&self, family: Family) -> u128 {
        let open = self.blocks.iter().filter(|block| block.family() == family && block.usage == Usage::Open);
        open.fold(0, |sum, block| sum.saturating_add(block.free()))
    }

    /// Whether no attachment has its address from `block`.
    pub fn is_empty(&self, block: &Block) -> bool {
        let mut holders = self.holders.range(block.cidr().network()..=block.cidr().broadcast());
        holders.all(|(_, key)| self.get(key).is_some_and(|attachment| !attachment.claimed.is_empty()))
    }

    /// Sets the podCIDRs, and returns those that are new. Attachments in a withdrawn one keep their addresses.
    pub fn set_blocks(&mut self, cidrs: &[IpNet]) -> Vec<IpNet> {
        for block in self.blocks.extract_if(.., |block| !block.is_pooled() && !cidrs.contains(&block.cidr())) {
            block.forget(&mut self.journal);
        }
        cidrs.iter().copied().filter(|cidr| self.add_block(*cidr, self.next_order(), false)).collect()
    }

    /// Adds a block that was cut from a pool, unless pods cannot use it or it overlaps another.
    pub fn add_pooled(&mut self, cidr: IpNet) -> bool {
        self.add_block(cidr, self.next_order(), true)
    }

    pub fn remove_block(&mut self, cidr: IpNet) {
        self.blocks.extract_if(.., |block| block.cidr() == cidr).for_each(|block| block.forget(&mut self.journal));
    }

    pub fn set_usage(&mut self, cidr: IpNet, usage: Usage) {
        if let Some(block) = self.blocks.iter_mut().find(|block| block.cidr() == cidr && block.usage != usage) {
            block.usage = usage;
            self.journal.put(block.record());
        }
    }

    fn next_order(&self) -> u64 {
        self.blocks.last().map_or(0, |block| block.order() + 1)
    }

    fn add_block(&mut self, cidr: IpNet, order: u64, is_pooled: bool) -> bool {
        if check_block(&cidr).is_err() || self.blocks.iter().any(|block| overlap(&block.cidr(), &cidr)) {
            return false;
        }
        let mut block = if is_pooled { Block::pooled(cidr, order) } else { Block::new(cidr, order) };
        self.journal.put(block.record());
        for address in self.taken().filter(|address| block.can_give(*address)).collect::<Vec<_>>() {
            block.take(address, &mut self.journal);
        }
        self.blocks.push(block);
        true
    }

    /// Replaces the addresses that something else on the node uses. Returns those that became free.
    pub fn set_foreign(&mut self, foreign: BTreeMap<IpAddr, String>) -> Vec<IpAddr> {
        let old = std::mem::replace(&mut self.foreign, foreign);
        for address in self.foreign.keys().filter(|address| !old.contains_key(address)) {
            if let Some(block) = block_of(&mut self.blocks, *address) {
                block.take(*address, &mut self.journal);
            }
        }
        old.into_keys().filter(|address| self.release(*address)).collect()
    }

    /// One address of each family that the node has: the requested one, or else the next free.
    pub fn pick(&self, requested: &[IpAddr]) -> Result<Vec<IpAddr>, Failure> {
        self.pick_without(None, requested)
    }

    /// Like [`Self::pick`], but the family `skipped` gets an address only if one is requested.
    pub fn pick_without(&self, skipped: Option<Family>, requested: &[IpAddr]) -> Result<Vec<IpAddr>, Failure> {
        for (index, address) in requested.iter().enumerate() {
            if let Some(other) = requested[..index].iter().find(|other| Family::of(*address).has(**other)) {
                let problem = format!("both {other} and {address} are requested; a pod gets one address per family");
                return Err(Code::INVALID_CONFIG.because(problem));
            }
            if !self.blocks.iter().any(|block| block.usage != Usage::Lost && block.can_give(*address)) {
                let blocks = list(self.blocks.iter().map(Block::cidr));
                let problem = format!("{address} is not a usable address of this node's blocks ({blocks})");
                return Err(Code::INVALID_CONFIG.because(problem));
            }
            self.check_free(*address)?;
        }
        let mut picked = Vec::new();
        for family in Family::BOTH {
            match requested.iter().find(|address| family.has(**address)) {
                Some(address) => picked.push(*address),
                None if skipped == Some(family) => {}
                None => picked.extend(self.next(family)?),
            }
        }
        Ok(picked)
    }

    fn next(&self, family: Family) -> Result<Option<IpAddr>, Failure> {
        let blocks = || self.blocks.iter().filter(|block| block.family() == family);
        let from = |usage| {
            let candidates = || blocks().filter(move |block| block.usage == usage).flat_map(Block::candidates);
            candidates().find(|address| !self.cooling.contains(address)).or_else(|| candidates().next())
        };
        match from(Usage::Open).or_else(|| from(Usage::Draining)) {
            None if blocks().next().is_some() => Err(Code::FULL.because(format!(
                "no free {family} address in {}: all {} are in use; remove pods from this node, or let it grow with a \
                 node-block IPClass whose pools have room",
                list(blocks().map(Block::cidr)),
                blocks().map(Block::used).sum::<u128>(),
            ))),
            next => Ok(next),
        }
    }

    fn check_free(&self, address: IpAddr) -> Result<(), Failure> {
        let attachment = self.holder(address).and_then(|key| self.get(key)).map(ToString::to_string);
        match attachment.as_ref().or(self.foreign.get(&address)) {
            Some(holder) => Err(Code::TAKEN.because(format!("{address} is held by {holder}"))),
            None => Ok(()),
        }
    }

    /// Records addresses from [`Self::pick`], or those of an attachment found in the kernel.
    pub fn attach(&mut self, attachment: Attachment) -> Result<(), Failure> {
        if self.attachments.contains_key(&attachment.key) {
            return Err(Code::EXISTS.because(format!("{attachment} is attached already")));
        }
        // Inside a block, a claim's own allocation counts as foreign.
        let can_clash = |address: &&IpAddr| attachment.claimed.is_empty() || self.holders.contains_key(address);
        attachment.addresses.iter().filter(can_clash).try_for_each(|address| self.check_free(*address))?;
        for address in &attachment.addresses {
            self.holders.insert(*address, attachment.key.clone());
            if let Some(block) = block_of(&mut self.blocks, *address) {
                block.take(*address, &mut self.journal);
            }
        }
        self.journal.put(Record::Attachment(attachment.clone().into()));
        self.attachments.insert(attachment.key.clone(), attachment);
        Ok(())
    }

    /// Call only when the attachment's veth has gone.
    pub fn detach(&mut self, key: &Key) -> Option<Attachment> {
        let attachment = self.attachments.remove(key)?;
        self.journal.delete(RecordId::Attachment(key.clone()));
        for address in &attachment.addresses {
            self.holders.remove(address);
            self.release(*address);
        }
        Some(attachment)
    }

    /// Returns whether the address went back to a block.
    fn release(&mut self, address: IpAddr) -> bool {
        let is_free = !self.holders.contains_key(&address) && !self.foreign.contains_key(&address);
        let Some(block) = block_of(&mut self.blocks, address).filter(|_| is_free) else { return false };
        self.releases += 1;
        block.release(address, self.releases, &mut self.journal);
        true
    }

    /// Replaces the stored attachments with those found in the kernel. Returns the attachments that cannot be kept,
    /// because an earlier one in `live` has their address.
    pub fn recover(&mut self, live: Vec<Attachment>) -> Vec<(Attachment, Failure)> {
        let addresses: BTreeMap<&Key, &Vec<IpAddr>> = live.iter().map(|live| (&live.key, &live.addresses)).collect();
        let dead = self.attachments().filter(|stored| addresses.get(&stored.key) != Some(&&stored.addresses));
        for key in dead.map(|stored| stored.key.clone()).collect::<Vec<_>>() {
            self.detach(&key);
        }
        let unknown: Vec<Attachment> = live.into_iter().filter(|live| self.get(&live.key).is_none()).collect();
        unknown.into_iter().filter_map(|live| self.attach(live.clone()).err().map(|why| (live, why))).collect()
    }
}

fn block_of(blocks: &mut [Block], address: IpAddr) -> Option<&mut Block> {
    blocks.iter_mut().find(|block| block.can_give(address))
}
