//! Capacity, and blocks that come and go.

use std::collections::BTreeSet;

use berth_tests::cluster::{Rig, claiming, pod_on};
use berth_tests::lab::{Capture, Family, Packet, Pod, Status, condition, wait_for};
use serde_json::{Value, json};

use crate::{
    BLOCK_CLAIMS, RESOURCE, add_block_classes, add_pool, assert_linked, blocks, held_blocks, reach, wait_blocks,
    wait_capacity,
};

const RETIRED: &str = "berth.dev/retired-pod-cidrs";

/// A Pod object that the scheduler has put on `node`.
fn scheduled(name: &str, node: &str) -> Value {
    let mut pod = pod_on(name, node);
    pod["spec"]["nodeName"] = node.into();
    pod["spec"]["terminationGracePeriodSeconds"] = 0.into();
    pod["spec"]["containers"][0]["resources"]["limits"][RESOURCE] = "1".into();
    pod
}

pub fn the_capacity_follows_uncounted_addresses_and_is_restored(Rig { api, nodes: [fixed, _], .. }: &Rig<2>) {
    wait_capacity(api, "fixed", 254);
    let pod = fixed.add_pod();
    wait_capacity(api, "fixed", 253);
    let object = api.create_pod(&scheduled(&pod.name, "fixed"));
    wait_capacity(api, "fixed", 254);
    fixed.node.ip_batch("address add 10.244.1.200/32 dev eth0");
    wait_capacity(api, "fixed", 253);
    for wiped in [json!("0"), Value::Null] {
        let status = json!({"capacity": {RESOURCE: wiped}, "allocatable": {RESOURCE: wiped}});
        api.merge(&format!("{}/status", fixed.object.path()), &json!({"status": status}));
        wait_capacity(api, "fixed", 253);
    }
    api.merge(&format!("{object}/status"), &json!({"status": {"phase": "Succeeded"}}));
    wait_capacity(api, "fixed", 252);
    // As another plugin's pod, whose address is taken already.
    let mut foreign = scheduled("foreign", "fixed");
    foreign["spec"]["containers"][0]["resources"].take();
    let foreign = api.create_pod(&foreign);
    wait_capacity(api, "fixed", 251);
    api.merge(&format!("{foreign}/status"), &json!({"status": {"podIP": "10.244.1.200"}}));
    wait_capacity(api, "fixed", 252);
    api.delete(&foreign);
    fixed.node.ip_batch("address del 10.244.1.200/32 dev eth0");
    fixed.node.del_pod(&pod);
    wait_capacity(api, "fixed", 254);
}

pub fn a_node_says_why_it_has_no_block_until_a_pool_comes(Rig { api, nodes: [fixed, bare], .. }: &Rig<2>) {
    wait_capacity(api, "bare", 0);
    assert!(bare.agent().status().message("Allocated").contains("node-block IPClass"));
    add_block_classes(api);
    api.wait_warning("the refusal", |event| {
        event["reason"] == "BlockRefused" && event["involvedObject"]["name"] == "bare"
    });
    bare.agent().wait_status("the cause", |status| {
        let message = status.message("Allocated");
        blocks(status).len() == 1 && message.contains("no IPv4 block") && message.contains("pool")
    });
    bare.node.cni("ADD", &Pod::new()).set("waitSeconds", 0).run().error(11);

    add_pool(api, "four", "10.244.100.0/24", &json!({}));
    wait_capacity(api, "bare", 4);
    bare.agent().wait_ready();
    assert_eq!((wait_blocks(fixed, 2).len(), held_blocks(api, "fixed")), (2, vec![]), "podCIDRs with room suffice");
}

pub fn a_burst_of_pods_gets_blocks_and_gives_them_back(Rig { api, nodes: [fixed, bare], .. }: &Rig<2>) {
    let (client, first) = (fixed.add_pod(), wait_blocks(bare, 2));
    let pods: Vec<Pod> = (0..9).map(|_| bare.add_pod()).collect();
    let addresses: BTreeSet<_> = pods.iter().flat_map(Pod::ips).collect();
    assert_eq!(addresses.len(), 18);
    assert!(first.iter().all(|it| addresses.contains(&it.network()) && addresses.contains(&it.broadcast())));
    let grown = wait_blocks(bare, 6);
    wait_capacity(api, "bare", 3);
    assert_linked(&client, &pods[8]);
    for family in Family::BOTH {
        assert_eq!(reach(&pods[8], &bare.node.outside, family.masqueraded()), bare.node.ip(family));
    }
    for (_, claim) in held_blocks(api, "bare") {
        let is_programmed = |claim: &Value| condition(&claim["status"], "Programmed").0 == "True";
        api.wait("the claim to be Programmed", &format!("{BLOCK_CLAIMS}/{claim}"), is_programmed);
    }

    // The last pod keeps its blocks, and the spare addresses are found in those.
    pods[..8].iter().for_each(|pod| bare.node.del_pod(pod));
    let kept = wait_blocks(bare, 2);
    assert!(kept.iter().all(|block| pods[8].ips().iter().any(|address| block.contains(address))), "{kept:?}");
    for block in grown.iter().filter(|block| !kept.contains(block)).map(ToString::to_string) {
        wait_for("the routes to go", || !fixed.routes().contains(&block) && !bare.routes().contains(&block));
    }
    assert_linked(&client, &pods[8]);
    bare.node.del_pod(&pods[8]);
    fixed.node.del_pod(&client);
}

