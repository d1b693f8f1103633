//! Three nodes in one setting. Each has a backend pod, a hostNetwork backend and Services for both.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use berth_tests::cluster::{
    self, ControlPlane, Daemon, MadeUpNode, POD_RANGES, Rig, claiming, kubernetes, manifest, pod_on,
};
use berth_tests::lab::{Agent, Call, Echo, Family, Launch, Netns, Node, POLICY, Pod, Run, binary, wait_reached};
use serde_json::{Value, json};

use crate::setting::{Host, Setting, Transport};

pub const NODES: [usize; 3] = [0, 1, 2];
/// Every backend's.
pub const PORT: u16 = 8080;
pub const HOST_PORT: u16 = 8081;
const CLAIMS: &str = "four,six";

/// What a Service leads to, on the node with this index.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Backend {
    Pod(usize),
    HostNetwork(usize),
}

impl Backend {
    pub fn all() -> impl Iterator<Item = Self> {
        NODES.map(Self::Pod).into_iter().chain(NODES.map(Self::HostNetwork))
    }

    pub fn node(self) -> usize {
        let (Self::Pod(node) | Self::HostNetwork(node)) = self;
        node
    }

    pub fn ip(self, family: Family) -> IpAddr {
        let number = self.node() + 1;
        match self {
            Self::Pod(_) => family.address(&format!("10.244.{number}.5"), &format!("fd00:244:{number}::5")),
            Self::HostNetwork(node) => on_lan(family, 11 + node),
        }
    }

    /// Of its Service with `externalTrafficPolicy: Local`, or of the other.
    fn service_number(self, is_local: bool) -> u16 {
        10 + 10 * u16::from(is_local) + Self::all().position(|it| it == self).unwrap() as u16
    }

    pub fn cluster_ip(self, is_local: bool, family: Family) -> SocketAddr {
        let number = self.service_number(is_local);
        SocketAddr::new(family.address(&format!("10.96.0.{number}"), &format!("fd00:96::{number}")), 80)
    }

    pub fn node_port(self, is_local: bool) -> u16 {
        30_000 + self.service_number(is_local)
    }

    fn expose(self, api: &ControlPlane, is_local: bool) {
        let name = format!("service{}", self.service_number(is_local));
        let ports = |more: Value| {
            ["TCP", "UDP"].map(|protocol| {
                let mut port = more.clone();
                (port["name"], port["protocol"]) = (protocol.to_lowercase().into(), protocol.into());
                port
            })
        };
        let spec = json!({
            "type": "NodePort", "externalTrafficPolicy": if is_local { "Local" } else { "Cluster" },
            "ipFamilyPolicy": "RequireDualStack", "clusterIPs": Family::BOTH.map(|it| self.cluster_ip(is_local, it).ip()),
            "clusterIP": self.cluster_ip(is_local, Family::V4).ip(),
            "ports": ports(json!({"port": 80, "targetPort": PORT, "nodePort": self.node_port(is_local)})),
        });
        api.create("/api/v1/namespaces/default/services", &json!({"metadata": {"name": name}, "spec": spec}));
        for family in Family::BOTH {
            let slice = json!({
                "metadata": {"name": format!("{name}-{}", family.nft()), "labels": {"kubernetes.io/service-name": name}},
                "addressType": family.pick("IPv4", "IPv6"), "ports": ports(json!({"port": PORT})),
                "endpoints": [{"addresses": [self.ip(family)], "nodeName": node_name(self.node())}],
            });
            api.create("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices", &slice);
        }
    }
}

fn node_name(node: usize) -> String {
    format!("node{}", node + 1)
}

fn on_lan(family: Family, host: usize) -> IpAddr {
    family.address(&format!("192.0.2.{host}"), &format!("2001:db8::{host}"))
}

/// With [`Host::ExtraAddresses`]: the second address that the Node lists.
pub fn listed_address(node: usize, family: Family) -> IpAddr {
    on_lan(family, 111 + node)
}

