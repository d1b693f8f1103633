//! `berth uninstall`, mostly as steps of the cluster's life.

use std::{fs, thread};

use berth_tests::cluster::{
    Api, Cluster, ControlPlane, MadeUpNode, Pod, claiming, items, manifest, node_path, pod_on, pod_path,
};
use berth_tests::lab::{Echo, Family, Protocol, Run, condition, source_seen, wait_for};
use serde_json::{Value, json};

use crate::lifecycle::{CRDS, DEPLOYMENTS, deployment, running};
use crate::namespace::OWN;
use crate::{assert_says, plugin, said};

/// The pods that wait for a node with this label.
const LATER: &str = "example.com/later";
pub const AGENTS: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/berth";

pub fn it_changes_nothing_while_pods_would_be_stranded(cluster: &Cluster) {
    let waiting = |name: &str| {
        let mut pod = pod_on(name, "node1");
        pod["spec"]["nodeSelector"][LATER] = "true".into();
        pod
    };
    wait_for("the policy to be in force", || {
        cluster
            .create("/api/v1/namespaces/default/pods?dryRun=All", &waiting("trial"))
            .to_string()
            .contains("berth.dev/ip")
    });
    cluster.create_pod(&waiting("pending"));
    cluster.create(DEPLOYMENTS, &deployment(&waiting("queued")));
    let mut gated = claiming(pod_on("gated", "node1"), "missing");
    gated["spec"]["schedulingGates"] = json!([{"name": "berth.dev/reserve-first"}]);
    cluster.create_pod(&gated);
    let mut dependent = deployment(&gated);
    dependent["spec"]["replicas"] = 0.into();
    cluster.create(DEPLOYMENTS, &dependent);

    let berth = |flags: &str| cluster.control_plane.berth(&format!("uninstall {flags}"));
    let obstacles = ["the pod default/bare needs berth", "the Deployment default/gated has the scheduling gate"];
    assert_says(&said(&mut berth("--dry-run"), true), &["Nodes to clean: 2", obstacles[0], obstacles[1]]);
    assert_says(&said(&mut berth("--yes"), false), &["nothing was changed", "--force"]);
    assert_says(&said(&mut berth("--force"), false), &["no terminal"]);
    let policy = "/apis/admissionregistration.k8s.io/v1beta1/mutatingadmissionpolicies/berth-address-request";
    assert!(cluster.get(policy).is_object());
    cluster.delete(&format!("{DEPLOYMENTS}/gated"));
}

pub fn it_leaves_nothing_in_the_api_or_on_the_nodes(cluster: &Cluster) {
    // As the controller leaves it when it is stopped while a node is full.
    cluster.kubectl(&format!("-n {OWN} scale deployment/berth-controller --replicas=0")).run();
    let controllers = format!("/api/v1/namespaces/{OWN}/pods?labelSelector=app.kubernetes.io/name=berth-controller");
    cluster.wait("the controller to stop", &controllers, |pods| items(pods).is_empty());
    let cure = format!("kubectl -n {OWN} describe deploy/berth-controller");
    wait_for("the doctor to miss it", || {
        String::from_utf8_lossy(&plugin(&cluster.control_plane, "doctor --node node1").attempt(b"").stdout)
            .contains(&cure)
    });
    cluster.kubectl("taint node node2 berth.dev/full:NoSchedule example.com/kept:PreferNoSchedule").run();
    let host_ports = || cluster.workers[0].sh("iptables -t nat -S");
    assert_says(&host_ports(), &["--dport 8081"]);

    let told = said(&mut cluster.control_plane.berth("uninstall --yes --force --timeout 120"), true);
    assert!(!told.contains("Left behind"), "{told}");
    assert_says(&told, &[&format!("helm uninstall berth --namespace {OWN}")]);
    assert_no_trace(cluster);
    assert!(!host_ports().contains("8081"), "portmap undid its work");
    assert_says(&cluster.get(&node_path("node2"))["spec"]["taints"].to_string(), &["example.com/kept"]);
    cluster.helm(&format!("uninstall berth --namespace {OWN}")).run();
    assert_says(&said(&mut cluster.control_plane.berth("uninstall --yes --force"), true), &["Nodes to clean: 0"]);
}

