//! A node that runs berth or the baseline, beside kube-proxy's iptables rules.

use std::net::IpAddr;

use berth_tests::lab::{Agent, Call, Family, Launch, Node, Pod, Run};
use serde_json::json;

#[derive(Clone, Copy, PartialEq)]
pub enum Network {
    Berth,
    FastPathOff,
    Baseline,
    /// The baseline with a bridge in place of ptp, as flannel sets it up.
    Bridge,
}

impl Network {
    fn is_berth(self) -> bool {
        matches!(self, Self::Berth | Self::FastPathOff)
    }
}

pub const NETWORKS: [Network; 2] = [Network::Berth, Network::Baseline];

/// What kube-proxy puts in a forwarded packet's way, with no Service yet.
const KUBE_PROXY: &str = "*filter
:KUBE-PROXY-FIREWALL - [0:0]
:KUBE-FORWARD - [0:0]
:KUBE-SERVICES - [0:0]
:KUBE-EXTERNAL-SERVICES - [0:0]
-A FORWARD -m conntrack --ctstate NEW -j KUBE-PROXY-FIREWALL
-A FORWARD -j KUBE-FORWARD
-A FORWARD -m conntrack --ctstate NEW -j KUBE-SERVICES
-A FORWARD -m conntrack --ctstate NEW -j KUBE-EXTERNAL-SERVICES
-A KUBE-FORWARD -m conntrack --ctstate INVALID -j DROP
-A KUBE-FORWARD -m mark --mark 0x4000/0x4000 -j ACCEPT
-A KUBE-FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
COMMIT
*nat
:KUBE-SERVICES - [0:0]
:KUBE-POSTROUTING - [0:0]
-A PREROUTING -j KUBE-SERVICES
-A OUTPUT -j KUBE-SERVICES
-A POSTROUTING -j KUBE-POSTROUTING
-A KUBE-POSTROUTING -m mark ! --mark 0x4000/0x4000 -j RETURN
-A KUBE-POSTROUTING -j MARK --xor-mark 0x4000
-A KUBE-POSTROUTING -j MASQUERADE --random-fully
COMMIT
";

pub struct Host {
    network: Network,
    /// None without berth.
    pub agent: Option<Agent>,
    pub node: Node,
}

impl Host {
    pub fn alone(network: Network) -> Self {
        let node = Node::new();
        let launch = node.agent();
        Self::start(network, node, launch)
    }

    /// Two nodes on one link, which route to each other directly or through VXLAN.
    pub fn pair(network: Network, tunnel: bool) -> [Self; 2] {
        let [a, b] = Node::several();
        let [launch_a, launch_b] = [(&a, &b), (&b, &a)].map(|(own, peer)| {
            if !network.is_berth() {
                route_by_hand(own, peer, tunnel);
            }
            own.agent().peered(own, peer).args(["--tunnel", if tunnel { "always" } else { "never" }])
        });
        [Self::start(network, a, launch_a), Self::start(network, b, launch_b)]
    }

    /// The same for berth, where the nodes' own addresses are of one family.
    pub fn pair_over(underlay: Family, tunnel: bool) -> [Self; 2] {
        let [a, b] = Node::several();
        let [launch_a, launch_b] = [(&a, &b), (&b, &a)].map(|(own, peer)| {
            own.agent().peered_over(underlay, own, peer).args(["--tunnel", if tunnel { "always" } else { "auto" }])
        });
        [Self::start(Network::Berth, a, launch_a), Self::start(Network::Berth, b, launch_b)]
    }

    pub fn start(network: Network, node: Node, launch: Launch) -> Self {
        for family in Family::BOTH {
            restore(&node, family, KUBE_PROXY);
            if !network.is_berth() {
                restore(&node, family, &ip_masq_agent(family));
            }
        }
        let launch = launch.args(["--fast-path", if network == Network::Berth { "on" } else { "off" }]);
        Self { network, agent: network.is_berth().then(|| launch.start()), node }
    }

