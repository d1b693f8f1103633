//! The real plans and rounds, against a model of three nodes' kernels and agents.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use berth_proto::egress::{
    self,
    probe::{GRANT, Order, echoed},
};
use jiff::Timestamp;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::{Answers, Gateways, ROUND};
use crate::testing::{ApiServer, Controller, Kind};

const NODES: [&str; 3] = ["a", "b", "c"];
const FAST_PATH: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Link {
    #[default]
    Up,
    Down,
    /// Orders arrive, and their answers are lost.
    Mute,
    /// Only the other nodes reach it.
    HiddenFromTheController,
}

#[derive(Clone, Debug)]
enum Step {
    Pass(u8),
    Set(usize, Link),
    Cordon(usize, bool),
    Crash,
    Release,
    Recreate,
}

struct World {
    server: ApiServer,
    controller: Controller,
    gateways: Gateways,
    answers: Answers,
    now: Instant,
    links: [Link; 3],
    /// When each node's grant of each address ends.
    grants: BTreeMap<(IpAddr, usize), Instant>,
}

fn tunnel(node: usize) -> SocketAddr {
    ([192, 0, 2, node as u8 + 1], 4789).into()
}

impl World {
    fn new() -> Self {
        let mut server = ApiServer::default();
        server.create(&Kind::Class.key("", "lan"), json!({"spec": {"ipFamily": "IPv4"}}));
        server.create(&Kind::Pool.key("", "lan"), json!({"spec": {"cidr": "10.0.0.0/23", "classNames": ["lan"]}}));
        NODES.iter().for_each(|name| _ = server.create(&Kind::Node.key("", name), json!({})));
        let (controller, (answers, links, grants)) = (Controller::start(&server), Default::default());
        let now = Instant::now();
        let mut world = Self { server, controller, gateways: Gateways::new(now), answers, now, links, grants };
        world.create("partner", json!([{"className": "lan", "address": "10.0.0.1"}]));
        world
    }

    fn create(&mut self, name: &str, addresses: Value) {
        let spec = json!({"sources": [{}], "action": "Translate", "addresses": addresses});
        self.server.create(&Kind::EgressPolicy.key("", name), json!({"spec": spec}));
    }

    fn status(&self, name: &str) -> Value {
        self.server.get(&Kind::EgressPolicy.key("", name)).unwrap()["status"].clone()
    }

    fn serving(&self, slack: Duration) -> Vec<(IpAddr, usize)> {
        self.grants.iter().filter(|(_, end)| self.now < **end + slack).map(|(grant, _)| *grant).collect()
    }

    fn obey(&mut self, grant: (IpAddr, usize), order: Order) {
        match (order, self.grants.get(&grant).is_some_and(|end| self.now < *end)) {
            (Order::Grant, _) | (Order::Renew, true) => _ = self.grants.insert(grant, self.now + GRANT),
            (Order::Revoke, true) => _ = self.grants.insert(grant, self.now),
            _ => {}
        }
    }

    /// The agents report, renew and confirm.
    fn run_agents(&mut self) {
        let policies: Vec<_> = self.server.all(Kind::EgressPolicy).map(|it| it["metadata"].clone()).collect();
        let revision = egress::revision(
            policies.iter().map(|it| (it["uid"].as_str().unwrap(), it["generation"].as_i64().unwrap())),
        );
        for (at, name) in NODES.iter().enumerate() {
            let message = format!("revision {revision}, tunnel {}", tunnel(at));
            let conditions = [("Programmed", ""), ("EgressPolicy", &message)].map(
                |(kind, message)| json!({"type": format!("berth.dev/{kind}"), "status": "True", "message": message}),
            );
            self.server.patch(&Kind::Node.key("", name), &json!({"status": {"conditions": conditions}}));
        }
        let claims: Vec<_> =
            self.server.all(Kind::Claim).map(|it| (it.name.name.clone(), it["status"].clone())).collect();
        for (name, status) in claims {
            let holder = NODES.iter().position(|it| status["holder"]["nodeName"] == *it);
            let Some(node) = holder.filter(|it| self.links[*it] != Link::Down) else { continue };
            let grant = (status["address"].as_str().unwrap().parse().unwrap(), node);
            self.obey(grant, Order::Renew);
            if self.serving(Duration::ZERO).contains(&grant) {
                self.server.edit(&Kind::Claim.key("kube-system", &name), |it| {
                    it["status"]["conditions"][1]["status"] = "True".into()
                });
            }
        }
    }

    fn round(&mut self) {
        self.run_agents();
        self.controller.settle(&mut self.server, Timestamp::UNIX_EPOCH);
        let answers = std::mem::take(&mut self.answers);
        for probe in self.gateways.round(self.controller.objects(), true, &answers, self.now) {
            let node = (0..3).find(|it| tunnel(*it) == probe.to).unwrap();
            if let (Link::Up | Link::Mute, Some(order)) = (self.links[node], probe.order) {
                self.obey((probe.address.address, node), order);
            }
            self.answers.echoes.extend((self.links[node] == Link::Up).then(|| (probe.to, echoed(probe.address))));
        }
        let serving = self.serving(FAST_PATH);
        assert!(serving.windows(2).all(|pair| pair[0].0 != pair[1].0), "two owners: {serving:?}");
        self.controller.queue(super::plan(self.controller.objects(), &self.gateways, self.now, Timestamp::UNIX_EPOCH));
        self.controller.settle(&mut self.server, Timestamp::UNIX_EPOCH);
        self.gateways.follow(self.controller.objects(), self.now);
        self.now += ROUND;
    }

