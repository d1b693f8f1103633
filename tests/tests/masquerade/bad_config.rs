//! A bad config never takes effect, and never stops repair.

use std::fs;

use berth_tests::lab::{Node, POLICY, wait_for};
use berth_tests::masquerade::{Mode, Site};

use crate::support::{also_exempting, assert_mentions, generation, ip};

in_both_modes!(
    the_last_good_policy_stays_and_is_still_repaired,
    the_last_good_policy_survives_a_restart_with_no_state_folder,
    the_defaults_apply_only_where_there_never_was_a_good_policy,
);

const BAD: &str = "nonMasqueradeCIDRs:\n- 203.0.113.0/24\n- 198.18.0.1/16\n";

fn the_last_good_policy_stays_and_is_still_repaired(mode: Mode) {
    let site = Site::new(mode);
    let good = site.agent.status()["policy"]["version"].clone();
    site.node.write_config(BAD);
    let status = site.agent.wait_condition("PolicyValid", "False", "Invalid");
    assert_mentions(status.message("PolicyValid"), &["ip-masq-agent, line 3", "198.18.0.1/16", "198.18.0.0/16"]);
    assert_eq!(status["policy"]["version"], good);
    assert_eq!(site.agent.get("/readyz").unwrap().0, 200);
    assert!(site.has_usual_policy());

    site.node.nft("flush ruleset");
    wait_for("the last good policy to return", || site.has_usual_policy());

    site.node.write_config(also_exempting("198.18.0.0/16"));
    site.agent.wait_condition("PolicyValid", "True", "Loaded");
    site.wait_verdict(ip("198.18.0.1"), false);
}

fn the_last_good_policy_survives_a_restart_with_no_state_folder(mode: Mode) {
    let mut site = Site::new(mode);
    site.apply(&format!(
        "{POLICY}masqueradeCIDRs: [10.99.7.0/24]\nmasqLinkLocal: true\nsnatAddresses: [2001:db8:9::9]"
    ));
    site.agent.kill();
    site.node.write_config(BAD);
    if mode == Mode::Full {
        fs::remove_dir_all(site.node.state_dir()).unwrap();
    }
    site.agent.restart();
    assert_eq!(site.agent.wait_condition("PolicyValid", "False", "Invalid")["policy"]["source"], "retained");

    let is_retained = || {
        ["203.0.113.1", "10.99.7.1", "192.168.0.1", "169.254.77.7"].iter().all(|address| site.masquerades(ip(address)))
            && ["10.99.0.1", "fd00:99::1"].iter().all(|address| !site.masquerades(ip(address)))
            && site.probe.source(&site.pod, ip("2001:db8:ffff::1")).ip() == ip("2001:db8:9::9")
    };
    assert!(is_retained());
    site.node.nft("flush ruleset");
    wait_for("the policy that was read from the kernel to return", is_retained);
}

fn the_defaults_apply_only_where_there_never_was_a_good_policy(mode: Mode) {
    let node = Node::new();
    node.write_config(BAD);
    let site = Site::on(node, mode, |launch| launch);
    assert_eq!(site.agent.wait_condition("PolicyValid", "False", "Invalid")["policy"]["source"], "defaults");
    assert!(site.masquerades(ip("203.0.113.1")) && !site.masquerades(ip("192.168.0.1")));
}

#[test]
fn huge_and_endless_files_are_refused_and_write_nothing() {
    let site = Site::new(Mode::Only);
    let before = generation(&site.node);
    let laughs: String = (1..40).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}, *a{0}]\n", n - 1)).collect();
    for (config, cause) in [("#".repeat((8 << 20) + 1), "8 MiB"), (format!("a0: &a0 x\n{laughs}"), "expands")] {
        site.node.write_config(config);
        let status = site.agent.wait_status(cause, |status| status.message("PolicyValid").contains(cause));
        assert_eq!(status.condition("PolicyValid"), ("False", "Invalid"));
    }
    assert!(site.has_usual_policy());
    assert_eq!(generation(&site.node), before);
}

#[test]
fn a_misspelt_key_is_a_warning_in_status() {
    let site = Site::new(Mode::Only);
    site.apply(&format!("{POLICY}masqLinkLokal: true"));
    assert_mentions(&site.agent.status()["policy"]["warnings"].to_string(), &["line 2", "did you mean masqLinkLocal?"]);
    assert!(!site.masquerades(ip("169.254.77.7")));
}
