//! The routing machine against a model of a host with one uplink.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use berth_dataplane::netlink::{Link, foreign_routes::ForeignRoutes, monitor::Change, survey::Survey};
use berth_proto::kernel::{Item, NODE_METRIC, Route};

use super::Routing;
use crate::routing::{
    effect::{RoutingEffect, RoutingEvent},
    messages::{RoutingCommand, RoutingSettings},
    peers::{NodeFacts, TunnelMode},
};

const UPLINK: u32 = 2;
const TUNNEL: u32 = 3;
const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(172, 16, 255, 1);

fn route(to: &str) -> Route {
    Route { device: Some(UPLINK), ..Route::new(to.parse().unwrap(), 0) }
}

fn peer(number: u16) -> (String, NodeFacts) {
    let [high, low] = number.to_be_bytes();
    let addresses = vec![Ipv4Addr::new(172, 16, high, low).into()];
    (format!("node-{number}"), NodeFacts { addresses, blocks: vec![format!("10.{high}.{low}.0/24").parse().unwrap()] })
}

/// The kernel calls that have been made.
#[derive(Debug, Default, PartialEq)]
struct Cost {
    dumps: usize,
    writes: usize,
}

struct Rig {
    routing: Routing,
    now: Instant,
    kernel: BTreeSet<Item>,
    cost: Cost,
}

impl Rig {
    /// It has not been told of the other nodes.
    fn over(kernel: BTreeSet<Item>) -> Self {
        let (tunnel_mode, now) = (Some(TunnelMode::Auto), Instant::now());
        let settings = RoutingSettings {
            tunnel_mode,
            tunnel_port: 4789,
            mark: 1,
            prepares_rollback: false,
            mtu: None,
            export_table: None,
        };
        let mut rig = Self { routing: Routing::new(settings, now), now, kernel, cost: Cost::default() };
        let blocks = vec!["10.255.0.0/24".parse().unwrap()];
        rig.command(RoutingCommand::Local {
            addresses: vec![OWN_ADDRESS.into()],
            blocks,
            pooled: Vec::new(),
            are_confirmed: true,
        });
        rig
    }

    fn with_peers(count: u16) -> Self {
        let mut rig = Self::over(BTreeSet::new());
        rig.command(RoutingCommand::Peers((1..=count).map(peer).collect::<BTreeMap<_, _>>().into()));
        assert_eq!(rig.routes_to_peers().len(), usize::from(count));
        rig
    }

    fn routes_to_peers(&self) -> Vec<Item> {
        self.kernel.iter().copied().filter(|it| matches!(it, Item::Route(Route { metric: NODE_METRIC, .. }))).collect()
    }

    fn command(&mut self, command: RoutingCommand) -> Cost {
        self.cost_of([RoutingEvent::Command(command)])
    }

    /// With all that follows within a second.
    fn cost_of(&mut self, events: impl IntoIterator<Item = RoutingEvent>) -> Cost {
        events.into_iter().for_each(|event| self.handle(event));
        self.now += Duration::from_secs(1);
        while self.routing.next_timer().is_some_and(|due| due <= self.now) {
            self.handle(RoutingEvent::Timer);
        }
        std::mem::take(&mut self.cost)
    }

    fn handle(&mut self, event: RoutingEvent) {
        for effect in self.routing.handle(event, self.now) {
            let outcome = match effect {
                RoutingEffect::Survey { interest, .. } => {
                    self.cost.dumps += 1;
                    let (main, devices) = (vec![route("172.16.0.0/16")], [(UPLINK, true)].into());
                    let routes = interest.map(|_| ForeignRoutes { main, devices, ..ForeignRoutes::default() });
                    RoutingEvent::Surveyed(Ok(Box::new((survey(), routes))))
                }
                RoutingEffect::LookUp(_, changes) => RoutingEvent::LookedUp(vec![route("172.16.0.0/16")], changes),
                RoutingEffect::FindTunnel(tunnel) => RoutingEvent::TunnelFound(tunnel, Some(TUNNEL)),
                RoutingEffect::ReadItems(_) => {
                    self.cost.dumps += 1;
                    RoutingEvent::ItemsRead(Ok(self.kernel.iter().copied().collect()))
                }
                RoutingEffect::Write { add, remove, purpose, .. } => {
                    self.cost.writes += add.len() + remove.len();
                    self.kernel.retain(|item| !remove.contains(item));
                    self.kernel.extend(add);
                    RoutingEvent::Written(purpose, Ok(()))
                }
                _ => continue,
            };
            self.handle(outcome);
        }
    }
}

fn survey() -> Survey {
    let mut link = Link::default();
    (link.index, link.mtu, link.ethernet, link.has_arp, link.running) = (UPLINK, 1500, true, true, true);
    Survey { links: [(UPLINK, link)].into(), addresses: vec![(UPLINK, OWN_ADDRESS.into())], ..Survey::default() }
}

#[test]
fn a_nodes_change_costs_no_dump_and_the_same_writes_in_any_cluster() {
    let costs = [3, 300].map(|count| {
        let (mut rig, (name, facts)) = (Rig::with_peers(count), peer(1000));
        [Some(facts), None].map(|facts| rig.command(RoutingCommand::Peer(name.clone(), facts)))
    });
    assert_eq!(costs[0], costs[1]);
    assert!(costs[0].iter().all(|cost| cost.dumps == 0 && cost.writes > 0), "{costs:?}");
}

#[test]
fn only_a_foreign_route_that_bears_on_berths_costs_a_dump() {
    let mut rig = Rig::with_peers(3);
    let changed = |to: &str| RoutingEvent::Kernel(Change::ForeignRoute(route(to)));
    assert_eq!(rig.cost_of((0..=255).map(|at| changed(&format!("11.0.{at}.0/24")))), Cost::default());
    for (to, what) in [
        ("0.0.0.0/0", "everywhere"),
        ("172.16.0.0/30", "a node"),
        ("10.0.1.0/24", "a node's block"),
        ("10.255.0.9/32", "an address of this node's block"),
    ] {
        assert_eq!(rig.cost_of([changed(to), changed(to)]), Cost { dumps: 1, writes: 0 }, "a route to {what}");
    }
}

#[test]
fn a_deleted_route_comes_back() {
    let mut rig = Rig::with_peers(3);
    let (before, item) = (rig.kernel.clone(), rig.routes_to_peers()[1]);
    rig.kernel.remove(&item);
    assert_eq!(rig.cost_of([RoutingEvent::Kernel(Change::Item { item, present: false })]).writes, 1);
    assert_eq!(rig.kernel, before);
}

#[test]
fn a_restart_removes_no_route_until_every_node_is_known() {
    let mut rig = Rig::over(Rig::with_peers(3).kernel);
    assert_eq!(rig.routes_to_peers().len(), 3);
    rig.command(RoutingCommand::Peers([1, 2].map(peer).into_iter().collect::<BTreeMap<_, _>>().into()));
    assert_eq!(rig.kernel, Rig::with_peers(2).kernel);
}
