//! The metrics, held against what really happened.

use std::net::UdpSocket;

use aya::maps::{Map, MapData, PerCpuArray, PerCpuValues};
use berth_tests::lab::{Family, Node, Pair, Pod, Protocol, wait_for, wait_some};

use crate::support::Scrape;

const FAST_SENT: &str = r#"pod_packets_total{direction="sent",path="fast"}"#;

#[test]
fn addresses_calls_conditions_repairs_and_loads_are_counted() {
    let node = Node::new();
    let agent = node.agent().blocks(&["10.244.1.0/30", "fd00:244:1::/64"]).start();
    let pods = [node.add_pod(), node.add_pod()];
    node.cni("ADD", &Pod::new()).run().error(100);
    node.cni("ADD", &pods[0]).run().error(102);
    agent.wait_condition("Allocated", "False", "BlockFull");
    let full = Scrape::of(&agent);
    assert_eq!(full.get(r#"condition{condition="Allocated",reason="BlockFull"}"#), 0.0);
    assert_eq!(full.get(r#"addresses_free{family="IPv4"}"#), 0.0);

    node.del_pod(&pods[1]);
    node.sh(&format!("ip route del {}", pods[0].ip(Family::V4)));
    agent.wait_status("the repair", |status| status["repairs"]["route"] == 1);
    node.write_config("nonMasqueradeCIDRs: [10.0.0.0/8, 172.16.0.0/12, 100.64.0.0/10]");
    agent.wait_status("the policy", |status| status["policy"]["ranges"] == 3);
    node.write_config("nonMasqueradeCIDRs: [nonsense]");
    agent.wait_condition("PolicyValid", "False", "Invalid");
    agent.wait_hooked(&pods[0]);
    let now = Scrape::of(&agent);
    for (series, value) in [
        ("ready", 1.0),
        (r#"condition{condition="Allocated",reason="AddressesFree"}"#, 1.0),
        (r#"condition{condition="PolicyValid",reason="Invalid"}"#, 0.0),
        (r#"addresses_used{family="IPv4"}"#, 1.0),
        (r#"addresses_free{family="IPv4"}"#, 1.0),
        (r#"addresses_free{family="IPv6"}"#, 2f64.powi(64)),
        ("attachments", 1.0),
        ("attachments_hooked", 1.0),
        (r#"cni_duration_seconds_count{verb="ADD"}"#, 4.0),
        (r#"cni_duration_seconds_count{verb="DEL"}"#, 1.0),
        (r#"cni_errors_total{verb="ADD",reason="full"}"#, 1.0),
        (r#"cni_errors_total{verb="ADD",reason="exists"}"#, 1.0),
        (r#"cni_errors_total{verb="DEL",reason="kernel"}"#, 0.0),
        (r#"repairs_total{kind="route"}"#, 1.0),
        (r#"repairs_total{kind="rules"}"#, 0.0),
        (r#"policy_loads_total{result="accepted"}"#, 2.0),
        (r#"policy_loads_total{result="refused"}"#, 1.0),
        ("policy_ranges", 3.0),
    ] {
        assert_eq!(now.get(series), value, "{series}");
    }
    assert!(now.get(r#"cni_duration_seconds_sum{verb="ADD"}"#) > 0.0);
    assert_eq!(now.0.len(), full.0.len(), "pods and errors add no series");
}

#[test]
fn traffic_stays_counted_when_its_pod_goes_and_starts_from_zero_with_the_agent() {
    let node = Node::new();
    let mut agent = node.agent().start();
    // Leaves a pod with packets on the fast path, and returns how many it sent there.
    let busy_pod = || {
        let pod = node.add_pod();
        agent.wait_hooked(&pod);
        let pair = Pair::open(Protocol::Udp, &pod, &node.outside, Family::V4.masqueraded());
        let sent = wait_some("packets on the fast path", || {
            (0..20).for_each(|_| pair.round_trip(b"ping").unwrap());
            agent.status().attachment(&pod)["traffic"]["sent"]["fastPackets"].as_f64().filter(|sent| *sent > 0.0)
        });
        (pod, sent)
    };
    let (_stays, first) = busy_pod();
    assert_eq!(Scrape::of(&agent).get(FAST_SENT), first);
    // No scrape sees this one alive.
    let (goes, second) = busy_pod();
    node.del_pod(&goes);
    let counted = || pinned(&node, "TRAFFIC").map_or(0, |map| keys(Map::PerCpuHashMap(map)));
    wait_for("the pod's counters to leave the kernel", || counted() == 1);
    assert_eq!(Scrape::of(&agent).get(FAST_SENT), first + second);

    // Prometheus would read a fall to the remaining pod's count as that many new packets.
    agent.restart();
    assert_eq!(Scrape::of(&agent).get(FAST_SENT), 0.0);
}

fn pinned(node: &Node, name: &str) -> Option<MapData> {
    let mut folders = std::fs::read_dir(node.bpffs().join("berth")).ok()?.flatten();
    folders.find_map(|folder| MapData::from_pin(folder.path().join(name)).ok())
}

fn keys(traffic: Map) -> usize {
    aya::maps::PerCpuHashMap::<_, u32, berth_ebpf_types::Traffic>::try_from(traffic).unwrap().keys().count()
}

#[test]
fn drops_are_counted_by_cause_and_outlast_a_rewrite_of_the_rules() {
    let node = Node::new();
    let mut agent = node.agent().start();
    let pod = node.add_pod();
    let dropped = |agent: &_, reason| Scrape::of(agent).get(&format!(r#"dropped_packets_total{{reason="{reason}"}}"#));
    let send = |source: &str, port, payload: &[u8], count| {
        let socket = pod.enter(|| UdpSocket::bind((source, 0))).unwrap();
        let server = (Family::V4.masqueraded(), port);
        (0..count).for_each(|_| _ = socket.send_to(payload, server).unwrap());
    };
    pod.sh("ip address add 10.244.1.200/32 dev lo");
    send("10.244.1.200", 9, b"from an address that is not the pod's", 3);
    node.write_config("nonMasqueradeCIDRs: [10.98.0.0/16]");
    agent.wait_status("the rules to be written anew", |status| status["policy"]["ranges"] == 1);
    send("10.244.1.200", 9, b"again", 2);
    wait_for("the forged packets", || dropped(&agent, "forged_source") == 5.0);

    send("10.244.1.17", 4789, &[8, 0, 0, 0, 0, 0xbe, 0x47, 0], 4);
    wait_for("the packets for the tunnel", || dropped(&agent, "tunnel_sender") == 4.0);

    // conntrack has forgotten the connection, and with this setting picks none up again.
    let pair = Pair::open(Protocol::Tcp, &pod, &node.outside, Family::V4.masqueraded());
    node.set_sysctl("netfilter/nf_conntrack_tcp_loose", "0");
    node.sh("conntrack -F 2>&1");
    drop(pair);
    wait_for("the FIN", || dropped(&agent, "untranslatable") > 0.0);

    // Only a kernel short of memory makes a rewrite fail, so the count is planted.
    let mut drops = PerCpuArray::<_, u64>::try_from(Map::PerCpuArray(pinned(&node, "DROPS").unwrap())).unwrap();
    let cpus = aya::util::nr_cpus().unwrap();
    drops.set(0, PerCpuValues::try_from(vec![7; cpus]).unwrap(), 0).unwrap();
    assert_eq!(dropped(&agent, "fast_path_rewrite"), 7.0 * cpus as f64);

    agent.restart();
    assert_eq!(["forged_source", "fast_path_rewrite"].map(|reason| dropped(&agent, reason)), [0.0; 2]);

    // As after an upgrade from a release without this map, whose other maps must stay in use.
    let leases = || pinned(&node, "LEASES4").unwrap().info().unwrap().id();
    let before = leases();
    node.sh(&format!("rm {}/berth/maps-*/DROPS", node.bpffs().display()));
    agent.restart();
    assert_eq!((leases(), pinned(&node, "DROPS").is_some()), (before, true));
}
