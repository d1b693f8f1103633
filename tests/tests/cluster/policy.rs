//! The masquerade ConfigMap, as an outside host sees it.

use berth_tests::cluster::{CLUSTER_PATIENCE, Cluster, ClusterWithPods, MASQUERADE_CONFIG, Pod, Worker};
use berth_tests::lab::{Echo, Family, POLICY, Protocol, source_seen, wait_within};

/// Exempts what [`POLICY`] masquerades, and the other way round.
const REVERSED: &str = "nonMasqueradeCIDRs: [203.0.113.0/24, '2001:db8:ffff::/64']\n";

/// Which of the outside host's addresses see a pod's own address.
#[derive(Clone, Copy, Debug)]
enum Exempt {
    /// The defaults have the private IPv4 ranges and nothing of IPv6.
    Defaults,
    AsPolicy,
    AsReversed,
}

fn wait_sources(cluster: &Cluster, worker: &Worker, pod: &Pod, exempt: Exempt) {
    for family in Family::BOTH {
        let keeps_address = match exempt {
            Exempt::Defaults => [family == Family::V4, false],
            Exempt::AsPolicy => [true, false],
            Exempt::AsReversed => [false, true],
        };
        for (destination, keeps) in [family.exempt(), family.masqueraded()].into_iter().zip(keeps_address) {
            let server = Echo::start(cluster.outside(), destination);
            let expected = if keeps { pod.ip(family) } else { worker.ip(family) };
            for protocol in Protocol::BOTH {
                wait_within(CLUSTER_PATIENCE, &format!("{destination} to see {expected} ({exempt:?})"), || {
                    source_seen(pod, protocol, server.address).ok().filter(|seen| seen.ip() == expected)
                });
            }
        }
    }
}

/// Takes the ConfigMap through its life, from absent to absent. `pods` has one on each worker.
pub fn follow_the_config_map(cluster: &Cluster, pods: &[Pod]) {
    let everywhere = |exempt, source: &str| {
        for (worker, pod) in cluster.workers.iter().zip(pods) {
            wait_sources(cluster, worker, pod, exempt);
            worker.wait_status("the policy's source", |status| status["policy"]["source"] == source);
        }
    };
    everywhere(Exempt::Defaults, "defaults");
    cluster.set_masquerade_config(POLICY);
    everywhere(Exempt::AsPolicy, "config");
    cluster.set_masquerade_config(REVERSED);
    everywhere(Exempt::AsReversed, "config");
    cluster.delete(MASQUERADE_CONFIG);
    everywhere(Exempt::Defaults, "defaults");
}

pub fn masquerade_follows_the_config_map_as_it_is_created_edited_and_deleted(installed: &ClusterWithPods) {
    follow_the_config_map(&installed.cluster, &installed.pods);
}

pub fn a_bad_config_map_raises_an_event_and_changes_nothing(ClusterWithPods { pods, cluster }: &ClusterWithPods) {
    let worker = &cluster.workers[0];
    let good = cluster.set_masquerade_config(REVERSED);
    worker.wait_status("the ConfigMap's version", |status| status["policy"]["version"] == *good);

    cluster.set_masquerade_config("nonMasqueradeCIDRs: [10.99.0.0/33]\n");
    let status = worker.wait_status("the refusal", |status| status.condition("PolicyValid") == ("False", "Invalid"));
    assert_eq!(status["policy"]["version"], *good);
    cluster.wait_warning("an Event that names the bad range", |event| {
        event["message"].as_str().is_some_and(|text| text.contains("10.99.0.0/33"))
    });
    wait_sources(cluster, worker, &pods[0], Exempt::AsReversed);

    let mended = cluster.set_masquerade_config(POLICY);
    for worker in &cluster.workers {
        worker.wait_status("the mended policy", |status| {
            status["policy"]["version"] == *mended && status.condition("PolicyValid") == ("True", "Loaded")
        });
    }
}
