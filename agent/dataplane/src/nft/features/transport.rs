//! The rules that traffic between nodes needs, whether it goes directly or through the tunnel.

use std::net::IpAddr;

use berth_proto::{
    kernel::{BERTH_ID, KUBE_PROXY_MARK, Set, TUNNEL},
    net::Family,
};
use nftables::{
    expr::{
        FibFlag,
        MetaKey::{Iifname, Mark, Oifname},
    },
    types::NfHook,
};

use crate::nft::{
    model::{Chain, Rule, Table},
    settings::TunnelRules,
    syntax::{
        FORWARD, INPUT, SYN, Statement, address, any_pod, counter, ct, ct_reply, ct_state, ct_status, discard,
        filter_chain, has_bits, has_flag, in_set, is, is_family, is_local, is_not, is_to_udp_port, jump, masked,
        members, meta, next_hop, not_in_set, pod, rule, segment_size, set, snat, snat_chain, stop, transport_bits,
    },
};

const UNROUTED: Chain = filter_chain("unrouted", NfHook::Prerouting, 1000);
const ROUTED: Chain = filter_chain("routed", NfHook::Forward, -1000);
const MARK: Chain = Chain("mark_translated", None);
const UNMARK: Chain = Chain("unmark_translated", None);
const TRANSIT: Chain = Chain("transit", None);
/// conntrack's status bits for source and destination NAT.
const NAT: u32 = 0x30;

pub(super) fn add_to(table: &mut Table, TunnelRules { port, mark }: TunnelRules, own_addresses: &[IpAddr]) {
    table.append(FORWARD, [guard(port, pod(Iifname))]);
    table.append(INPUT, Family::BOTH.map(|family| guard(port, not_in_set("saddr", Set::Nodes, family))));
    table.append(INPUT, limit_segments());
    table.append(MARK, mark_translated(0, mark));
    table.append(UNMARK, mark_translated(mark, 0));
    table.append(TRANSIT, pass_transit());
    // Every packet meets these, so each has one cheap test for the few that need more.
    table
        .append(UNROUTED, [rule("a pod's translated packet", [has_bits(ct("status"), NAT), pod(Iifname), jump(MARK)])]);
    table.append(ROUTED, [rule("marked for its route", [is(meta(Mark), mark), jump(UNMARK)])]);
    table.append(ROUTED, [rule("half a connection", [ct_state("invalid"), jump(TRANSIT)])]);
    // Ahead of kube-proxy.
    table.append(snat_chain("to_pods", 90), use_node_address(own_addresses));
}

/// Whoever can send to the tunnel's port can put any source on the packet inside.
fn guard(port: u16, sender: Statement) -> Rule {
    let vni = is(transport_bits(96, 24), BERTH_ID);
    rule("only nodes may use the tunnel", [is_to_udp_port(port), vni, sender, counter(), discard()])
}

/// A pod's packet that NAT will give this node's address is one node's to another, and the other half of its
/// connection takes the network. A firewall between the nodes must see both halves. The mark goes from `from`
/// to `to`, and is there for the routing decision alone.
fn mark_translated(from: u32, to: u32) -> impl Iterator<Item = Rule> {
    let others = Family::BOTH.map(|family| rule("not for a node", [not_in_set("daddr", Set::Nodes, family), stop()]));
    others.into_iter().chain([("reply", "dnat"), ("original", "snat")].map(|(direction, nat)| {
        let is_translated = [is(ct("direction"), direction), ct_status(nat), pod(Iifname)];
        let mark = [is(meta(Mark), from), set(meta(Mark), to)];
        rule("leaves as the node, so not by the tunnel", is_translated.into_iter().chain(mark))
    }))
}

/// The two tests for a packet to a pod of another node, or to a claimed address.
fn to_pods(family: Family) -> [Statement; 2] {
    [Set::Pods, Set::Claims].map(|pods| in_set("daddr", pods, family))
}

/// A pod answers the outside from its own node, so the node where the request entered sees half a connection.
/// conntrack calls that invalid, and kube-proxy drops invalid packets.
fn pass_transit() -> impl Iterator<Item = Rule> {
    let no_pod = |end| is_not(meta(end), any_pod());
    Family::BOTH.into_iter().flat_map(to_pods).map(move |to_pods| {
        rule("only passes through", [no_pod(Iifname), no_pod(Oifname), to_pods, Statement::Notrack])
    })
}

/// An IPv4 socket that calls a NodePort of its own node never learns a path MTU, so it would stall if its way to the
/// backend were narrow, or became so. The backend's SYN tells it a segment size that fits any tunnel instead.
fn limit_segments() -> [Rule; 3] {
    /// An MTU of 1280, less the tunnel's 70 bytes and the headers' 40.
    const SEGMENT: u32 = 1170;
    [Set::Pods, Set::Claims, Set::Nodes].map(|backends| {
        let statements = [
            ct_status("dnat"),
            has_flag(SYN),
            is(ct_reply("ip saddr"), members(backends, Family::V4)),
            is_local(FibFlag::Saddr),
            set(segment_size(), SEGMENT),
        ];
        rule("cannot learn a path MTU", statements)
    })
}

/// Other nodes route answers back only to the addresses of this Node.
fn use_node_address(own_addresses: &[IpAddr]) -> Vec<Rule> {
    let mut rules = Vec::new();
    for family in Family::BOTH {
        let own = || own_addresses.iter().copied().filter(move |address| family.has(*address));
        let Some(first) = own().next() else { continue };
        let translate = |random_fully| snat(Some(first), None, random_fully);
        let tunnelled = is(meta(Oifname), TUNNEL);
        let direct = is(next_hop(family), members(Set::Nodes, family));
        // Another plugin's route may still lead to the pods, through a tunnel with an address of its own.
        let ways = to_pods(family).map(|to_pods| [to_pods, direct.clone()]);
        // kube-proxy's own masquerade would end the connection when its route moves to or from the tunnel.
        for way in ways.into_iter().chain([[is_family(family), tunnelled.clone()]]) {
            let wanted = [has_bits(meta(Mark), KUBE_PROXY_MARK)].into_iter().chain(way);
            let unmark = set(meta(Mark), masked(meta(Mark), !KUBE_PROXY_MARK));
            rules.push(rule("masquerade for kube-proxy", wanted.chain([unmark, translate(true)])));
        }
        // Any other masquerade would pick the first interface's address, since the tunnel has none of its own.
        let from_afar = [is_not(meta(Iifname), any_pod()), not_in_set("saddr", Set::Local, family)];
        let is_proxied = [tunnelled.clone(), ct_status("dnat")].into_iter().chain(from_afar);
        rules.push(rule("its answers must return through this node", is_proxied.chain([translate(false)])));
        let is_other = own().map(|own| is_not(address(family, "saddr"), own));
        rules.push(rule(
            "an address that other nodes do not know",
            [tunnelled].into_iter().chain(is_other).chain([is_local(FibFlag::Saddr), translate(false)]),
        ));
    }
    rules
}
