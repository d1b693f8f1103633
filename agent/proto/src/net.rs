//! Address families, MACs and arithmetic on addresses.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use ipnet::IpNet;

/// A device with a smaller MTU has no IPv6.
pub const IPV6_MIN_MTU: u32 = 1280;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize, Hash)]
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

    pub fn has(self, address: IpAddr) -> bool {
        Self::of(address) == self
    }

    /// The address whose [`number`] is `value`.
    pub fn address(self, value: u128) -> IpAddr {
        self.pick(Ipv4Addr::from(value as u32).into(), Ipv6Addr::from(value).into())
    }

    /// The destination of a default route.
    pub fn everything(self) -> IpNet {
        IpNet::new_assert(self.address(0), 0)
    }

    /// What pods route through. It is link-local, so it spends none of a block, and every host veth holds it.
    pub fn gateway(self) -> IpAddr {
        self.pick(Ipv4Addr::new(169, 254, 1, 1).into(), Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1).into())
    }

    /// An address that is kept for documentation, and so is reached by a default route alone.
    pub fn far_away(self) -> IpAddr {
        self.pick(Ipv4Addr::new(198, 51, 100, 77).into(), Ipv6Addr::new(0x3fff, 0, 0, 0, 0, 0, 0, 77).into())
    }
}

impl fmt::Display for Family {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.pick("IPv4", "IPv6"))
    }
}

pub fn number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => u32::from(address).into(),
        IpAddr::V6(address) => address.into(),
    }
}

/// An address's 4 or 16 bytes.
pub fn octets(address: IpAddr) -> Vec<u8> {
    number(address).to_be_bytes()[Family::of(address).pick(12, 0)..].into()
}

/// An address from its 4 or 16 bytes.
pub fn from_bytes(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes).map(IpAddr::from).or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

pub fn overlap(a: &IpNet, b: &IpNet) -> bool {
    a.contains(b) || b.contains(a)
}

pub fn is_host(net: &IpNet) -> bool {
    net.prefix_len() == net.max_prefix_len()
}

/// Why `block` cannot hold pods, if it cannot.
pub fn check_block(block: &IpNet) -> Result<(), String> {
    const SPECIAL: [&str; 7] =
        ["0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/4", "::/80", "fe80::/10", "ff00::/8"];
    if block.trunc() != *block {
        return Err(format!("{block} has host bits set; did you mean {}?", block.trunc()));
    }
    match SPECIAL.iter().find(|special| special.parse().is_ok_and(|special| overlap(block, &special))) {
        Some(special) => Err(format!("{block} overlaps {special}, which pods cannot use")),
        None => Ok(()),
    }
}

/// The usual name of an IP protocol, or else its number.
pub fn protocol_name(number: u8) -> String {
    match i32::from(number) {
        libc::IPPROTO_TCP => "tcp".into(),
        libc::IPPROTO_UDP => "udp".into(),
        libc::IPPROTO_SCTP => "sctp".into(),
        libc::IPPROTO_ICMP | libc::IPPROTO_ICMPV6 => "icmp".into(),
        number => number.to_string(),
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Mac(pub [u8; 6]);

impl Mac {
    /// A locally administered unicast address. `role` keeps the kinds of device apart.
    pub fn local(role: u8, [a, b, c, d, e]: [u8; 5]) -> Self {
        Self([role << 2 | 0b10, a, b, c, d, e])
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b, c, d, e, f] = self.0;
        write!(formatter, "{a:02x}:{b:02x}:{c:02x}:{d:02x}:{e:02x}:{f:02x}")
    }
}

pub fn parse_block(text: &str) -> Result<IpNet, String> {
    let not_a_block = || format!("{text:?} is not a CIDR such as 10.244.1.0/24");
    // The address is parsed by itself too, since ipnet would read 010 as ten.
    let (address, _) = text.trim().split_once('/').ok_or_else(not_a_block)?;
    address.parse::<IpAddr>().map_err(|_| not_a_block())?;
    let block = text.trim().parse().map_err(|_| not_a_block())?;
    check_block(&block).map(|()| block)
}

/// What goes on the pod's interface. A prefix's first address is left out, as IPv6 keeps it for routers.
pub fn interface_address(net: &IpNet) -> IpAddr {
    Family::of(net.addr()).address(number(net.network()) + u128::from(!is_host(net)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_in_special_ranges_or_with_host_bits_are_refused() {
        let check = |text: &str| check_block(&text.parse().unwrap());
        for good in ["10.244.1.0/24", "240.0.0.0/24", "fd00::/64"] {
            assert_eq!(check(good), Ok(()));
        }
        assert!(check("10.244.1.5/24").unwrap_err().contains("10.244.1.0/24"));
        for bad in ["0.0.0.0/0", "127.1.0.0/24", "169.254.1.0/24", "::/0", "::ffff:10.0.0.0/120", "fe80::/64"] {
            assert!(check(bad).is_err(), "{bad}");
        }
    }
}
