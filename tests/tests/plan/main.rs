//! `berth plan`, which needs no cluster. The controller's suite applies its manifests.

use std::process::Command;

use berth_tests::lab::{Run, binary};
use serde_json::{Value, json};

const WORKLOAD: &str = "--services 50 --replicas 10 --pod-cpu 0.5 --pod-memory 1GB --node-cpu 6 --node-memory 12GB";

fn berth(arguments: &str) -> Command {
    let mut command = Command::new(binary("berth"));
    command.args(arguments.split_whitespace());
    command
}

#[track_caller]
fn plan(arguments: &str) -> Value {
    serde_json::from_str(&berth(&format!("plan -o json {arguments}")).run()).unwrap()
}

fn cidrs(plan: &Value) -> [&str; 4] {
    ["nodes", "pods", "services", "controlPlane"].map(|key| plan["ranges"][key]["cidr"].as_str().unwrap())
}

#[test]
fn at_twofold_headroom_110_pods_need_a_24_so_an_18_serves_64_nodes() {
    let of_range = plan("--pods-per-node 110 --headroom 2 --pod-range 10.64.0.0/18");
    assert_eq!((&of_range["blockLength"], &of_range["nodes"]), (&json!(24), &json!(64)));
    assert_eq!(cidrs(&plan("--nodes 64"))[1], "10.0.0.0/18");
    assert_eq!(cidrs(&plan("--nodes 65"))[1], "10.0.0.0/17");
    assert_eq!(cidrs(&plan("--nodes 64 --headroom 1.1"))[1], "10.0.0.0/19");
    assert_eq!(plan("--nodes 64 --growth 50")["nodes"], 96);
}

#[test]
fn the_static_band_ends_at_16_in_a_24_and_at_256_in_a_20_and_a_28_has_none() {
    let ranges = &plan("--nodes 64 --services 4000")["ranges"];
    assert_eq!(
        ranges["pods"]["bands"],
        json!({"static": ["10.0.0.1", "10.0.0.16"], "dynamic": ["10.0.0.17", "10.0.0.254"]})
    );
    assert_eq!(ranges["services"]["cidr"], "10.96.0.0/20");
    assert_eq!(
        ranges["services"]["bands"],
        json!({"static": ["10.96.0.1", "10.96.1.0"], "dynamic": ["10.96.1.1", "10.96.15.254"]})
    );
    let small = &plan("--nodes 1 --services 14 --service-range 10.96.0.0/28")["ranges"]["services"];
    assert_eq!(small["bands"], json!({"static": null, "dynamic": ["10.96.0.1", "10.96.0.14"]}));
}

#[test]
fn fifty_services_of_ten_pods_need_42_nodes() {
    assert_eq!(plan(WORKLOAD)["workload"], json!({"pods": 500, "podsPerNode": 12, "limitedBy": "cpu", "nodes": 42}));
    assert_eq!(plan(WORKLOAD)["nodes"], 42);
    assert_eq!(plan(&WORKLOAD.replace("1GB", "5GB"))["nodes"], 250, "a pod cannot straddle nodes");
    assert_eq!(plan(&format!("{WORKLOAD} --pods-per-node 8"))["workload"]["limitedBy"], "pods-per-node");
}

#[test]
fn ranges_stay_clear_of_those_in_use_and_of_each_other() {
    let around = plan("--nodes 60 --in-use 10.0.0.1/9,10.128.3.4,fd00::/8 --in-use 10.128.64.0/24");
    assert_eq!(cidrs(&around), ["10.128.0.0/26", "10.128.128.0/18", "10.128.4.0/22", "10.128.0.64/28"]);
    let tight = plan("--nodes 4 --services 200 --within 192.168.0.0/21");
    assert_eq!(cidrs(&tight), ["192.168.5.16/29", "192.168.0.0/22", "192.168.4.0/24", "192.168.5.0/28"]);
}

