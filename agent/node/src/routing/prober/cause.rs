//! Why probes fail, in words, each with its cure.

use std::net::IpAddr;

use berth_proto::{condition::State, net::Family, reason::Reason};

use super::Path;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    /// The probe never left this node.
    LocalFirewall(Path),
    /// With the sender of the ICMP error.
    Rejected(Path, IpAddr),
    /// Small probes are answered, and those of the full MTU are not.
    TooBig(Path),
    Lost(Path),
    /// Not even the node's own address answers.
    Silent,
}

impl Cause {
    pub fn may_be_a_dead_node(self) -> bool {
        matches!(self, Self::Lost(_))
    }

    /// The direct path that the tunnel might stand in for.
    pub fn dropped_path(self) -> Option<Path> {
        if let Self::Lost(path) = self { Some(path).filter(|path| !path.is_tunnelled) } else { None }
    }

    /// The message stays the same while the fault does, since each change is a write to the Node.
    pub fn state(self, peer: &str, has_others: bool, tunnel_port: u16) -> State {
        let peer = format!("node {peer}{}", if has_others { " and others" } else { "" });
        let packets = |path: Path| format!("pods' {} packets for {peer}", Family::of(path.to));
        let find_rule = "run `berth doctor` on that node to find the chain";
        let (reason, message) = match self {
            Self::LocalFirewall(path) => (
                Reason::LocalFirewall,
                format!(
                    "{} do not leave this node; let them through its forward chains, which `berth doctor` names",
                    packets(path)
                ),
            ),
            Self::Rejected(path, sender) => (
                Reason::PeerFirewall,
                format!(
                    "a firewall at {sender} rejects {}; allow the pod ranges in that firewall, and if it is a node's \
                     host firewall, {find_rule}",
                    packets(path)
                ),
            ),
            Self::TooBig(path) => (
                Reason::PacketTooBig,
                format!(
                    "{} are lost at their full size of {} bytes, and small ones pass; raise the MTU of the network \
                     between the nodes, or lower --mtu and replace the pods",
                    packets(path),
                    path.mtu
                ),
            ),
            Self::Lost(path) if path.is_tunnelled => (
                Reason::TunnelBlocked,
                format!(
                    "{} get no answer through the tunnel, though the node is up; open UDP port {tunnel_port} between \
                     the nodes both ways, or if that node's firewall drops them, {find_rule}",
                    packets(path)
                ),
            ),
            Self::Lost(path) => (
                Reason::PodAddressesDropped,
                format!(
                    "{} get no answer, though the node is up; if the link drops pods' addresses, as most clouds' do, \
                     allow them or use --tunnel auto with UDP port {tunnel_port} open, and if that node's firewall \
                     drops them, {find_rule}",
                    packets(path)
                ),
            ),
            Self::Silent => (
                Reason::NoAnswer,
                format!(
                    "nothing answers from {peer}, not even at the node's own address; check the network between the nodes"
                ),
            ),
        };
        State::no(reason, message)
    }
}
