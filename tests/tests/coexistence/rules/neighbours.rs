//! What other programs keep in nftables has no effect on berth, and berth has none on them.

use std::fs;

use berth_tests::lab::{Family, POLICY, Run};
use berth_tests::masquerade::{Mode, Site, add_foreign_ranges};
use serde_json::json;

use super::support::{listed, new_nft};
use crate::{ask, berth};

/// Takes the agent through an edit, a repair and a restart, and calls `check` on each of its two processes.
fn exercise(site: &mut Site, tamper: impl Fn(&Site, &str), check: impl Fn(&Site)) {
    let destination = Family::V4.masqueraded();
    site.apply(&format!("nonMasqueradeCIDRs: [{destination}/32]"));
    assert!(!site.masquerades(destination));
    site.apply(POLICY);
    assert_eq!(site.agent.status()["repairs"], json!({}));

    tamper(site, "delete table inet berth");
    site.agent.wait_status("the repair", |status| status["repairs"]["rules"] == 1);
    assert!(site.has_usual_policy());
    check(site);

    site.agent.restart();
    site.agent.wait_condition("Programmed", "True", "InSync");
    assert!(site.has_usual_policy());
    check(site);
}

#[test]
fn a_set_that_a_newer_nft_made_has_no_effect_either_way_round() {
    let nft = |site: &Site, script: &str| drop(site.node.command(new_nft()).arg(script).run());
    for mode in [Mode::Full, Mode::Only] {
        let mut site = Site::new(mode);
        // The host's older nft is not harmed by berth's sets.
        assert!(site.node.nft("list ruleset").contains("10.99.0.0/16"));

        nft(&site, "add table inet host; add set inet host a { type ipv4_addr; }");
        exercise(&mut site, nft, |site| assert!(listed(&site.node, &new_nft()).contains("10.99.0.0/16")));
        nft(&site, "add element inet host a { 192.0.2.1 }; list ruleset");

        let file = site.node.dir.join("bundle.tar.gz").display().to_string();
        berth(&site.node, &format!("doctor --bundle {file}")).env("PATH", "/nowhere").attempt(b"");
        let table = site.node.sh(&format!("tar -xzOf {file} berth-bundle/table.nft"));
        assert!(table.contains("ip daddr @exempt4 return") && table.contains("10.99.0.0/16"), "{table}");
    }
}

/// The page faults of the children that the agent has waited for. No process runs without one.
fn childrens_faults(site: &Site) -> u64 {
    let stat = fs::read_to_string(format!("/proc/{}/stat", site.agent.pid())).unwrap();
    stat.rsplit_once(") ").unwrap().1.split(' ').nth(8).unwrap().parse().unwrap()
}

#[test]
fn a_foreign_set_of_300_000_ranges_is_never_read() {
    let [mut quiet, mut site] = [(); 2].map(|()| Site::new(Mode::Full));
    let tamper = |site: &Site, script: &str| drop(site.node.nft(script));
    let peak = std::cell::Cell::new(0f64);
    exercise(&mut quiet, tamper, |quiet| peak.set(peak.get().max(quiet.agent.memory_mib("VmHWM"))));

    // The agent gets a notification for each of them.
    add_foreign_ranges(&site.node, 300_000);
    exercise(&mut site, tamper, |site| {
        assert_eq!(childrens_faults(site), 0, "the agent ran a program");
        // Their 600,000 addresses alone take 2.3 MiB, and ten times that in a dump.
        let more = site.agent.memory_mib("VmHWM") - peak.get();
        assert!(more < 2.0, "the agent took {more} MiB more than on a quiet node");
    });
    assert_eq!(ask(&site.node, "doctor")["faults"], ask(&quiet.node, "doctor")["faults"]);
}
