//! A change is written as a difference, and any change by another hand is seen as one.

use std::{collections::BTreeSet, net::UdpSocket};

use berth_dataplane::nft::{Members, Rules, Scope, Transaction, Writer};
use berth_proto::{
    kernel::{Element, Set},
    net::Family,
};
use berth_tests::lab::Netns;

use super::support::{FULL, element, listed, members, read, rules, write};

const MASQUERADE_ONLY: Scope = Scope::Everything { ipv6: true };

/// The handle of the first object whose line has these words.
fn handle(netns: &Netns, words: &str) -> String {
    let table = netns.sh("nft --handle list table inet berth");
    table.lines().find(|line| line.contains(words)).unwrap().rsplit(' ').next().unwrap().into()
}

#[test]
fn a_change_touches_only_what_differs_and_keeps_counters() {
    let (netns, mut rules, mut members) = (Netns::new(), rules(FULL), members());
    write(&netns, &rules, &members);
    netns.sh("ip link set lo up");
    // A frame for berth's tunnel from a stranger, which the chain `input` counts.
    let stranger = netns.enter(|| UdpSocket::bind("127.0.0.1:0")).unwrap();
    stranger.send_to(&[8, 0, 0, 0, 0, 0xbe, 0x47, 0], "127.0.0.1:4789").unwrap();
    let is_counted = || netns.nft("list chain inet berth input").contains("counter packets 1 ");
    berth_tests::lab::wait_for("the frame to be counted", is_counted);
    let chain = handle(&netns, "chain postrouting");

    assert_eq!(write(&netns, &rules, &members), "");
    rules.snat.push("192.0.2.50".parse().unwrap());
    let exempt = members.get_mut(&Set::Exempt).unwrap();
    exempt.remove(&element("240.0.0.0/4"));
    exempt.insert(element("224.0.0.0/3"));
    assert_eq!(
        write(&netns, &rules, &members),
        "delete 1 element(s) from exempt4; add the chain snat_replies; add 1 element(s) to exempt4; \
         add the rule \"connections from a fixed address\" to translate; \
         add the rule \"translate the source\" to translate; \
         add the rule \"packets to a fixed address\" to snat_replies"
    );
    // The fast path's rule leaves the chain that holds the counter.
    rules.scope = Scope::Pods { offload: None, tunnel: Some(super::support::TUNNEL), probes: true };
    write(&netns, &rules, &members);
    assert!(is_counted());

    for scope in [MASQUERADE_ONLY, FULL] {
        write(&netns, &Rules { scope, ..rules.clone() }, &members);
        assert_eq!(handle(&netns, "chain postrouting"), chain, "the base chain was made anew");
    }
}

#[test]
fn every_kind_of_tampering_is_seen_and_undone_in_one_transaction() {
    let (netns, rules, members) = (Netns::new(), rules(FULL), members());
    let wanted = rules.table().compile(&members).unwrap();
    let remade = |set: &str, how: &str| format!("flush table inet berth; delete set inet berth {set}; add {how}");
    let tamperings = [
        r#"replace rule inet berth translate handle HANDLE masquerade comment "translate the source""#,
        "insert rule inet berth forward ip daddr { 10.0.0.1, 10.0.0.2 } jump { log; accept; }",
        "add table inet berth { flags dormant; }",
        "add chain inet berth forward { policy drop; }",
        "flush chain inet berth sent; delete chain inet berth sent
         add chain inet berth sent { type filter hook input priority 0; }",
        "add counter inet berth theirs",
        "add chain inet berth theirs; add map inet berth theirs { type mark : verdict; elements = { 1 : jump theirs }; }
         add rule inet berth input meta mark vmap @theirs",
        "add element inet berth nodes4 { * }",
        "add element inet berth stable6 { ::/0 }",
        "delete element inet berth uplinks { eth0 }",
        &remade("stable4", "set inet berth stable4 { type ipv6_addr; flags interval; }"),
        &remade("stable4", "set inet berth stable4 { type ipv4_addr; flags interval; size 1; }"),
        &remade("stable4", "map inet berth stable4 { type ipv4_addr : mark; }"),
    ];
    write(&netns, &rules, &members);
    let before = listed(&netns, "nft");
    let sorted = |text: &str| text.lines().map(str::to_owned).collect::<BTreeSet<_>>();
    for tampering in tamperings {
        netns.nft(&tampering.replace("HANDLE", &handle(&netns, "translate the source")));
        assert!(read(&netns).difference(&wanted).is_some(), "`{tampering}` went unseen");
        write(&netns, &rules, &members);
        // What was made anew is listed last.
        assert_eq!(sorted(&listed(&netns, "nft")), sorted(&before), "after `{tampering}`");
    }
}

