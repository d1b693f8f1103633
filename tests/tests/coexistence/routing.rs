//! Other programs' routes and routing rules.

use std::net::SocketAddr;
use std::path::PathBuf;

use berth_tests::chaos::{assert_connected, assert_reaches};
use berth_tests::cluster::Host;
use berth_tests::lab::{Echo, Family, Flow, Netns, Node, Protocol, Run, reach, released, wait_for, wait_reached};
use serde_json::json;

use crate::berth;

fn with_protocol(node: &Node, protocol: u8) -> Vec<String> {
    let listing = node.sh("ip -N route show table all; ip -N -d rule; ip -6 -N -d rule");
    listing
        .lines()
        .filter(|line| format!("{line} ").contains(&format!("proto {protocol} ")))
        .map(String::from)
        .collect()
}

#[test]
fn berth_and_frr_ignore_each_other() {
    let frr =
        PathBuf::from(std::env::var_os("BERTH_FRR_DIR").expect("BERTH_FRR_DIR is set, as `cargo xtask test` does"));
    let [node, peer] = Node::several();
    node.set_sysctl("ipv4/conf/all/rp_filter", "1");
    let host = Host::boot("router", node);
    host.write("/etc/group", "root:x:0:\nfrrvty:x:900:root\n");
    host.write("/etc/frr/zebra.conf", "");
    host.write("/etc/frr/staticd.conf", "ip route 198.51.100.0/24 192.0.2.1\n");
    host.write("/run/frr/.made", "");
    let [agent, _far] = [(&*host, &peer), (&peer, &host)]
        .map(|(own, other)| own.agent().peered(own, other).args(["--tunnel=always"]).start());
    let (pod, far_pod) = (host.add_pod(), peer.add_pod());
    let before = host.sh("ip route show table all root 10.244.0.0/16; ip -6 route show table all root fd00:244::/32");

    let libraries = frr.join(format!("usr/lib/{}-linux-gnu/frr", std::env::consts::ARCH));
    // Without a time for graceful restart, zebra's copies of routes are gone too soon to be seen.
    let daemons = [("zebra", "-K 600"), ("staticd", "")].map(|(name, options)| {
        let program = frr.join("usr/lib/frr").join(name);
        let words = format!(
            "LD_LIBRARY_PATH={} {} -u root -g root -P 0 --log stdout {options}",
            libraries.display(),
            program.display()
        );
        let daemon = host.daemon("env", &words);
        wait_for("zebra to listen", || host.file("/run/frr/zserv.api").exists());
        daemon
    });
    wait_for("FRR's own route", || !host.sh("ip route show 198.51.100.0/24").is_empty());
    let assert_undisturbed = || {
        let late = host.add_pod();
        for family in Family::BOTH {
            [&pod, &late].into_iter().for_each(|pod| _ = assert_reaches(&far_pod, pod, pod.ip(family)));
        }
        host.del_pod(&late);
        assert_eq!(
            host.sh("ip route show table all root 10.244.0.0/16; ip -6 route show table all root fd00:244::/32"),
            before
        );
        assert_eq!(agent.status()["repairs"], json!({}));
    };
    assert_undisturbed();
    // On its way out, zebra withdraws all that it takes for its own.
    daemons[0].signal(nix::sys::signal::Signal::SIGTERM);
    wait_for("FRR's route to go", || host.sh("ip route show 198.51.100.0/24").is_empty());
    assert_undisturbed();
}

#[test]
fn a_new_protocol_adopts_berths_routes_and_no_others_and_loses_no_packet() {
    let [node, peer] = Node::several();
    node.set_sysctl("ipv4/conf/all/rp_filter", "1");
    node.ip_batch("rule add pref 200 from 192.0.2.99 lookup 125");
    let launch = || node.agent().peered(&node, &peer).args(["--tunnel=always"]);
    let _far = peer.agent().peered(&peer, &node).args(["--tunnel=always"]).start();
    let mut agent = launch().program(released("berth")).start();
    let (pod, far_pod) = (node.add_pod(), peer.add_pod());
    let servers = Family::BOTH.map(|family| Echo::start(&far_pod, far_pod.ip(family)));
    let flows = servers.each_ref().map(|server| Flow::start(&pod, Protocol::Udp, server.address));
    agent.terminate();
    let theirs = "route add 2001:db8:77::/64 via 2001:db8::1 proto 190 metric 20
                  route add 198.51.100.0/24 via 192.0.2.1 proto 77 metric 2048
                  route add blackhole 198.18.0.0/16 proto 77 metric 4096
                  nexthop add id 4000000000 dev eth0 proto 77";
    node.ip_batch(theirs);

    let mut last = 190;
    for protocol in [98, 150, 151, 98] {
        agent = launch().args([format!("--route-protocol={protocol}")]).start();
        flows.iter().for_each(|flow| flow.advance(20));
        assert!(with_protocol(&node, protocol).iter().any(|line| line.contains("10.244.1.17")));
        assert_eq!(with_protocol(&node, last).len(), usize::from(last == 190), "{:#?}", with_protocol(&node, last));
        assert_eq!(agent.status()["repairs"], json!({}));
        agent.terminate();
        last = protocol;
    }
    flows.into_iter().for_each(|flow| flow.stop().assert_unbroken());

    drop(launch().args(["--route-protocol=152"]).start());
    let mut cleanup = berth(&node, "cleanup --yes");
    cleanup.env("BERTH_STATE_DIR", node.state_dir()).env("BERTH_BPFFS", node.bpffs());
    cleanup.env("BERTH_CNI_BIN_DIR", node.dir.join("bin")).run();
    assert_eq!([152, 190, 77].map(|protocol| with_protocol(&node, protocol).len()), [0, 1, 2]);
    assert_eq!(node.sh("ip nexthop | cut -d' ' -f2"), "4000000000\n");
}

