//! The world, indexed once for one plan.

use std::{
    cell::OnceCell,
    collections::{BTreeMap, BTreeSet},
};

use berth_api::{
    crd::{DEFAULT_CLASS, IPAllocation, IPClaim, IPClass},
    names,
};
use berth_ipam::{
    class::{self, Shape},
    scope::Scope,
};
use berth_proto::{condition::State, net::Family, reason::Reason};
use jiff::Timestamp;

use super::stock::{self, Stock};
use crate::{
    facts::{NodeFacts, PodFacts},
    step::Meta,
    world::World,
};

/// A pod that uses a claim.
#[derive(Clone, Copy)]
pub struct User<'a> {
    pub pod: &'a PodFacts,
    /// Whether the claim stands behind the pod's IPAMClaim.
    pub is_indirect: bool,
}

pub struct View<'a> {
    pub world: &'a World,
    pub now: Timestamp,
    declared: BTreeMap<&'a str, Shape>,
    /// Oldest first.
    pub stocks: Vec<Stock<'a>>,
    /// By the namespace and name of the claim.
    users: BTreeMap<&'a str, BTreeMap<String, Vec<User<'a>>>>,
    allocations: BTreeMap<(&'a str, &'a str), Vec<&'a IPAllocation>>,
    /// By UID.
    nodes: BTreeMap<&'a str, &'a NodeFacts>,
    /// The keys of all nodes' labels.
    labels: OnceCell<BTreeSet<&'a str>>,
    /// Each pool's place among the stocks.
    positions: BTreeMap<&'a str, usize>,
}

impl<'a> View<'a> {
    pub fn new(world: &'a World, now: Timestamp) -> Self {
        let declared = world.classes.entries().map(|(name, class)| (name, declared(class))).collect();
        let (users, allocations, labels) = Default::default();
        let stocks = stock::survey(world, &declared);
        let positions = stocks.iter().enumerate().map(|(at, stock)| (stock.name(), at)).collect();
        let nodes = world.nodes.all().map(|node| (node.uid.as_str(), node)).collect();
        let mut view = Self { world, now, stocks, declared, users, allocations, nodes, labels, positions };
        for pod in world.pods.all().filter(|pod| !pod.is_finished) {
            let direct = pod.wants.claim_names(&pod.identity).into_iter().map(|name| (name, false));
            let backing = |claim| Family::BOTH.map(|family| (names::backing_claim(claim, family), true));
            for (name, is_indirect) in direct.chain(pod.wants.ipam_claim.as_deref().into_iter().flat_map(backing)) {
                view.users.entry(&pod.namespace).or_default().entry(name).or_default().push(User { pod, is_indirect });
            }
        }
        for allocation in world.allocations.all() {
            if let Some(claim) = &allocation.spec.claim {
                view.allocations.entry((&claim.namespace, &claim.name)).or_default().push(allocation);
            }
        }
        view
    }

    pub fn shape(&self, class: &str) -> Result<Shape, State> {
        class::resolve(class, &self.declared)
    }

    /// The pods that have not finished and that name this claim, or would have it made.
    pub fn users(&self, namespace: &str, claim: &str) -> &[User<'a>] {
        self.users.get(namespace).and_then(|claims| claims.get(claim)).map_or(&[], Vec::as_slice)
    }

    pub fn users_of(&self, claim: &IPClaim) -> &[User<'a>] {
        self.users(claim.metadata.namespace(), claim.metadata.name())
    }

    /// The allocations under a claim's namespace and name, which earlier claims may have left.
    pub fn allocations_of(&self, claim: &'a IPClaim) -> &[&'a IPAllocation] {
        self.allocations.get(&(claim.metadata.namespace(), claim.metadata.name())).map_or(&[], Vec::as_slice)
    }

    pub fn node_with_uid(&self, uid: &str) -> Option<&'a NodeFacts> {
        self.nodes.get(uid).copied()
    }

    pub fn stock(&self, pool: &str) -> Option<&Stock<'a>> {
        self.stocks.get(*self.positions.get(pool)?)
    }

    /// The part of a scope that says where a node is: the roles that some node has as a label.
    pub fn of_nodes(&self, scope: &Scope) -> Scope {
        let keys = || self.world.nodes.all().flat_map(|node| node.labels.keys().map(String::as_str)).collect();
        let mut scope = scope.clone();
        scope.retain(|role, _| self.labels.get_or_init(keys).contains(role.as_str()));
        scope
    }

    /// The roles whose values could matter to a claim of this class.
    pub fn roles(&self, class: &str) -> BTreeSet<String> {
        let Ok(shape) = self.shape(class) else { return BTreeSet::new() };
        let pools = self.stocks.iter().filter(|stock| stock.classes.contains(&class));
        let scoped: BTreeSet<_> = pools.flat_map(|stock| stock.pool.spec.scope.keys()).collect();
        let inherited = shape.parent.iter().flat_map(|parent| self.roles(parent));
        scoped.into_iter().cloned().chain(shape.pool_per).chain(shape.unique_within).chain(inherited).collect()
    }

    /// Of several, the newest wins, as among StorageClasses.
    pub fn newest_class(&self, family: Family, wanted: impl Fn(&IPClass) -> bool) -> Option<&'a IPClass> {
        let classes = self.world.classes.all().filter(|class| family == class.spec.ip_family.into() && wanted(class));
        classes.max_by_key(|class| &class.metadata.creation_timestamp)
    }

    pub fn default_class(&self, family: Family) -> Option<&'a IPClass> {
        self.newest_class(family, |class| {
            class.metadata.annotations.as_ref().and_then(|all| all.get(DEFAULT_CLASS)).is_some_and(|it| it == "true")
        })
    }
}

pub fn no_default_class(family: &str) -> State {
    let cure =
        format!("annotate an IPClass with {DEFAULT_CLASS}: \"true\", as deploy/examples/default-class.yaml does");
    State::no(Reason::NoDefaultClass, format!("there is no default class for {family}; {cure}"))
}

fn declared(IPClass { spec, .. }: &IPClass) -> Shape {
    let family = Family::from(spec.ip_family);
    Shape {
        family,
        length: spec.prefix_length.unwrap_or(family.pick(32, 128)),
        parent: spec.parent_class_name.clone(),
        pool_per: spec.pool_per.iter().cloned().collect(),
        unique_within: spec.unique_within.iter().cloned().collect(),
    }
}
