//! The how-to's examples and other workloads, with the shipped manifest on two kubelets.

use std::net::{IpAddr, SocketAddr};

use berth_tests::cluster::{Cluster, ClusterWithPods, Pod, Proxy, claim_path, claiming, items, pod_on, pod_path};
use berth_tests::lab::{Echo, Family, Flow, Protocol, Run, source_seen, wait_for};
use berth_tests::scenarios;
use serde_json::{Value, json};

use crate::{reach, wait_carried, wait_unheld};

const HOW_TO: &str = include_str!("../../../docs/fixed-addresses.md");
const IPAM_CLAIMS: &str = "/apis/k8s.cni.cncf.io/v1alpha1/namespaces/default/ipamclaims";

scenarios! {
    workloads_keep_their_addresses(set_up) {
        together {
            a_deployments_address_follows_it_to_another_node,
            a_stateful_sets_slots_keep_their_addresses_until_scaled_away,
            an_ipam_claim_keeps_its_address_through_deletion_and_scaling_to_zero,
            a_second_pod_waits_for_a_held_claim_and_the_first_is_undisturbed,
            a_claim_in_use_outlasts_its_deletion,
            a_pod_with_several_classes_gets_all_or_none_and_serves_a_service,
            outside_hosts_reach_an_announced_address_wherever_it_moves,
        }
        after_all_above {
            agents_lacked_no_right_and_read_no_ordinary_pod,
        }
    }
}

fn set_up() -> ClusterWithPods {
    let cluster = Cluster::start(&[Proxy::Nftables, Proxy::Iptables]);
    cluster.install_berth();
    apply_example(&cluster, "Set up a class");
    apply_example(&cluster, "Reach it from outside the cluster");
    cluster.add_class("lan6", "2001:db8::80:0/112", json!({"announce": true, "masquerade": false}));
    let pods = cluster.run_pods([&pod_on("client1", "node1"), &pod_on("client2", "node2")]);
    ClusterWithPods { pods, cluster }
}

fn agents_lacked_no_right_and_read_no_ordinary_pod(world: &ClusterWithPods) {
    let requests = world.cluster.control_plane.agent_requests();
    let refused: Vec<_> = requests.iter().filter(|request| request.code == 403).collect();
    assert!(refused.is_empty(), "{refused:#?}");
    let for_clients: Vec<_> =
        requests.iter().filter(|it| it.uri.contains("/pods/client") && it.verb == "get").collect();
    assert!(for_clients.is_empty(), "an ordinary ADD asks the API nothing: {for_clients:#?}");
}

/// Applies the YAML under a heading of the how-to, with an image that the nodes have.
fn apply_example(cluster: &Cluster, heading: &str) {
    let (_, section) = HOW_TO.split_once(&format!("## {heading}\n")).expect("the how-to has the heading");
    let example = section.split("```").nth(1).and_then(|block| block.strip_prefix("yaml")).expect("it has an example");
    let image = pod_on("", "")["spec"]["containers"][0]["image"].to_string();
    cluster.apply(&example.replace("nginx", &image));
}

fn labelled(app: &str) -> String {
    format!("/api/v1/namespaces/default/pods?labelSelector=app={app}")
}

/// Waits for a running pod of `app` that satisfies `wanted`.
#[track_caller]
fn running(cluster: &Cluster, app: &str, wanted: impl Fn(&Value) -> bool) -> (Pod, Value) {
    let fits = |pod: &&Value| {
        pod["status"]["phase"] == "Running" && pod["metadata"]["deletionTimestamp"].is_null() && wanted(pod)
    };
    let pods = cluster.wait("a pod to run", &labelled(app), |pods| items(pods).iter().any(|pod| fits(&pod)));
    let object = items(&pods).iter().find(fits).cloned().unwrap_or_default();
    (Pod::of(&object), object)
}

/// Every node's pod reaches `pod`, and neither side's source is hidden.
#[track_caller]
fn assert_networked(ClusterWithPods { pods: clients, .. }: &ClusterWithPods, pod: &Pod, address: IpAddr) {
    let family = Family::of(address);
    assert_eq!(pod.ip(family), address);
    for client in clients {
        assert_eq!(reach(client, pod, address), client.ip(family));
        assert_eq!(reach(pod, client, client.ip(family)), address);
    }
}

