//! A node with its agent in one fast-path mode, and the checks that every scenario shares.

use std::fmt::Debug;
use std::net::SocketAddr;
use std::thread::sleep;
use std::time::Duration;

use berth_tests::lab::{Agent, Family, Launch, Listener, Node, Pair, Pod, Protocol, wait_for};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Off,
    On,
    Clsact,
}

impl Mode {
    /// Runs `scenario` in each mode and requires one outcome.
    pub fn each<T: PartialEq + Debug>(scenario: impl Fn(Self) -> T) {
        let run = |mode| {
            println!("mode {mode:?}");
            scenario(mode)
        };
        let expected = run(Self::Off);
        assert_eq!(run(Self::On), expected, "the fast path changed the outcome");
        // Before 6.6, `On` has just used clsact.
        if aya::util::KernelVersion::current().unwrap() >= aya::util::KernelVersion::new(6, 6, 0) {
            assert_eq!(run(Self::Clsact), expected, "the fast path on clsact changed the outcome");
        }
    }

    pub fn agent(self, node: &Node) -> Launch {
        node.agent().args(match self {
            Self::Off => ["--fast-path=off", "--fast-path-hook=auto"],
            Self::On => ["--fast-path=on", "--fast-path-hook=auto"],
            Self::Clsact => ["--fast-path=on", "--fast-path-hook=clsact"],
        })
    }
}

/// Runs `scenario` in each mode and family. The families share a node, one after the other.
pub fn invisible<T: PartialEq + Debug>(scenario: impl Fn(&World, Family) -> T) {
    Mode::each(|mode| World::new(mode).in_both_families(&scenario));
}

pub struct World {
    pub mode: Mode,
    pub agent: Agent,
    pub node: Node,
}

impl World {
    pub fn new(mode: Mode) -> Self {
        Self::on(Node::new(), mode, &[])
    }

    pub fn on(node: Node, mode: Mode, args: &[&str]) -> Self {
        Self { mode, agent: mode.agent(&node).args(args).start(), node }
    }

    pub fn in_both_families<T>(&self, scenario: impl Fn(&Self, Family) -> T) -> [T; 2] {
        Family::BOTH.map(|family| {
            println!("family {family:?}");
            scenario(self, family)
        })
    }

    /// A new pod, once the fast path has taken it up.
    pub fn pod(&self) -> Pod {
        let pod = self.node.add_pod();
        self.wait_state(&pod, "Hooked");
        pod
    }

    /// Waits until the pod's `fastPath` is `state`, or `Off` in that mode.
    #[track_caller]
    pub fn wait_state(&self, pod: &Pod, state: &str) {
        let settled = |now: &serde_json::Value| now == state || (self.mode == Mode::Off && now == "Off");
        self.agent
            .wait_status(&format!("the pod to be {state}"), |status| settled(&status.attachment(pod)["fastPath"]));
    }

    /// A masqueraded flow from the pod, which the fast path has been seen to carry.
    #[track_caller]
    pub fn masqueraded(&self, pod: &Pod, protocol: Protocol, family: Family) -> Pair {
        let pair = Pair::open(protocol, pod, &self.node.outside, family.masqueraded());
        assert_eq!(pair.source().ip(), self.node.ip(family));
        self.carries(pod, || chat(&pair));
        pair
    }

    /// Repeats `work` until most of its packets, both ways, take the fast path. With that off, none may.
    #[track_caller]
    pub fn carries(&self, pod: &Pod, mut work: impl FnMut()) {
        if self.mode == Mode::Off {
            return self.never_carries(pod, work);
        }
        wait_for("the fast path to carry the flow", || {
            let ((), traffic) = self.agent.traffic_during(pod, &mut work);
            traffic.fast.iter().zip(&traffic.stack).all(|(fast, stack)| fast > stack)
        });
    }

    #[track_caller]
    pub fn never_carries(&self, pod: &Pod, work: impl FnOnce()) {
        assert_eq!(self.agent.traffic_during(pod, work).1.fast, [0, 0], "packets took the fast path");
    }

    /// Replaces someone else's rules: one filter chain at `hook`, with a counter named `seen`.
    pub fn foreign_rules(&self, hook: &str, rules: &str) {
        self.node.nft(&format!(
            "add table inet other\ndelete table inet other
             table inet other {{\ncounter seen {{}}\nchain rules {{\ntype filter hook {hook} priority 0\n{rules}\n}}\n}}"
        ));
    }

    /// The packets that [`World::foreign_rules`] have counted.
    pub fn seen(&self) -> u64 {
        let listing = self.node.json("nft -j list counter inet other seen");
        listing["nftables"][1]["counter"]["packets"].as_u64().unwrap()
    }

    /// Leads `service` to `backend` as kube-proxy does, in place of any earlier Service. It masquerades
    /// clients that are the backend itself or no pod, and drops invalid packets.
    pub fn serve(&self, service: SocketAddr, backend: SocketAddr) {
        let family = Family::of(service.ip());
        let (ip, pods) = (family.nft(), self.node.block(family));
        let called = format!("{ip} daddr {} meta l4proto {{ tcp, udp }} th dport {}", service.ip(), service.port());
        self.node.nft(&format!(
            "add table {ip} proxy\ndelete table {ip} proxy
             table {ip} proxy {{
               chain services {{
                 type nat hook prerouting priority dstnat
                 {called} {ip} saddr != {pods} meta mark set meta mark | 0x4000
                 {called} {ip} saddr {} meta mark set meta mark | 0x4000
                 {called} dnat to {backend}
               }}
               chain forwarding {{
                 type filter hook forward priority 0
                 ct state invalid drop
               }}
               chain masquerading {{
                 type nat hook postrouting priority srcnat
                 meta mark & 0x4000 != 0 meta mark set meta mark ^ 0x4000 masquerade fully-random
               }}
             }}",
            backend.ip()
        ));
    }
}

/// A ClusterIP and its port.
pub fn cluster_ip(family: Family) -> SocketAddr {
    SocketAddr::new(family.address("10.96.0.10", "fd00:96::10"), 53)
}

/// A server on a free port of the pod.
pub fn listen(pod: &Pod, protocol: Protocol, family: Family) -> Listener {
    Listener::bind(protocol, pod, SocketAddr::new(pod.ip(family), 0))
}

/// The round trips in one [`chat`].
pub const CHAT: u64 = 40;

/// Makes round trips, none of which may be lost or changed.
#[track_caller]
pub fn chat(pair: &Pair) {
    chat_sized(pair, 64);
}

#[track_caller]
pub fn chat_sized(pair: &Pair, size: usize) {
    let mut payload = vec![0; size];
    for serial in 0..CHAT {
        fastrand::Rng::with_seed(serial).fill(&mut payload);
        pair.round_trip(&payload).expect("a round trip");
    }
}

/// Waits out the one second within which a change must hold, which is longer than any lease.
pub fn outlast_leases() {
    sleep(Duration::from_secs(1));
}
