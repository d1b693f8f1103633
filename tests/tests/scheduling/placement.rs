//! Two Nodes with no podCIDRs, in racks whose pools have one block of four addresses each at first.

use berth_tests::cluster::{Cluster, Pod, Proxy, claim_path, claiming, items, manifest, node_path, pod_on, pod_path};
use berth_tests::lab::{Family, Run, condition, wait_for};
use berth_tests::scenarios;
use ipnet::IpNet;
use serde_json::{Value, json};

use crate::{RESOURCE, SETTINGS, add_block_classes, add_pool, held_blocks, reach, wait_capacity};

const RACK: &str = "example.com/rack";
const OUT_OF_ADDRESSES: &str = "OutOfberth.dev/ip";
/// Each node's name, its rack, and the range of that rack's pools.
const NODES: [(&str, &str, &str); 2] = [("node1", "a", "10.244.10.0/24"), ("node2", "b", "10.244.20.0/24")];

scenarios! {
    pods_are_scheduled_only_where_they_get_an_address(set_up) {
        after_all_above {
            nodes_without_pod_cidrs_become_ready_on_their_racks_blocks,
            with_one_node_full_pods_go_to_the_other,
            with_both_full_the_surplus_stays_unscheduled,
        }
        together {
            pods_that_use_no_block_get_no_request_and_run_on_full_nodes
                after [with_both_full_the_surplus_stays_unscheduled],
            a_gated_pod_lands_on_the_rack_of_its_claim after [with_both_full_the_surplus_stays_unscheduled],
        }
        after_all_above {
            a_kubelet_restart_on_a_full_node_fails_no_pod,
            adding_a_pool_lets_the_surplus_run,
            a_racks_pods_get_that_racks_addresses,
            grown_blocks_are_routed_and_masqueraded,
            scaling_down_returns_the_blocks,
            no_sandbox_failed_and_no_agent_crashed_or_was_refused,
        }
    }
}

fn set_up() -> Cluster {
    let cluster = Cluster::start_without_pod_cidrs(&[Proxy::Nftables, Proxy::Nftables]);
    cluster.load_berth_image();
    cluster.apply_file(&manifest("berth.yaml"));
    let settings = SETTINGS.map(|(key, value)| format!("{key}={value}")).join(" ");
    cluster.kubectl(&format!("-n kube-system set env daemonset/berth {settings}")).run();
    cluster.apply_file(&manifest("scheduling.yaml"));
    cluster
}

fn set_path(name: &str) -> String {
    format!("/apis/apps/v1/namespaces/default/replicasets/{name}")
}

/// A pod that may go to any node.
fn anywhere(name: &str) -> Value {
    let mut pod = pod_on(name, "");
    pod["spec"]["nodeSelector"] = Value::Null;
    pod
}

fn start_set(cluster: &Cluster, pod: &Value, replicas: u32) {
    let (name, labels) = (&pod["metadata"]["name"], &pod["metadata"]["labels"]);
    let spec = json!({"replicas": replicas, "selector": {"matchLabels": labels}, "template": pod});
    cluster.create(&set_path(""), &json!({"metadata": {"name": name}, "spec": spec}));
}

fn pods_path(set: &str) -> String {
    format!("/api/v1/namespaces/default/pods?labelSelector=name={set}")
}

#[track_caller]
fn wait_pods(cluster: &Cluster, set: &str, count: usize, wanted: impl Fn(&Value) -> bool) -> Vec<Value> {
    let list =
        cluster.wait("the pods", &pods_path(set), |list| items(list).len() == count && items(list).iter().all(&wanted));
    items(&list).to_vec()
}

fn is_running(pod: &Value) -> bool {
    pod["status"]["phase"] == "Running"
}

fn request(pod: &Value) -> &Value {
    &pod["spec"]["containers"][0]["resources"]["requests"][RESOURCE]
}

fn admitted(cluster: &Cluster, pod: &Value) -> Value {
    cluster.create("/api/v1/namespaces/default/pods?dryRun=All", pod)
}

fn nodes_without_pod_cidrs_become_ready_on_their_racks_blocks(cluster: &Cluster) {
    for (node, rack, _) in NODES {
        let object = cluster.merge(&node_path(node), &json!({"metadata": {"labels": {RACK: rack}}}));
        assert_eq!((condition(&object["status"], "Ready").0, &object["spec"]["podCIDRs"]), ("False", &Value::Null));
    }
    add_block_classes(cluster);
    for (_, rack, range) in NODES {
        add_pool(cluster, rack, &range.replace("/24", "/30"), &json!({RACK: rack}));
    }
    cluster.wait_rollout("berth");
    cluster.wait_nodes_ready();
    NODES.iter().for_each(|(node, ..)| wait_capacity(cluster, node, 4));
    wait_for("the policy to be in force", || request(&admitted(cluster, &anywhere("probe"))) == "1");
}

