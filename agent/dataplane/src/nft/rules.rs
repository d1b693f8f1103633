//! The table's chains, and its rules for masquerade and for pods' sources.

use std::net::IpAddr;

use berth_policy::masquerade::Translation;
use berth_proto::{kernel::Set, net::Family, status::Dropped};
use serde_json::{Value, json};

use super::{
    offload,
    syntax::{
        Chain, Rule, base, counter, ct_state, discard, fib, field, goto, in_set, is_family, is_protocol, jump, pod,
        rule, stop, test,
    },
    transport::{self, TunnelRules},
};

pub(super) const TRANSLATE: &str = "translate";
// The chains that count what they drop.
const SOURCES: &str = "sources";
const INVALID: &str = "invalid";
const FORWARD: &str = "forward";
const INPUT: &str = "input";

/// Whose traffic the table handles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Everything that leaves the node, as ip-masq-agent does.
    Everything { ipv6: bool },
    /// berth's pods. `offload` is the fast path's mark bit.
    Pods { offload: Option<u32>, tunnel: Option<TunnelRules> },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rules {
    pub scope: Scope,
    pub translation: Translation,
    pub snat: Vec<IpAddr>,
    /// The addresses by which other nodes know this one. Empty where berth does not route between nodes.
    pub own_addresses: Vec<IpAddr>,
}

/// Why the counting rules of a chain drop packets.
pub fn drop_cause(chain: &str) -> Option<Dropped> {
    match chain {
        SOURCES => Some(Dropped::ForgedSource),
        INVALID => Some(Dropped::Untranslatable),
        FORWARD | INPUT => Some(Dropped::TunnelSender),
        _ => None,
    }
}

pub(super) fn has_intervals(set: Set) -> bool {
    !matches!(set, Set::Nodes | Set::Uplinks)
}

impl Rules {
    /// The sets that the table has.
    pub(super) fn sets(&self) -> Vec<(Set, Family)> {
        let kinds: &[Set] = match self.scope {
            Scope::Everything { .. } => &[Set::Exempt],
            Scope::Pods { .. } => &[Set::Exempt, Set::Local, Set::Pods, Set::Nodes, Set::Claims, Set::Stable],
        };
        let uplinks = matches!(self.scope, Scope::Pods { .. }).then_some((Set::Uplinks, Family::V4));
        kinds.iter().flat_map(|set| Family::BOTH.map(|family| (*set, family))).chain(uplinks).collect()
    }

    pub(super) fn chains(&self) -> Vec<Chain> {
        let masquerade = rule("", [goto(TRANSLATE)]);
        let leak = rule("", [counter(), discard()]);
        let mut forward = vec![rule("NAT skips invalid packets", [ct_state("invalid"), jump(INVALID)])];
        let mut chains = vec![
            Chain { name: TRANSLATE, hook: None, rules: self.translate() },
            Chain { name: INVALID, hook: None, rules: self.outbound("would show its own source", &leak) },
            // After kube-proxy and portmap, which must see their own packets to clear their marks.
            base("postrouting", ("nat", "postrouting", 110), self.outbound("masquerade", &masquerade)),
        ];
        if let Scope::Pods { offload, tunnel } = self.scope {
            // Before conntrack, so that a forged packet cannot disturb another pod's connection.
            chains.push(base(SOURCES, ("filter", "prerouting", -350), check_sources()));
            let mut input = Vec::new();
            if let Some(tunnel) = tunnel {
                forward.push(tunnel.guard_forwarding());
                input.extend(tunnel.guard_input().into_iter().chain(transport::limit_segments()));
                chains.extend(transport::chains(tunnel, &self.own_addresses));
            }
            if let Some(mark) = offload {
                forward.push(offload::note_ipsec(mark));
                input.push(offload::note_reset());
                chains.extend(offload::chains(mark, tunnel.map(|tunnel| tunnel.port)));
            }
            if !input.is_empty() {
                chains.push(base(INPUT, ("filter", "input", 300), input));
            }
        }
        chains.push(base(FORWARD, ("filter", "forward", 300), forward));
        chains
    }

