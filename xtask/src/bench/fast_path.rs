//! berth against itself: the tunnel against direct routes, and the fast path against none.

use std::net::{SocketAddr, UdpSocket};

use anyhow::Result;
use berth_tests::cluster::Gateways;
use berth_tests::lab::{Agent, Family, Netns, PATIENCE, Pair, Protocol};

use super::Measure;
use super::cpu::Meter;
use super::host::{Host, Network};
use super::report::{Row, Spread, Target, in_turns};
use super::route::{Path, Route};
use super::work::{ROUNDS, Work};

const TCP: Work = Work::RoundTrips(Protocol::Tcp);
const ON_AND_OFF: [Network; 2] = [Network::Berth, Network::FastPathOff];

pub fn measures() -> Vec<Measure> {
    let mut all = Vec::new();
    for (inner, outer, detail) in [
        (Family::V4, Family::V4, ""),
        (Family::V6, Family::V4, ", IPv6 inside"),
        (Family::V6, Family::V6, ", all IPv6"),
    ] {
        let works = [Work::RoundTrips(Protocol::Udp), TCP, Work::Bulk].into_iter().skip(inner.pick(0, 1));
        all.extend(works.map(|work| {
            let name = format!("{}, the cost of VXLAN over direct routes{detail}", work.name());
            Measure::new(name, move || tunnel(work, inner, outer))
        }));
    }
    let against_none = |name: &str| format!("{name}, against the fast path off");
    all.extend([
        Measure::new(against_none("Bulk TCP, VXLAN in segments that GRO joins"), segmented),
        Measure::new(against_none("25,000 active flows"), || many_flows(25_000, 0, Target::AtLeast(1.15))),
        Measure::new(against_none("100,000 active flows"), || many_flows(100_000, 0, Target::AtLeast(0.95))),
        Measure::new(against_none("100,000 flows, of which 100 carry half"), || many_flows(100_000, 100, Target::None)),
        Measure::new(against_none("TCP round trips, through an egress gateway"), gateway),
    ]);
    all
}

fn tunnel(work: Work, inner: Family, outer: Family) -> Result<Row> {
    let route = |is_tunnelled| Route::over(Host::pair_over(outer, is_tunnelled).into(), Path::Direct, inner);
    let [vxlan, direct] = work.costs(&[route(true), route(false)])?;
    // Over IPv6, bulk data keeps the tunnel's device.
    let target = if (work, outer) == (Work::Bulk, Family::V6) { Target::None } else { Target::AtMost(1.25) };
    Ok(Row {
        berth: work.rate(&vxlan),
        baseline: work.rate(&direct),
        ..Row::new(Spread::of_ratios(&vxlan, &direct), target)
    })
}

fn gain(work: Work, [on, off]: [Vec<f64>; 2], target: Target) -> Row {
    Row { berth: work.rate(&on), baseline: work.rate(&off), ..Row::new(Spread::of_ratios(&off, &on), target) }
}

/// As between NICs that know nothing of VXLAN. The stack's segments have an outer checksum, and the fast path's none.
fn segmented() -> Result<Row> {
    let routes = ON_AND_OFF.map(|network| Route::through(network, Path::Vxlan, Family::V4));
    for (host, port) in routes.iter().flat_map(|route| route.hosts.iter().zip(["port1", "port2"])) {
        host.node.sh("ethtool -K eth0 tx off gro on");
        host.node.outside.sh(&format!("ethtool -K {port} tso off"));
    }
    let row = gain(Work::Bulk, Work::Bulk.costs(&routes)?, Target::None);
    let [on, off] = routes.each_ref().map(|route| {
        let received = &route.server.json("ip -j -s link show eth0")[0]["stats64"]["rx"];
        let [bytes, packets] = ["bytes", "packets"].map(|unit| received[unit].as_f64().unwrap_or(f64::NAN));
        format!("{:.0} kB a packet", 1e-3 * bytes / packets)
    });
    Ok(Row { berth: format!("{}, {on}", row.berth), baseline: format!("{}, {off}", row.baseline), ..row })
}

