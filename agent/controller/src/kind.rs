//! The kinds that the controller watches, and the key of one object.

use std::fmt;

use berth_api::{
    crd::{EgressPolicy, IPAMClaim, IPAllocation, IPClaim, IPClass, IPPool},
    objects::{MetadataExt, Namespace, Node, Pod},
    watch::Name,
};
use k8s_openapi::api::{
    apps::v1::StatefulSet,
    core::v1::ObjectReference,
    networking::v1::{IPAddress, ServiceCIDR},
};
use kube::api::{ApiResource, ObjectMeta};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Class,
    Pool,
    Claim,
    Allocation,
    IpamClaim,
    /// An IPAddress that mirrors an allocation.
    Mirror,
    ServiceCidr,
    Namespace,
    Node,
    Pod,
    StatefulSet,
    EgressPolicy,
}

impl Kind {
    pub const ALL: [Self; 12] = [
        Self::Class,
        Self::Pool,
        Self::Claim,
        Self::Allocation,
        Self::IpamClaim,
        Self::Mirror,
        Self::ServiceCidr,
        Self::Namespace,
        Self::Node,
        Self::Pod,
        Self::StatefulSet,
        Self::EgressPolicy,
    ];

    pub fn resource(self) -> ApiResource {
        match self {
            Self::Class => ApiResource::erase::<IPClass>(&()),
            Self::Pool => ApiResource::erase::<IPPool>(&()),
            Self::Claim => ApiResource::erase::<IPClaim>(&()),
            Self::Allocation => ApiResource::erase::<IPAllocation>(&()),
            Self::IpamClaim => ApiResource::erase::<IPAMClaim>(&()),
            Self::Mirror => ApiResource::erase::<IPAddress>(&()),
            Self::ServiceCidr => ApiResource::erase::<ServiceCIDR>(&()),
            Self::Namespace => ApiResource::erase::<Namespace>(&()),
            Self::Node => ApiResource::erase::<Node>(&()),
            Self::Pod => ApiResource::erase::<Pod>(&()),
            Self::StatefulSet => ApiResource::erase::<StatefulSet>(&()),
            Self::EgressPolicy => ApiResource::erase::<EgressPolicy>(&()),
        }
    }

    /// `namespace` is empty for a kind that has none.
    pub fn key(self, namespace: &str, name: &str) -> Key {
        Key { kind: self, name: Name::new(namespace, name) }
    }

    pub fn key_of(self, object: &ObjectMeta) -> Key {
        self.key(object.namespace(), object.name())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub kind: Kind,
    pub name: Name,
}

impl Key {
    /// How an Event refers to the object.
    pub fn reference(&self, uid: &str) -> ObjectReference {
        let (ApiResource { api_version, kind, .. }, Name { namespace, name }) =
            (self.kind.resource(), self.name.clone());
        ObjectReference {
            api_version: Some(api_version),
            kind: Some(kind),
            namespace: Some(namespace),
            name: Some(name),
            uid: Some(uid.into()),
            ..ObjectReference::default()
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}", self.kind.resource().kind, self.name)
    }
}
