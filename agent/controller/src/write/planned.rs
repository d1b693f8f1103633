//! One write to the API, with what must be true for it to be safe.

use std::fmt;

use berth_api::{
    crd::FINALIZER,
    events::Warning,
    objects::{MetadataExt, Node},
};
use berth_proto::reason::Reason;
use jiff::Timestamp;
use kube::{Resource, api::ObjectMeta};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::kind::{Key, Kind};

#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    /// The most urgent first.
    pub writes: Vec<PlannedWrite>,
    /// When the plan may change with no event: a retention lease ends, or a taint is old enough to go.
    pub wake: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Operation {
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
#[derive(Clone, Debug, PartialEq)]
pub enum Precondition {
    Absent,
    /// No object has this UID.
    Gone(String),
    Exists(String),
    /// It exists and is not being deleted.
    Live(String),
    Generation(i64),
    OutOfService,
}

impl Precondition {
    /// `json` is None if there is no such object. Only its metadata is read, so the rest of it may be unreadable.
    pub fn is_met_by(&self, json: Option<&str>) -> serde_json::Result<bool> {
        #[derive(Deserialize)]
        struct Object {
            #[serde(deserialize_with = "berth_api::lenient::metadata")]
            metadata: ObjectMeta,
        }
        let Some(json) = json else { return Ok(matches!(self, Self::Absent | Self::Gone(_))) };
        let Object { metadata } = serde_json::from_str(json)?;
        Ok(match self {
            Self::Absent => false,
            Self::Gone(uid) => metadata.uid() != uid,
            Self::Exists(uid) => metadata.uid() == uid,
            Self::Live(uid) => metadata.uid() == uid && !metadata.is_deleting(),
            Self::Generation(generation) => metadata.generation == Some(*generation),
            Self::OutOfService => serde_json::from_str::<Node>(json)?.is_out_of_service(),
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct PlannedWrite {
    pub key: Key,
    /// The version that the write compares. A creation has none.
    pub version: Option<String>,
    pub operation: Operation,
    pub precondition: Option<(Key, Precondition)>,
    /// Raised as Events once the write has succeeded.
    pub warnings: Vec<Warning>,
}

impl PlannedWrite {
    fn new(kind: Kind, object: &ObjectMeta, operation: Operation) -> Self {
        let (key, version) = (kind.key_of(object), object.resource_version.clone());
        Self { key, version, operation, precondition: None, warnings: Vec::new() }
    }

    pub fn create(kind: Kind, object: &(impl Resource + Serialize)) -> Self {
        Self::new(kind, object.meta(), Operation::Create(json!(object)))
    }

    pub fn patch(kind: Kind, object: &ObjectMeta, mut patch: Value) -> Self {
        patch["metadata"]["resourceVersion"] = json!(object.resource_version);
        Self::new(kind, object, Operation::Patch(patch))
    }

    pub fn status(kind: Kind, object: &ObjectMeta, status: impl Serialize) -> Self {
        let metadata =
            json!({"name": object.name, "namespace": object.namespace, "resourceVersion": object.resource_version});
        let resource = kind.resource();
        let body =
            json!({"apiVersion": resource.api_version, "kind": resource.kind, "metadata": metadata, "status": status});
        Self::new(kind, object, Operation::Status(body))
    }

    pub fn delete(kind: Kind, object: &ObjectMeta) -> Self {
        Self::new(kind, object, Operation::Delete { uid: object.uid().into() })
    }

    /// Adds or removes berth's finalizer.
    pub fn set_finalizer(kind: Kind, object: &ObjectMeta, is_wanted: bool) -> Self {
        let others = object.finalizers.iter().flatten().map(String::as_str).filter(|name| *name != FINALIZER);
        let finalizers: Vec<_> = others.chain(is_wanted.then_some(FINALIZER)).collect();
        Self::patch(kind, object, json!({"metadata": {"finalizers": finalizers}}))
    }

    pub fn only_if(self, key: Key, precondition: Precondition) -> Self {
        Self { precondition: Some((key, precondition)), ..self }
    }

    pub fn warn(mut self, about: Key, uid: &str, reason: Reason, message: &str) -> Self {
        self.warnings.push(Warning { about: about.reference(uid), reason, message: message.into() });
        self
    }

    pub fn verb(&self) -> &'static str {
        match self.operation {
            Operation::Create(_) => "create",
            Operation::Patch(_) => "patch",
            Operation::Status(_) => "write the status of",
            Operation::Delete { .. } => "delete",
        }
    }
}

impl fmt::Display for PlannedWrite {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}", self.verb(), self.key)
    }
}
