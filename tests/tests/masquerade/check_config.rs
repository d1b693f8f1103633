//! `berth check-config`.

use std::fs;

use berth_tests::lab::{Run, Scratch};
use serde_json::json;

use crate::support::{assert_mentions, check_config, checked, refusal};

const CONFIG: &str = "nonMasqueradeCIDRs:\n- 10.0.0.0/8\nmasqueradeCIDRs:\n- 10.1.0.0/16\nresyncInterval: 1m30s\n";
const TABLE: &str = "\
DESTINATION     ACTION      WHY
10.0.0.0/8      exempt      nonMasqueradeCIDRs
169.254.0.0/16  exempt      link-local
fe80::/10       exempt      link-local
10.1.0.0/16     masquerade  masqueradeCIDRs
any other       masquerade  in no listed range

Source address:  the outgoing interface's
Resync interval: 90s
";

#[test]
fn a_file_a_manifest_a_folder_and_standard_input_give_the_same_table() {
    let dir = Scratch::new();
    let manifest =
        format!("apiVersion: v1\nkind: ConfigMap\ndata:\n  config: |\n    {}", CONFIG.replace('\n', "\n    "));
    let (first, second) = CONFIG.split_at(CONFIG.find("masqueradeCIDRs").unwrap());
    for (name, text) in [("config", CONFIG), ("map.yaml", &manifest), ("ip-masq-a", first), ("ip-masq-b", second)] {
        fs::write(dir.join(name), text).unwrap();
    }
    for path in [dir.join("config"), dir.join("map.yaml"), dir.to_path_buf()] {
        assert_eq!(check_config().arg(path).run(), TABLE);
    }
    assert_eq!(check_config().arg("-").feed(&manifest), TABLE);
}

#[test]
fn json_holds_the_policy_the_warnings_and_each_destinations_verdict() {
    let answer = checked(&format!("{CONFIG}cidrLimits: 1"), ["--destination=10.1.0.1".to_owned()]);
    let expected = json!({
        "nonMasqueradeCIDRs": ["10.0.0.0/8"], "masqueradeCIDRs": ["10.1.0.0/16"], "snatAddresses": [],
        "masqLinkLocal": false, "masqLinkLocalIPv6": false, "resyncInterval": "90s",
        "exempt": ["10.0.0.0/8", "169.254.0.0/16", "fe80::/10"],
        "warnings": ["standard input, line 6: the unknown key \"cidrLimits\" is ignored; did you mean cidrLimit?"],
        "verdicts": [{"destination": "10.1.0.1", "masquerade": true, "rule": "masqueradeCIDRs 10.1.0.0/16"}],
    });
    assert_eq!(answer, expected);
}

#[test]
fn the_agents_flags_change_the_answer() {
    let flags =
        ["--nomasq-all-reserved-ranges", "--enable-ipv6=false", "--destination=240.0.0.1", "--destination=fd00::1"];
    let table = check_config().arg("-").args(flags).run();
    assert_mentions(&table, &["exempt      nonMasqueradeCIDRs 240.0.0.0/4", "IPv6 is not enabled"]);
}

#[test]
fn bad_missing_and_endless_input_fails_with_the_cause() {
    let dir = Scratch::new();
    let error =
        |path: &str, input: &str| refusal(&check_config().arg(path).current_dir(&*dir).attempt(input.as_bytes()));
    assert_mentions(
        &error("-", "nonMasqueradeCIDRs:\n- 10.0.0.1\nresyncInterval: 60"),
        &["line 2", "/32", "line 3", "60s"],
    );
    assert_mentions(&error("absent", ""), &["absent", "No such file"]);
    assert_mentions(&error(".", ""), &["no ip-masq* file"]);
    assert_mentions(&error("/dev/zero", ""), &["8 MiB"]);
}
