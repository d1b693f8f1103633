//! Values that several kinds share, and their schemas.

use std::{borrow::Cow, fmt, net::IpAddr, str::FromStr};

use berth_proto::{
    clip,
    net::{Family, is_host},
};
use ipnet::IpNet;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum IpFamily {
    #[default]
    IPv4,
    IPv6,
}

impl From<IpFamily> for Family {
    fn from(family: IpFamily) -> Self {
        if family == IpFamily::IPv4 { Self::V4 } else { Self::V6 }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ReclaimPolicy {
    #[default]
    Delete,
    Retain,
}

/// One address, written bare, or a prefix, written as a CIDR.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Address(pub IpNet);

impl Address {
    pub fn family(self) -> Family {
        Family::of(self.0.addr())
    }

    /// None for a prefix.
    pub fn single(self) -> Option<IpAddr> {
        is_host(&self.0).then(|| self.0.addr())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.single() {
            Some(address) => address.fmt(formatter),
            None => self.0.fmt(formatter),
        }
    }
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let net = text.parse::<IpAddr>().map(IpNet::from).or_else(|_| text.parse());
        net.map(Self).map_err(|_| format!("{:?} is neither an address nor a CIDR", clip(text, 64)))
    }
}

impl TryFrom<String> for Address {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Address> for String {
    fn from(address: Address) -> Self {
        address.to_string()
    }
}

impl JsonSchema for Address {
    fn schema_name() -> Cow<'static, str> {
        "Address".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let check = rule(
            "isIP(self) || (isCIDR(self) && cidr(self) == cidr(self).masked())",
            "must be an address, or a CIDR with no host bits",
        );
        json_schema!({"type": "string", "maxLength": 49, "x-kubernetes-validations": [check]})
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Reservations {
    /// How many addresses, or prefixes, at the start of a pool are never given to claims.
    #[serde(default)]
    #[schemars(range(max = u32::MAX))]
    pub leading: u32,
    /// How many addresses, or prefixes, at the end of a pool are never given to claims.
    #[serde(default)]
    #[schemars(range(max = u32::MAX))]
    pub trailing: u32,
    /// Other addresses to reserve. Each entry is an address, a CIDR, or a range such as 10.0.0.10-10.0.0.20.
    #[serde(default)]
    #[schemars(length(max = 256), inner(length(max = 91), pattern(r"^[0-9a-fA-F:.]+(/[0-9]+|-[0-9a-fA-F:.]+)?$")))]
    pub ranges: Vec<String>,
}

pub(super) fn rule(rule: &str, message: &str) -> Value {
    json!({"rule": rule, "message": message})
}

/// A rule for the object that holds `field`, so that adding and removing the field are refused too.
pub(super) fn immutable(field: &str) -> Value {
    // Comparing optional values would be shorter, but the API server cannot bound its cost.
    let (new, old) = (format!("self.{field}"), format!("oldSelf.{field}"));
    rule(&format!("has({new}) ? has({old}) && {new} == {old} : !has({old})"), &format!("{field} is immutable"))
}

pub(super) fn scope(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "maxProperties": 16, "additionalProperties": {"type": "string", "maxLength": 253}})
}

pub(super) fn roles(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "array", "maxItems": 4, "items": {"type": "string", "minLength": 1, "maxLength": 317}})
}

pub(super) fn conditions(_: &mut SchemaGenerator) -> Schema {
    let text = json!({"type": "string"});
    json_schema!({
        "type": "array",
        "x-kubernetes-list-type": "map",
        "x-kubernetes-list-map-keys": ["type"],
        "items": {
            "type": "object",
            "required": ["type", "status", "reason", "message", "lastTransitionTime"],
            "properties": {
                "type": text, "status": {"type": "string", "enum": ["True", "False"]}, "reason": text, "message": text,
                "lastTransitionTime": {"type": "string", "format": "date-time"},
            },
        },
    })
}
