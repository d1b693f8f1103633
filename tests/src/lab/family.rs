//! The two address families, and the outside host's addresses in each.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    pub fn pick<T>(self, v4: T, v6: T) -> T {
        match self {
            Self::V4 => v4,
            Self::V6 => v6,
        }
    }

    /// Parses whichever of the two addresses is of this family.
    #[track_caller]
    pub fn address(self, v4: &str, v6: &str) -> IpAddr {
        self.pick(v4, v6).parse().expect("an IP address")
    }

    /// An address of the outside host that [`POLICY`](super::POLICY) exempts.
    pub fn exempt(self) -> IpAddr {
        self.address("10.99.0.1", "fd00:99::1")
    }

    /// An address of the outside host that [`POLICY`](super::POLICY) masquerades.
    pub fn masqueraded(self) -> IpAddr {
        self.address("203.0.113.1", "2001:db8:ffff::1")
    }

    /// The outside host's address on the nodes' link, where their default routes point.
    pub fn gateway(self) -> IpAddr {
        self.address("192.0.2.1", "2001:db8::1")
    }

    pub fn unspecified(self) -> IpAddr {
        self.pick(Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into())
    }

    /// The family's name in nftables.
    pub fn nft(self) -> &'static str {
        self.pick("ip", "ip6")
    }
}
