//! The addresses that a node's own network needs, and that no pool may give out.

use std::{collections::BTreeSet, fmt, net::IpAddr};

use berth_proto::net::Family;
use ipnet::IpNet;
use strum::{Display, EnumString};

/// A node cannot hold back more than this.
const MAX_ADDRESSES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum Role {
    ApiServer,
    Gateway,
    /// An address on the node's uplink that its Node does not list, such as a virtual one of the control plane.
    Host,
    Broadcast,
    Subnet,
}

impl Role {
    pub fn describe(self) -> &'static str {
        match self {
            Self::ApiServer => "the API server's address",
            Self::Gateway => "a node's gateway",
            Self::Host => "a node's address",
            Self::Broadcast => "the broadcast address of a node's subnet",
            Self::Subnet => "the first address of a node's subnet",
        }
    }
}

/// As text: `gateway=10.0.0.1,broadcast=10.0.0.255`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeNetwork(pub BTreeSet<(Role, IpAddr)>);

impl NodeNetwork {
    /// Skips what it does not know.
    pub fn parse(text: &str) -> Self {
        let entry = |entry: &str| {
            let (role, address) = entry.split_once('=')?;
            Some((role.parse().ok()?, address.parse().ok()?))
        };
        Self(text.split(',').take(MAX_ADDRESSES).filter_map(entry).collect())
    }

    pub fn add(&mut self, role: Role, address: IpAddr) {
        if !matches!(address, IpAddr::V6(address) if address.is_unicast_link_local()) {
            self.0.insert((role, address));
        }
    }

    pub fn add_subnet(&mut self, subnet: IpNet) {
        // Both addresses of a /31 or a /127 are hosts'.
        if (1..subnet.max_prefix_len() - 1).contains(&subnet.prefix_len()) {
            self.add(Role::Subnet, subnet.network());
            if Family::V4.has(subnet.addr()) {
                self.add(Role::Broadcast, subnet.broadcast());
            }
        }
    }
}

impl fmt::Display for NodeNetwork {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries: Vec<_> = self.0.iter().take(MAX_ADDRESSES).map(|(role, at)| format!("{role}={at}")).collect();
        formatter.write_str(&entries.join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subnets_ends_are_listed_and_unknown_entries_are_skipped() {
        let mut network = NodeNetwork::default();
        for subnet in ["10.0.0.0/24", "10.1.0.0/31", "fd00::/64", "fe80::/64", "0.0.0.0/0"] {
            network.add_subnet(subnet.parse().unwrap());
        }
        let text = network.to_string();
        assert_eq!(text, "broadcast=10.0.0.255,subnet=10.0.0.0,subnet=fd00::");
        assert_eq!(NodeNetwork::parse(&format!("later=10.0.0.9,,gateway=x,{text}")), network);
    }
}
