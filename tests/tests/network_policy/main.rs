//! NetworkPolicy and ClusterNetworkPolicy on lab nodes, with a real API server. The tests play the kubelet.

mod adoption;
mod cluster_policy;
mod faults;
mod kernel;
mod lifecycle;
mod support;
mod traffic;

use berth_tests::cluster::Rig;
use berth_tests::scenarios;

scenarios! {
    policies_hold_for_all_traffic(set_up) {
        in_turn {
            adoption::without_policies_there_are_no_rules_and_no_watch_of_other_pods,
            traffic::a_connection_needs_both_sides_and_follows_labels,
            traffic::a_denial_is_explained_counted_and_logged_with_both_names,
            traffic::a_node_reaches_its_pods_and_they_reach_it_by_their_egress,
            traffic::errors_discovery_and_probes_pass_and_nothing_else_gets_round,
            traffic::an_open_connection_is_cut_also_on_the_fast_path,
            traffic::pods_that_start_elsewhere_cost_no_lease,
            cluster_policy::its_definition_may_come_later_and_go_again,
            adoption::audit_reports_and_off_leaves_policy_to_another_engine,
            adoption::ipvs_is_reported,
            adoption::a_rollback_ends_enforcement_and_leaves_no_rule,
        }
    }
}

scenarios! {
    policies_hold_through_a_pods_life_and_an_agents(set_up) {
        in_turn {
            lifecycle::a_new_pod_is_closed_from_its_first_packet,
            lifecycle::peers_go_by_the_status_of_pods_that_run,
            lifecycle::a_pod_keeps_its_rules_until_its_veth_goes,
            lifecycle::a_static_pod_goes_by_its_mirror,
            lifecycle::a_reused_address_inherits_no_rights,
            lifecycle::a_moved_claim_inherits_no_rights,
            faults::a_dead_or_restarted_agent_changes_nothing_and_a_flush_is_repaired,
            faults::without_the_api_only_pods_that_a_policy_could_select_wait,
            faults::an_agent_without_the_rights_says_so_and_starts_pods,
        }
    }
}

fn set_up() -> Rig<2> {
    Rig::start().with_nodes(["one", "two"])
}
