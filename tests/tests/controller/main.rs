//! The controller against a real API server, with no nodes. Scenarios use ranges of their own, so most run together.

mod blocks;
mod claims;
mod crowd;
mod faults;
mod gates;
mod monitoring;
mod pods;
mod pools;
mod proxy;
mod proxy_server;
mod reclaim;
mod scopes;
mod support;
mod taints;

use berth_tests::cluster::Rig;
use berth_tests::scenarios;

scenarios! {
    classes_pools_and_claims_behave_as_documented(|| Rig::start().with_controller()) {
        together {
            pods::the_examples_give_a_first_address_after_an_event_has_said_what_is_missing,
            pods::a_pod_gets_all_of_its_classes_or_none_and_they_end_with_it,
            pods::an_ipam_claim_takes_its_networks_classes_and_always_gives_its_addresses_up,
            blocks::a_node_draws_on_its_rows_pool_and_a_returned_block_is_never_retained,
            blocks::only_the_nodes_deletion_takes_its_blocks_away,
            blocks::a_class_that_cannot_give_blocks_says_why,
            blocks::the_manifests_of_a_plan_apply_and_give_blocks,
            blocks::a_pod_cidr_is_reused_only_once_its_own_node_has_retired_it,
            taints::a_full_node_is_tainted_until_it_has_room_or_the_policy_arrives,
            gates::a_pod_waits_for_its_claim_and_each_of_its_terms_is_then_narrowed,
            gates::a_pod_that_uses_no_claim_loses_the_gate_and_nothing_else,
            gates::a_pod_with_no_node_gets_a_zone_that_suits_it_and_has_room,
            gates::a_pods_claims_and_its_ipam_claim_end_up_in_one_zone,
            gates::a_pod_that_no_node_could_carry_is_told_why,
            claims::a_claim_binds_once_and_both_sides_record_it,
            claims::bad_objects_and_edits_are_refused_by_the_api_server,
            claims::a_claim_that_cannot_bind_says_why_and_binds_once_it_can,
            claims::retain_keeps_an_address_for_the_same_name_until_its_lease_ends,
            claims::a_hold_outlasts_the_claims_deletion_and_ends_on_an_operators_word,
            claims::a_lost_allocation_is_written_again_and_a_stray_one_collected,
            claims::a_namespace_selector_fails_closed,
            pools::reservations_are_allocations_that_no_claim_gets,
            pools::a_draining_pool_shows_who_remains_and_a_deleted_one_waits_for_them,
            pools::an_overlapping_pool_is_not_used_and_says_why,
            pools::a_pool_says_when_it_is_nearly_full_and_when_it_has_room_again,
            pools::a_count_that_berth_cannot_hold_is_refused,
            reclaim::an_address_is_retained_though_its_class_or_its_claims_finalizer_has_gone,
            scopes::each_rack_gets_a_pool_of_its_own_on_demand,
            scopes::cycles_of_parents_are_refused,
            scopes::pools_are_carved_from_carved_pools,
            scopes::each_scope_of_uniqueness_carves_the_same_range_for_itself,
            scopes::scopes_may_hold_the_same_address_and_the_class_shows_the_fullest,
        }
        in_turn {
            taints::a_controller_that_may_not_taint_removes_the_taints
                after [a_full_node_is_tainted_until_it_has_room_or_the_policy_arrives],
            reclaim::the_last_releases_allocations_learn_their_policy_and_it_still_reads_them,
            faults::times_that_a_tenant_sets_do_not_matter,
            faults::an_unreadable_claim_is_named_once_and_keeps_its_address,
            proxy::commands_take_the_way_that_kubectl_takes,
            proxy::the_controller_and_the_agent_work_through_a_proxy,
        }
    }
}
