//! What the chart's values do.

use std::process::Command;

use berth_tests::cluster::{Api, ControlPlane, MASQUERADE_CONFIG, manifest};
use berth_tests::lab::Run;

use crate::{assert_says, said};

fn template(values: &str) -> Command {
    let mut command = Command::new("helm");
    command.args(["template", "berth"]).arg(manifest("chart")).args(["--set", values]);
    command
}

#[test]
fn values_reach_the_manifests() {
    let digest = format!("sha256:{}", "a".repeat(64));
    for (values, lines) in [
        ("image.repository=example.com/berth,image.tag=next", &["image: example.com/berth:next"][..]),
        (&format!("image.digest={digest}"), &[&*format!("image: berth.dev/berth@{digest}")]),
        ("cni.confDir=/var/lib/cni conf", &[r#"{path: "/var/lib/cni conf","#]),
        ("agent.args={--tunnel=always},agent.maxUnavailable=10%", &[r#"- "--tunnel=always""#, "maxUnavailable: 10%"]),
        ("apiServer.host=192.0.2.1", &[r#"{name: KUBERNETES_SERVICE_HOST, value: "192.0.2.1"}"#]),
        (
            "metrics.podMonitor.enabled=true,metrics.podMonitor.labels.release=x",
            &["kind: PodMonitor", "    release: x"],
        ),
        ("scheduling.enabled=true,scheduling.apiVersion=v1", &["k8s.io/v1\nkind: MutatingAdmissionPolicy\n"]),
    ] {
        assert_says(&said(&mut template(values), true), lines);
    }
}

#[test]
fn only_the_pods_and_their_accounts_leave_kube_system() {
    let values = "metrics.podMonitor.enabled=true,masquerade.config.masqLinkLocal=true";
    for (flags, expected) in [
        ("--namespace default", "kube-system"),
        ("--namespace network", "network"),
        ("--namespace network --set namespace=default", "default"),
        ("--namespace 123", "\"123\""),
        ("--namespace network --set masqueradeOnly=true", "kube-system"),
    ] {
        for object in said(template(values).args(flags.split(' ')), true).split("\n---\n") {
            let field = |name: &str| object.lines().find_map(|line| line.strip_prefix(name));
            let stays = ["ConfigMap", "Role", "RoleBinding"].contains(&field("kind: ").unwrap_or_default());
            let home = if stays { "kube-system" } else { expected };
            assert!(field("  namespace: ").is_none_or(|it| it == home), "{flags}: {object}");
            if object.contains("\nsubjects:") {
                assert_eq!(field("    namespace: "), Some(expected), "{flags}: {object}");
            }
            if let Some((_, account)) = object.split_once("system:serviceaccount:") {
                assert_eq!(account.split(':').next(), Some(expected.trim_matches('"')), "{flags}");
            }
        }
    }
}

#[test]
fn the_chart_follows_the_clusters_version() {
    let render = |flags: &str, must_succeed| {
        let flags = flags.replace("API", "--api-versions admissionregistration.k8s.io");
        said(template("scheduling.enabled=true").arg("--kube-version").args(flags.split(' ')), must_succeed)
    };
    for (flags, version) in [
        ("1.34.2-eks-1234", "v1beta1"),
        ("1.36.0-gke.1", "v1"),
        ("1.36.1+k3s1 API/v1beta1/MutatingAdmissionPolicy", "v1beta1"),
        ("1.35.0 API/v1beta1/MutatingAdmissionPolicy API/v1/MutatingAdmissionPolicy", "v1"),
        ("1.36.0 API/v1/MutatingAdmissionPolicy --set scheduling.apiVersion=v1beta1", "v1beta1"),
        ("1.33.0-eks-1234 --set scheduling.apiVersion=v1", "v1"),
    ] {
        let kinds = ["Policy", "PolicyBinding"].map(|it| format!("k8s.io/{version}\nkind: MutatingAdmission{it}\n"));
        assert_says(&render(flags, true), &[&kinds[0], &kinds[1]]);
    }
    assert_says(&render("1.34.0 API/v1/ValidatingAdmissionPolicy", false), &["does not serve", "--feature-gates"]);
    assert_says(&render("1.32.9", false), &["kubeVersion"]);
}

#[test]
fn bad_values_are_refused_by_name() {
    for (values, name) in [
        ("agent.tolerate=all", "tolerate"),
        ("agent.maxUnavailable=0", "maxUnavailable"),
        ("namespace=Net/work", "namespace"),
        ("namespace=network,masqueradeOnly=true", "masqueradeOnly runs only in kube-system"),
        ("cni.binDir=bin", "binDir"),
        ("metrics.port=70000", "port"),
        ("scheduling.apiVersion=v2", "apiVersion"),
        ("scheduling.enabled=true,masqueradeOnly=true", "no pod could be scheduled"),
        ("metrics.enabled=false,metrics.podMonitor.enabled=true", "needs metrics.enabled"),
    ] {
        assert_says(&said(&mut template(values), false), &[name]);
    }
}

pub fn helm_takes_over_from_the_manifests(api: &Api) {
    api.helm("install berth --namespace kube-system --take-ownership --set scheduling.enabled=true")
        .arg(manifest("chart"))
        .run();
    let agents = api.get("/apis/apps/v1/namespaces/kube-system/daemonsets/berth");
    assert_eq!(agents["metadata"]["annotations"]["meta.helm.sh/release-name"], "berth");
    assert_eq!(agents["metadata"]["generation"], 1, "no agent restarts");
}

pub fn a_plan_and_the_chart_share_the_config_map_in_either_order(api: &ControlPlane) {
    let plan = api.berth("plan --nodes 3 --pods-within 100.64.0.0/10 -o yaml").run();
    let config_map = plan.rsplit("---\n").next().unwrap();
    let apply = || api.kubectl("apply --server-side --field-manager=berth-plan -f -").feed(config_map);
    let helm = |flags: &str, range: &str| {
        let values = format!("--reuse-values --set masquerade.config.nonMasqueradeCIDRs={{{range}}}");
        api.helm(&format!("upgrade berth --namespace kube-system {values} {flags}")).arg(manifest("chart")).run();
        let both = api.berth("check-config -").feed(&api.get(MASQUERADE_CONFIG).to_string());
        assert_says(&both, &[range, "100.64.0.0/22"]);
    };
    apply();
    helm("--take-ownership", "172.20.0.0/16");
    api.delete(MASQUERADE_CONFIG);
    api.helm("upgrade berth --namespace kube-system --reuse-values").arg(manifest("chart")).run();
    apply();
    helm("", "172.21.0.0/16");
}
