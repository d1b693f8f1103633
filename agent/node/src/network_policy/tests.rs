//! Drives the machine with made-up watches, and a rules thread that answers when the test says so.

use std::{
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use berth_api::{objects::Pod, watch::Name};
use berth_dataplane::nft::PolicyRules;
use berth_policy::network::{Coverage, Labels, spec::NetworkPolicySpec};
use berth_proto::{
    attachment::{Key, PodRef},
    condition::State,
    reason::Reason,
};
use serde_json::{Value, json};

use super::{
    addresses::COOLDOWN,
    machine::Machine,
    messages::{Effect, Input, Kind, Object, OwnPod, PodEvent, PolicyEvent, Protection, Requests, Seen},
};
use crate::{health::update::Update, rules::PolicyUpdate};

const ADDRESS: &str = "10.0.0.1";

struct Rig {
    machine: Machine,
    now: Instant,
    requests: Requests,
    ticket: u64,
    coverage: Option<Arc<Coverage>>,
    reason: Option<Reason>,
}

fn key(name: &str) -> Key {
    Key { container_id: name.into(), ifname: "eth0".into() }
}

fn attached(name: &str, waits: bool) -> Input {
    let pod = PodRef { namespace: "shop".into(), name: name.into(), uid: name.into() };
    Input::Pod(PodEvent::Attached { key: key(name), serial: 1, pod, addresses: vec![ADDRESS.parse().unwrap()], waits })
}

fn detached(name: &str, had_veth: bool) -> Input {
    Input::Pod(PodEvent::Detached { key: key(name), had_veth, cools: true })
}

fn own_pod(name: &str, status: Value) -> Input {
    let metadata = json!({"namespace": "shop", "name": name, "uid": name, "labels": {"app": name}});
    let pod: Pod = serde_json::from_value(json!({"metadata": metadata, "status": status})).unwrap();
    Input::Seen(Kind::OwnPods, 0, Seen::Object(Name::new("shop", name), Some(Object::OwnPod(OwnPod::of(&pod)))))
}

fn saying(addresses: &str) -> Value {
    let status = if addresses.is_empty() { "False" } else { "True" };
    json!({"podIPs": [{"ip": ADDRESS}], "conditions": [{"type": "berth.dev/Addresses", "status": status, "message": addresses}]})
}

/// Lets `web` reach `db`.
fn policy() -> Input {
    let app = |name| json!({"matchLabels": {"app": name}});
    let spec = json!({"podSelector": app("db"), "policyTypes": ["Ingress"], "ingress": [{"from": [{"podSelector": app("web")}]}]});
    let policy = serde_json::from_value::<NetworkPolicySpec>(spec).unwrap().read("shop", "db");
    Input::Seen(Kind::NetworkPolicies, 0, Seen::Object(Name::new("shop", "db"), Some(Object::Policy(policy.into()))))
}

impl Rig {
    fn new(coverage: Option<Arc<Coverage>>, has_lost_rules: bool) -> Self {
        let machine =
            Machine::new(PolicyRules { audits: false, logs: false, probes: false }, coverage.clone(), has_lost_rules);
        Self { machine, now: Instant::now(), requests: Requests::default(), ticket: 0, coverage, reason: None }
    }

    /// With [`policy`] in force, and no pods.
    fn enforcing() -> Self {
        let mut rig = Self::new(None, false);
        rig.list_all(&[]);
        assert_eq!((rig.written(), rig.reason), (vec![], Some(Reason::Enforced)));
        rig
    }

    fn list_all(&mut self, pods: &[&str]) -> Vec<String> {
        self.give([
            policy(),
            self.listed(Kind::NetworkPolicies, &["db"]),
            self.listed(Kind::ClusterNetworkPolicies, &[]),
        ]);
        let shop = Seen::Object(Name::new("", "shop"), Some(Object::Namespace(Labels::default())));
        let run = self.requests.watches[&Kind::Namespaces];
        self.give(pods.iter().map(|name| own_pod(name, saying(ADDRESS))));
        let namespaces = Input::Seen(Kind::Namespaces, run, Seen::Listed([Name::new("", "shop")].iter().collect()));
        self.give([Input::Seen(Kind::Namespaces, run, shop), namespaces, self.listed(Kind::OwnPods, pods)])
    }

    fn listed(&self, kind: Kind, names: &[&str]) -> Input {
        let names: Vec<_> = names.iter().map(|name| Name::new("shop", name)).collect();
        Input::Seen(kind, self.requests.watches.get(&kind).copied().unwrap_or(0), Seen::Listed(names.iter().collect()))
    }

    fn written(&mut self) -> Vec<String> {
        self.give([Input::Written(self.ticket)])
    }

    fn after(&mut self, pause: Duration) -> Vec<String> {
        self.now += pause;
        self.give([])
    }

    /// What the rules thread and the node are told, in short.
    fn give(&mut self, inputs: impl IntoIterator<Item = Input>) -> Vec<String> {
        inputs.into_iter().for_each(|input| self.machine.handle(input, self.now));
        let mut said = Vec::new();
        for effect in self.machine.settle(self.now) {
            match effect {
                Effect::Rules(ticket, update) => {
                    self.ticket = ticket;
                    said.push(match update {
                        PolicyUpdate::Off => "no rules".into(),
                        PolicyUpdate::Whole(_, delta) => format!("rules for {} pods", delta.interfaces.len()),
                        PolicyUpdate::Change(_, revokes) => format!("change{}", if revokes { ", revoke" } else { "" }),
                    });
                }
                Effect::Node(PolicyEvent::Coverage(coverage)) => self.coverage = Some(coverage),
                Effect::Node(PolicyEvent::Protected { key, protection, .. }) => {
                    let word = match protection {
                        Protection::Open => "open",
                        Protection::Selected { .. } => "selected",
                        Protection::Closed => "closed",
                    };
                    said.push(format!("{} {word}", key.container_id));
                }
                Effect::Node(PolicyEvent::Cooled(_, address)) => said.push(format!("{address} cooled")),
                Effect::Api(requests) => self.requests = requests,
                Effect::Status(Update::Condition(_, state)) => self.reason = state.map(|it| it.reason),
                Effect::Status(_) | Effect::Log(_) => {}
            }
        }
        said
    }

    /// The addresses that are waiting to be written to the one Pod, and the answer that the write has been taken.
    fn write(&self) -> (Vec<IpAddr>, Input) {
        let [write] = &Vec::from_iter(self.requests.writes.values())[..] else { panic!("{:?}", self.requests) };
        (write.addresses.clone(), Input::AddressesWritten(write.serial))
    }
}

const NOTHING: [&str; 0] = [];

#[test]
fn an_add_is_answered_only_after_its_pod_its_peers_and_the_kernel() {
    let mut rig = Rig::enforcing();
    assert_eq!(rig.give([attached("db", true)]), NOTHING);
    assert!(!rig.requests.watches.contains_key(&Kind::Pods));
    assert_eq!(rig.give([own_pod("db", json!({}))]), NOTHING);
    assert_eq!(rig.reason, Some(Reason::Starting));
    assert_eq!(rig.give([rig.listed(Kind::Pods, &[])]).len(), 1);
    assert_eq!((rig.written(), rig.reason), (vec!["db selected".into()], Some(Reason::Enforced)));

    rig.give([Input::Rules(State::no(Reason::Contested, ""))]);
    assert_eq!(rig.reason, Some(Reason::Contested));
}

#[test]
fn a_bound_pods_chains_and_sets_are_made_before_its_add_and_go_if_that_never_comes() {
    let mut rig = Rig::enforcing();
    assert_eq!(rig.give([own_pod("db", json!({}))]), NOTHING);
    assert_eq!(rig.give([rig.listed(Kind::Pods, &[])]), ["change"]);
    assert_eq!(rig.give([own_pod("db", json!({"phase": "Failed"}))]), ["change"]);
    assert_eq!(rig.give([Input::Seen(Kind::OwnPods, 0, Seen::Object(Name::new("shop", "db"), None))]), NOTHING);
}

#[test]
fn the_watch_of_pods_outlasts_its_last_use_and_a_stopped_run_is_not_heard() {
    let mut rig = Rig::enforcing();
    rig.give([own_pod("db", json!({})), attached("db", true)]);
    let [first, late] = [(); 2].map(|()| rig.listed(Kind::Pods, &[]));
    rig.give([first]);
    rig.give([detached("db", true)]);
    rig.after(Duration::from_secs(299));
    assert!(rig.requests.watches.contains_key(&Kind::Pods));
    rig.after(Duration::from_secs(1));
    assert!(!rig.requests.watches.contains_key(&Kind::Pods));
    rig.written();
    rig.give([attached("db", true)]);
    assert_eq!(rig.give([late]), NOTHING);
}

#[test]
fn the_last_agents_rules_give_way_only_to_a_complete_set() {
    let mut rig = Rig::new(Rig::enforcing().coverage, false);
    assert_eq!(rig.give([attached("db", false)]), NOTHING);
    assert_eq!(rig.list_all(&["db"]), NOTHING);
    assert_eq!(rig.give([rig.listed(Kind::Pods, &[])]), ["rules for 1 pods"]);
    assert_eq!(rig.reason, Some(Reason::Starting));
    assert_eq!(rig.written(), ["db selected"]);
}

#[test]
fn pods_whose_rules_were_lost_are_closed_until_they_are_known() {
    let mut rig = Rig::new(Rig::enforcing().coverage, true);
    assert_eq!(rig.give([attached("web", false)]), ["rules for 1 pods"]);
    assert_eq!(rig.list_all(&["web"]), ["rules for 0 pods"]);
    assert_eq!(rig.written(), ["web open"]);
}

#[test]
fn an_address_with_rights_cools_from_the_moment_that_the_watch_shows_it_gone() {
    let mut rig = Rig::enforcing();
    assert_eq!(rig.give([own_pod("web", json!({})), attached("web", true)]), ["web open"]);
    assert_eq!(rig.write().0, [ADDRESS.parse::<IpAddr>().unwrap()]);
    // That write may still land, although the Pod shows nothing yet.
    rig.give([detached("web", true)]);
    assert_eq!(rig.after(COOLDOWN * 9), NOTHING);
    let (addresses, taken) = rig.write();
    assert!(addresses.is_empty());
    rig.give([own_pod("web", saying(ADDRESS)), taken]);
    assert_eq!(rig.after(COOLDOWN * 9), NOTHING);
    assert!(rig.requests.writes.is_empty());
    rig.give([own_pod("web", saying(""))]);
    assert_eq!(rig.machine.next_timer(rig.now), Some(rig.now + COOLDOWN));
    assert_eq!(rig.after(COOLDOWN), ["10.0.0.1 cooled"]);
}

#[test]
fn an_address_without_rights_or_never_used_is_free_at_once() {
    let mut rig = Rig::enforcing();
    rig.give([own_pod("other", json!({"podIPs": [{"ip": ADDRESS}]})), attached("other", true)]);
    assert_eq!(rig.give([detached("other", true)]), ["10.0.0.1 cooled"]);
    assert_eq!(rig.give([attached("unknown", true), detached("unknown", false)]), ["10.0.0.1 cooled"]);
    assert!(rig.requests.writes.is_empty());
}

#[test]
fn another_plugins_pod_keeps_its_addresses_and_a_stale_condition_is_corrected() {
    let mut rig = Rig::enforcing();
    rig.give([own_pod("web", json!({"podIPs": [{"ip": ADDRESS}]}))]);
    assert!(rig.requests.writes.is_empty());
    rig.give([own_pod("web", saying(ADDRESS))]);
    assert!(rig.write().0.is_empty());
}

#[test]
fn a_refusal_ends_enforcement_only_if_it_lasts_and_is_not_of_everything() {
    let refusals =
        || [Kind::NetworkPolicies, Kind::ClusterNetworkPolicies].map(|it| Input::Seen(it, 0, Seen::Forbidden(true)));
    assert_eq!(Rig::new(None, false).give(refusals()), ["no rules"], "nothing was enforced before");

    let mut rig = Rig::new(Rig::enforcing().coverage, false);
    assert_eq!(rig.give(refusals()), NOTHING);
    assert_eq!(rig.after(Duration::from_secs(60)), NOTHING);
    assert_eq!(rig.give([rig.listed(Kind::OwnPods, &[])]), ["no rules"]);
    assert_eq!((rig.coverage, rig.reason), (Some(Arc::default()), Some(Reason::Forbidden)));
}