/// With [`Host::ExtraAddresses`]: an address that only the router knows of.
pub fn unlisted_address(node: usize, family: Family) -> IpAddr {
    family.address(&format!("198.18.0.{}", node + 1), &format!("2001:db8:18::{}", node + 1))
}

/// The API server and its objects, which outlast sites.
pub struct Cluster {
    proxy_kubeconfig: PathBuf,
    pub api: Rig,
}

impl Cluster {
    pub fn start() -> Self {
        Self::start_with(&manifest("berth.yaml"))
    }

    pub fn start_with(manifest: &Path) -> Self {
        let api = Rig::start_with(manifest).with_controller();
        let nodes = [1, 2, 3].map(|number| Node::joining(&api.host.outside, number, |_| {}));
        api.set_masquerade_config(POLICY);
        NODES.into_iter().for_each(|index| MadeUpNode::of(&node_name(index), &nodes[index]).create(&api));
        nodes.iter().for_each(Node::unplug);
        Backend::all()
            .for_each(|backend| [false, true].into_iter().for_each(|is_local| backend.expose(&api, is_local)));
        api.create("/api/v1/namespaces/kube-system/serviceaccounts", &json!({"metadata": {"name": "proxy"}}));
        api.kubectl(
            "create clusterrolebinding proxy --clusterrole system:node-proxier --serviceaccount kube-system:proxy",
        )
        .run();
        let outside = &api.host.outside;
        outside.set_sysctl("ipv4/conf/all/send_redirects", "0");
        outside.set_sysctl("ipv4/conf/lan/send_redirects", "0");
        for (name, family) in CLAIMS.split(',').zip(Family::BOTH) {
            let pool = family.pick("10.244.200.0/24", "fd00:244:200::/112");
            api.add_class(name, pool, json!({}));
            api.add_claim(name, &json!({"className": name}));
            // The first node takes these in, and the second holds the claims.
            let (first, services) = (on_lan(family, 11), family.pick("10.96.0.0/16", "fd00:96::/112"));
            outside.ip_batch(&format!("route add {pool} via {first}\nroute add {services} via {first}"));
            for node in NODES {
                outside.ip_batch(&format!(
                    "route add {} via {}",
                    unlisted_address(node, family),
                    on_lan(family, 11 + node)
                ));
            }
        }
        let mut claimant = claiming(pod_on("claimant", "node2"), CLAIMS);
        claimant["spec"]["nodeName"] = "node2".into();
        api.create_pod(&claimant);
        Self { proxy_kubeconfig: api.account_kubeconfig("proxy"), api }
    }

