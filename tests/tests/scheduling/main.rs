//! Capacity and growing blocks: with the real scheduler and kubelets, and on lab nodes for the faults.

mod bgp;
mod export;
mod faults;
mod growth;
mod placement;

use berth_tests::cluster::{Api, Member, Rig, items, node_path};
use berth_tests::lab::{Family, Pod, Status, reach};
use berth_tests::scenarios;
use ipnet::IpNet;
use serde_json::{Value, json};

const RESOURCE: &str = "berth.dev/ip";
const BLOCK_CLAIMS: &str = "/apis/berth.dev/v1alpha1/namespaces/kube-system/ipclaims";
/// Short of the defaults, so that a few pods and seconds show everything.
const SETTINGS: [(&str, &str); 2] = [("BERTH_SPARE_ADDRESSES", "1"), ("BERTH_BLOCK_RETURN_DELAY", "2s")];

scenarios! {
    blocks_grow_and_shrink_and_outlast_faults(set_up) {
        in_turn {
            growth::the_capacity_follows_uncounted_addresses_and_is_restored,
            growth::a_node_says_why_it_has_no_block_until_a_pool_comes,
            growth::a_burst_of_pods_gets_blocks_and_gives_them_back
                after [a_node_says_why_it_has_no_block_until_a_pool_comes],
            growth::a_pod_with_the_address_that_probes_borrow_sees_nothing_of_them
                after [a_node_says_why_it_has_no_block_until_a_pool_comes],
            growth::a_node_grows_for_pods_that_have_not_started
                after [a_node_says_why_it_has_no_block_until_a_pool_comes],
            growth::no_pod_can_name_a_blocks_claim after [a_node_says_why_it_has_no_block_until_a_pool_comes],
            growth::a_block_whose_claim_is_deleted_goes_once_it_is_empty
                after [a_node_says_why_it_has_no_block_until_a_pool_comes],
            faults::a_restart_without_the_api_keeps_the_blocks_even_with_no_store
                after [a_node_says_why_it_has_no_block_until_a_pool_comes],
            faults::after_a_reboot_no_pod_starts_until_the_api_confirms_the_blocks
                after [a_node_says_why_it_has_no_block_until_a_pool_comes],
            faults::a_block_whose_hold_is_lost_has_its_pods_cut_off
                after [a_node_says_why_it_has_no_block_until_a_pool_comes],
            growth::a_drained_pod_cidr_is_retired_for_good_and_a_pool_reuses_it
                after [a_node_says_why_it_has_no_block_until_a_pool_comes],
            growth::blocks_are_reached_through_the_tunnel_with_its_mtu
                after [a_drained_pod_cidr_is_retired_for_good_and_a_pool_reuses_it],
            faults::a_deleted_nodes_blocks_are_freed_and_it_gives_them_up_on_return
                after [a_drained_pod_cidr_is_retired_for_good_and_a_pool_reuses_it],
            growth::a_family_whose_class_has_gone_is_named_and_can_be_ended
                after [a_node_says_why_it_has_no_block_until_a_pool_comes],
        }
    }
}

/// The Node `fixed` has podCIDRs, and `bare` has none.
fn set_up() -> Rig<2> {
    let rig = Rig::start().with_controller().with_agents(["fixed", "bare"], |_, _, launch| {
        SETTINGS.iter().fold(launch, |launch, (key, value)| launch.env(key, value)).spawn()
    });
    rig.nodes[0].object.create(&rig);
    rig.nodes[1].register_without_pod_cidrs(&rig);
    rig
}

/// Makes the node-block classes `four` and `six`, of four addresses a block. Only `six` gets a pool.
fn add_block_classes(api: &Api) {
    api.add_object("ippools", "IPPool", "six", &json!({"cidr": "fd00:244:100::/120", "classNames": ["six"]}));
    let classes = "/apis/berth.dev/v1alpha1/ipclasses";
    api.wait("the kind to be served", classes, Value::is_object);
    for (name, family, length) in [("four", "IPv4", 30), ("six", "IPv6", 126)] {
        let metadata = json!({"name": name, "annotations": {"berth.dev/is-node-block-class": "true"}});
        let spec = json!({"ipFamily": family, "prefixLength": length});
        api.create(
            classes,
            &json!({"apiVersion": "berth.dev/v1alpha1", "kind": "IPClass", "metadata": metadata, "spec": spec}),
        );
    }
}

fn add_pool(api: &Api, name: &str, cidr: &str, scope: &Value) {
    api.add_object("ippools", "IPPool", name, &json!({"cidr": cidr, "classNames": ["four"], "scope": scope}));
}

/// The blocks that `node` holds, with the names of their claims.
fn held_blocks(api: &Api, node: &str) -> Vec<(IpNet, String)> {
    let claims = api.get(BLOCK_CLAIMS);
    let held = items(&claims).iter().filter(|claim| claim["status"]["holder"]["nodeName"] == node);
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    held.map(|claim| (text(&claim["status"]["address"]).parse().unwrap(), text(&claim["metadata"]["name"]))).collect()
}

#[track_caller]
fn wait_capacity(api: &Api, node: &str, pods: u32) {
    api.wait(&format!("a capacity of {pods}"), &node_path(node), |node| {
        ["capacity", "allocatable"].iter().all(|key| node["status"][key][RESOURCE] == *pods.to_string())
    });
}

/// Waits until the node has these many blocks, none of them draining.
#[track_caller]
fn wait_blocks(member: &Member, count: usize) -> Vec<IpNet> {
    blocks(&member.agent().wait_status(&format!("{count} blocks"), |status| {
        blocks(status).len() == count && !status["blocks"].to_string().contains(r#""draining":true"#)
    }))
}

fn blocks(status: &Status) -> Vec<IpNet> {
    status["blocks"].as_array().unwrap().iter().map(|block| block["cidr"].as_str().unwrap().parse().unwrap()).collect()
}

#[track_caller]
fn assert_linked(one: &Pod, other: &Pod) {
    for family in Family::BOTH {
        assert_eq!(reach(one, other, other.ip(family)), one.ip(family));
        assert_eq!(reach(other, one, one.ip(family)), other.ip(family));
    }
}
