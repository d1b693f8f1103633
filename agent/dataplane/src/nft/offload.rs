//! The rules that allow the fast path's leases, and make up for the packets that conntrack then misses.
//!
//! Marks belong to other programs. These rules set one only where there is none, after the mangle chains
//! that save marks have run, and it is gone again before those that restore them.

use berth_proto::kernel::BERTH_ID;
use serde_json::{Value, json};

use super::syntax::{
    Chain, FIN, RST, Rule, SYN, base, ct, ct_state, field, goto, has_bits, has_flag, is_protocol, meta, rule, set,
    stop, test,
};

const AFTER_MANGLE: i32 = -100;
const AFTER_CONNTRACK: i32 = -199;

/// The whole conntrack mark of a connection whose last packet was a RST that conntrack did not believe.
pub const RESET_MARK: u32 = BERTH_ID << 16;

pub(super) fn chains(mark: u32, tunnel_port: Option<u16>) -> [Chain; 4] {
    let outlived =
        || vec![rule("the connection outlived a RST", [test("==", ct("mark"), RESET_MARK), set(ct("mark"), 0)])];
    [
        base("received", ("filter", "prerouting", AFTER_CONNTRACK), outlived()),
        base("sent", ("filter", "output", AFTER_CONNTRACK), outlived()),
        Chain { name: "offload", hook: None, rules: allow_leases(mark, tunnel_port) },
        base("leaving", ("filter", "postrouting", AFTER_MANGLE), candidates(mark)),
    ]
}

/// conntrack cannot tell a true RST from a stray one once it has missed packets, and keeps the entry for days.
/// The agent shortens the entries that are marked here.
pub(super) fn note_reset() -> Rule {
    rule("conntrack ignored a RST", [has_flag(RST), is_open(), test("==", ct("mark"), 0), set(ct("mark"), RESET_MARK)])
}

/// The kernel tells this to a forward chain and to no later one, so the mark carries it to [`candidates`].
pub(super) fn note_ipsec(mark: u32) -> Rule {
    rule("decrypted by IPsec", [test("==", meta("ipsec"), true), test("==", meta("mark"), 0), set(meta("mark"), mark)])
}

/// conntrack gives a connection that is opening or closing two minutes at most.
fn is_open() -> Value {
    test(">", ct("expiration"), "2m")
}

/// A veth joins the link group once it has the programs, so a new pod needs no transaction.
fn candidates(mark: u32) -> Vec<Rule> {
    let hooked = |end| test("==", meta(end), BERTH_ID);
    let to_uplink = test("==", meta("oifname"), "@uplinks");
    vec![
        rule("decrypted by IPsec", [test("==", meta("mark"), mark), set(meta("mark"), 0), stop()]),
        rule("conntrack must see these", [has_flag(FIN | SYN), stop()]),
        note_reset(),
        rule(
            "to a hooked pod",
            [hooked("oifgroup"), test("!=", meta("iif"), 0), ct_state("established"), goto("offload")],
        ),
        rule("from a hooked pod", [hooked("iifgroup"), to_uplink, ct_state("established"), goto("offload")]),
    ]
}

fn allow_leases(mark: u32, tunnel_port: Option<u16>) -> Vec<Rule> {
    const SEQUENCE_ADJUSTED: u32 = 1 << 6;
    const HELPED: u32 = 1 << 13;
    let bar = |why, condition| rule(why, [condition, stop()]);
    let allow =
        |conditions: Vec<Value>| rule("allow a lease", conditions.into_iter().chain([set(meta("mark"), mark), stop()]));
    let mut rules = vec![
        bar("another program has marked the packet", test("!=", meta("mark"), 0)),
        bar("a helper reads or edits the payload", has_bits(ct("status"), SEQUENCE_ADJUSTED | HELPED)),
        bar("bound for IPsec", test("==", json!({"rt": {"key": "ipsec"}}), true)),
        // A connection that has a mark has no room for the note of a RST.
        allow(vec![is_protocol("tcp"), is_open(), test("==", ct("mark"), 0)]),
    ];
    rules
        .extend(tunnel_port.map(|port| bar("the tunnel's guard must see it", test("==", field("udp", "dport"), port))));
    rules.push(allow(vec![is_protocol("udp")]));
    rules
}
