//! The how-to of egress addresses, with real kubelets and kube-proxies, and the controller in its own pod.

use std::collections::BTreeSet;
use std::net::IpAddr;

use berth_tests::cluster::{ClusterWithPods, items, pod_on};
use berth_tests::lab::{Capture, Connection, Echo, Family, Protocol, Run, wait_reached};
use serde_json::json;

use crate::traffic::{expose, serve};
use crate::workstation::Workstation;

const HOW_TO: &str = include_str!("../../../docs/egress.md");

pub fn the_how_to_gives_replicas_on_every_node_one_address(ClusterWithPods { cluster, pods }: &ClusterWithPods) {
    let station = Workstation::new(cluster);
    let (partner, on_premises) = (Family::V4.masqueraded(), Family::V4.exempt());
    let [partner, on_premises] = [partner, on_premises].map(|address| Echo::start(cluster.outside(), address));
    cluster.create("/api/v1/namespaces", &json!({"metadata": {"name": "pay"}}));
    cluster.wait("its account", "/api/v1/namespaces/pay/serviceaccounts/default", |it| it.is_object());
    let replicas = [("api", "node1"), ("api-2", "node2")].map(|(name, node)| {
        let path = format!("/api/v1/namespaces/pay/pods/{name}");
        cluster.create("/api/v1/namespaces/pay/pods", &pod_on(name, node));
        move || {
            berth_tests::cluster::Pod::of(
                &cluster.wait("the pod to run", &path, |it| it["status"]["phase"] == "Running"),
            )
        }
    });
    let replicas = replicas.map(|running| running());

    let mut answer = String::new();
    for block in HOW_TO.split("```").skip(1).step_by(2) {
        // A block in a list is indented as far as its closing fence.
        let block = block.replace(&block[block.rfind('\n').unwrap()..], "\n");
        block.strip_prefix("yaml").inspect(|objects| cluster.apply(objects));
        for command in block.lines().filter_map(|line| line.strip_prefix("kubectl ")) {
            answer =
                command.strip_prefix("berth ").map_or_else(|| cluster.kubectl(command), |it| station.plugin(it)).run();
        }
    }
    let summary = answer.lines().next().unwrap();
    assert!(
        summary.starts_with("pay/api to 203.0.113.1:")
            && summary.ends_with("as 192.0.2.161, by the EgressPolicy partner"),
        "{answer}"
    );
    cluster.kubectl("wait egresspolicy on-premises --for=condition=Programmed").run();

    let (address, mut capture): (IpAddr, _) = ([192, 0, 2, 161].into(), Capture::start(cluster.outside(), "lan"));
    replicas.iter().for_each(|replica| assert_eq!(wait_reached(replica, partner.address), address));
    let seen = capture.packets().iter().filter(|it| it.destination == partner.address).map(|it| it.source.ip());
    assert_eq!(BTreeSet::from_iter(seen), [address].into());
    // One of the two is on another node than the gateway.
    for (replica, worker) in replicas.iter().zip(&cluster.workers) {
        let connection = Connection::open(replica, Protocol::Tcp, partner.address).unwrap();
        let found = station.json(&format!("history {} --at now", connection.source));
        let own = found.as_array().unwrap().iter().find(|it| it["protocol"] == "tcp").unwrap();
        assert_eq!([&own["pod"], &own["node"]], [&format!("pay/{}", replica.name), &worker.name], "{found:#}");
    }

    let _server = serve(&pods[0]);
    for ((replica, other), worker) in replicas.iter().zip(pods).zip(&cluster.workers) {
        assert_eq!(wait_reached(other, partner.address), worker.ip(Family::V4));
        assert_eq!(wait_reached(replica, on_premises.address), worker.ip(Family::V4));
        assert_eq!(wait_reached(other, on_premises.address), other.ip(Family::V4));
        assert_eq!(wait_reached(replica, expose(cluster, &pods[0]).0[0]), replica.ip(Family::V4));
    }
    assert!(station.plugin("status").run().contains("192.0.2.161 on node"));

    cluster.kubectl("label node node1 node2 example.com/gateway-").run();
    cluster.kubectl("wait egresspolicy partner --for=condition=Programmed=false").run();
    cluster.kubectl("annotate namespace pay berth.dev/default-class=egress").run();
    let report = station.failure("doctor");
    assert!(report.contains("the EgressPolicy partner is not Programmed (NoGateway)"), "{report}");
    assert!(report.contains("berth.dev/default-class has no effect"), "{report}");
    cluster.kubectl("delete egresspolicies --all").run();
    cluster
        .wait("its claim to go", "/apis/berth.dev/v1alpha1/namespaces/kube-system/ipclaims", |it| items(it).is_empty());
}
