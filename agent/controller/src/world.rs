//! What the controller knows of the cluster: its watches, and the answers to its own writes.

use std::collections::BTreeMap;

use berth_api::crd::{Address, IPAMClaim, IPAllocation, IPClaim, IPClass, IPPool, Purpose};
use berth_ipam::scope::Scope;
use ipnet::IpNet;
use kube::{api::DynamicObject, runtime::watcher::Event};

use crate::{
    facts::{self, Mirror, NodeFacts, PodFacts, SetFacts},
    occupancy::Occupancy,
    step::{Kind, Meta},
    table::{Cache, Table, typed},
};

/// Releases remembered per pool.
const MAX_RESTING: usize = 256;

/// Which plans could differ after an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Nothing,
    /// Only that of the taints.
    Occupancy,
    Anything,
}

pub struct World {
    pub classes: Table<IPClass>,
    pub pools: Table<IPPool>,
    pub claims: Table<IPClaim>,
    pub allocations: Table<IPAllocation>,
    pub ipam_claims: Table<IPAMClaim>,
    pub mirrors: Table<Mirror>,
    pub service_ranges: Table<Vec<IpNet>>,
    /// Their labels.
    pub namespaces: Table<Scope>,
    pub nodes: Table<NodeFacts>,
    pub pods: Table<PodFacts>,
    pub sets: Table<SetFacts>,
    pub occupancy: Occupancy,
    /// By pool, oldest first.
    released: BTreeMap<String, Vec<Address>>,
}

impl Default for World {
    fn default() -> Self {
        Self {
            classes: Table::new(typed),
            pools: Table::new(typed),
            claims: Table::new(typed),
            allocations: Table::new(typed),
            ipam_claims: Table::new(typed),
            mirrors: Table::new(Mirror::read),
            service_ranges: Table::new(facts::service_ranges),
            namespaces: Table::new(|object| Some(object.metadata.labels.clone().unwrap_or_default())),
            nodes: Table::new(NodeFacts::read),
            pods: Table::new(PodFacts::read),
            sets: Table::new(SetFacts::read),
            occupancy: Occupancy::default(),
            released: BTreeMap::new(),
        }
    }
}

impl World {
    fn table(&mut self, kind: Kind) -> &mut dyn Cache {
        match kind {
            Kind::Class => &mut self.classes,
            Kind::Pool => &mut self.pools,
            Kind::Claim => &mut self.claims,
            Kind::Allocation => &mut self.allocations,
            Kind::IpamClaim => &mut self.ipam_claims,
            Kind::Mirror => &mut self.mirrors,
            Kind::ServiceRange => &mut self.service_ranges,
            Kind::Namespace => &mut self.namespaces,
            Kind::Node => &mut self.nodes,
            Kind::Pod => &mut self.pods,
            Kind::StatefulSet => &mut self.sets,
        }
    }

    pub fn see(&mut self, kind: Kind, mut event: Event<DynamicObject>) -> Change {
        if let Event::Apply(object) | Event::InitApply(object) = &mut event {
            object.metadata.managed_fields = None;
        }
        let change = match (self.table(kind).see(&event), self.occupancy.see(kind, &event)) {
            (true, _) => Change::Anything,
            (false, true) => Change::Occupancy,
            (false, false) => Change::Nothing,
        };
        for pool in std::mem::take(&mut self.pools.removed) {
            self.released.remove(pool.metadata.name());
        }
        for IPAllocation { spec, .. } in std::mem::take(&mut self.allocations.removed) {
            if let Some(pool) = self.pools.named(&spec.pool).filter(|_| spec.purpose != Purpose::Reservation) {
                let mut released = self.released(pool).to_vec();
                released.retain(|address| *address != spec.address);
                released.push(spec.address);
                released.drain(..released.len().saturating_sub(MAX_RESTING));
                self.released.insert(spec.pool, released);
            }
        }
        change
    }

    /// Takes the answer to a write. It compared a version, so it holds no news but its own.
    pub fn wrote(&mut self, kind: Kind, mut object: DynamicObject) {
        object.metadata.managed_fields = None;
        self.table(kind).wrote(&object);
        if kind == Kind::Node {
            self.occupancy.rooms.wrote(&object);
        }
    }

    pub fn is_listed(&mut self) -> bool {
        Kind::ALL.into_iter().all(|kind| self.table(kind).is_listed())
    }

    /// A pool's latest releases, oldest first. Its status carries them from one controller to the next.
    pub fn released<'a>(&'a self, pool: &'a IPPool) -> &'a [Address] {
        let stored = pool.status.as_ref().map(|status| &status.resting);
        self.released.get(pool.metadata.name()).or(stored).map_or(&[], Vec::as_slice)
    }
}
