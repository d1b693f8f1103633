//! How a pool is divided into units, and which of them are taken.

use std::collections::{BTreeMap, BTreeSet};

use berth_api::crd::{Address, IPAllocationSpec, IPPool};
use berth_ipam::{
    class::{self, Shape},
    pool::Layout,
    scope::{self, Scope},
};
use berth_proto::{condition::State, reason::Reason};

use super::{
    collections::{Counter, Edit, UnitSet},
    objects::Objects,
};

#[derive(Debug, PartialEq)]
pub struct PoolUsage {
    /// None while the size of its allocations is unknown or impossible.
    pub layout: Option<Layout>,
    pub unique_within: Vec<String>,
    /// Those of its classes that agree with it.
    pub classes: Vec<String>,
    /// Whether its spec and its classes allow it to be used.
    pub validity: State,
    /// The units that are in use, in each scope of uniqueness.
    pub taken: BTreeMap<Scope, UnitSet>,
    /// Those that were taken before they were reserved.
    pub reserved_but_taken: Counter<u128>,
    /// The units that unreadable allocations may have, to judge by their names.
    pub unreadable: BTreeSet<u128>,
    /// The names of its allocations, without the reservations.
    pub allocations: BTreeSet<String>,
    pub reservations: BTreeSet<String>,
}

impl PoolUsage {
    /// With nothing taken yet. `declared` has the shape that each class declares.
    pub fn new(objects: &Objects, declared: &BTreeMap<&str, Shape>, pool: &IPPool) -> Self {
        let mut usage = Self {
            layout: None,
            unique_within: Vec::new(),
            classes: Vec::new(),
            validity: State::yes(Reason::Available, ""),
            taken: BTreeMap::new(),
            reserved_but_taken: Counter::default(),
            unreadable: BTreeSet::new(),
            allocations: BTreeSet::new(),
            reservations: BTreeSet::new(),
        };
        if let Err(fault) = usage.lay_out(objects, declared, pool) {
            usage.validity = fault;
        }
        let locked = objects.allocations.unreadable.iter().filter_map(|it| IPAllocationSpec::address_of(&it.name));
        usage.unreadable = locked.filter_map(|address| usage.unit(address)).collect();
        usage
    }

    fn lay_out(&mut self, objects: &Objects, declared: &BTreeMap<&str, Shape>, pool: &IPPool) -> Result<(), State> {
        let (spec, family) = (&pool.spec, pool.spec.cidr.family());
        let size_of = |shape: &Shape| (shape.length, Vec::from_iter(shape.unique_within.iter().cloned()));
        let status = pool.status.as_ref();
        let mut size = status.and_then(|status| Some((status.allocation_length?, status.unique_within.clone())));
        let mut mismatch = State::yes(Reason::Available, "");
        for name in &spec.class_names {
            match class::resolve(name, declared) {
                Ok(it) if it.family == family && *size.get_or_insert(size_of(&it)) == size_of(&it) => {
                    self.classes.push(name.clone());
                }
                Ok(_) => {
                    let why =
                        format!("the class {name} differs from the pool in ipFamily, prefixLength or uniqueWithin");
                    mismatch = State::no(Reason::ClassMismatch, why);
                }
                Err(fault) => mismatch = fault,
            }
        }
        let unreadable = spec.class_names.iter().find_map(|name| unreadable_ancestor(objects, declared, name));
        let Some((length, unique_within)) = size else { return Err(unreadable.unwrap_or(mismatch)) };
        self.unique_within = unique_within;
        let layout =
            self.layout.insert(Layout::new(spec.cidr.0, length).map_err(|why| State::no(Reason::InvalidCIDR, why))?);
        let of_classes = self.classes.iter().filter_map(|name| objects.classes.named(name)?.spec.reservations.as_ref());
        for it in of_classes.chain(&spec.reservations) {
            layout
                .reserve(it.leading, it.trailing, &it.ranges)
                .map_err(|why| State::no(Reason::InvalidReservation, why))?;
        }
        // The class may reserve any of the pool's addresses.
        if let Some(fault) = unreadable {
            return Err(fault);
        }
        if self.classes.is_empty() {
            return Err(mismatch);
        }
        self.validity.message = mismatch.message;
        Ok(())
    }

    pub fn unit(&self, address: Address) -> Option<u128> {
        self.layout.as_ref()?.index(address.0)
    }

    /// Of its fullest scope.
    pub fn used(&self) -> usize {
        self.taken.values().map(UnitSet::count).max().unwrap_or(0)
    }

    /// Takes or frees an address, and returns whether it is one of the pool's units.
    pub fn edit(&mut self, edit: Edit, address: Address, scope: &Scope) -> bool {
        let Some(unit) = self.unit(address) else { return false };
        let space = scope::project(scope, &self.unique_within).unwrap_or_default();
        let units = self.taken.entry(space.clone()).or_default();
        units.edit(edit, unit);
        if units.count() == 0 {
            self.taken.remove(&space);
        }
        if self.layout.as_ref().is_some_and(|layout| layout.is_reserved(unit)) {
            self.reserved_but_taken.edit(edit, &unit);
        }
        true
    }
}

/// The fault to report if a class, or a parent of it, exists but cannot be read.
pub fn unreadable_ancestor(objects: &Objects, declared: &BTreeMap<&str, Shape>, class: &str) -> Option<State> {
    // Parents may form a cycle.
    let mut chain =
        std::iter::successors(Some(class), |name| declared.get(name)?.parent.as_deref()).take(declared.len() + 1);
    chain.find(|name| objects.classes.is_unreadable(name)).map(unreadable_class)
}

pub fn unreadable_class(name: &str) -> State {
    State::no(Reason::Unreadable, format!("berth cannot read the IPClass {name}; its Events say why"))
}