fn a_deployments_address_follows_it_to_another_node(world @ ClusterWithPods { cluster, .. }: &ClusterWithPods) {
    let address = IpAddr::from([10, 200, 0, 10]);
    apply_example(cluster, "Keep one address");
    let (pod, object) = running(cluster, "web", |_| true);
    assert_eq!(object["status"]["podIPs"], json!([{"ip": address}]), "it has no address from a node's block");
    wait_carried(cluster, "web", &pod.name);
    assert_networked(world, &pod, address);

    let other = cluster.workers.iter().find(|worker| object["spec"]["nodeName"] != *worker.name).unwrap();
    let placement = json!({"nodeSelector": {"kubernetes.io/hostname": other.name}});
    cluster
        .patch("/apis/apps/v1/namespaces/default/deployments/web", &json!({"spec": {"template": {"spec": placement}}}));
    let (pod, _) = running(cluster, "web", |pod| pod["spec"]["nodeName"] == *other.name);
    assert_eq!(wait_carried(cluster, "web", &pod.name)["status"]["holder"]["nodeName"], *other.name);
    assert_networked(world, &pod, address);
    assert_eq!(reach(&pod, cluster.outside(), Family::V4.masqueraded()), other.ip(Family::V4));
}

fn a_stateful_sets_slots_keep_their_addresses_until_scaled_away(
    world @ ClusterWithPods { cluster, .. }: &ClusterWithPods,
) {
    apply_example(cluster, "One address for each replica");
    let mut slots = ["db-0", "db-1"].map(|slot| running(cluster, "db", |pod| pod["metadata"]["name"] == slot));
    assert_ne!(slots[0].0.ip(Family::V4), slots[1].0.ip(Family::V4));

    for redeploy in ["delete pod db-0 db-1 --wait=false", "rollout restart statefulset db"] {
        cluster.kubectl(redeploy).run();
        slots = slots.map(|(old, object)| {
            let is_successor = |pod: &Value| {
                pod["metadata"]["name"] == *old.name && pod["metadata"]["uid"] != object["metadata"]["uid"]
            };
            let successor = running(cluster, "db", is_successor);
            assert_networked(world, &successor.0, old.ip(Family::V4));
            successor
        });
    }
    cluster.kubectl("scale statefulset db --replicas 1").run();
    cluster.wait("the slot's claim to end", &claim_path("db-1.fixed"), Value::is_null);
    wait_carried(cluster, "db-0.fixed", "db-0");
    cluster.kubectl("delete statefulset db --wait=false").run();
    cluster.wait("the last claim to end", &claim_path("db-0.fixed"), Value::is_null);
}

fn an_ipam_claim_keeps_its_address_through_deletion_and_scaling_to_zero(
    world @ ClusterWithPods { cluster, .. }: &ClusterWithPods,
) {
    cluster.wait("the controller to install the kind", IPAM_CLAIMS, Value::is_object);
    apply_example(cluster, "Use an IPAMClaim");
    let (first, _) = running(cluster, "vm", |_| true);
    let address = first.ip(Family::V4);
    let path = format!("{IPAM_CLAIMS}/vm");
    let claim = cluster.wait("its pod", &path, |claim| claim["status"]["ownerPod"]["name"] == *first.name);
    assert_eq!(claim["status"]["ips"], json!([format!("{address}/24")]));
    let annotation =
        |pod: &Value| pod["metadata"]["annotations"]["k8s.v1.cni.cncf.io/network-status"].as_str().map(String::from);
    let text = annotation(&cluster.wait("network-status", &first.api_path(), |pod| annotation(pod).is_some())).unwrap();
    let networks: Value = serde_json::from_str(&text).unwrap();
    let mac = &first.json("ip -j link show eth0")[0]["address"];
    assert_eq!(
        networks,
        json!([{"name": "berth", "interface": "eth0", "ips": [address], "mac": mac, "default": true}])
    );

    cluster.delete(&first.api_path());
    assert_networked(world, &running(cluster, "vm", |_| true).0, address);
    cluster.kubectl("scale deployment vm --replicas 0").run();
    cluster.wait("no pod", &labelled("vm"), |pods| items(pods).is_empty());
    assert_eq!(cluster.get(&path)["status"]["ips"], claim["status"]["ips"]);

    // Multus's way of naming the claim wins over the other.
    let annotations = json!({
        "k8s.ovn.org/primary-udn-ipamclaim": "missing",
        "v1.multus-cni.io/default-network": r#"[{"name": "default", "ipam-claim-reference": "vm"}]"#,
    });
    let spec = json!({"replicas": 1, "template": {"metadata": {"annotations": annotations}}});
    cluster.patch("/apis/apps/v1/namespaces/default/deployments/vm", &json!({"spec": spec}));
    assert_networked(world, &running(cluster, "vm", |_| true).0, address);

    cluster.kubectl("delete deployment/vm ipamclaim/vm --wait=false").run();
    cluster.wait("the address to be given up", &claim_path("vm.ipam-ipv4"), Value::is_null);
}

