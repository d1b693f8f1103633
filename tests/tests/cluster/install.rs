//! The shipped manifest and image, on two dual-stack nodes that had no network plugin.

use berth_tests::cluster::{Cluster, ClusterWithPods, Proxy, items, node_path, pod_on};
use berth_tests::lab::{Family, condition};
use berth_tests::scenarios;
use serde_json::{Value, json};

use crate::{egress, history, kubectl, network_policy, policy, reports, traffic};

pub const CONDITIONS: [&str; 2] = ["berth.dev/Allocated", "berth.dev/Programmed"];
/// The port that Services and hostPorts lead to in a pod.
pub const PORT: u16 = 8080;
pub const HOST_PORT: u16 = 8081;

scenarios! {
    the_shipped_manifest_networks_a_cluster(set_up) {
        in_turn {
            pods_get_addresses_from_their_nodes_pod_cidrs,
            reports::both_conditions_are_true_on_nodes_and_open_pods_readiness_gates,
            traffic::pods_reach_each_other_directly,
            traffic::services_work_under_both_proxy_modes,
            traffic::host_ports_reach_pods,
        }
        together {
            kubectl::explain_finds_pods_and_services after [services_work_under_both_proxy_modes],
            kubectl::a_claim_is_explained_and_summed_up after [pods_reach_each_other_directly],
            kubectl::the_doctor_covers_the_cluster after [pods_reach_each_other_directly],
            kubectl::mistakes_are_named,
        }
        in_turn {
            policy::masquerade_follows_the_config_map_as_it_is_created_edited_and_deleted,
            policy::a_bad_config_map_raises_an_event_and_changes_nothing,
            traffic::long_flows_take_the_fast_path,
            reports::a_failed_add_shows_on_the_pod_until_its_cause_has_gone,
            traffic::rolling_the_daemon_set_loses_no_packet,
            history::three_pods_and_a_masqueraded_port_are_found_across_an_upgrade after [rolling_the_daemon_set_loses_no_packet],
            traffic::pods_reach_each_other_through_vxlan,
            network_policy::services_are_judged_by_their_backends_and_real_clients after [pods_reach_each_other_through_vxlan],
            network_policy::real_pods_are_judged_from_their_start_to_their_end after [pods_reach_each_other_through_vxlan],
            egress::the_how_to_gives_replicas_on_every_node_one_address after [services_work_under_both_proxy_modes, rolling_the_daemon_set_loses_no_packet],
            network_policy::the_manuals_example_gives_the_manuals_answer,
        }
        after_all_above {
            the_agents_never_crashed_or_lacked_a_permission,
        }
    }
}

/// Each pod is gated on both conditions, and has a hostPort.
fn set_up() -> ClusterWithPods {
    let cluster = Cluster::start(&[Proxy::Nftables, Proxy::Iptables]);
    for worker in &cluster.workers {
        assert_eq!(condition(&cluster.get(&node_path(&worker.name))["status"], "Ready").0, "False");
    }
    cluster.install_berth();
    let ports =
        ["TCP", "UDP"].map(|protocol| json!({"protocol": protocol, "containerPort": PORT, "hostPort": HOST_PORT}));
    let mut pods = [gated("one", "node1"), gated("two", "node2")];
    pods.iter_mut().for_each(|pod| pod["spec"]["containers"][0]["ports"] = json!(ports));
    let pods = cluster.run_pods(pods.each_ref());
    ClusterWithPods { pods, cluster }
}

pub fn gated(name: &str, node: &str) -> Value {
    let mut pod = pod_on(name, node);
    pod["spec"]["readinessGates"] = json!(CONDITIONS.map(|kind| json!({"conditionType": kind})));
    pod
}

fn pods_get_addresses_from_their_nodes_pod_cidrs(ClusterWithPods { pods, cluster }: &ClusterWithPods) {
    for (pod, worker) in pods.iter().zip(&cluster.workers) {
        let status = worker.wait_status("the pod's attachment", |status| !pod.attachment(status).is_null());
        assert_eq!(pod.attachment(&status)["addresses"], json!(Family::BOTH.map(|family| pod.ip(family))));
        assert!(Family::BOTH.iter().all(|family| worker.block(*family).contains(&pod.ip(*family))), "{status}");
    }
}

fn the_agents_never_crashed_or_lacked_a_permission(ClusterWithPods { cluster, .. }: &ClusterWithPods) {
    let agents = cluster.get("/api/v1/namespaces/kube-system/pods?labelSelector=app.kubernetes.io/name=berth");
    let restarts: Vec<_> =
        items(&agents).iter().map(|pod| &pod["status"]["containerStatuses"][0]["restartCount"]).collect();
    assert_eq!(restarts, [0, 0]);
    let requests = cluster.control_plane.agent_requests();
    let refused: Vec<_> = requests.iter().filter(|request| request.code == 403).collect();
    assert!(!requests.is_empty() && refused.is_empty(), "{refused:#?}");
}
