//! The pieces that rules are made of, in nft's JSON. Values are data there, so none can become syntax.

use std::net::IpAddr;

use berth_proto::{attachment::VETH_PREFIX, digest, hex, kernel::Set, net::Family};
use serde_json::{Value, json};

pub(super) const FIN: u32 = 0x01;
pub(super) const SYN: u32 = 0x02;
pub(super) const RST: u32 = 0x04;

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

pub(super) fn rule(purpose: &str, statements: impl IntoIterator<Item = Value>) -> Rule {
    let statements: Vec<Value> = statements.into_iter().collect();
    let sum: [u8; 4] = digest(&[json!(statements).to_string().as_bytes()]);
    Rule { comment: format!("{purpose} [{}]", hex(&sum)), statements }
}

pub(super) fn base(name: &'static str, hook: (&'static str, &'static str, i32), rules: Vec<Rule>) -> Chain {
    Chain { name, hook: Some(hook), rules }
}

pub(super) fn test(op: &str, left: Value, right: impl Into<Value>) -> Value {
    json!({"match": {"op": op, "left": left, "right": right.into()}})
}

pub(super) fn meta(key: &str) -> Value {
    json!({"meta": {"key": key}})
}

pub(super) fn ct(key: &str) -> Value {
    json!({"ct": {"key": key}})
}

pub(super) fn field(protocol: &str, field: &str) -> Value {
    json!({"payload": {"protocol": protocol, "field": field}})
}

pub(super) fn ct_state(state: &str) -> Value {
    test("in", ct("state"), state)
}

pub(super) fn pod(end: &str) -> Value {
    test("==", meta(end), format!("{VETH_PREFIX}*"))
}

pub(super) fn in_set(op: &str, end: &str, set: Set, family: Family) -> Value {
    test(op, field(family.pick("ip", "ip6"), end), format!("@{}", set_name(set, family)))
}

pub(super) fn is_family(family: Family) -> Value {
    test("==", meta("nfproto"), family.pick("ipv4", "ipv6"))
}

pub(super) fn is_protocol(protocol: &str) -> Value {
    test("==", meta("l4proto"), protocol)
}

pub(super) fn has_bits(value: Value, bits: u32) -> Value {
    test("!=", json!({"&": [value, bits]}), 0)
}

pub(super) fn has_flag(flags: u32) -> Value {
    has_bits(field("tcp", "flags"), flags)
}

pub(super) fn change(key: Value, op: &str, bits: u32) -> Value {
    json!({"mangle": {"key": key, "value": {op: [key, bits]}}})
}

pub(super) fn jump(chain: &str) -> Value {
    json!({"jump": {"target": chain}})
}

pub(super) fn goto(chain: &str) -> Value {
    json!({"goto": {"target": chain}})
}

pub(super) fn stop() -> Value {
    json!({"return": null})
}

pub(super) fn counter() -> Value {
    json!({"counter": null})
}

pub(super) fn set(key: Value, value: u32) -> Value {
    json!({"mangle": {"key": key, "value": value}})
}

pub(super) fn fib(result: &str, flags: &[&str]) -> Value {
    json!({"fib": {"result": result, "flags": flags}})
}

pub(super) fn snat(address: IpAddr) -> Value {
    json!({"snat": {"addr": address, "family": Family::of(address).pick("ip", "ip6")}})
}

pub(super) fn discard() -> Value {
    json!({"drop": null})
}
