//! Settings under `/proc/sys/net`, in the calling thread's network namespace.

use std::fs;

use anyhow::{Context, Result};
use berth_proto::net::Family;

const ROOT: &str = "/proc/sys/net";

pub fn of_device(family: Family, device: &str, name: &str) -> String {
    format!("{}/conf/{device}/{name}", family.pick("ipv4", "ipv6"))
}

pub fn forwarding(family: Family) -> &'static str {
    family.pick("ipv4/ip_forward", "ipv6/conf/all/forwarding")
}

pub fn read(path: &str) -> Result<String> {
    let value = fs::read_to_string(format!("{ROOT}/{path}")).with_context(|| format!("cannot read {ROOT}/{path}"))?;
    Ok(value.trim_end().into())
}

pub fn write(path: &str, value: &str) -> Result<()> {
    if path == forwarding(Family::V6) {
        keep_router_advertisements()?;
    }
    fs::write(format!("{ROOT}/{path}"), value).with_context(|| format!("cannot set {ROOT}/{path} to {value}"))
}

/// Forwarding makes the kernel drop the routes that it learnt from advertisements, unless `accept_ra` is 2.
fn keep_router_advertisements() -> Result<()> {
    for entry in fs::read_dir(format!("{ROOT}/ipv6/conf")).context("the kernel has no IPv6")?.flatten() {
        let device = entry.file_name().to_string_lossy().into_owned();
        let is = |name, value| read(&of_device(Family::V6, &device, name)).is_ok_and(|now| now == value);
        let is_ours = berth_proto::attachment::is_host_interface(&device);
        if !is_ours && !["all", "default", "lo"].contains(&&*device) && is("accept_ra", "1") && is("forwarding", "0") {
            write(&of_device(Family::V6, &device, "accept_ra"), "2")?;
        }
    }
    Ok(())
}

/// What conntrack needs when it sees only some of a flow's packets.
pub fn for_fast_path() -> Result<Vec<(String, String)>> {
    let path = |name| format!("netfilter/nf_conntrack_tcp_{name}");
    Ok(vec![
        // Sequence numbers jump between the packets that it sees.
        (path("be_liberal"), "1".into()),
        (path("ignore_invalid_rst"), "1".into()),
        // It may miss the last acknowledgement, and would then drop an idle connection after five minutes.
        (path("timeout_unacknowledged"), read(&path("timeout_established"))?),
    ])
}