#[test]
fn other_space_is_offered_for_pods_with_its_caveats() {
    let offers = &plan("--nodes 64 --in-use 100.64.0.0/16")["offers"];
    assert_eq!([&offers[0]["cidr"], &offers[1]["cidr"]], ["100.65.0.0/18", "240.0.0.0/18"]);
    assert!(
        offers[0]["caveats"].to_string().contains("Carriers") && offers[1]["caveats"].to_string().contains("Windows")
    );
    let taken_up = berth("plan --nodes 64 --pods-within 240.0.0.0/4").run();
    assert!(taken_up.contains("The pod range 240.0.0.0/18 is outside RFC 1918:\n  Windows"), "{taken_up}");
}

#[test]
fn growing_blocks_are_compared_with_fixed_ones_and_can_size_the_range() {
    let growing = plan("--nodes 1000 --mean-pods 30 --headroom 1.5 --blocks growing");
    let expected = json!([
        {"blocks": "fixed", "blockLength": 24, "held": "256000", "percentInUse": 11, "podRangeLength": 14},
        {"blocks": "growing", "blockLength": 29, "held": "41000", "percentInUse": 73, "podRangeLength": 16},
    ]);
    assert_eq!((&growing["comparison"], cidrs(&growing)[1]), (&expected, "10.0.0.0/16"));
}

fn ipv6_cidrs(plan: &Value) -> [&str; 3] {
    ["nodes", "pods", "services"].map(|key| plan["ipv6"]["ranges"][key]["cidr"].as_str().unwrap())
}

#[test]
fn dual_stack_adds_a_64_for_each_node_and_leaves_the_ipv4_plan_as_it_is() {
    let mut dual = plan("--nodes 64 --growth 50 --ip-families IPv4,IPv6 --within fd12::/48 --in-use fd12::1");
    assert_eq!(ipv6_cidrs(&dual), ["fd12:0:0:1::/64", "fd12:0:0:80::/57", "fd12::1:0/112"]);
    dual.as_object_mut().unwrap().remove("ipv6");
    assert_eq!(dual, plan("--nodes 64 --growth 50"));
    let flags = "--cluster-cidr=10.64.0.0/18,fd12::/58 --node-cidr-mask-size-ipv4=24 --node-cidr-mask-size-ipv6=64";
    assert!(berth("plan --pod-range 10.64.0.0/18,fd12::/58").run().contains(flags));
}

#[test]
fn an_ipv6_cluster_is_not_bound_by_ipv4() {
    let huge = plan("--nodes 1000000 --services 70000 --ip-families ipv6");
    assert_eq!(ipv6_cidrs(&huge), ["fd00:0:10::/64", "fd00::/44", "fd00:0:10:1::/111"]);
    assert!(
        huge["ranges"].is_null() && !berth("plan --nodes 1000000 --ip-families ipv6").run().contains("--cluster-cidr")
    );
    assert_eq!(plan("--pod-range fd00::/56")["nodes"], 256);
    assert_eq!(cidrs(&plan("--pod-range fd00::/56 --ip-families dual"))[1], "10.0.0.0/16");
    let in_one_subnet = plan("--nodes 200 --pods-within 2001:db8::/64 --ipv6-block-length 112");
    assert_eq!(ipv6_cidrs(&in_one_subnet)[1], "2001:db8::/104");
}

#[test]
fn the_manual_shows_what_the_command_prints() {
    let examples: Vec<_> = include_str!("../../../docs/planning.md").split("$ berth ").skip(1).collect();
    assert_eq!(examples.len(), 2);
    for (command, rest) in examples.iter().map(|it| it.split_once('\n').unwrap()) {
        assert_eq!(berth(command).run(), rest.split_once("```").unwrap().0);
    }
}

#[test]
fn check_config_takes_the_manifests_and_only_what_cannot_route_back_is_masqueraded() {
    let manifests = berth("plan --nodes 64 --pods-within 100.64.0.0/10 --routed 172.20.0.0/16,fd00::/8 -o yaml").run();
    let asked =
        ["100.64.9.9", "172.20.0.1", "fd00::1", "192.168.0.1"].map(|it| format!("--destination {it}")).join(" ");
    let answer: Value =
        serde_json::from_str(&berth(&format!("check-config - -o json {asked}")).feed(&manifests)).unwrap();
    assert_eq!([0, 1, 2, 3].map(|at| &answer["verdicts"][at]["masquerade"]), [false, false, false, true]);
    assert_eq!(answer["warnings"], json!([]));
}

