//! What the two kinds mean, by their specifications.

use std::{collections::BTreeMap, net::IpAddr};

use berth_proto::network_policy::Direction::{self, Egress, Ingress};
use serde_json::{Value, json};

use crate::network::{
    ContainerPort, Coverage, Decision, Enforcer, Flow, KnownNode, KnownPod, Labels, Profile,
    Protocol::{self, Sctp, Tcp, Udp},
    spec::{ClusterNetworkPolicySpec, NetworkPolicySpec},
};

/// `web` and `db` are in the namespace `shop`, and `probe` in `ops`, where it has the label of `web`.
pub struct World {
    pub enforcer: Enforcer,
}

pub fn address(name: &str) -> IpAddr {
    let known =
        [("web", "10.0.0.1"), ("db", "10.0.0.2"), ("probe", "10.0.1.1"), ("node", "192.0.2.1"), ("far", "203.0.113.9")];
    known.iter().find(|(it, _)| *it == name).map_or(name, |(_, address)| address).parse().unwrap()
}

fn label(key: &str, value: &str) -> Labels {
    Labels::new(Some(&BTreeMap::from([(key.into(), value.into())])))
}

fn app(name: &str) -> Value {
    json!({"matchLabels": {"app": name}})
}

impl World {
    pub fn new() -> Self {
        let mut enforcer = Enforcer::default();
        for (namespace, name, app, port) in
            [("shop", "web", "web", 8080), ("shop", "db", "db", 5432), ("ops", "probe", "web", 9090)]
        {
            enforcer.set_namespace(namespace, Some(label("team", namespace)));
            let ports = [ContainerPort { name: "main".into(), protocol: Tcp, number: port }].into();
            let profile = Profile { namespace: namespace.into(), labels: label("app", app), ports }.into();
            let full = format!("{namespace}/{name}");
            enforcer.set_pod(
                &full,
                Some(KnownPod { name: full.as_str().into(), profile, addresses: [address(name)].into(), since: 1 }),
            );
        }
        enforcer.set_node("node", Some(KnownNode { labels: label("role", "edge"), addresses: vec![address("node")] }));
        Self { enforcer }
    }

    /// In `shop`. It is for ingress unless it says otherwise.
    pub fn policy(&mut self, name: &str, mut spec: Value) -> &mut Self {
        spec.as_object_mut().unwrap().entry("policyTypes").or_insert(json!(["Ingress"]));
        let spec: NetworkPolicySpec = serde_json::from_value(spec).unwrap();
        self.enforcer.policies.set("shop", name, Some(spec.read("shop", name)));
        self
    }

    fn cluster_policy(&mut self, name: &str, (tier, priority): (&str, i32), mut spec: Value) -> &mut Self {
        spec.as_object_mut().unwrap().entry("subject").or_insert(json!({"namespaces": {}}));
        (spec["tier"], spec["priority"]) = (tier.into(), priority.into());
        let spec: ClusterNetworkPolicySpec = serde_json::from_value(spec).unwrap();
        self.enforcer.policies.set("", name, Some(spec.read(name)));
        self
    }

    fn judge(&self, direction: Direction, from: &str, to: &str, port: Option<(Protocol, u16)>) -> Decision {
        let flow = Flow { source: address(from), destination: address(to), port };
        self.enforcer.policies.judge(self.enforcer.directory(), flow, direction).unwrap()
    }

    /// Who reaches `db`, or whom `db` reaches, at TCP port 80.
    fn peers(&self, direction: Direction) -> String {
        let allows = |peer: &&str| {
            let (from, to) = direction.pick((*peer, "db"), ("db", *peer));
            self.judge(direction, from, to, Some((Tcp, 80))).is_allowed
        };
        ["web", "probe", "node", "far"].into_iter().filter(allows).collect::<Vec<_>>().join(" ")
    }

    fn flaws(&self) -> Vec<String> {
        self.enforcer.policies.flaws().collect()
    }
}

const ALL: &str = "web probe node far";

fn reaching_db(rules: Value) -> String {
    World::new().policy("one", json!({"ingress": rules})).peers(Ingress)
}

