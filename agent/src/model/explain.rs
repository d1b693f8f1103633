//! What `berth explain` asks, the facts that decide, and its answer.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{kernel::Set, status::Hooking};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Question {
    /// `namespace/name`, a container ID or one of the pod's addresses.
    pub pod: String,
    /// An address, perhaps with a port, or another pod on the node.
    pub destination: String,
}

/// An address and any port, from `10.0.0.1`, `10.0.0.1:443`, `fd00::1` or `[fd00::1]:443`.
pub fn parse_destination(text: &str) -> Option<(IpAddr, Option<u16>)> {
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    let with_port = || text.parse().ok().map(|it: SocketAddr| (it.ip(), Some(it.port())));
    let (address, port) = bare.parse().ok().map(|address| (address, None)).or_else(with_port)?;
    Some((IpAddr::to_canonical(&address), port))
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Explanation {
    pub summary: String,
    pub outcome: Outcome,
    /// The source that the other side sees, where the packets get there and berth can tell.
    pub source: Option<IpAddr>,
    pub masqueraded: bool,
    /// The device by which the packets leave.
    pub device: Option<String>,
    pub gateway: Option<IpAddr>,
    pub fast_path: Offload,
    /// Some of the flows that conntrack has.
    pub flows: Vec<Flow>,
    pub steps: Vec<Step>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Forwarded,
    /// It ends in the sender or in the node itself.
    Local,
    /// kube-proxy picks where it goes, and conntrack shows no choice yet.
    Service,
    Unreachable,
    Dropped,
    /// A firewall drops it, but for rules that berth cannot judge.
    MayBeDropped,
    #[default]
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Offload {
    /// A flow holds a lease now.
    Active,
    /// An established flow would get one.
    Eligible,
    #[default]
    #[serde(other)]
    No,
}

/// One thing that happens to the traffic.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Step {
    pub topic: String,
    pub text: String,
    /// Whether this is why the traffic fails, or does what the policy does not say.
    pub fault: bool,
}

pub const TCP: u8 = 6;
pub const UDP: u8 = 17;

/// A conntrack entry. Protocols without ports have port 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Flow {
    pub protocol: u8,
    pub from: SocketAddr,
    pub to: SocketAddr,
    /// `from` and `to` after all translation.
    pub seen_as: SocketAddr,
    pub endpoint: SocketAddr,
    pub answered: bool,
    /// A TCP connection that has had a FIN or a RST.
    pub closed: bool,
    pub leased: bool,
}

/// A pod on this node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocalPod {
    /// `namespace/name`, or else the container's ID.
    pub name: String,
    pub container_id: String,
    pub addresses: Vec<IpAddr>,
    pub device: String,
    pub hooking: Hooking,
}

/// The pod's own end of its veth, as it is now.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Inside {
    pub name: String,
    pub up: bool,
    pub addresses: Vec<IpAddr>,
    pub way_out: WayOut,
}

/// Where a pod's own routes send a packet.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub enum WayOut {
    Veth,
    /// Another of the pod's devices, such as a VPN's.
    Other(String),
    NoRoute,
    /// The pod's namespace has no path that can be opened from here.
    Unknown,
}

/// The kernel's answer for one packet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Way {
    Out(Hop),
    /// The node has the address.
    Here,
    /// With the route that refuses it, if one does.
    Refused(Option<Matched>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hop {
    pub device: String,
    pub index: u32,
    pub via: Option<IpAddr>,
    pub route: Option<Matched>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matched {
    pub to: IpNet,
    pub table: u32,
    pub metric: u32,
    pub ours: bool,
}

/// Another program's chain that would drop or translate a packet.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Obstacle {
    /// Such as "the chain FORWARD of iptables-nft".
    pub chain: String,
    pub effect: Effect,
    /// False if a rule that berth cannot judge may decide otherwise.
    pub certain: bool,
    pub cure: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Effect {
    DropsByPolicy,
    DropsByRule,
    Masquerades,
    /// SNAT, to an address that the rule names.
    Translates,
}

/// What kube-proxy's rules say of an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    Known,
    /// It has a port whose connections are refused for lack of endpoints.
    LacksEndpoints,
}

/// All that decides what happens to the packets from one address to another.
#[derive(Clone, Debug)]
pub struct Facts {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub port: Option<u16>,
    /// Where the packets go: the destination, or the endpoint that conntrack shows in its place.
    pub target: IpAddr,
    pub sender: Option<LocalPod>,
    pub receiver: Option<LocalPod>,
    /// The inside of the sender, and of the receiver.
    pub insides: [Option<Inside>; 2],
    /// The way to the source.
    pub back: Way,
    pub way: Way,
    /// The sysctl that keeps the node from forwarding these packets.
    pub forwarding_off: Option<String>,
    pub masquerade_only: bool,
    /// Whether berth's table masquerades this family; None without the table.
    pub table: Option<bool>,
    /// Those of the table's sets that hold the target, the outgoing device (`Uplinks`) or the source (`Stable`).
    pub sets: Vec<Set>,
    pub is_from_a_block: bool,
    /// The address that masquerading would pick.
    pub device_address: Option<IpAddr>,
    pub firewall: Option<Obstacle>,
    pub reply_firewall: Option<Obstacle>,
    pub rival: Option<Obstacle>,
    pub service: Option<Service>,
    pub flows: Vec<Flow>,
    /// Why the node has no fast path.
    pub fast_path_off: Option<String>,
    /// What the reader should know of the agent and its config.
    pub notes: Vec<Step>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_destination_is_an_address_with_or_without_a_port() {
        let read = |text| parse_destination(text).map(|(address, port)| (address.to_string(), port));
        assert_eq!(read("10.0.0.1:443"), Some(("10.0.0.1".into(), Some(443))));
        assert_eq!(read("[fd00::1]:53"), Some(("fd00::1".into(), Some(53))));
        assert_eq!(read("[fd00::1]"), Some(("fd00::1".into(), None)));
        assert_eq!(read("::ffff:10.0.0.1"), Some(("10.0.0.1".into(), None)));
        for bad in ["", "example.com", "10.0.0.1:65536", "10.0.0.0/8", "010.0.0.1", "[fd00::1"] {
            assert_eq!(read(bad), None, "{bad}");
        }
    }
}
