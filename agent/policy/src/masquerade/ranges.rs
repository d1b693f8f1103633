//! Flattens nested prefixes into the disjoint intervals that an nftables set needs.

use std::net::IpAddr;

use berth_proto::net::{Family, number};
use ipnet::IpNet;

use super::policy::Policy;

impl Policy {
    /// Every exempt destination, as inclusive ranges: sorted, IPv4 first, neither overlapping nor adjacent.
    pub fn exempt_ranges(&self) -> Vec<(IpAddr, IpAddr)> {
        let exempt = self.non_masquerade.iter().copied().chain(self.exempt_link_local()).map(|net| (net, false));
        let mut prefixes: Vec<_> = exempt.chain(self.masquerade.iter().map(|&net| (net, true))).collect();
        // Outer prefixes come before those inside them, and of two equal ones the hole comes last.
        prefixes.sort_unstable_by_key(|&(net, hole)| (net.network(), net.prefix_len(), hole));
        let (v4, v6) = prefixes.split_at(prefixes.partition_point(|(net, _)| net.addr().is_ipv4()));

        let ranges = |family: Family, prefixes| {
            flatten(prefixes).into_iter().map(move |(first, last)| (family.address(first), family.address(last)))
        };
        ranges(Family::V4, v4).chain(ranges(Family::V6, v6)).collect()
    }
}

/// Sweeps one family's sorted prefixes, keeping a stack of those that contain the current address.
fn flatten(prefixes: &[(IpNet, bool)]) -> Vec<(u128, u128)> {
    let mut sweep = Sweep { next: Some(0), exempt: Vec::new() };
    let mut open: Vec<(u128, bool)> = Vec::new();
    for &(net, hole) in prefixes {
        let first = number(net.network());
        while let Some((last, hole)) = open.pop_if(|(last, _)| *last < first) {
            sweep.decide_through(last, hole);
        }
        if let Some(before) = first.checked_sub(1) {
            sweep.decide_through(before, open.last().is_none_or(|&(_, hole)| hole));
        }
        open.push((number(net.broadcast()), hole));
    }
    for (last, hole) in open.into_iter().rev() {
        sweep.decide_through(last, hole);
    }
    sweep.exempt
}

struct Sweep {
    /// The first undecided address; none once the last IPv6 address is decided.
    next: Option<u128>,
    exempt: Vec<(u128, u128)>,
}

impl Sweep {
    fn decide_through(&mut self, last: u128, masquerade: bool) {
        let Some(first) = self.next.filter(|&first| first <= last) else { return };
        self.next = last.checked_add(1);
        match self.exempt.last_mut() {
            _ if masquerade => {}
            Some((_, end)) if *end + 1 == first => *end = last,
            _ => self.exempt.push((first, last)),
        }
    }
}
