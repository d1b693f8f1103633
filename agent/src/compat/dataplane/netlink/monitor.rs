use std::collections::HashSet;

use berth_dataplane::{netlink::monitor as today, socket::Result};
use berth_proto::kernel::FIRST_RELEASE_PROTOCOL;

use crate::compat::model::kernel::{Item, Route};

#[deprecated = "kept only for older programs"]
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Change {
    Link {
        index: u32,
        is_pod: bool,
    },
    VethGone(u32),
    Address {
        index: u32,
        present: bool,
    },
    Shaping(u32),
    Sysctl(i32),
    Item {
        item: Item,
        present: bool,
    },
    ForeignRoute(Route),
    /// Never reported: berth no longer listens inside pods.
    Inside {
        namespace: i32,
        address: bool,
    },
    Overflow,
}

impl Change {
    fn of(change: today::Change) -> Option<Self> {
        Some(match change {
            today::Change::Link { index, is_pod } => Self::Link { index, is_pod },
            today::Change::VethGone(index) => Self::VethGone(index),
            today::Change::Address { index, present } => Self::Address { index, present },
            today::Change::Shaping(index) => Self::Shaping(index),
            today::Change::Sysctl(index) => Self::Sysctl(index),
            today::Change::Item { item, present } => Self::Item { item: Item::of(item)?, present },
            today::Change::ForeignRoute(route) => Self::ForeignRoute(route.into()),
            today::Change::Resolved(_) | today::Change::ForeignRule => return None,
            // These lack the details that the old variants hold, so the caller must look for itself.
            _ => Self::Overflow,
        })
    }
}

#[deprecated = "kept only for older programs"]
pub struct Monitor(today::Monitor);

impl Monitor {
    pub fn open() -> Result<Self> {
        today::Monitor::open(FIRST_RELEASE_PROTOCOL).map(Self)
    }

    pub fn wait(&mut self) -> Result<HashSet<Change>> {
        let mut changes = HashSet::new();
        while changes.is_empty() {
            changes.extend(self.0.wait()?.into_iter().filter_map(Change::of));
        }
        Ok(changes)
    }
}
