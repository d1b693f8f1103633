//! Two agents on lab nodes and a controller, against a real API server. The tests play the kubelet.

use std::sync::{Mutex, MutexGuard};

use berth_tests::cluster::{ControlPlane, Daemon, MadeUpNode, claiming, manifest, pod_on};
use berth_tests::lab::{Agent, Call, Family, Node, POLICY, Pod, Reply, Run, wait_some};
use serde_json::json;

use crate::{faults, multus, network_status, reach, routes, together};

pub struct Member {
    agent: Mutex<Agent>,
    /// An ordinary pod.
    pub client: Pod,
    pub object: MadeUpNode,
    pub node: Node,
}

pub struct Rig {
    pub nodes: [Member; 2],
    pub controller: Option<Daemon>,
    pub api: ControlPlane,
}

#[test]
fn holds_are_routed_and_outlast_faults() {
    let [one, two, control_plane] = Node::several();
    let api = ControlPlane::start(control_plane);
    api.apply_file(&manifest("berth.yaml"));
    api.set_masquerade_config(POLICY);
    // The agents start without berth's kinds, which ordinary pods must not need.
    api.kubectl("delete crd ipclaims.berth.dev ipallocations.berth.dev").run();
    let nodes = [("one", one), ("two", two)].map(|(name, node)| {
        let object = MadeUpNode::of(name, &node);
        object.create(&api);
        let agent = Mutex::new(api.agent(&node, name).start());
        Member { agent, client: node.add_pod(), object, node }
    });
    for Member { client, .. } in &nodes {
        reach(&nodes[0].client, client, client.ip(Family::V4));
    }
    let notices = nodes[0].agent().status()["notices"].to_string();
    assert!(!notices.contains("IPClaims") && !notices.contains("IPAllocations"), "{notices}");

    api.apply_file(&manifest("berth.yaml"));
    let controller = Some(api.controller());
    api.add_class("four", "10.200.0.0/24", json!({}));
    api.add_class("six", "fd00:200::/112", json!({}));
    let mut rig = Rig { nodes, controller, api };
    together!(
        &rig,
        [
            routes::a_move_takes_the_old_route_and_conntrack_entries_with_it,
            routes::traffic_for_an_unheld_address_stays_on_the_node,
            routes::a_pod_gets_prefixes_and_several_addresses_with_the_first_as_primary,
            routes::a_pod_gets_all_its_claims_or_none,
            routes::of_two_pods_that_race_for_the_same_claims_one_wins,
            routes::an_address_in_two_scopes_is_programmed_once,
            routes::a_class_without_masquerade_shows_its_address_from_the_first_packet,
            routes::a_claim_of_one_rack_is_held_only_on_that_racks_nodes,
            routes::a_retained_address_returns_to_a_later_claims_pod,
            routes::bad_requests_are_refused_with_their_cause,
            multus::every_annotation_is_honoured_when_the_caller_passes_none,
            multus::a_pod_that_the_watch_lacks_waits_unless_it_is_static,
            network_status::berths_entry_joins_the_others,
            network_status::no_entry_of_a_concurrent_writer_is_lost,
        ]
    );
    together!(&rig, [faults::a_restart_with_neither_store_nor_api_changes_nothing_and_a_release_waits_for_the_api]);
    together!(&rig, [faults::a_reboot_frees_the_hold_and_keeps_the_address]);
    together!(&rig, [faults::a_crash_during_an_add_leaves_no_hold_behind]);
    together!(&rig, [faults::a_dead_node_keeps_its_hold_until_it_is_released_and_gives_it_up_on_return]);
    together!(&rig, [faults::a_node_that_is_tainted_or_registers_again_loses_its_holds]);
    together!(&rig, [routes::a_later_block_passes_over_live_allocations]);
    rig.api.add_claim("alone", &json!({"className": "four"}));
    rig.api.add_claim("alone6", &json!({"className": "six"}));
    rig.controller = None;
    together!(&rig, [routes::pods_move_with_the_controller_down_and_through_the_tunnel]);
}

impl Member {
    pub fn agent(&self) -> MutexGuard<'_, Agent> {
        self.agent.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}

impl Rig {
    /// Creates a Pod object that names `claims`, and prepares its sandbox's ADD.
    pub fn prepare(&self, member: &Member, claims: &str) -> (Pod, Call) {
        let pod = Pod::new();
        let mut object = claiming(pod_on(&pod.name, &member.object.name), claims);
        object["spec"]["nodeName"] = member.object.name.as_str().into();
        self.api.create_pod(&object);
        let call = member.node.cni("ADD", &pod).annotation("berth.dev/claim", claims);
        (pod, call)
    }

    #[track_caller]
    pub fn add(&self, member: &Member, claims: &str) -> Pod {
        let (pod, call) = self.prepare(member, claims);
        Pod { result: insist(&call).ok(), ..pod }
    }

    /// The message with which a new pod on `claims` is refused.
    #[track_caller]
    pub fn refusal(&self, member: &Member, claims: &str, code: u64) -> String {
        insist(&self.prepare(member, claims).1).error(code)
    }
}

/// Like a kubelet, tries again while it is told to, as on a slow machine it may be.
#[track_caller]
pub fn insist(call: &Call) -> Reply {
    wait_some("an answer other than 'try later'", || Some(call.run()).filter(|reply| reply.json["code"] != 11))
}
