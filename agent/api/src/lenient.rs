//! Decodes an object without the metadata that berth does not use.
//!
//! The API server accepts times that `ObjectMeta` cannot hold. Anyone who may write an object can put
//! `9999-12-31T23:59:59Z` in its `managedFields`, and a long grace period does the same to a Pod's `deletionTimestamp`.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    fmt,
    marker::PhantomData,
    ops::{Deref, DerefMut},
};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{OwnerReference, Time};
use kube::{Resource, api::ObjectMeta};
use serde::{
    Deserialize, Deserializer, Serialize,
    de::{self, DeserializeSeed, IntoDeserializer, MapAccess, Visitor, value::MapAccessDeserializer},
};
use serde_json::Value;

/// kube's typed API, whose answers are decoded leniently. Its `get_metadata` and `list` are not, so use `get` and
/// [`Watch::list`](crate::watch::Watch::list).
pub type Api<K> = kube::Api<Lenient<K>>;

/// A `K` that is decoded without its `managedFields`. The API server keeps those when a write leaves them out.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(transparent)]
pub struct Lenient<K>(pub K);

/// For `#[serde(deserialize_with)]`.
pub fn metadata<'de, D: Deserializer<'de>>(input: D) -> Result<ObjectMeta, D::Error> {
    Metadata::deserialize(input).map(ObjectMeta::from)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    name: Option<String>,
    namespace: Option<String>,
    uid: Option<String>,
    resource_version: Option<String>,
    generation: Option<i64>,
    creation_timestamp: Option<String>,
    deletion_timestamp: Option<String>,
    labels: Option<BTreeMap<String, String>>,
    annotations: Option<BTreeMap<String, String>>,
    owner_references: Option<Vec<OwnerReference>>,
    finalizers: Option<Vec<String>>,
}

impl From<Metadata> for ObjectMeta {
    fn from(read: Metadata) -> Self {
        let time = |text: String| Time(text.parse().unwrap_or(Timestamp::MAX));
        Self {
            name: read.name,
            namespace: read.namespace,
            uid: read.uid,
            resource_version: read.resource_version,
            generation: read.generation,
            creation_timestamp: read.creation_timestamp.map(time),
            deletion_timestamp: read.deletion_timestamp.map(time),
            labels: read.labels,
            annotations: read.annotations,
            owner_references: read.owner_references,
            finalizers: read.finalizers,
            ..Self::default()
        }
    }
}

impl<'de, K: Resource + Deserialize<'de>> Deserialize<'de> for Lenient<K> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_map(ObjectVisitor(PhantomData))
    }
}

struct ObjectVisitor<K>(PhantomData<K>);

impl<'de, K: Resource + Deserialize<'de>> Visitor<'de> for ObjectVisitor<K> {
    type Value = Lenient<K>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a Kubernetes object")
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
        let mut fields = Fields { map, is_at_metadata: false, metadata: ObjectMeta::default() };
        let mut object = K::deserialize(MapAccessDeserializer::new(&mut fields))?;
        *object.meta_mut() = fields.metadata;
        Ok(Lenient(object))
    }
}

/// Passes an object's fields on, except that it reads the metadata itself and passes on `{}`.
struct Fields<A> {
    map: A,
    is_at_metadata: bool,
    metadata: ObjectMeta,
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Fields<A> {
    type Error = A::Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error> {
        let Some(key) = self.map.next_key::<String>()? else { return Ok(None) };
        self.is_at_metadata = key == "metadata";
        seed.deserialize(key.into_deserializer()).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        if !self.is_at_metadata {
            return self.map.next_value_seed(seed);
        }
        self.metadata = self.map.next_value::<Metadata>()?.into();
        seed.deserialize(Value::Object(serde_json::Map::new())).map_err(de::Error::custom)
    }
}

impl<K> Deref for Lenient<K> {
    type Target = K;

    fn deref(&self) -> &K {
        &self.0
    }
}

impl<K> DerefMut for Lenient<K> {
    fn deref_mut(&mut self) -> &mut K {
        &mut self.0
    }
}

impl<K: Resource> Resource for Lenient<K> {
    type DynamicType = K::DynamicType;
    type Scope = K::Scope;

    fn kind(of: &K::DynamicType) -> Cow<'_, str> {
        K::kind(of)
    }

    fn group(of: &K::DynamicType) -> Cow<'_, str> {
        K::group(of)
    }

    fn version(of: &K::DynamicType) -> Cow<'_, str> {
        K::version(of)
    }

    fn plural(of: &K::DynamicType) -> Cow<'_, str> {
        K::plural(of)
    }

    fn meta(&self) -> &ObjectMeta {
        self.0.meta()
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.0.meta_mut()
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::ConfigMap;
    use serde_json::json;

    use super::*;
    use crate::{crd::IPClaim, objects::Pod};

    #[test]
    fn times_that_are_out_of_range_do_not_matter() {
        let late = "9999-12-31T23:59:59Z";
        let metadata = json!({"name": "a", "managedFields": [{"time": late}], "deletionTimestamp": late});
        let text = json!({"metadata": metadata, "spec": {"className": "c"}, "data": {"k": "v"}}).to_string();
        assert!(serde_json::from_str::<IPClaim>(&text).is_err());
        let Lenient::<IPClaim>(claim) = serde_json::from_str(&text).unwrap();
        let Lenient::<ConfigMap>(map) = serde_json::from_str(&text).unwrap();
        let pod: Pod = serde_json::from_str(&text).unwrap();
        assert_eq!((claim.spec.class_name.unwrap(), &map.data.unwrap()["k"]), ("c".into(), &"v".into()));
        for metadata in [claim.metadata, map.metadata, pod.metadata] {
            assert!(metadata.name.unwrap() == "a" && metadata.deletion_timestamp.is_some());
        }
    }
}
