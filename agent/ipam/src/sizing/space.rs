//! The kinds of IPv4 space, and the search for a free range.

use std::net::Ipv4Addr;

use berth_proto::net::check_block;
use ipnet::Ipv4Net;

const fn net(a: u8, b: u8, length: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, 0, 0), length)
}

/// RFC 1918.
pub const PRIVATE: [Ipv4Net; 3] = [net(10, 0, 8), net(172, 16, 12), net(192, 168, 16)];

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Space {
    Private,
    /// RFC 6598.
    Shared,
    /// The former class E.
    Reserved,
    Other,
}

impl Space {
    /// For pods, where private space is short.
    pub const OFFERED: [(Self, Ipv4Net); 2] = [(Self::Shared, net(100, 64, 10)), (Self::Reserved, net(240, 0, 4))];

    pub fn of(cidr: Ipv4Net) -> Self {
        let mut known = PRIVATE.map(|net| (Self::Private, net)).into_iter().chain(Self::OFFERED);
        known.find(|(_, net)| net.contains(&cidr)).map_or(Self::Other, |(space, _)| space)
    }

    pub fn caveats(self) -> &'static [&'static str] {
        match self {
            Self::Private => &[],
            Self::Shared => &[
                "Carriers, some clouds and VPNs such as Tailscale use it too, and pods cannot reach what it hides.",
                "Other networks seldom route it, so traffic to them must be masqueraded.",
            ],
            Self::Reserved => &[
                "Windows, many routers and some clouds drop it. Nodes on one link, or a tunnel between them, avoid the routers.",
                "Nothing outside the cluster can be expected to route it, so all traffic that leaves must be masqueraded.",
            ],
            Self::Other => &["It is not private space. Unless it is yours, the cluster cannot reach its owner."],
        }
    }
}

/// Why a cluster cannot use this range, if it cannot.
pub fn check_range(cidr: Ipv4Net) -> Result<(), String> {
    check_block(&cidr.into())?;
    match cidr.broadcast().is_broadcast() {
        true => Err(format!("{cidr} holds the broadcast address 255.255.255.255; give a range that ends before it")),
        false => Ok(()),
    }
}

/// The ranges that are not free: the first address of each and the one after its last, sorted.
pub struct Taken(Vec<(u64, u64)>);

fn span(net: Ipv4Net) -> (u64, u64) {
    let first = u64::from(net.network().to_bits());
    (first, first + size(net.prefix_len()))
}

impl Taken {
    pub fn new(nets: impl IntoIterator<Item = Ipv4Net>) -> Self {
        let mut spans: Vec<_> = nets.into_iter().chain([Ipv4Addr::BROADCAST.into()]).map(span).collect();
        spans.sort_unstable();
        Self(spans)
    }

    /// The lowest free range of this length, in the first of `spaces` that has one.
    pub fn first_free(&self, spaces: &[Ipv4Net], length: u8) -> Option<Ipv4Net> {
        let size = size(length);
        spaces.iter().find_map(|space| {
            let (mut at, end) = span(*space);
            for (first, after) in &self.0 {
                if *first < at + size && at < *after {
                    at = after.next_multiple_of(size);
                }
            }
            (at + size <= end).then(|| Ipv4Net::new_assert(Ipv4Addr::from(at as u32), length))
        })
    }
}

/// How many addresses a range of this prefix length has.
pub fn size(length: u8) -> u64 {
    1 << (32 - length)
}

/// The prefix length of the smallest range with this many addresses. None if IPv4 has too few.
pub fn length_for(addresses: u64) -> Option<u8> {
    32_u8.checked_sub(addresses.checked_next_power_of_two()?.ilog2() as u8)
}
