//! One real cluster from `helm install` to another plugin.

use std::fs;
use std::path::Path;
use std::process::Command;

use berth_tests::cluster::{
    CLUSTER_PATIENCE, Cluster, Pod, Proxy, claim_path, claiming, items, manifest, node_path, pod_on,
};
use berth_tests::lab::{Echo, Family, Flow, Protocol, Run, Scratch, source_seen, wait_some, wait_within};
use berth_tests::scenarios;
use serde_json::{Value, json};

use crate::namespace::{self, OWN};
use crate::{assert_says, said, uninstall};

pub const CRDS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
pub const DEPLOYMENTS: &str = "/apis/apps/v1/namespaces/default/deployments";
const SYSTEM_PODS: &str = "/api/v1/namespaces/kube-system/pods";
const VALUES: &str =
    "scheduling.enabled=true,agent.minReadySeconds=0,masquerade.config.nonMasqueradeCIDRs={10.99.0.0/16}";

scenarios! {
    the_chart_installs_upgrades_and_uninstalls_and_another_plugin_follows(set_up) {
        after_all_above {
            an_earlier_chart_networks_the_cluster,
            the_controller_runs_unprivileged,
            an_upgrade_brings_new_crds_and_loses_no_packet,
            berth_lacked_no_right,
            the_crds_and_the_traffic_outlive_the_release,
            namespace::it_works_confined_and_the_plugin_finds_it,
            uninstall::it_changes_nothing_while_pods_would_be_stranded,
            uninstall::it_leaves_nothing_in_the_api_or_on_the_nodes,
            uninstall::another_plugin_starts_every_pod_and_a_kubelet_restart_fails_none,
            uninstall::it_also_removes_a_plain_manifest,
        }
    }
}

fn set_up() -> Cluster {
    let cluster = Cluster::start(&[Proxy::Nftables, Proxy::Nftables]);
    cluster.load_berth_image();
    cluster
}

/// Waits for the agents in `namespace`, where the chart must have put them.
fn helm(cluster: &Cluster, verb: &str, chart: &Path, more: &str, namespace: &str) {
    cluster.helm(&format!("{verb} berth --namespace {OWN} --set {VALUES} {more}")).arg(chart).run();
    namespace::assert_runs_in(&cluster.control_plane, namespace);
    let timeout = CLUSTER_PATIENCE.as_secs();
    cluster.kubectl(&format!("-n {namespace} rollout status ds/berth --timeout {timeout}s")).run();
    let agents = cluster.get(&format!("/apis/apps/v1/namespaces/{namespace}/daemonsets/berth"));
    assert_eq!(agents["status"]["numberAvailable"], cluster.workers.len());
}

/// A Deployment of one pod such as [`pod_on`] gives.
pub fn deployment(pod: &Value) -> Value {
    let selector = json!({"matchLabels": pod["metadata"]["labels"]});
    json!({"metadata": {"name": pod["metadata"]["name"]}, "spec": {"selector": selector, "template": pod}})
}

/// Waits for a running pod with this `name` label that satisfies `wanted`.
#[track_caller]
pub fn running(cluster: &Cluster, name: &str, wanted: impl Fn(&Value) -> bool) -> Value {
    let is_it = |pod: &&Value| pod["status"]["phase"] == "Running" && wanted(pod);
    let path = format!("/api/v1/namespaces/default/pods?labelSelector=name={name}");
    let list = cluster.wait("a pod to run", &path, |list| items(list).iter().any(|pod| is_it(&pod)));
    items(&list).iter().find(is_it).unwrap().clone()
}

fn class_fields(cluster: &Cluster) -> Value {
    let crd = cluster.get(&format!("{CRDS}/ipclasses.berth.dev"));
    crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"].clone()
}