fn assert_no_trace(cluster: &Cluster) {
    let kinds = "clusterroles,clusterrolebindings,roles,rolebindings,serviceaccounts,leases,daemonsets,deployments,jobs,\
        validatingadmissionpolicies,validatingadmissionpolicybindings,mutatingadmissionpolicies,\
        mutatingadmissionpolicybindings";
    let names = cluster.kubectl(&format!("get {kinds} --all-namespaces -o name")).run();
    assert!(!names.contains("berth"), "{names}");
    for path in [CRDS, "/apis/networking.k8s.io/v1/ipaddresses"] {
        let list = cluster.get(path);
        let is_ours =
            |it: &&Value| it["spec"]["group"] == "berth.dev" || it["spec"]["parentRef"]["group"] == "berth.dev";
        assert_eq!(items(&list).iter().find(is_ours), None);
    }
    for worker in &cluster.workers {
        let mut node = cluster.get(&node_path(&worker.name));
        (node["status"]["images"], node["metadata"]["managedFields"]) = (Value::Null, Value::Null);
        assert!(!node.to_string().contains("berth.dev/"), "{node}");
        let kernel = worker.sh("ip link; ip route show table all proto 98; ip -6 route show table all proto 98");
        assert!(!kernel.contains(": berth") && !kernel.contains("metric"), "{kernel}");
        assert!(!worker.succeeds("nft list table inet berth"));
        for path in ["/opt/cni/bin/berth-cni", "/etc/cni/net.d/04-berth.conflist", "/sys/fs/bpf/berth"] {
            assert!(!worker.file(path).exists(), "{path}");
        }
        for folder in ["/var/lib/berth", "/run/berth"] {
            let files: Vec<_> = fs::read_dir(worker.file(folder)).into_iter().flatten().collect();
            assert!(files.is_empty(), "{files:?}");
        }
    }
}

pub fn another_plugin_starts_every_pod_and_a_kubelet_restart_fails_none(cluster: &Cluster) {
    cluster.workers.iter().for_each(|worker| worker.install_ptp());
    cluster.patch(&node_path("node1"), &json!({"metadata": {"labels": {LATER: "true"}}}));
    // `bare` was left running by --force, and still requests berth.dev/ip.
    let bare = cluster.get(&pod_path("bare"));
    assert_eq!(bare["spec"]["containers"][0]["resources"]["limits"]["berth.dev/ip"], "1");
    cluster.workers[1].restart_kubelet();
    // The new kubelet has admitted its old pods once it runs a new one.
    cluster.run_pod(&pod_on("newcomer", "node2"));
    let now = cluster.get(&pod_path("bare"));
    assert_eq!([&now["status"]["phase"], &now["metadata"]["uid"]], [&json!("Running"), &bare["metadata"]["uid"]]);

    for name in ["web", "fixed", "pending", "queued", "gated"] {
        let object = running(cluster, name, |pod| condition(&pod["status"], "berth.dev/Allocated").0.is_empty());
        let pod = Pod::of(&object);
        let server = Echo::start(cluster.outside(), Family::V4.exempt());
        assert_eq!(source_seen(&pod, Protocol::Tcp, server.address).unwrap().ip(), pod.ip(Family::V4), "{name}");
    }
}

pub fn it_also_removes_a_plain_manifest(cluster: &Cluster) {
    cluster.delete(&pod_path("bare"));
    let web = running(cluster, "web", |_| true);
    cluster.apply_file(&manifest("masquerade-only.yaml"));
    for worker in &cluster.workers {
        worker.wait_status("the rules", |status| status.condition("Programmed").0 == "True");
    }
    cluster.control_plane.berth("uninstall --yes --timeout 120").run();
    assert_no_trace(cluster);
    assert_eq!(running(cluster, "web", |_| true)["metadata"]["uid"], web["metadata"]["uid"], "ptp's pods stay");
}

/// Makes the DaemonSet's pod on a node, and returns a path at which it goes without a kubelet.
pub fn agent_pod(api: &Api, node: &str) -> String {
    let mut pod = api.get(AGENTS)["spec"]["template"].clone();
    (pod["metadata"]["name"], pod["spec"]["nodeName"]) = (format!("berth-{node}").into(), node.into());
    api.create("/api/v1/namespaces/kube-system/pods", &pod);
    format!("/api/v1/namespaces/kube-system/pods/berth-{node}?gracePeriodSeconds=0")
}