/// UDP flows between two pods: one from each client's socket to each server's.
struct Flows {
    clients: Vec<UdpSocket>,
    servers: Vec<(UdpSocket, SocketAddr)>,
}

impl Flows {
    const SERVERS: usize = 200;

    fn open(route: &Route, count: usize) -> Result<Self> {
        let bind = |netns: &Netns, ip| -> Result<_> {
            let socket = netns.enter(|| UdpSocket::bind((ip, 0)))?;
            socket.set_read_timeout(Some(PATIENCE))?;
            let address = socket.local_addr()?;
            Ok((socket, address))
        };
        let clients = (0..count / Self::SERVERS).map(|_| Ok(bind(&route.client, route.client.ip(Family::V4))?.0));
        let servers = (0..Self::SERVERS).map(|_| bind(&route.server, route.listens_on));
        Ok(Self { clients: clients.collect::<Result<_>>()?, servers: servers.collect::<Result<_>>()? })
    }

    fn round_trips(&self, picks: &[usize]) -> Result<()> {
        let mut buffer = [0; 64];
        for pick in picks {
            let (client, (server, address)) =
                (&self.clients[pick / Self::SERVERS], &self.servers[pick % Self::SERVERS]);
            client.send_to(&buffer, address)?;
            let (_, sender) = server.recv_from(&mut buffer)?;
            server.send_to(&buffer, sender)?;
            client.recv(&mut buffer)?;
        }
        Ok(())
    }
}

/// Each round trip is on a flow picked at random. If there are `busy` flows, every second one is on one of those.
fn many_flows(count: usize, busy: usize, target: Target) -> Result<Row> {
    /// These take longer than a lease.
    const TRIPS: usize = 50_000;
    let routes = ON_AND_OFF.map(|network| Route::through(network, Path::PodToPod, Family::V4));
    let flows = [Flows::open(&routes[0], count)?, Flows::open(&routes[1], count)?];
    flows.iter().try_for_each(|flows| flows.round_trips(&Vec::from_iter(0..count)))?;
    let (mut random, mut share) = (fastrand::Rng::with_seed(1), String::new());
    let costs = in_turns(11, |side| {
        let pick = |trip: usize| random.usize(..if busy > 0 && trip.is_multiple_of(2) { busy } else { count });
        let (picks, meter) =
            (Vec::from_iter((0..2 * TRIPS).map(pick)), Meter::new(routes[side].agents().map(Agent::pid))?);
        // The leases have ended during the other side's turn.
        flows[side].round_trips(&picks[..TRIPS])?;
        let measure = || Ok(meter.cost(|| flows[side].round_trips(&picks[TRIPS..]))? / TRIPS as f64);
        if side > 0 {
            return measure();
        }
        let cost;
        (cost, share) = routes[side].watching(measure);
        cost
    })?;
    let row = gain(Work::RoundTrips(Protocol::Udp), costs, target);
    Ok(Row { berth: format!("{}, {share}", row.berth), ..row })
}

/// From a pod through another node to a host outside. The replies take the tunnel too.
fn gateway() -> Result<Row> {
    let labs = ["on", "off"].map(|mode| Gateways::start(|_, it| it.args(["--fast-path", mode, "--tunnel=always"])));
    let sides = labs.each_ref().map(|lab| {
        lab.apply("partner", &Gateways::translating(&["two"]));
        let pod = lab.start_pod(lab.member("one"), "pay", "api");
        let flow = Pair::open(Protocol::Tcp, &pod, lab.outside(), Family::V4.masqueraded());
        (Meter::new(lab.nodes.iter().map(|member| member.agent().pid())), flow, pod)
    });
    labs[0].member("one").agent().wait_hooked(&sides[0].2);
    let [(on, on_flow, _on_pod), (off, off_flow, _off_pod)] = sides;
    let sides = [(on?, on_flow), (off?, off_flow)];
    Ok(gain(TCP, in_turns(ROUNDS, |side| TCP.cost_on(&sides[side].0, &sides[side].1))?, Target::AtLeast(1.4)))
}
