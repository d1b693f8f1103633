//! Many CIDRs, sorted so that those which overlap another are found without a scan.

use std::net::IpAddr;

use ipnet::IpNet;

pub struct Ranges<T> {
    /// By first address, then by prefix length.
    sorted: Vec<((IpAddr, u8), T)>,
}

impl<T> FromIterator<(IpNet, T)> for Ranges<T> {
    fn from_iter<I: IntoIterator<Item = (IpNet, T)>>(items: I) -> Self {
        let mut sorted: Vec<_> =
            items.into_iter().map(|(net, item)| ((net.network(), net.prefix_len()), item)).collect();
        sorted.sort_by_key(|(key, _)| *key);
        Self { sorted }
    }
}

impl<T: Copy> Ranges<T> {
    /// Those that contain `net`, widest first, and then those within it.
    pub fn overlapping(&self, net: IpNet) -> impl Iterator<Item = (IpNet, T)> {
        let wider = (0..net.prefix_len()).map(move |length| (IpNet::new_assert(net.addr(), length).network(), length));
        let within = ((net.network(), net.prefix_len()), (net.broadcast(), net.max_prefix_len()));
        let spans = wider.map(|key| (key, key)).chain([within]);
        spans.flat_map(|(first, last)| {
            let from = &self.sorted[self.sorted.partition_point(|(key, _)| *key < first)..];
            let found = from.iter().take_while(move |(key, _)| *key <= last);
            found.map(|((address, length), item)| (IpNet::new_assert(*address, *length), *item))
        })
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
            let mut found: Vec<_> = ranges.overlapping(asked).collect();
            found.sort_by_key(|(_, at)| *at);
            prop_assert_eq!(found, nets.into_iter().zip(0..).filter(|(net, _)| overlap(net, &asked)).collect::<Vec<_>>());
        }
    }
}
