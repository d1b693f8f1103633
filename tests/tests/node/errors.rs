//! Calls that must fail, and what they leave.

use berth_tests::chaos::{assert_connected, wait_exactly};
use berth_tests::lab::{Node, Pod};

#[test]
fn a_bad_call_gets_the_specifications_code_and_the_cause() {
    let node = Node::new();
    let agent = node.agent().start();
    let pod = Pod::new();
    let add = || node.cni("ADD", &pod);
    for (call, code, cause) in [
        (add().version("0.2.0"), 1, "0.2.0"),
        (add().version("2.0.0"), 1, "1.1.0"),
        (add().unset("cniVersion"), 1, "cniVersion"),
        (add().env_remove("CNI_COMMAND"), 4, "CNI_COMMAND"),
        (add().env("CNI_COMMAND", "MOOR"), 4, "MOOR"),
        (add().env_remove("CNI_CONTAINERID"), 4, "CNI_CONTAINERID"),
        (add().env("CNI_CONTAINERID", "../x"), 4, "CNI_CONTAINERID"),
        (add().env_remove("CNI_IFNAME"), 4, "CNI_IFNAME"),
        (add().env("CNI_IFNAME", "sixteen-letters-"), 4, "CNI_IFNAME"),
        (add().env_remove("CNI_NETNS"), 4, "CNI_NETNS"),
        (add().cni_arg("stray"), 4, "CNI_ARGS"),
        (add().input(""), 6, "JSON"),
        (add().input("[]"), 6, "object"),
        (add().input("[".repeat(100_000)), 6, "JSON"),
        (add().set("padding", " ".repeat(1 << 20)), 6, "1 MiB"),
        (add().set("socket", "agent.sock"), 7, "socket"),
        (add().set("waitSeconds", 121), 7, "waitSeconds"),
        (add().set("prevResult", 1), 7, "prevResult"),
        (add().annotation("berth.dev/fast-path", "perhaps"), 7, "berth.dev/fast-path"),
    ] {
        let message = call.run().error(code);
        assert!(message.contains(cause), "{message:?} does not name {cause}");
    }
    wait_exactly(&node, &agent, []);
}

#[test]
fn add_fails_if_the_attachment_or_its_interface_exists_and_harms_neither() {
    let node = Node::new();
    let agent = node.agent().start();
    let (pod, occupied) = (node.add_pod(), Pod::new());
    occupied.sh("ip link add eth0 type bridge");
    node.cni("ADD", &pod).run().error(102);
    node.cni("ADD", &Pod { id: pod.id.clone(), ..Pod::new() }).run().error(102);
    assert!(node.cni("ADD", &occupied).run().error(102).contains("eth0"));
    node.del_pod(&occupied);
    assert!(occupied.succeeds("ip link show eth0"), "DEL removed an interface that berth did not make");
    wait_exactly(&node, &agent, [&pod]);
    assert_connected(&node, &pod);
}

#[test]
fn an_add_that_fails_at_its_last_step_leaves_nothing() {
    let node = Node::new();
    let mut agent = node.agent().start();
    let mut pod = Pod::new();
    let inside = "ip -br link; ip route show table all; ip neigh";
    let before = pod.sh(inside);
    let add = node.cni("ADD", &pod).cni_arg("IP=10.244.1.5");
    node.sh("ip route add blackhole 10.244.1.5");
    assert!(add.run().error(103).contains("10.244.1.5"));
    assert_eq!(pod.sh(inside), before);
    assert_eq!(node.sh("ip -br link show type veth | cut -d@ -f1; ip neigh show nud permanent"), "eth0\n");
    let status = wait_exactly(&node, &agent, []);
    assert!(status["events"].to_string().contains("AddFailed"), "{status}");

    agent.restart();
    wait_exactly(&node, &agent, []);
    node.sh("ip route del blackhole 10.244.1.5");
    pod.result = add.run().ok();
    assert_connected(&node, &pod);
}

#[test]
fn an_agent_that_only_masquerades_refuses_pods() {
    let node = Node::new();
    let _agent = node.agent().masquerade_only().start();
    assert!(node.cni_alone("STATUS").run().error(50).contains("only masquerades"));
    node.cni("ADD", &Pod::new()).run().error(50);
}
