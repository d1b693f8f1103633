//! What the agent counts for `/metrics`. Every count starts at zero with the agent, and none falls.

use std::{collections::BTreeMap, time::Duration};

use berth_proto::{
    egress::EgressDrop,
    status::{Dropped, Status, Traffic},
    wire::Code,
};
use prometheus_client::metrics::histogram::Histogram;

/// In seconds. An ADD takes milliseconds, unless it waits for a claim or a block.
const BUCKETS: [f64; 13] = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0];

#[derive(Clone, Debug, Default)]
pub struct Meters {
    /// Without its attachments and events.
    pub status: Status,
    pub is_ready: bool,
    pub attachments: usize,
    pub hooked: usize,
    pub faulty: usize,
    pub tally: Tally,
    pub traffic: Traffic,
    pub dropped: BTreeMap<Dropped, u64>,
    /// Connections for which NAT found no free port.
    pub nat_failures: u64,
    /// Packets that network policy has denied, for ingress and for egress.
    pub denied: [u64; 2],
    pub egress_dropped: BTreeMap<EgressDrop, u64>,
}

/// What is counted as it happens.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    pub adds: Calls,
    pub dels: Calls,
    pub configs_accepted: u64,
    pub configs_refused: u64,
}

/// The calls of one CNI verb.
#[derive(Clone, Debug)]
pub struct Calls {
    pub seconds: Histogram,
    /// By the number of their [`Code`].
    pub errors: BTreeMap<u32, u64>,
}

impl Default for Calls {
    fn default() -> Self {
        Self { seconds: Histogram::new(BUCKETS), errors: BTreeMap::new() }
    }
}

impl Calls {
    pub fn count(&mut self, took: Duration, error: Option<Code>) {
        self.seconds.observe(took.as_secs_f64());
        if let Some(Code(number)) = error {
            *self.errors.entry(number).or_default() += 1;
        }
    }
}
