//! After ADD, the inside of a pod belongs to the pod.

use std::net::{Ipv6Addr, SocketAddrV6, UdpSocket};

use berth_tests::chaos::{assert_connected, assert_reaches, repairs};
use berth_tests::lab::{Agent, Capture, Family, Netns, Node, Pod, reach, released, wait_for};
use nix::net::if_::if_nametoindex;
use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};

use crate::ask;

const INSIDE: &str = "ip -o link show up | cut -d: -f2; ip -o address show eth0; ip route; ip -6 route show dev eth0";

struct World {
    agent: Agent,
    pod: Pod,
    node: Node,
}

impl World {
    fn new() -> Self {
        let node = Node::new();
        let agent = node.agent().start();
        let pod = node.add_pod();
        agent.wait_hooked(&pod);
        Self { agent, pod, node }
    }

    fn nodes_side(&self) -> (Value, Value, String) {
        let status = self.agent.status();
        let routes = self.node.sh("ip route show table all | sed 's/ linkdown//; s/ *$//' | sort");
        (status["conditions"].clone(), status["repairs"].clone(), routes)
    }

    /// Runs `script` in the pod, and requires that berth neither undoes it nor minds it, even at a restart.
    #[track_caller]
    fn leaves_alone(&mut self, script: &str) {
        let before = self.nodes_side();
        self.pod.sh(script);
        // CHECK and a start each compare the whole attachment before they answer.
        self.node.cni("CHECK", &self.pod).run().ok();
        let inside = self.pod.sh(INSIDE);
        assert_eq!(self.nodes_side(), before, "after {script}");
        self.agent.restart();
        assert_eq!((self.pod.sh(INSIDE), &self.agent.status()["repairs"]), (inside, &json!({})), "after {script}");
    }

    fn explain(&self) -> String {
        ask(&self.node, &format!("explain default/{} 203.0.113.1", self.pod.name)).to_string()
    }

    /// The causes of the doctor's findings, which must all be warnings.
    fn warnings(&self) -> String {
        let report = ask(&self.node, "doctor");
        let findings = report["findings"].as_array().unwrap();
        assert!(findings.iter().all(|it| it["check"] == "pods" && it["severity"] == "warning"), "{report:#}");
        findings.iter().map(|finding| finding["cause"].to_string()).collect()
    }
}

#[test]
fn a_deleted_default_route_stays_deleted_and_the_gateway_takes_other_routes() {
    let mut world = World::new();
    world.leaves_alone("ip route del default; ip -6 route del default");
    assert_eq!(world.pod.sh("ip route show default; ip -6 route show default"), "");
    assert!(world.explain().contains("has no route to 203.0.113.1"), "{}", world.explain());
    assert!(world.warnings().contains("has no IPv6 default route"));

    world.leaves_alone("ip route add 203.0.113.1 via 169.254.1.1; ip route add 2001:db8:ffff::1 via fe80::1 dev eth0");
    for family in Family::BOTH {
        assert_eq!(assert_reaches(&world.pod, &world.node.outside, family.masqueraded()), world.node.ip(family));
    }
    world.leaves_alone(
        "ip route del 203.0.113.1; ip tuntap add tun0 mode tun; ip link set tun0 up; ip route add default dev tun0",
    );
    assert!(world.explain().contains("leaves by tun0 inside the pod"), "{}", world.explain());
}

