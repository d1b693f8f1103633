//! The rules that answer other nodes' [probes](crate::probe), show the agent what becomes of its own, and keep all of
//! them from pods. The kernel answers, so a node's probes succeed while the other node's agent is away.

use berth_proto::kernel::{BERTH_ID, PROBE_DEVICE};
use nftables::expr::MetaKey::{Iifname, Oifname};

use super::pod_sources::FORGED;
use crate::{
    nft::{
        model::{Chain, Table},
        syntax::{
            Expression, FORWARD, INPUT, LEAVING, RST, SYN, Statement, any_pod, ct_state, discard, field, goto,
            has_flag, is, is_not, is_protocol, log, masked, meta, pod, reject_as_unreachable, reject_with_reset, rule,
            stop, transport_bits,
        },
    },
    probe::{PORT, SEQUENCE, SEQUENCE_MASK},
};

const PROBES: Chain = Chain("probes", None);

pub(super) fn add_to(table: &mut Table) {
    let is_own = || is(meta(Iifname), PROBE_DEVICE);
    let from_afar = || is_not(meta(Iifname), any_pod());
    let show = || log(BERTH_ID, None);
    let answer_it = |conditions: Vec<Statement>| {
        rule("answer another node's probe", probe().into_iter().chain(conditions).chain([show(), reject_with_reset()]))
    };
    table.append(FORGED, [rule("a probe borrows its source", [is_own(), stop()])]);
    let is_stray = [is(meta(Oifname), PROBE_DEVICE), ct_state("new"), reject_as_unreachable()];
    table.append(FORWARD, [answer_it(vec![from_afar(), pod(Oifname)]), rule("no pod has this address", is_stray)]);
    // An earlier plugin's bridge makes the first address of an IPv6 block one of the node's.
    let is_answer = answer().into_iter().chain([from_afar(), show(), discard()]);
    table.append(INPUT, [answer_it(vec![from_afar()]), rule("the answer to a probe", is_answer)]);

    let shapes = [probe(), answer(), error_about_a_probe("icmp", 20), error_about_a_probe("ipv6-icmp", 40)];
    table.append(LEAVING, shapes.map(|shape| rule("part of a probe", shape.into_iter().chain([goto(PROBES)]))));
    let rules = [
        rule("it has passed this node's firewall", [is_own(), show(), stop()]),
        rule("a pod has forged it", [pod(Iifname), discard()]),
        rule("it is for this node's agent, and for no pod", [pod(Oifname), show(), discard()]),
    ];
    table.append(PROBES, rules);
}

fn marked(port: Expression, sequence: Expression) -> Vec<Statement> {
    vec![is(port, u32::from(PORT)), is(masked(sequence, SEQUENCE_MASK), SEQUENCE)]
}

/// The fast path carries no packet with SYN or RST, so a pod cannot get a probe or an answer past these rules.
pub(super) fn probe() -> Vec<Statement> {
    [marked(field("tcp", "dport"), field("tcp", "sequence")), vec![has_flag(SYN)]].concat()
}

pub(super) fn answer() -> Vec<Statement> {
    [marked(field("tcp", "sport"), field("tcp", "ackseq")), vec![has_flag(RST)]].concat()
}

/// An ICMP error quotes the packet, after its own eight bytes.
fn error_about_a_probe(protocol: &str, ip_header: u32) -> Vec<Statement> {
    let tcp = 8 * (8 + ip_header);
    [vec![is_protocol(protocol)], marked(transport_bits(tcp + 16, 16), transport_bits(tcp + 32, 32))].concat()
}
