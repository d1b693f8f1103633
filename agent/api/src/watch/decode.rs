//! Decodes the API server's answers one object at a time, so that an unreadable object costs only itself.

use berth_proto::clip;
use kube::Resource;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;

use super::event::{Name, Unreadable};
use crate::lenient::Lenient;

#[derive(Deserialize)]
pub struct Page<'a> {
    pub metadata: Identity,
    #[serde(borrow)]
    pub items: Option<Vec<&'a RawValue>>,
}

/// One line of a watch.
#[derive(Deserialize)]
pub struct Line<'a> {
    #[serde(rename = "type")]
    pub change: Change,
    #[serde(borrow)]
    pub object: &'a RawValue,
}

#[derive(Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Change {
    Added,
    Modified,
    Deleted,
    Bookmark,
    Error,
}

/// The part of an object's or a list's metadata that the API server writes, and that is therefore always readable.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Identity {
    namespace: String,
    name: String,
    uid: String,
    pub resource_version: String,
    #[serde(rename = "continue")]
    pub next_page: String,
}

impl Identity {
    pub fn of(json: &str) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Object {
            metadata: Identity,
        }
        serde_json::from_str(json).map(|object: Object| object.metadata)
    }

    pub fn name(&self) -> Name {
        Name::new(&self.namespace, &self.name)
    }

    pub fn version(&self) -> u64 {
        self.resource_version.parse().unwrap_or_default()
    }
}

/// It fails only if `json` is no Kubernetes object at all.
pub fn decode<K>(json: &str) -> serde_json::Result<Result<K, Unreadable>>
where
    K: Resource<DynamicType = ()> + DeserializeOwned,
{
    let error = match serde_json::from_str(json) {
        Ok(Lenient(object)) => return Ok(Ok(object)),
        Err(error) => error,
    };
    // Tracking the path is slow, so only a second attempt does it.
    let located = serde_path_to_error::deserialize::<_, Lenient<K>>(&mut serde_json::Deserializer::from_str(json));
    let field = located.err().map(|error| error.path().to_string()).unwrap_or_default();
    let text = error.to_string();
    let without_position = text.rsplit_once(" at line ").map_or(text.as_str(), |(start, _)| start);
    let (identity, cause) = (Identity::of(json)?, clip(&format!("{field}: {without_position}"), 256).into());
    let (name, version) = (identity.name(), identity.version());
    Ok(Err(Unreadable { kind: K::kind(&()).into(), name, uid: identity.uid, version, cause }))
}
