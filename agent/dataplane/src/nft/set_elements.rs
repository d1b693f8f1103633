//! Converts between a set's elements and the kernel's entries.
//!
//! The kernel keeps a range as two entries: its first address, and the address after its last. A range that ends at
//! the top address has only the first.

use std::net::IpAddr;

use berth_policy::network::{PortRange, Protocol, Region};
use berth_proto::{
    kernel::Element,
    net::{Family, from_bytes, number, octets},
};

use super::keys::DataType;
use crate::socket::text;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum SetElement {
    Plain(Element),
    /// A first and a last address, and ports. The kernel keeps it as one entry, with a key for each end.
    Endpoints(IpAddr, IpAddr, PortRange),
    /// An interface's name, and a chain's.
    Jump(Box<str>, Box<str>),
}

impl From<Region> for SetElement {
    fn from(Region { first, last, ports }: Region) -> Self {
        ports.map_or(Self::Plain(Element::Range(first, last)), |ports| Self::Endpoints(first, last, ports))
    }
}

impl SetElement {
    pub fn plain(&self) -> Option<&Element> {
        if let Self::Plain(element) = self { Some(element) } else { None }
    }

    /// From the keys that [`endpoint_key`] makes.
    pub fn endpoints(first: &[u8], last: &[u8]) -> Option<Self> {
        let read = |key: &[u8]| {
            let (address, [protocol, _, _, _, high, low, _, _]) = key.split_last_chunk()?;
            Some((from_bytes(address)?, Protocol::numbered(*protocol)?, u16::from_be_bytes([*high, *low])))
        };
        let ((from, protocol, first), (to, same, last)) = (read(first)?, read(last)?);
        (protocol == same).then_some(Self::Endpoints(from, to, PortRange { protocol, first, last }))
    }
}

pub(super) fn endpoint_key(address: IpAddr, protocol: Protocol, port: u16) -> Vec<u8> {
    [&octets(address)[..], &[protocol as u8, 0, 0, 0], &port.to_be_bytes(), &[0, 0]].concat()
}

/// Ordered so that one range's end comes before the start of a range that touches it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Entry {
    bytes: [u8; 16],
    len: u8,
    pub is_start: bool,
}

impl Entry {
    /// Keeps at most 16 bytes of the key.
    pub fn new(key: &[u8], is_start: bool) -> Self {
        let bytes = std::array::from_fn(|at| key.get(at).copied().unwrap_or(0));
        Self { bytes, len: key.len().min(16) as u8, is_start }
    }

    pub fn key(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }
}

/// The element's entry, and the one that ends it.
pub(super) fn to_entries(element: &Element, has_intervals: bool) -> (Entry, Option<Entry>) {
    match element {
        Element::Name(name) => (Entry { len: libc::IFNAMSIZ as u8, ..Entry::new(name.as_bytes(), true) }, None),
        Element::Range(first, last) => {
            let after = number(*last).checked_add(1).map(|after| Family::of(*last).address(after));
            let end = after.filter(|after| has_intervals && after > last);
            (Entry::new(&octets(*first), true), end.map(|end| Entry::new(&octets(end), false)))
        }
    }
}

/// Takes entries in order. Returns their elements, and whether some entries are part of none.
pub(super) fn from_entries(entries: &[Entry], key: DataType, has_intervals: bool) -> (Vec<Element>, bool) {
    let DataType::Address(family) = key else {
        let mut names: Vec<_> = entries.iter().map(|entry| Element::Name(text(entry.key()).into())).collect();
        names.sort_unstable();
        return (names, false);
    };
    let (mut elements, mut has_strays) = (Vec::new(), false);
    let mut entries = entries.iter().filter_map(|it| Some((from_bytes(it.key())?, it.is_start))).peekable();
    // `nft` starts a set with an end at the lowest address.
    entries.next_if(|(address, is_start)| !is_start && address.is_unspecified());
    while let Some((first, is_start)) = entries.next() {
        let last = match entries.peek() {
            _ if !is_start => None,
            _ if !has_intervals => Some(first),
            None => Some(family.everything().broadcast()),
            Some(_) => entries.next_if(|(_, is_start)| !is_start).map(|(end, _)| family.address(number(end) - 1)),
        };
        has_strays |= last.is_none();
        elements.extend(last.map(|last| Element::Range(first, last)));
    }
    (elements, has_strays)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn range(first: &str, last: &str) -> Element {
        Element::Range(first.parse().unwrap(), last.parse().unwrap())
    }

    fn entries(elements: &[Element]) -> Vec<Entry> {
        let pairs = elements.iter().map(|element| to_entries(element, true));
        pairs.flat_map(|(start, end)| [start].into_iter().chain(end)).collect()
    }

    #[test]
    fn ranges_that_touch_or_reach_either_end_come_back_the_same() {
        let v4 = vec![range("0.0.0.0", "0.0.0.0"), range("0.0.0.1", "9.0.0.0"), range("255.0.0.0", "255.255.255.255")];
        let v6 = vec![range("::", "::ffff:ffff"), range("1::", "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff")];
        for (family, elements) in [(Family::V4, v4), (Family::V6, v6)] {
            assert_eq!(entries(&elements).len(), 2 * elements.len() - 1);
            assert_eq!(from_entries(&entries(&elements), DataType::Address(family), true), (elements, false));
        }
    }

    #[test]
    fn half_a_range_is_a_stray_but_nfts_first_entry_is_not() {
        let elements = vec![range("10.0.0.0", "10.0.0.255")];
        let with = |key: [u8; 4], is_start| {
            let mut all = [entries(&elements), vec![Entry::new(&key, is_start)]].concat();
            all.sort();
            from_entries(&all, DataType::Address(Family::V4), true)
        };
        assert_eq!(with([0; 4], false), (elements.clone(), false));
        assert_eq!(with([9; 4], true), (elements.clone(), true));
        assert_eq!(with([11; 4], false), (elements.clone(), true));
    }
}
