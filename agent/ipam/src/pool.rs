//! The order in which a pool gives out its addresses or prefixes.
//!
//! A pool is a row of equal units, numbered from 0: a /24 that gives out /28s has 16. Some may be reserved.

use std::{collections::BTreeSet, net::IpAddr};

use berth_proto::net::{Family, check_block, is_host, number};
use ipnet::{IpNet, IpSubnets, Ipv4Subnets, Ipv6Subnets};

use crate::block::static_band_len;

/// A reserved run up to this long is recorded unit by unit, and a longer one as prefixes.
const SHORT_RUN: u128 = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    cidr: IpNet,
    length: u8,
    /// The first and last unit of each run. They are sorted, and neither overlap nor touch.
    reserved: Vec<(u128, u128)>,
}

impl Layout {
    /// Units of the prefix length `length`.
    pub fn new(cidr: IpNet, length: u8) -> Result<Self, String> {
        // This also rules out the ranges whose size would overflow.
        check_block(&cidr)?;
        match (cidr.prefix_len()..=cidr.max_prefix_len()).contains(&length) {
            true => Ok(Self { cidr, length, reserved: Vec::new() }),
            false => Err(format!("{cidr} cannot hold a /{length}")),
        }
    }

    /// Reserves every unit that a range touches. Whatever lies outside the pool is ignored.
    pub fn reserve(&mut self, leading: u32, trailing: u32, ranges: &[String]) -> Result<(), String> {
        let (units, base, end) = (self.units(), number(self.cidr.network()), number(self.cidr.broadcast()));
        let mut runs = std::mem::take(&mut self.reserved);
        runs.extend((leading > 0).then(|| (0, units.min(leading.into()) - 1)));
        runs.extend((trailing > 0).then(|| (units.saturating_sub(trailing.into()), units - 1)));
        for text in ranges {
            let (first, last) =
                parse_range(text).ok_or_else(|| format!("{text:?} is not an address, a CIDR or FIRST-LAST"))?;
            let (from, to) = (number(first).max(base), number(last).min(end));
            if self.family().has(first) && from <= to {
                runs.push(((from - base) >> self.shift(), (to - base) >> self.shift()));
            }
        }
        runs.sort_unstable();
        for (first, last) in runs {
            match self.reserved.last_mut() {
                Some((_, end)) if first <= *end + 1 => *end = last.max(*end),
                _ => self.reserved.push((first, last)),
            }
        }
        Ok(())
    }

    pub fn length(&self) -> u8 {
        self.length
    }

    fn family(&self) -> Family {
        Family::of(self.cidr.addr())
    }

    fn shift(&self) -> u8 {
        self.cidr.max_prefix_len() - self.length
    }

    fn units(&self) -> u128 {
        1 << (self.length - self.cidr.prefix_len())
    }

    pub fn capacity(&self) -> u128 {
        self.units() - self.reserved.iter().map(|(first, last)| last - first + 1).sum::<u128>()
    }

    pub fn unit(&self, index: u128) -> IpNet {
        IpNet::new_assert(self.family().address(number(self.cidr.network()) + (index << self.shift())), self.length)
    }

    /// None unless `net` is exactly one of the units.
    pub fn index(&self, net: IpNet) -> Option<u128> {
        let is_unit = self.cidr.contains(&net) && net.prefix_len() == self.length && net.addr() == net.network();
        is_unit.then(|| (number(net.addr()) - number(self.cidr.network())) >> self.shift())
    }

    /// The last unit of the reserved run that holds `index`.
    fn reserved_until(&self, index: u128) -> Option<u128> {
        let (first, last) = self.reserved.get(self.reserved.partition_point(|(_, last)| *last < index))?;
        (*first <= index).then_some(*last)
    }

    pub fn is_reserved(&self, index: u128) -> bool {
        self.reserved_until(index).is_some()
    }

    /// The unit to give out next. `resting` holds recent releases, oldest first, which wait while their band has others.
    pub fn next(&self, taken: &BTreeSet<u128>, resting: &[u128]) -> Option<u128> {
        self.next_by(
            |from| from + taken.range(from..).zip(from..).take_while(|(a, b)| *a == b).count() as u128,
            resting,
        )
    }

    /// [`next`](Self::next) without a scan. `first_free` gives the first unit, from its argument on, that is not taken.
    pub fn next_by(&self, first_free: impl Fn(u128) -> u128, resting: &[u128]) -> Option<u128> {
        // The static band ends where a block's does. Prefixes have none.
        let lower = Some(static_band_len(self.units())).filter(|len| *len > 0 && is_host(&self.unit(0)));
        let split = lower.map_or(0, |len| len + 1);
        let waiting: BTreeSet<_> = resting.iter().collect();
        [split..self.units(), 0..split].into_iter().find_map(|band| {
            let mut index = first_free(band.start);
            while index < band.end {
                match self.reserved_until(index) {
                    Some(last) => index = first_free(last + 1),
                    None if waiting.contains(&index) => index = first_free(index + 1),
                    None => return Some(index),
                }
            }
            let is_free = |unit: &u128| band.contains(unit) && first_free(*unit) == *unit && !self.is_reserved(*unit);
            resting.iter().copied().find(is_free)
        })
    }

