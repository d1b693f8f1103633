use std::{collections::BTreeMap, net::IpAddr};

use berth_proto::egress::EgressAddress;
use ipnet::IpNet;
use proptest::prelude::*;

use super::*;
use crate::network::{Labels, Selector, Test};

fn labels(value: &str) -> Labels {
    Labels::new(Some(&[("team".into(), value.into())].into()))
}

fn team(value: &str) -> Selector {
    Selector(vec![("team".into(), Test::In(vec![value.into()]))])
}

fn policy(priority: i32, source: Source, to: &str, action: Action) -> Policy {
    let nets = (!to.is_empty()).then(|| vec![to.parse().unwrap()]);
    Policy { priority, sources: vec![source], destinations: Destinations::new(nets, []).into(), action }
}

fn translate(count: u8) -> Action {
    Action::Translate((1..=count).map(|at| EgressAddress::new("uid", [192, 0, 2, at].into(), at)).collect())
}

fn verdict(policies: &Policies, known: [Option<&str>; 2], name: &str, to: &str) -> Option<(String, Outcome)> {
    let [namespace, pod] = known.map(|it| it.map(labels));
    let plan = policies.plan(Subject { name, namespace_labels: namespace.as_ref(), labels: pod.as_ref() });
    plan.verdict(to.parse().unwrap()).map(|(policy, outcome)| (policy.into(), outcome))
}

#[test]
fn the_lowest_priority_wins_and_ties_go_by_name() {
    let of = |priority, to| policy(priority, Source::default(), to, Action::KeepSource);
    let all = [("a", of(100, "")), ("b", of(100, "10.0.0.0/8")), ("c", of(-1, "10.1.0.0/16"))];
    let policies = Policies(all.map(|(name, it)| (name.into(), it)).into());
    for (to, winner) in [("10.1.0.1", "c"), ("10.2.0.1", "a"), ("2001:db8::1", "a")] {
        assert_eq!(verdict(&policies, [None; 2], "n/p", to).unwrap().0, winner);
    }
    for to in ["169.254.169.254", "224.0.0.251", "fe80::1", "ff02::1"] {
        assert_eq!(verdict(&policies, [None; 2], "n/p", to), None);
    }
}

#[test]
fn both_selectors_must_match_and_unknown_labels_close_the_pod() {
    let source = Source { namespaces: team("pay"), pods: team("api") };
    let policies = Policies([("p".into(), policy(0, source, "", Action::Masquerade))].into());
    for (known, expected) in [
        ([Some("pay"), Some("api")], Some(Outcome::Masquerade)),
        ([Some("pay"), Some("web")], None),
        ([Some("ads"), None], None),
        ([None, Some("web")], None),
        ([Some("pay"), None], Some(Outcome::PodUnknown)),
        ([None, Some("api")], Some(Outcome::PodUnknown)),
    ] {
        assert_eq!(verdict(&policies, known, "n/p", "203.0.113.1").map(|it| it.1), expected, "{known:?}");
    }
    assert!(policies.reach(&labels("pay")) && !policies.reach(&labels("ads")));
}

#[test]
fn addresses_share_the_pods_and_a_new_one_takes_only_its_share() {
    let picks = |count| {
        let policies = Policies([("p".into(), policy(0, Source::default(), "", translate(count)))].into());
        assert_eq!(verdict(&policies, [None; 2], "n/p", "2001:db8::1").unwrap().1, Outcome::NoAddress);
        let pick = |pod| match verdict(&policies, [None; 2], &format!("n/{pod}"), "203.0.113.1") {
            Some((_, Outcome::Translate(it))) => it.number,
            other => panic!("{other:?}"),
        };
        (0..900).map(pick).collect::<Vec<_>>()
    };
    let (before, after, mut shares) = (picks(2), picks(3), BTreeMap::new());
    for (old, new) in before.into_iter().zip(after) {
        assert!(new == old || new == 3);
        *shares.entry(new).or_insert(0) += 1;
    }
    assert!(shares.len() == 3 && shares.values().all(|share| (250..350).contains(share)), "{shares:?}");
}

fn nets() -> impl Strategy<Value = Vec<IpNet>> {
    let net =
        (any::<u8>(), 24..=32_u8).prop_map(|(at, len)| IpNet::new([203, 0, 113, at].into(), len).unwrap().trunc());
    proptest::collection::vec(net, 0..6)
}

proptest! {
    #![proptest_config(berth_proto::seeded())]

    #[test]
    fn destinations_are_the_ranges_without_the_exceptions(nets in nets(), except in nets()) {
        let destinations = Destinations::new(Some(nets.clone()), except.clone());
        for address in (0..=255).map(|at| IpAddr::from([203, 0, 113, at])) {
            let within = |nets: &[IpNet]| nets.iter().any(|net| net.contains(&address));
            prop_assert_eq!(destinations.contains(address), within(&nets) && !within(&except));
        }
    }
}
