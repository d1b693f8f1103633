//! A node with an agent and a pod, and a view of the source that the pod's packets leave with.

use std::cell::{Cell, RefCell};
use std::net::{IpAddr, SocketAddr};

use serde_json::json;

use crate::lab::{Agent, Capture, Family, Launch, Netns, Node, Pod, Protocol, wait_for};

/// Runs a program as root with no capability but NET_ADMIN.
pub const NET_ADMIN_ALONE: [&str; 3] = ["setpriv", "--bounding-set=-all,+net_admin", "--inh-caps=-all"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// berth is the CNI plugin too.
    Full,
    /// `--masquerade-only` with NET_ADMIN alone, beside pods that something else made.
    Only,
}

impl Mode {
    /// Prepares a dual-stack agent.
    pub fn agent(self, node: &Node) -> Launch {
        match self {
            Self::Full => node.agent(),
            Self::Only => node.agent().masquerade_only().args(["--enable-ipv6"]).through(&NET_ADMIN_ALONE),
        }
    }

    pub fn add_pod(self, node: &Node) -> Pod {
        match self {
            Self::Full => node.add_pod(),
            Self::Only => foreign_pod(node),
        }
    }
}

/// A dual-stack pod on a routed veth, as another plugin would make it.
fn foreign_pod(node: &Node) -> Pod {
    let mut pod = Pod::new();
    let number = node.sh("ip -o link").lines().count();
    let (v4, v6, link) = (format!("10.244.1.{number}/32"), format!("fd00:244:1::{number}/128"), format!("pod{number}"));
    node.set_sysctl("ipv4/ip_forward", "1");
    node.set_sysctl("ipv6/conf/all/forwarding", "1");
    node.ip_batch(&format!(
        "link add {link} type veth peer name eth0 netns {}
         address add fe80::1/64 dev {link}
         link set {link} up
         route add {v4} dev {link}
         route add {v6} dev {link}",
        pod.netns.name()
    ));
    pod.ip_batch(&format!(
        "address add {v4} dev eth0
         address add {v6} dev eth0
         link set eth0 up
         route add default via {} dev eth0 onlink
         route add ::/0 via fe80::1 dev eth0
         link show eth0",
        node.ip(Family::V4)
    ));
    node.ip_batch(&format!("link show {link}"));
    pod.result = json!({"ips": [{"address": v4}, {"address": v6}]});
    pod
}

/// Gives another table an interval set, as a firewall with a blocklist has. No two of its ranges touch.
pub fn add_foreign_ranges(netns: &Netns, count: u32) {
    let range = |index: u32| format!("{}/29", std::net::Ipv4Addr::from_bits((100 << 24) + 16 * index));
    let ranges = (0..count).map(range).collect::<Vec<_>>().join(",");
    netns.nft(&format!(
        "table inet blocklist {{ set a {{ type ipv4_addr; flags interval; elements = {{ {ranges} }}; }}; }}"
    ));
}

/// Watches packets arrive at the outside host, so that any destination can be tried.
pub struct Probe {
    capture: RefCell<Capture>,
    /// Each datagram has a destination port of its own, which makes it a new connection.
    port: Cell<u16>,
}

impl Probe {
    pub fn new(node: &Node) -> Self {
        Self { capture: Capture::start(&node.outside, "lan").into(), port: 1024.into() }
    }

    /// The source with which a new connection from `sender` arrives.
    #[track_caller]
    pub fn source(&self, sender: &Netns, destination: IpAddr) -> SocketAddr {
        self.source_from(sender, Family::of(destination).unspecified(), destination)
    }

    #[track_caller]
    pub fn source_from(&self, sender: &Netns, local: IpAddr, destination: IpAddr) -> SocketAddr {
        let port = self.port.replace(self.port.get().checked_add(1).expect("a probe has ports left"));
        let target = SocketAddr::new(destination, port);
        let socket = Protocol::Udp.socket(sender, target).expect("a socket can be opened");
        socket.bind(&SocketAddr::new(local, 0).into()).expect("the sender has this address");
        socket.send_to(b"probe", &target.into()).expect("the destination has a route");
        let what = format!("a datagram to {target} to leave the node");
        self.capture.borrow_mut().wait_packet(&what, |packet| packet.destination == target).source
    }
}

pub struct Site {
    pub agent: Agent,
    pub pod: Pod,
    pub probe: Probe,
    pub node: Node,
}

impl Site {
    #[track_caller]
    pub fn new(mode: Mode) -> Self {
        Self::with_flags(mode, &[])
    }

    #[track_caller]
    pub fn with_flags(mode: Mode, flags: &[&str]) -> Self {
        Self::on(Node::new(), mode, |launch| launch.args(flags))
    }

    #[track_caller]
    pub fn on(node: Node, mode: Mode, adjust: impl FnOnce(Launch) -> Launch) -> Self {
        let agent = adjust(mode.agent(&node)).start();
        Self { agent, pod: mode.add_pod(&node), probe: Probe::new(&node), node }
    }

    /// Whether a new connection from the pod has the node's address. Any source but that and the pod's is a fault.
    #[track_caller]
    pub fn masquerades(&self, destination: IpAddr) -> bool {
        let (family, source) = (Family::of(destination), self.probe.source(&self.pod, destination).ip());
        assert!([self.node.ip(family), self.pod.ip(family)].contains(&source), "{destination} saw {source}");
        source == self.node.ip(family)
    }

    /// Whether the lab's usual policy is in force in both families.
    pub fn has_usual_policy(&self) -> bool {
        Family::BOTH.iter().all(|family| self.masquerades(family.masqueraded()) && !self.masquerades(family.exempt()))
    }

    #[track_caller]
    pub fn wait_verdict(&self, destination: IpAddr, masquerade: bool) {
        wait_for(&format!("masquerade={masquerade} for {destination}"), || self.masquerades(destination) == masquerade);
    }

    /// Replaces the config and waits until the agent reports it in force.
    #[track_caller]
    pub fn apply(&self, config: &str) {
        let before = self.agent.status()["policy"]["version"].clone();
        self.node.write_config(config);
        self.agent.wait_status("the new config to be loaded", |status| {
            status["policy"]["version"] != before && status.condition("PolicyValid") == ("True", "Loaded")
        });
    }
}
