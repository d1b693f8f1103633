//! The cache at the moment of one plan, with the lookups that its parts share.

use std::collections::{BTreeMap, BTreeSet};

use berth_api::{
    crd::{DEFAULT_CLASS, IPAllocation, IPClaim, IPClass},
    objects::MetadataExt,
    watch::Name,
};
use berth_ipam::{
    class::{self, Shape},
    scope::Scope,
};
use berth_proto::{condition::State, net::Family, reason::Reason};
use jiff::Timestamp;

use super::pool_state::{self, PoolState};
use crate::cache::{
    Contents, Index, Objects, Observed, Releases,
    facts::{NodeFacts, PodFacts},
};

/// A pod that uses a claim.
#[derive(Clone, Copy)]
pub struct User<'a> {
    pub pod: &'a PodFacts,
    /// Whether the claim stands behind the pod's IPAMClaim.
    pub is_indirect: bool,
}

pub struct Snapshot<'a> {
    pub objects: &'a Objects,
    pub index: &'a Index,
    pub releases: &'a Releases,
    pub observed: &'a Observed,
    pub now: Timestamp,
    /// Oldest first.
    pub pools: Vec<PoolState<'a>>,
    /// Each pool's position in `pools`.
    positions: BTreeMap<&'a str, usize>,
}

impl<'a> Snapshot<'a> {
    pub fn new(contents @ Contents { objects, index, releases, observed, .. }: Contents<'a>, now: Timestamp) -> Self {
        let pools = pool_state::of_all(contents);
        let positions = pools.iter().enumerate().map(|(at, pool)| (pool.name(), at)).collect();
        Self { objects, index, releases, observed, now, pools, positions }
    }

    pub fn shape(&self, class: &str) -> Result<Shape, State> {
        self.index.shapes.get(class).cloned().unwrap_or_else(|| class::resolve(class, &BTreeMap::new()))
    }

    /// The pods that have not ended and that name this claim, or would have it generated.
    pub fn users(&self, namespace: &str, claim: &str) -> Vec<User<'a>> {
        let user = |(pod, is_indirect): &(String, bool)| {
            Some(User { pod: self.objects.pod(namespace, pod)?, is_indirect: *is_indirect })
        };
        self.index.users.get(&Name::new(namespace, claim)).iter().filter_map(user).collect()
    }

    pub fn users_of(&self, claim: &IPClaim) -> Vec<User<'a>> {
        self.users(claim.metadata.namespace(), claim.metadata.name())
    }

    /// The allocations under a claim's namespace and name, which earlier claims may have left.
    pub fn allocations_of(&self, claim: &IPClaim) -> Vec<&'a IPAllocation> {
        let names = self.index.allocations_by_claim.get(&Name::of(&claim.metadata));
        names.iter().filter_map(|name| self.objects.allocations.named(name)).collect()
    }

    pub fn node_with_uid(&self, uid: &str) -> Option<&'a NodeFacts> {
        self.objects.node(self.index.nodes_by_uid.get(uid).first()?)
    }

    pub fn pool(&self, name: &str) -> Option<&PoolState<'a>> {
        self.pools.get(*self.positions.get(name)?)
    }

    /// The part of a scope that says where a node is: the roles that some node has as a label.
    pub fn node_roles(&self, scope: &Scope) -> Scope {
        let mut scope = scope.clone();
        scope.retain(|role, _| self.index.node_labels.get(role) > 0);
        scope
    }

    /// The roles whose values could matter to a claim of this class.
    pub fn roles(&self, class: &str) -> BTreeSet<String> {
        let Ok(shape) = self.shape(class) else { return BTreeSet::new() };
        let pools = self.pools.iter().filter(|pool| pool.serves(class));
        let scoped: BTreeSet<_> = pools.flat_map(|pool| pool.object.spec.scope.keys()).collect();
        let inherited = shape.parent.iter().flat_map(|parent| self.roles(parent));
        scoped.into_iter().cloned().chain(shape.pool_per).chain(shape.unique_within).chain(inherited).collect()
    }

    /// Of several, the newest wins, as among StorageClasses.
    pub fn newest_class(&self, family: Family, wanted: impl Fn(&IPClass) -> bool) -> Option<&'a IPClass> {
        let classes = self.objects.classes.all().filter(|class| family == class.spec.ip_family.into() && wanted(class));
        classes.max_by_key(|class| &class.metadata.creation_timestamp)
    }

    pub fn default_class(&self, family: Family) -> Option<&'a IPClass> {
        self.newest_class(family, |class| class.metadata.annotation(DEFAULT_CLASS) == Some("true"))
    }
}

pub fn no_default_class(family: &str) -> State {
    let cure =
        format!("annotate an IPClass with {DEFAULT_CLASS}: \"true\", as deploy/examples/default-class.yaml does");
    State::no(Reason::NoDefaultClass, format!("there is no default class for {family}; {cure}"))
}
