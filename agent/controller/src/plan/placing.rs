//! Finds a free address or prefix for a class in a scope, carving a pool where the class says so.

use std::collections::{BTreeMap, BTreeSet};

use berth_api::crd::{Address, FINALIZER, IPAllocation, IPAllocationSpec, IPClaimSpec, IPPoolSpec, Purpose};
use berth_ipam::{
    class::Shape,
    scope::{self, Scope},
};
use berth_proto::{condition::State, list, names::fit, reason::Reason};
use ipnet::IpNet;
use kube::{Resource, api::ObjectMeta};

use super::{
    classes::closed_pools,
    pools::create_allocation,
    stock::{Stock, describe},
    view::View,
};
use crate::step::{Expect, Kind, Meta, Step};

#[derive(Clone)]
pub enum Miss {
    /// A pool is on its way. The step, if any, brings it nearer.
    Wait(Option<Box<Step>>),
    Refused(State),
}

impl From<State> for Miss {
    fn from(state: State) -> Self {
        Self::Refused(state)
    }
}

/// A class's pools, sorted so that each of many waiting claims finds its own without a scan.
struct Shelf<'a> {
    /// Their places among the stocks.
    by_scope: BTreeMap<&'a Scope, Vec<usize>>,
    role_sets: BTreeSet<Vec<&'a String>>,
    /// The end of a refusal's message.
    closed: String,
}

impl<'a> Shelf<'a> {
    fn new(view: &'a View<'a>, class: &str) -> Self {
        let mut by_scope = BTreeMap::<_, Vec<_>>::new();
        for (at, stock) in view.stocks.iter().enumerate().filter(|(_, stock)| stock.classes.contains(&class)) {
            by_scope.entry(&stock.pool.spec.scope).or_default().push(at);
        }
        let role_sets = by_scope.keys().map(|scope| scope.keys().collect()).collect();
        Self { by_scope, role_sets, closed: closed_pools(view, class) }
    }

    /// Oldest first.
    fn serving(&self, known: &Scope) -> BTreeSet<usize> {
        let scopes = self.role_sets.iter().filter_map(|roles| scope::project(known, roles.iter().copied()).ok());
        scopes.filter_map(|scope| self.by_scope.get(&scope)).flatten().copied().collect()
    }
}

pub struct Placer<'a> {
    view: &'a View<'a>,
    /// Each pool's taken units in one scope of uniqueness, with those that this plan has given out.
    taken: BTreeMap<(String, Scope), BTreeSet<u128>>,
    given: Vec<IPAllocationSpec>,
    /// The pools that claims are waiting to have carved.
    carving: BTreeSet<String>,
    /// The allocations made for carved pools, by the pool's name.
    carves: BTreeMap<&'a str, &'a IPAllocation>,
    /// By class.
    shelves: BTreeMap<String, Shelf<'a>>,
}

impl<'a> Placer<'a> {
    pub fn new(view: &'a View<'a>) -> Self {
        let (taken, given, carving, shelves) = Default::default();
        let mut carves = BTreeMap::new();
        for (pool, allocation) in
            view.world.allocations.all().filter_map(|it| Some((it.spec.carved_pool.as_deref()?, it)))
        {
            carves.entry(pool).or_insert(allocation);
        }
        Self { view, taken, given, carving, carves, shelves }
    }

    /// How many allocations it has given out.
    pub fn count(&self) -> usize {
        self.given.len()
    }

    /// Takes back all but the first `count`.
    pub fn roll_back(&mut self, count: usize) {
        for spec in self.given.split_off(count) {
            let index = self.view.stock(&spec.pool).and_then(|stock| stock.layout.as_ref()?.index(spec.address.0));
            if let (Some(index), Some(taken)) = (index, self.taken.get_mut(&(spec.pool.clone(), spec.space()))) {
                taken.remove(&index);
            }
        }
    }

