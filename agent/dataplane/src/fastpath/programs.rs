//! The programs in the eBPF object.

use anyhow::{Context, Result};
use aya::{Ebpf, programs::SchedClassifier};

/// Those for ingress, then those for egress. Each three are for a pod's veth, an uplink and a tunnel's device.
pub const PROGRAMS: [&str; 6] =
    ["berth_from_pod", "berth_from_net", "berth_from_tunnel", "berth_to_pod", "berth_to_net", "berth_to_tunnel"];

pub fn program<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut SchedClassifier> {
    Ok(ebpf.program_mut(name).with_context(|| format!("the eBPF object lacks {name}"))?.try_into()?)
}
