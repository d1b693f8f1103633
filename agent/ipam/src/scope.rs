//! Scopes: where an address is valid, as keys ("roles") with opaque values, such as `example.com/rack=r1`.

use std::collections::BTreeMap;

use berth_proto::{digest, hex};

pub type Scope = BTreeMap<String, String>;

/// Whether `outer` has every role of `inner`, with the same value.
pub fn includes(outer: &Scope, inner: &Scope) -> bool {
    inner.iter().all(|(role, value)| outer.get(role) == Some(value))
}

/// The part of `scope` under `roles`, or the first role that it lacks.
pub fn project<'a>(scope: &Scope, roles: impl IntoIterator<Item = &'a String>) -> Result<Scope, &'a String> {
    roles.into_iter().map(|role| scope.get(role).map(|value| (role.clone(), value.clone())).ok_or(role)).collect()
}

/// A short name for a scope. Objects' names contain it, so it must never change.
pub fn fingerprint(scope: &Scope) -> String {
    let parts: Vec<_> = scope.iter().flat_map(|(role, value)| [role.as_bytes(), value.as_bytes()]).collect();
    hex(&digest::<8>(&parts))
}

/// As `role=value,role=value`.
pub fn show(scope: &Scope) -> String {
    scope.iter().map(|(role, value)| format!("{role}={value}")).collect::<Vec<_>>().join(",")
}
