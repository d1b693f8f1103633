//! Sizes and places the IPv6 ranges. Addresses are not short there, so each node has one block that never fills.

use std::net::Ipv6Addr;

use berth_proto::list;
use ipnet::Ipv6Net;

use super::{Counts, Purpose, Request};

/// Unique local addresses, RFC 4193.
pub const UNIQUE_LOCAL: Ipv6Net = Ipv6Net::new_assert(Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 0), 8);
/// A control plane needs no range of its own.
pub const PURPOSES: [Purpose; 3] = [Purpose::Nodes, Purpose::Pods, Purpose::Services];
/// SLAAC needs a link of this size.
const LINK: u8 = 64;
const USUAL_SERVICES: u8 = 112;

#[derive(Clone, Debug)]
pub struct Ipv6Request {
    pub block_length: u8,
    pub in_use: Vec<Ipv6Net>,
    pub within: Vec<Ipv6Net>,
    pub pods_within: Vec<Ipv6Net>,
    /// In the order of [`PURPOSES`].
    pub given: [Option<Ipv6Net>; 3],
}

#[derive(Clone, Copy, Debug)]
pub struct Ipv6Range {
    pub purpose: Purpose,
    pub cidr: Ipv6Net,
    /// How many nodes or Services it has room for.
    pub serves: u128,
}

#[derive(Clone, Debug)]
pub struct Ipv6Plan {
    pub counts: Counts,
    pub block_length: u8,
    /// In the order of [`PURPOSES`].
    pub ranges: [Ipv6Range; 3],
}

impl Ipv6Plan {
    pub fn cidr(&self, purpose: Purpose) -> Ipv6Net {
        self.ranges[purpose as usize].cidr
    }
}

/// The bits that it takes to number this many things.
fn bits(count: u64) -> u8 {
    count.next_power_of_two().ilog2() as u8
}

/// How many prefixes of `length` fit.
fn holds(cidr: Ipv6Net, length: u8) -> u128 {
    length.checked_sub(cidr.prefix_len()).map_or(0, |bits| 1_u128.checked_shl(bits.into()).unwrap_or(u128::MAX))
}

fn overlap(a: &Ipv6Net, b: &Ipv6Net) -> bool {
    a.contains(b) || b.contains(a)
}

/// The lowest range of this length that overlaps none of `taken`, in the first of `spaces` that has one.
fn first_free(spaces: &[Ipv6Net], taken: &[Ipv6Net], length: u8) -> Option<Ipv6Net> {
    let taken = Ipv6Net::aggregate(&taken.to_vec());
    spaces.iter().find_map(|space| {
        let mut candidate = Ipv6Net::new_assert(space.network(), length);
        for other in &taken {
            if overlap(other, &candidate) {
                let after = other.broadcast().max(candidate.broadcast()).to_bits().checked_add(1)?;
                candidate = Ipv6Net::new_assert(after.into(), length);
            }
        }
        space.contains(&candidate).then_some(candidate)
    })
}

/// In a dual-stack cluster, `counts` are those of the IPv4 plan.
pub fn plan(request: &Request, own: &Ipv6Request, counts: Option<Counts>) -> Result<Ipv6Plan, String> {
    let block_length = own.block_length;
    let of_pod_range = |_| Some(holds(own.given[1]?, block_length).try_into().unwrap_or(u64::MAX));
    let counts = counts.map_or_else(|| request.counts(of_pod_range), Ok)?;
    let longest =
        128 - bits(request.headroom.times(request.pods_per_node).max(request.pods_per_node + request.spare + 1));
    if block_length > longest {
        return Err(format!(
            "a /{block_length} is too small for a node's pods; give --ipv6-block-length {longest} or less"
        ));
    }
    // For each range: what it must hold, the longest prefix that does, and the length to choose.
    let (nodes, services) = (128 - bits(counts.nodes + 4), 128 - bits(counts.services + 2));
    let pods = block_length - bits(counts.nodes);
    let needs = [
        (counts.nodes, nodes, LINK),
        (counts.nodes, pods, pods),
        (counts.services, services, services.min(USUAL_SERVICES)),
    ];
    let serves = |purpose, cidr| match purpose {
        Purpose::Pods => holds(cidr, block_length),
        Purpose::Nodes => holds(cidr, 128).saturating_sub(4),
        _ => holds(cidr, 128).saturating_sub(2),
    };

    let (mut cidrs, mut taken) = (own.given, own.in_use.clone());
    for (purpose, cidr) in PURPOSES.into_iter().zip(own.given).filter_map(|(purpose, cidr)| Some((purpose, cidr?))) {
        let (name, (count, longest, _)) = (purpose.name(), needs[purpose as usize]);
        if cidr.prefix_len() > longest {
            let or = if purpose == Purpose::Pods { ", or raise --ipv6-block-length" } else { "" };
            let serves = purpose.count(serves(purpose, cidr) as u64);
            return Err(format!(
                "--{name}-range {cidr} serves {serves}, and the plan needs {count}; give a /{longest} or larger{or}"
            ));
        }
        if purpose == Purpose::Services && cidr.prefix_len() < LINK {
            return Err(format!("--service-range {cidr} is larger than Kubernetes allows; give a /{USUAL_SERVICES}"));
        }
        if let Some(other) = taken.iter().find(|other| overlap(other, &cidr)) {
            return Err(format!("--{name}-range {cidr} overlaps {other}; leave it out to have a free one chosen"));
        }
        taken.push(cidr);
    }
    // From the largest down, so that a small one never splits a large gap.
    let mut open: Vec<_> = PURPOSES.into_iter().filter(|purpose| cidrs[*purpose as usize].is_none()).collect();
    open.sort_by_key(|purpose| needs[*purpose as usize].2);
    for purpose in open {
        let is_apart = purpose == Purpose::Pods && !own.pods_within.is_empty();
        let (spaces, length) = (if is_apart { &own.pods_within } else { &own.within }, needs[purpose as usize].2);
        let cidr = first_free(spaces, &taken, length).ok_or_else(|| {
            let (name, spaces) = (purpose.name(), list(spaces.iter().take(8)));
            let or = if purpose == Purpose::Pods {
                "give --pods-within and raise --ipv6-block-length".into()
            } else {
                format!("give --{name}-range")
            };
            format!("no /{length} for the {name} range is free in {spaces}; give more space with --within, or {or}")
        })?;
        cidrs[purpose as usize] = Some(cidr);
        taken.push(cidr);
    }
    let ranges = PURPOSES.map(|purpose| {
        let cidr = cidrs[purpose as usize].unwrap_or_default();
        Ipv6Range { purpose, cidr, serves: serves(purpose, cidr) }
    });
    Ok(Ipv6Plan { counts, block_length, ranges })
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    /// A range within the last /116, where an address after one can overflow.
    fn small_net() -> impl Strategy<Value = Ipv6Net> {
        (0..4096_u128, 117..=128_u8).prop_map(|(at, length)| Ipv6Net::new_assert((!at).into(), length).trunc())
    }

    proptest! {
        #![proptest_config(berth_proto::seeded())]

        #[test]
        fn the_first_free_range_is_the_one_that_a_scan_finds(used in vec(small_net(), 0..8), space in small_net(), length in 117..=124_u8) {
            let scanned = space.subnets(length).into_iter().flatten().find(|net| !used.iter().any(|it| overlap(it, net)));
            prop_assert_eq!(first_free(&[space], &used, length), scanned);
        }
    }
}
