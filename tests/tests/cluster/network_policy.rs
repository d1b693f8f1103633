//! Network policy with real kubelets and kube-proxies, through the tunnel.

use std::net::SocketAddr;
use std::time::Duration;

use berth_tests::cluster::{Cluster, ClusterWithPods, claiming, pod_on, pod_path};
use berth_tests::lab::{Connection, Family, Netns, Protocol, Run, condition, wait_for, wait_reached};
use serde_json::{Value, json};

use crate::install::{HOST_PORT, PORT};
use crate::traffic::{expose, serve};
use crate::workstation::Workstation;

const MANUAL: &str = include_str!("../../../docs/network-policy.md");
const POLICIES: &str = "/apis/networking.k8s.io/v1/namespaces/default/networkpolicies";

fn named(names: &[&str]) -> Value {
    json!({"matchExpressions": [{"key": "name", "operator": "In", "values": names}]})
}

/// Creates the cluster's only policy.
fn enforce(cluster: &Cluster, spec: &Value) {
    cluster.request("DELETE", POLICIES, "", &Value::Null).unwrap();
    let wait = |count: u32| {
        for worker in &cluster.workers {
            worker.wait_status("the policies", |it| {
                it["networkPolicy"]["policies"] == count && it.condition("NetworkPolicy").0 == "True"
            });
        }
    };
    wait(0);
    if !spec.is_null() {
        cluster.create(POLICIES, &json!({"metadata": {"name": "only"}, "spec": spec}));
        wait(1);
    }
}

/// The path must have worked before, or else silence would show nothing.
#[track_caller]
fn wait_dropped(client: &Netns, server: SocketAddr) {
    for protocol in Protocol::BOTH {
        wait_for(&format!("{protocol:?} to {server} to be dropped"), || {
            let outcome =
                Connection::over(protocol.socket(client, server).unwrap(), server, Duration::from_millis(200));
            outcome.is_err_and(|error| error.kind() != std::io::ErrorKind::ConnectionRefused)
        });
    }
}

pub fn services_are_judged_by_their_backends_and_real_clients(ClusterWithPods { pods, cluster }: &ClusterWithPods) {
    let _servers = pods.each_ref().map(serve);
    // Each client is behind another of kube-proxy's modes.
    for (at, family) in Family::BOTH.into_iter().enumerate() {
        let (server, client, own, other) = (&pods[at], &pods[1 - at], &cluster.workers[at], &cluster.workers[1 - at]);
        let (cluster_ips, node_port) = expose(cluster, server);
        let (service, outside) =
            (cluster_ips[at], [node_port, HOST_PORT].map(|port| SocketAddr::new(own.ip(family), port)));
        let ports = |port| json!([{"port": port}, {"port": port, "protocol": "UDP"}]);
        let admit = |from: Value| json!({"podSelector": named(&[&server.name]), "ingress": [{"from": [from], "ports": ports(PORT)}]});

        enforce(cluster, &admit(json!({"podSelector": named(&[&client.name])})));
        wait_reached(client, service);
        wait_reached(own, service);
        wait_dropped(other, service);
        wait_dropped(server, service);
        outside.into_iter().for_each(|address| wait_dropped(cluster.outside(), address));

        // kube-proxy gives these two the node's address, and policy sees the true one.
        enforce(cluster, &admit(json!({"podSelector": named(&[&server.name])})));
        assert_ne!(wait_reached(server, service), server.ip(family));
        enforce(cluster, &admit(json!({"ipBlock": {"cidr": ipnet::IpNet::from(family.gateway())}})));
        outside.into_iter().for_each(|address| _ = wait_reached(cluster.outside(), address));

        let reach = |port| {
            let egress = json!([{"to": [{"podSelector": named(&[&server.name])}], "ports": ports(port)}]);
            json!({"podSelector": named(&[&client.name]), "policyTypes": ["Egress"], "egress": egress})
        };
        enforce(cluster, &reach(service.port()));
        wait_dropped(client, service);
        enforce(cluster, &reach(PORT));
        wait_reached(client, service);
    }

    // The sender's node has no pod that a policy selects, so the plugin asks the receiver's too.
    enforce(cluster, &json!({"podSelector": named(&["one"]), "ingress": [{"ports": [{"port": 1}]}]}));
    wait_dropped(&pods[1], SocketAddr::new(pods[0].ip(Family::V4), PORT));
    let station = Workstation::new(cluster);
    let [denied, allowed] = [PORT, 1].map(|port| station.json(&format!("explain default/two default/one:{port}")));
    assert_eq!([&denied["outcome"], &allowed["outcome"]], ["Dropped", "Forwarded"], "{denied:#}");
    assert!(denied["summary"].as_str().unwrap().ends_with("dropped by the receiver's network policy"), "{denied:#}");
    assert!(allowed.to_string().contains("the rule ingress[0] of NetworkPolicy default/only allows it"), "{allowed:#}");
    enforce(cluster, &Value::Null);
}

