//! Planted faults of the node and its configuration, each of which must be the doctor's only finding.

use std::fs;

use berth_tests::lab::{Family, Node, Pod, Run, binary};
use berth_tests::masquerade::{Mode, Site};

use crate::support::{Report, berth, command_in, doctor, located};

#[test]
fn a_healthy_node_has_no_findings_and_the_doctor_needs_no_other_program() {
    let node = Node::new();
    let folder = node.dir.join("net.d");
    let _agent = node.agent().args(["--cni-conf-dir", folder.to_str().unwrap()]).start();
    let _pod = node.add_pod();
    let text = berth(&node, &["doctor"]).env("PATH", "/nowhere").run();
    assert!(text.starts_with("No findings. Checked: agent, kernel,"), "{text}");

    let mut unprivileged = located(node.command("setpriv"), &node);
    unprivileged.args(["--bounding-set=-all", "--inh-caps=-all"]).arg(binary("berth")).arg("doctor");
    let output = unprivileged.attempt(b"");
    assert!(
        !output.status.success() && String::from_utf8_lossy(&output.stderr).contains("run it as root"),
        "{output:?}"
    );
}

#[test]
fn a_rival_cni_config() {
    let node = Node::new();
    let folder = node.dir.join("the agent's own");
    let agent = node.agent().args(["--cni-conf-dir", folder.to_str().unwrap()]).start();
    let examine = || Report::of(berth(&node, &["doctor", "-o", "json"]).env_remove("BERTH_CNI_CONF_DIR").attempt(b""));
    fs::write(folder.join("99-loopback.conf"), r#"{"type": "loopback"}"#).unwrap();
    examine().assert_healthy();
    fs::write(folder.join("10-old.conflist"), r#"{"plugins": [{"type": "flannel"}]}"#).unwrap();
    examine().only("warning", "cni", "10-old.conflist (flannel)");

    fs::rename(folder.join("10-old.conflist"), folder.join("00-old.conflist")).unwrap();
    agent.wait_status("the notice", |status| status["notices"].to_string().contains("00-old"));
    examine().only("fault", "cni", "00-old.conflist (flannel), which comes first");
    fs::write(folder.join("00-old.conflist"), r#"{"type": "multus", "delegates": [{"type": "berth-cni"}]}"#).unwrap();
    examine().assert_healthy();
}

#[test]
fn an_mtu_over_the_uplinks_or_the_tunnels() {
    let site = Site::new(Mode::Full);
    site.node.ip_batch("link set eth0 mtu 1400");
    assert!(
        doctor(&site.node)
            .only("fault", "mtu", &format!("{} is 1500, over the uplink's 1400", site.pod.name))
            .contains("1400")
    );

    let [one, two] = Node::several();
    let _agent = one.agent().peered(&one, &two).args(["--tunnel=always", "--mtu=1500"]).start();
    let _pod = one.add_pod();
    doctor(&one).only("warning", "mtu", "over the tunnel's 1450");
}

#[test]
fn a_conntrack_table_that_is_full() {
    let site = Site::new(Mode::Full);
    (0..40).for_each(|_| _ = site.probe.source(&site.pod, Family::V4.exempt()));
    // The limit is the whole machine's, so the doctor alone is shown a lower one.
    let limit = site.node.dir.join("limit");
    fs::write(&limit, "40\n").unwrap();
    let mut command = located(site.node.command("unshare"), &site.node);
    let script = r#"mount --bind "$0" /proc/sys/net/netfilter/nf_conntrack_max && exec "$1" doctor -o json"#;
    command.args(["--mount", "sh", "-c", script]).arg(&limit).arg(binary("berth"));
    assert!(Report::of(command.attempt(b"")).only("fault", "conntrack", "of 40 entries").contains("nf_conntrack_max="));
}

#[test]
fn a_block_that_fills() {
    let node = Node::new();
    let agent = node.agent().blocks(&["10.244.1.0/28"]).start();
    let sandbox = Pod::new();
    let add = |number: usize| {
        node.cni("ADD", &Pod { ifname: format!("net{number}"), ..sandbox.clone() }).run().ok();
        agent.wait_status("the count", |status| status["blocks"][0]["used"] == *number.to_string());
    };
    (1..=13).for_each(add);
    doctor(&node).only("warning", "addresses", "13 of the 14 addresses in 10.244.1.0/28");
    add(14);
    agent.wait_condition("Allocated", "False", "BlockFull");
    doctor(&node).only("fault", "addresses", "10.244.1.0/28");
}

#[test]
fn ranges_that_overlap() {
    let [one, two] = Node::several();
    let _agent = one.agent().peered(&one, &two).start();
    one.ip_batch("link add docker0 type bridge\nlink set docker0 up");
    for (address, words) in [
        ("10.244.0.1/16", "the block 10.244.1.0/24 overlaps the network 10.244.0.0/16 on docker0"),
        ("fd00:244:1::1/48", "the block fd00:244:1::/64 overlaps"),
        ("10.244.2.129/25", "another node's pods, 10.244.2.0 to 10.244.2.255, overlap"),
    ] {
        one.ip_batch(&format!("address add {address} dev docker0"));
        doctor(&one).names("fault", "ranges", words);
        one.ip_batch(&format!("address del {address} dev docker0"));
    }
    let _agent = two.agent().args(["--node-address=192.0.2.12", "--peer=192.0.2.11=10.244.2.128/25"]).start();
    assert!(doctor(&two).only("fault", "agent", "overlaps this node's 10.244.2.0/24").contains("podCIDR"));
}

#[test]
fn a_config_that_is_bad_misspelt_or_misnamed() {
    let site = Site::new(Mode::Only);
    let Site { node, agent, .. } = &site;
    site.apply("nonMasqueradeCIDR: [10.0.0.0/8]");
    doctor(node).only("warning", "config", "nonMasqueradeCIDR");
    node.write_config("nonMasqueradeCIDRs: [10.0.0.1/8]");
    agent.wait_condition("PolicyValid", "False", "Invalid");
    assert_eq!(command_in(doctor(node).only("fault", "config", "host bits")), "berth check-config");

    // As when the ConfigMap's volume lacks `items`.
    fs::rename(node.config(), node.config().with_file_name("config")).unwrap();
    agent.wait_condition("PolicyValid", "True", "Defaults");
    doctor(node).only("fault", "config", "config/config is ignored");
}

#[test]
fn pods_outside_rfc_1918_under_the_default_policy() {
    let node = Node::new();
    fs::remove_file(node.config()).unwrap();
    let agent = node.agent().blocks(&["240.0.1.0/24"]).start();
    let report = doctor(&node);
    let cure = report.only("warning", "defaults", "pods in 240.0.1.0/24 are outside RFC 1918");
    node.write_config(cure.split('\'').nth(1).unwrap());
    agent.wait_status("the config", |status| status["policy"]["source"] == "config");
    doctor(&node).assert_healthy();
}

#[test]
fn no_bpf_file_system() {
    let node = Node::new();
    let _agent = node.agent().env("BERTH_BPFFS", node.dir.to_str().unwrap()).start();
    doctor(&node).only("warning", "agent", "is not a BPF file system");
    let text = berth(&node, &["doctor"]).run();
    assert!(text.starts_with("SEVERITY") && text.contains("fix: mount") && !text.contains('\x1b'), "{text}");
}