fn a_second_pod_waits_for_a_held_claim_and_the_first_is_undisturbed(
    world @ ClusterWithPods { cluster, pods: clients }: &ClusterWithPods,
) {
    let address = cluster.add_claim("one", &json!({"className": "fixed"})).addr();
    let first = cluster.run_pod(&claiming(pod_on("first", "node1"), "one"));
    assert_networked(world, &first, address);
    let server = Echo::start(&first, address);
    let flow = Flow::start(&clients[1], Protocol::Udp, server.address);

    let second = cluster.create_pod(&claiming(pod_on("second", "node2"), "one"));
    let event = cluster.wait_warning("the refusal", |event| event["involvedObject"]["name"] == "second");
    assert_eq!(event["reason"], "ErrorAllocatingPod");
    assert!(event["message"].as_str().unwrap().contains("held by pod first on node node1"), "{event}");
    assert_eq!(
        cluster.get(&second)["status"]["containerStatuses"][0]["state"]["waiting"]["reason"],
        "ContainerCreating"
    );
    flow.advance(100);
    flow.stop().assert_unbroken();

    cluster.delete(&first.api_path());
    let second = Pod::of(&cluster.wait("the second pod to run", &second, |pod| pod["status"]["phase"] == "Running"));
    assert_networked(world, &second, address);
}

fn a_claim_in_use_outlasts_its_deletion(world @ ClusterWithPods { cluster, .. }: &ClusterWithPods) {
    let address = cluster.add_claim("doomed", &json!({"className": "fixed"})).addr();
    let pod = cluster.run_pod(&claiming(pod_on("user", "node2"), "doomed"));
    cluster.kubectl("delete ipclaim doomed --wait=false").run();
    assert_networked(world, &pod, address);
    assert!(wait_carried(cluster, "doomed", "user")["metadata"]["deletionTimestamp"].is_string());

    cluster.delete(&pod_path("user"));
    cluster.wait("the claim to go", &claim_path("doomed"), Value::is_null);
    for worker in &cluster.workers {
        wait_for("its routes to go", || worker.sh(&format!("ip route show {address}")).is_empty());
    }
}

fn a_pod_with_several_classes_gets_all_or_none_and_serves_a_service(
    world @ ClusterWithPods { cluster, pods: clients }: &ClusterWithPods,
) {
    let mut object = pod_on("both", "node1");
    object["metadata"]["annotations"] = json!({"berth.dev/class": "fixed,later"});
    let path = cluster.create_pod(&object);
    let event = cluster.wait_warning("the refusal", |event| event["involvedObject"]["name"] == "both");
    assert_eq!(event["reason"], "ErrorAllocatingPod");
    assert!(cluster.get(&path)["status"]["podIPs"].is_null());

    cluster.add_class("later", "fd00:200::/112", json!({}));
    let pod = Pod::of(&cluster.wait("the pod to run", &path, |pod| pod["status"]["phase"] == "Running"));
    let addresses = Family::BOTH.map(|family| pod.ip(family));
    assert!(addresses[0].to_string().starts_with("10.200.0.") && addresses[1].to_string().starts_with("fd00:200::"));
    addresses.into_iter().for_each(|address| assert_networked(world, &pod, address));

    let server = Echo::start(&pod, addresses[0]);
    let spec = json!({"selector": {"name": "both"}, "ports": [{"port": 80, "targetPort": server.address.port()}]});
    let service =
        cluster.create("/api/v1/namespaces/default/services", &json!({"metadata": {"name": "both"}, "spec": spec}));
    let service = SocketAddr::new(serde_json::from_value(service["spec"]["clusterIP"].clone()).unwrap(), 80);
    for client in clients {
        wait_for("the Service to answer", || source_seen(client, Protocol::Tcp, service).is_ok());
    }
    cluster.delete(&path);
    cluster.wait("its claims to end", &claim_path(""), |all| !all.to_string().contains("\"both."));
}

fn outside_hosts_reach_an_announced_address_wherever_it_moves(ClusterWithPods { cluster, .. }: &ClusterWithPods) {
    let outside = cluster.outside();
    let addresses = ["lan", "lan6"].map(|class| cluster.add_claim(class, &json!({"className": class})).addr());
    for (round, worker) in cluster.workers.iter().enumerate() {
        let pod = cluster.run_pod(&claiming(pod_on(&format!("public{round}"), &worker.name), "lan,lan6"));
        let mac = &worker.json("ip -j link show eth0")[0]["address"];
        for (address, family) in addresses.into_iter().zip(Family::BOTH) {
            // Nothing is sent to the address meanwhile, so only an announcement can correct the entry.
            if round > 0 {
                wait_for("the announcement", || {
                    outside.json(&format!("ip -j neighbour show {address}"))[0]["lladdr"] == *mac
                });
            }
            assert_eq!(reach(outside, &pod, address), family.gateway());
            assert_eq!(reach(&pod, outside, family.masqueraded()), address, "the address is its outbound source");
        }
        cluster.delete(&pod.api_path());
        wait_unheld(cluster, "lan");
        wait_for("the node to stop answering", || worker.sh("ip neighbour show proxy").is_empty());
    }
}
