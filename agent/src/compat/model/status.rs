use std::{collections::BTreeMap, net::IpAddr};

pub use berth_node::health::meters::{Calls, Tally};
use berth_node::health::{meters, report};
pub use berth_proto::{
    attachment::Hooking,
    status::{BlockStatus, Counts, Drift, Dropped, Event, FastPathStatus, PeerCounts, PolicyStatus, Settings, Traffic},
};
use berth_proto::{
    attachment::{Key, PodRef},
    condition::Condition,
    status as today,
};

use super::{
    condition::{Conditions, untag},
    holds::Order,
};
use crate::compat::convert::each;

old_struct! {
    #[derive(Clone, Debug, Default)]
    Status = today::Status {
        version: String,
        node: String,
        conditions: Conditions,
        blocks: Vec<BlockStatus>,
        advertised: Option<u64>,
        grows: bool,
        attachments: Vec<AttachmentStatus> => each,
        policy: PolicyStatus,
        fast_path: FastPathStatus,
        peers: PeerCounts,
        repairs: BTreeMap<String, u64>,
        notices: Vec<String>,
        events: Vec<Event> => untag_events,
        settings: Settings,
    }
    added { faults: Vec::new(), verdict: None, network_policy: None, egress_addresses: Vec::new() }
}
serde_as!(Status = today::Status);

fn untag_events(mut events: Vec<Event>) -> Vec<Event> {
    for Event { reason, message, .. } in &mut events {
        untag(reason, message).inspect(|unlisted| *reason = (*unlisted).into());
    }
    events
}

old_struct! {
    #[derive(Clone, Debug)]
    AttachmentStatus = today::AttachmentStatus {
        key: Key,
        pod: String,
        pod_uid: String,
        addresses: Vec<IpAddr>,
        host_interface: String,
        conditions: Conditions,
        fast_path: Hooking,
        traffic: Option<Traffic>,
    }
    added { network_policy: None }
}
serde_as!(AttachmentStatus = today::AttachmentStatus);

impl AttachmentStatus {
    pub fn fault(&self) -> Option<&Condition> {
        self.conditions.0.iter().find(|condition| !condition.holds())
    }
}

old_struct! {
    #[derive(Clone, Debug, Default)]
    Meters = meters::Meters {
        status: Status,
        is_ready: bool,
        attachments: usize,
        hooked: usize,
        faulty: usize,
        tally: Tally,
        traffic: Traffic,
        dropped: BTreeMap<Dropped, u64>,
    }
    added { nat_failures: 0, denied: [0; 2], egress_dropped: BTreeMap::new() }
}

#[deprecated = "kept only for older programs"]
#[derive(Clone, Debug)]
pub enum Report {
    Node(Conditions),
    Order(Box<Order>),
    Pod { pod: PodRef, addresses: Vec<IpAddr>, conditions: Conditions },
    Warning { pod: Option<PodRef>, reason: &'static str, message: String },
}

impl Report {
    /// None for a kind of report that older programs do not know.
    pub(crate) fn of(report: report::Report) -> Option<Self> {
        Some(match report {
            report::Report::Node(conditions) => Self::Node(conditions.into()),
            report::Report::Network(_) => return None,
            report::Report::Pod { pod, addresses, conditions } => {
                Self::Pod { pod, addresses, conditions: conditions.into() }
            }
            report::Report::Warning { pod, reason, mut message } => {
                Self::Warning { pod, reason: untag(reason.as_str(), &mut message).unwrap_or(reason.as_str()), message }
            }
        })
    }
}