/// Does what the Job controller would. `outcome` is `Complete` or `Failed`.
pub fn finish_job(api: &Api, path: &str, outcome: &str) {
    let (time, is_complete) = ("2026-01-01T00:00:00Z", outcome == "Complete");
    let kinds = [if is_complete { "SuccessCriteriaMet" } else { "FailureTarget" }, outcome];
    let conditions = kinds.map(|kind| json!({"type": kind, "status": "True"}));
    let status = json!({"startTime": time, "completionTime": is_complete.then_some(time), "conditions": conditions});
    api.merge(&format!("{path}/status"), &json!({"status": status}));
}

pub fn unfinished_jobs_and_ownerless_replica_sets_are_in_the_way(api: &ControlPlane) {
    let (jobs, sets) = ("/apis/batch/v1/namespaces/default/jobs", "/apis/apps/v1/namespaces/default/replicasets");
    let gated = |name: &str| {
        let mut pod = pod_on(name, "own");
        pod["spec"]["schedulingGates"] = json!([{"name": "berth.dev/reserve-first"}]);
        pod
    };
    for name in ["busy", "done"] {
        let mut pod = gated(name);
        pod["spec"]["restartPolicy"] = "Never".into();
        api.create(jobs, &json!({"metadata": {"name": name}, "spec": {"template": pod}}));
    }
    finish_job(api, &format!("{jobs}/done"), "Complete");
    api.create(sets, &deployment(&gated("alone")));
    let mut owned = deployment(&gated("owned"));
    owned["metadata"]["ownerReferences"] =
        json!([{"apiVersion": "apps/v1", "kind": "Deployment", "name": "web", "uid": "1", "controller": true}]);
    api.create(sets, &owned);

    let told = said(&mut api.berth("uninstall --dry-run"), true);
    assert_says(&told, &["the Job default/busy has the scheduling gate", "the ReplicaSet default/alone has"]);
    assert!(!told.contains("default/done") && !told.contains("default/owned"), "{told}");
    for (collection, name) in [(jobs, "busy"), (jobs, "done"), (sets, "alone"), (sets, "owned")] {
        api.delete(&format!("{collection}/{name}?propagationPolicy=Background"));
    }
}

/// No kubelet runs the Jobs here.
pub fn it_stops_at_a_node_that_is_not_cleaned_and_can_be_resumed(api: &ControlPlane) {
    // The DaemonSet's nodeSelector matches both, but only the second has had its pod, which never reported.
    [7, 8].into_iter().for_each(|index| MadeUpNode::remote(index).create(api));
    let silent = agent_pod(api, "remote8");
    let lost = MadeUpNode::remote(9);
    lost.create(api);
    api.patch(
        &format!("{}/status", lost.path()),
        &json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}, {"type": "berth.dev/Programmed", "status": "True"}]}}),
    );
    let berth = |flags: &str| api.berth(&format!("uninstall --yes --timeout 2 {flags}"));
    assert_says(&said(&mut berth(""), false), &["the node remote9 is out of reach", "nothing was changed"]);
    api.delete(&lost.path());

    let told = thread::scope(|scope| {
        let run = scope.spawn(|| said(&mut berth(""), false));
        api.wait("the agents to be stopped", AGENTS, |set| set.to_string().contains("berth.dev/uninstalling"));
        api.delete(&silent);
        run.join().unwrap()
    });
    assert_says(&told, &["the cleanup of these nodes", "own (see `kubectl", "remote8 (see", "again"]);
    assert!(!told.contains("remote7"), "{told}");
    let crd = format!("{CRDS}/ipclaims.berth.dev");
    assert!(api.get(&crd).is_object());
    assert_says(&said(&mut berth("--force"), true), &["Nodes to clean: 3", "Left behind"]);
    assert!(api.get(&crd).is_null() && items(&api.get("/apis/batch/v1/jobs")).is_empty());
    assert!(!api.get(&node_path("remote8")).to_string().contains("berth.dev/"));
}
