//! What `kubectl-berth` does without a cluster.

use std::os::unix::fs::symlink;
use std::process::Command;

use berth_tests::lab::{Run, Scratch, binary};

#[test]
fn offline_commands_and_completions_work_under_the_plugins_name() {
    let folder = Scratch::new();
    symlink(binary("berth"), folder.join("kubectl-berth")).unwrap();
    let plugin = |arguments: &[&str]| {
        let mut command = Command::new(folder.join("kubectl-berth"));
        command.args(arguments).env_clear().env("PATH", &*folder);
        command
    };
    let verdict = plugin(&["check-config", "-", "--destination", "10.1.2.3"]).feed("nonMasqueradeCIDRs: [10.1.0.0/16]");
    assert!(verdict.contains("10.1.2.3") && verdict.contains("10.1.0.0/16"), "{verdict}");

    let press_tab = "COMP_WORDS=(kubectl-berth doctor --bu); COMP_CWORD=2; _kubectl-berth kubectl-berth --bu doctor";
    let script = format!("{}\n{press_tab}; echo $COMPREPLY", plugin(&["completions", "bash"]).run());
    assert_eq!(Command::new("bash").feed(&script), "--bundle\n");

    let output = plugin(&["doctor"]).attempt(b"");
    assert!(String::from_utf8_lossy(&output.stderr).contains("cannot run kubectl; it must be on PATH"), "{output:?}");
}
