//! The rules by which a node takes [orders](berth_proto::egress::probe) to serve an egress address, and keeps others from
//! those addresses' devices. They are the same for any policies.

use berth_proto::{
    egress::{
        DEVICE_PREFIX,
        probe::{GRANT, Order},
    },
    kernel::{BERTH_ID, Set},
    net::Family,
};
use nftables::{
    expr::MetaKey::{Iifname, Oifname, Pkttype},
    types::NfHook,
};

use super::offload::OFFLOAD;
use crate::nft::{
    model::{Chain, Rule, Table},
    syntax::{
        Expression, FORWARD, INPUT, LEAVING, Statement, Value, accept, address, counter, ct_reply, discard, field,
        filter_chain, forget, goto, is, is_not, is_to_udp_port, members, meta, named_set, not_in_set, pod, remember,
        rule, set, transport_bits,
    },
};

/// Ahead of conntrack, which need not see them.
const ORDERS: Chain = filter_chain("gateway_orders", NfHook::Prerouting, -340);

/// The set of the addresses that this node may serve.
pub(in crate::nft) fn grants(family: Family) -> String {
    format!("gateway_grants{}", family.pick(4, 6))
}

pub(in crate::nft) fn declare_grants(table: &mut Table, family: Family) {
    table.add_learning_set(grants(family), family, GRANT.as_secs() as u32);
}

/// Matches the name of any egress address's device.
pub(in crate::nft) fn any_device() -> Expression {
    format!("{DEVICE_PREFIX}*").expression()
}

/// `is_order` recognises an order, and `about` is the address that it names.
pub(in crate::nft) fn obey(family: Family, about: &Expression, is_order: impl Fn(u32) -> Vec<Statement>) -> [Rule; 3] {
    let set = grants(family);
    let renew = || remember(about.clone(), &set);
    [
        ("the controller grants the address", Order::Grant, vec![renew()]),
        ("a node renews the grant", Order::Renew, vec![is(about.clone(), named_set(&set)), renew()]),
        ("the controller revokes the grant", Order::Revoke, vec![forget(about.clone(), &set)]),
    ]
    .map(|(purpose, order, action)| rule(purpose, [is_order(order as u32), action, vec![discard()]].concat()))
}

pub(super) fn add_to(table: &mut Table, tunnel_port: Option<u16>, offloads: bool) {
    Family::BOTH.into_iter().for_each(|family| declare_grants(table, family));
    let Some(port) = tunnel_port else { return };

    table.append(ORDERS, [rule("not for a gateway", [is_not(meta(Iifname), any_device()), accept()])]);
    table.append(ORDERS, [rule("a pod's packet", [is_not(meta(Pkttype), "broadcast"), accept()])]);
    // The kernel forwards no broadcast, so an echo comes back only while these rules are there.
    let is_echo = is(field("udp", "sport"), u32::from(port));
    table.append(ORDERS, [rule("the controller's echo", [is_echo, set(meta(Pkttype), "host"), accept()])]);
    for family in Family::BOTH {
        table.append(ORDERS, obey(family, &address(family, "daddr"), |order| vec![is(field("udp", "dport"), order)]));
    }
    table.append(ORDERS, [rule("a renewal that came too late", [discard()])]);

    let guard = |sender: Vec<Statement>| {
        let to_a_device = vec![is_to_udp_port(port), is(transport_bits(96, 16), BERTH_ID)];
        rule("only nodes may send to a gateway", [to_a_device, sender, vec![counter(), discard()]].concat())
    };
    let is_stranger = |family| vec![is_not(meta(Iifname), "lo"), not_in_set("saddr", Set::Nodes, family)];
    table.append(INPUT, Family::BOTH.map(|family| guard(is_stranger(family))));
    table.append(FORWARD, [guard(vec![pod(Iifname)])]);
    table.append(FORWARD, [rule("for an egress address, and no reply", [is(meta(Oifname), any_device()), discard()])]);

    for family in Family::BOTH.into_iter().filter(|_| offloads) {
        let is_translated = is(ct_reply(family.pick("ip daddr", "ip6 daddr")), named_set(&grants(family)));
        let to_uplink = is(meta(Oifname), members(Set::Uplinks, Family::V4));
        table.append(LEAVING, [rule("through this gateway", [is_translated, to_uplink, goto(OFFLOAD)])]);
    }
}
