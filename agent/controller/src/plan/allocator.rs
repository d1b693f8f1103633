//! Finds a free address or prefix for a class in a scope, carving a pool where the class says so.

use std::collections::{BTreeMap, BTreeSet};

use berth_api::{
    crd::{Address, FINALIZER, IPAllocationSpec, IPClaimSpec, IPPool, IPPoolSpec, Purpose},
    objects::MetadataExt,
};
use berth_ipam::{
    class::Shape,
    scope::{self, Scope},
};
use berth_proto::{condition::State, list, names::fit, reason::Reason};
use ipnet::IpNet;
use kube::{Resource, api::ObjectMeta};

use super::{
    classes::closed_pools,
    pool_state::{PoolState, describe},
    pools::create_allocation,
    snapshot::Snapshot,
};
use crate::{
    kind::Kind,
    write::{PlannedWrite, Precondition},
};

/// Why a claim gets no allocation now.
#[derive(Clone)]
pub enum Obstacle {
    /// A pool is on its way. The write, if any, brings it nearer.
    Wait(Option<Box<PlannedWrite>>),
    Refused(State),
}

impl From<State> for Obstacle {
    fn from(state: State) -> Self {
        Self::Refused(state)
    }
}

/// A class's pools, sorted so that each of many waiting claims finds its own without a scan.
struct ClassPools<'a> {
    /// Their positions in the snapshot.
    by_scope: BTreeMap<&'a Scope, Vec<usize>>,
    role_sets: BTreeSet<Vec<&'a String>>,
    /// The end of a refusal's message.
    closed: String,
}

impl<'a> ClassPools<'a> {
    fn new(snapshot: &'a Snapshot<'a>, class: &str) -> Self {
        let mut by_scope = BTreeMap::<_, Vec<_>>::new();
        for (at, pool) in snapshot.pools.iter().enumerate().filter(|(_, pool)| pool.serves(class)) {
            by_scope.entry(&pool.object.spec.scope).or_default().push(at);
        }
        let role_sets = by_scope.keys().map(|scope| scope.keys().collect()).collect();
        Self { by_scope, role_sets, closed: closed_pools(snapshot, class) }
    }

    /// Oldest first.
    fn serving(&self, known: &Scope) -> BTreeSet<usize> {
        let scopes = self.role_sets.iter().filter_map(|roles| scope::project(known, roles.iter().copied()).ok());
        scopes.filter_map(|scope| self.by_scope.get(&scope)).flatten().copied().collect()
    }
}

pub struct Allocator<'a> {
    snapshot: &'a Snapshot<'a>,
    /// The units that this plan has given out, by pool and scope of uniqueness.
    taken: BTreeMap<(String, Scope), BTreeSet<u128>>,
    given: Vec<IPAllocationSpec>,
    /// The pools that claims are waiting to have carved.
    carving: BTreeSet<String>,
    /// By class.
    class_pools: BTreeMap<String, ClassPools<'a>>,
}

impl<'a> Allocator<'a> {
    pub fn new(snapshot: &'a Snapshot<'a>) -> Self {
        let (taken, given, carving, class_pools) = Default::default();
        Self { snapshot, taken, given, carving, class_pools }
    }

    /// How many allocations it has given out.
    pub fn count(&self) -> usize {
        self.given.len()
    }

    /// Takes back all but the first `count`.
    pub fn roll_back(&mut self, count: usize) {
        for spec in self.given.split_off(count) {
            let index =
                self.snapshot.pool(&spec.pool).and_then(|pool| pool.usage.layout.as_ref()?.index(spec.address.0));
            if let (Some(index), Some(taken)) = (index, self.taken.get_mut(&(spec.pool.clone(), spec.space()))) {
                taken.remove(&index);
            }
        }
    }

