//! Each pool as it stands: what it holds, and whether it may give out more.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use berth_api::{
    crd::{Address, IPAllocation, IPAllocationSpec, IPPool, Purpose},
    node_network::Role,
    objects::MetadataExt,
};
use berth_ipam::pool::Layout;
use berth_proto::{
    condition::State,
    list,
    net::{Family, overlap},
    reason::Reason,
};
use ipnet::IpNet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

use crate::cache::{Contents, Foreign, Index, Objects, PoolUsage, Ranges};

pub struct PoolState<'a> {
    pub object: &'a IPPool,
    pub usage: &'a PoolUsage,
    /// The reservations that it should have, by name. None while something is wrong with it.
    pub reservations: Option<BTreeMap<String, IPAllocationSpec>>,
    /// The units that hold an address which the cluster's own network needs, and that nothing reserves.
    pub withheld: BTreeMap<u128, (IpAddr, Role)>,
    /// Its `Ready` condition.
    pub state: State,
}

impl<'a> PoolState<'a> {
    pub fn name(&self) -> &'a str {
        self.object.metadata.name()
    }

    /// Whether its status has fixed its size, which also wins it its range.
    pub fn is_accepted(&self) -> bool {
        self.object.status.as_ref().is_some_and(|status| status.allocation_length.is_some())
    }

    /// The allocation that it was carved as.
    pub fn carve(&self) -> Option<&'a OwnerReference> {
        self.object.metadata.owner_references.iter().flatten().find(|owner| owner.kind == "IPAllocation")
    }

    pub fn capacity(&self) -> u128 {
        let spared = self.withheld.keys().filter(|unit| !self.is_taken(**unit)).count();
        self.usage.layout.as_ref().map_or(0, Layout::capacity) - spared as u128
    }

    fn is_taken(&self, unit: u128) -> bool {
        self.usage.taken.values().any(|units| units.first_free(unit) != unit)
    }

    /// Its `Ready` condition, if all is well but for what it withholds.
    fn explain_withheld(&self) -> State {
        let describe = |(_, (address, role)): (_, &(IpAddr, Role))| format!("{address} ({})", role.describe());
        let taken = list(self.withheld.iter().filter(|(unit, _)| self.is_taken(**unit)).take(8).map(describe));
        if !taken.is_empty() {
            let cure = "`berth inventory` shows the claim; delete it";
            return State::yes(
                Reason::AddressInUse,
                format!("the pool gave out {taken} before berth knew that the network uses it: {cure}"),
            );
        }
        let spared = format!("the pool does not give out {}", list(self.withheld.iter().take(8).map(describe)));
        let parts = [self.state.message.as_str(), &spared];
        State::yes(self.state.reason, parts.join("; ").trim_start_matches("; "))
    }

    pub fn serves(&self, class: &str) -> bool {
        self.usage.classes.iter().any(|name| name == class)
    }

    /// Pools may share a range if no claim's scope of uniqueness can match both.
    fn collides_with(&self, other: &Self) -> bool {
        let (own, theirs) = (&self.object.spec, &other.object.spec);
        let differs = |role| own.scope.get(role).zip(theirs.scope.get(role)).is_some_and(|(a, b)| a != b);
        let is_apart =
            self.usage.unique_within == other.usage.unique_within && self.usage.unique_within.iter().any(differs);
        overlap(&own.cidr.0, &theirs.cidr.0) && !is_apart
    }

    fn wanted_reservations(&self) -> BTreeMap<String, IPAllocationSpec> {
        let taken = self.usage.reserved_but_taken.keys().copied().collect();
        let spec = |net| IPAllocationSpec {
            address: Address(net),
            pool: self.name().into(),
            purpose: Purpose::Reservation,
            scope: self.object.spec.scope.clone(),
            unique_within: self.usage.unique_within.clone(),
            ..IPAllocationSpec::default()
        };
        let nets = self.usage.layout.iter().flat_map(|layout| layout.reservations(&taken));
        nets.map(spec).map(|spec| (spec.lock_name(), spec)).collect()
    }

    /// The allocations that keep it from going.
    pub fn allocations(&self, objects: &'a Objects) -> impl Iterator<Item = &'a IPAllocation> {
        self.usage.allocations.iter().filter_map(|name| objects.allocations.named(name))
    }

    /// The `Ready` condition of a pool that is draining or being deleted.
    fn emptying(&self, objects: &'a Objects, reason: Reason) -> State {
        let owners = list(self.allocations(objects).take(3).map(|allocation| allocation.spec.owner()));
        let message = match self.usage.allocations.len() {
            0 => "no allocation remains".into(),
            count @ ..=3 => format!("waiting for the remaining allocations ({count}) to be released: {owners}"),
            count => format!("waiting for the remaining allocations ({count}) to be released: {owners} and more"),
        };
        State::no(reason, message)
    }
}

