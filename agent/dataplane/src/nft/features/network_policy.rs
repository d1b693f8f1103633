//! The rules for NetworkPolicy and ClusterNetworkPolicy.
//!
//! No rule lets a packet pass because its connection is established. Each packet that the stack sees is judged as part
//! of its connection, so one that a change forbids is cut at once, and nobody has to search conntrack for it. A reply
//! has its ends swapped, so each chain has a twin for replies. A packet that conntrack does not track is judged as the
//! first of a connection.

use std::collections::BTreeMap;

use berth_policy::network::{self, Delta, Id, Outcome, PortRange, Step};
use berth_proto::{kernel::BERTH_ID, network_policy::Direction};
use nftables::{
    expr::MetaKey::{Iifname, Oifname},
    types::NfHook,
};

use super::probes;
use crate::nft::{
    model::{Chain, Rule, Table},
    set_elements::SetElement,
    settings::PolicyRules,
    syntax::{
        GREATER, LESS, Statement, accept, address, any_pod, counter, ct, ct_state, discard, dispatch, endpoint, field,
        filter_chain, goto, goto_named, is, is_not, is_protocol, log, meta, named_set, per_second, rule, stop, test,
    },
};

/// Starts the name of every chain, set and map of this feature.
pub(in crate::nft) const PREFIX: &str = "policy_";
pub(crate) const DENIED_LOG_GROUP: u32 = BERTH_ID + 1;
/// For ingress and for egress. Each starts with a counter.
pub(crate) const DENIED_CHAINS: [&str; 2] = ["policy_denied_ingress", "policy_denied_egress"];
/// By direction, and then for a connection's own packets and for its replies.
pub(in crate::nft) const MAPS: [[&str; 2]; 2] =
    [["policy_ingress", "policy_ingress_replies"], ["policy_egress", "policy_egress_replies"]];

/// Here a Service's address has become its backend's, and no source has been translated yet.
const FORWARD: Chain = filter_chain("policy_forward", NfHook::Forward, 10);
const REPLIES: Chain = Chain("policy_replies", None);
/// After IPVS has taken the packets for Services, whose addresses are the node's own in that mode.
const INPUT: Chain = filter_chain("policy_input", NfHook::Input, 310);

/// The rules that lead to the pods' chains, and those that deal with what is denied.
pub(in crate::nft) fn add_frame(table: &mut Table, settings: PolicyRules, delta: &Delta) {
    for (direction, is_reply) in ways() {
        let jumps = delta.interfaces.iter().filter_map(|(name, chains)| jump(name, chains, direction, is_reply));
        table.add_map(MAPS[direction as usize][usize::from(is_reply)], jumps.collect());
    }
    let is_reply = || is(ct("direction"), "reply");
    let errors = || {
        let error = |protocol| [ct_state("related"), is_protocol(protocol), accept()];
        ["icmp", "ipv6-icmp"].map(|protocol| rule("an error about a connection", error(protocol)))
    };
    let [[ingress, ingress_replies], [egress, egress_replies]] = MAPS;
    let judge = |purpose, end, map| rule(purpose, [dispatch(meta(end), map)]);

    table.append(FORWARD, errors());
    table.append(FORWARD, [rule("a reply", [is_reply(), goto(REPLIES)])]);
    table.append(
        FORWARD,
        [judge("the client's egress", Iifname, egress), judge("the server's ingress", Oifname, ingress)],
    );
    table.append(REPLIES, [judge("the client's egress", Oifname, egress_replies)]);
    table.append(REPLIES, [judge("the server's ingress", Iifname, ingress_replies)]);

    table.append(INPUT, [rule("not from a pod", [is_not(meta(Iifname), any_pod()), accept()])]);
    table.append(INPUT, [rule("the node may call its pods", [is_reply(), accept()])]);
    table.append(INPUT, errors());
    let discovery = |kind| rule("neighbour discovery", [is(field("icmpv6", "type"), kind), accept()]);
    table.append(INPUT, ["nd-neighbor-solicit", "nd-neighbor-advert"].map(discovery));
    table.append(INPUT, [judge("the client's egress", Iifname, egress)]);

    for direction in Direction::BOTH {
        table.append(denied_chain(direction), denied(direction, settings));
    }
}

