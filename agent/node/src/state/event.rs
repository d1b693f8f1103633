//! All that can happen to the node's state.

use std::{net::IpAddr, sync::Arc};

use berth_dataplane::netlink::monitor::Change;
use berth_policy::masquerade::Policy;
use berth_proto::wire::Request;

use crate::{
    attachments::messages::{CallId, VethEvent},
    cluster::event::ClusterEvent,
    egress::messages::EgressEvent,
    network_policy::messages::PolicyEvent,
    routing::messages::RoutingReport,
    store::messages::StoreEvent,
};

#[derive(Debug)]
pub enum Event {
    /// A call of the CNI plugin.
    Call(CallId, Request),
    Cluster(ClusterEvent),
    /// An rtnetlink notification.
    Kernel(Change),
    Veth(VethEvent),
    Store(StoreEvent),
    Routing(RoutingReport),
    /// The conntrack entries of the last [`Effect::Flush`](super::Effect::Flush) are gone.
    Flushed,
    /// This node has had a connection with a claimed address that has been released.
    Contacted(IpAddr),
    /// Whether the masquerade rules are in force.
    RulesInForce(bool),
    /// The kernel has all the routes and rules that were asked for before this barrier.
    BarrierPassed(u64),
    PolicyAccepted(Arc<Policy>),
    NetworkPolicy(PolicyEvent),
    Egress(EgressEvent),
    /// The kernel has the egress rules with this ticket.
    EgressWritten(u64),
    /// The time of [`NodeState::next_timer`](super::NodeState::next_timer) has come.
    Timer,
}
