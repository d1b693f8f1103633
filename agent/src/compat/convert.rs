//! Declares an old type together with its conversions to and from today's.

use std::collections::BTreeMap;

/// A struct with public fields. `=> function` converts a field for which `Into` will not do. `added` gives values for
/// the fields that only today's type has.
macro_rules! old_struct {
    (
        $(#[$meta:meta])*
        $name:ident = $today:path {
            $($(#[$field_meta:meta])* $field:ident: $type:ty $(=> $with:path)?),* $(,)?
        }
        $(added { $($added:ident: $value:expr),* })?
    ) => {
        #[deprecated = "kept only for older programs"]
        $(#[$meta])*
        pub struct $name {
            $($(#[$field_meta])* pub $field: $type),*
        }

        impl From<$today> for $name {
            fn from(today: $today) -> Self {
                Self { $($field: convert_field!(today.$field $(, $with)?)),* }
            }
        }

        impl From<$name> for $today {
            fn from(old: $name) -> Self {
                Self { $($field: convert_field!(old.$field $(, $with)?),)* $($($added: $value),*)? }
            }
        }
    };
}

macro_rules! convert_field {
    ($value:expr) => {
        $value.into()
    };
    ($value:expr, $with:path) => {
        $with($value)
    };
}

/// Gives an old type the JSON of today's.
macro_rules! serde_as {
    ($name:ident = $today:path) => {
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
                serde::Serialize::serialize(&<$today>::from(self.clone()), output)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                <$today as serde::Deserialize>::deserialize(input).map(Self::from)
            }
        }
    };
}

/// Methods of a wrapper that only call those of its field `today`.
macro_rules! forward {
    (&self $(fn $name:ident($($argument:ident: $type:ty),*) $(-> $output:ty)?;)*) => {
        $(pub fn $name(&self, $($argument: $type),*) $(-> $output)? { self.today.$name($($argument),*) })*
    };
    (&mut self $(fn $name:ident($($argument:ident: $type:ty),*) $(-> $output:ty)?;)*) => {
        $(pub fn $name(&mut self, $($argument: $type),*) $(-> $output)? { self.today.$name($($argument),*) })*
    };
}

pub fn copy<A: Clone, B: From<A>>(value: &A) -> B {
    value.clone().into()
}

pub fn maybe<A, B: From<A>>(value: Option<A>) -> Option<B> {
    value.map(B::from)
}

pub fn each<A, B: From<A>>(list: Vec<A>) -> Vec<B> {
    list.into_iter().map(B::from).collect()
}

pub fn values<K: Ord, A, B: From<A>>(map: BTreeMap<K, A>) -> BTreeMap<K, B> {
    map.into_iter().map(|(key, value)| (key, value.into())).collect()
}