/// Every pool, oldest first.
pub fn of_all<'a>(Contents { objects, index, observed, .. }: Contents<'a>) -> Vec<PoolState<'a>> {
    let state = |object: &'a IPPool| {
        let usage = index.pools.get(object.metadata.name())?;
        let withheld = withheld(object.spec.cidr.0, usage, index, &observed.api_servers);
        Some(PoolState { object, usage, reservations: None, withheld, state: usage.validity.clone() })
    };
    let mut pools: Vec<_> = objects.pools.all().filter_map(state).collect();
    pools.sort_by_key(|pool| &pool.object.metadata.creation_timestamp);
    let roots = pools.iter().enumerate().filter(|(_, pool)| pool.carve().is_none());
    let roots = roots.map(|(at, pool)| (pool.object.spec.cidr.0, at)).collect();
    for at in 0..pools.len() {
        if let Some(fault) = pools[at].state.holds.then(|| conflict(objects, index, &pools, &roots, at)).flatten() {
            pools[at].state = fault;
        }
    }
    for pool in &mut pools {
        if pool.object.metadata.is_deleting() {
            pool.state = pool.emptying(objects, Reason::Deleting);
        } else if pool.state.holds {
            let wanted = pool.wanted_reservations();
            let is_reserved = wanted.keys().all(|name| objects.allocations.named(name).is_some());
            pool.reservations = Some(wanted);
            if !(pool.object.metadata.has_finalizer() && pool.is_accepted() && is_reserved) {
                pool.state =
                    State::no(Reason::Preparing, "the controller is recording the pool's size and reservations");
            } else if pool.object.spec.drain {
                pool.state = pool.emptying(objects, Reason::Draining);
            } else if !pool.withheld.is_empty() {
                pool.state = pool.explain_withheld();
            }
        }
    }
    pools
}

fn withheld(
    cidr: IpNet,
    usage: &PoolUsage,
    index: &Index,
    api_servers: &BTreeSet<IpAddr>,
) -> BTreeMap<u128, (IpAddr, Role)> {
    let Some(layout) = &usage.layout else { return BTreeMap::new() };
    let of_nodes = index.node_networks.keys_from((cidr.network(), Role::ApiServer)).copied();
    let of_nodes = of_nodes.take_while(|(address, _)| cidr.contains(address));
    let needed = of_nodes.chain(api_servers.iter().map(|address| (*address, Role::ApiServer)));
    let unit_of = |address| layout.index(IpNet::new(address, layout.length()).ok()?.trunc());
    needed.filter_map(|it| Some((unit_of(it.0).filter(|unit| !layout.is_reserved(*unit))?, it))).collect()
}

/// Why the pool at `at` must not use its range. Those before it have been judged. `roots` holds the positions of the
/// pools that are not carved.
fn conflict(objects: &Objects, index: &Index, pools: &[PoolState], roots: &Ranges<usize>, at: usize) -> Option<State> {
    let pool = &pools[at];
    let cidr = pool.object.spec.cidr;
    let foreign = index.foreign_ranges.overlapping(cidr.0).next().map(|(net, owner)| match (Address(net), owner) {
        (net, Foreign::ServiceCidr(name)) => format!("the ServiceCIDR {name} ({net})"),
        (net, Foreign::PodCidr(name)) => format!("the block {net} of the node {name}"),
        (net, Foreign::NodeAddress(name)) => format!("the address {net} of the node {name}"),
    });
    let own = match pool.carve() {
        // Its allocation in the parent pool is what keeps a carved pool apart from the others.
        Some(carve) if objects.allocations.named(&carve.name).is_some_and(|it| it.metadata.uid() == carve.uid) => None,
        Some(carve) => {
            return Some(State::no(
                Reason::CarveLost,
                format!(
                    "the allocation {}, which reserved this carved pool's range in its parent pool, no longer exists",
                    carve.name
                ),
            ));
        }
        None => {
            // If two controllers accept two pools at once, neither is used.
            let wins = |position: usize, other: &PoolState| {
                other.is_accepted() || (position < at && other.state.holds && !pool.is_accepted())
            };
            let mut others = roots.overlapping(cidr.0).map(|(_, position)| (*position, &pools[*position]));
            let winner =
                others.find(|(position, other)| *position != at && wins(*position, other) && pool.collides_with(other));
            let stray =
                index.stray_allocations.overlapping(cidr.0).find_map(|(_, name)| objects.allocations.named(name));
            winner
                .map(|(_, other)| format!("the pool {} ({})", other.name(), other.object.spec.cidr))
                .or(stray.map(|it| format!("{}, which {} has from an earlier pool", it.spec.address, it.spec.owner())))
        }
    };
    foreign.or(own).map(|what| State::no(Reason::Overlap, format!("{cidr} overlaps {what}")))
}

pub fn describe(family: Family, length: u8) -> String {
    if length == family.pick(32, 128) { format!("{family} address") } else { format!("{family} /{length} prefix") }
}
