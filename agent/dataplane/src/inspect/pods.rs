//! The node's pods, as their veths show them.

use std::net::IpAddr;

use anyhow::{Context, Result};
use berth_policy::explain::facts::{Inside, LocalPod};
use berth_proto::{
    alias,
    attachment::{Hooking, is_host_interface},
    kernel::BERTH_ID,
};

use crate::netlink::{Link, Netlink, pod_end::look_inside};

/// The pod behind one of berth's veths, as its alias records it.
pub fn pod_behind(link: &Link) -> Option<LocalPod> {
    let found = alias::decode(&link.alias, link.mtu).filter(|_| is_host_interface(&link.name))?;
    let hooking = if link.group == BERTH_ID { Hooking::Hooked } else { found.sandbox.barred().unwrap_or(Hooking::Off) };
    Some(LocalPod {
        name: found.sandbox.pod.map_or_else(|| found.key.container_id.clone(), |pod| pod.to_string()),
        container_id: found.key.container_id,
        addresses: found.addresses,
        device: link.name.clone(),
        hooking,
    })
}

pub fn pods() -> Result<Vec<LocalPod>> {
    Ok(Netlink::open()?.links().context("cannot list the node's devices")?.iter().filter_map(pod_behind).collect())
}

/// The devices and addresses in the pod behind the veth `device`, and its route to
/// `destination`. None if the pod has just gone.
pub fn inside(device: &str, destination: IpAddr) -> Result<Option<Inside>> {
    let look = || {
        let mut host = Netlink::open()?;
        let Some(link) = host.link(device)? else { return Ok(None) };
        let path = alias::decode(&link.alias, link.mtu).map(|it| it.sandbox.netns).unwrap_or_default();
        look_inside(&mut host, &link, &path, destination).with_context(|| format!("cannot look behind {device}"))
    };
    // A thread of its own, because it enters the pod's namespace.
    std::thread::scope(|scope| scope.spawn(look).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