#[test]
fn an_address_that_is_taken_off_stays_off_and_its_packets_still_arrive() {
    let mut world = World::new();
    world.leaves_alone("ip address flush dev eth0");
    assert_eq!(world.pod.sh("ip -o address show dev eth0"), "");
    assert!(world.explain().contains("gVisor") && world.warnings().contains("off eth0"));
    let World { node, pod, .. } = &world;
    for family in Family::BOTH {
        let neighbours = format!("{}/neigh/{}", family.pick("ipv4", "ipv6"), pod.host_interface());
        // This hurries the probes, which nothing answers.
        node.set_sysctl(&format!("{neighbours}/retrans_time_ms"), "10");
        let socket = node.outside.enter(|| UdpSocket::bind((family.unspecified(), 0))).unwrap();
        let send = |payload: &[u8]| socket.send_to(payload, (pod.ip(family), 9)).unwrap();
        let arrived = || pod.json("ip -s -j link show eth0")[0]["stats64"]["rx"]["packets"].as_u64().unwrap();
        let mut without_probes = arrived();
        wait_for("the node to give up on its entry several times", || {
            send(b"early");
            without_probes += 1;
            arrived() > without_probes + 100
        });
        node.set_sysctl(&format!("{neighbours}/retrans_time_ms"), "1000");
        wait_for("an entry", || node.sh(&format!("ip neighbour show {}", pod.ip(family))).contains("lladdr"));
        let mut arrivals = Capture::start(pod, "eth0");
        send(b"late");
        arrivals.wait_packet("the packet", |packet| packet.bytes.ends_with(b"late"));
    }
}

#[test]
fn a_guest_behind_a_bridge_finds_the_gateway_and_is_found() {
    let (mut world, guest) = (World::new(), Netns::new());
    // Stricter than kube-proxy's strictARP.
    world.node.sh("cd /proc/sys/net/ipv4/conf/all; echo 2 > arp_ignore; echo 2 > arp_announce");
    guest.set_sysctl("ipv6/conf/default/accept_dad", "0");
    world.pod.set_sysctl("ipv6/conf/default/disable_ipv6", "1");
    world.leaves_alone(&format!(
        "ip address flush dev eth0; ip link add br0 up type bridge mcast_snooping 0; ip link set eth0 master br0
         ip link add tap0 master br0 up type veth peer name nic netns {}",
        guest.name()
    ));
    let [v4, v6] = Family::BOTH.map(|family| world.pod.ip(family));
    guest.ip_batch(&format!(
        "link set nic up\naddress add {v4}/32 dev nic\naddress add {v6}/128 dev nic
         route add 169.254.1.1 dev nic\nroute add default via 169.254.1.1\nroute add ::/0 via fe80::1 dev nic"
    ));
    for family in Family::BOTH {
        assert_eq!(reach(&guest, &world.node.outside, family.masqueraded()), world.node.ip(family));
        reach(&world.node.outside, &guest, world.pod.ip(family));
    }
    // A router that is checked on is asked from the link-local address.
    guest.sh(&format!(
        "ip address del {v6}/128 dev nic; ip neighbour flush dev nic; ip neighbour add fe80::1 dev nic use"
    ));
    wait_for("the gateway's answer", || guest.sh("ip neighbour show fe80::1").contains("lladdr"));
}

#[test]
fn the_node_still_calls_a_pod_from_its_own_address() {
    let World { node, pod, agent: _agent } = World::new();
    for family in Family::BOTH {
        assert_eq!(assert_reaches(&node, &pod, pod.ip(family)), node.ip(family));
    }
}

#[test]
fn a_changed_mac_is_followed_with_no_agent_and_in_a_pod_of_the_last_release() {
    let node = Node::new();
    let agent = node.agent().program(released("berth")).start();
    let old = node.add_pod_with(|call| call.program(released("berth-cni")));
    drop(agent);
    let mut agent = node.agent().start();
    let pods = [old, node.add_pod()];
    pods.iter().for_each(|pod| assert_connected(&node, pod));
    agent.terminate();
    for (pod, mac) in pods.iter().zip(["02:00:00:00:00:77", "02:00:00:00:00:78"]) {
        pod.ip_batch(&format!("link set eth0 address {mac}"));
    }
    for pod in &pods {
        // Inwards first, so that the pod has sent nothing that gives its MAC away.
        Family::BOTH.into_iter().for_each(|family| _ = reach(&node.outside, pod, pod.ip(family)));
        assert_connected(&node, pod);
    }
}

