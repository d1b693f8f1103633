//! As much of a firewall rule as berth needs to understand, whichever backend holds it.

use ipnet::IpNet;

use crate::model::net::{Family, from_bytes};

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
    /// Masquerade or SNAT.
    Translate,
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
}

impl Action {
    /// The action of an iptables target.
    pub fn of_target(name: &str) -> Self {
        if matches!(name, "MASQUERADE" | "SNAT") { Self::Translate } else { Self::Other }
    }
}

impl Rule {
    pub fn jumps_to(&self, chain: &str) -> bool {
        matches!(&self.action, Action::Jump(target) if target == chain)
    }
}
