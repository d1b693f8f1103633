//! The plugin and its conflist on the host.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::PathBuf;

use berth_tests::chaos::repairs;
use berth_tests::lab::{Launch, Node, Run, binary, wait_for};
use serde_json::{Value, json};

fn installing(node: &Node) -> Launch {
    node.agent().args(["bin", "conf"].map(|kind| format!("--cni-{kind}-dir={}", node.dir.join(kind).display())))
}

fn files(node: &Node) -> [PathBuf; 2] {
    ["bin/berth-cni", "conf/04-berth.conflist"].map(|name| node.dir.join(name))
}

fn conflist(node: &Node) -> Value {
    serde_json::from_slice(&fs::read(&files(node)[1]).unwrap()).unwrap()
}

#[test]
fn the_installed_plugin_and_conflist_work_once_the_agent_is_ready() {
    let node = Node::new();
    let _agent = installing(&node).start();
    let list = conflist(&node);
    assert_eq!((&list["cniVersion"], list["plugins"].as_array().unwrap().len()), (&json!("1.0.0"), 1));
    let mut entry = list["plugins"][0].clone();
    assert_eq!(entry["type"], "berth-cni");
    entry["cniVersion"] = "1.1.0".into();
    node.command(&files(&node)[0]).env("CNI_COMMAND", "STATUS").feed(&entry.to_string());
    assert_eq!(node.sh(&format!("cd '{}'; ls -A bin conf", node.dir.display())).split_whitespace().count(), 4);
}

#[test]
fn portmap_and_bandwidth_are_chained_when_the_host_gets_them() {
    let node = Node::new();
    let _agent = installing(&node).start();
    for name in ["portmap", "bandwidth"] {
        symlink(format!("/usr/lib/cni/{name}"), node.dir.join("bin").join(name)).unwrap();
    }
    wait_for("the chain", || conflist(&node)["plugins"][2]["type"] == "bandwidth");
    assert_eq!(conflist(&node)["plugins"][1], json!({"type": "portmap", "capabilities": {"portMappings": true}}));
}

#[test]
fn a_restart_rewrites_nothing_and_an_older_plugin_is_replaced_whole() {
    let node = Node::new();
    let mut agent = installing(&node).start();
    let inodes = || files(&node).map(|file| fs::metadata(file).unwrap().ino());
    let before = inodes();
    agent.restart();
    assert_eq!(inodes(), before);

    agent.terminate();
    let ([plugin, _], running) = (files(&node), node.dir.join("running"));
    fs::write(&plugin, "older").and_then(|()| fs::hard_link(&plugin, &running)).unwrap();
    agent.restart();
    assert!(fs::read(plugin).unwrap() == fs::read(binary("berth-cni")).unwrap());
    assert_eq!(fs::read(running).unwrap(), b"older", "the plugin was overwritten in place");
}

#[test]
fn deleted_files_come_back_and_are_counted() {
    let node = Node::new();
    let agent = installing(&node).start();
    for (file, count) in files(&node).into_iter().zip(1..) {
        let content = fs::read(&file).unwrap();
        fs::remove_file(&file).unwrap();
        agent.wait_status("the repair", |status| repairs(status, "files") == count);
        assert!(fs::read(&file).unwrap() == content);
    }
}

#[test]
fn an_agent_that_cannot_install_is_alive_but_unready_and_says_why() {
    let node = Node::new();
    let obstacle = node.dir.join("bin");
    fs::write(&obstacle, "").unwrap();
    let mut agent = installing(&node).spawn();
    agent.wait_condition("Programmed", "False", "PluginMissing");
    wait_for("the cause", || matches!(agent.get("/readyz"), Ok((503, why)) if why.contains("bin/berth-cni")));
    assert_eq!(agent.get("/healthz").unwrap().0, 200);
    assert!(!files(&node)[1].exists(), "the conflist calls for a plugin that is not there");
    fs::remove_file(obstacle).unwrap();
    agent.wait_ready();
}

#[test]
fn a_conflist_that_the_runtime_prefers_is_named_and_left_alone() {
    let node = Node::new();
    let agent = installing(&node).start();
    let rival = node.dir.join("conf/00-other.conflist");
    fs::write(&rival, "{}").unwrap();
    agent.wait_status("the notice", |status| status["notices"].to_string().contains("00-other.conflist"));
    assert!(rival.exists());
}
