//! The rules that traffic between nodes needs, whether it goes directly or through the tunnel.

use std::net::IpAddr;

use berth_proto::{
    attachment::VETH_PREFIX,
    kernel::{BERTH_ID, KUBE_PROXY_MARK, Set, TUNNEL},
    net::Family,
};
use serde_json::{Value, json};

use super::syntax::{
    Chain, Rule, SYN, base, change, counter, ct, ct_state, discard, fib, field, has_bits, has_flag, in_set, is_family,
    meta, pod, rule, set, set_name, snat, test,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TunnelRules {
    pub port: u16,
    /// The packet mark that keeps a packet for another node out of the tunnel.
    pub mark: u32,
}

impl TunnelRules {
    pub(super) fn guard_forwarding(self) -> Rule {
        self.guard(pod("iifname"))
    }

    pub(super) fn guard_input(self) -> [Rule; 2] {
        Family::BOTH.map(|family| self.guard(in_set("!=", "saddr", Set::Nodes, family)))
    }

    /// Whoever can send to the tunnel's port can put any source on the packet inside.
    fn guard(self, sender: Value) -> Rule {
        let vni = test("==", json!({"payload": {"base": "th", "offset": 96, "len": 24}}), BERTH_ID);
        let to_port = test("==", field("udp", "dport"), self.port);
        rule("only nodes may use the tunnel", [to_port, vni, sender, counter(), discard()])
    }

    /// A pod's packet that NAT will give this node's address is one node's to another, and the other half of its
    /// connection takes the network. A firewall between the nodes must see both halves. The mark goes from `from`
    /// to `to`, and is there for the routing decision alone.
    fn mark_translated(self, from: u32, to: u32) -> Vec<Rule> {
        let translations = [("reply", "dnat"), ("original", "snat")].into_iter();
        let rules = translations.flat_map(|(direction, nat)| {
            Family::BOTH.map(|family| {
                let is_translated = [test("in", ct("status"), nat), test("==", ct("direction"), direction)];
                let to_a_node = [pod("iifname"), in_set("==", "daddr", Set::Nodes, family), set(meta("mark"), to)];
                let statements = [test("==", meta("mark"), from)].into_iter().chain(is_translated).chain(to_a_node);
                rule("leaves as the node, so not by the tunnel", statements)
            })
        });
        rules.collect()
    }
}

pub(super) fn chains(tunnel: TunnelRules, own_addresses: &[IpAddr]) -> [Chain; 3] {
    let routed = tunnel.mark_translated(tunnel.mark, 0).into_iter().chain(pass_transit()).collect();
    [
        base("unrouted", ("filter", "prerouting", 1000), tunnel.mark_translated(0, tunnel.mark)),
        base("routed", ("filter", "forward", -1000), routed),
        // Ahead of kube-proxy.
        base("to_pods", ("nat", "postrouting", 90), use_node_address(own_addresses)),
    ]
}

/// The two tests for a packet to a pod of another node, or to a claimed address.
fn to_pods(family: Family) -> [Value; 2] {
    [Set::Pods, Set::Claims].map(|pods| in_set("==", "daddr", pods, family))
}

/// A pod answers the outside from its own node, so the node where the request entered sees half a connection.
/// conntrack calls that invalid, and kube-proxy drops invalid packets.
fn pass_transit() -> impl Iterator<Item = Rule> {
    let no_pod = |end| test("!=", meta(end), format!("{VETH_PREFIX}*"));
    Family::BOTH.into_iter().flat_map(to_pods).map(move |to_pods| {
        let passing = [ct_state("invalid"), no_pod("iifname"), no_pod("oifname"), to_pods];
        rule("only passes through", passing.into_iter().chain([json!({"notrack": null})]))
    })
}

/// An IPv4 socket that calls a NodePort of its own node never learns a path MTU, so it would stall if its way to the
/// backend were narrow, or became so. The backend's SYN tells it a segment size that fits any tunnel instead.
pub(super) fn limit_segments() -> [Rule; 3] {
    /// An MTU of 1280, less the tunnel's 70 bytes and the headers' 40.
    const SEGMENT: u32 = 1170;
    [Set::Pods, Set::Claims, Set::Nodes].map(|backends| {
        let backend = json!({"ct": {"key": "ip saddr", "dir": "reply"}});
        let statements = [
            test("in", ct("status"), "dnat"),
            has_flag(SYN),
            test("==", backend, format!("@{}", set_name(backends, Family::V4))),
            test("==", fib("type", &["saddr"]), "local"),
            set(json!({"tcp option": {"name": "maxseg", "field": "size"}}), SEGMENT),
        ];
        rule("cannot learn a path MTU", statements)
    })
}

/// Other nodes route answers back only to the addresses of this Node.
fn use_node_address(own_addresses: &[IpAddr]) -> Vec<Rule> {
    let mut rules = Vec::new();
    for family in Family::BOTH {
        let own = || own_addresses.iter().copied().filter(move |address| family.has(*address));
        let Some(address) = own().next() else { continue };
        let tunnelled = test("==", meta("oifname"), TUNNEL);
        let next_hop = json!({"rt": {"key": "nexthop", "family": family.pick("ip", "ip6")}});
        let direct = test("==", next_hop, format!("@{}", set_name(Set::Nodes, family)));
        // Another plugin's route may still lead to the pods, through a tunnel with an address of its own.
        let ways = to_pods(family).map(|to_pods| [to_pods, direct.clone()]);
        // kube-proxy's own masquerade would end the connection when its route moves to or from the tunnel.
        for way in ways.into_iter().chain([[is_family(family), tunnelled.clone()]]) {
            let mut translate = snat(address);
            translate["snat"]["flags"] = "fully-random".into();
            let wanted = [has_bits(meta("mark"), KUBE_PROXY_MARK)].into_iter().chain(way);
            let unmark = change(meta("mark"), "&", !KUBE_PROXY_MARK);
            rules.push(rule("masquerade for kube-proxy", wanted.chain([unmark, translate])));
        }
        // Any other masquerade would pick the first interface's address, since the tunnel has none of its own.
        let from_afar =
            [test("!=", meta("iifname"), format!("{VETH_PREFIX}*")), in_set("!=", "saddr", Set::Local, family)];
        let is_proxied = [tunnelled.clone(), test("in", ct("status"), "dnat")].into_iter().chain(from_afar);
        rules.push(rule("its answers must return through this node", is_proxied.chain([snat(address)])));
        let is_other = own().map(|address| test("!=", field(family.pick("ip", "ip6"), "saddr"), address.to_string()));
        let is_local = test("==", fib("type", &["saddr"]), "local");
        rules.push(rule(
            "an address that other nodes do not know",
            [tunnelled].into_iter().chain(is_other).chain([is_local, snat(address)]),
        ));
    }
    rules
}
