//! The rules that give a packet the node's address as it leaves.

use berth_proto::{kernel::Set, net::Family};
use nftables::expr::{FibFlag, MetaKey};

use crate::nft::{
    model::{self, Chain, Rule, Table},
    settings::{Rules, Scope},
    syntax::{
        FORWARD, LESS, Statement, counter, ct_state, discard, goto, in_set, is_family, is_local, is_protocol, jump,
        pod, random_below, rule, snat, snat_chain, stop, test,
    },
};

pub(super) const TRANSLATE: Chain = Chain(model::TRANSLATE, None);
pub(super) const INVALID: Chain = Chain("invalid", None);
/// After kube-proxy and portmap, which must see their own packets to clear their marks.
const POSTROUTING: Chain = snat_chain("postrouting", 110);

pub(super) fn add_to(table: &mut Table, rules: &Rules) {
    exemptions(rules.scope).iter().for_each(|(set, ..)| table.add_set(*set));
    table.append(TRANSLATE, translate(rules));
    table.append(INVALID, outbound(rules.scope, "would show its own source", &[counter(), discard()]));
    table.append(POSTROUTING, outbound(rules.scope, "masquerade", &[goto(TRANSLATE)]));
    table.append(FORWARD, [rule("NAT skips invalid packets", [ct_state("invalid"), jump(INVALID)])]);
}

/// The sets that let a packet keep its source, each with the address that is looked up and the reason.
fn exemptions(scope: Scope) -> &'static [(Set, &'static str, &'static str)] {
    const ALL: &[(Set, &str, &str)] = &[
        (Set::Exempt, "daddr", "exempt by the policy"),
        (Set::Local, "daddr", "bound for a pod range"),
        (Set::Pods, "daddr", "bound for a pod range"),
        (Set::Nodes, "daddr", "bound for a node"),
        (Set::Claims, "daddr", "bound for a claimed address"),
        (Set::Stable, "saddr", "its class keeps its source"),
    ];
    match scope {
        Scope::Everything { .. } => &ALL[..1],
        Scope::Pods { .. } => ALL,
    }
}

/// Rules that apply `action` to the packets that leave under the node's address.
fn outbound(scope: Scope, purpose: &'static str, action: &[Statement]) -> Vec<Rule> {
    let spare = |why, condition| rule(why, [condition, stop()]);
    let act = |condition: Option<Statement>| rule(purpose, condition.into_iter().chain(action.to_vec()));
    let mut rules = Vec::new();
    for &(set, end, why) in exemptions(scope) {
        rules.extend(Family::BOTH.map(|family| spare(why, in_set(end, set, family))));
    }
    rules.push(spare("bound for this node", is_local(FibFlag::Daddr)));
    match scope {
        Scope::Everything { ipv6 } => rules.push(act((!ipv6).then(|| is_family(Family::V4)))),
        Scope::Pods { .. } => {
            rules.extend([spare("bound for a pod", pod(MetaKey::Oifname)), act(Some(pod(MetaKey::Iifname)))]);
            // Pods that an earlier plugin made in the same block.
            rules.extend(Family::BOTH.map(|family| act(Some(in_set("saddr", Set::Local, family)))));
        }
    }
    rules
}

fn translate(Rules { snat: addresses, translation, .. }: &Rules) -> Vec<Rule> {
    let ranges = &translation.to_ports.0;
    let size = |(first, last): &(u16, u16)| u32::from(last - first) + 1;
    let mut rules = Vec::new();
    for address in addresses.iter().copied().map(Some).chain([None]) {
        let of_its_family = || address.map(Family::of).map(is_family).into_iter();
        let nat = |ports| snat(address, ports, translation.random_fully);
        for protocol in ["tcp", "udp", "sctp"] {
            let mut left: u32 = ranges.iter().map(size).sum();
            for range in ranges {
                let chance = (size(range) < left).then(|| test(random_below(left), LESS, size(range)));
                let conditions = of_its_family().chain([is_protocol(protocol)]).chain(chance);
                rules.push(rule("a port range, picked by its size", conditions.chain([nat(Some(range.0..=range.1))])));
                left -= size(range);
            }
        }
        rules.push(rule("translate the source", of_its_family().chain([nat(None)])));
    }
    rules
}