    fn lay_network(&self, transport: Transport) {
        let [pods4, pods6] = POD_RANGES;
        let [nodes4, nodes6] = ["192.0.2.11-192.0.2.13", "2001:db8::11-2001:db8::13"];
        let outside = &self.api.host.outside;
        outside.nft("flush ruleset");
        if matches!(transport, Transport::Tunnelled | Transport::Routed) {
            outside.nft(&format!(
                "table bridge cloud {{ chain ports {{
                   type filter hook prerouting priority -300
                   ip daddr {pods4} drop; ip saddr {pods4} ip daddr 192.0.2.2-192.0.2.254 drop
                   ip6 daddr {pods6} drop; ip6 saddr {pods6} ip6 daddr 2001:db8::2-2001:db8::ffff drop
                 }}; }}"
            ));
        }
        if transport == Transport::Routed {
            outside.nft(&format!(
                "table inet firewall {{ chain between {{
                   type filter hook forward priority 0
                   meta l4proto tcp ct state invalid ip saddr {nodes4} ip daddr {nodes4} drop
                   meta l4proto tcp ct state invalid ip6 saddr {nodes6} ip6 daddr {nodes6} drop
                 }}; }}"
            ));
        }
    }

    fn make_node(&self, setting: &Setting, index: usize) -> cluster::Host {
        let node = Node::joining(&self.api.host.outside, index as u8 + 1, |netns| {
            netns.set_sysctl("ipv4/conf/all/rp_filter", &setting.rp_filter.to_string());
            if setting.host == Host::SeveralInterfaces {
                netns.ip_batch(
                    "link add nat0 up type veth peer name beyond\nlink set beyond up
                     address add 10.0.2.15/24 dev nat0\naddress add 2001:db8:0:2::15/64 dev nat0",
                );
            }
        });
        let mut addresses = Family::BOTH.map(|family| node.ip(family)).to_vec();
        for family in Family::BOTH {
            let (own, gateway, length) = (node.ip(family), family.gateway(), family.pick(24, 64));
            let default = format!("route replace {}/0 via", family.unspecified());
            if setting.host == Host::ExtraAddresses {
                let [first, listed] = [on_lan(family, 211 + index), listed_address(index, family)];
                node.ip_batch(&format!("address del {own}/{length} dev eth0"));
                for (address, route) in [(first, ""), (own, "noprefixroute"), (listed, "noprefixroute")] {
                    node.ip_batch(&format!("address add {address}/{length} dev eth0 {route}"));
                }
                node.ip_batch(&format!("address add {} dev lo\n{default} {gateway}", unlisted_address(index, family)));
                addresses.push(listed);
            }
            if setting.transport == Transport::Routed {
                let lan = family.pick("192.0.2.0/24", "2001:db8::/64");
                node.ip_batch(&format!("route del {lan}\nroute add {gateway} dev eth0\nroute add {lan} via {gateway}"));
            }
            if setting.host == Host::SeveralInterfaces {
                node.ip_batch(&format!("{default} {}", family.pick("10.0.2.2", "2001:db8:0:2::2")));
            }
        }
        let listed: Vec<Value> = addresses.iter().map(|it| json!({"type": "InternalIP", "address": it})).collect();
        let status = format!("{}/status", cluster::node_path(&node_name(index)));
        self.api.merge(&status, &json!({"status": {"addresses": listed}}));
        cluster::Host::boot(&node_name(index), node)
    }
}

/// A node with an agent, a real kube-proxy and the servers that paths lead to. It lasts for one setting.
pub struct ProxiedNode {
    _servers: Vec<Echo>,
    _proxy: Daemon,
    pub agent: Agent,
    pub backend: Pod,
    pub host: cluster::Host,
}

pub struct Site<'a> {
    _servers: [Echo; 2],
    /// On the first node.
    pub client: Pod,
    /// On the second node.
    pub claimant: Pod,
    pub members: [ProxiedNode; 3],
    pub setting: Setting,
    cluster: &'a Cluster,
}

fn serve(netns: &Netns, address: impl Fn(Family) -> IpAddr) -> [Echo; 2] {
    Family::BOTH.map(|family| Echo::start_on(netns, SocketAddr::new(address(family), PORT)))
}

impl<'a> Site<'a> {
    pub fn new(cluster: &'a Cluster, setting: Setting) -> Self {
        Self::of_release(cluster, setting, binary)
    }

