//! A cluster whose pods, labels and policies change at random, for tests that hold the rules to the verdicts.

use std::{collections::BTreeMap, net::IpAddr};

use berth_proto::network_policy::Direction;
use fastrand::Rng;
use ipnet::IpNet;
use serde_json::{Value, json};

use super::{
    ContainerPort, Delta, Enforcer, Flow, KnownNode, KnownPod, Labels, Needs, Owner, Profile, Protocol, Subject,
    spec::{ClusterNetworkPolicySpec, NetworkPolicySpec},
};

/// The ports that policies name and flows use.
const PORTS: [u16; 6] = [80, 81, 82, 83, 443, 65535];
const NAMESPACES: [&str; 3] = ["red", "green", "blue"];
const KEYS: [&str; 2] = ["app", "tier"];
const VALUES: [&str; 3] = ["a", "b", "c"];
const PORT_NAMES: [&str; 2] = ["web", "dns"];

pub struct RandomCluster {
    pub enforcer: Enforcer,
    rng: Rng,
    /// The veth and the addresses of each pod of the node, with its profile.
    local: Vec<(String, Vec<IpAddr>, Profile)>,
    /// The addresses of other hosts. Each host is at times a pod, a node or neither.
    remote: Vec<Vec<IpAddr>>,
}

impl RandomCluster {
    pub fn new(seed: u64, local: Vec<(String, Vec<IpAddr>)>, remote: Vec<Vec<IpAddr>>) -> Self {
        let local = local.into_iter().map(|(veth, addresses)| (veth, addresses, Profile::default())).collect();
        let mut cluster = Self { enforcer: Enforcer::default(), rng: Rng::with_seed(seed), local, remote };
        (0..cluster.local.len()).for_each(|at| cluster.relabel_local(at));
        cluster.enforcer.start_afresh();
        cluster
    }

    /// Changes a few things, and returns what the kernel must change for them.
    pub fn change(&mut self) -> Delta {
        (0..self.rng.usize(1..5)).for_each(|_| self.change_one());
        for (veth, addresses, profile) in &self.local {
            self.enforcer.assign(veth, Subject::Known { profile, addresses }, Needs { pods: true, nodes: true });
        }
        self.enforcer.take_delta()
    }

    /// A flow that has a pod of the node at one end or both.
    pub fn flow(&mut self) -> Flow {
        let (at, family) = (self.rng.usize(..self.local.len()), self.rng.usize(..2));
        let locals = self.local.iter().enumerate().filter(|(other, _)| *other != at).map(|(_, it)| &it.1);
        let others: Vec<_> = locals.chain(&self.remote).collect();
        let mut ends = [self.local[at].1[family], others[self.rng.usize(..others.len())][family]];
        self.rng.shuffle(&mut ends);
        let port = (self.rng.u8(..8) > 0).then(|| (self.pick(Protocol::ALL), self.pick(PORTS)));
        Flow { source: ends[0], destination: ends[1], port }
    }

    /// The direction in which this node denies the flow, if it does.
    pub fn denial(&self, flow: Flow) -> Option<Direction> {
        [Direction::Egress, Direction::Ingress].into_iter().find(|direction| {
            let subject = direction.pick(flow.destination, flow.source);
            let judge = || self.enforcer.policies.judge(self.enforcer.directory(), flow, *direction);
            self.veth(subject).is_some() && judge().is_some_and(|decision| !decision.is_allowed)
        })
    }

    pub fn veth(&self, address: IpAddr) -> Option<&str> {
        self.local.iter().find(|(_, addresses, _)| addresses.contains(&address)).map(|(veth, ..)| veth.as_str())
    }

    fn pick<T, const N: usize>(&mut self, all: [T; N]) -> T {
        self.rng.choice(all).expect("there is a choice")
    }

