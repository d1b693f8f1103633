//! As much of a firewall rule as berth needs to understand, whichever backend holds it.

use berth_proto::net::{Family, from_bytes};
use ipnet::IpNet;

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    /// All must hold for the action to be taken.
    pub tests: Vec<Test>,
    pub action: Action,
    /// What names the rule to its backend: a handle in nftables, an offset in a legacy table.
    pub id: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Test {
    To(IpNet),
    NotTo(IpNet),
    From(IpNet),
    /// The destination is not one of the node's addresses.
    NotToNode,
    /// The opposite of a test of the source or an interface.
    Not(Box<Test>),
    Family(Family),
    /// The incoming interface's name starts with this.
    In(Vec<u8>),
    /// The outgoing interface's name starts with this.
    Out(Vec<u8>),
    Other,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Accept,
    Drop,
    Return,
    Jump(String),
    Masquerade,
    Snat,
    Other,
}

impl Test {
    /// The test for an address and a mask of 4 or 16 bytes.
    pub fn destination(address: &[u8], mask: &[u8], negated: bool) -> Self {
        match from_bytes(address).zip(from_bytes(mask)).map(|(address, mask)| IpNet::with_netmask(address, mask)) {
            Some(Ok(net)) if negated => Self::NotTo(net.trunc()),
            Some(Ok(net)) => Self::To(net.trunc()),
            _ => Self::Other,
        }
    }

    pub fn source(address: &[u8], mask: &[u8], negated: bool) -> Self {
        match Self::destination(address, mask, false) {
            Self::To(net) => Self::From(net).negated_if(negated),
            other => other,
        }
    }

    pub fn negated_if(self, negated: bool) -> Self {
        if negated { Self::Not(self.into()) } else { self }
    }

    /// The test of an iptables match with these settings. None for a comment.
    pub fn of_match(name: &str, settings: &[u8]) -> Option<Self> {
        const LOCAL: u16 = 1 << 2;
        const INVERT_DESTINATION: u32 = 1 << 1;
        let not_local = [&[0, 0][..], &LOCAL.to_ne_bytes(), &INVERT_DESTINATION.to_ne_bytes()].concat();
        match name {
            "comment" => None,
            "addrtype" if settings == not_local => Some(Self::NotToNode),
            _ => Some(Self::Other),
        }
    }
}

impl Action {
    /// The action of an iptables target.
    pub fn of_target(name: &str) -> Self {
        match name {
            "MASQUERADE" => Self::Masquerade,
            "SNAT" => Self::Snat,
            "REJECT" => Self::Drop,
            _ => Self::Other,
        }
    }

    pub fn translates(&self) -> bool {
        matches!(self, Self::Masquerade | Self::Snat)
    }
}

impl Rule {
    pub fn jumps_to(&self, chain: &str) -> bool {
        matches!(&self.action, Action::Jump(target) if target == chain)
    }
}
