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
        FIN, FORWARD, GREATER, INPUT, LEAVING, RST, SYN, Statement, accept, ct, field, filter_chain, has_flag, is,
        is_not, is_protocol, jump, masked, members, meta, route_has_ipsec, rule, set, stop, test,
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
    let decrypted = rule("decrypted by IPsec", [is(meta(Mark), mark), set(meta(Mark), 0), stop()]);
    table.append(LEAVING, [decrypted, note_reset()]);
}

/// conntrack cannot tell a true RST from a stray one once it has missed packets, and keeps the entry for days.
/// The agent shortens the entries that are marked here.
fn note_reset() -> Rule {
    rule("conntrack ignored a RST", [has_flag(RST), is_open(), is(ct("mark"), 0), set(ct("mark"), RESET_MARK)])
}

/// The kernel tells this to a forward chain and to no later one, so the mark carries it to [`LEAVING`].
fn note_ipsec(mark: u32) -> Rule {
    rule("decrypted by IPsec", [is(meta(Secpath), true), is(meta(Mark), 0), set(meta(Mark), mark)])
}

/// conntrack gives a connection that is opening or closing 120 seconds at most.
fn is_open() -> Statement {
    test(ct("expiration"), GREATER, 120)
}

/// The rules that most packets end at. They come first, since a packet pays for each rule that it meets.
///
/// A veth joins the link group once it has the programs, so a new pod needs no transaction.
pub(super) fn add_candidates(table: &mut Table) {
    let hooked = |end| is(meta(end), BERTH_ID);
    let to_uplink = is(meta(Oifname), members(Set::Uplinks, Family::V4));
    let to_pod = rule("to a hooked pod", [hooked(Oifgroup), is_not(meta(Iif), 0), jump(OFFLOAD)]);
    table.append(LEAVING, [to_pod, rule("from a hooked pod", [hooked(Iifgroup), to_uplink, jump(OFFLOAD)])]);
}

fn allow_leases(mark: u32, tunnel_port: Option<u16>) -> [Rule; 2] {
    const SEEN_REPLY: u32 = 1 << 1;
    const SEQUENCE_ADJUSTED: u32 = 1 << 6;
    const HELPED: u32 = 1 << 13;
    // No other program has marked the packet, no helper reads or edits its payload, and it is not bound for IPsec.
    let is_plain = [
        is(meta(Mark), 0),
        is(masked(ct("status"), SEEN_REPLY | SEQUENCE_ADJUSTED | HELPED), SEEN_REPLY),
        is(route_has_ipsec(), false),
    ];
    let allow = |own: Vec<Statement>| {
        rule("allow a lease", own.into_iter().chain(is_plain.clone()).chain([set(meta(Mark), mark), accept()]))
    };
    // The tunnel's guard must see each packet for its port.
    let udp = tunnel_port.map_or(is_protocol("udp"), |port| is_not(field("udp", "dport"), u32::from(port)));
    // conntrack must see these flags. A connection that has a mark has no room for the note of a RST.
    let tcp = vec![is(masked(field("tcp", "flags"), FIN | SYN | RST), 0), is_open(), is(ct("mark"), 0)];
    [allow(vec![udp]), allow(tcp)]
}
