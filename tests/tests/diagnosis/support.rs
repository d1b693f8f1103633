//! Running the two commands on a lab node.

use std::fmt::Display;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::process::{Command, Output};
use std::time::Duration;

use berth_tests::lab::{Connection, Echo, Netns, Node, Pod, Protocol, Run, binary};
use serde_json::Value;

/// Has `command` find the node's agent, and none of the machine's files.
pub fn located(mut command: Command, node: &Node) -> Command {
    command.env("BERTH_SOCKET", node.socket()).env("BERTH_CNI_CONF_DIR", node.dir.join("net.d"));
    command
}

pub fn berth(node: &Node, arguments: &[&str]) -> Command {
    let mut command = located(node.command(binary("berth")), node);
    command.args(arguments);
    command
}

pub fn name(pod: &Pod) -> String {
    format!("default/{}", pod.name)
}

pub fn iptables(node: &Node, script: &str) {
    node.sh(&format!("export XTABLES_LOCKFILE={}/lock; {script}", node.dir.display()));
}

#[derive(Debug)]
pub struct Answer(pub Value);

#[track_caller]
pub fn explain(node: &Node, sender: impl Display, destination: impl Display) -> Answer {
    let text = berth(node, &["explain", &sender.to_string(), &destination.to_string(), "-o", "json"]).run();
    Answer(serde_json::from_str(&text).unwrap())
}

impl Answer {
    #[track_caller]
    pub fn is(&self, field: &str, value: &str) -> &Self {
        assert_eq!(self.0[field], value, "{:#}", self.0);
        self
    }

    /// The text of the step on `topic` that has `words`.
    #[track_caller]
    pub fn step(&self, topic: &str, words: &str) -> &str {
        let steps = self.0["steps"].as_array().unwrap().iter().filter(|step| step["topic"] == topic);
        let found = steps.filter_map(|step| step["text"].as_str()).find(|text| text.contains(words));
        found.unwrap_or_else(|| panic!("no step on {topic} says {words:?}: {:#}", self.0))
    }

    #[track_caller]
    pub fn says(&self, topic: &str, words: &str) -> &Self {
        self.step(topic, words);
        self
    }

    /// Connects by TCP and UDP, and checks that the server sees the source which the answer foretold.
    #[track_caller]
    pub fn holds(&self, client: &Netns, server: &Netns, address: IpAddr) -> &Self {
        let echo = Echo::start(server, address);
        for protocol in Protocol::BOTH {
            self.is("source", &Connection::open(client, protocol, echo.address).unwrap().source.ip().to_string());
        }
        self
    }
}

/// Why a connection is refused.
#[track_caller]
pub fn refusal(client: &Netns, address: IpAddr) -> ErrorKind {
    Connection::open(client, Protocol::Tcp, SocketAddr::new(address, 9)).err().expect("nothing answers").kind()
}

/// Checks that a server which listens is not reached. On veths a packet has arrived long before this gives up.
#[track_caller]
pub fn assert_cut_off(client: &Netns, server: &Netns, address: IpAddr) {
    let echo = Echo::start(server, address);
    let socket = Protocol::Tcp.socket(client, echo.address).unwrap();
    assert!(Connection::over(socket, echo.address, Duration::from_millis(150)).is_err(), "{address} answered");
}

#[derive(Debug)]
pub struct Report(pub Value);

#[track_caller]
pub fn doctor(node: &Node) -> Report {
    Report::of(berth(node, &["doctor", "-o", "json"]).attempt(b""))
}

impl Report {
    /// Also checks that the exit status follows the faults, and that each finding has a cure.
    #[track_caller]
    pub fn of(output: Output) -> Self {
        let report = Self(serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}")));
        let has_fault = report.findings().iter().any(|finding| finding["severity"] == "fault");
        assert_eq!(output.status.code(), Some(has_fault.into()), "{:#}", report.0);
        assert!(report.findings().iter().all(|finding| finding["cure"] != ""), "{:#}", report.0);
        report
    }

    pub fn findings(&self) -> &[Value] {
        self.0["findings"].as_array().unwrap()
    }

    #[track_caller]
    pub fn assert_healthy(&self) {
        assert!(self.findings().is_empty(), "{:#}", self.0);
    }

    /// The cure of the finding whose cause has `words`.
    #[track_caller]
    pub fn names(&self, severity: &str, check: &str, words: &str) -> &str {
        let is_it = |it: &&Value| {
            it["severity"] == severity && it["check"] == check && it["cause"].as_str().unwrap().contains(words)
        };
        let found = self.findings().iter().find(is_it).and_then(|finding| finding["cure"].as_str());
        found.unwrap_or_else(|| panic!("no {severity} of {check} says {words:?}: {:#}", self.0))
    }

    /// [`Report::names`], where there must be no other finding.
    #[track_caller]
    pub fn only(&self, severity: &str, check: &str, words: &str) -> &str {
        assert_eq!(self.findings().len(), 1, "{:#}", self.0);
        self.names(severity, check, words)
    }
}

/// The first command that a text quotes.
pub fn command_in(text: &str) -> &str {
    text.split('`').nth(1).unwrap()
}
