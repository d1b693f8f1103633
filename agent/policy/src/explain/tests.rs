use berth_proto::{
    attachment::Hooking,
    explain::{Flow, Offload, TCP},
    kernel::{CLAIM_METRIC, Set, UNHELD_METRIC},
};
use proptest::prelude::*;

use super::{
    facts::{Hop, Matched},
    *,
};

const NODE: [u8; 4] = [192, 0, 2, 11];

fn out(device: &str) -> Way {
    Way::Out(Hop { device: device.into(), index: 2, via: None, route: None })
}

fn facts(destination: IpAddr, sets: &[Set]) -> Facts {
    let (source, device) = ([10, 244, 1, 17].into(), "berth0123456789");
    let sender = LocalPod {
        name: "shop/web".into(),
        container_id: "c".into(),
        addresses: vec![source],
        device: device.into(),
        hooking: Hooking::Hooked,
    };
    Facts {
        source,
        destination,
        port: None,
        target: destination,
        sender: Some(sender),
        receiver: None,
        insides: [None, None],
        back: out(device),
        way: out("eth0"),
        forwarding_off: None,
        masquerade_only: false,
        table: Some(true),
        sets: [sets, &[Set::Uplinks]].concat(),
        is_from_a_block: true,
        device_address: Some(NODE.into()),
        firewall: None,
        reply_firewall: None,
        network_policy: None,
        egress: None,
        rival: None,
        service: None,
        flows: Vec::new(),
        fast_path_off: None,
        notes: Vec::new(),
    }
}

#[test]
fn a_claimed_address_that_nobody_holds_is_named() {
    let route = Matched { to: "10.50.0.1/32".parse().unwrap(), table: 254, metric: UNHELD_METRIC, ours: true };
    let answer = explain(&Facts { way: Way::Refused(Some(route)), ..facts(route.to.addr(), &[Set::Claims]) }, None);
    assert_eq!(answer.summary, "shop/web to 10.50.0.1: unreachable: 10.50.0.1 is a claimed address that no pod holds");
}

#[test]
fn a_node_block_is_not_called_a_claimed_address() {
    let (to, destination) = ("10.50.0.0/29".parse().unwrap(), [10, 50, 0, 1].into());
    let route = |metric| Some(Matched { to, table: 254, metric, ours: true });
    let held = Hop { device: "eth0".into(), index: 2, via: Some([192, 0, 2, 12].into()), route: route(CLAIM_METRIC) };
    for way in [Way::Out(held), Way::Refused(route(UNHELD_METRIC))] {
        let text = format!("{:?}", explain(&Facts { way, ..facts(destination, &[Set::Claims]) }, None));
        assert!(text.contains("a growing block") && !text.contains("a claimed address"), "{text}");
    }
}

#[test]
fn an_answered_flow_settles_a_firewall_that_berth_cannot_judge() {
    let wall = Obstacle { chain: "wall".into(), effect: Effect::DropsByPolicy, certain: false, cure: String::new() };
    let mut facts = Facts { firewall: Some(wall), ..facts([203, 0, 113, 1].into(), &[]) };
    assert_eq!(explain(&facts, None).outcome, Outcome::MayBeDropped);
    let (from, to, seen_as) = ((facts.source, 9).into(), (facts.target, 80).into(), (NODE, 9).into());
    facts.flows.push(Flow {
        protocol: TCP,
        from,
        to,
        seen_as,
        endpoint: to,
        answered: true,
        closed: false,
        leased: true,
    });
    let answer = explain(&facts, None);
    assert_eq!((answer.outcome, answer.fast_path), (Outcome::Forwarded, Offload::Active));
}

proptest! {
    #![proptest_config(berth_proto::seeded())]

    #[test]
    fn the_kernels_sets_decide_whatever_the_policy_says(
        first in prop::sample::select(vec![10_u8, 169, 203]),
        sets in prop::sample::subsequence(vec![Set::Exempt, Set::Local, Set::Pods, Set::Nodes, Set::Claims, Set::Stable], 0..3),
    ) {
        let facts = facts([first, 254, 0, 1].into(), &sets);
        let answer = explain(&facts, Some(&Policy::default()));
        prop_assert_eq!(answer.source, Some(if sets.is_empty() { NODE.into() } else { facts.source }));
        let rule = answer.steps.iter().find(|step| step.topic == "rule").unwrap();
        prop_assert_eq!(rule.text.starts_with("masqueraded"), answer.masqueraded);
    }
}
