use berth_proto::{kernel::Set, net::Family};
use nftables::expr::MetaKey;

use crate::nft::{
    model::{Chain, Members, Table},
    syntax::{Statement, ct, field, in_set, is, is_family, is_protocol, members, meta, rule, set},
};

fn compiled(statements: Vec<Statement>) -> Result<String, String> {
    let mut table = Table::default();
    table.add_set(Set::Pods);
    table.append(Chain("one", None), [rule("why", statements)]);
    let listing = table.compile(&Members::new()).map_err(|error| format!("{error:#}"))?;
    Ok(listing.chains[0].rules[0].to_string())
}

#[test]
fn a_field_implies_its_protocol_once() {
    let port = || is(field("udp", "dport"), 53);
    let expected = Ok(r#"meta l4proto udp udp dport 53 udp dport 53 comment "why""#.into());
    assert_eq!(compiled(vec![port(), port()]), expected);
    assert_eq!(compiled(vec![is_protocol("udp"), port(), port()]), expected);
}

#[test]
fn what_is_not_covered_is_refused_by_name() {
    let cases = [
        (vec![Statement::Log(None)], r#"{"log":null} is not supported"#),
        (vec![is(meta(MetaKey::Cpu), 1)], "meta cpu is not supported"),
        (vec![set(ct("state"), 1)], "setting ct state is not supported"),
        (vec![is_protocol("gre")], "the value gre is unknown"),
        (vec![is(field("udp", "dport"), 65536)], "65536 does not fit 16 bits"),
        (vec![is(field("ip", "saddr"), "::1")], "::1 is no IPv4 address"),
        (vec![in_set("daddr", Set::Nodes, Family::V4)], "there is no set nodes4"),
        (vec![is(field("ip", "saddr"), members(Set::Pods, Family::V6))], "the set pods6 cannot hold ip saddr"),
        (
            vec![is_family(Family::V6), in_set("daddr", Set::Pods, Family::V4)],
            "ip daddr contradicts the rule's meta nfproto",
        ),
    ];
    for (statements, cause) in cases {
        assert_eq!(compiled(statements), Err(format!("cannot compile the rule \"why\" of the chain one: {cause}")));
    }
}
