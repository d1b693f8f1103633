//! Two agents on lab nodes and a controller, against a real API server. The tests play the kubelet.

use std::sync::{Mutex, MutexGuard, PoisonError};

use berth_tests::cluster::{ControlPlane, Daemon, MadeUpNode, manifest};
use berth_tests::lab::{Agent, Family, Node, POLICY, Pod, Status, wait_some};
use ipnet::IpNet;
use serde_json::json;

use crate::{SETTINGS, faults, growth, in_turn, reach};

pub struct Member {
    agent: Mutex<Agent>,
    pub object: MadeUpNode,
    pub node: Node,
}

pub struct Rig {
    /// Its Node has podCIDRs.
    pub fixed: Member,
    /// Its Node has none.
    pub bare: Member,
    _controller: Daemon,
    pub api: ControlPlane,
}

#[test]
fn blocks_grow_and_shrink_and_outlast_faults() {
    let [fixed, bare, control_plane] = Node::several();
    let api = ControlPlane::start(control_plane);
    api.apply_file(&manifest("berth.yaml"));
    api.set_masquerade_config(POLICY);
    let _controller = api.controller();
    let [fixed, bare] = [("fixed", fixed), ("bare", bare)].map(|(name, node)| {
        let launch = SETTINGS.iter().fold(api.agent(&node, name), |launch, (key, value)| launch.env(key, value));
        Member { agent: Mutex::new(launch.spawn()), object: MadeUpNode::of(name, &node), node }
    });
    fixed.object.create(&api);
    bare.register_without_pod_cidrs(&api);
    in_turn!(
        &Rig { fixed, bare, _controller, api },
        [
            growth::the_capacity_follows_uncounted_addresses_and_is_restored,
            growth::a_node_says_why_it_has_no_block_until_a_pool_comes,
            growth::a_burst_of_pods_gets_blocks_and_gives_them_back,
            growth::a_node_grows_for_pods_that_have_not_started,
            growth::no_pod_can_name_a_blocks_claim,
            growth::a_block_whose_claim_is_deleted_goes_once_it_is_empty,
            faults::a_restart_without_the_api_keeps_the_blocks_even_with_no_store,
            faults::after_a_reboot_no_pod_starts_until_the_api_confirms_the_blocks,
            faults::a_block_whose_hold_is_lost_has_its_pods_cut_off,
            growth::a_drained_pod_cidr_is_retired_for_good_and_a_pool_reuses_it,
            growth::blocks_are_reached_through_the_tunnel_with_its_mtu,
            faults::a_deleted_nodes_blocks_are_freed_and_it_gives_them_up_on_return,
            growth::a_family_whose_class_has_gone_is_named_and_can_be_ended,
        ]
    );
}

impl Member {
    pub fn agent(&self) -> MutexGuard<'_, Agent> {
        self.agent.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn register_without_pod_cidrs(&self, api: &ControlPlane) {
        api.create("/api/v1/nodes", &json!({"metadata": {"name": self.object.name}}));
        self.object.report_addresses(api);
    }

    /// Like a kubelet, tries again if the node is full or not ready, as on a slow machine it may be.
    #[track_caller]
    pub fn add_pod(&self) -> Pod {
        let pod = Pod::new();
        let add = || Some(self.node.cni("ADD", &pod).run().json).filter(|result| result["code"].is_null());
        Pod { result: wait_some("the pod's ADD", add), ..pod }
    }

    /// Waits until it has these many blocks, none of them draining.
    #[track_caller]
    pub fn wait_blocks(&self, count: usize) -> Vec<IpNet> {
        blocks(&self.agent().wait_status(&format!("{count} blocks"), |status| {
            blocks(status).len() == count && !status["blocks"].to_string().contains(r#""draining":true"#)
        }))
    }

    pub fn routes(&self) -> String {
        self.node.sh("ip route show table all proto 98; ip -6 route show table all proto 98")
    }
}

pub fn blocks(status: &Status) -> Vec<IpNet> {
    status["blocks"].as_array().unwrap().iter().map(|block| block["cidr"].as_str().unwrap().parse().unwrap()).collect()
}

#[track_caller]
pub fn assert_linked(one: &Pod, other: &Pod) {
    for family in Family::BOTH {
        assert_eq!(reach(one, other, other.ip(family)), one.ip(family));
        assert_eq!(reach(other, one, one.ip(family)), other.ip(family));
    }
}
