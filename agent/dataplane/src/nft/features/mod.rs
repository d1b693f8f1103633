//! The features that need rules. Each adds its sets, chains and rules to the table.

mod contacts;
pub(super) mod egress;
pub(super) mod gateway;
mod masquerade;
pub(super) mod network_policy;
mod offload;
mod pod_sources;
mod prefix_sets;
mod probes;
mod snat_counters;
mod transport;

use berth_proto::status::Dropped;
pub use offload::RESET_MARK;
pub(crate) use snat_counters::SNAT_COUNTERS;

use super::{
    model::Table,
    settings::{Rules, Scope},
    syntax::{FORWARD, INPUT},
};

impl Rules {
    /// In a shared chain, the features' rules run in the order of these calls.
    pub fn table(&self) -> Table {
        let mut table = Table::default();
        snat_counters::add_to(&mut table, &self.snat);
        masquerade::add_to(&mut table, self);
        if let Scope::Pods { offload, tunnel, probes } = self.scope {
            if offload.is_some() {
                offload::add_candidates(&mut table);
            }
            if probes {
                probes::add_to(&mut table);
            }
            pod_sources::add_to(&mut table);
            contacts::add_to(&mut table);
            if let Some(tunnel) = tunnel {
                transport::add_to(&mut table, tunnel, &self.own_addresses);
            }
            offload::add_to(&mut table, offload, tunnel.map(|tunnel| tunnel.port));
            if self.has_egress {
                egress::add_frame(&mut table);
                gateway::add_to(&mut table, tunnel.map(|tunnel| tunnel.port), offload.is_some());
            }
            prefix_sets::add_to(&mut table, &self.layout);
        }
        table
    }
}

/// A table with only the rules for probes, which need kernel modules that nothing else does.
pub(crate) fn probes_alone() -> Table {
    let mut table = Table::default();
    probes::add_to(&mut table);
    table
}

/// Why the counting rules of a chain drop packets.
pub fn drop_cause(chain: &str) -> Option<Dropped> {
    let causes = [
        (pod_sources::FORGED, Dropped::ForgedSource),
        (masquerade::INVALID, Dropped::Untranslatable),
        (FORWARD, Dropped::TunnelSender),
        (INPUT, Dropped::TunnelSender),
    ];
    causes.into_iter().find(|(counting, _)| counting.0 == chain).map(|(_, cause)| cause)
}