fn with_one_node_full_pods_go_to_the_other(cluster: &Cluster) {
    start_set(cluster, &pod_on("first", "node1"), 4);
    wait_pods(cluster, "first", 4, |pod| pod["spec"]["nodeName"] == "node1");
    let mut pod = anywhere("second");
    let term = json!({"matchExpressions": [{"key": RACK, "operator": "In", "values": ["a"]}]});
    pod["spec"]["affinity"]["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"] =
        json!([{"weight": 100, "preference": term}]);
    start_set(cluster, &pod, 4);
    wait_pods(cluster, "first", 4, is_running);
    for pod in wait_pods(cluster, "second", 4, is_running) {
        assert_eq!(pod["spec"]["nodeName"], "node2");
    }
}

#[track_caller]
fn wait_surplus_unscheduled(cluster: &Cluster) {
    let is_refused = |pod: &Value| pod["status"]["conditions"].to_string().contains("2 Insufficient berth.dev/ip");
    for pod in wait_pods(cluster, "surplus", 2, is_refused) {
        assert_eq!((&pod["status"]["phase"], &pod["spec"]["nodeName"]), (&json!("Pending"), &Value::Null));
    }
}

fn with_both_full_the_surplus_stays_unscheduled(cluster: &Cluster) {
    start_set(cluster, &anywhere("surplus"), 2);
    wait_surplus_unscheduled(cluster);
    for worker in &cluster.workers {
        worker.wait_status("word of the empty pool", |status| {
            status["advertised"] == 4 && status["notices"].to_string().contains("cannot get another IPv4 block")
        });
        worker.wait_status("a cure for a node that grows already", |status| {
            let message = status.message("Allocated");
            message.contains("gets no further block")
                && message.contains("add an IPPool")
                && !message.contains("let it grow")
        });
    }
}

fn on_host(name: &str, node: &str) -> Value {
    let mut pod = pod_on(name, node);
    pod["spec"]["hostNetwork"] = true.into();
    pod
}

fn pods_that_use_no_block_get_no_request_and_run_on_full_nodes(cluster: &Cluster) {
    let mut mirror = anywhere("mirror");
    mirror["metadata"]["annotations"]["kubernetes.io/config.mirror"] = "hash".into();
    mirror["spec"]["nodeName"] = "node1".into();
    assert_eq!(request(&admitted(cluster, &mirror)), &Value::Null);

    cluster.add_class("fixed", "10.200.0.0/24", json!({}));
    cluster.add_claim("fixed", &json!({"className": "fixed"}));
    for pod in cluster.run_pods([&on_host("host", "node2"), &claiming(pod_on("claiming", "node1"), "fixed")]) {
        assert_eq!(request(&cluster.get(&pod.api_path())), &Value::Null, "{}", pod.name);
    }
}

fn a_gated_pod_lands_on_the_rack_of_its_claim(cluster: &Cluster) {
    cluster.add_object("ipclasses", "IPClass", "racked", &json!({"ipFamily": "IPv4"}));
    let claim = json!({"className": "racked", "scope": {RACK: "b"}});
    cluster.add_object("namespaces/default/ipclaims", "IPClaim", "racked", &claim);
    let mut pod = claiming(anywhere("gated"), "racked");
    pod["spec"]["schedulingGates"] = json!([{"name": "berth.dev/reserve-first"}]);
    let path = cluster.create_pod(&pod);
    let claim = claim_path("racked");
    cluster.wait("the claim to be refused", &claim, |claim| condition(&claim["status"], "Allocated").0 == "False");
    assert_eq!(condition(&cluster.get(&path)["status"], "PodScheduled"), ("False", "SchedulingGated"));

    let pool = json!({"cidr": "10.201.0.0/28", "classNames": ["racked"], "scope": {RACK: "b"}});
    cluster.add_object("ippools", "IPPool", "racked", &pool);
    let pod = cluster.wait("the pod to run", &path, is_running);
    assert_eq!(pod["spec"]["nodeName"], "node2");
    assert_eq!(pod["status"]["podIP"], cluster.get(&claim)["status"]["address"]);
    assert!(pod["spec"].to_string().contains(RACK), "nothing confines it: {}", pod["spec"]);
}

