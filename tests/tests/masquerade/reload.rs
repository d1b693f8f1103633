//! Changes to the config. The resync interval is an hour unless a test says otherwise, so only an event can apply one.

use std::fs;
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::{Duration, Instant};

use berth_tests::lab::{Family, Node, POLICY, wait_within};
use berth_tests::masquerade::{Mode, Site};

use crate::support::{Churn, also_exempting, generation, ip};

in_both_modes!(no_connection_has_the_wrong_source_across_reloads_and_restarts, an_unchanged_policy_writes_nothing);

/// A config that exempts 198.18.N.0/24.
fn numbered(number: u8) -> String {
    also_exempting(&format!("198.18.{number}.0/24")) + "resyncInterval: 1h\n"
}

fn start(node: Node) -> Site {
    Site::on(node, Mode::Only, |launch| launch.args(["--resync-interval=3600"]))
}

/// Waits for one numbered config to take the place of the one before.
#[track_caller]
fn wait_numbered(site: &Site, number: u8) {
    site.wait_verdict(ip(&format!("198.18.{number}.1")), false);
    site.wait_verdict(ip(&format!("198.18.{}.1", number - 1)), true);
}

/// Updates a ConfigMap volume as the kubelet does.
fn project(folder: &Path, serial: u8, config: Option<&str>) {
    let (version, link) = (format!("..version{serial}"), folder.join("ip-masq-agent"));
    fs::create_dir(folder.join(&version)).unwrap();
    if let Some(config) = config {
        fs::write(folder.join(&version).join("ip-masq-agent"), config).unwrap();
    }
    let old = fs::read_link(folder.join("..data"));
    symlink(&version, folder.join("..data_tmp")).unwrap();
    fs::rename(folder.join("..data_tmp"), folder.join("..data")).unwrap();
    match (config, link.is_symlink()) {
        (Some(_), false) => symlink("..data/ip-masq-agent", link).unwrap(),
        (None, true) => fs::remove_file(link).unwrap(),
        _ => {}
    }
    if let Ok(old) = old {
        fs::remove_dir_all(folder.join(old)).unwrap();
    }
}

#[test]
fn a_config_map_volume_is_followed_as_it_fills_changes_and_empties() {
    let node = Node::new();
    let folder = node.dir.join("config");
    fs::remove_file(node.config()).unwrap();
    project(&folder, 0, None);
    let site = start(node);
    for number in 1..=4 {
        project(&folder, number, Some(&numbered(number)));
        wait_numbered(&site, number);
    }
    project(&folder, 5, None);
    site.agent.wait_condition("PolicyValid", "True", "Defaults");
    site.wait_verdict(ip("192.168.0.1"), false);
}

#[test]
fn every_way_that_an_editor_saves_is_noticed() {
    let site = start(Node::new());
    let path = site.node.config();
    let beside = |ending: &str| path.with_file_name(format!("ip-masq-agent{ending}"));
    let saves: [&dyn Fn(&str) -> _; 4] = [
        &|text| fs::write(&path, text),
        &|text| fs::write(beside(".tmp"), text).and_then(|()| fs::rename(beside(".tmp"), &path)),
        &|text| fs::rename(&path, beside("~")).and_then(|()| fs::write(&path, text)),
        &|text| fs::remove_file(&path).and_then(|()| fs::write(&path, text)),
    ];
    // Twice, because a watch that followed the old file would miss the save after.
    for (number, save) in (1..).zip(saves.iter().chain(&saves)) {
        save(&numbered(number)).unwrap();
        wait_numbered(&site, number);
    }
}

#[test]
fn a_file_that_is_still_being_written_does_not_take_effect() {
    let site = start(Node::new());
    let started = Instant::now();
    let mut file = fs::File::create(site.node.config()).unwrap();
    // So far this is a valid config that exempts nothing.
    file.write_all(b"nonMasqueradeCIDRs:\n").unwrap();
    while started.elapsed() < Duration::from_millis(400) {
        // The agent waits two seconds for a writer, so a stall of the machine proves nothing.
        assert!(site.has_usual_policy() || started.elapsed() >= Duration::from_secs(2));
    }
    file.write_all(b"- 198.18.1.0/24\n").unwrap();
    drop(file);
    wait_numbered(&site, 1);
}

#[test]
fn a_folder_that_appears_later_or_is_replaced_is_noticed() {
    let node = Node::new();
    let top = node.dir.join("etc");
    let path = top.join("config/ip-masq-agent");
    let flags = ["--resync-interval=3600", "--masq-config", path.to_str().unwrap()];
    let site = Site::on(node, Mode::Only, |launch| launch.args(flags));
    for number in 1..=3 {
        site.agent.wait_condition("PolicyValid", "True", "Defaults");
        fs::create_dir_all(top.join("config")).and_then(|()| fs::write(&path, numbered(number))).unwrap();
        wait_numbered(&site, number);
        fs::remove_dir_all(&top).unwrap();
    }
}

#[test]
fn the_ip_masq_files_of_a_folder_are_merged() {
    let site = start(Node::new());
    let beside = |name: &str| site.node.config().with_file_name(name);
    fs::write(beside("unrelated"), numbered(0)).unwrap();
    fs::write(beside("ip-masq-extra"), "nonMasqueradeCIDRs: [198.18.1.0/24]\nmasqLinkLocal: true").unwrap();
    wait_numbered(&site, 1);
    assert!(site.has_usual_policy() && site.masquerades(ip("169.254.77.7")));
    fs::remove_file(beside("ip-masq-extra")).unwrap();
    site.wait_verdict(ip("198.18.1.1"), true);
}

#[test]
fn a_change_that_raises_no_event_is_found_at_the_next_resync() {
    let site = Site::new(Mode::Only);
    site.apply(&format!("{POLICY}resyncInterval: 1s"));
    // A write through a hard link elsewhere is not reported to a watch on the folder.
    let elsewhere = site.node.dir.join("run/link");
    fs::hard_link(site.node.config(), &elsewhere).unwrap();
    fs::write(elsewhere, numbered(1)).unwrap();
    let applied = || (!site.masquerades(ip("198.18.1.1"))).then_some(());
    wait_within(Duration::from_secs(50), "a resync sooner than the default one", applied);
}

fn no_connection_has_the_wrong_source_across_reloads_and_restarts(mode: Mode) {
    Churn::during(&mut Site::new(mode), |site, churn| {
        for number in 1..=8 {
            site.apply(&numbered(number));
            wait_numbered(site, number);
            match number % 4 {
                0 => site.agent.kill(),
                1 => assert!(site.agent.terminate().success()),
                _ => continue,
            }
            churn.advance();
            site.agent.restart();
        }
    });
}

fn an_unchanged_policy_writes_nothing(mode: Mode) {
    let mut site = Site::with_flags(mode, &["--to-ports=2000-2999,4000-4999"]);
    let settled = |site: &Site| site.agent.wait_condition("Programmed", "True", "InSync")["policy"]["writes"].clone();
    if mode == Mode::Full {
        site.agent.wait_hooked(&site.pod);
    }
    let (writes, before) = (settled(&site), generation(&site.node));

    site.apply(&format!("# only a comment is new\n{POLICY}"));
    site.apply(r#"{"nonMasqueradeCIDRs": ["10.99.0.0/16", "fd00:99::/64"]}"#);
    assert_eq!((settled(&site), generation(&site.node)), (writes, before));

    site.agent.restart();
    assert_eq!((settled(&site), generation(&site.node)), (0.into(), before));
    assert!(site.masquerades(Family::V6.masqueraded()));
}
