//! The plugin and its conflist on the host.

use std::fs;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::PathBuf;

use berth_tests::chaos::repairs;
use berth_tests::lab::{Agent, Launch, Node, Run, binary, wait_for};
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

/// Replaces the conflist whole, as a careful program does.
fn save(node: &Node, content: impl AsRef<[u8]>) {
    let draft = node.dir.join("conf/draft");
    fs::write(&draft, content).and_then(|()| fs::rename(&draft, &files(node)[1])).unwrap();
}

fn link_plugin(node: &Node, name: &str, target: &str) {
    fs::create_dir_all(node.dir.join("bin")).and_then(|()| symlink(target, node.dir.join("bin").join(name))).unwrap();
}

fn chain(node: &Node) -> Vec<String> {
    conflist(node)["plugins"].as_array().unwrap().iter().map(|entry| entry["type"].as_str().unwrap().into()).collect()
}

fn has_notice(agent: &Agent, words: &str) -> bool {
    agent.status()["notices"].to_string().contains(words)
}

/// Returns once the agent has looked at the folders twice more: each look puts the plugin back.
fn wait_looked(node: &Node, agent: &Agent) {
    let plugin = &files(node)[0];
    for _ in 0..2 {
        fs::remove_file(plugin).unwrap();
        wait_for("the plugin to come back", || plugin.exists());
    }
    assert_eq!(agent.get("/readyz").unwrap().0, 200);
}