    /// `release` finds the binaries.
    pub fn of_release(cluster: &'a Cluster, setting: Setting, release: fn(&str) -> PathBuf) -> Self {
        cluster.lay_network(setting.transport);
        let hosts = NODES.map(|index| (index, cluster.make_node(&setting, index)));
        cluster.api.host.ip_batch("neighbour flush dev eth0");
        let started = hosts.map(|(index, host)| {
            let arguments = format!(
                "--kubeconfig {} --proxy-mode {} --cluster-cidr {} --conntrack-max-per-core 0 --oom-score-adj 0",
                cluster.proxy_kubeconfig.display(),
                format!("{:?}", setting.proxy).to_lowercase(),
                POD_RANGES.join(",")
            );
            let proxy = host.daemon(kubernetes("kube-proxy"), &arguments);
            let launch = launch(cluster, &setting, &host, index, setting.tunnel(index));
            (index, proxy, launch.program(release("berth")).spawn(), host)
        });
        let add = |host: &Node, pod: Pod, adjust: &dyn Fn(Call) -> Call| {
            let call = adjust(host.cni("ADD", &pod).program(release("berth-cni")));
            Pod { result: call.run_until_decided().ok(), ..pod }
        };
        let members = started.map(|(index, proxy, mut agent, host)| {
            agent.wait_ready();
            let addresses = json!(Family::BOTH.map(|family| Backend::Pod(index).ip(family)));
            let backend = add(&host, Pod::new(), &|call| call.runtime_config("ips", addresses.clone()));
            let ports = ["tcp", "udp"].map(|it| json!({"hostPort": HOST_PORT, "containerPort": PORT, "protocol": it}));
            let portmap = host.cni("ADD", &backend).plugin("portmap").set("prevResult", backend.result.clone());
            portmap.runtime_config("portMappings", json!(ports)).run().ok();
            let mut servers = Vec::from(serve(&backend, |family| backend.ip(family)));
            servers.extend(serve(&host, |family| host.ip(family)));
            if setting.host == Host::ExtraAddresses {
                servers.extend(serve(&host, |family| listed_address(index, family)));
            }
            ProxiedNode { _servers: servers, _proxy: proxy, agent, backend, host }
        });
        let client = add(&members[0].host, Pod::new(), &|call| call);
        let claimant = Pod { name: "claimant".into(), ..Pod::new() };
        let claimant = add(&members[1].host, claimant, &|call| call.annotation("berth.dev/claim", CLAIMS));
        let site =
            Self { _servers: serve(&claimant, |it| claimant.ip(it)), client, claimant, members, setting, cluster };
        if setting.host == Host::PolicyRouting {
            site.route_by_source();
        }
        site.wait_settled();
        site
    }

    /// With no priority, so that the kernel puts the rule ahead of those that berth has made.
    fn route_by_source(&self) {
        for ProxiedNode { host, .. } in &self.members {
            for family in Family::BOTH {
                let (ip, gateway) = (family.pick("ip -4", "ip -6"), family.gateway());
                host.sh(&format!(
                    "{ip} route add default via {gateway} table 125; {ip} rule add from {} table 125",
                    host.ip(family)
                ));
            }
        }
    }

    /// Waits until each node's pod has been answered by every pod and by a Service, and its node's rules are in force.
    pub fn wait_settled(&self) {
        for (index, member) in self.members.iter().enumerate() {
            for family in Family::BOTH {
                let pods =
                    NODES.map(|node| Backend::Pod(node).ip(family)).into_iter().chain([self.claimant.ip(family)]);
                pods.for_each(|pod| _ = wait_reached(&member.backend, SocketAddr::new(pod, PORT)));
                wait_reached(&member.backend, Backend::HostNetwork(index).cluster_ip(false, family));
            }
            member.agent.wait_condition("Programmed", "True", "InSync");
        }
    }

    /// Stops a node's agent, and starts the one that `adjust` describes.
    pub fn replace_agent(&mut self, index: usize, tunnel: &str, adjust: impl FnOnce(Launch) -> Launch) {
        let ProxiedNode { agent, host, .. } = &mut self.members[index];
        agent.terminate();
        *agent = adjust(launch(self.cluster, &self.setting, host, index, tunnel)).start();
        agent.wait_status("both peers", |status| {
            ["direct", "tunnelled"].map(|kind| status["peers"][kind].as_u64()).into_iter().sum::<Option<u64>>()
                == Some(2)
        });
        self.wait_settled();
    }

    pub fn outside(&self) -> &Netns {
        &self.cluster.api.host.outside
    }
}

impl Drop for Site<'_> {
    fn drop(&mut self) {
        self.members.iter().for_each(|member| member.host.unplug());
    }
}

fn launch(cluster: &Cluster, setting: &Setting, node: &Node, index: usize, tunnel: &str) -> Launch {
    let fast_path = if setting.fast_path { "on" } else { "off" };
    cluster.api.agent(node, &node_name(index)).args(["--tunnel", tunnel, "--fast-path", fast_path])
}
