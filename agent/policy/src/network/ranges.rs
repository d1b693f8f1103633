//! Sets of addresses, as ranges.

use std::net::IpAddr;

use berth_proto::net::{Family, number};
use ipnet::IpNet;

/// Inclusive, in order, and neither overlapping nor adjacent.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ranges(Vec<(IpAddr, IpAddr)>);

/// None after the last address of its family.
pub(super) fn after(address: IpAddr) -> Option<IpAddr> {
    Some(Family::of(address).address(number(address).checked_add(1)?)).filter(|next| *next > address)
}

/// `address` must not be the first of its family.
pub(super) fn before(address: IpAddr) -> IpAddr {
    Family::of(address).address(number(address) - 1)
}

impl Ranges {
    pub fn everything() -> Self {
        Self::of(Family::BOTH.map(Family::everything))
    }

    /// Host bits are ignored.
    pub fn of(nets: impl IntoIterator<Item = IpNet>) -> Self {
        Self::union(nets.into_iter().map(|net| (net.network(), net.broadcast())))
    }

    pub fn union(ranges: impl IntoIterator<Item = (IpAddr, IpAddr)>) -> Self {
        let mut ranges = Vec::from_iter(ranges);
        ranges.sort_unstable();
        ranges.dedup_by(|(first, last), (_, end)| {
            let joins = *first <= *end || after(*end) == Some(*first);
            *end = if joins { *last.max(end) } else { *end };
            joins
        });
        Self(ranges)
    }

    pub fn block(net: IpNet, except: &Self) -> Self {
        let (mut kept, mut next, last) = (Vec::new(), Some(net.network()), net.broadcast());
        for (start, end) in except.iter() {
            let Some(first) = next.filter(|first| *first <= end && start <= last) else { continue };
            kept.extend((first < start).then(|| (first, before(start))));
            next = after(end);
        }
        kept.extend(next.filter(|first| *first <= last).map(|first| (first, last)));
        Self(kept)
    }

    pub fn iter(&self) -> impl Iterator<Item = (IpAddr, IpAddr)> {
        self.0.iter().copied()
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        self.0.get(self.0.partition_point(|(_, last)| *last < address)).is_some_and(|(first, _)| *first <= address)
    }
}
