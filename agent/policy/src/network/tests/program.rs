//! The chains and sets, as a model of the kernel runs them.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use berth_proto::{net::Family, network_policy::Direction};
use serde_json::{Value, json};

use super::semantics::{World, address};
use crate::network::{
    Chain, Delta, Flow, Id, Needs, Outcome, PortRange, Region, SetShape, Subject, testing::RandomCluster,
};

/// It refuses what the kernel would.
#[derive(Default)]
struct Kernel {
    chains: BTreeMap<Id, Chain>,
    sets: BTreeMap<Id, (SetShape, BTreeSet<Region>)>,
    interfaces: BTreeMap<String, [Option<Id>; 2]>,
}

fn overlap(a: &Region, b: &Region) -> bool {
    let ports =
        a.ports.zip(b.ports).is_none_or(|(a, b)| a.protocol == b.protocol && a.first <= b.last && b.first <= a.last);
    a.first <= b.last && b.first <= a.last && ports
}

impl Kernel {
    fn apply(&mut self, delta: Delta) {
        for (id, shape, members) in delta.new_sets {
            assert!(members.is_sorted());
            for (at, it) in members.iter().enumerate() {
                assert!(
                    shape.family.has(it.first) && shape.family.has(it.last) && it.ports.is_some() == shape.has_ports
                );
                assert!(members[..at].iter().all(|other| !overlap(it, other)), "{members:?}");
            }
            assert!(self.sets.insert(id, (shape, members.into_iter().collect())).is_none());
        }
        delta.new_chains.into_iter().for_each(|(id, chain)| assert!(self.chains.insert(id, chain).is_none()));
        for (id, changes) in delta.members {
            let (_, members) = self.sets.get_mut(&id).unwrap();
            changes
                .into_iter()
                .for_each(|(it, add)| assert!(if add { members.insert(it) } else { members.remove(&it) }));
        }
        self.interfaces.extend(delta.interfaces);
        delta.old_chains.iter().for_each(|id| assert!(self.chains.remove(id).is_some()));
        delta.old_sets.iter().for_each(|id| assert!(self.sets.remove(id).is_some()));

        let steps = || self.chains.values().flat_map(|chain| &chain.steps);
        let used: BTreeSet<_> = steps().flat_map(|step| &step.sets).map(|(id, _)| id).collect();
        assert_eq!(used, self.sets.keys().collect(), "a set is missing or unused");
        let starts: BTreeSet<_> = self.interfaces.values().flatten().flatten().collect();
        assert!(starts.iter().all(|id| self.chains.contains_key(id)) && self.chains.len() <= 2 * starts.len());
    }

    fn allows(&self, veth: &str, direction: Direction, flow: Flow) -> bool {
        let peer = direction.pick(flow.source, flow.destination);
        let has_port = |ports: Option<PortRange>| {
            ports.is_none_or(|it| {
                flow.port
                    .is_some_and(|(protocol, port)| it.protocol == protocol && (it.first..=it.last).contains(&port))
            })
        };
        let holds =
            |id: &Id| self.sets[id].1.iter().any(|it| (it.first..=it.last).contains(&peer) && has_port(it.ports));
        let mut next = self.interfaces.get(veth).and_then(|chains| chains[direction as usize]);
        while let Some(id) = next {
            let step =
                self.chains[&id].steps.iter().find(|it| has_port(it.ports) && it.sets.iter().all(|(id, _)| holds(id)));
            next = match step.map_or(Outcome::Allow, |step| step.outcome) {
                Outcome::Allow => None,
                Outcome::Deny => return false,
                Outcome::Continue(id) => Some(id),
            };
        }
        true
    }
}

fn host(block: u8, number: u8) -> Vec<IpAddr> {
    [format!("10.0.{block}.{number}"), format!("fd00:{block}::{number}")].map(|it| it.parse().unwrap()).into()
}

