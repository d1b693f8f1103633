//! The damage that other programs do to a node.

use crate::lab::{Family, Node, Pod};

/// What a drift damages. The agent paces the repairs of each of these separately.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// The node's end of the pod's veth.
    Veth,
    Routes,
    Tunnel,
    /// The node's forwarding, without which no packet passes.
    Forwarding,
    Rules,
}

#[derive(Clone, Copy, Debug)]
pub struct Drift {
    pub name: &'static str,
    /// The counter in the status's `repairs`.
    pub kind: &'static str,
    pub target: Target,
    script: &'static str,
}

const fn drift(target: Target, kind: &'static str, name: &'static str, script: &'static str) -> Drift {
    Drift { name, kind, target, script }
}

/// They suit a dual-stack node that tunnels to the lab's second node.
pub const DRIFTS: [Drift; 28] = {
    use Target::*;
    [
        drift(Veth, "link", "veth down", "ip link set $VETH down"),
        drift(Veth, "link", "veth's MAC changed", "ip link set $VETH address 02:11:22:33:44:55"),
        drift(Veth, "link", "veth's MTU changed", "ip link set $VETH mtu 1300"),
        drift(Veth, "link", "veth's alias changed", "ip link set $VETH alias managed"),
        drift(Veth, "route", "IPv4 route to a pod deleted", "ip route del $V4"),
        drift(Veth, "route", "IPv6 route to a pod deleted", "ip route del $V6"),
        drift(Veth, "neighbour", "pod's IPv4 neighbour entry deleted", "ip neigh del $V4 dev $VETH"),
        drift(
            Veth,
            "neighbour",
            "pod's IPv6 neighbour entry changed",
            "ip neigh change $V6 dev $VETH lladdr 2:0:0:0:0:9",
        ),
        drift(Veth, "address", "IPv4 gateway address deleted", "ip address del 169.254.1.1/32 dev $VETH"),
        drift(Veth, "address", "IPv6 gateway address deleted", "ip address del fe80::1/128 dev $VETH"),
        drift(Veth, "sysctl", "veth's forwarding off", "echo 0 > /proc/sys/net/ipv4/conf/$VETH/forwarding"),
        drift(Veth, "sysctl", "veth's IPv6 off", "echo 1 > /proc/sys/net/ipv6/conf/$VETH/disable_ipv6"),
        drift(Veth, "program", "veth's program detached", "detach $VETH"),
        drift(Veth, "program", "veth's group changed", "ip link set $VETH group 0"),
        drift(Routes, "route", "block's unreachable route deleted", "ip route del unreachable fd00:244:1::/64"),
        drift(Routes, "route", "IPv4 route to a node deleted", "ip route del 10.244.2.0/24"),
        drift(Routes, "route", "IPv6 route to a node deleted", "ip route del fd00:244:2::/64"),
        drift(Routes, "route", "routing rule deleted", "ip rule del table 48711"),
        drift(Routes, "route", "stray route of berth's added", "ip route add 10.244.9.0/24 via 192.0.2.1 proto 98"),
        drift(Routes, "neighbour", "tunnel's neighbour entry deleted", "ip neigh del 192.0.2.12 dev vx-berth"),
        drift(Routes, "neighbour", "tunnel's remote deleted", "bridge fdb del $(remote) dev vx-berth"),
        drift(Routes, "address", "tunnel's address deleted", "ip address del 169.254.1.1/32 dev vx-berth"),
        drift(Tunnel, "link", "tunnel down", "ip link set vx-berth down"),
        drift(Tunnel, "link", "tunnel's MTU changed", "ip link set vx-berth mtu 1300"),
        drift(Tunnel, "link", "tunnel deleted", "ip link del vx-berth"),
        drift(Forwarding, "sysctl", "IPv4 forwarding off", "echo 0 > /proc/sys/net/ipv4/ip_forward"),
        drift(Forwarding, "sysctl", "IPv6 forwarding off", "echo 0 > /proc/sys/net/ipv6/conf/all/forwarding"),
        drift(Rules, "rules", "nftables table deleted", "nft delete table inet berth"),
    ]
};

/// `detach` removes a TCX link's pin, or else a clsact filter.
const FUNCTIONS: &str = r#"
    remote() { bridge fdb show dev vx-berth | cut -d' ' -f1; }
    detach() { rm "$PINS/$(ip -o link show dev $1 | cut -d: -f1)-in" || tc filter del dev $1 ingress; }
"#;

impl Drift {
    /// `pod` must be hooked.
    #[track_caller]
    pub fn inflict(&self, node: &Node, pod: &Pod) {
        let [v4, v6] = Family::BOTH.map(|family| pod.ip(family));
        let pins = node.bpffs().join("berth/links");
        let script = format!(
            "VETH={} V4={v4} V6={v6} PINS='{}'{FUNCTIONS}{}",
            pod.host_interface(),
            pins.display(),
            self.script
        );
        node.sh(&script);
    }

    pub fn concerns_one_pod(&self) -> bool {
        self.target == Target::Veth
    }
}