/// Only in a pooled block can a pod have the first address, which probes borrow.
pub fn a_pod_with_the_address_that_probes_borrow_sees_nothing_of_them(Rig { nodes: [fixed, bare], .. }: &Rig<2>) {
    const PORT: u16 = 48711;
    let first: Vec<_> = wait_blocks(bare, 2).iter().map(|block| block.network()).collect();
    let (client, pod) = (fixed.add_pod(), bare.node.add_pod_with(|call| call.runtime_config("ips", json!(first))));
    let (mut inside, mut wire) = (Capture::start(&pod, "eth0"), Capture::start(&bare.node, "eth0"));
    for address in first {
        wire.wait_packet("an answer from the pod's address", |it| it.source == (address, PORT).into());
        wire.wait_packet("an answer to it", |it| it.source.port() == PORT && it.destination.ip() == address);
    }
    let is_stray = |it: &&Packet| it.source.port() == PORT || it.destination.port() == PORT;
    assert_eq!(inside.packets().iter().filter(is_stray).count(), 0);
    assert_linked(&client, &pod);
    [fixed, bare].iter().for_each(|member| assert_eq!(member.agent().status().condition("PeersReachable").0, "True"));
    bare.node.del_pod(&pod);
    fixed.node.del_pod(&client);
}

pub fn a_node_grows_for_pods_that_have_not_started(Rig { api, nodes: [_, bare], .. }: &Rig<2>) {
    let paths: Vec<_> = (0..4).map(|n| api.create_pod(&scheduled(&format!("early{n}"), "bare"))).collect();
    wait_capacity(api, "bare", 8);
    assert_eq!(bare.agent().status().attachments(), [] as [Value; 0]);
    paths.iter().for_each(|path| api.delete(path));
    wait_capacity(api, "bare", 4);
    wait_for("the claims to go", || held_blocks(api, "bare").len() == 2);
}

pub fn no_pod_can_name_a_blocks_claim(Rig { api, nodes: [_, bare], .. }: &Rig<2>) {
    let (claim, pod) = (held_blocks(api, "bare").remove(0).1, Pod::new());
    let mut object = claiming(scheduled(&pod.name, "bare"), &claim);
    object["spec"]["serviceAccountName"] = "berth".into();
    api.create("/api/v1/namespaces/kube-system/pods", &object);
    let arguments = format!("K8S_POD_NAMESPACE=kube-system;K8S_POD_NAME={}", pod.name);
    let call = bare.node.cni("ADD", &pod).annotation("berth.dev/claim", &claim).env("CNI_ARGS", &arguments);
    assert!(call.run().error(7).contains("a node's block"));
    api.delete(&format!("/api/v1/namespaces/kube-system/pods/{}", pod.name));
}

pub fn a_block_whose_claim_is_deleted_goes_once_it_is_empty(Rig { api, nodes: [_, bare], .. }: &Rig<2>) {
    let old = bare.add_pod();
    let (block, claim) = held_blocks(api, "bare").into_iter().find(|it| it.0.contains(&old.ip(Family::V4))).unwrap();
    let path = format!("{BLOCK_CLAIMS}/{claim}");
    let uid = api.request("DELETE", &path, "", &Value::Null).unwrap().1["metadata"]["uid"].clone();
    bare.agent().wait_status("another block", |status| blocks(status).len() == 3);
    let new = bare.add_pod();
    assert!(!block.contains(&new.ip(Family::V4)));
    assert_linked(&old, &new);
    assert_eq!(api.get(&path)["status"]["holder"]["nodeName"], "bare");
    [old, new].iter().for_each(|pod| bare.node.del_pod(pod));
    api.wait("the claim to go", &path, |claim| claim["metadata"]["uid"] != uid);
    assert!(!wait_blocks(bare, 2).contains(&block));
}