#[test]
fn after_any_changes_the_chains_and_sets_give_the_verdict_of_the_policies() {
    let (mut denied, mut all) = (0, 0);
    for seed in 0..40 {
        let local = (0..3).map(|at| (format!("veth{at}"), host(1, at))).collect();
        let (mut cluster, mut kernel) =
            (RandomCluster::new(seed, local, (0..4).map(|at| host(2, at)).collect()), Kernel::default());
        for round in 0..40 {
            kernel.apply(cluster.change());
            for _ in 0..25 {
                let flow = cluster.flow();
                let ends = [(Direction::Egress, flow.source), (Direction::Ingress, flow.destination)];
                let denial = ends
                    .into_iter()
                    .find(|(way, end)| cluster.veth(*end).is_some_and(|it| !kernel.allows(it, *way, flow)));
                assert_eq!(denial.map(|(way, _)| way), cluster.denial(flow), "seed {seed}, round {round}: {flow:?}");
                (denied, all) = (denied + usize::from(denial.is_some()), all + 1);
            }
        }
    }
    assert!(denied * 5 > all && denied * 5 < all * 4, "{denied} of {all} flows were denied, which tests little");
}

fn delta_for(world: &mut World, pod: &str) -> Delta {
    let profile = world.enforcer.directory().owner(address(pod)).unwrap().profile.clone();
    let subject = Subject::Known { profile: &profile, addresses: &[address(pod)] };
    world.enforcer.assign(pod, subject, Needs { pods: true, nodes: true });
    world.enforcer.take_delta()
}

#[test]
fn a_thousand_policies_on_one_pod_take_two_steps() {
    let peers: [fn(u16) -> Value; 4] = [
        |at| json!([{"podSelector": {"matchLabels": {"app": format!("app{at}")}}}]),
        |at| json!([{"namespaceSelector": {"matchLabels": {"team": format!("team{at}")}}}]),
        |at| json!([{"ipBlock": {"cidr": format!("10.{}.{}.0/24", at / 256, at % 256)}}]),
        |_| json!([]),
    ];
    for (peer, has_own_port) in peers.into_iter().flat_map(|peer| [(peer, false), (peer, true)]) {
        let mut world = World::new();
        for at in 0..1000 {
            let ports = json!([{"port": if has_own_port { 1000 + 2 * at } else { 80 }}]);
            world.policy(&format!("p{at}"), json!({"ingress": [{"from": peer(at), "ports": ports}]}));
        }
        let steps: Vec<_> = delta_for(&mut world, "db").new_chains.iter().map(|(_, chain)| chain.steps.len()).collect();
        assert_eq!(steps, [2], "{}", peer(0));
    }
}

#[test]
fn the_kernel_gets_only_what_the_nodes_pods_need_and_a_peer_changes_only_members() {
    let mut world = World::new();
    let from = |app| json!([{"from": [{"podSelector": {"matchLabels": {"app": app}}}]}]);
    world.policy("db", json!({"podSelector": {"matchLabels": {"app": "db"}}, "ingress": from("web")}));
    world.policy("elsewhere", json!({"podSelector": {"matchLabels": {"app": "cache"}}, "ingress": from("db")}));
    assert_eq!(delta_for(&mut world, "web"), Delta::default());

    let Delta { new_sets, new_chains, .. } = delta_for(&mut world, "db");
    let [(set, shape, members)] = &new_sets[..] else { panic!("{new_sets:?}") };
    let web = Region { first: address("web"), last: address("web"), ports: None };
    assert_eq!((new_chains.len(), shape.family, &members[..]), (1, Family::V4, &[web][..]));

    world.enforcer.set_pod("shop/web", None);
    assert_eq!(
        world.enforcer.take_delta(),
        Delta { members: [(*set, [(web, false)].into())].into(), ..Delta::default() }
    );
    world.enforcer.remove("db");
    assert_eq!(world.enforcer.take_delta().old_sets, [*set]);
}