    /// Whether these claims, each with its class, would all be served in `domain`, at once or when a pool is ready.
    pub fn could_serve<'c>(
        &mut self,
        mut claims: impl Iterator<Item = (&'c str, &'c IPClaimSpec)>,
        domain: &Scope,
    ) -> bool {
        let (count, carving) = (self.count(), self.carving.clone());
        let is_refused = claims.any(|(class, spec)| {
            let known = domain.clone().into_iter().chain(spec.scope.clone()).collect();
            matches!(self.allocate(class, &known, spec.address), Err(Obstacle::Refused(_)))
        });
        self.roll_back(count);
        self.carving = carving;
        !is_refused
    }

    /// `known` is the claim's scope over its node's labels. The result's scope holds the roles that mattered.
    pub fn allocate(
        &mut self,
        class: &str,
        known: &Scope,
        wanted: Option<Address>,
    ) -> Result<IPAllocationSpec, Obstacle> {
        let (snapshot, shape) = (self.snapshot, self.snapshot.shape(class)?);
        let need = |roles| {
            let why = |role| {
                format!(
                    "the class {class} needs a value for the scope key {role} in spec.scope, or as a label of the \
                     pod's node"
                )
            };
            scope::project(known, roles).map_err(|role| State::no(Reason::MissingRole, why(role)))
        };
        let (space, pool_scope) = (need(&shape.unique_within)?, need(&shape.pool_per)?);
        let what = describe(shape.family, shape.length);
        if let Some(wanted) = wanted.filter(|it| it.family() != shape.family || it.0.prefix_len() != shape.length) {
            return Err(State::no(
                Reason::AddressInvalid,
                format!("{wanted} does not fit the class {class}, which gives each claim one {what}"),
            )
            .into());
        }
        let serving =
            self.class_pools.entry(class.into()).or_insert_with(|| ClassPools::new(snapshot, class)).serving(known);
        let holds = |pool: &&PoolState| wanted.is_none_or(|wanted| pool.object.spec.cidr.0.contains(&wanted.0));
        let pools: Vec<_> = serving.into_iter().map(|at| &snapshot.pools[at]).filter(holds).collect();
        let open: Vec<_> = pools.iter().filter(|pool| pool.state.holds).collect();
        for pool in &open {
            if let Some(address) = self.take(pool, &space, wanted)? {
                let spec = IPAllocationSpec {
                    address,
                    pool: pool.name().into(),
                    class_name: Some(class.into()),
                    scope: pool.object.spec.scope.clone().into_iter().chain(space).collect(),
                    unique_within: pool.usage.unique_within.clone(),
                    ..IPAllocationSpec::default()
                };
                self.given.push(spec.clone());
                return Ok(spec);
            }
        }
        if pools.iter().any(|pool| [Reason::Preparing, Reason::CarveLost].contains(&pool.state.reason)) {
            return Err(Obstacle::Wait(None));
        }
        let carved = fit(format!("{class}-{}", scope::fingerprint(&pool_scope)));
        if shape.parent.is_some() && snapshot.objects.pools.named(&carved).is_none() {
            return Err(self.carve(class, &shape, carved, known, wanted).unwrap_or_else(|obstacle| obstacle));
        }
        let within = if space.is_empty() { String::new() } else { format!(" for {}", scope::show(&space)) };
        let closed = &self.class_pools[class].closed;
        let full = list(open.iter().take(8).map(|pool| format!("{} ({})", pool.name(), pool.object.spec.cidr)));
        Err(Obstacle::Refused(match wanted {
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
    fn take(&mut self, pool: &PoolState, space: &Scope, wanted: Option<Address>) -> Result<Option<Address>, State> {
        let Some(layout) = &pool.usage.layout else { return Ok(None) };
        let given = self.taken.entry((pool.name().into(), space.clone())).or_default();
        let first_free = |mut unit| loop {
            unit = pool.usage.taken.get(space).map_or(unit, |taken| taken.first_free(unit));
            if !given.contains(&unit) && !pool.usage.unreadable.contains(&unit) && !pool.withheld.contains_key(&unit) {
                return unit;
            }
            unit += 1;
        };
        let index = match wanted {
            Some(wanted) => layout.index(wanted.0),
            None => {
                let released = self.snapshot.releases.of(pool.object).iter();
                layout.next_by(first_free, &released.filter_map(|address| layout.index(address.0)).collect::<Vec<_>>())
            }
        };
        let Some(index) = index else { return Ok(None) };
        let address = Address(layout.unit(index));
        if !layout.is_reserved(index) && first_free(index) == index {
            given.insert(index);
            return Ok(Some(address));
        }
        if let Some((needed, role)) = pool.withheld.get(&index) {
            let why = format!("the pool {} does not give out {needed}, which is {}", pool.name(), role.describe());
            return Err(State::no(Reason::AddressTaken, why));
        }
        let (scope, unique_within) = (space.clone(), pool.usage.unique_within.clone());
        let lock = IPAllocationSpec { address, scope, unique_within, ..IPAllocationSpec::default() }.lock_name();
        let owner = self.snapshot.objects.allocations.named(&lock).map(|allocation| allocation.spec.owner());
        let other = if layout.is_reserved(index) { "a reservation" } else { "another claim" };
        let why = format!("{address} in the pool {} belongs to {}", pool.name(), owner.as_deref().unwrap_or(other));
        Err(State::no(Reason::AddressTaken, why))
    }

    /// First the prefix is allocated from the parent class. Then the pool's name decides between competing prefixes.
    fn carve(
        &mut self,
        class: &str,
        shape: &Shape,
        name: String,
        known: &Scope,
        wanted: Option<Address>,
    ) -> Result<Obstacle, Obstacle> {
        if self.carving.contains(&name) {
            return Ok(Obstacle::Wait(None));
        }
        let carve = self.snapshot.index.allocations_by_carved_pool.get(&name).first();
        let write = match carve.and_then(|name| self.snapshot.objects.allocations.named(name)) {
            Some(carve) => {
                let metadata = ObjectMeta {
                    name: Some(name.clone()),
                    finalizers: Some(vec![FINALIZER.into()]),
                    owner_references: Some(carve.owner_ref(&()).into_iter().collect()),
                    ..ObjectMeta::default()
                };
                let (cidr, scope) = (carve.spec.address, carve.spec.scope.clone());
                let spec = IPPoolSpec { cidr, scope, class_names: vec![class.into()], ..IPPoolSpec::default() };
                PlannedWrite::create(Kind::Pool, &IPPool { metadata, spec, status: None }).only_if(
                    Kind::Allocation.key_of(&carve.metadata),
                    Precondition::Exists(carve.metadata.uid().into()),
                )
            }
            None => {
                let parent = shape.parent.as_deref().unwrap_or_default();
                let length = self.snapshot.shape(parent)?.length;
                let around = wanted.and_then(|it| IpNet::new(it.0.addr(), length).ok()).map(|it| Address(it.trunc()));
                let mut spec = self.allocate(parent, known, around)?;
                spec.scope.extend(scope::project(known, &shape.pool_per).unwrap_or_default());
                (spec.purpose, spec.carved_pool) = (Purpose::PoolCarve, Some(name.clone()));
                create_allocation(&spec)
            }
        };
        self.carving.insert(name);
        Ok(Obstacle::Wait(Some(Box::new(write))))
    }
}
