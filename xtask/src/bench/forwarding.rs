//! The CPU cost of traffic. One thread drives both ends, so nothing waits and no wake-up is measured.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Result, ensure};
use berth_tests::lab::{Agent, Family, Listener, Netns, Pair, Pod, Protocol};
use nix::unistd::{read, write};

use super::Filter;
use super::cpu::Meter;
use super::host::{Host, NETWORKS, Network};
use super::report::{Row, Spread, Target};
use crate::shell::say;

const ROUNDS: usize = 21;
const BULK_BYTES: usize = 60_000;

#[derive(Clone, Copy, PartialEq)]
enum Path {
    Masqueraded,
    PodToPod,
    Service,
    Direct,
    Vxlan,
}

#[derive(Clone, Copy, PartialEq)]
enum Work {
    RoundTrips(Protocol),
    Bulk,
    Connections,
}

#[derive(Clone, Copy)]
struct Case {
    work: Work,
    path: Path,
    family: Family,
    target: Target,
}

fn cases() -> impl Iterator<Item = Case> {
    use {Path::*, Work::*};
    let (tcp, udp) = (RoundTrips(Protocol::Tcp), RoundTrips(Protocol::Udp));
    let local = [Masqueraded, PodToPod, Service];
    let groups = [
        (vec![udp, tcp], local.to_vec(), Family::V4, 1.35),
        (vec![Bulk], local.to_vec(), Family::V4, 1.2),
        (vec![tcp, Bulk], vec![Direct, Vxlan], Family::V4, 1.0),
        (vec![tcp, Bulk], vec![Masqueraded, PodToPod], Family::V6, 1.0),
        (vec![Connections], vec![Masqueraded, Service], Family::V4, 0.92),
    ];
    let mut cases = Vec::new();
    for (works, paths, family, least) in groups {
        for work in works {
            cases.extend(paths.iter().map(|&path| Case { work, path, family, target: Target::AtLeast(least) }));
        }
    }
    cases.into_iter()
}

pub fn names() -> impl Iterator<Item = String> {
    cases().map(Case::name)
}

pub fn measure(filter: &Filter) -> Result<Vec<Row>> {
    cases().filter(|case| filter.wants(&case.name())).map(Case::measure).collect()
}

impl Case {
    fn name(self) -> String {
        let work = match self.work {
            Work::RoundTrips(Protocol::Udp) => "UDP round trips",
            Work::RoundTrips(Protocol::Tcp) => "TCP round trips",
            Work::Bulk => "Bulk TCP",
            Work::Connections => "Short connections",
        };
        let path = match self.path {
            Path::Masqueraded => "masqueraded",
            Path::PodToPod => "pod to pod",
            Path::Service => "through a Service",
            Path::Direct => "across nodes, direct",
            Path::Vxlan => "across nodes, VXLAN",
        };
        format!("{work}, {path}{}", self.family.pick("", ", IPv6"))
    }

    fn measure(self) -> Result<Row> {
        say(self.name());
        let [berth, baseline] = NETWORKS.map(|network| Route::through(network, self.path, self.family));
        let routes = [berth, baseline, Route::bare(self.family)];
        let meter = Meter::new(routes[0].agents().map(Agent::pid))?;
        let flows = routes.each_ref().map(|route| route.open(self.work));
        let rounds = || -> Result<_> {
            let mut costs = [const { Vec::new() }; 3];
            // The first round warms up. Each starts with another side, so none always follows the same one.
            for round in 0..=ROUNDS {
                for side in (0..3).map(|turn| (round + turn) % 3) {
                    let cost = meter.cost(|| routes[side].work(self.work, &flows[side]))?;
                    costs[side].extend((round > 0).then_some(cost / f64::from(self.work.repeats())));
                }
            }
            Ok(costs)
        };
        let agent = routes[0].agents().next().expect("berth's side has an agent");
        let (costs, traffic) = agent.traffic_during(&routes[0].client, rounds);
        let [berth, baseline, bare] = costs?;
        let [berth_rate, baseline_rate] = [&berth, &baseline].map(|costs| self.work.rate(Spread::of(costs).median));
        Ok(Row {
            name: self.name(),
            berth: format!("{berth_rate}, {:.1}% in eBPF", 100.0 * traffic.fast() as f64 / traffic.all() as f64),
            baseline: baseline_rate,
            result: Spread::of_ratios(&baseline, &berth),
            over_bare: Some(Spread::of_ratios(&berth, &bare)),
            target: self.target,
        })
    }
}

