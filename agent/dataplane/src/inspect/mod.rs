//! Reads the kernel for `berth explain` and `berth doctor`, and changes nothing. Everything here blocks.

mod network;
mod routes;
pub mod sets;

use std::net::IpAddr;

use anyhow::{Context, Result};
use berth_policy::explain::facts::{Inside, LocalPod};
use berth_proto::{
    alias,
    attachment::{Hooking, is_host_interface},
    kernel::BERTH_ID,
    net::Family,
};
pub use network::{Device, Network, Route};
use nix::errno::Errno;
pub use routes::{Address, Routes};

use crate::{
    netlink::{Link, Netlink, pod_end::look_inside},
    nft, sysctl,
};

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

/// The inside of the pod behind the veth `device`, and its way to `destination`. None if the pod has just gone.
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

/// The sysctl that keeps packets which arrive on `device` from being forwarded, as `sysctl` names it.
pub fn forwarding_off(family: Family, device: Option<&str>) -> Option<String> {
    let is_off = |path: &String| sysctl::read(path).is_ok_and(|value| value == "0");
    let node = Some(sysctl::forwarding(family).to_owned()).filter(is_off);
    let path = match device.filter(|_| family == Family::V4) {
        // IPv4 goes by the device alone, but the node's switch sets every device's.
        Some(device) => {
            Some(sysctl::of_device(family, device, "forwarding")).filter(is_off).map(|it| node.unwrap_or(it))
        }
        None => node,
    }?;
    // A dot in a device's name is written as a slash.
    Some(format!("net.{}", path.split('/').map(|part| part.replace('.', "/")).collect::<Vec<_>>().join(".")))
}

/// Whether this process has the right to read netfilter.
pub fn may_read() -> bool {
    !nft::generation().is_err_and(|error| error.errno == Errno::EPERM)
}

/// berth's table as text.
pub fn own_table() -> Result<String> {
    Ok(nft::read()?.context("there is no table inet berth")?.to_string())
}
