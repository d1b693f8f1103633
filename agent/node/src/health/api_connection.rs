//! Sums up the watches in the one condition `APIConnected`.

use std::collections::BTreeMap;

use berth_proto::{condition::State, notice::Watched, reason::Reason};

#[derive(Default)]
pub struct ApiConnection {
    pub has_answered: bool,
    /// Why each interrupted watch is.
    interruptions: BTreeMap<Watched, String>,
}

impl ApiConnection {
    pub fn set(&mut self, watch: Watched, interruption: Option<String>) {
        match interruption {
            Some(why) => self.interruptions.insert(watch, why),
            None => self.interruptions.remove(&watch),
        };
    }

    pub fn is_lost(&self) -> bool {
        !self.interruptions.is_empty()
    }

    pub fn state(&self) -> State {
        match self.interruptions.values().next() {
            Some(why) => State::no(Reason::Disconnected, why),
            None if self.has_answered => State::yes(Reason::Connected, ""),
            None => State::no(Reason::Starting, "the API server has not answered yet"),
        }
    }
}
