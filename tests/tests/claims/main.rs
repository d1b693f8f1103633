//! Pods that keep their addresses: on real kubelets, and on lab nodes for the faults that need a hand on the agent.

mod faults;
mod multus;
mod network_status;
mod restore;
mod routes;
mod workloads;

use berth_tests::cluster::{Api, Rig, claim_path, manifest};
use berth_tests::lab::{Family, Run, condition, reach};
use berth_tests::scenarios;
use serde_json::{Value, json};

scenarios! {
    holds_are_routed_and_outlast_faults(set_up) {
        together {
            routes::a_move_takes_the_old_route_and_conntrack_entries_with_it,
            routes::a_release_costs_a_node_that_never_called_the_address_no_flush,
            routes::traffic_for_an_unheld_address_stays_on_the_node,
            routes::a_pod_gets_prefixes_and_several_addresses_with_the_first_as_primary,
            routes::a_pod_gets_all_its_claims_or_none,
            routes::of_two_pods_that_race_for_the_same_claims_one_wins,
            routes::an_address_in_two_scopes_is_programmed_once,
            routes::a_class_without_masquerade_shows_its_address_from_the_first_packet,
            routes::a_claim_of_one_rack_is_held_only_on_that_racks_nodes,
            routes::a_retained_address_returns_to_a_later_claims_pod,
            routes::bad_requests_are_refused_with_their_cause,
            routes::no_pool_gives_out_an_address_that_the_nodes_network_needs,
            multus::every_annotation_is_honoured_when_the_caller_passes_none,
            multus::a_pod_that_the_watch_lacks_waits_unless_it_is_static,
            network_status::berths_entry_joins_the_others,
            network_status::no_entry_of_a_concurrent_writer_is_lost,
        }
        in_turn {
            faults::a_restart_with_neither_store_nor_api_changes_nothing_and_a_release_waits_for_the_api,
            faults::a_reboot_frees_the_hold_and_keeps_the_address,
            faults::a_crash_during_an_add_leaves_no_hold_behind,
            faults::a_dead_node_keeps_its_hold_until_it_is_released_and_gives_it_up_on_return,
            faults::a_node_that_is_tainted_or_registers_again_loses_its_holds,
            restore::after_a_restore_of_etcd_all_recovers_and_no_address_in_use_is_given_out,
            routes::a_later_block_passes_over_live_allocations,
            routes::pods_move_with_the_controller_down_and_through_the_tunnel,
        }
    }
}

fn set_up() -> Rig<2> {
    let rig = Rig::start();
    // The agents start without berth's kinds, which ordinary pods must not need.
    rig.kubectl("delete crd ipclaims.berth.dev ipallocations.berth.dev").run();
    let rig = rig.with_nodes(["one", "two"]);
    for member in &rig.nodes {
        reach(rig.nodes[0].client(), member.client(), member.client().ip(Family::V4));
    }
    let notices = rig.nodes[0].agent().status()["notices"].to_string();
    assert!(!notices.contains("IPClaims") && !notices.contains("IPAllocations"), "{notices}");

    rig.apply_file(&manifest("berth.yaml"));
    let rig = rig.with_controller();
    rig.add_class("four", "10.200.0.0/24", json!({}));
    rig.add_class("six", "fd00:200::/112", json!({}));
    rig
}

/// Waits until the claim is Programmed for `pod`, and returns it.
#[track_caller]
fn wait_carried(api: &Api, claim: &str, pod: &str) -> Value {
    api.wait("the claim to be Programmed", &claim_path(claim), |claim| {
        claim["status"]["holder"]["podName"] == pod && condition(&claim["status"], "Programmed").0 == "True"
    })
}

#[track_caller]
fn wait_unheld(api: &Api, claim: &str) {
    let claim = api.wait("the hold to end", &claim_path(claim), |claim| claim["status"]["holder"].is_null());
    assert_eq!(["Allocated", "Programmed"].map(|kind| condition(&claim["status"], kind).0), ["True", "False"]);
}