#[test]
fn a_pod_is_isolated_only_by_its_own_namespaces_policies_in_the_directions_that_they_list() {
    let mut world = World::new();
    world.policy("other", json!({"podSelector": app("web"), "policyTypes": ["Ingress", "Egress"]}));
    assert_eq!([world.peers(Ingress), world.peers(Egress)], [ALL; 2]);
    assert!(world.judge(Ingress, "db", "probe", None).is_allowed, "the same label in another namespace");
    world.policy("one", json!({"policyTypes": ["Egress"], "ingress": [{"from": [{"podSelector": app("web")}]}]}));
    assert_eq!([world.peers(Ingress), world.peers(Egress)], [ALL, ""]);
}

#[test]
fn no_rules_allow_nothing_an_empty_rule_allows_all_and_policies_add_up() {
    assert_eq!([json!([]), json!([{}]), json!([{"from": [], "ports": []}])].map(reaching_db), ["", ALL, ALL]);
    let mut world = World::new();
    world.policy("none", json!({})).policy("web", json!({"ingress": [{"from": [{"podSelector": app("web")}]}]}));
    world.policy("far", json!({"ingress": [{"from": [{"ipBlock": {"cidr": "203.0.113.0/24"}}]}]}));
    assert_eq!(world.peers(Ingress), "web far");
}

#[test]
fn selectors_match_only_pods_and_an_absent_one_differs_from_an_empty_one() {
    let ops = json!({"matchLabels": {"team": "ops"}});
    let test = |operator: &str| json!({"matchExpressions": [{"key": "zone", "operator": operator, "values": ["a"]}]});
    for (peer, reaching) in [
        (json!({"podSelector": app("web")}), "web"),
        (json!({"podSelector": app("web"), "namespaceSelector": {}}), "web probe"),
        (json!({"podSelector": app("web"), "namespaceSelector": ops}), "probe"),
        (json!({"podSelector": app("db"), "namespaceSelector": ops}), ""),
        (json!({"namespaceSelector": {}}), "web probe"),
        (json!({"podSelector": test("NotIn")}), "web"),
        (json!({"podSelector": test("DoesNotExist")}), "web"),
        (json!({"podSelector": test("In")}), ""),
        (json!({"podSelector": test("Exists")}), ""),
        (json!({"podSelector": {"matchLabels": {"ap": "web"}}}), ""),
    ] {
        assert_eq!(reaching_db(json!([{"from": [peer]}])), reaching, "{peer}");
    }
}

#[test]
fn an_ip_block_matches_pods_too_and_its_except_is_no_denial() {
    let block = |cidr: &str, except: &[&str]| json!({"ipBlock": {"cidr": cidr, "except": except}});
    for (peers, reaching) in [
        (json!([block("10.0.0.77/16", &[])]), "web probe"),
        (json!([block("0.0.0.0/0", &["10.0.1.9/24", "192.0.0.0/8"])]), "web far"),
        (json!([block("0.0.0.0/0", &["10.0.0.0/8"]), block("10.0.1.1/32", &[])]), "probe node far"),
        (json!([block("10.0.0.0/8", &["10.0.0.0/9"]), {"podSelector": {}}]), "web"),
        (json!([block("::/0", &[])]), ""),
    ] {
        assert_eq!(reaching_db(json!([{"from": peers}])), reaching, "{peers}");
    }
}

#[test]
fn ports_are_tcp_by_default_and_ranges_include_their_end() {
    let flows = [Some((Tcp, 80)), Some((Tcp, 90)), Some((Tcp, 91)), Some((Udp, 80)), Some((Sctp, 80)), None];
    for (ports, allowed) in [
        (json!([]), "111111"),
        (json!([{}]), "111000"),
        (json!([{"port": 80}]), "100000"),
        (json!([{"port": 80, "endPort": 90}]), "110000"),
        (json!([{"protocol": "UDP"}, {"protocol": "SCTP", "port": 80}]), "000110"),
    ] {
        let mut world = World::new();
        world.policy("one", json!({"ingress": [{"ports": ports}]}));
        let digits = flows.map(|port| if world.judge(Ingress, "far", "db", port).is_allowed { "1" } else { "0" });
        assert_eq!(digits.concat(), allowed, "{ports}");
    }
}