#[test]
fn random_ranges_replace_one_another() {
    let (netns, rules) = (Netns::new(), rules(MASQUERADE_ONLY));
    let (mut dice, writer) = (fastrand::Rng::with_seed(1), netns.enter(Writer::open).unwrap());
    let mut before = BTreeSet::new();
    write(&netns, &rules, &Members::new());
    // nft's way of filling a set leaves an entry at the lowest address.
    netns.nft("add element inet berth exempt4 { 9.9.9.9 }");
    before.insert(element("9.9.9.9"));
    for round in 0..300 {
        // Sixteen slices of each family, so that ranges often touch, merge, split and reach either end.
        let mut ranges = BTreeSet::new();
        for family in Family::BOTH {
            let (slice, mut next) = (family.pick(1 << 28, 1u128 << 124), dice.u128(0..3));
            while next < 16 {
                let last = (next + dice.u128(0..4)).min(15);
                ranges.insert(Element::Range(family.address(next * slice), family.address(last * slice + (slice - 1))));
                next = last + dice.u128(1..4);
            }
        }
        let members = Members::from([(Set::Exempt, ranges.clone())]);
        if round % 2 == 0 {
            let changes =
                before.symmetric_difference(&ranges).map(|it| ((Set::Exempt, it.clone()), ranges.contains(it)));
            writer.commit(&Transaction::of_members(changes.collect(), &Default::default())).unwrap();
        } else {
            write(&netns, &rules, &members);
        }
        assert_eq!(read(&netns).members(Set::Exempt).as_ref(), Some(&ranges));
        before = ranges;
    }
}

#[test]
fn the_longest_list_replaces_another_and_a_refusal_changes_nothing() {
    let (netns, rules) = (Netns::new(), rules(MASQUERADE_ONLY));
    let nth = |index: u128, offset| Family::V6.address((0xfd << 120) + (index << 8) + offset);
    let list = |offset| (0..65_536).map(move |index| Element::Range(nth(index, offset), nth(index, offset + 15)));
    write(&netns, &rules, &[(Set::Exempt, list(0).collect())].into());

    // Each of these overlaps one that is there, so the kernel has a complaint for every message.
    let writer = netns.enter(Writer::open).unwrap();
    let additions = || list(8).map(|it| ((Set::Exempt, it), true));
    let error =
        writer.commit(&Transaction::of_members(additions().collect(), &Default::default())).unwrap_err().to_string();
    assert!(error.contains("refused to add 65536 element(s) to exempt6"), "{error}");

    let removals = list(0).map(|it| ((Set::Exempt, it), false));
    writer.commit(&Transaction::of_members(removals.chain(additions()).collect(), &Default::default())).unwrap();
    assert!(read(&netns).members(Set::Exempt) == Some(list(8).collect()));
}

#[test]
fn many_nodes_read_back_whole_while_the_kernel_resizes_their_set() {
    let (netns, rules) = (Netns::new(), rules(FULL));
    let nodes = (0..5000).map(|index| Family::V4.address((10 << 24) + index)).map(|it| Element::Range(it, it));
    let members = Members::from([(Set::Nodes, nodes.collect())]);
    for _ in 0..5 {
        write(&netns, &rules, &members);
        write(&netns, &rules, &Members::new());
    }
}
