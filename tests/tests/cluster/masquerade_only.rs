//! berth in place of ip-masq-agent, beside ptp and host-local.

use berth_tests::cluster::{Cluster, ClusterWithPods, Proxy, items, manifest, pod_on};
use berth_tests::lab::{Echo, Family, Protocol, Run, source_seen, wait_for};
use berth_tests::scenarios;
use serde_json::json;

use crate::policy;

/// A DaemonSet as people run ip-masq-agent, in which only the image is berth's.
const IP_MASQ_AGENT: &str = "
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: ip-masq-agent, namespace: kube-system}
spec:
  selector: {matchLabels: {k8s-app: ip-masq-agent}}
  template:
    metadata: {labels: {k8s-app: ip-masq-agent}}
    spec:
      hostNetwork: true
      containers:
        - name: ip-masq-agent
          image: IMAGE
          args: [--masq-chain=IP-MASQ, -enable-ipv6, --random-fully=false, --logtostderr=true, --v=2]
          securityContext: {privileged: false, capabilities: {add: [NET_ADMIN, NET_RAW]}}
          volumeMounts: [{name: config, mountPath: /etc/config}]
      volumes:
        - name: config
          configMap: {name: ip-masq-agent, optional: true, items: [{key: config, path: ip-masq-agent}]}
";

scenarios! {
    berth_stands_in_for_ip_masq_agent(set_up) {
        in_turn {
            nothing_is_masqueraded_before_berth_comes,
            an_ip_masq_agent_daemon_set_needs_only_its_image_changed,
            the_shipped_manifest_needs_only_net_admin,
        }
    }
}

fn set_up() -> ClusterWithPods<1> {
    let cluster = Cluster::start(&[Proxy::Iptables]);
    cluster.workers[0].install_ptp();
    cluster.load_berth_image();
    let pods = [cluster.run_pod(&pod_on("client", "node1"))];
    ClusterWithPods { pods, cluster }
}

fn masqueraded(ClusterWithPods { pods, cluster }: &ClusterWithPods<1>) -> bool {
    let server = Echo::start(cluster.outside(), Family::V4.masqueraded());
    source_seen(&pods[0], Protocol::Tcp, server.address).unwrap().ip() != pods[0].ip(Family::V4)
}

fn nothing_is_masqueraded_before_berth_comes(fixture: &ClusterWithPods<1>) {
    assert!(!masqueraded(fixture));
}

fn an_ip_masq_agent_daemon_set_needs_only_its_image_changed(fixture: &ClusterWithPods<1>) {
    let ClusterWithPods { pods, cluster } = fixture;
    cluster.apply(&IP_MASQ_AGENT.replace("IMAGE", concat!("berth.dev/berth:", env!("CARGO_PKG_VERSION"))));
    cluster.wait_rollout("ip-masq-agent");
    policy::follow_the_config_map(cluster, pods);

    cluster.kubectl("-n kube-system delete daemonset ip-masq-agent").run();
    cluster.wait("the agent to go", "/api/v1/namespaces/kube-system/pods", |pods| items(pods).is_empty());
    assert!(masqueraded(fixture), "the rules outlive the agent");
}

fn the_shipped_manifest_needs_only_net_admin(fixture: &ClusterWithPods<1>) {
    let ClusterWithPods { pods, cluster } = fixture;
    let worker = &cluster.workers[0];
    worker.nft("add table inet berth; delete table inet berth");
    assert!(!masqueraded(fixture));
    cluster.apply_file(&manifest("masquerade-only.yaml"));
    cluster.wait_rollout("berth-masquerade");
    wait_for("masquerade", || masqueraded(fixture));

    let container = json!({"name": "agent", "env": [{"name": "BERTH_ENABLE_IPV6", "value": "true"}]});
    let path = "/apis/apps/v1/namespaces/kube-system/daemonsets/berth-masquerade";
    cluster.patch(path, &json!({"spec": {"template": {"spec": {"containers": [container]}}}}));
    cluster.wait_rollout("berth-masquerade");
    policy::follow_the_config_map(cluster, pods);

    let status = cluster.kubectl("-n kube-system exec daemonset/berth-masquerade -- berth status").run();
    assert!(status.contains("PolicyValid"), "{status}");
}
