//! Getting berth in and out: the chart, the admission policies, `berth cleanup` and `berth uninstall`.

mod address_request;
mod autoscalers;
mod chart;
mod cleanup;
mod confinement;
mod lifecycle;
mod namespace;
mod one_node;
mod uninstall;
mod workstation;

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Output};

use berth_tests::cluster::ControlPlane;
use berth_tests::lab::Run;

/// `kubectl berth` as an administrator.
fn plugin(api: &ControlPlane, arguments: &str) -> Command {
    let (mut command, kubectl) = (api.berth(arguments), api.kubectl(""));
    command.env_clear().envs(kubectl.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.arg0("kubectl-berth").env("PATH", Path::new(kubectl.get_program()).with_file_name(""));
    command
}

/// What the command printed on both streams. Panics unless it ended as expected.
#[track_caller]
fn said(command: &mut Command, must_succeed: bool) -> String {
    let Output { status, stdout, stderr } = command.attempt(b"");
    let text = String::from_utf8_lossy(&[stdout, stderr].concat()).into_owned();
    assert_eq!(status.success(), must_succeed, "{command:?}: {text}");
    text
}

#[track_caller]
fn assert_says(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "no {phrase:?} in: {text}");
    }
}
