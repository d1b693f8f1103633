//! One range of a node's addresses, in two bands.

use std::net::IpAddr;

use berth_proto::net::{Family, number};
use ipnet::IpNet;

use crate::{
    band::Band,
    record::{Journal, Record, RecordId, Usage},
};

/// How many of the first usable addresses dynamic allocation takes last, in a range of `size`.
pub fn static_band_len(size: u128) -> u128 {
    if size <= 16 { 0 } else { (size / 16).clamp(16, 256) }
}

#[derive(Debug)]
pub struct Block {
    cidr: IpNet,
    order: u64,
    is_pooled: bool,
    pub(super) usage: Usage,
    /// The dynamic band, then the static one: the order in which they fill.
    bands: [Band; 2],
}

impl Block {
    /// A podCIDR, whose network address and IPv4 broadcast address are never given out.
    pub(super) fn new(cidr: IpNet, order: u64) -> Self {
        let span = number(cidr.broadcast()) - number(cidr.network());
        let usable = span.saturating_sub(Family::of(cidr.addr()).pick(1, 0));
        let lower = static_band_len(span.saturating_add(1));
        let first = number(cidr.network()).saturating_add(1);
        let bands = [Band::new(first + lower, usable - lower), Band::new(first, lower)];
        Self { cidr, order, is_pooled: false, usage: Usage::Open, bands }
    }

    /// A block cut from a pool, which uses every address. Its static band ends where a podCIDR's would.
    pub(super) fn pooled(cidr: IpNet, order: u64) -> Self {
        let first = number(cidr.network());
        let size = (number(cidr.broadcast()) - first).saturating_add(1);
        let lower = Some(static_band_len(size)).filter(|len| *len > 0).map_or(0, |len| len + 1);
        let bands = [Band::new(first + lower, size - lower), Band::new(first, lower)];
        Self { cidr, order, is_pooled: true, usage: Usage::Open, bands }
    }

    pub fn is_pooled(&self) -> bool {
        self.is_pooled
    }

    pub fn usage(&self) -> Usage {
        self.usage
    }

    pub fn free(&self) -> u128 {
        self.capacity() - self.used()
    }

    pub fn cidr(&self) -> IpNet {
        self.cidr
    }

    pub fn family(&self) -> Family {
        Family::of(self.cidr.addr())
    }

    pub fn capacity(&self) -> u128 {
        self.bands.iter().map(Band::capacity).sum()
    }

    pub fn used(&self) -> u128 {
        self.bands.iter().map(Band::used).sum()
    }

    pub fn static_band(&self) -> Option<[IpAddr; 2]> {
        Some(self.bands[1].ends()?.map(|address| self.family().address(address)))
    }

    /// Up to `limit` free addresses, the one released last first.
    pub fn last_released(&self, limit: usize) -> Vec<IpAddr> {
        let mut releases: Vec<_> = self.bands.iter().flat_map(|band| band.releases().take(limit)).collect();
        releases.sort_unstable();
        releases.iter().rev().take(limit).map(|(_, address)| self.family().address(*address)).collect()
    }

    pub fn can_give(&self, address: IpAddr) -> bool {
        self.family().has(address) && self.bands.iter().any(|band| band.contains(number(address)))
    }

    pub(super) fn order(&self) -> u64 {
        self.order
    }

    /// The next address of each band, the better first.
    pub(super) fn candidates(&self) -> impl Iterator<Item = IpAddr> {
        self.bands.iter().filter_map(Band::next).map(|address| self.family().address(address))
    }

    fn band(&mut self, address: IpAddr) -> Option<&mut Band> {
        self.bands.iter_mut().find(|band| band.contains(number(address)))
    }

    pub(super) fn take(&mut self, address: IpAddr, journal: &mut Journal) {
        if self.band(address).is_some_and(|band| band.take(number(address))) {
            journal.delete(RecordId::Released(address));
        }
        journal.put(self.record());
    }

    pub(super) fn release(&mut self, address: IpAddr, order: u64, journal: &mut Journal) {
        journal.put(Record::Released { address, order });
        if let Some(forgotten) = self.band(address).and_then(|band| band.release(number(address), order)) {
            journal.delete(RecordId::Released(self.family().address(forgotten)));
        }
    }

    pub(super) fn record(&self) -> Record {
        let cursors = self.bands.each_ref().map(|band| band.cursor);
        Record::Block { cidr: self.cidr, order: self.order, cursors, pooled: self.is_pooled, usage: self.usage }
    }

    pub(super) fn set_cursors(&mut self, cursors: [u64; 2]) {
        for (band, cursor) in self.bands.iter_mut().zip(cursors) {
            band.cursor = cursor;
        }
    }

    pub(super) fn forget(&self, journal: &mut Journal) {
        journal.delete(RecordId::Block(self.cidr));
        for address in self.bands.iter().flat_map(Band::resting) {
            journal.delete(RecordId::Released(self.family().address(address)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pooled_block_uses_every_address() {
        for (cidr, capacity, first) in
            [("10.0.0.8/29", 8, "10.0.0.8"), ("10.0.0.0/24", 256, "10.0.0.17"), ("fd00::/125", 8, "fd00::")]
        {
            let block = Block::pooled(cidr.parse().unwrap(), 0);
            assert_eq!((block.capacity(), block.candidates().next()), (capacity, first.parse().ok()), "{cidr}");
        }
    }

    #[test]
    fn capacity_and_the_first_dynamic_address_follow_the_size() {
        for (cidr, capacity, first) in [
            ("10.0.0.0/24", 254, Some("10.0.0.17")),
            ("10.0.0.0/27", 30, Some("10.0.0.17")),
            ("10.0.0.0/28", 14, Some("10.0.0.1")),
            ("10.96.0.0/12", (1 << 20) - 2, Some("10.96.1.1")),
            ("10.0.0.0/31", 0, None),
            ("10.0.0.0/32", 0, None),
            ("fd00::/64", u64::MAX.into(), Some("fd00::101")),
            ("fd00::/126", 3, Some("fd00::1")),
            ("fd00::/128", 0, None),
        ] {
            let block = Block::new(cidr.parse().unwrap(), 0);
            assert_eq!(
                (block.capacity(), block.candidates().next()),
                (capacity, first.map(|first| first.parse().unwrap())),
                "{cidr}"
            );
        }
    }
}
