//! The rules that keep a pod from sending under an address that is not its own.

use std::net::Ipv6Addr;

use ipnet::IpNet;
use nftables::{
    expr::{FibFlag, FibResult, MetaKey},
    types::NfHook,
};

use crate::nft::{
    model::{Chain, Table},
    syntax::{counter, discard, fib, field, filter_chain, goto, is, per_second, pod, rule, stop},
};

/// Before conntrack, so that a forged packet cannot disturb another pod's connection.
const SOURCES: Chain = filter_chain("sources", NfHook::Prerouting, -350);
/// For a pod's packet from an address that the node does not route to that pod.
pub(super) const FORGED: Chain = Chain("forged", None);
const LINK_LOCAL: IpNet = IpNet::new_assert(std::net::IpAddr::V6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0)), 10);

pub(super) fn add_to(table: &mut Table) {
    // A guest in the pod asks for the gateway from a link-local address, to which the node has no route.
    for kind in ["nd-neighbor-solicit", "nd-neighbor-advert"] {
        let from_the_link = is(field("ip6", "saddr"), LINK_LOCAL);
        // Each such source takes an entry in the neighbour table, which all pods share.
        let statements = [is(field("icmpv6", "type"), kind), from_the_link, per_second(5, 20), stop()];
        table.append(FORGED, [rule("neighbour discovery", statements)]);
    }
    let no_route_back = is(fib(FibResult::Oif, &[FibFlag::Saddr, FibFlag::Iif]), false);
    table.append(FORGED, [rule("a pod's source is forged", [counter(), discard()])]);
    table.append(SOURCES, [rule("not the pod's own source", [pod(MetaKey::Iifname), no_route_back, goto(FORGED)])]);
}
