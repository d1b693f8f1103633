//! One write to the API, with what must be true for it to be safe.

use std::fmt;

use berth_api::crd::FINALIZER;
use berth_proto::reason::Reason;
use kube::api::{ApiResource, GroupVersionKind, ObjectMeta};
use serde::Serialize;
use serde_json::{Value, json};

use crate::facts::NodeFacts;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Class,
    Pool,
    Claim,
    Allocation,
    IpamClaim,
    Mirror,
    ServiceRange,
    Namespace,
    Node,
    Pod,
    StatefulSet,
}

impl Kind {
    pub const ALL: [Self; 11] = [
        Self::Class,
        Self::Pool,
        Self::Claim,
        Self::Allocation,
        Self::IpamClaim,
        Self::Mirror,
        Self::ServiceRange,
        Self::Namespace,
        Self::Node,
        Self::Pod,
        Self::StatefulSet,
    ];

    pub fn resource(self) -> ApiResource {
        let (group, version, kind, plural) = match self {
            Self::Class => ("berth.dev", "v1alpha1", "IPClass", "ipclasses"),
            Self::Pool => ("berth.dev", "v1alpha1", "IPPool", "ippools"),
            Self::Claim => ("berth.dev", "v1alpha1", "IPClaim", "ipclaims"),
            Self::Allocation => ("berth.dev", "v1alpha1", "IPAllocation", "ipallocations"),
            Self::IpamClaim => ("k8s.cni.cncf.io", "v1alpha1", "IPAMClaim", "ipamclaims"),
            Self::Mirror => ("networking.k8s.io", "v1", "IPAddress", "ipaddresses"),
            Self::ServiceRange => ("networking.k8s.io", "v1", "ServiceCIDR", "servicecidrs"),
            Self::Namespace => ("", "v1", "Namespace", "namespaces"),
            Self::Node => ("", "v1", "Node", "nodes"),
            Self::Pod => ("", "v1", "Pod", "pods"),
            Self::StatefulSet => ("apps", "v1", "StatefulSet", "statefulsets"),
        };
        ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, version, kind), plural)
    }

    /// `namespace` is empty for a kind that has none.
    pub fn key(self, namespace: &str, name: &str) -> Key {
        Key { kind: self, namespace: namespace.into(), name: name.into() }
    }

    pub fn key_of(self, object: &ObjectMeta) -> Key {
        self.key(object.namespace(), object.name())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub kind: Kind,
    pub namespace: String,
    pub name: String,
}

/// The parts of metadata that a stored object always has.
pub trait Meta {
    fn name(&self) -> &str;
    fn namespace(&self) -> &str;
    fn uid(&self) -> &str;
    fn is_deleting(&self) -> bool;
    fn is_protected(&self) -> bool;
}

impl Meta for ObjectMeta {
    fn name(&self) -> &str {
        self.name.as_deref().unwrap_or_default()
    }

    fn namespace(&self) -> &str {
        self.namespace.as_deref().unwrap_or_default()
    }

    fn uid(&self) -> &str {
        self.uid.as_deref().unwrap_or_default()
    }

    fn is_deleting(&self) -> bool {
        self.deletion_timestamp.is_some()
    }

    fn is_protected(&self) -> bool {
        self.finalizers.iter().flatten().any(|name| name == FINALIZER)
    }
}

#[derive(Clone, Debug)]
pub enum Write {
    Create(Value),
    /// A JSON merge patch.
    Patch(Value),
    /// The whole object, of which the API server takes the status.
    Status(Value),
    Delete {
        uid: String,
    },
}

/// What a fresh read of another object must show before a write is sent.
#[derive(Clone, Debug)]
pub enum Expect {
    Absent,
    /// No object has this UID.
    Gone(String),
    Exists(String),
    /// It exists and is not being deleted.
    Live(String),
    Generation(i64),
    OutOfService,
}

impl Expect {
    /// `object` is null if there is none.
    pub fn is_met_by(&self, object: &Value) -> bool {
        let metadata = &object["metadata"];
        match self {
            Self::Absent => object.is_null(),
            Self::Gone(uid) => metadata["uid"] != **uid,
            Self::Exists(uid) => metadata["uid"] == **uid,
            Self::Live(uid) => metadata["uid"] == **uid && metadata["deletionTimestamp"].is_null(),
            Self::Generation(generation) => metadata["generation"] == *generation,
            Self::OutOfService => NodeFacts::is_tainted(object),
        }
    }
}

/// An Event, raised once its step has succeeded.
#[derive(Clone, Debug)]
pub struct Warning {
    pub about: Key,
    pub uid: String,
    pub reason: Reason,
    pub message: String,
}

#[derive(Clone, Debug)]
pub struct Step {
    pub key: Key,
    /// The version that the write compares. A creation has none.
    pub version: Option<String>,
    pub write: Write,
    pub guard: Option<(Key, Expect)>,
    pub warnings: Vec<Warning>,
}

impl Step {
    fn new(kind: Kind, object: &ObjectMeta, write: Write) -> Self {
        let (key, version) = (kind.key_of(object), object.resource_version.clone());
        Self { key, version, write, guard: None, warnings: Vec::new() }
    }

    /// `rest` holds the object's other fields.
    fn whole(kind: Kind, metadata: impl Serialize, mut rest: Value) -> Value {
        let resource = kind.resource();
        rest["apiVersion"] = resource.api_version.into();
        rest["kind"] = resource.kind.into();
        rest["metadata"] = json!(metadata);
        rest
    }

    pub fn create(kind: Kind, metadata: &ObjectMeta, spec: impl Serialize) -> Self {
        Self::new(kind, metadata, Write::Create(Self::whole(kind, metadata, json!({"spec": spec}))))
    }

    pub fn patch(kind: Kind, object: &ObjectMeta, mut patch: Value) -> Self {
        patch["metadata"]["resourceVersion"] = json!(object.resource_version);
        Self::new(kind, object, Write::Patch(patch))
    }

    pub fn status(kind: Kind, object: &ObjectMeta, status: impl Serialize) -> Self {
        let metadata =
            json!({"name": object.name, "namespace": object.namespace, "resourceVersion": object.resource_version});
        Self::new(kind, object, Write::Status(Self::whole(kind, metadata, json!({"status": status}))))
    }

    pub fn delete(kind: Kind, object: &ObjectMeta) -> Self {
        Self::new(kind, object, Write::Delete { uid: object.uid().into() })
    }

    /// Adds or removes berth's finalizer.
    pub fn protect(kind: Kind, object: &ObjectMeta, is_wanted: bool) -> Self {
        let others = object.finalizers.iter().flatten().map(String::as_str).filter(|name| *name != FINALIZER);
        let finalizers: Vec<_> = others.chain(is_wanted.then_some(FINALIZER)).collect();
        Self::patch(kind, object, json!({"metadata": {"finalizers": finalizers}}))
    }

    pub fn only_if(self, key: Key, expect: Expect) -> Self {
        Self { guard: Some((key, expect)), ..self }
    }

    pub fn warn(mut self, about: Key, uid: &str, reason: Reason, message: &str) -> Self {
        self.warnings.push(Warning { about, uid: uid.into(), reason, message: message.into() });
        self
    }

    pub fn verb(&self) -> &'static str {
        match self.write {
            Write::Create(_) => "create",
            Write::Patch(_) => "patch",
            Write::Status(_) => "write the status of",
            Write::Delete { .. } => "delete",
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Key { kind, namespace, name } = &self.key;
        let slash = if namespace.is_empty() { "" } else { "/" };
        write!(formatter, "{} {} {namespace}{slash}{name}", self.verb(), kind.resource().kind)
    }
}
