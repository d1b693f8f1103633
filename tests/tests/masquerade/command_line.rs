//! Starting as ip-masq-agent's DaemonSet would.

use std::fs;
use std::os::unix::fs::symlink;

use berth_tests::lab::{Family, Node, Run, binary};
use berth_tests::masquerade::{Mode, NET_ADMIN_ALONE, Site};

use crate::support::{assert_mentions, ip, refusal};

/// Starts the binary under another name with only these arguments, no config and NET_ADMIN alone.
fn start_as(name: &str, arguments: &str) -> Site {
    let node = Node::new();
    fs::remove_file(node.config()).unwrap();
    symlink(binary("berth"), node.dir.join(name)).unwrap();
    let script = format!("exec {} {} {arguments}", NET_ADMIN_ALONE.join(" "), node.dir.join(name).display());
    Site::on(node, Mode::Only, |launch| launch.through(&["sh", "-c", &script]))
}

#[test]
fn under_the_old_name_with_no_arguments_it_masquerades_ipv4_alone() {
    let site = start_as("ip-masq-agent", "");
    assert!(site.masquerades(Family::V4.masqueraded()) && !site.masquerades(ip("172.16.0.1")));
    assert!(!site.masquerades(Family::V6.masqueraded()));

    site.node.write_config("nonMasqueradeCIDRs: [fd00::/8]");
    let status = site.agent.wait_condition("PolicyValid", "False", "Invalid");
    assert_mentions(status.message("PolicyValid"), &["fd00::/8", "--enable-ipv6"]);
}

#[test]
fn go_spellings_and_logging_flags_are_accepted() {
    let arguments = "-v 2 --logtostderr=false --log_file=/nowhere/log -masq-chain IP-MASQ -enable-ipv6=T \
                     --nomasq-all-reserved-ranges -to-ports 7000 -random-fully=0";
    for name in ["ip-masq-agent", "berth"] {
        let site = start_as(name, arguments);
        assert!(!site.masquerades(ip("203.0.113.1")) && !site.masquerades(ip("240.0.0.1")));
        for destination in [ip("198.20.0.1"), Family::V6.masqueraded()] {
            let expected = (site.node.ip(Family::of(destination)), 7000).into();
            assert_eq!(site.probe.source(&site.pod, destination), expected);
        }
    }
}

#[test]
fn masquerade_only_mode_needs_net_admin_and_nothing_else() {
    let read_only = "mount -o remount,bind,ro / && exec \"$@\"";
    let wrapper = [&["unshare", "--mount", "sh", "-c", read_only, "sh"][..], &NET_ADMIN_ALONE].concat();
    let site = Site::on(Node::new(), Mode::Only, |launch| launch.through(&wrapper));
    assert!(site.has_usual_policy());

    let process = fs::read_to_string(format!("/proc/{}/status", site.agent.pid())).unwrap();
    assert_mentions(&process, &["CapEff:\t0000000000001000"]);
    assert!(!site.node.state_dir().exists() && !site.node.bpffs().join("berth").exists());
    let status = site.agent.wait_condition("Programmed", "True", "InSync");
    assert_eq!(status["conditions"].as_array().unwrap().len(), 2, "{status}");
}

#[test]
fn version_and_bad_flags_end_the_program_before_it_writes_a_rule() {
    let node = Node::new();
    let run = |flag: &str| node.command("timeout").arg("60").arg(binary("berth")).args(["-v=2", flag]).attempt(b"");
    let version = run("-version");
    assert!(version.status.success() && version.stdout.starts_with(b"berth "), "{version:?}");
    assert_mentions(&refusal(&run("--to-ports=9-1")), &["--to-ports", "write 1-9"]);
    assert_mentions(&refusal(&run("--masq-chian=X")), &["--masq-chain"]);
    assert_eq!(node.nft("list tables"), "");
}
