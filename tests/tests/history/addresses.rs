//! Which pod had an address.

use std::fs;

use berth_tests::lab::{Family, Node, Pod, Run, released, wait_for};
use serde_json::{Value, json};

use crate::{ask, at_this_time, named};

const ADDRESS: &str = "10.244.1.5";

fn add(node: &Node) -> Pod {
    node.add_pod_with(|call| call.cni_arg(&format!("IP={ADDRESS}")).cni_arg("K8S_POD_UID=some-uid"))
}

#[test]
fn three_pods_had_one_address_and_each_is_found_at_its_time() {
    let node = Node::new();
    let mut agent = node.agent().args(["--node-name=node1"]).start();
    let mut times = Vec::new();
    let pods = [0, 1, 2].map(|turn| {
        let (before, pod) = (at_this_time(), add(&node));
        if turn == 1 {
            // Its ADD is not on the disk for sure until the history has been asked.
            ask(&node, ADDRESS);
            agent.kill();
            times.push((at_this_time(), vec![pod.name.clone()]));
            agent.restart();
        }
        times.extend([(before, vec![]), (at_this_time(), vec![pod.name.clone()])]);
        (turn < 2).then(|| node.del_pod(&pod));
        pod
    });
    agent.restart();
    times.iter().for_each(|(at, pods)| assert_eq!(named(&node, format!("{ADDRESS} {at}")), *pods));
    assert_eq!(named(&node, format!("{}:443 --at=now", pods[2].ip(Family::V4))), [&*pods[2].name]);
    assert_eq!(ask(&node, pods[0].ip(Family::V6))[0][0]["pod"], format!("default/{}", pods[0].name));

    let output = node.berth(&format!("history {ADDRESS} -o json")).attempt(b"");
    let list: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
    let last = json!({
        "pod": format!("default/{}", pods[2].name), "uid": "some-uid", "owner": null, "containerID": pods[2].id,
        "node": "node1", "address": ADDRESS, "from": list[2]["from"], "until": null, "beganEarlier": false, "endedLater": false,
    });
    assert_eq!((list.len(), &list[2]), (3, &last));
    assert!(String::from_utf8_lossy(&output.stderr).starts_with("node1 has no address history before 2"), "{output:?}");
    let misspelt = node.berth(&format!("history {ADDRESS} --at 14:03")).env("TZ", "Europe/Berln").attempt(b"");
    assert!(String::from_utf8_lossy(&misspelt.stderr).contains("does not know the zone"), "{misspelt:?}");
    let table = node.berth(&format!("history {ADDRESS}")).env("TZ", "<+0530>-5:30").run();
    assert!(pods.iter().all(|pod| table.contains(&pod.name)) && table.contains("+05:30  now"), "{table}");
}

#[test]
fn what_happened_under_the_previous_release_or_with_no_agent_is_a_gap() {
    let node = Node::new();
    let mut agent = node.agent().start();
    let (first, before) = (add(&node), at_this_time());
    agent.terminate();
    let [entries, gaps] = ask(&node, format!("{ADDRESS} --at=now"));
    assert_eq!((entries, &gaps[0]["until"]), (vec![], &Value::Null));

    agent = node.agent().program(released("berth")).start();
    node.del_pod(&first);
    let (second, meanwhile) = (add(&node), at_this_time());
    agent.terminate();
    let _agent = node.agent().start();
    assert_eq!(named(&node, format!("{ADDRESS} {before}")), [&*first.name]);
    assert_eq!(named(&node, format!("{ADDRESS} --at=now")), [&*second.name]);
    let text = node.berth(&format!("history {ADDRESS} {meanwhile}")).run();
    for words in [
        "matches, but the records are incomplete".into(),
        format!("{} had the address when the records stop", first.name),
        format!("{} had the address when the records start", second.name),
    ] {
        assert!(text.contains(&words), "{text}");
    }
    let [entries, _] = ask(&node, ADDRESS);
    assert_eq!([&entries[0]["endedLater"], &entries[1]["beganEarlier"]], [true, true]);
}

#[test]
fn on_a_nearly_full_disk_history_gives_way_to_pods_and_says_so() {
    let node = Node::new();
    node.sh(&format!("mkdir '{0}'; mount -t tmpfs -o size=16m tmpfs '{0}'", node.state_dir().display()));
    let agent = node.agent().args(["--flow-log=translated"]).start();
    assert_eq!(named(&node, "192.0.2.11:1 --at=now"), [""; 0]);
    let filler = node.state_dir().join("filler");
    fs::write(&filler, vec![1; 13 << 20]).unwrap();
    let (pod, meanwhile) = (add(&node), at_this_time());
    node.del_pod(&pod);
    let [entries, gaps] = ask(&node, format!("{ADDRESS} {meanwhile}"));
    assert_eq!((entries, &gaps[0]["records"]), (vec![], &json!("addresses")));
    let status = agent.wait_status("a notice", |it| it["notices"].to_string().contains("disk is nearly full"));
    assert_eq!((status.condition("Allocated").0, &status["faults"]), ("True", &json!([])));

    fs::remove_file(filler).unwrap();
    agent.wait_status("the notice to go", |it| it["notices"] == json!([]));
    assert_eq!(named(&node, format!("{ADDRESS} {meanwhile}")), [&*pod.name]);
    assert_eq!(ask(&node, format!("192.0.2.11:1 {meanwhile}"))[1][0]["records"], "flows");
}

#[test]
fn a_damaged_or_deleted_history_starts_again() {
    let node = Node::new();
    let mut agent = node.agent().start();
    let (pod, folder) = (add(&node), node.state_dir().join("history"));
    agent.terminate();
    ["addresses.db", "addresses.db-wal"]
        .into_iter()
        .for_each(|name| fs::write(folder.join(name), [0x5a; 8192]).unwrap());
    agent.restart();
    wait_for("the file to be set aside", || folder.join("addresses.db.damaged").exists());
    assert_eq!(named(&node, format!("{ADDRESS} --at=now")), [&*pod.name]);

    let gone = node.add_pod();
    let meanwhile = at_this_time();
    node.del_pod(&gone);
    ask(&node, ADDRESS);
    fs::remove_dir_all(&folder).unwrap();
    let [entries, gaps] = ask(&node, format!("{} {meanwhile}", gone.ip(Family::V4)));
    assert_eq!((entries, &gaps[0]["records"]), (vec![], &json!("addresses")));
    assert_eq!(named(&node, format!("{ADDRESS} {meanwhile}")), [&*pod.name]);
}

#[test]
fn mistakes_are_named() {
    let node = Node::new();
    for (arguments, words) in [
        ("history web", "write an address"),
        ("history 10.0.0.1 --at yesterday", "write it as in"),
        ("history 10.0.0.1 --at 2999-01-01", "in the future"),
        ("history 10.0.0.1", "there is no history in"),
        ("agent --history-age 5s", "at least 1m"),
        ("agent --history-size 100", "with its unit"),
        ("agent --masquerade-only --flow-log translated", "knows no pods"),
    ] {
        let output = node.berth(arguments).attempt(b"");
        assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains(words), "{output:?}");
    }
}
