//! Reads the counters that [`EgressHealth`] judges, and shows its notices.

use std::time::Instant;

use berth_dataplane::{drops, netlink::Netlink, sysctl};

use super::egress_health::{EgressHealth, FixedAddress, Reading};
use crate::health::StatusRegistry;

pub fn report(status: &StatusRegistry, health: &mut EgressHealth) {
    // Without the right to read these, `Programmed` says so.
    let (Ok(nat_failures), Ok(fixed)) = (drops::read_nat_failures(), fixed_addresses(status)) else { return };
    let read = |name| sysctl::read(&format!("netfilter/nf_conntrack_{name}")).ok()?.parse().ok();
    let reading = Reading { conntrack: read("count").zip(read("max")), nat_failures, fixed };
    let (failures, notices) = health.observe(&reading, Instant::now());
    status.count_nat_failures(failures);
    notices.into_iter().for_each(|(topic, notices)| status.set_notices(topic, notices));
}

fn fixed_addresses(status: &StatusRegistry) -> anyhow::Result<Vec<FixedAddress>> {
    let Some(policy) = status.policy().filter(|policy| !policy.snat.is_empty()) else { return Ok(Vec::new()) };
    let own = Netlink::open()?.addresses(None)?;
    let fixed = policy.snat.iter().zip(drops::read_snat()?).map(|(&address, [connections, replies])| FixedAddress {
        address,
        is_on_a_device: own.iter().any(|(_, own)| *own == address),
        connections,
        replies,
    });
    Ok(fixed.collect())
}