#[test]
fn a_named_port_is_resolved_on_each_destination_by_name_and_protocol() {
    let mut world = World::new();
    let rules = |protocol| json!([{"ports": [{"port": "main", "protocol": protocol}]}]);
    world.policy("one", json!({"policyTypes": ["Ingress", "Egress"], "ingress": rules("TCP"), "egress": rules("TCP")}));
    let allows = |world: &World, direction, from, to, port| world.judge(direction, from, to, Some(port)).is_allowed;
    assert!(allows(&world, Ingress, "web", "db", (Tcp, 5432)) && !allows(&world, Ingress, "web", "db", (Tcp, 8080)));
    assert!(allows(&world, Egress, "db", "web", (Tcp, 8080)) && allows(&world, Egress, "db", "probe", (Tcp, 9090)));
    assert!(!allows(&world, Egress, "db", "probe", (Tcp, 8080)) && !allows(&world, Egress, "db", "far", (Tcp, 8080)));
    world.policy("one", json!({"ingress": rules("UDP")}));
    assert!(!allows(&world, Ingress, "web", "db", (Tcp, 5432)) && !allows(&world, Ingress, "web", "db", (Udp, 5432)));
}

fn from_pods(action: &str) -> Value {
    json!({"ingress": [{"name": "pods", "action": action, "from": [{"namespaces": {}}]}]})
}

#[test]
fn the_admin_tier_comes_before_network_policy_which_hides_the_baseline_tier() {
    let mut world = World::new();
    assert_eq!(world.cluster_policy("base", ("Baseline", 0), from_pods("Deny")).peers(Ingress), "node far");
    assert_eq!(world.policy("one", json!({"ingress": [{"from": [{"podSelector": {}}]}]})).peers(Ingress), "web");
    assert_eq!(world.cluster_policy("admin", ("Admin", 9), from_pods("Accept")).peers(Ingress), "web probe");
    assert_eq!(world.cluster_policy("admin", ("Admin", 9), from_pods("Deny")).peers(Ingress), "");
    assert_eq!(world.cluster_policy("pass", ("Admin", 8), from_pods("Pass")).peers(Ingress), "web");
    assert_eq!(
        world.judge(Ingress, "probe", "db", None).why,
        "the rule ingress[0] \"pods\" of ClusterNetworkPolicy pass (Admin tier, priority 8) passes it to the next tier; \
         then it is isolated by NetworkPolicy shop/one, and no rule allows this flow"
    );
    world.enforcer.policies.set("shop", "one", None);
    assert_eq!(world.peers(Ingress), "node far");
    assert_eq!(world.cluster_policy("a", ("Baseline", 0), from_pods("Pass")).peers(Ingress), ALL);
}

#[test]
fn within_a_tier_the_lowest_priority_decides_and_then_the_name() {
    let mut world = World::new();
    world.cluster_policy("b", ("Admin", 5), from_pods("Deny"));
    assert_eq!(world.cluster_policy("a", ("Admin", 6), from_pods("Accept")).peers(Ingress), "node far");
    assert_eq!(world.cluster_policy("c", ("Admin", 5), from_pods("Accept")).peers(Ingress), "node far");
    assert_eq!(world.cluster_policy("a", ("Admin", 5), from_pods("Accept")).peers(Ingress), ALL);
}

#[test]
fn cluster_egress_goes_by_networks_nodes_and_protocols() {
    let port = |port: Value| json!([{"tcp": {"destinationPort": port}}]);
    let everywhere = json!({"networks": ["0.0.0.0/0"]});
    for (peer, protocols, reached) in [
        (json!({"networks": ["10.0.0.0/24", "203.0.113.9/32"]}), json!([]), "probe node"),
        (json!({"nodes": {"matchLabels": {"role": "edge"}}}), json!([]), "web probe far"),
        (json!({"pods": {"namespaceSelector": {}, "podSelector": app("web")}}), json!([]), "node far"),
        (everywhere.clone(), port(json!({"number": 81})), ALL),
        (everywhere.clone(), port(json!({"range": {"start": 70, "end": 80}})), ""),
        (everywhere, json!([{"udp": {"destinationPort": {"number": 80}}}]), ALL),
    ] {
        let spec = json!({"egress": [{"action": "Deny", "to": [peer], "protocols": protocols}]});
        assert_eq!(World::new().cluster_policy("one", ("Admin", 0), spec.clone()).peers(Egress), reached, "{spec}");
    }
    let mut world = World::new();
    let named =
        json!([{"action": "Deny", "to": [{"namespaces": {}}], "protocols": [{"destinationNamedPort": "main"}]}]);
    world.cluster_policy("one", ("Admin", 0), json!({"egress": named}));
    assert_eq!([8080, 9090].map(|port| world.judge(Egress, "db", "web", Some((Tcp, port))).is_allowed), [false, true]);
}