#[test]
fn a_node_with_no_pod_and_no_tunnel_remembers_an_unusual_protocol() {
    let [node, peer] = Node::several();
    drop(node.agent().peered(&node, &peer).args(["--route-protocol=150"]).start());
    let _agent = node.agent().start();
    assert_eq!(with_protocol(&node, 150), [""; 0]);
    assert_eq!(node.sh("ip route show table all | grep -c -e 10.244.2 -e 48711 || true").trim(), "0");
}

#[test]
fn a_table_for_the_nodes_address_takes_no_packet_for_a_pod() {
    let node = Node::new();
    let _agent = node.agent().start();
    let (client, backend) = (node.add_pod(), node.add_pod());
    assert_eq!(node.sh("ip rule | wc -l").trim(), "3", "berth needs no rule here yet");
    for family in Family::BOTH {
        let (ip, own) = (family.pick("ip -4", "ip -6"), node.ip(family));
        node.sh(&format!(
            "{ip} route add default via {} table 125; {ip} rule add from {own} table 125",
            family.gateway()
        ));
        let server = Echo::start(&backend, backend.ip(family));
        node.nft(&format!(
            "table {0} proxy {{ chain ports {{
               type nat hook prerouting priority dstnat
               {0} daddr {own} meta l4proto {{ tcp, udp }} th dport 30080 dnat to {1}
             }}; }}",
            family.nft(),
            server.address
        ));
        assert_eq!(wait_reached(&client, SocketAddr::new(own, 30080)), client.ip(family));
        reach(&client, &node, own);
        assert!(node.sh(&format!("{ip} route get {} from {own}", family.masqueraded())).contains("table 125"));
        node.sh(&format!("{ip} rule del table 125"));
        wait_for("berth's rule to go too", || !node.sh(&format!("{ip} rule")).contains("suppress"));
    }
    assert_connected(&node, &client);
}

#[test]
fn a_rule_that_picks_pods_packets_by_their_mark_keeps_them() {
    let (node, elsewhere) = (Node::new(), Netns::new());
    node.ip_batch(&format!(
        "link add side up type veth peer name side netns {}
         route add default dev side table 100
         rule add pref 9000 fwmark 1/1 lookup 100
         rule add pref 8000 from 192.0.2.99 lookup 125",
        elsewhere.name()
    ));
    let _agent = node.agent().start();
    let pod = node.add_pod();
    let way = |mark| node.json(&format!("ip -j route get {} mark {mark}", pod.ip(Family::V4)))[0]["dev"].clone();
    assert_eq!([0, 1, 2].map(way), [pod.host_interface(), "side", pod.host_interface()]);
}

#[test]
fn the_one_route_that_matters_is_found_among_a_routing_daemons_many() {
    let [node, peer] = Node::several();
    let [agent, _far] = [(&node, &peer), (&peer, &node)].map(|(own, other)| own.agent().peered(own, other).start());
    let (pod, far_pod, block) = (node.add_pod(), peer.add_pod(), peer.block(Family::V4));
    let many = |verb: &str| -> String {
        let route = |[high, low]: [u8; 2]| format!("route {verb} 11.{high}.{low}.0/24 via 192.0.2.1 proto bgp\n");
        (0..50_000_u16).map(u16::to_be_bytes).map(route).collect()
    };
    node.ip_batch(&format!("{}route add {block} via 192.0.2.1 proto bgp\n{}", many("add"), many("change")));
    let status = agent.wait_condition("Programmed", "False", "KernelRefused");
    assert!(
        status.message("Programmed").contains(&format!("route to {block} overrides")),
        "{}",
        status.message("Programmed")
    );

    node.ip_batch(&format!("route del {block} proto bgp"));
    agent.wait_condition("Programmed", "True", "InSync");
    for pod in [pod, node.add_pod()] {
        assert_reaches(&far_pod, &pod, pod.ip(Family::V4));
    }
    assert_eq!(node.sh("ip route show proto bgp").lines().count(), 50_000);
}
