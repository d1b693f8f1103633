//! What the chart's values do.

use std::process::Command;

use berth_tests::cluster::{Api, manifest};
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
fn bad_values_are_refused_by_name() {
    for (values, name) in [
        ("agent.tolerate=all", "tolerate"),
        ("agent.maxUnavailable=0", "maxUnavailable"),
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