fn an_earlier_chart_networks_the_cluster(cluster: &Cluster) {
    let folder = Scratch::new();
    let (chart, crds) = (folder.join("chart"), folder.join("chart/files/crds.yaml"));
    Command::new("cp").arg("-r").arg(manifest("chart")).arg(&chart).run();
    fs::write(&crds, fs::read_to_string(&crds).unwrap().replace("  announce:", "  earlier:")).unwrap();
    // The first chart put everything into kube-system, wherever the release was.
    let values = chart.join("values.yaml");
    fs::write(&values, fs::read_to_string(&values).unwrap().replace("\nnamespace: \"\"", "\nnamespace: kube-system"))
        .unwrap();
    helm(cluster, "install", &chart, "--create-namespace", "kube-system");
    cluster.wait_nodes_ready();
    assert!(class_fields(cluster)["announce"].is_null());

    let mut web = pod_on("web", "node1");
    web["spec"]["containers"][0]["ports"] = json!([{"containerPort": 8080, "hostPort": 8081}]);
    cluster.create(DEPLOYMENTS, &deployment(&web));
    let client = cluster.run_pod(&pod_on("bare", "node2"));
    let web = running(cluster, "web", |_| true);
    assert_eq!(web["spec"]["containers"][0]["resources"]["requests"]["berth.dev/ip"], "1");
    let node = &cluster.workers[1];
    for (address, source) in [(Family::V4.exempt(), client.ip(Family::V4)), (Family::V4.gateway(), node.ip(Family::V4))]
    {
        let server = Echo::start(cluster.outside(), address);
        assert_eq!(source_seen(&client, Protocol::Tcp, server.address).unwrap().ip(), source);
    }
    let url = format!("http://{}:9743/metrics", node.ip(Family::V4));
    assert_says(&cluster.outside().command("busybox").args(["wget", "-Y", "off", "-qO-", &url]).run(), &["berth_"]);
}

fn the_controller_runs_unprivileged(cluster: &Cluster) {
    let status = wait_within(CLUSTER_PATIENCE, "the controller's process", || {
        let folders = cluster.workers.iter().flat_map(|worker| fs::read_dir(worker.file("/proc")).unwrap().flatten());
        let is_it = |folder: &Path| fs::read(folder.join("cmdline")).is_ok_and(|it| it == b"berth\0controller\0");
        fs::read_to_string(folders.map(|entry| entry.path()).find(|folder| is_it(folder))?.join("status")).ok()
    });
    assert_says(&status, &["Uid:\t65532\t", "CapBnd:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"]);
}

/// Runs `work` while a pod on one node talks to a pod on the other.
fn under_traffic(cluster: &Cluster, work: impl FnOnce()) {
    let [client, web] = ["bare", "web"].map(|name| Pod::of(&running(cluster, name, |_| true)));
    let server = Echo::start(&web, web.ip(Family::V4));
    wait_some("the other node's pod", || source_seen(&client, Protocol::Udp, server.address).ok());
    let flow = Flow::start(&client, Protocol::Udp, server.address);
    flow.advance(20);
    work();
    flow.advance(20);
    flow.stop().assert_unbroken();
}

fn an_upgrade_brings_new_crds_and_loses_no_packet(cluster: &Cluster) {
    let change = "--set agent.args={--tunnel=auto}";
    under_traffic(cluster, || helm(cluster, "upgrade", &manifest("chart"), change, "kube-system"));
    let agents = cluster.get(&format!("{SYSTEM_PODS}?labelSelector=app.kubernetes.io/name=berth"));
    assert_eq!(items(&agents).iter().filter(|pod| pod["spec"].to_string().contains("--tunnel=auto")).count(), 2);
    assert!(class_fields(cluster)["announce"].is_object());

    cluster.add_class("fixed", "10.200.0.0/24", json!({}));
    cluster.add_claim("kept", &json!({"className": "fixed"}));
    cluster.create(DEPLOYMENTS, &deployment(&claiming(pod_on("fixed", "node2"), "kept")));
    running(cluster, "fixed", |pod| pod["status"]["podIP"].as_str().is_some_and(|it| it.starts_with("10.200.")));
}

fn berth_lacked_no_right(Cluster { control_plane, .. }: &Cluster) {
    for requests in [control_plane.agent_requests(), control_plane.controller_requests()] {
        let refused: Vec<_> = requests.iter().filter(|request| request.code == 403).collect();
        assert!(requests.iter().any(|request| request.is_write()) && refused.is_empty(), "{refused:#?}");
    }
}

fn the_crds_and_the_traffic_outlive_the_release(cluster: &Cluster) {
    let claim = cluster.get(&claim_path("kept"));
    under_traffic(cluster, || {
        cluster.helm(&format!("uninstall berth --namespace {OWN}")).run();
        cluster.wait("berth's pods to go", SYSTEM_PODS, |pods| items(pods).is_empty());
        assert_says(&said(&mut cluster.control_plane.berth("uninstall --yes"), false), &["install it again"]);
        helm(cluster, "install", &manifest("chart"), "", OWN);
    });
    let now = cluster.get(&claim_path("kept"));
    assert_eq!(
        [&now["metadata"]["uid"], &now["status"]["holder"]],
        [&claim["metadata"]["uid"], &claim["status"]["holder"]]
    );
    assert!(now["metadata"]["deletionTimestamp"].is_null());
    assert!(cluster.get(&node_path("node1"))["status"]["capacity"]["berth.dev/ip"].is_string());
}
