//! The agent's flags, logs and exit.

use berth_tests::lab::{Node, Run, binary, http, wait_for};
use serde_json::Value;

#[test]
fn text_logs_tell_of_each_add_and_del() {
    let node = Node::new();
    let agent = node.agent().start();
    let pod = node.add_pod();
    node.del_pod(&pod);
    let log = agent.log();
    for verb in ["added", "removed"] {
        let tells = |line: &str| ["INFO", verb, &pod.name, "10.244.1.17"].iter().all(|word| line.contains(word));
        assert!(log.lines().any(tells), "{log}");
    }
    assert!(!log.contains("WARN") && !log.contains("ERROR"), "{log}");
}

#[test]
fn json_logs_are_one_object_a_line_and_keep_to_the_level() {
    let node = Node::new();
    let mut agent = node.agent().args(["--log-format", "json"]).env("BERTH_LOG_LEVEL", "warn").start();
    let pod = node.add_pod();
    node.cni("ADD", &pod).run().error(102);
    assert!(agent.terminate().success());
    let lines: Vec<Value> = agent.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().all(|line| line["level"] == "WARN" && line["timestamp"].is_string()), "{lines:?}");
    let name = format!("default/{}", pod.name);
    assert!(lines.iter().any(|line| line["reason"] == "AddFailed" && line["pod"] == name), "{lines:?}");
}

#[test]
fn variables_stand_in_for_flags() {
    let node = Node::new();
    let launch = node.agent().blocks(&[]).env("BERTH_POD_CIDR", "10.244.1.64/26,fd00:244:1::/120");
    let _agent = launch.env("BERTH_LISTEN", "127.0.0.1:9000").env("BERTH_MTU", "1400").spawn();
    wait_for("the agent on its own port", || matches!(http(&node, 9000, "GET", "/readyz", None), Ok((200, _))));
    let pod = node.add_pod();
    assert_eq!(pod.ips().iter().map(ToString::to_string).collect::<Vec<_>>(), ["10.244.1.81", "fd00:244:1::11"]);
    assert_eq!(pod.json("ip -j link show eth0")[0]["mtu"], 1400);
}

#[test]
fn a_bad_flag_ends_the_agent_with_its_cause_before_it_changes_anything() {
    let node = Node::new();
    for (flag, cause) in [
        ("--pod-cidr=10.244.7.0", "not a CIDR"),
        ("--pod-cidr=10.244.7.1/24", "did you mean 10.244.7.0/24"),
        ("--pod-cidr=127.0.0.0/24", "127.0.0.0/8"),
        ("--pod-cidr=10.244.0.0/16", "overlaps 10.244.1.0/24"),
        ("--masquerade-only", "--pod-cidr"),
        ("--peer=192.0.2.12", "--peer"),
        ("--listen=9742", "--listen"),
        ("--listen=198.51.100.1:9742", "198.51.100.1:9742"),
        ("--fast-path=yes", "auto, on, off"),
        ("--fast-path-mark=3", "one bit"),
        ("--fast-path-flows=1000", "power of two"),
        ("--tunnel=gre", "auto, always, never"),
        ("--vxlan-port=0", "--vxlan-port"),
        ("--mtu=100", "--mtu"),
        ("--mtu=1200", "IPv6"),
        ("--log-format=xml", "text, json"),
        ("--state-dir=/dev/null/state", "/dev/null/state"),
        ("--pod-cdir=10.244.7.0/24", "--pod-cidr"),
    ] {
        let mut agent = node.agent().args([flag]).spawn();
        wait_for("a verdict", || agent.exited().is_some() || matches!(agent.get("/readyz"), Ok((200, _))));
        assert!(matches!(agent.exited().and_then(|status| status.code()), Some(1 | 2)), "{flag} was accepted");
        assert!(agent.log().contains(cause), "{flag}: {}", agent.log());
    }
    assert_eq!(node.sh("nft list ruleset; ip route show proto 98"), "");
}

#[test]
fn berth_status_without_an_agent_names_the_socket() {
    let node = Node::new();
    let output = node.command(binary("berth")).arg("status").env("BERTH_SOCKET", node.socket()).attempt(b"");
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains(node.socket().to_str().unwrap()), "{output:?}");
}
