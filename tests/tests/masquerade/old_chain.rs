//! ip-masq-agent's chain, in both of iptables' backends: noticing it, retiring it and going back to it.

use std::process::Output;

use berth_tests::lab::{Connection, Echo, Family, Node, Protocol, Run, binary};
use berth_tests::masquerade::{Mode, NET_ADMIN_ALONE, Site};

use crate::support::{Churn, also_exempting, assert_mentions, ip, refusal};

const BACKENDS: [&str; 2] = ["nft", "legacy"];
const CHAIN: &str = "IP-MASQ-AGENT";

in_both_modes!(a_chain_that_disagrees_turns_programmed_false_until_it_is_retired);

fn program(backend: &str, family: Family) -> String {
    format!("{}-{backend}", family.pick("iptables", "ip6tables"))
}

fn restore(node: &Node, backend: &str, family: Family, lines: &str) {
    let mut command = node.command(format!("{}-restore", program(backend, family)));
    command.args(["--noflush", "--counters"]).env("XTABLES_LOCKFILE", node.dir.join("xtables.lock"));
    command.feed(&format!("*nat\n{lines}\nCOMMIT\n"));
}

/// The nat table's chains and rules, with their counters.
fn saved(node: &Node, backend: &str, family: Family) -> Vec<String> {
    let text = node.sh(&format!("{}-save --counters -t nat", program(backend, family)));
    let is_built_in = |line: &str| line.contains(" ACCEPT [");
    text.lines().filter(|line| !line.starts_with('#') && !is_built_in(line)).map(str::to_owned).collect()
}

/// Writes the rules that ip-masq-agent makes of the lab's usual policy.
fn install(node: &Node, backend: &str, family: Family, chain: &str) {
    let exempt = family.pick(["169.254.0.0/16", "10.99.0.0/16"], ["fe80::/10", "fd00:99::/64"]);
    let returns = exempt.map(|range| format!("-A {chain} -m comment --comment local -d {range} -j RETURN")).join("\n");
    let jump = format!("-A POSTROUTING -m comment --comment old -m addrtype ! --dst-type LOCAL -j {chain}");
    restore(
        node,
        backend,
        family,
        &format!(":{chain} - [0:0]\n{returns}\n-A {chain} -j MASQUERADE --random-fully\n{jump}"),
    );
}

fn retire(node: &Node, flags: &[&str]) -> Output {
    let mut command = node.command(NET_ADMIN_ALONE[0]);
    // berth's image has no iptables.
    command.args(&NET_ADMIN_ALONE[1..]).args(["env", "PATH=/nowhere"]).arg(binary("berth")).arg("retire-chain");
    command.args(flags).env("XTABLES_LOCKFILE", node.dir.join("xtables.lock")).attempt(b"")
}

