//! What the other loops tell the fast path's. Devices go by their index.

use std::collections::BTreeSet;

use berth_proto::attachment::{Hooking, Key};

#[derive(Debug)]
pub enum FastPathCommand {
    /// A pod's veth. `barred` says why it must stay off the fast path, if it must.
    Pod {
        index: u32,
        key: Key,
        barred: Option<Hooking>,
    },
    Gone(u32),
    /// All the devices that lead to networks.
    Uplinks(BTreeSet<u32>),
    /// Someone has changed the device's qdiscs or filters.
    Check(u32),
}
