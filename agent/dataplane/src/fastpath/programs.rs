//! The programs in the eBPF object.

use anyhow::{Context, Result};
use aya::{Ebpf, programs::SchedClassifier};

/// The two for ingress, then the two for egress; in each pair, the one for a pod's veth first.
pub const PROGRAMS: [&str; 4] = ["berth_from_pod", "berth_from_net", "berth_to_pod", "berth_to_net"];

pub fn program<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut SchedClassifier> {
    Ok(ebpf.program_mut(name).with_context(|| format!("the eBPF object lacks {name}"))?.try_into()?)
}
