//! A model of the API server: versions, compare-and-swap, finalizers, and a log for watches that lag.
//!
//! It validates nothing and collects no garbage. A write that the real one would refuse for a conflict or a missing
//! object returns None.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Deref,
    rc::Rc,
};

use berth_api::watch::{self, Event, Listing, Name, Unreadable};
use jiff::Timestamp;
use kube::Resource;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{
    kind::{Key, Kind},
    write::{Operation, PlannedWrite},
};

/// How many changes of each kind are kept. A watch that is further behind must list again.
const LOG_LENGTH: usize = 256;

/// One version of an object. It dereferences to its JSON.
#[derive(Debug)]
pub struct Object {
    pub name: Name,
    pub version: u64,
    value: Value,
    text: String,
}

impl Deref for Object {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.value
    }
}

impl Object {
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Decodes it as a real watch does.
    pub fn decode<K: Resource<DynamicType = ()> + DeserializeOwned>(&self) -> Result<K, Unreadable> {
        watch::decode(&self.text).expect("the server writes the metadata")
    }
}

#[derive(Clone, Debug)]
pub struct Change {
    pub object: Rc<Object>,
    pub is_removal: bool,
}

impl Change {
    /// What a [`Watch`](berth_api::watch::Watch) with this `keep` would report.
    pub fn event<K, T>(&self, keep: impl FnOnce(K) -> Option<T>) -> Event<T>
    where
        K: Resource<DynamicType = ()> + DeserializeOwned,
    {
        match (!self.is_removal).then(|| self.object.decode()).transpose() {
            Ok(object) => Event::Changed {
                name: self.object.name.clone(),
                version: self.object.version,
                object: object.and_then(keep),
            },
            Err(unreadable) => Event::Unreadable(unreadable),
        }
    }
}

#[derive(Clone, Default)]
struct Collection {
    objects: BTreeMap<Name, Rc<Object>>,
    log: VecDeque<Change>,
    /// The version of the last change that has been dropped from the log.
    compacted: u64,
}

#[derive(Clone, Default)]
pub struct ApiServer {
    /// The time that it gives to creations and deletions.
    pub now: Timestamp,
    collections: [Collection; Kind::ALL.len()],
    version: u64,
}

impl ApiServer {
    /// The version of the latest change, of any kind.
    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn get(&self, key: &Key) -> Option<&Object> {
        self.collections[key.kind as usize].objects.get(&key.name).map(Rc::as_ref)
    }

    pub fn all(&self, kind: Kind) -> impl Iterator<Item = &Object> {
        self.collections[kind as usize].objects.values().map(Rc::as_ref)
    }

    /// What a [`Watch`](berth_api::watch::Watch) with this `keep` would list.
    pub fn list<K, T>(&self, kind: Kind, mut keep: impl FnMut(K) -> Option<T>) -> Listing<T>
    where
        K: Resource<DynamicType = ()> + DeserializeOwned,
    {
        let mut listing = Listing { version: self.version, ..Listing::default() };
        for object in self.all(kind) {
            match object.decode() {
                Ok(decoded) => listing.objects.extend(keep(decoded).map(|kept| (object.name.clone(), kept))),
                Err(unreadable) => _ = listing.unreadable.insert(object.name.clone(), unreadable),
            }
        }
        listing
    }

    /// The changes after a version, oldest first. None if the log no longer reaches back that far.
    pub fn changes(&self, kind: Kind, after: u64) -> Option<impl Iterator<Item = &Change>> {
        let Collection { log, compacted, .. } = &self.collections[kind as usize];
        (after >= *compacted).then(|| log.range(log.partition_point(|change| change.object.version <= after)..))
    }

    /// The name and the namespace come from `key`, and the server gives it a UID.
    pub fn create(&mut self, key: &Key, mut object: Value) -> Option<Rc<Object>> {
        if self.get(key).is_some() {
            return None;
        }
        let Name { namespace, name } = &key.name;
        let metadata = json!({
            "name": name, "namespace": (!namespace.is_empty()).then_some(namespace),
            "uid": format!("uid-{}", self.version + 1), "creationTimestamp": self.now, "generation": 1,
        });
        merge(&mut object["metadata"], &metadata);
        Some(self.store(key, object))
    }

    /// As someone who always reads the latest version first. An edit that changes nothing makes no new version.
    pub fn edit(&mut self, key: &Key, change: impl FnOnce(&mut Value)) -> Option<Rc<Object>> {
        let old = self.collections[key.kind as usize].objects.get(&key.name)?;
        let mut object = old.value.clone();
        change(&mut object);
        if object == old.value {
            return Some(old.clone());
        }
        if object["spec"] != old["spec"] {
            object["metadata"]["generation"] = (old["metadata"]["generation"].as_i64().unwrap_or(0) + 1).into();
        }
        Some(self.store(key, object))
    }

    /// An [`edit`](Self::edit) that happens only if the object is still at `version`.
    pub fn edit_at(&mut self, key: &Key, version: u64, change: impl FnOnce(&mut Value)) -> Option<Rc<Object>> {
        self.get(key).filter(|object| object.version == version)?;
        self.edit(key, change)
    }

    /// A JSON merge patch.
    pub fn patch(&mut self, key: &Key, patch: &Value) -> Option<Rc<Object>> {
        self.edit(key, |object| merge(object, patch))
    }

    /// The object stays, with a `deletionTimestamp`, until it has no finalizer.
    pub fn delete(&mut self, key: &Key) -> Option<Rc<Object>> {
        let now = self.now;
        self.edit(key, |object| {
            if object["metadata"]["deletionTimestamp"].is_null() {
                object["metadata"]["deletionTimestamp"] = json!(now);
            }
        })
    }

    pub(crate) fn write(&mut self, PlannedWrite { key, version, operation, .. }: &PlannedWrite) -> Option<Rc<Object>> {
        if self.get(key).map(|object| object.version.to_string()) != *version {
            return None;
        }
        match operation {
            Operation::Create(object) => self.create(key, object.clone()),
            Operation::Patch(patch) => self.patch(key, patch),
            Operation::Status(new) => self.edit(key, |object| object["status"] = new["status"].clone()),
            Operation::Delete { .. } => self.delete(key),
        }
    }

    fn store(&mut self, key: &Key, mut value: Value) -> Rc<Object> {
        self.version += 1;
        let metadata = &mut value["metadata"];
        metadata["resourceVersion"] = self.version.to_string().into();
        let is_removal = metadata.get("deletionTimestamp").is_some_and(Value::is_string)
            && metadata.pointer("/finalizers/0").is_none();
        let object = Rc::new(Object { name: key.name.clone(), version: self.version, text: value.to_string(), value });
        let collection = &mut self.collections[key.kind as usize];
        match is_removal {
            true => collection.objects.remove(&key.name),
            false => collection.objects.insert(key.name.clone(), object.clone()),
        };
        collection.log.push_back(Change { object: object.clone(), is_removal });
        if collection.log.len() > LOG_LENGTH {
            collection.compacted = collection.log.pop_front().map_or(0, |change| change.object.version);
        }
        object
    }
}

fn merge(target: &mut Value, patch: &Value) {
    let Some(fields) = patch.as_object() else { return *target = patch.clone() };
    if !target.is_object() {
        *target = json!({});
    }
    for (key, value) in fields {
        match (value, target.as_object_mut()) {
            (Value::Null, Some(own)) => _ = own.remove(key),
            _ => merge(&mut target[key], value),
        }
    }
}
