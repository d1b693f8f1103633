//! Each pool as it stands: what it holds, and whether it may give out more.

use std::collections::{BTreeMap, BTreeSet};

use berth_api::crd::{Address, IPAllocation, IPAllocationSpec, IPPool, Purpose};
use berth_ipam::{
    class::{self, Shape},
    pool::Layout,
    scope::{self, Scope},
};
use berth_proto::{
    condition::State,
    list,
    net::{Family, overlap},
    reason::Reason,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

use super::ranges::Ranges;
use crate::{step::Meta, world::World};

pub struct Stock<'a> {
    pub pool: &'a IPPool,
    /// None while the size of its allocations is unknown or impossible.
    pub layout: Option<Layout>,
    pub unique_within: Vec<String>,
    /// Those of its classes that agree with it.
    pub classes: Vec<&'a str>,
    pub allocations: Vec<&'a IPAllocation>,
    /// Its units that are in use, in each scope of uniqueness.
    pub taken: BTreeMap<Scope, BTreeSet<u128>>,
    /// How many of those were reserved after they were taken.
    pub reserved_but_taken: u128,
    /// The reservations that it should have, by name. None while something is wrong with it.
    pub reservations: Option<BTreeMap<String, IPAllocationSpec>>,
    /// Its `Ready` condition.
    pub state: State,
}

impl<'a> Stock<'a> {
    pub fn name(&self) -> &'a str {
        self.pool.metadata.name()
    }

    /// Whether its status has fixed its size, which also wins it its range.
    pub fn is_accepted(&self) -> bool {
        self.pool.status.as_ref().is_some_and(|status| status.allocation_length.is_some())
    }

    /// The allocation that it was carved as.
    pub fn carve(&self) -> Option<&'a OwnerReference> {
        self.pool.metadata.owner_references.iter().flatten().find(|owner| owner.kind == "IPAllocation")
    }

    pub fn capacity(&self) -> u128 {
        self.layout.as_ref().map_or(0, Layout::capacity)
    }

    fn new(world: &'a World, declared: &BTreeMap<&str, Shape>, pool: &'a IPPool) -> Self {
        let (unique_within, classes, allocations, taken, reserved_but_taken) = Default::default();
        let state = State::yes(Reason::Available, "");
        let mut stock = Self {
            pool,
            layout: None,
            unique_within,
            classes,
            allocations,
            taken,
            reserved_but_taken,
            reservations: None,
            state,
        };
        if let Err(fault) = stock.lay_out(world, declared) {
            stock.state = fault;
        }
        stock
    }

    fn lay_out(&mut self, world: &'a World, declared: &BTreeMap<&str, Shape>) -> Result<(), State> {
        let (spec, family) = (&self.pool.spec, self.pool.spec.cidr.family());
        let size_of = |shape: Shape| (shape.length, Vec::from_iter(shape.unique_within));
        let status = self.pool.status.as_ref();
        let mut size = status.and_then(|status| Some((status.allocation_length?, status.unique_within.clone())));
        let mut misfit = None;
        for name in &spec.class_names {
            match class::resolve(name, declared) {
                Ok(it) if it.family == family && *size.get_or_insert(size_of(it.clone())) == size_of(it.clone()) => {
                    self.classes.push(name);
                }
                Ok(_) => {
                    let why =
                        format!("the class {name} differs from the pool in ipFamily, prefixLength or uniqueWithin");
                    misfit = Some(State::no(Reason::ClassMismatch, why));
                }
                Err(fault) => misfit = Some(fault),
            }
        }
        let misfit = misfit.unwrap_or_else(|| State::yes(Reason::Available, ""));
        let Some((length, unique_within)) = size else { return Err(misfit) };
        self.unique_within = unique_within;
        let layout =
            self.layout.insert(Layout::new(spec.cidr.0, length).map_err(|why| State::no(Reason::InvalidCIDR, why))?);
        let of_classes = self.classes.iter().filter_map(|name| world.classes.named(name)?.spec.reservations.as_ref());
        for it in of_classes.chain(&spec.reservations) {
            layout
                .reserve(it.leading, it.trailing, &it.ranges)
                .map_err(|why| State::no(Reason::InvalidReservation, why))?;
        }
        if self.classes.is_empty() {
            return Err(misfit);
        }
        self.state.message = misfit.message;
        Ok(())
    }

    /// Returns whether the address is one of its units.
    fn take(&mut self, address: Address, scope: &Scope) -> bool {
        let Some(index) = self.layout.as_ref().and_then(|layout| layout.index(address.0)) else { return false };
        let space = scope::project(scope, &self.unique_within).unwrap_or_default();
        let is_new = self.taken.entry(space).or_default().insert(index);
        self.reserved_but_taken += u128::from(is_new && self.layout.as_ref().is_some_and(|it| it.is_reserved(index)));
        true
    }

    /// Pools may share a range if no claim's scope of uniqueness can match both.
    fn collides_with(&self, other: &Self) -> bool {
        let (own, theirs) = (&self.pool.spec, &other.pool.spec);
        let differs = |role| own.scope.get(role).zip(theirs.scope.get(role)).is_some_and(|(a, b)| a != b);
        let is_apart = self.unique_within == other.unique_within && self.unique_within.iter().any(differs);
        overlap(&own.cidr.0, &theirs.cidr.0) && !is_apart
    }

    fn wanted_reservations(&self) -> BTreeMap<String, IPAllocationSpec> {
        let taken = self.taken.values().flatten().copied().collect();
        let spec = |net| IPAllocationSpec {
            address: Address(net),
            pool: self.name().into(),
            purpose: Purpose::Reservation,
            scope: self.pool.spec.scope.clone(),
            unique_within: self.unique_within.clone(),
            ..IPAllocationSpec::default()
        };
        let nets = self.layout.iter().flat_map(|layout| layout.reservations(&taken));
        nets.map(spec).map(|spec| (spec.lock_name(), spec)).collect()
    }

    /// The allocations that keep it from going.
    pub fn tenants(&self) -> impl Iterator<Item = &'a IPAllocation> {
        self.allocations.iter().copied().filter(|allocation| allocation.spec.purpose != Purpose::Reservation)
    }

    fn leaving(&self, reason: Reason) -> State {
        let owners: Vec<_> = self.tenants().take(3).map(|allocation| allocation.spec.owner()).collect();
        State::no(
            reason,
            match self.tenants().count() {
                0 => "no allocation remains".into(),
                count @ ..=3 => format!("waiting for {count} to go: {}", list(owners)),
                count => format!("waiting for {count} to go: {} and more", list(owners)),
            },
        )
    }
}