#[track_caller]
fn retired(node: &Node, flags: &[&str]) -> String {
    let output = retire(node, flags);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

fn a_chain_that_disagrees_turns_programmed_false_until_it_is_retired(mode: Mode) {
    let site = Site::with_flags(mode, &["--masq-chain=IP-MASQ"]);
    site.apply(&also_exempting("198.18.0.0/16, fd01::/16"));
    for backend in BACKENDS {
        for family in Family::BOTH {
            let newly_exempt = family.address("198.18.0.1", "fd01::1");
            install(&site.node, backend, family, "IP-MASQ");
            let status = site.agent.wait_condition("Programmed", "False", "OldChain");
            let names = ["IP-MASQ ", backend, family.pick("IPv4", "IPv6"), "berth retire-chain"];
            assert_mentions(status.message("Programmed"), &names);
            assert!(site.masquerades(newly_exempt), "the old chain decides first");
            assert_eq!(site.agent.get("/readyz").unwrap().0, 200);

            assert_mentions(&retired(&site.node, &["--masq-chain=IP-MASQ"]), &["Retired", backend]);
            assert!(!site.masquerades(newly_exempt));
            site.agent.wait_condition("Programmed", "True", "InSync");
        }
    }
}

#[test]
fn a_chain_that_agrees_is_only_named_until_the_policy_outgrows_it() {
    for backend in BACKENDS {
        let node = Node::new();
        Family::BOTH.into_iter().for_each(|family| install(&node, backend, family, CHAIN));
        let site = Site::on(node, Mode::Only, |launch| launch);
        let status = site.agent.wait_status("a notice", |status| status["notices"].to_string().contains(CHAIN));
        assert_eq!(status.condition("Programmed"), ("True", "InSync"), "{status}");

        site.apply(&also_exempting("198.18.0.0/16"));
        let status = site.agent.wait_condition("Programmed", "False", "OldChain");
        assert_mentions(status.message("Programmed"), &["198.18.0.0"]);
    }
}

#[test]
fn looking_for_old_rules_creates_no_iptables_tables() {
    let site = Site::new(Mode::Full);
    assert_mentions(&retired(&site.node, &[]), &["Nothing to do"]);
    assert_eq!(site.node.sh("cat /proc/net/ip_tables_names /proc/net/ip6_tables_names"), "");
    assert_eq!(site.node.nft("list tables").trim(), "table inet berth");
}

#[test]
fn retirement_and_roll_back_leave_no_gap() {
    for backend in BACKENDS {
        let mut site = Site::new(Mode::Only);
        let server = Echo::start(&site.node.outside, ip("203.0.113.1"));
        let mut lasting = Vec::new();
        Churn::during(&mut site, |site, churn| {
            for _ in 0..3 {
                lasting.push(Connection::open(&site.pod, Protocol::Tcp, server.address).unwrap());
                site.agent.terminate();
                Family::BOTH.into_iter().for_each(|family| install(&site.node, backend, family, CHAIN));
                retired(&site.node, &["--roll-back"]);
                assert!(!site.node.nft("list tables").contains("berth"));
                churn.advance();

                lasting.push(Connection::open(&site.pod, Protocol::Tcp, server.address).unwrap());
                site.agent.restart();
                retired(&site.node, &[]);
                assert!(
                    Family::BOTH.iter().all(|&family| !saved(&site.node, backend, family).concat().contains(CHAIN))
                );
                churn.advance();
            }
        });
        lasting.iter().for_each(|connection| connection.round_trip(b"still here").unwrap());
    }
}

#[test]
fn retirement_keeps_every_other_rule_and_counter() {
    let site = Site::new(Mode::Only);
    for backend in BACKENDS {
        for family in Family::BOTH {
            // Chains lie on both sides of the old one, so that jumps cross the hole that it leaves.
            let others = ":A-FIRST - [0:0]\n:Z-LAST - [0:0]\n[1:10] -A PREROUTING -p sctp -j Z-LAST\n\
                          [2:20] -A POSTROUTING -p sctp -j A-FIRST\n[3:30] -A A-FIRST -g Z-LAST\n\
                          [4:40] -A Z-LAST -p sctp\n[5:50] -A Z-LAST -m comment --comment kept -j MARK --set-mark 1";
            restore(&site.node, backend, family, others);
            install(&site.node, backend, family, CHAIN);
            restore(
                &site.node,
                backend,
                family,
                &format!("-A POSTROUTING -j {CHAIN}\n[6:60] -A POSTROUTING -p sctp -j Z-LAST"),
            );
            let mut expected = saved(&site.node, backend, family);
            expected.retain(|line| !line.contains(CHAIN));
            retired(&site.node, &[]);
            assert_eq!(saved(&site.node, backend, family), expected);
        }
    }
}

#[test]
fn a_chain_that_something_else_uses_loses_only_its_jump() {
    let site = Site::new(Mode::Only);
    for backend in BACKENDS {
        install(&site.node, backend, Family::V4, CHAIN);
        restore(&site.node, backend, Family::V4, &format!(":OTHER - [0:0]\n-A OTHER -j {CHAIN}"));
        let mut expected = saved(&site.node, backend, Family::V4);
        expected.retain(|line| !line.contains("-A POSTROUTING"));
        retired(&site.node, &[]);
        assert_eq!(saved(&site.node, backend, Family::V4), expected);
    }
}

#[test]
fn retirement_is_refused_unless_berth_masquerades_every_family_that_the_chain_does() {
    let node = Node::new();
    Family::BOTH.into_iter().for_each(|family| install(&node, "nft", family, CHAIN));
    assert_mentions(&refusal(&retire(&node, &[])), &["not in force", "start berth"]);

    node.write_config("");
    let mut agent = node.agent().masquerade_only().start();
    assert_mentions(&refusal(&retire(&node, &[])), &["IPv6", "--enable-ipv6"]);
    agent.terminate();
    node.nft("add table inet berth { flags dormant; }");
    assert_mentions(&refusal(&retire(&node, &[])), &["not in force"]);
    assert!(Family::BOTH.iter().all(|&family| saved(&node, "nft", family).concat().contains("-j IP-MASQ-AGENT")));
}

#[test]
fn roll_back_is_refused_until_the_old_chain_masquerades_every_family() {
    let mut site = Site::new(Mode::Only);
    site.agent.terminate();
    // ip-masq-agent adds its jump before it fills its chain.
    restore(&site.node, "nft", Family::V4, &format!(":{CHAIN} - [0:0]\n-A POSTROUTING -j {CHAIN}"));
    assert_mentions(&refusal(&retire(&site.node, &["--roll-back"])), &["IPv4", "start ip-masq-agent"]);
    install(&site.node, "nft", Family::V4, CHAIN);
    assert_mentions(&refusal(&retire(&site.node, &["--roll-back"])), &["IPv6", "--enable-ipv6"]);
    assert!(site.has_usual_policy());
}
