//! Notices that etcd was restored from a snapshot, and remembers the allocations that the restore lost.

use std::collections::BTreeMap;

use berth_api::{
    crd::{IPAllocation, Purpose},
    objects::MetadataExt,
};

use super::objects::{Item, Objects};

#[derive(Default)]
pub struct Restore {
    /// Those that a list no longer had. Only after a restore does that mean that nobody deleted them.
    vanished: Vec<IPAllocation>,
    /// Whether a list has shown an older version than the watch had.
    pub is_rewound: bool,
    /// By name, until each is back. Pods may still use their addresses.
    pub lost: BTreeMap<String, IPAllocation>,
}

impl Restore {
    pub fn note_vanished(&mut self, item: Item) {
        if let Item::Allocation(allocation) = item
            && allocation.spec.purpose != Purpose::Reservation
        {
            self.vanished.push(allocation.clone());
        }
    }

    /// For when every kind has been listed since the outage.
    pub fn conclude(&mut self, objects: &Objects) {
        let vanished = std::mem::take(&mut self.vanished);
        if std::mem::take(&mut self.is_rewound) {
            tracing::warn!("etcd was restored from a snapshot, which lacks {} allocations", vanished.len());
            self.lost.extend(vanished.into_iter().map(|it| (it.metadata.name().into(), it)));
        }
        self.lost.retain(|name, IPAllocation { spec, .. }| {
            let is_back = objects.allocations.named(name).is_some() || objects.allocations.is_unreadable(name);
            // Without its pool nothing gives out the address.
            !is_back && objects.pools.named(&spec.pool).is_some()
        });
    }
}
