//! The addresses that each pool got back last. The allocator gives those out again last.

use std::collections::BTreeMap;

use berth_api::{
    crd::{Address, IPAllocation, IPPool, Purpose},
    objects::MetadataExt,
};

use super::objects::{Item, Objects};

const MAX_PER_POOL: usize = 256;

/// By pool, oldest first.
#[derive(Default)]
pub struct Releases(BTreeMap<String, Vec<Address>>);

impl Releases {
    /// A pool's status carries them from one controller to the next.
    pub fn of<'a>(&'a self, pool: &'a IPPool) -> &'a [Address] {
        let stored = pool.status.as_ref().map(|status| &status.resting);
        self.0.get(pool.metadata.name()).or(stored).map_or(&[], Vec::as_slice)
    }

    pub fn note_deleted(&mut self, objects: &Objects, deleted: Item) {
        match deleted {
            Item::Pool(pool) => _ = self.0.remove(pool.metadata.name()),
            Item::Allocation(IPAllocation { spec, .. }) if spec.purpose != Purpose::Reservation => {
                let Some(pool) = objects.pools.named(&spec.pool) else { return };
                let mut released = self.of(pool).to_vec();
                released.retain(|address| *address != spec.address);
                released.push(spec.address);
                released.drain(..released.len().saturating_sub(MAX_PER_POOL));
                self.0.insert(spec.pool.clone(), released);
            }
            _ => {}
        }
    }
}