/// Every pool, oldest first.
pub fn survey<'a>(world: &'a World, declared: &BTreeMap<&str, Shape>) -> Vec<Stock<'a>> {
    let mut stocks: Vec<_> = world.pools.all().map(|pool| Stock::new(world, declared, pool)).collect();
    stocks.sort_by_key(|stock| &stock.pool.metadata.creation_timestamp);
    let strays = fill(world, &mut stocks).into_iter().map(|stray| (stray.spec.address.0, stray)).collect();
    let roots = stocks.iter().enumerate().filter(|(_, stock)| stock.carve().is_none());
    let others =
        Others { foreign: foreign(world), roots: roots.map(|(at, it)| (it.pool.spec.cidr.0, at)).collect(), strays };
    for at in 0..stocks.len() {
        if let Some(fault) = stocks[at].state.holds.then(|| conflict(world, &stocks, at, &others)).flatten() {
            stocks[at].state = fault;
        }
    }
    for stock in &mut stocks {
        if stock.pool.metadata.is_deleting() {
            stock.state = stock.leaving(Reason::Deleting);
        } else if stock.state.holds {
            let wanted = stock.wanted_reservations();
            let is_reserved = wanted.keys().all(|name| world.allocations.named(name).is_some());
            stock.reservations = Some(wanted);
            if !(stock.pool.metadata.is_protected() && stock.is_accepted() && is_reserved) {
                stock.state = State::no(Reason::Preparing, "recording its size and its reservations");
            } else if stock.pool.spec.drain {
                stock.state = stock.leaving(Reason::Draining);
            }
        }
    }
    stocks
}

