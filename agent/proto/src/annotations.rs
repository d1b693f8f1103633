//! What a pod's annotations ask of its ADD. The plugin reads them from the runtime's call. Where the caller passes
//! none, as Multus does, the agent reads them from the Pod.

use std::net::IpAddr;

use serde_json::Value;

use crate::{
    clip,
    wire::{Add, Code, Failure},
};

pub const IPS: &str = "berth.dev/ips";
pub const FAST_PATH: &str = "berth.dev/fast-path";
const MAX_REQUESTED: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Annotations {
    pub ips: Option<Value>,
    pub fast_path: Option<Value>,
    /// Whether they name claims, classes or an IPAMClaim.
    pub names_claims: bool,
}

impl Annotations {
    pub fn asks_for_addresses(&self) -> bool {
        self.ips.is_some() || self.names_claims
    }

    /// An address that the call itself requests wins over the annotation.
    pub fn apply(&self, add: &mut Add) -> Result<(), Failure> {
        if let Some(value) = self.ips.as_ref().filter(|_| add.requested.is_empty()) {
            add.requested = addresses(&format!("the annotation {IPS}"), value)?;
        }
        if let Some(value) = &self.fast_path {
            add.sandbox.opted_out = match value.as_str().map(|text| text.trim().to_ascii_lowercase()).as_deref() {
                Some("false") => true,
                Some("true") => false,
                _ => return Err(invalid(&format!("the annotation {FAST_PATH}"), value, "\"true\" or \"false\"")),
            };
        }
        add.names_claims = self.names_claims;
        Ok(())
    }
}

pub fn invalid(what: &str, value: &Value, expected: &str) -> Failure {
    Code::INVALID_CONFIG.because(format!("{what} is {}, but must be {expected}", clip(&value.to_string(), 80)))
}

/// From a list or comma-separated text. A prefix length is allowed, and means nothing on a routed veth.
pub fn addresses(source: &str, value: &Value) -> Result<Vec<IpAddr>, Failure> {
    let items: Option<Vec<&str>> = match value {
        Value::String(text) => Some(text.split(',').map(str::trim).filter(|item| !item.is_empty()).collect()),
        Value::Array(items) => items.iter().map(Value::as_str).collect(),
        _ => None,
    };
    let items = items
        .filter(|items| items.len() <= MAX_REQUESTED)
        .ok_or_else(|| invalid(source, value, "a short list of addresses"))?;
    let parse = |item: &str| {
        let (address, prefix) = item.split_once('/').unwrap_or((item, "0"));
        let address = address
            .parse::<IpAddr>()
            .ok()
            .filter(|it| prefix.parse().is_ok_and(|len| ipnet::IpNet::new(*it, len).is_ok()));
        address
            .map(|address| address.to_canonical())
            .ok_or_else(|| invalid(&format!("an entry of {source}"), &item.into(), "an IP address"))
    };
    items.into_iter().map(parse).collect()
}