#[test]
fn a_peer_of_an_unknown_kind_fails_closed_and_is_named() {
    let deny_far = json!({"action": "Deny", "to": [{"networks": ["203.0.113.0/24"]}]});
    for (peer, named) in
        [(json!({"domainNames": ["example.com"]}), "domainNames"), (json!({"planets": {}}), "unknown kind")]
    {
        for (action, reached, effect) in [
            ("Accept", "web probe node", "allows nothing"),
            ("Deny", "", "denies everything"),
            ("Pass", "", "denies everything"),
        ] {
            let mut world = World::new();
            let rule = json!({"action": action, "to": [{"networks": ["0.0.0.0/0"]}, peer], "protocols": [{"udp": {}}, {"tcp": {}}]});
            world.cluster_policy("one", ("Admin", 0), json!({"egress": [rule, deny_far]}));
            let [flaw] = &world.flaws()[..] else { panic!("one flaw") };
            assert!(
                flaw.starts_with("ClusterNetworkPolicy one: ") && flaw.contains(named) && flaw.ends_with(effect),
                "{flaw}"
            );
            assert_eq!(world.peers(Egress), reached, "{action}");
        }
    }
}

#[test]
fn what_cannot_be_read_or_is_past_a_limit_allows_nothing() {
    for (rule, named) in [
        (json!({"from": [{"ipBlock": {"cidr": "0.0.0.0/0", "except": ["10/8"]}}]}), "the CIDR \"10/8\""),
        (json!({"ports": [{"port": 80, "endPort": 70000}]}), "the ports 80 to 70000"),
        (json!({"from": [{}]}), "a peer of an unknown kind"),
        (json!({"from": vec![json!({"podSelector": {}}); 1001]}), "more than 1000 selectors"),
        (json!({"ports": vec![json!({"port": 80}); 1001]}), "more than 1000 ports"),
    ] {
        let mut world = World::new();
        assert_eq!(world.policy("one", json!({"ingress": [rule]})).peers(Ingress), "");
        assert!(world.flaws()[0].contains(named), "{:?}", world.flaws());
    }
    let (mut world, mut spec) = (World::new(), from_pods("Deny"));
    spec["subject"] = json!({"namespaces": {"matchExpressions": [{"key": "team", "operator": "in"}]}});
    assert_eq!(world.cluster_policy("typo", ("Admin", 0), spec).peers(Ingress), ALL);
    assert!(world.flaws()[0].ends_with("the selector operator \"in\", so it selects no pod"));
}

#[test]
fn of_two_pods_that_show_one_address_the_later_has_it_whichever_is_seen_first() {
    for (since, reaching) in [(0, "web"), (2, "")] {
        let mut world = World::new();
        world.policy("one", json!({"ingress": [{"from": [{"podSelector": app("web")}]}]}));
        let profile = Profile { namespace: "shop".into(), ..Profile::default() }.into();
        world.enforcer.set_pod(
            "shop/next",
            Some(KnownPod { name: "shop/next".into(), profile, addresses: [address("web")].into(), since }),
        );
        assert_eq!(world.peers(Ingress), reaching);
        world.enforcer.set_pod("shop/web", None);
        assert_eq!(world.enforcer.directory().owner(address("web")).map(|pod| &*pod.name), Some("shop/next"));
    }
}

#[test]
fn coverage_names_the_namespaces_that_a_policy_could_reach_and_comes_back_from_the_store() {
    let mut world = World::new();
    let covered = |world: &World| {
        let stored =
            serde_json::to_string(&Coverage::of(&world.enforcer.policies, world.enforcer.directory())).unwrap();
        let coverage: Coverage = serde_json::from_str(&stored).unwrap();
        (["shop", "ops", "new"].map(|namespace| coverage.directions(namespace)), coverage.has_pod_peers)
    };
    assert_eq!(covered(&world), ([[false; 2]; 3], false));
    world.policy("one", json!({"podSelector": app("none"), "policyTypes": ["Egress"]}));
    assert_eq!(covered(&world), ([[false, true], [false; 2], [false; 2]], false));
    let mut spec = from_pods("Deny");
    spec["subject"] = json!({"namespaces": {"matchLabels": {"team": "shop"}}});
    world.cluster_policy("one", ("Admin", 0), spec);
    assert_eq!(covered(&world), ([[true; 2], [false; 2], [true, false]], true));
}