#[test]
fn a_pod_that_keeps_taking_its_link_down_affects_itself_alone() {
    let mut world = World::new();
    let bystander = world.node.add_pod();
    world.agent.wait_hooked(&bystander);
    world.node.sh("cd /proc/sys/net; printf 1 | tee ipv[46]/conf/all/ignore_routes_with_linkdown");
    let before = world.nodes_side();
    for state in ["down", "up"].repeat(14) {
        world.pod.ip_batch(&format!("link set eth0 {state}"));
        world.node.cni("CHECK", &world.pod).run().ok();
    }
    assert_eq!(world.nodes_side(), before);
    world.node.sh("cd /proc/sys/net; printf 0 | tee ipv[46]/conf/all/ignore_routes_with_linkdown");
    world.leaves_alone("ip link set eth0 down");
    assert!(world.explain().contains("eth0 is down inside") && world.warnings().contains("eth0 is down inside"));
    assert_connected(&world.node, &bystander);
}

#[test]
fn the_agent_hears_nothing_of_a_pods_routes() {
    let mut world = World::new();
    let routes: String = (0..50_000).map(|n| format!("route add 172.16.{}.{} dev eth0\n", n >> 8, n & 255)).collect();
    // Had they gone to the agent's queue, it would have overflowed.
    world.agent.signal(nix::sys::signal::Signal::SIGSTOP);
    world.pod.ip_batch(&routes);
    world.agent.signal(nix::sys::signal::Signal::SIGCONT);
    // This repair shows that the agent has read all that came before it.
    world.node.ip_batch(&format!("route del {}", world.pod.ip(Family::V4)));
    let status = world.agent.wait_status("the repair", |status| repairs(status, "route") > 0);
    assert_eq!(status["repairs"], json!({"route": 1}));
    assert_connected(&world.node, &world.node.add_pod());
}

#[test]
fn a_pod_cannot_pin_entries_in_the_nodes_neighbour_table() {
    let World { node, pod, agent: _agent } = World::new();
    node.set_sysctl(&format!("ipv6/neigh/{}/retrans_time_ms", pod.host_interface()), "10");
    pod.sh(
        "for n in $(seq 40); do
           ip address add fe80::a:$n/64 dev eth0 nodad; ip neighbour replace fe80::1 dev eth0 lladdr 2:0:0:0:0:0 nud none
           ip neighbour replace fe80::1 dev eth0 use; ip address del fe80::a:$n/64 dev eth0
         done",
    );
    let entries = || node.sh("ip -6 neighbour show nud all to fe80::a:0/112");
    assert!(!entries().is_empty(), "no solicitation arrived");
    wait_for("the entries to be free for eviction", || !entries().contains("PROBE") && !entries().contains("DELAY"));
}

#[test]
fn a_pod_cannot_make_itself_the_nodes_router() {
    let node = Node::new();
    node.set_sysctl("ipv6/conf/default/accept_ra", "2");
    let mut agent = node.agent().blocks(&["10.244.1.0/24"]).start();
    let pod = node.add_pod();
    agent.terminate();
    node.nft("flush ruleset");
    pod.ip_batch("address add fe80::99/64 dev eth0");
    let (socket, link) =
        pod.enter(|| (Socket::new(Domain::IPV6, Type::RAW, Some(socket2::Protocol::ICMPV6)), if_nametoindex("eth0")));
    let (socket, all_nodes) = (socket.unwrap(), Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1));
    socket.set_multicast_hops_v6(255).unwrap();
    // A router for 1,800 seconds, with no options.
    let advertisement = [134, 0, 0, 0, 64, 0, 7, 8, 0, 0, 0, 0, 0, 0, 0, 0];
    wait_for("the node to receive it", || {
        _ = socket.send_to(&advertisement, &SocketAddrV6::new(all_nodes, 0, 0, link.unwrap()).into());
        node.succeeds("grep -E 'Icmp6InRouterAdvertisements\\s+[1-9]' /proc/net/snmp6")
    });
    assert_eq!(node.sh("ip -6 route show proto ra"), "");
}
