//! Packets between pods, Services and the outside.

use std::net::{IpAddr, SocketAddr};

use berth_tests::cluster::{Cluster, ClusterWithPods, Pod, items};
use berth_tests::lab::{Capture, Connection, Echo, Family, Flow, Protocol, Run, wait_reached, wait_some};
use serde_json::{Value, json};

use crate::install::{HOST_PORT, PORT};

const DAEMON_SET: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/berth";
const VXLAN_PORT: u16 = 4789;

pub fn serve(pod: &Pod) -> [Echo; 2] {
    Family::BOTH.map(|family| Echo::start_on(pod, SocketAddr::new(pod.ip(family), PORT)))
}

/// A Service for the pod: its ClusterIP of each family, and its NodePort.
pub fn expose(cluster: &Cluster, pod: &Pod) -> ([SocketAddr; 2], u16) {
    let services = "/api/v1/namespaces/default/services";
    let mut service = cluster.get(&format!("{services}/{}", pod.name));
    if service.is_null() {
        let port = |protocol: &str| json!({"name": protocol.to_lowercase(), "protocol": protocol, "port": 80, "targetPort": PORT});
        let ports = [port("TCP"), port("UDP")];
        let spec = json!({"type": "NodePort", "ipFamilyPolicy": "RequireDualStack", "selector": {"name": pod.name}, "ports": ports});
        service = cluster.create(services, &json!({"metadata": {"name": pod.name}, "spec": spec}));
    }
    let addresses: [IpAddr; 2] = serde_json::from_value(service["spec"]["clusterIPs"].clone()).unwrap();
    let node_port = serde_json::from_value(service["spec"]["ports"][0]["nodePort"].clone()).unwrap();
    (addresses.map(|address| SocketAddr::new(address, 80)), node_port)
}

/// Exchanges traffic both ways, and says whether the wire carried it bare and whether in VXLAN.
fn cross_nodes(ClusterWithPods { pods, cluster }: &ClusterWithPods) -> (bool, bool) {
    let mut wire = Capture::start(cluster.outside(), "port1");
    for (client, server) in [(&pods[0], &pods[1]), (&pods[1], &pods[0])] {
        for (echo, family) in serve(server).iter().zip(Family::BOTH) {
            assert_eq!(wait_reached(client, echo.address), client.ip(family), "pods see each other's own addresses");
            // Full-sized segments show that the MTU leaves room for any header.
            Connection::open(client, Protocol::Tcp, echo.address).unwrap().round_trips(5, 60_000).unwrap();
        }
    }
    let to_port = |wire: &mut Capture, port| wire.packets().iter().any(|packet| packet.destination.port() == port);
    (to_port(&mut wire, PORT), to_port(&mut wire, VXLAN_PORT))
}

pub fn pods_reach_each_other_directly(installed: &ClusterWithPods) {
    for worker in &installed.cluster.workers {
        worker.wait_status("a direct peer", |status| status["peers"] == json!({"direct": 1, "tunnelled": 0}));
    }
    assert_eq!(cross_nodes(installed), (true, false), "(bare, in VXLAN)");
}

pub fn pods_reach_each_other_through_vxlan(installed: &ClusterWithPods) {
    let cluster = &installed.cluster;
    let container = json!({"name": "agent", "env": [{"name": "BERTH_TUNNEL", "value": "always"}]});
    cluster.patch(DAEMON_SET, &json!({"spec": {"template": {"spec": {"containers": [container]}}}}));
    cluster.wait_rollout("berth");
    for worker in &cluster.workers {
        worker.wait_status("a tunnelled peer", |status| status["peers"] == json!({"direct": 0, "tunnelled": 1}));
    }
    assert_eq!(cross_nodes(installed), (false, true), "(bare, in VXLAN)");
    services_work_under_both_proxy_modes(installed);
}

/// Each node's kube-proxy serves its own pod, the node itself and the outside, for a backend on either node.
pub fn services_work_under_both_proxy_modes(ClusterWithPods { pods, cluster }: &ClusterWithPods) {
    let _servers = pods.each_ref().map(serve);
    let services = pods.each_ref().map(|pod| expose(cluster, pod));
    for (backend, (cluster_ips, node_port)) in pods.iter().zip(services) {
        for (cluster_ip, family) in cluster_ips.into_iter().zip(Family::BOTH) {
            for (client, worker) in pods.iter().zip(&cluster.workers) {
                let seen = wait_reached(client, cluster_ip);
                assert_eq!(seen == client.ip(family), client.name != backend.name, "only a hairpin hides the client");
                wait_reached(worker, cluster_ip);
                wait_reached(cluster.outside(), SocketAddr::new(worker.ip(family), node_port));
            }
        }
    }
}

