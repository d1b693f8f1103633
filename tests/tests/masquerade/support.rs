//! What several of these tests need.

use std::io::{Read, Write};
use std::net::IpAddr;
use std::process::{Child, Command, Output, Stdio};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use berth_tests::lab::{Connection, Echo, Family, Netns, Protocol, Run, binary, spawn_tied, wait_for};
use berth_tests::masquerade::Site;
use serde_json::Value;
use socket2::{Domain, Socket, Type};

#[track_caller]
pub fn ip(text: &str) -> IpAddr {
    text.parse().expect("an IP address")
}

/// The lab's usual policy with more exempt ranges.
pub fn also_exempting(ranges: &str) -> String {
    format!("nonMasqueradeCIDRs: [10.99.0.0/16, fd00:99::/64, {ranges}]\n")
}

#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in: {text}");
    }
}

/// The standard error of a command that must have failed without a crash.
#[track_caller]
pub fn refusal(output: &Output) -> String {
    let message = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(matches!(output.status.code(), Some(1 | 2)), "{}: {message}", output.status);
    message
}

pub fn check_config() -> Command {
    let mut command = Command::new(binary("berth"));
    command.arg("check-config");
    command
}

/// What `check-config` says about `config`, as JSON.
#[track_caller]
pub fn checked(config: &str, flags: impl IntoIterator<Item = String>) -> Value {
    serde_json::from_str(&check_config().args(["-", "-o", "json"]).args(flags).feed(config)).expect("JSON")
}

/// The kernel's count of nftables transactions in a namespace.
pub fn generation(netns: &Netns) -> u32 {
    let open = || Socket::new(Domain::from(libc::AF_NETLINK), Type::RAW, Some(libc::NETLINK_NETFILTER.into()));
    let mut socket = netns.enter(open).unwrap();
    let kind = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_GETGEN) as u16;
    let request =
        [&20u32.to_ne_bytes()[..], &kind.to_ne_bytes(), &(libc::NLM_F_REQUEST as u16).to_ne_bytes(), &[0; 12]];
    socket.write_all(&request.concat()).unwrap();
    let mut reply = [0; 256];
    assert!(socket.read(&mut reply).unwrap() >= 28 && reply[4] == libc::NFT_MSG_NEWGEN as u8);
    // The two headers and the first attribute's own come before its value.
    u32::from_be_bytes(*reply[24..].first_chunk().unwrap())
}

/// Flushes the ruleset and holds the name of berth's table, so that the kernel refuses the agent's writes.
pub struct TableHolder(Child);

impl TableHolder {
    pub fn new(netns: &Netns) -> Self {
        let mut command = netns.command("nft");
        command.arg("-i").stdin(Stdio::piped()).stdout(Stdio::null());
        let mut child = spawn_tied(command);
        writeln!(child.stdin.as_mut().unwrap(), "flush ruleset; add table inet berth {{ flags owner; }}").unwrap();
        wait_for("the table to be held", || netns.sh("nft list ruleset").contains("flags owner"));
        Self(child)
    }
}

impl Drop for TableHolder {
    fn drop(&mut self) {
        // `nft` ends with its input, and its table with it.
        drop(self.0.stdin.take());
        let _ = self.0.wait();
    }
}

/// New connections without pause, of every protocol and family, to an exempt and a masqueraded server.
#[derive(Default)]
pub struct Churn {
    rounds: AtomicU64,
    stop: AtomicBool,
}

struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

impl Churn {
    /// Runs `work`, and fails if a connection made meanwhile fails or has the wrong source.
    pub fn during(site: &mut Site, work: impl FnOnce(&mut Site, &Self)) {
        let server = |address, source| (Echo::start(&site.node.outside, address), source);
        let servers = Family::BOTH.map(|family| {
            [server(family.masqueraded(), site.node.ip(family)), server(family.exempt(), site.pod.ip(family))]
        });
        let (churn, pod) = (Self::default(), site.pod.clone());
        thread::scope(|scope| {
            let _stop = StopOnDrop(&churn.stop);
            scope.spawn(|| churn.connect(&pod, servers.as_flattened()));
            churn.advance();
            work(site, &churn);
            churn.advance();
        });
    }

    /// Waits for a few more rounds of connections.
    #[track_caller]
    pub fn advance(&self) {
        let goal = self.rounds.load(Relaxed) + 3;
        wait_for("more connections", || self.rounds.load(Relaxed) >= goal || self.stop.load(Relaxed));
    }

    fn connect(&self, pod: &Netns, servers: &[(Echo, IpAddr)]) {
        let _stop = StopOnDrop(&self.stop);
        while !self.stop.load(Relaxed) {
            for (server, source) in servers {
                for protocol in Protocol::BOTH {
                    let connection = Connection::open(pod, protocol, server.address).expect("every connection works");
                    assert_eq!(connection.source.ip(), *source, "{protocol:?} to {}", server.address);
                }
            }
            self.rounds.fetch_add(1, Relaxed);
            thread::sleep(Duration::from_micros(200));
        }
    }
}
