//! Runs the routing machine against the kernel.

use std::{
    net::IpAddr,
    sync::mpsc::Receiver,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use berth_dataplane::{
    announce,
    gateway::{ArpGuard, Renewer},
    netlink::{
        Netlink,
        foreign_routes::{self, ForeignRoutes, Interest},
        probe_device::ProbeDevice,
        survey::Survey,
        tunnel::Tunnel,
    },
    nft, probe, process, sysctl,
};
use berth_proto::{
    egress::EgressAddress,
    kernel::{Item, PROBE_DEVICE, Route, TUNNEL, UNHELD_METRIC, UNREACHABLE_METRIC},
    notice::Part,
    reason::Reason,
};
use ipnet::IpNet;
use tokio::{net::TcpStream, runtime::Handle, time::timeout};

use super::{
    effect::{Purpose, RoutingEffect, RoutingEvent},
    machine::Routing,
    mesh::claimed::MAX_ANNOUNCED,
    messages::RoutingSettings,
    peers::NodeFacts,
};
use crate::{
    channels::{Channels, RoutingInput},
    claims::messages::first_addresses,
    state::event::Event,
    sysctls::Sysctls,
    thread::receive_until,
};

/// The kubelet's, which firewalls between nodes are the likeliest to allow.
const KNOCK_PORT: u16 = 10250;
const KNOCK_TIMEOUT: Duration = Duration::from_millis(1500);

pub struct RoutingLoop {
    routing: Routing,
    host: Netlink,
    sysctls: Sysctls,
    channels: Channels,
    runtime: Handle,
    probes: Option<probe::Sender>,
    export_table: Option<u32>,
    renewer: Renewer,
    arp_guard: ArpGuard,
}

impl RoutingLoop {
    pub fn new(
        settings: RoutingSettings,
        host: Netlink,
        channels: Channels,
        runtime: Handle,
        probes: Option<probe::Sender>,
    ) -> Self {
        let (sysctls, export_table) = (Sysctls::default(), settings.export_table);
        let (routing, (renewer, arp_guard)) = (Routing::new(settings, Instant::now()), Default::default());
        Self { routing, host, sysctls, channels, runtime, probes, export_table, renewer, arp_guard }
    }

    pub fn run(mut self, inbox: &Receiver<RoutingInput>) -> Result<()> {
        loop {
            match receive_until(inbox, self.routing.next_timer())? {
                Some(RoutingInput::Command(command)) => self.handle(RoutingEvent::Command(command)),
                Some(RoutingInput::Kernel(changes)) => {
                    changes.iter().for_each(|change| self.handle(RoutingEvent::Kernel(change.clone())));
                }
                Some(RoutingInput::Sighted(sighting)) => self.handle(RoutingEvent::Sighted(sighting)),
                Some(RoutingInput::Knocked(name, is_alive)) => self.handle(RoutingEvent::Knocked(name, is_alive)),
                None => {}
            }
            self.handle(RoutingEvent::Timer);
        }
    }

    fn handle(&mut self, event: RoutingEvent) {
        for effect in self.routing.handle(event, Instant::now()) {
            let is_large = matches!(effect, RoutingEffect::ReadItems(_));
            self.perform(effect).into_iter().for_each(|outcome| self.handle(outcome));
            if is_large {
                process::release_memory();
            }
        }
    }

    fn perform(&mut self, effect: RoutingEffect) -> Option<RoutingEvent> {
        let Self { host, channels, runtime, probes, export_table, .. } = self;
        match effect {
            RoutingEffect::Survey { blocks, interest } => {
                return Some(RoutingEvent::Surveyed(survey(host, &blocks, interest.as_ref()).map(Box::new)));
            }
            RoutingEffect::LookUp(addresses, changes) => {
                // After a failure the subnets' routes decide, until the next dump.
                let routes = addresses.into_iter().flat_map(|it| foreign_routes::look_up(host, it).unwrap_or_default());
                return Some(RoutingEvent::LookedUp(routes.collect(), changes));
            }
            RoutingEffect::FindTunnel(tunnel) => {
                return Some(RoutingEvent::TunnelFound(tunnel, tunnel.find(host).ok().flatten()));
            }
            RoutingEffect::MakeTunnel(tunnel) => return Some(RoutingEvent::TunnelMade(tunnel, tunnel.make(host))),
            RoutingEffect::CountTunnel => {
                return Some(RoutingEvent::TunnelCounted(Tunnel::counts(host).ok().flatten()));
            }
            RoutingEffect::ReadItems(tunnel) => {
                return Some(RoutingEvent::ItemsRead(read_items(host, tunnel, *export_table)));
            }
            RoutingEffect::Write { add, remove, confirm, purpose } => {
                return Some(write(host, &add, &remove, &confirm, purpose));
            }
            RoutingEffect::KeepProbeDevice { is_needed } => {
                return Some(RoutingEvent::ProbeDeviceKept(ProbeDevice::keep(host, is_needed)));
            }
            RoutingEffect::KeepEgressDevices { stale, wanted } => {
                stale.iter().for_each(|name| delete_link(host, name));
                let make = |(tunnel, it): (Tunnel, EgressAddress)| {
                    tunnel
                        .make_device_for(host, it)
                        .with_context(|| format!("cannot make the device of {}", it.address))
                };
                return Some(RoutingEvent::EgressDevicesKept(wanted.into_iter().try_for_each(make)));
            }
            RoutingEffect::GuardArp(addresses) => {
                return Some(RoutingEvent::ArpGuarded(self.arp_guard.keep(addresses)));
            }
            RoutingEffect::ReadGrants => return Some(RoutingEvent::GrantsRead(nft::granted())),
            RoutingEffect::Renew(tunnel, all) => {
                all.into_iter()
                    .for_each(|(gateway, address)| note_unsent(self.renewer.renew(tunnel, gateway, address)));
            }
            RoutingEffect::DeleteTunnel => delete_link(host, TUNNEL),
            RoutingEffect::DeleteProbeDevice => delete_link(host, PROBE_DEVICE),
            RoutingEffect::Probe(device, probe) => probes.iter().for_each(|it| note_unsent(it.send(device, &probe))),
            RoutingEffect::ProbeThroughTunnel(tunnel, remote, probe) => {
                note_unsent(probe::send_through_tunnel(tunnel, remote, &probe));
            }
            RoutingEffect::Knock(name, address) => {
                let routing = channels.routing.clone();
                runtime.spawn(async move { _ = routing.send(RoutingInput::Knocked(name, is_alive(address).await)) });
            }
            RoutingEffect::KeepSysctls(mut wanted) => {
                // A device may have gone since the survey.
                wanted.retain(|(path, _)| {
                    !path.contains("/conf/") || path.contains("/all/") || sysctl::read(path).is_ok()
                });
                self.sysctls.keep(&channels.status, &wanted, |state| channels.status.set_part(Part::Sysctls, state));
            }
            RoutingEffect::Announce(link, net) => {
                let addresses = first_addresses((net.network(), net.broadcast()), MAX_ANNOUNCED);
                if let Err(error) = announce::announce(&link, addresses) {
                    let message = format!("cannot announce {net} on {}: {error:#}", link.name);
                    channels.status.warn(None, Reason::AnnounceFailed, &message);
                }
            }
            RoutingEffect::Report(report) => channels.tell_state(Event::Routing(report)),
            RoutingEffect::BarrierPassed(ticket) => channels.tell_state(Event::BarrierPassed(ticket)),
            RoutingEffect::Rules(command) => channels.rules.send(command),
            RoutingEffect::FastPath(command) => _ = channels.fast_path.send(command),
            RoutingEffect::RevokeLeases => channels.leases.revoke(),
            RoutingEffect::Status(update) => channels.status.apply(update),
        }
        None
    }
}

fn delete_link(host: &mut Netlink, name: &str) {
    _ = host.delete_link(name).inspect_err(|error| tracing::warn!("cannot delete {name}: {error}"));
}

/// A probe that cannot be sent counts as lost, and so needs no report of its own.
fn note_unsent(outcome: Result<()>) {
    _ = outcome.inspect_err(|error| tracing::debug!("cannot send a probe: {error:#}"));
}

async fn is_alive(address: IpAddr) -> bool {
    let answer = timeout(KNOCK_TIMEOUT, TcpStream::connect((address, KNOCK_PORT))).await;
    answer.is_ok_and(|it| it.err().is_none_or(|error| error.kind() == std::io::ErrorKind::ConnectionRefused))
}

fn survey(
    host: &mut Netlink,
    blocks: &[IpNet],
    interest: Option<&Interest>,
) -> Result<(Survey, Option<ForeignRoutes>)> {
    let routes = interest.map(|interest| ForeignRoutes::read(host, interest)).transpose()?;
    Ok((Survey::of_devices(host, blocks)?, routes))
}

fn read_items(host: &mut Netlink, tunnel: Option<u32>, export_table: Option<u32>) -> Result<Vec<Item>> {
    let mut items = host.other_items(tunnel)?;
    items.extend(host.own_routes(|route| !route.belongs_to_a_veth(export_table))?.into_iter().map(Item::Route));
    items.sort_unstable();
    items.dedup();
    Ok(items)
}

fn write(host: &mut Netlink, add: &[Item], remove: &[Item], confirm: &[Route], purpose: Purpose) -> RoutingEvent {
    // One refusal must not keep the other nodes' routes out.
    let mut outcome = Ok(());
    // A block is exported only once it has its other routes.
    let is_exported = |item: &&Item| matches!(item, Item::Route(route) if route.is_exported());
    for item in add.iter().filter(|item| !is_exported(item)).chain(add.iter().filter(is_exported)) {
        outcome = outcome.and(host.put(item).with_context(|| format!("cannot add {item}")));
    }
    for item in remove {
        outcome = outcome.and(host.remove(item).with_context(|| format!("cannot remove {item}")));
    }
    RoutingEvent::Written(purpose, outcome.and_then(|()| confirm.iter().try_for_each(|it| confirm_route(host, it))))
}

/// Asks the kernel which way it would send a packet for another node's block.
fn confirm_route(host: &mut Netlink, route: &Route) -> Result<()> {
    let chosen = host.route_to(route.to.network())?;
    let is_overridden = chosen.is_some_and(|it| !it.ours && it.route.to == route.to && !it.route.same_hop(route));
    ensure!(
        !is_overridden,
        "another program's route to {0} overrides berth's; remove it with `ip route del {0}`",
        route.to
    );
    Ok(())
}

/// With neither a store nor an API server, the blocks' unreachable routes still name them. The pooled blocks, which
/// have a claim's route as well, come second.
pub fn node_in_kernel(host: &mut Netlink) -> Result<(NodeFacts, Vec<IpNet>)> {
    let routes = host.own_routes(|route| [UNREACHABLE_METRIC, UNHELD_METRIC].contains(&route.metric))?;
    let with = |metric| routes.iter().filter(move |route| route.metric == metric).map(|route| route.to);
    let (pooled, blocks) = with(UNREACHABLE_METRIC).partition(|block| with(UNHELD_METRIC).any(|it| it == *block));
    Ok((NodeFacts { addresses: Tunnel::endpoint_of(host)?.into_iter().collect(), blocks }, pooled))
}
