//! Allocated and Programmed, and where they show.

use berth_tests::chaos::assert_connected;
use berth_tests::lab::{Node, Pod, Run, Status, binary, condition, http};
use serde_json::Value;

const BOTH_TRUE: [(&str, &str); 2] = [("True", "Stored"), ("True", "InSync")];

fn pair(owner: &Value) -> [(&str, &str); 2] {
    ["Allocated", "Programmed"].map(|kind| condition(owner, kind))
}

fn berth_status(node: &Node, args: &[&str]) -> String {
    node.command(binary("berth")).arg("status").arg("--socket").arg(node.socket()).args(args).run()
}

/// The words of the table's row that starts with `first`.
fn row<'a>(table: &'a str, first: &str) -> Vec<&'a str> {
    let mut rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    rows.find(|words| words.first() == Some(&first)).unwrap_or_else(|| panic!("no row for {first} in\n{table}"))
}

#[test]
fn a_healthy_node_says_so_over_http_and_in_berth_status() {
    let node = Node::new();
    let agent = node.agent().start();
    let pod = node.add_pod();
    assert_eq!(pair(agent.status().attachment(&pod)), BOTH_TRUE);
    agent.wait_hooked(&pod);
    let status = agent.wait_condition("FastPath", "True", "Attached");
    assert_eq!(pair(&status), [("True", "AddressesFree"), ("True", "InSync")]);
    assert_eq!(status.condition("PolicyValid"), ("True", "Loaded"));
    assert_eq!(status.attachment(&pod)["pod"], format!("default/{}", pod.name));
    for probe in ["/healthz", "/readyz"] {
        assert_eq!(agent.get(probe).unwrap().0, 200);
    }

    let printed = Status(serde_json::from_str(&berth_status(&node, &["-o", "json"])).unwrap());
    assert_eq!((&printed["conditions"], &printed["blocks"]), (&status["conditions"], &status["blocks"]));
    assert_eq!(printed.attachment(&pod)["addresses"], status.attachment(&pod)["addresses"]);
    let table = berth_status(&node, &[]);
    assert_eq!(row(&table, "Programmed")[1..3], ["True", "InSync"]);
    assert_eq!(row(&table, "10.244.1.0/24")[1..], ["1", "254"]);
    let words = row(&table, &format!("default/{}", pod.name));
    assert_eq!(words[1..6], ["eth0", "10.244.1.17,", "fd00:244:1::101", "True", "True"]);
}

#[test]
fn a_route_that_someone_overrides_is_allocated_but_not_programmed() {
    let node = Node::new();
    let agent = node.agent().start();
    let (pod, bystander) = (node.add_pod(), node.add_pod());
    let before = agent.status();
    node.sh("ip route add blackhole 10.244.1.17");
    let status = agent.wait_condition("Programmed", "False", "KernelRefused");
    assert_eq!(status.condition("Allocated").0, "True");
    assert!(status.message("Programmed").contains("10.244.1.17"), "{status}");
    assert_eq!(pair(status.attachment(&pod)), [("True", "Stored"), ("False", "KernelRefused")]);
    assert_eq!(pair(status.attachment(&bystander)), BOTH_TRUE);
    let [then, now] = [&before, &status].map(|status| &status.attachment(&pod)["conditions"]);
    assert_eq!(then[0], now[0]);
    assert_ne!(then[1]["lastTransitionTime"], now[1]["lastTransitionTime"]);
    assert_eq!(row(&berth_status(&node, &[]), &format!("default/{}", pod.name))[4..6], ["True", "False"]);

    node.sh("ip route del blackhole 10.244.1.17");
    assert_eq!(pair(agent.wait_condition("Programmed", "True", "InSync").attachment(&pod)), BOTH_TRUE);
    assert_connected(&node, &pod);
}

#[test]
fn a_full_node_is_programmed_but_not_allocated_and_stays_ready() {
    let node = Node::new();
    let agent = node.agent().blocks(&["10.244.1.0/30"]).start();
    let pods = [node.add_pod(), node.add_pod()];
    let status = agent.status();
    assert_eq!(pair(&status), [("False", "BlockFull"), ("True", "InSync")]);
    assert!(status.message("Allocated").contains("10.244.1.0/30"), "{status}");
    assert_eq!(agent.get("/readyz").unwrap().0, 200);
    node.cni_alone("STATUS").run().ok();
    node.del_pod(&pods[0]);
    assert_eq!(agent.status().condition("Allocated"), ("True", "AddressesFree"));
}

#[test]
fn a_pod_of_a_withdrawn_block_is_programmed_but_not_allocated() {
    let node = Node::new();
    let agent = node.agent().blocks(&["10.244.1.0/25"]).start();
    let stranded = node.add_pod();
    drop(agent);
    let agent = node.agent().blocks(&["10.244.1.128/25"]).start();
    let fresh = node.add_pod();
    let status = agent.status();
    assert_eq!(pair(status.attachment(&stranded)), [("False", "BlockWithdrawn"), ("True", "InSync")]);
    assert_eq!(pair(status.attachment(&fresh)), BOTH_TRUE);
    assert_eq!(fresh.ips()[0].to_string(), "10.244.1.145");
    assert_eq!(node.sh("ip route show type unreachable | cut -d' ' -f2"), "10.244.1.128/25\n");
    node.del_pod(&stranded);
    assert!(agent.status().attachment(&stranded).is_null());
}

#[test]
fn http_is_read_only() {
    let node = Node::new();
    let agent = node.agent().start();
    for method in ["POST", "PUT", "DELETE"] {
        assert_eq!(http(&node, 9742, method, "/status", Some(("application/json", "{}"))).unwrap().0, 405);
    }
    assert_eq!(agent.get("/../state.db").unwrap().0, 404);
}

#[test]
fn a_pods_name_cannot_drive_the_terminal_or_forge_a_log_line() {
    let node = Node::new();
    let agent = node.agent().start();
    let pod = Pod { name: "x\u{1b}[2J\nforged".into(), ..Pod::new() };
    node.cni("ADD", &pod).run().ok();
    for text in [berth_status(&node, &[]), agent.log()] {
        assert!(text.contains("forged") && !text.contains('\u{1b}') && !text.contains("\nforged"), "{text:?}");
    }
}
