//! Where `--tunnel auto` has found that the link drops pods' addresses. It lasts, so that routes do not flap.

use std::collections::BTreeSet;

use berth_proto::{condition::State, list, reason::Reason};
use serde::{Deserialize, Serialize};

/// With this many such nodes, the fault is taken to be this node's own link, and the others are not waited for.
const ENOUGH: usize = 3;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Fallback {
    /// Whether every node is reached through the tunnel.
    pub is_for_all: bool,
    pub peers: BTreeSet<String>,
}

impl Fallback {
    pub fn add(&mut self, peer: String) {
        self.peers.insert(peer);
        if self.peers.len() >= ENOUGH {
            *self = Self { is_for_all: true, peers: BTreeSet::new() };
        }
    }

    /// The condition `TunnelFallback`.
    pub fn state(&self) -> Option<State> {
        let (reason, whom) = match self.is_for_all {
            true => (Reason::AllPeers, "every node".into()),
            false if self.peers.is_empty() => return None,
            false => (Reason::SomePeers, list(&self.peers)),
        };
        Some(State::yes(
            reason,
            format!("the link drops pods' addresses, so this node reaches {whom} through the tunnel"),
        ))
    }
}
