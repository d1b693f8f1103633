//! The tutorial, on the cluster that kubeadm has made.

use std::os::unix::fs::symlink;

use berth_tests::cluster::Kubeadm;
use berth_tests::lab::{Echo, Family, binary, wait_for};

use crate::kubeadm::install_commands;

const TUTORIAL: &str = include_str!("../../../docs/tutorial.md");

/// The words of some output, without those that differ between runs: times, ages, UIDs and veths.
fn lasting_words(text: &str) -> Vec<&str> {
    let is_age = |word: &str| word.starts_with(|it: char| it.is_ascii_digit()) && word.ends_with(['s', 'm']);
    let varies = |word: &str| {
        word.len() >= 15 && word.chars().filter(char::is_ascii_hexdigit).count() >= 12 && !word.contains('/')
    };
    text.split_whitespace().map(|word| if is_age(word) || varies(word) { "*" } else { word }).collect()
}

pub fn its_commands_give_its_output(cluster: &Kubeadm) {
    let (first, checkout) = (&cluster.nodes[0], cluster.nodes[0].dir.join("checkout"));
    symlink(binary("berth"), checkout.join("target/dist/kubectl-berth")).unwrap();
    for node in &cluster.nodes[..2] {
        cluster.shell(node, &checkout, "ctr -n k8s.io images tag berth.test/busybox:1 docker.io/library/busybox:1.37");
    }
    let partner = Echo::start_on(&first.outside, (Family::V4.masqueraded(), 8080).into());

    let blocks: Vec<&str> = TUTORIAL.split("```").skip(1).step_by(2).collect();
    assert_eq!(blocks[0].strip_prefix("sh\n"), Some(install_commands()), "the README's scenario has run these");
    let mut shell_state = String::new();
    for (at, block) in blocks.iter().enumerate().skip(1) {
        let Some(script) = block.strip_prefix("sh\n") else { continue };
        let run = || cluster.shell(first, &checkout, &format!("{shell_state}{script}"));
        match blocks.get(at + 1).and_then(|next| next.strip_prefix("text\n")) {
            None => drop(run()),
            // A reader is slower than this, so the cluster may have some way to go.
            Some(shown) => wait_for(&format!("the output of {script}"), || {
                let output = run();
                eprintln!("$ {script}{output}");
                lasting_words(&output) == lasting_words(shown)
            }),
        }
        shell_state.extend(script.split_inclusive('\n').filter(|line| line.starts_with("export ")));
    }
    assert!(partner.sources().iter().map(|it| it.ip().to_string()).any(|it| it == "192.0.2.161"));
}
