//! One store for each kind, and what is kept in it.

use berth_api::{
    crd::{EgressPolicy, IPAMClaim, IPAllocation, IPClaim, IPClass, IPPool},
    objects::{MetadataExt, Namespace, Node, Pod},
    watch::Name,
};
use k8s_openapi::api::networking::v1::{IPAddress, ServiceCIDR};
use kube::Resource;
use serde::de::DeserializeOwned;

use super::{
    facts::{CachedNode, CachedPod, Mirror, NamespaceFacts, NodeFacts, PodFacts, ServiceRanges, SetFacts, StatefulSet},
    store::{Store, Versioned},
};
use crate::kind::Kind;

/// What the cache keeps of the objects of one kind.
pub trait Cached: PartialEq + Sized {
    /// The type that the API server's JSON is decoded as.
    type Source: Resource<DynamicType = ()> + DeserializeOwned;
    const KIND: Kind;

    /// None for an object that matters to no plan.
    fn keep(source: Self::Source) -> Option<Versioned<Self>>;
    fn store(objects: &Objects) -> &Store<Self>;
    fn store_mut(objects: &mut Objects) -> &mut Store<Self>;
    fn as_item(&self) -> Item<'_>;
}

/// Each row is `kind, field: kept type = source type, how it is read`.
macro_rules! stores {
    ($($kind:ident, $field:ident: $kept:ty = $source:ty, $read:expr;)*) => {
        #[derive(Default)]
        pub struct Objects {
            $(pub $field: Store<$kept>,)*
        }

        /// What is kept of an object of any kind.
        #[derive(Clone, Copy)]
        #[expect(dead_code, reason = "nothing is indexed or queued by the contents of some kinds")]
        pub enum Item<'a> {
            $($kind(&'a $kept),)*
        }

        impl Objects {
            pub fn for_each(&self, mut each: impl FnMut(&Name, Item<'_>)) {
                $(self.$field.entries().for_each(|(name, item)| each(&name, Item::$kind(item)));)*
            }
        }

        impl Kind {
            /// Runs code that is generic over the kinds for this one.
            pub(crate) fn dispatch<F: ForKind>(self, function: F) -> F::Output {
                match self {
                    $(Self::$kind => function.call::<$kept>(),)*
                }
            }
        }

        $(impl Cached for $kept {
            type Source = $source;
            const KIND: Kind = Kind::$kind;

            fn keep(source: $source) -> Option<Versioned<Self>> {
                let read: fn($source) -> Option<Self> = $read;
                Some((source.meta().version(), read(source)?))
            }

            fn store(objects: &Objects) -> &Store<Self> {
                &objects.$field
            }

            fn store_mut(objects: &mut Objects) -> &mut Store<Self> {
                &mut objects.$field
            }

            fn as_item(&self) -> Item<'_> {
                Item::$kind(self)
            }
        })*
    };
}

stores! {
    Class, classes: IPClass = IPClass, Some;
    Pool, pools: IPPool = IPPool, Some;
    Claim, claims: IPClaim = IPClaim, Some;
    Allocation, allocations: IPAllocation = IPAllocation, Some;
    IpamClaim, ipam_claims: IPAMClaim = IPAMClaim, Some;
    Mirror, mirrors: Mirror = IPAddress, |it| Some(it.into());
    ServiceCidr, service_ranges: ServiceRanges = ServiceCIDR, |it| Some(it.into());
    Namespace, namespaces: NamespaceFacts = Namespace,
        |it| Some(NamespaceFacts { labels: it.metadata.labels.unwrap_or_default() });
    Node, nodes: CachedNode = Node, |it| Some(it.into());
    Pod, pods: CachedPod = Pod, |it| CachedPod::read(&it);
    StatefulSet, sets: SetFacts = StatefulSet, SetFacts::read;
    EgressPolicy, egress_policies: EgressPolicy = EgressPolicy, Some;
}

/// A closure that is generic over the kinds, for [`Kind::dispatch`].
pub trait ForKind {
    type Output;

    fn call<T: Cached + 'static>(self) -> Self::Output;
}

impl Objects {
    pub fn node(&self, name: &str) -> Option<&NodeFacts> {
        self.nodes.named(name).map(|node| &node.facts)
    }

    /// None for an ordinary pod.
    pub fn pod(&self, namespace: &str, name: &str) -> Option<&PodFacts> {
        self.pods.get(namespace, name)?.facts.as_deref()
    }
}