impl Work {
    /// Enough for a sample of some 40 ms.
    fn repeats(self) -> u32 {
        match self {
            Self::RoundTrips(_) => 3000,
            Self::Bulk => 1200,
            Self::Connections => 400,
        }
    }

    /// What one second of CPU time does, given the cost of one repeat.
    fn rate(self, seconds: f64) -> String {
        match self {
            Self::Bulk => format!("{:.1} Gbit/s", BULK_BYTES as f64 * 8e-9 / seconds),
            _ => format!("{:.1} k/s", 1e-3 / seconds),
        }
    }
}

/// A client, a server, and whatever lies between them.
struct Route {
    client: Pod,
    server: Netns,
    listens_on: IpAddr,
    called_as: IpAddr,
    hosts: Vec<Host>,
}

impl Route {
    fn through(network: Network, path: Path, family: Family) -> Self {
        let hosts = match path {
            Path::Direct | Path::Vxlan => Host::pair(network, path == Path::Vxlan).into(),
            _ => vec![Host::alone(network)],
        };
        let (near, far) = (&hosts[0], &hosts[hosts.len() - 1]);
        let (server, listens_on) = if path == Path::Masqueraded {
            (near.node.outside.clone(), family.masqueraded())
        } else {
            let pod = far.pod(family);
            (pod.netns.clone(), pod.ip(family))
        };
        let called_as = if path == Path::Service { near.service(listens_on) } else { listens_on };
        Self { client: near.pod(family), server, listens_on, called_as, hosts }
    }

    /// One veth pair and no node: the least that any plugin could cost.
    fn bare(family: Family) -> Self {
        let (client, server) = (Pod::new(), Netns::new());
        let (near, far) = (family.address("192.0.2.2", "2001:db8::2"), family.gateway());
        let length = family.pick("24", "64");
        client.ip_batch(&format!(
            "link add eth0 up type veth peer name eth0 netns {}\naddress add {near}/{length} dev eth0",
            server.name()
        ));
        server.ip_batch(&format!("link set eth0 up\naddress add {far}/{length} dev eth0"));
        Self { client, server, listens_on: far, called_as: far, hosts: Vec::new() }
    }

    fn agents(&self) -> impl Iterator<Item = &Agent> {
        self.hosts.iter().flat_map(|host| &host.agent)
    }

    fn listen(&self, protocol: Protocol) -> (Listener, SocketAddr) {
        let listener = Listener::bind(protocol, &self.server, SocketAddr::new(self.listens_on, 0));
        let address = SocketAddr::new(self.called_as, listener.address.port());
        (listener, address)
    }

    fn open(&self, work: Work) -> Pair {
        let (listener, address) =
            self.listen(if let Work::RoundTrips(protocol) = work { protocol } else { Protocol::Tcp });
        listener.pair(&self.client, None, address)
    }

    fn work(&self, work: Work, flow: &Pair) -> Result<()> {
        let (client, server) = (flow.client.as_fd(), flow.server.as_fd());
        let mut buffer = vec![0; if work == Work::Bulk { BULK_BYTES } else { 64 }];
        match work {
            Work::RoundTrips(_) => (0..work.repeats()).try_for_each(|_| exchange(client, server, &mut buffer)),
            Work::Bulk => (0..work.repeats()).try_for_each(|_| transfer(client, server, &mut buffer)),
            Work::Connections => {
                // A new port for each sample, so that no tuple meets its own TIME_WAIT.
                let (listener, address) = self.listen(Protocol::Tcp);
                let connect = |_| {
                    let client = std::net::TcpStream::connect(address)?;
                    let server = listener.socket.accept()?.0;
                    exchange(client.as_fd(), server.as_fd(), &mut buffer)
                };
                self.client.enter(|| (0..work.repeats()).try_for_each(connect))
            }
        }
    }
}

pub(super) fn exchange(client: BorrowedFd, server: BorrowedFd, buffer: &mut [u8]) -> Result<()> {
    transfer(client, server, buffer)?;
    transfer(server, client, buffer)
}

/// Bare system calls, as xtask is not optimised and its own cost would shrink every ratio.
fn transfer(from: BorrowedFd, to: BorrowedFd, buffer: &mut [u8]) -> Result<()> {
    let mut left = write(from, buffer)?;
    ensure!(left == buffer.len(), "a send was cut short");
    while left > 0 {
        let received = read(to, buffer)?;
        ensure!(received > 0, "the connection ended");
        left -= received;
    }
    Ok(())
}
