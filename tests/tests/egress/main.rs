//! EgressPolicies on lab nodes, with a real API server and controller. The tests play the kubelet.

mod addresses;
mod failover;
mod outages;
mod selection;
mod support;
mod traffic;

use berth_tests::cluster::Gateways;
use berth_tests::scenarios;

scenarios! {
    pods_leave_with_the_source_that_their_policy_gives(set_up) {
        in_turn {
            addresses::without_policies_a_node_has_nothing_for_them,
            traffic::replicas_leave_from_one_address_and_others_keep_the_nodes,
            traffic::a_translated_flow_takes_the_fast_path_and_learns_its_mtu,
            traffic::network_policy_is_judged_first_and_no_pod_reaches_a_gateways_device,
            traffic::a_gateway_that_runs_out_of_ports_counts_it,
            selection::the_first_policy_decides_and_explain_names_it,
            selection::a_flow_with_no_address_or_no_gateway_is_dropped_and_counted,
            selection::a_label_change_moves_open_flows_and_shows_no_other_source,
            addresses::several_addresses_share_the_pods_and_the_gateways,
            addresses::bad_policies_are_refused_with_their_cause,
            addresses::a_retained_address_returns_to_its_policy,
            outages::a_dead_or_restarted_agent_changes_nothing_and_drift_is_repaired,
            outages::without_the_api_gateways_serve_and_only_covered_pods_wait,
            outages::an_old_agent_keeps_the_policy_from_being_programmed,
        }
    }
}

scenarios! {
    gateways_fail_over_and_are_never_two(set_up) {
        in_turn {
            failover::a_cordoned_gateway_hands_over,
            failover::a_node_whose_agent_is_dead_is_passed_over,
            failover::a_hundred_pod_starts_and_ten_failovers_show_no_wrong_source_and_no_second_owner,
        }
    }
}

/// `three` sends through the tunnel, and the others by direct routes.
fn set_up() -> Gateways {
    Gateways::start(|name, launch| {
        launch.args(["--export-table=100", if name == "three" { "--tunnel=always" } else { "--tunnel=auto" }])
    })
}
