//! What the agent has to tell the cluster.

use std::net::IpAddr;

use berth_api::node_network::NodeNetwork;
use berth_proto::{attachment::PodRef, condition::Conditions, reason::Reason};

/// What the agent has to tell the cluster.
#[derive(Clone, Debug)]
pub enum Report {
    Node(Conditions),
    Network(NodeNetwork),
    /// The conditions of one of a pod's attachments, or of an ADD that made none.
    Pod {
        pod: PodRef,
        addresses: Vec<IpAddr>,
        conditions: Conditions,
    },
    Warning {
        pod: Option<PodRef>,
        reason: Reason,
        message: String,
    },
}