pub fn the_manuals_example_gives_the_manuals_answer(ClusterWithPods { cluster, .. }: &ClusterWithPods) {
    let manual = MANUAL.replace("shop", "default");
    let block = |start: &str| manual.split_once(start).unwrap().1.split_once("```").unwrap().0;
    let mut db = pod_on("db-0", "node1");
    db["metadata"]["labels"]["app"] = "db".into();
    let [db, report] = cluster.run_pods([&db, &pod_on("report", "node1")]);
    cluster.apply(block("```yaml\n"));
    cluster.workers[0].wait_status("the policy", |it| it.to_string().contains("NetworkPolicy default/db"));

    let (command, shown) = block("$ kubectl berth ").split_once('\n').unwrap();
    let answer = Workstation::new(cluster).plugin(command).attempt(b"").stdout;
    let answer = String::from_utf8_lossy(&answer).replace(&db.ip(Family::V4).to_string(), "10.244.1.23");
    let answer = answer.replace(&report.ip(Family::V4).to_string(), "10.244.1.17");
    // The veths' names differ from run to run.
    let without_veths = |text: &str| -> Vec<String> {
        text.split_whitespace().filter(|word| !word.starts_with("berth")).map(String::from).collect()
    };
    assert_eq!(without_veths(&answer), without_veths(shown), "{answer}");
    enforce(cluster, &Value::Null);
}

fn running(name: &str, node: &str, script: &str) -> Value {
    let mut pod = pod_on(name, node);
    pod["spec"]["containers"][0]["command"] = json!(["sh", "-c", script]);
    pod["spec"]["restartPolicy"] = "Never".into();
    pod
}

pub fn real_pods_are_judged_from_their_start_to_their_end(ClusterWithPods { pods, cluster }: &ClusterWithPods) {
    let [server, _] = &serve(&pods[0]);
    let call = format!("nc -w 1 {} {PORT} < /dev/null | grep -q :", server.address.ip());
    let ended = |name: &str| {
        let pod = cluster.wait("the pod to end", &pod_path(name), |it| {
            ["Succeeded", "Failed"].iter().any(|end| it["status"]["phase"] == *end)
        });
        pod["status"]["phase"].clone()
    };
    let friends = named(&["hooked", "friend", "leaving"]);
    let spec = json!({
        "podSelector": named(&["one", "shut", "probed"]), "policyTypes": ["Ingress", "Egress"],
        "ingress": [{"from": [{"podSelector": friends}], "ports": [{"port": PORT}, {"port": "side"}]}],
    });
    enforce(cluster, &spec);

    // The kubelet reports no address until this hook has reached the server.
    let mut hooked = pod_on("hooked", "node2");
    let hook = format!("for try in $(seq 60); do {call} && exit; done; exit 1");
    hooked["spec"]["containers"][0]["lifecycle"] = json!({"postStart": {"exec": {"command": ["sh", "-c", hook]}}});
    // A sidecar serves the named port, and the kubelet probes it.
    let mut probed = pod_on("probed", "node1");
    let mut sidecar =
        running("side", "node1", "trap exit TERM; httpd -f -p 9000 & wait")["spec"]["containers"][0].take();
    (sidecar["name"], sidecar["restartPolicy"]) = ("side".into(), "Always".into());
    sidecar["ports"] = json!([{"name": "side", "containerPort": 9000}]);
    sidecar["startupProbe"] = json!({"tcpSocket": {"port": 9000}, "periodSeconds": 1, "failureThreshold": 60});
    probed["spec"]["initContainers"] = json!([sidecar]);
    // Its very first act is to call a pod that admits everyone.
    let open = serve(&pods[1]);
    cluster.create_pod(&running(
        "shut",
        "node2",
        &format!("nc -w 1 {} {PORT} < /dev/null | grep -q :", pods[1].ip(Family::V4)),
    ));
    let [hooked, probed] = cluster.run_pods([&hooked, &probed]);
    assert!(server.sources().iter().any(|source| source.ip() == hooked.ip(Family::V4)));
    hooked.sh(&format!("busybox nc -w 5 {} 9000 < /dev/null", probed.ip(Family::V4)));
    assert_eq!((ended("shut"), open[0].sources().len()), (json!("Failed"), 0));
    let status = &cluster.get(&probed.api_path())["status"];
    assert!(status.to_string().contains("network policy is in force for ingress and egress"), "{status}");
    assert_eq!(condition(status, "berth.dev/Programmed").0, "True");

    // One claim serves a friend on one node, and then a stranger on the other, while the friend's Pod still shows it.
    cluster.add_class("shared", "10.204.0.0/24", json!({}));
    let address = cluster.add_claim("shared", &json!({"className": "shared"})).addr();
    cluster.create_pod(&claiming(running("friend", "node2", &hook), "shared"));
    assert_eq!(ended("friend"), "Succeeded");
    let calls = || server.sources().iter().filter(|source| source.ip() == address).count();
    let before = calls();
    cluster.create_pod(&claiming(running("stranger", "node1", &call), "shared"));
    assert_eq!((ended("stranger"), calls()), (json!("Failed"), before));
    assert_eq!(cluster.get(&pod_path("friend"))["status"]["podIP"], json!(address));

    // A pod that is being deleted makes its last call.
    let mut leaving = pod_on("leaving", "node2");
    leaving["spec"]["terminationGracePeriodSeconds"] = 30.into();
    leaving["spec"]["containers"][0]["lifecycle"] = json!({"preStop": {"exec": {"command": ["sh", "-c", call]}}});
    let leaving = cluster.run_pod(&leaving);
    cluster.delete(&leaving.api_path());
    assert!(server.sources().iter().any(|source| source.ip() == leaving.ip(Family::V4)));
    enforce(cluster, &Value::Null);
}
