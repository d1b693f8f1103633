//! All that the node's state can ask of the world.

use std::{collections::HashSet, net::IpAddr, sync::Arc};

use berth_dataplane::nft::EgressRules;
use ipnet::IpNet;

use crate::{
    attachments::messages::{Answer, CallId, VethJob, Wait},
    cluster::command::ApiCommand,
    fast_path::command::FastPathCommand,
    health::update::Update,
    history,
    network_policy::messages::PodEvent,
    routing::messages::RoutingCommand,
    store::messages::Batch,
};

#[derive(Debug)]
pub enum Effect {
    Answer(CallId, Answer),
    /// Says what an ADD has begun to wait for.
    Waiting(CallId, Wait),
    Veth(VethJob),
    Save(Batch),
    /// Delete the conntrack entries of the addresses in `ranges`, other than those `in_use`.
    Flush {
        ranges: Vec<IpNet>,
        in_use: HashSet<IpAddr>,
    },
    /// Send [`Event::Contacted`](super::Event::Contacted) if this node has had a connection with the claimed address.
    AskContacted(IpAddr),
    Api(ApiCommand),
    Routing(RoutingCommand),
    FastPath(FastPathCommand),
    NetworkPolicy(PodEvent),
    /// Replace the rules for EgressPolicies, and send [`Event::EgressWritten`](super::Event::EgressWritten).
    EgressRules {
        ticket: u64,
        rules: Option<Arc<EgressRules>>,
        revokes_leases: bool,
    },
    History(history::Change),
    Status(Update),
    /// Every attachment from before the start has been checked, and the host has been surveyed.
    Started,
}
