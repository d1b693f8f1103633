//! The table's chains and rules, in nft's JSON. Values are data there, so none can become syntax.

use std::net::IpAddr;

use serde_json::{Value, json};

use crate::{
    model::{
        attachment::VETH_PREFIX,
        digest, hex,
        kernel::{BERTH_ID, Set},
        net::Family,
        status::Dropped,
    },
    policy::Translation,
};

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
    Pods { offload: Option<u32>, tunnel_port: Option<u16> },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rules {
    pub scope: Scope,
    pub translation: Translation,
    pub snat: Vec<IpAddr>,
}

pub(super) struct Chain {
    pub name: &'static str,
    /// A base chain's type, hook and priority.
    pub hook: Option<(&'static str, &'static str, i32)>,
    pub rules: Vec<Rule>,
}

pub(super) struct Rule {
    /// Says what the rule is for, and ends in a digest by which a later run recognises it.
    pub comment: String,
    pub statements: Vec<Value>,
}

/// The conntrack mark bit of a connection whose last packet was a RST.
pub fn reset_bit(mark: u32) -> u32 {
    mark.rotate_left(1)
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

pub fn set_name(set: Set, family: Family) -> String {
    let stem = match set {
        Set::Exempt => "exempt",
        Set::Local => "local",
        Set::Pods => "pods",
        Set::Nodes => "nodes",
        Set::Claims => "claims",
        Set::Stable => "stable",
        Set::Uplinks => return "uplinks".into(),
    };
    format!("{stem}{}", family.pick(4, 6))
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
        let masquerade = rule("", [goto("translate")]);
        let leak = rule("", [counter(), json!({"drop": null})]);
        let mut forward = vec![rule("NAT skips invalid packets", [ct_state("invalid"), jump(INVALID)])];
        let mut chains = vec![
            Chain { name: "translate", hook: None, rules: self.translate() },
            Chain { name: INVALID, hook: None, rules: self.outbound("would show its own source", &leak) },
            // After kube-proxy and portmap, which must see their own packets to clear their marks.
            base("postrouting", ("nat", "postrouting", 110), self.outbound("masquerade", &masquerade)),
        ];
        if let Scope::Pods { offload, tunnel_port } = self.scope {
            let no_route_back = test("==", json!({"fib": {"result": "oif", "flags": ["saddr", "iif"]}}), false);
            let forged =
                rule("a pod's source is forged", [pod("iifname"), no_route_back, counter(), json!({"drop": null})]);
            // Before conntrack, so that a forged packet cannot disturb another pod's connection.
            chains.push(base(SOURCES, ("filter", "prerouting", -350), vec![forged]));
            let mut input = Vec::new();
            if let Some(port) = tunnel_port {
                forward.push(guard_tunnel(port, [pod("iifname")]));
                for family in Family::BOTH {
                    input.push(guard_tunnel(port, [in_set("!=", "saddr", Set::Nodes, family)]));
                }
            }
            if let Some(mark) = offload {
                forward.extend(offload_candidates(mark));
                input.extend(note_resets(mark));
                chains.push(Chain { name: "flags", hook: None, rules: flag_rules(mark) });
                chains.push(Chain { name: "offload", hook: None, rules: offload_rules(mark, tunnel_port) });
                chains.push(base("output", ("filter", "output", 300), note_resets(mark).into()));
            }
            if !input.is_empty() {
                chains.push(base(INPUT, ("filter", "input", 300), input));
            }
        }
        // Late, so that only what every firewall has accepted is marked.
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
        let is_local = test("==", json!({"fib": {"result": "type", "flags": ["daddr"]}}), "local");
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

/// Whoever can send to the tunnel's port can put any source on the packet inside.
fn guard_tunnel(port: u16, sender: [Value; 1]) -> Rule {
    let vni = test("==", json!({"payload": {"base": "th", "offset": 96, "len": 24}}), BERTH_ID);
    let tunnel = [test("==", field("udp", "dport"), port), vni];
    rule("only nodes may use the tunnel", tunnel.into_iter().chain(sender).chain([counter(), json!({"drop": null})]))
}

const FIN: u32 = 0x01;
const SYN: u32 = 0x02;
const RST: u32 = 0x04;

/// A veth joins the link group once it has the programs, so a new pod needs no transaction.
fn offload_candidates(mark: u32) -> Vec<Rule> {
    let hooked = |end| test("==", meta(end), BERTH_ID);
    let to_uplink = test("==", meta("oifname"), "@uplinks");
    let outlive_reset = change(ct("mark"), "&", !reset_bit(mark));
    // Most packets of a short connection leave by the first two rules.
    vec![
        rule("conntrack must see these", [has_flag(FIN | SYN | RST), goto("flags")]),
        rule("the connection is closing", [has_bits(ct("mark"), mark), outlive_reset, stop()]),
        rule("to a hooked pod", [hooked("oifgroup"), ct_state("established"), goto("offload")]),
        rule("from a hooked pod", [hooked("iifgroup"), to_uplink, ct_state("established"), goto("offload")]),
    ]
}

fn flag_rules(mark: u32) -> Vec<Rule> {
    let both = mark | reset_bit(mark);
    vec![
        rule("a tuple that is used again starts afresh", [has_flag(SYN), change(ct("mark"), "&", !both), stop()]),
        rule("the connection was reset", [has_flag(RST), change(ct("mark"), "|", both), stop()]),
        rule("the connection is closing", [change(ct("mark"), "|", mark)]),
    ]
}

fn offload_rules(mark: u32, tunnel_port: Option<u16>) -> Vec<Rule> {
    const SEQUENCE_ADJUSTED: u32 = 1 << 6;
    const HELPED: u32 = 1 << 13;
    let bar = |why, condition| rule(why, [condition, stop()]);
    let allow = |protocol| rule("allow a lease", [is_protocol(protocol), change(meta("mark"), "|", mark), stop()]);
    let mut rules = vec![
        bar("a helper reads or edits the payload", has_bits(ct("status"), SEQUENCE_ADJUSTED | HELPED)),
        bar("decrypted by IPsec", test("==", meta("ipsec"), true)),
        bar("bound for IPsec", test("==", json!({"rt": {"key": "ipsec"}}), true)),
        allow("tcp"),
    ];
    rules
        .extend(tunnel_port.map(|port| bar("the tunnel's guard must see it", test("==", field("udp", "dport"), port))));
    rules.push(allow("udp"));
    rules
}

/// conntrack cannot tell a true RST from a stray one once it has missed packets, and keeps the
/// entry for days. The agent shortens the entries that are marked here and in `flags`.
fn note_resets(mark: u32) -> [Rule; 2] {
    let bit = reset_bit(mark);
    [
        rule("the connection outlived a RST", [has_bits(ct("mark"), bit), change(ct("mark"), "&", !bit)]),
        rule("the connection was reset", [has_flag(RST), change(ct("mark"), "|", bit)]),
    ]
}

fn rule(purpose: &str, statements: impl IntoIterator<Item = Value>) -> Rule {
    let statements: Vec<Value> = statements.into_iter().collect();
    let sum: [u8; 4] = digest(&[json!(statements).to_string().as_bytes()]);
    Rule { comment: format!("{purpose} [{}]", hex(&sum)), statements }
}

fn base(name: &'static str, hook: (&'static str, &'static str, i32), rules: Vec<Rule>) -> Chain {
    Chain { name, hook: Some(hook), rules }
}

fn test(op: &str, left: Value, right: impl Into<Value>) -> Value {
    json!({"match": {"op": op, "left": left, "right": right.into()}})
}

fn meta(key: &str) -> Value {
    json!({"meta": {"key": key}})
}

fn ct(key: &str) -> Value {
    json!({"ct": {"key": key}})
}

fn field(protocol: &str, field: &str) -> Value {
    json!({"payload": {"protocol": protocol, "field": field}})
}

fn ct_state(state: &str) -> Value {
    test("in", ct("state"), state)
}

fn pod(end: &str) -> Value {
    test("==", meta(end), format!("{VETH_PREFIX}*"))
}

fn in_set(op: &str, end: &str, set: Set, family: Family) -> Value {
    test(op, field(family.pick("ip", "ip6"), end), format!("@{}", set_name(set, family)))
}

fn is_family(family: Family) -> Value {
    test("==", meta("nfproto"), family.pick("ipv4", "ipv6"))
}

fn is_protocol(protocol: &str) -> Value {
    test("==", meta("l4proto"), protocol)
}

fn has_bits(value: Value, bits: u32) -> Value {
    test("!=", json!({"&": [value, bits]}), 0)
}

fn has_flag(flags: u32) -> Value {
    has_bits(field("tcp", "flags"), flags)
}

fn change(key: Value, op: &str, bits: u32) -> Value {
    json!({"mangle": {"key": key, "value": {op: [key, bits]}}})
}

fn jump(chain: &str) -> Value {
    json!({"jump": {"target": chain}})
}

fn goto(chain: &str) -> Value {
    json!({"goto": {"target": chain}})
}

fn stop() -> Value {
    json!({"return": null})
}

fn counter() -> Value {
    json!({"counter": null})
}