    fn several<T>(&mut self, counts: std::ops::Range<usize>, mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.rng.usize(counts)).map(|_| make(self)).collect()
    }

    fn change_one(&mut self) {
        let (namespace, name, exists) = (self.pick(NAMESPACES), self.pick(["one", "two"]), self.rng.u8(..4) > 0);
        match self.rng.u8(..12) {
            0..3 => {
                let spec = serde_json::from_value::<NetworkPolicySpec>(self.network_policy()).expect("a valid spec");
                self.enforcer.policies.set(namespace, name, exists.then(|| spec.read(namespace, name)));
            }
            3..5 => {
                let spec =
                    serde_json::from_value::<ClusterNetworkPolicySpec>(self.cluster_policy()).expect("a valid spec");
                let name = format!("{namespace}-{name}");
                self.enforcer.policies.set("", &name, (exists && self.rng.bool()).then(|| spec.read(&name)));
            }
            5..7 => {
                let labels = self.labels();
                self.enforcer.set_namespace(namespace, exists.then_some(labels));
            }
            7 => {
                let at = self.rng.usize(..self.local.len());
                self.relabel_local(at);
            }
            8 => {
                let node = KnownNode { labels: self.labels(), addresses: self.host() };
                self.enforcer.set_node(name, exists.then_some(node));
            }
            // There are more names than hosts, so some pods show the same address.
            _ => {
                let (name, addresses) =
                    (format!("pod/{}", self.rng.usize(..self.remote.len() + 2)), self.host().into());
                let pod = KnownPod {
                    name: name.as_str().into(),
                    profile: self.profile().into(),
                    addresses,
                    since: self.rng.u32(..3),
                };
                self.enforcer.set_pod(&name, exists.then_some(pod));
            }
        }
    }

    fn host(&mut self) -> Vec<IpAddr> {
        self.remote[self.rng.usize(..self.remote.len())].clone()
    }

    fn relabel_local(&mut self, at: usize) {
        self.local[at].2 = self.profile();
        let (veth, addresses, profile) = &self.local[at];
        let pod =
            KnownPod { name: veth.as_str().into(), profile: profile.clone().into(), addresses: [].into(), since: 0 };
        addresses.iter().for_each(|address| self.enforcer.set_local(*address, Some(Owner::Pod(pod.clone().into()))));
    }

    fn label_map(&mut self, counts: std::ops::Range<usize>) -> BTreeMap<String, String> {
        self.several(counts, |it| (it.pick(KEYS).into(), it.pick(VALUES).into())).into_iter().collect()
    }

    fn labels(&mut self) -> Labels {
        Labels::new(Some(&self.label_map(0..4)))
    }

    fn profile(&mut self) -> Profile {
        let ports = self.several(0..4, |it| ContainerPort {
            name: it.pick(PORT_NAMES).into(),
            protocol: it.pick(Protocol::ALL),
            number: it.pick(PORTS),
        });
        Profile { namespace: self.pick(NAMESPACES).into(), labels: self.labels(), ports: ports.into() }
    }

    fn selector(&mut self) -> Value {
        let (operator, values) =
            (self.pick(["In", "NotIn", "Exists", "DoesNotExist"]), self.several(1..3, |it| it.pick(VALUES)));
        match self.rng.u8(..3) {
            0 => json!({}),
            1 => json!({"matchLabels": self.label_map(1..3)}),
            _ => json!({"matchExpressions": [{"key": self.pick(KEYS), "operator": operator, "values": values}]}),
        }
    }

    /// A prefix around some host, with its host bits set.
    fn cidr(&mut self) -> String {
        let hosts: Vec<_> = self.local.iter().map(|it| &it.1).chain(&self.remote).flatten().copied().collect();
        let host = IpNet::from(hosts[self.rng.usize(..hosts.len())]);
        format!("{}/{}", host.addr(), host.max_prefix_len().saturating_sub(self.pick([0, 0, 1, 2, 8, 128])))
    }

    fn two_ports(&mut self) -> [u16; 2] {
        let [a, b] = [self.pick(PORTS), self.pick(PORTS)];
        [a.min(b), a.max(b)]
    }

    /// Now and then there are enough rules for their sets to be merged.
    fn rules(&mut self, make: impl FnMut(&mut Self) -> Value) -> Vec<Value> {
        let most = self.pick([3, 3, 3, 24]);
        self.several(0..most, make)
    }

    fn network_policy(&mut self) -> Value {
        let peer = |it: &mut Self| match it.rng.u8(..5) {
            0 | 1 => json!({"podSelector": it.selector()}),
            2 => json!({"namespaceSelector": it.selector()}),
            3 => json!({"namespaceSelector": it.selector(), "podSelector": it.selector()}),
            _ => json!({"ipBlock": {"cidr": it.cidr(), "except": it.several(0..3, Self::cidr)}}),
        };
        let port = |it: &mut Self| {
            let (protocol, [first, last]) = (it.pick(["TCP", "UDP", "SCTP"]), it.two_ports());
            match it.rng.u8(..8) {
                0 => json!({"protocol": protocol}),
                1 => json!({"protocol": protocol, "port": first, "endPort": last}),
                2 | 3 => json!({"protocol": protocol, "port": it.pick(PORT_NAMES)}),
                4 => json!({"port": first}),
                _ => json!({"protocol": protocol, "port": last}),
            }
        };
        let [ingress, egress] = ["from", "to"].map(|key| {
            self.rules(|it| {
                let least = usize::from(it.rng.u8(..8) > 0);
                json!({key: it.several(least..4, peer), "ports": it.several(least..4, port)})
            })
        });
        let types = self.pick([&["Ingress"][..], &["Egress"], &["Ingress", "Egress"]]);
        json!({"podSelector": self.selector(), "policyTypes": types, "ingress": ingress, "egress": egress})
    }

    fn cluster_policy(&mut self) -> Value {
        let pods = |it: &mut Self| match it.rng.bool() {
            true => json!({"namespaces": it.selector()}),
            false => json!({"pods": {"namespaceSelector": it.selector(), "podSelector": it.selector()}}),
        };
        let destination = |it: &mut Self| match it.rng.u8(..60) {
            0 => json!({"domainNames": ["example.com"]}),
            1..12 => json!({"nodes": it.selector()}),
            12..35 => json!({"networks": it.several(1..3, Self::cidr)}),
            _ => pods(it),
        };
        let protocol = |it: &mut Self| {
            let (protocol, [start, end]) = (it.pick(Protocol::ALL).name(), it.two_ports());
            match it.rng.u8(..5) {
                0 => json!({"destinationNamedPort": it.pick(PORT_NAMES)}),
                1 => json!({protocol: {"destinationPort": {"range": {"start": start, "end": end}}}}),
                _ => json!({protocol: {"destinationPort": {"number": end}}}),
            }
        };
        let [ingress, egress] = ["from", "to"].map(|key| {
            let mut action = "Deny";
            self.rules(|it| {
                action = if it.rng.u8(..3) == 0 { it.pick(["Accept", "Deny", "Pass"]) } else { action };
                let peers = it.several(1..3, |it| if key == "from" { pods(it) } else { destination(it) });
                json!({"action": action, key: peers, "protocols": it.several(0..4, protocol)})
            })
        });
        let (tier, priority) = (self.pick(["Admin", "Baseline"]), self.rng.u8(..2));
        json!({"tier": tier, "priority": priority, "subject": pods(self), "ingress": ingress, "egress": egress})
    }
}