    /// Whether these claims, each with its class, would all be served in `place`, at once or when a pool is ready.
    pub fn could_serve<'c>(
        &mut self,
        mut claims: impl Iterator<Item = (&'c str, &'c IPClaimSpec)>,
        place: &Scope,
    ) -> bool {
        let (count, carving) = (self.count(), self.carving.clone());
        let is_refused = claims.any(|(class, spec)| {
            let known = place.clone().into_iter().chain(spec.scope.clone()).collect();
            matches!(self.place(class, &known, spec.address), Err(Miss::Refused(_)))
        });
        self.roll_back(count);
        self.carving = carving;
        !is_refused
    }

    /// `known` is all that is known of the claimant's place. The result's scope holds the roles that mattered.
    pub fn place(&mut self, class: &str, known: &Scope, wanted: Option<Address>) -> Result<IPAllocationSpec, Miss> {
        let (view, shape) = (self.view, self.view.shape(class)?);
        let need = |roles| {
            let why = |role| {
                format!(
                    "the class {class} needs a value for the role {role} in spec.scope, or as a label of the pod's node"
                )
            };
            scope::project(known, roles).map_err(|role| State::no(Reason::MissingRole, why(role)))
        };
        let (space, pool_scope) = (need(&shape.unique_within)?, need(&shape.pool_per)?);
        let what = describe(shape.family, shape.length);
        if let Some(wanted) = wanted.filter(|it| it.family() != shape.family || it.0.prefix_len() != shape.length) {
            return Err(State::no(
                Reason::AddressInvalid,
                format!("{wanted} is no {what}, as the class {class} gives"),
            )
            .into());
        }
        let serving = self.shelves.entry(class.into()).or_insert_with(|| Shelf::new(view, class)).serving(known);
        let holds = |stock: &&Stock| wanted.is_none_or(|wanted| stock.pool.spec.cidr.0.contains(&wanted.0));
        let pools: Vec<_> = serving.into_iter().map(|at| &view.stocks[at]).filter(holds).collect();
        let open: Vec<_> = pools.iter().filter(|stock| stock.state.holds).collect();
        for stock in &open {
            if let Some(address) = self.take(stock, &space, wanted)? {
                let spec = IPAllocationSpec {
                    address,
                    pool: stock.name().into(),
                    class_name: Some(class.into()),
                    scope: stock.pool.spec.scope.clone().into_iter().chain(space).collect(),
                    unique_within: stock.unique_within.clone(),
                    ..IPAllocationSpec::default()
                };
                self.given.push(spec.clone());
                return Ok(spec);
            }
        }
        if pools.iter().any(|stock| [Reason::Preparing, Reason::CarveLost].contains(&stock.state.reason)) {
            return Err(Miss::Wait(None));
        }
        let carved = fit(format!("{class}-{}", scope::fingerprint(&pool_scope)));
        if shape.parent.is_some() && view.world.pools.named(&carved).is_none() {
            return Err(self.carve(class, &shape, carved, known, wanted).unwrap_or_else(|miss| miss));
        }
        let within = if space.is_empty() { String::new() } else { format!(" for {}", scope::show(&space)) };
        let closed = &self.shelves[class].closed;
        let full = list(open.iter().take(8).map(|stock| format!("{} ({})", stock.name(), stock.pool.spec.cidr)));
        Err(Miss::Refused(match wanted {
            Some(wanted) => State::no(
                Reason::AddressOutsidePools,
                format!("{wanted} is in no pool that serves the class {class} in this scope{closed}"),
            ),
            None if open.is_empty() => State::no(
                Reason::NoPool,
                format!(
                    "no {} pool serves the class {class} in this scope; add an IPPool that names it{closed}",
                    shape.family
                ),
            ),
            None => State::no(
                Reason::PoolExhausted,
                format!("the class {class} has no free {what}{within} in the pool {full}; add an IPPool{closed}"),
            ),
        }))
    }

    /// None if the pool is full.
    fn take(&mut self, stock: &Stock, space: &Scope, wanted: Option<Address>) -> Result<Option<Address>, State> {
        let Some(layout) = &stock.layout else { return Ok(None) };
        let entry = self.taken.entry((stock.name().into(), space.clone()));
        let taken = entry.or_insert_with(|| stock.taken.get(space).cloned().unwrap_or_default());
        let index = match wanted {
            Some(wanted) => layout.index(wanted.0),
            None if stock.taken.get(space).is_some_and(|units| is_full(stock, units)) => None,
            None => {
                let released = self.view.world.released(stock.pool).iter();
                layout.next(taken, &released.filter_map(|address| layout.index(address.0)).collect::<Vec<_>>())
            }
        };
        let Some(index) = index else { return Ok(None) };
        let address = Address(layout.unit(index));
        if !layout.is_reserved(index) && taken.insert(index) {
            return Ok(Some(address));
        }
        let (scope, unique_within) = (space.clone(), stock.unique_within.clone());
        let lock = IPAllocationSpec { address, scope, unique_within, ..IPAllocationSpec::default() }.lock_name();
        let owner = self.view.world.allocations.named(&lock).map(|allocation| allocation.spec.owner());
        let other = if layout.is_reserved(index) { "a reservation" } else { "another claim" };
        let why = format!("{address} in the pool {} belongs to {}", stock.name(), owner.as_deref().unwrap_or(other));
        Err(State::no(Reason::AddressTaken, why))
    }

    /// First the prefix is allocated from the parent class. Then the pool's name decides between rival prefixes.
    fn carve(
        &mut self,
        class: &str,
        shape: &Shape,
        name: String,
        known: &Scope,
        wanted: Option<Address>,
    ) -> Result<Miss, Miss> {
        if self.carving.contains(&name) {
            return Ok(Miss::Wait(None));
        }
        let step = match self.carves.get(name.as_str()) {
            Some(carve) => {
                let metadata = ObjectMeta {
                    name: Some(name.clone()),
                    finalizers: Some(vec![FINALIZER.into()]),
                    owner_references: Some(carve.owner_ref(&()).into_iter().collect()),
                    ..ObjectMeta::default()
                };
                let (cidr, scope) = (carve.spec.address, carve.spec.scope.clone());
                let spec = IPPoolSpec { cidr, scope, class_names: vec![class.into()], ..IPPoolSpec::default() };
                Step::create(Kind::Pool, &metadata, spec)
                    .only_if(Kind::Allocation.key_of(&carve.metadata), Expect::Exists(carve.metadata.uid().into()))
            }
            None => {
                let parent = shape.parent.as_deref().unwrap_or_default();
                let length = self.view.shape(parent)?.length;
                let around = wanted.and_then(|it| IpNet::new(it.0.addr(), length).ok()).map(|it| Address(it.trunc()));
                let mut spec = self.place(parent, known, around)?;
                spec.scope.extend(scope::project(known, &shape.pool_per).unwrap_or_default());
                (spec.purpose, spec.carved_pool) = (Purpose::PoolCarve, Some(name.clone()));
                create_allocation(&spec)
            }
        };
        self.carving.insert(name);
        Ok(Miss::Wait(Some(Box::new(step))))
    }
}

/// Spares a search of the whole pool for each of many waiting claims.
fn is_full(stock: &Stock, taken: &BTreeSet<u128>) -> bool {
    taken.len() as u128 >= stock.capacity() + stock.reserved_but_taken
}
