//! Many CIDRs, sorted so that those which overlap another are found without a scan.

use std::net::IpAddr;

use ipnet::IpNet;

use super::collections::{Edit, MultiMap};

/// Ordered by first address, then by prefix length.
#[derive(Debug, PartialEq)]
pub struct Ranges<T>(MultiMap<(IpAddr, u8), T>);

impl<T> Default for Ranges<T> {
    fn default() -> Self {
        Self(MultiMap::default())
    }
}

impl<T: Ord> FromIterator<(IpNet, T)> for Ranges<T> {
    fn from_iter<I: IntoIterator<Item = (IpNet, T)>>(items: I) -> Self {
        let mut ranges = Self::default();
        items.into_iter().for_each(|(net, item)| ranges.edit(Edit::Add, net, item));
        ranges
    }
}

impl<T: Ord> Ranges<T> {
    pub fn edit(&mut self, edit: Edit, net: IpNet, item: T) {
        self.0.edit(edit, (net.network(), net.prefix_len()), item);
    }

    /// Those that contain `net`, widest first, and then those within it.
    pub fn overlapping(&self, net: IpNet) -> impl Iterator<Item = (IpNet, &T)> {
        let wider = (0..net.prefix_len()).map(move |length| (IpNet::new_assert(net.addr(), length).network(), length));
        let within = (net.network(), net.prefix_len())..=(net.broadcast(), net.max_prefix_len());
        let found = wider.map(|key| key..=key).chain([within]).flat_map(|keys| self.0.range(keys));
        found.map(|((address, length), item)| (IpNet::new_assert(*address, *length), item))
    }
}

#[cfg(test)]
mod tests {
    use berth_proto::net::{Family, overlap};
    use proptest::{collection::vec, prelude::*};

    use super::*;

    fn net() -> impl Strategy<Value = IpNet> {
        (0..2_usize, 0..64_u128, 0..8_u8).prop_map(|(family, number, bits)| {
            let family = Family::BOTH[family];
            IpNet::new_assert(family.address(number), family.pick(32, 128) - bits).trunc()
        })
    }

    proptest! {
        #![proptest_config(berth_proto::seeded())]

        #[test]
        fn it_finds_what_a_scan_finds(nets in vec(net(), 0..20), asked in net()) {
            let ranges: Ranges<_> = nets.iter().copied().zip(0..).collect();
            let mut found: Vec<_> = ranges.overlapping(asked).map(|(net, at)| (net, *at)).collect();
            found.sort_by_key(|(_, at)| *at);
            prop_assert_eq!(found, nets.into_iter().zip(0..).filter(|(net, _)| overlap(net, &asked)).collect::<Vec<_>>());
        }
    }
}
