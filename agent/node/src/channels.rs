//! The channels between the agent's threads.

use std::{
    collections::HashSet,
    os::fd::OwnedFd,
    sync::{Arc, mpsc},
};

use berth_dataplane::{
    netlink::{Namespace, monitor::Change},
    probe::Sighting,
};
use berth_proto::wire::Request;
use tokio::sync::oneshot;

use crate::{
    attachments::messages::{Answer, CallId},
    fast_path::{command::FastPathCommand, leases::Leases},
    health::StatusRegistry,
    routing::messages::RoutingCommand,
    rules,
    state::event::Event,
};

/// What wakes the event loop.
pub enum LoopInput {
    /// With the namespace that an ADD passed.
    Call(Request, Option<OwnedFd>, oneshot::Sender<Answer>),
    /// An ADD's namespace has been opened, and its build will need it.
    Opened(CallId, Namespace),
    Kernel(Arc<HashSet<Change>>),
    Event(Event),
}

/// What wakes the routing loop.
pub enum RoutingInput {
    Command(RoutingCommand),
    Kernel(Arc<HashSet<Change>>),
    Sighted(Sighting),
    /// A node's name, and whether its own address answered.
    Knocked(String, bool),
}

/// No send blocks. If a thread stops, the agent exits, so no sender has an error to handle.
#[derive(Clone)]
pub struct Channels {
    pub event_loop: mpsc::Sender<LoopInput>,
    pub routing: mpsc::Sender<RoutingInput>,
    pub fast_path: mpsc::Sender<FastPathCommand>,
    pub rules: rules::Handle,
    pub leases: Leases,
    pub status: StatusRegistry,
}

impl Channels {
    pub fn tell_state(&self, event: Event) {
        _ = self.event_loop.send(LoopInput::Event(event));
    }
}
