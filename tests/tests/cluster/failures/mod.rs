//! Outages on a real cluster. Each must be healed, or be named with its cure, within a minute.

mod addresses;
mod agents;
mod paths;

use berth_tests::cluster::{Cluster, Proxy, items};
use berth_tests::lab::{Run, wait_for, wait_some};
use berth_tests::scenarios;
use serde_json::Value;

use crate::workstation::Workstation;

scenarios! {
    every_outage_is_healed_or_named(set_up) {
        in_turn {
            paths::a_healthy_cluster_has_no_finding_and_every_path_works,
            agents::a_rolling_update_and_a_drained_node_raise_nothing,
            paths::a_firewall_that_drops_is_named,
            paths::a_dead_egress_address_is_named,
            paths::a_link_that_drops_pod_addresses_is_healed_and_a_blocked_tunnel_named,
        }
        together {
            addresses::the_doctor_says_why_a_pod_is_stuck,
            addresses::one_command_moves_claims_off_a_draining_pool,
            addresses::a_pool_that_kube_proxy_misses_is_named,
        }
        in_turn {
            addresses::a_release_under_a_running_pod_warns_and_the_doctor_names_the_pod,
            agents::a_node_whose_agent_crashes_gets_no_new_pods,
            agents::an_api_connection_that_dies_in_silence_is_shown_and_renewed,
        }
    }
}

fn set_up() -> Cluster {
    let cluster = Cluster::start(&[Proxy::Nftables, Proxy::Iptables]);
    cluster.install_berth();
    cluster.kubectl("-n kube-system rollout status deployment/berth-controller --timeout=180s").run();
    cluster
}

/// What `kubectl berth doctor` finds with these arguments.
#[track_caller]
fn findings(cluster: &Cluster, arguments: &str) -> Vec<Value> {
    let output = Workstation::new(cluster).plugin(&format!("doctor {arguments} -o json")).attempt(b"");
    let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    let findings = report["findings"].as_array().unwrap().clone();
    assert_eq!(output.status.success(), findings.iter().all(|it| it["severity"] != "fault"), "{report:#}");
    findings
}

/// Waits, for a minute at most, until the doctor names this cause and this cure. Returns the finding.
#[track_caller]
fn wait_named(cluster: &Cluster, arguments: &str, cause: &str, cure: &str) -> Value {
    let says = |finding: &Value, key: &str, words| finding[key].as_str().unwrap().contains(words);
    wait_some(&format!("the doctor to say {cause:?} and {cure:?}"), || {
        findings(cluster, arguments).into_iter().find(|it| says(it, "cause", cause) && says(it, "cure", cure))
    })
}

#[track_caller]
fn wait_no_fault(cluster: &Cluster) {
    wait_for("the doctor to find no fault", || findings(cluster, "").iter().all(|it| it["severity"] != "fault"));
    assert!(Workstation::new(cluster).plugin("").run().contains("nodes: 2, 2 healthy"));
}

fn agent_pod(cluster: &Cluster, node: &str) -> Value {
    let selectors = format!("labelSelector=app.kubernetes.io/name=berth&fieldSelector=spec.nodeName={node}");
    items(&cluster.get(&format!("/api/v1/namespaces/kube-system/pods?{selectors}")))
        .first()
        .cloned()
        .unwrap_or_default()
}
