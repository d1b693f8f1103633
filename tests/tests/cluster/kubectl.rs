//! `kubectl berth`, run by the real kubectl on a host that is no node.

use std::fs;
use std::process::Command;

use berth_tests::cluster::{ClusterWithPods, claiming, pod_on};
use berth_tests::lab::{Connection, Echo, Family, Protocol, Run};
use serde_json::json;

use crate::traffic::{expose, serve};
use crate::workstation::Workstation;

pub fn explain_finds_pods_and_services(installed: &ClusterWithPods) {
    let station = Workstation::new(&installed.cluster);
    let ClusterWithPods { pods, cluster } = installed;
    let answer = station.json("explain -n default two one");
    assert_eq!(
        (&answer["source"], &answer["gateway"]),
        (&json!(pods[1].ip(Family::V4)), &json!(cluster.workers[0].ip(Family::V4)))
    );
    assert_eq!(station.json("status --pod default/two")["attachments"][0]["pod"], "default/two");

    let _servers = serve(&pods[0]);
    let ([v4, v6], _) = expose(cluster, &pods[0]);
    // One pod is behind each of kube-proxy's modes, and the first reaches itself, which kube-proxy masquerades.
    for (pod, service) in pods.iter().zip([v4, v6]) {
        let unused = std::net::SocketAddr::new(service.ip(), 81);
        assert_eq!(station.json(&format!("explain default/{} {unused}", pod.name))["outcome"], "Service");
        let connection = Connection::open(pod, Protocol::Tcp, service).unwrap();
        let answer = station.json(&format!("explain default/{} {service}", pod.name));
        assert_eq!(answer["source"], json!(connection.source.ip()), "{answer:#}");
    }
}

pub fn a_claim_is_explained_and_summed_up(installed: &ClusterWithPods) {
    let station = Workstation::new(&installed.cluster);
    let cluster = &installed.cluster;
    cluster.add_class("stable", "10.203.0.0/24", json!({"masquerade": false}));
    let address = cluster.add_claim("stable", &json!({"className": "stable"})).addr();
    let pod = cluster.run_pod(&claiming(pod_on("stable", "node1"), "stable"));
    cluster.outside().ip_batch(&format!("route add {address} via {}", cluster.workers[0].ip(Family::V4)));
    let server = Echo::start(cluster.outside(), Family::V4.masqueraded());
    let answer = station.json(&format!("explain stable {}", server.address));
    assert_eq!(answer["source"], json!(Connection::open(&pod, Protocol::Tcp, server.address).unwrap().source.ip()));
    assert!(answer["source"] == json!(address) && answer.to_string().contains("masquerade off"), "{answer:#}");

    let summary = station.plugin("").run();
    for words in
        ["nodes: 2, 2 healthy", "pods: 3", "IPv4: 2/508", "claims: 1, 1 bound, 1 held", "node2", "10.203.0.0/24"]
    {
        assert!(summary.contains(words), "{words}: {summary}");
    }
    assert_eq!(station.json("inventory -n default --node node1")[0]["holder"]["podName"], "stable");
    cluster.kubectl("delete pod stable --wait=false").run();
}

pub fn the_doctor_covers_the_cluster(installed: &ClusterWithPods) {
    let station = Workstation::new(&installed.cluster);
    let cluster = &installed.cluster;
    cluster.wait("the controller", "/apis/apps/v1/namespaces/kube-system/deployments/berth-controller", |it| {
        it["status"]["availableReplicas"].as_u64() > Some(0)
    });
    assert_eq!(station.json("doctor")["findings"], json!([]));

    let misplaced = "/api/v1/namespaces/default/configmaps";
    cluster.create(misplaced, &json!({"metadata": {"name": "ip-masq-agent"}, "data": {"config": "planted-secret"}}));
    cluster.workers[1].write("/etc/cni/net.d/90-old.conf", r#"{"type": "bridge", "token": "planted-secret"}"#);
    let file = station.folder.join("cluster.tar.gz");
    let report = station.failure(&format!("doctor --bundle {}", file.display()));
    fs::remove_file(cluster.workers[1].file("/etc/cni/net.d/90-old.conf")).unwrap();
    cluster.delete(&format!("{misplaced}/ip-masq-agent"));
    for words in
        ["the ConfigMap default/ip-masq-agent has no effect", "node2: cni", "90-old.conf (bridge)", "found 1 fault"]
    {
        assert!(report.contains(words), "{words}: {report}");
    }
    let untar = |mode| Command::new("tar").args([mode, "-z", "-f"]).arg(&file).run();
    let (names, all) = (untar("-t"), untar("-xO"));
    assert!(["node1/status.json", "node2/table.nft"].iter().all(|name| names.contains(name)), "{names}");
    // A service account's token is a JWT, whose header always starts so.
    assert!(all.contains("chain postrouting") && !all.contains("planted-secret") && !all.contains("eyJhbGci"));
}

pub fn mistakes_are_named(installed: &ClusterWithPods) {
    let station = Workstation::new(&installed.cluster);
    assert!(station.failure("explain default/twoo 10.0.0.1").contains("did you mean two?"));
    assert!(station.failure("status --node node9").contains("\"node9\" not found"));
    assert!(
        station.failure("doctor --node node1 --agent-selector app=other").contains("the node node1 has no berth pod")
    );
    assert!(station.failure("status --watch").contains("add --node or --pod"));
}