/// berth's conflist after a mesh and an administrator have been at it.
fn shared(node: &Node) -> Value {
    let mut list = conflist(node);
    list["disableCheck"] = true.into();
    list["plugins"][0]["waitSeconds"] = 20.into();
    list["plugins"][0]["capabilities"]["mac"] = true.into();
    let plugins = list["plugins"].as_array_mut().unwrap();
    plugins.insert(0, json!({"type": "first"}));
    plugins.push(json!({"type": "istio-cni", "kubernetes": {"exclude_namespaces": ["kube-system"]}}));
    list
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

#[test]
fn other_programs_entries_and_keys_stay_however_the_file_is_written() {
    let node = Node::new();
    ["portmap", "bandwidth"].iter().for_each(|name| link_plugin(&node, name, &format!("/usr/lib/cni/{name}")));
    let mut agent = installing(&node).start();
    let mut list = shared(&node);
    list["plugins"][2]["snat"] = false.into();
    list["plugins"][3]["ingressRate"] = 1000.into();
    list["plugins"].as_array_mut().unwrap().swap(2, 4);
    let (path, windows) = (&files(&node)[1], format!("{list:#}\n").replace('\n', "\r\n").replace("  ", "\t"));
    for text in [list.to_string(), windows.clone()] {
        save(&node, &text);
        let inode = fs::metadata(path).unwrap().ino();
        wait_looked(&node, &agent);
        agent.restart();
        assert_eq!((fs::read_to_string(path).unwrap(), fs::metadata(path).unwrap().ino()), (text, inode));
    }
    save(&node, format!("\u{feff}{windows}"));
    wait_for("the byte order mark alone to go, as runtimes refuse it", || fs::read_to_string(path).unwrap() == windows);
}

#[test]
fn berths_own_values_are_repaired_among_foreign_ones() {
    let node = Node::new();
    link_plugin(&node, "portmap", "/usr/lib/cni/portmap");
    let mut agent = installing(&node).start();
    let (default, list, path) = (conflist(&node), shared(&node), &files(&node)[1]);
    let damages: [fn(&mut Value); 6] = [
        |list| list["cniVersion"] = "1.1.0".into(),
        |list| list["plugins"][1]["socket"] = "/run/elsewhere.sock".into(),
        |list| list["plugins"][1]["capabilities"]["ips"] = false.into(),
        |list| _ = list["plugins"].as_array_mut().unwrap().remove(2),
        |list| list["plugins"].as_array_mut().unwrap().swap(1, 2),
        |list| list["plugins"].as_array_mut().unwrap().push(json!({"type": "berth-cni"})),
    ];
    for damage in damages {
        let mut damaged = list.clone();
        damage(&mut damaged);
        save(&node, damaged.to_string());
        wait_for("the repair", || conflist(&node) != damaged);
        assert_eq!(conflist(&node), list);
    }

    // As after an upgrade from a release that declared less.
    agent.terminate();
    let mut older = list.clone();
    older["plugins"][1]["capabilities"] = json!({"mac": true});
    save(&node, older.to_string());
    fs::set_permissions(path, fs::Permissions::from_mode(0o600)).unwrap();
    agent.restart();
    assert_eq!((conflist(&node), fs::metadata(path).unwrap().mode() & 0o777), (list, 0o600));

    save(&node, json!({"plugins": [{"type": "istio-cni"}]}).to_string());
    wait_for("berth's entries", || chain(&node) == ["berth-cni", "portmap", "istio-cni"]);
    fs::remove_file(path).unwrap();
    wait_for("the file", || path.exists());
    assert_eq!(conflist(&node), default);
}

#[test]
fn a_half_written_conflist_is_left_to_its_writer() {
    let node = Node::new();
    let agent = installing(&node).start();
    let list = shared(&node);
    let text = list.to_string();
    let (head, tail) = text.as_bytes().split_at(text.len() / 2);
    let mut file = fs::File::create(&files(&node)[1]).unwrap();
    for part in [head, tail] {
        wait_looked(&node, &agent);
        assert!(has_notice(&agent, "cannot load"), "{}", agent.status());
        file.write_all(part).unwrap();
    }
    wait_for("the notice to go", || !has_notice(&agent, "cannot load"));
    assert_eq!(conflist(&node), list);
}

#[test]
fn a_conflist_that_stays_invalid_is_set_aside_for_the_last_valid_one() {
    let node = Node::new();
    let agent = installing(&node).start();
    let (list, rejected) = (shared(&node), node.dir.join("conf/04-berth.conflist.rejected"));
    save(&node, list.to_string());
    wait_looked(&node, &agent);
    let mistyped = list.to_string().replace("}]", "},]");
    save(&node, &mistyped);
    wait_for("the file and the cause to be named", || has_notice(&agent, "conflist.rejected"));
    assert!(has_notice(&agent, "trailing comma at line 1"), "{}", agent.status());
    assert_eq!((conflist(&node), fs::read_to_string(&rejected).unwrap()), (list, mistyped));
    fs::remove_file(rejected).unwrap();
    wait_for("the notice to go", || !has_notice(&agent, "conflist.rejected"));
}

#[test]
fn an_agent_that_starts_on_an_invalid_conflist_says_so_and_then_replaces_it() {
    let node = Node::new();
    fs::create_dir(node.dir.join("conf")).unwrap();
    save(&node, "");
    let mut agent = installing(&node).spawn();
    wait_for("the cause", || matches!(agent.get("/readyz"), Ok((503, why)) if why.contains("is not JSON")));
    agent.wait_ready();
    assert_eq!(chain(&node), ["berth-cni"]);
}

#[test]
fn cleanup_finds_berths_entry_behind_another() {
    let node = Node::new();
    installing(&node).start().terminate();
    save(&node, format!("\u{feff}{}", shared(&node)));
    let mut cleanup = node.command(binary("berth"));
    cleanup.args(["cleanup", "--yes"]).arg("--bpffs").arg(node.bpffs());
    for (flag, name) in [("cni-bin-dir", "bin"), ("cni-conf-dir", "conf"), ("state-dir", "state"), ("socket", "other")]
    {
        cleanup.arg(format!("--{flag}")).arg(node.dir.join(name));
    }
    let output = cleanup.attempt(b"");
    assert!(!output.status.success() && files(&node).iter().all(|file| file.exists()), "{output:?}");
}

#[test]
fn plugins_that_link_out_of_sight_are_chained_and_a_missing_portmap_is_a_notice() {
    let node = Node::new();
    let agent = installing(&node).start();
    wait_for("the notice", || has_notice(&agent, "has no portmap, so pods' hostPorts do not work"));
    // A link within the folder is in the agent's sight, and this one leads nowhere yet.
    link_plugin(&node, "bandwidth", "cni");
    link_plugin(&node, "portmap", "/var/lib/rancher/k3s/data/0123/bin/cni");
    wait_for("the notice to go", || !has_notice(&agent, "portmap"));
    wait_looked(&node, &agent);
    assert_eq!(chain(&node), ["berth-cni", "portmap"]);
    link_plugin(&node, "cni", "../current/bin/cni");
    wait_for("the whole chain", || chain(&node) == ["berth-cni", "portmap", "bandwidth"]);

    let mut list = conflist(&node);
    list["plugins"][2]["ingressRate"] = 1000.into();
    save(&node, list.to_string());
    ["portmap", "cni"].iter().for_each(|name| fs::remove_file(node.dir.join("bin").join(name)).unwrap());
    wait_for("the edited entry alone to stay", || chain(&node) == ["berth-cni", "bandwidth"]);
    wait_for("both notices", || {
        has_notice(&agent, "no portmap") && has_notice(&agent, "no bandwidth, so new pods fail")
    });
}

#[test]
fn multus_may_come_first_unless_it_has_another_default_network() {
    let node = Node::new();
    link_plugin(&node, "portmap", "/usr/lib/cni/portmap");
    let agent = installing(&node).start();
    let examine = |config: Value| {
        fs::write(node.dir.join("conf/00-multus.conf"), config.to_string()).unwrap();
        wait_looked(&node, &agent);
        let mut doctor = node.command(binary("berth"));
        let report = doctor.args(["doctor", "--socket"]).arg(node.socket()).attempt(b"").stdout;
        [agent.status()["notices"].to_string(), String::from_utf8(report).unwrap()]
    };
    for config in [
        json!({"plugins": [{"type": "multus", "delegates": [conflist(&node)]}]}),
        json!({"type": "multus-shim", "clusterNetwork": "/host/etc/cni/net.d/04-berth.conflist"}),
        json!({"type": "multus", "clusterNetwork": "pod-network"}),
    ] {
        let [notices, report] = examine(config);
        assert!(!notices.contains("multus") && report.starts_with("No findings"), "{notices}\n{report}");
    }
    for words in examine(json!({"type": "multus", "delegates": [{"type": "flannel"}]})) {
        assert!(
            words.contains("clusterNetwork") && !words.contains("remove") && !words.contains("uninstall"),
            "{words}"
        );
    }
}
