//! berth in a namespace other than kube-system.

use berth_tests::cluster::{Cluster, ControlPlane, items, manifest, pod_on};
use berth_tests::lab::{Run, wait_for};
use serde_json::{Value, json};

use crate::{assert_says, plugin, said};

/// Holds the Helm release.
pub const OWN: &str = "network";
const BINDING: &str = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/berth";

/// The chart's objects that are in a namespace, as `NAMESPACE KIND NAME`.
fn placed(api: &ControlPlane) -> Vec<String> {
    let kinds = "serviceaccounts,daemonsets,deployments,roles,rolebindings,configmaps";
    let list = api.kubectl(&format!("get {kinds} -A -l app.kubernetes.io/part-of=berth -o json")).run();
    let line = |it: &Value| format!("{} {} {}", it["metadata"]["namespace"], it["kind"], it["metadata"]["name"]);
    items(&serde_json::from_str(&list).unwrap()).iter().map(|it| line(it).replace('"', "")).collect()
}

#[track_caller]
pub fn assert_runs_in(api: &ControlPlane, namespace: &str) {
    let placed = placed(api);
    for line in &placed {
        let moves = [" ServiceAccount ", " DaemonSet ", " Deployment "].iter().any(|kind| line.contains(kind));
        assert_eq!(line.split(' ').next(), Some(if moves { namespace } else { "kube-system" }), "{placed:?}");
    }
    assert!(placed.iter().any(|line| line.contains(" DaemonSet ")), "{placed:?}");
}

pub fn it_works_confined_and_the_plugin_finds_it(cluster: &Cluster) {
    let api = &cluster.control_plane;
    assert_runs_in(api, OWN);
    cluster.add_claim("late", &json!({"className": "fixed"}));
    let version = cluster.set_masquerade_config("nonMasqueradeCIDRs: [10.99.0.0/16, 10.77.0.0/16]");
    for worker in &cluster.workers {
        worker.wait_status("the new config", |status| status["policy"]["version"] == *version);
    }
    // RBAC allows both writes, the first by a Role in kube-system.
    let (metadata, spec) = (json!({"name": "probe"}), json!({"className": "fixed"}));
    let claim = json!({"apiVersion": "berth.dev/v1alpha1", "kind": "IPClaim", "metadata": metadata, "spec": spec});
    for (account, write) in [("berth", "-n kube-system create -f -"), ("berth-controller", "label node node1 a=b")] {
        let write = format!("{write} --dry-run=server --as system:serviceaccount:{OWN}:{account}");
        wait_for(&format!("the policy {account} to refuse a write"), || {
            let refusal = cluster.kubectl(&write).attempt(claim.to_string().as_bytes()).stderr;
            String::from_utf8_lossy(&refusal).contains(&format!("ValidatingAdmissionPolicy '{account}'"))
        });
    }

    // A tenant's pod with the agents' labels, in a namespace that is listed first.
    let mut decoy = pod_on("decoy", "node1");
    decoy["metadata"]["labels"]["app.kubernetes.io/name"] = "berth".into();
    decoy["spec"]["hostNetwork"] = true.into();
    let decoy = cluster.create_pod(&decoy);
    cluster.wait("the pod to run", &decoy, |pod| pod["status"]["phase"] == "Running");
    assert_says(&plugin(api, "status").run(), &["nodes: 2, 2 healthy"]);
    assert_says(&plugin(api, "status --node node1").run(), &["node1"]);
    let told = said(&mut plugin(api, "status --agent-namespace kube-system"), false);
    assert_says(&told, &["no pod in kube-system", "--agent-namespace"]);
    cluster.delete(&format!("{decoy}?gracePeriodSeconds=0"));
}

/// No berth is installed at the start or at the end, and no kubelet runs.
pub fn a_release_stays_put_and_an_interrupted_uninstall_finds_it(api: &ControlPlane) {
    api.helm("uninstall berth --namespace kube-system").run();
    api.kubectl("delete nodes --all").run();
    let helm = |values: &str| {
        let command = format!("upgrade --install berth --namespace {OWN} --create-namespace --set {values}");
        api.helm(&command).arg(manifest("chart")).run()
    };
    for values in ["masqueradeOnly=true", "masqueradeOnly=false"] {
        assert_says(&helm(values), &["is starting in kube-system"]);
        assert_runs_in(api, "kube-system");
    }
    assert_says(&helm(&format!("namespace={OWN}")), &["kubectl -n network rollout status"]);
    assert_runs_in(api, OWN);

    let told = said(&mut plugin(api, "uninstall --yes --agent-namespace other"), false);
    assert_says(&told, &["berth runs in network, not in other"]);
    let agents = format!("/apis/apps/v1/namespaces/{OWN}/daemonsets/berth");
    let set_guard = |is_on: bool| {
        api.kubectl(if is_on { "apply -f -" } else { "delete -f -" }).feed(GUARD);
        let is_refused = || api.request("DELETE", &format!("{agents}?dryRun=All"), "", &Value::Null).unwrap().0 != 200;
        wait_for("the guard to change", || is_refused() == is_on);
    };
    set_guard(true);
    assert_says(&said(&mut api.berth("uninstall --yes"), false), &["7/7", "interrupted"]);
    set_guard(false);
    assert_says(&said(&mut api.berth("uninstall --yes"), true), &["helm uninstall berth --namespace network"]);
    assert_eq!(placed(api), [""; 0]);
    assert!(api.get(BINDING).is_null());

    // Without the binding, only the flag leads there.
    helm("controller.replicas=1");
    api.delete(BINDING);
    plugin(api, &format!("uninstall --yes --agent-namespace {OWN}")).run();
    assert_eq!(placed(api), [""; 0]);
}

/// Stops an uninstall at the last of its workloads.
const GUARD: &str = "
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: guard}
spec:
  matchConstraints:
    resourceRules: [{apiGroups: [apps], apiVersions: [v1], operations: [DELETE], resources: [daemonsets]}]
  validations: [{expression: 'false', message: interrupted}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: guard}
spec: {policyName: guard, validationActions: [Deny]}
";
