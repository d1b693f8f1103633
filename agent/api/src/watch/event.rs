//! What a watch tells its caller.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use kube::api::ObjectMeta;

use crate::objects::MetadataExt;

/// An object's name within its kind.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    /// Empty for a kind that has none.
    pub namespace: String,
    pub name: String,
}

impl Name {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }

    pub fn of(metadata: &ObjectMeta) -> Self {
        Self::new(metadata.namespace(), metadata.name())
    }
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slash = if self.namespace.is_empty() { "" } else { "/" };
        write!(formatter, "{}{slash}{}", self.namespace, self.name)
    }
}

/// `T` is what the caller keeps of each object.
#[derive(Clone, Debug, PartialEq)]
pub enum Event<T> {
    /// Everything that there is. It comes first, and again whenever the watch has lost its place.
    Listed(Listing<T>),
    /// `object` is None if it was deleted, or if the caller keeps nothing of it.
    Changed { name: Name, version: u64, object: Option<T> },
    /// The object exists, so the caller must go on from what it last saw of it. This comes once, and ends with a
    /// `Changed` for that name or a `Listed` that does not count it as unreadable.
    Unreadable(Unreadable),
    /// An attempt to list or watch has failed, and another will follow. A kind that is not installed causes no notice.
    Failed { is_installed: bool },
    /// What a user should be told has changed.
    Notices(Notices),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Listing<T> {
    pub objects: BTreeMap<Name, T>,
    /// These exist too, and must not be taken for deleted.
    pub unreadable: BTreeMap<Name, Unreadable>,
    pub version: u64,
}

impl<T> Default for Listing<T> {
    fn default() -> Self {
        Self { objects: BTreeMap::new(), unreadable: BTreeMap::new(), version: 0 }
    }
}

impl<T> Listing<T> {
    /// Replaces `known`, where each unreadable object stays as it was.
    pub fn replace(mut self, known: &mut BTreeMap<Name, T>) {
        self.objects.extend(self.unreadable.keys().filter_map(|name| known.remove_entry(name)));
        *known = self.objects;
    }

    /// The objects and the names of the unreadable ones, under the caller's own type of name.
    pub fn into_parts<N: Ord>(self, rename: impl Fn(Name) -> N) -> (BTreeMap<N, T>, BTreeSet<N>) {
        let objects = self.objects.into_iter().map(|(name, object)| (rename(name), object)).collect();
        (objects, self.unreadable.into_keys().map(rename).collect())
    }
}

/// An object that berth cannot decode.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unreadable {
    pub kind: String,
    pub name: Name,
    pub uid: String,
    pub version: u64,
    /// The field, and what is wrong with it.
    pub cause: Box<str>,
}

impl fmt::Display for Unreadable {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, name, cause, .. } = self;
        write!(formatter, "cannot read the {kind} {name} ({cause}); berth ignores its changes until it is corrected")
    }
}

/// Each is None while all is well.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Notices {
    pub interruption: Option<String>,
    /// Whether the interruption is for want of a right.
    pub is_forbidden: bool,
    /// Names the first unreadable object, and counts the others.
    pub unreadable: Option<String>,
}

impl Notices {
    /// The graver one, for a caller with room for one notice.
    pub fn gravest(self) -> Option<String> {
        self.interruption.or(self.unreadable)
    }
}
