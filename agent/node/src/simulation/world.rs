//! The cluster, its users, and the choice of each step.

use std::time::{Duration, Instant};

use berth_api::names::{DRAIN_POD_CIDRS, IP_RESOURCE, IS_NODE_BLOCK_CLASS};
use berth_controller::testing::{ApiServer, Controller, Kind};
use berth_proto::annotations::CLAIM;
use fastrand::Rng;
use serde_json::json;

use super::{host::Host, kernel::BLOCK_POOL, watches::WATCHED};

const POD_CIDRS: [&str; 2] = ["10.244.0.0/29", "10.244.1.0/29"];
pub const CLAIMS: [&str; 3] = ["a", "b", "c"];
pub const NAMESPACE: &str = "shop";
const MAX_PODS: u8 = 16;

pub struct World {
    pub server: ApiServer,
    pub hosts: [Host; 3],
    controllers: [Controller; 2],
    /// The node that gets most new pods. Blocks follow it around.
    favourite: usize,
    rng: Rng,
    now: Instant,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut server = ApiServer::default();
        let marked = json!({"annotations": {IS_NODE_BLOCK_CLASS: "true"}});
        for (kind, name, object) in [
            (Kind::Class, "blocks", json!({"metadata": marked, "spec": {"ipFamily": "IPv4", "prefixLength": 30}})),
            (Kind::Pool, "blocks", json!({"spec": {"cidr": BLOCK_POOL, "classNames": ["blocks"]}})),
            (Kind::Class, "lan", json!({"spec": {"ipFamily": "IPv4"}})),
            (Kind::Pool, "lan", json!({"spec": {"cidr": "10.0.0.0/29", "classNames": ["lan"]}})),
        ] {
            server.create(&kind.key("", name), object);
        }
        let hosts = ["one", "two", "three"].map(|name| Host { name: name.into(), ..Host::default() });
        let controllers = [(); 2].map(|()| Controller::start(&server));
        let mut world =
            Self { server, hosts, controllers, favourite: 0, rng: Rng::with_seed(seed), now: Instant::now() };
        world.recover();
        world
    }

    pub fn step(&mut self) {
        let tick = Duration::from_micros(self.rng.u64(1..4000));
        self.pass(tick);
        let at = self.rng.usize(..self.hosts.len());
        let have_all_listed = self.hosts.iter().flat_map(|host| &host.agent).all(|it| it.watches.have_listed());
        let (host, server, rng) = (&mut self.hosts[at], &mut self.server, &mut self.rng);
        match rng.u16(..1000) {
            0..4 => self.bring_fault(at),
            4..40 => self.mend(at),
            40..80 => self.act_as_user(at),
            80..140 if host.is_on => {
                host.kubelet.stop_pods(server);
                host.kubelet.start_pod(server, &host.name, rng);
            }
            140..320 => self.step_controller(),
            // A rebooted node that cannot reach the API for a minute trusts its store, as the manual warns.
            320..324 if have_all_listed => {
                self.pass(Duration::from_secs(2));
            }
            _ => host.step(server, rng, self.now),
        }
    }

    fn pass(&mut self, time: Duration) {
        self.now += time;
        self.server.now += time;
    }

    fn bring_fault(&mut self, at: usize) {
        let (host, server, rng) = (&mut self.hosts[at], &mut self.server, &mut self.rng);
        match rng.u8(..20) {
            0..5 => host.crash(),
            5..7 => host.lose_power(rng),
            // Deleting a Node says that its machine is off, and frees what it held.
            7 => {
                host.lose_power(rng);
                server.delete(&Kind::Node.key("", &host.name));
            }
            8 => host.lose_store(),
            9..11 => host.is_cut_off = true,
            11..14 => host.agent.iter_mut().for_each(|agent| agent.watches.disconnect(rng.choice(WATCHED).unwrap())),
            14..17 => host.kernel.tombstones.extend(host.kubelet.give_up(rng).filter(|_| host.is_on)),
            17 => host.lose_sandbox(rng),
            _ => self.controllers[rng.usize(..2)].crash(server),
        }
    }

    fn mend(&mut self, at: usize) {
        let host = &mut self.hosts[at];
        match self.rng.u8(..4) {
            0 => _ = host.late_writes.pop().map(|write| write.arrive(&mut self.server)),
            1 => host.is_cut_off = false,
            _ if host.is_on => host.start_agent(self.now),
            _ => self.power_on(at),
        }
    }

    /// If its Node was deleted, it registers again, perhaps with a podCIDR that another machine has stored.
    fn power_on(&mut self, at: usize) {
        let is_free = |cidr: &&str| self.server.all(Kind::Node).all(|node| node["spec"]["podCIDRs"][0] != *cidr);
        let pod_cidrs: Vec<_> = self.rng.choice(POD_CIDRS).filter(is_free).into_iter().collect();
        self.server.create(&Kind::Node.key("", &self.hosts[at].name), json!({"spec": {"podCIDRs": pod_cidrs}}));
        self.hosts[at].is_on = true;
    }

    fn act_as_user(&mut self, at: usize) {
        let (pod, claim) = (format!("pod-{}", self.rng.u8(..MAX_PODS)), self.rng.choice(CLAIMS).unwrap());
        let node = Kind::Node.key("", &self.hosts[at].name);
        match self.rng.u8(..100) {
            0..36 => self.create_pod(&pod, self.favourite, None),
            36..40 => self.create_pod(&pod, at, None),
            40..56 => self.create_pod(&pod, at, Some(claim)),
            56..60 => self.create_pod(&pod, at, Some("a,b")),
            // As with `--force`: the object goes before its sandbox does.
            60..86 => _ = self.server.delete(&Kind::Pod.key(NAMESPACE, &pod)),
            86..91 => self.delete_pods(|pod| pod["metadata"]["annotations"][CLAIM].is_string()),
            91..93 => {
                self.delete_pods(|pod| pod["spec"]["nodeName"] != node.name.name);
                self.favourite = at;
            }
            93..95 => _ = self.server.delete(&Kind::Claim.key(NAMESPACE, claim)),
            95 => _ = self.server.patch(&node, &json!({"metadata": {"annotations": {DRAIN_POD_CIDRS: "true"}}})),
            _ => self.create_claims(),
        }
    }

    fn create_claims(&mut self) {
        for name in CLAIMS {
            self.server.create(&Kind::Claim.key(NAMESPACE, name), json!({"spec": {"className": "lan"}}));
        }
    }

    pub fn create_pod(&mut self, name: &str, at: usize, claims: Option<&str>) {
        let (annotations, request) = claims.map_or((json!({}), "1"), |claims| (json!({CLAIM: claims}), "0"));
        let containers = json!([{"resources": {"requests": {IP_RESOURCE: request}}}]);
        let spec = json!({"nodeName": self.hosts[at].name, "containers": containers});
        self.server
            .create(&Kind::Pod.key(NAMESPACE, name), json!({"metadata": {"annotations": annotations}, "spec": spec}));
    }

    pub fn delete_pods(&mut self, is_chosen: impl Fn(&serde_json::Value) -> bool) {
        let chosen = self.server.all(Kind::Pod).filter(|pod| is_chosen(pod));
        for key in chosen.map(|pod| Kind::Pod.key(NAMESPACE, &pod.name.name)).collect::<Vec<_>>() {
            self.server.delete(&key);
        }
    }

    fn step_controller(&mut self) {
        let controller = &mut self.controllers[self.rng.usize(..2)];
        match self.rng.u8(..10) {
            0..3 => {
                let kinds =
                    [Kind::Claim, Kind::Claim, Kind::Allocation, Kind::Mirror, Kind::Node, Kind::Pod, Kind::Pool];
                controller.watch(&self.server, self.rng.choice(kinds).unwrap(), self.rng.usize(1..40));
            }
            3 if self.rng.bool() => controller.catch_up(&self.server),
            _ if controller.pending() == 0 => controller.plan(self.server.now),
            _ => controller.advance(&mut self.server, self.rng.usize(..)),
        }
    }

    /// Ends every fault, and lets the cluster come to rest.
    pub fn recover(&mut self) {
        self.create_claims();
        for at in 0..self.hosts.len() {
            self.power_on(at);
            let host = &mut self.hosts[at];
            host.is_cut_off = false;
            host.start_agent(self.now);
            host.late_writes.drain(..).for_each(|write| _ = write.arrive(&mut self.server));
        }
        self.run_calmly(false);
    }

    /// Runs without faults for longer than any timeout. With `starts_pods`, each waiting pod gets a try.
    pub fn run_calmly(&mut self, starts_pods: bool) {
        for round in 0..30 {
            self.pass(Duration::from_millis(500));
            for host in &mut self.hosts {
                host.kubelet.stop_pods(&self.server);
                if starts_pods && round < 10 {
                    host.kubelet.start_pod(&self.server, &host.name, &mut self.rng);
                }
                host.catch_up(&mut self.server, &mut self.rng, self.now);
            }
            let now = self.server.now;
            self.controllers.iter_mut().for_each(|controller| _ = controller.settle(&mut self.server, now));
        }
    }
}