fn a_kubelet_restart_on_a_full_node_fails_no_pod(cluster: &Cluster) {
    let sandboxes = |set| -> Vec<Value> {
        let pods = items(&cluster.get(&pods_path(set))).to_vec();
        let status = pods.iter().map(|pod| &pod["status"]);
        status.map(|it| json!([it["phase"], it["podIPs"], it["containerStatuses"][0]["containerID"]])).collect()
    };
    let before = ["first", "second"].map(sandboxes);
    // What a kubelet does when it registers before its device manager has started, which a test cannot arrange.
    let zeroed = json!({"status": {"capacity": {RESOURCE: "0"}, "allocatable": {RESOURCE: "0"}}});
    cluster.merge(&format!("{}/status", node_path("node2")), &zeroed);
    wait_capacity(cluster, "node2", 4);
    cluster.workers.iter().for_each(|worker| worker.restart_kubelet());
    // A kubelet admits its old pods before a new one.
    cluster.run_pods([&on_host("witness1", "node1"), &on_host("witness2", "node2")]);
    NODES.iter().for_each(|(node, ..)| wait_capacity(cluster, node, 4));
    assert_eq!(["first", "second"].map(sandboxes), before);
    wait_surplus_unscheduled(cluster);
}

fn adding_a_pool_lets_the_surplus_run(cluster: &Cluster) {
    add_pool(cluster, "more", "10.244.20.128/28", &json!({RACK: "b"}));
    for pod in wait_pods(cluster, "surplus", 2, is_running) {
        assert_eq!(pod["spec"]["nodeName"], "node2");
    }
    wait_capacity(cluster, "node2", 8);
    wait_capacity(cluster, "node1", 4);
}

fn a_racks_pods_get_that_racks_addresses(cluster: &Cluster) {
    for (set, count, (node, _, range)) in [("first", 4, NODES[0]), ("second", 4, NODES[1]), ("surplus", 2, NODES[1])] {
        for pod in wait_pods(cluster, set, count, is_running) {
            let address: std::net::IpAddr = pod["status"]["podIP"].as_str().unwrap().parse().unwrap();
            assert!(range.parse::<IpNet>().unwrap().contains(&address), "{address} on {node}");
        }
    }
}

fn grown_blocks_are_routed_and_masqueraded(cluster: &Cluster) {
    let [old, grown] = ["first", "surplus"].map(|set| Pod::of(&items(&cluster.get(&pods_path(set)))[0]));
    for family in Family::BOTH {
        assert_eq!(reach(&old, &grown, grown.ip(family)), old.ip(family));
        assert_eq!(reach(&grown, &old, old.ip(family)), grown.ip(family));
        assert_eq!(reach(&grown, cluster.outside(), family.masqueraded()), cluster.workers[1].ip(family));
    }
}

fn scaling_down_returns_the_blocks(cluster: &Cluster) {
    let held = held_blocks(cluster, "node2");
    for set in ["surplus", "second"] {
        cluster.merge(&set_path(set), &json!({"spec": {"replicas": 0}}));
    }
    wait_capacity(cluster, "node2", 4);
    wait_for("one block of each family to be left", || held_blocks(cluster, "node2").len() == 2);
    let kept = held_blocks(cluster, "node2");
    let returned: Vec<_> = held.iter().filter(|block| !kept.contains(block)).collect();
    assert_eq!(returned.len(), 2, "{held:?}");
    for (block, _) in returned {
        cluster.wait("the allocation to go", "/apis/berth.dev/v1alpha1/ipallocations", |list| {
            items(list).iter().all(|allocation| allocation["spec"]["address"] != *block.to_string())
        });
        for worker in &cluster.workers {
            let state = || worker.sh("ip route; ip -6 route; nft list table inet berth");
            wait_for("the block's routes and rules to go", || !state().contains(&block.to_string()));
        }
    }
    assert!(is_running(&cluster.get(&pod_path("gated"))));
}

fn no_sandbox_failed_and_no_agent_crashed_or_was_refused(cluster: &Cluster) {
    let events = cluster.get("/api/v1/namespaces/default/events");
    let is_failure =
        |event: &&Value| event["reason"] == "FailedCreatePodSandBox" || event["reason"] == OUT_OF_ADDRESSES;
    assert_eq!(items(&events).iter().find(is_failure), None);
    let agents = cluster.get("/api/v1/namespaces/kube-system/pods?labelSelector=app.kubernetes.io/name=berth");
    let restarts: Vec<_> =
        items(&agents).iter().map(|pod| &pod["status"]["containerStatuses"][0]["restartCount"]).collect();
    assert_eq!(restarts, [0, 0]);
    let refused: Vec<_> = cluster.control_plane.agent_requests().into_iter().filter(|it| it.code == 403).collect();
    assert!(refused.is_empty(), "{refused:#?}");
}