/// Gives each pool its allocations. Returns those that fit none, as after a pool was removed by force.
fn fill<'a>(world: &'a World, stocks: &mut [Stock<'a>]) -> Vec<&'a IPAllocation> {
    let mut by_name: BTreeMap<_, _> = stocks.iter_mut().map(|stock| (stock.name(), stock)).collect();
    let mut strays = Vec::new();
    for allocation in world.allocations.all() {
        let spec = &allocation.spec;
        let fits = by_name.get_mut(spec.pool.as_str()).is_some_and(|stock| {
            stock.allocations.push(allocation);
            spec.purpose != Purpose::Reservation && stock.take(spec.address, &spec.scope)
        });
        strays.extend((!fits && spec.purpose != Purpose::Reservation).then_some(allocation));
    }
    // A claim keeps its address even if someone deletes the allocation.
    for status in world.claims.all().filter_map(|claim| claim.status.as_ref()) {
        if let (Some(address), Some(stock)) =
            (status.address, status.pool.as_deref().and_then(|it| by_name.get_mut(it)))
        {
            stock.take(address, &status.scope);
        }
    }
    strays
}

/// What a pool may overlap.
struct Others<'a> {
    foreign: Ranges<Foreign<'a>>,
    /// The pools that are not carved, by their place among the stocks.
    roots: Ranges<usize>,
    strays: Ranges<&'a IPAllocation>,
}

/// Whose a range is that berth does not give out, with the name of that object.
#[derive(Clone, Copy)]
enum Foreign<'a> {
    Services(&'a str),
    Block(&'a str),
    Address(&'a str),
}

fn foreign(world: &World) -> Ranges<Foreign<'_>> {
    let services = world.service_ranges.entries().map(|(name, nets)| (nets, Foreign::Services(name)));
    let nodes = world
        .nodes
        .entries()
        .flat_map(|(name, node)| [(&node.blocks, Foreign::Block(name)), (&node.addresses, Foreign::Address(name))]);
    services.chain(nodes).flat_map(|(nets, owner)| nets.iter().map(move |net| (*net, owner))).collect()
}

/// Why the pool at `at` must not use its range. Those before it have been judged.
fn conflict(world: &World, stocks: &[Stock], at: usize, others: &Others) -> Option<State> {
    let stock = &stocks[at];
    let cidr = stock.pool.spec.cidr;
    let foreign = others.foreign.overlapping(cidr.0).next().map(|(net, owner)| match (Address(net), owner) {
        (net, Foreign::Services(name)) => format!("the ServiceCIDR {name} ({net})"),
        (net, Foreign::Block(name)) => format!("the block {net} of the node {name}"),
        (net, Foreign::Address(name)) => format!("the address {net} of the node {name}"),
    });
    let rival = match stock.carve() {
        // Its allocation in the parent pool is what keeps a carved pool apart from the others.
        Some(carve) if world.allocations.named(&carve.name).is_some_and(|it| it.metadata.uid() == carve.uid) => None,
        Some(carve) => return Some(State::no(Reason::CarveLost, format!("its allocation {} has gone", carve.name))),
        None => {
            // If two controllers accept two pools at once, neither is used.
            let wins = |index: usize, other: &Stock| {
                other.is_accepted() || (index < at && other.state.holds && !stock.is_accepted())
            };
            let roots = others.roots.overlapping(cidr.0).map(|(_, index)| (index, &stocks[index]));
            let mut rivals =
                roots.filter(|(index, other)| *index != at && wins(*index, other) && stock.collides_with(other));
            let pool = rivals.next().map(|(_, other)| format!("the pool {} ({})", other.name(), other.pool.spec.cidr));
            let stray = others.strays.overlapping(cidr.0).next().map(|(_, stray)| stray);
            pool.or(stray.map(|it| format!("{}, which {} has from an earlier pool", it.spec.address, it.spec.owner())))
        }
    };
    foreign.or(rival).map(|what| State::no(Reason::Overlap, format!("{cidr} overlaps {what}")))
}

pub fn describe(family: Family, length: u8) -> String {
    if length == family.pick(32, 128) { format!("{family} address") } else { format!("{family} /{length} prefix") }
}