    /// Returns how long it took for this to be the one node that serves.
    fn until_served_by(&mut self, is_wanted: impl Fn(usize) -> bool) -> Duration {
        let start = self.now;
        while !matches!(self.serving(Duration::ZERO)[..], [(_, node)] if is_wanted(node)) {
            self.round();
            assert!(self.now < start + Duration::from_secs(20), "{}", self.status("partner"));
        }
        self.now - start
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Pass(rounds) => (0..rounds).for_each(|_| self.round()),
            Step::Set(node, link) => self.links[node] = link,
            Step::Cordon(node, is_cordoned) => {
                self.server.patch(&Kind::Node.key("", NODES[node]), &json!({"spec": {"unschedulable": is_cordoned}}));
            }
            Step::Crash => (self.gateways, self.answers) = (Gateways::new(self.now), Answers::default()),
            Step::Release => {
                let names: Vec<_> = self.server.all(Kind::Claim).map(|it| it.name.name.clone()).collect();
                names.iter().for_each(|it| {
                    _ = self.server.patch(&Kind::Claim.key("kube-system", it), &json!({"status": {"holder": null}}))
                });
            }
            Step::Recreate => {
                self.server.delete(&Kind::EgressPolicy.key("", "partner"));
                self.round();
                self.create("partner", json!([{"className": "lan", "address": "10.0.0.1"}]));
            }
        }
    }
}

fn reason(status: &Value, at: usize) -> &str {
    status["conditions"][at]["reason"].as_str().unwrap()
}

#[test]
fn a_lost_gateway_is_replaced_within_five_seconds_and_a_cordoned_one_sooner() {
    let mut world = World::new();
    world.until_served_by(|node| node == 0);
    world.take(Step::Pass(3));
    assert_eq!(reason(&world.status("partner"), 1), "InSync");
    world.take(Step::Set(0, Link::Down));
    assert!(world.until_served_by(|node| node == 1) < Duration::from_secs(5));
    world.take(Step::Pass(3));
    world.take(Step::Cordon(1, true));
    assert!(world.until_served_by(|node| node == 2) < Duration::from_secs(2));
}

#[test]
fn a_gateway_keeps_its_hold_while_no_other_node_answers() {
    let mut world = World::new();
    world.until_served_by(|node| node == 0);
    world.links = [Link::HiddenFromTheController; 3];
    world.take(Step::Pass(50));
    assert_eq!(world.until_served_by(|node| node == 0), Duration::ZERO);
    assert_eq!(reason(&world.status("partner"), 1), "GatewayLost");
}

#[test]
fn the_256th_address_is_refused_and_the_others_keep_their_numbers() {
    let mut world = World::new();
    world.take(Step::Pass(3));
    (0..16).for_each(|at| world.create(&format!("many{at:02}"), json!(vec![json!({"className": "lan"}); 16])));
    world.take(Step::Pass(3));
    let statuses: Vec<_> = world.server.all(Kind::EgressPolicy).map(|it| it["status"].clone()).collect();
    let mut numbers: Vec<_> = statuses
        .iter()
        .flat_map(|it| it["addresses"].as_array().unwrap())
        .map(|it| it["number"].as_u64().unwrap())
        .collect();
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(1..=255));
    assert_eq!(world.status("partner")["addresses"][0]["number"], 1);
    assert_eq!(reason(&world.status("many15"), 0), "TooManyAddresses");
}

fn step() -> impl Strategy<Value = Step> {
    let link = prop_oneof![3 => Just(Link::Up), 1 => Just(Link::Down), 1 => Just(Link::Mute), 1 => Just(Link::HiddenFromTheController)];
    prop_oneof![
        6 => (1..16_u8).prop_map(Step::Pass),
        4 => (0..3_usize, link).prop_map(|(node, link)| Step::Set(node, link)),
        2 => (0..3_usize, any::<bool>()).prop_map(|(node, is_cordoned)| Step::Cordon(node, is_cordoned)),
        1 => Just(Step::Crash),
        1 => Just(Step::Release),
        1 => Just(Step::Recreate),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..berth_proto::seeded() })]

    #[test]
    fn no_two_nodes_ever_serve_an_address_and_one_does_once_the_faults_end(steps in proptest::collection::vec(step(), 1..40)) {
        let mut world = World::new();
        steps.into_iter().for_each(|step| world.take(step));
        world.links = [Link::Up; 3];
        world.take(Step::Pass(40));
        prop_assert_eq!(world.until_served_by(|_| true), Duration::ZERO);
        let status = world.status("partner");
        prop_assert_eq!(reason(&status, 1), "InSync");
    }
}
