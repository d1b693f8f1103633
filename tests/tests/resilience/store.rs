//! A store that is missing, damaged, too new or not writable.

use std::fs;
use std::path::PathBuf;

use berth_tests::chaos::{assert_connected, wait_exactly};
use berth_tests::lab::{Agent, Node, Pod, Reply, wait_for};

fn file(node: &Node) -> PathBuf {
    node.state_dir().join("state.db")
}

/// Changes the store while the agent is down, with an ADD already waiting for its return.
fn recovers_from(damage: impl FnOnce(&Node)) -> (Node, Agent) {
    let node = Node::new();
    let mut agent = node.agent().start();
    let opted_out = node.add_pod_with(|call| call.annotation("berth.dev/fast-path", "false"));
    let (plain, mut late) = (node.add_pod(), Pod::new());
    agent.kill();
    damage(&node);
    let waiting = node.cni("ADD", &late).set("waitSeconds", 120).spawn();
    agent.restart();
    late.result = Reply::of(waiting).ok();
    let status = wait_exactly(&node, &agent, [&opted_out, &plain, &late]);
    assert_eq!(status.attachment(&opted_out)["fastPath"], "OptedOut");
    assert_eq!(status.attachment(&plain)["pod"], format!("default/{}", plain.name));
    assert_connected(&node, &plain);
    node.del_pod(&plain);
    wait_exactly(&node, &agent, [&opted_out, &late]);
    (node, agent)
}

#[test]
fn with_no_store_live_pods_are_recovered_before_any_add() {
    recovers_from(|node| fs::remove_dir_all(node.state_dir()).unwrap());
}

#[test]
fn a_store_that_lost_its_latest_writes_is_completed_from_the_kernel() {
    recovers_from(|node| fs::write(file(node).with_extension("db-wal"), "").unwrap());
}

#[test]
fn a_corrupt_store_is_set_aside_and_named() {
    let garbage = [0x5a; 8192];
    let (node, agent) = recovers_from(|node| {
        for name in ["state.db", "state.db-wal"] {
            fs::write(node.state_dir().join(name), garbage).unwrap();
        }
    });
    let notices = agent.status()["notices"].to_string();
    let mut files = fs::read_dir(node.state_dir()).unwrap().map(|entry| entry.unwrap().path());
    let kept = files.find(|path| *path != file(&node) && notices.contains(path.to_str().unwrap()));
    assert_eq!(fs::read(kept.expect(&notices)).unwrap(), garbage);
}

#[test]
fn a_later_format_is_refused_untouched_and_the_advice_works() {
    /// Where SQLite's header holds the low byte of `user_version`.
    const FORMAT_AT: usize = 63;
    let node = Node::new();
    let mut agent = node.agent().start();
    let pod = node.add_pod();
    agent.terminate();
    let mut later = include_bytes!("../../../agent/node/src/store/format-1.db").to_vec();
    later[FORMAT_AT] = 99;
    fs::remove_dir_all(node.state_dir()).and_then(|()| fs::create_dir(node.state_dir())).unwrap();
    fs::write(file(&node), &later).unwrap();

    agent.respawn();
    assert_eq!(agent.wait_exit().code(), Some(1));
    assert!(agent.log().contains("format 99") && agent.log().contains("move the file away"), "{}", agent.log());
    assert!(fs::read(file(&node)).unwrap() == later);
    assert_connected(&node, &pod);

    fs::rename(file(&node), node.dir.join("later.db")).unwrap();
    agent.restart();
    wait_exactly(&node, &agent, [&pod]);
}

/// A node whose store has a small disk to itself.
fn node_with_a_disk() -> Node {
    let node = Node::new();
    node.sh(&format!("mkdir '{0}'; mount -t tmpfs -o size=2m tmpfs '{0}'", node.state_dir().display()));
    node
}

/// ADD must fail cleanly and DEL must work until `cure` has run, and then all must be well with no restart.
fn outlasts_a_bad_disk(node: &Node, agent: &mut Agent, [stayer, leaver]: [Pod; 2], cure: impl FnOnce()) {
    let mut pod = Pod::new();
    for _ in 0..3 {
        assert!(node.cni("ADD", &pod).run().error(5).contains("state.db"));
    }
    assert_eq!(wait_exactly(node, agent, [&stayer, &leaver]).condition("Allocated"), ("False", "StoreFailed"));
    node.del_pod(&leaver);
    wait_exactly(node, agent, [&stayer]);
    assert_connected(node, &stayer);

    cure();
    agent.wait_condition("Allocated", "True", "AddressesFree");
    pod.result = node.cni("ADD", &pod).run().ok();
    agent.kill();
    agent.restart();
    wait_exactly(node, agent, [&stayer, &pod]);
}

#[test]
fn on_a_full_disk_add_fails_cleanly_also_after_a_restart() {
    let node = node_with_a_disk();
    let mut agent = node.agent().start();
    let pods = [node.add_pod(), node.add_pod()];
    let filler = node.state_dir().join("filler");
    fs::write(&filler, vec![1; 4 << 20]).unwrap_err();
    node.cni("ADD", &Pod::new()).run().error(5);
    agent.kill();
    agent.restart();
    outlasts_a_bad_disk(&node, &mut agent, pods, || fs::remove_file(filler).unwrap());
}

#[test]
fn on_a_read_only_disk_add_fails_cleanly() {
    let node = node_with_a_disk();
    let remount = |mode| drop(node.sh(&format!("mount -o remount,{mode} '{}'", node.state_dir().display())));
    let mut agent = node.agent().start();
    let pods = [node.add_pod(), node.add_pod()];
    agent.kill();
    remount("ro");
    agent.restart();
    outlasts_a_bad_disk(&node, &mut agent, pods, || remount("rw"));
}

#[test]
fn a_second_agent_is_refused_even_with_folders_and_a_port_of_its_own() {
    let (node, other) = (Node::new(), Node::new());
    let agent = node.agent().start();
    let pod = node.add_pod();
    let own = [("state-dir", other.state_dir()), ("socket", other.socket()), ("bpffs", other.bpffs())];
    let own = own.map(|(flag, path)| format!("--{flag}={}", path.display()));
    let mut seconds = [
        node.agent().spawn(),
        node.agent().blocks(&["10.9.0.0/24"]).args(own).args(["--listen=127.0.0.1:9000"]).spawn(),
        other.agent().args([format!("--state-dir={}", node.state_dir().display())]).spawn(),
    ];
    for second in &mut seconds {
        assert_eq!(second.wait_exit().code(), Some(1));
        wait_for("the cause", || second.log().contains("another berth agent"));
    }
    wait_exactly(&node, &agent, [&pod, &node.add_pod()]);
    assert_connected(&node, &pod);
}