pub fn host_ports_reach_pods(ClusterWithPods { pods, cluster }: &ClusterWithPods) {
    for (pod, worker) in pods.iter().zip(&cluster.workers) {
        let _servers = serve(pod);
        for family in Family::BOTH {
            assert_eq!(
                wait_reached(cluster.outside(), SocketAddr::new(worker.ip(family), HOST_PORT)),
                family.gateway()
            );
        }
    }
}

/// Servers for the first pod in each family: the other pod, its Service, and a masqueraded outside host.
fn destinations(ClusterWithPods { pods, cluster }: &ClusterWithPods) -> (Vec<Echo>, Vec<SocketAddr>) {
    let outside = Family::BOTH.map(|family| Echo::start(cluster.outside(), family.masqueraded()));
    let servers: Vec<_> = serve(&pods[1]).into_iter().chain(outside).collect();
    let addresses: Vec<_> = servers.iter().map(|server| server.address).chain(expose(cluster, &pods[1]).0).collect();
    for address in &addresses {
        wait_reached(&pods[0], *address);
    }
    (servers, addresses)
}

pub fn long_flows_take_the_fast_path(installed: &ClusterWithPods) {
    const ROUND_TRIPS: u64 = 2000;
    let (pod, worker) = (&installed.pods[0], &installed.cluster.workers[0]);
    let (_servers, addresses) = destinations(installed);
    let fast_packets = || {
        let status =
            worker.wait_status("the pod to be hooked", |status| pod.attachment(status)["fastPath"] == "Hooked");
        let traffic = &pod.attachment(&status)["traffic"];
        ["sent", "received"].map(|way| traffic[way]["fastPackets"].as_u64().unwrap_or_default()).iter().sum::<u64>()
    };
    // The kernel's own count of what went through its stack, beside the agent's of what did not.
    worker.nft("table inet witness { counter stack {}; chain c { type filter hook forward priority 0; counter name stack; }; }");
    for (address, protocol) in
        addresses.into_iter().flat_map(|address| Protocol::BOTH.map(|protocol| (address, protocol)))
    {
        let before = fast_packets();
        Connection::open(pod, protocol, address).unwrap().round_trips(ROUND_TRIPS, 64).unwrap();
        let counter = worker.json("nft -j reset counter inet witness stack");
        let stack = counter["nftables"][1]["counter"]["packets"].as_u64().expect("nft prints the counter");
        assert!(stack > 0 && stack * 20 < 2 * ROUND_TRIPS, "{stack} {protocol:?} packets to {address} took the stack");
        wait_some("the agent to count over 95% as fast", || {
            ((fast_packets() - before) * 100 > 2 * ROUND_TRIPS * 95).then_some(())
        });
    }
    worker.nft("delete table inet witness");
}

pub fn rolling_the_daemon_set_loses_no_packet(installed: &ClusterWithPods) {
    let ClusterWithPods { pods, cluster } = installed;
    let agents = || -> Vec<Value> {
        items(&cluster.get("/api/v1/namespaces/kube-system/pods?labelSelector=app.kubernetes.io/name=berth"))
            .iter()
            .map(|pod| pod["metadata"]["uid"].clone())
            .collect()
    };
    let (_servers, addresses) = destinations(installed);
    // UDP shows any loss. TCP on the translated paths shows a reset.
    let tcp = addresses[3..5].iter().map(|address| (Protocol::Tcp, *address));
    let paths = addresses.iter().map(|address| (Protocol::Udp, *address)).chain(tcp);
    let flows: Vec<_> = paths.map(|(protocol, address)| Flow::start(&pods[0], protocol, address)).collect();
    flows.iter().for_each(|flow| flow.advance(100));

    let old = agents();
    cluster.kubectl("-n kube-system set env daemonset/berth BERTH_FLOW_LOG=translated").run();
    cluster.wait_rollout("berth");
    assert!(agents().iter().all(|agent| !old.contains(agent)), "every agent is new");

    flows.iter().for_each(|flow| flow.advance(100));
    flows.into_iter().for_each(|flow| flow.stop().assert_unbroken());
    for (pod, worker) in pods.iter().zip(&cluster.workers) {
        worker.wait_status("the new agent to serve the pod", |status| pod.attachment(status)["fastPath"] == "Hooked");
    }
}
