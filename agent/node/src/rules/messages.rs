//! What the rest of the agent tells the rule reconciler, and what it hears back.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    path::PathBuf,
    sync::{Arc, mpsc},
    time::Duration,
};

use berth_dataplane::{config_watch::Touch, nft::monitor::Commit};
use berth_policy::masquerade::{Options, Policy, Translation};
use berth_proto::kernel::{Element, Member, Set};

/// The name and content of each config file.
pub type Files = Vec<(String, Vec<u8>)>;

pub struct Config {
    /// None when the config comes through [`Command::Config`].
    pub file: Option<PathBuf>,
    pub options: Options,
    pub translation: Translation,
    pub old_chain: String,
    pub resync_interval: Option<Duration>,
}

#[derive(Debug)]
pub enum Command {
    /// The ConfigMap's files, or none if there is no ConfigMap.
    Config {
        files: Files,
        version: String,
    },
    /// All the members of a set. Until this comes, the set keeps what the kernel had.
    Replace(Set, BTreeSet<Element>),
    /// Members to add (true) and to remove (false).
    Change(BTreeMap<Member, bool>),
    OwnAddresses(Vec<IpAddr>),
    /// Asks for [`Event::BarrierPassed`] once all earlier commands are in force.
    Barrier(u64),
}

#[derive(Debug, PartialEq)]
pub enum Event {
    /// Whether the kernel has berth's rules, so that pods may start.
    InForce(bool),
    BarrierPassed(u64),
    /// The policy to fall back on after a restart.
    PolicyAccepted(Arc<Policy>),
}

/// All that wakes the rules thread.
pub(super) enum Message {
    Command(Command),
    File(Touch),
    Commit(Commit),
}

#[derive(Clone)]
pub struct Handle(mpsc::Sender<Message>);

impl Handle {
    /// Never blocks. The agent exits if the rules thread stops, so there is no error to handle.
    pub fn send(&self, command: Command) {
        _ = self.0.send(Message::Command(command));
    }
}

/// Holds the commands that are sent before the reconciler starts.
pub struct Inbox {
    pub(super) sender: mpsc::Sender<Message>,
    pub(super) receiver: mpsc::Receiver<Message>,
}

pub fn channel() -> (Handle, Inbox) {
    let (sender, receiver) = mpsc::channel();
    (Handle(sender.clone()), Inbox { sender, receiver })
}
