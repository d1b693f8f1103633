//! Reads the kernel for `berth explain` and `berth doctor`, and changes nothing. Everything here blocks.

mod network;
mod pods;
mod routes;
pub mod sets;

use anyhow::{Context, Result};
use berth_proto::net::Family;
pub use network::{Device, Network, Route};
use nix::errno::Errno;
pub use pods::{inside, pod_behind, pods};
pub use routes::{Address, Routes};

use crate::{nft, sysctl};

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

/// Whether the node has the device on which kube-proxy, in IPVS mode, puts the Services' addresses.
pub fn has_ipvs_device() -> bool {
    nix::net::if_::if_nametoindex("kube-ipvs0").is_ok()
}

/// berth's table as text.
pub fn own_table() -> Result<String> {
    Ok(nft::read()?.context("there is no table inet berth")?.to_string())
}
