//! Calls that find no agent, and a plugin and an agent of different releases.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixListener;

use berth_tests::chaos::{assert_connected, wait_exactly};
use berth_tests::lab::{Node, Pod, Reply};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::clients::ask;

#[test]
fn with_no_agent_calls_say_try_later_and_del_takes_effect_on_its_return() {
    let node = Node::new();
    let mut agent = node.agent().start();
    let (stayer, leaver, late) = (node.add_pod(), node.add_pod(), Pod::new());
    agent.kill();
    for (verb, pod, code) in [("ADD", &late, 11), ("CHECK", &stayer, 11), ("STATUS", &stayer, 50)] {
        let message = node.cni(verb, pod).set("waitSeconds", 0.1).run().error(code);
        assert!(message.contains("agent.sock"), "{message}");
    }
    node.del_pod(&leaver);
    assert_connected(&node, &stayer);
    agent.restart();
    wait_exactly(&node, &agent, [&stayer]);
}

#[test]
fn add_and_status_wait_out_a_restart() {
    let node = Node::new();
    let mut pod = Pod::new();
    let [add, status] = ["ADD", "STATUS"].map(|verb| node.cni(verb, &pod).set("waitSeconds", 120).spawn());
    let _agent = node.agent().spawn();
    Reply::of(status).ok();
    pod.result = Reply::of(add).ok();
    assert_connected(&node, &pod);
}

#[test]
fn a_del_that_found_no_agent_does_not_undo_the_next_add_of_that_container() {
    let node = Node::new();
    let mut agent = node.agent().start();
    let mut pod = node.add_pod();
    agent.kill();
    node.del_pod(&pod);
    let add = node.cni("ADD", &pod).set("waitSeconds", 120).spawn();
    agent.restart();
    pod.result = Reply::of(add).ok();
    agent.restart();
    wait_exactly(&node, &agent, [&pod]);
    assert_connected(&node, &pod);
}

#[test]
fn del_succeeds_while_the_agent_hangs() {
    let node = Node::new();
    let mut agent = node.agent().start();
    let pod = node.add_pod();
    agent.signal(Signal::SIGSTOP);
    node.del_pod(&pod);
    agent.signal(Signal::SIGCONT);
    wait_exactly(&node, &agent, []);
}

#[test]
fn the_agent_serves_a_plugin_that_sends_fewer_or_more_fields() {
    let node = Node::new();
    let agent = node.agent().start();
    let (older, newer) = (Pod::new(), Pod::new());
    let key = |pod: &Pod| json!({"containerID": pod.id, "ifname": "eth0"});
    let ask = |request: Value| ask(&node, format!("{request}\n").as_bytes());
    let answers = [
        ask(json!({"op": "add", "key": key(&older), "sandbox": {"netns": older.path()}})),
        ask(json!({"op": "add", "key": key(&newer), "sandbox": {"netns": newer.path(), "new": [1]}, "new": {}})),
    ];
    assert_eq!(answers.map(|answer| answer["ok"]["addresses"][0].clone()), ["10.244.1.17", "10.244.1.18"]);
    let refusal = ask(json!({"op": "moor"}));
    assert!(refusal["error"]["code"] == 6 && refusal.to_string().contains("moor"), "{refusal}");
    for pod in [&older, &newer] {
        assert_eq!(ask(json!({"op": "del", "key": key(pod), "new": true})), json!({"ok": null}));
    }
    wait_exactly(&node, &agent, []);
}

#[test]
fn the_plugin_takes_an_agents_answer_with_fewer_or_more_fields_or_a_new_code() {
    let (node, pod) = (Node::new(), Pod::new());
    let listener = UnixListener::bind(node.socket()).unwrap();
    let answered = |answer: Value| {
        let plugin = node.cni("ADD", &pod).spawn();
        let (mut stream, _) = listener.accept().unwrap();
        BufReader::new(&stream).read_line(&mut String::new()).unwrap();
        stream.write_all(format!("{answer}\n").as_bytes()).unwrap();
        Reply::of(plugin)
    };
    let attached =
        json!({"addresses": ["10.0.0.1"], "hostInterface": "h", "hostMac": "", "podMac": "", "mtu": 1500, "new": 1});
    assert_eq!(answered(json!({"ok": attached})).ok()["ips"][0]["address"], "10.0.0.1/32");
    assert_eq!(answered(json!({"error": {"code": 177, "message": "new", "new": 1}})).error(177), "new");
}
