//! The rules that allow the fast path's leases, and make up for the packets that conntrack then misses.
//!
//! Marks belong to other programs. These rules set one only where there is none, after the mangle chains
//! that save marks have run, and it is gone again before those that restore them.

use berth_proto::{
    kernel::{BERTH_ID, Set},
    net::Family,
};
use nftables::{
    expr::MetaKey::{Iif, Iifgroup, Mark, Oifgroup, Oifname, Secpath},
    types::NfHook,
};

use crate::nft::{
    model::{Chain, Rule, Table},
    syntax::{
        FIN, FORWARD, GREATER, INPUT, LEAVING, RST, SYN, Statement, ct, ct_state, filter_chain, goto, has_bits,
        has_flag, is, is_not, is_protocol, is_to_udp_port, members, meta, route_has_ipsec, rule, set, stop, test,
    },
};

const AFTER_CONNTRACK: i32 = -199;
pub(super) const OFFLOAD: Chain = Chain("offload", None);

/// The whole conntrack mark of a connection whose last packet was a RST that conntrack did not believe.
pub const RESET_MARK: u32 = BERTH_ID << 16;

/// `mark` is None when the fast path is off.
pub(super) fn add_to(table: &mut Table, mark: Option<u32>, tunnel_port: Option<u16>) {
    table.add_set(Set::Uplinks);
    let Some(mark) = mark else { return };
    let outlived = || [rule("the connection outlived a RST", [is(ct("mark"), RESET_MARK), set(ct("mark"), 0)])];
    table.append(FORWARD, [note_ipsec(mark)]);
    table.append(INPUT, [note_reset()]);
    table.append(filter_chain("received", NfHook::Prerouting, AFTER_CONNTRACK), outlived());
    table.append(filter_chain("sent", NfHook::Output, AFTER_CONNTRACK), outlived());
    table.append(OFFLOAD, allow_leases(mark, tunnel_port));
    table.append(LEAVING, candidates(mark));
}

/// conntrack cannot tell a true RST from a stray one once it has missed packets, and keeps the entry for days.
/// The agent shortens the entries that are marked here.
fn note_reset() -> Rule {
    rule("conntrack ignored a RST", [has_flag(RST), is_open(), is(ct("mark"), 0), set(ct("mark"), RESET_MARK)])
}

/// The kernel tells this to a forward chain and to no later one, so the mark carries it to [`candidates`].
fn note_ipsec(mark: u32) -> Rule {
    rule("decrypted by IPsec", [is(meta(Secpath), true), is(meta(Mark), 0), set(meta(Mark), mark)])
}

/// conntrack gives a connection that is opening or closing 120 seconds at most.
fn is_open() -> Statement {
    test(ct("expiration"), GREATER, 120)
}

/// A veth joins the link group once it has the programs, so a new pod needs no transaction.
fn candidates(mark: u32) -> Vec<Rule> {
    let hooked = |end| is(meta(end), BERTH_ID);
    let to_uplink = is(meta(Oifname), members(Set::Uplinks, Family::V4));
    vec![
        rule("decrypted by IPsec", [is(meta(Mark), mark), set(meta(Mark), 0), stop()]),
        rule("conntrack must see these", [has_flag(FIN | SYN), stop()]),
        note_reset(),
        rule("to a hooked pod", [hooked(Oifgroup), is_not(meta(Iif), 0), ct_state("established"), goto(OFFLOAD)]),
        rule("from a hooked pod", [hooked(Iifgroup), to_uplink, ct_state("established"), goto(OFFLOAD)]),
    ]
}

fn allow_leases(mark: u32, tunnel_port: Option<u16>) -> Vec<Rule> {
    const SEQUENCE_ADJUSTED: u32 = 1 << 6;
    const HELPED: u32 = 1 << 13;
    let bar = |why, condition| rule(why, [condition, stop()]);
    let allow = |conditions: Vec<Statement>| {
        rule("allow a lease", conditions.into_iter().chain([set(meta(Mark), mark), stop()]))
    };
    let mut rules = vec![
        bar("another program has marked the packet", is_not(meta(Mark), 0)),
        bar("a helper reads or edits the payload", has_bits(ct("status"), SEQUENCE_ADJUSTED | HELPED)),
        bar("bound for IPsec", is(route_has_ipsec(), true)),
        // A connection that has a mark has no room for the note of a RST.
        allow(vec![is_protocol("tcp"), is_open(), is(ct("mark"), 0)]),
    ];
    rules.extend(tunnel_port.map(|port| bar("the tunnel's guard must see it", is_to_udp_port(port))));
    rules.push(allow(vec![is_protocol("udp")]));
    rules
}