    /// A call of the node's plugin. berth gives a pod both families, the baseline only `family`.
    pub fn cni(&self, verb: &str, pod: &Pod, family: Family) -> Call {
        let call = self.node.cni(verb, pod);
        if self.agent.is_some() {
            return call;
        }
        let (ranges, routes) =
            (json!([[{"subnet": self.node.block(family)}]]), json!([{"dst": family.pick("0.0.0.0/0", "::/0")}]));
        let ipam = json!({"type": "host-local", "ranges": ranges, "routes": routes, "dataDir": self.node.state_dir()});
        match self.network {
            Network::Bridge => call.plugin("bridge").set("isGateway", true).set("hairpinMode", true).set("ipam", ipam),
            _ => call.plugin("ptp").set("ipam", ipam),
        }
    }

    /// A pod that is ready to be measured.
    pub fn pod(&self, family: Family) -> Pod {
        let mut pod = Pod::new();
        let call = self.cni("ADD", &pod, family);
        let tunnelled = self.agent.is_none() && self.node.succeeds("ip link show dev tunnel");
        pod.result = if tunnelled { call.set("mtu", 1450) } else { call }.run().ok();
        self.agent.iter().filter(|_| self.network == Network::Berth).for_each(|agent| agent.wait_hooked(&pod));
        pod
    }

    /// Makes a ClusterIP that leads to every port of `backend`, and returns it. The rules of `others` come first.
    pub fn service(&self, backend: IpAddr, others: u16) -> IpAddr {
        let family = Family::of(backend);
        let address = family.address("10.96.0.10", "fd00:96::10");
        let other = |number: u16| {
            let [high, low] = number.to_be_bytes();
            format!(
                ":KUBE-SVC-{number} - [0:0]\n:KUBE-SEP-{number} - [0:0]
-A KUBE-SERVICES -d 10.97.{high}.{low} -p tcp --dport 80 -j KUBE-SVC-{number}\n-A KUBE-SVC-{number} -j KUBE-SEP-{number}
-A KUBE-SEP-{number} -p tcp -j DNAT --to-destination 10.245.{high}.{low}:80\n"
            )
        };
        let others: String = (0..others).map(other).collect();
        let rules = format!(
            "*nat\n:KUBE-SVC - [0:0]\n-F KUBE-SERVICES\n{others}-A KUBE-SERVICES -d {address} -j KUBE-SVC
-A KUBE-SVC -s {backend} -j MARK --or-mark 0x4000\n-A KUBE-SVC -j DNAT --to-destination {backend}\nCOMMIT\n"
        );
        restore(&self.node, family, &rules);
        address
    }
}

fn restore(node: &Node, family: Family, rules: &str) {
    node.command(family.pick("iptables-restore", "ip6tables-restore")).arg("--noflush").feed(rules);
}

/// ip-masq-agent's rules for the lab's policy and the pods' range.
fn ip_masq_agent(family: Family) -> String {
    let exempt = family
        .pick(["169.254.0.0/16", "10.99.0.0/16", "10.244.0.0/16"], ["fe80::/10", "fd00:99::/64", "fd00:244::/32"]);
    let returns = exempt.map(|range| format!("-A IP-MASQ-AGENT -d {range} -j RETURN\n")).concat();
    format!(
        "*nat\n:IP-MASQ-AGENT - [0:0]\n-A POSTROUTING -m addrtype ! --dst-type LOCAL -j IP-MASQ-AGENT
{returns}-A IP-MASQ-AGENT -j MASQUERADE --random-fully\nCOMMIT\n"
    )
}

/// The IPv4 routes that flannel would make, as ptp makes none between nodes.
fn route_by_hand(own: &Node, peer: &Node, tunnel: bool) {
    let (block, remote) = (peer.block(Family::V4), peer.ip(Family::V4));
    if !tunnel {
        return own.ip_batch(&format!("route add {block} via {remote}"));
    }
    let mac = |node: &Node| {
        format!("02:00:00:00:01:{}", node.ip(Family::V4).to_string().rsplit('.').next().unwrap_or_default())
    };
    let (own_mac, peer_mac, gateway) = (mac(own), mac(peer), block.addr());
    own.ip_batch(&format!(
        "link add tunnel address {own_mac} up type vxlan id 1 local {} remote {remote} dev eth0 dstport 4789 nolearning
         address add {}/32 dev tunnel
         neighbour add {gateway} lladdr {peer_mac} dev tunnel
         route add {block} via {gateway} dev tunnel onlink",
        own.ip(Family::V4),
        own.block(Family::V4).addr(),
    ));
}
