//! The rules that traffic between nodes needs, whether it goes directly or through the tunnel.

use std::net::IpAddr;

use serde_json::{Value, json};

use super::syntax::{
    Chain, Rule, base, change, counter, ct, ct_state, discard, fib, field, has_bits, in_set, is_protocol, meta, pod,
    rule, set, set_name, snat, test,
};
use crate::model::{
    attachment::VETH_PREFIX,
    ip_rules::KUBE_PROXY_MARK,
    kernel::{BERTH_ID, Set, TUNNEL},
    net::Family,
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

pub(super) fn chains(tunnel: TunnelRules, own_addresses: &[IpAddr]) -> [Chain; 4] {
    let routed = tunnel.mark_translated(tunnel.mark, 0).into_iter().chain(pass_transit()).collect();
    [
        base("unrouted", ("filter", "prerouting", 1000), tunnel.mark_translated(0, tunnel.mark)),
        base("routed", ("filter", "forward", -1000), routed),
        base("to_own_ports", ("filter", "output", -150), allow_fragments()),
        // Ahead of kube-proxy.
        base("to_pods", ("nat", "postrouting", 90), use_node_address(own_addresses)),
    ]
}

fn to_other_nodes_pods(family: Family) -> [[Value; 2]; 2] {
    let not_here = test("!=", meta("oifname"), format!("{VETH_PREFIX}*"));
    [Set::Pods, Set::Claims].map(|pods| [in_set("==", "daddr", pods, family), not_here.clone()])
}

/// A pod answers the outside from its own node, so the node where the request entered sees half a connection.
/// conntrack calls that invalid, and kube-proxy drops invalid packets.
fn pass_transit() -> impl Iterator<Item = Rule> {
    Family::BOTH.into_iter().flat_map(to_other_nodes_pods).map(|to_pods| {
        let passing = [ct_state("invalid"), test("!=", meta("iifname"), format!("{VETH_PREFIX}*"))];
        rule("only passes through", passing.into_iter().chain(to_pods).chain([json!({"notrack": null})]))
    })
}

/// An IPv4 socket that calls a NodePort of its own node never learns a path MTU, because its route is the loopback's.
/// It would stall on the tunnel with a pod that is older than the tunnel, so its packets may be split instead.
fn allow_fragments() -> Vec<Rule> {
    let to = |backends| {
        let leads_there = test(
            "==",
            json!({"ct": {"key": "ip saddr", "dir": "reply"}}),
            format!("@{}", set_name(backends, Family::V4)),
        );
        let is_own_port = [test("in", ct("status"), "dnat"), test("==", meta("oifname"), "lo"), is_protocol("tcp")];
        rule("cannot learn a path MTU", is_own_port.into_iter().chain([leads_there, set(field("ip", "frag-off"), 0)]))
    };
    [Set::Pods, Set::Claims, Set::Nodes].map(to).into()
}

/// Other nodes route answers back only to the addresses of this Node.
fn use_node_address(own_addresses: &[IpAddr]) -> Vec<Rule> {
    let mut rules = Vec::new();
    for family in Family::BOTH {
        let own = || own_addresses.iter().copied().filter(move |address| family.has(*address));
        let Some(address) = own().next() else { continue };
        // kube-proxy's own masquerade would end the connection when its route moves to or from the tunnel.
        for to_pods in to_other_nodes_pods(family) {
            let mut translate = snat(address);
            translate["snat"]["flags"] = "fully-random".into();
            let wanted = [has_bits(meta("mark"), KUBE_PROXY_MARK)].into_iter().chain(to_pods);
            rules.push(rule(
                "masquerade for kube-proxy",
                wanted.chain([change(meta("mark"), "&", !KUBE_PROXY_MARK), translate]),
            ));
        }
        let tunnelled = [test("==", meta("oifname"), TUNNEL)].into_iter();
        let is_other = own().map(|address| test("!=", field(family.pick("ip", "ip6"), "saddr"), address.to_string()));
        let is_local = test("==", fib("type", &["saddr"]), "local");
        rules.push(rule(
            "an address that other nodes do not know",
            tunnelled.chain(is_other).chain([is_local, snat(address)]),
        ));
    }
    rules
}