fn denied_chain(direction: Direction) -> Chain {
    Chain(DENIED_CHAINS[direction as usize], None)
}

fn denied(direction: Direction, PolicyRules { audits, logs, probes }: PolicyRules) -> Vec<Rule> {
    let end = || if audits { stop() } else { discard() };
    // A probe borrows an address that a pod may have, and later rules keep it from that pod.
    let shapes = [probes::probe(), probes::answer()].into_iter().filter(|_| probes);
    let from_afar = || [is_not(meta(Iifname), any_pod()), accept()];
    let mut rules: Vec<_> = shapes.map(|shape| rule("part of a probe", shape.into_iter().chain(from_afar()))).collect();
    rules.push(rule("denied packets", [counter()]));
    if logs {
        rules.extend([
            rule("its direction is unknown, so it is not logged", [ct_state("invalid"), end()]),
            rule("the client's packets are logged instead", [is(ct("direction"), "reply"), end()]),
            rule("for the agent's log", [per_second(100, 200), log(DENIED_LOG_GROUP, Some(direction.into()))]),
        ]);
    }
    rules.push(rule(if audits { "only audited" } else { "denied" }, [end()]));
    rules
}

/// The delta's new chains, and all the sets that they use.
pub(in crate::nft) fn add_chains(table: &mut Table, delta: &Delta) {
    let used = delta.new_chains.iter().flat_map(|(_, chain)| &chain.steps).flat_map(|step| &step.sets);
    let mut sets: BTreeMap<_, _> = used.map(|(id, shape)| (id, (shape, &[][..]))).collect();
    sets.extend(delta.new_sets.iter().map(|(id, shape, members)| (id, (shape, &members[..]))));
    sets.into_iter().for_each(|(id, (shape, members))| table.add_region_set(set_name(*id), *shape, members));
    for (id, network::Chain { direction, steps }) in &delta.new_chains {
        for is_reply in [false, true] {
            table.add_chain(&chain_name(*id, is_reply), None, steps.iter().map(|it| step(it, *direction, is_reply)));
        }
    }
}

fn step(Step { sets, ports, outcome, purpose }: &Step, direction: Direction, is_reply: bool) -> Rule {
    let peer = if direction.pick(is_reply, !is_reply) { "daddr" } else { "saddr" };
    let port = if is_reply { "sport" } else { "dport" };
    let mut statements = ports.map(|ports| has_port(ports, port)).unwrap_or_default();
    statements.extend(sets.iter().map(|(id, shape)| {
        let peer = address(shape.family, peer);
        is(if shape.has_ports { endpoint(peer, port) } else { peer }, named_set(&set_name(*id)))
    }));
    statements.push(match outcome {
        Outcome::Allow => stop(),
        Outcome::Deny => goto(denied_chain(direction)),
        Outcome::Continue(id) => goto_named(chain_name(*id, is_reply)),
    });
    rule(purpose, statements)
}

fn has_port(PortRange { protocol, first, last }: PortRange, end: &'static str) -> Vec<Statement> {
    let port = || field(protocol.name(), end);
    match (first, last) {
        (0, u16::MAX) => vec![is_protocol(protocol.name())],
        _ if first == last => vec![is(port(), u32::from(first))],
        // Versions of nft compile a range differently, and two comparisons alike.
        _ => {
            let above = first.checked_sub(1).map(|below| test(port(), GREATER, u32::from(below)));
            above.into_iter().chain(last.checked_add(1).map(|beyond| test(port(), LESS, u32::from(beyond)))).collect()
        }
    }
}

pub(in crate::nft) fn ways() -> impl Iterator<Item = (Direction, bool)> {
    Direction::BOTH.into_iter().flat_map(|direction| [(direction, false), (direction, true)])
}

pub(in crate::nft) fn jump(
    interface: &str,
    chains: &[Option<Id>; 2],
    direction: Direction,
    is_reply: bool,
) -> Option<SetElement> {
    Some(SetElement::Jump(interface.into(), chain_name(chains[direction as usize]?, is_reply).into()))
}

pub(in crate::nft) fn set_name(id: Id) -> String {
    format!("{PREFIX}{id}")
}

pub(in crate::nft) fn chain_name(id: Id, is_reply: bool) -> String {
    format!("{PREFIX}{id}{}", if is_reply { "_replies" } else { "" })
}