    /// What the reservations cover. A unit that was taken before it was reserved stays with its owner.
    pub fn reservations(&self, taken: &BTreeSet<u128>) -> Vec<IpNet> {
        let mut nets = Vec::new();
        for (first, last) in &self.reserved {
            let mut start = *first;
            for stop in taken.range(first..=last).copied().chain([last + 1]) {
                match stop - start <= SHORT_RUN {
                    true => nets.extend((start..stop).map(|index| self.unit(index))),
                    false => nets.extend(self.cover(start, stop - 1)),
                }
                start = stop + 1;
            }
        }
        nets
    }

    /// The prefixes that cover these units. Never the pool's own prefix: if the pool was carved from another, an
    /// allocation with that name exists already.
    fn cover(&self, first: u128, last: u128) -> IpSubnets {
        let shortest = self.cidr.prefix_len() + 1;
        let (from, to) = (number(self.unit(first).network()), number(self.unit(last).broadcast()));
        match self.family() {
            Family::V4 => Ipv4Subnets::new((from as u32).into(), (to as u32).into(), shortest).into(),
            Family::V6 => Ipv6Subnets::new(from.into(), to.into(), shortest).into(),
        }
    }
}

fn parse_range(text: &str) -> Option<(IpAddr, IpAddr)> {
    if let Ok(net) = text.parse::<IpNet>() {
        return Some((net.network(), net.broadcast()));
    }
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let (first, last): (IpAddr, IpAddr) = (first.parse().ok()?, last.parse().ok()?);
    (Family::of(first).has(last) && first <= last).then_some((first, last))
}

#[cfg(test)]
mod tests {
    use proptest::{
        collection::{btree_set, vec},
        prelude::*,
    };

    use super::*;

    fn layout(cidr: &str, length: u8) -> Layout {
        Layout::new(cidr.parse().unwrap(), length).unwrap()
    }

    #[test]
    fn the_first_dynamic_unit_lies_above_the_static_band() {
        for (cidr, length, first) in [
            ("10.0.0.0/24", 32, "10.0.0.17/32"),
            ("10.0.0.0/28", 32, "10.0.0.0/32"),
            ("10.96.0.0/12", 32, "10.96.1.1/32"),
            ("10.0.0.0/16", 24, "10.0.0.0/24"),
            ("fd00::/8", 128, "fd00::101/128"),
        ] {
            let layout = layout(cidr, length);
            assert_eq!(layout.unit(layout.next(&BTreeSet::new(), &[]).unwrap()).to_string(), first);
        }
    }

    #[test]
    fn a_huge_reservation_is_stepped_over_and_a_backward_one_refused() {
        let mut layout = layout("fd00::/48", 128);
        layout.reserve(0, 0, &["fd00::/64".into(), "10.0.0.0/8".into()]).unwrap();
        assert_eq!(layout.unit(layout.next(&BTreeSet::new(), &[]).unwrap()).to_string(), "fd00:0:0:1::/128");
        assert_eq!(layout.reservations(&BTreeSet::new()), ["fd00::/64".parse().unwrap()]);
        assert!(layout.reserve(0, 0, &["fd00::9-fd00::1".into()]).is_err());
    }

    proptest! {
        #![proptest_config(berth_proto::seeded())]

        #[test]
        fn every_free_unit_is_given_once_by_band_and_then_by_rest_and_reservations_cover_the_others(
            (leading, trailing) in (0..30_u32, 0..30_u32),
            ranges in vec((0..80_u128, 0..25_u128), 0..3),
            mut taken in btree_set(0..64_u128, 0..10),
            resting in btree_set(0..64_u128, 0..10).prop_map(Vec::from_iter).prop_shuffle(),
        ) {
            let mut layout = layout("10.0.0.0/26", 32);
            let texts: Vec<_> = ranges.iter().map(|(at, more)| format!("10.0.0.{at}-10.0.0.{}", at + more)).collect();
            layout.reserve(leading, trailing, &texts).unwrap();
            let is_reserved = |unit: &u128| {
                let is_listed = ranges.iter().any(|(at, more)| (*at..=at + more).contains(unit));
                is_listed || *unit < leading.into() || *unit + u128::from(trailing) >= 64
            };
            prop_assert_eq!(layout.capacity(), (0..64).filter(|unit| !is_reserved(unit)).count() as u128);
            let records = layout.reservations(&taken);
            for unit in 0..64 {
                let count = records.iter().filter(|net| net.contains(&layout.unit(unit))).count();
                prop_assert_eq!(count, usize::from(is_reserved(&unit) && !taken.contains(&unit)));
            }
            let mut expected: Vec<_> = (0..64).filter(|unit| !is_reserved(unit) && !taken.contains(unit)).collect();
            expected.sort_by_key(|unit| (*unit <= 16, resting.iter().position(|it| it == unit)));
            let given = std::iter::from_fn(|| layout.next(&taken, &resting).inspect(|unit| _ = taken.insert(*unit)));
            prop_assert_eq!(given.collect::<Vec<_>>(), expected);
        }
    }
}