    /// Rules that apply `action` to the packets that leave under the node's address.
    fn outbound(&self, purpose: &str, action: &Rule) -> Vec<Rule> {
        let spare = |why, condition| rule(why, [condition, stop()]);
        let act = |condition: Option<Value>| rule(purpose, condition.into_iter().chain(action.statements.clone()));
        let mut rules = Vec::new();
        for (set, family) in self.sets() {
            let why = match set {
                Set::Exempt => "exempt by the policy",
                Set::Local | Set::Pods => "bound for a pod range",
                Set::Nodes => "bound for a node",
                Set::Claims => "bound for a claimed address",
                Set::Stable => "its class keeps its source",
                Set::Uplinks => continue,
            };
            rules.push(spare(why, in_set("==", if set == Set::Stable { "saddr" } else { "daddr" }, set, family)));
        }
        let is_local = test("==", fib("type", &["daddr"]), "local");
        rules.push(spare("bound for this node", is_local));
        match self.scope {
            Scope::Everything { ipv6 } => rules.push(act((!ipv6).then(|| is_family(Family::V4)))),
            Scope::Pods { .. } => {
                rules.extend([spare("bound for a pod", pod("oifname")), act(Some(pod("iifname")))]);
                // Pods that an earlier plugin made in the same block.
                rules.extend(Family::BOTH.map(|family| act(Some(in_set("==", "saddr", Set::Local, family)))));
            }
        }
        rules
    }

    fn translate(&self) -> Vec<Rule> {
        let mut rules = Vec::new();
        for address in self.snat.iter().copied().map(Some).chain([None]) {
            let family = address.map(Family::of);
            let nat = |port: Option<Value>| {
                let mut settings = match address.zip(family) {
                    Some((address, family)) => json!({"addr": address, "family": family.pick("ip", "ip6")}),
                    None => json!({}),
                };
                if let Some(port) = port {
                    settings["port"] = port;
                }
                if self.translation.random_fully {
                    settings["flags"] = "fully-random".into();
                }
                json!({if address.is_some() { "snat" } else { "masquerade" }: settings})
            };
            let ranges = &self.translation.to_ports.0;
            let size = |(first, last): &(u16, u16)| u32::from(last - first) + 1;
            for protocol in ["tcp", "udp", "sctp"] {
                let mut left: u32 = ranges.iter().map(size).sum();
                for range in ranges {
                    let draw = json!({"numgen": {"mode": "random", "mod": left}});
                    let chance = (size(range) < left).then(|| test("<", draw, size(range)));
                    let conditions = family.map(is_family).into_iter().chain([is_protocol(protocol)]).chain(chance);
                    let port = if range.0 == range.1 { json!(range.0) } else { json!({"range": range}) };
                    rules.push(rule("a port range, picked by its size", conditions.chain([nat(Some(port))])));
                    left -= size(range);
                }
            }
            rules.push(rule("translate the source", family.map(is_family).into_iter().chain([nat(None)])));
        }
        rules
    }
}

fn check_sources() -> Vec<Rule> {
    // A guest in the pod asks for the gateway from a link-local address, to which the node has no route.
    let discovery = ["nd-neighbor-solicit", "nd-neighbor-advert"].map(|kind| {
        let from_the_link = test("==", field("ip6", "saddr"), json!({"prefix": {"addr": "fe80::", "len": 10}}));
        // Each such source takes an entry in the neighbour table, which all pods share.
        let limit = json!({"limit": {"rate": 5, "per": "second", "burst": 20}});
        rule("neighbour discovery", [test("==", field("icmpv6", "type"), kind), from_the_link, limit, stop()])
    });
    let no_route_back = test("==", fib("oif", &["saddr", "iif"]), false);
    let forged = rule("a pod's source is forged", [pod("iifname"), no_route_back, counter(), discard()]);
    discovery.into_iter().chain([forged]).collect()
}