#[test]
fn impossible_and_overflowing_input_is_refused_with_the_way_out() {
    for (arguments, words) in [
        ("", "with --nodes, a workload or --pod-range"),
        ("--nodes 0", "1..=1000000"),
        ("--nodes 99999999999999999999999", "--nodes"),
        ("--nodes 1000000 --growth 1", "more than 1000000 nodes"),
        ("--nodes 1000000 --pods-per-node 65534 --headroom 100", "more than IPv4 has"),
        ("--nodes 3 --headroom 0.5", "a factor from 1 to 100"),
        ("--nodes 3 --mean-pods 111", "above --pods-per-node 110"),
        ("--nodes 65 --pod-range 10.64.0.0/18", "serves 64 nodes, and the plan needs 65; give a /17"),
        ("--pod-range 10.64.0.0/25", "serves 0 nodes"),
        ("--pod-range 10.64.0.1/18", "did you mean 10.64.0.0/18"),
        ("--pod-range fd00::/48 --ip-families ipv4", "give --ip-families dual"),
        ("--pod-range fd00::/48,fd01::/48", "takes one IPv6 range"),
        ("--nodes 3 --pod-range fd00::/64", "serves 1 node, and the plan needs 3; give a /62 or larger, or raise"),
        ("--nodes 3 --pod-range fd00::/48 --service-range fd00::/112", "overlaps fd00::/48"),
        ("--nodes 3 --within 2001:db8::/64", "no /62 for the pod range is free"),
        ("--nodes 3 --ip-families ipv6 --ipv6-block-length 122", "give --ipv6-block-length 120 or less"),
        ("--nodes 3 --control-plane-range fd00::/64", "only an IPv4 range"),
        ("--nodes 3 --service-range fd00:2::/48", "larger than Kubernetes allows"),
        ("--nodes 3 --within fe80::/10", "pods cannot use"),
        ("--pod-range 10.64.0.0/18 --pods-within 100.64.0.0/10", "cannot be used with"),
        ("--pod-range 240.0.0.0/4", "255.255.255.255"),
        ("--nodes 3 --within 127.0.0.0/8", "pods cannot use"),
        ("--nodes 3 --control-plane-range 10.0.0.0/29", "must be a /28 or larger"),
        ("--pod-range 10.64.0.0/18 --in-use 10.64.1.0/24", "overlaps 10.64.1.0/24, which is in use"),
        ("--pod-range 10.96.0.0/12 --service-range 10.96.0.0/20", "overlaps --pod-range 10.96.0.0/12"),
        ("--nodes 5000 --in-use 10.0.0.0/8", "no /11 for the pod range is free"),
        ("--nodes 5000 --in-use 10.0.0.0/8", "try --pods-within 100.64.0.0/10"),
        ("--nodes 3 --in-use nonsense", "neither an address nor a CIDR"),
        ("--replicas 10", "--node-memory"),
        (&WORKLOAD.replace("--services 50", ""), "--services"),
        (&format!("--nodes 3 {WORKLOAD}"), "cannot be used with"),
        (&WORKLOAD.replace("0.5", "7"), "--pod-cpu is above --node-cpu"),
        (&WORKLOAD.replace("12GB", "12"), "with its unit"),
        (&WORKLOAD.replace("50", "1000000").replace("replicas 10", "replicas 1000000"), "more than 1000000 nodes"),
    ] {
        let output = berth(&format!("plan {arguments}")).attempt(b"");
        let message = String::from_utf8_lossy(&output.stderr);
        let is_refused = matches!(output.status.code(), Some(1 | 2)) && output.stdout.is_empty();
        assert!(is_refused && message.contains(words), "{arguments}: {}: {message}", output.status);
    }
}