pub fn a_drained_pod_cidr_is_retired_for_good_and_a_pool_reuses_it(Rig { api, nodes: [fixed, bare], .. }: &Rig<2>) {
    let (old, client, path) = (fixed.add_pod(), bare.add_pod(), fixed.object.path());
    let drain =
        |value: Value| api.merge(&path, &json!({"metadata": {"annotations": {"berth.dev/drain-pod-cidrs": value}}}));
    drain("true".into());
    wait_capacity(api, "fixed", 4);
    let status = fixed.agent().status();
    let draining: Vec<_> = status["blocks"].as_array().unwrap().iter().map(|block| &block["draining"]).collect();
    assert_eq!(draining, [true, true, false, false]);
    let new = fixed.add_pod();
    assert!(Family::BOTH.iter().all(|family| !fixed.node.block(*family).contains(&new.ip(*family))));
    assert_linked(&client, &old);
    assert_eq!(api.get(&path)["metadata"]["annotations"][RETIRED], Value::Null);

    fixed.node.del_pod(&old);
    let is_listed = |node: &Value| node["metadata"]["annotations"][RETIRED] == "10.244.1.0/24,fd00:244:1::/64";
    api.wait("the podCIDRs to be retired", &path, is_listed);
    for family in Family::BOTH {
        wait_for("their routes to go", || fixed.object.route_in(&bare.node, family).is_empty());
        assert_eq!(fixed.object.route_in(&fixed.node, family), "");
    }
    // Neither the end of the drain nor the loss of the annotation brings them back.
    fixed.agent().kill();
    drain(Value::Null);
    api.merge(&path, &json!({"metadata": {"annotations": {RETIRED: null}}}));
    fixed.agent().restart();
    api.wait("the annotation to return", &path, is_listed);
    assert!(wait_blocks(fixed, 2).iter().all(|block| !fixed.object.blocks.contains(block)));

    add_pool(api, "reused", "10.244.1.0/24", &json!({}));
    api.merge("/apis/berth.dev/v1alpha1/ippools/four", &json!({"spec": {"drain": true}}));
    let is_ready = |pool: &Value| condition(&pool["status"], "Ready").0 == "True";
    api.wait("the new pool", "/apis/berth.dev/v1alpha1/ippools/reused", is_ready);
    let pods: Vec<Pod> = (0..4).map(|_| bare.add_pod()).collect();
    assert!(fixed.node.block(Family::V4).contains(&pods[3].ip(Family::V4)), "{}", pods[3].result);
    assert_linked(&new, &pods[3]);
    pods.iter().chain([&client]).for_each(|pod| bare.node.del_pod(pod));
    fixed.node.del_pod(&new);
}

/// Neither Node has a podCIDR by now.
pub fn blocks_are_reached_through_the_tunnel_with_its_mtu(Rig { nodes: [fixed, bare], .. }: &Rig<2>) {
    let pods = [(fixed, bare), (bare, fixed)].map(|(member, other)| {
        // A route through the router puts the other node off-link.
        for family in Family::BOTH {
            member.node.ip_batch(&format!("route add {} via {}", other.node.ip(family), family.gateway()));
        }
        member.agent().wait_status("a tunnelled peer", |status| status["peers"]["tunnelled"] == 1);
        member.add_pod()
    });
    assert_linked(&pods[0], &pods[1]);
    assert_eq!(pods[0].json("ip -j link show eth0")[0]["mtu"], 1450);
    for family in Family::BOTH {
        assert_eq!(reach(&pods[0], &bare.node, bare.node.ip(family)), pods[0].ip(family));
    }
    fixed.node.del_pod(&pods[0]);
    bare.node.del_pod(&pods[1]);
}

pub fn a_family_whose_class_has_gone_is_named_and_can_be_ended(Rig { api, nodes: [_, bare], .. }: &Rig<2>) {
    let old = bare.add_pod();
    let unmarked = json!({"metadata": {"annotations": {"berth.dev/is-node-block-class": null}}});
    api.merge("/apis/berth.dev/v1alpha1/ipclasses/six", &unmarked);
    let is_named = |status: &Status| status["notices"].to_string().contains("cannot get more IPv6");
    bare.agent().wait_status("the notice", is_named);

    for (_, claim) in held_blocks(api, "bare").iter().filter(|(block, _)| block.addr().is_ipv6()) {
        api.request("DELETE", &format!("{BLOCK_CLAIMS}/{claim}"), "", &Value::Null).unwrap();
    }
    bare.agent().wait_status("the notice to go", |status| !is_named(status));
    let pods: Vec<Pod> = (0..5).map(|_| bare.add_pod()).collect();
    assert!(pods.iter().flat_map(Pod::ips).all(|address| address.is_ipv4()));
    assert_eq!(reach(&bare.node, &old, old.ip(Family::V6)), bare.node.ip(Family::V6));
    bare.node.del_pod(&old);
    wait_for("the last IPv6 block to go", || held_blocks(api, "bare").iter().all(|(block, _)| block.addr().is_ipv4()));
}
